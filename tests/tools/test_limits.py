"""Tools that the manual lists as limits fail as it says, and the ways round them work."""

from pathlib import Path

import pytest

from kpac_rewrite import Notice, Options, harden_file, inspect
from tests.rewriter.kinds import LIBDIR, WORK
from tests.support import debian
from tests.support.guest import PAC_CPU, SIGILL_STATUS, run_batch
from tests.support.tools import CROSS_COMPILE, cross_compile, run_tool

PROGRAMS = Path(__file__).with_name("programs")


def hardened(program, name="hardened", **options):
    target = program.with_name(f"{program.name}-{name}")
    harden_file(program, target, Options(**options))
    return target


def test_a_tracer_that_links_the_nongnu_libunwind_gets_a_warning(tmp_path):
    library = debian.package_files("libunwind8") / LIBDIR / "libunwind-aarch64.so.8"
    flags = ("-Wl,--no-as-needed,--allow-shlib-undefined", library)
    tracer = cross_compile(WORK, tmp_path / "tracer", *flags)
    assert inspect(tracer.read_bytes()).notices == (Notice.NONGNU_LIBUNWIND,)


@pytest.mark.guest
def test_a_moved_stack_fails_as_with_real_pac_unless_its_functions_are_left_out(tmp_path):
    flags = ("-static", "-fomit-frame-pointer")
    program = cross_compile(PROGRAMS / "moved_stack.c", tmp_path / "moved", *flags)
    commands = {
        "original": [program],
        "hardened": [hardened(program)],
        "left out": [hardened(program, "left-out", unprotect=("suspended",))],
    }
    results = run_batch(commands, cwd=tmp_path, service_cores=0)
    assert {name: (result.status, result.text) for name, result in results.items()} == {
        "original": (0, "resumed 1\n"),
        "hardened": (SIGILL_STATUS, ""),
        "left out": (0, "resumed 1\n"),
    }
    with_pac = run_batch({"original": [program]}, cwd=tmp_path, cpu=PAC_CPU, service_cores=0)
    assert with_pac["original"].status > 128


@pytest.mark.full
@pytest.mark.guest
def test_valgrind_and_uftrace(tmp_path):
    source = PROGRAMS.parent.parent / "system/programs/overwrite.c"
    plain = cross_compile(source, tmp_path / "plain")
    built = cross_compile(source, tmp_path / "profiled", "-pg")
    profiled = hardened(built, "forced", protect=("*",))
    commands = {
        "valgrind": f"valgrind.bin --tool=none {plain} none",
        "valgrind hardened": f"valgrind.bin --tool=none {hardened(plain)} none",
        "uftrace": f"cd /tmp; uftrace record {hardened(built)} none && uftrace report",
        "forced": f"cd /tmp; uftrace record {profiled} none",
        "estimated": f"cd /tmp; uftrace record --estimate-return {profiled} none && uftrace report",
    }
    root = debian.debian_root("dash", "coreutils", "uftrace", "valgrind")
    results = run_batch(commands, root=root, cwd=tmp_path, timeout=600, service_cores=0)
    assert results["valgrind"].status == 0
    assert results["valgrind hardened"].status == SIGILL_STATUS
    assert b"unhandled instruction 0xD4013581" in results["valgrind hardened"].stderr
    assert results["forced"].stats["auth_failures"] == 1
    for way in ("uftrace", "estimated"):
        assert results[way].status == 0
        assert "returned\n" in results[way].text
        assert " victim\n" in results[way].text


@pytest.mark.full
@pytest.mark.guest
def test_gdb_warns_only_of_a_debug_file_from_before_hardening(tmp_path, system_root):
    def split(program):
        objcopy, debug = CROSS_COMPILE + "objcopy", f"{program}.debug"
        run_tool(objcopy, "--only-keep-debug", program, debug)
        run_tool(objcopy, "--strip-all", f"--add-gnu-debuglink={debug}", program)
        return program

    program = cross_compile(WORK, tmp_path / "work", "-g")
    programs = {"after": split(hardened(program, "first")), "before": hardened(split(program))}
    gdb = "gdb -nx -batch -ex 'info line fibonacci'"
    commands = {when: f"{gdb} {path}" for when, path in programs.items()}
    results = run_batch(commands, root=system_root, cwd=tmp_path, timeout=600, service_cores=0)
    assert "work.c" in results["after"].text
    assert results["before"].text == results["after"].text
    assert results["after"].stderr == b""
    assert b"section .kpac not found" in results["before"].stderr
