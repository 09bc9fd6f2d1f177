"""What the unwind rules at a site mean for its detour.

A detour is reached by a plain branch, so it is no frame of its own: its rules are those of its
site, plus what it pushes. Nearly every site is in the state of a function's entry, and their stubs
share rules. autiasp sees the SP that paciasp saw, so it takes the state at the paciasp before it:
older compilers leave their epilogues undescribed. For that reason too, a failed check unwinds as
if at that paciasp. Without one, it unwinds as the instruction after the check does.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..aarch64 import opcodes
from ..arrays import Ints, distinct, ints, joined, member
from ..coverage import Kind, Reason
from ..unwind import program
from ..unwind.masking import suits_detour
from ..unwind.state import State, state_at
from ..unwind.tables import Cie
from .forms.added import needs_saving_stub
from .forms.detour import make_lean, pushes
from .plan import Plan

_ALSO_USED = {opcodes.AUTIA1716: (15,)}

Framed = dict[int, tuple[Cie, State]]
"""The state at each site that is not in that of a function's entry."""


def fit_to_rules(plan: Plan) -> tuple[Plan, Framed]:
    """A site whose rules no stub can keep does without one."""
    binary, regions = plan.subject.binary, plan.subject.facts.regions
    sites, old, prologue = plan.sites, binary.tables, _prologues(plan)
    chosen = np.flatnonzero(plan.branches_to_stub & ~sites.added)
    position = np.where(plan.kind[chosen] == Kind.AUTH, prologue[chosen], sites.position[chosen])
    described = (position >= 0) & regions.has_fde[sites.region[chosen]]
    chosen, position = chosen[described], position[described]

    places = distinct(position)
    fde = regions.fde[regions.at(places)]
    columns = (places, fde, old.cie[fde], binary.code.address(places) - old.start[fde])
    states: Framed = {}
    for place, index, cie, offset in zip(*(column.tolist() for column in columns), strict=True):
        if state := _state(old.cies[cie], old.instructions[index], offset):
            states[place] = old.cies[cie], state
    found = member(ints(list(states)), position)
    pairs = zip(chosen[found].tolist(), position[found].tolist(), strict=True)
    framed = {site: states[place] for site, place in pairs}

    unsuited = ints(
        [
            site
            for site, (_, state) in framed.items()
            if not suits_detour(state, _ALSO_USED.get(sites.word[site], ()))
        ]
    )
    unsuited = unsuited[(plan.own_stub & pushes(plan.subject))[unsuited]]
    plan = plan.without_stubs(unsuited, Reason.UNWIND_REGISTER)
    plan = make_lean(plan, joined(list(framed), needs_saving_stub(plan)))
    prologue[chosen[found & plan.subject.returns[chosen]]] = -1
    return replace(plan, trace=np.where(prologue >= 0, prologue, sites.position + 1)), framed


def _prologues(plan: Plan) -> Ints:
    """For each check: the signing site before it in its region if that has the same SP, or -1."""
    sites = plan.sites
    signing = (plan.kind == Kind.SIGN) | (plan.kind == Kind.SAVE)
    last = np.maximum.accumulate(np.where(signing, np.arange(len(signing)), 0))
    same = signing[last] & (sites.region[last] == sites.region)
    same &= (sites.frame[last] == 0) & (sites.frame == 0)
    return np.where(same, sites.position[last], -1)


def _state(cie: Cie, body: bytes, offset: int) -> State | None:
    """The state at an offset into an FDE, or None where it is that of a function's entry."""
    usual = cie.initial_instructions.rstrip(b"\0") == program.ENTRY_RULES.rstrip(b"\0")
    advance = body[0] - program.DW_CFA_advance_loc if body else -1
    before_any_rule = (
        0 <= advance <= program.LOW_OPERAND and advance * cie.code_alignment_factor > offset
    )
    if usual and before_any_rule:
        return None
    state = state_at(cie, program.decode(body, cie.code_alignment_factor), offset)
    return None if state.is_entry else state
