"""Apply a unified diff as `git apply` does: a hunk may have moved, but no line of it may differ.

Fuzz is never allowed. It once put a hook where it replaced code that it should have joined.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

_HEADER = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


@dataclass(frozen=True)
class Hunk:
    path: str
    line: int
    """Where `old` began in the file that the diff was made from, counting from 1."""
    old: tuple[bytes, ...]
    new: tuple[bytes, ...]

    def applied_to(self, data: bytes) -> bytes | None:
        """`data` with the nearest occurrence of `old` replaced, or None if there is none."""
        lines, size = tuple(data.split(b"\n")), len(self.old)
        places = [
            at
            for at, line in enumerate(lines)
            if line == self.old[0] and lines[at : at + size] == self.old
        ]
        if not places:
            return None
        at = min(places, key=lambda place: abs(place + 1 - self.line))
        return b"\n".join(lines[:at] + self.new + lines[at + size :])

    def __str__(self) -> str:
        added = [line for line in self.new if line not in self.old] or self.new
        telling = next((line for line in added if re.search(rb"kpac|KPAC_", line)), added[0])
        return f"{self.path}, near line {self.line}: {' '.join(telling.decode().split())}"


def parse(diff: bytes) -> list[Hunk]:
    """The hunks of a diff that changes existing files."""
    hunks, path = [], ""
    lines = iter(diff.split(b"\n"))
    for line in lines:
        if line.startswith(b"+++ b/"):
            path = line.removeprefix(b"+++ b/").decode()
        elif header := _HEADER.match(line):
            old: list[bytes] = []
            new: list[bytes] = []
            while len(old) < int(header[2] or 1) or len(new) < int(header[3] or 1):
                body = next(lines)
                if not body.startswith(b"+"):
                    old.append(body[1:])
                if not body.startswith(b"-"):
                    new.append(body[1:])
            hunks.append(Hunk(path, int(header[1]), tuple(old), tuple(new)))
    return hunks


def apply(hunks: list[Hunk], files: dict[str, bytes]) -> tuple[dict[str, bytes], list[Hunk]]:
    """`files` with each hunk that fits, and the hunks that do not."""
    files, misfits = dict(files), []
    for hunk in hunks:
        changed = hunk.applied_to(files.get(hunk.path, b""))
        if changed is None:
            misfits.append(hunk)
        else:
            files[hunk.path] = changed
    return files, misfits
