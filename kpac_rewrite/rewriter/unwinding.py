"""The unwind tables of the hardened file: the functions' FDEs rewritten, and FDEs for the stubs."""

from __future__ import annotations

import struct
from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..aarch64.memory import access
from ..arrays import Ints, count_between, distinct, ints, joined, spans
from ..coverage import Form, Kind
from ..errors import MalformedError
from ..stubs.block import Home, Run
from ..stubs.rules import STUB_CIE, rules_at_entry, with_first_row
from ..stubs.templates import CODE_ALIGNMENT_FACTOR
from ..unwind import program
from ..unwind.builder import Builder
from ..unwind.displaced import Displaced, Saved, stub_program
from ..unwind.masking import Masker, detour_rows, masking_cie
from ..unwind.state import State
from ..unwind.tables import Cie
from .forms.interface import Demand
from .plan import Plan
from .site_rules import Framed
from .stubs import Stubs

_SLIDE = struct.Struct("<4i")
_MAX_OVERLAP = 16
_STUBS_PER_FDE = 32  # An unwinder interprets an FDE from its start, so keep them short.


class NewTables:
    """Stub FDEs count their addresses from the start of the stub block, until it is placed."""

    def __init__(self, plan: Plan, stubs: Stubs, framed: Framed, saved: dict[int, Saved]) -> None:
        self._binary, self._plan = plan.subject.binary, plan
        old = self._binary.tables
        self._cies: dict[Cie, int] = {}
        self._cie = ints([self._index(cie) for cie in old.cies])[old.cie]
        self._programs = list(old.instructions)
        self._stub_fdes: list[tuple[int, int, int]] = []
        self._cuts = [0]
        self._mask_functions()
        for role, run in stubs.block.runs.items():
            own: Framed = {}
            demand = stubs.demands.get(role)
            if demand and demand.displaces:
                self._describe_added(run, demand, saved)
                self._cuts.append(run.offset - 4)
                continue
            if demand and demand.mid_function is not None:
                self._describe_syscalls(run, demand.mid_function)
                self._cuts.append(run.offset)
                continue
            if demand:
                chosen = plan.own_stub[demand.sites]
                pairs = zip(
                    demand.instance[chosen].tolist(), demand.sites[chosen].tolist(), strict=True
                )
                own = {instance: framed[site] for instance, site in pairs if site in framed}
            described = len(self._stub_fdes)
            self._describe(run, own)
            self._cuts += (start for _, start, _ in self._stub_fdes[described:])
        cie, start, end = ints(self._stub_fdes).reshape(-1, 3).T
        self._tables = replace(
            old,
            cies=list(self._cies),
            cie=joined(self._cie, cie),
            start=joined(old.start, start),
            end=joined(old.end, end),
            lsda=joined(old.lsda, np.zeros_like(cie)),
            instructions=self._programs,
        )

    def builder(self, wide: bool) -> Builder:
        return Builder(self._tables, wide)

    @property
    def cuts(self) -> Ints:
        """The offsets at which the block can be parted, with no stub or FDE across them."""
        return distinct(self._cuts)

    def starts(self, home: Home) -> Ints:
        starts = self._tables.start.copy()
        starts[len(self._cie) :] = home.of(starts[len(self._cie) :])
        return starts

    def _index(self, cie: Cie) -> int:
        return self._cies.setdefault(cie, len(self._cies))

    def _mask_functions(self) -> None:
        binary, plan, facts = self._binary, self._plan, self._plan.subject.facts
        old, sites, groups, region = binary.tables, plan.sites, facts.groups, facts.regions.of_fde
        patched = groups.holding(sites.position[plan.requests])[region]
        key_b = np.array([b"B" in cie.augmentation for cie in old.cies], dtype=bool)[old.cie]
        # A signed FDE with no site in its group is a cold part that only an unwinder enters.
        signed = binary.fdes_that_are("signed")
        chosen = (patched | signed) & ~plan.subject.selection.left_alone[region]
        if np.any(sites.added & plan.requests):  # An unsigned one shows by starting in a frame.
            chosen |= ~signed & np.array(list(map(program.starts_in_frame, old.instructions)))
        chosen &= ~key_b
        in_register = plan.requests & (plan.form != Form.CALL) & ~sites.added
        in_register = groups.holding(sites.position[in_register])[region] | (signed & ~patched)

        fdes = np.flatnonzero(chosen)
        slides, bounds = self._slides(fdes)
        maskers: dict[tuple[int, bool], tuple[Masker, int]] = {}
        done: dict[tuple[int, bool, bytes, bytes], tuple[bytes, int]] = {}
        rows = (column.tolist() for column in (fdes, old.cie[fdes], in_register[fdes]))
        cies = []
        for fde, cie, full, (first, last) in zip(*rows, pairwise(bounds), strict=True):
            key = (cie, full, self._programs[fde], slides[first:last])
            if key not in done:
                if (cie, full) not in maskers:
                    new = masking_cie(old.cies[cie]) if full else old.cies[cie]
                    maskers[cie, full] = Masker(old.cies[cie], full), self._index(new)
                masker, index = maskers[cie, full]
                done[key] = masker.rewrite(key[2], _SLIDE.iter_unpack(key[3])), index
            self._programs[fde], index = done[key]
            cies.append(index)
        self._cie[fdes] = cies

    def _slides(self, fdes: Ints) -> tuple[bytes, list[int]]:
        """Each FDE's call-form sites as packed Slides, and where each FDE's share begins."""
        plan, sites, old = self._plan, self._plan.sites, self._binary.tables
        calls = np.flatnonzero(plan.form == Form.CALL)
        address = self._binary.code.address(sites.position[calls])
        counts = count_between(address, old.start[fdes], old.end[fdes] - 1)
        if counts.sum() > _MAX_OVERLAP * len(calls):
            raise MalformedError("its FDEs overlap again and again")
        inside = spans(ints(address.searchsorted(old.start[fdes])), counts)
        offset, calls = address[inside] - np.repeat(old.start[fdes], counts), calls[inside]
        length = np.where(plan.kind[calls] == Kind.SIGN, 4, -4) * plan.window[calls]
        columns = (offset, length, sites.windows.slot[calls], sites.windows.frame[calls])
        bounds: list[int] = (_SLIDE.size * joined([0], np.cumsum(counts))).tolist()
        return np.column_stack(columns).astype("<i4").tobytes(), bounds

    def _describe(self, run: Run, framed: Framed) -> None:
        """``framed`` is by instance. The others share FDEs."""
        size = run.template.size
        cie, own_rows = rules_at_entry(run.template)
        plain, repeated = self._index(cie), dict[int, bytes]()
        first = 0
        for stop in [*framed, run.instances]:
            for number in range(first, stop, _STUBS_PER_FDE):
                count = min(stop - number, _STUBS_PER_FDE)
                if count not in repeated:
                    every = ((n * size + at, rule) for n in range(count) for at, rule in own_rows)
                    repeated[count] = program.encode(every, CODE_ALIGNMENT_FACTOR)
                self._add(plain, run.offset + number * size, count * size, repeated[count])
            if stop in framed:
                self._describe_framed(run, stop, *framed[stop])
            first = stop + 1

    def _describe_framed(self, run: Run, instance: int, cie: Cie, state: State) -> None:
        bare = STUB_CIE._replace(data_alignment_factor=cie.data_alignment_factor)
        cie, rest = with_first_row(masking_cie(bare), detour_rows(bare, state, run.template.rows))
        body, size = program.encode(rest, CODE_ALIGNMENT_FACTOR), run.template.size
        self._add(self._index(cie), run.offset + instance * size, size, body)

    def _describe_syscalls(self, run: Run, positions: Ints) -> None:
        """A site with no FDE has a stub with none."""
        for instance, position in enumerate(positions.tolist()):
            if state := self._plan.bindings.states.get(position):
                self._describe_framed(run, instance, *state)

    def _describe_added(self, run: Run, demand: Demand, saved: dict[int, Saved]) -> None:
        """Without an FDE nothing is known of a function's registers, so its stubs get none."""
        plan, size, rows = self._plan, run.template.size, tuple(run.template.rows)
        site = np.zeros(run.instances, np.int64)
        site[demand.instance] = demand.sites
        described = np.flatnonzero(plan.subject.facts.regions.has_fde[plan.sites.region[site]])
        site = site[described]
        move, frame = access(plan.sites.word[site]), plan.sites.frame[site]
        slot = move.offset_of(program.X30) - frame - move.writeback * move.load
        is_first = move.first == program.X30
        partner = np.where(move.pair, np.where(is_first, move.second, move.first), -1)
        columns = (
            move.load,
            frame,
            move.writeback,
            slot,
            partner,
            slot + np.where(is_first, 8, -8),
        )
        programs = [
            stub_program(Displaced(*fields), saved.get(at, ()), rows, size, CODE_ALIGNMENT_FACTOR)
            for at, *fields in zip(site.tolist(), *(c.tolist() for c in columns), strict=True)
        ]
        apart = np.diff(described, prepend=-2, append=run.instances + 1) > 1
        begins = apart[:-1] | (described % _STUBS_PER_FDE == 0)
        cie = self._index(masking_cie(STUB_CIE))
        for first, stop in pairwise([*np.flatnonzero(begins).tolist(), len(described)]):
            start = run.offset + int(described[first]) * size - 4
            length = (stop - first) * size + 4 * int(apart[stop])  # Else that word is the next's.
            self._add(cie, start, length, b"".join(programs[first:stop]))

    def _add(self, cie: int, offset: int, size: int, body: bytes) -> None:
        self._stub_fdes.append((cie, offset, offset + size))
        self._programs.append(body)
