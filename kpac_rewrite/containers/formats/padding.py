"""What follows an image whose size changes.

Builders leave nothing there, or round the size up, or fill a slot in flash with zeros or 0xff.
OpenWrt also puts a mark at each of the next erase blocks, where its overlay is to begin.
"""

from __future__ import annotations

from ..container import Writing
from ..room import too_full
from ..views import CHUNK, Sink, View, chunks, copy, skip_zeros

PAGE = 4096
_MARK = b"\xde\xad\xc0\xde"
_LARGEST_ERASE_BLOCK = 256 << 10


def copy_after(view: View, old_end: int, new_end: int, sink: Sink) -> None:
    """Write what followed a file system that may have grown. Only zeros give way to it."""
    is_blank = new_end > old_end and skip_zeros(view, old_end) >= view.size
    copy(view, sink, min(new_end, view.size) if is_blank else old_end)


class Padding:
    """All of `view` from `start` on. With `is_stale`, that is a hash tree which is to go."""

    def __init__(self, view: View, start: int, is_stale: bool = False) -> None:
        self._view, self._start, self._is_stale = view, start, is_stale
        self._last_mark: int | None = None
        self.is_data = False
        """It is something else than padding."""
        for low, high in () if is_stale else view.stored(start, view.size):
            for offset, chunk in zip(range(low, high, CHUNK), chunks(view, low, high), strict=True):
                if chunk.replace(_MARK, b"").strip(b"\0\xff"):
                    self.is_data = True
                    return
                if _MARK in chunk:
                    self._last_mark = offset + chunk.rindex(_MARK)

    @property
    def is_slot(self) -> bool:
        """It fills a partition or a chip, which the image must not outgrow."""
        return self._last_mark is None and self._view.size - self._start >= PAGE

    def write(self, sink: Sink, used: int, what: str, writing: Writing) -> None:
        """Pad a new image of `used` bytes in the same way."""
        size, fill = self._view.size, b"\0"
        if self._last_mark is not None:
            return self._write_marks(sink, used, self._last_mark)
        if size > self._start and not self._is_stale:
            fill = self._view.read(size - 1, 1)
        grain = min(PAGE, size & -size) if size > self._start or not size % PAGE else 1
        end = used + -used % grain
        if self.is_slot:
            if used > size and writing.grow is None and not writing.is_partition:
                raise too_full(f"the slot that {what} is padded to", used - size)
            end = size if used <= size else end
        first = min(end - used, -used % PAGE)
        sink.write(bytes(first))
        if fill == b"\0":
            return sink.skip(end - used - first)
        for offset in range(used + first, end, CHUNK):
            sink.write(fill * min(CHUNK, end - offset))

    def _write_marks(self, sink: Sink, used: int, last: int) -> None:
        """The size of an erase block is not known, so each place that may begin one gets a mark."""
        distance = (last - used) % _LARGEST_ERASE_BLOCK
        sink.write(b"\xff" * (distance % PAGE))
        sink.write(_MARK.ljust(PAGE, b"\xff") * (distance // PAGE))
        sink.write(_MARK)
        after = self._view.size - last - len(_MARK)
        sink.write(self._view.read(last + len(_MARK), min(after, _LARGEST_ERASE_BLOCK)))
