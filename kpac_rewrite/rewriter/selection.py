"""Decides which sites to patch. A group is protected or skipped as a whole."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..aarch64 import opcodes
from ..aarch64.memory import access
from ..analysis.binary import Binary
from ..analysis.facts import Facts
from ..analysis.prologues import left_out_marks
from ..analysis.runtimes import managed
from ..arrays import Bools, Bytes, ints, marked, one_of
from ..coverage import Kind, Notice, Reason
from ..options import Options, Scope

_KINDS = {
    opcodes.PACIASP: Kind.SIGN,
    opcodes.AUTIASP: Kind.AUTH,
    opcodes.XPACLRI: Kind.STRIP,
    opcodes.AUTIA1716: Kind.STRIP,  # Unwinders and stack walkers use it to get the plain address.
}
_ZERO_MODIFIER = (opcodes.PACIAZ, opcodes.AUTIAZ)


@dataclass(frozen=True)
class Selection:
    """The first three run parallel to ``Facts.sites``."""

    kind: Bytes
    skipped: Bytes
    """A Reason; NONE for the sites to patch."""
    sees_own_address: Bools
    """A strip of nothing but its function's return address, which the CPU does not sign."""
    left_alone: Bools
    """For each region: its group keeps whatever signing the CPU does."""
    notices: tuple[Notice, ...]


def select(
    binary: Binary, facts: Facts, options: Options, path: str | None, trapping: Bools
) -> Selection:
    sites, regions, groups = facts.sites, facts.regions, facts.groups
    word, region = sites.word, sites.region
    kind = np.full(len(word), Kind.OTHER, np.uint8)
    for opcode, value in _KINDS.items():
        kind[word == opcode] = value
    kind[sites.added] = np.where(access(word[sites.added]).load, Kind.RELOAD, Kind.SAVE)
    own = np.array([state.holds_own_address for state in facts.states])[sites.state]
    real, strips = sites.doubt != Reason.DATA, kind == Kind.STRIP
    unrelated = (opcodes.acts_on_x17(word) & ~strips) | sites.in_plt
    unrelated |= one_of(word, _ZERO_MODIFIER) & ~own & (sites.doubt == Reason.NONE)
    key_b = real & opcodes.uses_key_b(word)
    paired = real & ~strips & ~unrelated & ~key_b

    verdict, notices = _user_choice(binary, facts, paired, options, path)
    in_pairs = groups.any(marked(len(regions), region[paired]))
    unproved = in_pairs & (facts.fault != Reason.NONE)
    verdict[unproved] = facts.fault[unproved]
    added = groups.holding(sites.position[sites.added])
    for reason, flags in (
        (Reason.NEEDS_TRAP, trapping),
        (Reason.UNWIND_RULE, regions.with_fde(binary.fdes_that_are("opaque"))),
        (Reason.EH_RETURN, regions.with_fde(binary.fdes_that_are("eh_return"))),
        (Reason.UNSUPPORTED_FORM, marked(len(regions), region[paired & (kind == Kind.OTHER)])),
        (Reason.UNPROVEN_CODE, marked(len(regions), region[paired & (sites.doubt != Reason.NONE)])),
        (Reason.MANAGED_STACK, added & managed(binary, regions) if added.any() else added),
    ):
        verdict[groups.any(flags) & in_pairs] = reason
    left_alone = (verdict != Reason.NONE) | (groups.holding(sites.position[key_b]) & ~in_pairs)

    skipped = sites.doubt.copy()
    skipped[paired] = verdict[region[paired]]
    skipped[key_b] = Reason.KEY_B
    skipped[real & unrelated] = Reason.NOT_RETURN_ADDRESS
    own &= (word == opcodes.XPACLRI) & ~left_alone[region]
    # A file that signs nothing changes only if it may strip an address that another file signed.
    wanted = strips & (skipped == Reason.NONE)
    if not np.any(paired | key_b) and (binary.dynamic.is_static or own[wanted].all()):
        skipped[wanted] = Reason.NOTHING_SIGNED
    return Selection(kind, skipped, own, left_alone, notices)


def _user_choice(
    binary: Binary, facts: Facts, paired: Bools, options: Options, path: str | None
) -> tuple[Bytes, tuple[Notice, ...]]:
    """For each region, why a scope or a name leaves it out."""
    verdict = np.zeros(len(facts.regions), np.uint8)
    marks = left_out_marks(binary.code) if options.add_signing else ints()
    if not paired.any() or (options.scope == Scope.ALL and not (options.unprotect or len(marks))):
        return verdict, ()
    from .. import scope  # Which most runs need not load.

    chosen = np.flatnonzero(facts.groups.holding(facts.sites.position[paired]))
    verdict[chosen], notices = scope.select(binary, facts, chosen, marks, options, path)
    return verdict, notices
