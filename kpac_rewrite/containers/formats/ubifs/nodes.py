"""The nodes of UBIFS. Linux's fs/ubifs/ubifs-media.h has the format, and the names used here.

    superblock | 2 masters | log | table of space | orphans | main area: leaves, then the index

Each of these is a number of logical erase blocks, LEBs.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from ....errors import MalformedError
from ...container import mismatch
from ...views import View
from ..crc import crc32

MAGIC = b"\x31\x18\x10\x06"
COMMON = struct.Struct("<4sIQIB3x")  # Magic, checksum, sequence number, length and type.
INODE, DATA, ENTRY, ATTRIBUTE, _, PADDING, SUPERBLOCK, MASTER, _, INDEX, COMMIT = range(11)
"""Types of node. The first four are leaves, and types of key too."""
BLOCK = 4096
MAX_LEAF = 160 + BLOCK
BRANCH = struct.Struct("<IIIII")  # LEB, offset, length, and the two halves of the key.
INDEX_HEADER = struct.Struct("<HH")  # How many branches, and the level.
KEY_TYPE_SHIFT = 29
FIRST_MASTER, FIRST_LOG = 1, 3
BIG_TABLE = 0x2

_SUPERBLOCK = struct.Struct("<2xBBIIIIIQIIIIIII")
_MASTER = struct.Struct("<QQ8I6Q12I")


class Superblock(NamedTuple):
    key_hash: int
    key_fmt: int
    flags: int
    min_io_size: int
    leb_size: int
    leb_cnt: int
    max_leb_cnt: int
    max_bud_bytes: int
    log_lebs: int
    lpt_lebs: int
    orph_lebs: int
    jhead_cnt: int
    fanout: int
    lsave_cnt: int
    fmt_version: int

    @classmethod
    def of(cls, node: bytes) -> Superblock:
        return cls._make(_fields(_SUPERBLOCK, node))

    def into(self, node: bytes) -> bytes:
        return _with_fields(_SUPERBLOCK.pack(*self), node)

    @property
    def first_of_table(self) -> int:
        return FIRST_LOG + self.log_lebs

    @property
    def first_of_main(self) -> int:
        return self.first_of_table + self.lpt_lebs + self.orph_lebs

    def written(self, size: int) -> int:
        """What so many bytes take, since flash is written in whole units."""
        return size + -size % self.min_io_size


class Master(NamedTuple):
    highest_inum: int
    cmt_no: int
    flags: int
    log_lnum: int
    root_lnum: int
    root_offs: int
    root_len: int
    gc_lnum: int
    ihead_lnum: int
    ihead_offs: int
    index_size: int
    total_free: int
    total_dirty: int
    total_used: int
    total_dead: int
    total_dark: int
    lpt_lnum: int
    lpt_offs: int
    nhead_lnum: int
    nhead_offs: int
    ltab_lnum: int
    ltab_offs: int
    lsave_lnum: int
    lsave_offs: int
    lscan_lnum: int
    empty_lebs: int
    idx_lebs: int
    leb_cnt: int

    @classmethod
    def of(cls, node: bytes) -> Master:
        return cls._make(_fields(_MASTER, node))

    def into(self, node: bytes) -> bytes:
        return _with_fields(_MASTER.pack(*self), node)


def is_one(head: bytes) -> bool:
    return head.startswith(MAGIC) and head[20:21] == bytes([SUPERBLOCK])


def damaged() -> MalformedError:
    return MalformedError("the UBIFS image is damaged")


def read(view: View, offset: int, kind: int, most: int = MAX_LEAF) -> bytes:
    """The whole node there, if it is of that type and matches its checksum."""
    node = view.read(offset, most)
    if len(node) < COMMON.size:
        raise MalformedError("truncated: a node of the UBIFS image lies beyond its end")
    magic, crc, _, length, found = COMMON.unpack_from(node)
    if magic != MAGIC or found != kind or not COMMON.size <= length <= len(node):
        raise damaged()
    if crc32(node[8:length]) != crc:
        raise mismatch(f"the UBIFS node at byte {offset:,}", "its checksum")
    return node[:length]


def sequence_of(node: bytes) -> int:
    return int(COMMON.unpack_from(node)[2])


def make(kind: int, sequence: int, body: bytes) -> bytes:
    return sealed(COMMON.pack(MAGIC, 0, sequence, COMMON.size + len(body), kind) + body)


def sealed(node: bytes | bytearray) -> bytes:
    return MAGIC + struct.pack("<I", crc32(node[8:])) + node[8:]


def _fields(layout: struct.Struct, node: bytes) -> tuple[int, ...]:
    if len(node) < COMMON.size + layout.size:
        raise damaged()
    return layout.unpack_from(node, COMMON.size)


def _with_fields(fields: bytes, node: bytes) -> bytes:
    return sealed(node[: COMMON.size] + fields + node[COMMON.size + len(fields) :])
