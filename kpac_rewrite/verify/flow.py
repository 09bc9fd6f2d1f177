"""Control flow in the code with the rewrite undone: what enters a window, and where x30 goes."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import Bools, Ints, Words, count_between, distinct, ints, joined, member, spans
from ..coverage import Form, Kind, Reason
from . import disassembly as asm
from .binary import DT_FINI, DT_FLAGS, DT_INIT, DT_TEXTREL, Binary
from .frames import Frames
from .problems import Problems
from .record import Sites
from .text import Text

_SIGNS = (asm.PACIASP, 0xD503237F, 0xD503231F, 0xD503235F)  # pacibsp, paciaz, pacibz
_TAIL_CALL_DISTANCE = 16
_B_HI = 0x54000008
_STT_NOTYPE, _STT_FUNC, _STT_GNU_IFUNC = 0, 2, 10


def _branches(words: Words) -> Bools:
    return asm.is_b(words) | asm.is_bl(words) | asm.is_conditional(words)


def _matters(words: Words) -> Bools:
    """Branches, system instructions, udf, and whatever has 30 where a register might be."""
    found: Bools = (words >> 26 & 7 == 0b101) | (words >> 16 == 0)
    for low in (0, 5, 10, 16):
        found |= words & 31 << low == 30 << low
    return found


class Cases(NamedTuple):
    """Where jumps through a table lead, as parallel arrays in the order of the jumps."""

    jump: Ints
    target: Ints

    def of(self, jump: int) -> list[int]:
        first, end = self.jump.searchsorted((jump, jump + 1))
        found: list[int] = self.target[first:end].tolist()
        return found


class Flow:
    """The instructions that matter, as parallel arrays. Other words just run on to the next."""

    def __init__(self, text: Text, frames: Frames, sites: Sites | None) -> None:
        self._text, self._frames = text, frames
        self.extent = range(1 << 48)
        if not text.from_sections and sites is not None:
            # Stripping the section headers afterwards must not turn constants into code.
            real = sites.address[sites.reason != Reason.DATA]
            known = joined(real, frames.starts[text.holds(frames.starts)])
            ends = joined(real + 4, frames.ends[text.holds(frames.starts)])
            self.extent = range(int(known.min(initial=1 << 48)), int(ends.max(initial=0)))
        self.at = joined(self.where(_matters), [1 << 62])
        self.words = text.at(self.at)
        self.is_direct = _branches(self.words)
        self.target = asm.targets(self.words, self.at)
        self.called = distinct(self.target[asm.is_bl(self.words)])
        self.cases = Cases(ints(), ints())
        """As far as `switches` has found them."""

    def where(self, test: asm.Test) -> Ints:
        found = self._text.where(test)
        return found[(found >= self.extent.start) & (found < self.extent.stop)]

    def take_cases(self, cases: Cases) -> None:
        """But for one that cannot happen, which Clang leaves empty at the function's end.

        Both the table and the test of its bounds may lead there, and so into the next function.
        """
        real = ~self._is_own_end(*cases)
        self.cases = Cases(cases.jump[real], cases.target[real])
        tests = np.flatnonzero(self.words & 0xFF00001F == _B_HI)
        tests = tests[self._is_own_end(self.at[tests], self.target[tests])]
        owners = self._frames.owner(self.at[tests])
        self.is_direct[tests[member(distinct(self._frames.owner(cases.jump)), owners)]] = False

    def _is_own_end(self, jumps: Ints, targets: Ints) -> Bools:
        after, owner = targets.copy(), self._frames.owner(jumps)
        while (pads := self._text.at(after) == asm.BTI_J).any():
            after[pads] += 4
        found: Bools = (owner >= 0) & (after == joined(self._frames.ends, [0])[owner])
        return found

    def reach(self, starts: Ints, runs_on: Bools, jumps: Bools) -> Ints:
        """For each instruction, one of the starts that leads to it, or -1."""
        origin = np.full(len(self.at), -1, np.int32)
        index, source = self.at.searchsorted(starts), np.arange(len(starts), dtype=np.int32)
        switches = self.at.searchsorted(self.cases.jump)
        while len(index):
            new = origin[index] < 0
            index, source = index[new], source[new]
            origin[index] = source
            index = distinct(index)
            taken = index[jumps[index]]
            taken = taken[self._text.holds(self.target[taken])]
            first = switches.searchsorted(index)
            rows = spans(first, switches.searchsorted(index, "right") - first)
            index = index[runs_on[index]]
            source = np.concatenate([origin[index], origin[taken], origin[switches[rows]]])
            targets = joined(self.target[taken], self.cases.target[rows])
            index = joined(index + 1, self.at.searchsorted(targets))
        return joined(starts, [-1])[origin]

    @cached_property
    def x30_access(self) -> tuple[Bools, Bools]:
        """Which instructions, other than branches and hints, read x30 and which overwrite it."""
        words = self.words
        ordinary = np.flatnonzero((words >> 26 & 7 != 0b101) | asm.is_system(words))
        ordinary = ordinary[
            asm.may_name_any(words[ordinary], (30,)) & ~asm.is_adrp(words[ordinary])
        ]
        values = distinct(words[ordinary])
        access = np.array([asm.decode(word).x30_access for word in values.tolist()], bool)
        reads, writes = np.zeros((2, len(words)), bool)
        reads[ordinary], writes[ordinary] = access.reshape(-1, 2)[
            values.searchsorted(words[ordinary])
        ].T
        return reads, writes | (asm.is_adrp(words) & (words & 31 == 30))

    @property
    def ends(self) -> Bools:
        """No path goes on: ret, br, b, udf, brk, or the beginning of another frame."""
        found: Bools = asm.never_runs_on(self.words) | np.isin(self.words, _SIGNS)
        return found

    @property
    def jumps(self) -> Bools:
        return self.is_direct & ~asm.is_bl(self.words)


def _functions(binary: Binary) -> np.ndarray:
    symbols = binary.symbols()
    found: np.ndarray = symbols[np.isin(symbols["info"] & 15, (_STT_FUNC, _STT_GNU_IFUNC))]
    return found


def function_symbols(binary: Binary) -> Ints:
    tags = [binary.dynamic.get(tag, 0) & (1 << 48) - 1 for tag in (DT_INIT, DT_FINI)]
    return distinct(_functions(binary)["value"], tags)


def function_ends(binary: Binary) -> Ints:
    functions = _functions(binary)
    return distinct(functions["value"] + functions["size"])


def function_entries(binary: Binary, flow: Flow) -> Ints:
    return distinct(flow.called, function_symbols(binary))


class Runs(NamedTuple):
    """Words that may only be entered at the first of them, as parallel arrays."""

    site: Ints
    first: Ints
    last: Ints


def check_windows(
    binary: Binary,
    text: Text,
    frames: Frames,
    flow: Flow,
    sites: Sites,
    runs: Runs,
    problems: Problems,
) -> None:
    """Nothing may enter a window or run but at its first word, nor lead to a ret lent as a hop."""
    calls, lends = sites.form == Form.CALL, sites.reason == Reason.LENDS_HOP
    chosen = calls | lends
    windows = (each[chosen] for each in (sites.address, sites.first, sites.last + 4 * lends))
    address, first, last = map(joined, windows, runs)
    if not len(address):
        return
    symbols = binary.symbols()
    labels = symbols["value"][(symbols["info"] & 15 == _STT_NOTYPE) & (symbols["info"] >> 4 > 0)]
    references = flow.where(lambda words: asm.is_adr(words) | asm.is_literal_load(words))
    for entries, what in (
        (flow.target[flow.is_direct], "a branch"),
        (flow.cases.target, "a jump table"),
        (joined(function_entries(binary, flow), frames.starts, labels), "a symbol or function"),
        (asm.targets(text.at(references), references), "an adr or literal load"),
        (frames.landing_pads, "a landing pad"),
        (binary.relocated_pointers(), "a relocated pointer"),
    ):
        entries = np.sort(entries[entries & 3 == 0])
        entered = count_between(entries, first + 4, last) > 0
        problems.add_each(address[entered], f"{what} leads into this site's window")

    # Not all jump tables can be read, so a function may have either windows or indirect jumps.
    jumps = flow.at[asm.is_register_jump(flow.words)]
    auths = sites.address[sites.kind == Kind.AUTH]
    jumps = jumps[count_between(auths, jumps - _TAIL_CALL_DISTANCE, jumps) == 0]
    address = sites.address[chosen]
    owner = frames.owner(address)
    exposed = (owner >= 0) & member(distinct(frames.owner(jumps)), owner)
    problems.add_each(address[exposed], "an indirect jump could lead into this site's window")

    at = sites.address[calls]
    if DT_TEXTREL in binary.dynamic or binary.dynamic.get(DT_FLAGS, 0) & 4:
        problems.add_each(at, "a window slides in code that the loader relocates")
        places = binary.relocated_places() & -4
        moves = count_between(np.sort(places), runs.first, runs.last) > 0
        problems.add_each(
            runs.site[moves], "the loader relocates a word that this site has changed"
        )
    joins = asm.is_load_or_store(text.at(at - 4)) & asm.is_multiply_accumulate(text.at(at + 4))
    problems.add_each(at[joins], "the slide forms the sequence of Cortex-A53 erratum 835769")


def check_x30_is_dead(flow: Flow, sites: Ints, calls: Ints, problems: Problems) -> None:
    """A prologue's bl overwrites x30, so nothing may read it before it is written again.

    `calls` has that bl for each of the sites.
    """
    if not len(calls):
        return
    words, (reads, writes) = flow.words, flow.x30_access
    reads = reads | np.isin(words, (asm.AUTIASP, asm.XPACLRI, asm.RET))
    reads |= (words & 0x7C00001F == 0x3400001E) | (words & 0xFFDFFFFF == 0xD61F03C0)  # cbz, blr
    writes = writes | asm.is_bl(words) | asm.is_register_call(words)

    order = np.argsort(calls)
    sites, starts = sites[order], calls[order] + 4
    origin = flow.reach(starts, ~flow.ends & ~writes & ~reads, flow.jumps)
    for index in np.flatnonzero(reads & (origin >= 0)).tolist():
        site = sites[starts.searchsorted(origin[index])]
        problems.add(int(site), f"the bl overwrites x30, which is read at {flow.at[index]:#x}")
        if problems.is_full:
            break


def check_not_mixed(frames: Frames, sites: Sites, problems: Problems) -> None:
    """What the kernel signs the CPU cannot authenticate, nor the other way round."""
    left = (sites.form == Form.SKIPPED) & (sites.kind != Kind.STRIP)
    left &= ~np.isin(sites.reason, (Reason.DATA, Reason.KEY_B, Reason.NOT_RETURN_ADDRESS))
    owner = frames.owner(sites.address[left])
    mixed = (owner >= 0) & member(distinct(frames.owner(sites.address[sites.protected])), owner)
    problems.add_each(sites.address[left][mixed], "left alone in a function that is patched")
