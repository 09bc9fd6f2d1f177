"""What one instruction does to what is known about SP and the return address.

A State is a set of facts such as "SP is 32 below where it started" and "the slot at -24 holds the
return address, signed with the first SP". `step` leads from one State to the next. States know
nothing of addresses, so all functions with the same frame share them, and each step is worked out
once for all of those.

    paciasp                     sp = sp      x30 = signed(sp)
    stp x29, x30, [sp, #-32]!   sp = sp-32   x30 = signed(sp)   [sp-24] = signed(sp)
    bl  f                       sp = sp-32   x30 = LINK         [sp-24] = signed(sp)
    ldp x29, x30, [sp], #32     sp = sp      x30 = signed(sp)   [sp-24] = signed(sp)
    autiasp                     sp = sp      x30 = PLAIN        [sp-24] = signed(sp)

Other values stored over a return address are ignored: that is the attack which the check stops.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

from . import disassembly as asm
from .disassembly import Instruction, decode, number


class Sum(NamedTuple):
    """The value that register `base` had at the start, plus bytes and SVE predicate lengths."""

    base: str
    """Empty for a constant."""
    offset: int = 0
    predicates: int = 0

    def plus(self, other: Sum | None) -> Sum | None:
        if not other or (self.base and other.base):
            return None
        offset, predicates = self.offset + other.offset, self.predicates + other.predicates
        return Sum(self.base or other.base, _wrapped(offset), _wrapped(predicates))

    def times(self, factor: int) -> Sum | None:
        if self.base:
            return None
        return Sum("", _wrapped(self.offset * factor), _wrapped(self.predicates * factor))


def _wrapped(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


class Signed(NamedTuple):
    """The function's own return address, signed."""

    modifier: Sum | None
    patched: bool
    guessed: bool = False
    """It has stayed in x30 over a guessed edge, which may have led into another function."""
    added: bool = False
    """Only its slot is signed, and a check is owed for as long as that is on the stack."""


class Address(Enum):
    PLAIN = auto()  # The function's own return address.
    LINK = auto()  # What a call left in x30. A path that returns to it cannot be taken.
    FOREIGN = auto()  # Loaded into x30 through an SP that is not this function's.


Value = Sum | Signed | Address
Place = str | Sum
"""A register, or the address of eight bytes."""


@dataclass(frozen=True, eq=False)
class State:
    """Made by `state`, so that equal ones are nearly always one object."""

    facts: frozenset[tuple[Place, Value]]
    owed: Signed | None
    """The signature that the path has made and not yet checked."""
    thorough: bool
    """All registers are followed, not only SP, x29 and x30."""

    @cached_property
    def known(self) -> dict[Place, Value]:
        return dict(self.facts)

    @cached_property
    def return_address(self) -> Value | None:
        value = self.known.get("x30")
        return None if isinstance(value, Sum) else value

    @cached_property
    def is_saved(self) -> bool:
        return any(isinstance(at, Sum) and isinstance(value, Signed) for at, value in self.facts)

    @cached_property
    def sp(self) -> Sum | None:
        value = self.known.get("sp")
        return value if isinstance(value, Sum) else None

    @cached_property
    def has_frame(self) -> bool:
        """The signed address is saved, and SP has not come back to where it signed."""
        modifier = self.owed and self.owed.modifier
        is_back = modifier and self.sp and self.sp.base == modifier.base and self.sp >= modifier
        return bool(self.owed) and self.is_saved and not is_back

    @cached_property
    def gist(self) -> tuple[object, ...]:
        """Paths that differ in this are kept apart where they meet."""
        return self.sp, self.return_address, self.owed

    @cached_property
    def distances(self) -> tuple[int | None, int | None]:
        """How far the slot with an added signature lies above SP, and above x29."""
        slot = next((at for at, value in self.facts if _is_added(at, value)), None)

        def above(base: Value | None) -> int | None:
            same = isinstance(slot, Sum) and isinstance(base, Sum) and slot[::2] == base[::2]
            return slot.offset - base.offset if same else None  # type: ignore[union-attr]

        return above(self.sp), above(self.known.get("x29"))

    def settled(self) -> State:
        """Once the slot with an added signature is off the stack, the plain x30 owes nothing."""
        above = self.distances[0]
        facts = self.facts
        if above is not None and above < 0:
            facts = frozenset(fact for fact in facts if not _is_added(*fact))
        is_gone = not any(_is_added(*fact) for fact in facts)
        return state(
            facts,
            None if is_gone and self.return_address is Address.PLAIN else self.owed,
            self.thorough,
        )

    def common(self, other: State) -> State:
        return state(self.facts & other.facts, self.owed, self.thorough)

    def where(self, place: Place, value: Value | None) -> State:
        facts = {**self.known, place: value}.items()
        return state(frozenset((p, v) for p, v in facts if v), self.owed, self.thorough)

    def signing(self, signed: Signed) -> State:
        """The first values of other registers matter only if SP has been set from one."""
        bases = ("", "sp", self.sp and self.sp.base)
        kept = ((at, v) for at, v in self.facts if not isinstance(v, Sum) or v.base in bases)
        return state(frozenset(kept), signed, self.thorough).where("x30", signed)

    def checking(self) -> State:
        return state(self.facts, None, self.thorough).where("x30", Address.PLAIN)


state = lru_cache(maxsize=1 << 14)(State)


def _is_added(place: Place, value: Value) -> bool:
    return isinstance(place, Sum) and isinstance(value, Signed) and value.added


ESCAPED = "escaped"
"""The place of a signed address that was stored outside the function's frame."""

_ALWAYS_FOLLOWED = ("sp", "x29", "x30", ESCAPED)
_COMPARED = "compared with sp"  # What the flags hold, in the loop that probes a large frame.
# Code that reads another register after a call knows that it is kept, as with GCC's -fipa-ra.
_CALLER_SAVED = frozenset(("x0", "x1", "x16", "x17", _COMPARED))
_MEMORY = re.compile(r"\[(\w+)(?:, (.+))?\](!?)$")
_LOADS, _STORES = ("ldr", "ldur", "ldp", "ldnp"), ("str", "stur", "stp", "stnp")
_PREDICATES = {"addvl": 8, "rdvl": 8, "cntb": 8, "cnth": 4, "cntw": 2, "cntd": 1, "addpl": 1}
_MAX_FACTS = 96


def start(thorough: bool) -> State:
    names = ["sp", *(f"x{index}" for index in range(30) if thorough)]
    facts: set[tuple[Place, Value]] = {(name, Sum(name)) for name in names}
    return state(frozenset(facts | {("x30", Address.PLAIN)}), None, thorough)


@lru_cache(maxsize=1 << 16)
def step(before: State, word: int) -> State:
    """Any instruction but a jump, a return, or one that signs, checks or strips x30."""
    registers = _Registers(before)
    if word == asm.BL:
        registers.call()
    else:
        registers.run(decode(word), word)
    if registers.has_saved_x30 and not before.thorough:
        # Compilers reload x30 in any case. So paths with and without a call can share a State.
        registers.known["x30"] = Address.LINK
    if registers.known == before.known:
        return before
    facts = frozenset(
        (place, value)
        for place, value in registers.known.items()
        if before.thorough or isinstance(place, Sum) or place in _ALWAYS_FOLLOWED
    )
    after = state(facts, before.owed, before.thorough)
    return after.settled() if before.owed and before.owed.added else after


def if_equal(before: State) -> State:
    """On the edge that a b.eq takes, or a b.ne does not."""
    other = before.known.get(_COMPARED)
    return before.where("sp", other) if other else before


def _constant(value: Value | None) -> int | None:
    return value.offset if isinstance(value, Sum) and not (value.base or value.predicates) else None


class _Registers:
    """The facts of a State while an instruction changes them."""

    def __init__(self, before: State) -> None:
        self.known, self._thorough = dict(before.known), before.thorough
        self.has_saved_x30 = False

    def read(self, operand: str) -> Value | None:
        if operand[0] == "#":
            return Sum("", number(operand))
        return Sum("") if operand == "xzr" else self.known.get(operand)

    def write(self, operand: str, value: Value | None) -> None:
        if operand[0] == "w":
            operand = "sp" if operand == "wsp" else "x" + operand[1:]
            constant = _constant(value)
            value = None if constant is None else Sum("", constant & 0xFFFFFFFF)
        if value and operand != "xzr":
            self.known[operand] = value
        else:
            self.known.pop(operand, None)

    def call(self) -> None:
        self.known = {at: value for at, value in self.known.items() if at not in _CALLER_SAVED}
        self.known["x30"] = Address.LINK

    def run(self, instruction: Instruction, word: int) -> None:
        mnemonic, operands = instruction
        if mnemonic not in _STORES:
            self.known.pop(_COMPARED, None)
        memory = next((i for i, operand in enumerate(operands) if operand[:1] == "["), None)
        if not mnemonic:
            self.write(f"x{word & 31}", None)
        elif memory is not None:
            self._transfer(instruction, memory)
        elif mnemonic == "cmp" and operands[0] == "sp" and len(operands) == 2:
            self.write(_COMPARED, self.read(operands[1]))
        else:
            for register in instruction.written:
                self.write(register, self._result(mnemonic, operands))

    def _result(self, mnemonic: str, operands: tuple[str, ...]) -> Value | None:
        if mnemonic in _PREDICATES:
            return self._scalable(mnemonic, operands)
        if mnemonic == "lsl" and operands[2][0] == "#":
            mnemonic, operands = "mov", (*operands[:2], f"lsl {operands[2]}")
        if mnemonic not in ("mov", "movz", "movk", "add", "sub", "mul"):
            return None
        shift = 0
        if operands[-1].startswith("lsl #"):
            operands, shift = operands[:-1], number(operands[-1][4:])
        first, last = self.read(operands[-2]), self.read(operands[-1])
        if shift:
            last = last.times(1 << shift) if isinstance(last, Sum) else None
        if mnemonic in ("mov", "movz"):
            return last
        if mnemonic == "movk":
            kept = _constant(self.read("x" + operands[0][1:]))
            first = None if kept is None else Sum("", kept & ~(0xFFFF << shift))
        if not isinstance(first, Sum) or not isinstance(last, Sum):
            return None
        if mnemonic == "mul":
            factor = _constant(last)
            return None if factor is None else first.times(factor)
        return first.plus(last.times(-1) if mnemonic == "sub" else last)

    def _scalable(self, mnemonic: str, operands: tuple[str, ...]) -> Sum | None:
        """Such as `addvl sp, sp, #-2`, `rdvl x13, #21` and `cntb x13, all, mul #2`."""
        if mnemonic.startswith("cnt") and operands[1:2] not in ((), ("all",)):
            return None
        factor = number(operands[-1].removeprefix("mul ")) if "#" in operands[-1] else 1
        length = Sum("", 0, _PREDICATES[mnemonic]).times(factor)
        base = self.read(operands[1]) if mnemonic.startswith("add") else Sum("")
        return base.plus(length) if isinstance(base, Sum) else None

    def _add(self, register: str, operand: str) -> Sum | None:
        base = self.read(register)
        amount = self.read(operand) if "," not in operand else None
        return base.plus(amount) if isinstance(base, Sum) and isinstance(amount, Sum) else None

    def _transfer(self, instruction: Instruction, memory: int) -> None:
        mnemonic, operands = instruction
        found = _MEMORY.match(operands[memory])
        base, offset, writes_back = found.groups() if found else ("xzr", None, "")
        address, after = self._add(base, offset or "#0"), operands[memory + 1 :]
        moved = self._add(base, after[0]) if after else address
        sp = self.known.get("sp")
        is_foreign = base == "sp" and not (isinstance(sp, Sum) and sp.base == "sp")
        loaded: dict[str, Value | None] = {}
        if mnemonic in _LOADS + _STORES and operands[0][0] == "x":
            for index, register in enumerate(operands[:memory]):
                slot = address.plus(Sum("", 8 * index)) if address and address.base else None
                if mnemonic in _STORES:
                    self._store(slot, register)
                elif slot and slot in self.known:
                    loaded[register] = self.known[slot]
                elif is_foreign and register == "x30":
                    loaded[register] = Address.FOREIGN
        for register in instruction.written:
            self.write(register, loaded.get(register))
        if writes_back or after:
            self.write(base, moved)

    def _store(self, slot: Sum | None, register: str) -> None:
        value = self.known.get(register)
        if isinstance(value, Signed):
            own = ("sp", value.modifier and value.modifier.base)
            if not slot or slot.base not in own:
                self.known[ESCAPED] = value
            self.has_saved_x30 = register == "x30"
        elif value is Address.LINK and not slot and not self._thorough:
            self.known[ESCAPED] = value  # It may stand for the signed address; see `step`.
        if not slot:
            return
        if isinstance(value, Signed | Address):
            if len(self.known) < _MAX_FACTS:
                self.known[slot] = value
        elif isinstance(self.known.get(slot), Sum | None):
            self.known.pop(slot, None)
            if isinstance(value, Sum) and value.base == "sp" and len(self.known) < _MAX_FACTS:
                self.known[slot] = value
