"""Which blocks of a changed image a flasher must write, for formats that leave some out.

A block that is left out keeps whatever the card held. So it is not enough to add the blocks that
differ: one that was left out and reads as zeros may now be zeros that matter. The writer of ext
leaves a file's new zeros as holes, so there it is enough. Elsewhere a whole partition is written.
"""

from __future__ import annotations

import numpy as np

from ...arrays import Bools
from ..views import CHUNK, Slice, View
from . import ext
from .partitions import Table, has_table


def blocks_to_write(old: View, new: View, written: Bools, block: int) -> Bools:
    """`written` has those of the `old` image."""
    regions = _regions(old)
    if (new.size, _regions(new)) != (old.size, regions):  # Grown: much has moved, or been cleared.
        return np.ones(-(-new.size // block), bool)
    changed, wanted = _differing(old, new, block), written.copy()
    for start, end, is_ext, _ in regions:
        part = slice(start // block, -(-end // block))
        if not is_ext and changed[part].any():
            wanted[part] = True
    return wanted | changed


def runs(values: np.ndarray) -> list[tuple[int, int]]:
    """The start and end of each stretch of equal values."""
    starts = np.flatnonzero(np.append(len(values) > 0, values[1:] != values[:-1])).tolist()
    return list(zip(starts, [*starts[1:], len(values)], strict=False))


def _regions(image: View) -> list[tuple[int, int, bool, int | None]]:
    """The start and end of each partition, whether it holds ext, and the size of that."""
    places = [(0, image.size)]
    if has_table(image.read(0, 1024)) and ext.size_of(image) is None:
        places = [(each.start, each.end) for each in Table(image).partitions]
    sizes = (ext.size_of(Slice(image, start, end - start)) for start, end in places)
    return [(*place, size is not None, size) for place, size in zip(places, sizes, strict=True)]


def _differing(old: View, new: View, block: int) -> Bools:
    found, step = np.zeros(-(-new.size // block), bool), max(1, CHUNK // block) * block
    spans = (span for view in (old, new) for span in view.stored(0, view.size))
    for offset in sorted({at for low, high in spans for at in range(low - low % step, high, step)}):
        if (before := old.read(offset, step)) != (after := new.read(offset, step)):
            for at in range(0, len(after), block):
                found[(offset + at) // block] = before[at : at + block] != after[at : at + block]
    return found
