"""Proves that signing is consistent: each check meets its function's own return address, signed
with the same SP, and no path leaves without a check.

A quick walk follows only SP, x29 and x30 through the sparse graph, and proves nearly all functions.
Any other gets a thorough walk, through every instruction and with all registers, whose verdict
stands.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Ints, Words, distinct, ints, joined, member
from ..coverage import Kind, Reason
from . import disassembly as asm
from .functions import Functions
from .graph import Graph
from .problems import Problems
from .record import Sites
from .rules import CERTAIN, Fault
from .slots import Slots
from .text import Text
from .walks import Walker


class Finding(NamedTuple):
    address: int
    fault: Fault
    patched: bool
    """A patched site takes part."""
    function: int
    """Where the walk began."""


class Proof:
    """Walks from every function's entry, and then from each signing site not yet reached."""

    def __init__(self, text: Text, functions: Functions, sites: Sites, modifiers: Ints) -> None:
        added = sites.added & sites.protected
        frames = zip(sites.address[added].tolist(), modifiers[added].tolist(), strict=True)
        self._functions, self._frames = functions, dict(frames)
        self._quick = Walker(Graph.sparse(text, functions, sites), functions, self._frames)
        self.slots = Slots(text, self._frames) if self._frames else None
        self._continued: list[Ints] = []
        self.findings: list[Finding] = []
        self.reached = ints()
        """The sites on some path."""
        self.plain = ints()
        """The sites of functions that a quick walk proves, with no assumption. One that
        copies SP or x29 is not among them if any site is said to hand its address on."""

        self._prove(functions.entries)
        signing = (sites.word == asm.PACIASP) & (sites.reason != Reason.DATA)
        signs = sites.address[signing | (added & (sites.kind == Kind.SAVE))]
        self._prove(signs[text.holds(signs) & ~member(self.reached, signs)])
        if np.any(sites.reason == Reason.FOREIGN_ADDRESS):
            copiers = distinct(functions.part(text.where(_copies_the_frame)))
            self.plain = self.plain[~member(copiers, functions.part(self.plain))]
        # An entry that signed paths lead into, and that nobody calls, is a cold part.
        cold = set(joined(*self._continued).tolist()) - set(functions.called.tolist())
        self.findings = [finding for finding in self.findings if finding.function not in cold]

    def _prove(self, starts: Ints) -> None:
        graph = self._quick.graph
        plain, proved, continued, doubted, their_nodes = [], [], [], [], set[int]()
        for start in graph.nodes(starts).tolist():
            walk = self._quick.walk(start)
            continued += walk.continued
            if walk.faults:
                doubted.append(start)
                their_nodes.update(walk.seen)
                continue
            if self.slots:
                self.slots.note(graph, walk)
            if walk.assumes or walk.variants or walk.continued:
                proved += walk.sites
            else:
                plain += walk.sites
        self._continued.append(graph.at[continued])
        self.plain = distinct(self.plain, graph.at[plain])
        self.reached = distinct(self.reached, self.plain, graph.at[proved])
        if doubted:
            dense = graph.dense(distinct(list(their_nodes)))
            self._prove_thoroughly(Walker(dense, self._functions, self._frames), graph.at[doubted])

    def _prove_thoroughly(self, walker: Walker, starts: Ints) -> None:
        at, met = walker.graph.at, []
        for start in walker.graph.nodes(starts).tolist():
            walk = walker.walk(start)
            is_doubt = walk.faults and not any(fault in CERTAIN for _, fault in walk.faults)
            if is_doubt and walker.end_calls_that_cannot_return(walk):
                walk = walker.walk(start)
            met += walk.sites
            if self.slots:
                self.slots.note(walker.graph, walk)
            for (node, fault), patched in walk.faults.items():
                self.findings.append(Finding(int(at[node]), fault, patched, int(at[start])))
        self.reached = distinct(self.reached, at[met])


def _copies_the_frame(words: Words) -> Bools:
    """mov xN, sp and mov xN, x29."""
    found: Bools = np.isin(words >> 5, (0x910003E0 >> 5, 0xAA1D03E0 >> 5)) & (words & 31 < 29)
    return found


def check(text: Text, proof: Proof, sites: Sites, strict: bool, problems: Problems) -> None:
    """Without `strict`, only what shows a fault is a problem, and not what is merely unproved."""
    forgers = text.where(lambda words: words == asm.PACIA1716) if proof.findings else ints()
    for address, fault, patched, function in sorted(proof.findings, key=lambda f: f[0]):
        if not patched:
            continue
        message = f"{fault.value}, on a path from {function:#x}"
        if fault is Fault.OTHER_STACK and len(forgers):
            problems.add(address, f"{message}; the pacia1716 at {forgers[0]:#x} is not emulated")
        elif strict or fault in CERTAIN:
            problems.add(address, message)
    if strict:
        checks = sites.address[np.isin(sites.kind, (Kind.AUTH, Kind.RELOAD)) & sites.protected]
        unreached = checks[~member(proof.reached, checks)]
        problems.add_each(unreached, "no path from a function's entry leads to this check")
