"""The output is compressed as the input was, unless its name or place calls for a raw image."""

from __future__ import annotations

import os

from .. import outputs
from ..errors import ClashError
from ..names import printable
from . import registry
from .container import Probe
from .formats import cpio
from .formats.android import AndroidSparse
from .formats.compressed import Compressed
from .views import View

_COMPRESSIONS = {
    **dict.fromkeys((".gz", ".tgz"), "gzip"),
    **dict.fromkeys((".xz", ".txz"), "xz"),
    **dict.fromkeys((".zst", ".zstd", ".tzst"), "zstd"),
    **dict.fromkeys((".bz2", ".tbz2"), "bzip2"),
    ".lzma": "lzma",
    ".lz4": "lz4",
}
_IMAGES = (".img", ".raw", ".wic", ".sdimg", ".ext2", ".ext3", ".ext4", ".squashfs", ".sqfs")
_ARCHIVES = (".tar", ".cpio")


def expands(source: str, target: str, view: View) -> bool:
    """Whether `target` gets what a compressed or sparse input holds. Refuses what it cannot be."""
    probe = registry.probe(view)
    is_wrapped = registry.recognise(probe) is Compressed
    if outputs.is_block_device(target):
        inner = registry.recognise(Probe(probe.plain, None, probe.plain))
        if inner is AndroidSparse:
            return True
        is_image = isinstance(inner, type) and inner.kind in registry.IMAGES
        if not is_image and not cpio.dialect_of(probe.plain):  # An initramfs may have a partition.
            cause = f"{printable(target)} is a block device, and IN no image of one"
            raise ClashError(cause, "name a file")
        return is_wrapped
    before, suffix = (os.path.splitext(each)[1].lower() for each in (source, target))
    if suffix == before or outputs.is_in_place(source, target):
        return False
    if is_wrapped and suffix in _IMAGES:
        return True
    promised = None if suffix in _ARCHIVES else _COMPRESSIONS.get(suffix, probe.compression)
    if promised != probe.compression:
        how = f"compressed with {probe.compression}" if probe.compression else "not compressed"
        cause = f"{printable(target)} would belie its name, since IN is {how} and OUT is the same"
        raise ClashError(cause, "give OUT another suffix")
    return False
