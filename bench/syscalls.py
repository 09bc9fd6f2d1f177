"""What --bind-syscalls costs."""

import dataclasses

from bench import tables
from bench.measure import measure
from tests.syscalls.helpers import FLAG, getppid_costs, kernel_without_binding


def show(setup):
    base, costs = getppid_costs(kernel=kernel_without_binding())["plain"], getppid_costs()
    named = {"Without the option": base, "Not bound": costs["plain"], "Bound": costs["bound"]}
    rows = [[name, str(cost), f"{cost / base - 1:+.1%}"] for name, cost in named.items()]
    tables.show("Instructions for getppid (counted)", ["", "Instructions", "Added"], rows)

    before, after = (
        measure(dataclasses.replace(setup, flags=(*setup.flags, *more)), ("cached",), wall=False)
        for more in ((), (FLAG,))
    )
    rows = [
        [name, f"{after[name].instructions['cached'] / each.instructions['cached'] - 1:+.2%}"]
        for name, each in before.items()
    ]
    tables.show("Instructions that it adds to cached mode (counted)", ["Workload", "Added"], rows)
