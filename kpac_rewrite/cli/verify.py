"""``kpac-rewrite verify``."""

from __future__ import annotations

import gc
import os
from collections import Counter

import click

from ..containers.rules import Rules
from ..names import inert, printable
from ..version import is_older
from . import EXIT_FAILED, EXIT_REFUSED
from .shared import (
    PATH,
    Resources,
    address_space,
    current_policy,
    policy_option,
    resource_options,
    rule_options,
)

_SHOWN = 10
_NEEDED_MIB = 192
_OLDER = "from an older release"


@click.command("verify")
@click.argument("hardened", type=PATH)
@click.option(
    "--original",
    type=PATH,
    help="What HARDENED was made from: also check that nothing else in its ELF files changed.",
)
@click.option("--all", "show_all", is_flag=True, help="List up to 100 problems a file, not 10.")
@policy_option
@rule_options
@resource_options
def command(
    hardened: str, original: str | None, show_all: bool, rules: Rules, resources: Resources
) -> None:
    """Check a hardened file, tree, package, archive or image.

    It shares no code with the rewriter. Each problem goes to standard output with its file and
    address, and makes the exit status 1. Repeat the hardening's --policy, or its --exclude and
    --include.
    """
    if resources.scheduler not in (None, current_policy().values.get("scheduler")):
        raise click.UsageError("verify runs on this machine only; drop --scheduler")
    limit = address_space(_NEEDED_MIB)
    from ..verify.batch import verify_all

    gc.set_threshold(100_000)  # Millions of small tuples, none of them in a cycle.
    counts: Counter[str] = Counter()
    jobs = 1 if limit and limit < 2 * _NEEDED_MIB else resources.jobs  # A pool needs threads.
    limits = {"jobs": jobs, "max_expanded": resources.max_expanded}
    is_one_file = os.path.isfile(hardened)
    for outcome in verify_all(hardened, original, rules, **limits):
        is_whole = is_one_file and outcome.name == os.path.basename(hardened)
        name, verdict = printable(hardened if is_whole else outcome.name), outcome.verdict
        if verdict and verdict.release and is_older(verdict.release):
            counts[_OLDER] += 1
            if show_all or counts[_OLDER] <= _SHOWN:
                older = f"hardened by release {printable(verdict.release)}; use --reharden"
                click.echo(f"kpac-rewrite: warning: {name}: {older}", err=True)
        if error := outcome.error:
            counts["unreadable"] += 1
            message = inert(f"{error.cause}; {error.remedy}")
            click.echo(f"kpac-rewrite: error: {name}: {message}", err=True)
        elif outcome.unopened:
            counts["not opened"] += 1
            click.echo(f"kpac-rewrite: not opened: {name}: {outcome.unopened}", err=True)
        elif verdict is None:
            counts["left alone"] += 1
        elif verdict.passed:
            counts["verified" if verdict.hardened else "with nothing to protect"] += 1
            counts["sites"] += verdict.sites
        else:
            counts["failed"] += 1
            shown = verdict.problems[: None if show_all else _SHOWN]
            for problem in shown:
                click.echo(f"{name}: {inert(str(problem))}")
            if more := verdict.problem_count - len(shown):
                click.echo(f"{name}: and {more:,} more")

    click.echo(f"{printable(hardened)}: {_summary(counts)}", err=True)
    if counts["unreadable"] or counts["failed"]:
        raise SystemExit(EXIT_REFUSED if counts["unreadable"] else EXIT_FAILED)


def _summary(counts: Counter[str]) -> str:
    files, sites = counts["verified"], counts["sites"]
    parts = [f"{files:,} file{'s' * (files != 1)} with {sites:,} site{'s' * (sites != 1)} verified"]
    others = ("with nothing to protect", "left alone", "not opened", "failed", "unreadable", _OLDER)
    for what in others:
        if counts[what]:
            parts.append(f"{counts[what]:,} {what}")
    return ", ".join(parts)
