"""``kpac-rewrite profile``."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from .. import outputs
from ..containers.rules import Rules
from ..options import Options
from ..vm import guest
from ..vm.host import SYSROOT
from ..vm.qemu import Machine
from .budget import Budget, budget_options
from .machine import environment_option, machine_options, share_option, timeout_option
from .shared import (
    NUMPY_MIB,
    PATH,
    address_space,
    by_path,
    current_policy,
    given,
    policy_option,
    rewrite_options,
    rule_options,
)

if TYPE_CHECKING:
    from ..profiling.survey import Subject
    from ..profiling.tracing import Workload

_EXISTING = click.Path(exists=True, path_type=Path)
_ROOM = 16 << 20  # For the hardened copy of an image that was built with none.


@click.command("profile", context_settings={"allow_interspersed_args": False})
@click.option(
    "--root",
    type=_EXISTING,
    metavar="TREE",
    help="The original tree; never changed. [default: the cross compiler's sysroot]",
)
@click.option(
    "--boot",
    type=_EXISTING,
    metavar="IMAGE",
    help="Boot this original with its own init. Without CMD, the boot itself is profiled.",
)
@click.option(
    "--perf",
    type=_EXISTING,
    metavar="FILE",
    help="Run nothing, and read what `perf record --user-regs=pc,lr,x15` wrote on a board. --root "
    "then names the hardened files.",
)
@click.option(
    "--prices",
    type=_EXISTING,
    metavar="FILE",
    help="Price requests as board-check has measured them, in this copy of its output.",
)
@click.option(
    "--merge",
    "earlier",
    type=PATH,
    metavar="FILE",
    multiple=True,
    help="Keep the runs of this profile too, but for one of the same command. May be repeated.",
)
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write the profile as JSON.")
@click.option(
    "--top",
    type=click.IntRange(1),
    default=20,
    metavar="N",
    show_default=True,
    help="How many files and functions to list.",
)
@click.option(
    "--cold", is_flag=True, help="Run CMD once only, and so count the reading of its files too."
)
@share_option
@environment_option
@machine_options
@timeout_option("End each run in the guest after S seconds.")
@policy_option
@rewrite_options
@rule_options
@budget_options
@click.argument("arguments", metavar="-- CMD [ARG]...", nargs=-1)
def command(
    root: Path | None,
    boot: Path | None,
    perf: Path | None,
    prices: Path | None,
    earlier: tuple[str, ...],
    output: str | None,
    top: int,
    cold: bool,
    shares: tuple[Path, ...],
    environment: dict[str, str],
    machine: Machine,
    timeout: float | None,
    options: Options,
    rules: Rules,
    budget: Budget,
    arguments: tuple[str, ...],
) -> None:
    """Show what hardening costs a command, by file and function.

    It runs CMD in the guest before and after hardening a copy of TREE. The figures are a model's,
    and no board's. With --profile and --max-overhead, it shows what is left under that budget.

    \b
    Examples:
      kpac-rewrite profile --root rootfs -o app.json -- app --self-test
      kpac-rewrite rootfs -o hardened --profile app.json --max-overhead 10
    """
    if boot and (root or perf):
        raise click.UsageError("--boot takes the place of --root, and of --perf")
    if perf and (arguments or not root):
        raise click.UsageError("--perf needs the hardened files in --root, and no command")
    if not (arguments or boot or perf or earlier):
        raise click.UsageError("name a command after --, or use --boot, --perf or --merge")
    if prices and not (arguments or boot):
        raise click.UsageError("--prices needs a command to run, or --boot")
    if root and not perf and not root.is_dir():
        raise click.UsageError("--root must be a directory; give an image to --boot")
    if machine.smp not in (None, 1) or machine.service_cores:
        raise click.UsageError("the model has one CPU, and no service core")
    budget = _from_flags(budget)
    source = str(boot or root or SYSROOT)
    plan = outputs.Plan()
    for role, path in (("input", source), ("perf data", perf), ("policy", current_policy().path)):
        plan.reads(role, path)
    plan.reads("prices", prices)
    plan.reads("kernel", machine.kernel or os.environ.get("KPAC_KERNEL"))
    plan.reads("command", arguments[0] if arguments and "/" in arguments[0] else None)
    budget.plan(plan)
    address_space(NUMPY_MIB)

    from ..containers.jobs import Settings
    from ..containers.runner import Runner, available_cores, no_progress
    from ..cycles.prices import load as load_prices
    from ..profiling import profile, ranking, tracing
    from ..profiling.survey import Subject

    output = output and plan.writes("profile", output, earlier=profile.STARTS_WITH)
    runs = {run.command: run for path in earlier for run in profile.load(path)}
    shown = list(runs.values())
    runner = Runner(available_cores(), None, no_progress)
    subject = Subject(source, Settings(*by_path(options, rules), grow=_ROOM), runner)
    if perf:
        from ..profiling.perf import read

        shown = [read(str(perf), subject)]
    elif arguments or boot:
        job = guest.Job(arguments, root, Path(), shares, environment, timeout, boot)
        board = load_prices(str(prices)) if prices else None
        workload = tracing.Workload(job, replace(machine, icount=True), cold, board)
        shown = [tracing.measure(_within(budget, subject, workload), workload, _step)]
    if output:
        with outputs.replacing(output) as file:
            file.write(profile.dump(list((runs | {run.command: run for run in shown}).values())))
    texts = ("\n".join(ranking.lines(run, top)) for run in shown)
    click.echo("\n\n".join(texts), err=output == outputs.STDOUT)


def _from_flags(budget: Budget) -> Budget:
    """A policy's budget would hide from a new profile the very functions that it is to weigh."""
    source = click.get_current_context().get_parameter_source("max_overhead")
    if source is ParameterSource.COMMANDLINE:
        return replace(budget, save_rules=None)
    if given("profiles"):
        raise click.UsageError("here --profile needs --max-overhead; --merge adds to a profile")
    return Budget()


def _within(budget: Budget, subject: Subject, workload: Workload) -> Subject:
    if not budget.profiles:
        return subject
    if workload.program_outside(subject.source):
        raise click.UsageError("under a budget, the program must lie in --root")
    choice = budget.choose(subject)
    if choice.failure:
        click.echo(f"kpac-rewrite: gate failed: {choice.failure}", err=True)
        raise click.exceptions.Exit(1)
    return subject.under(*choice.rules)


def _step(text: str) -> None:
    click.echo(f"kpac-rewrite: {text}", err=True)
