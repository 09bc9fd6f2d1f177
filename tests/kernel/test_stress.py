"""Hardened code under signals, migration, fork, hotplug and the like: see stress.c."""

import os

import pytest

from kpac_rewrite.vm.build import default_kernel
from tests.kernel.boot import boot
from tests.kernel.userland import run_stress, shell

pytestmark = pytest.mark.guest


def test_brief():
    run_stress("mixed", requests=200_000, rounds=2)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["svc", "rcsc", "cached"])
def test_one_mode(mode):
    run_stress(mode, requests=2_000_000, rounds=10, smp=4, append="kpti=1")


@pytest.mark.full
def test_without_the_key_page():
    run_stress("cached", requests=2_000_000, rounds=10, smp=4, append="kpac.key_page=0")


@pytest.mark.full
def test_a_hundred_million_requests():
    counts = run_stress("mixed", requests=100_000_000, rounds=100, timeout=7200)
    assert counts["rcsc_ops"] > 0


def test_stubs_stop_waiting_for_a_core_that_the_host_does_not_run():
    """On one host CPU, the guest's two never run at the same time."""
    script = ["/bash", "-c", "for ((i = 0; i < 1000; i++)); do :; done"]
    files, allowed = shell("rcsc"), os.sched_getaffinity(0)
    kernel = default_kernel()
    os.sched_setaffinity(0, {min(allowed)})
    try:
        always_polling = "kpac.idle_ms=3600000"
        results, _ = boot(files, {0: script}, kernel=kernel, append=always_polling, timeout=300)
    finally:
        os.sched_setaffinity(0, allowed)
    stats = results[0].stats
    assert results[0].status == 0
    assert 0 < stats["rcsc_timeouts"] + stats["rcsc_ops"] < stats["svc_ops"] / 300
