"""Trace a command in the guest before and after hardening, and share the difference out.

Only the files that the first run executes are hardened. A function pays for what its stubs and the
key page run. A trap serves many misses, so all traps are shared out by who has missed.
"""

from __future__ import annotations

import os
import shlex
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..arrays import count_between
from ..containers.kinds import TREE, detect
from ..containers.walk import elf_files
from ..cycles import model, tracer
from ..cycles.cores import CORES
from ..cycles.places import Places, page_sums, stub_pages, stub_ranges
from ..cycles.prices import MISS_INSTRUCTIONS, Prices
from ..cycles.tracer import Blocks
from ..elf.image import Image
from ..errors import KpacError
from ..names import inert, printable
from ..options import Mode
from ..vm import guest
from ..vm.qemu import Machine
from ..vm.relay import Streams
from .profile import BOARD, MODEL, FileCosts, Run
from .survey import File, Subject, exactly

_SECOND_RUN_FAILED = 123  # As in traced.c.
_SHOWN_BYTES = 2000


@dataclass(frozen=True)
class Workload:
    job: guest.Job
    machine: Machine
    cold: bool
    """Run the command once only, and so count the reading of its files too."""
    board: Prices | None = None

    @property
    def prices(self) -> Prices:
        return self.board or model.PAPER[model.PI4]

    @property
    def title(self) -> str:
        booted = f"a boot of {self.job.boot}"
        return printable(shlex.join(self.job.command) if self.job.command else booted)

    def program_outside(self, tree: str) -> Path | None:
        """The command's own file, if the guest finds it in a shared directory."""
        name = self.job.command[0] if self.job.command else ""
        path = Path(self.job.cwd, name).resolve()
        shared = (each.resolve() for each in (self.job.cwd, *self.job.shares))
        if "/" not in name or not path.is_file() or path.is_relative_to(os.path.realpath(tree)):
            return None
        with path.open("rb") as file:
            is_elf = file.read(4) == b"\x7fELF"
        return path if is_elf and any(map(path.is_relative_to, shared)) else None


def measure(subject: Subject, workload: Workload, step: Callable[[str], None]) -> Run:
    with tempfile.TemporaryDirectory(prefix="kpac-profile-") as name:
        scratch, program = Path(name).resolve(), workload.program_outside(subject.source)
        paths = _code_of(subject.source, scratch / "original-files")
        lone = {program.name: program} if program else {}
        step("Running the original")
        before = _trace(workload, subject.source, program, scratch / "before", [])
        ran = _executed(before, paths | lone)
        for each in ran:
            if stub_ranges((paths | lone)[each].read_bytes()):
                raise KpacError("it is hardened already", "name the original", each)

        step(f"Hardening the {len(ran):,} files that ran")
        in_tree = [each for each in ran if each in paths]
        tree, files = _hardened(subject, in_tree, scratch / "tree", workload.prices)
        paths = _code_of(tree, scratch / "hardened-files", [each.raw_name for each in files])
        if program:
            alone = replace(subject, source=str(program))
            copy, own = _hardened(alone, lone, scratch / "program", workload.prices)
            program, paths[program.name], files = Path(copy), Path(copy), files + own
        if not any(each.protected for each in files):
            raise KpacError(
                "no function that it runs would be protected",
                "use --add-signing, or put the program in --root",
                workload.title,
            )

        step("Running it hardened")
        after = _trace(workload, tree, program, scratch / "after", paths.values())
        distinct = _without_copies(files, ran, workload.job.command)
        return _compared(workload, before, after, {paths[each.raw_name]: each for each in distinct})


def _code_of(source: str, directory: Path, names: list[str] | None = None) -> dict[str, Path]:
    """The ELF files of an input, by name. Those in a container are copied out."""
    found, is_tree = {}, detect(source) == TREE
    directory.mkdir()
    for file in elf_files(source):
        if file.error or (names is not None and file.name not in names):
            continue
        found[file.name] = path = Path(source, file.name)
        if not (is_tree and path.is_file()):
            found[file.name] = directory / str(len(found))
            found[file.name].write_bytes(file.contents.read_all())
    return found


def _executed(blocks: Blocks, paths: dict[str, Path]) -> dict[str, frozenset[int]]:
    """Each file that may have run, with the sums of its pages that did.

    Files can share pages, as ls and dir do. One that has only a part of another's did not run.
    """
    ran = frozenset(blocks["page_sum"].tolist()) - {0}
    found = {
        name: pages
        for name, path in paths.items()
        if (pages := ran.intersection(page_sums(path.read_bytes()).tolist()))
    }
    return {name: own for name, own in found.items() if not any(map(own.__lt__, found.values()))}


def _hardened(
    subject: Subject, names: Iterable[str], directory: Path, prices: Prices
) -> tuple[str, list[File]]:
    """A copy with those of the files hardened that are in cached mode. The others need no run."""
    directory.mkdir()
    target = directory / Path(subject.source).resolve().name
    files = subject.only(map(exactly, names)).survey(str(target))
    for each in files:
        if each.coverage.mode is not Mode.CACHED and not prices.round_trip(each.coverage.mode):
            remedy = "profile with --mode cached, or with --perf on the board"
            raise KpacError(f"the model has no price for mode {each.coverage.mode}", remedy)
    cached = [each.raw_name for each in files if each.coverage.mode is Mode.CACHED]
    if len(cached) < len(files):
        shutil.rmtree(directory)
        directory.mkdir()
        subject.only(map(exactly, cached)).harden(str(target))
    return str(target), files


def _without_copies(
    files: list[File], ran: dict[str, frozenset[int]], command: Sequence[str]
) -> Iterator[File]:
    """One file stands for all that a trace cannot tell apart; if the command names one, that."""
    named, alike = set(map(os.path.basename, command)), defaultdict[Hashable, list[File]](list)
    for each in sorted(files, key=lambda each: os.path.basename(each.raw_name) not in named):
        alike[ran.get(each.raw_name), each.build].append(each)
    for first, *others in alike.values():
        yield replace(first, copies=tuple(each.result.path for each in others))


def _trace(
    workload: Workload, tree: str, program: Path | None, directory: Path, hardened: Iterable[Path]
) -> Blocks:
    job, hardened = workload.job, list(hardened)
    directory.mkdir()
    files = tracer.Tracer(directory, stub_pages(hardened), boot=not job.command)
    command = [str(files.wrapper), *["-w"] * (bool(job.command) and not workload.cold)]
    if program:
        shutil.copy(program, directory / "bound")
        command += ["-b", job.command[0]]
    job = replace(job, command=[*command, "--", *job.command], shares=[*job.shares, directory])
    if job.boot:
        job = replace(job, boot=Path(tree))
    else:
        job = replace(job, root=Path(tree), cwd=_moved(job, Path(tree)), on_disk=True)
    with open(os.devnull, "rb") as nothing, tempfile.TemporaryFile() as output:
        streams = Streams(nothing.fileno(), output.fileno(), output.fileno())
        outcome = guest.run(job, replace(workload.machine, plugin=files.plugin), streams)
        if outcome.status:
            output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
            raise _failure(workload, outcome, output.read(), bool(hardened))
    return next(files.traces())


def _moved(job: guest.Job, tree: Path) -> Path:
    """A current directory inside the root is the same one in its copy."""
    cwd, root = job.cwd.resolve(), job.root and job.root.resolve()
    return tree / cwd.relative_to(root) if root and cwd.is_relative_to(root) else cwd


def _failure(workload: Workload, outcome: guest.Outcome, output: bytes, after: bool) -> KpacError:
    cause = outcome.problem or f"it ends with status {outcome.status}"
    remedy = "name a command that succeeds under `kpac-rewrite run`"
    if outcome.status == _SECOND_RUN_FAILED and not workload.cold:
        cause, remedy = "it fails when it is run a second time", "make it repeatable, or use --cold"
    elif outcome.status == guest.TIMED_OUT:
        remedy = "raise --timeout, or give it less to do"
    elif after:
        cause, remedy = f"once hardened, {cause}", "`kpac-rewrite bisect` finds the cause"
    lines = map(inert, output.decode(errors="replace").splitlines())
    return KpacError(cause, "\n  ".join([remedy, *lines]), workload.title)


def _compared(workload: Workload, before: Blocks, after: Blocks, files: dict[Path, File]) -> Run:
    percent, prices = 100 / tracer.instructions(before), workload.prices
    misses = after["in_key_page"] / MISS_INSTRUCTIONS + after["traps"]
    in_traps = after["in_traps"].sum() + prices.trap * tracer.traps(after)
    cycles = model.without_traps(after, prices) + in_traps * misses / max(misses.sum(), 1)
    overhead = 100 * model.by_counts(before, after, prices)
    costs, priced = list[FileCosts](), bool(workload.board)
    for trace in Places(files).split(after):
        file, blocks = files[trace.path], after[trace.rows]
        first = Image(trace.path.read_bytes()).addresses_at(trace.offsets)
        last = first + 4 * (blocks["length"] - 1)
        sites_run = blocks["runs"] * count_between(file.requesting_sites, first, last)
        added = cycles[trace.rows] * percent
        if round_trip := prices.round_trip(file.coverage.mode):
            added = sites_run * round_trip * percent
            overhead, priced = overhead + added.sum(), True
        function = file.holding(last) + 1
        totals, counts = (np.bincount(function, each)[1:] for each in (added, sites_run))
        paying = np.flatnonzero(totals).tolist()
        costs.append(
            file.costs({n: float(totals[n]) for n in paying}, {n: int(counts[n]) for n in paying})
        )
    cores = {core.name: round(100 * model.by_core(core, before, after), 3) for core in CORES}
    return Run(
        command=workload.title,
        source=BOARD if workload.board else MODEL,
        overhead=round(float(overhead), 3),
        setup=round(float(after["in_setup"].sum() * percent), 3),
        cores={} if priced else cores,
        files=sorted(costs, key=lambda each: -each.added),
    )
