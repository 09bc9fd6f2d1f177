"""The design's size on UltraScale+, by Yosys."""

from __future__ import annotations

import json
import subprocess
import tempfile
from pathlib import Path

from . import SOURCES


def cells() -> dict[str, int]:
    """How many of each primitive."""
    script = "synth_xilinx -family xcup -top pacpl -flatten -noiopad -noclkbuf -nowidelut; "
    script += "check -assert; tee -q -o size.json stat -json"
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["yosys", "-q", "-p", script, *SOURCES], cwd=scratch, check=True)
        return dict(
            json.loads(Path(scratch, "size.json").read_text())["design"]["num_cells_by_type"]
        )


def count(found: dict[str, int], *prefixes: str) -> int:
    return sum(number for name, number in found.items() if name.startswith(prefixes))
