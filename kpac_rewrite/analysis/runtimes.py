"""Recognises the code whose frames are read by something that a signature would mislead.

Those frames look like any other. So a runtime is known by its marks and its dynamic symbols, which
stripping leaves, and never by the file's name.
"""

from __future__ import annotations

import re

import numpy as np

from ..aarch64 import decoder
from ..arrays import Bools, distinct, joined, member
from .binary import Binary
from .marks import Mark, references_to
from .regions import Regions

# The code of these has no FDEs, unlike the C and C++ in the same file.
_WITHOUT_FDES = (Mark.GO, Mark.V8, Mark.JAVASCRIPT_CORE)
_WHOLE_FILE = (Mark.OCAML, Mark.GRAAL, Mark.DOTNET_AOT)
# A compiled image defines such a symbol. Its runtime only names it, but may have an image built in.
_IMAGES = (Mark.OCAML_PLUGIN, Mark.DART, Mark.MONO, Mark.ANDROID_OAT)
_CORECLR = (Mark.CORECLR, Mark.CORECLR_DEBUGGING, Mark.CORECLR_INFO, Mark.CORECLR_JIT)

_LOCAL_WALKS = (
    b"unw_backtrace",
    b"unw_backtrace2",
    *(b"_U%saarch64_init_local%s" % (kind, end) for kind in (b"L", b"") for end in (b"", b"2")),
)
# auditwheel puts a hash before the suffix. LLVM's library is libunwind.so.1.
_LOCAL_LIBRARY = re.compile(rb"libunwind(-[0-9a-f]+)?\.so\.8")
_ANY_LIBRARY = re.compile(rb"libunwind[-\w]*\.so\.8")


def managed(binary: Binary, regions: Regions) -> Bools:
    """The regions whose saved return addresses a collector or a deoptimiser may read.

    Such a runtime copes with a compiler's signing, if it has any. So only added signing harms it.
    """
    whole = any(mark in binary.marks for mark in _WHOLE_FILE) or _defines(binary, _IMAGES)
    bare = any(mark in binary.marks for mark in (*_WITHOUT_FDES, *_IMAGES))
    found: Bools = whole | (~regions.has_fde & bare)
    return found


def is_coreclr(binary: Binary) -> bool:
    """.NET's runtime or its compiler. It unwinds their frames with the nongnu libunwind."""
    return _defines(binary, _CORECLR)


def copies_itself(binary: Binary) -> bool:
    """Bun compiles a program by growing this section in a copy of its file, over all after it."""
    return binary.image.section(b".bun") is not None


def walks_with_libunwind(binary: Binary) -> bool:
    """The file holds the nongnu libunwind, or has it walk the process's own stack.

    That unwinder stops at a frame whose rules mask a signature. Any function of the file may be
    open when it starts, since it mostly does so in a signal handler or a callback.
    """
    dynamic = binary.dynamic
    if Mark.NONGNU_LIBUNWIND in binary.marks or any(map(dynamic.imports, _LOCAL_WALKS)):
        return True
    # The library has a backtrace() of its own, which then takes the place of glibc's.
    return any(map(_LOCAL_LIBRARY.match, dynamic.needed)) and dynamic.imports(b"backtrace")


def uses_libunwind(binary: Binary) -> bool:
    """For its own stack, or for another process's."""
    links = any(map(_ANY_LIBRARY.match, binary.dynamic.needed))
    return links or walks_with_libunwind(binary) or binary.dynamic.imports(b"_Uaarch64_step")


def profiled(binary: Binary, regions: Regions) -> Bools:
    """The regions that call _mcount, in which uftrace replaces their saved return address."""
    code, slots = binary.code, binary.dynamic.import_slots(b"_mcount")
    if not len(slots):
        return np.zeros(len(regions), bool)
    loads = references_to(code, slots)  # In the PLT or, with -fno-plt, in the callers.
    entries, callers = distinct(loads, loads - 1), []  # An entry may begin with a bti.
    for first, words in code.chunks():
        at = np.flatnonzero(decoder.flow(words) == decoder.CALL)
        targets = first + at + decoder.displacement(words[at], decoder.CALL)
        callers.append(first + at[member(entries, targets)])
    return regions.holding(joined(loads, *callers))


def _defines(binary: Binary, marks: tuple[Mark, ...]) -> bool:
    names = (mark.value for mark in marks if mark.value in binary.dynamic.strings)
    return any(len(binary.symbols.named(name)) for name in names)
