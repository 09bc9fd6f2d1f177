"""`build board-check`, with the guest for a board."""

import re
import subprocess

import pytest

from kpac_rewrite.cycles import prices
from tests.cli.helpers import kpac
from tests.kernel.boot import boot
from tests.kernel.selftests import SUITES, cases_of
from tests.support.tools import require

PRICES = [f"price_of_a_{name}" for name in ("trap", "hit", "miss")]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("board") / "board-check"
    kpac("build", "board-check", "-o", path)
    return path


def run(program, *cases, **machine):
    (result,) = boot({"check": program.read_bytes()}, {0: ["/check", *cases]}, **machine)[
        0
    ].values()
    return result


@pytest.mark.guest
@pytest.mark.full
def test_all_of_it_passes(program):
    result = run(program)
    print(result.text)
    assert result.status == 0
    ran = set(re.findall(r"^ok \d+ (\w+)", result.text, re.M))
    assert ran > {case for suite in SUITES for case in cases_of(suite)}
    passed = re.findall(r"^ok \d+ (\w+)$", result.text, re.M)
    assert {*PRICES, *(f"stress_in_{m}_mode" for m in ("svc", "rcsc", "cached"))} < set(passed)
    assert f"# {len(passed)} passed, 0 failed, {len(ran) - len(passed)} skipped\n" in result.text


@pytest.mark.guest
def test_where_an_instruction_takes_a_cycle_it_measures_instructions(program, tmp_path):
    (tmp_path / "board.txt").write_text(run(program, *PRICES, icount=True).text)
    measured = prices.load(tmp_path / "board.txt")
    assert measured.hit == pytest.approx(prices.HIT_INSTRUCTIONS, abs=1)
    assert measured.miss == pytest.approx(prices.MISS_INSTRUCTIONS, abs=2)
    assert 2 * measured.miss < measured.trap < 10 * measured.miss


@pytest.mark.guest
def test_without_the_table_each_request_has_the_price_of_a_trap(program, tmp_path):
    result = run(program, *PRICES, icount=True, append="kpac.cache_table_kb=0")
    assert "# 1 passed, 0 failed, 2 skipped\n" in result.text
    (tmp_path / "board.txt").write_text(result.text)
    measured = prices.load(tmp_path / "board.txt")
    assert measured.hit == measured.miss == measured.trap


def test_without_the_patch_it_says_what_to_do(program):
    require("qemu-aarch64")  # It shows the host's kernel.
    done = subprocess.run(["qemu-aarch64", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.splitlines()[1:] == [
        "Bail out! This kernel lacks KPAC: there is no /sys/kernel/kpac/. "
        "Boot one that has the patch, and CONFIG_KPAC=y."
    ]
