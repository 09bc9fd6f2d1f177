"""Outputs that are written to and never replaced: open descriptors, pipes and devices."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from ..errors import KpacError

STDOUT = "/dev/stdout"

_STANDARD_STREAMS = {"stdout": 1, "stderr": 2}
_MAX_SYMLINKS = 40


def is_special(path: str) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor."""
    if own_descriptor(path) is not None:
        return True
    return _type_of(path) not in (None, stat.S_IFREG, stat.S_IFDIR)


def is_block_device(path: str) -> bool:
    return _type_of(path) == stat.S_IFBLK


@contextmanager
def opened(path: str, size: int | None) -> Iterator[BinaryIO]:
    """A block device is opened only if `size` bytes fit, and holds them when the block ends."""
    # Opening /dev/stdout anew would empty a file that is appended to, and fail on a socket.
    descriptor = own_descriptor(path)
    with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
        if not is_block_device(path):
            yield stream
            return
        with exclusive(path) as device:
            room = os.lseek(device, 0, os.SEEK_END) - stream.tell()
            if size is not None and size > room:
                cause = f"the device holds {room:,} bytes, and the image has {size:,}"
                raise KpacError(cause, "use a larger one; nothing was written", path)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())


@contextmanager
def exclusive(device: str) -> Iterator[int]:
    """Hold a block device, so that neither it nor any of its partitions can be mounted."""
    try:
        descriptor = os.open(device, os.O_RDONLY | os.O_EXCL)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        remedy = "check that it is the right one, and unmount it and its partitions"
        raise KpacError("the device is in use", remedy, device) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def own_descriptor(path: str) -> int | None:
    """The open descriptor that `path` stands for, as /dev/stdout stands for 1."""
    for _ in range(_MAX_SYMLINKS):
        directory, name = os.path.split(path)
        directory = os.path.realpath(directory)
        if re.fullmatch("[0-9]{1,9}", name) and directory == os.path.realpath("/dev/fd"):
            return int(name)
        if directory == "/dev" and name in _STANDARD_STREAMS:
            return _STANDARD_STREAMS[name]
        if not os.path.islink(path):
            break
        path = os.path.join(directory, os.readlink(path))
    return None


def _type_of(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.stat(path).st_mode) or stat.S_IFREG  # fakeroot may show none.
    except OSError:
        return None
