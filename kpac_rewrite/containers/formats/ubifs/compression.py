"""The compression of a file's blocks, each by itself, with the settings that mkfs.ubifs has."""

from __future__ import annotations

import ctypes
import functools
import zlib

from ...container import MissingToolError
from ..compression import zstd_module
from .nodes import BLOCK, damaged

NONE, _LZO, _ZLIB, _ZSTD = range(4)
_LIBRARY = "liblzo2.so.2"
_LZO_MEMORY = 14 * 16384 * 2  # LZO1X_999_MEM_COMPRESS
_ZLIB_WINDOW = 11  # What the kernel's decompressor has.
_WORTH_TRYING = 128


def expand(kind: int, packed: bytes) -> bytes:
    if kind == NONE:
        return packed
    if kind == _LZO:
        return _lzo("lzo1x_decompress_safe", packed, BLOCK)
    try:
        if kind == _ZLIB:
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(packed, BLOCK)
        if kind == _ZSTD:
            return bytes(zstd_module().ZstdDecompressor().decompress(packed, BLOCK))
    except (zlib.error, zstd_module().ZstdError):
        pass
    raise damaged()


def compress(kind: int, plain: bytes) -> tuple[int, bytes]:
    """With the kind that was used, which is NONE where nothing is gained."""
    if kind == NONE or len(plain) < _WORTH_TRYING:
        return NONE, plain
    if kind == _LZO:
        packed = _lzo("lzo1x_999_compress", plain, 2 * BLOCK, _LZO_MEMORY)
    elif kind == _ZLIB:
        packed = zlib.compress(plain, wbits=-_ZLIB_WINDOW)
    elif kind == _ZSTD:
        packed = zstd_module().compress(plain)
    else:
        raise damaged()
    return (kind, packed) if len(packed) < len(plain) else (NONE, plain)


def _lzo(function: str, data: bytes, room: int, needs: int = 0) -> bytes:
    out, size = ctypes.create_string_buffer(room), ctypes.c_size_t(room)
    memory = ctypes.create_string_buffer(needs)
    if getattr(_liblzo(), function)(
        data, ctypes.c_size_t(len(data)), out, ctypes.byref(size), memory
    ):
        raise damaged()
    return out.raw[: size.value]


@functools.cache
def _liblzo() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        remedy = "install the package liblzo2-2"
        raise MissingToolError(f"{_LIBRARY} is not installed", remedy) from None
