"""Disk images with an MBR or a GPT. The members are the partitions, numbered as Linux numbers them.

A partition keeps its place and size, and all around it is copied, unless --grow lets it be larger.
It then takes the blank space that follows it, and if that is too little, all later ones move up.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack, closing
from itertools import pairwise

from ...errors import MalformedError
from ..budget import MEMBER_COST, Budget
from ..container import Format, Member, Probe, Role, Writing
from ..room import NoRoomError, too_full
from ..views import Bytes, Sink, Slice, Spool, View, copy, skip_zeros
from . import erofs, ext, fat, squashfs, verity
from .partitions import REPAIR, SECTOR, Moves, Partition, Table, has_table

_GRAIN = 1 << 20
_ERASE_BLOCK = 4 << 20  # That of a card. Partitions that move stay aligned to it.


class Disk(Format):
    kind = "disk"
    is_tight = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.compression is None and has_table(probe.head)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view, self._table = view, Table(view)
        self._partitions: dict[Partition, Member] = {}
        for before, each in pairwise([None, *self._table.partitions]):
            assert each is not None
            budget.spend(MEMBER_COST)
            if not SECTOR <= each.start < each.end:
                raise MalformedError(f"{each.name} has an impossible place", REPAIR)
            if before and each.start < before.end:
                raise MalformedError(f"{each.name} overlaps {before.name}", REPAIR)
            # An image may stop where its last file system does, with empty partitions to come.
            if each.start < view.size:
                contents = Slice(view, each.start, min(each.end, view.size) - each.start)
                self._partitions[each] = Member((each.name,), contents, Role.PARTITION)
            elif self._table.backup or not self._partitions:
                raise MalformedError(f"truncated: {each.name} starts beyond the end")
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
        growth = {p: _lacking(p, m.new) for p, m in self._partitions.items() if m.new is not None}
        for partition, lacks in growth.items():
            if lacks and writing.grow is None:
                raise too_full(partition.name, lacks)
        if not any(growth.values()):
            return self._write(sink, Moves(int, int))
        with closing(Spool()) as image:
            moves = self._making_room(growth)
            self._write(image, moves)
            for offset, data in self._table.moved(moves):
                image.put(offset, data)
            copy(image, sink)

    def _write(self, sink: Sink, moves: Moves) -> None:
        view, written = self._view, 0

        def add(source: View, start: int, end: int, place: int) -> None:
            """Less its first bytes, if a partition has grown over those."""
            nonlocal written
            start, place = start + max(0, written - place), max(place, written)
            if start < end:
                sink.skip(place - written)
                copy(source, sink, start, end)
                written = place + end - start

        done = 0
        for partition, member in self._partitions.items():
            start, new = moves.start(partition.start), member.new or member.contents
            add(view, done, partition.start, moves.start(done))
            add(new, 0, min(new.size, moves.end(partition.end) - start), start)
            done = partition.end
        add(view, done, view.size, moves.start(done))
        sink.skip(max(0, moves.end(view.size) - written))

    def _making_room(self, lacking: dict[Partition, int]) -> Moves:
        """Partitions that had one size and type keep one size, since they may be A/B slots."""
        partitions, view = self._table.partitions, self._view
        slots: dict[tuple[int, int | bytes], int] = {}
        for each, lacks in lacking.items():
            key = each.end - each.start, each.type
            slots[key] = max(slots.get(key, 0), lacks + -lacks % _GRAIN)
        starts = [each.start for each in partitions]
        starts += [*(each.start for each in self._table.structures), view.size]
        ends, shifts = {}, {}
        for each in partitions:
            if growth := slots.get((each.end - each.start, each.type), 0):
                following = min((at for at in starts if at >= each.end), default=each.end)
                blank = max(0, min(following, skip_zeros(view, each.end)) - each.end)
                lacks = max(0, growth - blank)
                ends[each.end], shifts[each.end] = growth, lacks + -lacks % _ERASE_BLOCK
        self._check_nothing_else_moves(min((at for at in shifts if shifts[at]), default=view.size))

        def start(offset: int) -> int:
            return offset + sum(shift for at, shift in shifts.items() if at <= offset)

        def end(offset: int) -> int:
            inside = (start(at - 1) + 1 + growth for at, growth in ends.items() if at <= offset)
            return max([start(offset - 1) + 1, *inside])

        return Moves(start, end)

    def _check_nothing_else_moves(self, offset: int) -> None:
        """Whatever reads data outside the partitions finds it by its place."""
        known = (range(each.start, each.end) for each in self._table.partitions)
        pieces = sorted((*known, *self._table.structures), key=lambda piece: piece.start)
        for piece in (*pieces, range(self._view.size, self._view.size)):
            if (found := skip_zeros(self._view, offset)) < min(piece.start, self._view.size):
                cause = f"the data at byte {found:,} is in no partition, and would have to move"
                raise NoRoomError(cause, "build the image with larger partitions")
            offset = max(offset, piece.stop)

    def _trees_over(self, members: Iterable[Member]) -> list[Member]:
        data = [member.contents for member in members]
        return [t for t in self._trees if any(_covers(t.contents, each) for each in data)]


def _lacking(partition: Partition, new: View) -> int:
    """An archive drags the partition's free space along. Some zeros may be its own."""
    room = partition.end - partition.start
    is_spare = not _data_sizes(new) and skip_zeros(new, max(0, room - 1024)) >= new.size
    return 0 if is_spare else max(0, new.size - room)


def _covers(tree: View, data: View) -> bool:
    if verity.is_hash_tree(tree):
        return verity.covers(tree, data)
    return verity.is_bare_tree(tree, _data_sizes(data))


def _data_sizes(partition: View) -> list[int]:
    """What a hash tree may have been made for: the file system in it, or all of it."""
    sizes = (each.size_of(partition) for each in (ext, squashfs, erofs, fat))
    size = next(filter(None, sizes), None)
    return [size, partition.size] if size else []
