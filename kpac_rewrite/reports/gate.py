"""The checks that fail a build: floors on the shares of sites and functions, and no regression."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate

from ..coverage import ADD_SIGNING, Reason
from ..names import printable
from ..options import Scope
from ..results import MISSED, Counts, FileResult, Results, Status, percent, plural
from ..syscalls import SyscallCounts
from .baseline import Baseline, Before

_STRICTER = (Reason.UNPROVEN_CODE, Reason.FOREIGN_ADDRESS, Reason.OTHER_SP, Reason.UNCHECKED_RETURN)
"""The first release patched some of the functions that are now skipped for these reasons."""


@dataclass(frozen=True)
class Failure:
    """One reason why a gate failed."""

    gate: str
    message: str
    """Ready to print."""


def fail_under(results: Results, floor: Decimal) -> list[Failure]:
    """Fail if less than `floor` percent of the sites in scope are protected, or there are few."""
    totals = results.totals
    if not totals.has_signing:
        return _no_sites(results, "fail-under")
    messages = []
    if 100 * totals.protected < floor * totals.wanted:
        messages.append(
            f"{totals.share} of sites {_are(results)} protected, which is under {floor:f}% "
            f"({totals.missed:,} of {totals.wanted:,} missed)"
        )
    if 10 * totals.signing_functions < totals.all_functions:
        messages.append(
            f"only {totals.signing_functions:,} of {totals.all_functions:,} functions sign their "
            f"return address, which is under a tenth; {ADD_SIGNING}"
        )
    return [Failure("fail-under", message) for message in messages]


def fail_under_functions(results: Results, floor: Decimal) -> list[Failure]:
    """The same for functions, where those that never sign count as unprotected."""
    totals = results.totals
    if not totals.has_signing:
        return _no_sites(results, "fail-under-functions")
    if 100 * totals.protected_functions >= floor * totals.wanted_functions:
        return []
    share = percent(totals.protected_functions, totals.wanted_functions)
    in_scope = " in scope" * bool(totals.out_of_scope_functions)
    message = (
        f"{share} of functions{in_scope} {_are(results)} protected, which is under {floor:f}% "
        f"({totals.missed_functions:,} missed, {totals.unsigned_functions:,} never sign)"
    )
    if totals.unsigned_functions > totals.missed_functions:
        message += f"; {ADD_SIGNING}"
    return [Failure("fail-under-functions", message)]


def max_size(results: Results, limit: int) -> list[Failure]:
    if not results.size or (size := results.size.after) <= limit:
        return []
    message = (
        f"the result {'would take' if results.is_plan else 'takes'} {size:,} bytes, which is "
        f"{size - limit:,} over the limit; raise --compress-level, or narrow the --scope"
    )
    return [Failure("max-size", message)]


def unopened(results: Results, gate: str) -> list[Failure]:
    """No share is worth anything while programs may hide in a container that was not opened."""
    return [
        Failure(gate, f"{each.name} was not opened, and no --exclude matches it: {each.reason}")
        for each in (results.brief() if results.unopened else ())
        if each.unopened
    ]


def _are(results: Results) -> str:
    return "would be" if results.is_plan else "are"


def _no_sites(results: Results, gate: str) -> list[Failure]:
    # The sites may lie in what was not opened, which fails the gate with a better remedy.
    if results.unopened:
        return []
    return [Failure(gate, f"there are no sites to protect; {_for_want_of_sites(results)}")]


def _for_want_of_sites(results: Results) -> str:
    return "mend the files that failed" if results.statuses[Status.FAILED] else ADD_SIGNING


def regressions(results: Results, baseline: Baseline) -> list[Failure]:
    """Compare each file with its earlier self. Code may grow, shrink or go, but not lose cover."""
    early = baseline.is_from_first_release
    files = [_as_first_release(each) if early else each for each in results.brief()]
    is_protected = any(each.counts.protected for each in files if each.counts)
    if baseline.totals.protected and not is_protected:
        message = f"no site is protected, where the baseline has {baseline.totals.protected:,}"
        has_sites = results.totals.has_signing or results.unopened
        remedy = "" if has_sites else f"; {_for_want_of_sites(results)}"
        return [Failure("baseline", message + remedy)]
    exact = {(each.container, each.path): each for each in baseline.files}
    similar = {_identity(each.package, each.container, each.path): each for each in baseline.files}
    # A container that is now left alone, or broken, has one result in place of its files.
    packages: dict[str, Counts] = {}
    for each in baseline.files:
        if each.container and each.counts:
            for container in accumulate(each.container.split("!"), "{}!{}".format):
                stem = _stem(container)
                packages[stem] = packages.get(stem, Counts()) + each.counts
    failures = []
    for now in files:
        package, container, path = map(printable, (now.package, now.container, now.path))
        before = exact.get((container, path)) or similar.get(_identity(package, container, path))
        if not before and not now.counts:
            before = Before(path, "", "", None, packages.get(_stem(now.name)))
        if results.kind == baseline.kind == "elf" and baseline.files:
            before = baseline.files[0]
        if not before and early and not _first_release_saw(now, results):
            continue
        faults = _compare(before, now) if before else _judge_new(now, baseline.totals)
        failures += [Failure("baseline", f"{now.name}: {fault}") for fault in faults]
    return failures


def _as_first_release(file: FileResult) -> FileResult:
    """A file as that release would have counted it, so that an upgrade alone is no regression."""
    if (counts := file.counts) is None:
        return file
    patched = sum(s.words for s in file.skipped if s.column == MISSED and s.reason in _STRICTER)
    # It took a function with only such words for a missed one, where it may now be unsigned.
    missed = sum(s.functions for s in file.skipped if s.reason == Reason.NOT_RETURN_ADDRESS)
    counts = replace(
        counts,
        call=counts.call + patched,
        missed=counts.missed - patched,
        unsigned_functions=max(0, counts.unsigned_functions - missed) + counts.unsignable,
    )
    return replace(file, counts=counts)


def _first_release_saw(file: FileResult, results: Results) -> bool:
    """Inside its input it opened nothing but the Debian packages of a directory."""
    in_package = len(file.containers) == 1 and file.container.endswith((".deb", ".udeb", ".ddeb"))
    return not file.containers or (in_package and results.kind == "directory")


def _identity(package: str, container: str, path: str) -> tuple[str, str]:
    """What stays of a name across releases: libz.so.1.3.1 succeeds libz.so.1.2.13."""
    number = re.compile(r"\d+(\.\d+)*")
    return package or number.sub("#", container), number.sub("#", path)


def _stem(path: str) -> str:
    """A package's file name without its version."""
    return re.sub(r"_[^/_]*_(?=[^/]*$)", "_", path)


def _lost_ground(bad: int, whole: int, bad_before: int, whole_before: int) -> bool:
    """Worse both in number and as a share. Either alone happens as code comes and goes."""
    return bad > bad_before and (not whole_before or bad * whole_before > bad_before * whole)


def _compare(before: Before, now: FileResult) -> Iterator[str]:
    old, new = before.counts, now.counts
    if old is None:
        return
    if new is None:
        if old.protected or old.syscalls.bound:
            state = "failed" if now.status == Status.FAILED else "left alone"
            yield f"was protected and is now {state}: {now.reason}"
        return
    yield from _compare_syscalls(before, old.syscalls, now, new.syscalls)
    if old.protected and not new.has_signing:
        yield f"had {plural(old.protected, 'protected site')} and now has no sites; {ADD_SIGNING}"
        return
    if _lost_ground(new.missed, new.wanted, old.missed, old.wanted):
        yield f"missed sites rose from {old.missed:,} to {new.missed:,} ({new.share} protected)"
    unsigned, unsigned_before = new.unsigned_functions, old.unsigned_functions
    if _lost_ground(unsigned, new.wanted_functions, unsigned_before, old.wanted_functions):
        rise = f"from {unsigned_before:,} to {unsigned:,}"
        yield f"functions that never sign rose {rise}; {ADD_SIGNING}"
    order = list(Scope)
    narrowed = before.scope and now.scope and order.index(now.scope) > order.index(before.scope)
    if narrowed and new.out_of_scope > old.out_of_scope:
        yield f"the scope narrowed from {before.scope} to {now.scope}"
    # The file does not tell the plugin's scope, and under one scope these come and go.
    if old.protected and new.left_out_functions and not (old.left_out_functions and new.wanted):
        yield f"the GCC plugin now leaves out {plural(new.left_out_functions, 'function')}"
    all_sites, all_before = new.wanted + new.out_of_scope, old.wanted + old.out_of_scope
    if _lost_ground(new.excluded, all_sites, old.excluded, all_before):
        yield f"sites left out by name rose from {old.excluded:,} to {new.excluded:,}"


def _compare_syscalls(
    before: Before, old: SyscallCounts, now: FileResult, new: SyscallCounts
) -> Iterator[str]:
    assert now.hardening
    if before.strict_syscalls and not now.hardening.strict_syscalls:
        yield "no longer refuses unbound system calls; add --strict-syscalls"
    if not old.bound:
        return
    if not now.hardening.bind_syscalls:
        yield f"had {plural(old.bound, 'bound system call')} and now has none; add --bind-syscalls"
        return
    for flaw, count, count_before in (
        ("may make any call", new.open + new.left_alone, old.open + old.left_alone),
        ("may be skipped", new.unchecked + new.left_alone, old.unchecked + old.left_alone),
    ):
        if _lost_ground(count, new.total, count_before, old.total):
            yield f"system call sites that {flaw} rose from {count_before:,} to {count:,}"


def _judge_new(now: FileResult, totals: Counts) -> Iterator[str]:
    new = now.counts
    if new is None:
        return
    if new.unsigned_functions and not new.has_signing:
        yield f"is new and has no sites; {ADD_SIGNING}"
    elif new.mostly_unsigned:
        yield f"is new and most of its functions never sign; {ADD_SIGNING}"
    elif new.missed and new.missed * totals.wanted >= totals.missed * new.wanted:
        yield f"is new and only {new.share} protected, where the baseline has {totals.share}"
