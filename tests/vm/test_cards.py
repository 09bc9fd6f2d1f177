"""Cards as their builders leave them: one command hardens each, and it boots by its initramfs."""

import json

import pytest

from tests.cli.helpers import make_tree, put, report, spawn
from tests.containers.helpers import make_cpio, names, pipe
from tests.containers.images import (
    EFI,
    LINUX,
    MIB,
    genimage,
    make_disk,
    make_erofs,
    make_ext,
    make_fat,
    shrunk,
)
from tests.support import debian
from tests.support.tools import run_tool
from tests.vm.test_boot import boot

pytestmark = pytest.mark.guest

LIBRARIES = ("ld-linux-aarch64.so.1", "libc.so.6", "libresolv.so.2")
APPLETS = "sh cat mount umount md5sum switch_root su head sync sleep grep wc test"
INITRAMFS = b"""#!/bin/sh
mount -t proc proc /proc; mount -t devtmpfs dev /dev
for word in $(cat /proc/cmdline); do case $word in root=*) mount ${word#root=} /run;; esac; done
md5sum /bin/busybox >/dev/initramfs; umount /proc; mount -o move /dev /run/dev
exec switch_root /run /sbin/init
"""
# It writes as a user other than root, as a web server would.
SERVICE = b"""#!/bin/sh
mount -t proc proc /proc; mount -t sysfs sys /sys
su nobody -c 'head -c 500000 /dev/urandom >/var/state && sync' || exit 1
sleep 999 &
"""
CHECK = "cat /dev/initramfs; md5sum /bin/busybox; grep ' / ' /proc/mounts; wc -c </var/state"
A_AND_B = """
image card.img {
    hdimage { align = 1M  partition-table-type = "gpt" }
    partition boot { partition-type-uuid = U  image = "fat" }
    partition a { image = "ext" }
    partition b { image = "ext" }
    partition data { size = 8M }
}
"""


def system(root, files):
    """Debian's BusyBox with its libraries, none of them hardened."""
    source = debian.debian_root("busybox")
    files |= {
        f"lib/{n}": (source / "usr/lib/aarch64-linux-gnu" / n).read_bytes() for n in LIBRARIES
    }
    make_tree(root, files | {"bin/busybox": (source / "usr/bin/busybox").read_bytes()})
    for directory in ("dev", "proc", "run", "sbin", "sys", "var"):
        (root / directory).mkdir()
    (root / "var").chmod(0o1777)
    for name in APPLETS.split():
        (root / "bin" / name).symlink_to("busybox")
    (root / "sbin/init").symlink_to("/bin/busybox")
    return root


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cards")
    files = {"etc/inittab": b"::sysinit:/etc/S50service\n", "etc/S50service": SERVICE}
    root = system(directory / "root", files | {"etc/passwd": b"nobody:x:9:9::/:/bin/sh\n"})
    shrunk(make_ext(directory / "ext", root, 16 * MIB, "-b4096", "-O^has_journal"))
    initramfs = pipe("zstd", make_cpio(system(directory / "initramfs", {"init": INITRAMFS})))
    put(directory / "initramfs8", initramfs)
    ramdisk = ["-A", "arm64", "-T", "ramdisk", "-C", "none", "-d", "initramfs8", "uInitrd"]
    run_tool("mkimage", *ramdisk, cwd=directory)
    return directory


def check_boot(card):
    document = report(card, "--fail-under-functions=99")
    assert set(names(document).values()) == {"hardened"}
    done = boot(card, "--stats=stats", "--", "sh", "-c", CHECK)
    in_initramfs, in_root, mount, state = done.stdout.splitlines()
    original = run_tool("md5sum", debian.debian_root("busybox") / "usr/bin/busybox")
    assert in_initramfs == in_root and in_root[:32] != original[:32]
    assert mount.startswith("/dev/vda2 / ext4") and state == "500000"
    assert json.loads((card.parent / "stats").read_text())["cache_misses"] > 0
    return set(names(document))


def test_a_shrunk_and_compressed_card(parts, tmp_path):
    fat = make_fat(tmp_path / "fat", 8 * MIB, parts / "initramfs8")
    size = -(-(parts / "ext").stat().st_size // MIB)
    make_disk(tmp_path / "card.img", "dos", [(fat, 8, EFI), (parts / "ext", size, LINUX)])
    run_tool("xz", "-0", tmp_path / "card.img")
    card, flags = tmp_path / "card.img.xz", ["--in-place", "--compress-level=1"]
    assert "--grow SIZE" in spawn(card, *flags, status=3).stderr
    spawn(card, *flags, "--grow=1M")
    assert {"partition1!initramfs8!bin/busybox", "partition2!lib/libc.so.6"} < check_boot(card)


def test_genimage_s_card_with_two_slots(parts, tmp_path):
    make_fat(tmp_path / "fat", 8 * MIB, parts / "uInitrd")
    put(tmp_path / "ext", (parts / "ext").read_bytes())
    spawn(card := genimage(tmp_path, A_AND_B), "--in-place", "--grow=1M")
    found = check_boot(card)
    assert {"partition1!uInitrd!ramdisk!bin/busybox", "partition3!lib/libc.so.6"} < found
    assert boot(card, "--append=noinitrd", "--", "sh", "-c", "test -e /dev/initramfs", status=1)
    assert "holds no initramfs named other" in boot(card, "--append=initrd=other", status=3).stderr


def test_a_service_that_cannot_write_fails_the_boot(parts, tmp_path):
    spawn(make_erofs(tmp_path / "erofs", parts / "root"), "--in-place")
    assert "S50service exited with status 1" in boot(tmp_path / "erofs", status=1).stderr
