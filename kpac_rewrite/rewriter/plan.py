"""The plan: a form for every site. Plain data, from which the code and the reports both follow."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..aarch64 import opcodes
from ..analysis.binary import Binary
from ..analysis.facts import Facts, Sites
from ..arrays import Bools, Bytes, Ints, ints
from ..coverage import Form, Kind, Reason
from ..options import Options
from .bindings import Bindings
from .selection import Selection

NO_HOP = -1


@dataclass(frozen=True)
class Subject:
    """All that a choice of form may rest on."""

    binary: Binary
    facts: Facts
    selection: Selection
    options: Options

    @cached_property
    def returns(self) -> Bools:
        """For each site: it is an autiasp with a ret after it."""
        following = self.binary.code.at(self.facts.sites.position + 1)
        found: Bools = (self.selection.kind == Kind.AUTH) & (following == opcodes.RET)
        return found


@dataclass(frozen=True)
class Plan:
    """The arrays run parallel to those of ``sites``, but for ``guards``."""

    subject: Subject
    form: Bytes
    reason: Bytes
    hop_out: Ints
    """The position that relays the site's branch, or NO_HOP."""
    hop_back: Ints
    lean: Bools
    """If the site has a detour, its stub uses x16 and x17 without saving them."""
    guards: Ints = field(default_factory=ints)
    """Positions whose instruction runs only after a check of the kernel."""
    unguarded: bool = False
    """Some code can trap before any such check."""
    checks_entry: bool = False
    trace: Ints = field(default_factory=ints)
    """For a check: the position that the log and a backtrace show if it fails."""
    shares_returns: bool = False
    """For want of room, one stub serves "autiasp; ret" in all functions, and names none."""
    bindings: Bindings = field(default_factory=Bindings)

    @property
    def sites(self) -> Sites:
        return self.subject.facts.sites

    @property
    def kind(self) -> Bytes:
        return self.subject.selection.kind

    @property
    def is_strict(self) -> bool:
        """A program's entry point makes its process refuse unbound system calls."""
        options, binary = self.subject.options, self.subject.binary
        return (
            options.strict_syscalls and binary.is_program and not self.subject.selection.keeps_file
        )

    @cached_property
    def requests(self) -> Bools:
        """The sites that will sign or authenticate."""
        found: Bools = (self.form != Form.SKIPPED) & (self.kind != Kind.STRIP)
        return found

    @cached_property
    def branches_to_stub(self) -> Bools:
        """By a plain b, so that the stub must have the site's unwind rules."""
        found: Bools = (self.form == Form.DETOUR) | (self.form == Form.WALK)
        return found

    @cached_property
    def needs_stub(self) -> Bools:
        found: Bools = (self.form == Form.CALL) | self.branches_to_stub
        return found

    @cached_property
    def own_stub(self) -> Bools:
        """The detours that branch back, and so cannot share a stub."""
        found: Bools = self.branches_to_stub & ~self.subject.returns
        return found

    @cached_property
    def stub_key(self) -> Ints:
        """Equal for the other sites that share a stub: leanness, or kind, slot and frame."""
        _, slot, frame = self.sites.windows
        return np.where(
            self.form == Form.CALL, ints(self.kind) << 32 | slot << 16 | frame, self.lean
        )

    @cached_property
    def window(self) -> Ints:
        return np.where(self.form == Form.CALL, self.sites.windows.length, 0)

    def without_stubs(self, chosen: Bools | Ints, why: Reason) -> Plan:
        """The plan in which these sites take the form that needs none.

        Added signing has no such form, and its group is skipped. So is a walker's load.
        """
        form, reason = self.form.copy(), self.reason.copy()
        form[chosen] = np.where(self.kind[chosen] == Kind.STRIP, Form.MASK, Form.SVC)
        form[(form == Form.MASK) & self.subject.selection.walks] = Form.SKIPPED
        reason[chosen] = why
        sites, groups = self.sites, self.subject.facts.groups
        if len(failed := sites.position[sites.added & (form == Form.SVC)]):
            lost = groups.holding(failed)[sites.region] & sites.added
            form[lost], reason[lost] = Form.SKIPPED, why
        return replace(self, form=form, reason=reason)
