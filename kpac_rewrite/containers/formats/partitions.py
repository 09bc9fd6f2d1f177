"""Partition tables, MBR and GPT: where the partitions lie, and the tables once some have moved."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...errors import MalformedError
from ..room import NoRoomError
from ..views import View, read_exactly

SECTOR = 512
REPAIR = "repair the partition table, as with `sfdisk` or `sgdisk`"

_MBR_ENTRY = struct.Struct("<B3xB3xII")  # Status, type, first sector and number of sectors.
_MBR_ENTRIES, _MBR_MAGIC = slice(446, 510), slice(510, 512)
_EXTENDED, _PROTECTIVE = (0x05, 0x0F, 0x85), 0xEE
_BY_NUMBER = b"\xfe\xff\xff"  # In place of a cylinder, a head and a sector.
_FIRST_LOGICAL, _MAX_PARTITIONS = 5, 256
_GPT_HEADER = struct.Struct("<12sII4sQQQQ16sQIII")
_GPT_ENTRY = struct.Struct("<16s16xQQ")  # Type, first sector and last sector.
_MAX_GPT_ENTRIES = 1 << 20


class Partition(NamedTuple):
    number: int
    start: int
    end: int
    type: int | bytes

    @property
    def name(self) -> str:
        return f"partition{self.number}"


class Moves(NamedTuple):
    """Each takes an offset in the old image, and gives that in the new one."""

    start: Callable[[int], int]
    end: Callable[[int], int]
    """For the end of a partition, or of a stretch that holds partitions."""


class _GptHeader(NamedTuple):
    signature: bytes
    size: int
    crc: int
    reserved: bytes
    own: int
    other: int
    first_usable: int
    last_usable: int
    identifier: bytes
    entries: int
    slots: int
    entry_size: int
    entries_crc: int


def has_table(head: bytes) -> bool:
    """Boot code ends in the same two bytes, so the entries must make sense too."""
    if len(head) <= SECTOR or head[_MBR_MAGIC] != b"\x55\xaa":
        return False
    entries = list(_MBR_ENTRY.iter_unpack(head[_MBR_ENTRIES]))
    is_sane = all(status in (0, 0x80) for status, *_ in entries)
    return is_sane and any(kind and first and count for _, kind, first, count in entries)


class Table:
    def __init__(self, view: View) -> None:
        self._view, self._sector = view, SECTOR
        self._gpt: _GptHeader | None = None
        self._links: dict[int, int] = {0: 0}
        """The sector of each table of an MBR, and that from which its link to the next counts."""
        self.backup = range(0)
        """The second copy of a GPT, which may lie beyond the image's end."""
        is_gpt = any(kind == _PROTECTIVE for _, kind, _, _ in self._mbr_entries(0))
        found = self._read_gpt() if is_gpt else self._read_mbr()
        self.partitions = sorted(found, key=lambda each: each.start)

    @property
    def structures(self) -> list[range]:
        """The parts of the table that may lie after a partition."""
        links = (range(each * SECTOR, (each + 1) * SECTOR) for each in self._links)
        return [*links, *filter(None, [self.backup])]

    def moved(self, moves: Moves) -> Iterator[tuple[int, bytes]]:
        """What to write over the new image, and where."""
        for table, extended in self._links.items():
            yield moves.start(table * SECTOR), self._moved_mbr(table, extended, moves)
        if self._gpt:
            yield from self._moved_gpt(self._gpt, moves)

    def _mbr_entries(self, sector: int) -> list[tuple[int, ...]]:
        table = read_exactly(self._view, sector * SECTOR, SECTOR)
        return list(_MBR_ENTRY.iter_unpack(table[_MBR_ENTRIES]))

    def _read_mbr(self) -> Iterator[Partition]:
        for number, (_, kind, first, count) in enumerate(self._mbr_entries(0), 1):
            if kind in _EXTENDED:
                yield from self._read_logical(first)
            elif count:
                yield Partition(number, first * SECTOR, (first + count) * SECTOR, kind)

    def _read_logical(self, extended: int) -> Iterator[Partition]:
        """A chain of tables. Each places a partition from itself, and the next from the first."""
        table, number = extended, _FIRST_LOGICAL
        for _ in range(_MAX_PARTITIONS):
            self._links[table] = extended
            entries = [entry for entry in self._mbr_entries(table) if entry[3]]
            for _, kind, first, count in entries:
                if kind not in _EXTENDED:
                    start = (table + first) * SECTOR
                    yield Partition(number, start, start + count * SECTOR, kind)
                    number += 1
            links = [first for _, kind, first, _ in entries if kind in _EXTENDED]
            if not links:
                return
            table = extended + links[0]
        raise MalformedError("the chain of logical partitions has no end", REPAIR)

    def _moved_mbr(self, table: int, extended: int, moves: Moves) -> bytes:
        data = bytearray(self._view.read(table * SECTOR, SECTOR))
        for index, (_, kind, first, count) in enumerate(self._mbr_entries(table)):
            if not count or (kind == _PROTECTIVE and count == (1 << 32) - 1):
                continue
            base = (extended if kind in _EXTENDED else table) * SECTOR
            scale = self._sector
            start, end = base + first * scale, base + (first + count) * scale
            new_start, new_end = moves.start(start), moves.end(end)
            if (new_start, new_end) == (start, end):
                continue
            if new_end >= scale << 32 and kind != _PROTECTIVE:
                raise NoRoomError("the disk would outgrow its MBR", "ask --grow for less")
            at = _MBR_ENTRIES.start + index * _MBR_ENTRY.size
            if new_start != start:
                data[at + 1 : at + 4] = _BY_NUMBER
            if kind != _PROTECTIVE:
                data[at + 5 : at + 8] = _BY_NUMBER
            count = min((new_end - new_start) // scale, (1 << 32) - 1)
            struct.pack_into("<II", data, at + 8, (new_start - moves.start(base)) // scale, count)
        return bytes(data)

    def _read_gpt(self) -> Iterator[Partition]:
        view = self._view
        sector = next((size for size in (512, 4096) if view.read(size, 8) == b"EFI PART"), None)
        if sector is None:
            raise MalformedError("the GPT's header is missing", REPAIR)
        self._sector, raw = sector, read_exactly(view, sector, sector)
        self._gpt = header = _GptHeader._make(_GPT_HEADER.unpack_from(raw))
        if not _GPT_HEADER.size <= header.size <= sector or _sealed(header, raw) != raw:
            raise MalformedError("the GPT's header does not match its checksum", REPAIR)
        size = header.slots * header.entry_size
        if header.entry_size < _GPT_ENTRY.size or size > _MAX_GPT_ENTRIES:
            cause = f"the GPT has {header.slots:,} entries of {header.entry_size:,} bytes"
            raise MalformedError(cause, REPAIR)
        self._entries = read_exactly(view, header.entries * sector, size)
        if zlib.crc32(self._entries) != header.entries_crc:
            raise MalformedError("the GPT's entries do not match their checksum", REPAIR)
        if header.other > header.last_usable:  # genimage can leave it out.
            end = (header.other + 1) * sector
            self.backup = range(end - sector - size - -size % sector, end)
        for index in range(header.slots):
            kind, start, last = _GPT_ENTRY.unpack_from(self._entries, index * header.entry_size)
            if any(kind):
                yield Partition(index + 1, start * sector, (last + 1) * sector, kind)

    def _moved_gpt(self, old: _GptHeader, moves: Moves) -> Iterator[tuple[int, bytes]]:
        sector, entries = self._sector, bytearray(self._entries)
        for each in self.partitions:
            place = moves.start(each.start) // sector, moves.end(each.end) // sector - 1
            struct.pack_into("<QQ", entries, (each.number - 1) * old.entry_size + 32, *place)
        header = old._replace(
            last_usable=moves.end((old.last_usable + 1) * sector) // sector - 1,
            other=moves.start(old.other * sector) // sector,
            entries_crc=zlib.crc32(entries),
        )
        copies = [header]
        if self.backup and self.backup.stop <= self._view.size:
            start = moves.start(self.backup.start) // sector
            copies.append(header._replace(own=header.other, other=header.own, entries=start))
        for one in copies:
            yield one.own * sector, _sealed(one, self._view.read(sector, sector))
            yield one.entries * sector, bytes(entries)


def _sealed(header: _GptHeader, sector: bytes) -> bytes:
    """The sector with this header, and its checksum."""
    rest = sector[_GPT_HEADER.size :]
    crc = zlib.crc32((_GPT_HEADER.pack(*header._replace(crc=0)) + rest)[: header.size])
    return _GPT_HEADER.pack(*header._replace(crc=crc)) + rest
