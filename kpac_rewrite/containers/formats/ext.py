"""ext2, ext3 and ext4 images, through e2fsprogs and without mounting.

The output is a copy in which the changed blocks of each file are written anew, and the growth is
allocated. No inode is made or freed, and only a file that keeps its size gets another time. e2fsck
checks the input before the library sees it, and the output before anyone else does. With --grow,
resize2fs first enlarges the copy.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

from ...errors import KpacError, MalformedError, UnsupportedError
from ...outputs.metadata import SIGNED_ATTRIBUTES
from ...outputs.times import member_time
from ..budget import Budget
from ..builtin import LeftAlone, Rule, unopened
from ..container import Format, Member, MissingToolError, Names, Probe, Writing
from ..room import require_free, too_full
from ..views import CHUNK, Bytes, Sink, Spool, View, copy, on_disk
from . import libext2fs, tools, verity
from .libext2fs import FileSystem, NoFreeBlockError
from .padding import copy_after

_SUPERBLOCK = 1024
"""Its offset, and its size."""
_MAGIC = b"\x53\xef"
# What the library renews whenever it writes: s_wtime, s_kbytes_written and s_wtime_hi.
_HISTORY = slice(0x30, 0x34), slice(0x178, 0x180), slice(0x274, 0x275)
_STATE, _CHECKSUM = 0x3A, 0x3FC
_COMPAT_EXT_ATTR = 0x8
_INCOMPAT_RECOVER, _INCOMPAT_EXTENTS, _INCOMPAT_64BIT = 0x4, 0x40, 0x80
_RO_METADATA_CSUM, _RO_ORPHAN_PRESENT = 0x400, 0x10000
_RO_UNSUPPORTED = {
    0x100: ("quota", "turn it off with `tune2fs -O ^quota`, and on again afterwards"),
    0x4000: ("shared_blocks", "unshare them with `e2fsck -E unshare_blocks`"),
}
_ENCRYPT_FL, _VERITY_FL = 0x800, 0x100000
_GRAIN = 1 << 20
_REPAIR = "repair it with `e2fsck -f`"


class _Superblock(NamedTuple):
    block_size: int
    blocks: int
    free_blocks: int
    reserved_blocks: int
    """Free ones that only root may take."""
    cluster_blocks: int
    is_clean: bool
    """Linux clears this while it has one without a journal mounted for writing."""
    compat: int
    incompat: int
    ro_compat: int

    @classmethod
    def parse(cls, head: bytes) -> _Superblock | None:
        """Two bytes of magic would match some file of any large tree, so more has to fit."""
        raw = head[_SUPERBLOCK : 2 * _SUPERBLOCK]
        if len(raw) < _SUPERBLOCK or raw[0x38:0x3A] != _MAGIC:
            return None
        blocks, reserved, free, first_block, log_size, log_cluster = struct.unpack_from(
            "<4x3I4x3I", raw
        )
        revision, compat, incompat, ro_compat = struct.unpack_from("<I12xIII", raw, 0x4C)
        if first_block > 1 or log_size > 6 or revision > 1:
            return None
        if incompat & _INCOMPAT_64BIT:
            blocks_high, free_high = struct.unpack_from("<I4xI", raw, 0x150)
            blocks, free = blocks | blocks_high << 32, free | free_high << 32
        return cls(
            block_size=1024 << log_size,
            blocks=blocks,
            free_blocks=free,
            reserved_blocks=reserved,
            cluster_blocks=1 << min(max(0, log_cluster - log_size), 20),
            is_clean=bool(raw[_STATE] & 1),
            compat=compat,
            incompat=incompat,
            ro_compat=ro_compat,
        )

    @classmethod
    def of(cls, view: View) -> _Superblock:
        found = cls.parse(view.read(0, 2 * _SUPERBLOCK))
        assert found is not None
        return found

    @property
    def size(self) -> int:
        return self.blocks * self.block_size

    @property
    def free(self) -> int:
        return self.free_blocks * self.block_size

    @property
    def available(self) -> int:
        """The bytes that `df` gives. Linux keeps back a fiftieth for extents, up to a limit."""
        kept = min(self.blocks // 50, 4096 * self.cluster_blocks) * bool(
            self.incompat & _INCOMPAT_EXTENTS
        )
        return (self.free_blocks - self.reserved_blocks - kept) * self.block_size


def size_of(view: View) -> int | None:
    """What the file system takes, if there is one."""
    superblock = _Superblock.parse(view.read(0, 2 * _SUPERBLOCK))
    return superblock.size if superblock else None


class _File(View):
    __slots__ = ("_system", "number")

    def __init__(self, system: FileSystem, number: int, size: int) -> None:
        self._system, self.number, self.size = system, number, size

    def read(self, offset: int, size: int) -> bytes:
        end, step = min(self.size, offset + size), 1 << 30
        starts = range(offset, end, step)
        return b"".join(self._system.read(self.number, at, min(step, end - at)) for at in starts)

    def xattrs(self) -> list[str]:
        return self._system.xattr_names(self.number)


class Ext(Format):
    kind = "ext"
    is_tight = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.compression is None and _Superblock.parse(probe.head) is not None

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._superblock = superblock = _Superblock.of(view)
        self._end = superblock.size
        if self._end > view.size:
            raise MalformedError(f"truncated: the file system takes {self._end:,} bytes")
        is_open = (
            superblock.incompat & _INCOMPAT_RECOVER or superblock.ro_compat & _RO_ORPHAN_PRESENT
        )
        if is_open or not superblock.is_clean:
            cause = "the file system is mounted, or was not unmounted"
            raise MalformedError(cause, f"unmount it, or {_REPAIR}")
        for flag, (feature, remedy) in _RO_UNSUPPORTED.items():
            if superblock.ro_compat & flag:
                raise UnsupportedError(f"an ext4 file system with the feature {feature}", remedy)
        self._view = stack.enter_context(on_disk(view))
        place = self._view.place()
        assert place is not None
        if fault := _first_fault(*place):
            if features := fault.partition("has unsupported feature(s): ")[2]:
                cause = f"the file system has features that this e2fsck lacks ({features})"
                raise MissingToolError(cause, "install a newer e2fsprogs")
            raise MalformedError(f"e2fsck finds the file system damaged ({fault})", _REPAIR)
        self._system = stack.enter_context(closing(FileSystem(*place)))
        self._list(budget)
        if verity.follows(view, self._end):
            self.signature = verity.DESCRIPTION

    def write(self, sink: Sink, writing: Writing) -> None:
        changes = [(m.contents, m.new) for m in self.members if m.new is not None]

        before, grow = self._superblock, writing.grow or 0

        def renew_time(old: int) -> int:
            return member_time(old, None if writing.epoch is None else max(old, writing.epoch))

        with closing(Spool()) as image:
            writing.progress("packing", 0, 0)
            copy(self._view, image, 0, self._end)
            if writing.grow is not None:
                data, maps = self._needed(changes)
                _enlarge(image, lambda s: max(data + maps - s.free, data + grow - s.available))
            try:
                with closing(FileSystem(*image.place(), writable=True)) as system:
                    for done, (old, new) in enumerate(changes):
                        assert isinstance(old, _File)
                        writing.progress("packing", done, len(changes))
                        for offset, block in self._changed_blocks(old, new):
                            system.write(old.number, offset, block)
                        system.set_size(old.number, new.size)
                        self._unsign(old, system)
                    for member in self.members:
                        if member.needs_new_time and isinstance(member.contents, _File):
                            system.change_time(member.contents.number, renew_time)
            except NoFreeBlockError:
                lacks = sum(self._needed(changes)) - before.free
                raise too_full("the file system", max(lacks, before.block_size)) from None
            if writing.grow is None:
                require_free(
                    "the file system", before.size, before.free, _Superblock.of(image).free
                )
            else:
                _enlarge(image, lambda superblock: grow - superblock.available)
            self._restore_history(image)
            if fault := _first_fault(*image.place()):
                raise KpacError(f"e2fsck rejects the result ({fault})", "report it with this image")
            copy(image, sink)
        if self.signature:
            sink.skip(max(0, self._view.size - image.size))
        else:
            copy_after(self._view, self._end, image.size, sink)

    def _unsign(self, file: _File, system: FileSystem) -> None:
        for name in file.xattrs() if self._superblock.compat & _COMPAT_EXT_ATTR else ():
            if name in SIGNED_ATTRIBUTES:
                system.remove_xattr(file.number, name)

    def _list(self, budget: Budget) -> None:
        self.members, names = [], []
        files: dict[int, Member] = {}
        links: dict[int, list[str]] = {}
        symlinks: dict[str, int] = {}
        pending = [("", libext2fs.ROOT)]
        while pending:
            directory, parent = pending.pop()
            for raw, number in self._system.entries(parent):
                names.append(name := directory + raw.decode("utf-8", "surrogateescape"))
                budget.spend_on_member(len(name))
                inode = self._system.inode(number)
                if inode.flags & _ENCRYPT_FL:
                    why = unopened("encrypted", "harden its files before they are encrypted")
                    self.members.append(Member((name,), Bytes(b""), left_alone=why))
                elif stat.S_ISDIR(inode.mode):
                    pending.append((f"{name}/", number))
                elif stat.S_ISLNK(inode.mode):
                    symlinks[name] = number
                elif number in files:
                    links.setdefault(number, []).append(name)
                elif stat.S_ISREG(inode.mode) and inode.size:
                    files[number] = self._member(name, number, inode)
        for number, others in links.items():
            files[number].names = tuple(sorted((*files[number].names, *others)))
        self.members = sorted((*self.members, *files.values()), key=lambda member: member.names)
        self.names = Names(names, lambda: {n: self._target(symlinks[n]) for n in symlinks})

    def _target(self, symlink: int) -> str:
        return self._system.symlink_target(symlink).decode("utf-8", "surrogateescape")

    def _member(self, name: str, number: int, inode: libext2fs.Inode) -> Member:
        file = _File(self._system, number, inode.size)
        member = Member((name,), file, expands=True)
        if self._superblock.compat & _COMPAT_EXT_ATTR:
            member.xattrs = file.xattrs
        if inode.flags & _VERITY_FL:
            text = "under fs-verity; harden it before that is turned on"
            member.held = LeftAlone(Rule.UNSUPPORTED, text, unopened=True)
        return member

    def _changed_blocks(self, old: View, new: View) -> Iterator[tuple[int, bytes]]:
        """Each block to write, with its offset. Zeros over a hole, or past the end, are not."""
        size = self._superblock.block_size
        for start in range(0, new.size, CHUNK):
            ours = new.read(start, CHUNK)
            theirs = old.read(start, len(ours)).ljust(len(ours), b"\0")
            for at in range(0, len(ours), size):
                holds_old_end = start + at < old.size < start + at + size
                if holds_old_end or ours[at : at + size] != theirs[at : at + size]:
                    yield start + at, ours[at : at + size]

    def _needed(self, changes: list[tuple[View, View]]) -> tuple[int, int]:
        """The bytes of the new blocks, and the most that the blocks which map them can take."""
        size, data, maps = self._superblock.block_size, 0, 0
        for old, new in changes:
            assert isinstance(old, _File)
            offsets = (offset for offset, _ in self._changed_blocks(old, new))
            blocks = sum(self._system.is_hole(old.number, offset // size) for offset in offsets)
            data += blocks
            maps += blocks // (size // 4) + 2 * self._superblock.cluster_blocks
        return data * size, maps * size

    def _restore_history(self, image: Spool) -> None:
        old = self._view.read(_SUPERBLOCK, _SUPERBLOCK)
        new = bytearray(image.read(_SUPERBLOCK, _SUPERBLOCK))
        for field in _HISTORY:
            new[field] = old[field]
        if self._superblock.ro_compat & _RO_METADATA_CSUM:
            struct.pack_into("<I", new, _CHECKSUM, libext2fs.crc32c(bytes(new[:_CHECKSUM])))
        image.put(_SUPERBLOCK, new)


def _enlarge(image: Spool, lacking: Callable[[_Superblock], int]) -> None:
    """Until it lacks no bytes. Some of each step goes to its own tables, or is rounded away."""
    size, descriptor = image.size, image.place()[0]
    # The result must not depend on this host's clock, kernel or file system.
    time = max(1, int.from_bytes(image.read(_SUPERBLOCK, _SUPERBLOCK)[_HISTORY[0]], "little"))
    env = {"E2FSPROGS_FAKE_TIME": str(time), "RESIZE2FS_FORCE_LAZY_ITABLE_INIT": "1"}
    env["UNIX_IO_NOZEROOUT"] = "1"
    while (lacks := lacking(superblock := _Superblock.of(image))) > 0:
        size += lacks + -(size + lacks) % _GRAIN
        command = [tools.find("resize2fs", "e2fsprogs"), "-f", tools.path_of(descriptor)]
        command.append(str(size // superblock.block_size))
        with tools.running(command, descriptor, env=env) as tool:
            if lines := tool.failure():
                said = next(line for line in lines if not line.startswith("resize2fs 1"))
                raise KpacError(
                    f"resize2fs fails ({said})", "ask --grow for less, or make room in TMPDIR"
                )
        image.size = _Superblock.of(image).size
        image.skip(0)


def _first_fault(descriptor: int, offset: int) -> str | None:
    """What e2fsck has against the file system there, without changing it."""
    device = f"{tools.path_of(descriptor)}?offset={offset}"
    # The verdict must not depend on this host's settings or clock.
    env = {"E2FSCK_CONFIG": os.devnull, "E2FSCK_TIME": str(2**32 - 1)}
    command = [tools.find("e2fsck", "e2fsprogs"), "-fn", device]
    with tools.running(command, descriptor, env=env) as tool:
        lines = tool.failure()
    routine = ("e2fsck 1", "Pass ")
    return next((line for line in lines or () if not line.startswith(routine)), None)
