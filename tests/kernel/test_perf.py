"""Debian's perf on hardened programs."""

import pytest

from kpac_rewrite import Mode, Options, harden_file
from tests.kernel.boot import PROGRAMS
from tests.support.debian import SHELL_PACKAGES, debian_root
from tests.support.guest import run_batch
from tests.support.tools import cross_compile

pytestmark = [pytest.mark.guest, pytest.mark.kernels]

PROFILE = (
    "perf record -q -g -e cpu-clock:u -F 200 -o /tmp/{0} ./{0} && perf script -i /tmp/{0} -F ip,sym"
)


def test_perf_record_resolves_the_callers(tmp_path):
    program = cross_compile(PROGRAMS / "callers.c", tmp_path / "callers", "-fno-omit-frame-pointer")
    for mode in Mode:
        harden_file(program, tmp_path / mode, Options(mode))
    root = debian_root(*SHELL_PACKAGES, "linux-perf")
    results = run_batch({mode: PROFILE.format(mode) for mode in Mode}, root=root, cwd=tmp_path)

    for result in results.values():
        assert result.status == 0 and result.site_requests() > 0, result
        samples = [sample.split()[1::2] for sample in result.text.split("\n\n")]
        # perf itself may add a frame from x30, which still points into inner() after its call.
        stacks = [list(dict.fromkeys(stack))[:4] for stack in samples if stack[:1] == ["inner"]]
        # A sample in a prologue or an epilogue misses a caller, hardened or not.
        whole = stacks.count(["inner", "middle", "outer", "main"])
        assert whole > 10 and whole > 0.9 * len(stacks), result.text
