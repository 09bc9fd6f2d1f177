"""Proves x15, x16 and x17 dead at each site whose stub leaves them changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np

from ..arrays import Bools, Bytes, Ints, covered, distinct, ints, joined, member, one_of
from . import disassembly as asm
from .cfi import SP
from .flow import Flow
from .frames import Frames
from .functions import Functions
from .liveness import Liveness
from .problems import Problems
from .text import Text

_NAMES = re.compile(r"\b[xw](1[567])\b")
_VENEERS_TAKE, _THIRD = (16, 17), (15,)
_BOTH = 3
_NEARBY = 1 << 15  # Bytes. A private convention is taken to hold within one source file.
_ADD_X0_X0 = 0x91000000
_PASS_X17 = (asm.PACIA1716, asm.AUTIA1716)


@lru_cache(maxsize=1 << 17)
def _access(registers: tuple[int, ...], word: int) -> tuple[int, int]:
    """Which of them an instruction reads, and which it overwrites: the first is bit 0."""
    if word in _PASS_X17:
        return _BOTH * (registers == _VENEERS_TAKE), 0
    named = (
        set(map(int, _NAMES.findall(" ".join(each))))
        for each in asm.decode(word).sources_and_targets
    )
    read, written = (sum(1 << n for n, r in enumerate(registers) if r in each) for each in named)
    return read, written


def _liveness(text: Text, flow: Flow, registers: tuple[int, ...]) -> Liveness:
    naming = flow.where(lambda words: asm.may_name_any(words, registers) | one_of(words, _PASS_X17))
    values = distinct(text.at(naming))
    access = np.array([_access(registers, word) for word in values.tolist()], np.uint8)
    access = access.reshape(-1, 2)[values.searchsorted(text.at(naming))]
    naming, access = naming[access.any(axis=1)], access[access.any(axis=1)]
    return Liveness(text, flow, naming, access)


def check(
    text: Text,
    frames: Frames,
    flow: Flow,
    functions: Functions,
    takers: tuple[Ints, Ints],
    syscalls: Ints,
    problems: Problems,
) -> None:
    """The ABI lets a veneer change both, so only code in the same file can count on more.

    `takers` has the sites whose stubs change x16, and those that change x17.
    """
    sites = distinct(*takers)
    if not len(lean := distinct(sites, syscalls)):
        return
    liveness = _liveness(text, flow, _VENEERS_TAKE)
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
    needed = joined(*(at[liveness.before(at) >> bit & 1 != 0] for bit, at in enumerate(takers)))
    live = distinct(needed, syscalls[liveness.before(syscalls) != 0])
    problems.add_each(live, "its stub changes x16 and x17, and one of them is live")


def check_x15(
    text: Text, frames: Frames, flow: Flow, functions: Functions, sites: Ints, problems: Problems
) -> None:
    """No veneer changes x15. So a compiler may keep a value there across a call to a function that
    leaves it alone, as GCC's -fipa-ra does, or that saves it, as Clang's preserve_most does.
    """
    if not len(sites):
        return
    liveness = _liveness(text, flow, _THIRD)
    direct = asm.is_bl(liveness.words) & text.holds(liveness.target)
    liveness.solve(np.zeros(len(direct), bool))
    conventions = _Conventions(text, frames, functions, liveness, direct)
    conventions.set_saves_apart()
    liveness.keep_across(conventions.sparing_calls())
    for parts, why in conventions.signs_of_x15():
        private = member(distinct(parts), functions.part(sites))
        problems.add_each(sites[private], f"its stub changes x15, which {why}")
    liveness.solve(direct)
    problems.add_each(sites[liveness.before(sites) != 0], "its stub changes x15, which is live")


class _Conventions:
    """Finds the functions that do more with them than liveness within a function shows."""

    def __init__(
        self, text: Text, frames: Frames, functions: Functions, liveness: Liveness, direct: Bools
    ) -> None:
        self._text, self._frames, self._functions = text, frames, functions
        self._liveness, self._direct = liveness, direct
        self._at, self._words, self._part = liveness.at, liveness.words, functions.part
        self._savers = ints()

    @property
    def _after(self) -> Bytes:
        return np.append(self._liveness.live[1:], np.uint8(0))

    def signs(self) -> Iterator[tuple[Ints, str]]:
        yield self._taking(), "this function takes or saves"
        yield self._restoring(), "this function loads for another"
        yield self._relied_on(), "a caller goes on to read"
        yield self._switching(), "code behind an indirect jump reads"

    def signs_of_x15(self) -> Iterator[tuple[Ints, str]]:
        yield self._taking(), "this function takes or saves"
        calls = np.flatnonzero(self._returning_calls() & self._direct & (self._after != 0))
        callees = distinct(self._part(self._liveness.target[calls]))
        callees = callees[~member(self._changing, callees)]
        # What a function has saved, its callees need not keep. Nor can one that changes it anyway.
        source, target = self._edges
        needed = ~member(self._savers, source) & ~member(self._changing, target)
        yield _closure(callees, source[needed], target[needed]), "a caller goes on to read"
        yield self._switching(), "code behind an indirect jump reads"

    def set_saves_apart(self) -> None:
        """A function that only saves x15, as `preserve_most` does, needs no value from its callers.

        Where one ends in a jump to another, its restore is seen to be unread only in a later round.
        """
        while len(saves := self._saves()):
            self._savers = distinct(self._savers, self._part(self._at[saves]))
            self._liveness.overlook(saves)

    def _saves(self) -> Ints:
        """Each part's first use, if that is a store to the stack which is undone or never used."""
        liveness = self._liveness
        naming = np.flatnonzero(liveness.reads | liveness.writes)
        owners = self._part(self._at[naming])
        parts, first, uses = np.unique(owners, return_index=True, return_counts=True)
        first, words = naming[first], self._words[naming[first]]
        found = asm.is_load_or_store(words) & (words >> 5 & 31 == SP)
        found &= (liveness.writes[first] == 0) & ~member(self._savers, parts)
        found &= liveness.before(self._functions.parts[parts]) != 0
        endless = (uses == 1) & ~member(self._leaving, parts)
        saves: Ints = first[found & (member(distinct(self._restoring()), parts) | endless)]
        return saves

    def sparing_calls(self) -> Bools:
        """Those after which a compiler could count on x15."""
        found = self._returning_calls() & self._direct
        found[found] = ~member(self._changing, self._part(self._liveness.target[found]))
        return found | self._calls_descriptor()

    def _taking(self) -> Ints:
        functions = self._functions
        entries = functions.entries[functions.is_among_code(functions.entries)]
        return joined(self._savers, self._part(entries[self._liveness.before(entries) != 0]))

    def _restoring(self) -> Ints:
        """The parts that load a value which they never read."""
        unread = asm.is_load_or_store(self._words) & (self._liveness.writes & ~self._after != 0)
        return self._part(self._at[unread])

    def _returning_calls(self) -> Bools:
        found = self._liveness.calls.copy()
        at = self._at[found]
        found[found] = ~member(self._functions.limits, at + 4) & self._functions.is_among_code(at)
        return found

    def _calls_descriptor(self) -> Bools:
        """The call of a TLS descriptor follows an add to x0, and leads to the loader."""
        found = asm.is_register_call(self._words)
        found[found] = self._text.at(self._at[found] - 4) & 0xFFC003FF == _ADD_X0_X0
        return found

    @cached_property
    def _edges(self) -> tuple[Ints, Ints]:
        """The parts from and to which each direct call or branch leads."""
        leads = self._direct | self._liveness.jumps
        source, target = self._part(self._at[leads]), self._part(self._liveness.target[leads])
        return source[source != target], target[source != target]

    @cached_property
    def _changing(self) -> Ints:
        """The parts that never return, or that change the register or may do so by a call."""
        words, at, part = self._words, self._at, self._part
        unknown = asm.is_register_call(words) & ~self._calls_descriptor()
        unknown |= asm.is_register_jump(words) & (words >> 5 & 30 == 16)
        direct = distinct(part(at[unknown | (self._liveness.writes != 0)]))
        # One that saves the register keeps it, whatever it calls.
        savers, (source, target) = distinct(self._taking()), self._edges
        kept = ~member(savers, source)
        found = _closure(direct[~member(savers, direct)], target[kept], source[kept])
        return distinct(found, target[~member(self._leaving, target)])

    @cached_property
    def _leaving(self) -> Ints:
        """The parts that return, or jump to another."""
        words, at, part = self._words, self._at, self._part
        jumps = np.flatnonzero(self._liveness.jumps)
        jumps = jumps[part(at[jumps]) != part(self._liveness.target[jumps])]
        leaves = asm.is_register_branch(words) & ~asm.is_register_call(words)
        return distinct(part(at[leaves]), part(at[jumps]))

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
        calls = np.flatnonzero(self._returning_calls() & (self._after != 0))
        returning = distinct(part(at[self._words == asm.RET]))
        found = distinct(part(self._liveness.target[calls[self._direct[calls]]]))
        found = found[member(returning, found)]
        eligible = returning[_is_near(starts[found], starts[returning])]
        if len(found):
            caller, callee = part(at[self._direct]), part(self._liveness.target[self._direct])
            found = _closure(found, *(each[member(eligible, callee)] for each in (caller, callee)))
        pointers = at[calls[(asm.is_register_call(self._words) & ~self._calls_descriptor())[calls]]]
        return joined(found, np.flatnonzero(_is_near(pointers, starts)))

    def _switching(self) -> Ints:
        """Jump tables are not decoded. Tail calls go through x16 or x17, or follow a check."""
        words, liveness, heads = self._words, self._liveness, self._functions.heads
        jumps = np.flatnonzero(asm.is_register_jump(words) & (words >> 5 & 30 != 16))
        jumping = distinct(self._part(self._at[jumps[words[jumps - 1] != asm.AUTIASP]]))
        cases = heads[liveness.before(heads) != 0]
        cases = self._part(cases[~member(distinct(liveness.target[liveness.jumps]), cases)])
        return cases[member(jumping, cases)]


def _closure(starts: Ints, source: Ints, target: Ints) -> Ints:
    """The sorted starts, and all that the edges lead to from them."""
    found = new = starts
    while len(new):
        followed = member(new, source)
        new = distinct(target[followed])
        new, source, target = new[~member(found, new)], source[~followed], target[~followed]
        found = distinct(found, new)
    return found


def _is_near(places: Ints, addresses: Ints) -> Bools:
    return covered(places - _NEARBY, places + _NEARBY, addresses)
