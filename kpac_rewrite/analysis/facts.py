"""Runs the passes of the analysis, and keeps what later passes ask about. The graph is let go."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..aarch64 import opcodes
from ..aarch64.arithmetic import VECTOR_LENGTH, ZERO
from ..aarch64.decoder import SP, X30, mask
from ..arrays import (
    Bools,
    Bytes,
    Indices,
    Ints,
    Marks,
    Words,
    distinct,
    ints,
    joined,
    member,
    one_of,
)
from ..coverage import Reason
from ..elf.symbols import STT_NOTYPE
from ..timing import timed
from ..unwind.lsda import CallSites, read_call_sites
from .adding import Adding
from .binary import Binary
from .detail import add_detail
from .effects import Add, Effect, Followed, Transfer
from .evidence import Evidence
from .extent import without_stray_branches
from .graph import Graph
from .liveness import SP_DISCARDED, Liveness
from .origins import Origins
from .paths import Entries, Paths, forget_dead_addresses
from .regions import Regions
from .signing import Groups, Proof
from .slots import Slots, mark_stores, transfers_of_x30
from .spare import Spare
from .state import Number, State
from .sweep import Sweep, sweep
from .syscalls import Syscalls, find_syscalls
from .windows import Windows, find_windows


@dataclass(frozen=True)
class Outline:
    """What takes no graph. A report on a hardened file needs no more."""

    regions: Regions
    saves: Ints
    """The positions at which x30 is stored on the stack."""


@dataclass(frozen=True)
class Sites:
    """The PAC instructions, the data that looks like them, and the saves and reloads to which
    signing is to be added. Parallel arrays in address order."""

    position: Ints
    word: Words
    region: Ints
    doubt: Bytes
    """NONE for code; else the Reason DATA or UNPROVEN_CODE."""
    state: Indices
    """As the site is reached, by its number in ``Facts.states``."""
    windows: Windows
    x30_live: Bools
    """For a signing site with a window: x30 may be read after the window's store."""
    sp_borrowed: Bools
    """SP is set again before it is used, so what lies below it here may be live."""
    in_plt: Bools
    spare: Bools
    """Neither x16 nor x17 holds anything that is needed."""
    added: Bools
    """It is a save or a reload."""
    frame: Ints
    """For those: how far the entry SP lies above SP, before a save or after a reload."""
    opening: Ints
    """For a signing site or a save, where its function begins to make its frame; else -1."""

    def only(self, kept: Bools | slice) -> Sites:
        columns = {name: column[kept] for name, column in vars(self).items() if name != "windows"}
        return Sites(**columns, windows=Windows(*(column[kept] for column in self.windows)))


@dataclass(frozen=True)
class Facts(Outline):
    sites: Sites
    states: list[State]
    groups: Groups
    fault: Bytes
    """For each region, the Reason why its group's signing is not proved; or NONE."""
    culprits: tuple[Ints, Ints]
    """The position of each instruction that breaks a proof, and its Reason."""
    labels: Marks
    """Where anything but an indirect jump can enter, other than from the word before."""
    indirect_jumps: Ints
    decoded_jumps: Ints
    hidden_pads: Bools
    """For each region: its call-site table is in an unknown format."""
    addressed: Ints
    """The targets of adr."""
    allocations: Ints
    """Where SP moves by an amount that only the running program knows."""
    padded: tuple[Ints, Ints]
    """The ranges of positions that have a landing pad."""
    syscalls: Syscalls | None


def outline(binary: Binary) -> Outline:
    return _outline(binary, without_stray_branches(binary, sweep(binary.code, Followed())))


def _outline(binary: Binary, swept: Sweep) -> Outline:
    def saves(effect: Effect) -> bool:
        store = effect.operation
        return (
            isinstance(store, Transfer) and not store.load and store.base == SP and any(store.slots)
        )

    return Outline(
        Regions(binary, swept.call_targets), swept.positions_with(swept.effects.each(saves))
    )


def analyse(binary: Binary, adds_signing: bool = False, binds_syscalls: bool = False) -> Facts:
    code = binary.code
    with timed("decode"):
        every_word = sweep(code, Followed(), keeps_svc=binds_syscalls)
        swept = without_stray_branches(binary, every_word)
        declared = _outline(binary, swept)
        regions = declared.regions
        add_detail(code, swept, regions)
    with timed("graph"):
        call_sites = read_call_sites(binary.image, binary.tables)
        graph = Graph(binary, swept, regions, call_sites)
        labels = _labels(binary, every_word, regions, call_sites)
        syscalls = None
        if binds_syscalls:
            origins = Origins(code, regions, swept, graph, _taken(binary, swept, call_sites))
            syscalls = find_syscalls(binary, graph, origins)
        calls = graph.node(syscalls.positions if syscalls else ints())
    with timed("windows"):
        nodes = np.union1d(graph.pac, transfers_of_x30(graph)) if adds_signing else graph.pac
        position = ints(graph.steps.position[nodes])
        word = code.at(position)
        signs, is_pac = opcodes.signs_x30(word), opcodes.is_pac(word)
        windows = find_windows(code, regions, position, signs, is_pac)
    with timed("liveness"):
        liveness = Liveness(graph)
        if adds_signing:
            mark_stores(code, regions, graph, liveness)
        entries = Entries(binary, regions, graph, liveness)
        x30_live = signs & liveness.after(graph.node(position + windows.length), mask(X30))
        sp_borrowed = is_pac & liveness.after(nodes, SP_DISCARDED)
    with timed("spare"):
        # Without a paciasp or a frame record, an entry is not certain even if it is declared.
        starts = distinct(entries.certain, graph.node(regions.anchors) if adds_signing else ints())
        spare = Spare(code, regions, graph, liveness, swept.call_targets, starts, nodes, calls)
    with timed("paths"):
        forget_dead_addresses(graph, liveness)
        del liveness
        paths = Paths(graph, entries)
    with timed("proof"):
        groups = Groups(regions, graph, paths)
        slots = Slots(binary, regions, groups, graph, paths, nodes) if adds_signing else None
        kept = is_pac | slots.is_site if slots else slice(None)
        windowed = (windows.length > 0) | ~is_pac
        evidence = Evidence(binary, swept, regions, graph, paths, nodes[kept], windowed[kept])
        doubt = np.zeros(len(nodes), np.uint8)
        doubt[kept] = evidence.doubt
        paired = one_of(word, (opcodes.PACIASP, opcodes.AUTIASP)) & (doubt != Reason.DATA)
        proof = Proof(binary, swept, regions, groups, graph, paths, evidence, nodes[paired])
        fault, culprits = proof.fault, (proof.culprit, proof.how)
        if slots:
            # Data is no site here. But beside a real one, it could be a reload after all.
            beside = groups.holding(position[slots.is_site & (doubt != Reason.DATA)])
            kept = is_pac | (slots.is_site & beside[regions.at(position)])
            doubt[slots.is_site & (doubt == Reason.DATA)] = Reason.UNPROVEN_CODE
            adding = Adding(binary, swept, regions, groups, graph, paths, evidence, slots)
            fault = np.where(slots.wanted, adding.fault, fault)
            culprits = joined(proof.culprit, adding.culprit), joined(proof.how, adding.how)
    inner_jumps = joined(graph.decoded, graph.steps.position[paths.inner_jumps()])
    in_plt = member(ints(graph.steps.position[graph.plt]), position + 1)
    has_spare = spare.at_sites(groups, inner_jumps)
    if syscalls and len(calls):
        judged = Evidence(binary, swept, regions, graph, paths, calls, syscalls.look_like_code)
        syscalls.judge(origins, judged.doubt, spare.at_syscalls(groups, inner_jumps))
        has_spare &= ~member(syscalls.needing_x17, position)
    thrown = call_sites.pad != 0
    sites = Sites(
        *(position, word, regions.at(position), doubt, paths.solver.at[nodes], windows),
        *(x30_live, sp_borrowed, in_plt, has_spare),
        added=~is_pac,
        frame=slots.frame if slots else np.zeros(len(nodes), np.int64),
        opening=np.where(signs, position, slots.opening if slots else -1),
    )
    return Facts(
        regions=regions,
        saves=declared.saves,
        sites=sites.only(kept),
        states=paths.solver.facts,
        groups=groups,
        fault=fault,
        culprits=culprits,
        labels=labels,
        indirect_jumps=graph.indirect,
        decoded_jumps=graph.decoded,
        hidden_pads=regions.holding(regions.start[regions.of_fde[call_sites.unreadable]]),
        addressed=swept.addressed,
        allocations=_allocations(graph, paths),
        padded=(code.position(call_sites.begin[thrown]), code.position(call_sites.end[thrown])),
        syscalls=syscalls,
    )


def _labels(binary: Binary, swept: Sweep, regions: Regions, call_sites: CallSites) -> Marks:
    code, symbols = binary.code, binary.symbols
    exported = symbols.value[(symbols.type == STT_NOTYPE) & symbols.is_global]
    addresses = joined(*call_sites[:3], exported, binary.dynamic.pointers)
    others = joined(
        regions.start,
        regions.anchors,
        swept.addressed,
        swept.literals,
        code.positions_in(addresses),
    )
    others = others.clip(0, len(code.words)).astype(np.int32)
    return Marks(len(code.words) + 1, np.concatenate([swept.branch_targets, others]))


def _taken(binary: Binary, swept: Sweep, call_sites: CallSites) -> Ints:
    exported = binary.symbols.exported
    addresses = joined(call_sites.pad, exported, binary.dynamic.pointers)
    return joined(swept.addressed, swept.literals, binary.code.positions_in(addresses))


def _allocations(graph: Graph, paths: Paths) -> Ints:
    def adds_a_register(effect: Effect) -> bool:
        add = effect.operation
        return isinstance(add, Add) and add.target == SP and add.right not in (ZERO, VECTOR_LENGTH)

    def by_a_constant(state: State, effect: Effect) -> bool:
        amount = state.get(effect.operation.right) if isinstance(effect.operation, Add) else None
        return isinstance(amount, Number) and not amount.unknowns

    nodes = graph.with_effect(adds_a_register)
    return ints(graph.steps.position[nodes[paths.solver.ask(nodes, by_a_constant) == 0]])
