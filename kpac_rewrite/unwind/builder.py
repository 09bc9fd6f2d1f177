"""Writes .eh_frame and .eh_frame_hdr. Their sizes are known before their addresses are."""

from __future__ import annotations

import struct

import numpy as np

from ..arrays import Ints, ints, joined
from ..errors import MalformedError
from .encoding import (
    DW_EH_PE_datarel,
    DW_EH_PE_indirect,
    DW_EH_PE_omit,
    DW_EH_PE_pcrel,
    DW_EH_PE_sdata4,
    DW_EH_PE_sdata8,
    DW_EH_PE_udata4,
    sleb,
    uleb,
)
from .tables import Cie, Tables


class Builder:
    """Lays out the records of ``tables``. With ``wide``, pointers reach beyond 2 GiB."""

    def __init__(self, tables: Tables, wide: bool) -> None:
        self._tables = tables
        self._size = 8 if wide else 4
        self._format = DW_EH_PE_sdata8 if wide else DW_EH_PE_sdata4
        self._personalities: list[tuple[int, int]] = []
        self._data = bytearray()
        self._cie_offset = np.zeros(len(tables.cies), np.int64)
        for index in np.flatnonzero(np.bincount(tables.cie)).tolist():
            self._cie_offset[index] = len(self._data)
            self._add_cie(tables.cies[index])

        plain = bytes(8 + 2 * self._size + 1)
        with_lsda = plain[:-1] + bytes([self._size]) + bytes(self._size)
        headers = [plain if c.lsda_encoding == DW_EH_PE_omit else with_lsda for c in tables.cies]
        records = [
            headers[cie] + program + b"\0\0\0"[: -(len(program) + 1) & 3]
            for cie, program in zip(tables.cie.tolist(), tables.instructions, strict=True)
        ]
        self._lengths = ints(list(map(len, records)))
        self._offsets = len(self._data) + np.cumsum(self._lengths) - self._lengths
        self._data += b"".join(records) + bytes(4)
        self.eh_frame_size = len(self._data)
        self.eh_frame_hdr_size = 8 + self._size * (1 + 2 * len(records))

    def _add_cie(self, cie: Cie) -> None:
        pointer = DW_EH_PE_pcrel | self._format
        letters, extra = b"z", b""
        if cie.personality_encoding != DW_EH_PE_omit:
            letters += b"P"
            extra += bytes([pointer | cie.personality_encoding & DW_EH_PE_indirect])
            extra += bytes(self._size)
        if cie.lsda_encoding != DW_EH_PE_omit:
            letters += b"L"
            extra += bytes([pointer | cie.lsda_encoding & DW_EH_PE_indirect])
        letters += b"R" + cie.augmentation.translate(None, b"zPLR")
        extra += bytes([pointer])
        body = bytes(4) + b"\1" + letters + b"\0" + uleb(cie.code_alignment_factor)
        body += sleb(cie.data_alignment_factor) + bytes([cie.return_address_register, len(extra)])
        if cie.personality:
            self._personalities.append((len(self._data) + 4 + len(body) + 1, cie.personality))
        body += extra + cie.initial_instructions
        body += bytes(-len(body) & 3)
        self._data += struct.pack("<I", len(body)) + body

    def _store(self, data: bytearray, offsets: Ints, values: Ints, size: int) -> None:
        if size == 4 and np.any(values != values.astype(np.int32)):
            raise MalformedError("an unwind table points far outside the file")
        np.ndarray(len(data) - size + 1, f"<i{size}", data, 0, (1,))[offsets] = values

    def eh_frame(self, address: int, starts: Ints, longer: Ints | int = 0) -> bytearray:
        """The section's bytes, once its address and each FDE's first address are known."""
        tables, data, at, size = self._tables, self._data, self._offsets, self._size
        self._store(data, at, self._lengths - 4, 4)
        self._store(data, at + 4, at + 4 - self._cie_offset[tables.cie], 4)
        self._store(data, at + 8 + size, tables.end - tables.start + longer, size)
        has_lsda = tables.lsda != 0
        personality_at, personality = ints(self._personalities).reshape(-1, 2).T
        fields = joined(at + 8, at[has_lsda] + 9 + 2 * size, personality_at)
        targets = joined(starts, tables.lsda[has_lsda], personality)
        self._store(data, fields, targets - address - fields, size)
        return data

    def eh_frame_hdr(self, address: int, eh_frame: int, starts: Ints) -> bytearray:
        size, order = self._size, np.argsort(starts, kind="stable")
        data = bytearray(self.eh_frame_hdr_size)
        data[:4] = (
            1,
            DW_EH_PE_pcrel | self._format,
            DW_EH_PE_udata4,
            DW_EH_PE_datarel | self._format,
        )
        self._store(data, ints([4]), ints([eh_frame - address - 4]), size)
        self._store(data, ints([4 + size]), ints([len(starts)]), 4)
        table = np.column_stack([starts[order], eh_frame + self._offsets[order]]).ravel() - address
        self._store(data, 8 + size * (1 + np.arange(len(table))), table, size)
        return data
