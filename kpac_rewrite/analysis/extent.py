"""Without section headers: which part of an executable segment is code.

GNU's linkers put tables and constants into the same segment, to either side of the code:

    | headers, symbols, relocations | .init | .plt | .text | .fini | .rodata, unwind tables |
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..aarch64 import decoder, opcodes
from ..arrays import Indices, covered, ints, joined, one_of
from ..elf.dynamic import DT_FINI, DT_INIT
from ..elf.image import MAX_ADDRESS, PF_X, SHF_EXECINSTR
from .binary import Binary
from .sweep import BRANCHES, Sweep

_FINI_SIZE = 16  # Words.


def without_stray_branches(binary: Binary, sweep: Sweep) -> Sweep:
    """Constants that look like a branch or a call into the middle of a function lead nowhere."""
    if not _is_mixed(binary):
        return sweep
    code, steps, nowhere = binary.code, sweep.steps, len(binary.code.words)
    start, (end, is_certain) = _start_of_code(binary), end_of_code(binary, sweep)
    first, last = code.position(binary.tables.start), code.position(binary.tables.end)

    def kept(targets: Indices, *flows: int) -> Indices:
        source = steps.position[one_of(steps.flow, flows)]
        stray = np.flatnonzero((source < start) | ((source >= end) & is_certain))
        targets = targets.copy()
        targets[stray[covered(first + 1, last, ints(targets[stray]))]] = nowhere
        return targets

    return replace(
        sweep,
        branch_targets=kept(sweep.branch_targets, *BRANCHES),
        call_targets=kept(sweep.call_targets, decoder.CALL),
    )


def _is_mixed(binary: Binary) -> bool:
    image = binary.image
    mixed = image.loads[0].p_flags & PF_X and len(binary.code.starts) == 1
    return bool(mixed) and not any(each.sh_flags & SHF_EXECINSTR for each in image.sections)


def _start_of_code(binary: Binary) -> int:
    """At .init, if no FDE begins before it; else 0."""
    init = binary.dynamic.tags.get(DT_INIT, 0) % MAX_ADDRESS
    return (init - binary.code.base) // 4 if np.all(binary.tables.start >= init) else 0


def end_of_code(binary: Binary, sweep: Sweep) -> tuple[int, bool]:
    """Where .rodata takes over in a segment that holds both, and whether that is certain."""
    code, image = binary.code, binary.image
    if not _is_mixed(binary):
        return len(code.words), True
    called = sweep.call_targets[sweep.call_targets < len(code.words)]
    functions = joined(code.position(binary.tables.end), called[code.at(called) == opcodes.PACIASP])
    known = max(int(functions.max(initial=0)), (image.header.e_entry - code.base) // 4)
    # Linkers that merge the two put .fini last, then .rodata.
    fini = (binary.dynamic.tags.get(DT_FINI, 0) - code.base) // 4
    if fini > 0 and known <= fini + _FINI_SIZE:
        returns = np.flatnonzero(code.words[fini : fini + _FINI_SIZE] == opcodes.RET)
        if len(returns):
            return fini + int(returns[0]) + 1, True
    for first, words in code.chunks():
        junk = first + np.flatnonzero((decoder.flow(words) == decoder.INVALID) & (words != 0))
        if known and np.any(junk >= known):
            return int(junk[junk >= known][0]), False
    return len(code.words), True
