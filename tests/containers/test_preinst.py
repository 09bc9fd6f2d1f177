"""A hardened package stays off a running stock kernel."""

import subprocess

import pytest

from kpac_rewrite.containers.formats.preinst import check
from kpac_rewrite.vm import qemu
from tests.cli.helpers import hardened, kpac, make_tree, program, put
from tests.containers.helpers import make_deb, pipe, read_tar, refusal
from tests.support import debian
from tests.support.tools import run_tool

CHECK = check("CONFIG_KPAC")
SAYS = b'echo "ran $0 $*"\n'


def harden_with(directory, preinst, *flags):
    scripts = {} if preinst is None else {"./preinst": {"data": preinst, "mode": 0o755}}
    deb = put(directory / "a.deb", make_deb({"app": program()}, scripts=scripts))
    kpac(deb, "--in-place", *flags)
    return deb


def control_files(deb):
    return read_tar(pipe(f"dpkg-deb --ctrl-tarfile {deb}", b""))


@pytest.mark.parametrize(
    ("preinst", "name"),
    [
        (b"#!/bin/sh\n" + SAYS, "preinst"),
        (b"#! /bin/sh -eu\n" + SAYS, "preinst"),
        (b"#!/usr/bin/env bash\n" + SAYS, "preinst"),
        (b'#!/usr/bin/perl\nprint "ran $0 @ARGV\\n";\n', "kpac-preinst"),
        (SAYS, "kpac-preinst"),
    ],
)
def test_the_packages_own_preinst_still_runs(tmp_path, preinst, name):
    run_tool("dpkg-deb", "--control", harden_with(tmp_path, preinst), tmp_path / "control")
    assert CHECK in (tmp_path / "control/preinst").read_bytes()
    said = run_tool("env", "DPKG_ROOT=/image", tmp_path / "control/preinst", "upgrade", "1.0")
    assert said == f"ran {tmp_path}/control/{name} upgrade 1.0\n"


@pytest.mark.parametrize("preinst", [None, b""])
def test_one_is_added_once(tmp_path, preinst):
    deb = harden_with(tmp_path, preinst)
    assert run_tool("sh", "-c", f"dpkg-deb --ctrl-tarfile {deb} | tar t").count("preinst") == 1
    scripts = {"./preinst": control_files(deb)["./preinst"]}
    again = put(tmp_path / "b.deb", make_deb({"a": hardened(), "b": program()}, scripts=scripts))
    kpac(again, "--in-place")
    assert control_files(again)["./preinst"] == b"#!/bin/sh\n" + CHECK


def test_a_package_that_runs_anywhere_gets_none(tmp_path):
    files = control_files(harden_with(tmp_path, None, "--on-stock-kernel=run"))
    assert list(files) == ["./control"] and b" on-stock-kernel=run " in files["./control"]


def test_a_package_with_bound_system_calls_asks_for_their_option(tmp_path):
    files = control_files(harden_with(tmp_path, None, "--bind-syscalls"))
    assert b"[ ! -e /sys/kernel/kpac/bound_syscalls ]" in files["./preinst"]
    assert b" bind-syscalls=yes " in files["./control"]


def test_a_linked_preinst_is_refused(tmp_path):
    scripts = {"./postinst": b"#!/bin/sh\n", "./preinst": {"type": b"2", "linkname": "postinst"}}
    deb = put(tmp_path / "a.deb", make_deb({"app": program()}, scripts=scripts))
    assert "its preinst is a link" in refusal(deb)


INSTALL = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin
try() {
	echo "<$1"; shift
	"$@" -i /a.deb 2>&1 | grep ^kpac:
	ls /app /image/app 2>/dev/null; echo ">"
	dpkg -P sample >/dev/null 2>&1; dpkg --root /image -P sample >/dev/null 2>&1
}
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir -p /image/usr /image/etc /image/proc /image/sys /image/dev /image/var/lib/dpkg
touch /var/lib/dpkg/status /image/var/lib/dpkg/status
for each in usr etc proc sys dev; do mount --bind /$each /image/$each; done
cp -P /bin /lib /a.deb /image
try running dpkg
try override env KPAC_FORCE_INSTALL=1 dpkg
try chroot chroot /image dpkg
try root dpkg --root /image
try chrootless dpkg --root /image --force-script-chrootless
try container unshare --pid --fork --mount-proc dpkg
"""


@pytest.mark.guest
def test_only_a_running_stock_kernel_is_refused(tmp_path):
    packages = (*debian.SHELL_PACKAGES, "diffutils", "dpkg", "libc-bin", "mount", "util-linux")
    harden_with(make_tree(tmp_path / "more", {"init": INSTALL.encode()}), None)
    script = "for d; do (cd $d; find . | cpio -o -H newc -R 0:0 --quiet); done >initrd"
    roots = (debian.debian_root(*packages), tmp_path / "more")
    subprocess.run(["sh", "-ec", script, "sh", *roots], cwd=tmp_path, check=True)
    console, machine = tmp_path / "console", qemu.Machine(smp=1, append="loglevel=1")
    arguments = qemu.boot_arguments(machine, debian.stock_kernel(), tmp_path / "initrd", console)
    with qemu.running(arguments, tmp_path / "messages") as process:
        process.wait(900)

    runs = [each.partition("\n>")[0].split("\n") for each in console.read_text().split("<")[1:]]
    found = {name: " ".join(lines) for name, *lines in runs}
    assert found.pop("running").startswith("kpac: sample is hardened, and cannot run on this")
    assert not any("/app" in line for line in runs[0])
    assert found == {
        **dict.fromkeys(("override", "container"), "/app"),
        **dict.fromkeys(("chroot", "root", "chrootless"), "/image/app"),
    }
