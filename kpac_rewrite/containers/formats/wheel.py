"""Python wheels: a zip archive whose RECORD lists the hash and size of every file."""

from __future__ import annotations

import base64
import csv
import re
from contextlib import ExitStack

from ...errors import MalformedError
from ...names import printable
from ..budget import Budget
from ..container import Container, Member, Writing, mismatch, read_small
from ..views import Bytes, Sink, View, digest
from .entry import normal_name
from .zip import Zip

_RECORD = re.compile(r"([^/-]+)-[^/]+\.dist-info/RECORD")
# pip reads it as CSV: a row may end in LF, CR or both, and any field may be quoted.
_ROW = re.compile(
    r'(?<![^\r\n])(?P<path>[^\r\n]+),[ \t"]*+(?P<algorithm>[a-z0-9_]+)=(?P<hash>[\w=-]+)'
    r'[ \t"]*+,[ \t"]*+(?P<size>[0-9]*)[ \t"]*+(?![^\r\n])'
)
_ALGORITHMS = ("md5", "sha1", "sha224", "sha256", "sha384", "sha512", "sha3_256", "blake2b")


class Wheel(Container):
    kind = "wheel"

    @classmethod
    def refine(cls, general: Container, budget: Budget, stack: ExitStack) -> Wheel | None:
        if not isinstance(general, Zip):
            return None
        records = [each for each in general.members if _RECORD.fullmatch(each.names[0])]
        # A zip of site-packages has several, and nothing checks those.
        return cls(general, records[0], budget) if len(records) == 1 else None

    def __init__(self, archive: Zip, record: Member, budget: Budget) -> None:
        self._archive, self._record, name = archive, record, record.names[0]
        budget.spend_on_member(record.contents.size)
        archive.check(record)
        self._text = read_small(record.contents, name).decode("utf-8", "surrogateescape")
        self._rows = {_path(row): row for row in _ROW.finditer(self._text)}
        self.members, self.names = archive.members, archive.names
        self._unclaimed = _ROW.sub(
            lambda row: "" if _path(row) in self.names else row[0], self._text
        )
        """The rest of the RECORD, in which a hash would not be renewed."""
        self.package, self.signature = name.partition("-")[0], archive.signature
        for signature in (f"{name}.jws", f"{name}.p7s"):
            if signature in archive.names:
                archive.dropped.add(signature)
                self.signature = f"the signature {printable(signature)}"

    def check(self, member: Member) -> None:
        self._archive.check(member)
        row = self._rows.get(member.names[0])
        if row and row["hash"].rstrip("=") != _hash(row["algorithm"], member.contents):
            raise mismatch(member.names[0], "the wheel's RECORD")
        if not row and _hash("sha256", member.contents) in self._unclaimed:
            name = printable(member.names[0])
            raise MalformedError(f"the wheel's RECORD has a damaged row for {name}")

    def write(self, sink: Sink, writing: Writing) -> None:
        changed = {member.names[0]: member.new for member in self.members if member.new}

        def renew(row: re.Match[str]) -> str:
            new = changed.get(_path(row))
            if new is None:
                return row[0]
            return f"{row['path']},{row['algorithm']}={_hash(row['algorithm'], new)},{new.size}"

        self._record.new = Bytes(_ROW.sub(renew, self._text).encode("utf-8", "surrogateescape"))
        self._archive.write(sink, writing)


def _path(row: re.Match[str]) -> str:
    try:
        return normal_name(next(csv.reader([row["path"]]))[0])
    except (csv.Error, IndexError):
        raise MalformedError("the wheel's RECORD is damaged") from None


def _hash(algorithm: str, contents: View) -> str:
    if algorithm not in _ALGORITHMS:
        raise MalformedError(f"the wheel's RECORD uses the unknown hash {algorithm}")
    return base64.urlsafe_b64encode(bytes.fromhex(digest(algorithm, contents))).decode().rstrip("=")
