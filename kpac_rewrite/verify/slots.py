"""With added signing, nothing but a patched reload may read the slot.

The walks tell where the slot lies at each step, as a distance from SP and from x29. Every load
through those two is held against that, and so is one through a pointer that was just made of them.
"""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Ints, Words, count_between, distinct, ints, joined, member, spans
from ..coverage import Kind
from . import disassembly as asm
from . import displaced
from .functions import Functions
from .graph import Graph
from .problems import Problems
from .record import Sites
from .text import Text
from .tracking import State
from .walks import Walk

_SP, _NONE = 31, -1
_FAR = 1 << 40
_MOV_FROM_X29 = 0xAA1D03E0
_PLT_PUSH = 0xA9BF7BF0  # The linker's stp x16, x30, [sp, #-16]!, which only a br leads to.
_FOLLOWED_WORDS = 4
_LONGEST_EPILOGUE = 16
_ADDRESS = re.compile(r"\[(sp|x\d+)(?:, (#-?\w+))?\]!?$")
_SIZES = {"x": 8, "w": 4, "q": 16, "d": 8, "s": 4, "h": 2, "b": 1}
_NARROW = re.compile(r"ld.*?(?:rs?([bh])|s(w))$")


class _Use(NamedTuple):
    """Either a load of `size` bytes, or a sum that goes to `target`."""

    base: int = _NONE
    offset: int = 0
    size: int = 0
    target: int = _NONE
    written: int = 0
    """A mask; every register after a branch."""


def _number(register: str) -> int:
    return _SP if register.endswith("sp") else int(register[1:])


@lru_cache(maxsize=1 << 17)
def _use(word: int) -> _Use:
    instruction = asm.decode(word)
    mnemonic, operands = instruction
    written = sum({1 << _number(register) for register in instruction.written})
    if not mnemonic or (word >> 26 & 7 == 0b101 and word >> 24 != 0xD5):
        return _Use(written=-1)
    for index, operand in enumerate(operands):
        if found := _ADDRESS.match(operand):
            base, moves = _number(found[1]), operand[-1] == "!" or index + 1 < len(operands)
            narrow = _NARROW.match(mnemonic)
            size = _SIZES[narrow[1] or narrow[2]] if narrow else _SIZES.get(operands[0][0], 1)
            size *= mnemonic.startswith("ld") * (2 if "p" in mnemonic[2:4] and index == 2 else 1)
            return _Use(base, asm.number(found[2] or "0"), size, _NONE, written | moves << base)
    is_sum = mnemonic in ("add", "sub") and operands[2][0] == "#"
    if (is_sum or mnemonic == "mov") and operands[1] in ("sp", "x29") and operands[0][0] == "x":
        amount = asm.number(operands[2]) << 12 * (len(operands) > 3) if is_sum else 0
        amount *= -1 if mnemonic == "sub" else 1
        target = _number(operands[0]) if operands[0] not in ("x29", "x30", "xzr") else _NONE
        return _Use(_number(operands[1]), amount, 0, target, written)
    return _Use(written=written)


def _uses(words: Words) -> Ints:
    """The fields of _Use, as rows."""
    values = distinct(words)
    table = ints(list(map(_use, values.tolist()))).reshape(-1, len(_Use._fields))
    return table[values.searchsorted(words)].T


def _may_move_x30(words: Words) -> Bools:
    found: Bools = (words >> 5 & 31 == _SP) & ((words & 31 == 30) | (words >> 10 & 31 == 30))
    found &= words != _PLT_PUSH
    return found


def _may_use_the_frame(words: Words) -> Bools:
    found: Bools = np.isin(words >> 5 & 31, (29, _SP)) | (words & 0xFFFFFFE0 == _MOV_FROM_X29)
    return found


class Slots:
    def __init__(self, text: Text) -> None:
        self._text = text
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
            readers = distinct(readers, self._readers(users, graph, ints(nodes), states))
            reached = distinct(reached, graph.at[nodes])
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
            open_ = open_[(_uses(words)[-1] >> _SP & 1 == 0) & (kinds == Kind.OTHER)]
            at += 4
        return starts[load > 0], load[load > 0]

    def _readers(self, at: Ints, graph: Graph, nodes: Ints, states: list[State]) -> Ints:
        """Of the words `at`. A node's State holds for those since the node before."""
        known = {s: [_FAR if at is None else at for at in s.distances] for s in set(states)}
        above = ints(list(map(known.__getitem__, states))).reshape(-1, 2)
        framed = np.flatnonzero((above != _FAR).any(axis=1))
        nodes, above = nodes[framed], above[framed]
        last = graph.at[nodes]
        first = last if graph.is_dense else np.where(nodes > 0, graph.at[nodes - 1] + 4, last)

        counts = count_between(at, first, last)
        at, above = at[spans(at.searchsorted(first), counts)], np.repeat(above, counts, axis=0)
        base, offset, size, register, _ = _uses(self._text.at(at))
        slot = np.select([base == _SP, base == 29], list(above.T), _FAR) - offset
        found = [at[(size > 0) & (slot > -8) & (slot < size)]]
        lasts = (register != _NONE) & (slot < _FAR >> 1)
        for _ in range(_FOLLOWED_WORDS):
            at, register, slot = at[lasts] + 4, register[lasts], slot[lasts]
            base, offset, size, _, written = _uses(self._text.at(at))
            overlaps = (slot - offset > -8) & (slot - offset < size)
            found.append(at[(base == register) & (size > 0) & overlaps])
            lasts = written >> register & 1 == 0
        return joined(*found)
