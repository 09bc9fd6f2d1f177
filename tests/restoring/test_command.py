"""`restore` and `--reharden` on files, trees, packages and images."""

import gzip
import hashlib
import itertools
import json
import shutil
import subprocess
import sys

import pytest

from kpac_rewrite import Options, harden, inspect, outputs
from kpac_rewrite.containers.walk import elf_files
from kpac_rewrite.elf.image import Image
from kpac_rewrite.rewriter.record import read_record
from tests.cli.helpers import (
    contents,
    hardened,
    killed_at,
    kpac,
    make_tree,
    program,
    put,
    report,
    spawn,
)
from tests.containers import images, packages
from tests.containers.helpers import make_ar, make_deb, make_tar, read_deb
from tests.fuzz import containers
from tests.support.release import SECOND, harden_with_release
from tests.support.tools import run_tool

OTHER = ("--mode=rcsc", "--add-signing", "--on-stock-kernel=run")
PREINSTS = {
    "none": {},
    "shell": {"./preinst": b"#!/bin/sh\nset -e\ncase $1 in\nesac\n"},
    "perl": {"./preinst": b"#!/usr/bin/perl\nexit 0;\n"},
}


def programs_in(path):
    return {each.name: bytes(each.contents.read_all()) for each in elf_files(str(path))}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    directory = tmp_path_factory.mktemp("old")
    return harden_with_release(put(directory / "in", program()), directory / "app", commit=SECOND)


def test_a_file_comes_back_and_an_original_is_copied(tmp_path):
    app = put(tmp_path / "app", hardened())
    assert kpac("restore", app, "--in-place").stdout == f"{app}: restored bit for bit\n"
    assert kpac("restore", app, "-o", tmp_path / "copy").stdout.endswith(": not hardened\n")
    assert app.read_bytes() == (tmp_path / "copy").read_bytes() == program()


def test_every_format_comes_back_with_equal_programs(tmp_path):
    samples = {each.name: each.pack(each.data) for each in containers.build(tmp_path)}
    root = make_tree(tmp_path / "tree", {"usr/bin/app": program()})
    samples["squashfs"] = images.make_squashfs(tmp_path / "squashfs", root).read_bytes()
    layout = packages.Layout()
    samples["image"] = make_tar(layout.index(layout.image("arm64", make_tar({"app": program()}))))
    samples["gzip"] = gzip.compress(program())
    restored = set()
    for number, (name, data) in enumerate(samples.items()):
        original, work = put(tmp_path / f"{number}/in", data), tmp_path / f"{number}/out"
        kpac(original, "-o", work, "--ignore-rule=signed")
        assert programs_in(work) != programs_in(original), name
        assert "bit for bit" in kpac("restore", work, "--in-place").stdout, name
        assert programs_in(work) == programs_in(original), name
        restored.add(report(work)["input"]["kind"])
    assert restored == {
        *("archive", "zip", "wheel", "deb", "ipk", "apk", "rpm"),
        *("ext", "squashfs", "disk", "oci", "compressed"),
        *("fat", "erofs", "ubi", "ubifs", "android-sparse", "u-boot", "sysupgrade"),
    }


@pytest.mark.parametrize("preinst", PREINSTS)
def test_a_package_gets_its_control_files_back(tmp_path, preinst):
    def control_files(deb):
        shutil.rmtree(tmp_path / "control", ignore_errors=True)
        run_tool("dpkg-deb", "--control", deb, tmp_path / "control")
        return contents(tmp_path / "control")

    sums = {"./md5sums": f"{hashlib.md5(program()).hexdigest()}  usr/bin/app\n".encode()}
    data = make_deb({"usr/bin/app": program()}, scripts=PREINSTS[preinst] | sums)
    original, work, fresh = put(tmp_path / "in.deb", data), tmp_path / "w.deb", tmp_path / "f.deb"
    kpac(original, "-o", work)
    assert b"kpac" in control_files(work)["preinst"]
    for flags in (("--bind-syscalls",), OTHER):
        kpac(work, "--in-place", "--reharden", *flags)
        kpac(original, "-o", fresh, *flags)
        assert (control_files(work), read_deb(work)) == (control_files(fresh), read_deb(fresh))
    kpac(work, "--in-place", "--reharden")
    kpac("restore", work, "--in-place")
    assert (control_files(work), read_deb(work)) == (control_files(original), read_deb(original))


def test_a_signed_package_is_not_restored_behind_its_signature(tmp_path):
    members = {b"control.tar": make_tar({"./control": b"Package: a\n"})}
    members |= {b"data.tar": make_tar({"./app": hardened()}), b"_gpgorigin": b"signature"}
    data = make_ar({b"debian-binary": b"2.0\n"} | members)
    deb = put(tmp_path / "a.deb", data)
    assert "--ignore-rule signed" in kpac("restore", deb, "--in-place").stderr
    assert deb.read_bytes() == data


def system(root):
    files = {"usr/bin/a": program(), "usr/bin/b": program("-s"), "boot/tool": program()}
    sums = "".join(f"{hashlib.md5(data).hexdigest()}  {name}\n" for name, data in files.items())
    return make_tree(root, files | {"var/lib/dpkg/info/all.md5sums": sums.encode()})


def test_a_system_comes_back_with_its_checksums_and_what_was_included(tmp_path):
    root = system(tmp_path / "root")
    before = contents(root)
    kpac(root, "--in-place", "--include=/boot/tool")
    assert "3 restored bit for bit" in kpac("restore", root, "--in-place").stdout
    assert {name: data for name, data in contents(root).items() if "lock" not in name} == before


@pytest.mark.parametrize(
    "command",
    [("restore",), pytest.param(("harden", "--reharden", *OTHER), marks=pytest.mark.full)],
)
def test_after_a_kill_each_file_is_whole_and_a_second_run_finishes(tmp_path, command):
    start = system(tmp_path / "start")
    kpac(start, "--in-place")
    end = shutil.copytree(start, tmp_path / "end")
    kpac(*command, end, "--in-place")
    for step in itertools.count():
        root = shutil.copytree(start, tmp_path / str(step))
        was_killed = killed_at(step, [*command, root, "--in-place"])
        for name in ("usr/bin/a", "usr/bin/b"):
            assert contents(root)[name] in (contents(start)[name], contents(end)[name])
        kpac(*command, root, "--in-place")
        assert contents(root) == contents(end)
        if not was_killed:
            break
    assert step > 2


def test_at_no_moment_has_a_strict_program_a_library_that_is_not_bound(tmp_path, monkeypatch):
    library = program("-shared", "-fPIC", "-Wl,-soname,libm.so")
    root = make_tree(tmp_path, {"a": program(), "m": library, "z": program("-g")})
    seen, replace = set(), outputs.writing.put

    def look():
        a, m, z = (read_record(Image((root / name).read_bytes())) for name in "amz")
        is_strict = any(each and each[0].hardening.strict_syscalls for each in (a, z))
        seen.add((is_strict, bool(m and m[0].hardening.bind_syscalls)))

    monkeypatch.setattr(outputs.writing, "put", lambda *a, **k: (look(), replace(*a, **k), look()))
    strict = ("harden", "--reharden", "--bind-syscalls", "--strict-syscalls")
    for command in (strict, ("restore",), strict, ("harden", "--reharden")):
        seen.clear()
        kpac(*command, root, "--in-place")
        assert seen == {(False, False), (False, True), (True, True)}, command


def test_rehardening_gives_the_bytes_that_the_original_would(tmp_path):
    app = put(tmp_path / "app", hardened())
    assert "pass --reharden" in kpac(app, "--in-place", *OTHER, status=3).stderr
    kpac(app, "--in-place", "--reharden", *OTHER)
    options = Options("rcsc", add_signing=True, on_stock_kernel="run")
    assert app.read_bytes() == bytes(harden(program(), options).data)
    inode = app.stat().st_ino
    assert "already hardened" in kpac(app, "--in-place", "--reharden", *OTHER).stdout
    assert app.stat().st_ino == inode


@pytest.mark.parametrize(
    ("first", "second", "status", "said"),
    [
        ((), ("--unprotect=main",), 3, "with a function that --unprotect names"),
        (("--unprotect=main",), (), 3, "without a function that is now to be protected"),
        (("--unprotect=*",), ("--unprotect=*", "--protect=main"), 3, "without a function"),
        (("--scope=strong",), ("--scope=strong", "--protect=*"), 3, "without a function"),
        (("--add-signing",), (), 0, "more than these options ask for"),
        ((), ("--scope=strong",), 0, "more than these options ask for"),
        (("--mode=rcsc", "--race-free"), ("--mode=rcsc",), 0, "more than these options ask for"),
    ],
)
def test_a_file_that_is_not_as_asked_is_never_passed_in_silence(
    tmp_path, first, second, status, said
):
    app, fresh = put(tmp_path / "app", program()), tmp_path / "fresh"
    kpac(app, "-o", fresh, *second)
    kpac(app, "--in-place", *first)
    assert kpac(app, "--in-place", *first).stderr == ""
    assert said in kpac(app, "--in-place", *second, status=status).stderr
    kpac(app, "--in-place", "--reharden", *second)
    assert app.read_bytes() == fresh.read_bytes()


def test_a_file_from_an_older_release_is_named(old, tmp_path):
    assert "hardened by an older release" in kpac(old, "-o", tmp_path / "copy").stderr
    assert "app: hardened by release 0.1.0; use --reharden" in kpac("verify", old).stderr
    assert "older_release" in [each["code"] for each in report(old)["files"][0]["findings"]]
    new = put(tmp_path / "new", hardened())
    assert "release" not in kpac("verify", new).stderr + kpac("report", new).stdout


def test_the_user_is_told_of_an_equivalent(old, tmp_path):
    done = kpac("restore", old, "-o", tmp_path / "back")
    assert "restored to an equivalent" in done.stdout and "not bit for bit" in done.stderr
    assert "not bit for bit" in kpac(old, "-o", tmp_path / "new", "--reharden").stderr
    assert inspect((tmp_path / "new").read_bytes()).notices == ()


def test_a_file_that_cannot_be_restored_stays_and_the_rest_is_done(tmp_path):
    damaged = hardened().replace(b"SITE", b"\0ITE")
    root = make_tree(tmp_path / "root", {"bad": damaged, "good": hardened()})
    assert "bad: its record" in kpac("restore", root, "--in-place", status=3).stderr
    assert contents(root) == {"bad": damaged, "good": program()}


@pytest.mark.parametrize(("mode", "race_free"), [("cached", True), ("svc", True), ("rcsc", False)])
def test_a_package_and_its_report_agree_on_races(tmp_path, mode, race_free):
    deb = put(tmp_path / "a.deb", make_deb({"usr/bin/app": program()}))
    kpac(deb, "--in-place", "--mode", mode)
    field = run_tool("dpkg-deb", "--field", deb, "Kpac-Hardening")
    (file,) = report(deb)["files"]
    assert ("race-free=yes" in field, file["race_free"]) == (race_free, race_free)
    assert file["opens_mailbox"] == (mode == "rcsc")


def test_status_names_a_mapped_file_from_an_older_release(old, tmp_path):
    new = put(tmp_path / "new", hardened())
    hold = "import mmap, sys; m=[mmap.mmap(f.fileno(), 0, prot=5) for f in map(open, sys.argv[1:])]"
    command = [sys.executable, "-c", f"{hold}; print(flush=True); sys.stdin.read()", old, new]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        older = json.loads(spawn("status", "--format=json", status=1).stdout)["processes"]["older"]
    assert str(old) in older and str(new) not in older
