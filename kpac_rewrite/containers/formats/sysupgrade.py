"""OpenWrt's sysupgrade files: any image or archive, with chunks that fwtool has appended.

    image | metadata, trailer | signature, trailer

A trailer has its chunk's type and size, and the checksum of all before it.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack

from ...errors import MalformedError
from ..budget import Budget
from ..container import Format, Member, Probe, Role, Writing, mismatch
from ..views import Bytes, Joined, Sink, Slice, View, chunks, copy, tail
from .crc import ONES, usual_crc32

_TRAILER = struct.Struct(">4sIB3xI")
_MAGIC, _SIGNATURE = b"FWx0", 0
_MAX_CHUNKS = 8


def has_trailer(view: View) -> bool:
    return view.size > _TRAILER.size and tail(view, _TRAILER.size).startswith(_MAGIC)


class Sysupgrade(Format):
    kind = "sysupgrade"
    is_wrapper = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        """Only its end tells, so the registry asks `has_trailer`."""
        return False

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        self._whole, self._chunks = view, list[tuple[int, View]]()
        while has_trailer(view):
            end = view.size - _TRAILER.size
            _, _, kind, size = _TRAILER.unpack(view.read(end, _TRAILER.size))
            if not _TRAILER.size <= size < view.size or len(self._chunks) == _MAX_CHUNKS:
                raise MalformedError("fwtool's trailer is damaged")
            self._chunks.insert(0, (kind, Slice(view, view.size - size, size - _TRAILER.size)))
            view = Slice(self._whole, 0, view.size - size)
        self.members = [Member(("contents",), view, Role.PART)]
        if any(kind == _SIGNATURE for kind, _ in self._chunks):
            self.signature = "the image's signature"

    def check(self, member: Member) -> None:
        ours, start = _with_chunks(member.contents, self._chunks), member.contents.size
        if ours.read(start, ours.size) != self._whole.read(start, ours.size):
            raise mismatch("the image", "the checksum in fwtool's trailer")

    def write(self, sink: Sink, writing: Writing) -> None:
        (member,) = self.members
        kept = [(kind, chunk) for kind, chunk in self._chunks if kind != _SIGNATURE]
        copy(_with_chunks(member.new or member.contents, kept), sink)


def _with_chunks(image: View, appended: list[tuple[int, View]]) -> View:
    for kind, chunk in appended:
        image = Joined(image, chunk)
        crc = usual_crc32(chunks(image, 0, image.size)) ^ ONES
        image = Joined(image, Bytes(_TRAILER.pack(_MAGIC, crc, kind, chunk.size + _TRAILER.size)))
    return image
