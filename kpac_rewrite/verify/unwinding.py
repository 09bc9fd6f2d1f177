"""The unwind tables of patched functions: an unwinder must never see a signature."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..arrays import Ints, distinct, joined, member
from ..coverage import Form
from . import cfi
from .cfi import CFA, ENTRY, SP, UNDEFINED, X30, Program, Row, Rule, Table
from .flow import Flow
from .frames import Frames
from .problems import Damage, Problems
from .record import Sites

Fault = tuple[int, str] | None
"""An offset into the function, and what is wrong there."""


class Site(NamedTuple):
    offset: int
    window: int
    """In bytes: positive after a signing site, negative before an authenticating one, or zero."""
    slot: int
    modifier: int
    is_added: bool


def check_index(frames: Frames, problems: Problems) -> None:
    """The loader's unwinder goes by .eh_frame_hdr, a debugger by the section. They must agree."""
    if frames.index is None:
        problems.add(frames.section.start, "the unwind tables have no search table")
        return
    if frames.named_by_header != frames.section.start:
        problems.add(frames.header.start, ".eh_frame_hdr points at another .eh_frame")
    functions = [function for function, _ in frames.index]
    if functions != sorted(functions):
        problems.add(frames.header.start, "the search table of .eh_frame_hdr is out of order")
    differences = set(frames.index) ^ {(fde.start, fde.address) for fde in frames.fdes}
    for function in sorted({function for function, _ in differences}):
        problems.add(function, "the search table and .eh_frame disagree about this function")


def sites_by_fde(
    frames: Frames, sites: Sites, slot: Ints, modifier: Ints
) -> dict[int, tuple[Site, ...]]:
    owner = frames.owner(sites.address)
    chosen = sites.protected & (owner >= 0)
    owner = owner[chosen]
    window = np.where(sites.signing, 4, -4) * sites.window * (sites.form == Form.CALL)
    columns: tuple[np.ndarray, ...] = (
        sites.address[chosen] - frames.starts[owner],
        window[chosen],
        slot[chosen],
    )
    columns += (modifier[chosen], sites.added[chosen])
    rows = list(map(Site, *(column.tolist() for column in columns)))
    owners = distinct(owner)
    bounds = (owner.searchsorted(edge).tolist() for edge in (owners, owners + 1))
    return {fde: tuple(rows[a:b]) for fde, a, b in zip(owners.tolist(), *bounds, strict=True)}


def check_functions(
    frames: Frames, flow: Flow, patched: dict[int, tuple[Site, ...]], problems: Problems
) -> None:
    for index, sites in patched.items():
        fde = frames.fdes[index]
        if fault := _function_fault(fde.program, fde.end - fde.start, sites):
            problems.add(fde.start + fault[0], fault[1])

    # A cold part runs in its function's frame, though it may have no site of its own.
    owners, jumps = distinct(list(patched)), flow.jumps
    throwers, pads = frames.throws
    source, target = joined(flow.at[jumps], throwers), joined(flow.target[jumps], pads)
    leaves = member(owners, frames.owner(source)) & ~member(owners, frames.owner(target))
    source, target = source[leaves], target[leaves]
    targets = distinct(target)
    for address, row in zip(targets.tolist(), frames.rows(targets), strict=True):
        if row and (row.x30.saved or isinstance(row.x30.base, bytes)) and not row.masked:
            # After a tail call the frame is gone, whatever LuaJIT's one FDE for its VM says.
            origins = frames.rows(source[target == address])
            if address in pads or any(origin and origin.x30.saved for origin in origins):
                problems.add(address, "a patched function goes on here, where x30 is not masked")


@lru_cache(maxsize=1 << 14)
def _function_fault(program: Program, size: int, sites: tuple[Site, ...]) -> Fault:
    try:
        table = cfi.table(program)
    except Damage as damage:
        return 0, damage.text
    in_register = any(not site.window and not site.is_added for site in sites)
    for offset, row in zip(*table, strict=True):
        if offset < size and row.signed:
            return offset, "the unwind rules still leave the signature to the CPU"
        exposed = row.x30.base != UNDEFINED and (in_register or row.x30 != Rule(X30))
        if offset < size and exposed and not row.masked:
            return offset, "the unwind rules do not mask the signature off x30"
    if not any(row.x30.saved for row in table.rows):
        return None  # Assembly that never said where x30 goes.
    for site in sites:
        call = site.offset + site.window
        if site.window and not table.at(call).x30.saved:
            return call, "the unwind rules keep x30 in its register, which this bl overwrites"
        if site.window > 0 and table.at(site.offset)[:2] == ENTRY[:2]:
            row = table.at(call)
            right_cfa = row.cfa.base != SP or row.cfa.offset == site.modifier
            if not right_cfa or row.x30 != Rule(CFA, site.slot - site.modifier, True):
                return call, "the unwind rules do not match the frame at this bl"
    return None


def compare(
    original: Frames,
    frames: Frames,
    stubs: tuple[range, ...],
    patched: dict[int, tuple[Site, ...]],
    problems: Problems,
) -> None:
    """Every instruction must unwind as it did, wherever it has slid to."""
    new = [
        (index, fde)
        for index, fde in enumerate(frames.fdes)
        if all(fde.start not in s for s in stubs)
    ]
    before, after = ([fde[:2] for fde in fdes] for fdes in (original.fdes, [f for _, f in new]))
    if before != after:
        for start, _ in sorted(set(before) ^ set(after)) or before[:1]:
            problems.add(start, "this function's FDE is missing, new or of another length")
        return
    for old, (index, fde) in zip(original.fdes, new, strict=True):
        if (old.lsda, old.cie.meaning) != (fde.lsda, fde.cie.meaning):
            problems.add(fde.start, "the FDE's personality routine, LSDA or flags have changed")
        slides = tuple(site[:2] for site in patched.get(index, ()) if site.window)
        if slides or _padless(old.program) != _padless(fde.program):
            fault = _difference(old.program, fde.program, fde.end - fde.start, slides)
            if fault:
                problems.add(fde.start + fault[0], fault[1])


def _padless(program: Program) -> tuple[object, ...]:
    return (*program[:3], program.initial.rstrip(b"\0"), program.instructions.rstrip(b"\0"))


@lru_cache(maxsize=1 << 14)
def _difference(
    before: Program, after: Program, size: int, slides: tuple[tuple[int, int], ...]
) -> Fault:
    try:
        old, new = cfi.table(before), cfi.table(after)
    except Damage as damage:
        return 0, damage.text
    early = False
    for offset, was, is_call in _correspondence(old, new, size, slides):
        row = new.at(offset)
        # From a prologue's bl on, x30 is in its slot, even if the compiler says so only later.
        early = (early or is_call) and was.x30 == Rule(X30) and row.x30.saved
        if row.others != was.others or (row[:2] != was[:2] and not early):
            return offset, "this instruction unwinds differently than in the original"
        if was.signed and not (row.signed or row.masked or row.x30.base in (X30, UNDEFINED)):
            return offset, "the original is signed here, and x30 is not masked"
    return None


def _correspondence(
    old: Table, new: Table, size: int, slides: tuple[tuple[int, int], ...]
) -> Iterator[tuple[int, Row, bool]]:
    """Each offset at which something may change, the original's row for it, and if it is a bl."""
    source = {offset: offset for offset in (*old.offsets, *new.offsets)}
    for site, window in slides:
        source.setdefault(max(site, site + window) + 4, max(site, site + window) + 4)
    for site, window in slides:
        for offset in range(site, site + window, 4 if window > 0 else -4):
            source[offset] = offset + (4 if window > 0 else -4)
        source[site + window] = site + window + (4 if window > 0 else 0)
    calls = {site + window for site, window in slides if window > 0}
    for offset in sorted(source):
        if 0 <= offset < size:
            yield offset, old.at(source[offset]), offset in calls
