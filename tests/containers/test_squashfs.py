"""SquashFS images. They are made and read back by squashfs-tools, which the tool does not use."""

import os
import re
import socket

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, program, put
from tests.containers import rootfs
from tests.containers.helpers import harden_and_check, load, pipe, refusal, shell
from tests.containers.images import MIB, make_squashfs
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

VARIANTS = {
    "gzip": "-comp gzip -Xcompression-level 3 -Xwindow-size 12 -Xstrategy default,filtered -b 4K",
    "xz": "-comp xz -Xbcj arm -Xdict-size 64K -b 256K -no-exports",
    "zstd": "-comp zstd -Xcompression-level 4 -b 1M -always-use-fragments",
    "lzo": "-comp lzo -Xalgorithm lzo1x_1_15",
    "lz4": "-comp lz4 -Xhc",
    "lzma": "-comp lzma",
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    require("mksquashfs", "sqfs2tar", "setfattr")
    directory = tmp_path_factory.mktemp("squashfs")
    script = """
        rootfs build root program; chown 7:8 root; ln root/dev/null root/dev/same
        for name in . bin/setuid; do setfattr -n security.selinux -v label:$name root/$name; done
    """
    steps = [f"mksquashfs root {n} -quiet -processors 1 {flags}" for n, flags in VARIANTS.items()]
    shell(
        "\n".join([script, *steps, "unsquashfs -q -d old gzip; rootfs snapshot old >before"]),
        directory,
    )
    return directory


@pytest.fixture
def image(tmp_path):
    return make_squashfs(tmp_path / "image", make_tree(tmp_path / "root", {"app": program()}))


def settings(path):
    lines = run_tool("unsquashfs", "-s", path).splitlines()[1:]
    return [
        line for line in lines if not re.match("Filesystem size|Number of frag|Fragments", line)
    ]


def read(path):
    return pipe(f"unsquashfs -cat {path} app", b"")


@pytest.mark.parametrize("variant", mostly_full(VARIANTS, "xz", "lz4"))
def test_metadata_and_settings_survive(images, tmp_path, variant):
    new = harden_and_check(images / variant, tmp_path)
    assert settings(new) == settings(images / variant)
    shell("unsquashfs -q -d new first; rootfs snapshot new >after", tmp_path)
    before = load(images / "before")
    assert load(tmp_path / "after") == rootfs.with_programs(before, hardened())
    assert "security.selinux" in before["."]["xattrs"] and before["."]["owner"] == [7, 8]
    assert "security.capability" in before["bin/capable"]["xattrs"]


def test_cores_change_no_byte_and_source_date_epoch_clamps(images, tmp_path):
    epoch = {"SOURCE_DATE_EPOCH": "86400"}
    kpac(images / "gzip", "-o", tmp_path / "one", env=epoch)
    shell(f"kpac-rewrite {images}/gzip -o three -j3", tmp_path, wrapper=None, env=epoch)
    assert (tmp_path / "one").read_bytes() == (tmp_path / "three").read_bytes()
    assert run_tool("unsquashfs", "-mkfs-time", tmp_path / "one") == "86400\n"
    listing = run_tool("unsquashfs", "-UTC", "-lln", tmp_path / "one").splitlines()
    assert all("1970-01-02" in line for line in listing)


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_padded_image_keeps_its_size(image, fill):
    put(image, image.read_bytes().ljust(MIB, fill))
    kpac(image, "--in-place")
    assert read(image) == hardened()
    assert image.read_bytes()[MIB // 2 :] == fill * (MIB // 2)


def test_a_sparse_lastlog_counts_for_little(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program(), "lastlog": b""})
    os.truncate(root / "lastlog", 80 * MIB)
    image = make_squashfs(tmp_path / "image", root)
    assert "limit" in refusal(image, "--max-expanded=4M")
    kpac(image, "--in-place", "--max-expanded=16M")
    assert read(image) == hardened() and image.stat().st_size < MIB
    assert f" {80 * MIB} " in run_tool("unsquashfs", "-lln", image)


def test_what_would_be_lost_is_refused(image, tmp_path, monkeypatch):
    data = image.read_bytes()
    assert "other data after it" in refusal(put(image, data + b"an overlay"))
    assert "truncated" in refusal(put(image, data[:200]))
    assert "damaged" in refusal(put(image, data[:300] + bytes(50) + data[350:]))
    monkeypatch.chdir(tmp_path / "root")
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind("socket")
    assert "1 socket" in refusal(make_squashfs(image, tmp_path / "root"))
    monkeypatch.setenv("PATH", "")
    assert "install the package squashfs-tools-ng" in refusal(image)


def test_appended_hash_tree_goes_only_on_request(image):
    size = os.path.getsize(image)
    blocks = [f"--hash-offset={size}", f"--data-blocks={size // 4096}"]
    run_tool("veritysetup", "format", image, image, *blocks)
    assert "not opened" in kpac(image, "--in-place").stderr
    assert read(image) == program()
    assert "removed the dm-verity" in kpac(image, "--in-place", "--ignore-rule=signed").stderr
    assert read(image) == hardened() and b"verity\0\0" not in image.read_bytes()
