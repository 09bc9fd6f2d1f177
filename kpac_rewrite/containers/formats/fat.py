"""FAT12, FAT16 and FAT32 file systems, as boot partitions have them.

    boot sector ... | table | table | root directory, but on FAT32 | clusters from number 2 on

A file keeps its directory entry, and its chain of clusters grows or shrinks at the end. mtools
could only make a new file in its place, with other times and another short name. To grow, the
tables get more sectors and all after them moves up, which changes no cluster's number.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...arrays import Ints, ints
from ...errors import MalformedError
from ...names import printable
from ..budget import Budget
from ..container import Format, Member, Names, Probe, Writing
from ..room import NoRoomError, require_free
from ..views import Sink, Spool, View, chunks, copy, gathered, read_exactly
from .padding import copy_after

_BOOT = struct.Struct("<11xHBHBHHxH8xIIH2xIHH")
_SECTORS_16, _TABLE_SECTORS_16, _SECTORS_32, _TABLE_SECTORS_32 = 19, 22, 32, 36
_ENTRY = struct.Struct("<8s3sBB7xH4xHI")
_TIME, _SIZE = 22, 28
_FREE_COUNT, _UNKNOWN = 488, 0xFFFFFFFF
_LABEL, _DIRECTORY, _LONG_NAME, _DELETED = 0x08, 0x10, 0x0F, 0xE5
_LOWER_BASE, _LOWER_SUFFIX = 0x08, 0x10
_MOST_CLUSTERS = {12: 4084, 16: 65524, 32: 0x0FFFFFF4}
_FIRST = 2
_MAX_DIRECTORY = 65536 * _ENTRY.size
_REPAIR = "repair it with `fsck.fat`"


class _Layout(NamedTuple):
    """Sizes are in bytes."""

    sector: int
    cluster: int
    reserved: int
    tables: int
    table: int
    root: int
    size: int
    bits: int

    @property
    def data(self) -> int:
        return self.reserved + self.tables * self.table + self.root

    @property
    def clusters(self) -> int:
        return (self.size - self.data) // self.cluster

    @property
    def last_link(self) -> int:
        """What ends a chain, as do the seven values below it."""
        return (1 << min(self.bits, 28)) - 1

    def with_more(self, clusters: int) -> _Layout:
        clusters += self.clusters
        # Whole clusters, so that those after the tables stay aligned.
        lacks = max(0, -(-(clusters + _FIRST) * self.bits // 8) - self.table)
        grown = self._replace(table=self.table + lacks + -lacks % self.cluster)
        return grown._replace(size=grown.data + clusters * self.cluster)


class _File(NamedTuple):
    entry: int
    """Where its directory entry lies."""
    chain: Ints


def size_of(view: View) -> int | None:
    """What the file system takes, if there is one."""
    head = view.read(0, 512)
    return _layout(head).size if _is_fat(head) else None


def _is_fat(head: bytes) -> bool:
    return head[510:512] == b"\x55\xaa" and (head[54:58] == b"FAT1" or head[82:87] == b"FAT32")


def _layout(head: bytes) -> _Layout:
    sector, cluster, reserved, tables, root, few, table, many, table_32, *_ = _BOOT.unpack_from(
        head
    )
    root = -(-root * _ENTRY.size // max(sector, 1))
    found = _Layout(
        sector=sector,
        cluster=cluster * sector,
        reserved=reserved * sector,
        tables=tables,
        table=(table or table_32) * sector,
        root=root * sector,
        size=(few or many) * sector,
        bits=32,
    )
    if not table or not found.cluster:
        return found
    return found._replace(bits=12 if found.clusters <= _MOST_CLUSTERS[12] else 16)


class Fat(Format):
    kind = "fat"
    is_tight = True
    is_for_booting = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.compression is None and _is_fat(probe.head)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view, self._budget, head = view, budget, view.read(0, 512)
        self._layout = layout = _layout(head)
        is_sane = layout.sector in (512, 1024, 2048, 4096) and layout.cluster and layout.tables
        if not is_sane or not 0 < layout.clusters <= layout.table * 8 // layout.bits - _FIRST:
            raise MalformedError("the FAT file system's boot sector is damaged", _REPAIR)
        if layout.size > view.size:
            raise MalformedError(f"truncated: the file system takes {layout.size:,} bytes")
        *_, flags, root, information, backup = _BOOT.unpack_from(head)
        is_32 = layout.bits == 32
        self._information, self._backup = (
            each * layout.sector if is_32 and each * layout.sector < layout.reserved else 0
            for each in (information, backup)
        )
        active = flags & 0xF if is_32 and flags & 0x80 else 0
        budget.spend_on_member(layout.clusters)
        size = -(-(layout.clusters + _FIRST) * layout.bits // 8)
        table = read_exactly(view, layout.reserved + active * layout.table, size)
        self._links = _unpacked(table, layout.bits)[: layout.clusters + _FIRST]
        self._taken = bytearray(len(self._links))
        self._files: dict[Member, _File] = {}
        fixed_root = [(layout.data - layout.root, layout.root)]
        self.names = Names(
            self._list(self._extents(self._chain(root, "/")) if is_32 else fixed_root)
        )
        self.members = sorted(self._files, key=lambda member: member.names)

    def write(self, sink: Sink, writing: Writing) -> None:
        old, changed = self._layout, [each for each in self.members if each.new is not None]
        sizes = {each: -(-each.new.size // old.cluster) for each in changed if each.new}
        free = int(np.count_nonzero(self._links[_FIRST:] == 0))
        left = free - sum(count - len(self._files[each].chain) for each, count in sizes.items())
        layout = self._fitted(free * old.cluster, left * old.cluster, writing.grow)
        links = np.pad(self._links, (0, layout.clusters - old.clusters))
        with closing(Spool()) as image:
            self._copy(image, layout)
            for member, count in sizes.items():
                for start, size in self._extents(self._files[member].chain[count:], layout):
                    image.put(start, bytes(size))
                links[self._files[member].chain[count:]] = 0
            for member, count in sizes.items():
                chain = self._files[member].chain[:count]
                more = np.flatnonzero(links[_FIRST:] == 0)[: count - len(chain)] + _FIRST
                chain = np.append(chain, more)
                links[chain] = np.append(chain[1:], layout.last_link)
                self._store(image, layout, member, chain)
            for copy_number in range(layout.tables):
                image.put(layout.reserved + copy_number * layout.table, _packed(links, layout.bits))
            count_at = self._information + _FREE_COUNT
            if self._information and image.read(count_at, 4) != _UNKNOWN.to_bytes(4, "little"):
                image.put(count_at, struct.pack("<I", np.count_nonzero(links[_FIRST:] == 0)))
            copy(image, sink)
        copy_after(self._view, old.size, layout.size, sink)

    def _fitted(self, free: int, left: int, grow: int | None) -> _Layout:
        """No service writes here, so it grows only if it must, and then keeps its free space."""
        old = self._layout
        try:
            require_free("the FAT file system", old.size, free, left)
        except NoRoomError as error:
            if grow is None:
                raise
            grown = old.with_more((free - left) // old.cluster)
            if grown.clusters > _MOST_CLUSTERS[old.bits] or grown.size // old.sector >= 1 << 32:
                remedy = f"FAT{old.bits} cannot grow so far, so make it anew with larger clusters"
                raise NoRoomError(error.cause, remedy) from None
            return grown
        return old

    def _copy(self, image: Spool, layout: _Layout) -> None:
        old = self._layout
        copy(self._view, image, 0, old.reserved)
        for start in range(old.reserved, old.data - old.root, old.table):
            copy(self._view, image, start, start + old.table)
            image.write(bytes(layout.table - old.table))
        copy(self._view, image, old.data - old.root, old.size)
        if layout == old:
            return
        image.skip(layout.size - image.size)
        sectors, table = layout.size // layout.sector, layout.table // layout.sector
        is_few = sectors < 1 << 16 and layout.bits != 32
        for boot in {0, self._backup}:
            image.put(boot + _SECTORS_16, struct.pack("<H", sectors * is_few))
            image.put(boot + _SECTORS_32, struct.pack("<I", sectors * (not is_few)))
            if layout.bits == 32:
                image.put(boot + _TABLE_SECTORS_32, struct.pack("<I", table))
            else:
                image.put(boot + _TABLE_SECTORS_16, struct.pack("<H", table))

    def _store(self, image: Spool, layout: _Layout, member: Member, chain: Ints) -> None:
        assert member.new is not None
        done = 0
        for start, size in self._extents(chain, layout):
            for chunk in chunks(member.new, done, min(done + size, member.new.size)):
                image.put(start, chunk + bytes(-len(chunk) % layout.cluster))
                start += len(chunk)
            done += size
        entry = self._files[member].entry + layout.data - self._layout.data
        image.put(entry + _SIZE, struct.pack("<I", member.new.size))
        if member.needs_new_time:  # The lowest bit counts two seconds.
            image.put(entry + _TIME, bytes([image.read(entry + _TIME, 1)[0] ^ 1]))

    def _list(self, root: list[tuple[int, int]]) -> list[str]:
        names, pending = [], [("", root)]
        while pending:
            directory, extents = pending.pop()
            for offset, base, attributes, first, size in self._entries(extents):
                names.append(name := directory + base)
                self._budget.spend_on_member(len(name))
                if attributes & _DIRECTORY:
                    pending.append((f"{name}/", self._extents(self._chain(first, name))))
                elif size:
                    chain = self._chain(first, name)
                    if len(chain) * self._layout.cluster < size:
                        raise _damaged(name)
                    contents = gathered(self._view, self._extents(chain), size)
                    self._files[Member((name,), contents)] = _File(offset, chain)
        return names

    def _entries(self, extents: list[tuple[int, int]]) -> Iterator[tuple[int, str, int, int, int]]:
        """The place, name, attributes, first cluster and size of each file or directory."""
        if sum(size for _, size in extents) > _MAX_DIRECTORY:
            raise MalformedError("a FAT directory is too long", _REPAIR)
        long = b""
        for start, length in extents:
            data = read_exactly(self._view, start, length)
            for at in range(0, length, _ENTRY.size):
                raw = data[at : at + _ENTRY.size]
                base, suffix, attributes, case, high, low, size = _ENTRY.unpack(raw)
                if not base[0]:
                    return
                if attributes == _LONG_NAME and base[0] != _DELETED:  # The last part comes first.
                    long = (
                        raw[1:11] + raw[14:26] + raw[28:] + (b"" if base[0] & 0x40 else long)[:512]
                    )
                    continue
                name, long = long.decode("utf-16-le", "replace").partition("\0")[0], b""
                if base[0] not in (_DELETED, ord(".")) and not attributes & _LABEL:
                    first = low | (high << 16 if self._layout.bits == 32 else 0)
                    yield start + at, name or _short(base, suffix, case), attributes, first, size

    def _chain(self, cluster: int, name: str) -> Ints:
        """No cluster may be in two, or a change to one file would reach another."""
        chain, last = list[int](), self._layout.last_link
        while not chain or cluster < last - 7:
            if not _FIRST <= cluster < len(self._links) or self._taken[cluster]:
                raise _damaged(name)
            self._taken[cluster] = True
            chain.append(cluster)
            cluster = self._links.item(cluster) & last
        return ints(chain)

    def _extents(self, chain: Ints, layout: _Layout | None = None) -> list[tuple[int, int]]:
        """The offset and size of each run of clusters."""
        layout = layout or self._layout
        starts = [*np.flatnonzero(np.diff(chain, prepend=-1) != 1).tolist(), len(chain)]
        return [
            (layout.data + (chain.item(a) - _FIRST) * layout.cluster, (b - a) * layout.cluster)
            for a, b in pairwise(starts)
        ]


def _damaged(name: str) -> MalformedError:
    return MalformedError(f"the clusters of {printable(name)} are damaged", _REPAIR)


def _short(base: bytes, suffix: bytes, case: int) -> str:
    parts = (
        (part.lower() if case & flag else part).decode("cp437").rstrip()
        for part, flag in ((base, _LOWER_BASE), (suffix, _LOWER_SUFFIX))
    )
    return ".".join(filter(None, parts))


def _unpacked(table: bytes, bits: int) -> Ints:
    if bits != 12:
        return ints(np.frombuffer(table, f"<u{bits // 8}"))
    low, middle, high = ints(np.frombuffer(table + bytes(-len(table) % 3), "u1")).reshape(-1, 3).T
    return np.column_stack([low | (middle & 0xF) << 8, middle >> 4 | high << 4]).ravel()


def _packed(links: Ints, bits: int) -> bytes:
    if bits != 12:
        return links.astype(f"<u{bits // 8}").tobytes()
    even, odd = np.pad(links, (0, len(links) % 2)).reshape(-1, 2).T
    table = np.column_stack([even, even >> 8 | odd << 4, odd >> 4]).astype("u1").tobytes()
    return table[: -(-len(links) * 3 // 2)]
