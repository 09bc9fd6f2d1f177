"""The bytes of the old .eh_frame, told in terms of the FDEs that the new one still has.

Nearly every FDE can be written again from its function's start, size, LSDA and unmasked program.
So each record of the old section is a row of five numbers, most of them the same as the last row's:

    step      0 for a record that is given whole. Else which FDE, by its distance from the last
    cie       the offset of its CIE in the section
    pointer   the size of its pointer to the LSDA: 0, 4 or 8
    padding   the bytes after its program, beyond a multiple of 4
    given     0, or one more than the length of a program, or whole record, among the literals
"""

from __future__ import annotations

import struct
from typing import NamedTuple

import numpy as np

from ..arrays import Ints, ints
from ..unwind.tables import Tables

_FDE = struct.Struct("<IIiiB")  # Length, CIE, start, size, and the length of what follows.
_HEADER = bytes([1, 0x1B, 0x03, 0x3B])  # What every linker starts .eh_frame_hdr with.
COLUMNS = 5


class Description(NamedTuple):
    columns: Ints
    literals: bytes


def describe(section: bytes, address: int, plain: Tables) -> Description:
    """A row may be wrong where an FDE has other encodings; the recipe's patch mends that."""
    index_of = dict(zip(plain.start.tolist(), range(len(plain.start)), strict=True))
    rows, literals, at, last = [], [], 0, -1
    while at < len(section):
        record = section[at : at + 4 + int.from_bytes(section[at : at + 4], "little")]
        _, cie, start, _, pointer = _FDE.unpack_from(record.ljust(_FDE.size, b"\0"))
        index = index_of.get(start + address + at + 8) if 0 < cie <= at + 4 else None
        if index is None or pointer not in (0, 4, 8) or len(record) & 3:
            rows.append((0, 0, 0, 0, len(record) + 1))
            literals.append(record)
        else:
            program, given = record[_FDE.size + pointer :].rstrip(b"\0"), 0
            if program != plain.instructions[index].rstrip(b"\0"):
                literals.append(program)
                given = len(program) + 1
            step = 2 * (index - last) if index > last else 2 * (last - index) + 1
            padding = len(record) - (_FDE.size + pointer + len(program) + 3 & ~3)
            rows.append((step, at + 4 - cie, pointer, max(padding, 0), given))
            last = index
        at += len(record)
    return Description(ints(rows).reshape(-1, COLUMNS).T.ravel(), b"".join(literals))


def rebuild(
    description: Description, section: range, header: range, plain: Tables
) -> tuple[bytes, bytes]:
    """.eh_frame and .eh_frame_hdr, for these addresses and no longer than they."""
    starts, sizes, lsdas = (c.tolist() for c in (plain.start, plain.end - plain.start, plain.lsda))
    out, listed, taken, index = bytearray(), [], 0, -1
    rows = description.columns.reshape(COLUMNS, -1).T.tolist()
    for step, cie, pointer, padding, given in rows:
        literal = description.literals[taken : taken + given - 1] if given else b""
        taken += len(literal)
        at, here = len(out), section.start + len(out)
        if at + padding > len(section) or pointer > 8:
            raise ValueError("the rows describe more than the section")
        if not step:
            out += literal
            continue
        index += -(step >> 1) if step & 1 else step >> 1
        lsda = lsdas[index] and lsdas[index] - here - _FDE.size
        body = (lsda & (1 << 8 * pointer) - 1).to_bytes(pointer, "little")
        body += literal if given else plain.instructions[index].rstrip(b"\0")
        length = (_FDE.size + len(body) + 3 & ~3) + padding
        fields = (length - 4, at + 4 - cie, starts[index] - here - 8, sizes[index], pointer)
        out += (_FDE.pack(*fields) + body).ljust(length, b"\0")
        listed.append((starts[index], here))
    table = ints(sorted(listed)).ravel() - header.start
    numbers = np.concatenate([[section.start - header.start - 4, len(listed)], table])
    return bytes(out[: len(section)]), (_HEADER + numbers.astype("<i4").tobytes())[: len(header)]
