"""Where a hardened file checks that the kernel is patched.

A program checks at its entry point, and every stub checks before it traps. That leaves an svc in
place that runs before any entry point: in the loader, a constructor or an IFUNC resolver. Such
functions get a guard in front, where their first instruction can move.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...aarch64 import decoder, opcodes
from ...analysis.windows import extent, frame_use
from ...arrays import Bools, Ints, covered, distinct, ints, member, one_of
from ...coverage import Form, Kind
from ...elf import dynamic as dt
from ...elf.image import MAX_ADDRESS
from ..plan import Plan
from . import svc
from .hop import in_reach
from .interface import Addresses, Demand, Edit, branches

ENTRY, GUARD = "entry", "guard"
"""The roles of its templates."""


def most_guards(plan: Plan) -> int:
    """How many the plan would want if all its requests came to be traps."""
    return len(distinct(*_early_code(plan, plan.requests)))


def add_guards(plan: Plan, block: range) -> Plan:
    """``block`` is where the stubs will be."""
    if plan.subject.options.runs_anywhere or not plan.requests.any():
        return plan
    binary, sites, traps = plan.subject.binary, plan.sites, plan.form == Form.SVC
    code, (needed, constructors) = binary.code, _early_code(plan, traps)
    guards = distinct(needed, constructors)
    # A function that begins with a save has a stub there already, and that checks the kernel.
    saves = guards[member(sites.position[sites.added & plan.requests], guards)]
    words = code.at(guards)
    seen = frame_use(words)
    movable = seen.movable & (seen.sp_change == 0) & ~decoder.is_adrp(words)
    movable &= ~decoder.is_multiply_accumulate(words)
    movable &= not binary.dynamic.has_text_relocations
    movable |= one_of(words, (opcodes.NOP, opcodes.BTI_C, opcodes.BTI_JC))
    movable |= member(sites.position[traps], guards)
    slid = plan.form == Form.CALL
    first, last = extent(sites.position[slid], plan.kind[slid] == Kind.SIGN, plan.window[slid])
    movable &= ~covered(first, last + 1, guards) & in_reach(code.address(guards), block)
    movable &= ~plan.subject.selection.frozen[plan.subject.facts.regions.at(guards)]
    guards = guards[movable]
    entry = (binary.image.header.e_entry % MAX_ADDRESS - code.base) // 4
    is_program = binary.is_program
    checks_entry = is_program and entry not in guards and not plan.is_strict
    checked = distinct(guards, saves)
    # One guarded constructor is enough, since they run one after the other.
    unguarded = not member(checked, needed[needed != entry] if is_program else needed).all()
    unguarded |= len(constructors) > 0 and not member(checked, constructors).any()
    return replace(plan, guards=guards, unguarded=unguarded, checks_entry=checks_entry)


def _early_code(plan: Plan, traps: Bools) -> tuple[Ints, Ints]:
    """The positions of the functions that each need a guard, and of a library's constructors."""
    binary, regions = plan.subject.binary, plan.subject.facts.regions
    code, dynamic = binary.code, binary.dynamic
    is_program = binary.is_program
    early, constructors, resolvers = list[int](), list[int](), ints()
    if binary.has_entry and not is_program and dt.DT_NEEDED not in dynamic.tags:
        # A loader, which needs its e_entry to tell when it is run by name.
        early.append(binary.image.header.e_entry)
    if is_program and binary.image.section(b".gnu_debugdata"):
        # elfutils shifts the symbols of MiniDebugInfo by as much as e_entry has changed.
        early.append(binary.image.header.e_entry)
    if traps.any() and not dynamic.is_static:
        early += dynamic.first_function(dt.DT_PREINIT_ARRAY, dt.DT_PREINIT_ARRAYSZ)
        if not is_program:
            constructors += dynamic.first_function(dt.DT_INIT_ARRAY, dt.DT_INIT_ARRAYSZ)
            constructors.append(dynamic.tags.get(dt.DT_INIT, 0) % MAX_ADDRESS)
        resolvers = code.positions_in(
            distinct(dynamic.addends(dt.R_AARCH64_IRELATIVE), binary.symbols.resolvers)
        )
        resolvers = resolvers[regions.holding(plan.sites.position[traps])[regions.at(resolvers)]]
    first, later = (code.positions_in(ints(list(filter(None, at)))) for at in (early, constructors))
    return distinct(first, resolvers), later


def stubs(plan: Plan) -> Iterator[Demand]:
    binary, guards = plan.subject.binary, plan.guards
    displaced = binary.code.at(guards)
    is_trap = member(plan.sites.position[plan.form == Form.SVC], guards)
    displaced[is_trap] = svc.traps(plan, plan.sites.position.searchsorted(guards[is_trap]))
    holes = {"back": binary.code.address(guards + 1), "displaced": ints(displaced)}
    yield Demand(GUARD, len(guards), holes, ints(), ints())
    start = np.full(int(plan.checks_entry), binary.image.header.e_entry % MAX_ADDRESS)
    yield Demand(ENTRY, len(start), {"start": start}, ints(), ints())


def edits(plan: Plan, addresses: Addresses) -> Iterator[Edit]:
    yield branches(plan.subject.binary.code, opcodes.B, plan.guards, addresses.by_role[GUARD])
