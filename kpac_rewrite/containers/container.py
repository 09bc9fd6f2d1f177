"""What every container format provides: recognise, list, replace and write.

A format knows nothing of ELF files, rules or other formats inside it. It lists its members as
views of bytes. The caller gives some of them `new` contents, and the format writes itself anew
with whatever describes those members brought in line.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

from ..errors import KpacError, MalformedError
from ..names import printable
from ..options import Hardening
from .budget import Budget
from .builtin import LeftAlone
from .views import Sink, View


class MissingToolError(KpacError):
    """A program or library that a format needs is not installed."""


class Role(Enum):
    """What a member is to its container."""

    FILE = auto()
    """Any file. If it is a damaged container itself, the rest is hardened without it."""
    PART = auto()
    """A piece of the whole, such as a layer. If it is damaged, so is the whole."""
    PARTITION = auto()
    """A part that may hold a boot loader, or nothing at all."""


@dataclass(eq=False, slots=True)
class Member:
    """One file or part, however many hard links it has."""

    names: tuple[str, ...]
    """From the container's root, in order. They are never used as paths."""
    contents: View
    role: Role = Role.FILE
    xattrs: Callable[[], Collection[str]] = tuple
    """Gives the names of its extended attributes."""
    expands: bool = False
    """Reading it makes bytes that the budget has not yet counted."""
    left_alone: LeftAlone | None = None
    """The format's own reason not to touch it."""
    held: LeftAlone | None = None
    """The same, for a reason that matters only if it holds anything to harden."""
    new: View | None = None
    """Set this to replace it."""
    needs_new_time: bool = False
    """Its size does not show the change. See outputs/times.py."""


@dataclass(frozen=True)
class Probe:
    """The first bytes of a file, by which its format is told."""

    head: bytes
    compression: str | None
    plain: bytes
    """The first bytes after decompression, or else `head`."""
    is_damaged: bool = False
    """Not even those could be decompressed."""
    tail: bytes = b""
    """The last bytes, if it is a script."""


@dataclass(frozen=True)
class Writing:
    """How to write a container."""

    epoch: int | None
    """SOURCE_DATE_EPOCH."""
    level: int | None
    """The user's choice of compression level."""
    threads: int
    hardenings: frozenset[Hardening]
    """Those of its files, for formats that record them. None is left in one that is restored."""
    progress: Callable[[str, int, int], None]
    """As the runner's."""
    warn: Callable[[str], None]
    grow: int | None = None
    """With --grow: the bytes that a file system must have free. It, or a slot, may then grow."""
    is_partition: bool = False
    """The container around this one knows how much room there is, and judges whether it fits."""


class Names:
    """The names in a container, and the directories above them."""

    def __init__(self, names: Iterable[str], symlinks: Callable[[], Mapping[str, str]] = dict):
        self._sorted = sorted(names)
        self.symlinks = symlinks
        """Gives the target of each symlink among them."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._sorted)

    def __contains__(self, name: str) -> bool:
        return self._first_from(name) == name or self.any_starts_with(f"{name}/")

    def any_starts_with(self, prefix: str) -> bool:
        return self._first_from(prefix).startswith(prefix)

    def _first_from(self, name: str) -> str:
        index = bisect_left(self._sorted, name)
        return self._sorted[index] if index < len(self._sorted) else ""


class Listing:
    """The members of a container, and what it says of them."""

    is_wrapper: ClassVar[bool] = False
    """It has one member, whose name need not appear in reports."""

    is_for_booting: ClassVar[bool] = False
    """A boot loader reads it, so a program there may be one that runs without the kernel."""

    members: list[Member]
    """The regular files that are not empty, or the parts."""
    is_tight: bool = False
    """The hardened files may not fit, and only writing it tells."""
    names: Names = Names(())
    """Of members of any type."""
    package: str = ""
    """A name that stays the same from one version to the next."""
    signature: str | None = None
    """What a change would break, such as "the signature _gpgorigin". Writing removes it."""

    def broken_by(self, members: Iterable[Member]) -> str | None:
        """The `signature`, unless it covers none of these members."""
        return self.signature

    def check(self, member: Member) -> None:
        """Raise MalformedError if a checksum that replacing `member` would renew is wrong now."""


class Container(Listing, ABC):
    """An open container that is one file."""

    kind: ClassVar[str]
    """Its name in reports."""

    @classmethod
    def refine(cls, general: Container, budget: Budget, stack: ExitStack) -> Container | None:
        """For a format that only the names in an archive give away: that archive as this one."""
        return None

    def has_time_after(self, epoch: int) -> bool:
        """Whether it is worth writing for SOURCE_DATE_EPOCH alone."""
        return False

    @abstractmethod
    def write(self, sink: Sink, writing: Writing) -> None:
        """Write it with its members' new contents. The same input gives the same bytes."""


class Format(Container):
    """A container that its first bytes give away."""

    is_package: ClassVar[bool] = False
    """A package that is damaged is an error wherever it lies. An archive may be test data."""

    @staticmethod
    @abstractmethod
    def recognises(probe: Probe) -> bool: ...

    @abstractmethod
    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        """Open it, and put whatever needs closing on the `stack`.

        Raises KpacError if it is damaged, is not supported, or expands past the budget.
        """


def mismatch(name: str, checksum: str) -> MalformedError:
    return MalformedError(f"damaged: {printable(name)} does not match {checksum}")


def read_small(view: View, name: str, limit: int = 256 << 20) -> bytes:
    """A file that describes the others, which is held in memory."""
    if view.size > limit:
        raise MalformedError(f"its {printable(name)} is larger than {limit >> 20} MiB")
    return view.read_all()
