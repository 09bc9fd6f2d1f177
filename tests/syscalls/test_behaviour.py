"""With their system calls bound, programs do what they did."""

import re

import pytest

from tests.cli.helpers import make_tree
from tests.kernel.boot import boot
from tests.rewriter.kinds import with_musl
from tests.support import debian
from tests.support.guest import PAC_CPU, SIGILL_STATUS, TREE_CHECKS, run_batch, run_guest
from tests.support.tools import run_tool
from tests.support.trees import KPAC_REWRITE, hardened_tree
from tests.syscalls.helpers import (
    FLAG,
    PROGRAMS,
    bound,
    built,
    getppid_costs,
    kernel_without_binding,
    roots,
)
from tests.system.workloads import WORKLOADS, assert_same, original_results, run_work

pytestmark = pytest.mark.guest

EXPECTED = """\
restarted 1
interrupted -4
slept 0 0
cancelled 100 100
vfork 0x300
clone 0x400
spawn 0x500
detached 10
setgid 65534
unknown 38
seccomp 0
denied 33
trapped 31155
"""
WAYS = {
    "cached": {},
    "svc": {"mode": "svc"},
    "added": {"add_signing": True},
    "anywhere": {"on_stock_kernel": "run"},
    "strict": {"strict_syscalls": True},
}
KINDS = ("dynamic", "static", "musl")
TOOLS = {
    "go": "printf 'apple\\nbanana\\ngrape\\n' | fzf --filter ap",
    "strace": "strace -f -e trace=write,getppid,exit_group,pipe2 sh -c 'x=$(echo a)' 2>&1",
    "injection": "strace -o /dev/null -e inject=chdir:error=EDOM sh -c 'cd / || echo failed' 2>&1",
    "unwinding": ["./unwind"],
    "shapes": ["./shapes"],
    "gate": ["./gate"],
}


def calls(directory):
    musl = with_musl(
        PROGRAMS / "calls.c", directory / "built", "-static", "-mno-outline-atomics"
    ).read_bytes()
    return {"dynamic": built("calls.c"), "static": built("calls.c", "-static"), "musl": musl}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Of the originals, and of the bound programs in the bound tree."""
    directory = tmp_path_factory.mktemp("calls")
    originals, others = (
        calls(directory),
        {"unwind": built("unwind.cpp"), "shapes": built("shapes.S"), "gate": built("gate.c")},
    )
    changed = {f"{k}-{w}": bound(originals[k], **WAYS[w]) for k in KINDS for w in WAYS}
    found = []
    for root, programs, change in zip(roots(), (originals, changed), (bytes, bound), strict=True):
        make_tree(directory, programs | {name: change(data) for name, data in others.items()})
        commands = TOOLS | {name: [f"./{name}"] for name in programs}
        found.append(run_batch(commands, root=root, cwd=directory, service_cores=0, timeout=300))
    return found


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_restarts_cancellation_clones_signals_and_seccomp(results, kind, way):
    before, after = results[0][kind], results[1][f"{kind}-{way}"]
    assert before.text == after.text == EXPECTED, (before, after)
    assert (after.status, after.stats["auth_failures"]) == (0, 0)


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_and_runtimes(results, tool):
    def lines(result):
        return sorted(re.findall(r"(?m)^(?:\[pid +\d+\] )?(\w+)", result.text))

    before, after = (each[tool] for each in results)
    assert (after.status, lines(after)) == (before.status, lines(before)), (before, after)
    assert (before.status, after.stats["auth_failures"]) == (0, 0) and (
        tool == "shapes" or after.text
    )


def test_a_seccomp_filter_finds_each_svc_at_its_address(results):
    before, after = (each["gate"].text for each in results)
    assert after == before and before.count("allowed") == 8 and "outside refused" in before


def test_a_strict_program_stops_at_a_library_that_is_not_bound(tmp_path):
    make_tree(tmp_path, {"calls": bound(built("calls.c"), strict_syscalls=True)})
    result = run_guest(["./calls"], root=roots()[0], cwd=tmp_path)
    assert result.status == SIGILL_STATUS
    assert re.search(r"not bound, x8 \w+, site \S+/libc.so.6\+0x", result.log)


def on_other_kernel(**machine):
    original = built("calls.c", "-static")
    files = {way: bound(original, **WAYS[way]) for way in ("anywhere", "cached", "strict")}
    return boot(files, {name: [f"/{name}"] for name in files}, **machine)[0]


def check_refusals(results):
    assert results.pop("anywhere").text == EXPECTED
    for each in results.values():
        assert each.status == 126 and each.text.startswith("kpac: this program was hardened")


def test_on_a_stock_kernel_it_runs_or_says_why_not():
    check_refusals(on_other_kernel(kernel=debian.stock_kernel()))


def test_on_a_cpu_with_pac_it_runs():
    assert {each.text for each in on_other_kernel(cpu=PAC_CPU).values()} == {EXPECTED}


@pytest.mark.kernels
def test_without_the_option_it_runs_or_names_the_option():
    results = on_other_kernel(kernel=kernel_without_binding())
    assert results["cached"].text.endswith("CONFIG_KPAC_SYSCALLS\n")
    check_refusals(results)


@pytest.mark.kernels
def test_getppid_costs_8_percent_more_if_bound_and_2_if_not():
    base, costs = getppid_costs(kernel=kernel_without_binding())["plain"], getppid_costs()
    print(base, costs)
    assert base < costs["plain"] <= 1.02 * base < costs["bound"] <= 1.08 * base


@pytest.mark.full
def test_the_whole_system_does_the_originals_work_in_strict_mode():
    tree = hardened_tree(debian.system_root(), FLAG, "--strict-syscalls")
    before, after = original_results(WORKLOADS), run_work(tree, WORKLOADS, service_cores=0)
    for name in WORKLOADS:
        assert_same(after[name], before[name], TREE_CHECKS)
    run_tool(*KPAC_REWRITE, "verify", tree, "--original", debian.system_root())


@pytest.mark.full
def test_gdb_unwinds_from_a_blocked_call_and_makes_one_of_its_own():
    script = """
        sleep 600 & until grep -q nanosleep /proc/$!/wchan; do sleep 0.1; done
        gdb -nx -batch -p $! -ex bt -ex 'call (int)getppid()' 2>&1
    """
    trees = (debian.system_root(), hardened_tree(debian.system_root(), FLAG, "--strict-syscalls"))
    before, after = (run_guest(script, root=tree, service_cores=0) for tree in trees)
    frames = [re.findall(r"(?m)^#\d+ +\w+(\w{3}) in (\S+)", each.text) for each in (before, after)]
    assert frames[0] == frames[1] and "clock_nanosleep" in dict(frames[0]).values()
    assert re.search(r"(?m)^\$1 = \d+$", after.text) and not after.stats["auth_failures"], after
