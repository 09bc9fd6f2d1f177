"""Harden the files of a container, and of the containers in it."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

from .. import scratch
from ..api import Restoration
from ..elf.image import check_size
from ..errors import KpacError
from ..names import printable
from ..options import Scope
from ..results import FileResult, Results, Status
from . import bmap
from .budget import Budget
from .container import Container, Listing, Member, Role, Writing
from .databases import matching
from .files import explain, open_quietly
from .jobs import Job, Outcome, Rehearsal, Settings, failed, harden_elf, left_alone
from .registry import MAX_DEPTH, open_container
from .room import NoRoomError
from .runner import Runner
from .survey import Verdict, excuse, for_opening, holding, rules_in, survey, too_deep
from .views import Bytes, FileSink, OpenFile, Sink, Spool, View, copy

_BY_BUILD_ID = re.compile(r"(?:.*/)?lib/debug/(\.build-id/[0-9a-f]{2}/[0-9a-f]{2,126}\.debug)")
_BLOCK = 4096


class _NeedsChangeError(Exception):
    """Ends the look into a held container at the first file that is not as it should be."""


@dataclass(frozen=True)
class Level:
    """One level of nesting: how its files are hardened, and where they are reported."""

    settings: Settings
    runner: Runner
    budget: Budget
    results: Results
    matched: set[str]
    """Gathers the globs of --exclude and --include that match something."""
    containers: tuple[str, ...] = ()
    package: str = ""
    depth: int = 0
    is_held: bool = False
    """It lies in a container that must not change."""

    def report(self, result: FileResult) -> None:
        is_restored = result.restored in (Restoration.EXACT, Restoration.EQUIVALENT)
        if self.is_held and (is_restored or result.status in (Status.PLANNED, Status.FAILED)):
            raise _NeedsChangeError
        self.results.add(replace(result, containers=self.containers, package=self.package))

    def warn(self, text: str) -> None:
        """Of something that writing does."""
        where = printable("!".join(self.containers))
        if self.settings.write:
            self.results.warnings.append(f"{where}: {text}" if where else text)

    def for_members_of(self, container: Listing) -> Level:
        if container.is_tight and self.settings.rehearsal is Rehearsal.WHERE_TIGHT:
            return replace(self, settings=replace(self.settings, rehearsal=Rehearsal.HERE))
        return self

    def write(self, container: Container, sink: Sink, member: Member, outer: Level) -> bool:
        """Return whether it fits. A rehearsal reports one that does not, and goes on."""
        try:
            container.write(sink, self.writing(is_partition=member.role is Role.PARTITION))
        except NoRoomError as error:
            if self.settings.write:
                raise
            outer.report(failed(member.names, error))
            return False
        return True

    def writing(self, is_partition: bool = False) -> Writing:
        settings, runner = self.settings, self.runner
        return Writing(
            epoch=settings.epoch,
            level=settings.compress_level,
            threads=runner.processes,
            hardenings=frozenset(self.results.hardenings),
            progress=runner.progress,
            warn=self.warn,
            grow=settings.grow,
            is_partition=is_partition,
        )


def harden_members(
    container: Listing,
    names: tuple[str, ...],
    verdict: Verdict,
    outer: Level,
    inner: Level,
    stack: ExitStack,
) -> bool:
    """Give new contents to each member that can be hardened, and return whether any has them.

    The container has these `names` at the `outer` level. Its members are reported at the `inner`.
    """
    rules = outer.settings.rules
    inner_rules = rules_in(container, rules.inside(names))
    inner = replace(inner, settings=replace(inner.settings, rules=inner_rules))
    inner.matched.update(inner.settings.rules.matched)
    found = survey(container, inner.settings.rules, outer.budget)
    why = None if inner.is_held else holding(container, names, verdict, found, rules)
    if why is None:
        return _harden_found(container, found, inner, stack)
    # One that was hardened and then signed, or has no sites, is reported like any other.
    with closing(Results("", "")) as results:
        settings = replace(inner.settings, write=False, rehearsal=Rehearsal.NOWHERE)
        look = replace(inner, settings=settings, results=results)
        try:
            _harden_found(container, found, replace(look, is_held=True), stack)
        except _NeedsChangeError:
            outer.report(left_alone(names, why))
        else:
            inner.results.extend(results)
    return False


def _harden_found(
    container: Listing, found: list[tuple[Member, Verdict]], inner: Level, stack: ExitStack
) -> bool:
    spool = stack.enter_context(closing(Spool()))
    programs = {member: each for member, each in found if not each.format and not each.left_alone}
    for member, each in found:
        if each.left_alone:
            inner.report(left_alone(member.names, each.left_alone, member.contents))
    with _own_debug_files([member for member, _ in found], inner.settings) as settings:
        inner = replace(inner, settings=settings)
        for member, data in _harden_programs(container, list(programs), inner):
            start = spool.size
            spool.write(data)
            member.new = spool.since(start)
        for member, each in found:
            if each.format:
                member.new = harden_nested(member, each, inner, spool, container.is_wrapper)
                if member.new is not None:
                    container.check(member)
    changed = [(member, each) for member, each in found if member.new is not None]
    due = dict.fromkeys(text for _, each in changed for text in each.consequences)
    for text in _renew_block_maps(container, [m for m, each in changed if each.format], inner):
        due.pop(text, None)
    for text in (*due, *(matching.renew_in(container) if changed else ())):
        inner.warn(text)
    if changed and (signature := container.broken_by(member for member, _ in changed)):
        inner.warn(f"removed {signature}, which no longer matched; make it anew")
    if changed:
        # A package manager goes by versions, and RPM holds each time in its header too.
        for member in () if container.package else container.members:
            member.needs_new_time = bool(member.new and member.new.size == member.contents.size)
    return bool(changed)


def _renew_block_maps(container: Listing, images: list[Member], level: Level) -> Iterator[str]:
    """Yield the warnings that are no longer due."""
    maps = {n: m for m in container.members if images for n in m.names if ".bmap" in n}
    contents = {name: member.contents for name, member in maps.items()}
    for image in images if maps else ():
        assert image.new is not None
        versions = image.names[0], image.contents, image.new
        for name, text, void in bmap.renewed_beside(*versions, contents.get, level.budget.limit):
            container.check(maps[name])
            maps[name].new = text
            yield void


def harden_nested(
    member: Member, verdict: Verdict, level: Level, spool: Spool, wrapped: bool = False
) -> View | None:
    """The new contents of a member that is a container, appended to `spool`, if it changes.

    What goes wrong becomes the member's result, unless it concerns the container around it too.
    """
    assert verdict.format is not None
    if level.depth >= MAX_DEPTH:
        level.report(left_alone(member.names, too_deep()))
        return None
    # Its files' results count only once it has been written.
    with closing(Results("", "")) as pending:
        try:
            new = _harden_nested(member, verdict, replace(level, results=pending), spool, wrapped)
        except _NeedsChangeError:
            raise
        except Exception as error:
            refusal = explain(error)
            why = excuse(refusal, member, verdict.format, level.depth, wrapped)
            level.report(left_alone(member.names, why) if why else failed(member.names, refusal))
            return None
        level.results.extend(pending)
    return new


def _harden_nested(
    member: Member, verdict: Verdict, level: Level, spool: Spool, wrapped: bool
) -> View | None:
    assert verdict.format is not None
    with ExitStack() as stack:
        view = stack.enter_context(for_opening(member, level.budget))
        container = open_container(verdict.format, view, level.budget, stack)
        inner = replace(
            level,
            containers=level.containers if wrapped else (*level.containers, member.names[0]),
            package=container.package or level.package,
            depth=level.depth + 1,
        ).for_members_of(container)
        is_changed = harden_members(container, member.names, verdict, level, inner, stack)
        if not is_changed or not inner.settings.makes_contents:
            return None
        spool.skip(-spool.size % _BLOCK)  # Holes survive only as whole blocks.
        start = spool.size
        fits = inner.write(container, spool, member, level)
        return spool.since(start) if fits and level.settings.makes_contents else None


def harden_in_worker(verdict: Verdict, job: Job) -> Outcome:
    """The work for one small container of a directory. Its files are hardened one by one."""
    with ExitStack() as stack:
        view: View
        if isinstance(job.source, str):
            view = OpenFile(stack.enter_context(open_quietly(job.source)))
        else:
            view = Bytes(job.source)
        results = stack.enter_context(closing(Results("", "")))
        budget = Budget(view.size, job.settings.max_expanded)
        level = Level(job.settings, Runner(), budget, results, set())
        spool = stack.enter_context(closing(Spool()))
        new = harden_nested(Member(job.names, view), verdict, level, spool)
        data = new.read_all() if new else None
        return Outcome(list(results), data, tuple(results.warnings), frozenset(level.matched))


def _harden_programs(
    container: Listing, members: list[Member], level: Level
) -> Iterator[tuple[Member, bytes | bytearray | memoryview]]:
    wanted = []
    for member in members:
        try:
            check_size(member.contents.size)
            wanted.append(member)
        except KpacError as error:
            level.report(failed(member.names, error))

    def job_for(member: Member) -> Job:
        container.check(member)
        return Job(harden_elf, member.names, member.contents.read_all(), level.settings)

    with closing(level.runner.map(wanted, lambda each: each.contents.size, job_for)) as outcomes:
        for member, outcome in outcomes:
            level.report(outcome.results[0])
            if outcome.data is not None:
                yield member, outcome.data


@contextmanager
def _own_debug_files(members: list[Member], settings: Settings) -> Iterator[Settings]:
    """Let scopes and reports find the container's own DWARF, under names of hex digits only."""
    scopes = {
        settings.options.scope,
        *(dict(r.changes).get("scope") for r in settings.rules.by_path),
    }
    if not scopes & {Scope.ARRAY, Scope.CHAR} and not settings.detail:
        yield settings
        return
    with ExitStack() as stack:
        with scratch.writing():
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kpac-debug-"))
            for member in members:
                for match in filter(None, map(_BY_BUILD_ID.fullmatch, member.names)):
                    path = os.path.join(directory, match[1])
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with open(path, "wb") as file:
                        copy(member.contents, FileSink(file, True))
        directories = (*settings.options.debug_dirs, directory)
        yield replace(settings, options=replace(settings.options, debug_dirs=directories))
