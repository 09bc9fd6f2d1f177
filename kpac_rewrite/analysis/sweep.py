"""One pass over all the code, which keeps the steps: the instructions that the analysis is about.

Those are the branches and calls, and what touches a followed register; about one word in four.
Data in the code is decoded as if it were instructions. The graph tells the two apart later.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..aarch64 import decoder, opcodes
from ..arrays import Bytes, Indices, Ints, distinct, ints, one_of, where
from .code import Code
from .effects import Effects, Followed

BRANCHES = (decoder.JUMP, decoder.CONDITIONAL, decoder.TEST)
"""The flows of the direct branches other than calls."""


@dataclass
class Steps:
    """Parallel arrays in address order. The last step stands past the code, for all outside it."""

    position: Indices
    flow: Bytes
    effect: Indices


@dataclass
class Sweep:
    steps: Steps
    effects: Effects
    followed: Followed
    branch_targets: Indices
    """One position for each direct branch among the steps, in their order."""
    call_targets: Indices
    """Likewise for each bl."""
    addressed: Ints
    """The targets of adr, sorted."""
    literals: Ints
    """The targets of PC-relative loads, sorted."""

    def positions_with(self, chosen: np.ndarray) -> Ints:
        """Of the steps whose effect is chosen in a table from ``effects.each``."""
        return ints(self.steps.position[where(chosen, self.steps.effect)])


@lru_cache(maxsize=4)
def _sieve(followed: Followed) -> decoder.Sieve:
    return decoder.Sieve(followed.live, followed.written, also=opcodes.REGISTER_PAC)


def sweep(code: Code, followed: Followed, keeps_svc: bool = False) -> Sweep:
    effects, sieve, end = Effects(), _sieve(followed), len(code.words)
    choice = effects.choice(followed)
    # Only the pages that get written take memory.
    position, effect, branches, calls = (_Filling(end + 1, np.int32) for _ in range(4))
    flow, addressed, literals = _Filling(end + 1, np.uint8), [ints()], [ints()]
    for first, chunk in code.chunks():
        at = np.flatnonzero(sieve(chunk))
        words = chunk.take(at)
        flows = decoder.flow(words)
        numbers = effects.of(words, flows, choice)
        here = at.astype(np.int32) + first
        target = here + decoder.displacement(words, flows)
        target[target.view(np.uint32) > end] = end
        branches.add(target.compress(one_of(flows, BRANCHES)))
        calls.add(target.compress(flows == decoder.CALL))
        addressed.append(target[flows == decoder.ADR])
        literals.append(target[flows == decoder.LITERAL])
        matters = (numbers != 0) | (flows >= decoder.JUMP)
        kept = np.flatnonzero(matters | (words == opcodes.SYSTEM_CALL) if keeps_svc else matters)
        for column, values in ((position, here), (flow, flows), (effect, numbers)):
            column.add(values.take(kept))
    for column, last in ((position, end), (flow, decoder.INVALID), (effect, 0)):
        column.add(ints([last]))
    steps = Steps(position.filled, flow.filled, effect.filled)
    referenced = (distinct(*parts) for parts in (addressed, literals))
    return Sweep(steps, effects, followed, branches.filled, calls.filled, *referenced)


class _Filling:
    """An array that is filled from the front, so that its parts need not be joined."""

    def __init__(self, room: int, dtype: type) -> None:
        self._array: np.ndarray = np.empty(room, dtype)
        self._size = 0

    def add(self, values: np.ndarray) -> None:
        self._array[self._size : self._size + len(values)] = values
        self._size += len(values)

    @property
    def filled(self) -> np.ndarray:
        return self._array[: self._size]
