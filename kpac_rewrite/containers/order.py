"""The order in which a tree's files change, so that its programs start at every moment.

Hardened and plain files mix, with one exception: a strict program dies on a library whose system
calls are not bound. So libraries go first where programs become strict, and last where they may
cease to be.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable
from typing import TypeVar

from ..elf.dynamic import DT_SONAME, Dynamic
from ..elf.image import Image
from ..errors import KpacError
from .files import open_quietly
from .jobs import Settings, Task

File = TypeVar("File")


def in_turns(
    files: list[File], path_of: Callable[[File], str], settings: Settings
) -> list[list[File]]:
    """Each turn must be stored before the next begins."""
    asked = (dict(rule.changes).get("strict_syscalls") for rule in settings.rules.by_path)
    is_strict = settings.task is not Task.RESTORE and (
        settings.options.strict_syscalls or any(asked)
    )
    if not settings.write or (settings.task is Task.HARDEN and not is_strict):
        return [files]
    first = {file: _is_library(path_of(file)) == is_strict for file in files}
    return [[file for file in files if first[file] == turn] for turn in (True, False)]


def _is_library(path: str) -> bool:
    """The C library can be run too, but has a soname."""
    try:
        with open_quietly(path) as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        dynamic = Dynamic(Image(data))
    except (OSError, ValueError, KpacError):  # A container, or a file whose job will say why not.
        return False
    return DT_SONAME in dynamic.tags or not dynamic.is_program
