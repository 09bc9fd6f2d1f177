"""UBI images, as ubinize makes them. The members are the volumes, by their names.

    erase block:  header | volume's header | a logical block of one volume

The first two hold the table of volumes, and each volume's blocks follow in order. mtd-utils has
nothing that reads such an image, so nothing could tell ubinize how to make it again. The headers
are copied here instead, and the result is the same as ubinize's.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack
from dataclasses import dataclass, field

from ...errors import MalformedError, UnsupportedError
from ...names import printable
from ..budget import MEMBER_COST, Budget
from ..container import Format, Member, Probe, Role, Writing, mismatch
from ..room import require_free, too_full
from ..views import Sink, View, copy, gathered, read_exactly
from . import ubifs
from .crc import crc32
from .padding import Padding

_MAGIC, _VOLUME_MAGIC = b"UBI#\1", b"UBI!\1"
_HEADER_SIZE = 64
_OFFSETS = struct.Struct(">16xII")  # Of the volume's header, and of the data.
_VOLUME = struct.Struct(">5sB2xII4xIIII4xQ")
_NUMBER, _STATIC_SIZES, _DATA_CRC = 12, 20, 32
_RECORD, _RECORD_SIZE, _MAX_VOLUMES = struct.Struct(">I4xIBBH128sB"), 172, 128
_TABLE_ID, _TABLE_COPIES = 0x7FFFEFFF, 2
_STATIC, _AUTORESIZE = 2, 1
_MAX_ERASE_BLOCK = 16 << 20
_BEFORE = "harden the image that ubinize has made, or its volumes before that"


@dataclass
class _Volume:
    first: int
    """The offset of its first erase block."""
    is_static: bool
    room: int
    """How much of each block it uses."""
    extents: list[tuple[int, int]] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)


class Ubi(Format):
    kind = "ubi"
    is_tight = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.head.startswith(_MAGIC)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view = view
        self._header_at, self._data_at = _OFFSETS.unpack_from(_header(view, 0))
        self._block = view.read(0, _MAX_ERASE_BLOCK + len(_MAGIC)).find(_MAGIC, self._data_at)
        if not _HEADER_SIZE <= self._header_at <= self._data_at - _HEADER_SIZE < self._block:
            raise MalformedError("the UBI image is truncated, or its first header is damaged")
        self._volumes: dict[int, _Volume] = {}
        self._end = 0
        while view.read(self._end + self._header_at, len(_VOLUME_MAGIC)) == _VOLUME_MAGIC:
            budget.spend(MEMBER_COST)
            self._read_block(self._end)
            self._end += self._block
        rest = range(self._end + self._header_at, view.size, self._block)
        if any(view.read(at, len(_VOLUME_MAGIC)) == _VOLUME_MAGIC for at in rest):
            raise _used()
        self._padding = Padding(view, self._end)
        tables = self._volumes.get(_TABLE_ID)
        if not tables or tables.first or len(tables.extents) != _TABLE_COPIES:
            raise MalformedError("the UBI image lacks its table of volumes")
        size = min(_MAX_VOLUMES, tables.room // _RECORD_SIZE) * _RECORD_SIZE
        self._table = read_exactly(view, self._data_at, size)
        self._members = {key: self._member(key) for key in self._volumes if key != _TABLE_ID}
        self.members = list(self._members.values())

    def check(self, member: Member) -> None:
        volume = next(self._volumes[key] for key in self._members if self._members[key] is member)
        for extent, crc in zip(volume.extents, volume.checksums, strict=True):
            if volume.is_static and crc32(self._view.read(*extent)) != crc:
                raise mismatch(member.names[0], "the checksums of its blocks")

    def write(self, sink: Sink, writing: Writing) -> None:
        table, written = bytearray(self._table), _TABLE_COPIES * self._block
        for key, member in self._members.items():
            if member.new is not None:
                record = bytearray(self._record(key))
                struct.pack_into(">I", record, 0, self._reserved(key, member.new, writing.grow))
                table[key * _RECORD_SIZE : (key + 1) * _RECORD_SIZE] = _sealed(record)
        for start, _ in self._volumes[_TABLE_ID].extents:
            copy(self._view, sink, start - self._data_at, start)
            sink.write(table)
            copy(self._view, sink, start + len(table), start - self._data_at + self._block)
        for key, member in self._members.items():
            written += self._write_volume(self._volumes[key], member.new or member.contents, sink)
        if self._padding.is_data:  # Such as the blocks that mark the end for OpenWrt.
            copy(self._view, sink, self._end)
        elif self._padding.is_slot:
            self._padding.write(sink, written, "the UBI image", writing)

    def _read_block(self, start: int) -> None:
        read_exactly(self._view, start + self._block - 1, 1)
        _header(self._view, start)
        header = _VOLUME.unpack_from(_header(self._view, start + self._header_at))
        _, kind, key, number, size, _, unused, crc, sequence = header
        room = self._block - self._data_at - unused
        volume = self._volumes.setdefault(key, _Volume(start, kind == _STATIC, room))
        if (
            sequence
            or start != volume.first + number * self._block
            or number != len(volume.extents)
        ):
            raise _used()
        if room <= 0 or size > room:
            raise MalformedError(f"the UBI header at byte {start:,} is damaged")
        volume.extents.append((start + self._data_at, size if volume.is_static else room))
        volume.checksums.append(crc)

    def _record(self, key: int) -> bytes:
        record = self._table[key * _RECORD_SIZE :][:_RECORD_SIZE]
        if len(record) < _RECORD_SIZE or _sealed(record) != record:
            raise mismatch("the table of volumes", "its checksums")
        return record

    def _member(self, key: int) -> Member:
        *_, length, name, _ = _RECORD.unpack_from(self._record(key))
        extents = self._volumes[key].extents
        contents = gathered(self._view, extents, sum(size for _, size in extents))
        text = name[:length].decode("utf-8", "surrogateescape") or f"volume{key}"
        return Member((text,), contents, Role.PARTITION)

    def _reserved(self, key: int, new: View, grow: int | None) -> int:
        """In blocks. A volume that was given no size has that of its contents, and follows it."""
        volume, what = self._volumes[key], f"the volume {printable(self._members[key].names[0])}"
        reserved, *_, flags = _RECORD.unpack_from(self._record(key))
        before, after = len(volume.extents), -(-new.size // volume.room)
        is_written = ubifs.is_one(new.read(0, 32)) and not flags & _AUTORESIZE
        if grow is not None and is_written:
            return int(max(reserved, after + -(-grow // volume.room)))
        if reserved == before:
            return after
        if grow is None and is_written:
            sizes = (volume.room * each for each in (reserved, reserved - before, reserved - after))
            require_free(what, *sizes)
        if grow is None and after > reserved and not flags & _AUTORESIZE:
            raise too_full(what, (after - reserved) * volume.room)
        return int(max(reserved, after))

    def _write_volume(self, volume: _Volume, contents: View, sink: Sink) -> int:
        start = bytearray(self._view.read(volume.first, self._data_at))
        place = slice(self._header_at, self._header_at + _HEADER_SIZE)
        header, blocks = start[place], -(-contents.size // volume.room)
        for number in range(blocks):
            data = contents.read(number * volume.room, volume.room)
            struct.pack_into(">I", header, _NUMBER, number)
            if volume.is_static:
                struct.pack_into(">II", header, _STATIC_SIZES, len(data), blocks)
                struct.pack_into(">I", header, _DATA_CRC, crc32(data))
            start[place] = _sealed(header)
            sink.write((start + data).ljust(self._block, b"\xff"))
        return blocks * self._block


def _header(view: View, offset: int) -> bytes:
    header = read_exactly(view, offset, _HEADER_SIZE)
    if _sealed(header) != header:
        raise mismatch(f"the UBI header at byte {offset:,}", "its checksum")
    return header


def _sealed(data: bytes | bytearray) -> bytes:
    return bytes(data[:-4]) + struct.pack(">I", crc32(data[:-4]))


def _used() -> UnsupportedError:
    return UnsupportedError("a UBI image from flash that has been in use", _BEFORE)
