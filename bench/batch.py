"""How a batch scales with the number of files.

python -m bench.batch [--root DIR] [--copies 1,3,10]
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from bench.process import cost_of
from tests.support import debian
from tests.support.trees import KPAC_REWRITE


def scaling(root, counts, scratch):
    print("copies  ELF files      sites  wall s  CPU s  CPU ms/file  peak MiB")
    for count in counts:
        source, out, report = scratch / "in", scratch / "out", scratch / "report.json"
        for copy in range(count):  # Real copies: hard links would be hardened only once.
            shutil.copytree(root, source / str(copy), symlinks=True)
        wall, cpu, peak = cost_of([*KPAC_REWRITE, source, "-qo", out, "--report", report])
        # Only the head: a child's peak starts from this process's, so that must stay small.
        with report.open() as file:
            head = file.read(1 << 16).partition(',\n  "files": [')[0]
        totals = json.loads(head + "}")["totals"]
        files, sites = sum(totals["files"].values()), totals["sites"]["protected"]
        print(
            f"{count:6} {files:10,} {sites:10,} {wall:7.1f} {cpu:6.1f} "
            f"{1000 * cpu / files:12.1f} {peak / 2**20:9.0f}",
            flush=True,
        )
        shutil.rmtree(source)
        shutil.rmtree(out)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--root", type=Path, help="the tree to copy (default: a Debian 13 base)")
    parser.add_argument("--copies", default="1,3,10")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = [int(count) for count in arguments.copies.split(",")]
        scaling(arguments.root or debian.shell_root(), counts, Path(scratch))


if __name__ == "__main__":
    main()
