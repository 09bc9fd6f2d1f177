"""A tar or cpio file whose members can be read and replaced. Nothing is ever extracted.

A file is a row of parts, each compressed or not, and a part is a row of volumes: whole archives
with zeros between them. Most files have one of each. An initramfs often has a plain cpio of early
firmware, then a compressed one, then a boot configuration.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from ...errors import MalformedError, UnsupportedError
from ...outputs.times import member_time
from ..budget import MEMBER_COST, Budget, Expansion
from ..container import Format, Member, Names, Probe, Writing, mismatch
from ..views import Readable, Sink, Slice, View, chunks, read_exactly, skip_zeros
from . import cpio, sparse, tar
from .compression import Codec, codec_of
from .entry import Dialect, Entry

_HEAD = 512
_TAR_END = 1024
_BOOTCONFIG = b"#BOOTCONFIG\n"
_PIXZ_INDEX = (0xDBAE14D62E324CA6).to_bytes(8, "little")
_EXTENT_MEMORY = 128


def _dialect_of(head: bytes) -> Dialect | None:
    return tar.Tar() if tar.recognises(head) else cpio.dialect_of(head)


@dataclass
class _Volume:
    dialect: Dialect
    entries: list[Entry]
    end: int
    """Includes the zeros after the last entry."""


@dataclass
class _Part:
    start: int
    end: int
    plain: Readable
    codec: Codec | None = None
    volumes: list[_Volume] = field(default_factory=list)

    @property
    def entries(self) -> Iterator[Entry]:
        return (entry for volume in self.volumes for entry in volume.entries)


@dataclass(eq=False, slots=True)
class _File:
    """A regular file, with its hard links."""

    links: list[str]
    entries: list[Entry]
    """Those that store its contents. Some cpio dialects store them with every link."""
    plain: Readable
    dialect: Dialect

    def stored(self, entry: Entry) -> View:
        if entry.extents is None:
            return Slice(self.plain, entry.data, entry.size)
        return sparse.Sparse(self.plain, entry.data, entry.extents, entry.size)

    def xattrs(self) -> tuple[str, ...]:
        return self.entries[0].xattrs


class Archive(Format):
    kind = "archive"

    @staticmethod
    def recognises(probe: Probe) -> bool:
        if probe.compression is None:
            return _dialect_of(probe.head) is not None
        # Data that cannot be decompressed may be an archive, but lzma's magic number says little.
        if probe.is_damaged:
            return probe.compression != "lzma"
        return _dialect_of(probe.plain.lstrip(b"\0")) is not None

    def __init__(
        self,
        view: View | Expansion,
        budget: Budget,
        stack: ExitStack,
        dialect_of: Callable[[bytes], Dialect | None] = lambda _: None,
    ) -> None:
        """`dialect_of` may know a further one by its first bytes."""
        self._view, self._budget, self._stack = view, budget, stack
        self._further_dialect = dialect_of
        self._parts: list[_Part] = []
        offset = 0
        while view.read(offset, 1):
            self._parts.append(self._read_part(offset))
            offset = self._parts[-1].end
        self._files = {self._member(file): file for file in self._group() if file.entries}
        self.members = list(self._files)
        self.names = Names((entry.name for entry in self.entries), self.symlinks)
        self.renamed: dict[str, str] = {}
        """Hexadecimal digests to replace, in a tar file's names and link targets."""
        self.dropped: set[str] = set()
        """The names of members that are not to be written."""
        self.prefix = b""
        """More members, to be written before the first."""

    @property
    def entries(self) -> Iterator[Entry]:
        return (entry for part in self._parts for entry in part.entries)

    @property
    def is_tar(self) -> bool:
        volumes = (volume for part in self._parts for volume in part.volumes)
        return all(isinstance(volume.dialect, tar.Tar) for volume in volumes)

    def symlinks(self) -> dict[str, str]:
        return {each.name: each.symlink_to for each in self.entries if each.symlink_to is not None}

    def by_name(self) -> dict[str, Member]:
        return {name: member for member in self.members for name in member.names}

    def check(self, member: Member) -> None:
        file = self._files[member]
        for entry in file.entries:
            if entry.checksum and entry.checksum != file.dialect.checksum(file.stored(entry)):
                raise mismatch(entry.name, "the checksum in its header")

    def has_time_after(self, epoch: int) -> bool:
        return any(entry.latest > epoch for entry in self.entries)

    def write(self, sink: Sink, writing: Writing) -> None:
        """A part without changes is copied as it is."""
        written, edits = 0, self._edits(writing.epoch)
        for part in self._parts:
            pieces = chunks(self._view, part.start, part.end)
            if any(entry in edits for entry in part.entries):
                pieces = self._plain(part, edits, writing)
                if part.codec is not None:
                    pieces = part.codec.compress(pieces, self._view.read(part.start, 16), writing)
            if part.codec is None and self._is_aligned_part(part):
                # The kernel looks for a plain cpio only at multiples of four.
                sink.write(padding := bytes((part.start - written) % 4))
                written += len(padding)
            for piece in pieces:
                sink.write(piece)
                written += len(piece)

    def _edits(self, epoch: int | None) -> dict[Entry, Member | None]:
        """The entries that change, each with its member if that has new contents."""
        edits: dict[Entry, Member | None] = {
            entry: None
            for entry in self.entries
            if (epoch is not None and entry.latest > epoch)
            or entry.name in self.dropped
            or (self.renamed and tar.names_any(entry, self.renamed))
        }
        for member, file in self._files.items():
            if member.new is not None:
                edits |= dict.fromkeys(file.entries, member)
        return edits

    def _is_aligned_part(self, part: _Part) -> bool:
        return bool(part.volumes) or self._view.read(part.end - 1, 1) != b"\0"

    def _plain(
        self, part: _Part, edits: dict[Entry, Member | None], writing: Writing
    ) -> Iterator[bytes]:
        if part.codec is not None:
            yield from chunks(part.plain, 0, part.volumes[0].entries[0].start)
        for volume in part.volumes:
            growth = 0
            if volume is self._parts[0].volumes[0]:
                growth = len(self.prefix)
                yield self.prefix
            for entry in volume.entries:
                writing.progress("packing", entry.start, part.volumes[-1].end)
                if entry not in edits:
                    yield from chunks(part.plain, entry.start, entry.end)
                    continue
                growth -= entry.end - entry.start
                if entry.name not in self.dropped:
                    for piece in self._edited(part, volume.dialect, entry, edits[entry], writing):
                        growth += len(piece)
                        yield piece
            # Zeros would end a tar file that is meant to run on into the next, as apk's do.
            if zeros := volume.end - volume.entries[-1].end:
                ending = min(zeros, _TAR_END * isinstance(volume.dialect, tar.Tar))
                padding = (zeros - ending) % volume.dialect.record
                yield from chunks(part.plain, volume.entries[-1].end, volume.end - padding)
                yield bytes((padding - growth) % volume.dialect.record)

    def _edited(
        self, part: _Part, dialect: Dialect, entry: Entry, member: Member | None, writing: Writing
    ) -> Iterator[bytes]:
        header = read_exactly(part.plain, entry.start, entry.data - entry.start)
        new, extents, modified = member.new if member else None, None, None
        if member and member.needs_new_time and 0 <= entry.modified < 1 << 32:
            modified = member_time(entry.modified, writing.epoch)
        if new is not None and entry.extents is not None:
            extents = sparse.extents_for(new, entry.extents)
            header = tar.edit(header, new, writing.epoch, modified, extents)
        else:
            header = dialect.edit(header, new, writing.epoch, modified)
        yield tar.renamed(header, self.renamed) if self.renamed else header
        if new is None:
            yield from chunks(part.plain, entry.data, entry.end)
        else:
            extents = ((0, new.size),) if extents is None else extents
            for start, length in extents:
                yield from chunks(new, start, start + length)
            if (entry.end - entry.start) % dialect.alignment == 0:  # It was padded.
                yield bytes(-sum(length for _, length in extents) % dialect.alignment)

    def _dialect_of(self, head: bytes) -> Dialect | None:
        return self._further_dialect(head) or _dialect_of(head)

    def _read_part(self, start: int) -> _Part:
        view = self._view
        self._budget.spend(MEMBER_COST)
        head = view.read(start, _HEAD)
        codec = codec_of(head)
        # The first bytes can pass for both. They cannot be decompressed by chance.
        if codec and (self._dialect_of(head) is None or codec.peek(view, _HEAD, start)):
            return self._read_compressed(start, codec)
        if volumes := self._read_volumes(view, start):
            return _Part(start, volumes[-1].end, view, None, volumes)
        if head[0] == 0:
            return _Part(start, skip_zeros(view, start), view)
        if start and isinstance(view, View):
            # Erased flash, as at the end of a UBI volume.
            if not any(chunk.strip(b"\xff") for chunk in chunks(view, start, view.size)):
                return _Part(start, view.size, view)
            # The configuration's length stands before its checksum and the magic.
            trailer = view.read(max(0, view.size - 20), 20)
            length = int.from_bytes(trailer[:4], "little")
            if trailer.endswith(_BOOTCONFIG) and start + length + 20 == view.size:
                return _Part(start, view.size, view)
        raise MalformedError(f"a damaged header, or data of an unknown kind, at byte {start:,}")

    def _read_compressed(self, start: int, codec: Codec) -> _Part:
        plain = Expansion(codec.expand(self._view, start), self._budget)
        self._stack.enter_context(closing(plain))
        end = skip_zeros(plain, 0)
        if volumes := self._read_volumes(plain, end):
            end = volumes[-1].end
        # pixz adds an index of offsets. They would be stale, so a changed archive goes without.
        if volumes and plain.read(end, len(_PIXZ_INDEX)) == _PIXZ_INDEX:
            while chunk := plain.read(end, 1 << 16):
                end += len(chunk)
        if plain.read(end, 1):
            if volumes:
                raise MalformedError("the archive has a damaged header, or data after its end")
            raise UnsupportedError(
                f"holds {codec.name} data that is not an ELF file, an archive or an image",
                "decompress it and harden what it holds",
            )
        assert plain.packed_end is not None
        return _Part(start, plain.packed_end, plain, codec, volumes)

    def _read_volumes(self, plain: Readable, offset: int) -> list[_Volume]:
        volumes: list[_Volume] = []
        while dialect := self._dialect_of(head := plain.read(offset, _HEAD)):
            if volumes and (codec := codec_of(head)) and codec.peek(plain, 1, offset):
                break
            entries = []
            for entry in dialect.entries(plain, offset):
                texts = (entry.name, entry.link_to or entry.symlink_to or "", *entry.xattrs)
                extents = _EXTENT_MEMORY * len(entry.extents or ())
                self._budget.spend_on_member(sum(map(sys.getsizeof, texts)) + extents)
                entries.append(entry)
            if not entries:
                raise MalformedError("the archive has a damaged header")
            offset = skip_zeros(plain, entries[-1].end)
            volumes.append(_Volume(dialect, entries, offset))
        return volumes

    def _group(self) -> list[_File]:
        """The regular files, in the order of their first links."""
        files: list[_File] = []
        by_name: dict[str, _File] = {}
        for part in self._parts:
            for volume in part.volumes:
                by_inode: dict[Hashable, _File] = {}
                for entry in volume.entries:
                    if entry.link_to in by_name:
                        by_name[entry.name] = by_name[entry.link_to]
                        by_name[entry.name].links.append(entry.name)
                    elif entry.regular:
                        file = by_inode.get(entry.inode)
                        if file is None or not _same_contents(file, entry):
                            files.append(file := _File([], [], part.plain, volume.dialect))
                        if entry.inode is not None:
                            by_inode[entry.inode] = file
                        by_name[entry.name] = file
                        file.links.append(entry.name)
                        if entry.size:
                            file.entries.append(entry)
        return files

    @staticmethod
    def _member(file: _File) -> Member:
        first, names = file.entries[0], tuple(sorted(set(file.links)))
        is_sparse = first.extents is not None
        return Member(names, file.stored(first), xattrs=file.xattrs, expands=is_sparse)


def _same_contents(file: _File, entry: Entry) -> bool:
    """Old cpio dialects truncate inode numbers, so unrelated files can share one."""
    if not entry.size or not file.entries:
        return True
    first = file.entries[0]
    ours = chunks(file.plain, first.data, first.data + first.size)
    theirs = chunks(file.plain, entry.data, entry.data + entry.size)
    return first.size == entry.size and all(a == b for a, b in zip(ours, theirs, strict=True))
