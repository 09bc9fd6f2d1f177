"""``kpac-rewrite explain``."""

from __future__ import annotations

import os
import re

import click

from ..errors import KpacError
from ..options import ADDRESS, Options
from .shared import PATH, by_path, policy_option, rewrite_options, rules_of

_ESCAPE = re.compile(rb"\\([0-3][0-7][0-7])")  # In a path that the kernel logs.


@click.command("explain")
@click.argument("path", metavar="FILE", type=PATH)
@click.argument("function", metavar="FUNCTION|0xADDRESS", required=False)
@policy_option
@rewrite_options
def command(path: str, function: str | None, options: Options) -> None:
    """Show one function before and after, and why each site has its form.

    FILE is one ELF file. On an original this is what a rewrite with the same options would do, and
    on a hardened file what was done. FUNCTION is a symbol, a demangled name or a glob of either.
    FILE+0xADDRESS, as the kernel logs a failed check, can stand for both.
    """
    from ..api import read_file
    from ..containers.globs import for_one_file
    from ..explain import explain

    if function is None:
        logged, _, function = path.rpartition("+")
        if not logged or not ADDRESS.fullmatch(function):
            raise click.UsageError("Give FILE and a FUNCTION or 0xADDRESS, or FILE+0xADDRESS.")
        path = os.fsdecode(
            _ESCAPE.sub(lambda octal: bytes([int(octal[1], 8)]), os.fsencode(logged))
        )
    wanted = int(function, 16) if ADDRESS.fullmatch(function) else function
    try:
        options, rules = by_path(options, rules_of())
        name = os.path.basename(os.path.realpath(path))
        options, applied = for_one_file(rules, path, True).options_for([name], options)
        lines = list(explain(read_file(path)[0], wanted, options, path))
        lines[1:1] = (f"The rule at {each.where}: {each.reason}" for each in applied if each.reason)
    except KpacError as error:
        error.path = error.path or path
        raise
    click.echo("\n".join(lines).encode())  # As bytes: any locale will do.
