"""What a rewrite and `report` share: run over the input, write reports, apply gates, exit."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, replace
from itertools import islice
from typing import TYPE_CHECKING

import click

from .. import outputs
from ..api import Restoration, debug_files
from ..containers.batch import process
from ..containers.files import ELF_MAGIC, io_error
from ..containers.jobs import Detail, Settings, Task
from ..containers.kinds import ELF, detect
from ..containers.rules import Rules
from ..containers.runner import Progress, Runner, available_cores, no_progress
from ..names import printable
from ..options import ADDRESS, Options
from ..reports import formats
from ..reports.text import reasons
from ..results import WARNINGS, Results, Status, plural
from . import EXIT_FAILED, EXIT_REFUSED
from .shared import Gates, Resources, current_policy

if TYPE_CHECKING:
    from ..profiling.budget import Choice
    from ..reports.gate import Failure
    from .budget import Budget

STDOUT = "-"
_LISTED = 10
_EQUIVALENT = (
    "restored to a working equivalent, and not bit for bit, since it is from release 0.1.0 or has "
    "been changed since it was hardened"
)
_DETAIL = {"text": Detail.COUNTS, "json": Detail.SITES, "sarif": Detail.SITES, "html": Detail.CODE}
_REPORT = (
    rb'\{\s*"format": "kpac-rewrite-report"|\{"\$schema":[^\n]*?"name":"kpac-rewrite"'
    rb"|<!DOCTYPE html>.*<title>Return-address coverage"
    rb"|[^\n]*: (no ELF files|[\d,]+ files?: [\d,]+ (hardened|would be|with noth|left al|failed))"
)
"""How each format starts."""


def run(
    source: str,
    target: str | None,
    settings: Settings,
    resources: Resources,
    gates: Gates,
    reports: Sequence[tuple[str, str]],
    tell: Callable[[Results], None] | None = None,
    budget: Budget | None = None,
) -> None:
    """Do the work and exit with its status. Each report is a path and a format."""
    kind = detect(source)
    names = (*settings.options.protect, *settings.options.unprotect)
    for address in filter(ADDRESS.fullmatch, names if kind != ELF else ()):
        raise click.UsageError(f"{address} is an address in one file; write FILE:{address}")
    target = _plan(source, target, [path for path, _ in reports], settings.options, gates, budget)
    judge = _judge(gates)
    detail = max([settings.detail, *(_DETAIL[name] for _, name in reports)])
    choice = None
    with closing(Results(source, kind)) as results:
        with _progress(kind) as progress:
            runner = Runner(resources.jobs or available_cores(), resources.scheduler, progress)
            whole = replace(settings, detail=detail, max_expanded=resources.max_expanded)
            if budget and budget.profiles:
                whole, choice = _within(budget, source, whole, runner, results)
            matched = process(source, target, whole, runner, results)
        if not len(results):
            results.warnings.append("found no ELF files")
        results.warnings += _unmatched_globs(settings, results)
        idle = list(_idle_rules(settings.rules, matched))
        results.warnings += idle
        failures = judge(results)
        if budget and choice:
            budget.save(choice)
            failures += _over_budget(choice)
        # Files first: they must not depend on whether anyone reads the standard output.
        for path, name in sorted(reports, key=lambda each: outputs.is_special(each[0])):
            # Another format's need for single sites does not lengthen the table.
            brief = name == "text" and settings.detail == Detail.COUNTS
            _write_report(path, name, results.brief() if brief else results, failures)
        if tell:
            tell(results)
        elif target is not None:  # Even -q must not hide that a file may have been hardened.
            for text in idle:
                say("warning", f"{printable(source)}: {text}")
        for line in reasons(results, Status.FAILED):
            say("error", line)
        for line in abridged((each.message for each in failures), len(failures)):
            say("gate failed", line)
        if results.statuses[Status.FAILED]:
            raise click.exceptions.Exit(EXIT_REFUSED)
        if failures:
            raise click.exceptions.Exit(EXIT_FAILED)


def _within(
    budget: Budget, source: str, settings: Settings, runner: Runner, results: Results
) -> tuple[Settings, Choice]:
    """The settings that meet the budget. The results are told what the profiles show."""
    from ..profiling.review import for_reports
    from ..profiling.survey import Subject

    subject = Subject(source, settings, runner)
    choice = budget.choose(subject)
    results.profile = for_reports(choice)
    results.warnings += (text for each in choice.matched for text in each.warnings)
    return subject.under(*choice.rules).settings, choice


def _over_budget(choice: Choice) -> list[Failure]:
    from ..reports.gate import Failure

    return [Failure("max-overhead", choice.failure)] if choice.failure else []


def say(level: str, message: str) -> None:
    click.echo(f"kpac-rewrite: {level}: {message}", err=True)


def abridged(lines: Iterator[str], count: int) -> Iterator[str]:
    yield from islice(lines, _LISTED)
    if count > _LISTED:
        yield f"and {count - _LISTED:,} more, which the report lists"


def warn(results: Results) -> None:
    """Print the warnings. Files that share one are counted, not listed."""
    source = printable(results.source)
    shared: dict[str, tuple[str, int]] = {}
    for result in results:
        for code in result.warnings:
            first, count = shared.get(code, (result.name, 0))
            shared[code] = source if results.kind == ELF else first, count + 1
    for code, (first, count) in shared.items():
        others = f" and {plural(count - 1, 'other file')}" if count > 1 else ""
        say("warning", f"{first}{others}: {WARNINGS[code]}")
    inexact = [each.name for each in results.brief() if each.restored == Restoration.EQUIVALENT]
    for line in abridged((f"{name}: {_EQUIVALENT}" for name in inexact), len(inexact)):
        say("warning", line)
    for text in results.warnings:
        say("warning", f"{source}: {text}")
    alone = results.statuses[Status.LEFT_ALONE] - results.unopened
    for line in abridged(reasons(results, Status.LEFT_ALONE), alone):
        say("left alone", line)
    for line in abridged(reasons(results, Status.LEFT_ALONE, unopened=True), results.unopened):
        say("not opened", line)


def _unmatched_globs(settings: Settings, results: Results) -> Iterator[str]:
    choices = [asdict(settings.options), *(dict(each.changes) for each in settings.rules.by_path)]
    for flag in ("--protect", "--unprotect") if settings.task is not Task.RESTORE else ():
        globs = (glob for each in choices for glob in each.get(flag[2:], ()))
        for glob in dict.fromkeys(globs):
            if glob not in results.matched_globs:
                yield (
                    f"{flag} {printable(glob)} matches no function; C++ names are matched as "
                    "mangled, and a stripped file needs --debug-dir"
                )


def _idle_rules(rules: Rules, matched: set[str]) -> Iterator[str]:
    for flag, globs in (("--exclude", rules.exclude), ("--include", rules.include)):
        for glob in dict.fromkeys(globs):
            if glob not in matched:
                yield f"{flag} {printable(glob)} matches nothing"
    for rule in rules.by_path:
        for glob in rule.paths:
            if glob not in matched:
                yield f"{rule.where}: {printable(glob)} matches nothing"


def _plan(
    source: str,
    target: str | None,
    reports: list[str],
    options: Options,
    gates: Gates,
    budget: Budget | None,
) -> str | None:
    """Refuse now what would lose a file, or fail only after all the work. Return the target."""
    plan = outputs.Plan()
    plan.reads("baseline", gates.baseline)
    plan.reads("policy", current_policy().path)
    for each in debug_files(source, filter(None, (target, *reports)), options):
        plan.reads("debug file", each)
    if target is None:
        plan.reads("input", source)
    else:
        target = plan.rewrites(source, target)
    for each in options.debug_dirs:
        plan.reads("debug directory", each, only=ELF_MAGIC)
    for each in reports:
        plan.writes("report", each, earlier=_REPORT)
    if budget:
        budget.plan(plan)
    return target


def _judge(gates: Gates) -> Callable[[Results], list[Failure]]:
    if gates == Gates():
        return lambda _: []
    from ..reports import baseline, gate

    before = None if gates.baseline is None else baseline.load(gates.baseline)

    def judge(results: Results) -> list[Failure]:
        failures = [] if gates.fail_under is None else gate.fail_under(results, gates.fail_under)
        if gates.fail_under_functions is not None:
            failures += gate.fail_under_functions(results, gates.fail_under_functions)
        failures += gate.regressions(results, before) if before else []
        failures += [] if gates.max_size is None else gate.max_size(results, gates.max_size)
        # The first release passed over containers in silence, so its report cannot tell a new one.
        if not gates.first or (
            before and before.is_from_first_release and gates.first == "baseline"
        ):
            return failures
        return gate.unopened(results, gates.first) + failures

    return judge


def _progress(kind: str) -> AbstractContextManager[Progress]:
    if kind == ELF or not (sys.stderr and sys.stderr.isatty()):
        return nullcontext(no_progress)
    from .progress import bar

    return bar()


def _write_report(path: str, name: str, results: Results, failures: list[Failure]) -> None:
    try:
        if path == STDOUT:
            formats.write(name, results, failures, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        else:
            with outputs.replacing(path) as file:
                formats.write(name, results, failures, file)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise io_error(error, "write", "standard output" if path == STDOUT else path) from None
