"""On a stock kernel (here qemu-user), code that runs before the entry point exits 126 too."""

import re
import subprocess

import pytest

from kpac_rewrite import Notice, harden, harden_file
from kpac_rewrite.elf.image import Image
from kpac_rewrite.rewriter.record import read_record
from kpac_rewrite.verify import verify
from tests.rewriter import kinds
from tests.rewriter.helpers import PROGRAMS, VARIANTS
from tests.support.guest import run_batch
from tests.support.tools import cross_compile, require

SYSROOT = "/usr/aarch64-linux-gnu"
MODES = ("svc", "rcsc", "cached")
CASES = {
    "resolver": ["-DRESOLVER"],
    "library-resolver": ["-DRESOLVER", "-shared", "-fPIC"],
    "library-constructor": ["-shared", "-fPIC"],
    "library-with-neither": ["-DNEITHER", "-shared", "-fPIC", "-nostartfiles"],
}


@pytest.fixture(scope="module")
def traces():
    """The system calls of each program before it was hardened."""
    return {}


@pytest.fixture(scope="module")
def programs(tmp_path_factory, traces):
    found = {}
    for case, flags in CASES.items():
        for mode in MODES:
            path = tmp_path_factory.mktemp("early") / "file"
            cross_compile(PROGRAMS / "early.c", path, *flags)
            found[case, mode] = kinds.library_user(path) if "-shared" in flags else path
            traces[case, mode] = trace(found[case, mode])[1]
            harden_file(path, path, VARIANTS[mode])
    return found


def trace(*command):
    require("qemu-aarch64")
    argv = ["qemu-aarch64", "-strace", "-L", SYSROOT, *command]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    calls = re.findall(r"^\d+ (\w+)", done.stderr, re.MULTILINE)
    return done, [call for call in calls if call not in ("mmap", "mprotect", "munmap")]


def assert_refuses(original_calls, *command):
    """No stray system call comes before the check."""
    done, calls = trace(*command)
    assert done.returncode == 126
    assert "needs a kernel with CONFIG_KPAC" in done.stderr
    assert calls == [*original_calls[:-1][: len(calls) - 3], "getpid", "write", "exit_group"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CASES)
def test_a_stock_kernel_is_noticed(programs, traces, case, mode):
    assert_refuses(traces[case, mode], programs[case, mode])


@pytest.mark.parametrize("mode", MODES)
def test_a_loader_notices_a_stock_kernel(shell_root, tmp_path, mode):
    loader = shell_root / kinds.LIBDIR / "ld-linux-aarch64.so.1"
    harden_file(loader, tmp_path / "ld", VARIANTS[mode])
    assert_refuses([], tmp_path / "ld", "--version")


@pytest.mark.guest
def test_guarded_code_runs_on_the_patched_kernel(programs, shell_root, tmp_path):
    commands = {key: [path] for key, path in programs.items()}
    loader = shell_root / kinds.LIBDIR / "ld-linux-aarch64.so.1"
    for mode in MODES:  # Run by name, the loader compares its entry point with AT_ENTRY.
        harden_file(loader, tmp_path / mode, VARIANTS[mode])
        commands["loader", mode] = [tmp_path / mode, programs["resolver", mode]]
    results = run_batch(commands, root=shell_root, cwd=tmp_path.parent, service_cores=0)
    assert {key: result.status for key, result in results.items()} == dict.fromkeys(commands, 42)


def resolvers(tmp_path, count, first="", signed="", last=""):
    """A library with so many IFUNC resolvers, which each sign after the instruction `first`."""
    body = f"{first}; paciasp; {signed}; str x30, [sp, #-16]!; ldr x30, [sp], #16; "
    body += f"autiasp; {signed}; ret; {last}"
    lines = [f".globl f{n}; .type f{n}, %gnu_indirect_function; f{n}: {body}" for n in range(count)]
    (tmp_path / "resolvers.S").write_text("\n".join([*lines, ""]))
    path = cross_compile(tmp_path / "resolvers.S", tmp_path / "library", "-shared", "-nostdlib")
    return harden(path.read_bytes(), VARIANTS["svc"])


def test_any_number_of_resolvers_get_a_guard(tmp_path):
    data, coverage = resolvers(tmp_path, 700)
    assert len(read_record(Image(data))[0].guards) == 700
    assert Notice.UNGUARDED not in coverage.notices
    assert not verify(bytes(data)).problems


def test_a_resolver_that_can_have_no_guard_gets_one_where_it_signs(tmp_path):
    data, coverage = resolvers(tmp_path, 1, "adr x0, .")
    record = read_record(Image(data))[0]
    assert record.guards["address"].tolist() == record.sites["address"][:1].tolist()
    assert Notice.UNGUARDED not in coverage.notices and not verify(bytes(data)).problems


def test_a_site_that_can_have_none_either_gets_a_warning(tmp_path):
    """A guard's unwind rules are those of a function's entry."""
    framed = ".cfi_startproc; adr x0, .; .cfi_register x19, x1"
    data, coverage = resolvers(tmp_path, 1, framed, ".cfi_negate_ra_state", ".cfi_endproc")
    assert Notice.UNGUARDED in coverage.notices and not len(read_record(Image(data))[0].guards)
