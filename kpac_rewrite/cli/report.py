"""``kpac-rewrite report``."""

from __future__ import annotations

import click

from ..containers.rules import Rules
from ..options import Options
from ..reports.formats import FORMATS, format_of
from .budget import Budget, budget_options
from .shared import (
    NUMPY_MIB,
    PATH,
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
from .targets import Packing, packing_options


@click.command("report")
@click.argument("path", type=PATH)
@click.option(
    "--format",
    "name",
    type=click.Choice(FORMATS),
    help="[default: by the suffix of FILE, or else text]",
)
@click.option(
    "-o", "--output", type=PATH, default="-", metavar="FILE", help="[default: standard output]"
)
@click.option(
    "--functions", is_flag=True, help="In the text format, list each function and skipped site."
)
@policy_option
@gate_options
@budget_options
@rewrite_options
@rule_options
@packing_options
@resource_options
def command(
    path: str,
    name: str | None,
    output: str,
    functions: bool,
    gates: Gates,
    budget: Budget,
    options: Options,
    rules: Rules,
    packing: Packing,
    resources: Resources,
) -> None:
    """Tell what is protected, or would be.

    On an original, PATH's report tells what a rewrite with the same options would do. On a
    hardened input it tells what was done. Nothing is written but the report.
    """
    address_space(NUMPY_MIB)
    from ..containers.jobs import Detail, Rehearsal, Settings
    from . import session

    detail = Detail.SITES if functions else Detail.COUNTS
    rehearsal = Rehearsal.WHERE_TIGHT if gates.max_size is None else Rehearsal.HERE
    settings = Settings(*by_path(options, rules), write=False, detail=detail, rehearsal=rehearsal)
    reports = [(output, name or format_of(output) or "text")]
    session.run(path, None, packing.fill(settings), resources, gates, reports, budget=budget)
