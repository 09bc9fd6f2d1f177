"""Making file systems and disk images with their own tools, and reading them back."""

import json
import os
import re
import struct
import zlib

from tests.support.tools import require, run_tool

MIB = 1 << 20
EFI, LINUX = "U", "L"
os.environ["PATH"] += f"{os.pathsep}/usr/sbin{os.pathsep}/sbin"  # For mke2fs, sfdisk and others.


def make_ext(image, root, size, *options, kind="ext4"):
    run_tool("mke2fs", "-q", "-F", "-t", kind, *options, "-d", root, image, f"{size // 1024}k")
    return image


def read_ext(image, name, offset=0):
    copy = image.with_name("dumped")
    run_tool("debugfs", "-R", f'dump "{name}" {copy}', f"{image}?offset={offset}")
    data = copy.read_bytes()
    copy.unlink()
    return data


def make_squashfs(image, root, *options):
    require("sqfs2tar", "tar2sqfs")
    run_tool("mksquashfs", root, image, "-quiet", "-noappend", "-processors", "1", *options)
    return image


def make_fat(image, size, *files, options=()):
    run_tool("mkfs.vfat", *options, "-C", image, size // 1024)
    for file in files:
        run_tool("mcopy", "-s", "-m", "-i", image, file, "::")
    return image


def read_fat(image, name, offset=0):
    copy = image.with_name("copied")
    run_tool("mcopy", "-n", "-i", f"{image}@@{offset}", f"::{name}", copy)
    return copy.read_bytes()


def ext_field(image, name, offset=0):
    text = run_tool("dumpe2fs", "-h", f"{image}?offset={offset}")
    return re.search(rf"(?m)^{name}: +(.*)", text)[1]


def shrunk(image):
    """As pi-gen and others leave a root."""
    run_tool("resize2fs", "-f", "-M", image)
    return image


def make_erofs(image, root, *options):
    require("fsck.erofs", "fakeroot")
    run_tool("mkfs.erofs", "--quiet", *options, image, root)
    return image


def make_ubifs(image, root, *options, unit=2048, block=126976, most=200):
    run_tool("mkfs.ubifs", "-m", unit, "-e", block, "-c", most, *options, "-r", root, image)
    return image


def make_ubi(image, volumes, unit=2048):
    """Each volume has a name, and a mapping of ubinize's other keys."""
    sections = (
        f"[{name}]\nmode=ubi\nvol_id={number}\nvol_name={name}\n"
        + "".join(f"{key}={value}\n" for key, value in ({"vol_type": "dynamic"} | keys).items())
        for number, (name, keys) in enumerate(volumes.items())
    )
    (settings := image.with_suffix(".ini")).write_text("".join(sections))
    run_tool("ubinize", "-o", image, "-p", "128KiB", "-m", unit, "-Q", 7, settings)
    return image


def with_trailers(image, *chunks):
    """As OpenWrt's fwtool appends them, which Debian lacks. Each is a type and its data."""
    for kind, data in chunks:
        image += data
        crc = zlib.crc32(image) ^ 0xFFFFFFFF
        image += struct.pack(">4sIB3xI", b"FWx0", crc, kind, len(data) + 16)
    return image


def genimage(directory, description):
    """The image named card.img, from files in `directory`."""
    (directory / "genimage.cfg").write_text(description)
    (directory / "empty").mkdir(exist_ok=True)
    paths = ("--inputpath=.", "--outputpath=.", "--rootpath=empty", "--tmppath=genimage.tmp")
    run_tool("genimage", *paths, cwd=directory)
    return directory / "card.img"


def partition_table(image):
    return json.loads(run_tool("sfdisk", "--json", image))["partitiontable"]


def make_disk(image, label, partitions):
    """Each partition is an image or None, a size in MiB and sfdisk's type. Return their offsets.

    A MiB is left free before each, and a boot loader lies in the first.
    """
    script, offsets, end = f"label: {label}\n", [], 0
    for index, (_, size, kind) in enumerate(partitions):
        if label == "dos" and index == 3 and len(partitions) > 4:
            script += f"start={end // 512}, type=E\n"
        offsets.append(end + MIB)
        script += f"start={offsets[-1] // 512}, size={size * MIB // 512}, type={kind}\n"
        end = offsets[-1] + size * MIB
    with image.open("wb") as disk:
        disk.truncate(end + MIB)
        disk.seek(32 << 10)
        disk.write(b"a boot loader")
    run_tool("sfdisk", "--quiet", "--no-tell-kernel", "--no-reread", image, input=script)
    for (source, _, _), offset in zip(partitions, offsets, strict=True):
        if source is not None:
            place = [f"seek={offset // 4096}", "bs=4096", "conv=notrunc,sparse"]
            run_tool("dd", f"if={source}", f"of={image}", *place)
    return offsets


def holes(path):
    """The start and end of each."""
    found, offset, size = [], 0, path.stat().st_size
    with path.open("rb", buffering=0) as file:
        while (start := file.seek(offset, os.SEEK_HOLE)) < size:
            try:
                offset = file.seek(start, os.SEEK_DATA)
            except OSError:
                return [*found, (start, size)]
            found.append((start, offset))
    return found
