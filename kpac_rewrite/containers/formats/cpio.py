"""cpio archives: newc and crc, which the kernel reads, and the older odc and binary formats.

A header is a few fixed fields and a name. Only the size, time and checksum are ever edited, so
inode numbers, link counts and the place of a hard link's data stay as the kernel expects them.
"""

from __future__ import annotations

import stat
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...errors import KpacError, MalformedError
from ..views import Readable, View, chunks, read_exactly
from .entry import MAX_HEADER, Entry, normal_name

_TRAILER = b"TRAILER!!!"
_WITH_CHECKSUMS = b"070702"
_PATH_MAX = 4096
_SPECIAL = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK)


@dataclass(frozen=True)
class Cpio:
    """One dialect."""

    magic: bytes
    fields: dict[str, slice]
    base: int
    """16 or 8 for digits. 256 for little-endian 16-bit words, the high word first."""
    alignment: int
    record: int = 512

    def entries(self, view: Readable, start: int) -> Iterator[Entry]:
        length = max(field.stop for field in self.fields.values())
        while True:
            header = read_exactly(view, start, length)
            if not header.startswith(self.magic):
                raise MalformedError(f"the cpio archive has no header at byte {start:,}")
            size, name_size = self._get(header, "filesize"), self._get(header, "namesize")
            if name_size > MAX_HEADER:
                raise MalformedError(f"a cpio name is longer than {MAX_HEADER:,} bytes")
            name = read_exactly(view, start + length, name_size).partition(b"\0")[0]
            mode, target = self._get(header, "mode"), None
            if stat.S_IFMT(mode) in _SPECIAL and self.base != 16 and self._get(header, "rdev") == 1:
                size = 0  # HP's dialects have a device's number there.
            data = start + self._padded(length + name_size)
            end = data + self._padded(size)
            read_exactly(view, end - 1, 1)
            has_checksum = self.magic == _WITH_CHECKSUMS
            linked = self._get(header, "nlink") > 1
            if stat.S_ISLNK(mode) and size <= _PATH_MAX:
                target = view.read(data, size).rstrip(b"\0").decode("utf-8", "surrogateescape")
            yield Entry(
                normal_name(name.decode("utf-8", "surrogateescape")),
                start,
                data,
                end,
                size,
                regular=stat.S_ISREG(mode),
                symlink_to=target,
                modified=self._get(header, "mtime"),
                latest=self._get(header, "mtime"),
                checksum=str(self._get(header, "check")) if has_checksum else None,
                inode=(header[self.fields["dev"]], self._get(header, "ino")) if linked else None,
            )
            start = end
            # The kernel does not need a trailer, and some generators write none.
            if name == _TRAILER or view.read(start, 1) in (b"", b"\0"):
                return

    def checksum(self, contents: View) -> str:
        """Despite the dialect's name, it is the sum of the bytes."""
        pieces = (np.frombuffer(chunk, np.uint8) for chunk in chunks(contents, 0, contents.size))
        return str(sum(int(piece.sum(dtype=np.uint64)) for piece in pieces) % (1 << 32))

    def edit(
        self, header: bytes, contents: View | None, epoch: int | None, modified: int | None = None
    ) -> bytes:
        edited = bytearray(header)
        if epoch is not None and self._get(header, "mtime") > epoch:
            self._set(edited, "mtime", epoch)
        if modified is not None:
            self._set(edited, "mtime", modified % (1 << 32))
        if contents is not None:
            self._set(edited, "filesize", contents.size)
            if self.magic == _WITH_CHECKSUMS:
                self._set(edited, "check", int(self.checksum(contents)))
        return bytes(edited)

    def _padded(self, size: int) -> int:
        return size + -size % self.alignment

    def _get(self, header: bytes, name: str) -> int:
        raw = header[self.fields[name]]
        if self.base == 256:
            return int.from_bytes(raw[2:] + raw[:2], "little")
        if raw.strip(b"0123456789abcdefABCDEF" if self.base == 16 else b"01234567"):
            raise MalformedError(f"a cpio header has a bad {name} field")
        return int(raw, self.base)

    def _set(self, header: bytearray, name: str, value: int) -> None:
        field = self.fields[name]
        width = field.stop - field.start
        if value >= self.base**width:
            raise KpacError("a member outgrows what cpio can hold", "strip it first")
        if self.base == 256:
            raw = value.to_bytes(width, "little")
            header[field] = raw[2:] + raw[:2]
        else:
            header[field] = (b"%0*X" if self.base == 16 else b"%0*o") % (width, value)


def _fields(**widths: int) -> dict[str, slice]:
    fields, offset = {}, 0
    for name, width in widths.items():
        fields[name] = slice(offset, offset + width)
        offset += width
    return fields


# fmt: off
_NEW = _fields(magic=6, ino=8, mode=8, uid=8, gid=8, nlink=8, mtime=8, filesize=8, dev=16, rdev=16,
               namesize=8, check=8)
_ODC = _fields(magic=6, dev=6, ino=6, mode=6, uid=6, gid=6, nlink=6, rdev=6, mtime=11, namesize=6,
               filesize=11)
_BINARY = _fields(magic=2, dev=2, ino=2, mode=2, uid=2, gid=2, nlink=2, rdev=2, mtime=4, namesize=2,
                  filesize=4)
# fmt: on
NEWC = Cpio(b"070701", _NEW, 16, 4)
_DIALECTS = (
    NEWC,
    Cpio(b"070702", _NEW, 16, 4),
    Cpio(b"070707", _ODC, 8, 1),
    Cpio(b"\xc7\x71", _BINARY, 256, 2),
)


def dialect_of(head: bytes) -> Cpio | None:
    dialect = next((dialect for dialect in _DIALECTS if head.startswith(dialect.magic)), None)
    if dialect and dialect.fields is _BINARY:
        # Two bytes of magic would match some file of any large tree. Its first name must fit too.
        name = head[_BINARY["filesize"].stop :][
            : int.from_bytes(head[_BINARY["namesize"]], "little")
        ]
        return dialect if name and name.find(b"\0") == len(name) - 1 else None
    return dialect
