"""The unwind tables of patched functions: an unwinder must never see a signature."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeVar

import numpy as np

from ..arrays import Ints, distinct, joined, member
from ..coverage import Form, Part
from . import cfi, terms
from . import disassembly as asm
from .cfi import CFA, ENTRY, SP, UNDEFINED, X30, Mask, Program, Row, Rule, Table
from .flow import Flow
from .frames import Frames
from .holding import Stubs
from .patches import Patches
from .problems import Damage, Problems
from .stepping import evaluate

_IN_X17 = Rule(17)
_FRAMELESS_IN_X17 = ENTRY._replace(x30=_IN_X17)[:3]
_Row = TypeVar("_Row")
_Pairs = tuple[tuple[int, int], ...]
Fault = tuple[int, str] | None
"""An offset into the function, and what is wrong there."""


class Site(NamedTuple):
    offset: int
    window: int
    """In bytes: positive after a signing site, negative before an authenticating one, or zero."""
    slot: int
    modifier: int
    is_added: bool
    in_register: bool
    """Its stub takes or leaves the signed address in x30."""


class Change(NamedTuple):
    """A part, as far as the unwind rules know of it."""

    offset: int
    role: int
    slot: int = 0
    modifier: int = 0
    frame: int = 0
    lost: frozenset[int] = frozenset()
    """For a CALL: these are as in `shared.Pairs`."""
    hops: bool = False
    length: int = 0
    """For a RELOAD: the bytes from there to the word that branches to its check."""
    is_called: bool = False
    """That word is a bl."""


class Function(NamedTuple):
    sites: tuple[Site, ...] = ()
    changes: tuple[Change, ...] = ()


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


def by_fde(held: Stubs, patches: Patches) -> dict[int, Function]:
    """What has been done to each FDE's code."""
    frames, sites, parts, pairs = held.frames, held.record.sites, held.record.parts, patches.pairs
    window = np.where(sites.signing, 4, -4) * sites.window * (sites.form == Form.CALL)
    in_register = ~sites.added & np.isin(sites.form, (Form.DETOUR, Form.SVC))
    in_register |= (
        (sites.form == Form.SHARED) & ~sites.added & member(parts.of(Part.EXIT), sites.address + 4)
    )
    columns: tuple[np.ndarray, ...] = (
        window,
        patches.slot,
        patches.modifier,
        sites.added,
        in_register,
    )
    chosen = sites.protected
    found = _grouped(frames, Site, sites.address[chosen], *(each[chosen] for each in columns))

    calls = parts.role == Part.CALL
    slot, modifier, frame, lost, hops, length, is_called = np.zeros((7, len(calls)), np.int64)
    slot[calls], modifier[calls] = pairs.slot, pairs.modifier
    frame[calls], lost[calls] = pairs.frame, pairs.lost
    hops[calls] = member(held.hops, held.targets(pairs.address + 4))
    reloads, runs = parts.role == Part.RELOAD, patches.checks.reloading
    length[reloads], is_called[reloads] = runs.last - runs.first, asm.is_bl(held.text.at(runs.last))
    losses = np.array([*pairs.losses, None], object)[lost]
    chosen = ~np.isin(parts.role, (Part.HOLD, Part.DISPLACED, Part.POINT, Part.STASH))
    columns = (parts.role, slot, modifier, frame, losses, hops, length, is_called)
    changes = _grouped(frames, Change, parts.address[chosen], *(each[chosen] for each in columns))
    return {fde: Function(found.get(fde, ()), changes.get(fde, ())) for fde in found | changes}


def _grouped(
    frames: Frames, make: Callable[..., _Row], addresses: Ints, *columns: np.ndarray
) -> dict[int, tuple[_Row, ...]]:
    """Rows that begin with an offset into their FDE."""
    owner = frames.owner(addresses)
    chosen = owner >= 0
    owner = owner[chosen]
    offsets = addresses[chosen] - frames.starts[owner]
    rows = list(map(make, offsets.tolist(), *(column[chosen].tolist() for column in columns)))
    owners = distinct(owner)
    bounds = (owner.searchsorted(edge).tolist() for edge in (owners, owners + 1))
    return {fde: tuple(rows[a:b]) for fde, a, b in zip(owners.tolist(), *bounds, strict=True)}


def check_functions(
    frames: Frames, flow: Flow, patched: dict[int, Function], keeps_cpu: bool, problems: Problems
) -> None:
    """`keeps_cpu` says that the CPU still signs, so the rules must still say so."""
    for index, function in patched.items():
        fde = frames.fdes[index]
        if fault := _function_fault(fde.program, fde.end - fde.start, function, keeps_cpu):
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
def _function_fault(program: Program, size: int, function: Function, keeps_cpu: bool) -> Fault:
    try:
        table = cfi.table(program)
    except Damage as damage:
        return 0, damage.text
    sites = function.sites
    in_register = any(site.in_register for site in sites)
    keeps_cpu &= not any(site.is_added for site in sites)
    always = Mask.ALWAYS
    for offset, row in zip(*table, strict=True):
        if offset >= size or (row.masked is always and not row.signed):
            continue
        if row.signed and not keeps_cpu:
            return offset, "the unwind rules still leave the signature to the CPU"
        if row.signed and row.masked is Mask.ALWAYS:
            return offset, "the unwind rules mask part of the CPU's signature off x30"
        exposed = row.x30.base != UNDEFINED and (in_register or row.x30 != Rule(X30))
        is_masked = row.masked if keeps_cpu else row.masked is Mask.ALWAYS
        if exposed and not is_masked and not _is_held(row, keeps_cpu):
            return offset, "the unwind rules do not mask the signature off x30"
    for change in function.changes:
        if fault := _change_fault(table, size, change, keeps_cpu):
            return change.offset, fault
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


def _is_held(row: Row, keeps_cpu: bool) -> bool:
    """It finds the return address in x15, where a pair's first word has put it."""
    if not isinstance(row.x30.base, bytes):
        return keeps_cpu and row.x30 == Rule(15)
    value = evaluate(row.x30.base, {"x15": terms.rotate_right("x30", 48)})
    return value == "x30" or (value == terms.address_bits("x30") and not row.signed)


def _change_fault(table: Table, size: int, change: Change, keeps_cpu: bool) -> str | None:
    before, row, after = (table.at(max(change.offset + step, 0)) for step in (-4, 0, 4))
    if change.role == Part.EXIT and row.signed != before.signed:
        return "the unwind rules say too early that the return address is checked"
    if change.role == Part.TAG and not (after.x30.saved and after.cfa.base == SP):
        return "the unwind rules after this tag rest on x29 or x30"
    if change.role == Part.RELOAD:
        *waiting, beyond = (
            table.at(change.offset + at).x30 for at in range(4, change.length + 8, 4)
        )
        is_in_x17 = all(rule == _IN_X17 or rule.saved for rule in waiting)
        if not is_in_x17:
            return "the unwind rules do not follow the return address into x17"
        last = table.at(change.offset + change.length)
        has_frame = last[:2] != (ENTRY.cfa, _IN_X17) or any(rule.saved for _, rule in last.others)
        if change.is_called and has_frame:
            return "the unwind rules at this reload's bl have a frame, which its stub may overwrite"
        if beyond == _IN_X17 and change.offset + change.length + 4 < size:
            return "the unwind rules look into x17 beyond this reload's check"
    if change.role != Part.CALL:
        return None
    # A hop's rules give the link for x30, and are no frame's. A stub's bring x30 back.
    is_x30_right = _is_held(row, keeps_cpu) or (not change.hops and row.x30 == before.x30)
    if (row.cfa, row.others) != (before.cfa, before.others) or not is_x30_right:
        return "the unwind rules at this bl are not those from before its pair"
    told_late = {number for number, _ in after.others} - {number for number, _ in row.others}
    if row.cfa.base in change.lost or told_late & change.lost:
        return "its stub overwrites a register that unwinding from there needs"
    if not any(each.x30.saved for each in table.rows):
        return None  # Assembly that never said where x30 goes.
    if not after.x30.saved:
        return "the unwind rules keep x30 in its register, which this bl overwrites"
    right_cfa = after.cfa.base != SP or after.cfa.offset == change.modifier
    right_cfa &= row.cfa.base != SP or row.cfa.offset == change.frame
    if not right_cfa or after.x30 != Rule(CFA, change.slot - change.modifier, True):
        return "the unwind rules do not match the frame after this bl"
    return None


def compare(
    original: Frames,
    frames: Frames,
    stubs: tuple[range, ...],
    patched: dict[int, Function],
    keeps_cpu: bool,
    problems: Problems,
) -> None:
    """Every instruction must unwind as it did, wherever it has slid to."""
    new = [
        (index, fde)
        for index, fde in enumerate(frames.fdes)
        # That of an added stub begins a word early.
        if all(fde.start not in s and not fde.start + 4 == s.start < fde.end for s in stubs)
    ]
    before, after = ([fde[:2] for fde in fdes] for fdes in (original.fdes, [f for _, f in new]))
    if before != after:
        for start, _ in sorted(set(before) ^ set(after)) or before[:1]:
            problems.add(start, "this function's FDE is missing, new or of another length")
        return
    for old, (index, fde) in zip(original.fdes, new, strict=True):
        if (old.lsda, old.cie.meaning) != (fde.lsda, fde.cie.meaning):
            problems.add(fde.start, "the FDE's personality routine, LSDA or flags have changed")
        function = patched.get(index, Function())
        slides = tuple(site[:2] for site in function.sites if site.window)
        changes = tuple((each.offset, each.role, each.length) for each in function.changes)
        if slides or changes or _padless(old.program) != _padless(fde.program):
            size = fde.end - fde.start
            fault = _difference(old.program, fde.program, size, slides, changes, keeps_cpu)
            if fault:
                problems.add(fde.start + fault[0], fault[1])


def _padless(program: Program) -> tuple[object, ...]:
    return (*program[:3], program.initial.rstrip(b"\0"), program.instructions.rstrip(b"\0"))


@lru_cache(maxsize=1 << 14)
def _difference(
    before: Program,
    after: Program,
    size: int,
    slides: _Pairs,
    changes: tuple[tuple[int, int, int], ...],
    keeps_cpu: bool,
) -> Fault:
    try:
        old, new = cfi.table(before), cfi.table(after)
    except Damage as damage:
        return 0, damage.text
    early, calls = False, [offset for offset, role, _ in changes if role == Part.CALL]
    exits = [offset for offset, role, _ in changes if role == Part.EXIT and keeps_cpu]
    in_x17 = {at + step for at, _, length in changes for step in range(4, length + 4, 4)}
    ends = {at + length for at, _, length in changes if length}
    for offset, was, is_call in _correspondence(old, new, size, slides, calls, calls + exits):
        row = new.at(offset)
        if row[:3] == was[:3] and row.masked and not keeps_cpu:
            early = False
            continue
        if offset in calls and _is_held(row, keeps_cpu):
            row = row._replace(x30=was.x30, masked=Mask.ALWAYS)
        if offset in ends and row[:3] == _FRAMELESS_IN_X17:
            was = was._replace(cfa=row.cfa, others=row.others)
        if offset in in_x17 and row.x30 == _IN_X17:
            row = row._replace(x30=was.x30)
        if keeps_cpu and row.signed != was.signed:
            return offset, "the unwind rules tell of the CPU's signature otherwise than they did"
        # Where the original lags behind SP, the rules at a pair have the truth.
        if (offset in calls or offset + 4 in calls) and row.cfa.base == was.cfa.base == SP:
            was = was._replace(cfa=row.cfa)
        # From a prologue's bl on, x30 is in its slot, even if the compiler says so only later.
        early = (early or is_call) and was.x30 == Rule(X30) and row.x30.saved
        if row.others != was.others or (row[:2] != was[:2] and not early):
            return offset, "this instruction unwinds differently than in the original"
        if was.signed and not (row.signed or row.masked or row.x30.base in (X30, UNDEFINED)):
            return offset, "the original is signed here, and x30 is not masked"
    return None


def _correspondence(
    old: Table, new: Table, size: int, slides: _Pairs, calls: list[int], put_off: list[int]
) -> Iterator[tuple[int, Row, bool]]:
    """Each offset at which something may change, the original's row for it, and whether a bl has
    just taken x30 there.

    `calls` are the second words of pairs. At a word in `put_off`, the one before has yet to run.
    """
    source = {offset: offset for offset in (*old.offsets, *new.offsets)}
    source |= {offset + 4: offset + 4 for offset in put_off}
    source |= {offset: offset - 4 for offset in put_off}
    for site, window in slides:
        source.setdefault(max(site, site + window) + 4, max(site, site + window) + 4)
    for site, window in slides:
        for offset in range(site, site + window, 4 if window > 0 else -4):
            source[offset] = offset + (4 if window > 0 else -4)
        source[site + window] = site + window + (4 if window > 0 else 0)
    taken = {site + window for site, window in slides if window > 0} | {at + 4 for at in calls}
    for offset in sorted(source):
        if 0 <= offset < size:
            yield offset, old.at(source[offset]), offset in taken
