"""The few calls of e2fsprogs' library that reading and rewriting files takes.

debugfs can only make a new file in an old one's place. The library writes into the old inode, so
its number, links, attributes and times need no restoring. None of the library's own structures is
read here, only those of the disk format, so any release of it will do.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_long, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, NamedTuple

from ... import scratch
from ...errors import KpacError, MalformedError
from ..container import MissingToolError
from .tools import path_of

ROOT = 2

_LIBRARY = "libext2fs.so.2"
_FLAG_RW, _FLAG_64BITS, _FLAG_SKIP_MMP = 0x1, 0x20000, 0x100000
_FILE_WRITE = 1
_ET_SHORT_WRITE, _ET_BLOCK_ALLOC_FAIL = 2133571365, 2133571400
_INODE = struct.Struct("<H2xI24xI4x60s8xI16x")  # i_mode, i_size, i_flags, i_block and i_size_high.
_MTIME = struct.Struct("<I")
_MTIME_OFFSET = 16
_DIRENT = struct.Struct("<I2xBx")  # inode and name_len. The name follows.

_OnEntry = ctypes.CFUNCTYPE(c_int, c_uint, c_int, c_void_p, c_int, c_int, c_void_p, c_void_p)
_OnXattr = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p, c_size_t, c_void_p)
_Out = POINTER(c_void_p)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "open2": (c_char_p, c_char_p, c_int, c_int, c_uint, c_void_p, _Out),
    "close_free": (_Out,),
    "read_bitmaps": (c_void_p,),
    "read_inode": (c_void_p, c_uint, c_char_p),
    "write_inode": (c_void_p, c_uint, c_char_p),
    "dir_iterate2": (c_void_p, c_uint, c_int, c_void_p, _OnEntry, c_void_p),
    "bmap2": (c_void_p, c_uint, c_void_p, c_void_p, c_int, c_uint64, c_void_p, POINTER(c_uint64)),
    "file_open": (c_void_p, c_uint, c_int, _Out),
    "file_llseek": (c_void_p, c_uint64, c_int, c_void_p),
    "file_read": (c_void_p, c_char_p, c_uint, POINTER(c_uint)),
    "file_write": (c_void_p, c_char_p, c_uint, c_void_p),
    "file_set_size2": (c_void_p, c_uint64),
    "file_close": (c_void_p,),
    "xattrs_open": (c_void_p, c_uint, _Out),
    "xattrs_read": (c_void_p,),
    "xattrs_iterate": (c_void_p, _OnXattr, c_void_p),
    "xattr_remove": (c_void_p, c_char_p),
    "xattrs_close": (_Out,),
}


class NoFreeBlockError(KpacError):
    """The file system is full."""


class Inode(NamedTuple):
    mode: int
    size: int
    flags: int
    block: bytes
    """Its map of blocks, or the target of a symlink that fits here."""


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(_LIBRARY)
    except OSError:
        remedy = "install the package e2fsprogs"
        raise MissingToolError(f"{_LIBRARY} is not installed", remedy) from None
    for name, arguments in _PROTOTYPES.items():
        function = getattr(loaded, f"ext2fs_{name}")
        function.argtypes, function.restype, function.errcheck = arguments, c_long, _check
    loaded.ext2fs_crc32c_le.argtypes = c_uint, c_char_p, c_size_t
    loaded.ext2fs_crc32c_le.restype = c_uint
    loaded.error_message.argtypes, loaded.error_message.restype = (c_long,), c_char_p
    loaded.initialize_ext2_error_table()
    return loaded


def _check(code: Any, *_: object) -> Any:
    if code == _ET_BLOCK_ALLOC_FAIL:
        raise NoFreeBlockError("the file system is full", "make it larger")
    if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, _ET_SHORT_WRITE):
        with scratch.writing():  # Only a temporary copy is ever written to.
            raise OSError(code, os.strerror(errno.ENOSPC if code == _ET_SHORT_WRITE else code))
    if code:
        message = library().error_message(code).decode(errors="replace")
        raise MalformedError(f"libext2fs fails on it ({message})", "check it with `e2fsck -f`")
    return code


def crc32c(data: bytes) -> int:
    """As the superblock's checksum is made."""
    return int(library().ext2fs_crc32c_le(0xFFFFFFFF, data, len(data)))


class FileSystem:
    """One that e2fsck has found sound, at an offset in an open file."""

    def __init__(self, descriptor: int, offset: int, *, writable: bool = False) -> None:
        self._lib = library()
        self._handle, self._file = c_void_p(), c_void_p()
        self._open_inode = 0
        self._file_flags = _FILE_WRITE if writable else 0
        self._lib.ext2fs_open2(
            path_of(descriptor).encode(),
            b"offset=%d" % offset,
            _FLAG_64BITS | _FLAG_SKIP_MMP | (_FLAG_RW if writable else 0),
            *(0, 0, c_void_p.in_dll(self._lib, "unix_io_manager"), byref(self._handle)),
        )
        if writable:
            self._lib.ext2fs_read_bitmaps(self._handle)

    def close(self) -> None:
        try:
            self._close_file()
        finally:
            self._lib.ext2fs_close_free(byref(self._handle))

    def inode(self, number: int) -> Inode:
        buffer = ctypes.create_string_buffer(_INODE.size)
        self._lib.ext2fs_read_inode(self._handle, number, buffer)
        mode, size, flags, block, size_high = _INODE.unpack(buffer.raw)
        return Inode(mode, size | size_high << 32, flags, block)

    def change_time(self, number: int, change: Callable[[int], int]) -> None:
        """Of its last modification, in seconds."""
        self._close_file()  # It has a copy of the inode, which would undo this.
        buffer = ctypes.create_string_buffer(_INODE.size)
        self._lib.ext2fs_read_inode(self._handle, number, buffer)
        (time,) = _MTIME.unpack_from(buffer, _MTIME_OFFSET)
        _MTIME.pack_into(buffer, _MTIME_OFFSET, change(time) % (1 << 32))
        self._lib.ext2fs_write_inode(self._handle, number, buffer)

    def entries(self, directory: int) -> list[tuple[bytes, int]]:
        """Each name in a directory, with its inode's number."""
        found = []

        def on_entry(_directory: int, _kind: int, entry: int, *_: object) -> int:
            number, length = _DIRENT.unpack(ctypes.string_at(entry, _DIRENT.size))
            found.append((ctypes.string_at(entry + _DIRENT.size, length), number))
            return 0

        self._lib.ext2fs_dir_iterate2(self._handle, directory, 0, None, _OnEntry(on_entry), None)
        return [(name, number) for name, number in found if name not in (b".", b"..")]

    def xattr_names(self, number: int) -> list[str]:
        names = []

        def on_xattr(name: bytes, *_: object) -> int:
            names.append(name.decode("utf-8", "surrogateescape"))
            return 0

        with self._xattrs(number) as handle:
            self._lib.ext2fs_xattrs_iterate(handle, _OnXattr(on_xattr), None)
        return names

    def remove_xattr(self, number: int, name: str) -> None:
        self._close_file()  # It has a copy of the inode, which would undo this.
        with self._xattrs(number) as handle:
            self._lib.ext2fs_xattr_remove(handle, name.encode())

    def symlink_target(self, number: int) -> bytes:
        inode = self.inode(number)
        is_in_inode = inode.size < len(inode.block)
        return inode.block[: inode.size] if is_in_inode else self.read(number, 0, inode.size)

    def is_hole(self, number: int, block: int) -> bool:
        physical = c_uint64()
        self._lib.ext2fs_bmap2(self._handle, number, None, None, 0, block, None, byref(physical))
        return not physical.value

    def read(self, number: int, offset: int, size: int) -> bytes:
        """At most 1 GiB."""
        buffer, got = ctypes.create_string_buffer(size), c_uint()
        self._lib.ext2fs_file_read(self._seek(number, offset), buffer, size, byref(got))
        return ctypes.string_at(buffer, got.value)

    def write(self, number: int, offset: int, data: bytes) -> None:
        self._lib.ext2fs_file_write(self._seek(number, offset), data, len(data), None)

    def set_size(self, number: int, size: int) -> None:
        self._lib.ext2fs_file_set_size2(self._seek(number, 0), size)

    @contextmanager
    def _xattrs(self, number: int) -> Iterator[c_void_p]:
        handle = c_void_p()
        self._lib.ext2fs_xattrs_open(self._handle, number, byref(handle))
        try:
            self._lib.ext2fs_xattrs_read(handle)
            yield handle
        finally:
            self._lib.ext2fs_xattrs_close(byref(handle))

    def _seek(self, number: int, offset: int) -> c_void_p:
        if number != self._open_inode:
            self._close_file()
            self._lib.ext2fs_file_open(self._handle, number, self._file_flags, byref(self._file))
            self._open_inode = number
        self._lib.ext2fs_file_llseek(self._file, offset, os.SEEK_SET, None)
        return self._file

    def _close_file(self) -> None:
        if self._open_inode:
            self._open_inode = 0
            self._lib.ext2fs_file_close(self._file)
