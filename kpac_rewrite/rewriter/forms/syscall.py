"""Bound system calls. The immediate tells the kernel which call may be made.

    svc #0          svc #code                    svc #0          b stub      svc #code
    cmn x0, #4095   b stub      check x16        bl  error       bl error    check x16
                                cmn x0, #4095                                b back
                                b back

The first keeps the svc where cancellation, debuggers and profilers expect it. An svc with a few
numbers moves, to a chain of stubs with one number each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...aarch64 import decoder, opcodes
from ...arrays import ints
from ...stubs.templates import template
from ...syscalls import Binding, Check, Syscall
from ..bindings import Bound
from ..plan import Plan
from .interface import Addresses, Demand, Edit, branches

AFTER, MOVED, CHOICE, STRICT_ENTRY = "bound_after", "bound_moved", "bound_choice", "strict_entry"

# From the kernel's kpac_abi.h.
_BASE, _UNPROVED = 0xD000, 0x4E00
_ROWS = (0x3201, 0x2602, 0x5404, 0x1608, 0x6410, 0x6220, 0x7040, 0x3480, 0x5300)
_ANY_NUMBER = {Binding.OPEN: 400, Binding.CALLERS: 401}


class _Stub(NamedTuple):
    position: int
    holes: dict[str, int]


def immediate(number: int, proved: bool) -> int:
    code = _BASE ^ _UNPROVED * (not proved)
    for bit, row in enumerate(_ROWS):
        code ^= row * (number >> bit & 1)
    return code


def stub_size(site: Syscall, anywhere: bool) -> int:
    """In bytes, for an svc that has a check."""
    if len(site.numbers) > 1:
        return len(site.numbers) * template(CHOICE, anywhere=anywhere).size
    return template(AFTER if site.check == Check.AFTER else MOVED, anywhere=anywhere).size


def _svc(bound: Bound, number: int | None = None) -> int:
    if number is None:
        number = _ANY_NUMBER.get(bound.binding) or bound.numbers[0]
    return opcodes.SYSTEM_CALL | immediate(number, bound.check != Check.NONE) << 5


def _stubs(plan: Plan) -> dict[str, list[_Stub]]:
    code, found = plan.subject.binary.code, defaultdict[str, list[_Stub]](list)
    for at, each in plan.bindings.bound.items():
        address = code.base + 4 * at
        if each.announces:
            distance = int(decoder.displacement(code.words[at : at + 1], decoder.CALL)[0])
            role = "announce" if each.binding == Binding.ANNOUNCES else "announce_to_syscall"
            holes = {"back": address + 4 * distance, "number": sum(each.numbers)}
            found[role if each.numbers else "announce_nothing"].append(_Stub(at, holes))
        elif each.check == Check.AFTER:
            holes = {"back": address + 8, "displaced": code.words.item(at + 1)}
            found[AFTER].append(_Stub(at, holes))
        elif len(each.numbers) > 1:
            size = template(CHOICE, anywhere=plan.subject.options.runs_anywhere).size
            for index, number in enumerate(each.numbers, 1):
                # The last one is taken whatever x8 holds, for the kernel to refuse.
                skip = size - 4 if index < len(each.numbers) else 4
                holes = {"back": address + 4, "displaced": _svc(each, number), "number": number}
                found[CHOICE].append(_Stub(at, holes | {"skip": skip}))
        elif each.check == Check.MOVED:
            found[MOVED].append(_Stub(at, {"back": address + 4, "displaced": _svc(each)}))
    return found


def stubs(plan: Plan) -> Iterator[Demand]:
    for role, wanted in _stubs(plan).items():
        holes = {name: ints([each.holes[name] for each in wanted]) for name in wanted[0].holes}
        origins = None if role.startswith("announce") else ints([s.position for s in wanted])
        yield Demand(role, len(wanted), holes, ints(), ints(), mid_function=origins)
    start = np.full(int(plan.is_strict), plan.subject.binary.image.header.e_entry)
    yield Demand(STRICT_ENTRY, len(start), {"start": start}, ints(), ints())


def edits(plan: Plan, addresses: Addresses) -> Iterator[Edit]:
    code, bound = plan.subject.binary.code, plan.bindings.bound
    stay = {
        at: _svc(each)
        for at, each in bound.items()
        if each.binding < Binding.NONE and each.check != Check.MOVED
    }
    yield Edit(ints(list(stay)), np.array(list(stay.values()), np.uint32))
    for role, wanted in _stubs(plan).items():
        at, first = np.unique(ints([each.position for each in wanted]), return_index=True)
        targets, links = addresses.by_role[role][first], code.at(at) & 0xFC000000 == opcodes.BL
        at += role == AFTER
        yield branches(code, opcodes.BL, at[links], targets[links])
        yield branches(code, opcodes.B, at[~links], targets[~links])
