"""What tar and cpio have in common."""

from __future__ import annotations

import posixpath
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Protocol

from ..views import Readable, View
from .sparse import Extents

MAX_HEADER = 1 << 20
"""The most that a member's name, extended attributes and map of holes may take."""


@dataclass(eq=False, slots=True)
class Entry:
    """One member, and where its bytes lie: header from `start`, contents from `data`, to `end`."""

    name: str
    start: int
    data: int
    end: int
    size: int
    regular: bool
    modified: int
    latest: float
    """The latest time in its header."""
    link_to: str | None = None
    """In tar, the earlier member that this is a hard link to."""
    symlink_to: str | None = None
    """A symbolic link's target."""
    checksum: str | None = None
    """Of its contents, if the header has one."""
    inode: Hashable | None = None
    """In cpio, what it shares with its hard links."""
    xattrs: tuple[str, ...] = ()
    extents: Extents | None = None
    """Of a sparse member."""


class Dialect(Protocol):
    """An archive format whose headers can be read, and edited without being encoded anew."""

    @property
    def alignment(self) -> int:
        """Contents are padded to a multiple of this."""

    @property
    def record(self) -> int:
        """The usual tools pad a whole archive to a multiple of this."""

    def entries(self, view: Readable, start: int) -> Iterator[Entry]:
        """The members of the archive at `start`, one directly after another."""

    def checksum(self, contents: View) -> str:
        """What `Entry.checksum` is for these contents."""

    def edit(
        self, header: bytes, contents: View | None, epoch: int | None, modified: int | None = None
    ) -> bytes:
        """The header for new `contents` and a new time, if any, with none later than `epoch`."""


def normal_name(name: str) -> str:
    """A member's name from the root, as rules and reports use it. It is never used as a path."""
    return posixpath.normpath(name).lstrip("/")
