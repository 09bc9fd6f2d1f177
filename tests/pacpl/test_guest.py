"""The whole path: hardened programs, the driver, and the simulated design inside QEMU."""

import os
import re
import shlex
from contextlib import contextmanager
from pathlib import Path

import pytest

from kpac_rewrite import Options, harden_file
from kpac_rewrite.vm.build import build_kernel
from kpac_rewrite.vm.qemu import QEMU
from tests.kernel.boot import boot
from tests.kernel.selftests import run_selftests
from tests.kernel.test_matrix import OUTPUT, SCRIPT
from tests.kernel.userland import run_stress, shell
from tests.pacpl.qemu import accelerated_qemu
from tests.support import debian
from tests.support.frontends import libkpac
from tests.support.guest import SIGILL_STATUS, run_batch
from tests.support.tools import REPOSITORY, cross_compile, run_tool
from tests.support.trees import KPAC_REWRITE, hardened_tree
from tests.system.builds import PROGRAMS
from tests.system.unwinding import EXPECTED, build_unwind

pytestmark = [pytest.mark.guest, pytest.mark.pacpl]

BOTH = ("pacpl", "pacpl")
UNWIRED = ("pacpl,wired=off", "pacpl,wired=off")
WAYS = {
    "plain": Options("pacpl"),
    "added": Options("pacpl", add_signing=True),
    "anywhere": Options("pacpl", on_stock_kernel="run"),
    "bound": Options("pacpl", bind_syscalls=True),
}
CASES = ("agree", "guess", "guess_and_sleep", "interrupted", "surroundings", "interrupts")


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Within `with board(devices)`, guests boot with those. It gives their options."""
    qemu, directory = accelerated_qemu(), tmp_path_factory.mktemp("qemu")
    kernel = build_kernel(configs=["lean", "debug", "pacpl"])

    @contextmanager
    def board(devices=BOTH):
        command = shlex.join([str(qemu), *(word for each in devices for word in ("-device", each))])
        (directory / QEMU).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (directory / QEMU).chmod(0o755)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(directory), prepend=os.pathsep)
            yield {"kernel": kernel, "service_cores": 0}

    return board


def run_bash(board, devices):
    """Its loader and libc are hardened too. Gives the traps and the log."""
    with board(devices) as machine:
        results, log = boot(shell("pacpl"), {0: SCRIPT}, **machine)
    assert (results[0].status, results[0].text, results[0].stats["auth_failures"]) == (0, OUTPUT, 0)
    return results[0].stats["svc_ops"], log


def test_the_design_answers_bash(board):
    (traps, log), (requests, _) = run_bash(board, BOTH), run_bash(board, ())
    print(f"{traps} traps for {requests} requests")
    assert "each of 2 CPUs has an accelerator" in log
    assert traps < requests / 100


@pytest.mark.parametrize(
    ("devices", "logged"),
    [
        ((), "not every CPU has"),
        (("pacpl",), "not every CPU has"),
        (("pacpl", f"pacpl,flip={1 << 60}"), "its signatures are wrong"),
    ],
)
def test_without_a_good_one_for_each_cpu_requests_trap(board, devices, logged):
    traps, log = run_bash(board, devices)
    assert logged in log and traps > 10_000


@pytest.fixture(scope="module")
def victims(tmp_path_factory):
    directory = tmp_path_factory.mktemp("victims")
    for way, options in WAYS.items():
        flags = ["-g", *["-mbranch-protection=none"] * options.add_signing]
        library = directory / way / "libvictim.so"
        library.parent.mkdir()
        cross_compile(PROGRAMS / "victims.c", library, *flags, "-shared", "-fPIC", "-DLIBRARY")
        linking = ("-pie", f"-L{library.parent}", "-lvictim", "-Wl,-rpath,$ORIGIN")
        program = cross_compile(
            PROGRAMS / "victims.c", directory / way / "program", *flags, *linking
        )
        for file in (library, program):
            harden_file(file, file, options)
    return directory


@pytest.mark.parametrize("devices", [BOTH, UNWIRED], ids=["by the interrupt", "by svc"])
def test_an_attack_is_stopped_counted_once_and_named(board, victims, devices):
    commands = {
        (way, name): [f"{way}/program", name] for way in WAYS for name in ("first", "in_library")
    }
    with board(devices) as machine:
        results = run_batch(commands, cwd=victims, **machine)
    assert {(r.status, r.stats["auth_failures"]) for r in results.values()} == {(SIGILL_STATUS, 1)}
    sites = re.findall(r"authentication failed.* site (\S+)", results["plain", "first"].log)
    for (_, name), site in zip(commands, sites, strict=True):
        assert f"\n{name} at 0x" in run_tool(*KPAC_REWRITE, "explain", site)


@pytest.fixture(scope="module")
def client(board, tmp_path_factory):
    directory = tmp_path_factory.mktemp("client")
    include = REPOSITORY / "kernel/src/arch/arm64/include/uapi/asm"
    cross_compile(Path(__file__).with_name("client.c"), directory / "client", f"-I{include}")
    results = {}
    for devices in (BOTH, UNWIRED):
        with board(devices) as machine:
            commands = {(devices, case): ["./client", case] for case in CASES}
            results |= run_batch(commands, cwd=directory, **machine)
    return results


def test_signatures_equal_the_kernels_on_both_cpus(client):
    right, wrong = map(int, client[BOTH, "agree"].text.split())
    assert right > 900 and wrong == 0 == client[BOTH, "agree"].stats["auth_failures"]


@pytest.mark.parametrize("case", [(BOTH, "guess"), (UNWIRED, "guess_and_sleep")])
def test_a_guess_fails_without_an_svc(client, case):
    """By the interrupt, or else at the next thread switch."""
    stats = client[case].stats
    assert (client[case].status, stats["auth_failures"], stats["svc_ops"]) == (SIGILL_STATUS, 1, 2)
    lines = client[case[0], "interrupts"].text.splitlines()
    assert len(lines) == 2
    assert any(line.split()[1:3] != ["0", "0"] for line in lines) == (case[0] == BOTH)


def test_no_answer_crosses_a_signal_a_migration_or_a_switch(client):
    assert client[BOTH, "interrupted"].text == "0\n" * 6


def test_a_process_sees_only_the_user_page(client):
    assert client[BOTH, "surroundings"].text == "0 -1\n"


def test_libkpac_uses_it(board, tmp_path):
    cross_compile(PROGRAMS / "overwrite.c", tmp_path / "overwrite")
    library, root = libkpac(), debian.shell_root()
    prefix = ["env", "KPAC_MODE=pacpl", f"LD_PRELOAD={library}"]
    commands = {
        "bash": [*prefix, "bash", "-c", "for i in {1..200}; do n=$((n + i)); done; echo $n"],
        "attack": [*prefix, "./overwrite", "forge"],
    }
    results = {}
    for devices in (BOTH, ()):
        with board(devices) as machine:
            options = {"root": root, "cwd": tmp_path, "shares": [library.parent]}
            results[devices] = run_batch(commands, **options, **machine)
        assert results[devices]["bash"].text == "20100\n"
        assert results[devices]["attack"].status == SIGILL_STATUS
    assert results[BOTH]["bash"].stats["svc_ops"] < results[()]["bash"].stats["svc_ops"] / 20


def test_exceptions_and_other_ways_out_of_a_function(board, tmp_path):
    program = build_unwind(tmp_path / "unwind")
    harden_file(program, program, Options("pacpl"))
    root = hardened_tree(debian.debian_root("dash", "libstdc++6"), "--mode", "pacpl")
    with board() as machine:
        commands = {case: [program, case] for case in EXPECTED}
        results = run_batch(commands, root=root, cwd=tmp_path, **machine)
    assert {case: (r.status, r.text) for case, r in results.items()} == {
        case: (0, text) for case, text in EXPECTED.items()
    }


@pytest.mark.parametrize("mode", ["pacpl", "mixed"])
def test_stress(board, mode):
    with board() as machine:
        options = {"kernel": machine["kernel"], "append": "kpac.key_page=0"}  # QARMA has none.
        counts = run_stress(mode, 1_000_000, rounds=5, **options)
    assert mode == "mixed" or counts["svc_ops"] < counts["requests"] / 20


def test_the_kernels_own_tests_pass_beside_it(board):
    with board() as machine:
        verdicts, text, _ = run_selftests(kernel=machine["kernel"])
    assert "failed" not in verdicts.values() and verdicts["service_core_answers"] == "passed", text
