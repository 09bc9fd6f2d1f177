"""What requests cost in cycles: the paper's figures, or those that board-check has printed."""

from __future__ import annotations

import re
from dataclasses import dataclass

from kpac_rewrite.errors import KpacError
from kpac_rewrite.options import Mode

HIT_INSTRUCTIONS, MISS_INSTRUCTIONS = 9, 110

_PRICE = re.compile(rb"^# cycles of (trap|hit|miss|mailbox): (\d{1,9}\.\d)\s*$", re.MULTILINE)
_MAX_SIZE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Prices:
    trap: float
    mailbox: float | None = None
    hit: float = HIT_INSTRUCTIONS
    miss: float = MISS_INSTRUCTIONS
    """An answer by the key page."""

    def round_trip(self, mode: Mode) -> float | None:
        return {Mode.SVC: self.trap, Mode.RCSC: self.mailbox}.get(mode)


def load(path: str) -> Prices:
    with open(path, "rb") as file:
        text = file.read(_MAX_SIZE + 1)
    remedy = "name a file with all that board-check has printed on the board"
    if len(text) > _MAX_SIZE:
        raise KpacError(f"larger than the limit of {_MAX_SIZE >> 20} MiB", remedy, path)
    found = {name.decode(): float(cycles) for name, cycles in _PRICE.findall(text)}
    if "trap" not in found:
        raise KpacError("it has no price for a trap", remedy, path)
    # A board without the key page, or without the table, traps in its place.
    return Prices(**{"hit": found["trap"], "miss": found["trap"]} | found)
