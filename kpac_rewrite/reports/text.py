"""The report for a terminal. Names come last on each line, so that long ones break no column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..coverage import EXPECTED, Coverage, Form, Reason
from ..names import printable, readable
from ..options import Scope
from ..results import (
    COLUMNS,
    Counts,
    FileResult,
    Results,
    State,
    Status,
    function_name,
    function_source,
    function_states,
    function_table,
    functions_with_added_signing,
    label,
    plural,
)
from ..syscalls import SyscallCounts, listed
from .findings import Finding, Level, findings, urgency

if TYPE_CHECKING:
    from .gate import Failure

_LEAST_PROTECTED = 10
_SITES = "{:>9} {:>8} {:>7} {:>7} {:>12}"
_FILE_ROW = _SITES + " {:>8} {:>9} {:>9} {:>7}  {}\n"
_FUNCTION_ROW = "{:>12}" + _SITES + "  {}\n"
_HEADINGS = [column.replace("_", " ") for column in COLUMNS]
_LEGEND = (
    "The first five columns count sites: each a paciasp or autiasp, or with --add-signing a store\n"
    "or reload of the return address. Call, detour and svc are the forms of a patched one. An\n"
    "unsigned function saves its return address and has no site.\n"
)
_STATUS_WORDS = {
    Status.HARDENED: "hardened",
    Status.PLANNED: "would be hardened",
    Status.UNCHANGED: "with nothing to patch",
    Status.LEFT_ALONE: "left alone",
    Status.FAILED: "failed",
}


def summary(results: Results, title: str) -> str:
    """A few lines on the whole run."""
    totals = results.totals
    lines = [f"{printable(title)}: {_headline(results)}"]
    if totals.original_size:
        verb = "would be protected" if results.is_plan else "protected"
        share = f" ({totals.share})" if totals.wanted else ""
        function_share = f" ({totals.function_share})" if totals.all_functions else ""
        lines += [
            f"  functions  {totals.protected_functions:,} of {totals.all_functions:,} {verb}"
            f"{function_share}, {totals.missed_functions:,} missed, "
            f"{totals.unsigned_functions:,} unsigned{_left_out(results)}",
            f"  sites      {totals.protected:,} of {totals.wanted:,} {verb}{share}, "
            f"{totals.missed:,} missed, {totals.out_of_scope:,} out of scope",
            f"  forms      {totals.call:,} call, {totals.detour:,} detour, {totals.svc:,} svc",
            *_detours(totals),
            *_origins(totals),
            *_syscalls(totals.syscalls),
            f"  size       {totals.original_size:,} -> {totals.hardened_size:,} bytes "
            f"({totals.growth})",
        ]
    if results.size and results.kind not in ("elf", "directory"):
        before, after = results.size
        lines.append(f"  container  {before:,} -> {after:,} bytes ({after / before - 1:+.1%})")
    lines += _overheads(results.profile) if results.profile else ()
    if results.is_plan:
        lines.append(f"  plan       {plan(results)}")
    return "\n".join(lines)


def _overheads(profile: dict[str, Any]) -> Iterator[str]:
    if traded := profile["traded"]:
        exposed = sum(each["exposes"] for each in traded)
        yield (
            f"  budget     {plural(len(traded), 'function')} left out for {profile['budget']:g}%, "
            f"{exposed:,} with an exposed stack"
        )
    for run in profile["runs"]:
        before = f", down from {run['overhead']:.1f}%," * bool(traded)
        basis = "modelled" if run["source"] == "model" else "sampled"
        yield f"  overhead   {run['overhead_after']:.1f}%{before} on {run['command']} ({basis})"


def _traded(profile: dict[str, Any] | None) -> Iterator[str]:
    for each in profile["traded"] if profile else ():
        yield f"{each['name']} in {each['file']}{', with an exposed stack' * each['exposes']}"


def _detours(totals: Counts) -> Iterator[str]:
    if totals.lazy or totals.shared:
        yield f"  detours    {totals.lazy:,} lazy, {totals.shared:,} with a shared stub"


def _origins(totals: Counts) -> Iterator[str]:
    if totals.added:
        yield (
            f"  signing    added to {plural(totals.added_functions, 'function')}, "
            f"the compiler's in {totals.protected_functions - totals.added_functions:,}"
        )


def _syscalls(counts: SyscallCounts) -> Iterator[str]:
    if counts.total or counts.announcers:
        yield (
            f"  syscalls   {counts.one:,} of {counts.total:,} bound to one number, "
            f"{counts.few:,} to a few, {counts.callers:,} by callers, {counts.open:,} open, "
            f"{counts.left_alone:,} left alone"
        )
        yield (
            f"             {counts.unchecked:,} not checked for a skip; "
            f"{plural(counts.announcers, 'caller')} with a known number"
        )


def plan(results: Results) -> str:
    """How much of what a plan counts as protected is so today."""
    now = results.totals.protected_functions - results.planned_functions
    waiting = plural(results.statuses[Status.PLANNED], "file")
    return f"{waiting} would be hardened; {plural(now, 'function')} protected now"


def render(results: Results, failures: Sequence[Failure]) -> Iterator[str]:
    files = list(results.brief())
    ranked = sorted(files, key=urgency)
    yield summary(results, results.source) + "\n"
    yield from _section("Gate failures", (each.message for each in failures))
    yield from _section("Failed", _each(file for file in ranked if file.status == Status.FAILED))
    yield from _section("Not opened", _each(file for file in ranked if file.unopened))
    yield from _section("Warnings", results.warnings)
    if len(files) > 1:
        yield from _section("Least protected", _least_protected(ranked, results.is_plan))
    yield from _section("Needs attention", _by_cause(ranked, Level.WARNING))
    yield from _section(EXPECTED.capitalize(), _by_cause(ranked, Level.EXPECTED))
    yield from _section("Left out for the budget, the dearest first", _traded(results.profile))
    if results.totals.original_size:
        yield "\n" + _LEGEND
        yield _FILE_ROW.format(*_HEADINGS, "sites", "unsigned", "functions", "growth", "file")
        yield from (_row(each.counts, each.name) for each in files if each.counts)
        if len(files) > 1:
            yield _row(results.totals, "(total)")
    for each in results:
        if each.coverage is not None and len(each.coverage.functions):
            yield f"\nFunctions of {each.name}{', as planned' * (each.status == Status.PLANNED)}\n"
            yield from _functions(each.coverage)
            yield from _section(f"Skipped sites of {each.name}", _skipped(each.coverage))
            yield from _section(f"System calls of {each.name}", _syscall_sites(each.coverage))


def reasons(results: Results, status: Status, unopened: bool = False) -> Iterator[str]:
    """A line for each file that was left alone, or failed."""
    for each in results.brief() if results.statuses[status] else ():
        if each.status == status and each.unopened == unopened:
            yield f"{each.name}: {each.reason}"


def _headline(results: Results) -> str:
    if not len(results):
        return "no ELF files"
    settings = {", ".join(each.hardening.phrases) for each in results.brief() if each.hardening}
    suffix = f" ({'; '.join(sorted(settings))})" if settings else ""
    if results.kind == "elf":
        only = next(iter(results))
        words = "already hardened" if only.already_hardened else _STATUS_WORDS[only.status]
        return words.removeprefix("with ") + suffix
    counts = (f"{n:,} {_STATUS_WORDS[status]}" for status, n in results.statuses.items() if n)
    unopened = f"; {results.unopened:,} not opened" if results.unopened else ""
    return f"{plural(len(results), 'file')}: {', '.join(counts)}{unopened}{suffix}"


def _left_out(results: Results) -> str:
    totals = results.totals
    ways = [f"by scope {scope}" for scope in Scope if scope in results.scopes - {Scope.ALL}]
    ways += ["by name"] * bool(totals.excluded)
    ways += ["by the GCC plugin"] * bool(totals.left_out_functions)
    return f", {totals.out_of_scope_functions:,} left out {' or '.join(ways)}" if ways else ""


def _each(files: Iterable[FileResult]) -> Iterator[str]:
    for file in files:
        [finding] = findings(file)
        yield f"{file.name}: {finding.cause}"
        yield f"  remedy: {finding.remedy}"


def _least_protected(ranked: list[FileResult], is_plan: bool) -> Iterator[str]:
    exposed = [
        (file, counts, worst)
        for file in ranked
        if (counts := file.counts) and counts.missed_functions + counts.unsigned_functions
        if (worst := findings(file)[0]).level == Level.WARNING and worst.functions
    ]
    last = ""
    for file, counts, worst in exposed[:_LEAST_PROTECTED]:
        verb = "would be protected" if is_plan and file.status != Status.HARDENED else "protected"
        figures = f"{counts.protected_functions:,} of {counts.all_functions:,} {verb}"
        yield f"{counts.function_share:>6} ({figures})  {file.name}"
        yield f"  {worst.text}"
        yield f"  remedy: {'the same' if worst.remedy == last else worst.remedy}"
        last = worst.remedy
    if len(exposed) > _LEAST_PROTECTED:
        yield f"and {len(exposed) - _LEAST_PROTECTED:,} more, listed below"


def _by_cause(ranked: list[FileResult], level: Level) -> Iterator[str]:
    """Each cause with its files. That of the most urgent file comes first."""
    groups: defaultdict[tuple[str, str], list[tuple[FileResult, Finding]]] = defaultdict(list)
    for file in ranked:
        for each in findings(file):
            if each.level == level:
                groups[each.cause, each.remedy].append((file, each))
    for (cause, remedy), members in groups.items():
        yield f"left alone: {cause}" if members[0][0].counts is None else cause
        if remedy != EXPECTED:
            yield f"  remedy: {remedy}"
        for file, each in members:
            yield f"  {each.extent} in {file.name}" if each.extent else f"  {file.name}"


def _row(counts: Counts, name: str) -> str:
    sites = (f"{getattr(counts, column):,}" for column in COLUMNS)
    unsigned = f"{counts.unsigned_functions:,}"
    return _FILE_ROW.format(
        *sites, counts.share, unsigned, counts.function_share, counts.growth, name
    )


def _functions(coverage: Coverage) -> Iterator[str]:
    assert coverage.aliases is not None
    yield _FUNCTION_ROW.format("address", *_HEADINGS, "function")
    addresses, states = coverage.functions["address"].tolist(), function_states(coverage).tolist()
    added = functions_with_added_signing(coverage).tolist()
    for index, row in enumerate(function_table(coverage).tolist()):
        name = function_name(coverage, index)
        text = (name or "-") + " (unsigned)" * (states[index] == State.UNSIGNED)
        text += " (signing added)" * added[index]
        if others := [each for each in map(readable, coverage.aliases[index]) if each != name]:
            text += f", also {', '.join(dict.fromkeys(others))}"
        if source := function_source(coverage, index):
            text += f" at {source}"
        yield _FUNCTION_ROW.format(hex(addresses[index]), *row, text)


def _skipped(coverage: Coverage) -> Iterator[str]:
    sites = coverage.sites[coverage.sites["form"] == Form.SKIPPED]
    labels = {reason.value: label(reason) for reason in Reason}
    for address, reason, owner in sites[["address", "reason", "function"]].tolist():
        yield f"{address:#10x} {labels[reason]:18} {function_name(coverage, owner)}".rstrip()


def _syscall_sites(coverage: Coverage) -> Iterator[str]:
    for each in listed(coverage.syscalls):
        name = function_name(coverage, each.function)
        yield f"{each.address:#10x} {each.text}" + f", in {name}" * bool(name)


def _section(title: str, lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        yield f"  {line}\n" if number else f"\n{title}\n  {line}\n"
