"""Containers that are known and not opened. They are named, so that none passes in silence."""

from __future__ import annotations

import re
import zlib
from contextlib import suppress
from typing import NamedTuple

from ..container import Names, Probe
from ..files import ELF_MAGIC
from ..views import View, tail
from . import tar


class Closed(NamedTuple):
    what: str
    remedy: str


_BEFORE_IMAGE = "harden the root directory before it is made into an image"
_REPACK = "unpack it, harden what it holds and pack it again"

INSTALLER = Closed("a script with an archive appended", "harden its files before they go into it")
_RAUC = Closed("an encrypted RAUC bundle", "harden its images before they are bundled")
_OSTREE = Closed("a compressed OSTree object", "harden the tree before it is committed")
_UNIFIED = Closed("a unified kernel image", "harden its initramfs before running ukify")
_BLOCK = 4096
_RAMDISK = "harden its ramdisk before mkbootimg"
_OSTREE_NAME = re.compile(r"(?:^|/)[0-9a-f]{2}/[0-9a-f]{62}\.filez$")
_TO_RAW = "convert it with `qemu-img convert -O raw`"
_CONDA = Closed("a conda package", "harden its files in the recipe's build script")
_PACMAN = Closed("a pacman package", "harden the files in its package() function")
# These list checksums of their files, which opening them as tar files would leave stale.
_BY_FIRST_NAME = dict.fromkeys((".BUILDINFO", ".MTREE", ".PKGINFO"), _PACMAN) | {
    "metadata.gz": Closed("a Ruby gem", "harden its files before `gem build`")
}
# So do these, which are told by how several of their names start.
_BY_NAMES = {
    ("version", "manifest", "header.tar"): Closed(
        "a Mender artifact", "harden its image before running mender-artifact"
    ),
    (".MTREE", ".PKGINFO"): _PACMAN,
    ("sw-description",): Closed("an SWUpdate bundle", "harden its images before they are bundled"),
    ("info/index.json", "info/paths.json"): _CONDA,
    ("metadata.json", "info-", "pkg-"): _CONDA,
    ("files.plist", "props.plist"): Closed(
        "an XBPS package", "harden its files before xbps-create"
    ),
}
_BY_MAGIC = (
    (0, b"sqsh\0", Closed("a big-endian SquashFS image", _BEFORE_IMAGE)),
    (0, b"\x85\x19\x03\x20", Closed("a JFFS2 image", _BEFORE_IMAGE)),
    (0, b"\x85\x19\x01\xe0", Closed("a JFFS2 image", _BEFORE_IMAGE)),
    (0, b"\x45\x3d\xcd\x28", Closed("a cramfs image", _BEFORE_IMAGE)),
    (0, b"XFSB\0", Closed("an XFS image", _BEFORE_IMAGE)),
    (1024, b"\x10\x20\xf5\xf2", Closed("an F2FS image", _BEFORE_IMAGE)),
    (0x10040, b"_BHRfS_M", Closed("a Btrfs image", _BEFORE_IMAGE)),
    (0x8001, b"CD001\1", Closed("an ISO 9660 image", _BEFORE_IMAGE)),
    (3, b"EXFAT   \0", Closed("an exFAT file system", _BEFORE_IMAGE)),
    (3, b"NTFS    \0", Closed("an NTFS file system", _BEFORE_IMAGE)),
    (0, b"LUKS\xba\xbe", Closed("a LUKS volume", "harden its file system before encrypting it")),
    (512, b"LABELONE\1", Closed("an LVM volume", _BEFORE_IMAGE)),
    (0, b"-rom1fs-", Closed("a romfs image", _BEFORE_IMAGE)),
    (0, b"QFI\xfb", Closed("a qcow2 image", _TO_RAW)),
    (0, b"KDMV", Closed("a VMDK image", _TO_RAW)),
    (0, b"conectix", Closed("a VHD image", _TO_RAW)),
    (0, b"vhdxfile", Closed("a VHDX image", _TO_RAW)),
    (64, b"\x7f\x10\xda\xbe", Closed("a VDI image", _TO_RAW)),
    (0, b"ANDROID!", Closed("an Android boot image", _RAMDISK)),
    (0, b"VNDRBOOT", Closed("an Android vendor_boot image", _RAMDISK)),
    (4096, b"gDla4\0\0\0", Closed("an Android super image", "harden its images before lpmake")),
    (
        0,
        b"CrAU\0\0\0\0",
        Closed("an Android update's payload", "harden the images that it is made of"),
    ),
    (0, b"7z\xbc\xaf\x27\x1c", Closed("a 7-Zip archive", _REPACK)),
    (0, b"Rar!\x1a\x07", Closed("a RAR archive", _REPACK)),
    (0, b"MSCF\0\0\0\0", Closed("a cabinet archive", _REPACK)),
    (0, b"\x89LZO", Closed("compressed with lzop", _REPACK)),
    (0, b"LZIP\1", Closed("compressed with lzip", _REPACK)),
    (0, b"\x1f\x9d\x90", Closed("compressed with compress", _REPACK)),
)


def recognise(probe: Probe) -> Closed | None:
    first = next(tar.first_names(probe.plain), "")
    if first in _BY_FIRST_NAME and (first, probe.compression) != (".PKGINFO", "gzip"):  # Or apk.
        return _BY_FIRST_NAME[first]
    head = probe.head
    if probe.compression is not None or tar.recognises(head):
        return None  # Any magic number can turn up further in.
    if head.startswith(b"MZ") and all(
        name in head[:4096] for name in (b".linux\0\0", b".initrd\0")
    ):
        return _UNIFIED
    return next((each for at, magic, each in _BY_MAGIC if head.startswith(magic, at)), None)


def by_names(names: Names) -> Closed | None:
    """What an open archive really is, if a change would leave checksums in it stale."""
    found = (each for starts, each in _BY_NAMES.items() if all(map(names.any_starts_with, starts)))
    return next(found, None)


def without_magic(name: str, contents: View, is_quick_to_read: bool) -> Closed | None:
    """OSTree's objects are deflated after a header. RAUC appends a signature and its length."""
    if _OSTREE_NAME.search(name):
        start = 8 + int.from_bytes(contents.read(0, 4))
        with suppress(zlib.error):
            plain = zlib.decompressobj(-zlib.MAX_WBITS).decompress(contents.read(start, _BLOCK), 4)
            return _OSTREE if plain == ELF_MAGIC or start > contents.size else None
        return _OSTREE
    if is_quick_to_read and contents.size > _BLOCK:
        start = contents.size - 8 - int.from_bytes(tail(contents, 8))
        if start > 0 and not start % _BLOCK and contents.read(start, 2) == b"\x30\x82":
            return _RAUC
    return _RAUC if name.endswith(".raucb") else None
