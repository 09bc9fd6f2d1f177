"""How far an input may expand. One budget serves a container and all that is nested in it."""

from __future__ import annotations

from collections.abc import Generator, Iterable

from ..errors import KpacError
from .views import Spool, View, chunks, is_zero

MIN_LIMIT = 1 << 30
MAX_RATIO = 100
MEMBER_COST = 4096
"""A member counts as the block that it would take on a disk, which bounds their number too."""
MEMORY_WEIGHT = 16
"""What stays in memory, such as a name, counts this many times its size."""
_BLANK_RATIO = 16
"""An image's free space takes time and no room, so it counts only this fraction of its size."""


class LimitError(KpacError):
    """The budget is spent."""


class Budget:
    """How many bytes an input may still expand to."""

    def __init__(self, packed_size: int, limit: int | None) -> None:
        self.limit = max(MIN_LIMIT, MAX_RATIO * packed_size) if limit is None else limit
        self._left = self.limit

    def check(self, size: int) -> None:
        if size > self._left:
            raise LimitError(
                f"expands past the limit of {self.limit:,} bytes",
                "if you trust it, raise the limit with --max-expanded",
            )

    def check_blank(self, size: int) -> None:
        """For what may be nearly all zeros."""
        self.check(size // _BLANK_RATIO)

    def spend(self, size: int) -> None:
        self.check(size)
        self._left -= size

    def spend_on_member(self, memory: int) -> None:
        """Count one member, whose name and the like take this many bytes."""
        self.spend(max(MEMBER_COST, MEMORY_WEIGHT * memory))

    def unpack(self, image: Iterable[bytes], spool: Spool) -> None:
        """Append what may be a disk image, with holes for its blank space."""
        for chunk in image:
            if is_zero(chunk):
                self.skip(len(chunk), spool)
            else:
                self.spend(len(chunk))
                spool.write(chunk)

    def unpack_view(self, image: View, spool: Spool) -> None:
        """The same, into an empty spool, without reading the holes that it has."""
        self.check_blank(image.size)
        for start, end in image.stored(0, image.size):
            self.skip(start - spool.size, spool)
            self.unpack(chunks(image, start, end), spool)
        self.skip(image.size - spool.size, spool)

    def skip(self, size: int, spool: Spool) -> None:
        """Append blank space."""
        self.spend(size // _BLANK_RATIO)
        spool.skip(size)


class Expansion:
    """Compressed data, expanded only as far as it has been read.

    A header that declares a huge member makes the reader skip far ahead. That is refused at once,
    before any of the member is expanded. With `has_holes`, the zeros were holes in the files of an
    image, and count as its blank space does.
    """

    def __init__(
        self, chunks: Generator[bytes, None, int], budget: Budget, has_holes: bool = False
    ) -> None:
        self._chunks, self._budget, self._spool = chunks, budget, Spool()
        self._ratio = _BLANK_RATIO if has_holes else 1
        self.packed_end: int | None = None
        """Where the compressed data ended, once it has."""

    def read(self, offset: int, size: int) -> bytes:
        if self.packed_end is None:
            self._budget.check((offset - self._spool.size) // self._ratio)
        while self.packed_end is None and self._spool.size < offset + size:
            try:
                chunk = next(self._chunks)
            except StopIteration as stop:
                self.packed_end = stop.value
            else:
                is_blank = is_zero(chunk)
                self._budget.spend(len(chunk) // self._ratio if is_blank else len(chunk))
                self._spool.skip(len(chunk)) if is_blank else self._spool.write(chunk)
        return self._spool.read(offset, size)

    def close(self) -> None:
        self._chunks.close()
        self._spool.close()
