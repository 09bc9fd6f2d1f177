"""Whether hardened files fit where they lie, and what is said when they do not."""

from __future__ import annotations

from ..errors import KpacError

GROW = "let it grow with --grow SIZE, or leave files out with --exclude"


class NoRoomError(KpacError):
    """A file system, a partition or a slot in flash is too small."""


def too_full(what: str, lacks: int, remedy: str = GROW) -> NoRoomError:
    return NoRoomError(f"{what} lacks {lacks:,} bytes for the hardened files", remedy)


def require_free(what: str, size: int, before: int, after: int, remedy: str = GROW) -> None:
    """Refuse to take so much of the free bytes that a service could no longer write."""
    if after < 0:
        raise too_full(what, -after, remedy)
    if 2 * after < before and 20 * after < size:
        raise NoRoomError(f"{what} would keep only {after:,} of its {before:,} free bytes", remedy)
