"""The main area of a new UBIFS image: nodes one after another, and a B-tree over the leaves."""

from __future__ import annotations

import struct

import numpy as np

from ....arrays import Ints, ints
from ...views import Sink
from . import nodes
from .nodes import BRANCH, INDEX_HEADER, Superblock
from .space import Space

_PADDING_NODE = nodes.COMMON.size + 4
_PADDING_BYTE = b"\xce"
LEB, OFFSET, LENGTH, INODE, KEY = range(5)
"""The columns of an array of branches."""


def _erase_block(data: bytes | bytearray, superblock: Superblock) -> bytes:
    """Padded to a unit of writing, and erased after that."""
    gap, padding = superblock.written(len(data)) - len(data), b""
    if gap >= _PADDING_NODE:
        padding = nodes.make(nodes.PADDING, 0, struct.pack("<I", gap - _PADDING_NODE))
    padding = padding.ljust(gap, b"\0" if padding else _PADDING_BYTE)
    return bytes(data + padding).ljust(superblock.leb_size, b"\xff")


class MainArea:
    def __init__(self, superblock: Superblock, sink: Sink) -> None:
        self._superblock, self._sink, self._block = superblock, sink, bytearray()
        self._is_index = False
        self.spaces: list[Space] = []
        """Of each erase block that is done."""
        self.index_size = 0

    @property
    def head(self) -> tuple[int, int]:
        """The erase block and the offset for the next node."""
        return self._superblock.first_of_main + len(self.spaces), len(self._block)

    def add(self, node: bytes) -> tuple[int, int, int]:
        """Return its erase block, offset and length."""
        if len(self._block) + len(node) > self._superblock.leb_size:
            self.end_block()
        place = self.head
        self._block += node + b"\xff" * (-len(node) % 8)
        return *place, len(node)

    def end_block(self) -> None:
        superblock, used = self._superblock, len(self._block)
        self._sink.write(_erase_block(self._block, superblock))
        written = superblock.written(used)
        self.spaces.append(Space(superblock.leb_size - written, written - used, self._is_index))
        self._block.clear()

    def add_index(self, branches: Ints, sequence: int) -> tuple[tuple[int, ...], tuple[int, int]]:
        """Return the place of the root, which gets this `sequence` number, and the index's head."""
        self._is_index, fanout = True, self._superblock.fanout
        counts = [-(-len(branches) // fanout)]
        while counts[-1] > 1:
            counts.append(-(-counts[-1] // fanout))
        sequence -= sum(counts)
        for level in range(len(counts)):
            parents = []
            for first in range(0, len(branches), fanout):
                children, sequence = branches[first : first + fanout], sequence + 1
                body = INDEX_HEADER.pack(len(children), level) + children.astype("<u4").tobytes()
                node = nodes.make(nodes.INDEX, max(1, sequence), body)
                parents.append((*self.add(node), *children[0, INODE:]))
                self.index_size += len(node) + -len(node) % 8
            branches = ints(parents)
        leb, offset = self.head
        self.end_block()
        return tuple(branches[0, :INODE].tolist()), (leb, self._superblock.written(offset))


def branches_of(node: bytes) -> tuple[int, Ints]:
    """The level of a node of the index, and its branches."""
    start = nodes.COMMON.size + INDEX_HEADER.size
    count, level = INDEX_HEADER.unpack_from(node.ljust(start), nodes.COMMON.size)
    if not count or len(node) != start + count * BRANCH.size:
        raise nodes.damaged()
    return level, np.frombuffer(node, "<u4", offset=start).reshape(count, -1)
