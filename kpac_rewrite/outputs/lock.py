"""Keep two runs from writing to the same file or tree at once, or to one inside another.

Both would start from the original, and only one's work could stay. In a tree, each would replace a
file's hard links with a file of its own, and the links would stay apart.

The locks lie on the directories themselves, so there is no lock file to leave behind. A directory
takes only read locks, which do not exclude each other. So a run marks the tree, or the file's name
in its directory, as its own and each directory above as passed through, and then looks for another
run's marks. If it sees any, it takes back its own and tries again. These are not the locks of
flock(1), which a build script may hold on the same directories.
"""

from __future__ import annotations

import fcntl
import os
import random
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

_OWN, _PASSED_THROUGH = 0x6B706163, 0x6B706164  # The bytes that are locked: "kpac", and the next.
_NAMES = 1 << 32  # From here on, a byte for each checksum of a name.
_FLOCK = struct.Struct("hhqqi4x")


def tree_lock(root: str, on_wait: Callable[[], None]) -> AbstractContextManager[None]:
    """Wait until no other run writes in or above `root`, which must exist and have no symlinks."""
    return _taking_turns(Path(root), _OWN, (_OWN, _PASSED_THROUGH), Path(root), on_wait)


def file_lock(
    path: str, on_wait: Callable[[], None] = lambda: None
) -> AbstractContextManager[None]:
    """Wait until no other run writes this file, or a tree that holds it."""
    file = Path(os.path.realpath(path))
    byte = _NAMES + zlib.crc32(os.fsencode(file.name))
    return _taking_turns(file.parent, byte, (byte,), file, on_wait)


def first_locked(descriptor: int, span: range) -> int | None:
    """Where someone else's lock on any of these bytes starts, if there is one."""
    with suppress(OSError, AttributeError):
        asked = _FLOCK.pack(fcntl.F_WRLCK, 0, span.start, len(span), 0)
        kind, _, start, _, _ = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, asked))
        return None if kind == fcntl.F_UNLCK else int(start)
    return None


@contextmanager
def keeping_out(path: str, by_flock: bool = False) -> Iterator[bool]:
    """Keep out a program that would lock this file, as dpkg does. Gives False if one has."""
    with ExitStack() as stack:
        is_free = True
        try:
            descriptor = _share(path, os.O_NOFOLLOW | os.O_NONBLOCK, 0, stack)
            if by_flock:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            is_free = False
        except (OSError, AttributeError):
            pass  # There is no such file, or this user may not open it.
        yield is_free


def _share(path: str | Path, flags: int, byte: int, stack: ExitStack) -> int:
    """Take a read lock for as long as the `stack` lasts, and return its descriptor."""
    descriptor = os.open(path, os.O_RDONLY | flags)
    stack.callback(os.close, descriptor)
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, byte, 1, 0))
    return descriptor


@contextmanager
def _taking_turns(
    directory: Path, byte: int, rivals: tuple[int, ...], path: Path, on_wait: Callable[[], None]
) -> Iterator[None]:
    """Mark `byte` of `directory`, once nobody has its `rivals` or owns a tree above `path`."""
    while True:
        with ExitStack() as marks:
            own = _mark(directory, byte, marks)
            above = [_mark(each, _PASSED_THROUGH, marks) for each in path.parents]
            asked = [(own, each) for each in rivals] + [(each, _OWN) for each in above]
            if not any(_is_marked(*each) for each in asked):
                yield
                return
        on_wait()
        time.sleep(random.uniform(0.02, 0.2))


def _mark(directory: Path, byte: int, marks: ExitStack) -> int | None:
    """Not every system has these locks, and not every directory above the tree can be read."""
    with suppress(OSError, AttributeError):
        return _share(directory, os.O_DIRECTORY, byte, marks)
    return None


def _is_marked(descriptor: int | None, byte: int) -> bool:
    return descriptor is not None and first_locked(descriptor, range(byte, byte + 1)) is not None
