"""Takes the masks out of an FDE, and puts back where the return address is signed.

Masking drops negate_ra_state, so that is worked out again from the sites and the rules for x30:

    paciasp                         signed from here
    stp  x29, x30, [sp, #-16]!      x30 in a slot: signed, also in a part that is entered from afar
    ...
    ldp  x29, x30, [sp], #16        x30 restored: still signed, if a check comes next
    autiasp                         unsigned from here

For GCC's and Clang's usual output the result is their own bytes. The recipes in hardened files
hold only what differs from it, so any change to the result needs a new version of the recipe.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter

from . import program as cfa
from .encoding import Reader, sleb, uleb
from .masking import (
    MASK,
    DW_OP_breg0,
    DW_OP_const1u,
    DW_OP_constu,
    DW_OP_deref,
    DW_OP_lit0,
    DW_OP_minus,
    DW_OP_plus_uconst,
)
from .state import state_at
from .tables import Cie

Mark = tuple[int, int, int]
"""A paciasp or autiasp: its offset in the FDE, whether it signs, and the bytes that slid."""

_OFFSET = itemgetter(0)
_NEGATE = bytes([cfa.DW_CFA_AARCH64_negate_ra_state])
_OTHER, _IN_SLOT, _IN_X30, _REMEMBER, _RECALL, _SIGN, _CHECK = range(7)


def _is_masked(instruction: bytes) -> bool:
    return instruction[0] == cfa.DW_CFA_val_expression and instruction.endswith(MASK)


@lru_cache(maxsize=256)
def plain_cie(cie: Cie) -> Cie:
    """Without its padding, nor the rule that `masking_cie` has added."""
    rules = [rule for _, rule in cfa.decode(cie.initial_instructions, 1) if not _is_masked(rule)]
    return cie._replace(initial_instructions=b"".join(rules))


def _offset_from_cfa(value: bytes) -> int | None:
    """The number in an expression that only adds a constant to the CFA."""
    reader = Reader(value + bytes(10))
    opcode = reader.byte()
    if opcode in (DW_OP_plus_uconst, DW_OP_constu):
        number = reader.uleb()
    elif opcode == DW_OP_const1u:
        number = reader.byte()
    elif DW_OP_lit0 <= opcode < DW_OP_lit0 + 32:
        number = opcode - DW_OP_lit0
    else:
        return None
    if opcode == DW_OP_plus_uconst:
        return number if reader.at == len(value) else None
    return -number if value[reader.at :] == bytes([DW_OP_minus]) else None


def _plain_rule(instruction: bytes, cie: Cie) -> bytes:
    reader = Reader(instruction, at=1)
    register = reader.uleb()
    value, is_short = reader.take(reader.uleb())[: -len(MASK)], register <= cfa.LOW_OPERAND
    if len(value) == 2 and DW_OP_breg0 <= value[0] < DW_OP_breg0 + 32 and not value[1]:
        if value[0] - DW_OP_breg0 != register:
            return bytes([cfa.DW_CFA_register]) + uleb(register) + uleb(value[0] - DW_OP_breg0)
        if register in state_at(cie, [], 0).rules:
            return bytes([cfa.DW_CFA_same_value, register])
        return bytes([cfa.DW_CFA_restore | register])
    offset = _offset_from_cfa(value[:-1]) if value.endswith(bytes([DW_OP_deref])) else None
    if offset is None or offset % cie.data_alignment_factor:
        return bytes([cfa.DW_CFA_val_expression]) + uleb(register) + uleb(len(value)) + value
    factored = offset // cie.data_alignment_factor
    if is_short and factored >= 0:
        return bytes([cfa.DW_CFA_offset | register]) + uleb(factored)
    return bytes([cfa.DW_CFA_offset_extended_sf]) + uleb(register) + sleb(factored)


class Unmasker(dict[bytes, tuple[bytes, int]]):
    """Undoes `Masker` under one plain CIE. As a dict: an instruction's old form, and its role."""

    def __init__(self, cie: Cie) -> None:
        self.cie = cie

    def __missing__(self, instruction: bytes) -> tuple[bytes, int]:
        plain = _plain_rule(instruction, self.cie) if _is_masked(instruction) else instruction
        opcode, role = plain[0], _OTHER
        if opcode in (cfa.DW_CFA_remember_state, cfa.DW_CFA_restore_state):
            role = _REMEMBER if opcode == cfa.DW_CFA_remember_state else _RECALL
        elif cfa.column(plain) == self.cie.return_address_register:
            restores = (cfa.DW_CFA_restore_extended, cfa.DW_CFA_same_value)
            if opcode >= cfa.DW_CFA_restore or opcode in restores:
                role = _IN_X30
            elif opcode != cfa.DW_CFA_undefined:
                role = _IN_SLOT
        self[instruction] = plain, role
        return plain, role

    def rewrite(self, program: bytes, marks: Iterable[Mark], signs: bool) -> bytes:
        """Without `signs`, the function's signing was added, and its FDE never told of any."""
        factor = self.cie.code_alignment_factor
        locations, instructions = cfa.decode_columns(program, factor)
        sites = []
        for offset, is_signing, slid in marks:
            sites.append((offset + 4, b"", _SIGN if is_signing else _CHECK))
            low, step = (offset, 4) if is_signing else (offset - slid + 4, -4)
            for index in range(bisect_right(locations, low), bisect_right(locations, low + slid)):
                locations[index] += step
        rows = [(at, *self[each]) for at, each in zip(locations, instructions, strict=True)]
        if not signs:
            return cfa.encode((row[:2] for row in rows), factor)
        return cfa.encode(_with_signing(sorted(sites + rows, key=_OFFSET)), factor)


def _with_signing(events: list[tuple[int, bytes, int]]) -> list[cfa.Row]:
    """A site's negate_ra_state comes before the other rows at its offset, and any other after."""
    rows: list[cfa.Row] = []
    late: list[int] = []
    signed, in_slot, remembered = False, False, list[tuple[bool, bool]]()
    restored_at: int | None = None  # x30 is back in its register, and may or may not be signed.
    restores = {at for at, _, role in events if role == _IN_X30}
    for at, instruction, role in events:
        if role == _IN_X30:
            in_slot = False
            restored_at = at if signed and restored_at is None else restored_at
        elif role:
            if restored_at is not None and role != _CHECK:
                late.append(restored_at)
                signed = False
            restored_at = None
            if role == _REMEMBER:
                remembered.append((signed, in_slot))
            elif role == _RECALL:
                signed, in_slot = remembered.pop() if remembered else (signed, in_slot)
            elif role == _IN_SLOT:
                late += [at] * (not signed)
                signed = in_slot = True
            elif not in_slot or at in restores:
                late += [at - 4] * (signed == (role == _SIGN))  # Another path leads to this site.
                instruction, signed = _NEGATE, role == _SIGN
            # Else the epilogue is not described, as by Clang 14, and the rules hold beyond it.
        rows.append((at, instruction))
    late += [] if restored_at is None else [restored_at]
    if late:
        rows += ((at, _NEGATE) for at in late)
        rows.sort(key=_OFFSET)
    return rows
