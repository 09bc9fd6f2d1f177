"""Disk images with an MBR or a GPT. The members are the partitions, numbered as Linux numbers them.

A partition keeps its place and size, so the tables, and boot loaders between the partitions, are
copied without being understood any further.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple

from ...errors import MalformedError
from ..budget import MEMBER_COST, Budget
from ..container import Format, Member, Probe, Role, Writing, too_full
from ..views import Bytes, Sink, Slice, View, copy, read_exactly, skip_zeros
from . import ext, squashfs, verity

_SECTOR = 512
_MBR_ENTRY = struct.Struct("<B3xB3xII")  # Status, type, first sector and number of sectors.
_MBR_ENTRIES, _MBR_MAGIC = slice(446, 510), slice(510, 512)
_EXTENDED, _PROTECTIVE = (0x05, 0x0F, 0x85), 0xEE
_FIRST_LOGICAL, _MAX_PARTITIONS = 5, 256
# Size and CRC of the header; then sector, number, size and CRC of the entries.
_GPT_HEADER = struct.Struct("<12xII52xQIII")
_GPT_ENTRY = struct.Struct("<16s16xQQ")  # Type, first sector and last sector.
_MAX_GPT_ENTRIES = 1 << 20
_REPAIR = "repair the partition table, as with `sfdisk` or `sgdisk`"


class _Partition(NamedTuple):
    number: int
    start: int
    end: int

    @property
    def name(self) -> str:
        return f"partition{self.number}"


class Disk(Format):
    kind = "disk"

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Boot code ends in the same two bytes, so the entries must make sense too."""
        head = probe.head
        if probe.compression or len(head) <= _SECTOR or head[_MBR_MAGIC] != b"\x55\xaa":
            return False
        entries = list(_MBR_ENTRY.iter_unpack(head[_MBR_ENTRIES]))
        is_sane = all(status in (0, 0x80) for status, *_ in entries)
        return is_sane and any(kind and first and count for _, kind, first, count in entries)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view = view
        is_gpt = any(kind == _PROTECTIVE for _, kind, _, _ in _mbr_entries(view, 0))
        self._partitions: dict[_Partition, Member] = {}
        for each in sorted(_gpt(view) if is_gpt else _mbr(view), key=lambda each: each.start):
            budget.spend(MEMBER_COST)
            if not _SECTOR <= each.start < each.end:
                raise MalformedError(f"{each.name} has an impossible place", _REPAIR)
            if self._partitions and each.start < (last := next(reversed(self._partitions))).end:
                raise MalformedError(f"{each.name} overlaps {last.name}", _REPAIR)
            # An image may stop where its last file system does. That tells if it was cut short.
            if each.start >= view.size:
                raise MalformedError(f"truncated: {each.name} starts beyond the end")
            contents = Slice(view, each.start, min(each.end, view.size) - each.start)
            self._partitions[each] = Member((each.name,), contents, Role.PARTITION)
        everything = self._partitions.values()
        sizes = [size for each in everything for size in _data_sizes(each.contents)]
        self._trees = [
            each
            for each in everything
            if verity.is_hash_tree(each.contents) or verity.is_bare_tree(each.contents, sizes)
        ]
        self._signatures = [m for m in everything if verity.is_root_hash_signature(m.contents)]
        self.members = [m for m in everything if m not in (*self._trees, *self._signatures)]

    def broken_by(self, members: Iterable[Member]) -> str | None:
        return verity.DESCRIPTION if self._trees_over(members) else None

    def write(self, sink: Sink, writing: Writing) -> None:
        if trees := self._trees_over(each for each in self.members if each.new is not None):
            for stale in (*trees, *self._signatures):
                stale.new = Bytes(b"")
        done = 0
        for partition, member in self._partitions.items():
            if member.new is None:
                continue
            size = min(member.new.size, room := partition.end - partition.start)
            # An archive drags the partition's free space along. Some zeros may be its own.
            if member.new.size > room and skip_zeros(member.new, room - 1024) < member.new.size:
                remedy = "make it larger, or leave files out with --exclude"
                raise too_full(partition.name, member.new.size - room, remedy)
            copy(self._view, sink, done, partition.start)
            copy(member.new, sink, 0, size)
            done = partition.start + max(size, member.contents.size)
            sink.skip(done - partition.start - size)
        copy(self._view, sink, min(done, self._view.size))

    def _trees_over(self, members: Iterable[Member]) -> list[Member]:
        data = [member.contents for member in members]
        return [t for t in self._trees if any(_covers(t.contents, each) for each in data)]


def _covers(tree: View, data: View) -> bool:
    if verity.is_hash_tree(tree):
        return verity.covers(tree, data)
    return verity.is_bare_tree(tree, _data_sizes(data))


def _data_sizes(partition: View) -> list[int]:
    """What a hash tree may have been made for: the file system in it, or all of it."""
    size = ext.size_of(partition) or squashfs.size_of(partition)
    return [size, partition.size] if size else []


def _mbr_entries(view: View, sector: int) -> list[tuple[int, ...]]:
    table = read_exactly(view, sector * _SECTOR, _SECTOR)
    return list(_MBR_ENTRY.iter_unpack(table[_MBR_ENTRIES]))


def _mbr(view: View) -> Iterator[_Partition]:
    for number, (_, kind, first, count) in enumerate(_mbr_entries(view, 0), 1):
        if kind in _EXTENDED:
            yield from _logical(view, first)
        elif count:
            yield _Partition(number, first * _SECTOR, (first + count) * _SECTOR)


def _logical(view: View, extended: int) -> Iterator[_Partition]:
    """A chain of tables. Each places a partition from itself, and the next table from the first."""
    table, number = extended, _FIRST_LOGICAL
    for _ in range(_MAX_PARTITIONS):
        entries = [entry for entry in _mbr_entries(view, table) if entry[3]]
        for _, kind, first, count in entries:
            if kind not in _EXTENDED:
                start = (table + first) * _SECTOR
                yield _Partition(number, start, start + count * _SECTOR)
                number += 1
        links = [first for _, kind, first, _ in entries if kind in _EXTENDED]
        if not links:
            return
        table = extended + links[0]
    raise MalformedError("the chain of logical partitions has no end", _REPAIR)


def _gpt(view: View) -> Iterator[_Partition]:
    sector = next((size for size in (512, 4096) if view.read(size, 8) == b"EFI PART"), None)
    if sector is None:
        raise MalformedError("the GPT's header is missing", _REPAIR)
    header = read_exactly(view, sector, sector)
    size, crc, first, count, entry_size, entries_crc = _GPT_HEADER.unpack_from(header)
    if size < _GPT_HEADER.size or zlib.crc32(header[:16] + bytes(4) + header[20:size]) != crc:
        raise MalformedError("the GPT's header does not match its checksum", _REPAIR)
    if entry_size < _GPT_ENTRY.size or count * entry_size > _MAX_GPT_ENTRIES:
        raise MalformedError(f"the GPT has {count:,} entries of {entry_size:,} bytes", _REPAIR)
    entries = read_exactly(view, first * sector, count * entry_size)
    if zlib.crc32(entries) != entries_crc:
        raise MalformedError("the GPT's entries do not match their checksum", _REPAIR)
    for index in range(count):
        kind, start, last = _GPT_ENTRY.unpack_from(entries, index * entry_size)
        if any(kind):
            yield _Partition(index + 1, start * sector, (last + 1) * sector)
