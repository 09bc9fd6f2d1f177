"""The end of an epilogue, which LLVM's outliner shares among the functions that have it alike.

    ldp   x29, x30, [sp, #48]       the function reloads for itself,
    b     tail                      and jumps away with its frame
tail:
    ldp   x20, x19, [sp, #32]
    add   sp, sp, #64
    ret
"""

from __future__ import annotations

import numpy as np

from ..aarch64 import decoder, opcodes
from ..aarch64.arithmetic import sums
from ..aarch64.decoder import FP, SP, X30, mask
from ..aarch64.memory import access
from ..arrays import Bools, Ints
from .code import Code

_LONGEST_TAIL = 24  # Words.


def ends_an_epilogue(code: Code, at: Ints, frame: Ints, slot: Ints) -> Bools:
    """Whether the code at each position runs straight to a ret, and takes down just that frame.

    It must leave x30 and the slot alone. `frame` is the frame's size, and `slot` is relative to SP.
    """
    found, is_open = np.zeros(len(at), bool), np.ones(len(at), bool)
    for step in range(_LONGEST_TAIL):
        words = code.at(at + step)
        found |= is_open & (words == opcodes.RET) & (frame == 0)
        memory, added, (reads, writes) = access(words), sums(words), decoder.registers(words)
        adjusts = added.adjusts(SP)
        loads = memory.constant & memory.load & (memory.base == SP)
        end = memory.offset + ((1 + memory.pair) << memory.size)
        loads &= (end <= slot) | (memory.offset >= slot + 8)

        is_open &= (decoder.flow(words) == decoder.PLAIN) & ((reads | writes) & mask(X30) == 0)
        is_open &= adjusts | loads | ((reads | writes) & mask(SP, FP) == 0)
        if not is_open.any():
            break
        rise = np.where(adjusts, added.constant, loads * memory.writeback)
        frame, slot = frame - rise, slot - rise
    return found
