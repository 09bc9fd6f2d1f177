"""The memory operand of a load or store."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Ints, Words, ints
from .decoder import PLAIN, flow, signed_field


class Access(NamedTuple):
    """Of ldr, str, ldp, stp and their narrow and unscaled kin. Other fields mean nothing where
    neither `constant` nor `indexed` holds."""

    constant: Bools
    """The address is the base register plus `offset`."""
    indexed: Bools
    """The address is the base register plus the register in Rm."""
    load: Bools
    """Else it is a store, or a prefetch."""
    store: Bools
    pair: Bools
    vector: Bools
    size: Ints
    """Of each register in memory, as a power of two."""
    first: Ints
    second: Ints
    """The registers that are transferred."""
    base: Ints
    offset: Ints
    writeback: Ints
    """What is added to the base register."""

    def transfers(self, register: int) -> Bools:
        """Which of them move all 64 bits of this general register."""
        named = (self.first == register) | (self.pair & (self.second == register))
        whole = (self.constant | self.indexed) & ~self.vector & (self.size == 3)
        found: Bools = named & whole & (self.load | self.store)
        return found

    def offset_of(self, register: int) -> Ints:
        """Where they transfer it, from the base register as it was before."""
        return ints(self.offset + 8 * (self.first != register))


def access(words: Words) -> Access:
    vector, top, opc = words & 1 << 26 != 0, ints(words >> 30), words >> 22 & 3
    # Of the pairs, ldpsw has 1 at the top, as has stgp, which is left out.
    pair = (words & 0x3A000000 == 0x28000000) & (top != 3) & (vector | (top != 1) | (opc & 1 == 1))
    scaled = words & 0x3B000000 == 0x39000000
    unscaled = words & 0x3B200000 == 0x38000000
    indexed = words & 0x3B200C00 == 0x38200800
    constant = pair | scaled | unscaled

    size = np.where(pair, 2 + np.where(vector, top, top >> 1), top + 4 * (vector & (opc >= 2)))
    extends = ~pair & ~vector & (opc >= 2)
    load = (constant | indexed) & np.where(extends, top != 3, opc & 1 == 1)
    store = (constant | indexed) & ~extends & (opc & 1 == 0)

    offset = np.where(scaled, ints(words >> 10 & 0xFFF) << size, signed_field(words, 12, 9))
    offset = np.where(pair, signed_field(words, 15, 7) << size, offset)
    moves_base = (pair & (words & 1 << 23 != 0)) | (unscaled & (words & 1 << 10 != 0))
    afterwards = moves_base & (words & np.where(pair, 1 << 24, 1 << 11) == 0)
    first, second, base = (ints(words >> low & 31) for low in (0, 10, 5))
    return Access(
        *(constant, indexed, load, store, pair, vector, size),
        *(first, second, base, offset * ~afterwards, offset * moves_base),
    )


def is_load_or_store(words: Words) -> Bools:
    """Of any kind."""
    found: Bools = words & 0x0A000000 == 0x08000000
    return found


def loads_from(words: Words, base: np.ndarray, distance: Ints) -> Ints:
    """The words that load, through their `base`, some of the 8 bytes at that distance from it."""
    at = np.flatnonzero((words >> 5 & 31 == base) & is_load_or_store(words))
    memory, distance = access(words[at]), distance[at]
    end = memory.offset + ((1 + memory.pair) << memory.size)
    found = memory.constant & memory.load & (memory.offset < distance + 8) & (end > distance)
    found |= ~memory.constant & ~memory.indexed & (distance == 0)  # Exclusives, atomics and ld1.
    return ints(at[found & (flow(words[at]) == PLAIN)])
