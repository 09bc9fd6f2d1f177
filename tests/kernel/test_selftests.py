"""The self-tests, on the default kernel."""

import pytest

from tests.kernel.selftests import SUITES, cases_of, for_a_distribution, run_selftests
from tests.support.guest import PAC_CPU

pytestmark = pytest.mark.guest

CASES = [case for suite in SUITES for case in cases_of(suite)]
LONG = {
    "ten_thousand_threads_stay_within_the_cap": "budget",
    "ten_thousand_processes_leak_nothing": "service",
}
IN_THE_MATRIX = {"gigantic_pages_come_and_go", *for_a_distribution()}
UNSEEDED = "first_request_waits_for_the_generator"
ON_THE_BIG_MACHINE = (
    "transparency sve_state_is_kept",
    "keypage abandoned_routine_needs_no_landing_pad",
    "service count_takes_the_highest_cpus each_core_serves_its_list",
)


@pytest.fixture(scope="module")
def small():
    """With KPTI, whose vectors overwrite TPIDRRO_EL0."""
    verdicts, text, log = run_selftests(append="kpti=1")
    assert "Kernel page table isolation" in log
    return verdicts, text


@pytest.fixture(scope="module")
def big():
    return run_selftests(*ON_THE_BIG_MACHINE, cpu=PAC_CPU, smp=4)[:2]


@pytest.mark.parametrize("case", [c for c in CASES if c not in {*LONG, *IN_THE_MATRIX, UNSEEDED}])
def test_case(case, small, big):
    verdicts, text = big if case in big[0] else small
    assert verdicts[case] == "passed", text


def test_on_a_cpu_with_pac_the_kernel_shows_that_it_does_not_sign():
    verdicts, text, _ = run_selftests("presence", "syscalls", "table", "older", cpu=PAC_CPU)
    assert set(verdicts.values()) == {"passed"}, text


def test_no_key_is_drawn_before_the_generator_is_seeded():
    no_seed = ("-machine", "dtb-randomness=off")
    verdicts, text, log = run_selftests(f"signing {UNSEEDED}", qemu_arguments=no_seed)
    assert verdicts == {UNSEEDED: "passed"}, text
    assert "waits for the random generator" in log


@pytest.mark.full
@pytest.mark.parametrize("case", LONG)
def test_long_case(case):
    verdicts, text, _ = run_selftests(f"{LONG[case]} {case}", append="KPAC_TEST_LONG=1")
    print(text)
    assert verdicts == {case: "passed"}
