"""What is to be said about a file: each cause with its remedy. Every format shows these."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from ..coverage import ADD_SIGNING, EXPECTED, Notice, Reason
from ..options import Scope
from ..results import MOSTLY_UNSIGNED, NOT_COUNTED, Counts, FileResult, Status, label, plural

UNSIGNED = (
    "the return address is saved and never signed",
    f"{ADD_SIGNING}, static libraries and start-up files too",
)

RULE_REMEDIES = {
    **dict.fromkeys(("excluded", "architecture", "kernel", "boot", "firmware", "debug"), EXPECTED),
    **dict.fromkeys(("unsupported", "source"), EXPECTED),
    "self-checking": "harden it before its checksum is made, or pass --ignore-rule self-checking "
    "and make the checksum anew",
    "signed": "harden it before it is signed, or pass --ignore-rule signed and sign it again",
}
"""For a file that a rule left alone. Those that fail a gate bring a remedy of their own."""
_BY_THE_PLUGIN = "outside the scope that the GCC plugin was given"
_BEFORE_PACKING = "harden its programs before they go into it"


class Level(StrEnum):
    """How urgent a finding is, the worst first."""

    ERROR = "error"
    WARNING = "warning"
    EXPECTED = "expected"


class Finding(NamedTuple):
    code: str
    """The same for all findings of a kind, and in later releases."""
    level: Level
    cause: str
    remedy: str
    functions: int = 0
    """How many it leaves unprotected."""
    sites: int = 0

    @property
    def extent(self) -> str:
        """``3 functions``; empty for a finding about the whole file."""
        if self.functions:
            return plural(self.functions, "function")
        return plural(self.sites, "word") if self.sites else ""

    @property
    def text(self) -> str:
        return f"{self.extent}: {self.cause}" if self.extent else self.cause


def findings(file: FileResult) -> list[Finding]:
    """The most urgent first."""
    if file.counts is None:
        return [_unexamined(file)]
    order = list(Level)
    found = _examined(file, file.counts)
    return sorted(found, key=lambda each: (order.index(each.level), -each.functions))


def urgency(file: FileResult) -> tuple[int, float, int]:
    """A sort key: failed files, unopened ones, then those with a warning, least protected first.

    What the scope leaves out was the user's choice, and does not move a file up.
    """
    if file.status == Status.FAILED or file.unopened:
        return int(file.unopened), 0, 0
    has_warning = any(each.level == Level.WARNING for each in findings(file))
    if (counts := file.counts) is None:
        return (2, -1, 0) if has_warning else (4, 0, 0)
    exposed = counts.missed_functions + counts.unsigned_functions
    return 3 - has_warning, -exposed / max(counts.all_functions, 1), -exposed


def _finding(code: str, cause: str, remedy: str, functions: int = 0, sites: int = 0) -> Finding:
    level = Level.EXPECTED if remedy == EXPECTED else Level.WARNING
    return Finding(code, level, cause, remedy, functions, sites)


def _unexamined(file: FileResult) -> Finding:
    # A reason that has a remedy of its own prints it as KpacError does. A glob may hold anything.
    cause, _, own = file.reason.partition("; ")
    if file.rule == "excluded":
        cause, own = file.reason, ""
    if file.status == Status.FAILED:
        return Finding("failed", Level.ERROR, cause, own)
    if file.unopened:
        remedy = own if "exclude" in own else f"{own or _BEFORE_PACKING}, or --exclude it"
        return Finding("unopened", Level.ERROR, cause, remedy)
    remedy = own or RULE_REMEDIES.get(file.rule, _BEFORE_PACKING)
    exposed = file.exposed or Counts()
    code = f"left_alone_{file.rule.replace('-', '_')}"
    return _finding(code, cause, remedy, exposed.missed_functions, exposed.missed)


def _examined(file: FileResult, counts: Counts) -> Iterator[Finding]:
    unsigned = counts.unsigned_functions
    if Notice.NO_SITES in file.notices and not counts.all_functions:
        yield _finding("nothing_to_protect", "no function saves its return address", EXPECTED)
    elif Notice.NO_SITES in file.notices:
        yield _finding("no_sites", Notice.NO_SITES.cause, Notice.NO_SITES.remedy, unsigned)
    elif counts.mostly_unsigned:
        yield _finding("mostly_unsigned", *MOSTLY_UNSIGNED, unsigned)
    elif unsigned:
        yield _finding("unsigned", *UNSIGNED, unsigned)
    if counts.left_out_functions:
        yield _finding("left_out", _BY_THE_PLUGIN, EXPECTED, counts.left_out_functions)
    for reason, column, sites, functions in file.skipped:
        cause = reason.text
        if reason == Reason.OUT_OF_SCOPE:
            cause = _BY_THE_PLUGIN if file.scope == Scope.ALL else f"outside scope {file.scope}"
        if column == NOT_COUNTED:
            yield _finding(f"uncounted_{label(reason)}", cause, EXPECTED, 0, sites)
        else:
            yield _finding(label(reason), cause, reason.remedy, functions, sites)
    for because in file.policy:
        yield _finding("policy", f"by a rule of the policy: {because}", EXPECTED)
    for notice in file.notices:
        if notice != Notice.NO_SITES:
            yield _finding(label(notice), notice.cause, notice.remedy)
