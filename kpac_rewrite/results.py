"""What became of each file of an input. Every report and gate is a view of this."""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum, StrEnum
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import scratch
from .coverage import (
    ADD_SIGNING,
    IN_REGISTERS,
    Coverage,
    Form,
    Notice,
    Reason,
    is_added,
    is_counted,
)
from .names import printable, readable
from .options import Hardening, Scope
from .syscalls import SyscallCounts

COLUMNS = ("call", "detour", "svc", "missed", "out_of_scope")
"""What can become of a signing or authenticating site. Each site is in exactly one column."""
MISSED, OUT_OF_SCOPE = 3, 4
NOT_COUNTED = len(COLUMNS)
"""The column of what neither signs nor checks a return address."""

MOSTLY_UNSIGNED = (
    "most functions never sign their return address",
    f"{ADD_SIGNING} (in nightly Rust, -Zbranch-protection=pac-ret)",
)
"""The cause and the remedy of the one warning that comes from the counts."""
WARNINGS = {notice.name.lower(): notice.text for notice in Notice} | {
    "mostly_unsigned": "; ".join(MOSTLY_UNSIGNED)
}
"""The sentence for each warning about a file, by its code."""

_START_UP_FUNCTIONS = 4  # In crt*.o. They sign or not as the toolchain was built, not the program.


class Status(StrEnum):
    """What became of a file."""

    HARDENED = "hardened"
    PLANNED = "planned"  # An original that a rewrite would harden.
    UNCHANGED = "unchanged"  # Examined, and nothing in it is to be patched.
    LEFT_ALONE = "left-alone"
    FAILED = "failed"


class State(IntEnum):
    """What became of a function, the worst first. Each function is in exactly one."""

    MISSED = 0
    UNSIGNED = 1
    OUT_OF_SCOPE = 2
    PROTECTED = 3
    NOT_COUNTED = 4  # It holds only strips, system calls, or data that looks like a site.


def columns(coverage: Coverage) -> NDArray[np.uint8]:
    """Each site's index into COLUMNS, or NOT_COUNTED."""
    sites = coverage.sites
    reason = sites["reason"]
    column = np.full(len(sites), MISSED, np.uint8)
    for index, forms in enumerate(((Form.CALL,), IN_REGISTERS, (Form.SVC,))):
        column[np.isin(sites["form"], forms)] = index
    column[(reason == Reason.OUT_OF_SCOPE) | (reason == Reason.EXCLUDED)] = OUT_OF_SCOPE
    column[~is_counted(sites["kind"], reason)] = NOT_COUNTED
    return column


def function_table(coverage: Coverage) -> NDArray[np.int64]:
    """Sites by function (rows) and COLUMNS."""
    owner = coverage.sites["function"].astype(np.int64)
    width = NOT_COUNTED + 1
    cells = (owner * width + columns(coverage))[owner >= 0]
    table = np.bincount(cells, minlength=len(coverage.functions) * width)
    return table.reshape(-1, width)[:, :NOT_COUNTED]


def function_states(coverage: Coverage) -> NDArray[np.uint8]:
    """Each function's State."""
    table = function_table(coverage)
    states = np.full(len(table), State.NOT_COUNTED, np.uint8)
    states[coverage.functions["unsigned"]] = State.UNSIGNED
    states[coverage.functions["left_out"] | (table[:, OUT_OF_SCOPE] > 0)] = State.OUT_OF_SCOPE
    states[table[:, :MISSED].any(axis=1)] = State.PROTECTED
    states[table[:, MISSED] > 0] = State.MISSED
    return states


def functions_with_added_signing(coverage: Coverage) -> NDArray[np.bool_]:
    """Which functions are protected by signing that no compiler put there."""
    sites = coverage.sites
    owners = sites["function"][is_added(sites["kind"]) & (sites["form"] != Form.SKIPPED)]
    return np.bincount(owners, minlength=len(coverage.functions)) > 0


def function_symbol(coverage: Coverage, index: int) -> str:
    """A function's symbol made printable; empty where it has none."""
    return printable(coverage.names[index]) if coverage.names and index >= 0 else ""


def function_name(coverage: Coverage, index: int) -> str:
    """The same, demangled."""
    return readable(coverage.names[index]) if coverage.names and index >= 0 else ""


def function_source(coverage: Coverage, index: int) -> str:
    """``FILE:LINE`` made printable; empty where it is not known."""
    return printable(coverage.sources[index]) if coverage.sources and index >= 0 else ""


def label(member: IntEnum) -> str:
    """The name that reports use."""
    return member.name.lower()


def percent(part: int, whole: int) -> str:
    """A share, rounded down so that only a full one reads 100%."""
    return f"{part * 10000 // whole / 100:.2f}%" if whole else "-"


def plural(count: int, noun: str) -> str:
    """``1 file``, ``2 files``."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True, slots=True)
class Counts:
    """The figures of one file, or the sum over many."""

    call: int = 0
    detour: int = 0
    svc: int = 0
    missed: int = 0
    out_of_scope: int = 0
    excluded: int = 0
    """The part of `out_of_scope` that was left out by name."""
    protected_functions: int = 0
    missed_functions: int = 0
    out_of_scope_functions: int = 0
    unsigned_functions: int = 0
    original_size: int = 0
    hardened_size: int = 0
    unsignable: int = 0
    """As in Coverage. It is in no share."""
    added: int = 0
    added_functions: int = 0
    """The parts of `detour` and of `protected_functions` to which signing was added."""
    left_out_functions: int = 0
    """The part of `out_of_scope_functions` that has no sites, by the GCC plugin's choice."""
    shared: int = 0
    lazy: int = 0
    """The parts of `detour` that have those forms."""
    syscalls: SyscallCounts = SyscallCounts()  # noqa: RUF009

    @classmethod
    def of(cls, coverage: Coverage) -> Counts:
        column = columns(coverage)
        call, detour, svc, missed, out_of_scope, _ = np.bincount(
            column, minlength=NOT_COUNTED + 1
        ).tolist()
        functions = np.bincount(function_states(coverage), minlength=len(State)).tolist()
        by_name = coverage.sites["reason"][column == OUT_OF_SCOPE] == Reason.EXCLUDED
        return cls(
            call,
            detour,
            svc,
            missed,
            out_of_scope,
            excluded=int(by_name.sum()),
            protected_functions=functions[State.PROTECTED],
            missed_functions=functions[State.MISSED],
            out_of_scope_functions=functions[State.OUT_OF_SCOPE],
            unsigned_functions=functions[State.UNSIGNED],
            original_size=int(coverage.original_size),
            hardened_size=int(coverage.hardened_size),
            unsignable=coverage.unsignable,
            added=coverage.added,
            added_functions=int(functions_with_added_signing(coverage).sum()),
            left_out_functions=int(coverage.functions["left_out"].sum()),
            shared=coverage.count(Form.SHARED),
            lazy=coverage.count(Form.LAZY),
            syscalls=SyscallCounts.of(coverage.syscalls),
        )

    def __add__(self, other: Counts) -> Counts:
        numbers = (getattr(self, f.name) + getattr(other, f.name) for f in fields(self)[:-1])
        return replace(Counts(*numbers), syscalls=self.syscalls.plus(other.syscalls))

    @property
    def protected(self) -> int:
        return self.call + self.detour + self.svc

    @property
    def wanted(self) -> int:
        """The sites that the share is taken of: all but those out of scope."""
        return self.protected + self.missed

    @property
    def has_signing(self) -> bool:
        """Whether anything was built to sign, even if all of it is out of scope."""
        return bool(self.wanted or self.out_of_scope or self.left_out_functions)

    @property
    def wanted_functions(self) -> int:
        return self.protected_functions + self.missed_functions + self.unsigned_functions

    @property
    def all_functions(self) -> int:
        """All that save their return address, whatever the scope."""
        return self.wanted_functions + self.out_of_scope_functions

    @property
    def signing_functions(self) -> int:
        """Those of them that have sites, patched or not, or were left without on purpose."""
        return self.all_functions - self.unsigned_functions

    @property
    def mostly_unsigned(self) -> bool:
        """Built without PAC, whatever sites the toolchain's start-up files brought along."""
        signed = self.signing_functions
        return signed > 0 and self.unsigned_functions > signed + _START_UP_FUNCTIONS

    @property
    def share(self) -> str:
        return percent(self.protected, self.wanted)

    @property
    def function_share(self) -> str:
        """The headline of every report."""
        return percent(self.protected_functions, self.all_functions)

    @property
    def growth(self) -> str:
        if not self.original_size:
            return "-"
        return f"{(self.hardened_size - self.original_size) / self.original_size:+.1%}"


class Skipped(NamedTuple):
    """The words of a file that were left as they are for one reason."""

    reason: Reason
    column: int
    words: int
    functions: int
    """How many hold such a word."""

    @property
    def counted_as(self) -> str:
        return (*COLUMNS, "not_counted")[self.column]


def skipped_groups(coverage: Coverage) -> tuple[Skipped, ...]:
    chosen = coverage.sites["form"] == Form.SKIPPED
    sites = coverage.sites[chosen]
    keys = sites["reason"].astype(np.int64) * 8 + columns(coverage)[chosen]

    def holders(key: int) -> int:
        return 1 + int(
            np.count_nonzero(np.diff(sites["function"][keys == key]))
        )  # They are sorted.

    tally = enumerate(np.bincount(keys).tolist())
    return tuple(Skipped(Reason(key // 8), key % 8, n, holders(key)) for key, n in tally if n)


@dataclass(frozen=True, slots=True)
class FileResult:
    """One file. Names are raw here, and made printable by whoever shows them."""

    path: str
    """Its name inside the input or its container; for a lone ELF file, the base name."""
    status: Status
    containers: tuple[str, ...] = ()
    """Those in the input that it lies in, the outermost first."""
    package: str = ""
    """The name of the package among them, which outlasts its version and file name."""
    links: tuple[str, ...] = ()
    """Its other hard links."""
    rule: str = ""
    """The rule that left it alone."""
    reason: str = ""
    """Why it was left alone or failed, ready to print."""
    unopened: bool = False
    """It was left alone, and may hold programs that were not examined."""
    hardening: Hardening | None = None
    """Of a file that was examined."""
    restored: str = ""
    """A Restoration, if it was to be restored, or to be hardened anew and has changed."""
    policy: tuple[str, ...] = ()
    """The reasons of the policy's rules that apply to it, ready to print."""
    already_hardened: bool = False
    counts: Counts | None = None
    exposed: Counts | None = None
    """Of a file that is left alone since it checks itself: all that it has, as missed."""
    skipped: tuple[Skipped, ...] = ()
    notices: tuple[Notice, ...] = ()
    matched_globs: frozenset[str] = frozenset()
    coverage: Coverage | None = None
    """Only when a report needs single sites."""

    @property
    def scope(self) -> Scope | None:
        return self.hardening.scope if self.hardening else None

    @property
    def container(self) -> str:
        return "!".join(self.containers)

    @property
    def name(self) -> str:
        """The printable name, with each container before a ``!``."""
        return printable("!".join((*self.containers, self.path)))

    @property
    def warnings(self) -> list[str]:
        """Keys of WARNINGS."""
        codes = [label(notice) for notice in self.notices]
        return [*codes, "mostly_unsigned"] if self.counts and self.counts.mostly_unsigned else codes


class Size(NamedTuple):
    """Of the whole input and output, in bytes. A directory has that of its files."""

    before: int
    after: int


@dataclass
class Results:
    """The files of one run, read back in name order.

    Beyond the first they wait in an unnamed file, so memory does not grow with their sites.
    """

    source: str
    kind: str
    totals: Counts = field(default_factory=Counts)
    statuses: dict[Status, int] = field(default_factory=lambda: dict.fromkeys(Status, 0))
    warnings: list[str] = field(default_factory=list)
    """Sentences about the run as a whole, ready to print."""
    matched_globs: set[str] = field(default_factory=set)
    """Those of --protect and --unprotect that name a function of any file."""
    unopened: int = 0
    """How many of the files that were left alone may hold programs."""
    planned_functions: int = 0
    """The part of the protected functions that lies in files which are not hardened yet."""
    scopes: set[Scope] = field(default_factory=set)
    hardenings: set[Hardening] = field(default_factory=set)
    """Those of the files that are hardened, or would be."""
    size: Size | None = None
    """None for a plan that was not rehearsed."""
    profile: dict[str, Any] | None = None
    """With --profile: where the added time goes and what was traded, as the JSON report has it."""
    _brief: bool = False
    _first: FileResult | None = None
    _spool: IO[bytes] | None = None
    _index: list[tuple[str, int]] = field(default_factory=list)

    def add(self, result: FileResult) -> None:
        self.statuses[result.status] += 1
        self.unopened += result.unopened
        self.matched_globs |= result.matched_globs
        if result.exposed:
            self.totals += result.exposed
        if result.counts:
            self.totals += result.counts
            if result.status == Status.PLANNED:
                self.planned_functions += result.counts.protected_functions
        if result.hardening:
            self.scopes.add(result.hardening.scope)
            if result.status in (Status.HARDENED, Status.PLANNED):
                self.hardenings.add(result.hardening)
        if self._first is None:
            self._first = result
            self._index.append((result.name, -1))
            return
        if self._spool is None:
            self._spool = io.BufferedRandom(scratch.unnamed_file())
        with scratch.writing():
            self._index.append((result.name, self._spool.seek(0, 2)))
            # The sites come last, so that a brief view need not read them.
            for part in (replace(result, coverage=None), result.coverage):
                pickle.dump(part, self._spool, pickle.HIGHEST_PROTOCOL)
            self._spool.flush()

    def extend(self, other: Results) -> None:
        for result in other:
            self.add(result)
        self.warnings += other.warnings

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[FileResult]:
        self._index.sort()
        for _, offset in self._index:
            if self._spool is None or offset < 0:
                assert self._first is not None
                yield replace(self._first, coverage=None) if self._brief else self._first
            else:
                self._spool.seek(offset)
                result = pickle.load(self._spool)
                yield result if self._brief else replace(result, coverage=pickle.load(self._spool))

    @property
    def is_plan(self) -> bool:
        """Some of what counts as protected is not so yet."""
        return self.statuses[Status.PLANNED] > 0

    def brief(self) -> Results:
        """A view of the same files without their single sites."""
        return replace(self, _brief=True)

    def close(self) -> None:
        if self._spool is not None:
            with suppress(OSError):  # It tries again to write what `add` could not.
                self._spool.close()
