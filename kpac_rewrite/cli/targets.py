"""The input and output of the commands that rewrite: hardening and `restore`."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

import click

from ..outputs import STDOUT
from .shared import PATH, bundle, size

if TYPE_CHECKING:
    from ..containers.jobs import Settings


@dataclass(frozen=True)
class Packing:
    """How containers are written."""

    compress_level: int | None
    grow: int | None

    def fill(self, settings: Settings) -> Settings:
        return replace(settings, epoch=_source_date_epoch(), **asdict(self))


@dataclass(frozen=True)
class Target:
    source: str
    output: str

    def say(self, text: str) -> None:
        """On standard output, unless the result goes there."""
        aside = False
        with suppress(OSError):
            aside = os.path.samestat(os.stat(self.output), os.fstat(1))
        click.echo(text.encode(), err=aside)  # As bytes: any locale will do.


def _target(source: str, output: str | None, in_place: bool) -> Target:
    return Target(source, _output(source, output, in_place))


def _output(source: str, output: str | None, in_place: bool) -> str:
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


def _source_date_epoch() -> int | None:
    value = os.environ.get("SOURCE_DATE_EPOCH", "").strip()
    if value and not (value.isascii() and value.isdigit() and len(value) <= 11):
        raise click.UsageError(f"SOURCE_DATE_EPOCH is {value!r}; set it to seconds since 1970")
    return int(value) if value else None


target_options = bundle(
    "target",
    _target,
    source=click.argument("source", metavar="IN", type=PATH),
    output=click.option("-o", "--output", type=PATH, metavar="OUT", help="Write the result here."),
    in_place=click.option("--in-place", is_flag=True, help="Replace IN, or the files in it."),
)

packing_options = bundle(
    "packing",
    Packing,
    grow=click.option(
        "--grow",
        type=size,
        metavar="SIZE",
        help="Make each file system that changes large enough to keep SIZE free, and its partition "
        "or slot with it.",
    ),
    compress_level=click.option(
        "--compress-level",
        type=click.IntRange(1, 19),
        metavar="N",
        help="Compress at level N, or at the highest that the input's compression has.",
    ),
)
