"""Other boards' kernels. Each runs the self-tests and the same hardened files.

One build serves several purposes where they do not interfere, as each takes minutes.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from kpac_rewrite.vm.build import build_kernel
from tests.anywhere.systems import check_system
from tests.kernel.boot import boot
from tests.kernel.selftests import cases_of, for_a_distribution, run_selftests
from tests.kernel.sources import kernel_without_kpac, linux_archive
from tests.kernel.userland import run_stress, shell
from tests.support.guest import PAC_CPU

pytestmark = [pytest.mark.guest, pytest.mark.kernels]

KEY_PAGE_CASES = {"routines_agree_with_the_kernel", *cases_of("secrecy")} - {*for_a_distribution()}
MAILBOX_CASES = ("service_core_answers", "top_level_entries_come_and_go")
POLLING_CASES = ("polling_does_not_hold_up_rcu", "function_tracer_comes_and_goes_while_polling")
DEBUG = {
    "machine": {"append": "hugepagesz=1G hugepages=1", "memory": 4096},
    "must_pass": (*MAILBOX_CASES, "gigantic_pages_come_and_go", "failure_is_traced"),
    "logged": "Lock dependency validator",
}
SCRIPT = ["/bash", "-c", "for i in 1 2 3; do echo $(/bash -c 'echo $(($0 * $0))' $i); done"]
OUTPUT = "1\n4\n9\n"


@dataclass(frozen=True)
class Board:
    configs: tuple[str, ...] = ()
    linux: str = "6.12"
    backend: str | None = None
    machine: dict = field(default_factory=dict)
    must_pass: tuple[str, ...] = MAILBOX_CASES
    """Cases that may not be skipped."""
    logged: str = "siphash matches"
    """Shows that the kernel booted as the kind that was meant."""
    for_selftests: dict = field(default_factory=dict)
    """Added to `machine`."""
    source: Path | None = None
    """In place of Debian's."""

    def build(self, directory):
        configs = ["lean", *self.configs] if self.configs else []
        if self.backend:
            # Builds whose fragments have the same names share their objects.
            configs.append(directory / "backend.config")
            configs[-1].write_text(
                f"# CONFIG_KPAC_SIPHASH is not set\nCONFIG_KPAC_{self.backend.upper()}=y\n"
            )
        return build_kernel(configs=configs, source=self.source or linux_archive(self.linux))


BOARDS = {
    "4k48-kpti": Board(machine={"append": "kpti=1"}, logged="Kernel page table isolation"),
    "one-cpu": Board(machine={"smp": 1}, must_pass=(), logged="Total of 1 processors"),
    "7.3-kpti": Board(
        linux="7.3",
        machine={"append": "kpti=1"},
        must_pass=(*MAILBOX_CASES, *POLLING_CASES),
        logged="Kernel page table isolation",
    ),
    "7.3-pi4-debug": Board(("bare", "pi4", "lazy", "debug"), "7.3", **DEBUG),
    "openwrt-6.1": Board(
        ("bare", "openwrt"), "6.1", logged="Privileged Access Never (PAN) using TTBR0"
    ),
    "pi4-debug": Board(("offline", "pi4", "debug"), **DEBUG),
    "debian-folded": Board(("bare", "debian")),
    "debian-lpa2": Board(("bare", "debian"), machine={"cpu": PAC_CPU}, logged="(LPA2)"),
    "distro-kasan": Board(
        ("bare", "distro", "kasan"),
        # On an A72, KVM's cpu_set_hyp_vector() reads past an array when a CPU comes back online.
        machine={"cpu": "cortex-a53"},
        must_pass=(*MAILBOX_CASES, *for_a_distribution()),
        logged="KernelAddressSanitizer initialized",
        for_selftests={
            "append": "KPAC_TEST_SWAP=/dev/ram0",
            "qemu_arguments": ("-machine", "virtualization=on"),
        },
    ),
    "pi5": Board(("bare", "pi5"), machine={"cpu": "cortex-a76"}),
    "64k": Board(("bare", "64k"), backend="siphash", machine={"cpu": "neoverse-n1"}),
}
for source in map(Path, filter(None, os.environ.get("KPAC_LINUX_SOURCES", "").split(":"))):
    BOARDS[f"own-{source.name}"] = Board(("bare", "pi4", "debug"), source=source, **DEBUG)


def boot_options(board, directory):
    return board.machine | {"kernel": board.build(directory)}


def check_selftests(board, machine, *chosen):
    verdicts, text, log = run_selftests(*chosen, **machine, **board.for_selftests)
    print(*re.findall(r"^# .*", text, re.MULTILINE), sep="\n")
    assert "failed" not in verdicts.values(), text
    assert all(verdicts[case] == "passed" for case in board.must_pass), text
    assert board.logged in log
    return verdicts


@pytest.fixture(scope="module", params=BOARDS)
def board(request):
    """As a fixture, it has one board tested to the end before the next is built."""
    return BOARDS[request.param]


@pytest.fixture(scope="module")
def machine(board, tmp_path_factory):
    return boot_options(board, tmp_path_factory.mktemp("board"))


def test_selftests(board, machine):
    verdicts = check_selftests(board, machine)
    assert {verdicts[case] for case in KEY_PAGE_CASES} <= {"passed", "needs /proc/PID/smaps"}


def test_stress(machine):
    run_stress("mixed", 300_000, rounds=5, **machine)


def test_a_hundred_million_requests(machine):
    run_stress("cached", 100_000_000, rounds=100, timeout=7200, **machine)


@pytest.mark.parametrize("mode", ["rcsc", "cached"])
def test_hardened_bash(machine, mode):
    """Its loader and libc are hardened too."""
    results, _ = boot(shell(mode), {0: SCRIPT}, **machine)
    assert (results[0].status, results[0].text) == (0, OUTPUT)
    requests = results[0].stats["svc_ops"] + results[0].stats["rcsc_ops"]
    requests += results[0].stats["log_entries"]
    assert requests > 1000  # Far more than the checks at entry.


def test_files_that_run_anywhere(machine):
    check_system(patched=True, pac=machine.get("cpu") == PAC_CPU, **machine)


def test_they_leave_signing_to_the_cpu_with_39_bit_addresses(tmp_path):
    machine = boot_options(BOARDS["pi4-debug"], tmp_path) | {"cpu": PAC_CPU}
    check_system(patched=True, pac=True, **machine)


@pytest.mark.parametrize("cpu", ["cortex-a72", PAC_CPU])
def test_they_run_on_a_stock_kernel_with_39_bit_addresses(cpu):
    check_system(patched=False, pac=cpu == PAC_CPU, kernel=kernel_without_kpac(), cpu=cpu)


@pytest.mark.parametrize(
    ("backend", "logged"),
    [
        ("qarma", "qarma matches its published test vector"),
        ("xxhash", "INSECURE: the signature algorithm is xxhash"),
        ("none", "INSECURE: the signature algorithm is none"),
    ],
)
def test_backend(backend, logged, tmp_path):
    must_pass = ("all_forms_agree", "service_core_answers", "table_works_without_the_key_page")
    if backend != "none":
        must_pass += ("wrong_pointer_fails", "wrong_sp_fails", "exec_draws_a_new_key")
    board = Board(("bare", "64k"), backend=backend, must_pass=must_pass, logged=logged)
    machine = boot_options(board, tmp_path)
    check_selftests(board, machine, "signing", "table", "mailbox service_core_answers")


def test_switched_off_it_is_a_stock_kernel():
    kernel = kernel_without_kpac()
    files = shell() | {"hardened": shell("svc")["bash"]}
    results, _ = boot(files, {"plain": SCRIPT, "hardened": ["/hardened"]}, kernel=kernel)
    assert (results["plain"].text, results["plain"].stats) == (OUTPUT, {})
    assert results["hardened"].status == 126
    # Only the builder's name in the version string is left.
    assert kernel.read_bytes().replace(b"kpac@kpac", b"").count(b"kpac") == 0
