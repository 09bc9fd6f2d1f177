"""Print the accelerator's timing bound on a board, and its size."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from kpac_rewrite import KpacError

from . import HERE, size
from .bound import bound, read_board
from .simulation import latencies


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pacpl", description=__doc__)
    parser.add_argument("board", nargs="?", type=Path, default=HERE / "boards/zcu102.toml")
    path = parser.parse_args().board
    try:
        board, design = read_board(path), latencies()
    except KpacError as error:
        sys.exit(str(error))
    cells = size.cells()
    print(f"\nSimulated FPGA cycles: write {design.write}, read {design.read}, work {design.work}")
    print(f"Bound on {path.stem}: {bound(board, design)} CPU cycles")
    print(f"Size: {size.count(cells, 'LUT', 'INV')} LUTs, {size.count(cells, 'FD')} flip-flops")


main()
