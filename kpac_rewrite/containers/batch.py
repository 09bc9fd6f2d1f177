"""Harden, or only examine, an input of any kind."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from .. import outputs
from ..errors import ClashError, KpacError
from ..names import printable
from ..outputs.metadata import NEEDS_ROOT, Metadata
from ..results import Results, Size, Status
from . import globs, kinds, single
from .builtin import HEADER_SIZE, NO_CODE, Candidate, Rule, consequences
from .files import io_error, naming, open_quietly
from .jobs import Job, Rehearsal, Settings, harden_elf, left_alone
from .runner import Runner
from .views import FileSink, Measure, NamedFile, OpenFile, Sink, Spool, View, copy

Write = Callable[[Sink], object]


def process(
    source: str, target: str | None, settings: Settings, runner: Runner, results: Results
) -> set[str]:
    """Fill `results`, whose kind says what `source` is, and write `target` unless it is None.

    A file inside the input that cannot be hardened becomes a result. If the input as a whole is
    refused, or the output cannot be written, KpacError is raised. Return the globs of the rules
    that match something.
    """
    if results.kind == kinds.TREE:
        from .tree import harden_tree

        return harden_tree(source, target, settings, runner, results)
    path = os.path.realpath(source)
    rules = globs.for_one_file(settings.rules, source, results.kind == kinds.ELF)
    settings, matched = replace(settings, rules=rules), set(rules.matched)
    try:
        with ExitStack() as stack:
            if target is not None and not outputs.is_special(target):
                stack.enter_context(
                    outputs.file_lock(target, partial(runner.progress, "waiting", 0, 0))
                )
            metadata = Metadata.read(path)
            file = single.candidate(path, OpenFile(stack.enter_context(open_quietly(path))))
            plain = None
            if results.kind == kinds.ELF:
                if target is not None and outputs.is_block_device(target):
                    raise ClashError("OUT is a block device, and IN no image", "name a file")
                write = _harden_elf(file, path, os.path.basename(source), settings, results)
            else:
                write, plain = _harden_container(
                    file, source, target, settings, runner, results, matched, stack
                )
            if target is None:
                if not results.size and not (results.is_plan or results.statuses[Status.FAILED]):
                    results.size = Size(file.contents.size, file.contents.size)
                elif write and results.kind == kinds.ELF:
                    _measured(write, file, results)(Measure())
                return matched
            results.size = Size(file.contents.size, file.contents.size)
            in_place = outputs.is_in_place(path, target)
            if write:
                # What lies beside the input still describes that, unless it is replaced.
                due = consequences(file if in_place else replace(file, exists=lambda _: False))
                write = _measured(plain or write, file, results)
                _store(path, target, write, metadata, settings, results, is_changed=True)
                void = (
                    () if results.kind == kinds.ELF else _map(file, path, target, settings, results)
                )
                results.warnings += (text for text in due if text not in void)
            elif in_place:
                outputs.clear_leftover(path)
            else:
                write = _measured(plain or _copying(file.contents), file, results)
                _store(path, target, write, metadata, settings, results)
    except Exception as error:
        if isinstance(error, KpacError) and error.path == path:
            error.path = None
        raise naming(error, source) from error
    return matched


def _copying(contents: View) -> Write:
    return lambda sink: copy(contents, sink)


def _measured(write: Write, file: Candidate, results: Results) -> Write:
    def measure(sink: Sink) -> None:
        write(counted := Measure(sink))
        results.size = Size(file.contents.size, counted.size)

    return measure


def _map(
    file: Candidate, path: str, target: str, settings: Settings, results: Results
) -> list[str]:
    """Give the output a block map if the input has one. Return the warnings that are not due."""
    from . import bmap

    def beside(name: str) -> View | None:
        other = os.path.realpath(os.path.join(os.path.dirname(path), name))
        return NamedFile(other, os.path.getsize(other)) if os.path.isfile(other) else None

    if outputs.is_special(target):
        return []
    void, in_place = [], outputs.is_in_place(path, target)
    new = NamedFile(os.path.realpath(target), os.path.getsize(target))
    versions = file.names[0], file.contents, new
    for name, text, warning in bmap.renewed_beside(*versions, beside, settings.max_expanded):
        old = os.path.realpath(os.path.join(os.path.dirname(path), name))
        renewed = old if in_place else bmap.name_for(target)
        if in_place or not outputs.is_in_place(old, renewed):
            _store(old, renewed, _copying(text), Metadata.read(old), settings, results, True)
            void.append(warning)
        else:
            results.warnings.append(
                f"{printable(name)} is the input's, and does not fit the output"
            )
    return void


def _harden_elf(
    file: Candidate, path: str, name: str, settings: Settings, results: Results
) -> Write | None:
    why = single.judge_elf(file, settings.rules)
    if why and why.rule in (Rule.EXCLUDED, Rule.PACKED):
        results.add(left_alone((name,), why))
        return None
    # The rewriter has more to say about what it cannot do than the rules have.
    if why and not why.by_header and why != NO_CODE and not name.endswith(".ko"):
        raise KpacError(why.text, f"leave it alone, or pass --ignore-rule {why.rule}")
    source = file.head[:HEADER_SIZE] if why and why.by_header else path
    settings = replace(settings, rules=settings.rules.inside(file.names))
    outcome = harden_elf(Job(harden_elf, (name,), source, settings))
    results.add(outcome.results[0])
    data = outcome.data
    return None if data is None else lambda sink: sink.write(data)


def _harden_container(
    file: Candidate,
    source: str,
    target: str | None,
    settings: Settings,
    runner: Runner,
    results: Results,
    matched: set[str],
    stack: ExitStack,
) -> tuple[Write | None, Write | None]:
    """What writes it if it has changed, and what writes it expanded if the target wants that."""
    from .budget import Budget
    from .container import Member
    from .nested import Level, harden_members
    from .packing import expands
    from .registry import open_container, unwrapped
    from .survey import judge_input

    names = tuple(file.names)
    is_expanded = target is not None and expands(source, target, file.contents)
    verdict = judge_input(file, kinds.format_of(file.contents, source), settings.rules)
    if verdict.left_alone:
        results.add(left_alone(names, verdict.left_alone))
        return None, None
    assert verdict.format is not None
    runner.progress("unpacking", 0, 0)
    budget = Budget(file.contents.size, settings.max_expanded)
    container = open_container(verdict.format, file.contents, budget, stack)
    results.kind = container.kind
    level = Level(settings, runner, budget, results, matched, depth=1).for_members_of(container)
    changed = harden_members(container, names, verdict, level, level, stack)
    is_late = settings.epoch is not None and container.has_time_after(settings.epoch)
    plain = None
    if is_expanded:
        inside = container.members[0].new or container.members[0].contents
        plain = _copying(
            unwrapped(inside, Budget(file.contents.size, settings.max_expanded), stack)
        )
    if target is None and changed and level.settings.rehearsal is Rehearsal.HERE:
        fits = level.write(container, measure := Measure(), Member(names, file.contents), level)
        if fits and not results.statuses[Status.FAILED]:
            results.size = Size(file.contents.size, measure.size)
    if changed or (is_late and not verdict.held):
        return lambda sink: container.write(sink, level.writing()), plain
    return None, plain


def _store(
    path: str,
    target: str,
    write: Write,
    metadata: Metadata,
    settings: Settings,
    results: Results,
    is_changed: bool = False,
) -> None:
    in_place, read = outputs.is_in_place(path, target), outputs.Stamp.of(metadata.status)
    try:
        if outputs.is_special(target):
            return _stream(path, target, read, write, is_whole=results.kind == kinds.ELF)
        lost = outputs.write_like(
            path,
            target,
            metadata,
            lambda file: write(FileSink(file, can_have_holes=True)),
            is_changed=is_changed,
            epoch=settings.epoch,
        )
    except OSError as error:
        raise io_error(error, "write", target) from None
    if lost.rights:
        results.warnings.append(f"could not keep {', '.join(lost.rights)}; {NEEDS_ROOT}")
    if in_place and metadata.status.st_nlink > 1:
        results.warnings.append(
            "its other hard links still hold the original; harden their directory to keep the links"
        )


def _stream(path: str, target: str, read: outputs.Stamp, write: Write, is_whole: bool) -> None:
    """A pipe or a device cannot take anything back, so it gets nothing until all is ready."""
    with closing(Spool()) as spool:
        if not is_whole:
            write(spool)
            write = _copying(spool)
        with outputs.rewriting(path, target, read, size=spool.size) as file:
            write(FileSink(file, can_have_holes=False))
