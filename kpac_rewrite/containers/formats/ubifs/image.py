"""The files of a UBIFS image, found through its index, and the image with some of them replaced."""

from __future__ import annotations

import stat
import struct
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from ....arrays import Ints, ints
from ....errors import MalformedError, UnsupportedError
from ....outputs.metadata import SIGNED_ATTRIBUTES
from ....outputs.times import member_time
from ...budget import Budget
from ...builtin import unopened
from ...container import Format, Member, Names, Probe, Writing
from ...room import require_free, too_full
from ...views import Bytes, Edit, Sink, Spool, View, copy, edited, is_zero
from ..padding import Padding
from . import compression, nodes
from .layout import INODE, KEY, LEB, LENGTH, OFFSET, MainArea, branches_of
from .nodes import BLOCK, KEY_TYPE_SHIFT, Master, Superblock
from .space import Table, with_totals

_ROOT = 1
_INODE = struct.Struct("<48xQ16xQ24xII20xH26x")  # Size, time, mode, flags and compression.
_SIZE, _TIME = 48, 72
_ENTRY = struct.Struct("<40xQ2xH4x")  # The inode, and the length of the name that follows.
_DATA = struct.Struct("<II8xIH2x")  # The key, and the block's size and compression.
_DIRTY, _COMPRESSED = 1, 1
_SECRET = 0x30  # Encryption and authentication.
_MAX_FANOUT, _MAX_LEB = 256, 16 << 20
_BEFORE = "harden the root directory before it is made into an image"


class _File(View):
    __slots__ = ("_image", "number")

    def __init__(self, image: Ubifs, number: int, size: int) -> None:
        self._image, self.number, self.size = image, number, size

    def read(self, offset: int, size: int) -> bytes:
        end, first = min(self.size, offset + size), offset // BLOCK
        data = bytearray(max(0, end - first * BLOCK))
        for number, block in self._image.blocks(self.number, first, -(-end // BLOCK)):
            data[(number - first) * BLOCK : (number - first) * BLOCK + len(block)] = block
        return bytes(data[offset - first * BLOCK : end - first * BLOCK])


class Ubifs(Format):
    kind = "ubifs"
    is_tight = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return nodes.is_one(probe.head)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view, self._budget = view, budget
        self._superblock = superblock = Superblock.of(nodes.read(view, 0, nodes.SUPERBLOCK))
        if superblock.flags & _SECRET or superblock.key_fmt or superblock.fmt_version not in (4, 5):
            raise UnsupportedError("a UBIFS image that is encrypted, signed or too new", _BEFORE)
        size, unit = superblock.leb_size, superblock.min_io_size
        is_sane = 2 * nodes.MAX_LEAF <= size <= _MAX_LEB and unit >= 8 and not size % unit
        is_sane &= 3 <= superblock.fanout <= _MAX_FANOUT and superblock.lsave_cnt * 4 < size
        if (
            not is_sane
            or not superblock.first_of_main < superblock.leb_cnt <= superblock.max_leb_cnt
        ):
            raise nodes.damaged()
        if superblock.leb_cnt * size > view.size:
            raise MalformedError(f"truncated: the image takes {superblock.leb_cnt * size:,} bytes")
        self._master = Master.of(self._only_node(nodes.FIRST_MASTER, nodes.MASTER))
        self._only_node(nodes.FIRST_LOG, nodes.COMMIT)
        self._padding = Padding(view, superblock.leb_cnt * size)
        if self._master.cmt_no or self._master.flags & _DIRTY or self._padding.is_data:
            raise _used()
        self._leaves = self._read_index()
        self._keys = _keys(self._leaves)
        if np.any(self._keys[1:] < self._keys[:-1]):
            raise nodes.damaged()
        self._list()

    def blocks(self, inode: int, first: int, stop: int) -> Iterator[tuple[int, bytes]]:
        """Those of a file's that are no holes, with their numbers."""
        for node in self._find(inode, nodes.DATA, first, stop):
            if len(node) < nodes.COMMON.size + _DATA.size:
                raise nodes.damaged()
            _, key, size, kind = _DATA.unpack_from(node, nodes.COMMON.size)
            block = compression.expand(kind, node[nodes.COMMON.size + _DATA.size :])
            if len(block) != size or size > BLOCK:
                raise nodes.damaged()
            yield key % (1 << KEY_TYPE_SHIFT), block

    def write(self, sink: Sink, writing: Writing) -> None:
        old, master = self._superblock, self._master
        with closing(Spool()) as spool:
            area = MainArea(old, spool)
            leaves = self._write_leaves(area, writing)
            area.end_block()
            for_collector = area.head[0]  # It needs an empty one.
            area.end_block()
            root = self._read(master.root_lnum, master.root_offs, nodes.INDEX, master.root_len)
            root_place, head = area.add_index(leaves, nodes.sequence_of(root))
            superblock = old._replace(leb_cnt=area.head[0])
            self._check_room(superblock.leb_cnt, writing.grow)
            master = with_totals(master, area.spaces, superblock)._replace(
                root_lnum=root_place[LEB],
                root_offs=root_place[OFFSET],
                root_len=root_place[LENGTH],
                ihead_lnum=head[0],
                ihead_offs=head[1],
                index_size=area.index_size,
                gc_lnum=for_collector,
                leb_cnt=superblock.leb_cnt,
            )
            table = Table(area.spaces, superblock, master)
            size = old.leb_size
            heads = [superblock.into(self._read(0, 0, nodes.SUPERBLOCK))]
            masters = range(nodes.FIRST_MASTER, nodes.FIRST_LOG)
            heads += (table.master.into(self._read(leb, 0, nodes.MASTER)) for leb in masters)
            edits = (Edit(n * size, n * size + len(h), Bytes(h)) for n, h in enumerate(heads))
            copy(edited(self._view, edits), sink, 0, old.first_of_table * size)
            sink.write(b"".join(table.blocks))
            copy(
                self._view,
                sink,
                (old.first_of_main - old.orph_lebs) * size,
                old.first_of_main * size,
            )
            copy(spool, sink)
        if self._padding.is_slot:
            self._padding.write(sink, superblock.leb_cnt * size, "the UBIFS image", writing)

    def _check_room(self, used: int, grow: int | None) -> None:
        """It takes all of its volume when it is first mounted, up to a size that is fixed."""
        old, what = self._superblock, "the UBIFS file system"
        size, before, after = (old.leb_size * (old.max_leb_cnt - n) for n in (0, old.leb_cnt, used))
        remedy = "give mkfs.ubifs a larger --max-leb-cnt, which --grow cannot raise"
        if grow is None:
            require_free(what, size, before, after, remedy)
        elif after < grow:
            raise too_full(what, grow - after, remedy)

    def _write_leaves(self, area: MainArea, writing: Writing) -> Ints:
        """In their old order, with a file's data before its inode. Return their branches."""
        changed = {
            m.contents.number: m for m in self.members if m.new and isinstance(m.contents, _File)
        }
        leaves, added = self._leaves.copy(), array("I")
        kinds = leaves[:, KEY] >> KEY_TYPE_SHIFT
        kept = np.flatnonzero((kinds != nodes.DATA) | ~np.isin(leaves[:, INODE], list(changed)))
        order = kept[np.lexsort((leaves[kept, OFFSET], leaves[kept, LEB]))]
        for done, index in enumerate(order):
            writing.progress("packing", done, len(order))
            node, inode = self._leaf(index), leaves.item(index, INODE)
            if inode in changed and kinds[index] == nodes.INODE:
                for key, data in _data_nodes(inode, node, changed[inode]):
                    added.extend((*area.add(data), inode, key))
                node = _renewed_inode(node, changed[inode], writing.epoch)
            leaves[index, :INODE] = area.add(node)
        leaves = np.concatenate([leaves[kept], np.frombuffer(added, "u4").reshape(-1, 5)])
        return ints(leaves[np.argsort(_keys(leaves), kind="stable")])

    def _read(self, leb: int, offset: int, kind: int, length: int = nodes.MAX_LEAF) -> bytes:
        start = leb * self._superblock.leb_size + offset
        return nodes.read(self._view, start, kind, min(length, 2 * nodes.MAX_LEAF))

    def _only_node(self, leb: int, kind: int) -> bytes:
        """A mount would have added to it."""
        node, size = self._read(leb, 0, kind), self._superblock.leb_size
        used = self._superblock.written(len(node))
        if self._view.read(leb * size + used, size - used).strip(b"\xff"):
            raise _used()
        return node

    def _leaf(self, index: int) -> bytes:
        leb, offset, length, inode, key = self._leaves[index].tolist()
        node = self._read(leb, offset, key >> KEY_TYPE_SHIFT, length)
        if node[nodes.COMMON.size :][:8] != struct.pack("<II", inode, key):
            raise nodes.damaged()
        return node

    def _find(
        self, inode: int, kind: int, first: int = 0, stop: int = 1 << KEY_TYPE_SHIFT
    ) -> Iterator[bytes]:
        base = inode << 32 | kind << KEY_TYPE_SHIFT
        bounds = np.array([base + min(each, 1 << KEY_TYPE_SHIFT) for each in (first, stop)], "u8")
        return map(self._leaf, range(*self._keys.searchsorted(bounds)))

    def _read_index(self) -> Ints:
        """The branches that lead to leaves. A level at a time, each one below the last."""
        master, above = self._master, 1 << 16
        branches = ints([[master.root_lnum, master.root_offs, master.root_len, 0, 0]])
        while above:
            found, levels = bytearray(), set()
            for leb, offset, length in map(np.ndarray.tolist, branches[:, :INODE]):
                self._budget.spend(8 * length)
                level, children = branches_of(self._read(leb, offset, nodes.INDEX, length))
                levels.add(level)
                found += children.tobytes()
            branches = np.frombuffer(found, "<u4").reshape(-1, 5)
            if len(levels) > 1 or level >= above or branches[:, LENGTH].sum() > self._view.size:
                raise nodes.damaged()
            above = level
        return branches

    def _entries(self, inode: int, kind: int) -> Iterator[tuple[str, int]]:
        for node in self._find(inode, kind):
            target, length = _ENTRY.unpack_from(node.ljust(_ENTRY.size))
            yield (
                node[_ENTRY.size :][:length].decode("utf-8", "surrogateescape"),
                target % (1 << 32),
            )

    def _attributes(self, inode: int) -> list[str]:
        return [name for name, _ in self._entries(inode, nodes.ATTRIBUTE)]

    def _list(self) -> None:
        names, symlinks, directories = [], {}, {_ROOT}
        files: dict[int, tuple[int, list[str]]] = {}
        pending = [("", _ROOT)]
        while pending:
            directory, parent = pending.pop()
            for base, inode in self._entries(parent, nodes.ENTRY):
                names.append(name := directory + base)
                self._budget.spend_on_member(len(name))
                node = next(self._find(inode, nodes.INODE), b"")
                if len(node) < _INODE.size or inode in directories:
                    raise nodes.damaged()
                size, _, mode, _, _ = _INODE.unpack_from(node)
                if stat.S_ISDIR(mode):
                    directories.add(inode)
                    pending.append((f"{name}/", inode))
                elif stat.S_ISLNK(mode):
                    symlinks[name] = node[_INODE.size :].decode("utf-8", "surrogateescape")
                elif stat.S_ISREG(mode) and size:
                    files.setdefault(inode, (size, []))[1].append(name)
        self.members = [self._member(inode, *file) for inode, file in files.items()]
        self.members.sort(key=lambda member: member.names)
        self.names = Names(names, symlinks.copy)

    def _member(self, inode: int, size: int, links: list[str]) -> Member:
        contents, attributes = _File(self, inode, size), partial(self._attributes, inode)
        member = Member(tuple(sorted(links)), contents, xattrs=attributes, expands=True)
        if not set(attributes()).isdisjoint(SIGNED_ATTRIBUTES):
            member.held = unopened("signed in an attribute, which UBIFS would keep", _BEFORE)
        return member


def _keys(branches: Ints) -> Ints:
    return branches[:, [KEY, INODE]].astype("<u4", order="C").view("<u8").ravel()


def _data_nodes(inode: int, node: bytes, member: Member) -> Iterator[tuple[int, bytes]]:
    """Each with the second half of its key. They are as old as the inode."""
    assert member.new is not None
    *_, flags, kind = _INODE.unpack_from(node)
    for offset in range(0, member.new.size, BLOCK):
        if not is_zero(block := member.new.read(offset, BLOCK)):
            used, packed = compression.compress(kind * (flags & _COMPRESSED), block)
            key = nodes.DATA << KEY_TYPE_SHIFT | offset // BLOCK
            body = _DATA.pack(inode, key, len(block), used) + packed
            yield key, nodes.make(nodes.DATA, nodes.sequence_of(node), body)


def _renewed_inode(node: bytes, member: Member, epoch: int | None) -> bytes:
    assert member.new is not None
    new, time = bytearray(node), _INODE.unpack_from(node)[1]
    struct.pack_into("<Q", new, _SIZE, member.new.size)
    if member.needs_new_time:
        struct.pack_into(
            "<Q", new, _TIME, member_time(time, epoch and max(time, epoch)) % (1 << 64)
        )
    return nodes.sealed(new)


def _used() -> UnsupportedError:
    return UnsupportedError(
        "a UBIFS image that has been mounted", "harden the one that mkfs.ubifs made"
    )
