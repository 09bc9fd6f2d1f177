"""Containers inside containers, and what is said of those that are not opened."""

import gzip
import json
import lzma
import random
import zlib

import pytest

from kpac_rewrite.containers import tree
from kpac_rewrite.containers.registry import MAX_DEPTH
from tests.cli.helpers import contents, hardened, kpac, make_tree, program, put, report
from tests.containers.helpers import (
    harden_and_check,
    make_deb,
    make_tar,
    make_zip,
    names,
    read_deb,
    read_tar,
    read_zip,
    refusal,
)

XFS = b"XFSB" + bytes(99)


def nest(data, depth):
    for _ in range(depth):
        data = make_tar({"in": data})
    return data


def test_every_level_is_hardened_and_named(tmp_path):
    package = make_deb({"bin/app": program(), "doc.gz": gzip.compress(b"text")})
    inner = make_zip({"a.deb": package, "app.xz": lzma.compress(program())})
    untouched = gzip.compress(make_tar({"text": b"text"}))
    old = put(tmp_path / "old", make_tar({"app": program(), "b.zip": inner, "c.tgz": untouched}))
    new = harden_and_check(old, tmp_path)
    assert list(names(report(new))) == ["app", "b.zip!a.deb!bin/app", "b.zip!app.xz!contents"]
    files = read_tar(new.read_bytes())
    zipped = read_zip(put(tmp_path / "b.zip", files["b.zip"]))
    assert read_deb(put(tmp_path / "a.deb", zipped["a.deb"]))["bin/app"] == hardened()
    assert lzma.decompress(zipped["app.xz"]) == hardened() and files["c.tgz"] == untouched
    sarif = json.loads(kpac("report", new, "--format=sarif").stdout)["runs"][0]["artifacts"]
    assert "/b.zip%21a.deb%21bin/app" in [each["location"]["uri"] for each in sarif]


def test_large_container_of_a_directory_gives_the_same_as_a_small_one(tmp_path, monkeypatch):
    root = make_tree(tmp_path / "root", {"a": nest(program(), 2), "b": nest(program(), 2)[:999]})
    kpac(root, "-o", tmp_path / "small", "--report", tmp_path / "small.json")
    monkeypatch.setattr(tree, "_MAX_JOB", 0)
    kpac(root, "-o", tmp_path / "large", "--report", tmp_path / "large.json")
    assert contents(tmp_path / "large") == contents(tmp_path / "small") != contents(root)
    assert (tmp_path / "large.json").read_text() == (tmp_path / "small.json").read_text()


@pytest.mark.parametrize("in_directory", [False, True])
def test_depth_is_limited(tmp_path, in_directory):
    path = tmp_path / "root/in"
    source = path.parent if in_directory else path
    put(path, nest(program(), MAX_DEPTH))
    assert list(names(report(source)).values()) == ["planned"]
    put(path, nest(program(), MAX_DEPTH + 1))
    assert "nested more than 8 deep" in kpac(source, "--in-place").stderr
    assert "1 not opened" in kpac("verify", source).stderr


@pytest.mark.parametrize("wrap", [make_tar, make_zip])
def test_limit_holds_across_nesting(tmp_path, wrap):
    inner = gzip.compress(make_tar({"zeros": bytes(400 << 10)}))
    kpac("report", put(tmp_path / "two", wrap(dict.fromkeys("ab", inner))), "--max-expanded=1M")
    three = put(tmp_path / "root/three", wrap(dict.fromkeys("abc", inner)))
    assert "expands past the limit" in refusal(three, "--max-expanded=1M")
    assert names(report(three.parent, "--max-expanded=1M")) == {"three": "unopened"}


UNOPENED = {
    "another format": lambda: XFS,
    "another format, compressed": lambda: gzip.compress(XFS),
    "installer": lambda: b"#!/bin/sh\ntail -n+3 $0 | tar xz; exit\n" + gzip.compress(b"x"),
    "truncated": lambda: make_tar({"app": program()})[:5000],
    "damaged from the start": lambda: b"\x1f\x8b\x08" + b"\xff" * 99,
    "signed": lambda: make_deb({"app": program()}, extra={b"_gpgorigin": b"x"}),
}


@pytest.mark.parametrize("case", UNOPENED)
@pytest.mark.parametrize("kind", ["tree", "tar"])
def test_unopened_container_is_reported_and_fails_every_gate(tmp_path, kind, case):
    files, source = {"app": program(), "opt/inner": UNOPENED[case]()}, tmp_path / "in"
    make_tree(source, files) if kind == "tree" else put(source, make_tar(files))
    baseline = tmp_path / "baseline.json"
    assert "not opened: opt/inner: " in kpac(source, "--in-place", "--report", baseline).stderr
    document = json.loads(baseline.read_text())
    assert document["totals"]["unopened"] == 1 and document["files"][1]["unopened"]
    assert "Not opened\n  opt/inner: " in kpac("report", source).stdout
    for gate in ("--fail-under=1", "--fail-under-functions=1", f"--baseline={baseline}"):
        (failure,) = report(source, gate, status=1)["gate_failures"]
        assert gate.startswith(f"--{failure['gate']}=") and "--exclude" in failure["message"]
        kpac("report", source, gate, "--exclude=opt")


def deflated(data):
    return zlib.compress(data, wbits=-15)


OBJECT = f"repo/objects/ab/{'c' * 62}.filez"
SECTIONS = b"MZ".ljust(400, b"\0") + b".linux\0\0".ljust(40, b"\0") + b".initrd\0"
SIGNED_NOISE = random.Random(1).randbytes(8192) + b"\x30\x82\0\4data" + (8).to_bytes(8)
NAMED = {
    "vendor_boot": ("vendor_boot.img", lambda: b"VNDRBOOT\4\0\0\0"),
    "super": ("super.img", lambda: bytes(4096) + b"gDla4\0\0\0"),
    "payload": ("payload.bin", lambda: b"CrAU" + (2).to_bytes(8)),
    "RAUC": ("update", lambda: SIGNED_NOISE),
    "unified kernel": ("boot/EFI/Linux/linux.efi", lambda: SECTIONS),
    "OSTree": (OBJECT, lambda: b"\0\0\0\x1a" + bytes(30) + deflated(program())),
    "lzop": ("boot/initrd.img", lambda: b"\x89LZO"),
}


@pytest.mark.parametrize("what", NAMED)
def test_what_may_hide_programs_is_named(tmp_path, what):
    """The headers are mock-ups."""
    name, data = NAMED[what]
    root = make_tree(tmp_path, {"app": program(), name: data()})
    (failure,) = report(root, "--fail-under=1", status=1)["gate_failures"]
    assert failure["message"].startswith(f"{name} was not opened") and what in failure["message"]
    assert what in refusal(root / name)


def test_ordinary_files_are_no_containers(tmp_path):
    boot_code = b"\xeb\x63\x90" + b"\x11" * 507 + b"\x55\xaa" + b"\x11" * 512
    files = {
        "manual.gz": gzip.compress(b"text" * 999),
        "empty.gz": gzip.compress(b""),
        "like lzma": b"]\0\0\1" + b"\xff" * 99,
        "like cpio": b"\xc7\x71" + b"\x11" * 99,
        "like ext": b"\x11" * 1080 + b"\x53\xef" + b"\x11" * 999,
        "like a disk": boot_code,
        "script": b"#!/bin/sh\n" + b"true\n" * 999,
        "boot.scr": b"\x27\x05\x19\x56".ljust(28, b"\x11") + b"\5\x16\6\0" + b"\x11" * 99,
        OBJECT: b"\0\0\0\x1a" + bytes(30) + deflated(b"text"),
        "library.a": b"!<arch>\n/    ",
    }
    assert report(make_tree(tmp_path, files))["files"] == []


def test_rules_apply_to_containers(tmp_path):
    archive = make_tar({"app": program()})
    files = dict.fromkeys(("boot/initrd", "vendor.tar", "a.tar", "b.tar"), archive)
    root = make_tree(tmp_path / "root", files | {"a.tar.asc": b"x", "b.tar.sha256": b"x"})
    assert names(report(root, "--exclude=vendor*")) == {
        "a.tar": "signed",
        "b.tar!app": "planned",
        "boot/initrd": "boot",
        "vendor.tar": "excluded",
    }
    assert names(report(root / "a.tar")) == {"a.tar": "signed"}
    assert names(report(root / "b.tar", "--exclude=*.tar")) == {"app": "planned"}
    said = kpac(root, "--in-place", "--include=*", "--fail-under=100").stderr
    assert "a.tar.asc no longer matches" in said and "b.tar.sha256 no longer matches" in said


def test_source_packages_of_a_mirror_stay_as_they_are(tmp_path):
    sources = ("a_1.orig.tar.gz", "a_1.orig-b.tar.xz", "a_1-1.debian.tar.xz", "b_1.tar.xz")
    files = dict.fromkeys((*sources, "c-1.src.rpm", "d_1.tar.xz"), make_tar({"test": program()}))
    root = make_tree(tmp_path, files | {"b_1.dsc": b"x"})
    expected = dict.fromkeys((*sources, "c-1.src.rpm"), "source") | {"d_1.tar.xz!test": "planned"}
    assert names(report(root, "--fail-under=100")) == expected
    assert set(names(report(root, "--ignore-rule=source")).values()) == {"planned"}


@pytest.mark.parametrize("kind", ["tree", "tar"])
def test_checksums_and_block_maps_beside_a_file_are_named_once(tmp_path, kind):
    image = gzip.compress(make_tar({"app": program()}))
    files = {"a": program(), "b": program(), "sd.wic.gz": image, "text/a": b"text"}
    files |= dict.fromkeys(("SHA256SUMS", "text/SHA256SUMS", "sd.wic.bmap", "a.sha512sum"), b"x")
    source = tmp_path / "in"
    make_tree(source, files) if kind == "tree" else put(source, make_tar(files))
    said = kpac(source, "--in-place").stderr
    assert said.count("SHA256SUMS may list") == 1
    assert "sd.wic.bmap no longer matches sd.wic.gz" in said and "a.sha512sum no longer" in said
    assert "anew" not in kpac(source, "--in-place").stderr


def test_baseline_follows_files_into_containers(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program(), "sdk-1.0.tar": nest(program(), 2)})
    baseline = ("--baseline", tmp_path / "baseline.json")
    kpac("report", root, "-o", baseline[1])
    assert (
        "sdk-1.0.tar!in: was protected"
        in kpac("report", root, *baseline, "--exclude=in", status=1).stderr
    )
    (root / "sdk-1.0.tar").unlink()
    put(root / "sdk-1.1.tar", nest(program("-DUNSIGNED"), 2))
    assert "never sign rose" in kpac("report", root, *baseline, status=1).stderr


@pytest.mark.parametrize("signature", ["inside", "beside"])
def test_container_that_was_hardened_and_then_signed_passes_gates_and_verify(tmp_path, signature):
    def signed(name, last):
        files = {"app": hardened() if name == "new" else program(), "in": make_tar({"app": last})}
        extra = {b"_gpgorigin": b"x"} if signature == "inside" else None
        beside = {"a.asc": b"x"} if signature == "beside" else {}
        return make_tree(tmp_path / name, {"a": make_deb(files, extra=extra)} | beside)

    old, new = signed("old", program()), signed("new", hardened())
    before = contents(new)
    kpac(new, "--in-place", "--fail-under=100")
    assert contents(new) == before
    assert names(report(new)) == {"a!app": "hardened", "a!in!app": "hardened"}
    assert "2 files with 12 sites verified" in kpac("verify", new, "--original", old).stderr
    assert "2 not opened" in kpac("verify", old, "--original", old).stderr
    assert "differs" in kpac("verify", old, "--original", new, status=1).stdout
    # One file that is not hardened, however deep, is enough.
    assert names(report(signed("new", program()), "--fail-under=1", status=1)) == {"a": "signed"}
