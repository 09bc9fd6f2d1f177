"""`kernel package`: its refusals on a toy tree, and real packages from dpkg to a stopped attack."""

import gzip
import re
import zlib

import pytest
from click.testing import CliRunner

from kpac_rewrite import harden
from kpac_rewrite.cli import main
from kpac_rewrite.vm import patch
from kpac_rewrite.vm.tree import write_if_changed
from tests.cli.helpers import spawn
from tests.device import page
from tests.kernel.boot import boot, static_program
from tests.kernel.sources import kernel_without_kpac, linux_archive
from tests.kernel.userland import shell
from tests.support.debian import SHELL_PACKAGES, debian_root
from tests.support.guest import SIGILL_STATUS, run_guest
from tests.support.tools import REPOSITORY, cross_compile, require

MAKEFILE = """\
VERSION = 6
PATCHLEVEL = 12
olddefconfig:
\tsed -i /_GONE=/d $(O)/.config
\t! grep -q BIG_ENDIAN=y $(O)/.config || sed -i /KPAC/d $(O)/.config
bindeb-pkg:
\tcd $(O)/.. && cat src/hooked.c obj/.config >linux-image$(LOCALVERSION).deb
\ttouch $(O)/../linux-libc-dev.deb
"""


def package(source, config, output):
    require("dpkg-buildpackage", "dh_builddeb", "kmod", "rsync")
    arguments = ["--source", source, "--config", config, "-o", output]
    return CliRunner().invoke(main, ["kernel", "package", *map(str, arguments)])


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Packages a tree that builds in no time, with the configuration that it is given."""
    files = {
        "kernel/hooks.patch": "--- a/hooked.c\n+++ b/hooked.c\n@@ -1 +1 @@ [all]\n-old\n+hook\n",
        "linux/Makefile": MAKEFILE,
        "linux/hooked.c": "old\n",
    }
    for name, text in files.items():
        write_if_changed(tmp_path / name, text.encode())
    monkeypatch.setenv("KPAC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(patch, "kernel_dir", lambda: tmp_path / "kernel")

    def run(config):
        (tmp_path / "config").write_bytes(config)
        return package(tmp_path / "linux", tmp_path / "config", tmp_path / "new/debs")

    return run


def test_the_configuration_is_kept_and_a_loss_is_named(toy, tmp_path):
    config = b"CONFIG_A=m\n# CONFIG_KPAC is not set\nCONFIG_DISK_GONE=y\nCONFIG_CC_HAS_GONE=y\n"
    result = toy(gzip.compress(config))
    (deb,) = (tmp_path / "new/debs").iterdir()
    assert (result.exit_code, result.stdout) == (0, f"{deb}\n")
    assert (deb.name, deb.read_text()) == (
        "linux-image-kpac.deb",
        "hook\nCONFIG_A=m\nCONFIG_KPAC=y\n",
    )
    assert "boots without: DISK_GONE\n" in result.stderr


def test_a_second_build_gives_only_its_own_packages(toy, tmp_path):
    toy(b"CONFIG_A=y\n")
    assert toy(b'CONFIG_LOCALVERSION="-kpac"\n').stdout == f"{tmp_path}/new/debs/linux-image.deb\n"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (b"hello\n", "not a kernel configuration"),
        (gzip.compress(b"CONFIG_A=y\n")[:-9], "damaged gzip data"),
        (b"# Linux/x86 6.12.0 Kernel Configuration\nCONFIG_A=y\n", "a configuration for x86"),
        (b'CONFIG_SYSTEM_TRUSTED_KEYS="debian/a.pem"\n', "names debian/a.pem, which the source"),
        (b"CONFIG_CPU_BIG_ENDIAN=y\n", "CONFIG_KPAC cannot be set"),
    ],
    ids=["text", "gzip", "x86", "keys", "big-endian"],
)
def test_a_bad_configuration_is_refused(toy, tmp_path, config, message):
    result = toy(config)
    assert result.exit_code == 3 and f"{tmp_path}/config: " in result.stderr
    assert message in result.stderr and not list(tmp_path.glob("new/debs/*"))


BUILD, DPKG = map(page.steps().get, page.KERNEL_STEPS)
INSTALL = f"""
export PATH=/usr/sbin:/usr/bin
touch /var/lib/dpkg/status
{{ {DPKG} }} >&2 && dpkg --verify >&2 || exit
cp /boot/vmlinuz-* /lib/modules/*/kernel/fs/binfmt_misc.ko .
dpkg-query --show --showformat '${{Package}} ${{db:Status-Status}}\\n'
ls /usr/lib/linux-image-*/*/*.dtb /lib/modules/*/modules.dep /lib/modules/*/build/Makefile
"""


@pytest.mark.guest
@pytest.mark.kernels
def test_the_packages_install_and_their_kernel_stops_an_attack(tmp_path):
    # The board runs a kernel without KPAC, and this is its /proc/config.gz.
    image = kernel_without_kpac().read_bytes()
    config = zlib.decompressobj(31).decompress(image.partition(b"IKCFG_ST")[2])
    config += b"CONFIG_MODULES=y\nCONFIG_BINFMT_MISC=m\nCONFIG_ARCH_BITMAIN=y\n"
    (tmp_path / "board.config").write_bytes(config)
    (tmp_path / "linux").symlink_to(linux_archive("6.12"))
    assert "warning" not in spawn(command=["sh", "-ec", BUILD], cwd=tmp_path, timeout=7200).stderr

    root = debian_root(*SHELL_PACKAGES, "debianutils", "diffutils", "dpkg", "libc-bin")
    installed = run_guest(INSTALL, root=root, cwd=tmp_path, smp=1)
    assert installed.status == 0, installed
    release = re.search(r"^linux-image-(6\.12\.\d+-kpac) installed$", installed.text, re.M)[1]
    assert f"linux-headers-{release} installed" in installed.text
    assert f"/usr/lib/linux-image-{release}/bitmain/" in installed.text

    victim = cross_compile(REPOSITORY / "examples/demo/victim.c", tmp_path / "victim").read_bytes()
    files = shell("cached") | {
        "victim": victim,
        "hardened": bytes(harden(victim).data),
        "insmod": static_program("insmod"),
        "module": (tmp_path / "binfmt_misc.ko").read_bytes(),
    }
    commands = {
        "original": ["/victim", "attack"],
        "calm": ["/hardened"],
        "attacked": ["/hardened", "attack"],
        "module": ["/insmod", "/module"],
    }
    results, log = boot(files, commands, kernel=tmp_path / f"vmlinuz-{release}")
    assert [result.status for result in results.values()] == [66, 0, SIGILL_STATUS, 0]
    assert f"Linux version {release} " in log and "site /hardened+0x" in log
