"""An initramfs on FAT, under /boot and in U-Boot's images, made and judged by their own tools."""

import random
import re

import pytest

from tests.cli.helpers import contents, hardened, kpac, make_tree, patched, program, put, report
from tests.containers.helpers import (
    flipped,
    harden_static,
    make_cpio,
    names,
    pipe,
    refusal,
    restored,
)
from tests.containers.images import MIB, make_fat, make_squashfs, read_fat
from tests.support.tools import run_tool

LONG_NAME = "initrd.img-6.12.122+rpt-rpi-v8 é"


@pytest.fixture(scope="module")
def initramfs(tmp_path_factory):
    return make_cpio(make_tree(tmp_path_factory.mktemp("initramfs"), {"init": program("-static")}))


def init_of(data):
    return pipe("cpio -i --to-stdout init", data)


@pytest.mark.parametrize(("bits", "mib"), [(12, 8), (16, 20), (32, 40)])
def test_on_fat_only_the_initramfs_and_programs_for_linux_change(
    initramfs, tmp_path, bits, mib, monkeypatch
):
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    files = {"bl31.elf": program("-static"), "tools/app": program(), f"os/{LONG_NAME}": initramfs}
    files |= {f"overlays/overlay number {n}.dtbo": b"x" * n for n in range(40)}
    root = make_tree(tmp_path / "root", files | {"INITRD": initramfs, "gap": b"x" * 9000})
    old = make_fat(tmp_path / "old", mib * MIB, *sorted(root.iterdir()), options=[f"-F{bits}"])
    run_tool("mdel", "-i", old, "::gap")  # So that new clusters lie in two places.
    new = harden_static(old, tmp_path)
    assert names(report(new)) == {
        "INITRD!init": "hardened",
        "bl31.elf": "boot",
        f"os/{LONG_NAME}!init": "hardened",
        "tools/app": "hardened",
    }
    run_tool("fsck.fat", "-n", new)
    assert init_of(read_fat(new, f"os/{LONG_NAME}")) == hardened("-static")
    assert read_fat(new, "tools/app") == hardened()
    back = restored(new)
    run_tool("fsck.fat", "-n", back)
    listings = [run_tool("mdir", "-/", "-a", "-i", each) for each in (old, back, new)]
    assert (
        listings[0] == listings[1]
        and len(set(listings[2].split("\n")) - set(listings[0].split("\n"))) < 12
    )
    assert read_fat(back, "INITRD") == initramfs
    kpac(old, "--in-place", "--include=bl31.elf")
    assert read_fat(old, "bl31.elf") == hardened("-static")


def test_two_files_in_one_cluster_are_refused(initramfs, tmp_path):
    files = [put(tmp_path / name, initramfs) for name in ("A", "B")]
    data = make_fat(tmp_path / "fat", 8 * MIB, *files).read_bytes()
    first, second = (data.index(name.ljust(11)) + 26 for name in (b"A", b"B"))
    crossed = put(tmp_path / "fat", patched(data, second, data[first : first + 2]))
    assert "the clusters of B are damaged; repair it with `fsck.fat`" in refusal(crossed)
    assert "truncated" in refusal(put(crossed, data[: 4 * MIB]))


def test_under_boot_an_initramfs_is_hardened_unless_it_is_signed(initramfs, tmp_path):
    packed = pipe("zstd", initramfs)
    files = {"boot/initrd.img": packed, "boot/signed": packed, "boot/signed.sig": b"x"}
    files |= {"boot/u-boot.elf": program(), "boot/loader.gz": pipe("gzip", program())}
    root = make_tree(tmp_path / "root", files | {"boot/boot.sig": b"x"})
    make_fat(root / "boot/boot.img", 2 * MIB, put(tmp_path / "initrd", packed))
    assert (
        "boot/signed was not opened" in kpac(root, "--in-place", "--fail-under=1", status=1).stderr
    )
    assert names(report(root)) == {
        "boot/boot.img": "signed",
        "boot/initrd.img!init": "hardened",
        "boot/loader.gz": "boot",
        "boot/signed": "signed",
        "boot/u-boot.elf": "boot",
    }


def part(image, number, kind="flat_dt"):
    run_tool("dumpimage", "-T", kind, "-p", number, "-o", image.with_name("part"), image)
    return image.with_name("part").read_bytes()


@pytest.mark.parametrize("kind", ["ramdisk", "multi"])
def test_a_legacy_image(initramfs, tmp_path, kind):
    parts = {"kernel": b"k" * 999, "initrd": pipe("gzip -n", initramfs), "tree": b"t" * 77}
    make_tree(tmp_path, parts)
    data, old = "initrd" if kind == "ramdisk" else ":".join(parts), tmp_path / "uImage"
    run_tool("mkimage", "-A", "arm64", "-T", kind, "-C", "none", "-d", data, old, cwd=tmp_path)
    new = harden_static(old, tmp_path)
    assert "Linux" in run_tool("mkimage", "-l", new)  # It checks both checksums.
    number = int(kind == "multi")
    assert init_of(pipe("gunzip", part(new, number, kind))) == hardened("-static")
    assert kind == "ramdisk" or [part(new, n, kind) for n in (0, 2)] == [b"k" * 999, b"t" * 77]
    assert pipe("gunzip", part(restored(new), number, kind)) == initramfs
    assert "does not match its checksums" in refusal(put(old, patched(old.read_bytes(), 40, b"x")))


FIT = """/dts-v1/;
/ {{ description = "d"; #address-cells = <1>;
  images {{
    kernel {{ description = "k"; data = /incbin/("kernel"); type = "kernel"; arch = "arm64";
      os = "linux"; compression = "none"; load = <0x1000>; entry = <0x1000>;
      hash-1 {{ algo = "sha256"; }}; }};
    initrd {{ description = "r"; data = /incbin/("initrd"); type = "ramdisk"; arch = "arm64";
      os = "linux"; compression = "none"; load = <0x100000>;
      hash-1 {{ algo = "crc32"; }}; hash-2 {{ algo = "sha256"; }}; }};
    fdt {{ description = "t"; data = /incbin/("tree"); type = "flat_dt"; arch = "arm64";
      compression = "none"; load = <{tree_at}>; hash-1 {{ algo = "sha1"; }}; }};
  }};
  configurations {{ default = "c";
    c {{ description = "c"; kernel = "kernel"; ramdisk = "initrd"; fdt = "fdt"; {signature} }};
  }};
}};
"""
SIGNATURE = (
    'signature { algo = "sha256,rsa2048"; key-name-hint = "key"; sign-images = "ramdisk"; };'
)


def make_fit(directory, initramfs, *options, tree_at=0x4000000, signature=""):
    source = FIT.format(tree_at=tree_at, signature=signature).encode()
    make_tree(
        directory, {"kernel": b"k" * 999, "initrd": initramfs, "tree": b"t" * 77, "its": source}
    )
    run_tool("mkimage", *options, "-f", "its", "fit", cwd=directory, env=None)
    return directory / "fit"


@pytest.mark.parametrize("options", ["", "-E", "-E -B 1000", "-E -p 2000"])
def test_a_fit_image_comes_out_as_mkimage_would_make_it(initramfs, tmp_path, options, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "2000000000")
    old = make_fit(tmp_path, initramfs, *options.split())
    new = harden_static(old, tmp_path)
    inside = part(new, 1)
    assert init_of(inside) == hardened("-static")
    assert (part(new, 0), part(new, 2)) == (b"k" * 999, b"t" * 77)
    made = make_fit(make_tree(tmp_path / "anew", {}), inside, *options.split())
    assert run_tool("mkimage", "-l", new) == run_tool("mkimage", "-l", made)
    for data in (inside, b"t" * 77) if options else ():
        assert new.read_bytes().index(data) == made.read_bytes().index(data)
    assert init_of(part(restored(new), 1)) == program("-static")
    assert "does not match its hash" in refusal(put(old, flipped(old.read_bytes())))


def test_a_ramdisk_may_not_reach_the_next_load_address(initramfs, tmp_path):
    image = make_fit(tmp_path, initramfs, tree_at=0x100000 + len(initramfs))
    assert "the memory for initrd lacks" in refusal(image)


def test_a_signed_fit_image_is_held_and_can_be_signed_again(initramfs, tmp_path):
    request = "req -batch -x509 -newkey rsa:2048 -nodes -keyout key.key -out key.crt"
    run_tool("openssl", *request.split(), cwd=tmp_path)
    image = make_fit(tmp_path, initramfs, "-k", ".", signature=SIGNATURE)
    before = image.read_bytes()
    assert "would break the image's signature" in kpac(image, "--in-place").stderr
    assert image.read_bytes() == before
    assert (
        "removed the image's signature" in kpac(image, "--in-place", "--ignore-rule=signed").stderr
    )
    assert re.search("Sign value: +unavailable", run_tool("mkimage", "-l", image))
    run_tool("mkimage", "-F", "-k", tmp_path, image)
    assert re.search("Sign value: +[0-9a-f]{512}", run_tool("mkimage", "-l", image))
    assert names(report(image, "--fail-under-functions=0.4")) == {"initrd!init": "hardened"}


def test_openwrt_s_root_after_its_kernel_keeps_its_marks_for_the_overlay(tmp_path):
    kernel = tmp_path / "uImage"
    run_tool("mkimage", "-A", "arm64", "-d", put(tmp_path / "Image", b"k" * 999), kernel)
    files = {"app": program("-static"), "noise": random.Random(1).randbytes(9999)}
    root = make_squashfs(tmp_path / "squashfs", make_tree(tmp_path / "root", files), "-nopad")
    data, mark = kernel.read_bytes() + root.read_bytes(), b"\xde\xad\xc0\xde"
    data += b"\xff" * (-len(data) % 65536) + mark
    new = harden_static(put(tmp_path / "old", data), tmp_path)
    start, data = kernel.stat().st_size, new.read_bytes()
    assert pipe(f"unsquashfs -o {start} -cat {new} app", b"") == hardened("-static")
    end = start + int.from_bytes(data[start + 40 :][:8], "little")
    assert data[end + -end % 65536 :].startswith(mark) and data.endswith(mark)
    assert contents(tmp_path)["uImage"] == data[:start]
