"""Three ways to turn the traces of an original and a hardened run into added run time.

Two are the cores. The third only counts: an instruction takes one cycle, and a trap or a mailbox's
answer takes its round trip with SipHash in table II of the KPAC paper (EMSOFT 2024). So a trap pays
for its instructions twice, and rcsc pays nothing for its stubs or its core.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from kpac_rewrite.cycles import tracer
from kpac_rewrite.cycles.cores import CORES, Core
from kpac_rewrite.cycles.prices import HIT_INSTRUCTIONS, MISS_INSTRUCTIONS, Prices
from kpac_rewrite.cycles.tracer import Blocks

PI4 = "Raspberry Pi 4"
PAPER = {
    PI4: Prices(trap=2170, mailbox=508),
    "ZCU102": Prices(trap=2122, mailbox=339),
    "Ampere Altra": Prices(trap=434, mailbox=488),
}


def without_traps(blocks: Blocks, prices: Prices) -> NDArray[np.float64]:
    """The cycles that each block's requests take in stubs and in the key page."""
    in_stubs = blocks["in_stubs"] * (prices.hit / HIT_INSTRUCTIONS)
    return np.asarray(in_stubs + blocks["in_key_page"] * (prices.miss / MISS_INSTRUCTIONS))


def by_counts(before: Blocks, after: Blocks, prices: Prices = PAPER[PI4]) -> float:
    others = tracer.instructions(after) - int((after["in_stubs"] + after["in_key_page"]).sum())
    cycles = others + float(without_traps(after, prices).sum()) + tracer.traps(after) * prices.trap
    return cycles / tracer.instructions(before) - 1


def by_core(core: Core, before: Blocks, after: Blocks) -> float:
    return tracer.cycles(after, core) / tracer.cycles(before, core) - 1


MODELS: dict[str, Callable[[Blocks, Blocks], float]] = {
    "By counts": by_counts,
    **{core.name: partial(by_core, core) for core in CORES},
}
"""For cached mode."""
