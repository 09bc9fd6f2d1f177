"""``kpac-rewrite IN -o OUT``, the default command."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from ..containers.rules import Rules
from ..options import Options
from ..outputs import STDOUT
from ..reports.formats import format_of
from .shared import (
    NUMPY_MIB,
    PATH,
    Gates,
    Resources,
    address_space,
    gate_options,
    resource_options,
    rewrite_options,
    rule_options,
)

if TYPE_CHECKING:
    from ..results import Results


class _Context(click.Context):
    @property
    def command_path(self) -> str:
        """Usage and hints leave out the command's name, as users do."""
        return self.parent.command_path if self.parent else super().command_path


class _Command(click.Command):
    context_class = _Context


@click.command("harden", cls=_Command, options_metavar="(-o OUT | --in-place) [OPTIONS]")
@click.argument("source", metavar="IN", type=PATH)
@click.option("-o", "--output", type=PATH, metavar="OUT", help="Write the result here.")
@click.option("--in-place", is_flag=True, help="Replace IN, or the files in it.")
@rewrite_options
@rule_options
@click.option(
    "--report",
    "reports",
    type=PATH,
    multiple=True,
    metavar="FILE",
    help="Write a report: FILE.txt, .json, .sarif or .html. May be repeated.",
)
@gate_options
@resource_options
@click.option(
    "--compress-level",
    type=click.IntRange(1, 19),
    metavar="N",
    help="Compress at level N, or at the highest that the input's compression has.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print no summary and no warnings.")
def command(
    source: str,
    output: str | None,
    in_place: bool,
    options: Options,
    rules: Rules,
    reports: tuple[str, ...],
    gates: Gates,
    resources: Resources,
    compress_level: int | None,
    quiet: bool,
) -> None:
    """Harden IN. This is the default command.

    IN is an ELF file, a directory, a package, an archive or an image. OUT is of the same kind.
    """
    target = _target(source, output, in_place)
    named = [(path, _report_format(path)) for path in reports]
    epoch = _source_date_epoch()
    address_space(NUMPY_MIB)

    from ..containers.jobs import Settings
    from ..reports.text import summary
    from . import session

    aside = _is_stdout(target)

    def tell(results: Results) -> None:
        click.echo(summary(results, target).encode(), err=aside)  # As bytes: any locale will do.
        session.warn(results)

    settings = Settings(options, rules, epoch=epoch, compress_level=compress_level)
    session.run(source, target, settings, resources, gates, named, None if quiet else tell)


def _target(source: str, output: str | None, in_place: bool) -> str:
    if in_place == (output is not None):
        hint = "" if in_place or os.path.lexists(source) else f" (and {source!r} is no command)"
        raise click.UsageError(f"give either -o OUT or --in-place{hint}")
    if output is None:
        return source
    if not output:
        raise click.UsageError("OUT is empty")
    is_directory = output != "-" and (os.path.isdir(output) or output.endswith("/"))
    if is_directory and os.path.exists(source) and not os.path.isdir(source):
        raise click.UsageError("IN is a file, so OUT must name a file and not a directory")
    return STDOUT if output == "-" else output


def _is_stdout(path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(1))
    return False


def _report_format(path: str) -> str:
    name = format_of(path)
    if name is None:
        message = f"{path!r} must end in .txt, .json, .sarif or .html"
        raise click.BadParameter(message, param_hint="--report")
    return name


def _source_date_epoch() -> int | None:
    value = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
    if value and not (value.isascii() and value.isdigit() and len(value) <= 11):
        raise click.UsageError(f"SOURCE_DATE_EPOCH is {value!r}; set it to seconds since 1970")
    return int(value) if value else None
