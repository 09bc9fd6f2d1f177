"""The block map beside an image, from which bmaptool learns what to flash and checks it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import numpy as np

from ..errors import KpacError
from . import registry
from .budget import Budget
from .builtin import block_maps, stale, uncompressed_name
from .container import read_small
from .formats.flashing import blocks_to_write, runs
from .views import CHUNK, Bytes, Slice, View, digest

_RANGE = re.compile(r'<Range\s+chksum="(\w+)"\s*>\s*(\d{1,15})(?:\s*-\s*(\d{1,15}))?\s*</Range>')
_ALGORITHMS = ("sha1", "sha256", "sha512")


def renewed_beside(
    name: str, old: View, new: View, contents: Callable[[str], View | None], limit: int | None
) -> Iterator[tuple[str, View, str]]:
    """Each map of an image that has changed: its name, its new text, and the warning that is void.

    One that is signed, or was not right before, is left as it is.
    """
    for other in block_maps(name):
        is_signed = any(contents(other + suffix) for suffix in (".asc", ".sig"))
        if (text := contents(other)) and not is_signed:
            with ExitStack() as stack, suppress(KpacError):
                images = (registry.unwrapped(v, Budget(v.size, limit), stack) for v in (old, new))
                if found := _renewed(read_small(text, other).decode("latin-1"), *images):
                    yield other, Bytes(found.encode("latin-1")), stale(other, name)


def name_for(image: str) -> str:
    """That of an image's map, which bmaptool finds whether or not the image is compressed."""
    return f"{uncompressed_name(image)}.bmap"


def _renewed(text: str, old: View, new: View) -> str | None:
    """Version 2 of the format. Only numbers change, and the comments that repeat them go."""
    algorithm, block = _value(text, "ChecksumType"), _value(text, "BlockSize")
    if algorithm not in _ALGORITHMS or not re.fullmatch("[1-9][0-9]{2,6}", block):
        return None
    if _sealed(text, algorithm) != text or _value(text, "ImageSize") != str(old.size):
        return None
    size = int(block)

    def checksum(image: View, first: int, stop: int) -> str:
        end = min(stop * size, image.size)
        return digest(algorithm, Slice(image, first * size, max(0, end - first * size)))

    written = np.zeros(-(-old.size // size), bool)
    for stated, first, last in _RANGE.findall(text):
        span = int(first), int(last or first) + 1
        if size > CHUNK or written[slice(*span)].any() or checksum(old, *span) != stated:
            return None
        written[slice(*span)] = True
    written = blocks_to_write(old, new, written, size)
    ranges = "".join(
        f'\n        <Range chksum="{checksum(new, a, b)}"> {a}{f"-{b - 1}" * (b - a > 1)} </Range>'
        for a, b in runs(written)
        if written[a]
    )
    text = re.sub(
        r"[ \t]*<!--[^>]*(Image size in bytes|Count of mapped blocks)[^>]*-->\n", "", text
    )
    values = {
        "ImageSize": new.size,
        "BlocksCount": len(written),
        "MappedBlocksCount": written.sum(),
    }
    for tag, value in values.items():
        text = _with_value(text, tag, f" {value} ")
    return _sealed(_with_value(text, "BlockMap", f"{ranges}\n    "), algorithm)


def _place(text: str, tag: str) -> slice:
    """Of an element's contents. The comments have tags in them too."""
    plain = re.sub(r"(?s)<!--.*?(-->|\Z)", lambda match: " " * len(match[0]), text)
    start = plain.find(f"<{tag}>") + len(tag) + 2
    return slice(start, max(start, plain.find(f"</{tag}>")))


def _value(text: str, tag: str) -> str:
    return text[_place(text, tag)].strip()


def _with_value(text: str, tag: str, value: str) -> str:
    place = _place(text, tag)
    return text[: place.start] + value + text[place.stop :]


def _sealed(text: str, algorithm: str) -> str:
    """The file's own checksum is taken with zeros in its place."""
    old = _value(text, "BmapFileChecksum") or "none"
    blank = text.replace(old, "0" * len(old), 1).encode("latin-1")
    return text.replace(old, hashlib.new(algorithm, blank).hexdigest(), 1) if old in text else ""
