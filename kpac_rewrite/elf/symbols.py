"""The defined symbols of .symtab and .dynsym, with or without section headers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..arrays import Ints, distinct, ints, joined, member, one_of
from .dynamic import DT_GNU_HASH, DT_HASH, DT_SYMTAB, Dynamic, records, string_at
from .image import (
    MAX_ADDRESS,
    SHF_EXECINSTR,
    SHN_LORESERVE,
    SHN_XINDEX,
    SHT_DYNSYM,
    SHT_SYMTAB,
    Image,
)

STT_NOTYPE, STT_OBJECT, STT_FUNC, STT_GNU_IFUNC = 0, 1, 2, 10
STB_LOCAL = 0

SYM = np.dtype(
    [
        ("st_name", "<u4"),
        ("st_info", "u1"),
        ("st_other", "u1"),
        ("st_shndx", "<u2"),
        ("st_value", "<u8"),
        ("st_size", "<u8"),
    ]
)
Table = tuple[NDArray[np.void], memoryview]
"""SYM records, and the strings that name them."""


def symbol_sections(image: Image) -> list[int]:
    """The indices of .symtab and .dynsym, in that order. The gABI allows one of each."""
    types = [section.sh_type for section in image.sections]
    return [types.index(sh_type) for sh_type in (SHT_SYMTAB, SHT_DYNSYM) if sh_type in types]


class Symbols:
    """Parallel arrays, one element per defined symbol."""

    def __init__(self, image: Image, dynamic: Dynamic) -> None:
        self._image = image
        self.tables: list[Table] = []
        self.exported = ints()
        """The values of the dynamic symbols."""
        for index in symbol_sections(image):
            section = image.sections[index]
            strings = image.sections[min(section.sh_link, len(image.sections) - 1)]
            self._add(image.contents(section), image.contents(strings))
            if section.sh_type == SHT_DYNSYM:
                self.exported = ints(self.tables[-1][0]["st_value"])
        if not image.sections and DT_SYMTAB in dynamic.tags:
            size = _dynamic_count(image, dynamic) * SYM.itemsize
            table = image.read(dynamic.tags[DT_SYMTAB], size, "DT_SYMTAB")
            self._add(table, memoryview(dynamic.strings))
            self.exported = ints(self.tables[-1][0]["st_value"])
        self.value, self.size, info = map(self._column, ("st_value", "st_size", "st_info"))
        self.type = info & 15
        self.is_function = (self.type == STT_FUNC) | (self.type == STT_GNU_IFUNC)
        self.resolvers = self.value[self.type == STT_GNU_IFUNC]
        self.is_global = info >> 4 != STB_LOCAL

    def _add(self, table: memoryview, strings: memoryview) -> None:
        symbols = records(table, SYM)
        index = symbols["st_shndx"]
        defined = (index != 0) & ((index < SHN_LORESERVE) | (index == SHN_XINDEX))
        sane = (symbols["st_value"] < MAX_ADDRESS) & (symbols["st_size"] < MAX_ADDRESS)
        self.tables.append((symbols[defined & sane], strings))

    def _column(self, field: str) -> Ints:
        return joined(*(symbols[field] for symbols, _ in self.tables))

    def named(self, name: bytes) -> Ints:
        """The addresses of the symbols that have this name."""
        found = []
        for symbols, strings in self.tables:
            starts = ints([each.start() for each in re.finditer(re.escape(name + b"\0"), strings)])
            found.append(symbols["st_value"][member(starts, ints(symbols["st_name"]))])
        return distinct(*found)

    @property
    def mapped_as_data(self) -> tuple[Ints, Ints]:
        """The address ranges in executable sections that ``$d`` mapping symbols begin."""
        sections = self._image.sections
        if not self.tables or not sections:
            return ints(), ints()
        symbols, strings = self.tables[0]
        ends = ints(
            [
                (s.sh_addr + s.sh_size) % MAX_ADDRESS * (s.sh_flags & SHF_EXECINSTR > 0)
                for s in sections
            ]
        )
        symbols = symbols[(symbols["st_info"] == 0) & (symbols["st_shndx"] < len(sections))]
        symbols = symbols[
            (ends[symbols["st_shndx"]] > 0) & (ints(symbols["st_name"]) + 2 < len(strings))
        ]
        text = np.frombuffer(strings, np.uint8)
        dollar, letter, rest = (text[symbols["st_name"] + index] for index in range(3))
        mapping = (dollar == ord("$")) & one_of(letter, b"dx") & one_of(rest, b"\0.")
        value = ints(symbols["st_value"])
        starts, data = distinct(value[mapping], [MAX_ADDRESS]), mapping & (letter == ord("d"))
        following = starts[starts.searchsorted(value[data], "right")]
        return value[data], np.minimum(following, ends[symbols["st_shndx"][data]])

    def function_names(self, addresses: Ints, more: Sequence[Table]) -> list[tuple[bytes, ...]]:
        """Every name of the function at each of the sorted addresses, the best known first.

        `more` are the tables of other files that describe this one.
        """
        found: defaultdict[int, dict[bytes, bool]] = defaultdict(dict)
        for symbols, view in (*self.tables, *more):
            strings, kind = bytes(view), symbols["st_info"] & 15
            wanted = one_of(kind, (STT_FUNC, STT_GNU_IFUNC)) & (symbols["st_shndx"] != 0)
            wanted &= member(addresses, ints(symbols["st_value"] % MAX_ADDRESS))
            for offset, info, at in symbols[wanted][["st_name", "st_info", "st_value"]].tolist():
                if name := string_at(strings, offset).partition(b"@")[0]:  # Without its version.
                    found[at][name] = found[at].get(name, True) and info >> 4 == STB_LOCAL
        return [_best_first(found[at]) if at in found else () for at in addresses.tolist()]


def _best_first(is_local: dict[bytes, bool]) -> tuple[bytes, ...]:
    """mktime comes before timelocal, and both before __mktime and any local name."""

    def rank(name: bytes) -> tuple[bool, int, int, bytes]:
        return is_local[name], len(name) - len(name.lstrip(b"_")), len(name), name

    return tuple(sorted(is_local, key=rank) if len(is_local) > 1 else is_local)


def _dynamic_count(image: Image, dynamic: Dynamic) -> int:
    """The length of the dynamic symbol table, which only its hash table tells."""
    if DT_HASH in dynamic.tags:
        return int.from_bytes(image.read(dynamic.tags[DT_HASH], 8, "DT_HASH")[4:], "little")
    if DT_GNU_HASH not in dynamic.tags:
        return 0
    data = image.read_to_end(dynamic.tags[DT_GNU_HASH], "DT_GNU_HASH")
    words = np.frombuffer(data, "<u4", len(data) // 4)
    if len(words) < 4:
        return 0
    nbuckets, symoffset, bloom_size = words[:3].tolist()
    chains = 4 + 2 * bloom_size + nbuckets
    last = int(words[chains - nbuckets : chains].max(initial=0))
    if last < symoffset:
        return 0
    ends = np.flatnonzero(words[chains + last - symoffset :][:65536] & 1)
    return last + int(ends[0]) + 1 if len(ends) else 0
