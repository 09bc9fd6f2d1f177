"""With added signing, no other code may be given a pointer to the frame's saved registers.

It could read the slot through that, or return from the frame. No variable lies there, so the
pointer cannot be meant for anything else.
"""

from __future__ import annotations

import numpy as np

from ..arrays import Bools, Ints, distinct, ints, joined, member
from . import disassembly as asm
from .functions import Functions
from .text import Text
from .uses import NONE, SP, VECTORS, Uses, uses

_KEPT_BY_CALLS = (*range(19, 30), *range(VECTORS + 8, VECTORS + 16))
_ARGUMENTS = 8
_MOV_X29_SP = 0x910003FD
_LONGEST_RUN = 14  # Words to either side of a save.
_FOLLOWED_WORDS = 12
_DEEPEST = 511  # Bytes below the slot; it stands for any other place.


def handed_on(
    text: Text, functions: Functions, saves: Ints, frames: dict[int, int], at: Ints, above: Ints
) -> Ints:
    """Of the words `at`. `above` says how far the slot lies above SP and above x29 at each."""
    use = uses(text.at(at))
    stores_x29 = _stores(use, 29) & (use.base != SP) & (use.base != 29)
    depth = np.where(stores_x29 | (use.base == 29), above[:, 1], above[:, 0])
    depth -= use.offset * ~stores_x29
    chosen = (stores_x29 | (use.target != NONE)) & (at > saves.min(initial=1 << 62))
    depth = np.where((depth < 0) | (depth > _DEEPEST), _DEEPEST, depth)
    at, depth, register, stores_x29 = (a[chosen] for a in (at, depth, use.target, stores_x29))

    # Where paths differ, one of them may be one that cannot be taken.
    places, times = np.unique(distinct(at << 9 | depth) >> 9, return_counts=True)
    save = saves[saves.searchsorted(at) - 1]
    chosen = member(places[times == 1], at) & (functions.part(save) == functions.part(at))
    chosen &= depth < _DEEPEST
    at, depth, register, stores_x29, save = (
        a[chosen] for a in (at, depth, register, stores_x29, save)
    )
    is_saved = member(_saved_words(text, distinct(save), frames), save << 9 | depth)

    made = is_saved & ~stores_x29
    return distinct(at[is_saved & stores_x29], _passed_on(text, at[made], register[made]))


def _stores(use: Uses, register: Ints | int) -> Bools:
    found: Bools = (use.first == register) | (use.second == register)
    return found


def _passed_on(text: Text, origins: Ints, register: Ints) -> Ints:
    """Those whose register is next an argument of a call, or is stored elsewhere than the stack."""
    found = []
    for distance in range(1, _FOLLOWED_WORDS + 1):
        words = text.at(origins + 4 * distance)
        use, calls = uses(words), asm.is_bl(words) | asm.is_register_call(words)
        stored = _stores(use, register) & (use.base != SP) & (use.base != 29)
        found.append(origins[stored | (calls & (register < _ARGUMENTS))])
        lasts = (use.written >> register & 1 == 0) & ~asm.is_system(words)
        origins, register = origins[lasts], register[lasts]
    return joined(*found)


def _saved_words(text: Text, saves: Ints, frames: dict[int, int]) -> Ints:
    """``save << 9 | depth`` for the slot, and for each register that is saved so far below it.

    That is read off prologues that do nothing else, from the entry SP to the last such store.
    """
    sp = -ints([frames[save] for save in saves.tolist()])
    use = uses(text.at(saves))
    slot = sp + use.offset + 8 * (use.second == 30)
    at, rows = saves.copy(), np.flatnonzero(sp)
    for _ in range(_LONGEST_RUN):
        at[rows] -= 4
        belongs, use = _only_saves(text, at[rows])
        sp[rows] -= use.moved
        sp[rows[~belongs]] = 1
        rows = rows[sp[rows] < 0]

    found, rows = [saves << 9], np.flatnonzero(sp == 0)
    while len(rows):
        belongs, use = _only_saves(text, at[rows])
        for register, offset in ((use.first, use.offset), (use.second, use.offset + 8)):
            depth = slot[rows] - sp[rows] - offset
            counts = belongs & np.isin(register, _KEPT_BY_CALLS) & (depth > 0) & (depth < _DEEPEST)
            found.append(saves[rows[counts]] << 9 | depth[counts])
        sp[rows] += use.moved
        at[rows] += 4
        rows = rows[belongs & (at[rows] <= saves[rows] + 4 * _LONGEST_RUN)]
    return distinct(*found)


def _only_saves(text: Text, at: Ints) -> tuple[Bools, Uses]:
    """Which words lower SP, store registers on the stack or set x29."""
    words = text.at(at)
    use = uses(words)
    stores = (use.base == SP) & (use.first != NONE) & (use.moved <= 0)
    return stores | ((use.base == NONE) & (use.moved < 0)) | (words == _MOV_X29_SP), use
