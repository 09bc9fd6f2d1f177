"""Hardening an installed system renews the checksums that dpkg keeps of it."""

import errno
import fcntl
import hashlib
import itertools
import subprocess

import pytest

from kpac_rewrite.containers.tree_writer import TreeWriter
from kpac_rewrite.errors import KpacError
from tests.cli.helpers import (
    contents,
    hardened,
    killed_at,
    kpac,
    make_tree,
    meanwhile,
    move_over,
    program,
    put,
)
from tests.containers.helpers import make_deb, make_tar, make_zip, pipe, read_tar
from tests.containers.images import MIB, make_ext, read_ext
from tests.support import debian
from tests.support.tools import run_tool

LISTING = "var/lib/dpkg/info/sample:arm64.md5sums"


def md5(data):
    return hashlib.md5(data).hexdigest()


def listing(digests):
    return "".join(f"{digest}  {path}\n" for path, digest in digests.items()).encode()


def system():
    """Its files, and what the listing must become."""
    old, new, wrong = md5(program()), md5(hardened()), md5(b"changed by hand")
    before = {
        "usr/bin/plain": old,
        "bin/merged": old,
        "usr/bin/diverted": md5(program("-DUNSIGNED")),
        "usr/bin/excluded": old,
        "usr/bin/modified": wrong,
        "usr/share/text": md5(b"text"),
        "../../etc/passwd": wrong,
    }
    after = before | {"usr/bin/plain": new, "bin/merged": new}
    after["usr/bin/diverted"] = md5(hardened("-DUNSIGNED"))
    files = {f"usr/bin/{name}": program() for name in ("plain", "merged", "excluded", "modified")}
    files |= {"usr/bin/diverted": b"#!/bin/sh\n", "usr/bin/real": program("-DUNSIGNED")}
    return files | {"usr/share/text": b"text", LISTING: listing(before)}, listing(after)


@pytest.mark.parametrize("prefix", ["", "rootfs/"])
@pytest.mark.parametrize("form", ["copy", "in place", "tar", "ext"])
def test_a_checksum_is_renewed_if_it_was_right_and_its_file_changed(tmp_path, form, prefix):
    files, expected = system()
    files, name = {prefix + path: data for path, data in files.items()}, prefix + LISTING
    tree, out, flags = make_tree(tmp_path / "in", files), tmp_path / "out", ["--exclude=excluded"]
    if form == "copy":
        kpac(tree, "-o", out, *flags)
        found = contents(out)[name]
        assert contents(tree) == files
    elif form == "in place":
        kpac(tree, "--in-place", *flags)
        found = contents(tree)[name]
    elif form == "tar":
        kpac(put(tmp_path / "tar", make_tar(files)), "-o", out, *flags)
        found = read_tar(out.read_bytes())[name]
    else:
        kpac(make_ext(tmp_path / "ext", tree, 8 * MIB), "-o", out, *flags)
        found = read_ext(out, name)
    assert found == expected


def test_an_archive_that_a_package_installed_counts_too(tmp_path):
    jar = make_zip({"native.so": program()})
    tree = make_tree(tmp_path / "in", {"a.jar": jar, LISTING: listing({"a.jar": md5(jar)})})
    kpac(tree, "--in-place")
    files = contents(tree)
    assert files["a.jar"] != jar and files[LISTING] == listing({"a.jar": md5(files["a.jar"])})


def installed(root, files):
    return make_tree(root, files | {LISTING: listing({name: md5(files[name]) for name in files})})


def is_consistent(root):
    files = contents(root)
    rows = [line.split("  ") for line in files.pop(LISTING).decode().splitlines()]
    return {name: digest for digest, name in rows} == {name: md5(files[name]) for name in files}


@pytest.mark.parametrize(
    "error",
    [KpacError("cannot keep it", "try"), OSError(errno.ENOSPC, "full"), KeyboardInterrupt()],
)
def test_the_listing_is_right_however_a_run_ends(tmp_path, monkeypatch, error):
    tree, write = installed(tmp_path, {"a": program(), "b": program()}), TreeWriter._write

    def failing(self, node, *arguments):
        if node.names == ("b",):
            raise error
        write(self, node, *arguments)

    monkeypatch.setattr(TreeWriter, "_write", failing)
    kpac(tree, "--in-place", status=130 if isinstance(error, KeyboardInterrupt) else 3)
    assert is_consistent(tree)
    assert [contents(tree)[name] for name in "ab"] == [hardened(), program()]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_kill_a_run_with_other_options_leaves_the_listing_right(tmp_path):
    seen = set()
    for step in itertools.count():
        tree = installed(tmp_path / str(step), {"app": program()})
        if not killed_at(step, [tree, "--in-place"]):
            break
        seen.add(contents(tree)["app"])
        kpac(tree, "--in-place", "--exclude=app")
        assert is_consistent(tree)
    assert seen == {program(), hardened()}


def test_a_listing_is_written_once(tmp_path, monkeypatch):
    tree, written = installed(tmp_path, dict.fromkeys("abcd", program())), []
    write = TreeWriter._write
    monkeypatch.setattr(TreeWriter, "_write", lambda *a: (written.append(a[1].names), write(*a)))
    kpac(tree, "--in-place")
    assert written.count((LISTING,)) == 1 and len(written) == 5 and is_consistent(tree)


def test_an_upgrade_during_the_run_keeps_its_files_and_lines(tmp_path, monkeypatch):
    tree, newer = installed(tmp_path, {"a": program(), "b": program()}), program("-DUNSIGNED")

    def upgrade():
        move_over(tree / "b", newer)
        put(tree / "added", b"text")
        lines = {"added": md5(b"text"), "b": md5(newer), "a": md5(program())}
        move_over(tree / LISTING, listing(lines))

    meanwhile(monkeypatch, upgrade)
    assert "b: changed after it was read" in kpac(tree, "--in-place", status=3).stderr
    assert is_consistent(tree) and [contents(tree)[name] for name in "ab"] == [hardened(), newer]


def test_dpkg_and_a_run_keep_each_other_out(tmp_path, monkeypatch):
    tree, said = installed(tmp_path, {"app": program()}), []
    lock, _, _ = (put(tree / "var/lib/dpkg" / n, b"") for n in ("lock-frontend", "lock", "status"))
    with lock.open("w") as apt:
        fcntl.lockf(apt, fcntl.LOCK_EX)
        assert "dpkg or apt holds this lock" in kpac(tree, "--in-place", status=3).stderr
        assert contents(tree)["app"] == program()
    with lock.open("w") as apt:
        fcntl.lockf(apt, fcntl.LOCK_EX)
        kpac(tree, "-o", tmp_path.with_suffix(".out"), env={"DPKG_FRONTEND_LOCKED": "true"})
    dpkg = ["dpkg", "--root", tree, "--force-not-root", "--log=/dev/null", "--configure", "-a"]
    meanwhile(monkeypatch, lambda: said.append(subprocess.run(dpkg, capture_output=True).stderr))
    kpac(tree, "--in-place")
    assert b"lock" in said[0] and contents(tree)["app"] == hardened()
    run_tool(*dpkg)


@pytest.mark.parametrize("end", ["\r", "\r\n", " \n"])
@pytest.mark.parametrize("form", ["tree", "deb"])
def test_odd_line_ends_hide_no_checksum(tmp_path, form, end):
    def text(data):
        return "".join(f"{md5(data)}  {name}{end}" for name in "ab").encode()

    files = dict.fromkeys("ab", program())
    if form == "tree":
        kpac(make_tree(tmp_path, files | {LISTING: text(program())}), "--in-place")
        assert contents(tmp_path)[LISTING] == text(hardened())
    else:
        deb = put(tmp_path / "a.deb", make_deb(files, scripts={"./md5sums": text(program())}))
        kpac(deb, "--in-place")
        control = read_tar(pipe("dpkg-deb --ctrl-tarfile /dev/stdin", deb.read_bytes()))
        assert control["./md5sums"] == text(hardened())


def test_dpkg_verifies_a_hardened_debian(tmp_path):
    root, out = debian.installed_root("dash"), tmp_path / "out"
    kpac(root, "-o", out, "--exclude=gconv")
    assert (out / "usr/bin/dash").read_bytes() != (root / "usr/bin/dash").read_bytes()
    assert run_tool("dpkg", "--root", out, "--verify") == ""
    put(out / "usr/bin/dash", (root / "usr/bin/dash").read_bytes())
    assert run_tool("dpkg", "--root", out, "--verify").endswith(" /usr/bin/dash\n")
