"""The table of UBIFS that has each erase block's free and dirty space, the LPT.

It is a tree with four branches to a node, as high as the largest size of the file system needs. Its
nodes are packed bit by bit. Linux's fs/ubifs/lpt.c reads it, and lprops.c has the totals.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from ..crc import CRC_16, short_crc
from . import nodes
from .nodes import Master, Superblock

_LEAF, _INNER, _OWN_SPACE, _SAVED = range(4)
_FANOUT, _TYPE_BITS = 4, 4
_SMALLEST_WRITE = 56


class Space(NamedTuple):
    free: int
    dirty: int
    is_index: bool = False


def with_totals(master: Master, spaces: list[Space], superblock: Superblock) -> Master:
    """Space is dead where nothing fits, and dark where the largest node may not."""
    size = superblock.leb_size
    dead, dark = superblock.written(_SMALLEST_WRITE), superblock.written(nodes.MAX_LEAF)
    left = [each.free + each.dirty for each in spaces if not each.is_index]
    darks = (
        each - _SMALLEST_WRITE if dark <= each < dark + _SMALLEST_WRITE else min(each, dark)
        for each in left
        if each >= dead
    )
    return master._replace(
        total_free=sum(each.free for each in spaces),
        total_dirty=sum(each.dirty for each in spaces),
        total_used=sum(size - each for each in left),
        total_dead=sum(each for each in left if each < dead),
        total_dark=sum(darks),
        empty_lebs=sum(each.free == size for each in spaces),
        idx_lebs=len(spaces) - len(left),
    )


class Table:
    """`blocks` are its erase blocks, and `master` leads to it."""

    def __init__(self, spaces: list[Space], superblock: Superblock, master: Master) -> None:
        self._superblock, self._is_big = superblock, bool(superblock.flags & nodes.BIG_TABLE)
        self._blocks = [bytearray()]
        self._number_bits = (-(-superblock.max_leb_cnt // _FANOUT) - 1).bit_length() * self._is_big
        first = superblock.first_of_table
        leb, offset = self._add_tree(spaces)
        master = master._replace(lpt_lnum=first + leb, lpt_offs=offset)
        if self._is_big:
            leb, offset = self._add(self._saved())
            master = master._replace(lsave_lnum=first + leb, lsave_offs=offset)
        leb, offset = self._add(self._own_space())
        self._blocks[-1][offset:] = self._own_space()
        self.master = master._replace(
            ltab_lnum=first + leb,
            ltab_offs=offset,
            nhead_lnum=first + leb,
            nhead_offs=superblock.written(len(self._blocks[-1])),
        )
        self.blocks = [each.ljust(superblock.leb_size, b"\xff") for each in self._every_block()]

    def _every_block(self) -> list[bytearray]:
        if len(self._blocks) > self._superblock.lpt_lebs:
            raise nodes.damaged()
        return self._blocks + [bytearray()] * (self._superblock.lpt_lebs - len(self._blocks))

    def _add(self, node: bytes) -> tuple[int, int]:
        if len(self._blocks[-1]) + len(node) > self._superblock.leb_size:
            self._blocks.append(bytearray())
        self._blocks[-1] += node
        return len(self._blocks) - 1, len(self._blocks[-1]) - len(node)

    def _add_tree(self, spaces: list[Space]) -> tuple[int, int]:
        """Return the place of its root."""
        superblock, size = self._superblock, self._superblock.leb_size
        bits, places = size.bit_length() - 3, []
        for number, first in enumerate(range(0, len(spaces), _FANOUT)):
            fields = [(number, self._number_bits)]
            for each in [*spaces[first : first + _FANOUT], *[Space(size, 0)] * _FANOUT][:_FANOUT]:
                fields += (each.free >> 3, bits), (each.dirty >> 3, bits), (each.is_index, 1)
            places.append(self._add(_packed(_LEAF, fields)))
        most = -(-(superblock.max_leb_cnt - superblock.first_of_main) // _FANOUT)
        absent = [(superblock.lpt_lebs, 0)] * _FANOUT
        for row in reversed(range(max(1, ((most - 1).bit_length() + 1) // 2))):
            children, places = places, []
            for column, first in enumerate(range(0, len(children), _FANOUT)):
                fields = [(_number(row, column), self._number_bits)]
                for leb, offset in [*children[first : first + _FANOUT], *absent][:_FANOUT]:
                    fields.append((leb, superblock.lpt_lebs.bit_length()))
                    fields.append((offset, (size - 1).bit_length()))
                places.append(self._add(_packed(_INNER, fields)))
        return places[0]

    def _saved(self) -> bytes:
        """Erase blocks for the kernel to look at first. It passes over those that do not exist."""
        superblock = self._superblock
        chosen = (superblock.first_of_main + n for n in range(superblock.lsave_cnt))
        return _packed(
            _SAVED, ((each, (superblock.max_leb_cnt - 1).bit_length()) for each in chosen)
        )

    def _own_space(self) -> bytes:
        size, fields = self._superblock.leb_size, []
        for block in self._every_block():
            written = self._superblock.written(len(block))
            fields += [size - written, written - len(block)]
        return _packed(_OWN_SPACE, ((each, size.bit_length()) for each in fields))


def _number(row: int, column: int) -> int:
    """A one, and then the column's digits in base four, the lowest first."""
    number = 1
    for digit in range(row):
        number = number * _FANOUT + column // _FANOUT**digit % _FANOUT
    return number


def _packed(kind: int, fields: Iterable[tuple[int, int]]) -> bytes:
    """Each field is a value and its number of bits."""
    value, length = kind, _TYPE_BITS
    for field, bits in fields:
        value |= field % (1 << bits) << length
        length += bits
    body = value.to_bytes(-(-length // 8), "little")
    return struct.pack("<H", short_crc(body, CRC_16)) + body
