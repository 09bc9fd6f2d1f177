"""A run as text: its total, then the files and the functions that add the most."""

from __future__ import annotations

import posixpath
from collections.abc import Iterator

from ..cycles.model import PI4
from ..names import readable
from ..results import plural
from .profile import BOARD, MODEL, PERF, Run

_BASES = {MODEL: f"in a model of a {PI4}", BOARD: "in a model with a board's prices"}


def function_title(name: str, address: int) -> str:
    """`name` is a symbol that has been made printable."""
    if not name:
        return f"{address:#x}"
    return name if "\\" in name else readable(name.encode(), signature=False)


def lines(run: Run, most: int) -> Iterator[str]:
    basis = _BASES.get(run.source, "going by perf's samples")
    yield f"{run.command}: hardening adds {run.overhead:.1f}% to the run time, {basis}"
    if run.cores:
        others = ", ".join(f"{value:.1f}% on a {name}" for name, value in run.cores.items())
        yield f"With caches and branches modelled too: {others}"

    yield "\n   adds  file"
    yield from (f"{file.added:6.1f}%  {file.path}" for file in run.files[:most])
    if rest := run.files[most:]:
        yield f"{sum(file.added for file in rest):6.1f}%  ({plural(len(rest), 'more file')})"
    yield f"{run.fixed:6.1f}%  (in no function: mapping stubs, setting up each process)"

    costs = [(cost, file) for file in run.files for cost in file.functions]
    costs.sort(key=lambda each: -each[0].added)
    counts = "    sites run" * (run.source != PERF)
    yield f"\n   adds   so far{counts}  stack    function"
    total = 0.0
    for cost, file in costs[:most]:
        total += cost.added
        count = f"{cost.sites_run:{len(counts)},}" if counts else ""
        stack, name = "exposed" if cost.exposes else "-", function_title(cost.name, cost.address)
        where = posixpath.basename(file.path)
        yield f"{cost.added:6.2f}% {total:7.2f}%{count}  {stack:7}  {name} in {where}"
    if others_ := [cost.added for cost, _ in costs[most:]]:
        more = f"{'':{len(counts)}}  {'':7}  ({plural(len(others_), 'more function')})"
        yield f"{sum(others_):6.2f}% {total + sum(others_):7.2f}%{more}"
