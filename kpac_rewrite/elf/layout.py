"""Where the new segment goes, and how the program header table makes room for it.

The segment lies in the padding after the code if it fits there, and otherwise above .bss:

    | headers, code, old tables | padding        | data | .bss | new segment |
      first PT_LOAD               or new segment
                                  or annex

The first PT_LOAD never grows over its padding, because elfutils lines a file up with its separate
debug file by where that segment ends. If the padding is needed beside a segment above .bss, a
second new PT_LOAD, the annex, maps it.

For the table, in order of preference: a spare entry; growing it over what only headers point to;
moving it. strip and patchelf keep the first two working, but not the last.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from . import image as elf
from . import notes
from .image import PHDR, Image, align_up
from .interpreter import may_be_interpreter, with_bss_in_file
from .space import PAGE, is_zero, padding_after, section_table, split_file

_ALIGNMENT = 16
_MAX_MOVED = 1 << 20
_MAX_FILLER = 1 << 20
_MOVABLE_SECTIONS = (elf.SHT_HASH, elf.SHT_GNU_HASH, elf.SHT_DYNSYM)


@dataclass(frozen=True)
class Layout:
    image: Image
    """What the output starts from: the original, or a copy with zeroes put in."""
    kept: int
    """Its bytes up to here keep their offsets."""
    trailer: memoryview
    offset: int
    address: int
    """Of the new segment."""
    dropped: tuple[int, ...]
    """The program headers that give up their place."""
    table_size: int
    displaced: range = range(0)
    """The file offsets that move to the new segment, because the table grows over them."""
    table_moves: bool = False
    table_address: int | None = None
    """For a table that moves to the annex, not to the new segment."""
    annex: range = range(0)
    """The addresses that the annex may take."""
    stop: int = elf.MAX_ADDRESS
    """The new segment must end by this address."""
    ends_on_page: bool = False
    after_bss: range = range(0)
    """The addresses of zeroes that the data segment has gained. interpreter.py explains both."""

    @property
    def reserved(self) -> int:
        """An upper bound on what the layout itself puts into the new segment."""
        return len(self.displaced) + self.table_size + 128


def layout_in_padding(image: Image, new_headers: int) -> Layout | None:
    """The new segment right after the first, whose last page and permissions it shares."""
    first, padding = image.loads[0], _first_padding(image)
    shift = first.p_vaddr - first.p_offset
    if not padding or first.p_flags != elf.PF_R | elf.PF_X or shift % PAGE:
        return None
    layout = _with_table(image, new_headers)
    return replace(layout, offset=padding.start - shift, address=padding.start, stop=padding.stop)


def layout_on_top(image: Image, new_headers: int, with_annex: bool = False) -> Layout:
    """The new segment above all others."""
    if not may_be_interpreter(image, image.loads[-1]):
        return _on_top(image, new_headers, with_annex)
    image, zeroes = with_bss_in_file(image, image.loads[-1])
    return replace(_on_top(image, new_headers, with_annex), ends_on_page=True, after_bss=zeroes)


def _on_top(image: Image, new_headers: int, with_annex: bool) -> Layout:
    layout, padding = _with_table(image, new_headers + with_annex), _first_padding(image)
    layout = replace(layout, annex=padding if with_annex else range(0))
    if not layout.table_moves:
        return layout

    # A moved table should lie as the first segment does. Code that starts from __ehdr_start
    # counts on that, and so do qemu-user and Linux before 5.18 for AT_PHDR.
    size = layout.table_size + (0 if with_annex else PHDR.size)
    if size <= len(padding):
        return replace(layout, table_size=size, table_address=padding.start, annex=padding)
    shift = image.loads[0].p_vaddr - image.loads[0].p_offset
    filler = _top(image) - shift - layout.offset
    if shift % PAGE == 0 and filler <= max(_MAX_FILLER, layout.kept // 20):
        offset = layout.offset + max(filler, 0)
        return replace(layout, offset=offset, address=offset + shift)
    return layout


def _first_padding(image: Image) -> range:
    padding = padding_after(image, image.loads[0])
    return range(align_up(padding.start, _ALIGNMENT), padding.stop)


def _top(image: Image) -> int:
    return align_up(image.loads[-1].p_vaddr + image.loads[-1].p_memsz, PAGE)


def _with_table(image: Image, new_headers: int) -> Layout:
    """Room for so many more program headers, and the new segment at the end of the file."""
    kept, trailer = split_file(image)
    offset = align_up(kept, _ALIGNMENT)
    dropped = tuple(_spare_headers(image)[:new_headers])
    size = (len(image.segments) - len(dropped) + new_headers) * PHDR.size
    layout = Layout(image, kept, trailer, offset, _top(image) + offset % PAGE, dropped, size)
    if len(dropped) == new_headers:
        return layout
    if (displaced := _in_the_way(image, size)) is not None:
        return replace(layout, displaced=displaced)
    return replace(layout, table_moves=True)


def _spare_headers(image: Image) -> list[int]:
    properties = {(s.p_offset, s.p_filesz) for s in image.segments_of(elf.PT_GNU_PROPERTY)}
    return [
        index
        for index, segment in enumerate(image.segments)
        if segment.p_type == elf.PT_NULL
        or (segment.p_type == elf.PT_NOTE and (segment.p_offset, segment.p_filesz) in properties)
    ]


def _in_the_way(image: Image, table_size: int) -> range | None:
    """What must move for the table to grow in place, or None if that cannot move."""
    start = image.header.e_phoff + len(image.segments) * PHDR.size
    needed = image.header.e_phoff + table_size
    first = image.loads[0]
    if not first.p_offset <= image.header.e_phoff < needed <= first.p_offset + first.p_filesz:
        return None
    described = []
    for segment in image.segments:
        if segment.p_type in (elf.PT_INTERP, elf.PT_NOTE, elf.PT_GNU_PROPERTY):
            movable = segment.p_type == elf.PT_INTERP or notes.can_move(image, segment)
            described.append(
                (range(segment.p_offset, segment.p_offset + segment.p_filesz), movable)
            )
    pieces = list(described)
    for section in image.sections:
        part = range(section.sh_offset, section.sh_offset + section.file_size)
        inside = any(whole.start <= part.start < part.stop <= whole.stop for whole, _ in described)
        pieces.append((part, inside or section.sh_type in _MOVABLE_SECTIONS))

    moved, reached, old_table = range(0), start, section_table(image)
    for part, movable in sorted(pieces, key=lambda piece: piece[0].start):
        if not part or part.stop <= start or part.start >= max(needed, moved.stop):
            continue
        if not movable or part.start < start or not _is_gap(image, reached, part.start, old_table):
            return None
        moved = range(moved.start if moved else part.start, max(moved.stop, part.stop))
        reached = moved.stop
    fits = (
        len(moved) <= max(_MAX_MOVED, len(image.data) // 50)
        and moved.stop <= first.p_offset + first.p_filesz
    )
    return moved if fits and _is_gap(image, reached, needed, old_table) else None


def _is_gap(image: Image, start: int, stop: int, old_table: range) -> bool:
    if start >= stop or (start in old_table and stop - 1 in old_table):
        return True
    # Without section headers, zeroes beyond alignment could be the start of a table.
    return is_zero(image.data[start:stop]) and (bool(image.sections) or stop - start < 8)
