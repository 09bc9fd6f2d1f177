"""Recognises the runtimes that walk or move their own stacks, by text that stripping leaves.

Their frames look like any other, but a collector or a deoptimiser reads the return addresses.
"""

from __future__ import annotations

import re

from ..arrays import Bools
from .binary import Binary
from .regions import Regions

# The code of these has no FDEs, unlike the C and C++ in the same file.
_WITHOUT_FDES = (
    b"\xff Go buildinf:",
    b"v8::Isolate::",
    b"JSC_useJIT",  # JavaScriptCore
)
_WHOLE_FILE = (
    b"OCAMLRUNPARAM",
    b"caml_plugin_header",
    b"_kDartIsolateSnapshotInstructions",
    b"com.oracle.svm.",  # GraalVM's native images
    b"mono_aot_file_info",
    b"DotNetRuntimeDebugHeader",  # .NET's native AOT
    b"oatlastword",  # Android's OAT files
)


def managed(binary: Binary, regions: Regions) -> Bools:
    """The regions that may be such a runtime's."""

    def has(marks: tuple[bytes, ...]) -> bool:
        return any(re.search(re.escape(mark), binary.image.data) for mark in marks)

    found: Bools = has(_WHOLE_FILE) | (~regions.has_fde & has(_WITHOUT_FDES))
    return found
