"""Functions chosen by name."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Sequence

from ..arrays import Ints, ints
from ..elf.dynamic import Dynamic, records, string_at
from ..elf.image import MAX_ADDRESS, PF_X, Image
from ..elf.symbols import STT_FUNC, STT_GNU_IFUNC, SYM, Symbols
from ..options import ADDRESS, Options
from .debugfile import DebugFile, find


def functions(image: Image, symbols: Symbols, debug: DebugFile | None) -> list[tuple[bytes, int]]:
    """Every name and address, aliases included, from the file and from its debug file."""
    tables = [(table, bytes(strings)) for table, strings in symbols.tables]
    if debug is not None and debug.data is not image.data:
        table, strings = debug.section(".symtab"), debug.section(".strtab")
        tables.append((records(memoryview(table), SYM), strings))
    found = []
    for table_, strings in tables:
        kind = table_["st_info"] & 15
        wanted = ((kind == STT_FUNC) | (kind == STT_GNU_IFUNC)) & (table_["st_value"] < MAX_ADDRESS)
        for name, address in table_[wanted][["st_name", "st_value"]].tolist():
            found.append((string_at(strings, name), address))
    return found


def matching(functions: list[tuple[bytes, int]], globs: Sequence[str]) -> Ints:
    """The addresses of the functions that match. ``f`` also names ``f.part.0`` and ``f@V1``.

    A glob such as ``0x1f8`` stands for itself, and so for the function that holds it.
    """
    addresses = [min(int(glob, 16), MAX_ADDRESS) & ~3 for glob in globs if ADDRESS.fullmatch(glob)]
    if len(addresses) == len(globs):
        return ints(addresses)
    matches = re.compile("|".join(map(fnmatch.translate, globs))).match
    stem = re.compile(r"[.@]")
    names = ((os.fsdecode(name), address) for name, address in functions)
    found = [at for name, at in names if matches(name) or matches(stem.split(name, 1)[0])]
    return ints(found + addresses)


def matched_globs(image: Image, options: Options, path: str | None) -> frozenset[str]:
    """The user's globs that name a function of this file, whether or not it has sites."""
    debug = find(image, path, options.debug_dirs)
    known = functions(image, Symbols(image, Dynamic(image)), debug)
    globs = (*options.protect, *options.unprotect)

    def is_code(address: int) -> bool:
        """A function that is only imported has the address zero."""
        return bool(address and (load := image.load_at(address)) and load.p_flags & PF_X)

    return frozenset(g for g in globs if any(map(is_code, matching(known, [g]).tolist())))
