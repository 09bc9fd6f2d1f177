"""The files that a command reads and writes, checked against each other before it starts."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from ..errors import ClashError, KpacError
from ..names import printable
from . import streams
from .holders import loop_devices, require_unused

_Path = str | os.PathLike[str]


class _Known(NamedTuple):
    role: str
    path: str
    only: bytes = b""
    """In a directory, the files that count start like this."""
    is_output: bool = False


class Plan:
    """Name the inputs first. Each output is checked against all that was named before it.

    Paths are compared by the files that they lead to, so no link or mount gets around it. `-` is
    standard output.
    """

    def __init__(self) -> None:
        self._known: list[_Known] = []
        self._copy: tuple[str, str] | None = None
        """A tree, and where it is copied to."""

    def reads(self, role: str, path: _Path | None, only: bytes = b"") -> None:
        """A file, or a directory with all its files whose first bytes match the pattern `only`."""
        if path:
            self._known.append(_Known(role, os.fspath(path), only))

    def rewrites(self, source: str, target: str) -> str:
        """An input and its hardened form, which may take its place. Return the path to write."""
        target = streams.STDOUT if target == "-" else target
        if os.path.isdir(source):
            target = source if _is_same(source, target) else target
            self._check_trees(source, target)
        elif streams.is_special(target):
            self.reads("input", source)
            self._check("output", target, None)
        elif _is_same(source, target):  # A rename leaves the input's other hard links as they are.
            require_unused(os.path.realpath(target), shown=target)
        else:
            self._check("output", target, None)
        self.reads("input", source)
        self._known.append(_Known("output", target, is_output=True))
        return target

    def writes(self, role: str, path: _Path, earlier: bytes | None = None) -> str:
        """Any other output. Return the path to write.

        In a tree that is read, it may replace only a file whose first bytes match the pattern
        `earlier`, and so show it to be this output of an earlier run.
        """
        path = streams.STDOUT if os.fspath(path) == "-" else os.fspath(path)
        if streams.is_block_device(path):
            raise ClashError(f"the {role} {printable(path)} is a block device", "name a file")
        self._check(role, path, earlier)
        directory = os.path.dirname(os.path.realpath(path))
        if os.path.isdir(path):
            raise KpacError("is a directory", f"name a file for the {role}", path)
        if not streams.is_special(path) and not self._will_exist(directory):
            raise KpacError("its directory does not exist", "create that first", path)
        self._known.append(_Known(role, path, is_output=True))
        return path

    def _check(self, role: str, path: str, earlier: bytes | None) -> None:
        is_special, real = streams.is_special(path), os.path.realpath(path)
        standard = {0: (sys.stdin, "input"), 1: (sys.stdout, "output"), 2: (sys.stderr, "error")}
        for descriptor, (stream, name) in standard.items():
            if stream is None and streams.own_descriptor(path) == descriptor:
                raise KpacError(f"standard {name} is closed", "open it, or name a file")
        if os.path.dirname(real) == "/dev" and not os.path.exists(real):
            raise KpacError("no such device", "check its name, and that it is plugged in", path)
        if victim := self._victim(path) or (not is_special and self._tree_victim(real, earlier)):
            cause = f"the {role} {printable(path)} would replace {victim}"
            raise ClashError(cause, "name another file")
        if streams.is_block_device(path):
            with streams.exclusive(path):
                pass
        elif not is_special:
            require_unused(real, shown=path)

    def _victim(self, path: str) -> str | None:
        """The input or earlier output that is the same file."""
        is_special, file = streams.is_special(path), path
        if streams.is_block_device(path):
            disk = re.sub(r"(?<=\d)p\d+$", "", os.path.realpath(path))
            file = dict(loop_devices()).get(disk, path)
        elif is_special and not os.path.isfile(path):
            return None  # A terminal or a pipe holds nothing.
        for other in self._known:
            are_streams = is_special and other.is_output and streams.is_special(other.path)
            if _is_same(file, other.path) and not are_streams:
                return f"the {other.role}"
        return None

    def _tree_victim(self, path: str, earlier: bytes | None) -> str | None:
        """The same, for a file in a tree that is read, or for its copy in the output."""
        for file in filter(os.path.isfile, (path, self._original(path) or path)):
            for other in self._known:
                if not other.is_output and is_inside(file, other.path):
                    with open(file, "rb") as stream:
                        head = stream.read(4096)
                    is_earlier = earlier is not None and re.match(earlier, head, re.DOTALL)
                    if head and re.match(other.only, head) and not is_earlier:
                        return f"a file of the {other.role}"
        return None

    def _check_trees(self, source: str, target: str) -> None:
        if target == streams.STDOUT:
            raise ClashError("IN is a directory, so OUT must be one too", "name a directory")
        if source == target:
            return
        if is_inside(source, target) or is_inside(target, source):
            raise ClashError("one of IN and OUT lies inside the other", "choose another OUT")
        self._copy = source, os.path.realpath(target)
        for other in self._known:
            original = self._original(os.path.realpath(other.path))
            if original and os.path.isfile(original) and os.path.isfile(other.path):
                cause = f"the output {printable(target)} would replace the {other.role}"
                raise ClashError(cause, f"move the {other.role} out of it")

    def _original(self, path: str) -> str | None:
        """What would be copied to this place."""
        if self._copy and Path(path).is_relative_to(self._copy[1]):
            return os.path.join(self._copy[0], os.path.relpath(path, self._copy[1]))
        return None

    def _will_exist(self, directory: str) -> bool:
        is_above_copy = self._copy is not None and Path(self._copy[1]).is_relative_to(directory)
        return is_above_copy or any(
            map(os.path.isdir, (directory, self._original(directory) or ""))
        )


def is_inside(path: _Path, directory: _Path) -> bool:
    """Whether `path`, which need not exist, lies below `directory`."""
    return any(_is_same(above, directory) for above in Path(os.path.realpath(path)).parents)


def _is_same(one: _Path, other: _Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
