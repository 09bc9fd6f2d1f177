"""The call-site tables of .gcc_except_table: which calls land where when they throw."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import varints
from ..arrays import Ints, distinct, ints, joined
from ..elf.image import Image
from ..errors import KpacError, MalformedError
from .encoding import FIXED_SIZES, DW_EH_PE_omit, DW_EH_PE_uleb128, Reader
from .tables import Tables

_CONTINUATION_BYTES = bytes(range(128, 256))


class CallSites(NamedTuple):
    """Ranges of addresses, each with its landing pad or zero."""

    begin: Ints
    end: Ints
    pad: Ints
    unreadable: Ints
    """The FDEs whose table is in another format."""


def read_call_sites(image: Image, tables: Tables) -> CallSites:
    packed: list[bytes] = []  # The usual, all-ULEB tables are decoded together at the end.
    rows: list[tuple[int, int, int]] = []
    others: list[int] = []
    unreadable: list[int] = []
    budget = len(image.data)
    owners = np.flatnonzero(tables.lsda)
    lsdas = distinct(tables.lsda[owners], [1 << 62])
    following = lsdas.take(lsdas.searchsorted(tables.lsda[owners], "right"), mode="clip")
    columns = (owners, tables.start[owners], tables.lsda[owners], following)
    for fde, start, lsda, limit in zip(*(column.tolist() for column in columns), strict=True):
        try:
            pads, encoding, table = _read_header(image, lsda, start, limit)
            budget -= len(table)
            if encoding == DW_EH_PE_uleb128:
                numbers = len(table.translate(None, _CONTINUATION_BYTES))
                if numbers % 4 or table[-1:] >= b"\x80":
                    raise MalformedError("a call-site table ends inside an entry")
                packed.append(table)
                rows.append((start, pads, numbers // 4))
            else:
                others += _read_fixed(table, encoding, start, pads)
        except KpacError:  # Another language's personality routine may have another format.
            unreadable.append(fde)
        if budget < 0:
            raise MalformedError("its call-site tables overlap")
    starts, bases, counts = ints(rows).reshape(-1, 3).T
    begin, length, pad, _ = varints.decode(b"".join(packed)).reshape(-1, 4).T
    begin = begin + np.repeat(starts, counts)
    usual = np.column_stack([begin, begin + length, (pad + np.repeat(bases, counts)) * (pad != 0)])
    begin, end, pad = joined(usual.ravel(), others).reshape(-1, 3).T
    return CallSites(begin, end, pad, ints(unreadable))


def _read_header(image: Image, lsda: int, start: int, limit: int) -> tuple[int, int, bytes]:
    """`limit` is where the next LSDA begins."""
    reader = Reader(image.read_to_end(lsda, "an LSDA"), lsda)
    encoding = reader.byte()
    pads = start if encoding == DW_EH_PE_omit else reader.pointer(encoding)
    if reader.byte() != DW_EH_PE_omit:
        reader.uleb()  # The offset of the type table.
    encoding = reader.byte()
    size = reader.uleb()
    room, table = limit - lsda - reader.at, reader.take(size)
    if not 0 <= room < size:
        return pads, encoding, table
    # Clang gives each part of a split function an LSDA, and a size that takes in the later ones.
    table = table[:room]
    numbers = len(table.translate(None, _CONTINUATION_BYTES))
    padding = (
        numbers % 4
        if encoding == DW_EH_PE_uleb128
        else room % (3 * FIXED_SIZES.get(encoding, 0) + 1)
    )
    return pads, encoding, table[: room - padding]


def _read_fixed(table: bytes, encoding: int, start: int, pads: int) -> list[int]:
    if encoding not in FIXED_SIZES:
        raise MalformedError("a call-site table has an unknown encoding")
    reader, found = Reader(table), list[int]()
    while reader.at < len(table):
        begin, length, pad = (reader.number(encoding) for _ in range(3))
        reader.uleb()  # The action.
        found += (
            at & (1 << 62) - 1 for at in (start + begin, start + begin + length, pad and pads + pad)
        )
    return found
