"""What must hold where a path signs, checks or leaves. Each rule gives the State that goes on."""

from __future__ import annotations

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from .disassembly import decode
from .graph import Role
from .tracking import ESCAPED, Address, Signed, State, Sum, Value, step


class Fault(Enum):
    # The code dies.
    OTHER_SP = "this check has another SP than the return address was signed with"
    NEVER_SIGNED = "this check meets a return address that is not signed"
    SIGNED_TWICE = "this signs a return address that is already signed"
    LEAVES_SIGNED = "this leaves the function with the return address still signed"
    CHECK_LEFT_ALONE = "left alone, but the prologue is patched"
    SIGN_LEFT_ALONE = "patched, but the prologue is left alone"
    # The code may work, but there is no proof.
    OTHER_STACK = "this check meets an address from another stack"
    UNKNOWN_SP = "cannot prove that this check has the SP that the return address was signed with"
    UNKNOWN_ADDRESS = "cannot prove that x30 holds the function's own return address here"
    UNCHECKED = "this leaves the function without a check of the return address"
    ESCAPES = "the signed return address has been stored outside the function's frame"
    NOT_THE_ENTRY_SP = "cannot prove that this stub's modifier is the function's entry SP"
    MASK_TOO_NARROW = "a mask stands for this xpaclri, which may meet a signature made by the CPU"


CERTAIN = frozenset(list(Fault)[: list(Fault).index(Fault.OTHER_STACK)])


class Outcome(NamedTuple):
    state: State | None
    """None where the path ends, or cannot have been taken."""
    fault: Fault | None = None
    patched: bool = False
    """A patched site takes part."""


IMPOSSIBLE = Outcome(None)


@lru_cache(maxsize=1 << 16)
def apply(before: State, role: int, word: int, may_stay: bool) -> Outcome:
    """`may_stay` says that the function has code which only an indirect jump can reach."""
    if role in (Role.JUMP, Role.TABLE_JUMP):
        return _jump(before, word, role == Role.TABLE_JUMP or (may_stay and not before.is_saved))
    if role == Role.RETURN:
        return _return(before, word)
    if role == Role.TRAP:
        return Outcome(_after_guess(before)) if before.owed else IMPOSSIBLE
    address = before.return_address
    if role in (Role.STRIP, Role.MASK):
        return _strip(before, role == Role.MASK)
    if role in (Role.CHECK, Role.CHECK_LEFT_ALONE):
        is_stray = address is Address.LINK and before.thorough
        return IMPOSSIBLE if is_stray else _check(before, role == Role.CHECK)
    if role == Role.OTHER_PAC and address is None:  # On some other value, as in OpenJDK.
        return Outcome(before.where("x30", None))
    if _has_strayed(before, address):
        return IMPOSSIBLE
    if role == Role.OTHER_PAC:
        mixed = isinstance(address, Signed) and address.patched
        return Outcome(before.where("x30", None), Fault.CHECK_LEFT_ALONE if mixed else None, mixed)
    return _sign(before, role == Role.SIGN)


@lru_cache(maxsize=1 << 16)
def apply_added(before: State, role: int, word: int, frame: int) -> Outcome:
    """For a displaced store or load, whose stub takes SP + `frame` for the modifier."""
    entry, address = Sum("sp"), before.return_address
    if role == Role.SAVE:
        at_entry = before.sp == Sum("sp", -frame)
        if not (at_entry and address is Address.PLAIN) and _has_strayed(before, address):
            return IMPOSSIBLE
        after = step(before.signing(Signed(entry, True, added=True)), word)
        after = after.where("x30", Address.PLAIN) if before.thorough else after
        fault = None if address is Address.PLAIN else Fault.UNKNOWN_ADDRESS
        return Outcome(after, fault or (None if at_entry else Fault.NOT_THE_ENTRY_SP), True)
    after = step(before, word)
    address, fault = after.return_address, None
    if address is Address.PLAIN:
        fault = Fault.NEVER_SIGNED
    elif not isinstance(address, Signed) or not address.added:
        fault = Fault.UNKNOWN_ADDRESS
    elif after.sp != Sum("sp", -frame):
        fault = Fault.NOT_THE_ENTRY_SP
    return Outcome(after.where("x30", Address.PLAIN).settled(), fault, True)


def _has_strayed(before: State, address: Value | None) -> bool:
    """Whether a path that returns to `address`, or signs it, has run into another function.

    That happens after a call that never returns, after a wrong guess, and where Clang sends the
    default of a switch, which it knows to be unreachable, to whatever follows the function.
    """
    if before.has_frame and (before.sp or before.thorough):
        return address is not Address.FOREIGN
    if isinstance(address, Signed):
        return address.guessed
    # In a quick walk, LINK may also stand for the signed address.
    return address is Address.LINK and (before.thorough or not before.owed)


def _after_guess(before: State) -> State:
    address = before.return_address
    if isinstance(address, Signed) and not before.has_frame:
        return before.where("x30", address._replace(guessed=True))
    return before


def _strip(before: State, only_masks: bool) -> Outcome:
    """A CPU's own signature can reach below bit 48, where a mask would leave it."""
    address = before.return_address
    after = before.where("x30", Address.PLAIN) if isinstance(address, Signed) else before
    is_safe = address is Address.PLAIN or (isinstance(address, Signed) and address.patched)
    is_safe |= address is Address.LINK and before.thorough
    return Outcome(after, Fault.MASK_TOO_NARROW if only_masks and not is_safe else None, True)


def _sign(before: State, patched: bool) -> Outcome:
    address = before.return_address
    if isinstance(address, Signed):
        return Outcome(None, Fault.SIGNED_TWICE, patched or address.patched)
    fault = None if address is Address.PLAIN else Fault.UNKNOWN_ADDRESS
    return Outcome(before.signing(Signed(before.sp, patched)), fault, patched)


def _check(before: State, patched: bool) -> Outcome:
    address, sp, fault = before.return_address, before.sp, None
    if address is Address.PLAIN:
        fault = Fault.NEVER_SIGNED
    elif not isinstance(address, Signed):
        fault = Fault.OTHER_STACK if address is Address.FOREIGN else Fault.UNKNOWN_ADDRESS
    elif address.patched != patched:
        fault = Fault.SIGN_LEFT_ALONE if patched else Fault.CHECK_LEFT_ALONE
    elif not sp or not address.modifier or sp.base != address.modifier.base:
        fault = Fault.UNKNOWN_SP
    elif sp != address.modifier:
        fault = Fault.OTHER_SP
    elif ESCAPED in before.known:
        fault = Fault.ESCAPES
    return Outcome(before.checking(), fault, patched or bool(before.owed and before.owed.patched))


def _return(before: State, word: int) -> Outcome:
    mnemonic, operands = decode(word)
    address, owed = before.known.get(operands[0] if operands else "x30"), before.owed
    if _has_strayed(before, address):
        return IMPOSSIBLE
    if mnemonic in ("retaa", "retab"):
        mixed = bool(owed and owed.patched)
        return Outcome(None, Fault.CHECK_LEFT_ALONE if mixed else None, mixed)
    if isinstance(address, Signed):
        return Outcome(None, Fault.LEAVES_SIGNED, address.patched)
    return Outcome(None, Fault.UNCHECKED, owed.patched) if owed else Outcome(None)


def _jump(before: State, word: int, stays: bool) -> Outcome:
    """With its frame gone and no sign of a jump table, a function jumps only to leave."""
    address, owed = before.return_address, before.owed
    target = before.known.get(f"x{word >> 5 & 31}")
    if isinstance(target, Signed) and not _has_strayed(before, target):
        return Outcome(None, Fault.LEAVES_SIGNED, target.patched)
    if not owed:
        return Outcome(None)
    may_have_switched = address is Address.FOREIGN and not before.thorough
    if (stays or before.has_frame) and not may_have_switched:
        return Outcome(_after_guess(before))
    if _has_strayed(before, address):
        return IMPOSSIBLE
    fault = Fault.LEAVES_SIGNED if isinstance(address, Signed) else Fault.UNCHECKED
    return Outcome(None, fault, owed.patched)
