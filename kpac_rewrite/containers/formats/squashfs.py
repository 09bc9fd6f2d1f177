"""SquashFS 4 images, through squashfs-tools-ng.

sqfs2tar turns the image into a tar stream, and tar2sqfs turns the edited stream back. Owners,
devices and attributes travel as tar headers, so nothing is extracted and root is not needed. The
unsquashfs of squashfs-tools 4.5 can give attributes only to real files.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from ...errors import KpacError, MalformedError, UnsupportedError
from ...results import plural
from ..budget import Budget, Expansion
from ..container import Format, Probe, Writing
from ..views import CHUNK, FileSink, Sink, Spool, View, copy, on_disk_alone, read_exactly
from . import tools, verity
from .archive import Archive
from .padding import Padding

_PACKAGE = "squashfs-tools-ng"
_BEFORE_IMAGE = "harden the root directory before it is made into an image"
_SUPERBLOCK = struct.Struct("<4xIII4xH2xH2xHH8xQ48x")
_MKFS_TIME, _FLAGS = 8, 24
_METADATA_BLOCK, _UNCOMPRESSED = 8192, 0x8000
_ALWAYS_FRAGMENTS, _EXPORTABLE, _HAS_OPTIONS = 0x20, 0x80, 0x400
_COMPRESSORS = {1: "gzip", 2: "lzma", 3: "lzo", 4: "xz", 5: "lz4", 6: "zstd"}
_GZIP_STRATEGIES = ("default", "filtered", "huffman", "rle", "fixed")
_XZ_FILTERS = ("x86", "powerpc", "ia64", "arm", "armthumb", "sparc")
_LZO_ALGORITHMS = ("lzo1x_1", "lzo1x_1_11", "lzo1x_1_12", "lzo1x_1_15", "lzo1x_999")
_MAX_LEVEL = {"gzip": 9, "lzma": 9, "xz": 9, "zstd": 22}


class _Superblock(NamedTuple):
    inodes: int
    mkfs_time: int
    block_size: int
    compressor: int
    flags: int
    major: int
    minor: int
    bytes_used: int

    @classmethod
    def read(cls, view: View) -> _Superblock:
        return cls(*_SUPERBLOCK.unpack(read_exactly(view, 0, _SUPERBLOCK.size)))


def size_of(view: View) -> int | None:
    """What the file system takes, if there is one."""
    is_one = view.size >= _SUPERBLOCK.size and view.read(0, 4) == b"hsqs"
    return _Superblock.read(view).bytes_used if is_one else None


class SquashFS(Format):
    kind = "squashfs"

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.head.startswith(b"hsqs")

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._view = view
        self._superblock = superblock = _Superblock.read(view)
        if (superblock.major, superblock.minor) != (4, 0):
            version = f"{superblock.major}.{superblock.minor}"
            raise UnsupportedError(f"a SquashFS image of version {version}", _BEFORE_IMAGE)
        if superblock.compressor not in _COMPRESSORS:
            raise UnsupportedError("a SquashFS image with an unknown compressor", _BEFORE_IMAGE)
        if not _SUPERBLOCK.size <= superblock.bytes_used <= view.size:
            raise MalformedError(f"truncated: the image takes {superblock.bytes_used:,} bytes")
        self._tar2sqfs = tools.find("tar2sqfs", _PACKAGE)
        if verity.follows(view, superblock.bytes_used):
            self.signature = verity.DESCRIPTION
        self._padding = Padding(view, superblock.bytes_used, is_stale=bool(self.signature))
        self.is_tight = self._padding.is_slot
        if self._padding.is_data:
            # Whatever reads it, such as OpenWrt's overlay or RAUC, finds it by the image's end.
            raise UnsupportedError("a SquashFS image with other data after it", _BEFORE_IMAGE)
        stream = stack.enter_context(closing(Expansion(self._as_tar(), budget, has_holes=True)))
        self._archive = Archive(stream, budget, stack)
        if lost := superblock.inodes - sum(not each.link_to for each in self._archive.entries):
            cause = f"a SquashFS image with {plural(lost, 'socket')}, which sqfs2tar cannot carry"
            raise UnsupportedError(cause, "delete sockets before making the image")
        self.members, self.names = self._archive.members, self._archive.names

    def write(self, sink: Sink, writing: Writing) -> None:
        with closing(Spool()) as image:
            descriptor = image.place()[0]
            command = [self._tar2sqfs, *self._arguments(writing), tools.path_of(descriptor)]
            with tools.running(command, descriptor) as tool:
                with suppress(BrokenPipeError):
                    self._archive.write(FileSink(tool.stdin, can_have_holes=False), writing)
                if lines := tool.failure():
                    remedy = f"make room in TMPDIR, or {_BEFORE_IMAGE}"
                    raise KpacError(f"tar2sqfs fails ({lines[0]})", remedy)
            image.size = os.fstat(descriptor).st_size
            made = _Superblock.read(image)
            time = self._superblock.mkfs_time
            time = time if writing.epoch is None else min(time, writing.epoch)
            # tar2sqfs claims this option whether or not it was given.
            flags = made.flags & ~_ALWAYS_FRAGMENTS | self._superblock.flags & _ALWAYS_FRAGMENTS
            if _COMPRESSORS[made.compressor] == "lz4":
                _store_swollen_blocks(image)
            image.put(_FLAGS, flags.to_bytes(2, "little"))
            image.put(_MKFS_TIME, time.to_bytes(4, "little"))
            copy(image, sink, 0, made.bytes_used)
        self._padding.write(sink, made.bytes_used, "the SquashFS image", writing)

    def _as_tar(self) -> Generator[bytes, None, int]:
        sqfs2tar = tools.find("sqfs2tar", _PACKAGE)
        with ExitStack() as stack:
            descriptor = stack.enter_context(on_disk_alone(self._view, self._superblock.bytes_used))
            command = [sqfs2tar, "--root-becomes", ".", tools.path_of(descriptor)]
            tool = stack.enter_context(tools.running(command, descriptor, read_output=True))
            assert tool.process.stdout is not None
            while chunk := tool.process.stdout.read(CHUNK):
                yield chunk
            if lines := tool.failure():
                raise MalformedError(f"sqfs2tar finds the image damaged ({lines[0]})")
        return self._superblock.bytes_used

    def _arguments(self, writing: Writing) -> Iterator[str]:
        superblock, compressor = self._superblock, _COMPRESSORS[self._superblock.compressor]
        yield from ("--quiet", "--force", "--no-skip", f"--num-jobs={writing.threads}")
        yield from (f"--compressor={compressor}", f"--block-size={superblock.block_size}")
        if superblock.flags & _EXPORTABLE:
            yield "--exportable"
        if not superblock.flags & _ALWAYS_FRAGMENTS:
            yield "--no-tail-packing"
        options = []
        if superblock.flags & _HAS_OPTIONS:  # They follow the superblock and a length.
            options = _options(compressor, self._view.read(_SUPERBLOCK.size + 2, 8).ljust(8))
        if writing.level and compressor in _MAX_LEVEL:
            options.append(f"level={min(writing.level, _MAX_LEVEL[compressor])}")
        if options:
            yield f"--comp-extra={','.join(options)}"


def _options(compressor: str, stored: bytes) -> list[str]:
    """The compressor's options as tar2sqfs spells them."""

    def chosen(names: tuple[str, ...], bits: int) -> list[str]:
        return [name for bit, name in enumerate(names) if bits >> bit & 1]

    first, second = struct.unpack("<II", stored)
    if compressor == "gzip":
        strategies = chosen(_GZIP_STRATEGIES, second >> 16)
        return [f"level={first}", f"window={second & 0xFFFF}", *strategies]
    if compressor == "xz":
        return [f"dictsize={first}", *chosen(_XZ_FILTERS, second)]
    if compressor == "lzo" and first < len(_LZO_ALGORITHMS):
        return [f"algorithm={_LZO_ALGORITHMS[first]}", f"level={second}"]
    if compressor == "lz4":
        return chosen(("hc",), second)
    # The negative levels of zstd are beyond tar2sqfs.
    return [f"level={first if first < 1 << 31 else 1}"] if compressor == "zstd" else []


def _store_swollen_blocks(image: Spool) -> None:
    """tar2sqfs 1.2 keeps a block that LZ4 made longer, and unsquashfs then rejects the image.

    That concerns the last, short block of each table that has an index of its blocks. It is stored
    uncompressed in the same place, and the index passes over the slack.
    """
    import lz4.block

    def number(offset: int, size: int) -> int:
        return int.from_bytes(image.read(offset, size), "little")

    # The index, the number of entries and their size: of owners, fragments and exported inodes.
    tables = [(number(48, 8), number(26, 2), 4), (number(80, 8), number(16, 4), 16)]
    tables.append((number(88, 8), number(4, 4), 8))
    if (xattrs := number(56, 8)) < image.size:
        tables.append((xattrs + 16, number(xattrs + 8, 4), 16))
    for index, count, size in tables:
        if index < image.size and count:
            start = number(index + 8 * ((count * size - 1) // _METADATA_BLOCK), 8)
            if (length := number(start, 2)) & _UNCOMPRESSED:
                continue
            plain = lz4.block.decompress(image.read(start + 2, length), _METADATA_BLOCK)
            if len(plain) < length:
                header = (len(plain) | _UNCOMPRESSED).to_bytes(2, "little")
                image.put(start, header + plain)
