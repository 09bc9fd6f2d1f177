"""Checks a hardened file without trusting the rewriter, and shares no code with it.

The record says where the sites are. Each is checked and undone, which gives back the original
code; the remaining checks ask whether the rewrite was safe for that code.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..arrays import Ints, ints, joined
from ..coverage import Kind
from ..errors import KpacError
from ..syscalls import Binding, Check, Syscall
from . import (
    constants,
    disassembly,
    flow,
    layout,
    pads,
    reasons,
    signing,
    spare,
    switches,
    unwinding,
)
from .binary import Binary
from .bindings import Bindings
from .flow import Flow
from .frames import Frames, erased_table
from .functions import Functions
from .holding import Stubs
from .numbers import Numbers
from .original import Comparison
from .patches import Patches
from .problems import Damage, Problem, Problems
from .record import Record, read_record
from .stashing import Stashing
from .tagging import Tagging
from .text import Text

__all__ = ["Problem", "Verdict", "verify"]


@dataclass(frozen=True)
class Verdict:
    hardened: bool
    """False for a file that passes because it has nothing to protect."""
    sites: int
    """How many signing and authenticating sites are patched."""
    problems: tuple[Problem, ...]
    """The first hundred."""
    problem_count: int
    release: str | None = None
    """The version that hardened it."""

    @property
    def passed(self) -> bool:
        return not self.problem_count


def verify(data: bytes, original: bytes | None = None) -> Verdict:
    """Check one ELF file. Raises KpacError if it, or `original`, cannot be read as one."""
    binary, problems, record = Binary(data), Problems(), None
    try:
        before = None if original is None else Binary(original)
    except KpacError as error:
        raise KpacError(f"its original: {error.cause}", error.remedy) from None
    try:
        if record := read_record(binary):
            _check_hardened(binary, record, before, problems)
        else:
            _check_plain(binary, before, problems)
    except Damage as damage:
        problems.add(damage.address, damage.text)
    sites = int(record.sites.protected.sum()) if record else 0
    release = record.release if record else None
    return Verdict(record is not None, sites, tuple(problems.listed), problems.count, release)


def _check_plain(binary: Binary, original: Binary | None, problems: Problems) -> None:
    if original is not None and original.data.obj != binary.data.obj:
        problems.add(None, "it is not hardened, yet differs from the original")
    text = Text(binary)
    words = (disassembly.PACIASP, disassembly.AUTIASP)
    candidates = text.where(lambda chunk: np.isin(chunk, words))
    if len(candidates) and not layout.copies_itself(binary):
        frames = Frames(binary)
        real = reasons.surely_code(binary, text, frames, Flow(text, frames, None), candidates)
        for address in candidates[real][:1].tolist():
            problems.add(address, f"not hardened: this is the first of {len(candidates)} sites")


def _changing_x17(calls: list[Syscall]) -> Ints:
    has_stub = (e for e in calls if e.check != Check.NONE or e.binding == Binding.ANNOUNCES)
    return ints([each.address for each in has_stub])


def _check_hardened(
    binary: Binary, record: Record, original: Binary | None, problems: Problems
) -> None:
    sites, new = record.sites, record.segment
    layout.check(binary, record, problems)
    frames = Frames(binary)
    if frames.fdes and (sites.protected.any() or record.syscalls):
        unwinding.check_index(frames, problems)
    appended = range(new.address, new.address + new.size)
    text = Text(binary, (appended, *record.stubs, frames.section, frames.header))
    held = Stubs(binary, record, text, frames, problems)
    patches = Patches(binary, held)
    patches.check()
    bindings = Bindings(record, text, frames, held.block, problems)
    bindings.check(binary.entry)
    patched = unwinding.by_fde(held, patches)
    patches.undo()
    bindings.undo()
    if held.has_bti:
        pads.check(binary, record, text, held.block, problems)

    code = Flow(text, frames, sites)
    code.take_cases(switches.find(binary, text, code))
    saves = sites.address[sites.kind == Kind.SAVE]
    functions = Functions(binary, text, frames, code, record.original_entry, saves)
    constants.check(binary, text, frames, code, functions, sites, problems)
    flow.check_windows(binary, text, frames, code, sites, patches.runs, problems)
    flow.check_x30_is_dead(code, *patches.prologue_calls, problems)
    lean, calls = held.taking("x16", "x17"), [each for each, _ in record.syscalls or ()]
    spare.check(
        text,
        frames,
        code,
        functions,
        (held.taking("x16"), held.taking("x17")),
        _changing_x17(calls),
        problems,
    )
    spare.check_x15(text, frames, code, functions, held.taking("x15"), problems)
    if record.syscalls is not None:
        Numbers(text, frames, code, functions, lean).check(binary, calls, problems)
    Tagging(text, code, functions, patches, problems).check(frames, patches.modifier)
    taken = joined(held.taking("x17"), _changing_x17(calls))
    Stashing(text, functions, sites, patches, taken).check(frames, code, problems)
    flow.check_not_mixed(frames, sites, problems)
    proof = signing.Proof(text, functions, sites, patches.modifier)
    signing.check(text, proof, sites, record.claims_proof, problems)
    if proof.slots:
        proof.slots.check(functions, sites, problems)
    reasons.check(binary, record, text, frames, code, proof, problems)
    unwinding.check_functions(frames, code, patched, record.keeps_cpu_signing, problems)
    del code
    if original is not None and read_record(original):
        if original.data.obj != binary.data.obj:
            raise Damage("the original is itself hardened, and differs from this file")
    elif original is not None:
        comparison = Comparison(original, binary, record, problems)
        old_frames = Frames(original, erased_table(original, binary))
        comparison.check(text, old_frames, frames)
        unwinding.compare(
            old_frames, frames, record.stubs, patched, record.keeps_cpu_signing, problems
        )
