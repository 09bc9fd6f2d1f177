"""The container formats, and how a file's first bytes tell them apart."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from ..errors import MalformedError, UnsupportedError
from .budget import Budget
from .container import Container, Format, Probe
from .files import ELF_MAGIC
from .formats import closed, compression, tar
from .formats.apk import Apk
from .formats.archive import Archive
from .formats.closed import Closed
from .formats.compressed import Compressed
from .formats.deb import Deb
from .formats.disk import Disk
from .formats.ext import Ext
from .formats.ipk import Ipk
from .formats.oci import ImageArchive
from .formats.rpm import Rpm
from .formats.squashfs import SquashFS
from .formats.wheel import Wheel
from .formats.zip import Zip
from .views import View

__all__ = [
    "FORMATS",
    "IMAGES",
    "MAX_DEPTH",
    "Archive",
    "Closed",
    "open_container",
    "probe",
    "recognise",
]

MAX_DEPTH = 8
"""How many containers may lie one inside another."""

# The first that recognises a file opens it.
FORMATS: tuple[type[Format], ...] = (
    Deb,
    Rpm,
    Apk,
    Archive,
    Zip,
    Disk,  # Partitioning leaves an earlier file system's superblock, but mkfs wipes a table.
    SquashFS,
    Ext,
)
# These are tar or zip archives, told from any other by the names in them.
REFINEMENTS: tuple[type[Container], ...] = (
    Ipk,
    ImageArchive,
    Wheel,
)
IMAGES = (Disk.kind, Ext.kind, SquashFS.kind)
"""The kinds that a block device can hold."""

_SMALL_FILE, _SHORT_HEAD, _LONG_HEAD = 256 << 10, 4096, 68 << 10  # Btrfs starts at 64 KiB.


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


def open_container(kind: type[Format], view: View, budget: Budget, stack: ExitStack) -> Container:
    if kind is Disk:
        kind = _under_empty_table(view, budget, stack) or kind
    general = kind(view, budget, stack)
    if isinstance(general, Archive | Zip) and (other := closed.by_names(general.names)):
        raise UnsupportedError(*other)
    refined = (each.refine(general, budget, stack) for each in REFINEMENTS)
    return next(filter(None, refined), general)


def _under_empty_table(view: View, budget: Budget, stack: ExitStack) -> type[Format] | None:
    """The file system that starts where a disk does, unless a partition shows it to be stale."""
    bare = next((each for each in (SquashFS, Ext) if each.recognises(probe(view))), None)
    with suppress(MalformedError):
        if bare and any(recognise(probe(m.contents)) for m in Disk(view, budget, stack).members):
            return None
    return bare
