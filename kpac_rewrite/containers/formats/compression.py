"""The compressions of packages and initramfs images.

Output uses the input's compression and holds no time or name. It keeps what a boot depends on: the
kernel's xz decoder may know only the CRC32 check, and its LZ4 decoder only the legacy frame.
"""

from __future__ import annotations

import hashlib
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from ...errors import KpacError, MalformedError
from ..container import Writing
from ..views import CHUNK, Readable, View, chunks, skip_zeros

_READ = 1 << 16
_ENOUGH_TO_TELL = 512
_MAX_WINDOW_LOG = 31  # The most that zstd has, as with --long=31.
# pzstd starts each frame with one of these, and the seekable format ends with one.
_ZSTD_SKIPPABLE = tuple(bytes([first]) + b"\x2a\x4d\x18" for first in range(0x50, 0x60))
_LZ4_LEGACY = b"\x02\x21\x4c\x18"
_LZ4_BLOCK = 8 << 20
_LZ4_MAX_PACKED = _LZ4_BLOCK + _LZ4_BLOCK // 255 + 16


class _Decompressor(Protocol):
    """The interface of `lzma.LZMADecompressor`."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Compressor(Protocol):
    def compress(self, data: bytes, /) -> bytes: ...
    def flush(self) -> bytes: ...


@dataclass(frozen=True)
class Codec:
    """One compression."""

    name: str
    magics: tuple[bytes, ...]
    decompressor: Callable[[], _Decompressor] | None
    compressor: Callable[[bytes, Writing], _Compressor]
    """Takes the first bytes of the original stream."""

    def expand(
        self, view: Readable, offset: int, *, step: int = CHUNK, one: bool = False
    ) -> Generator[bytes, None, int]:
        """Yield the plain data of the streams at `offset`, or of `one`, and return where they end.

        Parallel compressors write one archive as many streams in a row.
        """
        try:
            while view.read(offset, 8).startswith(self.magics):
                if self.decompressor is None:
                    offset = yield from _expand_lz4_legacy(view, offset)
                else:
                    offset = yield from _expand(self.decompressor(), view, offset, step)
                if one:
                    break
                if self.name == "xz":  # Its streams may have zeros between them.
                    following = skip_zeros(view, offset)
                    if view.read(following, 8).startswith(self.magics):
                        offset = following
        except (KpacError, ImportError, MemoryError):
            raise
        except Exception as error:  # Each library has its own, and bz2's is a bare OSError.
            if isinstance(error, OSError) and error.errno:
                raise
            raise MalformedError(f"the {self.name} data is damaged ({error})") from None
        return offset

    def peek(self, view: Readable, size: int, offset: int = 0) -> bytes | None:
        """The first plain bytes, or None if damage comes too early to tell what they are."""
        plain = b""
        try:
            for chunk in self.expand(view, offset, step=size):
                plain += chunk
                if len(plain) >= size:
                    break
        except MalformedError:
            return plain if len(plain) >= _ENOUGH_TO_TELL else None
        return plain[:size]

    def compress(self, plain: Iterable[bytes], head: bytes, writing: Writing) -> Iterator[bytes]:
        compressor = self.compressor(head, writing)
        for chunk in plain:
            yield compressor.compress(chunk)
        yield compressor.flush()


def codec_of(head: bytes) -> Codec | None:
    return next((codec for codec in _CODECS if head.startswith(codec.magics)), None)


def plain_digest(algorithm: str, view: View) -> tuple[str, int]:
    """The hexadecimal hash and the size of the data, decompressed if it is compressed."""
    codec = codec_of(view.read(0, 16))
    state, size = hashlib.new(algorithm, usedforsecurity=False), 0
    plain = chunks(view, 0, view.size)
    if codec and codec.peek(view, 1):
        plain = codec.expand(view, 0)
    for chunk in plain:
        state.update(chunk)
        size += len(chunk)
    return state.hexdigest(), size


def _expand(
    stream: _Decompressor, view: Readable, offset: int, step: int
) -> Generator[bytes, None, int]:
    while not stream.eof:
        starved = stream.needs_input
        packed = view.read(offset, _READ) if starved else b""
        offset += len(packed)
        plain = stream.decompress(packed, step)
        if starved and not packed and not plain and not stream.eof:
            raise MalformedError("the compressed data is truncated")
        yield plain
    return offset - len(stream.unused_data or b"")


class _Gunzip:
    """zlib's decompressor with the interface of the newer ones."""

    def __init__(self, wbits: int = 16 + zlib.MAX_WBITS) -> None:
        self._stream = zlib.decompressobj(wbits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        stream = self._stream
        plain = stream.decompress(stream.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = stream.eof, stream.unused_data
        self.needs_input = not stream.unconsumed_tail
        return plain


def _gzip(head: bytes, writing: Writing) -> _Compressor:
    original = {2: 9, 4: 1}.get(head[8], 6)  # XFL in RFC 1952.
    return zlib.compressobj(min(writing.level or original, 9), wbits=16 + zlib.MAX_WBITS)


def _deflate(head: bytes, writing: Writing) -> _Compressor:
    return zlib.compressobj(min(writing.level or 6, 9), wbits=-zlib.MAX_WBITS)


def _unlzma() -> _Decompressor:
    import lzma

    return lzma.LZMADecompressor(memlimit=1 << _MAX_WINDOW_LOG)


def _xz(head: bytes, writing: Writing) -> _Compressor:
    from .xz import BlockCompressor

    return BlockCompressor(head[7] & 0xF, min(writing.level or 6, 9), writing.threads)


def _lzma(head: bytes, writing: Writing) -> _Compressor:
    import lzma

    return lzma.LZMACompressor(lzma.FORMAT_ALONE, preset=min(writing.level or 6, 9))


def _bunzip2() -> _Decompressor:
    import bz2

    return bz2.BZ2Decompressor()


def _bzip2(head: bytes, writing: Writing) -> _Compressor:
    import bz2

    return bz2.BZ2Compressor(min(writing.level or int(head[3:4]), 9))


def zstd_module() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _unzstd() -> _Decompressor:
    zstd = zstd_module()
    options = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
    stream: _Decompressor = zstd.ZstdDecompressor(options=options)
    return stream


def _zstd(head: bytes, writing: Writing) -> _Compressor:
    zstd = zstd_module()
    parameter = zstd.CompressionParameter
    options = {parameter.compression_level: writing.level or 9, parameter.checksum_flag: 1}
    # Any number of workers above none gives the same bytes. Not every build has them.
    options[parameter.nb_workers] = min(writing.threads, parameter.nb_workers.bounds()[1])
    stream: _Compressor = zstd.ZstdCompressor(options=options)
    return stream


def _unlz4() -> _Decompressor:
    import lz4.frame

    stream: _Decompressor = lz4.frame.LZ4FrameDecompressor()
    return stream


class _Lz4:
    def __init__(self, head: bytes, writing: Writing) -> None:
        import lz4.frame

        self._stream = lz4.frame.LZ4FrameCompressor(
            compression_level=min(writing.level or 9, 12), content_checksum=True
        )
        self._header: bytes = self._stream.begin()

    def compress(self, data: bytes, /) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._stream.compress(data))

    def flush(self) -> bytes:
        return self._header + bytes(self._stream.flush())


def _expand_lz4_legacy(view: Readable, offset: int) -> Generator[bytes, None, int]:
    """Blocks, each after its length. Nothing marks the end but a word that cannot be a length."""
    import lz4.block

    offset += len(_LZ4_LEGACY)
    while 0 < (size := int.from_bytes(view.read(offset, 4), "little")) <= _LZ4_MAX_PACKED:
        yield lz4.block.decompress(view.read(offset + 4, size), uncompressed_size=_LZ4_BLOCK)
        offset += 4 + size
    return offset


class _Lz4Legacy:
    def __init__(self, head: bytes, writing: Writing) -> None:
        self._level = min(writing.level or 9, 12)
        self._header = _LZ4_LEGACY
        self._pending = bytearray()

    def compress(self, data: bytes, /) -> bytes:
        self._pending += data
        return self._blocks(_LZ4_BLOCK)

    def flush(self) -> bytes:
        return self._blocks(1)

    def _blocks(self, at_least: int) -> bytes:
        import lz4.block

        packed, self._header = self._header, b""
        while len(self._pending) >= at_least:
            block = lz4.block.compress(
                self._pending[:_LZ4_BLOCK],
                mode="high_compression",
                compression=self._level,
                store_size=False,
            )
            del self._pending[:_LZ4_BLOCK]
            packed += len(block).to_bytes(4, "little") + block
        return packed


BZIP2 = Codec("bzip2", tuple(b"BZh%d1AY" % level for level in range(1, 10)), _bunzip2, _bzip2)
DEFLATE = Codec("deflate", (b"",), lambda: _Gunzip(-zlib.MAX_WBITS), _deflate)
"""As in a zip archive. It has no magic number."""
ZSTD = Codec("zstd", (b"\x28\xb5\x2f\xfd", *_ZSTD_SKIPPABLE), _unzstd, _zstd)
_CODECS = (
    Codec("gzip", (b"\x1f\x8b\x08",), _Gunzip, _gzip),
    Codec("xz", (b"\xfd7zXZ\0",), _unlzma, _xz),
    ZSTD,
    BZIP2,
    Codec("lzma", (b"\x5d\0\0",), _unlzma, _lzma),
    Codec("lz4", (b"\x04\x22\x4d\x18",), _unlz4, _Lz4),
    Codec("lz4", (_LZ4_LEGACY,), None, _Lz4Legacy),
)
