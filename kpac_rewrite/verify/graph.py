"""The control-flow graph that the proof of signing walks, with the rewrite undone.

Its nodes are chosen instructions, numbered in address order. An edge to any other address leads
to the next node after it. The sparse graph has only what branches or can change SP, x29 or x30,
which is about a quarter of the code; a dense one has every instruction of a few functions.
"""

from __future__ import annotations

import re
from enum import IntEnum
from itertools import takewhile

import numpy as np

from ..arrays import Bools, Ints, Words, count_between, distinct, joined, member, spans
from ..coverage import Form, Kind, Reason
from . import disassembly as asm
from .functions import Functions
from .record import Sites
from .text import Text

NOWHERE = -1
"""For `following` and `target`. A target below this stands for a list of guesses."""
ENTERS = 128
"""Added to the role of a function's first instruction."""

_TABLE_SUM_DISTANCE = 6
_SKIP_PROBES = 0x540000AB  # b.lt .+20
_MOV_X0_X30, _MOV_X30_X0 = 0xAA1E03E0, 0xAA0003FE
_ADD_X16_X16 = 0x91000210 & 0xFFC003FF


class Role(IntEnum):
    NONE = 0  # It only branches.
    STEP = 1
    SIGN = 2
    SIGN_LEFT_ALONE = 3
    CHECK = 4
    CHECK_LEFT_ALONE = 5
    STRIP = 6
    MASK = 7  # An xpaclri that only masks, although a stub was within reach.
    OTHER_PAC = 8  # Key B or a zero modifier, on x30.
    RETURN = 9
    JUMP = 10  # Through a register: a tail call, or a computed goto.
    TABLE_JUMP = 11  # Through a register that holds a sum.
    TRAP = 12
    SAVE = 13  # With added signing.
    RELOAD = 14
    IF_EQUAL = 15
    IF_UNEQUAL = 16


def changes_frame(words: Words) -> Bools:
    """At least all that may write SP, x29 or x30, or store one of the last two."""
    found = _names_x29_or_x30(words, 0)
    memory = asm.is_load_or_store(words)
    may_write_sp = (words >> 29 & 1 == 0) | (words >> 23 & 0xFF == 0b01100100)  # Or orr.
    found |= ~memory & may_write_sp & (words & 31 == 31)
    is_pair = words >> 27 & 7 == 0b101
    found |= memory & (words >> 28 & 1 == 0) & _names_x29_or_x30(words, 10)
    # These forms write neither their base nor the register in bits 16 to 20.
    is_simple = (words >> 24 & 0x3B == 0x39) | (is_pair & (words >> 23 & 1 == 0))
    is_simple |= (words & 0x3B200C00 == 0x38000000) | (words & 0x3B200C00 == 0x38200800)
    found |= memory & ~is_simple & ((words >> 5 & 31 >= 29) | _names_x29_or_x30(words, 16))
    return found


def _is_node(words: Words) -> Bools:
    is_control = (words >> 26 & 7 == 0b101) & ~asm.is_system(words)
    found: Bools = is_control | asm.is_hint_pac(words) | asm.is_unallocated(words)
    found |= changes_frame(words) & (words >> 12 != asm.NOP >> 12)
    return found


def _names_x29_or_x30(words: Words, low: int) -> Bools:
    register = words >> low & 31
    found: Bools = (register == 29) | (register == 30)
    return found


def _probes_a_scalable_frame(text: Text, at: Ints) -> Bools:
    """Which branches begin GCC's loop below. It leaves SP - xN as it is, so it can be left out.

    1:  cmp xN, #K;  b.lt 2f;  sub sp, sp, #K;  str xzr, [sp];  sub xN, xN, #K;  b 1b
    2:  sub sp, sp, xN
    """
    compare = text.at(at - 4)
    amount, register = compare & 0x7FFC00, compare >> 5 & 31
    loop = (
        0xF100001F | amount | register << 5,
        _SKIP_PROBES,
        0xD10003FF | amount,
        0xF90003FF,
        0xD1000000 | amount | register << 5 | register,
        0x17FFFFFB,
        0xCB2063FF | register << 16,
    )
    found: Bools = np.all([text.at(at + 4 * n) == word for n, word in enumerate(loop, -1)], axis=0)
    return found


class Graph:
    """`role`, `word`, `following` and `target` are indexed by node, quickly, from plain Python."""

    def __init__(
        self, text: Text, functions: Functions, sites: Sites, at: Ints, is_dense: bool
    ) -> None:
        self._text, self._functions, self._sites = text, functions, sites
        self.at, self.is_dense = at, is_dense
        words = text.at(at)
        is_call = asm.is_bl(words) | asm.is_register_call(words)
        roles = self._roles(words, is_call)
        self.following = self._following(words, is_call).data
        self.target = self._targets(words, is_call, roles).data
        harmless = self._keep_x30_in_a_result(words) if is_dense else []
        words[is_call], words[harmless] = asm.BL, asm.NOP
        roles[self.nodes(functions.entries[member(at, functions.entries)])] += ENTERS
        self.role, self.word = roles.data, words.data

    @classmethod
    def sparse(cls, text: Text, functions: Functions, sites: Sites) -> Graph:
        return cls(text, functions, sites, distinct(text.where(_is_node), functions.entries), False)

    def dense(self, nodes: Ints) -> Graph:
        """Every instruction of the paths that pass only through these nodes."""
        last = self.at[nodes] >> 2
        first = np.where(nodes > 0, self.at[nodes - 1] + 4, self._text.base) >> 2
        section = self._text.starts.searchsorted(4 * last, "right") - 1
        first = np.maximum(first, self._text.starts[section] >> 2)
        return Graph(
            self._text, self._functions, self._sites, 4 * spans(first, last + 1 - first), True
        )

    def nodes(self, addresses: Ints) -> Ints:
        found = self.at.searchsorted(addresses)
        exists = member(self.at, addresses) if self.is_dense else found < len(self.at)
        return np.where(exists & self._text.holds(addresses), found, NOWHERE)

    def guesses(self, target: int) -> list[int]:
        """The nodes that a target below NOWHERE stands for."""
        part, is_call = divmod(NOWHERE - 1 - target, 2)
        functions = self._functions
        if is_call:
            first, end = functions.throwing_parts.searchsorted((part, part + 1))
            places = functions.landing_pads[first:end]
        else:
            bounds = joined(functions.parts[part : part + 2], [1 << 62])
            first, end = functions.heads.searchsorted(bounds[:2])
            places = functions.heads[first:end]
        nodes: list[int] = self.nodes(places).tolist()
        return nodes

    def _keep_x30_in_a_result(self, words: Words) -> list[int]:
        """The calls in `mov x1, x30; bl f; mov x30, x1`, where f is straight and never names x1."""
        text, calls = self._text, np.flatnonzero(asm.is_bl(words))
        at = self.at[calls]
        register, callee = text.at(at - 4) & 1, asm.targets(words[calls], at)
        fits = text.at(at - 4) == _MOV_X0_X30 | register
        fits &= text.at(at + 4) == _MOV_X30_X0 | register << 16
        fits &= member(self._functions.straight, callee)
        found = []
        for index in np.flatnonzero(fits).tolist():
            body = takewhile(asm.RET.__ne__, map(int, text.words[callee[index] - text.base >> 2 :]))
            if not any(re.search(rf"\b[xw]{register[index]}\b", str(asm.decode(w))) for w in body):
                found.append(int(calls[index]))
        return found

    def _roles(self, words: Words, is_call: Bools) -> np.ndarray:
        roles = np.full(len(words), Role.STEP, np.uint8)
        roles[(words >> 26 & 7 == 0b101) & ~asm.is_system(words) & ~is_call] = Role.NONE
        roles[asm.is_unallocated(words) | (words >> 12 == asm.NOP >> 12)] = Role.NONE
        if self.is_dense:
            roles[words & 0xFF00001F == 0x54000000] = Role.IF_EQUAL
            roles[words & 0xFF00001F == 0x54000001] = Role.IF_UNEQUAL
        roles[asm.is_trap(words)] = Role.TRAP
        roles[asm.is_register_branch(words) & ~is_call] = Role.RETURN
        roles[asm.is_hint_pac(words)] = Role.STEP
        roles[words & 0xFFFFFF1F == 0xD503231F] = Role.OTHER_PAC
        roles[words == asm.PACIASP] = Role.SIGN_LEFT_ALONE
        roles[words == asm.AUTIASP] = Role.CHECK_LEFT_ALONE
        roles[words == asm.XPACLRI] = Role.STRIP
        sites = self._sites
        masks = (sites.form == Form.MASK) & (sites.reason == Reason.NONE)
        for chosen, role in (
            (sites.protected & sites.signing, Role.SIGN),
            (sites.protected & (sites.kind == Kind.AUTH), Role.CHECK),
            (sites.protected & (sites.kind == Kind.SAVE), Role.SAVE),
            (sites.protected & (sites.kind == Kind.RELOAD), Role.RELOAD),
            (masks & (sites.word == asm.XPACLRI), Role.MASK),
        ):
            at = sites.address[chosen]
            roles[self.nodes(at[member(self.at, at)])] = role

        jumps = np.flatnonzero(asm.is_register_jump(words))
        register, is_sum = words[jumps] >> 5 & 31, np.zeros(len(jumps), bool)
        for distance in range(_TABLE_SUM_DISTANCE, 0, -1):
            earlier = self._text.at(self.at[jumps] - 4 * distance)
            adds = np.isin(earlier >> 24, (0x8B, 0xCB, 0x91))
            is_sum = np.where(earlier & 31 == register, adds, is_sum)
        roles[jumps] = np.where(is_sum, Role.TABLE_JUMP, Role.JUMP)
        return roles

    def _following(self, words: Words, is_call: Bools) -> np.ndarray:
        at, functions = self.at, self._functions
        stops = asm.is_b(words) | (asm.is_register_branch(words) & ~is_call)
        stops |= asm.is_unallocated(words)
        calls = np.flatnonzero(is_call)
        after = at.take(calls + 1, mode="clip")
        stops[calls] = count_between(functions.limits, at[calls] + 4, after) > 0
        # A debugger's breakpoint goes on, which shows in code that nothing else leads to.
        traps = np.flatnonzero(asm.is_trap(words))
        stops[traps] = ~member(functions.heads, at[traps] + 4)
        skips = np.flatnonzero(words == _SKIP_PROBES)
        stops[skips] = _probes_a_scalable_frame(self._text, at[skips])
        stops[-1:] = True
        if self.is_dense:
            stops[:-1] |= np.diff(at) > 4
        following = np.arange(1, len(at) + 1, dtype=np.int32)
        following[stops] = NOWHERE
        return following

    def _targets(self, words: Words, is_call: Bools, roles: np.ndarray) -> np.ndarray:
        at, functions = self.at, self._functions
        target = np.full(len(at), NOWHERE, np.int32)
        direct = asm.is_b(words) | asm.is_conditional(words)
        target[direct] = self.nodes(asm.targets(words[direct], at[direct]))
        jumps = np.flatnonzero((roles == Role.JUMP) | (roles == Role.TABLE_JUMP))
        in_plt = self._text.at(at[jumps] - 4) & 0xFFC003FF == _ADD_X16_X16
        in_plt &= words[jumps] >> 5 & 31 == 17
        calls = np.flatnonzero(is_call)
        callees = np.where(asm.is_bl(words[calls]), asm.targets(words[calls], at[calls]), NOWHERE)
        for code, nodes, parts in (
            (0, jumps[~in_plt], functions.part(functions.heads)),
            (1, calls[~member(functions.straight, callees)], functions.throwing_parts),
        ):
            part = functions.part(at[nodes])
            has_places = member(parts, part)
            target[nodes[has_places]] = NOWHERE - 1 - (2 * part[has_places] + code)
        return target
