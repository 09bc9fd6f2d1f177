"""Run cocotb tests on the design, under Verilator."""

from __future__ import annotations

import json
import subprocess
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import cocotb

from kpac_rewrite import KpacError
from kpac_rewrite.vm.host import cache_dir, digest, make_once

from . import SOURCES
from .bound import Latencies

with warnings.catch_warnings(action="ignore"):  # It calls itself experimental.
    from cocotb.runner import get_results, get_runner


def verilator_version() -> bytes:
    return subprocess.run(["verilator", "--version"], capture_output=True, check=True).stdout


def simulate(
    module: str,
    test: str,
    environment: Mapping[str, str] | None = None,
    sources: Sequence[Path] = SOURCES,
) -> None:
    """The last source names the top level. A failure raises KpacError, after cocotb's log."""
    top, runner = sources[-1].stem, get_runner("verilator")
    key = digest(verilator_version(), cocotb.__file__, *(path.read_bytes() for path in sources))
    options = ["--timescale", "1ns/1ns", "-CFLAGS", "-O0"]
    build = make_once(
        cache_dir("pacpl") / f"{top}-{key}",
        lambda to: runner.build(
            sources=sources, hdl_toplevel=top, build_dir=to, build_args=options
        ),
    )
    with tempfile.TemporaryDirectory() as scratch:
        try:
            results = runner.test(
                *(module, top),
                hdl_toplevel_lang="verilog",
                testcase=test,
                seed=0,
                extra_env=environment or {},
                build_dir=build,
                test_dir=scratch,
            )
            passed = get_results(results) == (1, 0)
        except SystemExit:
            passed = False
    if not passed:
        raise KpacError(f"{test} failed in simulation", "see the log above", str(sources[-1]))


def latencies() -> Latencies:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "latencies.json")
        simulate("pacpl.port", "measure", {"PACPL_OUTPUT": str(output)})
        return Latencies(*json.loads(output.read_text()))
