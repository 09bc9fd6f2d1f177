"""A Debian 12 image, hardened as docs/debian.md says, on its own kernel and on later ones."""

import lzma
import re
import subprocess
from contextlib import suppress

import pytest

from kpac_rewrite.vm import initramfs, qemu
from kpac_rewrite.vm.build import default_kernel
from tests.anywhere.systems import HIJACKED
from tests.cli.helpers import make_tree, put, spawn
from tests.containers.images import MIB, make_ext
from tests.device import page
from tests.device.board import INSTALLER_WRITES, SYSTEM
from tests.rewriter.kinds import with_musl
from tests.support import debian
from tests.support.guest import HANG_SECONDS, SIGILL_STATUS
from tests.support.tools import REPOSITORY, cross_compile, run_tool
from tests.system.builds import PROGRAMS

pytestmark = [pytest.mark.guest, pytest.mark.full]

STOCK = (debian.UNSIGNED_SUITE, debian.SUITE)
INITS = {
    "glibc": "init=/lib/systemd/systemd systemd.wants=check.service systemd.show_status=no",
    "musl": "init=/init-musl -- /victim-musl /attack-musl",
}
CHECK = {
    "etc/systemd/system/check.service": b"""
        [Service]
        ExecStart=/bin/sh /check
        StandardOutput=tty
        TTYPath=/dev/console
    """,
    "check": b"""
        echo "<$(systemctl is-system-running --wait)>"
        for each in /victim-glibc /attack-glibc; do $each; echo "<end $?>"; done
        systemctl poweroff --force --force
    """,
    **{f"attack-{libc}": f"#!/victim-{libc} attack\n".encode() for libc in INITS},
}
MODULES = ("virtio", "virtio_ring", "virtio_mmio", "virtio_blk")
MOUNT_ROOT = b"""#!/busybox sh
/busybox mkdir -p /dev /root; /busybox mount -t devtmpfs none /dev
for module in /*.ko; do [ -f $module ] && /busybox insmod $module; done
until [ -b /dev/vda ]; do /busybox sleep 1; done
/busybox mount -t ext4 /dev/vda /root; /busybox mount --move /dev /root/dev
cd /root; /busybox mount --move . /; exec /busybox chroot . $real_init "$@"
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """{choice of --on-stock-kernel: image}. Its programs are built without PAC, as Debian 12's."""
    directory = tmp_path_factory.mktemp("debian-12")
    root, victim = directory / "root", REPOSITORY / "examples/demo/victim.c"
    run_tool("cp", "--archive", debian.debian_root(*SYSTEM, "musl", suite=STOCK[0]), root)
    make_tree(root, INSTALLER_WRITES | CHECK)
    unsigned = "-mbranch-protection=none"
    musl = (unsigned, "-fuse-ld=lld", "-pie", "-Wl,--dynamic-linker=/lib/ld-musl-aarch64.so.1")
    cross_compile(victim, root / "victim-glibc", unsigned)
    with_musl(victim, root / "victim-musl", *musl)
    with_musl(PROGRAMS / "stock_init.c", root / "init-musl", *musl)
    make_ext(directory / "debian.img", root, 400 * MIB)

    harden, verify, *_ = page.steps()["Harden the image"].splitlines()
    assert "-o hardened.img --on-stock-kernel run" in harden and "verify" in verify
    exits = harden.replace("kernel run", "kernel exit").replace("hardened.img", "exit.img")
    spawn(command=["sh", "-ec", "\n".join((harden, verify, exits))], cwd=directory, timeout=3600)
    return {"run": directory / "hardened.img", "exit": directory / "exit.img"}


def console_of(image, suite, libc, scratch):
    """Without `suite`, on the patched kernel. An initramfs loads the disk's driver."""
    busybox = debian.package_files("busybox-static") / "usr/bin/busybox"
    files = {"init": MOUNT_ROOT, "busybox": busybox.read_bytes()}
    for number, name in enumerate(MODULES if suite else ()):
        for path in debian.stock_kernel_files(suite).rglob(f"{name}.ko*"):
            with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as module:
                files[f"{number}.ko"] = module.read()
    archive, console = put(scratch / "initrd", initramfs.pack(files)), scratch / "console"
    machine = qemu.Machine(smp=1, append=f"loglevel=1 real_{INITS[libc]}")
    kernel = debian.stock_kernel(suite) if suite else default_kernel()
    arguments = qemu.boot_arguments(machine, kernel, archive, console)
    arguments += ["-drive", f"if=none,id=disk,format=raw,snapshot=on,file={image}"]
    arguments += ["-device", "virtio-blk-device,drive=disk"]
    with qemu.running(arguments, scratch / "qemu") as guest, suppress(subprocess.TimeoutExpired):
        guest.wait(HANG_SECONDS)
    return console.read_text(errors="replace")


@pytest.mark.parametrize("libc", INITS)
@pytest.mark.parametrize("suite", [*STOCK, None])
def test_it_boots_and_only_the_patched_kernel_stops_an_attack(images, suite, libc, tmp_path):
    console = console_of(images["run"], suite, libc, tmp_path)
    statuses = list(map(int, re.findall(r"<end (\d+)>", console)))
    assert statuses == [0, HIJACKED if suite else SIGILL_STATUS], console
    assert libc == "musl" or "<running>" in console, console


@pytest.mark.parametrize("libc", INITS)
@pytest.mark.parametrize("suite", STOCK)
def test_with_exit_its_init_prints_one_line_and_exits_126(images, suite, libc, tmp_path):
    console = console_of(images["exit"], suite, libc, tmp_path)
    assert len(re.findall(r"(?m)^kpac: .*kernel.*$", console)) == 1, console
    assert f"Attempted to kill init! exitcode={126 << 8:#010x}" in console, console
