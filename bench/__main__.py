"""What hardening costs real programs. docs/performance.md gives the method."""

import argparse
import dataclasses
import json
from pathlib import Path

from bench import board, chart, latency, load_time, memory, model, syscalls, tables
from bench.measure import MODES, ORIGINAL, Setup, measure
from bench.workloads import BOOT, BOOT_PACKAGES, WORKLOADS
from kpac_rewrite.options import Scope
from tests.support import debian, hits
from tests.support.tools import REPOSITORY

PARTS = ("programs", "boot", "strong", "hits", "memory", "scopes", "libkpac", "syscalls")
# A workload whose program and libc both have debug information in Debian's main archive.
SCOPE_WORKLOAD = "perl"
SCOPE_PACKAGES = ("perl-base",)
DEBUG_PACKAGES = ("perl-debug", "libc6-dbg")


def parse_arguments():
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    option = parser.add_argument
    option("--part", action="append", choices=PARTS, help="default: all")
    option("--workload", action="append", choices=WORKLOADS, help="default: all")
    option("--mode", action="append", choices=MODES, help="default: all; svc counts the requests")
    option("--scope", choices=("all", "strong"), default="all")
    option("--race-free", action="store_true")
    option("--scale", type=float, default=1.0, help="multiply each workload's length")
    option("--no-wall", action="store_true", help="count, but do not time")
    option("--append", default="", metavar="ARGS", help="more kernel arguments")
    option("--board", metavar="SHELL", help="time on a board instead, as in 'ssh root@board'")
    option("--output", type=Path, default=REPOSITORY / "build/bench", help="for JSON and the chart")
    return parser.parse_args()


def programs(setup, modes, wall, output):
    results = measure(setup, modes, wall=wall)
    tables.show_counts(results)
    tables.show_overheads(results)
    if wall:
        tables.show_times("Seconds under QEMU, which say little about a board", results)
    output.mkdir(parents=True, exist_ok=True)
    plain = {name: dataclasses.asdict(figures) for name, figures in results.items()}
    (output / "programs.json").write_text(json.dumps(plain, indent=2) + "\n")
    if "svc" in modes:
        (output / "overhead.svg").write_text(chart.draw(results))
    print(f"\nSaved in {output}")


def strong(setup):
    narrowed = dataclasses.replace(setup, flags=(*setup.flags, "--scope", "strong"))
    added = tables.overheads(measure(narrowed, ("cached",), wall=False), model.PI4)
    rows = [[name, tables.cell(row["cached"], ",.1%")] for name, row in added.items()]
    title = f"Added run time with --scope strong on a {model.PI4} (modelled)"
    tables.show(title, ["Workload", "cached"], rows)


def boot(setup, modes):
    chosen = dataclasses.replace(setup, workloads=tuple(BOOT), packages=BOOT_PACKAGES)
    results = measure(chosen, modes, wall=False)
    tables.show_counts(results)
    tables.show_overheads(results)


def request_costs(setup):
    costs = hits.request_costs(append=setup.append)
    rows = [[stub, *(f"{cost:g}" for cost in each)] for stub, each in costs.items()]
    header = ["Stub", "First place", "Second place", "Key page"]
    tables.show("Instructions per request in cached mode (counted)", header, rows)
    rows = [
        [name, *(str(latency.cycles(role, core)) for core in latency.CORES)]
        for name, role in latency.ROLES.items()
    ]
    tables.show("Cycles for a lean hit (modelled by llvm-mca)", ["Stub", *latency.CORES], rows)


def memory_costs(setup):
    before, after = memory.bytes_per_task(setup, ("cached",)).values()
    rows = [
        [kind, *(f"{size / 1024:.1f}" for size in (before[kind], after[kind] - before[kind]))]
        for kind in memory.KINDS
    ]
    tables.show("KiB for each task (counted)", ["Task", "Original", "Added in cached mode"], rows)


def scopes(setup):
    debug = [debian.package_files(package) / "usr/lib/debug" for package in DEBUG_PACKAGES]
    rows = []
    for scope in Scope:
        flags = ("--scope", scope, *(f"--debug-dir={directory}" for directory in debug))
        chosen = dataclasses.replace(
            setup, workloads=(SCOPE_WORKLOAD,), flags=flags, packages=SCOPE_PACKAGES
        )
        figures = measure(chosen, ("svc", "cached"), wall=False)[SCOPE_WORKLOAD]
        overheads = (tables.cell(model.overhead(figures, model.PI4, m), ",.1%") for m in MODES)
        rows.append([scope, tables.cell(figures.requests, ",.0f"), *overheads])
    title = f"{SCOPE_WORKLOAD} by scope: requests (counted), added time on a {model.PI4} (modelled)"
    tables.show(title, ["Scope", "Requests", *MODES], rows)


def main():
    arguments = parse_arguments()
    flags = ("--scope", arguments.scope, *["--race-free"] * arguments.race_free)
    setup = Setup(tuple(arguments.workload or WORKLOADS), arguments.scale, flags, arguments.append)
    modes = arguments.mode or MODES
    if arguments.board:
        tables.show_times(
            "Seconds on the board", board.time_on_board(arguments.board, setup, modes)
        )
        return
    parts = arguments.part or (("programs",) if arguments.workload or arguments.mode else PARTS)
    if "programs" in parts:
        programs(setup, modes, not arguments.no_wall, arguments.output)
    if "boot" in parts:
        boot(setup, modes)
    if "strong" in parts:
        strong(setup)
    if "hits" in parts:
        request_costs(setup)
    if "memory" in parts:
        memory_costs(setup)
    if "scopes" in parts:
        scopes(setup)
    if "libkpac" in parts:
        load_time.show(setup.tree(ORIGINAL))
    if "syscalls" in parts:
        syscalls.show(setup)


if __name__ == "__main__":
    main()
