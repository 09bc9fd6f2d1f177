"""The detour: one b to a stub that works in registers, and branches back.

Where a ret follows an autiasp the stub returns instead, so that a function needs only one. A stub
has the unwind rules of its site; site_rules.py looks after that. In cached mode a stub is lean if
it can be: it saves nothing, and works in x16 and x17.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...aarch64 import opcodes
from ...arrays import Bools, Bytes, Ints, marked
from ...coverage import Form, Kind, Reason
from ...options import Mode
from ..plan import Plan, Subject
from .interface import Addresses, Demand, Edit, branches

FORM = Form.DETOUR


class _Roles(NamedTuple):
    own: Mapping[int, str]
    """By the site's instruction."""
    returning: str
    shared_returning: str


_SAVING = _Roles(
    {
        opcodes.PACIASP: "sign_detour",
        opcodes.AUTIASP: "auth_detour",
        opcodes.XPACLRI: "strip_detour",
        opcodes.AUTIA1716: "strip_x17_detour",
    },
    *("auth_return", "auth_shared_return"),
)
_LEAN = _Roles(
    {opcodes.PACIASP: "sign_lean", opcodes.AUTIASP: "auth_lean"},
    *("auth_lean_return", "auth_lean_shared_return"),
)


def suits(subject: Subject) -> Bools:
    """A strip needs one if it may meet the CPU's own signature, which a mask would not remove."""
    selection, options = subject.selection, subject.options
    has_stubs = options.mode != Mode.SVC or options.runs_anywhere
    return np.where(selection.kind == Kind.STRIP, ~selection.sees_own_address, has_stubs)


def obstacles(subject: Subject) -> Bytes:
    borrowed = subject.facts.sites.sp_borrowed & pushes(subject)
    return np.where(borrowed, Reason.BORROWED_SP, Reason.NONE).astype(np.uint8)


def pushes(subject: Subject) -> Bools:
    """For each site, whether its stub would save registers on the stack."""
    found: Bools = (subject.facts.sites.word != opcodes.XPACLRI) & ~subject.selection.walks
    return found


def make_lean(plan: Plan, framed: Ints) -> Plan:
    """Lean stubs share the code for a miss, and so must all unwind as a function's entry does."""
    if plan.subject.options.mode != Mode.CACHED:
        return plan
    wanted, reason = (plan.form == FORM) & plan.requests, plan.reason.copy()
    reason[wanted & marked(len(reason), framed) & plan.own_stub] = Reason.FRAMED
    reason[wanted & ~plan.sites.spare] = Reason.NO_SPARE_REGISTERS
    return replace(plan, reason=reason, lean=wanted & (reason == Reason.NONE))


def stubs(plan: Plan) -> Iterator[Demand]:
    ours = (plan.form == FORM) & ~plan.sites.added
    for roles, lean in ((_LEAN, True), (_SAVING, False)):
        yield from _stubs(plan, np.flatnonzero(ours & (plan.lean == lean)), roles)


def _stubs(plan: Plan, at: Ints, roles: _Roles) -> Iterator[Demand]:
    address, returns = plan.subject.binary.code.address, plan.subject.returns[at]
    back = address(np.where(plan.hop_back[at] >= 0, plan.hop_back[at], plan.sites.position[at] + 1))
    trace = address(plan.trace[at])
    shared = returns & ((plan.hop_out[at] >= 0) | plan.shares_returns)
    yield Demand.shared(roles.shared_returning, at[shared], plan.stub_key[at[shared]])
    for word, role in roles.own.items():
        chosen = ~returns & (plan.sites.word[at] == word)
        yield Demand.each(role, at[chosen], back=back[chosen], trace=trace[chosen])
    chosen = returns & ~shared
    yield Demand.shared(roles.returning, at[chosen], trace[chosen], trace=trace[chosen])


def edits(plan: Plan, addresses: Addresses) -> Iterator[Edit]:
    at, code = np.flatnonzero(plan.form == FORM), plan.subject.binary.code
    yield branches(code, opcodes.B, plan.sites.position[at], addresses.target[at])
