"""All that an EROFS image holds but its files' contents. Linux's erofs_fs.h has the format."""

from __future__ import annotations

import stat
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from ....errors import MalformedError, UnsupportedError
from ...budget import Budget
from ...container import mismatch
from ...views import View, read_exactly
from ..crc import CRC_32C, short_crc

MAGIC, SUPERBLOCK_AT = b"\xe2\xe1\xf5\xe0", 1024
BEFORE = "harden the root directory before it is made into an image"
SECOND = 10**9
HAS_CHECKSUM, HAS_FILTER = 0x1, 0x4
ZERO_PADDING, BIG_CLUSTERS, CHUNKS, PACKED_TAILS, FRAGMENTS = 0x1, 0x2, 0x4, 0x10, 0x20
_KNOWN = 0x3F

_SUPERBLOCK = struct.Struct("<4sIIBBHQQIIII16s16sIHH8sQ")
_SUPERBLOCK_SIZE = 128
_COMPACT, _EXTENDED = struct.Struct("<HHH2xIII4xHH4x"), struct.Struct("<HHH2xQI4xIIQI20x")
_PLAIN, _FULL_INDEX, _INLINE, _COMPACT_INDEX, _CHUNKED = range(5)
_DIRENT = struct.Struct("<QH2x")
_XATTR = struct.Struct("<BBH")
_PREFIXES = {
    1: b"user.",
    2: b"system.posix_acl_access",
    3: b"system.posix_acl_default",
    4: b"trusted.",
    6: b"security.",
}
_PATH_MAX = 4096


class Superblock(NamedTuple):
    magic: bytes
    checksum: int
    compat: int
    block_bits: int
    more_slots: int
    root: int
    inodes: int
    seconds: int
    nanoseconds: int
    blocks: int
    inodes_at: int
    xattrs_at: int
    uuid: bytes
    label: bytes
    incompat: int
    algorithms: int
    devices: int
    unused: bytes
    packed_inode: int

    @classmethod
    def read(cls, view: View) -> Superblock:
        return cls._make(_SUPERBLOCK.unpack(read_exactly(view, SUPERBLOCK_AT, _SUPERBLOCK.size)))

    @property
    def size(self) -> int:
        return self.blocks << self.block_bits

    @property
    def time(self) -> int:
        """In nanoseconds. A compact inode has no other."""
        return self.seconds * SECOND + self.nanoseconds

    def sealed(self, view: View) -> bytes:
        """With the checksum that it has in that image."""
        block, data = 1 << self.block_bits, _SUPERBLOCK.pack(*self._replace(checksum=0))
        length = block - SUPERBLOCK_AT * (block > SUPERBLOCK_AT)
        crc = short_crc(data + view.read(SUPERBLOCK_AT + len(data), length - len(data)), CRC_32C)
        return (
            _SUPERBLOCK.pack(*self._replace(checksum=crc)) if self.compat & HAS_CHECKSUM else data
        )


class Inode(NamedTuple):
    """What must come out the same."""

    mode: int
    uid: int
    gid: int
    time: int
    size: int
    """Of a regular file."""
    device: int
    target: bytes
    xattrs: tuple[tuple[bytes, bytes], ...]
    first_name: str
    """Tells hard links."""


def is_one(head: bytes) -> bool:
    return head.startswith(MAGIC, SUPERBLOCK_AT)


def size_of(view: View) -> int | None:
    """What the file system takes, if there is one."""
    is_whole = view.size >= SUPERBLOCK_AT + _SUPERBLOCK_SIZE and is_one(view.read(0, 2048))
    return Superblock.read(view).size if is_whole else None


def _damaged() -> MalformedError:
    return MalformedError("the EROFS image is damaged")


class Metadata:
    def __init__(self, view: View, budget: Budget) -> None:
        self._view, self._budget = view, budget
        self.superblock = superblock = Superblock.read(view)
        if not 9 <= superblock.block_bits <= 16:
            raise _damaged()
        stored = view.read(SUPERBLOCK_AT, _SUPERBLOCK.size)
        if superblock.compat & HAS_CHECKSUM and superblock.sealed(view) != stored:
            raise mismatch("the EROFS superblock", "its checksum")
        if superblock.incompat & ~_KNOWN or superblock.devices:
            cause = "an EROFS image with several devices, long prefixes or a newer layout"
            raise UnsupportedError(cause, BEFORE)
        if superblock.size > view.size:
            raise MalformedError(f"truncated: the image takes {superblock.size:,} bytes")
        self.algorithm: int | None = None
        """That of a compressed file, if there is one."""
        self.has_big_clusters = False
        self.chunk_size = 0
        self.inodes: dict[str, Inode] = {}
        """By name, each directory before what it holds. The root's name is empty."""
        self._list()

    def settings(self, algorithm: int) -> bytes:
        """What the image records of a compression. Each that it has follows its own length."""
        superblock, found = self.superblock, b""
        at = SUPERBLOCK_AT + _SUPERBLOCK_SIZE + 16 * superblock.more_slots
        for each in range(algorithm + 1) if superblock.incompat & BIG_CLUSTERS else ():
            if superblock.algorithms >> each & 1:
                length = int.from_bytes(self._view.read(at, 2), "little")
                found, at = self._view.read(at + 2, length), at + 2 + length + -(2 + length) % 4
        return found.ljust(4, b"\0")

    def _list(self) -> None:
        seen: dict[int, Inode] = {}
        pending = [("", self.superblock.root)]
        while pending:
            name, number = pending.pop()
            if name in self.inodes or (number in seen and stat.S_ISDIR(seen[number].mode)):
                raise _damaged()
            inode, entries = (seen[number], b"") if number in seen else self._inode(name, number)
            self.inodes[name] = seen[number] = inode
            stored = (name, inode.target, *(part for each in inode.xattrs for part in each))
            self._budget.spend_on_member(sum(map(len, stored)))
            below = [(f"{name}/{base}".lstrip("/"), each) for base, each in self._entries(entries)]
            pending += sorted(below, reverse=True)
        if not stat.S_ISDIR(self.inodes[""].mode):
            raise _damaged()

    def _inode(self, name: str, number: int) -> tuple[Inode, bytes]:
        """With its entries, if it is a directory."""
        superblock = self.superblock
        at = (superblock.inodes_at << superblock.block_bits) + number * _COMPACT.size
        raw = read_exactly(self._view, min(at, self._view.size), _COMPACT.size)
        if raw[0] & 1:
            raw = read_exactly(self._view, at, _EXTENDED.size)
            kind, count, mode, size, word, uid, gid, seconds, rest = _EXTENDED.unpack(raw)
            time = seconds * SECOND + rest
        else:
            kind, count, mode, size, later, word, uid, gid = _COMPACT.unpack(raw)
            time = superblock.time + later * SECOND
        attributes = read_exactly(self._view, at + len(raw), count and 8 + 4 * count)
        layout, tail_at, data = kind >> 1 & 7, at + len(raw) + len(attributes), b""
        if stat.S_ISDIR(mode) or stat.S_ISLNK(mode):
            data = self._flat(layout, word, tail_at, size)
        elif layout in (_FULL_INDEX, _COMPACT_INDEX):
            header = read_exactly(self._view, tail_at + -tail_at % 8, 8)
            if not header[7] & 0x80:  # Else all of it lies among the fragments.
                self.algorithm = header[6] & 0xF
                self.has_big_clusters |= bool(header[4] & 0x2)
        elif layout == _CHUNKED:
            self.chunk_size = 1 << superblock.block_bits + (word & 0x1F)
        inode = Inode(
            mode=mode,
            uid=uid,
            gid=gid,
            time=time,
            size=size * stat.S_ISREG(mode),
            device=word * (stat.S_ISCHR(mode) or stat.S_ISBLK(mode)),
            target=data * stat.S_ISLNK(mode),
            xattrs=tuple(sorted(self._xattrs(attributes))),
            first_name=name,
        )
        if len(inode.target) > _PATH_MAX or b"\0" in inode.target:
            raise _damaged()
        return inode, data * stat.S_ISDIR(mode)

    def _flat(self, layout: int, block: int, tail_at: int, size: int) -> bytes:
        if layout not in (_PLAIN, _INLINE):
            raise UnsupportedError("an EROFS image with compressed directories", BEFORE)
        self._budget.spend_on_member(size)
        bits = self.superblock.block_bits
        whole = size if layout == _PLAIN else max(0, size - 1) >> bits << bits
        start = read_exactly(self._view, block << bits, whole) if whole else b""
        return start + read_exactly(self._view, tail_at, size - whole)

    def _entries(self, data: bytes) -> Iterator[tuple[str, int]]:
        """Each block has its entries, then their names. Those become paths, so none may stray."""
        size = 1 << self.superblock.block_bits
        for block in (data[at : at + size] for at in range(0, len(data), size)):
            first = int.from_bytes(block[8:10], "little")
            if not 0 < first <= len(block) or first % _DIRENT.size:
                raise _damaged()
            entries = [*_DIRENT.iter_unpack(block[:first]), (0, len(block.rstrip(b"\0")))]
            for (number, start), (_, end) in pairwise(entries):
                name = block[start:end]
                if not name or b"/" in name or b"\0" in name:
                    raise _damaged()
                if name not in (b".", b".."):
                    yield name.decode("utf-8", "surrogateescape"), number

    def _xattrs(self, stored: bytes) -> Iterator[tuple[bytes, bytes]]:
        """A header, the numbers of those that it shares with other inodes, and then its own."""
        at = 12 + 4 * stored[4] if stored else 0
        if at > len(stored):
            raise _damaged()
        for (number,) in struct.iter_unpack("<I", stored[12:at]):
            start = (self.superblock.xattrs_at << self.superblock.block_bits) + 4 * number
            length, _, size = _XATTR.unpack(read_exactly(self._view, start, _XATTR.size))
            yield _xattr(read_exactly(self._view, start, _XATTR.size + length + size), 0)[0]
        while at < len(stored):
            found, at = _xattr(stored, at)
            yield found


def _xattr(data: bytes, at: int) -> tuple[tuple[bytes, bytes], int]:
    """Its name and value, and where the next begins."""
    length, prefix, size = _XATTR.unpack_from(data, at)
    value, end = at + _XATTR.size + length, at + _XATTR.size + length + size
    if end > len(data) or prefix not in _PREFIXES:
        raise _damaged()
    return (_PREFIXES[prefix] + data[at + _XATTR.size : value], data[value:end]), end + -end % 4
