"""Whether a file is in use, so that it must not be replaced.

After a rename, whoever holds the old file goes on with that, and what they write is lost. Readers
lose nothing: a program that is running can be replaced, which is how a live system is hardened.
"""

from __future__ import annotations

import fcntl
import glob
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import KpacError
from . import lock

# QEMU locks one of these bytes of a disk for each right that it has, or denies to others.
_QEMU_BYTES = range(100, 300)
# These refuse a lease whenever their server has not granted one.
_NETWORK_FILE_SYSTEMS = (b"nfs4", b"cifs", b"smb3")


def require_unused(path: str, shown: str | None = None) -> None:
    """Raise KpacError if `path` names a regular file that is in use. No symlink is followed."""
    try:
        status = os.lstat(path)
        # An empty file is one that a caller has made for the output, and may still hold.
        if not stat.S_ISREG(status.st_mode) or not status.st_size:
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return  # It is not there, or cannot be asked. Writing will say if that matters.
    try:
        if device := next((d for d, file in loop_devices() if _is_at(file, status)), None):
            cause, remedy = f"in use by {device}", "unmount it, or detach it with `losetup -d`"
        elif lock.first_locked(descriptor, _QEMU_BYTES) in _QEMU_BYTES:
            cause, remedy = "in use as a virtual machine's disk", "stop the machine first"
        elif _has_writer(descriptor) and not _is_ours(descriptor):
            cause, remedy = "in use: another program has it open for writing", "let that end first"
        else:
            return
    finally:
        os.close(descriptor)
    raise KpacError(cause, remedy, shown or path)


def loop_devices() -> Iterator[tuple[str, str]]:
    """Each one that is attached, with the file behind it."""
    for entry in map(Path, glob.glob("/sys/block/loop*/loop/backing_file")):
        with suppress(OSError):
            yield f"/dev/{entry.parts[3]}", os.fsdecode(entry.read_bytes().removesuffix(b"\n"))


def _has_writer(descriptor: int) -> bool:
    """Linux refuses a read lease on a file that anyone, in any container, has open for writing."""
    try:
        # Whoever opens the file during the lease signals its holder, by default with a fatal SIGIO.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return _file_system(os.fstat(descriptor).st_dev) not in _NETWORK_FILE_SYSTEMS
    except (OSError, AttributeError):
        pass  # Only the file's owner and root may ask, and not every system has leases.
    return False


def _file_system(device: int) -> bytes | None:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with suppress(OSError):
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.split()[2] == number:
                return line.partition(b" - ")[2].split()[0]
    return None


def _is_ours(descriptor: int) -> bool:
    """Whether this process has the file open for writing, as with a NamedTemporaryFile."""
    status = os.fstat(descriptor)
    for other in glob.glob("/proc/self/fd/*"):
        if _is_at(other, status):
            flags = fcntl.fcntl(int(os.path.basename(other)), fcntl.F_GETFL)
            if flags & os.O_ACCMODE != os.O_RDONLY:
                return True
    return False


def _is_at(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False
