"""--on-stock-kernel on the command line and in reports, and what it cannot patch."""

import pytest

from kpac_rewrite import Form, OnStockKernel, Options, Reason, harden, inspect
from kpac_rewrite.verify import verify
from tests.cli.helpers import hardened, kpac, program, put, report
from tests.rewriter.helpers import PROGRAMS, outcomes, parse, read_at, symbols
from tests.rewriter.test_generated import CROWD
from tests.support.tools import cross_compile

RUN = ("--on-stock-kernel", "run")


def test_reports_show_the_choice(tmp_path):
    original, out = put(tmp_path / "in", program()), tmp_path / "out"
    assert "runs on a stock kernel" in kpac(original, "-o", out, *RUN).stdout
    assert inspect(out.read_bytes()).on_stock_kernel is OnStockKernel.RUN
    assert "runs on a stock kernel" in kpac("report", out).stdout
    for arguments, choice in (([out], "run"), ([original, *RUN], "run"), ([original], "exit")):
        assert report(*arguments)["files"][0]["on_stock_kernel"] == choice


def test_a_file_that_was_hardened_with_the_other_choice_is_refused(tmp_path):
    exits, runs = put(tmp_path / "exits", hardened()), tmp_path / "runs"
    kpac(put(tmp_path / "in", program()), "-o", runs, *RUN)
    kpac(runs, "--in-place", *RUN)
    assert "--on-stock-kernel exit, not run" in kpac(exits, "--in-place", *RUN, status=3).stderr
    assert "--on-stock-kernel run, not exit" in kpac(runs, "--in-place", status=3).stderr


@pytest.mark.parametrize("mode", ["cached", "rcsc", "svc"])
def test_a_function_that_needs_an_svc_in_place_is_skipped_whole(tmp_path, mode):
    sources = [PROGRAMS / "traps.c", PROGRAMS / "traps.S"]
    original = cross_compile(sources, tmp_path / "traps").read_bytes()
    data, coverage = harden(original, Options(mode, on_stock_kernel="run"))
    where = symbols(original)["borrows_sp"]
    assert outcomes(coverage, where) == ["sign skipped needs_trap", "auth skipped needs_trap"]
    assert read_at(data, where) == read_at(original, where)
    assert coverage.count(Form.SVC) == 0 < coverage.protected
    assert parse(data)["e_entry"] == parse(original)["e_entry"]
    assert not verify(bytes(data), original).problems


def test_so_is_one_that_is_out_of_reach(tmp_path):
    (tmp_path / "far.s").write_text(".globl _start; _start: leaf: ret" + CROWD)
    original = cross_compile(tmp_path / "far.s", tmp_path / "far", "-nostdlib", "-static")
    options = Options(race_free=True, on_stock_kernel="run")
    data, coverage = harden(original.read_bytes(), options)
    assert coverage.count(Form.SVC) == 0 and min(coverage.protected, coverage.missed) > 100
    assert set(coverage.sites["reason"][coverage.sites["form"] == Form.SKIPPED]) == {
        Reason.NEEDS_TRAP
    }
    assert not verify(bytes(data), original.read_bytes()).problems
