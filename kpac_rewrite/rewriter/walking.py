"""Adds the loads of a file's stack walkers to its sites."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..aarch64 import opcodes
from ..analysis.binary import Binary
from ..analysis.facts import Facts, Sites
from ..analysis.runtimes import managed
from ..analysis.walkers import find_walkers
from ..analysis.windows import Windows, extent
from ..arrays import Ints, count_between, member
from ..coverage import Notice


def with_walkers(binary: Binary, facts: Facts) -> tuple[Facts, tuple[Notice, ...]]:
    """The notice comes if some other load may read a return address, and cannot be masked."""
    code, regions = binary.code, facts.regions
    loads, doubtful = find_walkers(code, regions)
    if not len(loads) and not len(doubtful):
        return facts, ()
    # A runtime walks only its own frames, which stay as they are.
    is_native = ~managed(binary, regions)
    loads, doubtful = (at[is_native[regions.at(at)]] for at in (loads, doubtful))
    # A reload, a guard or the check of a system call may want the same word.
    is_free = ~member(facts.sites.position, loads) & ~member(regions.anchors, loads)
    is_free &= code.at(loads - 1) != opcodes.SYSTEM_CALL
    sites = _inserted(_without_windows_over(facts.sites, loads), binary, facts, loads[is_free])
    is_partial = len(doubtful) > 0 or not is_free.all()
    return replace(facts, sites=sites), (Notice.FRAME_WALKER,) * is_partial


def _without_windows_over(sites: Sites, loads: Ints) -> Sites:
    length = sites.windows.length
    first, last = extent(sites.position, opcodes.signs_x30(sites.word), length)
    length = np.where(count_between(loads, first, last) > 0, 0, length)
    return replace(sites, windows=sites.windows._replace(length=length))


def _inserted(sites: Sites, binary: Binary, facts: Facts, loads: Ints) -> Sites:
    """All that is not known of them is zero, or false."""
    known: dict[str, np.ndarray] = {
        "position": loads,
        "word": binary.code.at(loads),
        "region": facts.regions.at(loads),
        "opening": np.full(len(loads), -1),
    }
    at = sites.position.searchsorted(loads)
    columns = {
        name: np.insert(column, at, known.get(name, 0))
        for name, column in vars(sites).items()
        if name != "windows"
    }
    return Sites(**columns, windows=Windows(*(np.insert(each, at, 0) for each in sites.windows)))
