"""What a file leaves unprotected if it checks its own bytes, and so must stay as it is."""

from __future__ import annotations

from ..api import inspect
from ..elf.image import MAX_SIZE
from ..errors import KpacError
from ..results import Counts
from .views import View


def exposed(contents: View) -> Counts | None:
    """None if it was hardened before its checksum was made, or cannot be read."""
    if contents.size > MAX_SIZE:
        return None
    try:
        coverage = inspect(contents.read(0, contents.size))
    except (OSError, KpacError):
        return None
    if coverage.already_hardened:
        return None
    counts = Counts.of(coverage)
    return Counts(missed=counts.wanted, missed_functions=counts.all_functions)
