"""Checks the words at each site and the stubs that they lead to, then undoes the rewrite."""

from __future__ import annotations

import numpy as np

from ..arrays import Bools, Ints, Words, covered, distinct, ints, member, spans
from ..coverage import Form, Kind, Reason
from ..options import Mode
from . import disassembly as asm
from . import displaced, stubs, walkers, windows
from .binary import PF_X, Binary
from .cfi import ENTRY, TRACE_BIAS, Row
from .frames import Frames
from .problems import Damage, Problems
from .record import Record
from .routines import Block, Routine
from .stubs import Contract, Job
from .text import Text

_JOBS = {
    asm.PACIASP: Job.SIGN,
    asm.AUTIASP: Job.AUTH,
    asm.XPACLRI: Job.STRIP,
    asm.AUTIA1716: Job.STRIP_X17,
}
_FORMS = {
    (asm.PACIASP, Kind.SIGN): (Form.CALL, Form.DETOUR, Form.SVC),
    (asm.AUTIASP, Kind.AUTH): (Form.CALL, Form.DETOUR, Form.SVC),
    (asm.XPACLRI, Kind.STRIP): (Form.MASK, Form.DETOUR),
    (asm.AUTIA1716, Kind.STRIP): (Form.MASK, Form.DETOUR),
}


class Patches:
    """After `check`, `slot` and `modifier` hold each call-form site's request, and `modifier`
    that of each added one too.

    `lean` then has the addresses of the sites whose stubs leave x16 or x17 changed.
    """

    def __init__(
        self, binary: Binary, record: Record, text: Text, frames: Frames, problems: Problems
    ) -> None:
        self._binary, self._record, self._sites = binary, record, record.sites
        self._text, self._frames, self._problems = text, frames, problems
        self.slot, self.modifier = np.zeros((2, len(record.sites.address)), np.int64)
        self.lean: list[int] = []
        self._traces: list[tuple[int, int, int]] = []
        self.hops = self._sites.address[self._sites.reason == Reason.LENDS_HOP] + 4
        self._relays = dict(zip(self.hops.tolist(), self._targets(self.hops).tolist(), strict=True))
        self._check_table()

        words = [np.zeros(0, np.uint32)]
        for part in record.stubs:
            words.append(np.frombuffer(binary.read(part.start, len(part), "the stub block"), "<u4"))
            if not ((load := binary.load_at(part.start, len(part))) and load.flags & PF_X):
                raise Damage("the stub block is not executable", part.start)
        self.block = Block(record.stubs, np.concatenate(words), frames)
        self._leaf = (ENTRY,) if frames.fdes else ()

    def check(self) -> None:
        self._check_in_place()
        self._check_calls()
        self._check_detours()
        self._check_added()
        self._check_traces()
        walkers.check(self._sites, self._text, self._frames, self.block, self._problems)
        for address, word in self._record.guards.items():
            try:
                self._check_guard(address, word)
            except Damage as damage:
                self._problems.add(address, f"the guard is wrong: {damage.text}")
        if not self._record.strict_syscalls:
            self._check_entry()

    def undo(self) -> None:
        """Put the original's instructions back into the text."""
        sites, text = self._sites, self._text
        moved = spans((sites.first >> 2) + ~sites.signing, sites.window) << 2
        text.put(moved + np.repeat(np.where(sites.signing, 4, -4), sites.window), text.at(moved))
        guards = self._record.guards
        text.put(ints(list(guards)), np.array(list(guards.values()), np.uint32))
        patched = sites.form != Form.SKIPPED
        text.put(sites.address[patched], sites.word[patched])
        text.put(self.hops, asm.RET)

    def _check_table(self) -> None:
        """The claims that everything else relies on."""
        sites, record = self._sites, self._record
        patched = sites.form != Form.SKIPPED
        possible = ~patched
        for (word, kind), forms in _FORMS.items():
            possible |= (sites.word == word) & (sites.kind == kind) & np.isin(sites.form, forms)
        possible |= (sites.kind == Kind.STRIP) & (sites.form == Form.WALK)
        added = np.flatnonzero(sites.added)
        fits = displaced.kinds(sites.word[added]) == sites.kind[added]
        possible[added] = fits & np.isin(sites.form[added], (Form.DETOUR, Form.SKIPPED))
        possible[added] &= record.add_signing
        lends = sites.reason == Reason.LENDS_HOP
        possible &= ~lends | ((sites.kind == Kind.AUTH) & (sites.form == Form.DETOUR))
        first, last = sites.first[patched], (sites.last + 4 * lends)[patched]
        guards = ints([min(address, 1 << 62) for address in record.guards])
        traps = sites.address[sites.form == Form.SVC]
        others = guards[~member(traps, guards)]
        for wrong, text in (
            (sites.address[~possible], "the site has a form that its kind cannot have"),
            (first[~self._text.holds(first) | ~self._text.holds(last)], "a site is not in code"),
            (first[1:][first[1:] <= last[:-1]], "two sites claim the same words"),
            (guards[~self._text.holds(guards) | (guards & 3 != 0)], "a guard is not in code"),
            (others[covered(first, last + 4, others)], "a guard lies in a site's words"),
        ):
            if len(wrong):
                raise Damage(text, int(wrong[0]))
        calls = sites.form == Form.CALL
        if record.race_free:
            self._problems.add_each(sites.address[calls], "the call form in a race-free file")
        if record.runs_anywhere:
            self._problems.add_each(traps, "an svc in place, in a file that is to run anywhere")
            self._problems.add_each(guards, "a guard, in a file that is to run anywhere")
        elif record.mode is Mode.SVC:
            asks = sites.protected & (sites.form != Form.SVC) & ~sites.added
            self._problems.add_each(sites.address[asks], "a stub makes a request in svc mode")

    def _targets(self, addresses: Ints) -> Ints:
        return asm.targets(self._text.at(addresses), addresses)

    def _expect(self, addresses: Ints, right: Bools, what: str) -> Bools:
        wrong = addresses[~right]
        for address, word in zip(wrong.tolist(), self._text.at(wrong).tolist(), strict=True):
            self._problems.add(address, f"expected {what}, found `{asm.show(word, address)}`")
        return right

    def _check_in_place(self) -> None:
        sites = self._sites
        guarded = member(distinct(list(self._record.guards)), sites.address)
        for chosen, word in (
            ((sites.form == Form.SVC) & sites.signing & ~guarded, asm.SVC_SIGN),
            ((sites.form == Form.SVC) & ~sites.signing & ~guarded, asm.SVC_AUTH),
            ((sites.form == Form.MASK) & (sites.word == asm.XPACLRI), asm.MASK_X30),
            ((sites.form == Form.MASK) & (sites.word == asm.AUTIA1716), asm.MASK_X17),
        ):
            at = sites.address[chosen]
            self._expect(at, self._text.at(at) == word, f"`{asm.decode(word)}`")
        self._expect(self.hops, asm.is_b(self._text.at(self.hops)), "the b of a hop")

    def _routine(self, target: int) -> tuple[Routine, set[int]]:
        routine, exits = self.block.routine(self._relays.get(target, target))
        return routine, {self._relays.get(address, address) for address in exits}

    def _hold(self, routine: Routine, contract: Contract, target: int, site: int = 0) -> None:
        if self._record.runs_anywhere:
            contract = contract._replace(runs_anywhere=True)
        finding, target = stubs.examine(routine, contract), self._relays.get(target, target)
        if finding.fault:
            raise Damage(f"the stub at {target:#x} is wrong: {finding.fault}")
        if finding.is_lean:
            self.lean.append(site)
        for offset in finding.trace_words:
            place = target + offset + self.block.word(target + offset) - TRACE_BIAS - 4
            self._traces.append((site, target, place))

    def _check_calls(self) -> None:
        sites, text = self._sites, self._text
        calls = np.flatnonzero(sites.form == Form.CALL)
        branch = sites.branch[calls]
        calls = calls[self._expect(branch, asm.is_bl(text.at(branch)), "a bl to a trampoline")]
        shapes = sites.window[calls] << 1 | sites.signing[calls]
        starts, branches = sites.first + 4 * ~sites.signing, sites.branch
        for shape in distinct(shapes).tolist():
            chosen, signing = calls[shapes == shape], bool(shape & 1)
            at = starts[chosen, None] + 4 * np.arange(shape >> 1)
            words, targets = text.at(at), self._targets(branches[chosen])
            self._problems.add_each(
                at[asm.is_adrp(words) & (at >> 12 != (at + (4 if signing else -4)) >> 12)],
                "an adrp has slid into another page",
            )
            rows, which = _distinct_rows(np.column_stack([words, (targets >> 2).astype(np.uint32)]))
            requests = np.zeros((len(rows), 2), np.int64)
            for number, row in enumerate(rows.tolist()):
                try:
                    requests[number] = request = windows.request(
                        signing, tuple(words[row].tolist())
                    )
                    self._check_trampoline(int(targets[row]), signing, request)
                except Damage as damage:
                    self._problems.add_each(sites.address[chosen[[row]]], damage.text)
            self.slot[chosen], self.modifier[chosen] = requests[which].T

    def _check_trampoline(self, target: int, signing: bool, request: windows.Request) -> None:
        job = Job.SIGN if signing else Job.AUTH
        contract = Contract(job, self._record.mode, self._leaf, *request, returns=True)
        self._hold(self._routine(target)[0], contract, target)

    def _check_detours(self) -> None:
        sites, text = self._sites, self._text
        chosen = np.flatnonzero((sites.form == Form.DETOUR) & ~sites.added)
        at = sites.address[chosen]
        chosen = chosen[self._expect(at, asm.is_b(text.at(at)), "a b to a stub")]
        at, kinds = sites.address[chosen], sites.kind[chosen]
        lends = member(self.hops, at + 4)
        before_ret = (kinds == Kind.AUTH) & (lends | (text.at(at + 4) == asm.RET))
        own_rows = iter(self._site_rows(at[~before_ret], kinds[~before_ret]))
        columns = (c.tolist() for c in (at, self._targets(at), sites.word[chosen], before_ret))
        for address, target, word, may_return in zip(*columns, strict=True):
            rows = self._leaf if may_return else next(own_rows)
            try:
                routine, exits = self._routine(target)
                returns = may_return and not exits
                if not returns and (exits != {address + 4} or address + 4 in self._relays):
                    raise Damage(f"the stub at {target:#x} does not branch back to the next word")
                job, asks = _JOBS[word], word in (asm.PACIASP, asm.AUTIASP)
                contract = Contract(job, self._record.mode, rows, returns=returns, may_be_lean=asks)
                self._hold(routine, contract, target, address)
            except Damage as damage:
                self._problems.add(address, damage.text)

    def _check_added(self) -> None:
        sites, text, mode, block = self._sites, self._text, self._record.mode, self.block
        chosen = np.flatnonzero(sites.added & sites.protected)
        at = sites.address[chosen]
        chosen = chosen[self._expect(at, asm.is_b(text.at(at)), "a b to a stub")]
        at = sites.address[chosen]
        before_ret = text.at(at + 4) == asm.RET
        columns = (
            chosen,
            at,
            self._targets(at),
            sites.word[chosen],
            sites.kind[chosen],
            before_ret,
        )
        for row, index, address, target, word, kind, may_return in zip(
            self._frames.rows(at), *(column.tolist() for column in columns), strict=True
        ):
            try:
                if kind == Kind.SAVE:
                    routine, exits = block.routine(target)
                    request = displaced.save(routine, word, row, mode)
                elif block.word(target) != word:
                    raise Damage(f"its stub does not begin with `{asm.decode(word)}`")
                else:
                    first, target = block.row(target), target + 4
                    routine, exits = block.routine(target)
                    returns = may_return and not exits
                    request = displaced.reload(routine, first, word, row, mode, returns)
                if not request.contract.returns and exits != {address + 4}:
                    raise Damage(f"the stub at {target:#x} does not branch back to the next word")
                self.modifier[index] = request.contract.modifier
                self._hold(*request, target, address)
            except Damage as damage:
                self._problems.add(address, damage.text)

    def _check_traces(self) -> None:
        """A failed check must unwind from a place that has its SP, and is in its function.

        That is the word after a site of the same stub, or the last signing site before one. A stub
        that many functions share names its own ret.
        """
        sites, (site, stub, place) = self._sites, ints(self._traces).reshape(-1, 3).T
        signs = np.flatnonzero(sites.protected & (sites.signing | (sites.kind == Kind.SAVE)))
        if not len(site) or not len(signs):
            return
        last = signs[sites.address[signs].searchsorted(site) - 1]
        frame = self.modifier * sites.added
        is_prologue = (sites.address[last] == place) & (place < site)
        is_prologue &= self._frames.owner(place) == self._frames.owner(site)
        is_prologue &= (frame[last] == 0) & (frame[sites.address.searchsorted(site)] == 0)
        right = is_prologue | member(distinct(stub[place == site + 4]), stub)
        for index in np.flatnonzero(~right).tolist():
            at = int(place[index])
            is_own = self.block.holds(at) and not at & 3 and self.block.word(at) == asm.RET
            if not is_own:
                self._problems.add(int(site[index]), "its stub names another place for a backtrace")

    def _site_rows(self, addresses: Ints, kinds: Ints) -> list[tuple[Row, ...]]:
        """Older compilers do not describe epilogues, but autiasp has the frame that paciasp had."""
        frames, signs = self._frames, self._sites.address[self._sites.signing]
        if not frames.fdes:
            return [()] * len(addresses)
        owner = frames.owner(addresses)
        prologue = np.append(signs, 0)[signs.searchsorted(frames.starts[owner])]
        prologue = np.where((owner >= 0) & (frames.owner(prologue) == owner), prologue, 0)
        # In the call form, the row at a signing site is still that of its paciasp.
        others = frames.rows(np.where(kinds == Kind.AUTH, prologue, addresses))
        pairs = zip(frames.rows(addresses), others, strict=True)
        return [(own or ENTRY, other or ENTRY) for own, other in pairs]

    def _check_guard(self, address: int, word: int) -> None:
        sites, at = self._sites, ints([address])
        trap = np.flatnonzero((sites.address == address) & (sites.form == Form.SVC))
        if len(trap) and word != sites.word[trap[0]]:
            raise Damage("the record gives it another word than its site's")
        if len(trap):
            word = asm.SVC_SIGN if sites.signing[trap[0]] else asm.SVC_AUTH
        else:
            windows.check_displaced(word)
        if not asm.is_b(self._text.at(at))[0]:
            raise Damage("it is no b")
        target = int(self._targets(at)[0])
        routine, exits = self._routine(target)
        back = [index for index, callee in routine.links if callee is None]
        if exits != {address + 4} or len(back) != 1 or routine.words[back[0] - 1] != word:
            raise Damage(f"it does not run `{asm.decode(word)}` and branch back")
        words = (*routine.words[: back[0] - 1], asm.NOP, *routine.words[back[0] :])
        contract = Contract(Job.CHECK, self._record.mode, self._leaf)
        self._hold(Routine(words, routine.rows, routine.links), contract, target)

    def _check_entry(self) -> None:
        entry, original = self._binary.entry, self._record.original_entry
        if entry == original:
            is_bare = entry and entry not in self._record.guards and not self._record.runs_anywhere
            if self._binary.is_program and is_bare and self._sites.protected.any():
                self._problems.add(entry, "the entry point does not check the kernel")
            return
        try:
            contract = Contract(Job.CHECK, self._record.mode, self._leaf, distance=original - entry)
            self._hold(self._routine(entry)[0], contract, entry)
        except Damage as damage:
            self._problems.add(entry, f"the entry point: {damage.text}")


def _distinct_rows(table: Words) -> tuple[Ints, Ints]:
    """The index of one row of each value, and for every row which of those it equals."""
    whole = np.ascontiguousarray(table).view(np.dtype((np.void, 4 * table.shape[1]))).ravel()
    _, first, which = np.unique(whole, return_index=True, return_inverse=True)
    return ints(first), ints(which)
