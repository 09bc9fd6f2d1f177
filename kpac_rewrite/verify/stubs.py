"""What a stub must do, and the check that it does so on every path.

Nothing here knows the stubs that this release writes. The kernel ABI, which only grows, says which
values count as an answer: one from svc or the key page, a matching entry in a cache of either
version, or a reply from the mailbox or the accelerator. Where the kernel does not sign, it is the
CPU's.
"""

from __future__ import annotations

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from ..options import Mode
from . import machine, terms
from .cfi import ADDRESS_MASK, CFA, ENTRY, SP, UNDEFINED, X30, Row, Rule, trace_word
from .machine import KEY_PAGE, REGISTERS, Access, Place, State
from .problems import Damage
from .routines import Routine
from .terms import Term, add

_HASH, _MAILBOX, _ACCELERATOR, _SETS = 0, 8, 40, 64
_KEY_SHIFT, _SET_SHIFT, _ENTRY_SIZE = 16, 5, 16
_MASK_SHIFT, _POINTER_SHIFT, _FOLD_SHIFT = 44, 4, 10
_STATUS, _PLAIN, _TWEAK, _CIPHER, _SPINS = 0, 8, 16, 24, 32
_OP_SIGN, _OP_AUTH = 1, 2
_PL_PLAIN, _PL_TWEAK, _PL_CIPHER = 0x10, 0x18, 0x20
_TRAPS = dict.fromkeys(Mode, (0x9AE, 0x9AF)) | {Mode.CACHED: (0x9B0, 0x9B1)}
_PRESERVED = (*REGISTERS[19:30], "sp")
_SAME_ADDRESS = (("sign", "x30"), ("xpaclri", "x30"))
_MAX_FRAMES = 4
_WORD = 0xFFFFFFFF


class Job(Enum):
    SIGN = auto()
    AUTH = auto()
    STRIP = auto()
    STRIP_X17 = auto()  # For autia1716.
    CHECK = auto()  # Only refuse a stock kernel.


class Contract(NamedTuple):
    job: Job
    mode: Mode
    rows: tuple[Row, ...]
    """How the site unwinds, by any one of these. Empty in a file without unwind tables."""
    slot: int | None = None
    """The offset from SP of the address to work on; None for x30."""
    modifier: int = 0
    returns: bool = False
    """It ends with ret, not with a branch back."""
    distance: int | None = None
    """For an entry stub: how far on the program starts."""
    may_be_lean: bool = False
    """It may leave x16 and x17 changed, if they can be shown to be dead."""
    is_added: bool = False
    """Its function's rules do not mask x30 in its register. To sign is then to store."""
    runs_anywhere: bool = False
    """It must find out whether the kernel signs, and otherwise leave that to the CPU."""


class Finding(NamedTuple):
    fault: str | None
    """Why the routine breaks the contract, if it does."""
    is_lean: bool = False
    trace_words: frozenset[int] = frozenset()
    """The offsets from its start of the words that name a place for a backtrace."""


@lru_cache(maxsize=1 << 15)
def modifier_of(routine: Routine) -> int:
    """The distance from SP with which it asks the kernel."""
    for state in machine.paths(routine, lambda state: None):
        if (
            state.modifier is not None
            and (found := terms.distance(state.modifier, "sp")) is not None
        ):
            return found
    raise Damage("its stub never asks the kernel with a stack address")


@lru_cache(maxsize=1 << 15)
def examine(routine: Routine, contract: Contract) -> Finding:
    """A wrong result also unwinds wrongly, so that is named last."""
    misled: list[Place] = []
    trace_words: set[int] = set()

    def check_step(state: State) -> None:
        _check_step(state, routine, contract, trace_words)
        if contract.rows and not state.stock_kernel and not _unwinds_right(state, contract):
            misled.append(state.place)

    try:
        ends = list(machine.paths(routine, check_step))
        for state in ends:
            _check_end(state, routine, contract)
    except Damage as damage:
        return Finding(damage.text)
    if misled:
        return Finding(f"its unwind rules are wrong {4 * misled[0][1]} bytes into a routine")
    if contract.job not in (Job.STRIP, Job.STRIP_X17) and not any(state.traps for state in ends):
        return Finding("it never asks the kernel")
    must_not_trap = contract.job in (Job.SIGN, Job.AUTH) and contract.mode is not Mode.SVC
    if must_not_trap and all(state.traps or state.is_present is False for state in ends):
        return Finding(f"it always traps, which is not mode {contract.mode}")
    changed = (state.read(name) != name for state in ends for name in ("x16", "x17"))
    is_lean = contract.may_be_lean and any(changed)
    return Finding(None if ends else "it never returns", is_lean, frozenset(trace_words))


def _operands(contract: Contract) -> tuple[Term, Term]:
    pointer = "x30" if contract.slot is None else ("stack", contract.slot)
    return pointer, add("sp", contract.modifier)


def _check_end(state: State, routine: Routine, contract: Contract) -> None:
    if contract.runs_anywhere and state.traps and not state.is_present:
        raise Damage("it traps before it knows that the kernel signs")
    result = state.read("x30") if contract.slot is None else state.slot(contract.slot)
    if contract.is_added and contract.job is Job.SIGN:
        if [sp for _, sp in state.stored] != ["sp"]:
            raise Damage("it does not run the displaced store once, with its site's SP")
        x30, result = result, state.stored[0][0]
        if x30 not in ("x30", terms.address_bits(result)):
            raise Damage("it changes x30")
    free = (
        {"x30"} if contract.distance is None and not contract.may_be_lean else {"x16", "x17", "x30"}
    )
    if contract.job is Job.STRIP_X17:
        _check_x17(state)
        free = {"x17"}
    elif not _is_result(state, result, contract):
        if contract.job is Job.CHECK:
            raise Damage("it changes x30, or skips the check of the kernel")
        where = "x30" if contract.slot is None else f"[sp, #{contract.slot}]"
        verb = {Job.SIGN: "sign", Job.AUTH: "authenticate", Job.STRIP: "strip"}[contract.job]
        modifier = "" if contract.job is Job.STRIP else f" with SP + {contract.modifier}"
        raise Damage(f"it does not {verb} {where}{modifier} on every path")
    if contract.job is not Job.CHECK and not set(state.traps) <= set(_TRAPS[contract.mode]):
        raise Damage(f"its svc does not belong to mode {contract.mode}")

    if changed := [r for r in REGISTERS if r not in free and state.registers[r] != r]:
        raise Damage(f"it changes {changed[0]}")
    if any(offset >= 0 and offset != contract.slot for offset in state.stack):
        raise Damage("it writes to its caller's frame")

    expected: Term = "back"
    if contract.distance is not None:
        expected = add(("start", routine), contract.distance)
    elif contract.returns:
        expected = result if contract.slot is None else "x30"
    if state.leaves_for != expected:
        raise Damage("it does not continue at the right place")


def _check_x17(state: State) -> None:
    """Where the CPU's autia1716 has changed x17, that stands, even if it marks a failure."""
    checked = ("autia1716", "x17", "x16")
    if state.equal(checked, "x17"):
        is_right = state.read("x17") in (terms.address_bits(checked), terms.address_bits("x17"))
    else:
        is_right = state.read("x17") == checked and terms.xor(checked, "x17") in state.nonzero
    if not is_right:
        raise Damage("it does not run autia1716, and strip x17 if that did nothing")


def _is_result(state: State, value: Term, contract: Contract) -> bool:
    pointer, modifier = _operands(contract)
    if contract.job is Job.CHECK:
        return value == pointer and bool(state.traps)
    if contract.job is Job.STRIP:
        return value == terms.address_bits(("xpaclri", pointer))
    if contract.runs_anywhere and not state.is_present:
        signature = ("pacia", terms.address_bits(pointer), modifier)
        toggled = terms.xor(pointer, terms.mask(signature, terms.ALL_BITS ^ ADDRESS_MASK))
        return state.is_present is False and value == toggled
    signing = contract.job is Job.SIGN
    answer = ("sign" if signing else "auth", pointer, modifier)
    if value == answer or (value == ("key page", *answer) and value in state.nonzero):
        return True
    ask = {Mode.CACHED: _is_cached, Mode.PACPL: _is_accelerated}.get(contract.mode, _is_reply)
    return ask(state, value, signing, pointer, modifier)


def _header_field(state: State, offset: int) -> Term:
    """The value last read from the thread's header."""
    address = add(state.header, offset)
    return next((a.value for a in reversed(state.accesses) if a.address == address), "unread")


def _entries(state: State, pointer: Term, modifier: Term) -> list[Term]:
    """The addresses of the two entries that may hold the pair."""
    if state.is_version_2:
        folded = add(pointer, terms.shift_right(pointer, _FOLD_SHIFT))
        indices = (
            add(modifier, terms.shift_left(pointer, _POINTER_SHIFT)),
            terms.subtract(modifier, terms.shift_left(folded, _POINTER_SHIFT)),
        )
        beyond = terms.shift_right_signed(state.header, _MASK_SHIFT)
        last = add(state.header, -_ENTRY_SIZE)
        return [terms.subtract(last, terms.without(index, beyond)) for index in indices]
    multiplier = _header_field(state, _HASH)
    key = terms.xor(modifier, terms.shift_left(pointer, _KEY_SHIFT))
    index = terms.shift_right(terms.multiply(key, multiplier), multiplier)
    first = add(add(state.header, terms.shift_left(index, _SET_SHIFT)), _SETS)
    return [first, add(first, _ENTRY_SIZE)]


def _is_cached(state: State, value: Term, signing: bool, pointer: Term, modifier: Term) -> bool:
    """`_check_access` has seen to it that each ldp outside the stack reads one entry."""
    halves = [access for access in state.accesses if access.mnemonic == "ldp"]
    for first, second in zip(halves[0::2], halves[1::2], strict=True):
        signed, check = first.value, second.value
        if signing:
            same = value == signed and terms.address_bits(terms.xor(signed, pointer)) in state.zero
        else:
            same = value == terms.address_bits(pointer) and state.equal(signed, pointer)
        names = (0,) if first.version_2 else (signed,) if signing else (signed, pointer)
        if same and any(state.equal(terms.xor(check, name), modifier) for name in names):
            return True
    return False


def _is_reply(state: State, value: Term, signing: bool, pointer: Term, modifier: Term) -> bool:
    """The kernel may wipe the mailbox between any two steps, so their order matters."""
    mailbox = _header_field(state, _MAILBOX)
    last = {
        (access.mnemonic[0], terms.distance(access.address, mailbox)): access
        for access in state.accesses
    }
    order = [("s", _TWEAK), ("s", _PLAIN), ("s", _STATUS)]
    order += [("l", _STATUS), ("l", _CIPHER), ("l", _TWEAK)]
    if not all(key in last for key in order):
        return False
    tweak, plain, request, status, cipher, kept = (last[key] for key in order)
    return (
        tweak.step <= plain.step < request.step < status.step < cipher.step <= kept.step
        and (request.mnemonic, status.mnemonic) == ("stlr", "ldar")
        and (plain.value, tweak.value) == (pointer, modifier)
        and request.value == (_OP_SIGN if signing else _OP_AUTH)
        and status.value in state.zero
        and value == cipher.value
        and state.equal(kept.value, modifier)
    )


def _is_accelerated(
    state: State, value: Term, signing: bool, pointer: Term, modifier: Term
) -> bool:
    """Exactly two stores and a load, each by itself, and 0 is no answer."""
    page = _header_field(state, _ACCELERATOR)
    made = [
        (access.mnemonic, offset, access.value)
        for access in state.accesses
        if (offset := terms.distance(access.address, page)) is not None
    ]
    tweak, result = ("str", _PL_TWEAK, modifier), ("ldr", _PL_CIPHER, value)
    request = (
        [("str", _PL_PLAIN, pointer), tweak] if signing else [tweak, ("str", _PL_CIPHER, pointer)]
    )
    return made == [*request, result] and value in state.nonzero


def _check_step(state: State, stub: Routine, contract: Contract, trace_words: set[int]) -> None:
    recent = [access for access in state.accesses[-2:] if access.step == state.steps]
    routine, index = state.place
    if (row := routine.rows[index]) and (at := trace_word(row.x30)) is not None:
        trace_words.add(_offset_in(stub, state.registers["x30"]) + at)
    if len(recent) == 1 and recent[0].mnemonic == "ldr" and _is_in(stub, recent[0].address):
        trace_words.add(_offset_in(stub, recent[0].address))
    elif recent:
        _check_access(state, recent, contract)
    if contract.slot is None and contract.job in (Job.SIGN, Job.AUTH):
        for value in state.stack.values():
            if value == "x30" if contract.job is Job.SIGN else _is_result(state, value, contract):
                raise Damage("it puts the unsigned address on the stack")


def _is_in(stub: Routine, address: Term) -> bool:
    origin = terms.origin(address)
    is_link = isinstance(origin, tuple) and origin[0] == "return" and origin[1][0] is stub
    return is_link or origin == ("start", stub)


def _offset_in(stub: Routine, address: Term) -> int:
    origin = terms.origin(address)
    if not isinstance(origin, tuple) or not _is_in(stub, address):
        raise Damage("its unwind rules look for the function where x30 does not point")
    start = 4 * origin[1][1] if origin[0] == "return" else 0
    return int(start + (terms.distance(address, origin) or 0))


def _check_access(state: State, accesses: list[Access], contract: Contract) -> None:
    mailbox = _header_field(state, _MAILBOX)
    loads = accesses[0].mnemonic[0] == "l"
    offset = terms.distance(accesses[0].address, state.header)
    if state.header not in state.nonzero and not state.is_version_2:
        allowed = False
    elif loads and len(accesses) == 1 and offset in (_HASH, _MAILBOX, _ACCELERATOR, *KEY_PAGE):
        allowed = True
    elif contract.mode is Mode.PACPL:
        page = _header_field(state, _ACCELERATOR)
        registers = (_PL_CIPHER,) if loads else (_PL_PLAIN, _PL_TWEAK, _PL_CIPHER)
        inside = all(terms.distance(access.address, page) in registers for access in accesses)
        allowed = inside and page in state.nonzero
    elif contract.mode is Mode.CACHED:
        entries = _entries(state, *_operands(contract))
        allowed = accesses[0].mnemonic == "ldp" and accesses[0].address in entries
    else:
        fields = (_STATUS, _TWEAK, _CIPHER, _SPINS) if loads else (_STATUS, _PLAIN, _TWEAK)
        inside = all(terms.distance(access.address, mailbox) in fields for access in accesses)
        # A wait budget of zero says that no service core is listening.
        budgets = (a.value for a in state.accesses if a.address == add(mailbox, _SPINS))
        served = any(terms.mask(budget, _WORD) in state.nonzero for budget in budgets)
        allowed = inside and mailbox in state.nonzero and (loads or served)
    if not allowed:
        raise Damage("it touches memory that the kernel ABI does not give it")


def _unwind(row: Row, registers: dict[str, Term], stack: dict[int, Term]) -> dict[str, Term]:
    """The caller's registers; "x30" is the return address before any masking."""

    def value(rule: Rule, cfa: Term) -> Term:
        if not isinstance(rule.base, int) or not CFA <= rule.base <= SP:
            return ("rule", rule)
        address = add(cfa if rule.base == CFA else registers[REGISTERS[rule.base]], rule.offset)
        if not rule.saved:
            return address
        offset = terms.distance(address, "sp")
        return ("memory", address) if offset is None else stack.get(offset, ("stack", offset))

    cfa = value(row.cfa, "garbage")
    caller = {REGISTERS[number]: value(rule, cfa) for number, rule in row.others if number < X30}
    return registers | caller | {"sp": cfa, "x30": value(row.x30, cfa)}


def _unwinds_right(state: State, contract: Contract) -> bool:
    """Unwinding out of the stubs must give what unwinding from the site gives."""
    (routine, index), registers, sites = state.place, state.registers, contract.rows
    for _ in range(_MAX_FRAMES):
        row = routine.rows[index]
        if row is None:
            raise Damage("no unwind rule covers it")
        if row.x30.base == UNDEFINED and contract.distance is not None:
            return True
        if trace_word(row.x30) is not None:
            # The function's rules take over, at a place that `Patches` checks.
            masked, sites = row.masked or not contract.is_added, (ENTRY,)
            row = row._replace(x30=dict(row.others).get(X30, Rule(X30)), masked=masked)
        registers = _unwind(row, registers, state.stack)
        address = registers["x30"]
        if not isinstance(address, tuple) or address[0] != "return":
            break
        routine, index = address[1][0], address[1][1] - 1

    for site in sites:
        wanted = _at_site(site)
        if row is None or row.signed or any(registers[name] != wanted[name] for name in _PRESERVED):
            continue
        if address == wanted["x30"]:
            in_x30 = address == "x30" and contract.job is Job.SIGN
            if row.masked or in_x30 or contract.slot is not None:
                return True
        elif wanted["x30"] == "x30" and contract.slot is None and row.masked:
            is_masked = isinstance(address, tuple) and address[::2] == ("and", ADDRESS_MASK)
            bare = address[1] if isinstance(address, tuple) and is_masked else address
            changed = isinstance(bare, tuple) and bare[:2] in _SAME_ADDRESS
            if changed or any(_is_result(state, each, contract) for each in (address, bare)):
                return True
    return False


@lru_cache(maxsize=256)
def _at_site(row: Row) -> dict[str, Term]:
    return _unwind(row, {name: name for name in REGISTERS}, {})
