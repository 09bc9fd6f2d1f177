"""EROFS images, made by mkfs.erofs. test_mounting.py has the kernel read their metadata."""

import os
import re

import pytest

from tests.cli.helpers import contents, hardened, kpac, make_tree, patched, program, put, spawn
from tests.containers.helpers import harden_and_check, refusal, restored, shell
from tests.containers.images import MIB, make_erofs
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

VARIANTS = {
    "plain": "",
    "fixed time": "-zlz4hc -T1700000000",
    "big clusters": "-zlz4hc -C65536 -Eztailpacking",
    "legacy": "-zlz4hc -Elegacy-compress",
    "chunks": "--chunksize=8192",
}


def settings(image):
    return re.findall(r".*(?:created|features|UUID):.*", run_tool("dump.erofs", "-s", image))


@pytest.mark.parametrize("variant", mostly_full(VARIANTS, "plain", "big clusters"))
def test_restore_gives_the_image_that_mkfs_made(tmp_path, variant):
    """So all metadata and settings have come through twice."""
    require("mkfs.erofs")
    shell(f"rootfs build root program; mkfs.erofs --quiet {VARIANTS[variant]} old root", tmp_path)
    old = tmp_path / "old"
    new = harden_and_check(old, tmp_path)
    run_tool("fakeroot", "fsck.erofs", f"--extract={tmp_path}/out", new)
    assert (tmp_path / "out/sbin/linked too").read_bytes() == hardened()
    assert settings(new) == settings(old)
    back = restored(new)
    assert run_tool("dump.erofs", "-s", back) == run_tool("dump.erofs", "-s", old)
    run_tool("fakeroot", "fsck.erofs", f"--extract={tmp_path}/back", back)
    assert contents(tmp_path / "back")["bin/setuid"] == program()


@pytest.fixture
def image(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program(), "other": b"text"})
    return make_erofs(tmp_path / "image", root, "-zlz4")


@pytest.mark.parametrize("wrapper", ["fakeroot", "fakeroot-pseudo"])
def test_it_works_inside_a_build_system_s_own_fakeroot(image, tmp_path, wrapper):
    require(wrapper)
    kpac(image, "-o", tmp_path / "plain")
    spawn(command=[wrapper, "--", "kpac-rewrite", image, "--in-place"])
    assert image.read_bytes() == (tmp_path / "plain").read_bytes()


def test_source_date_epoch_and_padding(image):
    put(image, image.read_bytes().ljust(MIB, b"\xff"))
    kpac(image, "--in-place", env={"SOURCE_DATE_EPOCH": "86400"})
    assert image.read_bytes()[MIB // 2 :] == b"\xff" * (MIB // 2)
    shown = run_tool("dump.erofs", "-s", "--path=/other", image, env=os.environ | {"TZ": "UTC"})
    assert "Jan  2 00:00:00 1970" in shown and "1970-01-02" in shown


def test_bad_images_are_refused(image, monkeypatch):
    data = image.read_bytes()
    assert "does not match its checksum" in refusal(put(image, patched(data, 1024 + 70, b"x")))
    assert "truncated" in refusal(put(image, data[:-4096]))
    assert "other data after it" in refusal(put(image, data + b"more"))
    unchecked = patched(data, 1024 + 8, bytes([data[1024 + 8] & ~1]))
    assert "damaged" in refusal(put(image, unchecked.replace(b"other", b"../xy")))
    monkeypatch.setenv("PATH", "")
    assert "install the package erofs-utils" in refusal(put(image, data))


def test_an_appended_hash_tree_holds_it(image):
    size = image.stat().st_size
    run_tool(
        "veritysetup",
        "format",
        image,
        image,
        f"--hash-offset={size}",
        f"--data-blocks={size // 4096}",
    )
    assert "dm-verity" in kpac(image, "--in-place", "--fail-under=1", status=1).stderr
