"""One ELF file at the command line."""

import os
import resource
import stat
import sys

import pytest

from kpac_rewrite import Options, harden
from tests.cli.helpers import (
    NO_PAC,
    SITES,
    foreign,
    hardened,
    kpac,
    patched,
    program,
    put,
    report,
    spawn,
)


@pytest.fixture
def app(tmp_path):
    return put(tmp_path / "app", program(), 0o751)


def test_rewrite_prints_sites_by_form_and_keeps_mode_and_time(app, tmp_path):
    os.utime(app, ns=(5, 1_234_567_890_123_456_789))
    done = kpac(app, "-o", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == hardened()
    assert app.read_bytes() == program()
    status = (tmp_path / "out").stat()
    assert (stat.S_IMODE(status.st_mode), status.st_mtime_ns) == (0o751, app.stat().st_mtime_ns)
    sites = report(app)["totals"]["sites"]
    assert f"{sites['call']} call, {sites['detour']} detour, 0 svc" in done.stdout
    assert f"{SITES} of {SITES} protected (100.00%)" in done.stdout
    assert "mode cached" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--mode", "svc"], Options(mode="svc")),
        (["--mode", "rcsc"], Options(mode="rcsc")),
        (["--race-free", "--mode=rcsc"], Options("rcsc", race_free=True)),
        (["--add-signing"], Options(add_signing=True)),
        (["--scope", "strong"], Options(scope="strong")),
        (["--unprotect", "with*"], Options(unprotect=("with*",))),
        (
            ["--unprotect", "with*", "--protect", "with_*"],
            Options(unprotect=("with*",), protect=("with_*",)),
        ),
    ],
)
def test_flags_reach_the_rewriter_and_may_come_first(app, tmp_path, flags, options):
    kpac(*flags, "-o", tmp_path / "out", app)
    assert (tmp_path / "out").read_bytes() == harden(program(), options).data != hardened()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "empty"),
        (lambda: b"hello\n", "not an ELF file"),
        (lambda: b"#!/bin/sh\n", "script"),
        (lambda: b"!<arch>\n/    ", "static library"),
        (lambda: b"UBI#\1" + bytes(99), "UBI"),
        (lambda: program()[:5], "truncated"),
        (lambda: program()[:40], "truncated"),
        (lambda: program()[:2000], "truncated"),
        (foreign, "x86"),
        (lambda: program("-mbig-endian", "-c", "-ffreestanding"), "big-endian"),
        (lambda: program("-c"), "object"),
        (lambda: patched(program(), 24, b"\xff" * 8), "kernel"),
    ],
)
def test_bad_input_exits_3_with_file_cause_and_remedy(tmp_path, data, cause):
    bad = put(tmp_path / "bad", data())
    for arguments in ([bad, "-o", tmp_path / "out"], [bad, "--in-place"], ["report", bad]):
        done = kpac(*arguments, status=3)
        message = done.stderr.removeprefix(f"kpac-rewrite: error: {bad}: ")
        assert message != done.stderr
        said, _, remedy = message.partition("; ")
        assert cause in said and remedy.strip()
        assert done.stdout == ""
    assert os.listdir(tmp_path) == ["bad"]
    assert bad.read_bytes() == data()


def test_missing_input_pipe_and_missing_output_directory(app, tmp_path):
    out = tmp_path / "out"
    assert "nothing: cannot read" in kpac(tmp_path / "nothing", "-o", out, status=3).stderr
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in kpac(tmp_path / "pipe", "-o", out, status=3).stderr
    assert f"{out}/x: cannot write" in kpac(app, "-o", out / "x", status=3).stderr


def test_odd_name_stays_text_in_any_locale(tmp_path):
    name = tmp_path / os.fsdecode(b"\xff\n\x1b[2J" + "\u65e5".encode())
    shown = r"\xff\x0a\x1b[2J"
    assert shown in kpac(put(name, b"text"), "--in-place", status=3).stderr
    done = spawn(put(name, program()), "--in-place", env={"PYTHONIOENCODING": "latin-1"})
    assert shown in done.stdout


def test_file_without_sites_is_copied_with_a_warning(tmp_path):
    plain = put(tmp_path / "plain", program(NO_PAC))
    done = kpac(plain, "-o", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == program(NO_PAC)
    assert "warning" in done.stderr and "-mbranch-protection=pac-ret" in done.stderr


def test_second_rewrite_changes_nothing_and_another_mode_is_refused(app):
    kpac(app, "--in-place")
    inode = app.stat().st_ino
    assert "already hardened" in kpac(app, "--in-place").stdout
    assert "cached" in kpac(app, "--in-place", "--mode", "svc", status=3).stderr
    assert (app.read_bytes(), app.stat().st_ino) == (hardened(), inode)


def test_failed_write_leaves_the_old_output_whole(app, tmp_path):
    out = put(tmp_path / "out", b"earlier")
    done = spawn(
        *(app, "-o", out),
        status=3,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)),
    )
    assert f"{out}: cannot write" in done.stderr and "make room" in done.stderr
    assert out.read_bytes() == b"earlier"
    assert sorted(os.listdir(tmp_path)) == ["app", "out"]


def test_symlink_on_the_command_line_leads_to_its_target(app, tmp_path):
    (tmp_path / "link").symlink_to("app")
    kpac(tmp_path / "link", "--in-place")
    assert (tmp_path / "link").is_symlink() and app.read_bytes() == hardened()


def test_other_hard_links_are_warned_of(app, tmp_path):
    os.link(app, tmp_path / "other")
    assert "hard links" in kpac(app, "--in-place").stderr


def test_standard_output_gets_only_the_file(app):
    done = spawn(app, "-o", "-")
    assert done.stdout.encode(errors="surrogateescape") == hardened()
    assert "protected" in done.stderr


def test_self_checking_file_is_refused_until_the_rule_is_off(app, tmp_path):
    put(tmp_path / ".app.hmac", b"0")
    assert "--ignore-rule self-checking" in kpac(app, "--in-place", status=3).stderr
    kpac(app, "--in-place", "--ignore-rule", "self-checking")
    assert app.read_bytes() == hardened()


def test_no_heavy_module_is_loaded_and_no_thread_started(app, tmp_path):
    script = (
        "import os, sys; from kpac_rewrite.cli import main; main(standalone_mode=False); "
        "print(len(os.listdir('/proc/self/task')), *sys.modules)"
    )
    bare = ("env", "-u", "OPENBLAS_NUM_THREADS", sys.executable, "-c", script)
    threads, *modules = spawn(app, "-qo", tmp_path / "out", command=bare).stdout.split()
    assert threads == "1"
    heavy = {"rich", "lief", "capstone", "elftools", "tarfile", "lz4", "multiprocessing"}
    assert "numpy" in modules and not heavy & set(modules)
