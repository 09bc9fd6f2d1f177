"""The container formats, and how a file's first bytes tell them apart."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from ..errors import MalformedError, UnsupportedError
from .budget import Budget
from .container import Container, Format, Probe
from .files import ELF_MAGIC
from .formats import closed, compression, cpio, sysupgrade, tar
from .formats.adb import Adb
from .formats.android import AndroidSparse
from .formats.apk import Apk
from .formats.archive import Archive
from .formats.closed import Closed
from .formats.compressed import Compressed
from .formats.deb import Deb
from .formats.disk import Disk
from .formats.erofs import Erofs
from .formats.ext import Ext
from .formats.fat import Fat
from .formats.ipk import Ipk
from .formats.oci import ImageArchive
from .formats.rpm import Rpm
from .formats.squashfs import SquashFS
from .formats.sysupgrade import Sysupgrade
from .formats.ubi import Ubi
from .formats.ubifs import Ubifs
from .formats.uboot import Fit, Legacy
from .formats.wheel import Wheel
from .formats.zip import Zip
from .views import View

__all__ = [
    "FORMATS",
    "IMAGES",
    "MAX_DEPTH",
    "Archive",
    "Closed",
    "closed",
    "may_hold_a_system",
    "open_container",
    "probe",
    "recognise",
    "unwrapped",
]

MAX_DEPTH = 8
"""How many containers may lie one inside another."""

_FILE_SYSTEMS = (SquashFS, Ext, Erofs, Fat)
# The first that recognises a file opens it.
FORMATS: tuple[type[Format], ...] = (
    Deb,
    Rpm,
    Apk,
    Adb,
    Archive,
    Zip,
    AndroidSparse,
    Legacy,
    Fit,
    Ubi,
    Ubifs,
    Disk,  # Partitioning leaves an earlier file system's superblock, but mkfs wipes a table.
    *_FILE_SYSTEMS,
)
# These are tar or zip archives, told from any other by the names in them.
REFINEMENTS: tuple[type[Container], ...] = (
    Ipk,
    ImageArchive,
    Wheel,
)
IMAGES = (Disk.kind, *(each.kind for each in _FILE_SYSTEMS))
"""The kinds that a block device can hold."""

_SMALL_FILE, _SHORT_HEAD, _LONG_HEAD = 256 << 10, 4096 + 8, 68 << 10  # Btrfs starts at 64 KiB.


def probe(view: View) -> Probe:
    head = view.read(0, _SHORT_HEAD if view.size < _SMALL_FILE else _LONG_HEAD)
    if codec := compression.codec_of(head):
        plain = codec.peek(view, _LONG_HEAD)
        # A tar file starts with a name, which can look like any magic number.
        if plain or not tar.recognises(head):
            return Probe(head, codec.name, plain or b"", is_damaged=plain is None)
    is_script = head.startswith(b"#!")
    tail = view.read(max(0, view.size - _SHORT_HEAD), _SHORT_HEAD) if is_script else b""
    return Probe(head, None, head, tail=tail)


def recognise(found: Probe) -> type[Format] | Closed | None:
    """The format that opens a file, or the one that it has and nothing here opens."""
    if known := _recognise(found):
        return known
    if found.compression is None:
        return None
    inner = _recognise(Probe(found.plain, None, found.plain))
    if isinstance(inner, Closed):
        return inner
    if inner or found.plain.startswith(ELF_MAGIC) or compression.codec_of(found.plain):
        return Compressed
    return None


def _recognise(found: Probe) -> type[Format] | Closed | None:
    known = closed.recognise(found) or next((f for f in FORMATS if f.recognises(found)), None)
    # No text has a NUL, and every archive has some near its end.
    return known or (closed.INSTALLER if b"\0" in found.tail else None)


def may_hold_a_system(found: type[Format] | Closed | None, probe: Probe) -> bool:
    """Whether it is an initramfs or an image, whose programs run under a kernel even from /boot."""
    if found is Compressed:
        return not probe.plain.startswith(ELF_MAGIC)
    if found is Archive:
        return probe.is_damaged or cpio.dialect_of(probe.plain.lstrip(b"\0")) is not None
    return found is not Zip and not (isinstance(found, type) and found.is_package)


def unwrapped(view: View, budget: Budget, stack: ExitStack) -> View:
    """What a compressed, sparse or sysupgrade file holds, and any other file as it is."""
    for _ in range(MAX_DEPTH):
        kind = Sysupgrade if sysupgrade.has_trailer(view) else recognise(probe(view))
        if not isinstance(kind, type) or not kind.is_wrapper:
            break
        view = kind(view, budget, stack).members[0].contents
    return view


def open_container(kind: type[Format], view: View, budget: Budget, stack: ExitStack) -> Container:
    if sysupgrade.has_trailer(view):
        kind = Sysupgrade
    elif kind is Disk:
        kind = _under_empty_table(view, budget, stack) or kind
    general = kind(view, budget, stack)
    if isinstance(general, Archive | Zip) and (other := closed.by_names(general.names)):
        raise UnsupportedError(*other)
    refined = (each.refine(general, budget, stack) for each in REFINEMENTS)
    return next(filter(None, refined), general)


def _under_empty_table(view: View, budget: Budget, stack: ExitStack) -> type[Format] | None:
    """The file system that starts where a disk does, unless a partition shows it to be stale."""
    bare = next((each for each in _FILE_SYSTEMS if each.recognises(probe(view))), None)
    with suppress(MalformedError):
        if bare and any(recognise(probe(m.contents)) for m in Disk(view, budget, stack).members):
            return None
    return bare
