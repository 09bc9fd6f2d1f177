"""The unwind tables of the hardened file: the functions' FDEs rewritten, and FDEs for the stubs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..arrays import Ints, distinct, ints, joined
from ..stubs.block import Home
from ..unwind.builder import Builder
from ..unwind.displaced import Saved
from ..unwind.tables import Cie
from . import function_fdes, stub_fdes
from .plan import Plan
from .site_rules import Framed
from .stubs import Stubs


class NewTables:
    """Stub FDEs count their addresses from the start of the stub block, until it is placed."""

    def __init__(self, plan: Plan, stubs: Stubs, framed: Framed, saved: dict[int, Saved]) -> None:
        old = plan.subject.binary.tables
        self._functions = len(old.start)
        cies, programs = [old.cies[index] for index in old.cie.tolist()], list(old.instructions)
        for fde, cie, body in function_fdes.rewritten(plan):
            cies[fde], programs[fde] = cie, body

        new, early = list[stub_fdes.StubFde](), [0] * self._functions
        for role, run in stubs.block.runs.items():
            demand = stubs.demands.get(role)
            fdes = list(stub_fdes.describe(plan, run, demand, framed, saved))
            early += [4 if demand and demand.displaces else 0] * len(fdes)
            new += fdes
        self._early = ints(early)
        """How far each FDE begins before its first stub."""
        first_stubs = ints([fde.start for fde in new]) + self._early[self._functions :]
        self.cuts = distinct([0], [run.offset for run in stubs.block.runs.values()], first_stubs)
        """The offsets at which the block can be parted, with no stub across them."""

        numbers: dict[Cie, int] = {}
        cies += (fde.cie for fde in new)
        cie_numbers = ints([numbers.setdefault(cie, len(numbers)) for cie in cies])
        self._tables = replace(
            old,
            cies=list(numbers),
            cie=cie_numbers,
            start=joined(old.start, [fde.start for fde in new]),
            end=joined(old.end, [fde.end for fde in new]),
            lsda=joined(old.lsda, [0] * len(new)),
            instructions=programs + [fde.program for fde in new],
        )

    def builder(self, wide: bool) -> Builder:
        return Builder(self._tables, wide)

    def starts(self, home: Home) -> Ints:
        starts = self._tables.start + self._early
        starts[self._functions :] = home.of(starts[self._functions :])
        return starts - self._early

    def longer(self, home: Home) -> Ints:
        """The FDE before the cut grows over its last word, which the next would have covered."""
        return np.where(self._tables.end + self._early == home.cut, self._early, 0)
