"""Runs a function on the States of `tracking`, along every path through the graph.

Paths that differ in SP or in the return address stay apart where they meet, so that a fault on one
of them is seen as a fault and not as a doubt. Other facts are kept only if all paths agree.

Jump tables and call-site tables are not decoded. An indirect jump is guessed to lead to all the
code of its function that no direct path reaches, and a call to all such landing pads of its FDE,
which may lie in a cold part.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from heapq import heappop, heappush

from . import disassembly as asm
from . import rules, tracking
from .functions import Functions
from .graph import ENTERS, NOWHERE, Graph, Role
from .problems import Damage
from .rules import Fault
from .tracking import Address, State, Sum, step

_VARIANTS = 6  # How many States may meet at one instruction before SP counts as unknown.
_MAX_VARIANTS = 64
_STEPS_PER_NODE, _SPARE_STEPS = 32, 100_000
_JUMPS = (Role.JUMP, Role.TABLE_JUMP)
_TANGLED = "the control flow is too tangled to follow"


@dataclass
class Walk:
    """What the paths from one start met, by node."""

    seen: dict[int, State] = field(default_factory=dict)
    variants: dict[int, list[State]] = field(default_factory=dict)
    revisits: list[tuple[int, int]] = field(default_factory=list)
    """A heap of nodes, each with the index of a variant that has not gone on from there."""
    guessed: dict[tuple[int, object], State] = field(default_factory=dict)
    faults: dict[tuple[int, Fault], bool] = field(default_factory=dict)
    """And whether a patched site takes part."""
    sites: list[int] = field(default_factory=list)
    continued: list[int] = field(default_factory=list)
    """Entries that were reached with the address signed: cold parts, in truth."""
    assumes: bool = False
    """It has guessed at a jump, or ended a path as impossible."""

    def sps(self, node: int) -> set[Sum]:
        return {state.sp for state in self.variants.get(node, [self.seen[node]]) if state.sp}

    def merge(self, node: int, state: State) -> None:
        """Notes a State at a node that was met in another, for a new visit if it tells more."""
        variants = self.variants.setdefault(node, [self.seen[node]])
        if state in variants:
            return
        if len(variants) >= _VARIANTS:
            state = state.where("sp", None)
        index = next((i for i, v in enumerate(variants) if v.gist == state.gist), len(variants))
        if index == _MAX_VARIANTS:
            raise Damage(_TANGLED)
        if index == len(variants):
            variants.append(state)
        elif variants[index].facts <= state.facts:
            return
        else:
            variants[index] = variants[index].common(state)
        heappush(self.revisits, (node, index))

    def new_guesses(self, guesses: set[tuple[int, State]]) -> set[tuple[int, State]]:
        """Merged, since a large function has many calls and as many landing pads."""
        before = self.guessed.copy()
        for target, state in guesses:
            key = target, state.gist
            known = self.guessed.setdefault(key, state)
            if not known.facts <= state.facts:
                self.guessed[key] = known.common(state)
        return {(key[0], s) for key, s in self.guessed.items() if s is not before.get(key)}

    def revisit(self) -> tuple[int, State]:
        """In address order, so that most paths into a node have arrived before it is left again."""
        node, index = heappop(self.revisits)
        while self.revisits and self.revisits[0] == (node, index):
            heappop(self.revisits)
        del self.seen[node]
        return node, self.variants[node][index]


class Walker:
    """Makes quick walks in a sparse graph and thorough ones in a dense graph, within a budget."""

    def __init__(self, graph: Graph, functions: Functions, frames: dict[int, int]) -> None:
        """`frames` has the modifier of each added site, as a distance from SP, by address."""
        self.graph, self._start, self._frames = graph, tracking.start(graph.is_dense), frames
        self._called = set(graph.nodes(functions.called).tolist())
        self._steps_left = _STEPS_PER_NODE * len(graph.at) + _SPARE_STEPS

    def walk(self, start: int) -> Walk:
        walk, first = Walk(), self._start
        if self.graph.role[start] == Role.SAVE:  # Its function begins somewhere before it.
            first = first.where("sp", Sum("sp", -self._frames[self.graph.at.item(start)]))
        guesses = self._follow(walk, start, [(start, first)])
        if not guesses:
            return walk
        direct, walk.assumes = set(walk.seen), True
        while guesses := walk.new_guesses(guesses):
            pending = [(n, s) for target, s in guesses for n in self.graph.guesses(target)]
            self._steps_left -= len(pending)
            guesses = self._follow(walk, start, [(n, s) for n, s in pending if n not in direct])
        return walk

    def end_calls_that_cannot_return(self, walk: Walk) -> bool:
        """Cuts the graph after each call whose next instruction others reach with another SP."""
        graph, found = self.graph, False
        for call in [node for node in walk.seen if graph.word[node] == asm.BL]:
            after = graph.following[call]
            while after in walk.seen and graph.word[after] == asm.NOP:
                after = graph.following[after]
            if after in walk.variants and walk.sps(after) - walk.sps(call):
                graph.following[call], found = NOWHERE, True
        return found

    def _follow(
        self, walk: Walk, start: int, pending: list[tuple[int, State]]
    ) -> set[tuple[int, State]]:
        """Runs the direct paths, and returns the guesses that they come to. This loop is hot."""
        graph, seen, guesses, left = self.graph, walk.seen, set(), self._steps_left
        roles, words, following, targets = graph.role, graph.word, graph.following, graph.target
        state: State | None
        while pending or walk.revisits:
            node, state = pending.pop() if pending else walk.revisit()
            while node != NOWHERE:
                left -= 1
                if node in seen:
                    if seen[node] is not state:
                        walk.merge(node, state)
                    break
                seen[node] = state
                role = roles[node]
                if role == 1:  # Role.STEP, which is slow to look up.
                    state = step(state, words[node])
                elif role and not (state := self._special(walk, start, node, state, pending)):
                    break
                target = targets[node]
                if target > NOWHERE:
                    pending.append((target, state))
                elif target < NOWHERE and state.owed:
                    guesses.add((target, state))
                node = following[node]
            if left < 0:
                raise Damage(_TANGLED, int(graph.at[start]))
        self._steps_left = left
        return guesses

    def _special(
        self, walk: Walk, start: int, node: int, state: State, pending: list[tuple[int, State]]
    ) -> State | None:
        """The State after a node that is more than a step or a branch, if the path goes on."""
        graph = self.graph
        role, word = graph.role[node], graph.word[node]
        if role >= ENTERS:
            role -= ENTERS
            if node != start or state.owed:
                # An entry has a walk of its own, unless a signed frame is carried into it.
                has_strayed = state.return_address is Address.LINK and state.has_frame
                if not state.owed or (has_strayed and node in self._called):
                    return None
                if node != start and role == Role.SIGN and not state.owed.patched:
                    return None  # The first paciasp is still a NOP, and this one begins afresh.
                if node != start:
                    walk.continued.append(node)
            if role <= Role.STEP:
                return step(state, word) if role else state
        if role >= Role.IF_EQUAL:
            equal = tracking.if_equal(state)
            if equal is state:
                return state
            taken, passed = (equal, state) if role == Role.IF_EQUAL else (state, equal)
            pending += [(graph.target[node], taken), (graph.following[node], passed)]
            return None
        if role >= Role.SAVE:
            outcome = rules.apply_added(state, role, word, self._frames[graph.at.item(node)])
        else:
            outcome = rules.apply(state, role, word, graph.target[node] < NOWHERE)
        after, fault, patched = outcome
        walk.assumes |= outcome is rules.IMPOSSIBLE or (role in _JUMPS and after is not None)
        if fault:
            walk.faults[node, fault] = patched or walk.faults.get((node, fault), False)
        if (role <= Role.CHECK_LEFT_ALONE or role >= Role.SAVE) and (after or fault):
            walk.sites.append(node)
        return after
