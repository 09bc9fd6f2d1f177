"""Tell the kinds of input apart by content."""

from __future__ import annotations

import os
import stat
from typing import TYPE_CHECKING

from ..errors import UnsupportedError
from .files import ELF_MAGIC, io_error
from .views import OpenFile, View

if TYPE_CHECKING:
    from .container import Format

ELF, TREE = "elf", "directory"
"""The kinds that are not a container's."""

_NO_CONTAINERS = (
    (0, b"!<arch>\n", "a static library", "harden the program or shared library that links it"),
    (0, b"#!/", "a script, not an ELF file", "harden the interpreter or program that it runs"),
    (56, b"ARM\x64", "a Linux kernel image", "only user-space programs are hardened"),
)


def detect(path: str) -> str:
    """The kind of the input at `path`; a symlink there is followed. Raises KpacError."""
    try:
        mode = os.stat(path).st_mode
        if stat.S_ISDIR(mode):
            return TREE
        if not stat.S_ISREG(mode):
            raise UnsupportedError("not a regular file or directory", "save it to a file", path)
        with open(path, "rb") as file:
            view = OpenFile(file)
            return ELF if view.read(0, 4) == ELF_MAGIC else format_of(view, path).kind
    except OSError as error:
        raise io_error(error, "read", path) from None


def format_of(view: View, path: str) -> type[Format]:
    """What opens a whole input that is not an ELF file. Raises UnsupportedError if nothing does."""
    from . import registry  # One ELF file does not wait for the formats to load.

    probe = registry.probe(view)
    found = registry.recognise(probe) or registry.closed.without_magic(path, view, True)
    if isinstance(found, registry.Closed):
        raise UnsupportedError(found.what, found.remedy, path)
    if found is not None:
        return found
    if probe.compression:
        return registry.Archive  # It may be an empty one. If not, opening it tells what is wrong.
    for offset, magic, cause, remedy in _NO_CONTAINERS:
        if probe.head.startswith(magic, offset):
            raise UnsupportedError(cause, remedy, path)
    raise UnsupportedError(
        "not an ELF file, or a known package, archive or image"
        if probe.head
        else "empty, not an ELF file",
        "name an AArch64 program or library, or something that holds them",
        path,
    )
