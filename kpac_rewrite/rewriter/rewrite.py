"""The rewriter's passes, in order. They end in Edits, and write nothing."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..analysis.binary import Binary
from ..analysis.code import Code
from ..analysis.facts import Facts
from ..analysis.prologues import left_out_marks
from ..arrays import Ints, ints
from ..coverage import Form, Notice, Reason, is_counted
from ..elf.image import Image
from ..elf.layout import Layout
from ..elf.writer import Piece
from ..options import Options
from ..timing import timed
from ..unwind.displaced import Saved
from ..unwind.encoding import unsupported
from . import forms
from .added_rules import fit_added
from .bindings import bind
from .deferring import analyse_for, rule_out_by_tables, rule_out_walkers
from .edits import Edits
from .placement import Placer, many_are_stranded
from .plan import Plan, Subject
from .record import Record
from .recording import record_of
from .selection import select
from .site_rules import Framed, fit_to_rules
from .stubs import Stubs
from .unwinding import NewTables
from .walking import with_walkers


class Rewrite(NamedTuple):
    binary: Binary
    facts: Facts
    record: Record
    edits: Edits | None
    """None if there is nothing to change."""


def rewrite(
    image: Image, options: Options, path: str | None, *, keeps_tables: bool = False
) -> Rewrite:
    """`keeps_tables` is for `bisect`: the old unwind tables are right only for the old code."""
    with timed("read"):
        binary = Binary(image, Code(image))
    facts = analyse_for(binary, options)
    with timed("walkers"):
        facts, notices = with_walkers(binary, facts)
        rule_out_walkers(facts)
    with timed("rules"):
        rule_out_by_tables(binary, facts)
    trapping = np.zeros(len(facts.regions), bool)
    while True:
        with timed("select"):
            selection = select(binary, facts, options, path, trapping)
            selection = replace(selection, notices=notices + selection.notices)
        plan, framed, saved = _plan(Subject(binary, facts, selection, options), path)
        if not _changes_anything(plan):
            return Rewrite(binary, facts, _idle_record(plan), None)
        rebuilds = not keeps_tables and _rebuilds_tables(plan)
        with timed("place"):
            placer = Placer(plan, rebuilds)
        if not len(traps := _wanting_stubs(placer.plan)):
            break
        # Skipping a function changes what its strips and unwind rules need, so all is chosen anew.
        trapping = trapping | facts.groups.holding(traps)
    with timed("edit"):
        return Rewrite(binary, facts, *_edit(placer, framed if rebuilds else None, saved))


def _plan(subject: Subject, path: str | None) -> tuple[Plan, Framed, dict[int, Saved]]:
    with timed("bind"):
        bindings = bind(subject.binary, subject.facts, subject.selection, subject.options, path)
    with timed("plan"):
        plan, saved = fit_added(forms.choose(subject))
        plan, framed = fit_to_rules(plan)
    return replace(plan, bindings=bindings), framed, saved


def _binds(plan: Plan) -> bool:
    return plan.bindings.change_code or plan.is_strict


def _changes_anything(plan: Plan) -> bool:
    is_idle = not _has_sites(plan) and np.all(plan.form == Form.SKIPPED) and not _binds(plan)
    return not is_idle and not plan.subject.selection.keeps_file


def _idle_record(plan: Plan) -> Record:
    notices = {Notice.NO_SITES} if _was_built_without_pac(plan) else set()
    return record_of(plan, notices | set(plan.subject.selection.notices))


def _rebuilds_tables(plan: Plan) -> bool:
    binary = plan.subject.binary
    has_stubs = _binds(plan) or np.any(plan.requests | plan.needs_stub)
    if not (has_stubs and len(binary.tables.start)):
        return False
    relocated, old = binary.dynamic.relocated_addresses, binary.tables.eh_frame
    if np.any((relocated >= old.start) & (relocated < old.stop)):
        raise unsupported("absolute addresses that the loader relocates")
    return True


def _wanting_stubs(plan: Plan) -> Ints:
    """The positions of the sites that have no stub, and cannot do without.

    An svc would replace a landing pad, or run on a stock kernel. A mask would leave a part of
    the signature that the CPU gives its function under `run`.
    """
    subject, anywhere = plan.subject, plan.subject.options.runs_anywhere
    found = (plan.form == Form.SVC) & (subject.needs_pad | anywhere)
    found |= (plan.form == Form.MASK) & subject.selection.sees_own_address & anywhere
    return ints(plan.sites.position[found])


def _edit(placer: Placer, framed: Framed | None, saved: dict[int, Saved]) -> tuple[Record, Edits]:
    """Without `framed`, the unwind tables stay as they are."""
    plan, binary = placer.plan, placer.plan.subject.binary
    stubs, record = Stubs(plan), record_of(plan)
    table_sizes, cuts = [], ints()
    if framed is not None:
        tables = NewTables(plan, stubs, framed, saved)
        builder = tables.builder(placer.spans_far)
        table_sizes = [builder.eh_frame_size, builder.eh_frame_hdr_size]
        cuts = tables.cuts
    layout, writer, home, places = placer.allocate(record.size, stubs.block.size, cuts, table_sizes)
    record.notices = tuple(sorted(_notices(plan, layout)))
    record.stubs = range(home.address, home.address + stubs.block.size - home.cut)
    record.front = range(home.front, home.front + home.cut)

    # eu-elflint wants an executable section in an executable segment, wherever the stubs went.
    pieces, erased = [Piece(b".kpac", layout.address, record.pack(), True)], []
    block = stubs.link(home).tobytes()
    if record.front:
        pieces.append(Piece(b".kpac.front", home.front, block[: home.cut], True))
    if record.stubs:
        pieces.append(Piece(b".kpac.text", home.address, block[home.cut :], True))
    if framed is not None:
        erased = [binary.tables.eh_frame, binary.tables.eh_frame_hdr]
        (eh_frame, hdr), starts = places, tables.starts(home)
        frames = builder.eh_frame(eh_frame, starts, tables.longer(home))
        pieces.append(Piece(b".eh_frame", eh_frame, frames))
        pieces.append(Piece(b".eh_frame_hdr", hdr, builder.eh_frame_hdr(hdr, eh_frame, starts)))
    words = stubs.edits(home)
    return record, Edits(writer, binary.code, words, pieces, erased, stubs.entry(home))


def _has_sites(plan: Plan) -> bool:
    return bool(is_counted(plan.kind, plan.reason).any())


def _was_built_without_pac(plan: Plan) -> bool:
    return not _has_sites(plan) and not len(left_out_marks(plan.subject.binary.code))


def _notices(plan: Plan, layout: Layout) -> set[Notice]:
    binary, regions = plan.subject.binary, plan.subject.facts.regions
    image = binary.image
    undescribed = not regions.has_fde[plan.sites.region[plan.requests]].all()
    conditions = {
        Notice.NO_SITES: _was_built_without_pac(plan),
        Notice.FAR_FROM_STUBS: many_are_stranded(plan),
        Notice.FRAME_WALKER: np.any(
            plan.subject.selection.walks & (plan.reason == Reason.OUT_OF_REACH)
        ),
        Notice.UNGUARDED: plan.unguarded,
        Notice.STRIP_FIRST: layout.table_moves and image.sections,
        Notice.DEBUG_FRAME: undescribed and image.section(b".debug_frame") is not None,
    }
    found = {notice for notice, holds in conditions.items() if holds}
    return found | set(plan.subject.selection.notices)
