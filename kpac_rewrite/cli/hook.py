"""``kpac-rewrite hook apt``, and the command that the hook runs."""

from __future__ import annotations

import os
import shlex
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
from ..names import inert, printable
from ..options import Options
from ..outputs import is_inside
from . import EXIT_REFUSED
from .shared import (
    Resources,
    by_path,
    current_policy,
    given,
    policy_option,
    resource_options,
    rewrite_options,
    rule_options,
)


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
@click.option("--show", is_flag=True, help="Print the options that the hook has.")
@policy_option
@rewrite_options
@rule_options
@resource_options
def hook_apt(root: Path, remove: bool, show: bool, **_: object) -> None:
    """Harden each package, with these options, before dpkg unpacks it.

    If one cannot be hardened, apt stops and has changed nothing. Run this again to change the
    options: it tells which it drops. Packages that are installed already stay as they are.
    """
    flags, policy = list(_flags(click.get_current_context(), root)), current_policy()
    if remove + show + bool(flags or policy.path) > 1:
        raise click.UsageError(f"--{'remove' if remove else 'show'} takes no option but --root")
    earlier = apt.flags(root)
    if show:
        click.echo("there is no hook" if earlier is None else _spelled(earlier))
        return
    copied = None
    if policy.path and is_inside(policy.path, root):
        flags.insert(0, f"--policy={_on_device(policy.path, root)}")
    elif policy.path:
        if "debug_dirs" in policy.values:
            raise click.UsageError(
                f"the policy has a debug-dir, so it must lie in {printable(str(root))}"
            )
        copied = Path(policy.path)
        flags.insert(0, f"--policy={apt.POLICY}")
    try:
        if remove:
            click.echo("removed the hook" if apt.remove(root) else "there was no hook")
            return
        for warning in apt.install(root, flags, copied):
            click.echo(f"kpac-rewrite: warning: {warning}", err=True)
    except PermissionError as error:
        raise KpacError("cannot be changed", "run this as root", error.filename) from None
    if dropped := [each for each in earlier or () if each not in flags]:
        click.echo(f"kpac-rewrite: warning: the hook no longer has {_spelled(dropped)}", err=True)
    click.echo(f"apt now hardens each package that it installs, with {_spelled(flags)}")


def _spelled(flags: list[str]) -> str:
    return inert(shlex.join(flags)) or "the default options"


def _on_device(path: str, root: Path) -> str:
    """The hook runs there, where this machine's other files are not."""
    if not is_inside(path, root):
        raise click.UsageError(f"{printable(path)} is not in {printable(str(root))}; copy it there")
    return os.path.normpath("/" + os.path.relpath(os.path.realpath(path), root.resolve()))


def _flags(context: click.Context, root: Path) -> Iterator[str]:
    """The options that were given, but for the hook's own."""
    for option in context.command.params:
        name = option.name or ""
        is_given = context.get_parameter_source(name) is ParameterSource.COMMANDLINE
        if name in ("root", "remove", "show", "policy") or not is_given:
            continue
        flag = option.opts[-1]
        for value in given(name) or [context.params[name]]:
            value = _on_device(value, root) if isinstance(option.type, click.Path) else value
            yield flag if value is True else f"{flag}={value}"


@command.command("stage-apt", hidden=True)
@click.argument("staged", type=click.Path(path_type=Path))
@policy_option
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
    settings = Settings(
        *by_path(options, rules), compress_level=1, max_expanded=resources.max_expanded
    )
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
