"""Checksums as Linux and boot loaders make them: from all ones, and not inverted at the end."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

from ..views import Data

ONES = 0xFFFFFFFF
CRC_32C, CRC_16 = 0x82F63B78, 0xA001


def crc32(*pieces: Data) -> int:
    return usual_crc32(pieces) ^ ONES


def usual_crc32(pieces: Iterable[Data]) -> int:
    """As gzip has it."""
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return value


def short_crc(data: Data, polynomial: int) -> int:
    """For a header or so: Python has no library for these, and this goes bit by bit."""
    value = (1 << polynomial.bit_length()) - 1
    for byte in bytes(data):
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ polynomial * (value & 1)
    return value
