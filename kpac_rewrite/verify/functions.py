"""Where functions begin, and where the jumps may land that name no target."""

from __future__ import annotations

import numpy as np

from ..arrays import Bools, Ints, count_between, distinct, ints, joined, member
from . import disassembly as asm
from .binary import Binary
from .cfi import ENTRY
from .flow import Flow, function_ends, function_symbols
from .frames import Frames
from .liveness import Liveness
from .text import Text

_SURROUNDINGS = 64  # Bytes to either side. One random word in six is no instruction.
_LONGEST_PADDING = 16
_PADDING = (0, asm.NOP, 0xD5033F9F, 0xD5033FDF, 0xD50330FF)  # -mharden-sls adds dsb, isb and sb.
_OPENINGS = (asm.PACIASP, asm.BTI_C)


class Functions:
    """All arrays hold sorted addresses."""

    def __init__(
        self, binary: Binary, text: Text, frames: Frames, flow: Flow, entry: int, saves: Ints
    ) -> None:
        """`entry` is the original's. `saves` are the stores of x30 that were to get signing."""
        self._text, self._frames = text, frames
        self._junk = flow.where(lambda words: asm.is_unallocated(words) & (words >> 16 != 0))
        self.called = self._callees(flow)
        symbols = function_symbols(binary)
        declared = distinct(symbols[~self._are_veneers(flow, symbols)], frames.starts)
        self.declared = declared = declared[text.holds(declared) & (declared & 3 == 0)]
        self.limits = distinct(declared, self.called, frames.ends, [entry & (1 << 48) - 4])
        """A call just before one of these does not return."""

        opens = np.isin(text.at(declared), _OPENINGS)
        rows = frames.rows(declared[~opens])
        opens[~opens] = [not row or row[:2] == ENTRY[:2] for row in rows]
        # Clang puts a split function's landing pads into its cold part, which may lack all rules.
        throwers, pads = frames.throws
        cold = frames.owner(pads)
        cold = cold[(cold >= 0) & (cold != frames.owner(throwers))]
        opens &= ~member(distinct(frames.starts[cold]), declared)
        self.entries = distinct(declared[opens], self.called, self._tail_callees(flow))
        """Where x30 holds a fresh return address. Cold parts with no FDE cannot be told apart."""

        openings = flow.at[np.isin(flow.words, _OPENINGS)]
        bounds = joined([entry & (1 << 48) - 1], text.starts, function_ends(binary))
        bounds = bounds[text.holds(bounds) & (bounds & 3 == 0)]
        bounds = bounds[asm.never_runs_on(text.at(bounds - 4))]
        loose = joined(declared, self.called, openings, bounds)
        self.parts = distinct([0], frames.starts, frames.ends, loose[frames.owner(loose) < 0])
        """The code cut into FDEs and, between those, at whatever may begin a function."""

        self.heads = self._heads(flow)
        """Code that nothing before it runs or branches into, such as the cases of a switch."""
        branches = flow.at[(flow.words >> 26 & 7 == 0b101) & ~asm.is_system(flow.words)]
        ends = joined(branches, [0])[branches.searchsorted(self.called)]
        self.straight = self.called[text.at(ends) == asm.RET]
        """They cannot throw. LLVM's outliner calls such code even from a half-made frame."""
        if np.any(frames.owner(saves) < 0):
            self._add_undeclared(flow, saves)
        landings = np.unique(np.column_stack([self.part(throwers), pads]), axis=0)
        self.throwing_parts, self.landing_pads = landings.T.copy()
        """Each pad, beside the part whose calls lead to it. These are in the order of the parts."""

    def _add_undeclared(self, flow: Flow, saves: Ints) -> None:
        """Without paciasp or an FDE, a function that nothing calls by name shows only by needing
        x30. That also tells of a call that cannot return, and of code that is no case of a switch.
        """
        text, outside, needs = self._text, self._without_fde, _needing_x30(self._text, flow, saves)
        calls = asm.is_bl(flow.words) | asm.is_register_call(flow.words)
        dead_ends = outside(flow.at[calls] + 4)
        dead_ends = dead_ends[needs.before(dead_ends) != 0]
        self.limits = distinct(self.limits, dead_ends)

        source, target = flow.at[flow.jumps], flow.target[flow.jumps]
        skipped_to = distinct(
            target[(source < target) & asm.is_conditional(flow.words[flow.jumps])]
        )
        after_jumps = outside(flow.at[asm.never_runs_on(flow.words)][:-1] + 4)
        targets = distinct(target)
        starts = self._after_padding(distinct(dead_ends, after_jumps), targets)
        starts = starts[(needs.before(starts) != 0) & ~member(skipped_to, starts)]
        starts = starts[text.holds(starts) & self.is_among_code(starts)]
        # One that only branches may be a linker's veneer, and lead into the middle of a function.
        is_veneer = asm.is_b(flow.words[flow.at.searchsorted(starts)])
        found = starts[~member(targets, starts) & ~is_veneer]
        self.entries = distinct(self.entries, found[~self._are_constants(found)])

        # What follows a function with a switch is its own, up to the next function with one.
        bounds = distinct(self.parts, starts)
        jumps = flow.at[asm.is_register_jump(flow.words) & (flow.words >> 5 & 30 != 16)]
        self.parts = distinct(self.parts, bounds[bounds.searchsorted(jumps, "right") - 1])

        runs_on = ~asm.never_runs_on(flow.words) & ~(calls & member(self.limits, flow.at + 4))
        is_direct = flow.reach(distinct(self.entries, starts), runs_on, flow.jumps) >= 0
        heads = distinct(self.heads, self._after_padding(dead_ends, distinct(target)))
        is_case = ~is_direct[flow.at.searchsorted(heads)] & (needs.before(heads) == 0)
        is_case |= member(distinct(flow.cases.target), heads)
        self.heads = heads[is_case | (self._frames.owner(heads) >= 0)]

    def _are_veneers(self, flow: Flow, starts: Ints) -> Bools:
        """For an erratum, a linker moves one word aside, and gives it a function's symbol."""
        second = self._text.at(starts + 4)
        source = asm.targets(second, starts + 4) - 4
        first = self._text.at(source)
        found: Bools = asm.is_b(second) & asm.is_b(first) & (asm.targets(first, source) == starts)
        return found & ~member(self.called, starts) & ~member(flow.at[flow.is_direct], starts)

    def _are_constants(self, starts: Ints) -> Bools:
        """They run straight into an undefined word, or branch into the middle of an FDE."""
        found, rows = np.zeros(len(starts), bool), np.arange(len(starts))
        for distance in range(0, _SURROUNDINGS, 4):
            at = starts[rows] + distance
            words = self._text.at(at)
            values = distinct(words)
            undefined = values[[not asm.decode(word).mnemonic for word in values.tolist()]]
            target = asm.targets(words, at)
            strays = (self._frames.owner(target) >= 0) & ~member(self._frames.starts, target)
            found[rows] = member(undefined, ints(words)) | (asm.is_conditional(words) & strays)
            rows = rows[~found[rows] & ~asm.never_runs_on(words) & ~member(self.limits, at + 4)]
        return found

    def part(self, addresses: Ints) -> Ints:
        return self.parts.searchsorted(addresses, "right") - 1

    def is_among_code(self, addresses: Ints) -> Bools:
        """False for most constants that look like an instruction: their neighbours do not."""
        first, last = addresses - _SURROUNDINGS, addresses + _SURROUNDINGS
        found: Bools = count_between(self._junk, first, last) == 0
        return found

    def _without_fde(self, addresses: Ints) -> Ints:
        return addresses[self._frames.owner(addresses) < 0]

    def _callees(self, flow: Flow) -> Ints:
        calls = asm.is_bl(flow.words)
        target = distinct(flow.target[calls][self.is_among_code(flow.at[calls])])
        target = target[self._text.holds(target)]
        owner = self._frames.owner(target)
        return target[(owner < 0) | member(self._frames.starts, target)]

    def _tail_callees(self, flow: Flow) -> Ints:
        """Without a walk of their own, these would be walked again for each of their callers."""
        jumps = np.flatnonzero(asm.is_b(flow.words))
        target = distinct(flow.target[jumps[self._text.at(flow.at[jumps] - 4) == asm.AUTIASP]])
        return target[np.isin(self._text.at(target), _OPENINGS) & (self._frames.owner(target) < 0)]

    def _heads(self, flow: Flow) -> Ints:
        jumps = flow.jumps
        source, target = flow.at[jumps], flow.target[jumps]
        # A branch from further on may be the loop of a case, and so proves nothing.
        entered = distinct(target[(source < target) | (self.part(source) != self.part(target))])
        heads = flow.at[asm.never_runs_on(flow.words) & (flow.words != 0)] + 4
        heads = self._after_padding(heads, entered)
        heads = heads[~member(entered, heads) & ~member(self.parts, heads)]
        return distinct(heads[~asm.is_unallocated(self._text.at(heads))])

    def _after_padding(self, addresses: Ints, entered: Ints) -> Ints:
        addresses, padding = addresses.copy(), np.arange(len(addresses))
        for _ in range(_LONGEST_PADDING):
            at = addresses[padding]
            padding = padding[np.isin(self._text.at(at), _PADDING) & ~member(entered, at)]
            addresses[padding] += 4
        return addresses


def _needing_x30(text: Text, flow: Flow, saves: Ints) -> Liveness:
    """As a return address: for a save, a paciasp or a ret."""
    words = flow.words
    reads = np.isin(words, (asm.RET, asm.PACIASP)) | member(saves, flow.at)
    access = np.column_stack([reads, flow.x30_access[1]]).astype(np.uint8)
    liveness = Liveness(text, flow, flow.at, access)
    liveness.solve(np.zeros(len(liveness.at), bool))
    return liveness
