"""The files of an EROFS image, and the image made anew with its settings."""

from __future__ import annotations

import os
import pickle
import struct
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from .... import scratch
from ....errors import KpacError, MalformedError, UnsupportedError
from ....names import printable
from ....outputs.metadata import SIGNED_ATTRIBUTES
from ....outputs.times import member_time
from ...budget import Budget
from ...container import Format, Member, MissingToolError, Names, Probe, Writing
from ...views import FileSink, NamedFile, OpenFile, Sink, View, copy, on_disk_alone
from .. import tools, verity
from ..padding import Padding
from . import metadata, staging
from .metadata import BEFORE, SECOND, Inode, Metadata

_PACKAGE = "erofs-utils"
_ALGORITHMS = ("lz4hc", "lzma", "deflate", "zstd")
_MAX_LEVELS = (12, 9, 9, 22)
_LZ4, _LZMA, _DEFLATE, _ZSTD = range(4)
_MAX_CLUSTER, _USUAL_CLUSTER = 1 << 20, 64 << 10
# A fakeroot or pseudo around this program must not see the one within.
_OWN_FAKEROOT = {"FAKEROOTKEY": "", "LD_PRELOAD": "", "FAKEROOTDONTTRYCHOWN": "1"}


class Erofs(Format):
    kind = "erofs"

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.compression is None and metadata.is_one(probe.head)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._old = old = Metadata(view, budget)
        self._budget, size = budget, old.superblock.size
        if verity.follows(view, size):
            self.signature = verity.DESCRIPTION
        self._padding = Padding(view, size, is_stale=bool(self.signature))
        if self._padding.is_data:
            raise UnsupportedError("an EROFS image with other data after it", BEFORE)
        self.is_tight = self._padding.is_slot
        budget.spend(sum(inode.size for inode in old.inodes.values()))  # Each link is a copy.
        with scratch.writing():
            self._directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kpac-erofs-"))
        self._extract(view)
        links: dict[str, list[str]] = {}
        for name, inode in old.inodes.items():
            if inode.size:
                links.setdefault(inode.first_name, []).append(name)
        self._members = {first: self._member(first, names) for first, names in links.items()}
        self.members = sorted(self._members.values(), key=lambda member: member.names)
        targets = {n: os.fsdecode(each.target) for n, each in old.inodes.items() if each.target}
        self.names = Names(filter(None, old.inodes), targets.copy)

    def write(self, sink: Sink, writing: Writing) -> None:
        old, wanted = self._old.superblock, self._renewed_inodes(writing.epoch)
        time = old.time if writing.epoch is None else min(old.time, writing.epoch * SECOND)
        # mkfs.erofs moves later times back to this one, and gives such inodes no time of their own.
        times = {inode.time for inode in wanted.values()}
        is_last = all(each == time or each // SECOND < time // SECOND for each in times)
        self._make(wanted, time // SECOND if is_last else max(times) // SECOND + 1, writing)
        with open(f"{self._directory}/image", "r+b") as file:
            image, (seconds, rest) = OpenFile(file), divmod(time, SECOND)
            made = metadata.Superblock.read(image)
            made = made._replace(label=old.label, seconds=seconds, nanoseconds=rest)
            with scratch.writing():
                os.pwrite(file.fileno(), made.sealed(image), metadata.SUPERBLOCK_AT)
            self._compare(Metadata(image, self._budget), wanted)
            copy(image, sink, 0, made.size)
        self._padding.write(sink, made.size, "the EROFS image", writing)

    def _path(self, tree: str, name: str) -> bytes:
        return os.fsencode(f"{self._directory}/{tree}/") + name.encode("utf-8", "surrogateescape")

    def _extract(self, view: View) -> None:
        command = [tools.find("fsck.erofs", _PACKAGE), f"--extract={self._directory}/old"]
        with on_disk_alone(view, self._old.superblock.size) as descriptor:
            if not (fault := _under_fakeroot([*command, tools.path_of(descriptor)], descriptor)):
                return
        if self._old.algorithm not in (None, _LZ4) or self._old.superblock.packed_inode:
            raise MissingToolError(
                f"fsck.erofs fails on it ({fault})", f"install a newer {_PACKAGE}"
            )
        raise MalformedError(f"fsck.erofs finds the image damaged ({fault})")

    def _member(self, first: str, names: list[str]) -> Member:
        inode, path = self._old.inodes[first], os.fsdecode(self._path("old", first))
        attributes = [os.fsdecode(name) for name, _ in inode.xattrs]
        return Member(tuple(sorted(names)), NamedFile(path, inode.size), xattrs=attributes.copy)

    def _renewed_inodes(self, epoch: int | None) -> dict[str, Inode]:
        found = {}
        for name, inode in self._old.inodes.items():
            member = self._members.get(inode.first_name)
            time = inode.time if epoch is None else min(inode.time, epoch * SECOND)
            if member and member.needs_new_time:
                time = member_time(inode.time // SECOND, epoch) * SECOND
            if member and member.new is not None:
                kept = (
                    each for each in inode.xattrs if os.fsdecode(each[0]) not in SIGNED_ATTRIBUTES
                )
                inode = inode._replace(size=member.new.size, xattrs=tuple(kept))
            found[name] = inode._replace(time=time)
        return found

    def _make(self, inodes: dict[str, Inode], seconds: int, writing: Writing) -> None:
        writing.progress("packing", 0, 0)
        sources = {name: self._path("old", name) for name in inodes}
        with scratch.writing():
            for number, (name, member) in enumerate(self._members.items()):
                if member.new is not None:
                    sources[name] = os.fsencode(f"{self._directory}/{number}")
                    with open(sources[name], "wb") as file:
                        copy(member.new, FileSink(file, can_have_holes=False))
        new = partial(self._path, "new")
        tree = [(new(n), new(i.first_name), i._asdict(), sources[n]) for n, i in inodes.items()]
        command = [sys.executable, "-IS", staging.__file__, tools.find("mkfs.erofs", _PACKAGE)]
        command += [*self._arguments(writing), f"{self._directory}/image", f"{self._directory}/new"]
        if fault := _under_fakeroot(command, 0, pickle.dumps(tree), SOURCE_DATE_EPOCH=str(seconds)):
            raise KpacError(f"mkfs.erofs fails ({fault})", f"make room in TMPDIR, or {BEFORE}")

    def _arguments(self, writing: Writing) -> Iterator[str]:
        old, algorithm = self._old.superblock, self._old.algorithm
        yield from ("--quiet", f"-U{uuid.UUID(bytes=old.uuid)}")
        if 1 << old.block_bits != os.sysconf("SC_PAGE_SIZE"):  # Version 1.5 has no such option.
            yield f"-b{1 << old.block_bits}"
        if old.compat & metadata.HAS_FILTER:
            yield "-Exattr-name-filter"
        if not old.compat & metadata.HAS_CHECKSUM:
            yield "-Enosbcrc"
        if self._old.chunk_size:
            yield f"--chunksize={self._old.chunk_size}"
        if algorithm is None and old.packed_inode:
            algorithm = (
                old.algorithms.bit_length() - 1 if old.incompat & metadata.BIG_CLUSTERS else _LZ4
            )
        if algorithm is None:
            return
        if not 0 <= algorithm < len(_ALGORITHMS):
            raise UnsupportedError("an EROFS image with an unknown compression", BEFORE)
        level = f",{min(writing.level, _MAX_LEVELS[algorithm])}" if writing.level else ""
        yield f"-z{_ALGORITHMS[algorithm]}{level}"
        if self._old.has_big_clusters or (
            self._old.algorithm is None and old.incompat & metadata.BIG_CLUSTERS
        ):
            yield f"-C{self._cluster_size(algorithm)}"
        if not old.incompat & metadata.ZERO_PADDING:
            yield "-Elegacy-compress"
        if old.incompat & metadata.PACKED_TAILS:
            yield "-Eztailpacking"
        if old.incompat & metadata.FRAGMENTS:
            yield "-Efragments" if old.packed_inode else "-Ededupe"

    def _cluster_size(self, algorithm: int) -> int:
        """Only LZ4 records it. mkfs.erofs makes the window of two others eight times as large."""
        settings, block = self._old.settings(algorithm), 1 << self._old.superblock.block_bits
        size = {
            _LZ4: struct.unpack_from("<2xH", settings)[0] * block,
            _LZMA: struct.unpack_from("<I", settings)[0] // 8,
            _ZSTD: 1 << settings[1] + 7,
        }.get(algorithm, _USUAL_CLUSTER)
        return int(max(block, min(size, _MAX_CLUSTER) // block * block))

    def _compare(self, new: Metadata, wanted: dict[str, Inode]) -> None:
        """A feature that the original did without may be one that the board's kernel lacks."""
        features = new.superblock.incompat & ~self._old.superblock.incompat
        if features & ~(metadata.ZERO_PADDING * (self._old.algorithm is None)):
            raise KpacError("this mkfs.erofs would give the image further features", BEFORE)
        for name in sorted(new.inodes.keys() | wanted.keys()):
            if new.inodes.get(name) != wanted.get(name):
                raise KpacError(f"mkfs.erofs does not keep all of /{printable(name)}", BEFORE)


def _under_fakeroot(command: Sequence[str], descriptor: int, given: bytes = b"", **env: str) -> str:
    """What a program said first, if it failed."""
    command = [tools.find("fakeroot-sysv", "fakeroot"), "--", *command]
    with tools.running(command, descriptor, env=_OWN_FAKEROOT | env) as tool:
        with suppress(BrokenPipeError):
            tool.stdin.write(given)
        return (tool.failure() or [""])[0]
