"""Rewrites an FDE so that the unwinder sees a plain return address.

Unwinders strip a signature with autia1716, a NOP on these CPUs. So negate_ra_state and
set_ra_state go, and each rule for the return address becomes an expression that masks the
signature off. No signing state is tracked, since masking a plain address is harmless. The mask is
DW_OP_constu and DW_OP_and, because gdb gets shifts wrong.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import compress

from . import program as cfa
from .encoding import Reader, sleb, uleb
from .state import State, state_at
from .tables import Cie

ADDRESS_MASK = (1 << 48) - 1

DW_OP_deref, DW_OP_const1u, DW_OP_constu, DW_OP_and, DW_OP_minus = 0x06, 0x08, 0x10, 0x1A, 0x1C
DW_OP_plus_uconst, DW_OP_lit0, DW_OP_breg0, DW_OP_bregx = 0x23, 0x30, 0x70, 0x92

_DETOUR_REGISTERS = (16, 17, cfa.X30)
_LATEST_SAVE = 64  # Instructions of the unwind program, after the store.
_DEREF = bytes([DW_OP_deref])
MASK = bytes([DW_OP_constu]) + uleb(ADDRESS_MASK) + bytes([DW_OP_and])


Slide = tuple[int, int, int, int]
"""A call-form site, in bytes: its offset in the FDE; the window's length, which is negative
before an authenticating site; the slot; and the frame."""


def _masked(register: int, value: bytes) -> bytes:
    expression = value + MASK
    return bytes([cfa.DW_CFA_val_expression]) + uleb(register) + uleb(len(expression)) + expression


def _in_register(register: int) -> bytes:
    if register < 32:
        return bytes([DW_OP_breg0 + register, 0])
    return bytes([DW_OP_bregx]) + uleb(register) + b"\0"


def _cfa_plus(offset: int) -> bytes:
    """The CFA is already on the stack when a rule's expression starts."""
    if offset >= 0:
        return bytes([DW_OP_plus_uconst]) + uleb(offset)
    if offset > -32:
        return bytes([DW_OP_lit0 - offset, DW_OP_minus])
    if offset > -256:
        return bytes([DW_OP_const1u, -offset, DW_OP_minus])
    return bytes([DW_OP_constu]) + uleb(-offset) + bytes([DW_OP_minus])


def masked_slot(offset: int) -> bytes:
    """The rule for x30 in a slot at this offset from the CFA."""
    return _masked(cfa.X30, _cfa_plus(offset) + _DEREF)


def _masked_rule(instruction: bytes, register: int, data_factor: int) -> bytes:
    """The masking twin of any rule but DW_CFA_restore."""
    opcode, operands = instruction[0], Reader(instruction, at=1)
    if opcode < cfa.DW_CFA_offset:
        operands.uleb()
    if opcode == cfa.DW_CFA_undefined:
        return instruction
    if opcode == cfa.DW_CFA_same_value:
        return _masked(register, _in_register(register))
    if opcode == cfa.DW_CFA_register:
        return _masked(register, _in_register(operands.uleb()))
    if opcode in (cfa.DW_CFA_expression, cfa.DW_CFA_val_expression):
        value = operands.take(operands.uleb())
    elif opcode in (cfa.DW_CFA_offset_extended_sf, cfa.DW_CFA_val_offset_sf):
        value = _cfa_plus(operands.sleb() * data_factor)
    elif opcode == cfa.DW_CFA_GNU_negative_offset_extended:
        value = _cfa_plus(-operands.uleb() * data_factor)
    else:
        value = _cfa_plus(operands.uleb() * data_factor)
    is_value = cfa.DW_CFA_val_offset <= opcode <= cfa.DW_CFA_val_expression
    return _masked(register, value if is_value else value + _DEREF)


def _initial_rule(cie: Cie) -> bytes:
    register = cie.return_address_register
    same = bytes([cfa.DW_CFA_same_value, register])
    rule = state_at(cie, [], 0).rules.get(register, same)
    return _masked_rule(rule, register, cie.data_alignment_factor)


@lru_cache(maxsize=64)
def masking_cie(cie: Cie) -> Cie:
    """The same CIE, masking the return address from a function's first byte."""
    kept = [
        instruction
        for _, instruction in cfa.decode(cie.initial_instructions, 1)
        if instruction[0] not in cfa.SIGNING_OPCODES
    ]
    return cie._replace(initial_instructions=b"".join(kept) + _initial_rule(cie))


class Masker(dict[bytes, bytes]):
    """Rewrites the programs under one CIE. As a dict, it maps each instruction to its new form.

    Where every site has the call form, only the stack slot ever holds a signature, and
    ``in_register`` can be false. The rules for x30 in its register then stay as they are, which
    halves the growth of the tables.
    """

    def __init__(self, cie: Cie, in_register: bool) -> None:
        self.cie, self.in_register = cie, in_register
        self._saves: set[bytes] = set()

    def __missing__(self, instruction: bytes) -> bytes:
        opcode, register, new = instruction[0], self.cie.return_address_register, instruction
        if opcode in cfa.SIGNING_OPCODES:
            new = b""
        elif cfa.column(instruction) != register:
            pass
        elif opcode >= cfa.DW_CFA_restore or opcode == cfa.DW_CFA_restore_extended:
            if self.in_register:  # libgcc would restore "same value", not the CIE's rule.
                new = _initial_rule(self.cie)
        elif self.in_register or opcode != cfa.DW_CFA_same_value:
            new = _masked_rule(instruction, register, self.cie.data_alignment_factor)
            if opcode not in (cfa.DW_CFA_same_value, cfa.DW_CFA_undefined):
                self._saves.add(instruction)
        self[instruction] = new
        return new

    def rewrite(self, program: bytes, slides: Iterable[Slide]) -> bytes:
        factor = self.cie.code_alignment_factor
        locations, original = cfa.decode_columns(program, factor)
        instructions = list(map(self.__getitem__, original))
        moved, added = locations.copy(), list[tuple[int, list[cfa.Row]]]()
        for slide in slides:
            offset, length, _, _ = slide
            # A row follows the instruction before it, whose effect it describes.
            low, high = (offset, offset + length + 4) if length > 0 else (offset + length, offset)
            first, last = bisect_right(locations, low), bisect_right(locations, high)
            step = -4 if length > 0 else 4
            for index in range(first, last):
                moved[index] += step
            if (
                length > 0
                and self._saves.isdisjoint(original[first:last])
                and not self._saves.isdisjoint(original[last : last + _LATEST_SAVE])
            ):
                so_far = tuple(zip(locations[:last], original, strict=False))
                added.append((last, _early_save(self.cie, so_far, slide)))
        for index, rows in reversed(added):
            moved[index:index] = [location for location, _ in rows]
            instructions[index:index] = [instruction for _, instruction in rows]
        return cfa.encode(compress(zip(moved, instructions, strict=True), instructions), factor)


@lru_cache(maxsize=4096)
def _early_save(cie: Cie, rows: tuple[cfa.Row, ...], slide: Slide) -> list[cfa.Row]:
    """Clang describes the store of x30 late, but the new bl overwrites the register at once."""
    offset, length, slot, frame = slide
    before = state_at(cie, rows, offset)
    if before.cfa_register != cfa.SP or cfa.X30 in before.rules or before.cfa_offset < 0:
        return []
    call, height = offset + length, before.cfa_offset + frame
    added = [(call, masked_slot(slot - height))]
    after = state_at(cie, rows, call + 4)
    if after.cfa_register == cfa.SP and after.cfa_offset != height:
        added.append((call, bytes([cfa.DW_CFA_def_cfa_offset]) + uleb(height)))
    return added


def detour_rows(cie: Cie, state: State, stub: list[cfa.Row]) -> list[cfa.Row]:
    """The rows of one detour whose site already has a frame, under ``masking_cie(cie)``."""
    masker, register, offset = Masker(cie, True), state.cfa_register, state.cfa_offset
    if register is None:
        start = state.cfa_expression
    elif offset >= 0:
        start = bytes([cfa.DW_CFA_def_cfa]) + uleb(register) + uleb(offset)
    else:
        factored = sleb(offset // cie.data_alignment_factor)
        start = bytes([cfa.DW_CFA_def_cfa_sf]) + uleb(register) + factored
    rows = [(0, start), *((0, masker[rule]) for rule in state.rules.values())]
    for location, instruction in stub:
        if instruction[0] == cfa.DW_CFA_def_cfa_offset:
            if register != cfa.SP:
                continue
            pushed = Reader(instruction, at=1).uleb()
            instruction = instruction[:1] + uleb(max(offset + pushed, 0))
        elif cfa.column(instruction) in state.rules:
            continue
        rows.append((location, instruction))
    return rows


def suits_detour(state: State, also: tuple[int, ...] = ()) -> bool:
    """Whether ``detour_rows`` can carry these rules through a stub that moves SP and uses x16, x17
    and x30, and `also` these registers. Expressions are not parsed, so an operand that looks like
    such a register counts too.
    """
    used = (*_DETOUR_REGISTERS, *also)
    if state.cfa_register in used:
        return False
    expressions = [state.cfa_expression[2:]] if state.cfa_register is None else []
    for rule in state.rules.values():
        operands = Reader(rule, at=1)
        if rule[0] == cfa.DW_CFA_register:
            operands.uleb()
            if operands.uleb() in (*used, cfa.SP):
                return False
        elif rule[0] in (cfa.DW_CFA_expression, cfa.DW_CFA_val_expression):
            operands.uleb()
            expressions.append(operands.take(operands.uleb()))
    return not any(
        bytes([DW_OP_breg0 + register]) in code or bytes([DW_OP_bregx, register]) in code
        for code in expressions
        for register in (*used, cfa.SP)
    )
