"""Added signing: a detour that also runs the store or load of x30 whose place it takes.

    stp  x29, x30, [sp, #-32]!      b  save       sign x30; stp x29, x16, [sp, #-32]!; b back
    ...                             ...
    ldp  x29, x30, [sp], #32        b  reload     ldp x29, x30, [sp], #32; check x30; ret
    ret                             ret

Nothing slides, and x30 is never signed outside a stub. added_rules.py has the unwind rules.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ...aarch64 import opcodes
from ...aarch64.decoder import X16, X30
from ...aarch64.memory import access
from ...arrays import Bools, Bytes, Ints, Words, ints
from ...coverage import Form, Kind
from ..plan import Plan, Subject
from .interface import Addresses, Demand, Edit

FORM = Form.DETOUR

_PAGE = 4096  # What one add can reach.


def suits(subject: Subject) -> Bools:
    return subject.facts.sites.added


def obstacles(subject: Subject) -> Bytes:
    return np.zeros_like(subject.selection.kind)


def needs_saving_stub(plan: Plan) -> Ints:
    """The sites that move SP with a frame on either side. No lean stub is made for so few."""
    sites = plan.sites
    framed = np.flatnonzero(sites.added & (sites.frame > 0))
    return ints(framed[access(sites.word[framed]).writeback != 0])


def stubs(plan: Plan) -> Iterator[Demand]:
    sites, code = plan.sites, plan.subject.binary.code
    at = np.flatnonzero(sites.added & plan.requests)
    if not len(at):
        return
    saves, lean, frame = plan.kind[at] == Kind.SAVE, plan.lean[at], sites.frame[at]
    word = ints(np.where(saves & lean, _storing_x16(sites.word[at]), sites.word[at]))
    trace = code.address(plan.trace[at])
    holes = {
        "displaced": word,
        "back": code.address(sites.position[at] + 1),
        "trace": trace,
        "frame": frame % _PAGE,
        "pages": frame // _PAGE,
    }
    flat, small = lean & (frame == 0), lean & (frame > 0) & (frame < _PAGE)
    large = lean & (frame >= _PAGE)
    returns = ~saves & flat & (code.at(sites.position[at] + 1) == opcodes.RET)
    for role, chosen in (
        ("save_lean", saves & flat),
        ("reload_lean", ~saves & flat & ~returns),
        ("save_lean_small", saves & small),
        ("reload_lean_small", ~saves & small),
        ("save_lean_large", saves & large),
        ("reload_lean_large", ~saves & large),
        ("save_detour", saves & ~lean),
        ("reload_detour", ~saves & ~lean),
    ):
        own = {name: column[chosen] for name, column in holes.items()}
        yield Demand.each(role, at[chosen], **own)._replace(displaces=True)
    key = plan.trace[at[returns]] << 32 | word[returns]
    shared = {"displaced": word[returns], "trace": trace[returns]}
    yield Demand.shared("reload_lean_return", at[returns], key, **shared)._replace(displaces=True)


def edits(plan: Plan, addresses: Addresses) -> Iterable[Edit]:
    """Its sites are detours, and get their branches with the others."""
    return ()


def _storing_x16(words: Words) -> Words:
    """The same stores, of x16 in place of x30."""
    low = np.where(words & 31 == X30, 0, 10).astype(np.uint32)
    found: Words = words ^ np.uint32(X30 ^ X16) << low
    return found
