"""Hardening an installed system renews the checksums that dpkg keeps of it."""

import hashlib

import pytest

from kpac_rewrite.containers.tree_writer import TreeWriter
from kpac_rewrite.errors import KpacError
from tests.cli.helpers import contents, hardened, kpac, make_tree, program, put
from tests.containers.helpers import make_tar, make_zip, read_tar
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


@pytest.mark.parametrize("error", [KpacError("cannot keep it", "try"), KeyboardInterrupt()])
def test_a_file_that_is_not_replaced_leaves_nothing_wrong_for_good(tmp_path, monkeypatch, error):
    files = {"app": program(), LISTING: listing({"app": md5(program())})}
    tree, write = make_tree(tmp_path / "in", files), TreeWriter._write

    def failing(self, node, *arguments):
        if node.names == ("app",):
            raise error
        write(self, node, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(TreeWriter, "_write", failing)
        kpac(tree, "--in-place", status=3 if isinstance(error, KpacError) else 130)
    assert contents(tree) == files or not isinstance(error, KpacError)
    kpac(tree, "--in-place")
    assert contents(tree) == {"app": hardened(), LISTING: listing({"app": md5(hardened())})}


def test_dpkg_verifies_a_hardened_debian(tmp_path):
    root, out = debian.installed_root("dash"), tmp_path / "out"
    kpac(root, "-o", out, "--exclude=gconv")
    assert (out / "usr/bin/dash").read_bytes() != (root / "usr/bin/dash").read_bytes()
    assert run_tool("dpkg", "--root", out, "--verify") == ""
    put(out / "usr/bin/dash", (root / "usr/bin/dash").read_bytes())
    assert run_tool("dpkg", "--root", out, "--verify").endswith(" /usr/bin/dash\n")
