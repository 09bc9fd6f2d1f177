"""What --bind-syscalls costs, against a kernel without the option."""

import dataclasses
import sys

from bench import board, tables
from bench.measure import ORIGINAL, TIMEOUT, check
from kpac_rewrite.vm.build import default_kernel
from tests.support.trees import KPAC_REWRITE
from tests.syscalls.helpers import FLAG, getppid_costs, kernel_without_binding

REPEATS = 15  # Two runs of one workload can differ by more than binding adds.


def show(setup):
    without = kernel_without_binding()
    base, costs = getppid_costs(kernel=without)["plain"], getppid_costs()
    named = {"Without the option": base, "Not bound": costs["plain"], "Bound": costs["bound"]}
    rows = [[name, str(cost), f"{cost / base - 1:+.1%}"] for name, cost in named.items()]
    tables.show("Instructions for getppid (counted)", ["", "Instructions", "Added"], rows)

    outputs, bound = {}, dataclasses.replace(setup, flags=(*setup.flags, FLAG))
    before = _quartiles(setup, without, outputs)
    after = _quartiles(bound, default_kernel(), outputs)
    rows = [
        [name, f"{after[name][1] / median - 1:+.2%}", f"{(high - low) / median:.2%}"]
        for name, (low, median, high) in before.items()
    ]
    header = ["Workload", "Added", "Interquartile range"]
    tables.show("Instructions that it adds to cached mode (counted)", header, rows)


def _quartiles(setup, kernel, outputs):
    """Of each workload's instructions, on a copy of the tree in the guest's memory.

    Over 9p, the host's timing decides how often the guest sleeps, and moves a count by up to 2%.
    """
    print(f"counting on {kernel.name}", file=sys.stderr)
    guest = [*KPAC_REWRITE, "run", "--icount", f"--kernel={kernel}", f"--timeout={TIMEOUT}"]
    guest += [f"--append={setup.append}", f"--root={setup.tree(ORIGINAL)}", "--", "sh", "-c"]
    results = board.run_in_chroot(guest, setup.tree("cached"), setup.commands(REPEATS))
    check(results, "cached", outputs)
    found = {}
    for name in setup.workloads:
        counts = sorted(results[name, run + 1].cpu_ns for run in range(REPEATS))
        found[name] = [counts[quarter * REPEATS // 4] for quarter in (1, 2, 3)]
    return found
