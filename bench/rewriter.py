"""The rewriter's own speed, memory and output size: python -m bench.rewriter [CASE]...

Each case runs the command line as a user would, start-up and writing included. The baseline is
LIEF doing the least that a rewrite needs: parse the same file, add one segment, write it.
"""

from __future__ import annotations

import argparse
import compileall
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import kpac_rewrite
from bench.process import Cost, cost_of
from tests.support import debian

BASELINE = """
import sys, lief
binary = lief.ELF.parse(sys.argv[1])
segment = lief.ELF.Segment()
segment.type = lief.ELF.Segment.TYPE.LOAD
segment.content = list(bytes(4096))
binary.add(segment)
binary.write(sys.argv[2])
"""

CASES = {
    "bash": lambda: debian.system_root() / "usr/bin/bash",
    "libllvm": debian.libllvm,
    "chromium": debian.chromium,
    "tree": debian.system_root,
    "unsigned-tree": lambda: debian.system_root(debian.UNSIGNED_SUITE),
}
FLAGS = {"unsigned-tree": ["--add-signing"]}


def measure(argv: list[str | Path], output: Path, runs: int) -> Cost:
    """The fastest of some runs."""
    costs = []
    for _ in range(runs):
        shutil.rmtree(output, ignore_errors=True)
        output.unlink(missing_ok=True)
        costs.append(cost_of(argv))
    return min(costs)


def row(name: str, mode: str, runs: int, scratch: Path) -> str:
    source, output = CASES[name](), scratch / name
    tool: list[str | Path] = [sys.executable, "-m", "kpac_rewrite"]
    ours = measure(
        [*tool, source, "-o", output, "--mode", mode, *FLAGS.get(name, ())], output, runs
    )
    report = subprocess.check_output([*tool, "report", output, "--format", "json"])
    totals = json.loads(report)["totals"]
    sites, size = totals["sites"], totals["size"]
    count = sites["protected"] + sites["missed"]
    cells = [name, f"{size['original'] / 2**20:.1f}", f"{count:,}"]
    cells += [f"{100 * sites[form] / count:.2f}%" for form in ("call", "svc", "missed")]
    cells += [f"{100 * (size['hardened'] / size['original'] - 1):.1f}%"]
    cells += [f"{ours.seconds:.2f}", f"{ours.cpu_seconds:.2f}", f"{ours.peak_bytes / 2**20:.0f}"]
    if source.is_dir():
        return " | ".join([*cells, ""])
    lief = measure([sys.executable, "-c", BASELINE, source, output], output, runs)
    return " | ".join([*cells, f"{lief.seconds:.2f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--mode", default="cached", choices=list(kpac_rewrite.Mode))
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    compileall.compile_dir(Path(kpac_rewrite.__file__).parent, quiet=1)  # As pip does.
    columns = [
        "MiB",
        "Sites",
        "Call",
        "svc",
        "Missed",
        "Growth",
        "s",
        "CPU s",
        "Peak MiB",
        "LIEF s",
    ]
    print("| Input |", " | ".join(columns), "|")
    print("|---|" + "--:|" * len(columns))
    for name in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            print("|", row(name, arguments.mode, arguments.runs, Path(scratch)), "|", flush=True)


if __name__ == "__main__":
    main()
