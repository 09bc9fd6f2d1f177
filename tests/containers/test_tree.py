"""Directories: nothing is lost, and nothing outside them is touched."""

import os
import pty
import struct
import subprocess

import pytest

from tests.cli.helpers import (
    COMMAND,
    SAMPLE,
    by_path,
    contents,
    environment,
    hardened,
    kpac,
    make_tree,
    program,
    put,
    report,
    spawn,
)
from tests.containers import rootfs
from tests.containers.helpers import load, shell
from tests.support.cases import mostly_full
from tests.support.tools import cross_compile, require, run_tool

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can make real devices and owners")


@pytest.mark.parametrize(
    "wrapper",
    [
        *mostly_full(["fakeroot", "fakeroot-pseudo"], "fakeroot"),
        pytest.param(None, marks=[as_root, pytest.mark.full]),
    ],
)
def test_all_metadata_survives_in_a_copy_and_in_place(tmp_path, wrapper):
    script = """
        rootfs build root program; rootfs snapshot root >before
        kpac-rewrite root -o out -j2; rootfs snapshot out >copy
        kpac-rewrite root -o out -j1; rootfs snapshot out >again
        rootfs snapshot root >untouched
        kpac-rewrite root --in-place -j2; rootfs snapshot root >in-place
    """
    assert shell(script, tmp_path, wrapper=wrapper).stderr == ""
    before = load(tmp_path / "before")
    assert before["bin/setuid"]["mode"] == "-rwsr-sr-x"
    assert "security.capability" in before["bin/capable"]["xattrs"]
    assert load(tmp_path / "untouched") == before
    for name in ("copy", "again", "in-place"):
        assert load(tmp_path / name) == rootfs.with_programs(before, hardened()), name


def test_tree_unpacked_in_the_same_fakeroot(tmp_path):
    script = """
        rootfs build first program; mkdir root
        tar --xattrs -cC first . | tar --xattrs --xattrs-include='*' -xpC root
        rootfs snapshot root >before; kpac-rewrite root -o out; rootfs snapshot out >after
    """
    shell(script, tmp_path)
    assert load(tmp_path / "after") == rootfs.with_programs(load(tmp_path / "before"), hardened())


def test_source_date_epoch_clamps_later_times_only(tmp_path):
    script = """
        rootfs build root program; rootfs snapshot root >before
        kpac-rewrite root -o out; rootfs snapshot out >after
    """
    epoch = rootfs.TIME + 5
    shell(script, tmp_path, env={"SOURCE_DATE_EPOCH": str(epoch)})
    before, after = load(tmp_path / "before"), load(tmp_path / "after")
    expected = {name: min(each["time"], epoch * 10**9) for name, each in before.items()}
    assert {name: each["time"] for name, each in after.items()} == expected
    assert len(set(expected.values())) > 2


@as_root
def test_what_an_unprivileged_user_cannot_keep_is_named(tmp_path):
    require("setpriv")
    shell("rootfs build root program", tmp_path, wrapper=None)
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", *COMMAND)
    done = spawn("root", "-o", "out", command=powerless, cwd=tmp_path, status=3)
    assert "bin/setuid: cannot keep setuid, setgid" in done.stderr
    assert "bin/capable: cannot keep security.capability" in done.stderr
    assert "dev/null: cannot create this device; run as root or under fakeroot" in done.stderr
    assert not (tmp_path / "out/bin/setuid").stat().st_mode & 0o6000
    assert (tmp_path / "out/sealed/read-only").read_bytes() == hardened()

    spawn("root", "--in-place", command=powerless, cwd=tmp_path, status=3)
    for name in ("setuid", "capable"):
        assert (tmp_path / "root/bin" / name).read_bytes() == program()
    assert (tmp_path / "root/bin/linked").read_bytes() == hardened()


@as_root
@pytest.mark.parametrize("source", ["root", "root/app"])
def test_in_place_a_file_does_not_change_hands(tmp_path, source):
    require("setpriv")
    os.chown(app := put(tmp_path / "root/app", program()), 1000, 1000)
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all", *COMMAND)
    done = spawn(source, "--in-place", command=powerless, cwd=tmp_path, status=3)
    assert "app: cannot keep the owner" in done.stderr
    assert (app.read_bytes(), app.stat().st_uid) == (program(), 1000)


def test_default_acl_of_the_directory_does_not_reach_a_replaced_file(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program()})
    entries = ((1, 7, -1), (2, 7, 1234), (4, 5, -1), (16, 7, -1), (32, 5, -1))
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(root, "system.posix_acl_default", acl)
    put(root / "inherits", program())
    own = os.getxattr(root / "inherits", "system.posix_acl_access")
    kpac(root, "--in-place")
    assert "system.posix_acl_access" not in os.listxattr(root / "app")
    assert os.getxattr(root / "inherits", "system.posix_acl_access") == own


def test_links_never_lead_outside(tmp_path):
    outside = make_tree(tmp_path / "outside", {"app": program(), "shared": program()})
    root = make_tree(tmp_path / "root", {"bin/app": program(), "file": program()})
    (root / "to file").symlink_to(outside / "app")
    (root / "to directory").symlink_to(outside)
    os.link(outside / "shared", root / "shared")
    out = make_tree(tmp_path / "out", {"stale": b""})
    (out / "bin").symlink_to(outside)
    (out / "file").symlink_to(outside / "app")
    assert "such as stale" in kpac(root, "-o", out).stderr
    kpac(root, "--in-place")
    assert contents(outside) == {"app": program(), "shared": program()}
    assert contents(root) == dict.fromkeys(["bin/app", "file", "shared"], hardened())
    assert contents(out) == contents(root) | {"stale": b""}


def test_holes_stay_holes(tmp_path):
    root = make_tree(tmp_path / "root", {})
    with open(root / "lastlog", "wb") as file:
        file.seek(1 << 30)
        file.write(b"middle")
        file.truncate(2 << 30)
    kpac(root, "-o", tmp_path / "out")
    with open(tmp_path / "out/lastlog", "rb") as file:
        assert os.pread(file.fileno(), 8, (1 << 30) - 1) == b"\0middle\0"
        status = os.fstat(file.fileno())
    assert status.st_size == 2 << 30 and status.st_blocks < 4096


@pytest.mark.parametrize("jobs", mostly_full(["-j1", "-j2"], "-j2"))
def test_broken_file_is_copied_and_named_and_the_rest_goes_on(tmp_path, jobs):
    files = {"a": program(), "broken": program()[:3000], "z": program()}
    root = make_tree(tmp_path / "root", files)
    done = spawn(root, "-o", tmp_path / "out", "--fail-under", "100", jobs, status=3)
    assert "error: broken: " in done.stderr
    assert contents(tmp_path / "out") == files | {"a": hardened(), "z": hardened()}


def test_report_writes_nothing(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program()})
    assert by_path(report(root))["app"]["status"] == "planned"
    assert contents(tmp_path) == {"root/app": program()}


@pytest.mark.parametrize("packed", [False, True])
def test_own_debug_files_serve_the_scopes_that_need_dwarf(tmp_path, packed):
    root = tmp_path / "root"
    debug = root / "usr/lib/debug/.build-id/12/345678.debug"
    debug.parent.mkdir(parents=True)
    cross_compile(SAMPLE, root / "app", "-g", "-Wl,--build-id=0x12345678")
    run_tool("aarch64-linux-gnu-objcopy", "--only-keep-debug", root / "app", debug)
    run_tool("aarch64-linux-gnu-strip", root / "app")
    run_tool("tar", "-cf", tmp_path / "root.tar", "-C", root, ".")

    def warnings(path, *flags):
        return [w["code"] for w in by_path(report(path, "--scope=char", *flags))["app"]["warnings"]]

    assert warnings(tmp_path / "root.tar" if packed else root) == []
    alone = put(tmp_path / "app", (root / "app").read_bytes())
    assert warnings(alone) == ["no_debug_info"]
    assert warnings(alone, "--debug-dir", debug) == []


def test_progress_bar_shows_on_a_terminal(tmp_path):
    root = make_tree(tmp_path / "root", {"a": program(), "b": program()})
    ours, theirs = pty.openpty()
    command = [*COMMAND, root, "--in-place", "-j2"]
    env = environment(TERM="xterm")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                shown += terminal.read(4096)
        assert b"hardening" not in process.stdout.read().replace(os.fsencode(root), b"")
    assert process.returncode == 0 and b"hardening" in shown and b"%" in shown
