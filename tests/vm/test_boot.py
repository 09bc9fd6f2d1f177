"""`run --boot`, with BusyBox's init. tests/device boots systemd."""

import json
import os

import pytest

from kpac_rewrite import Options, harden, harden_file
from tests.cli.helpers import make_tree, put, spawn
from tests.containers.helpers import make_cpio, make_tar, pipe
from tests.containers.images import EFI, LINUX, MIB, make_disk, make_ext, make_fat, make_squashfs
from tests.support import debian
from tests.support.cases import mostly_full
from tests.support.tools import REPOSITORY, cross_compile

START_UP = """#!/bin/sh
mount -t proc proc /proc; mount -t tmpfs tmpfs /run; echo started >/run/state; echo on the console
"""


def firmware(root, more=""):
    busybox = (debian.package_files("busybox-static") / "usr/bin/busybox").read_bytes()
    files = {
        "bin/busybox": bytes(harden(busybox).data),
        "etc/inittab": b"::sysinit:/etc/rc\n",
        "etc/rc": (START_UP + more).encode(),
    }
    make_tree(root, files)
    for directory in ("dev", "proc", "run", "sbin"):
        (root / directory).mkdir()
    for name in ("bin/sh", "bin/mount", "bin/cat", "sbin/init"):
        (root / name).symlink_to("/bin/busybox")
    return root


def image(kind, root, path):
    if kind == "initramfs":
        (root / "init").symlink_to("sbin/init")
        return put(path, pipe("gzip -1", make_cpio(root)))
    if kind == "squashfs":
        return make_squashfs(path, root)
    if kind == "card.zst":
        data = make_ext(path.with_name("data"), make_tree(path.with_name("none"), {}), 4 * MIB)
        system = make_ext(path.with_name("system"), root, 16 * MIB)
        boot = make_fat(path.with_name("boot"), 4 * MIB)
        make_disk(path, "gpt", [(boot, 4, EFI), (data, 4, LINUX), (system, 16, LINUX)])
        return put(path, pipe("zstd", path.read_bytes()))
    return make_ext(path, root, 16 * MIB) if kind == "ext" else root


def boot(path, *arguments, **options):
    options = {"cwd": path.parent, "input": b"typed\n"} | options
    return spawn("run", "--smp=1", "--boot", path, *arguments, **options)


@pytest.mark.guest
@pytest.mark.parametrize(
    "kind",
    mostly_full(["tree", "initramfs", "ext", "squashfs", "card.zst"], "initramfs", "card.zst"),
)
def test_the_command_runs_once_the_images_own_init_is_up(tmp_path, kind):
    path = image(kind, firmware(tmp_path / "root"), tmp_path / "a,b")
    before = None if kind == "tree" else path.read_bytes()
    script = "cat /run/state /proc/1/comm -; echo changed >/etc/rc; exit 7"
    done = boot(path, "--console=console", "--stats=stats", "--", "sh", "-c", script, status=7)
    assert done.stdout == "started\ninit\ntyped\n"
    assert "on the console" in (tmp_path / "console").read_text()
    assert json.loads((tmp_path / "stats").read_text())["cache_misses"] > 0
    assert b"changed" not in (tmp_path / "root/etc/rc").read_bytes()
    assert before is None or path.read_bytes() == before


@pytest.mark.guest
def test_a_check_that_fails_during_the_boot_is_reported(tmp_path):
    root = firmware(tmp_path / "root", "[ ! -e /victim ] || /victim attack")
    assert "came up, and no check failed" in boot(root).stderr
    victim = cross_compile(REPOSITORY / "examples/demo/victim.c", root / "victim", "-static")
    harden_file(victim, victim, Options())
    said = boot(root, status=1).stderr
    assert "failed checks: 1\n" in said and "site /victim+0x" in said


@pytest.mark.guest
@pytest.mark.parametrize(
    ("init", "status", "text"),
    [
        (None, 125, "the image's init (name it with --append init=PATH): No such file"),
        ("echo bye; exit 3", 125, "bye\n"),
        ("while :; do :; done", 124, "took too long to boot"),
    ],
)
def test_an_image_that_does_not_come_up(tmp_path, init, status, text):
    root = firmware(tmp_path / "root")
    os.unlink(root / "sbin/init")
    flags = ["--timeout=5"] * (status == 124)
    if init:
        put(root / "mine", f"#!/bin/sh\n{init}\n".encode())
        flags.append("--append=init=/mine")
    assert text in boot(root, *flags, status=status).stderr


@pytest.mark.guest
def test_a_service_that_dies_is_reported_and_a_command_that_says_no_is_not(tmp_path):
    root = firmware(tmp_path / "root", "cat /absent; /daemon & /crashing; /S40network; true")
    scripts = {
        "daemon": "busybox sleep 1; exit 3",
        "crashing": "kill -SEGV $$",
        "S40network": "exit 1",
    }
    make_tree(root, {name: f"#!/bin/sh\n{text}\n".encode() for name, text in scripts.items()})
    said = boot(root, status=1).stderr.removeprefix("kpac-rewrite: ").splitlines()
    assert said == ["crashing was killed by SIGSEGV", "daemon exited with status 3"]
    boot(root, "--may-fail=daemon", "--may-fail=cr*")


@pytest.mark.guest
@pytest.mark.full
def test_an_initramfs_that_finds_no_root_is_no_boot(tmp_path):
    root = firmware(tmp_path / "root")
    put(
        root / "boot/initrd",
        image("initramfs", firmware(tmp_path / "early"), tmp_path / "rd").read_bytes(),
    )
    said = boot(image("ext", root, tmp_path / "ext"), status=1).stderr
    assert "init has not left the initramfs" in said


def test_what_is_no_image_is_refused_before_any_boot(tmp_path):
    archive = put(tmp_path / "rootfs.tar", make_tar({"sbin/init": b"#!/bin/sh\n"}))
    assert f"{archive}: cannot be booted; name a directory" in boot(archive, status=3).stderr
    assert "either --root or --boot" in boot(tmp_path, "--root", tmp_path, status=2).stderr
    assert "name a command" in spawn("run", status=2).stderr
