"""``kpac-rewrite restore``."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from ..containers.builtin import Rule
from ..containers.rules import Rules
from ..names import printable
from .shared import (
    NUMPY_MIB,
    Gates,
    Resources,
    address_space,
    policy_option,
    resource_options,
    rule_options,
)
from .targets import Packing, Target, packing_options, target_options

if TYPE_CHECKING:
    from ..results import Results


@click.command("restore", options_metavar="(-o OUT | --in-place) [OPTIONS]")
@target_options
@packing_options
@policy_option
@rule_options
@resource_options
@click.option("-q", "--quiet", is_flag=True, help="Print no summary and no warnings.")
def command(
    target: Target, packing: Packing, rules: Rules, resources: Resources, quiet: bool
) -> None:
    """Undo the hardening of IN.

    IN is an ELF file, a directory, a package, an archive or an image. A file comes back bit for
    bit, or if it is from release 0.1.0 or has been stripped since, as a working equivalent.
    """
    address_space(NUMPY_MIB)
    from ..containers.jobs import Settings, Task
    from ..device import apt
    from . import session

    def tell(results: Results) -> None:
        target.say(f"{printable(target.output)}: {_summary(results)}")
        if os.path.exists(target.output + apt.CONFIGURATION):
            results.warnings.append("apt still hardens updates; see `hook apt --remove`")
        session.warn(results)

    # What --include has hardened there must come back too, and nothing else changes.
    rules = replace(rules, ignore=rules.ignore | {Rule.BOOT, Rule.FIRMWARE})
    settings = packing.fill(Settings(rules=rules, task=Task.RESTORE))
    gates = Gates()
    session.run(
        target.source, target.output, settings, resources, gates, (), None if quiet else tell
    )


def _summary(results: Results) -> str:
    from ..api import Restoration

    words: dict[str, str] = {
        Restoration.EXACT: "restored bit for bit",
        Restoration.EQUIVALENT: "restored to an equivalent",
        Restoration.NOT_HARDENED: "not hardened",
    }
    counts = Counter(
        words[each.restored] if each.restored else each.status.replace("-", " ")
        for each in results.brief()
    )
    if results.kind == "elf" or not counts:
        return next(iter(counts), "no ELF files")
    order = [*words.values(), "left alone", "failed"]
    return ", ".join(f"{counts[each]:,} {each}" for each in order if counts[each])
