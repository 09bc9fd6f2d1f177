"""Android's sparse images: a header, and chunks that each stand for some blocks of an image.

img2simg cannot be told which blocks do not matter, and a flasher would then write them all. So the
chunks are written here, and such blocks stay left out.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack, closing

import numpy as np

from ...arrays import Ints
from ...errors import MalformedError, UnsupportedError
from ..budget import MEMBER_COST, Budget
from ..container import Format, Member, Probe, Role, Writing, mismatch
from ..views import CHUNK, Bytes, Joined, Sink, Slice, Spool, View, chunks, copy, read_exactly
from .crc import usual_crc32
from .flashing import blocks_to_write, runs

_HEADER, _CHUNK = struct.Struct("<4sHHHHIIII"), struct.Struct("<H2xII")
_MAGIC = b"\x3a\xff\x26\xed"
_RAW, _FILL, _DONT_CARE, _CRC = range(0xCAC1, 0xCAC5)
_IS_RAW, _IS_LEFT_OUT = -1, -2  # In place of the word that fills a block.
_MAX_RAW = 64 << 20  # As in libsparse.


class AndroidSparse(Format):
    kind = "android-sparse"
    is_wrapper = True

    @staticmethod
    def recognises(probe: Probe) -> bool:
        return probe.head.startswith(_MAGIC)

    def __init__(self, view: View, budget: Budget, stack: ExitStack) -> None:
        header = _HEADER.unpack(read_exactly(view, 0, _HEADER.size))
        _, major, self._minor, *sizes, block, blocks, count, self._has_checksum = header
        if major != 1 or sizes != [_HEADER.size, _CHUNK.size]:
            raise UnsupportedError(
                "an Android sparse image of a new kind", "convert it with simg2img"
            )
        if block % 512 or not 0 < block <= CHUNK:
            raise MalformedError(f"the sparse image has blocks of {block:,} bytes")
        budget.check_blank(blocks * block)
        self._block, self._written = block, np.zeros(blocks, bool)
        self._checks = [(blocks, self._has_checksum)] if self._has_checksum else []
        """The checksums of so many blocks."""
        self._has_crc_chunk = False
        plain, offset = stack.enter_context(closing(Spool())), _HEADER.size
        for _ in range(count):
            budget.spend(MEMBER_COST // 16)
            offset += self._read_chunk(Slice(view, offset, view.size - offset), plain, budget)
        if plain.size != blocks * block or offset != view.size:
            raise MalformedError("the sparse image's chunks do not add up to its size")
        self.members = [Member(("contents",), plain, Role.PART)]

    def check(self, member: Member) -> None:
        for blocks, crc in self._checks[-2:]:
            if usual_crc32(chunks(member.contents, 0, blocks * self._block)) != crc:
                raise mismatch("the sparse image", "its checksum")

    def write(self, sink: Sink, writing: Writing) -> None:
        (member,), block = self.members, self._block
        new = member.new or member.contents
        new = Joined(new, Bytes(bytes(-new.size % block)))
        kinds = _kinds(new, block)
        kinds[~blocks_to_write(member.contents, new, self._written, block)] = _IS_LEFT_OUT
        steps = [(a, b, _MAX_RAW // block if kinds[a] == _IS_RAW else b) for a, b in runs(kinds)]
        pieces = [(at, min(b, at + step)) for a, b, step in steps for at in range(a, b, step)]
        crc = usual_crc32(chunks(new, 0, new.size)) if self._checks else 0
        numbers = len(kinds), len(pieces) + self._has_crc_chunk, crc * bool(self._has_checksum)
        sink.write(_HEADER.pack(_MAGIC, 1, self._minor, _HEADER.size, _CHUNK.size, block, *numbers))
        for start, end in pieces:
            if kinds[start] == _IS_RAW:
                sink.write(_CHUNK.pack(_RAW, end - start, _CHUNK.size + (end - start) * block))
                copy(new, sink, start * block, end * block)
            elif kinds[start] == _IS_LEFT_OUT:
                sink.write(_CHUNK.pack(_DONT_CARE, end - start, _CHUNK.size))
            else:
                sink.write(_with_word(_FILL, end - start, kinds[start]))
        if self._has_crc_chunk:
            sink.write(_with_word(_CRC, 0, crc))

    def _read_chunk(self, view: View, plain: Spool, budget: Budget) -> int:
        """Append its blocks, and return its size."""
        kind, blocks, size = _CHUNK.unpack(read_exactly(view, 0, _CHUNK.size))
        first, length = plain.size // self._block, blocks * self._block
        expected = {_RAW: length, _FILL: 4, _DONT_CARE: 0, _CRC: 4}.get(kind)
        if size - _CHUNK.size != expected or first + blocks > len(self._written):
            raise MalformedError("a chunk of the sparse image is damaged")
        self._written[first : first + blocks] = kind != _DONT_CARE
        word = read_exactly(view, _CHUNK.size, 4) if kind in (_FILL, _CRC) else b""
        if kind == _CRC:
            self._checks.append((first, int.from_bytes(word, "little")))
            self._has_crc_chunk = True
        elif kind == _RAW:
            budget.unpack(chunks(view, _CHUNK.size, size), plain)
        elif any(word):
            sizes = (min(CHUNK, length - at) for at in range(0, length, CHUNK))
            budget.unpack((word * (each // 4) for each in sizes), plain)
        else:
            budget.skip(length, plain)
        return int(size)


def _kinds(image: View, block: int) -> Ints:
    """For each block the word that fills it, or _IS_RAW."""
    kinds, step = np.zeros(image.size // block, np.int64), CHUNK // block * block
    for low, high in image.stored(0, image.size):
        for offset in range(low - low % block, high, step):
            data = image.read(offset, min(step, high + -high % block - offset))
            rows = np.frombuffer(data, "<u4").reshape(-1, block // 4)
            first = rows[:, 0].astype(np.int64)
            is_filled = (rows == rows[:, :1]).all(axis=1)
            kinds[offset // block :][: len(rows)] = np.where(is_filled, first, _IS_RAW)
    return kinds


def _with_word(kind: int, blocks: int, word: int) -> bytes:
    return _CHUNK.pack(kind, blocks, _CHUNK.size + 4) + struct.pack("<I", word)
