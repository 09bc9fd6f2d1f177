"""Which functions a narrower scope protects. When in doubt, a function is protected.

The scopes nest. `strong` keeps a function for any sign of a local in memory. `array` and
`char` start from those signs, and dismiss the ones that lie in a function whose debug
information shows no array of the right kind.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from ..analysis.binary import Binary
from ..analysis.facts import Facts
from ..arrays import Bools, Bytes, Ints, covered, distinct, joined, member
from ..coverage import Notice, Reason
from ..options import Options, Scope
from . import aggregates, debugfile, exposure, named


def select(
    binary: Binary, facts: Facts, regions: Ints, marks: Ints, options: Options, path: str | None
) -> tuple[Bytes, tuple[Notice, ...]]:
    """A Reason for each of these regions: NONE to protect it, OUT_OF_SCOPE or EXCLUDED.

    The regions of a group get the same answer. `marks` lie in functions that the GCC plugin has
    left out, to which no signing is added.
    """
    image, code, group = binary.image, binary.code, facts.groups.label[regions]
    starts, ends = facts.regions.start[regions], facts.regions.end[regions]
    reasons = np.full(len(starts), Reason.NONE, np.uint8)
    notices: tuple[Notice, ...] = ()

    def groups_holding(positions: Ints) -> Bools:
        positions = positions[covered(starts, ends, positions)]
        return member(distinct(group[starts.searchsorted(positions, "right") - 1]), group)

    @cache
    def debug_file() -> debugfile.DebugFile | None:
        return debugfile.find(image, path, options.debug_dirs)

    if options.scope is not Scope.ALL:
        taken, dynamic = exposure.find(code, facts, starts, ends, group)
        taken = distinct(taken, aggregates.find(code, facts, starts, ends))
        if options.scope is not Scope.STRONG and len(taken):
            from . import dwarf

            source = debug_file()
            harmless = dwarf.harmless(source, code.address(taken), options) if source else None
            if harmless is None:
                notices = (Notice.NO_DEBUG_INFO,)
            else:
                taken = taken[~harmless]
        reasons[~groups_holding(joined(taken, dynamic, facts.allocations))] = Reason.OUT_OF_SCOPE

    added = facts.sites.position[facts.sites.added]
    reasons[groups_holding(marks) & groups_holding(added)] = Reason.OUT_OF_SCOPE
    if options.protect or options.unprotect:
        functions = named.functions(image, binary.symbols, debug_file())
        for globs, reason in ((options.unprotect, Reason.EXCLUDED), (options.protect, Reason.NONE)):
            reasons[groups_holding(code.position(named.matching(functions, globs)))] = reason
    return reasons, notices
