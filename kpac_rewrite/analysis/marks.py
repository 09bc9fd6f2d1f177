"""Finds the bytes by which a library or a runtime is known, and the code that refers to them."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from ..aarch64 import decoder
from ..arrays import Bools, Ints, Words, ints, joined, member, parts
from ..elf.image import Image
from .code import Code


class Mark(Enum):
    """Text or a table that is loaded, and so outlasts stripping. Each has at least seven bytes."""

    GO = b"\xff Go buildinf:"
    V8 = b"v8::Isolate::"
    JAVASCRIPT_CORE = b"JSC_useJIT"
    OCAML = b"OCAMLRUNPARAM"
    GRAAL = b"com.oracle.svm."
    DOTNET_AOT = b"DotNetRuntimeDebugHeader"

    # Names of symbols. A file defines one, or only looks it up in others.
    OCAML_PLUGIN = b"caml_plugin_header"
    DART = b"_kDartIsolateSnapshotInstructions"
    MONO = b"mono_aot_file_info"
    ANDROID_OAT = b"oatlastword"
    CORECLR = b"coreclr_initialize"
    CORECLR_DEBUGGING = b"g_dacTable"
    CORECLR_INFO = b"DotNetRuntimeInfo"
    CORECLR_JIT = b"jitStartup"

    NONGNU_LIBUNWIND = bytes.fromhex("78 00000000 4040 4848 5050 5858")
    """Its table of the operands of DWARF expressions, from DW_OP_addr to DW_OP_const8s."""
    BORINGSSL_FIPS = b"FIPS integrity test\0"
    WOLFSSL_FIPS = bytes.fromhex("4d3c2b1a ffffffff")
    """wolfCrypt_FIPS_ro_end. Its twin at the start has the bytes that begin a pcapng file."""


_SPREAD, _SLOT_BITS = np.uint32(0x9E3779B1), 14
_ADD_DISTANCE = 64  # How many words after an adrp to look for its uses.


def _slots(words: Words) -> Words:
    found: Words = words * _SPREAD >> np.uint32(32 - _SLOT_BITS)
    return found


# Wherever a mark lies, an aligned word begins at one of its first four bytes.
_PIECES = [
    (mark, shift, int.from_bytes(mark.value[shift : shift + 4], "little"))
    for mark in Mark
    for shift in range(4)
]
_KEYS = np.sort(ints([key for _, _, key in _PIECES]))
_MAY_BE_KEY = np.zeros(1 << _SLOT_BITS, bool)
_MAY_BE_KEY[_slots(_KEYS.astype(np.uint32))] = True


def find_marks(image: Image) -> dict[Mark, Ints]:
    """The addresses of each mark that the file has. One pass over it serves them all."""
    found: dict[Mark, Ints] = {}
    for load in image.loads:
        data = np.frombuffer(image.data[load.p_offset :][: load.p_filesz], np.uint8)
        words = data[: len(data) & ~3].view("<u4")
        at = joined(
            *(
                part.start + np.flatnonzero(_MAY_BE_KEY.take(_slots(words[part]), mode="wrap"))
                for part in parts(len(words))
            )
        )
        at = at[member(_KEYS, ints(words[at]))]
        keys = words[at]
        present = set(keys.tolist())
        for mark, shift, key in _PIECES:
            if key in present:
                starts = 4 * at[keys == key] - shift
                starts = starts[(starts >= 0) & (starts + len(mark.value) <= len(data))]
                for index, byte in enumerate(mark.value):
                    starts = starts[data[starts + index] == byte]
                if len(starts):
                    found[mark] = joined(found.get(mark, ()), load.p_vaddr + starts)
    return found


class References(NamedTuple):
    """Parallel arrays: the position of an adr or adrp, and an address that it leads to."""

    position: Ints
    address: Ints


def references_in(code: Code, first: int, end: int) -> References:
    """The addresses that this stretch of code forms, or loads a pointer from."""
    return _references(code, first + np.flatnonzero(_is_adr_or_adrp(code.words[first:end])))


def references_to(code: Code, addresses: Ints) -> Ints:
    """The positions at which the code begins to form one of these addresses."""
    pages, near = np.sort(addresses >> 12), []
    for first, words in code.chunks():
        at = np.flatnonzero(_is_adr_or_adrp(words))
        page = decoder.pc_relative(words[at], code.address(first + at)) >> 12
        near.append(first + at[member(pages, page)])
    found = _references(code, joined(*near))
    return found.position[member(np.sort(addresses), found.address)]


def _is_adr_or_adrp(words: Words) -> Bools:
    found: Bools = (decoder.flow(words) == decoder.ADR) | decoder.is_adrp(words)
    return found


def _references(code: Code, at: Ints) -> References:
    words = code.at(at)
    base, paged = decoder.pc_relative(words, code.address(at)), decoder.is_adrp(words)
    positions, addresses = [at[~paged]], [base[~paged]]
    at, base, register = at[paged], base[paged], words[paged] & 31
    for distance in range(1, _ADD_DISTANCE):
        words = code.at(at + distance)
        uses, field = words >> 5 & 31 == register, ints(words >> 10 & 0xFFF)
        for opcode, scale in ((0x91000000, 1), (0xF9400000, 8)):  # add and ldr, of 64 bits
            chosen = uses & (words & 0xFFC00000 == opcode)
            positions.append(at[chosen])
            addresses.append((base + scale * field)[chosen])
        lasts = ~decoder.is_adrp(words) | (words & 31 != register)
        at, base, register = at[lasts], base[lasts], register[lasts]
    return References(joined(*positions), joined(*addresses))
