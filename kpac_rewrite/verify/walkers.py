"""Checks the stubs that mask a stack walker's load. Each is three words, held to their listing."""

from __future__ import annotations

import re

import numpy as np

from ..arrays import ints
from ..coverage import Form
from . import disassembly as asm
from .cfi import ENTRY
from .frames import Frames
from .problems import Damage, Problems
from .record import Sites
from .routines import Block
from .text import Text

# The second word of a frame record, through a pointer to either word. Nothing is written back.
_LOADS = re.compile(
    r"ldr (x\d+), \[x\d+(?:, #8)?\]|ldp x\d+, (x\d+), \[x\d+\]|ldp (x\d+), x\d+, \[x\d+, #8\]"
)


def check(sites: Sites, text: Text, frames: Frames, block: Block, problems: Problems) -> None:
    for index in np.flatnonzero(sites.form == Form.WALK).tolist():
        address = int(sites.address[index])
        try:
            _check_site(address, int(sites.word[index]), text, frames, block)
        except Damage as damage:
            problems.add(address, damage.text)


def _check_site(address: int, word: int, text: Text, frames: Frames, block: Block) -> None:
    at, load = ints([address]), asm.show(word, address)
    if not (found := _LOADS.fullmatch(load)):
        raise Damage(f"`{load}` is masked, and loads no return address from a frame record")
    if not asm.is_b(text.at(at))[0]:
        raise Damage(f"expected a b to a stub, found `{asm.show(int(text.at(at)[0]), address)}`")
    stub, register = int(asm.targets(text.at(at), at)[0]), "".join(found.groups(""))
    listing = (load, f"and {register}, {register}, #0xffffffffffff", f"b #{address + 4:#x}")
    (row,) = frames.rows(at)
    for place, wanted in zip(range(stub, stub + 12, 4), listing, strict=True):
        if (shown := asm.show(block.word(place), place)) != wanted:
            raise Damage(f"its stub has `{shown}` at {place:#x}, and not `{wanted}`")
        own = block.row(place)
        if frames.fdes and not (own and own[:3] == (row or ENTRY)[:3] and own.masked):
            raise Damage(f"its stub does not unwind at {place:#x} as the load did")
