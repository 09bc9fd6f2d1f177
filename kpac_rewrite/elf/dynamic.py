"""What the dynamic section says: needed libraries, constructors and relocated pointers."""

from __future__ import annotations

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints, ints, joined, member
from ..errors import MalformedError
from .image import ET_DYN, PT_DYNAMIC, PT_INTERP, SHF_ALLOC, SHT_RELA, Image

DT_NULL, DT_NEEDED, DT_PLTRELSZ, DT_HASH, DT_STRTAB, DT_SYMTAB = 0, 1, 2, 4, 5, 6
DT_RELA, DT_RELASZ, DT_STRSZ, DT_INIT, DT_FINI, DT_SONAME = 7, 8, 10, 12, 13, 14
DT_TEXTREL, DT_JMPREL, DT_INIT_ARRAY, DT_INIT_ARRAYSZ, DT_FLAGS = 22, 23, 25, 27, 30
DT_PREINIT_ARRAY, DT_PREINIT_ARRAYSZ, DT_RELRSZ, DT_RELR = 32, 33, 35, 36
DT_GNU_HASH, DT_FLAGS_1 = 0x6FFFFEF5, 0x6FFFFFFB
DF_TEXTREL, DF_1_PIE = 4, 0x8000000
R_AARCH64_RELATIVE, R_AARCH64_IRELATIVE = 1027, 1032

DYN = np.dtype([("d_tag", "<u8"), ("d_val", "<u8")])
RELA = np.dtype([("r_offset", "<i8"), ("r_type", "<u4"), ("r_sym", "<u4"), ("r_addend", "<i8")])
_SYM = np.dtype(
    [("st_name", "<u4"), ("", "V2"), ("st_shndx", "<u2"), ("st_value", "<i8"), ("", "V8")]
)
_LONGEST_NAME = 4096


def records(data: memoryview, dtype: np.dtype[np.void]) -> NDArray[np.void]:
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def string_at(table: bytes, offset: int) -> bytes:
    end = table.find(b"\0", offset) if offset < len(table) else -1
    return table[offset:end] if end >= 0 else b""


class Dynamic:
    """The dynamic section of an image. A static program has an empty one."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.offset = 0
        self.entries = np.zeros(0, DYN)
        for segment in image.segments_of(PT_DYNAMIC)[:1]:
            self.offset = segment.p_offset
            entries = records(image.data[self.offset : self.offset + segment.p_filesz], DYN)
            ends = np.flatnonzero(entries["d_tag"] == DT_NULL)
            self.entries = entries[: ends[0]] if len(ends) else entries
        tags, values = self.entries["d_tag"].tolist(), self.entries["d_val"].tolist()
        self.tags: dict[int, int] = dict(zip(tags, values, strict=True))

    def table(self, address_tag: int, size_tag: int, what: str) -> memoryview:
        size = self.tags.get(size_tag, 0) if address_tag in self.tags else 0
        return self.image.read(self.tags.get(address_tag, 0), size, what)

    @cached_property
    def strings(self) -> bytes:
        return bytes(self.table(DT_STRTAB, DT_STRSZ, "the dynamic string table"))

    @property
    def needed(self) -> list[bytes]:
        offsets = self.entries["d_val"][self.entries["d_tag"] == DT_NEEDED].tolist()
        return [string_at(self.strings[at : at + _LONGEST_NAME], 0) for at in offsets]

    def imports(self, name: bytes) -> bool:
        """Whether the file takes a function of this name from another."""
        return len(self.import_slots(name)) > 0

    def import_slots(self, name: bytes) -> Ints:
        """The addresses at which the loader stores such a function's."""
        if name + b"\0" not in self.strings:
            return ints()
        bound, symbols = self._bound
        starts = [each.start() for each in re.finditer(re.escape(name + b"\0"), self.strings)]
        chosen = (symbols["st_shndx"] == 0) & member(ints(starts), ints(symbols["st_name"]))
        return ints(bound["r_offset"][chosen])

    @cached_property
    def _bound(self) -> tuple[NDArray[np.void], NDArray[np.void]]:
        """The relocations that name a symbol, and their symbols."""
        symbols = np.zeros(0, _SYM)
        if DT_SYMTAB in self.tags:
            symbols = records(self.image.read_to_end(self.tags[DT_SYMTAB], "DT_SYMTAB"), _SYM)
        bound = np.concatenate(
            [
                each[(each["r_sym"] > 0) & (each["r_sym"] < len(symbols))]
                for each in self.relocations
            ]
        )
        return bound, symbols[bound["r_sym"]]

    def pointers_at(self, slots: Ints) -> Ints:
        """The addresses in this file that these sorted places hold once it is loaded."""
        bound, symbols = self._bound
        own = member(slots, bound["r_offset"]) & (symbols["st_shndx"] != 0)
        found = [symbols["st_value"][own] + bound["r_addend"][own]]
        for table in self.relocations:
            relative = table[table["r_type"] == R_AARCH64_RELATIVE]
            found.append(relative["r_addend"][member(slots, relative["r_offset"])])
        # With DT_RELR, or in a program at a fixed address, the place itself holds the pointer.
        held = [self.image.read(at, 8, "") for at in slots.tolist() if self.image.load_at(at, 8)]
        pointers = joined(*found, np.frombuffer(b"".join(held), "<i8"))
        return ints([at for at in pointers.tolist() if at and self.image.load_at(at, 0)])

    @property
    def is_program(self) -> bool:
        """Whether the entry point is only ever a program's. ld.so also compares its address."""
        pie = bool(self.tags.get(DT_FLAGS_1, 0) & DF_1_PIE)
        return self.image.header.e_type != ET_DYN or pie or bool(self.image.segments_of(PT_INTERP))

    @property
    def is_static(self) -> bool:
        return self.is_program and not self.image.segments_of(PT_INTERP)

    @property
    def has_text_relocations(self) -> bool:
        return DT_TEXTREL in self.tags or bool(self.tags.get(DT_FLAGS, 0) & DF_TEXTREL)

    @cached_property
    def relocations(self) -> list[NDArray[np.void]]:
        tables = [self.table(DT_RELA, DT_RELASZ, "DT_RELA")]
        tables.append(self.table(DT_JMPREL, DT_PLTRELSZ, "DT_JMPREL"))
        if not self.tags:  # A static program finds its IFUNC relocations by symbol.
            tables += [
                self.image.contents(section)
                for section in self.image.sections
                if section.sh_type == SHT_RELA and section.sh_flags & SHF_ALLOC
            ][:2]
        return [records(table, RELA) for table in tables]

    def addends(self, r_type: int) -> Ints:
        return joined(*(table["r_addend"][table["r_type"] == r_type] for table in self.relocations))

    @cached_property
    def packed_offsets(self) -> Ints:
        """The addresses that DT_RELR relocates."""
        table = self.table(DT_RELR, DT_RELRSZ, "DT_RELR")
        entries = np.frombuffer(table, "<i8", len(table) // 8)
        if not len(entries):
            return ints()
        bitmap = (entries & 1).astype(bool)
        if int(np.bitwise_count(entries[bitmap].view("<u8")).sum()) > len(self.image.data):
            raise MalformedError("DT_RELR relocates more words than the file holds")
        position = np.arange(len(entries))
        leader = np.maximum.accumulate(np.where(bitmap, 0, position))
        base = (entries[leader] + 63 * 8 * (position - leader - 1))[bitmap]
        bits = np.unpackbits((entries[bitmap] & ~1).view(np.uint8), bitorder="little")
        found = np.flatnonzero(bits)
        return joined(entries[~bitmap], base[found >> 6] + 8 * (found & 63))

    @cached_property
    def relocated_addresses(self) -> Ints:
        return joined(self.packed_offsets, *(table["r_offset"] for table in self.relocations))

    @cached_property
    def pointers(self) -> Ints:
        """Every address in this file that a relocation stores."""
        found = [self.addends(R_AARCH64_RELATIVE), self.addends(R_AARCH64_IRELATIVE)]
        for load in self.image.loads:
            at = self.packed_offsets - load.p_vaddr
            at = at[(at >= 0) & (at <= load.p_filesz - 8)]
            if len(at):
                view = np.ndarray(load.p_filesz - 7, "<i8", self.image.data, load.p_offset, (1,))
                found.append(view[at])
        return joined(*found)

    def first_function(self, address_tag: int, size_tag: int) -> list[int]:
        """The first function of DT_INIT_ARRAY or DT_PREINIT_ARRAY, if there is one."""
        array = self.table(address_tag, size_tag, "an array of constructors")
        if len(array) < 8:
            return []
        for table in self.relocations:
            hit = table[table["r_offset"] == self.tags[address_tag]]
            if len(hit):
                return [int(hit["r_addend"][0])] if hit["r_type"][0] == R_AARCH64_RELATIVE else []
        return [int.from_bytes(array[:8], "little", signed=True)]
