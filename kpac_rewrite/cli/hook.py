"""``kpac-rewrite hook apt``, and the command that the hook runs."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
from click.core import ParameterSource

from ..containers.rules import Rules
from ..device import apt
from ..errors import KpacError
from ..options import Options
from ..outputs import is_inside
from . import EXIT_REFUSED
from .shared import Resources, resource_options, rewrite_options, rule_options


@click.group("hook")
def command() -> None:
    """Have a package manager harden what it installs."""


@command.command("apt")
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    default="/",
    metavar="DIR",
    help="The system to change, such as an image that is being built.",
)
@click.option("--remove", is_flag=True, help="Take the hook away.")
@rewrite_options
@rule_options
@resource_options
def hook_apt(root: Path, remove: bool, **_: object) -> None:
    """Harden each package, with these options, before dpkg unpacks it.

    If one cannot be hardened, apt stops and has changed nothing. Run this again to change the
    options. Packages that are installed already stay as they are.
    """
    flags = list(_flags(click.get_current_context()))
    if remove and flags:
        raise click.UsageError("--remove takes no option but --root")
    try:
        if remove:
            click.echo("removed the hook" if apt.remove(root) else "there was no hook")
            return
        for warning in apt.install(root, flags):
            click.echo(f"kpac-rewrite: warning: {warning}", err=True)
    except PermissionError as error:
        raise KpacError("cannot be changed", "run this as root", error.filename) from None
    click.echo("apt now hardens each package that it installs")


def _flags(context: click.Context) -> Iterator[str]:
    """The options that were given, but for the hook's own."""
    for option in context.command.params:
        name = option.name or ""
        is_given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if name in ("root", "remove") or not is_given:
            continue
        flag, given = option.opts[-1], context.params[name]
        for value in given if isinstance(given, tuple) else [given]:
            value = os.path.abspath(value) if isinstance(option.type, click.Path) else value
            yield flag if value is True else f"{flag}={value}"


@command.command("stage-apt", hidden=True)
@click.argument("staged", type=click.Path(path_type=Path))
@rewrite_options
@rule_options
@resource_options
def stage_apt(staged: Path, options: Options, rules: Rules, resources: Resources) -> None:
    """Installed hooks call this, with the packages' paths as its input. It must stay as it is."""
    from ..containers.jobs import Settings
    from ..containers.runner import Runner, available_cores
    from ..device import staging
    from ..reports.text import summary
    from ..results import Results
    from .session import say

    if staged.exists() and {each.name for each in staged.iterdir()} - {"packages", "by-path"}:
        raise KpacError("holds other files", "move them away", str(staged))
    packages = list(map(os.fsdecode, sys.stdin.buffer.read().splitlines()))
    if inside := next((each for each in packages if is_inside(each, staged)), None):
        raise KpacError("lies where the hook keeps its copies", "move it away", inside)
    settings = Settings(options, rules, compress_level=1, max_expanded=resources.max_expanded)
    runner = Runner(resources.jobs or available_cores(), resources.scheduler)
    is_ready = False
    try:
        with closing(Results("", "directory")) as results:
            staging.stage(packages, staged, settings, runner, results)
            for each in results.brief():
                if each.unopened or staging.blocks(each):
                    level = "error" if staging.blocks(each) else "not opened"
                    say(level, f"{each.name}: {each.reason}")
            if any(map(staging.blocks, results.brief())):
                raise KpacError(
                    "no package was installed",
                    "to install such a file or package as it is, run `kpac-rewrite hook apt` again "
                    "with its options and --exclude NAME",
                )
            if staging.kernel_refuses(results):
                raise click.exceptions.Exit(EXIT_REFUSED)
            click.echo(summary(results, "kpac-rewrite").encode())
            is_ready = True
    finally:
        if not is_ready:
            shutil.rmtree(staged, ignore_errors=True)
