"""What --bind-syscalls did, or would do, at each system call of a file. Plain data.

The numbers of these enumerations are stored in hardened files, and their lower-case names in JSON
reports: add members, never renumber or rename them.
"""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_NUMBER = 0xFFFF


class Binding(IntEnum):
    """What an svc may call; or, after NONE, what a branch does for one."""

    NUMBER = 0
    CALLERS = 1  # What its callers in the same file announce.
    OPEN = 2  # Anything, unless a caller of syscall() has announced its number.
    NONE = 3  # It is left as it was.
    ANNOUNCES = 4
    CALLS_SYSCALL = 5
    BYPASSES = 6  # It led to the word after an svc, and now leads past the check there.


class Check(IntEnum):
    """How the program sees that an svc was not skipped."""

    NONE = 0
    AFTER = 1  # The svc stays, and the next word moves to a stub that checks first.
    MOVED = 2  # The svc has moved to a stub that checks. Only earlier releases did that.


class Why(IntEnum):
    """What keeps an svc from its check, or from any binding."""

    NONE = 0
    SIGRETURN = 1
    UNPROVEN_CODE = 2
    EXCLUDED = 3
    NO_SPARE_REGISTERS = 4
    ADDRESS_TAKEN = 5
    UNWINDING = 6
    OUT_OF_REACH = 7
    NEXT_CANNOT_MOVE = 8
    NEXT_IS_ENTERED = 9
    FROZEN = 10

    @property
    def text(self) -> str:
        return _WHY[self]


_WHY = {
    Why.NONE: "",
    Why.SIGRETURN: "unwinders know a signal frame by this very instruction",
    Why.UNPROVEN_CODE: "nothing shows that it runs where it stands",
    Why.EXCLUDED: "left out by name",
    Why.NO_SPARE_REGISTERS: "x16 or x17 may be in use",
    Why.ADDRESS_TAKEN: "the next word's address is taken, so it may not move",
    Why.UNWINDING: "a stub would not unwind as the site does",
    Why.OUT_OF_REACH: "no stub within branch range",
    Why.NEXT_CANNOT_MOVE: "the next instruction cannot move to a stub",
    Why.NEXT_IS_ENTERED: "other code leads to the next word, and cannot be led past a check",
    Why.FROZEN: "the program hashes or copies this code",
}

STORED = np.dtype(
    [
        ("address", "<u8"),
        ("word", "<u4"),  # What a branch has replaced, or zero.
        ("number", "<u2"),  # An svc with a few numbers has a row for each.
        ("binding", "u1"),
        ("check", "u1"),
        ("why", "u1"),
    ]
)
SYSCALL = np.dtype([*STORED.descr, ("function", "<i4")])


class Syscall(NamedTuple):
    """The rows of one address."""

    address: int
    numbers: tuple[int, ...]
    binding: Binding
    check: Check
    why: Why
    function: int

    @property
    def is_svc(self) -> bool:
        return self.binding <= Binding.NONE

    @property
    def kind(self) -> str:
        """The field of SyscallCounts that counts it."""
        if self.binding == Binding.NUMBER:
            return "one" if len(self.numbers) == 1 else "few"
        return _KINDS.get(self.binding, "announcers")

    @property
    def text(self) -> str:
        """For people."""
        numbers = " or ".join(map(str, self.numbers))
        what = {
            Binding.NUMBER: f"bound to {numbers}",
            Binding.CALLERS: "bound to the number that its caller announces",
            Binding.OPEN: "makes any call, unless a caller of syscall() announces one",
            Binding.NONE: f"left alone: {self.why.text}",
            Binding.BYPASSES: "leads past the check of a system call that it does not make",
        }.get(self.binding, f"announces {numbers or 'that its number is not known'}")
        unchecked = self.check == Check.NONE and self.binding < Binding.NONE
        return what + f"; a skip is not noticed: {self.why.text}" * unchecked


_KINDS = {Binding.CALLERS: "callers", Binding.OPEN: "open", Binding.NONE: "left_alone"}


class SyscallCounts(NamedTuple):
    """Each svc is in exactly one of the first five."""

    one: int = 0
    few: int = 0
    callers: int = 0
    open: int = 0
    left_alone: int = 0
    unchecked: int = 0
    """Of the first four: a skip is not noticed."""
    announcers: int = 0
    """Calls that announce a number."""

    @classmethod
    def of(cls, rows: NDArray[np.void] | None) -> SyscallCounts:
        counts = dict.fromkeys(cls._fields, 0)
        for each in listed(rows):
            counts[each.kind] += each.is_svc or bool(each.numbers)
            counts["unchecked"] += each.binding < Binding.NONE and each.check == Check.NONE
        return cls(**counts)

    def plus(self, other: SyscallCounts) -> SyscallCounts:
        return SyscallCounts(*map(sum, zip(self, other, strict=True)))

    @property
    def bound(self) -> int:
        return self.one + self.few + self.callers + self.open

    @property
    def total(self) -> int:
        return self.bound + self.left_alone


def with_functions(
    stored: NDArray[np.void], functions: NDArray[np.int64] | int
) -> NDArray[np.void]:
    """SYSCALL rows from STORED ones."""
    rows = np.zeros(len(stored), SYSCALL)
    rows[list(STORED.names or ())], rows["function"] = stored, functions
    return rows


def listed(rows: NDArray[np.void] | None) -> Iterator[Syscall]:
    """From SYSCALL rows."""
    for address, group in groupby([] if rows is None else rows.tolist(), lambda row: row[0]):
        _, _, numbers, (binding, *_), (check, *_), (why, *_), (function, *_) = zip(
            *group, strict=True
        )
        known = tuple(number for number in numbers if number != NO_NUMBER)
        yield Syscall(address, known, Binding(binding), Check(check), Why(why), function)
