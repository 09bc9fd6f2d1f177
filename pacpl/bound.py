"""The longest that a request can take: section V of the PAC-PL paper, with one term more."""

from __future__ import annotations

import math
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

from kpac_rewrite import KpacError


@dataclass(frozen=True)
class Board:
    """boards/zcu102.toml explains the fields."""

    cpu_cycles_per_fpga_cycle: float
    system_write: float
    system_read: float
    write_address: float
    write_data: float
    write_response: float
    read_address: float
    read_data: float


class Latencies(NamedTuple):
    """The design's own, in its cycles."""

    write: int
    """From a valid address and data to a valid response."""
    read: int
    """From a valid address to valid data."""
    work: int
    """From the response to a request's last write until a read no longer has to wait."""


def read_board(path: Path) -> Board:
    remedy = "follow pacpl/boards/zcu102.toml"
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise KpacError(str(getattr(error, "strerror", error)), remedy, str(path)) from error
    names = [field.name for field in fields(Board)]
    for name in (*values, *names):
        value = values.get(name)
        if name not in names:
            raise KpacError(f"{name!r} is not known", remedy, str(path))
        if type(value) not in (int, float) or not 0 < values[name] < math.inf:
            raise KpacError(f"{name} must be a positive number", remedy, str(path))
    return Board(**values)


def bound(board: Board, design: Latencies) -> int:
    """In CPU cycles, for two writes and a read.

    The paper's design is done before the read can arrive. One that takes longer makes the read
    wait. How the system's delays divide between the two directions is not known, so only the
    interconnect's are taken to hide the work.
    """
    own_write, own_read, work = (n * board.cpu_cycles_per_fpga_cycle for n in design)
    there = max(board.write_address, board.write_data)
    write = board.system_write + there + own_write + board.write_response
    read = board.system_read + board.read_address + own_read + board.read_data
    wait = max(0, work - board.write_response - board.read_address)
    return math.ceil(2 * write + wait + read)
