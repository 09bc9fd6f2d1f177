"""The unwind tables of a hardened file as they were before, as far as they alone can tell."""

from __future__ import annotations

import struct
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..arrays import count_between, covered, ints, joined, one_of, spans
from ..coverage import Form, Kind
from ..rewriter.record import Record, damaged
from ..unwind.masking import MASK
from ..unwind.tables import Cie, Tables
from ..unwind.unmasking import Unmasker, plain_cie

_MARK = struct.Struct("<3i")
_MAX_OVERLAP = 16


def plain_tables(new: Tables, record: Record) -> Tables:
    """Without the stubs' FDEs and the masks, and with the rules for signing."""
    starts, stops = ints([(part.start, part.stop) for part in (record.stubs, record.front)]).T
    # A stub's FDE may begin a word before the block.
    is_stub = covered(starts, stops, new.start + 4) & covered(starts, stops, new.end - 1)
    kept = np.flatnonzero(~is_stub)
    start, end = new.start[kept], new.end[kept]
    cies: dict[Cie, int] = {}
    numbers = [cies.setdefault(plain_cie(cie), len(cies)) for cie in new.cies]
    masks = [MASK in cie.initial_instructions for cie in new.cies]
    unmaskers = [Unmasker(cie) for cie in cies]

    sites = record.sites[record.sites["form"] != Form.SKIPPED]
    sites = sites[one_of(sites["kind"], (Kind.SIGN, Kind.AUTH))]
    address = ints(sites["address"])
    counts = count_between(address, start, end - 1)
    if counts.sum() > _MAX_OVERLAP * len(address):
        raise damaged()
    inside = spans(ints(address.searchsorted(start)), counts)
    columns = (
        address[inside] - np.repeat(start, counts),
        sites["kind"][inside] == Kind.SIGN,
        4 * ints(sites["window"][inside]),
    )
    marks = np.column_stack(columns).astype("<i4").tobytes()
    bounds = (_MARK.size * joined([0], np.cumsum(counts))).tolist()

    programs, done = [], dict[tuple[int, bytes, bytes], bytes]()
    rows = zip(kept.tolist(), new.cie[kept].tolist(), pairwise(bounds), strict=True)
    for fde, cie, (first, last) in rows:
        program = new.instructions[fde]
        if masks[cie] or MASK in program:
            key = (cie, program, marks[first:last])
            if key not in done:
                # A masked FDE without a site is a cold part, of either kind of function.
                signs = masks[cie] or first < last or not record.hardening.add_signing
                unmasker = unmaskers[numbers[cie]]
                done[key] = unmasker.rewrite(program, _MARK.iter_unpack(key[2]), signs)
            program = done[key]
        programs.append(program)
    return replace(
        new,
        cies=list(cies),
        cie=ints(numbers)[new.cie[kept]],
        start=start,
        end=end,
        lsda=new.lsda[kept],
        instructions=programs,
    )
