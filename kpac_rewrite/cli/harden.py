"""``kpac-rewrite IN -o OUT``, the default command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from ..containers.rules import Rules
from ..options import Options
from ..reports.formats import format_of
from .budget import Budget, budget_options
from .shared import (
    NUMPY_MIB,
    Gates,
    Resources,
    address_space,
    by_path,
    gate_options,
    policy_option,
    resource_options,
    rewrite_options,
    rule_options,
)
from .targets import Packing, Target, packing_options, target_options

if TYPE_CHECKING:
    from ..results import Results


class _Context(click.Context):
    @property
    def command_path(self) -> str:
        """Usage and hints leave out the command's name, as users do."""
        return self.parent.command_path if self.parent else super().command_path


class _Command(click.Command):
    context_class = _Context


class _ReportPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if format_of(value) is None:
            self.fail(f"{value!r} must end in .txt, .json, .sarif or .html", param, ctx)
        return value


@click.command("harden", cls=_Command, options_metavar="(-o OUT | --in-place) [OPTIONS]")
@target_options
@packing_options
@policy_option
@rewrite_options
@rule_options
@click.option(
    "--report",
    "reports",
    type=_ReportPath(),
    multiple=True,
    metavar="FILE",
    help="Write a report: FILE.txt, .json, .sarif or .html. May be repeated.",
)
@gate_options
@budget_options
@resource_options
@click.option(
    "--reharden",
    is_flag=True,
    help="Restore the files that are hardened already, and harden them as these options ask.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print no summary and no warnings.")
def command(
    target: Target,
    packing: Packing,
    options: Options,
    rules: Rules,
    reports: tuple[str, ...],
    gates: Gates,
    budget: Budget,
    resources: Resources,
    reharden: bool,
    quiet: bool,
) -> None:
    """Harden IN. This is the default command.

    IN is an ELF file, a directory, a package, an archive or an image. OUT is of the same kind.
    """
    named = [(path, format_of(path) or "") for path in reports]
    address_space(NUMPY_MIB)

    from ..containers.jobs import Settings, Task
    from ..reports.text import summary
    from . import session

    def tell(results: Results) -> None:
        target.say(summary(results, target.output))
        session.warn(results)

    settings = packing.fill(
        Settings(*by_path(options, rules), task=Task.REHARDEN if reharden else Task.HARDEN)
    )
    session.run(
        target.source,
        target.output,
        settings,
        resources,
        gates,
        named,
        None if quiet else tell,
        budget,
    )
