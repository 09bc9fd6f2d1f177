"""The row of the unwind table that holds at one instruction."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from . import program as cfa
from .encoding import Reader
from .tables import Cie


@dataclass
class State:
    cfa_register: int | None = None
    """None where an expression gives the CFA."""
    cfa_offset: int = 0
    cfa_expression: bytes = b""
    rules: dict[int, bytes] = field(default_factory=dict)
    """The instruction that last set each register's rule."""

    def copy(self) -> State:
        return State(self.cfa_register, self.cfa_offset, self.cfa_expression, dict(self.rules))

    @property
    def is_entry(self) -> bool:
        """As at a function's first instruction: nothing is pushed and nothing saved."""
        return self.cfa_register == cfa.SP and not self.cfa_offset and not self.rules


_MAX_DEPTH = 256


def state_at(cie: Cie, rows: Iterable[cfa.Row], offset: int) -> State:
    return _run(cie, rows, offset, _initial(cie))


@lru_cache(maxsize=64)
def _initial(cie: Cie) -> State:
    return _run(cie, cfa.decode(cie.initial_instructions, 1), 0, State())


def _run(cie: Cie, rows: Iterable[cfa.Row], offset: int, initial: State) -> State:
    state, stack = initial.copy(), list[State]()
    for location, instruction in rows:
        if location > offset:
            break
        opcode = instruction[0]
        if (register := cfa.column(instruction)) is not None:
            rule: bytes | None = instruction
            if opcode >= cfa.DW_CFA_restore or opcode == cfa.DW_CFA_restore_extended:
                rule = initial.rules.get(register)
            if rule is None or opcode == cfa.DW_CFA_same_value:
                state.rules.pop(register, None)
            elif register < 128:
                state.rules[register] = rule
        elif opcode == cfa.DW_CFA_remember_state and len(stack) < _MAX_DEPTH:
            stack.append(state.copy())
        elif opcode == cfa.DW_CFA_restore_state and stack:
            state = stack.pop()
        elif opcode == cfa.DW_CFA_def_cfa_expression:
            state.cfa_register, state.cfa_expression = None, instruction
        else:
            operands = Reader(instruction, at=1)
            if opcode in (cfa.DW_CFA_def_cfa, cfa.DW_CFA_def_cfa_sf, cfa.DW_CFA_def_cfa_register):
                state.cfa_register = operands.uleb()
            if opcode in (cfa.DW_CFA_def_cfa, cfa.DW_CFA_def_cfa_offset):
                state.cfa_offset = operands.uleb()
            elif opcode in (cfa.DW_CFA_def_cfa_sf, cfa.DW_CFA_def_cfa_offset_sf):
                state.cfa_offset = operands.sleb() * cie.data_alignment_factor
    return state
