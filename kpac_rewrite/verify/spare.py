"""Proves x16 and x17 dead at each site whose stub leaves them changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ..arrays import Bools, Ints, Words, covered, distinct, joined, member
from . import disassembly as asm
from .flow import Flow
from .frames import Frames
from .functions import Functions
from .liveness import Liveness
from .problems import Problems
from .text import Text

_NAMES = re.compile(r"\b[xw]1([67])\b")
_BOTH = 3
_NEARBY = 1 << 15  # Bytes. A private convention is taken to hold within one source file.
_ADD_X0_X0 = 0x91000000
_PASS_X17 = (asm.PACIA1716, asm.AUTIA1716)


def _may_name_them(words: Words) -> Bools:
    """Immediates and vector registers pass only where they share a field with a general one."""
    first, second, third, fourth = (words >> low & 30 == 16 for low in (0, 5, 10, 16))
    group = words >> 25 & 15
    immediate, control, memory = group >> 1 == 0b100, group >> 1 == 0b101, group & 5 == 0b0100
    is_wide = (words >> 23 & 7 == 0b101) | (words >> 24 & 3 == 0)  # movz, adrp and their kin
    found: Bools = first | (second & ~(immediate & is_wide))
    found |= third & ~immediate & ~(memory & (words >> 28 & 1 == 1))
    has_offset = memory & ((words >> 24 & 0x3B == 0x39) | (words >> 27 & 7 == 0b101))
    found |= fourth & ~has_offset & (~immediate | (words >> 23 & 7 == 0b111))
    is_direct = asm.is_b(words) | asm.is_bl(words) | asm.is_conditional(words)
    found &= ~(control & is_direct) | (first & (words & 0x7C000000 == 0x34000000))
    found |= np.isin(words, _PASS_X17)
    return found


@lru_cache(maxsize=1 << 17)
def _access(word: int) -> tuple[int, int]:
    """Which of the two an instruction reads, and which it overwrites: x16 is bit 0."""
    if word in _PASS_X17:
        return _BOTH, 0
    read, written = (
        sum({1 << int(digit) - 6 for digit in _NAMES.findall(" ".join(operands))})
        for operands in asm.decode(word).sources_and_targets
    )
    return read, written


def _liveness(text: Text, flow: Flow) -> Liveness:
    naming = flow.where(_may_name_them)
    values = distinct(text.at(naming))
    access = np.array(list(map(_access, values.tolist())), np.uint8).reshape(-1, 2)
    access = access[values.searchsorted(text.at(naming))]
    naming, access = naming[access.any(axis=1)], access[access.any(axis=1)]
    return Liveness(text, flow, naming, access)


def check(
    text: Text,
    frames: Frames,
    flow: Flow,
    functions: Functions,
    sites: Ints,
    syscalls: Ints,
    problems: Problems,
) -> None:
    """The ABI lets a veneer change both, so only code in the same file can count on more."""
    if not len(lean := distinct(sites, syscalls)):
        return
    liveness = _liveness(text, flow)
    direct = asm.is_bl(liveness.words) & text.holds(liveness.target)
    liveness.solve(np.zeros(len(direct), bool))
    conventions = _Conventions(text, frames, functions, liveness, direct)
    leaves = sites[member(distinct(conventions.without_calls()), functions.part(sites))]
    why = "this function preserves, as it makes no call"
    problems.add_each(leaves, f"its stub changes x16 and x17, which {why}")
    for parts, why in conventions.signs():
        private = member(distinct(parts), functions.part(lean))
        problems.add_each(lean[private], f"its stub changes x16 and x17, which {why}")
    liveness.solve(direct)
    live = liveness.before(lean) != 0
    problems.add_each(lean[live], "its stub changes x16 and x17, and one of them is live")


class _Conventions:
    """Finds the functions that do more with them than liveness within a function shows."""

    def __init__(
        self, text: Text, frames: Frames, functions: Functions, liveness: Liveness, direct: Bools
    ) -> None:
        self._text, self._frames, self._functions = text, frames, functions
        self._liveness, self._direct = liveness, direct
        self._at, self._words, self._part = liveness.at, liveness.words, functions.part
        self._after = np.append(liveness.live[1:], np.uint8(0))

    def signs(self) -> Iterator[tuple[Ints, str]]:
        functions, liveness = self._functions, self._liveness
        entries = functions.entries[functions.is_among_code(functions.entries)]
        yield self._part(entries[liveness.before(entries) != 0]), "this function takes or saves"
        unread = asm.is_load_or_store(self._words) & (liveness.writes & ~self._after != 0)
        yield self._part(self._at[unread]), "this function loads for another"
        yield self._relied_on(), "a caller goes on to read"
        yield self._switching(), "code behind an indirect jump reads"

    def without_calls(self) -> Ints:
        """Only a function with an FDE and no branch to or from another is known to be whole."""
        at, liveness, part = self._at, self._liveness, self._part
        signing = at[self._words == asm.PACIASP]
        signing = part(signing[self._frames.owner(signing) >= 0])
        source, target = part(at[liveness.jumps]), part(liveness.target[liveness.jumps])
        joined_up = source != target
        last = self._text.at(self._functions.parts[1:] - 4)
        open_ended = np.flatnonzero(~asm.never_runs_on(last) & ~asm.is_bl(last) & (last != asm.NOP))
        others = (part(at[liveness.calls]), source[joined_up], target[joined_up])
        return signing[~member(distinct(*others, open_ended, open_ended + 1), signing)]

    def _relied_on(self) -> Ints:
        """The callees of calls after which they are live, and what those call nearby."""
        at, part, starts = self._at, self._part, self._functions.parts
        calls = np.flatnonzero(self._liveness.calls & (self._after != 0))
        calls = calls[~member(self._functions.limits, at[calls] + 4)]
        calls = calls[self._functions.is_among_code(at[calls])]
        returning = distinct(part(at[self._words == asm.RET]))
        found = distinct(part(self._liveness.target[calls[self._direct[calls]]]))
        found = new = found[member(returning, found)]
        eligible = returning[_is_near(starts[found], starts[returning])]
        if len(found):
            caller, callee = part(at[self._direct]), part(self._liveness.target[self._direct])
            caller, callee = (each[member(eligible, callee)] for each in (caller, callee))
        while len(new):
            new = distinct(callee[member(new, caller) & ~member(found, callee)])
            found = distinct(found, new)
        # The call of a TLS descriptor follows an add to x0, and leads to the loader.
        pointers = at[calls[asm.is_register_call(self._words[calls])]]
        pointers = pointers[self._text.at(pointers - 4) & 0xFFC003FF != _ADD_X0_X0]
        return joined(found, np.flatnonzero(_is_near(pointers, starts)))

    def _switching(self) -> Ints:
        """Jump tables are not decoded. Tail calls go through x16 or x17, or follow a check."""
        words, liveness, heads = self._words, self._liveness, self._functions.heads
        jumps = np.flatnonzero(asm.is_register_jump(words) & (words >> 5 & 30 != 16))
        jumping = distinct(self._part(self._at[jumps[words[jumps - 1] != asm.AUTIASP]]))
        cases = heads[liveness.before(heads) != 0]
        cases = self._part(cases[~member(distinct(liveness.target[liveness.jumps]), cases)])
        return cases[member(jumping, cases)]


def _is_near(places: Ints, addresses: Ints) -> Bools:
    return covered(places - _NEARBY, places + _NEARBY, addresses)
