"""The guest's kernel mounts hardened file systems, finds the same metadata, and runs them."""

import hashlib
import shutil
from pathlib import Path

import pytest

from kpac_rewrite.vm.build import default_kernel
from kpac_rewrite.vm.qemu import QEMU, Machine, boot_arguments, running
from tests.cli.helpers import hardened, kpac, make_tree, program, put
from tests.containers import rootfs
from tests.containers.helpers import make_cpio, shell
from tests.containers.images import MIB, make_fat, make_ubi
from tests.support import debian
from tests.support.tools import cross_compile, require, run_tool

pytestmark = pytest.mark.guest

STATIC = "-static"
GUEST = Path(__file__).with_name("guest")


def test_erofs_ubifs_and_fat(tmp_path):
    require(QEMU, "mkfs.erofs", "mkfs.ubifs")
    script = """
        rootfs build root static; mkfs.erofs --quiet -zlz4hc -C65536 old-erofs root
        mkfs.ubifs -m 1 -e 130944 -c 200 -r root ubifs
    """
    put(tmp_path / "static", program(STATIC))
    shell(script, tmp_path)
    volume = {"image": tmp_path / "ubifs", "vol_flags": "autoresize"}
    make_ubi(tmp_path / "old-ubifs", {"rootfs": volume}, unit=1)
    make_fat(
        tmp_path / "old-fat", 8 * MIB, make_tree(tmp_path / "bin", {"setuid": program(STATIC)})
    )
    disks = [f"{age}-{kind}" for kind in ("erofs", "ubifs") for age in ("old", "new")] + ["new-fat"]
    for kind in ("erofs", "ubifs", "fat"):
        kpac(tmp_path / f"old-{kind}", "-o", tmp_path / f"new-{kind}", "--include=setuid")
    for flash in (tmp_path / "old-ubifs", tmp_path / "new-ubifs"):
        put(flash, flash.read_bytes().ljust(16 * MIB, b"\xff"))

    root = tmp_path / "initramfs"
    run_tool("cp", "-a", debian.debian_root("busybox", "mtd-utils"), root)
    shutil.rmtree(root / "usr/lib/aarch64-linux-gnu/gconv")
    put(root / "init", (GUEST / "mounting-init").read_bytes())
    cross_compile(GUEST / "xattrs.c", root / "xattrs", STATIC)
    initramfs, console = put(tmp_path / "initrd", make_cpio(root)), tmp_path / "console"
    arguments = boot_arguments(Machine(smp=1), default_kernel(), initramfs, console)
    for index, name in enumerate(disks):
        arguments += ["-drive", f"if=none,id={name},format=raw,file={tmp_path / name}"]
        arguments += ["-device", f"virtio-blk-device,drive={name},bus=virtio-mmio-bus.{index}"]
    with running(arguments, tmp_path / "qemu.log") as qemu:
        qemu.wait(timeout=900)

    log = console.read_text(errors="replace")
    lines, checksum = log.splitlines(), hashlib.md5(hardened(STATIC)).hexdigest()
    for kind in ("erofs", "ubifs"):
        old, new = (
            [line.partition(" ")[2] for line in lines if line.startswith(f"{age}-{kind} ")]
            for age in ("old", "new")
        )
        assert old == new and len(new) > len(rootfs.PROGRAMS), log
    # The original UBIFS shows no attributes to keep.
    assert any(line.startswith("new-erofs ./bin/capable security.capability") for line in lines)
    for kind in ("erofs", "ubifs", "fat"):
        assert (
            f"sum new-{kind} {checksum}  mnt/bin/setuid" in lines and f"ran new-{kind} 0" in lines
        ), log
    assert {"wrote new-ubifs", "mounted again", "wrote new-fat"} <= set(lines), log
    assert {"fsck.ubifs 0", "fsck.ubifs again 0"} <= set(lines), log
    assert "error" not in log.lower() and "/sys/kernel/kpac/stats/auth_failures:0" in lines, log
    assert "/sys/kernel/kpac/stats/cache_misses:0" not in lines
    run_tool("fsck.fat", "-n", tmp_path / "new-fat")
