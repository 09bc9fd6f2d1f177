"""What the code after each step still needs. A fact is a mask, and flows backwards.

Besides the registers that may be read, it has these bits:

- AS_ADDRESS, for each register: its value is used as the function's unsigned return address. For
  x30 that marks the code before a prologue and after an epilogue. It tells a function's beginning
  where nothing else does, and a call that cannot return, since x30 is useless after a call.
- SAVED: x30 is stored as a prologue stores it, which says the same of code that does not sign.
- CHECKED: x30 is used as the signed return address.
- SP_DISCARDED: SP is next set from another register, with no call or adjustment in between.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import or_

import numpy as np

from ..aarch64.decoder import FLAGS, SP, X30, mask
from ..arrays import Bools, Indices, Ints, look_up, where
from .dataflow import Edges, Solver
from .effects import Action, Add, Effect, Transfer
from .graph import Graph

_AS_ADDRESS = FLAGS + 1
RETURN_ADDRESS = mask(X30) << _AS_ADDRESS
SP_DISCARDED = mask(SP) << _AS_ADDRESS
SAVED, CHECKED = SP_DISCARDED << 2, SP_DISCARDED << 3


def _before(live: int, effect: Effect) -> int:
    reads, writes, operation, _ = effect
    needed = live & ~(writes | writes << _AS_ADDRESS) | reads
    if writes & mask(X30):
        needed &= ~(SP_DISCARDED | SAVED | CHECKED)
    if isinstance(operation, Add):
        if operation.target == SP:
            needed |= SP_DISCARDED * (operation.left != SP)
        elif operation.is_copy and live >> _AS_ADDRESS + operation.target & 1:
            needed |= mask(operation.left) << _AS_ADDRESS
    elif isinstance(operation, Transfer):
        needed |= SAVED * operation.saves_frame
    elif operation in (Action.SIGN, Action.ENTER, Action.RETURN):
        needed |= RETURN_ADDRESS
    elif operation is Action.CHECK_AND_RETURN or (
        operation is Action.CHECK and live & RETURN_ADDRESS
    ):
        needed |= CHECKED
    elif operation is Action.STRIP:
        needed |= live & (RETURN_ADDRESS | SAVED)
    return needed


class Liveness:
    def __init__(self, graph: Graph) -> None:
        effect, effects = graph.steps.effect, graph.effects
        self._effect, self._effects = effect, effects
        self._solver = Solver(effect, effects, 0, _before, or_)
        fallen_into = np.roll(graph.runs_on, 1)
        sources = effects.each(lambda effect: _before(0, effect) != 0)
        self._edges = Edges(fallen_into, -1, graph.target, graph.source)
        self._solver.solve(self._edges, where(sources, effect))

    def let_run_on(self, nodes: Ints) -> None:
        """Add an edge from each of these steps to the next one."""
        self._edges.runs_on[nodes + 1] = True
        self._solver.solve(self._edges, nodes + 1)

    def let_read(self, nodes: Ints, registers: int) -> None:
        """Count these steps as readers of some registers too."""
        self.change(nodes, lambda effect: effect._replace(reads=effect.reads | registers))

    def change(self, nodes: Ints, how: Callable[[Effect], Effect]) -> None:
        """Give these steps effects that need more."""
        self._effect[nodes] = self._effects.replace(self._effect[nodes], how)
        self._solver.solve(self._edges, nodes)

    def among(self, nodes: Ints | Indices, registers: int) -> Ints:
        """Which of the registers are live after each step."""
        table = self._solver.each(lambda live: live & registers, np.int64)
        return look_up(table, look_up(self._solver.at, nodes))

    def before(self, nodes: Ints | Indices, bits: int) -> Bools:
        """Whether any of the bits is set as each step begins."""
        return self._has(self._solver.after(nodes), bits)

    def after(self, nodes: Ints | Indices, bits: int) -> Bools:
        return self._has(look_up(self._solver.at, nodes), bits)

    def _has(self, facts: np.ndarray, bits: int) -> Bools:
        return look_up(self._solver.each(lambda live: live & bits != 0), facts)
