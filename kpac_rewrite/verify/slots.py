"""With added signing, nothing but a patched reload may read the slot.

The walks tell where the slot lies at each step, as a distance from SP and from x29. Every load
through those two is held against that, and so is one through a pointer that was just made of them.
"""

from __future__ import annotations

import numpy as np

from ..arrays import Bools, Ints, Words, count_between, distinct, ints, joined, member, spans
from ..coverage import Kind
from . import disassembly as asm
from . import displaced, handing
from .functions import Functions
from .graph import Graph
from .problems import Problems
from .record import Sites
from .text import Text
from .tracking import State
from .uses import NONE, SP, uses
from .walks import Walk

_FAR = 1 << 40
_MOV_FROM_X29 = 0xAA1D03E0
_PLT_PUSH = 0xA9BF7BF0  # The linker's stp x16, x30, [sp, #-16]!, which only a br leads to.
_FOLLOWED_WORDS = 4
_LONGEST_EPILOGUE = 16


def _may_move_x30(words: Words) -> Bools:
    found: Bools = (words >> 5 & 31 == SP) & ((words & 31 == 30) | (words >> 10 & 31 == 30))
    found &= words != _PLT_PUSH
    return found


def _may_use_the_frame(words: Words) -> Bools:
    found: Bools = np.isin(words >> 5 & 31, (29, SP)) | (words & 0xFFFFFFE0 == _MOV_FROM_X29)
    found |= (words & 0x0E400000 == 0x08000000) & ((words & 31 == 29) | (words >> 10 & 31 == 29))
    return found


class Slots:
    def __init__(self, text: Text, frames: dict[int, int]) -> None:
        """`frames` has the modifier of each added site, as a distance from SP, by address."""
        self._text, self._frames = text, frames
        self._visits: dict[Graph, tuple[list[int], list[State]]] = {}

    def note(self, graph: Graph, walk: Walk) -> None:
        nodes, states = self._visits.setdefault(graph, ([], []))
        nodes += walk.seen
        states += walk.seen.values()
        for node, variants in walk.variants.items():
            nodes += [node] * len(variants)
            states += variants

    def check(self, functions: Functions, sites: Sites, problems: Problems) -> None:
        added = sites.added & sites.protected
        reloads = sites.address[added & (sites.kind == Kind.RELOAD)]
        readers, reached, users = ints(), ints(), self._text.where(_may_use_the_frame)
        for graph, (nodes, states) in self._visits.items():
            at, above = _in_frames(users, graph, ints(nodes), states)
            readers = distinct(readers, self._readers(at, above))
            reached = distinct(reached, graph.at[nodes])
            if not graph.is_dense:
                saves = sites.address[added & (sites.kind == Kind.SAVE)]
                wrong = handing.handed_on(self._text, functions, saves, self._frames, at, above)
                problems.add_each(wrong, "this hands on a frame whose return address is signed")
        readers = readers[~member(reloads, readers)]
        problems.add_each(readers, "this reads the signed return address")

        # Without FDEs one part may hold several functions, and one of them may be left alone.
        text, parts = self._text, distinct(functions.part(sites.address[added]))
        parts = parts[~member(distinct(functions.part(sites.address[~sites.protected])), parts)]
        at = text.where(_may_move_x30)
        at = at[member(parts, functions.part(at)) & ~member(reached, at) & ~member(reloads, at)]
        at = at[(displaced.kinds(text.at(at)) != Kind.OTHER) & functions.is_among_code(at)]
        problems.add_each(at, "no path leads here, so this may be a save or reload that was missed")

        calls = text.where(asm.is_bl)
        calls = calls[member(parts, functions.part(calls))]
        reloading, _ = self._reloading(functions.called)
        wrong = calls[member(reloading, asm.targets(text.at(calls), calls))]
        problems.add_each(wrong, "this callee loads x30 from its caller's frame")
        starts, loads = self._reloading(calls[member(functions.limits, calls + 4)] + 4)
        wrong = starts[~member(sites.address, loads)] - 4
        problems.add_each(wrong, "this call may return, to a load of x30 that is not checked")

    def _reloading(self, starts: Ints) -> tuple[Ints, Ints]:
        """Those that begin as an epilogue does, and the load of x30 from the stack in each."""
        at, load = starts.copy(), np.zeros(len(starts), np.int64)
        open_ = np.arange(len(starts))
        for _ in range(_LONGEST_EPILOGUE):
            words = self._text.at(at[open_])
            kinds = displaced.kinds(words)
            load[open_] = np.where(kinds == Kind.RELOAD, at[open_], 0)
            open_ = open_[(uses(words).written >> SP & 1 == 0) & (kinds == Kind.OTHER)]
            at += 4
        return starts[load > 0], load[load > 0]

    def _readers(self, at: Ints, above: Ints) -> Ints:
        use = uses(self._text.at(at))
        slot = np.select([use.base == SP, use.base == 29], list(above.T), _FAR) - use.offset
        found = [at[(use.size > 0) & (slot > -8) & (slot < use.size)]]
        register, lasts = use.target, (use.target != NONE) & (slot < _FAR >> 1)
        for _ in range(_FOLLOWED_WORDS):
            at, register, slot = at[lasts] + 4, register[lasts], slot[lasts]
            use = uses(self._text.at(at))
            overlaps = (slot - use.offset > -8) & (slot - use.offset < use.size)
            found.append(at[(use.base == register) & (use.size > 0) & overlaps])
            lasts = use.written >> register & 1 == 0
        return joined(*found)


def _in_frames(at: Ints, graph: Graph, nodes: Ints, states: list[State]) -> tuple[Ints, Ints]:
    """Those of the words that have a signed slot, and how far it lies above SP and above x29.

    A node's State holds for the words since the node before. A word comes once for each State.
    """
    known = {s: [_FAR if at is None else at for at in s.distances] for s in set(states)}
    above = ints(list(map(known.__getitem__, states))).reshape(-1, 2)
    framed = np.flatnonzero((above != _FAR).any(axis=1))
    nodes, above = nodes[framed], above[framed]
    last = graph.at[nodes]
    first = last if graph.is_dense else np.where(nodes > 0, graph.at[nodes - 1] + 4, last)
    counts = count_between(at, first, last)
    return at[spans(at.searchsorted(first), counts)], np.repeat(above, counts, axis=0)
