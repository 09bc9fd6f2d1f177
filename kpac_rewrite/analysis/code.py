"""The executable words of a file. A position is a word's index in ``Code.words``."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from ..arrays import Bools, Indices, Ints, Words, covered, ints, joined
from ..elf.image import PF_X, SHF_ALLOC, SHF_EXECINSTR, Image
from ..errors import KpacError, MalformedError

MAX_CODE_SPAN = 4 << 30
_CHUNK = 1 << 18  # Words; the temporaries of a chunk stay in the CPU's cache.


class Code:
    """The executable sections, or without section headers the executable segments."""

    def __init__(self, image: Image, ignored: tuple[range, ...] = ()) -> None:
        self.image = image
        ranges = [r for r in _executable_ranges(image) if not any(r[0] in part for part in ignored)]
        self.base = ranges[0][0] if ranges else 0
        self.starts = ints([(start - self.base) // 4 for start, _, _ in ranges])
        self.ends = ints([(end - self.base) // 4 for _, end, _ in ranges])
        self._offsets = ints([offset for _, _, offset in ranges])
        size = int(self.ends.max(initial=0))
        if 4 * size > MAX_CODE_SPAN:
            raise KpacError(
                f"its code spans more than the limit of {MAX_CODE_SPAN >> 30} GiB",
                "link its executable sections closer together",
            )
        self.words: Words
        if len({start - offset for start, _, offset in ranges}) == 1:
            self.words = np.frombuffer(image.data, "<u4", size, ranges[0][2])
        else:
            self.words = np.zeros(max(size, 1), np.uint32)
            for start, end, offset in zip(self.starts, self.ends, self._offsets, strict=True):
                self.words[start:end] = np.frombuffer(image.data, "<u4", end - start, offset)

    def at(self, positions: Ints | Indices) -> Words:
        """The words at these positions; beyond either end, the first or last word."""
        return self.words.take(positions, mode="clip")

    def address(self, positions: Ints) -> Ints:
        return self.base + 4 * positions

    def position(self, addresses: Ints) -> Ints:
        return (addresses - self.base) >> 2

    def holds(self, positions: Ints) -> Bools:
        return covered(self.starts, self.ends, positions)

    def positions_in(self, addresses: Ints) -> Ints:
        """The positions of those addresses that could be an instruction's."""
        positions = self.position(addresses[addresses & 3 == 0])
        return positions[self.holds(positions)]

    def file_offset(self, positions: Ints) -> Ints:
        part = self.starts.searchsorted(positions, "right") - 1
        return self._offsets[part] + 4 * (positions - self.starts[part])

    def where(self, test: Callable[[Words], Bools]) -> Ints:
        """The positions of the words that pass."""
        return joined(*(first + np.flatnonzero(test(words)) for first, words in self.chunks()))

    def chunks(self) -> Iterator[tuple[int, Words]]:
        for start, end in zip(self.starts.tolist(), self.ends.tolist(), strict=True):
            for first in range(start, end, _CHUNK):
                yield first, self.words[first : min(first + _CHUNK, end)]


def _executable_ranges(image: Image) -> list[tuple[int, int, int]]:
    """(start, end, file offset), sorted, disjoint and aligned to words."""
    found = [(s.p_vaddr, s.p_filesz) for s in image.loads if s.p_flags & PF_X]
    code = SHF_ALLOC | SHF_EXECINSTR
    sections = [s for s in image.sections if s.sh_flags & code == code and s.file_size]
    if sections:
        found = sorted((section.sh_addr, section.sh_size) for section in sections)
    ranges: list[tuple[int, int, int]] = []
    for address, size in found:
        start, end = address + 3 & ~3, address + size & ~3
        if start < end:
            offset = image.offset_of(start, end - start, "code")
            if offset & 3 or (ranges and start < ranges[-1][1]):
                raise MalformedError(f"the code at {start:#x} is misaligned or overlaps other code")
            ranges.append((start, end, offset))
    return ranges
