"""One unit of work: bytes in, bytes and results out. A job writes no file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import partial

from ..api import harden, inspect, restore
from ..arrays import Buffer
from ..coverage import Coverage, Form
from ..elf.image import read_whole
from ..errors import DebugFileError, KpacError, UnsupportedError
from ..names import inert
from ..options import Hardening, Options
from ..results import Counts, FileResult, Status, skipped_groups
from ..scratch import ScratchError
from .builtin import LeftAlone, Rule
from .exposed import exposed
from .files import explain, open_quietly
from .rules import Rules
from .views import View


class Detail(IntEnum):
    """How much a report needs to know about each file."""

    COUNTS = 0
    SITES = 1
    CODE = 2


class Task(Enum):
    """What is done to each ELF file."""

    HARDEN = auto()
    RESTORE = auto()
    REHARDEN = auto()
    """Both: restore it if it is hardened, and harden that."""


class Rehearsal(Enum):
    """Where new contents are made although nothing is written, to learn their size."""

    NOWHERE = auto()
    WHERE_TIGHT = auto()
    """In the containers that they may not fit."""
    HERE = auto()


@dataclass(frozen=True)
class Settings:
    """What is the same for every file of a run."""

    options: Options = field(default_factory=Options)
    rules: Rules = field(default_factory=Rules)
    write: bool = True
    """False to find out only what a rewrite would do, or did."""
    detail: Detail = Detail.COUNTS
    epoch: int | None = None
    """SOURCE_DATE_EPOCH: no later time is written."""
    compress_level: int | None = None
    max_expanded: int | None = None
    task: Task = Task.HARDEN
    grow: int | None = None
    """The bytes to leave free in a file system, which may then grow."""
    rehearsal: Rehearsal = Rehearsal.NOWHERE

    @property
    def makes_contents(self) -> bool:
        return self.write or self.rehearsal is Rehearsal.HERE


@dataclass(frozen=True)
class Outcome:
    """What a job gives back."""

    results: list[FileResult]
    data: bytes | bytearray | memoryview | None = None
    """The new contents, or None if they stay as they are."""
    warnings: tuple[str, ...] = ()
    matched: frozenset[str] = frozenset()
    """The globs of --exclude and --include that match something in it."""
    fatal: ScratchError | None = None
    """Why the whole batch must stop."""


@dataclass(frozen=True)
class Job:
    """A file and the function that hardens it."""

    work: Callable[[Job], Outcome]
    names: tuple[str, ...]
    source: str | bytes
    """A path, or the contents."""
    settings: Settings


def run(job: Job) -> Outcome:
    """Do a job. Whatever goes wrong with the file becomes its result, and the batch carries on."""
    try:
        return job.work(job)
    except ScratchError as error:
        return Outcome([], fatal=error)
    except UnsupportedError as error:
        rule = Rule.DEBUG if isinstance(error, DebugFileError) else Rule.UNSUPPORTED
        return Outcome([left_alone(job.names, LeftAlone(rule, inert(error.cause)))])
    except Exception as error:
        return Outcome([failed(job.names, explain(error))])


def run_to_send(job: Job) -> Outcome:
    """`run`, with an outcome that can be pickled."""
    outcome = run(job)
    if isinstance(outcome.data, memoryview):
        return replace(outcome, data=bytes(outcome.data))
    return outcome


def left_alone(names: tuple[str, ...], why: LeftAlone, contents: View | None = None) -> FileResult:
    """With its `contents`, a file that checks its own bytes counts as unprotected."""
    is_exposed = why.rule == Rule.SELF_CHECKING and not why.unopened
    return FileResult(
        names[0],
        Status.LEFT_ALONE,
        links=names[1:],
        rule=why.rule,
        reason=why.text,
        unopened=why.unopened,
        exposed=exposed(contents) if contents and is_exposed else None,
    )


def failed(names: tuple[str, ...], error: KpacError) -> FileResult:
    reason = inert(f"{error.cause}; {error.remedy}")
    return FileResult(names[0], Status.FAILED, links=names[1:], reason=reason)


def read_elf(path: str) -> Buffer:
    with open_quietly(path) as file:
        return read_whole(file)


def harden_elf(job: Job) -> Outcome:
    """The work for one ELF file."""
    settings = job.settings
    path, data = (
        (job.source, read_elf(job.source)) if isinstance(job.source, str) else (None, job.source)
    )
    original, how = (data, "") if settings.task is Task.HARDEN else restore(data, path=path)
    if settings.task is Task.RESTORE:
        new, result = original, FileResult(job.names[0], Status.UNCHANGED, restored=how)
        return Outcome([result], None if new is data or not settings.makes_contents else new)
    options, rules = settings.rules.options_for(job.names, settings.options)
    detail, reasons = settings.detail > Detail.COUNTS, tuple(r.reason for r in rules if r.reason)
    result_of = partial(_result, job, reasons)
    if original is data and not settings.makes_contents:
        return Outcome([result_of(inspect(data, options, path=path, detail=detail))])
    new, coverage = harden(original, options, path=path, detail=detail)
    if original is data:
        return Outcome([result_of(coverage)], None if new is data else new)
    if memoryview(new) == memoryview(data):
        return Outcome([result_of(replace(coverage, already_hardened=True))])
    result = replace(result_of(coverage), restored=how)
    return Outcome([result], new if settings.makes_contents else None)


def _result(job: Job, reasons: tuple[str, ...], coverage: Coverage) -> FileResult:
    sites, detail, counts = coverage.sites, job.settings.detail, Counts.of(coverage)
    binds = counts.syscalls.bound or counts.syscalls.announcers or coverage.strict_syscalls
    if coverage.already_hardened:
        status = Status.HARDENED
    elif (sites["form"] == Form.SKIPPED).all() and not binds:
        status = Status.UNCHANGED
    else:
        status = Status.HARDENED if job.settings.write else Status.PLANNED
    kept = coverage if detail == Detail.CODE else replace(coverage, excerpts=None)
    return FileResult(
        job.names[0],
        status,
        links=job.names[1:],
        hardening=Hardening.of(coverage),
        already_hardened=coverage.already_hardened,
        policy=reasons,
        counts=counts,
        skipped=skipped_groups(coverage),
        notices=coverage.notices,
        matched_globs=coverage.matched_globs,
        coverage=kept if detail > Detail.COUNTS else None,
    )
