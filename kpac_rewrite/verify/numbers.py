"""Proves each bound number, in the code with the rewrite undone.

A binding is wrong if some path brings another number, or one that cannot be told.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Ints, distinct, ints, joined, member
from ..syscalls import Binding, Check, Syscall, Why
from . import disassembly as asm
from .binary import Binary
from .bindings import SVC
from .flow import Flow
from .frames import Frames
from .functions import Functions
from .problems import Damage, Problems
from .text import Text

_RT_SIGRETURN = 139
_ANNOUNCING = (Binding.ANNOUNCES, Binding.CALLS_SYSCALL)
_MOST_STEPS = 2_000_000  # For a file.
_REGISTER = re.compile(r"[xw](\d+|zr)$")
_WRITTEN_BACK = re.compile(r"\[x(\d+)(?:\], |.*\]!)")


@dataclass
class _Value:
    constants: set[int] = field(default_factory=set)
    parameters: set[tuple[int, int]] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)


class Numbers:
    """`lean` has the sites whose stubs change x17."""

    def __init__(
        self, text: Text, frames: Frames, flow: Flow, functions: Functions, lean: Ints
    ) -> None:
        self._text, self._frames, self._flow, self._functions = text, frames, flow, functions
        self._lean, self._steps = set(lean.tolist()), 0
        self._entries = set(joined(functions.declared, functions.called).tolist())
        direct = np.flatnonzero(flow.is_direct)
        direct = direct[np.argsort(flow.target[direct], kind="stable")]
        self._targets, self._sources = flow.target[direct], flow.at[direct]
        self._switches = defaultdict[int, list[int]](list)
        jumps = flow.at[asm.is_register_jump(flow.words) & (flow.words >> 5 & 30 != 16)]
        for jump, part in zip(jumps.tolist(), functions.part(jumps).tolist(), strict=True):
            self._switches[part].append(jump)

    def check(self, binary: Binary, sites: list[Syscall], problems: Problems) -> None:
        self._announcers = {each.address: each for each in sites if each.binding in _ANNOUNCING}
        self._used = set[int]()
        announced = ints(
            [at for at, e in self._announcers.items() if e.binding == Binding.ANNOUNCES]
        )
        self._callees = set(asm.targets(self._text.at(announced), announced).tolist())
        self._check_none_missed(sites, problems)
        self._check_nothing_enters(binary, sites, problems)
        for site in sites:
            try:
                self._check(site)
            except Damage as damage:
                problems.add(site.address, damage.text)
        for address, site in self._announcers.items():
            if site.binding == Binding.ANNOUNCES and address not in self._used:
                problems.add(address, "it announces to no system call")

    def _check_none_missed(self, sites: list[Syscall], problems: Problems) -> None:
        """Of those that are plainly code: in an FDE, and right after a mov to x8."""
        found = self._flow.at[self._flow.words == SVC]
        found = found[self._frames.owner(found) >= 0]
        found = found[self._text.at(found - 4) & 0x7FE0001F == 0x52800008]
        missed = found[~member(distinct([each.address for each in sites]), found)]
        missed = missed[self._is_reached(missed)]
        problems.add_each(missed, "this system call is left without a reason")

    def _is_reached(self, addresses: Ints) -> np.ndarray:
        flow = self._flow
        origin = flow.reach(self._frames.starts, ~asm.never_runs_on(flow.words), flow.jumps)
        found: np.ndarray = origin[flow.at.searchsorted(addresses)] >= 0
        return found

    def _check_nothing_enters(
        self, binary: Binary, sites: list[Syscall], problems: Problems
    ) -> None:
        """The branch that follows an svc leads to a check, which only the svc can pass."""
        after = ints([each.address + 4 for each in sites if each.check == Check.AFTER])
        # The end of a cancellation point is only compared with the PC.
        jumped_to = after[self._text.at(after) != asm.RET]
        references = self._flow.where(lambda words: asm.is_adr(words) | asm.is_literal_load(words))
        # `Bindings` has seen that these branches now lead past it.
        led_past = distinct(after, [e.address for e in sites if e.binding == Binding.BYPASSES])
        targets = self._targets[~member(led_past, self._sources)]
        entries = distinct(targets, list(self._entries), self._frames.landing_pads)
        taken = distinct(
            asm.targets(self._text.at(references), references), binary.relocated_pointers()
        )
        entered = distinct(after[member(entries, after)], jumped_to[member(taken, jumped_to)])
        problems.add_each(entered - 4, "other code leads into its check")

    def _check(self, site: Syscall) -> None:
        if site.binding == Binding.NUMBER:
            self._must_be(self._value(site.address, 8), site)
        elif site.binding == Binding.CALLERS:
            self._check_callers(self._value(site.address, 8), set())
        elif site.binding == Binding.CALLS_SYSCALL:
            self._must_be(self._value(site.address, 0), site)
            target = asm.decode(self._word(site.address)).target(site.address)
            target += 4 * (self._word(target) == asm.BTI_C)
            if not str(asm.decode(self._word(target + 4))).startswith("ldr x17, [x16"):
                raise Damage("it changes x9 and x15, in a call that does not go through the PLT")
        elif (
            site.why == Why.SIGRETURN
            and _RT_SIGRETURN not in self._value(site.address, 8).constants
        ):
            raise Damage("the reason for leaving this system call, sigreturn, does not hold")

    def _must_be(self, value: _Value, site: Syscall) -> None:
        if value.parameters or not value.constants <= set(site.numbers):
            found = "a parameter" if value.parameters else max(value.constants - set(site.numbers))
            raise Damage(f"its number may be {found}, to which it is not bound")

    def _check_callers(self, value: _Value, seen: set[tuple[int, int]]) -> None:
        """The value must be one parameter, and x17 must come along with it."""
        if value.constants or len(value.parameters) != 1:
            raise Damage("its number is not simply its callers'")
        for at in value.passed:
            if at in self._lean or 17 in _written(self._word(at)) or self._word(at) == SVC:
                raise Damage(f"the announcement in x17 is lost at {at:#x}")
        for entry, register in value.parameters - seen:
            seen.add((entry, register))
            for call in self._branches_to(entry):
                announcer = self._announcers.get(call)
                if announcer is None:
                    self._check_callers(self._value(call, register), seen)
                elif announcer.numbers:
                    self._must_be(self._value(call, register), announcer)
                self._used.add(call)

    def _word(self, address: int) -> int:
        return int(self._text.at(ints([address]))[0])

    def _branches_to(self, address: int) -> list[int]:
        first, end = self._targets.searchsorted((address, address + 1))
        found: list[int] = self._sources[first:end].tolist()
        return found

    def _value(self, address: int, register: int) -> _Value:
        value, waiting, seen = _Value(), [(address, register)], {(address, register)}
        while waiting:
            at, wanted = waiting.pop()
            if at in self._entries or (at in self._callees and wanted < 8):
                value.parameters.add((at, wanted))
                continue
            self._steps += 1
            if self._steps > _MOST_STEPS or not (earlier := self._before(at)):
                raise Damage(f"its number comes from before {at:#x}, where no path is known")
            for source in earlier:
                value.passed.add(source)
                for operand in _sources_of(self._word(source), wanted, source):
                    if operand.startswith("#") or operand.endswith("zr"):
                        value.constants.add(asm.number(operand) if operand[0] == "#" else 0)
                    elif (state := (source, int(operand[1:]))) not in seen:
                        seen.add(state)
                        waiting.append(state)
        return value

    def _before(self, address: int) -> list[int]:
        """Jump tables are not decoded, so they lead to what nothing else does."""
        found, at = self._branches_to(address), address - 4
        while self._word(at) == asm.NOP and not self._branches_to(at) and at not in self._entries:
            at -= 4
        is_call = asm.decode(self._word(at)).mnemonic == "bl"
        if self._runs_on(at) and not (is_call and self._word(address) == asm.PACIASP):
            return [address - 4, *found]
        return found or self._switches[int(self._functions.part(ints([address]))[0])]

    def _runs_on(self, address: int) -> bool:
        words = self._text.at(ints([address]))
        if not asm.is_bl(words)[0]:
            return not asm.never_runs_on(words)[0]
        frames, callee = self._frames, asm.targets(words, ints([address]))
        if (owner := frames.owner(callee)[0]) < 0 or frames.starts[owner] != callee[0]:
            return True
        at = np.arange(frames.starts[owner], frames.ends[owner], 4)
        body = self._text.at(at)
        targets = asm.targets(body, at)[asm.is_b(body) | asm.is_conditional(body)]
        returns = asm.is_register_branch(body) & ~asm.is_register_call(body)
        return bool(returns.any() or np.any(frames.owner(targets) != owner))


def _written(word: int) -> set[int]:
    found = asm.decode(word)
    named = [int(each[1:]) for each in found.written if each[1:].isdigit()]
    return {*named, *map(int, _WRITTEN_BACK.findall(str(found))), *[0] * (found.mnemonic == "svc")}


def _sources_of(word: int, register: int, address: int) -> tuple[str, ...]:
    """The operands, one of which is in the register after this instruction."""
    mnemonic, operands = found = asm.decode(word)
    if mnemonic and not mnemonic.startswith("bl") and register not in _written(word):
        return (f"x{register}",)
    if mnemonic == "orr" and operands[1].endswith("zr") and len(operands) == 3:
        return operands[2:]
    sources = operands[1:3] if mnemonic == "csel" else operands[1:]
    is_plain = all(each.startswith("#") or _REGISTER.match(each) for each in sources)
    if mnemonic in ("mov", "sxtw", "csel") and is_plain:
        return sources
    raise Damage(f"its number comes through `{found}` at {address:#x}")
