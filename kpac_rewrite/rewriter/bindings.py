"""Decides what --bind-syscalls does at each svc, and at the calls that announce a number."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..aarch64 import decoder, opcodes
from ..aarch64.decoder import FP, SP, X30, mask
from ..analysis.binary import Binary
from ..analysis.facts import Facts
from ..analysis.syscalls import Syscalls
from ..arrays import Bools, Ints, covered, ints
from ..coverage import Reason
from ..options import Options
from ..syscalls import NO_NUMBER, STORED, Binding, Check, Why
from ..unwind.masking import suits_detour
from ..unwind.program import decode
from ..unwind.state import State, state_at
from ..unwind.tables import Cie
from .selection import Selection

_RT_SIGRETURN = 139


class Bound(NamedTuple):
    binding: Binding
    numbers: tuple[int, ...] = ()
    check: Check = Check.NONE
    why: Why = Why.NONE

    @property
    def announces(self) -> bool:
        return self.binding > Binding.NONE

    @property
    def has_stub(self) -> bool:
        return self.announces or self.check != Check.NONE

    def unchecked(self, why: Why) -> Bound:
        """Only a stub can choose among a few numbers, or follow an announcement."""
        if self.binding == Binding.NUMBER and len(self.numbers) == 1:
            return Bound(self.binding, self.numbers, why=why)
        return Bound(Binding.OPEN, why=why)


@dataclass(frozen=True)
class Bindings:
    """By position."""

    bound: dict[int, Bound] = field(default_factory=dict)
    announcers: dict[int, frozenset[int]] = field(default_factory=dict)
    """For each svc that is bound at its callers."""
    states: dict[int, tuple[Cie, State]] = field(default_factory=dict)
    """The unwind rules at each svc that has any."""

    @property
    def change_code(self) -> bool:
        return any(each.binding != Binding.NONE for each in self.bound.values())

    @property
    def with_stubs(self) -> Ints:
        return ints([at for at, each in self.bound.items() if each.has_stub])

    def without(self, lost: set[int], why: Why) -> Bindings:
        """These get no stub. An svc needs all its announcers, and they need one such svc."""
        bound = {
            at: each.unchecked(why) if at in lost and each.has_stub else each
            for at, each in self.bound.items()
            if not (at in lost and each.announces)
        }
        announcers = {}
        for at, calls in self.announcers.items():
            if bound[at].binding == Binding.CALLERS and calls <= bound.keys():
                announcers[at] = calls
            elif bound[at].binding == Binding.CALLERS:
                bound[at] = bound[at]._replace(binding=Binding.OPEN)
        needed = frozenset().union(*announcers.values())
        kept = {
            at: each
            for at, each in sorted(bound.items())
            if each.binding != Binding.ANNOUNCES or at in needed
        }
        return replace(self, bound=kept, announcers=announcers)

    def within(self, in_reach: Callable[[Ints], Bools]) -> Bindings:
        at = self.with_stubs
        far = at[~(in_reach(at) & in_reach(at + 2))]
        return self.without(set(far.tolist()), Why.OUT_OF_REACH) if len(far) else self

    def rows(self, binary: Binary) -> NDArray[np.void]:
        code, rows = binary.code, []
        for at, each in self.bound.items():
            word = code.words[at + (each.check == Check.AFTER)] if each.has_stub else 0
            for number in each.numbers or (NO_NUMBER,):
                rows.append((code.base + 4 * at, word, number, each.binding, each.check, each.why))
        return np.array(rows, STORED)


def bind(
    binary: Binary, facts: Facts, selection: Selection, options: Options, path: str | None
) -> Bindings:
    if (found := facts.syscalls) is None:
        return Bindings()
    excluded = _excluded(binary, facts, found.positions, options, path)
    unfit = _unfit_for_stubs(binary, facts, selection, found.positions)
    bound, announcers, states = dict[int, Bound](), {}, {}
    for at, numbers in found.numbers.items():
        if found.doubt[at] == Reason.DATA:
            continue
        if _RT_SIGRETURN in numbers or at in excluded:
            bound[at] = Bound(Binding.NONE, why=Why.EXCLUDED if at in excluded else Why.SIGRETURN)
        elif found.doubt[at] != Reason.NONE:  # With only a new immediate, a copy of it still runs.
            binding = Binding.NUMBER if len(numbers) == 1 else Binding.NONE
            bound[at] = Bound(binding, numbers * (len(numbers) == 1), why=Why.UNPROVEN_CODE)
        else:
            if state := _state(binary, facts, at):
                states[at] = state
            unwinds = at not in unfit and (not state or suits_detour(state[1]))
            bound[at] = _with_check(binary, found, at, unwinds)
        if bound[at].binding == Binding.CALLERS:
            calls = found.callers[at].announcers
            announcers[at] = frozenset(calls)
            for call, number in calls.items():
                bound[call] = Bound(Binding.ANNOUNCES, () if number is None else (number,))
    bound |= {at: Bound(Binding.CALLS_SYSCALL, (n,)) for at, n in found.through_plt.items()}

    lost = {
        at
        for at, each in bound.items()
        if each.announces and (at in excluded or found.doubt[at] != Reason.NONE)
    }
    lost |= {at for calls in announcers.values() for at in calls} - found.spare
    return Bindings(bound, announcers, states).without(lost, Why.NONE)


def _with_check(binary: Binary, found: Syscalls, at: int, unwinds: bool) -> Bound:
    numbers = found.numbers[at]
    binding = (
        Binding.NUMBER if numbers else Binding.CALLERS if at in found.callers else Binding.OPEN
    )
    stays = len(numbers) < 2 and at not in found.next_is_entered and _can_move(binary, at + 1)
    bound = Bound(binding, numbers, Check.AFTER if stays else Check.MOVED)
    if not unwinds:
        return bound.unchecked(Why.UNWINDING)
    if at in found.next_is_taken:  # As a jump's target, or as the end of a range with the svc.
        return bound.unchecked(Why.ADDRESS_TAKEN)
    return bound if at in found.spare else bound.unchecked(Why.NO_SPARE_REGISTERS)


def _unfit_for_stubs(binary: Binary, facts: Facts, selection: Selection, at: Ints) -> set[int]:
    """A stub's FDE has no landing pad, and can take only the kernel's signature off x30."""
    signed = facts.regions.with_fde(binary.fdes_that_are("signed")) & selection.left_alone
    unfit = (signed | facts.hidden_pads)[facts.regions.at(at)]
    return set(at[unfit | covered(*facts.padded, at) | covered(*facts.padded, at + 1)].tolist())


def _can_move(binary: Binary, position: int) -> bool:
    """It does the same in a stub, and leaves the unwind rules of the svc right."""
    word = binary.code.at(ints([position]))
    (reads,), (writes,) = decoder.registers(word)
    is_plain = decoder.flow(word)[0] == decoder.PLAIN and not decoder.is_adrp(word)[0]
    is_plain = is_plain and not reads & mask(X30) and not writes & mask(FP, X30, SP)
    return bool(is_plain or word[0] == opcodes.RET) and not binary.dynamic.has_text_relocations


def _state(binary: Binary, facts: Facts, at: int) -> tuple[Cie, State] | None:
    tables, fde = binary.tables, facts.regions.fde[facts.regions.at(ints([at]))[0]]
    if fde < 0:
        return None
    cie = tables.cies[tables.cie[fde]]
    rows = decode(tables.instructions[fde], cie.code_alignment_factor)
    return cie, state_at(cie, rows, binary.code.base + 4 * at - int(tables.start[fde]))


def _excluded(
    binary: Binary, facts: Facts, positions: Ints, options: Options, path: str | None
) -> set[int]:
    if not options.unprotect or not len(positions):
        return set()
    from ..scope import debugfile, named

    debug = debugfile.find(binary.image, path, options.debug_dirs)
    functions = named.functions(binary.image, binary.symbols, debug)
    out, kept = (
        facts.groups.holding(binary.code.positions_in(named.matching(functions, globs)))
        for globs in (options.unprotect, options.protect)
    )
    return set(positions[(out & ~kept)[facts.regions.at(positions)]].tolist())
