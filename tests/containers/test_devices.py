"""Images that are mounted or attached, and block devices as the output."""

import lzma
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from kpac_rewrite.vm.qemu import QEMU
from tests.cli.helpers import contents, hardened, kpac, make_tree, program, put
from tests.containers.helpers import make_tar, refusal
from tests.containers.images import MIB, make_ext, read_ext
from tests.support.tools import require, run_tool

needs_loop = pytest.mark.skipif(
    not os.access("/dev/loop-control", os.W_OK), reason="only root can attach and mount images"
)
OLD = b"\xa5"


@pytest.fixture
def image(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program()})
    return make_ext(tmp_path / "sd.img", root, 2 * MIB, kind="ext2")


@contextmanager
def attached(file, *options):
    device = run_tool("losetup", "--find", "--show", *options, file).strip()
    try:
        yield device
    finally:
        run_tool("losetup", "--detach", device)


@contextmanager
def mounted(source, place, *options):
    place.mkdir()
    run_tool("mount", *options, source, place)
    try:
        yield place
    finally:
        run_tool("umount", place)


@needs_loop
def test_a_mounted_image_without_a_journal_keeps_later_writes(tmp_path, image):
    other = put(tmp_path / "other", program())
    with attached(image) as device, mounted(device, tmp_path / "mnt") as place:
        for arguments in ([image, "--in-place"], [other, "-o", image]):
            assert f"{image}: in use by {device}" in kpac(*arguments, status=3).stderr
        assert "is mounted" in kpac(image, "-o", tmp_path / "out", status=3).stderr
        put(place / "later", b"later")
    assert (read_ext(image, "later"), read_ext(image, "app")) == (b"later", program())


def test_a_file_system_that_was_not_unmounted_is_refused(image):
    run_tool("debugfs", "-w", "-R", "set_super_value state 0", image)
    assert "mounted, or was not unmounted" in refusal(image)


@needs_loop
def test_an_attached_image_in_a_tree_stays_and_the_rest_goes_on(tmp_path, image):
    before = image.read_bytes()
    with attached(image, "--read-only") as device:
        assert f"sd.img: in use by {device}" in kpac(tmp_path, "--in-place", status=3).stderr
    assert contents(tmp_path) == {"sd.img": before, "root/app": hardened()}


@pytest.mark.guest
def test_a_disk_that_qemu_only_reads_stays(image):
    require(QEMU)
    drive = f"if=none,id=disk,format=raw,snapshot=on,file={image}"
    command = [QEMU, "-M", "virt", "-S", "-nodefaults", "-display", "none", "-qmp", "stdio"]
    command += ["-drive", drive, "-device", "virtio-blk-device,drive=disk"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as qemu:
        try:
            qemu.stdin.write(b'{"execute": "qmp_capabilities"}\n')
            qemu.stdin.flush()
            assert b"QMP" in qemu.stdout.readline() and b"return" in qemu.stdout.readline()
            assert "a virtual machine's disk" in kpac(image, "--in-place", status=3).stderr
        finally:
            qemu.kill()
    assert read_ext(image, "app") == program()


@needs_loop
def test_in_place_on_overlayfs(tmp_path):
    lower = make_tree(tmp_path / "lower", {"a": program(), "b": program()})
    os.link(lower / "b", lower / "c")
    with mounted("tmpfs", tmp_path / "top", "-t", "tmpfs") as top:
        upper, work = make_tree(top / "upper", {}), make_tree(top / "work", {})
        layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
        with mounted("overlay", tmp_path / "mnt", "-t", "overlay", "-o", layers) as place:
            kpac(place, "--in-place")
            assert contents(place) == dict.fromkeys("abc", hardened())


@needs_loop
@pytest.mark.parametrize("packed", [False, True], ids=["raw", "xz"])
def test_a_card_gets_the_raw_image_and_is_synced(tmp_path, monkeypatch, image, packed):
    kpac(image, "-o", tmp_path / "expected")
    source = put(tmp_path / "sd.img.xz", lzma.compress(image.read_bytes())) if packed else image
    card, synced = put(tmp_path / "card", OLD * 3 * MIB), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/dev/fd/{fd}")))
    with attached(card) as device:
        kpac(source, "-o", device)
    assert synced == [device]
    assert card.read_bytes() == (tmp_path / "expected").read_bytes() + OLD * MIB


@needs_loop
def test_a_card_stays_whole_if_it_is_too_small_or_would_get_no_image(tmp_path, image):
    card, archive = put(tmp_path / "card", OLD * MIB), make_tar({"app": program()})
    with attached(card) as device:
        said = kpac(image, "-o", device, status=3).stderr
        assert "the device holds 1,048,576 bytes, and the image has 2,097,152" in said
        for source in (tmp_path / "root/app", put(tmp_path / "root.tar", archive)):
            assert "block device" in kpac(source, "-o", device, status=2).stderr
        assert "block device" in kpac("report", image, "-o", device, status=2).stderr
    assert card.read_bytes() == OLD * MIB


@needs_loop
def test_a_card_that_is_mounted_or_is_the_input_stays(tmp_path, image):
    card = shutil.copy(image, tmp_path / "card")
    with attached(card) as device:
        assert "would replace the input" in kpac(card, "-o", device, status=2).stderr
        with mounted(device, tmp_path / "mnt", "-r"):
            assert "the device is in use" in kpac(image, "-o", device, status=3).stderr
    assert card.read_bytes() == image.read_bytes()


def test_a_card_that_is_not_plugged_in_does_not_become_a_file(image):
    device = "/dev/kpac-test-no-such-card"
    assert "no such device" in kpac(image, "-o", device, status=3).stderr
    assert not os.path.exists(device)


@pytest.mark.parametrize("flags", [[], ["--exclude=app"]], ids=["changed", "unchanged"])
def test_a_name_without_the_compression_s_suffix_gets_the_raw_image(tmp_path, image, flags):
    packed = put(tmp_path / "sd.img.xz", lzma.compress(image.read_bytes(), preset=0))
    kpac(image, "-o", tmp_path / "expected", *flags)
    kpac(packed, "-o", tmp_path / "plain.img", *flags)
    assert (tmp_path / "plain.img").read_bytes() == (tmp_path / "expected").read_bytes()


@pytest.mark.parametrize(
    ("source", "target", "status"),
    [
        ("a.tar", "b.tar.xz", 2),
        ("a.tar.xz", "b.tar.gz", 2),
        ("a.tar.xz", "b.tar", 2),
        ("a.tar.xz", "b.txz", 0),
        ("a.tar.xz", "b", 0),
    ],
)
def test_no_output_belies_its_name(tmp_path, source, target, status):
    data = make_tar({"app": program()})
    put(tmp_path / source, lzma.compress(data, preset=0) if source.endswith("xz") else data)
    kpac(tmp_path / source, "-o", tmp_path / target, status=status)
    assert (tmp_path / target).exists() == (status == 0)
