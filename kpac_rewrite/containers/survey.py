"""Decide what is to be done with each file: harden it, open it, or leave it alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from ..errors import KpacError, MalformedError, UnsupportedError
from ..names import printable
from ..scratch import ScratchError
from . import globs, registry
from .budget import Budget, LimitError
from .builtin import Candidate, LeftAlone, Rule, consequences, is_candidate, unopened
from .container import Format, Listing, Member, MissingToolError, Role
from .files import ELF_MAGIC
from .formats import closed
from .formats.closed import Closed
from .formats.deb import Deb
from .rules import Rules
from .views import CHUNK, Spool, View, is_zero, skip_zeros

_MAX_BOOT_LOADER = 64 << 20
_SECTOR = 512


@dataclass(frozen=True)
class Verdict:
    """What is to be done with a file that belongs in the report."""

    format: type[Format] | None = None
    """What opens it, or None for an ELF file."""
    left_alone: LeftAlone | None = None
    held: LeftAlone | None = None
    """Why a container is left alone if it proves to hold anything to harden."""
    consequences: tuple[str, ...] = ()
    """The warnings that are due if it changes."""


def rules_in(container: Listing, rules: Rules) -> Rules:
    """The rules for its members, given those for the level at which it lies."""
    if not rules.globs:
        return rules
    names = {*container.names, *(name for member in container.members for name in member.names)}
    symlinks = container.names.symlinks()
    return globs.among(rules, names, symlinks, is_package=bool(container.package))


def survey(container: Listing, rules: Rules, budget: Budget) -> list[tuple[Member, Verdict]]:
    """The members that belong in a report."""
    exists = container.names.__contains__
    verdicts = (
        (member, judge(member, exists, rules, budget, container.is_for_booting))
        for member in container.members
    )
    return [(member, verdict) for member, verdict in verdicts if verdict]


def judge(
    member: Member,
    exists: Callable[[str], bool],
    rules: Rules,
    budget: Budget | None = None,
    is_for_booting: bool = False,
) -> Verdict | None:
    """The verdict on one file, or None if it is of no interest."""
    names, contents = member.names, member.contents
    if member.left_alone:
        return Verdict(left_alone=rules.excluded(names) or member.left_alone)
    probe = registry.probe(contents)
    is_elf = member.role != Role.PARTITION and any(is_candidate(name, probe.head) for name in names)
    found = None if is_elf else registry.recognise(probe)
    # A download that was cut short or is an error page must not pass for a file of no interest.
    if not is_elf and not found and names[0].endswith("_arm64.deb"):
        found = Deb
    if not is_elf and not found and member.role == Role.FILE:
        found = closed.without_magic(names[0], contents, is_quick_to_read=not member.expands)
    if not is_elf and not found and member.role == Role.FILE:
        return None
    file = Candidate(names, probe.head, contents, member.xattrs, exists, is_for_booting)
    if is_elf:
        why = rules.judge_by_name(file)
        is_read = why is None or why.rule == Rule.SELF_CHECKING
        if is_read and member.expands and budget is not None:
            budget.spend(contents.size)
        why = why or rules.judge_by_contents(file)
        return Verdict(None, why or member.held, None, () if why else consequences(file))
    if why := rules.judge_container(file, registry.may_hold_a_system(found, probe)):
        return Verdict(left_alone=why)
    if found is None or isinstance(found, Closed):
        if member.role == Role.PARTITION and found is None:
            return _raw_partition(member, rules)
        if found is None and probe.plain and is_zero(probe.plain):
            return None  # An empty layer.
        what, remedy = found or ("of an unknown kind", "exclude it if it holds no programs")
        return Verdict(left_alone=unopened(what, remedy))
    return Verdict(found, None, member.held or rules.hold(file), consequences(file))


def judge_input(file: Candidate, kind: type[Format], rules: Rules) -> Verdict:
    """The verdict on a container that the user named. `--exclude '*.tar'` means those in it."""
    held = rules.hold(file)
    if kind.is_package and (why := rules.excluded(file.names)):
        return Verdict(left_alone=why)
    return Verdict(kind, None, held if held and held.rule == Rule.SIGNED else None)


def holding(
    container: Listing,
    names: tuple[str, ...],
    verdict: Verdict,
    found: list[tuple[Member, Verdict]],
    rules: Rules,
) -> LeftAlone | None:
    """Why an open container must stay as it is, should any of its files need a change."""
    members = [member for member, each in found if not each.left_alone]
    if not members:
        return None
    if verdict.held or (signature := container.broken_by(members)) is None:
        return verdict.held
    text = f"a change would break {signature}; --ignore-rule signed removes that"
    why = LeftAlone(Rule.SIGNED, text, unopened=True)
    return why if rules.applies(names, why) else None


def excuse(
    error: KpacError, member: Member, kind: type[Format], depth: int, wrapped: bool
) -> LeftAlone | None:
    """What a failure inside a nested container means.

    It leaves the container unopened, or is an error of that file if the answer is None. If it
    concerns the container around it too, it is raised.
    """
    if isinstance(error, ScratchError) or (isinstance(error, LimitError) and depth) or wrapped:
        raise error
    if not isinstance(error, UnsupportedError):
        if member.role != Role.FILE:
            raise type(error)(f"{printable(member.names[0])}: {error.cause}", error.remedy)
        if kind.is_package or not isinstance(error, MalformedError | LimitError | MissingToolError):
            return None
    return unopened(error.cause, error.remedy)


def too_deep() -> LeftAlone:
    return unopened(f"nested more than {registry.MAX_DEPTH} deep", "harden it before it is packed")


@contextmanager
def for_opening(member: Member, budget: Budget) -> Iterator[View]:
    """A member's contents, such that reading them in any order is quick."""
    if not member.expands:
        yield member.contents
        return
    with closing(Spool()) as spool:
        budget.unpack_view(member.contents, spool)
        yield spool


def _raw_partition(member: Member, rules: Rules) -> Verdict | None:
    """Nearly every image has a raw partition to boot from, which must not fail a gate."""
    contents = member.contents
    if skip_zeros(contents, 0) >= contents.size or _is_swap(contents):
        return None
    what = "a partition with no known file system"
    why = LeftAlone(Rule.BOOT, f"{what}, with no AArch64 program outside any initramfs or archive")
    is_small = contents.size <= _MAX_BOOT_LOADER
    if not is_small or not rules.applies(member.names, why) or _holds_programs(contents):
        why = unopened(what, "harden its files before they go into it")
    return Verdict(left_alone=why)


def _is_swap(contents: View) -> bool:
    return any(contents.read(page - 10, 10) == b"SWAPSPACE2" for page in (4096, 16384, 65536))


def _holds_programs(contents: View) -> bool:
    """Files start at a sector. Look there for an AArch64 ELF file, or a SquashFS of a root."""
    for start, end in contents.stored(0, contents.size):
        for offset in range(start - start % _SECTOR, end, CHUNK):
            first_bytes = contents.read(offset, min(CHUNK, end - offset))[::_SECTOR]
            for match in re.finditer(b"[\x7fh]", first_bytes):
                page = contents.read(offset + match.start() * _SECTOR, 4096)
                is_elf = page.startswith(ELF_MAGIC) and page[18:20] == b"\xb7\0"
                # Every kernel image has one such file in it.
                if (is_elf and b"\0linux-vdso.so" not in page) or page.startswith(b"hsqs"):
                    return True
    return False
