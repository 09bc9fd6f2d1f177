"""``kpac-rewrite status``."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

from . import EXIT_FAILED
from .shared import NUMPY_MIB, address_space, current_policy, policy_option, repeated, rules_of


@click.command("status")
@click.option("--format", "name", type=click.Choice(["text", "json"]), default="text")
@policy_option
@repeated("--exclude", text="Accept that files of this name, or path, are unprotected.")
@click.option(
    "--allow-failures",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Accept N failed checks since boot.",
)
def command(name: str, exclude: tuple[str, ...], allow_failures: int) -> None:
    """Tell whether this running system is protected.

    Exits 1 if the kernel lacks KPAC and the CPU lacks PAC, a check has failed, or a process has
    unprotected code mapped. Run it as root.
    """
    address_space(NUMPY_MIB)
    from ..device import status

    found = status.collect(
        rules_of(exclude, current_policy().values.get("include", ())), allow_failures
    )
    lines = [json.dumps(asdict(found), indent=2)] if name == "json" else status.render(found)
    click.echo("\n".join(lines).encode())
    if found.problems:
        raise click.exceptions.Exit(EXIT_FAILED)
