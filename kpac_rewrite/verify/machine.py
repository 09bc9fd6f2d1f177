"""Follows every path through a stub with symbolic registers.

It knows only instructions that leave the flags and the vector registers alone; any other is an
error. Stack slots are tracked by their offset from the first SP, and forgotten as soon as they lie
below SP, where a signal could overwrite them. Any other load gives a new unknown and is logged.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import terms
from .disassembly import Instruction, decode, number
from .problems import Damage
from .routines import Routine
from .terms import Term

REGISTERS = (*(f"x{index}" for index in range(31)), "sp")
HEADER = "tpidrro_el0"
KEY_PAGE = {16: "sign", 24: "auth"}
"""The routines whose addresses the header holds, by offset."""
VERSION_2, _SERVICE, _HARDWARE = 1 << 63, 1 << 62, 1 << 16
SVC_SIGN, SVC_AUTH_CACHED = 0x9AC, 0x9B1
_NR_WRITE, _NR_EXIT_GROUP, _NR_GETPID = 64, 94, 172
_KEY_PAGE_SCRATCH = ("x10", "x11", "x12", "x13")
_SHIFTS: dict[str, Callable[[Term, int], Term]] = {
    "lsl": terms.shift_left,
    "lsr": terms.shift_right,
    "asr": terms.shift_right_signed,
}
_MAX_STEPS = 50_000
_WORD = 0xFFFFFFFF
_ADDRESS = re.compile(r"\[(\w+)(?:, (#-?\w+))?\](!?)$")

Place = tuple[Routine, int]


class Access(NamedTuple):
    """A load or store outside the stack."""

    mnemonic: str
    address: Term
    value: Term
    step: int
    """The same for the two halves of a pair."""
    version_2: bool


@dataclass
class State:
    place: Place
    registers: dict[str, Term] = field(default_factory=lambda: {name: name for name in REGISTERS})
    stack: dict[int, Term] = field(default_factory=dict)
    accesses: tuple[Access, ...] = ()
    header: Term = "unread"
    """What TPIDRRO_EL0 held when it was last read. It may differ each time."""
    zero: frozenset[Term] = frozenset()
    nonzero: frozenset[Term] = frozenset()
    traps: tuple[int, ...] = ()
    """The immediates of the KPAC svc instructions so far."""
    modifier: Term | None = None
    """That of the last one."""
    stored: tuple[tuple[Term, Term], ...] = ()
    """What a displaced store has stored, and with which SP."""
    is_present: bool | None = None
    """Whether the kernel signs for files that could do without, once a header has shown it."""
    stock_kernel: bool = False
    complained: bool = False
    steps: int = 0
    loops: dict[Place, dict[str, Term]] = field(default_factory=dict)
    leaves_for: Term | None = None
    """At the end: "back" after a direct branch to the program, else the target's value."""

    def fork(self) -> State:
        return replace(
            self, registers=self.registers.copy(), stack=self.stack.copy(), loops=self.loops.copy()
        )

    def slot(self, offset: int) -> Term:
        return self.stack.get(offset, ("stack", offset))

    @property
    def is_version_2(self) -> bool:
        return terms.mask(self.header, VERSION_2) in self.nonzero

    def note_presence(self) -> bool:
        """False if this header contradicts an earlier one, as the kernel ABI rules out."""
        bits = (VERSION_2, _SERVICE, _HARDWARE)
        v2, service, hardware = (terms.mask(self.header, bit) for bit in bits)
        if v2 in self.nonzero:
            yes, no = hardware in self.zero, hardware in self.nonzero
        else:
            yes, no = (v2 in self.zero and service in known for known in (self.nonzero, self.zero))
        if self.is_present is None and (yes or no):
            self.is_present = yes
        return not (no if self.is_present else yes)

    def equal(self, left: Term, right: Term) -> bool:
        tests = (terms.xor(left, right), terms.subtract(left, right), terms.subtract(right, left))
        return left == right or not self.zero.isdisjoint(tests)

    def read(self, operand: str) -> Term:
        if operand[0] == "#":
            return number(operand) & terms.ALL_BITS
        if operand in ("xzr", "wzr"):
            return 0
        if operand[0] == "w":
            return terms.mask(self.registers["x" + operand[1:]], _WORD)
        return self.registers[operand]

    def write(self, operand: str, value: Term) -> None:
        if operand[0] == "w":
            operand, value = "x" + operand[1:], terms.mask(value, _WORD)
        if operand == "sp":
            top, bottom = terms.distance(value, "sp"), terms.distance(self.registers["sp"], "sp")
            if top is None or bottom is None or not -4096 <= top <= 0 or top & 15:
                raise Damage("it misaligns SP or moves it out of its own frame")
            for offset in range(bottom, top, 8):
                self.stack.pop(offset, None)
        elif operand not in self.registers:
            raise KeyError(operand)
        self.registers[operand] = value


def paths(routine: Routine, on_step: Callable[[State], None]) -> Iterator[State]:
    """The state in which each path leaves the stubs. `on_step` sees it before each instruction."""
    pending, budget = [State((routine, 0))], _MAX_STEPS
    while pending:
        state = pending.pop()
        if state.leaves_for is not None:
            if state.stock_kernel:
                raise Damage("it carries on although the kernel lacks KPAC")
            yield state
            continue
        budget -= 1
        current, index = state.place
        if budget < 0 or not 0 <= index < len(current.words):
            raise Damage("it does not end")
        on_step(state)
        instruction = decode(current.words[index])
        state.place, state.steps = (current, index + 1), state.steps + 1
        if current.store and current.store[0] == index:
            state.stored += ((state.read(current.store[1]), state.read("sp")),)
        try:
            pending += _step(state, instruction, current, index)
        except (KeyError, IndexError, ValueError):
            raise Damage(f"`{instruction}` has no place in a stub") from None


def _step(state: State, instruction: Instruction, routine: Routine, index: int) -> list[State]:
    mnemonic, operands = instruction
    if mnemonic in ("b", "bl", "cbz", "cbnz", "tbz", "tbnz"):
        return list(filter(State.note_presence, _branch(state, instruction, routine, index)))
    if mnemonic == "svc":
        return _trap(state, number(operands[0]))
    if mnemonic in ("ret", "br"):
        _jump(state, state.read(operands[0] if operands else "x30"))
    elif mnemonic in ("ldr", "ldar", "ldp", "str", "stlr", "stp"):
        _transfer(state, instruction)
    elif mnemonic == "adr":
        state.write(operands[0], terms.add(("start", routine), instruction.target(4 * index)))
    elif mnemonic == "mrs" and operands[1].lower() == HEADER:
        state.header = (HEADER, state.steps)
        state.write(operands[0], state.header)
    elif mnemonic == "xpaclri":
        state.write("x30", ("xpaclri", state.read("x30")))
    elif mnemonic in ("paciasp", "pacia1716"):
        pointer, modifier = ("x30", "sp") if mnemonic == "paciasp" else ("x17", "x16")
        state.write(pointer, ("pacia", state.read(pointer), state.read(modifier)))
    elif mnemonic == "autia1716":
        state.write("x17", ("autia1716", state.read("x17"), state.read("x16")))
    elif mnemonic not in ("nop", "yield"):
        state.write(operands[0], _compute(state, mnemonic, operands))
    return [state]


def _jump(state: State, target: Term) -> None:
    routine = terms.origin(target)
    if isinstance(target, tuple) and target[0] == "return":
        state.place = target[1]
    elif isinstance(target, tuple) and target[0] == "load" and _field(state, target) in KEY_PAGE:
        _ask_key_page(state, target, KEY_PAGE[_field(state, target)])
    elif isinstance(routine, tuple) and routine[0] == "start":
        offset = terms.distance(target, routine) or 0
        if 0 <= offset < 4 * len(routine[1].words) and not offset & 3:
            state.place = (routine[1], offset >> 2)
        else:
            state.leaves_for = target
    else:
        state.leaves_for = target


def _field(state: State, load: tuple[Term, ...]) -> int:
    return terms.distance(load[1], state.header) or 0


def _ask_key_page(state: State, entry: Term, routine: str) -> None:
    """The answer counts only once it is known not to be zero."""
    back, is_there = state.read("x14"), state.is_version_2 and entry in state.nonzero
    if not is_there or state.read("x16") != entry or terms.is_a(back, "load"):
        raise Damage("it enters the key page against the kernel ABI")
    state.write("x16", ("key page", routine, state.read("x17"), state.read("x15")))
    for register in _KEY_PAGE_SCRATCH:
        state.write(register, "garbage")
    _jump(state, back)


def _compute(state: State, mnemonic: str, operands: tuple[str, ...]) -> Term:
    kind, shift = "lsl", 0
    if operands[-1][:3] in _SHIFTS:
        operands, kind, shift = operands[:-1], operands[-1][:3], number(operands[-1][4:])
    *others, last = map(state.read, operands[1:])
    last = _SHIFTS[kind](last, shift)
    if mnemonic in ("mov", "movz"):
        return last
    if mnemonic == "movk":
        return terms.xor(terms.mask(state.read(operands[0]), ~(0xFFFF << shift)), last)
    (first,) = others
    if mnemonic == "and" and isinstance(last, int):
        return terms.mask(first, last)
    operations: dict[str, Callable[[Term, Term], Term]] = {
        "add": terms.add,
        "sub": terms.subtract,
        "eor": terms.xor,
        "orr": terms.either,
        "bic": terms.without,
        "mul": terms.multiply,
        "lsr": terms.shift_right,
    }
    return operations[mnemonic](first, last)


def _transfer(state: State, instruction: Instruction) -> None:
    mnemonic, operands = instruction
    count = 2 if mnemonic.endswith("p") else 1
    found = _ADDRESS.match(operands[count])
    if not found or (operands[0][0] != "x" and (count == 2 or mnemonic[0] == "s")):
        raise ValueError
    base, after = state.read(found[1]), operands[count + 1 :]
    start = terms.add(base, number(found[2] or "0"))
    values = [state.read(register) for register in operands[:count]]
    if found[3]:
        state.write(found[1], start)
    for half, register in enumerate(operands[:count]):
        address = terms.add(start, 8 * half)
        offset = terms.distance(address, "sp")
        if offset is None:
            value = ("load", address, state.steps) if mnemonic[0] == "l" else values[half]
            state.accesses += (Access(mnemonic, address, value, state.steps, state.is_version_2),)
        elif offset & 7 or offset < (terms.distance(state.registers["sp"], "sp") or 0):
            raise Damage(f"`{instruction}` is misaligned or reaches below SP")
        elif mnemonic[0] == "l":
            value = state.slot(offset) if offset >= 0 or offset in state.stack else "garbage"
        else:
            state.stack[offset] = values[half]
        if mnemonic[0] == "l":
            state.write(register, value)
    if after:
        state.write(found[1], terms.add(base, number(after[0])))


def _branch(state: State, instruction: Instruction, routine: Routine, index: int) -> list[State]:
    outcomes = []
    if instruction.mnemonic == "bl":
        state.write("x30", ("return", state.place))
    elif instruction.mnemonic != "b":
        value, other = state.read(instruction.operands[0]), state.fork()
        if instruction.mnemonic[0] == "t":
            value = terms.mask(value, 1 << number(instruction.operands[1]))
        if_zero, if_not = (state, other) if instruction.mnemonic[2] == "z" else (other, state)
        possible = {
            id(if_zero): value not in state.nonzero and not (isinstance(value, int) and value),
            id(if_not): value not in state.zero and value != 0,
        }
        if_zero.zero |= terms.zeroes(value)
        if_not.nonzero |= {value}
        outcomes = [other] if possible[id(other)] else []
        if not possible[id(state)]:
            return outcomes

    links = dict(routine.links)
    if index not in links:
        state.place = (routine, instruction.target(4 * index) // 4)
        if state.place[1] <= index and _has_looped(state):
            return outcomes
    elif callee := links[index]:
        state.place = (callee, 0)
    else:
        state.leaves_for = "back"
    return [*outcomes, state]


def _has_looped(state: State) -> bool:
    """Whether this is a loop's third round, which can add nothing. It must count down."""
    before, now = state.loops.get(state.place), state.registers
    state.loops[state.place] = now.copy()
    if before is None:
        return False
    changed = [name for name in REGISTERS if now[name] != before[name]]
    counters = [n for n in changed if now[n] == terms.mask(terms.add(before[n], -1), _WORD)]
    polled = [name for name in changed if terms.is_a(now[name], "load")]
    if not any(now[name] in state.nonzero for name in counters):
        raise Damage("it can wait for ever")
    if len(counters) + len(polled) < len(changed):
        raise Damage("its wait loop changes other registers")
    return True


def _trap(state: State, immediate: int) -> list[State]:
    call, first = state.read("x8"), state.read("x0")
    if immediate == 0 and state.stock_kernel and call == _NR_WRITE and first == 2:
        state.write("x0", "written")
        state.complained = True
        return [state]
    if immediate == 0 and state.complained and call == _NR_EXIT_GROUP and first == 126:
        return []
    if not SVC_SIGN <= immediate <= SVC_AUTH_CACHED or state.stock_kernel:
        raise Damage(f"it makes a stray system call, `svc #{immediate:#x}`")

    outcomes = [state]
    if not state.traps:
        if terms.mask(call, _WORD) != _NR_GETPID:
            raise Damage("a stock kernel would take its svc for an arbitrary system call")
        stock = state.fork()
        stock.stock_kernel, stock.nonzero = True, stock.nonzero | {"pid"}
        stock.write("x0", "pid")
        outcomes.append(stock)
    pointer, modifier = ("x30", "sp") if immediate <= SVC_SIGN + 1 else ("x16", "x17")
    answer = ("auth" if immediate & 1 else "sign", state.read(pointer), state.read(modifier))
    state.write(pointer, answer)
    state.modifier = answer[2]
    state.traps += (immediate,)
    return outcomes
