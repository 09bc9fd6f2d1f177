"""What is wrapped around an image for flashing: sparse images, block maps and fwtool's trailers."""

import random
import re
import struct
import zlib
from pathlib import Path

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, patched, program, put, report
from tests.containers.helpers import (
    flipped,
    harden_and_check,
    harden_static,
    make_cpio,
    make_tar,
    names,
    pipe,
    read_tar,
    refusal,
    restored,
)
from tests.containers.images import (
    EFI,
    LINUX,
    MIB,
    make_disk,
    make_ext,
    make_fat,
    make_squashfs,
    read_ext,
    read_fat,
    with_trailers,
)
from tests.support.tools import run_tool

METADATA, SIGNATURE = (1, bytes(8) + b'{"supported_devices":["a"]}'), (0, b"a certificate")


@pytest.fixture
def ext(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program("-static")})
    return make_ext(tmp_path / "ext", root, 16 * MIB, "-b4096")


def test_a_sparse_image_is_what_img2simg_makes_of_the_hardened_one(ext, tmp_path):
    run_tool("img2simg", ext, old := tmp_path / "old")
    new = harden_static(old, tmp_path)
    kpac(ext, "--in-place")
    run_tool("img2simg", ext, anew := tmp_path / "anew")
    assert new.read_bytes() == anew.read_bytes()
    run_tool("simg2img", restored(new), tmp_path / "back")
    assert read_ext(tmp_path / "back", "app") == program("-static")
    assert "truncated" in refusal(put(old, new.read_bytes()[:9999]))


def sparse(data, *, with_checksum=False):
    """With its blank blocks left out, as ext2simg does and this img2simg cannot."""
    blocks = [data[at : at + 4096] for at in range(0, len(data), 4096)]
    chunks = [
        struct.pack("<HHII", 0xCAC1, 0, 1, 4108) + each
        if any(each)
        else struct.pack("<HHII", 0xCAC3, 0, 1, 12)
        for each in blocks
    ]
    chunks += [struct.pack("<HHIII", 0xCAC4, 0, 0, 16, zlib.crc32(data))] * with_checksum
    return struct.pack(
        "<IHHHHIIII", 0xED26FF3A, 1, 0, 28, 12, 4096, len(blocks), len(chunks), 0
    ) + b"".join(chunks)


def test_blocks_that_do_not_matter_stay_left_out(ext, tmp_path):
    image = put(tmp_path / "sparse", sparse(ext.read_bytes(), with_checksum=True))
    assert "does not match its checksum" in refusal(
        put(tmp_path / "bad", flipped(image.read_bytes()))
    )
    kpac(image, "--in-place")
    run_tool("simg2img", image, raw := tmp_path / "raw")
    assert read_ext(raw, "app") == hardened("-static")
    assert image.read_bytes()[-4:] == zlib.crc32(raw.read_bytes()).to_bytes(4, "little")
    left_out = re.findall(r"(\d+) +Don't care", run_tool("simg_dump", "-v", image))
    assert sum(map(int, left_out)) * 4096 > 14 * MIB


def card(ext, directory):
    """Its initramfs ends in zeros, which hardening moves on to blocks that were not mapped."""
    files = {"init": program("-static"), "zeros": bytes(99999)}
    initramfs = put(directory / "initrd", make_cpio(make_tree(directory / "initramfs", files)))
    boot = make_fat(directory / "fat", 4 * MIB, initramfs)
    image = make_tree(directory / "deploy", {}) / "card.wic"
    offsets = make_disk(image, "dos", [(boot, 4, EFI), (ext, 16, LINUX)])
    with image.open("r+b") as file:  # As a builder writes it: all but the free space.
        for offset, size in zip(offsets, (initramfs.stat().st_size + 65536, 4 * MIB), strict=True):
            file.seek(offset)
            data = file.read(size)
            file.seek(offset)
            file.write(data)
    run_tool("bmaptool", "create", "-o", f"{image}.bmap", image)
    return image, offsets


def flashed(image, directory, size=40 * MIB):
    """Onto a card that is full of other data."""
    used = put(directory / "used", random.Random(1).randbytes(size))
    bmap = f"{str(image).removesuffix('.gz')}.bmap"
    run_tool("bmaptool", "copy", "--bmap", bmap, image, fresh := directory / "fresh")
    with used.open("r+b") as file:  # bmaptool would empty a plain file first.
        for first, last in re.findall(r'"> (\d+)-?(\d*) </Range>', Path(bmap).read_text()):
            file.seek(4096 * int(first))
            file.write(fresh.read_bytes()[4096 * int(first) : 4096 * (int(last or first) + 1)])
    return used


@pytest.mark.parametrize("how", ["in place", "copy", "compressed", "directory", "tar", "grown"])
def test_a_block_map_is_renewed_with_all_that_must_be_written(ext, tmp_path, how):
    image, (boot, root) = card(ext, tmp_path)
    deploy = image.parent
    if how == "compressed":
        run_tool("gzip", "-1", image)
        image = deploy / "card.wic.gz"
    if how == "tar":
        run_tool("tar", "-Scf", archive := tmp_path / "in.tar", "-C", deploy, ".")
        said = kpac(archive, "--in-place").stderr
        run_tool("tar", "-xf", archive, "-C", deploy)
    elif how == "copy":
        said = kpac(image, "-o", image := tmp_path / "new.wic").stderr
    else:
        flags = ["--grow=20M"] * (how == "grown")
        said = kpac(deploy if how == "directory" else image, "--in-place", *flags).stderr
    assert "bmap" not in said
    used = flashed(image, tmp_path)
    assert read_ext(used, "app", root) == hardened("-static")
    files = [
        pipe(f"cpio -i --to-stdout {name}", read_fat(used, "initrd", boot))
        for name in ("init", "zeros")
    ]
    assert files == [hardened("-static"), bytes(99999)]
    assert how == "grown" or used.read_bytes()[root + 15 * MIB :][:99] != bytes(99)


def test_a_block_map_that_was_wrong_or_is_signed_is_only_named(ext, tmp_path):
    image, _ = card(ext, tmp_path)
    data, bmap = image.read_bytes(), image.with_suffix(".wic.bmap")
    before = bmap.read_bytes()
    put(image, patched(data, 32 << 10, b"another loader"))
    assert "card.wic.bmap no longer matches" in kpac(image, "--in-place").stderr
    put(image, data), put(bmap.with_suffix(".bmap.asc"), b"x")
    assert "card.wic.bmap no longer matches" in kpac(image, "--in-place").stderr
    assert bmap.read_bytes() == before


@pytest.mark.parametrize("kind", ["tar", "disk"])
def test_a_sysupgrade_file_keeps_its_metadata(tmp_path, kind):
    root = make_squashfs(tmp_path / "squashfs", make_tree(tmp_path / "root", {"app": program()}))
    if kind == "tar":
        plain = make_tar(
            {"sysupgrade-a/CONTROL": b"BOARD=a\n", "sysupgrade-a/root": root.read_bytes()}
        )
    else:
        make_disk(tmp_path / "disk", "dos", [(root, 2, LINUX)])
        plain = pipe("gzip -n", (tmp_path / "disk").read_bytes())
    old = put(tmp_path / "old", with_trailers(plain, METADATA))
    new = harden_and_check(old, tmp_path)
    kpac(inside := put(tmp_path / "inside", plain), "--in-place")
    assert new.read_bytes() == with_trailers(inside.read_bytes(), METADATA)
    if kind == "tar":
        put(root, read_tar(inside.read_bytes())["sysupgrade-a/root"])
        assert pipe(f"unsquashfs -cat {root} app", b"") == hardened()
    else:
        kpac(old, "-o", tmp_path / "raw.img")
        assert (tmp_path / "raw.img").read_bytes() == pipe("gunzip", inside.read_bytes())
    restored(new)
    assert "fwtool's trailer" in refusal(put(old, flipped(old.read_bytes(), b"supported")))
    signed = put(tmp_path / "signed", with_trailers(plain, METADATA, SIGNATURE))
    assert names(report(signed)) == {"signed": "signed"}
    kpac(signed, "--in-place", "--ignore-rule=signed")
    assert signed.read_bytes() == new.read_bytes()
