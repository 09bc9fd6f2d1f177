"""Which bytes of a file are in use: where its image ends, and the padding after its segments."""

from __future__ import annotations

import struct

import numpy as np

from ..errors import KpacError
from .image import (
    EHDR,
    MAX_SIZE,
    PHDR,
    PT_NULL,
    SHDR,
    SHT_STRTAB,
    Image,
    Section,
    Segment,
)

PAGE = 1 << 16
"""The largest page size of an arm64 kernel."""

_WORD = (1 << 64) - 1  # A header with no bytes in the file can hold any offset.
_ZIP_END = struct.Struct("<4s8xIIH")


def is_zero(data: memoryview) -> bool:
    return not np.frombuffer(data, np.uint8).any()


def section_table(image: Image) -> range:
    start = image.header.e_shoff if image.sections else 0
    return range(start, start + len(image.sections) * SHDR.size)


def _extents(image: Image) -> list[range]:
    """All that headers point at, but for the section table and its names."""
    header = image.header
    sized = [(0, EHDR.size), (header.e_phoff, header.e_phnum * PHDR.size)]
    sized += [(s.p_offset, s.p_filesz) for s in image.segments if s.p_type != PT_NULL]
    sized += [
        (section.sh_offset, section.file_size)
        for index, section in enumerate(image.sections)
        if index != image.shstrndx
    ]
    return [range(start, start + size) for start, size in sized if size]


def split_file(image: Image) -> tuple[int, memoryview]:
    """How many bytes to keep in place, and the appended data that goes back to the end."""
    kept = max(extent.stop for extent in _extents(image))
    end, rewritten = kept, list[range]()
    if image.sections:
        names = image.sections[image.shstrndx]
        rewritten = [range(names.sh_offset, names.sh_offset + names.sh_size), section_table(image)]
    for part in sorted(rewritten, key=lambda part: part.start):
        if not is_zero(image.data[end : part.start]):
            kept = part.start
        end = max(end, part.stop)
    trailer = image.data[end:]
    if not image.sections and _ends_in_section_table(trailer):
        return len(image.data), trailer[:0]
    if not is_zero(trailer) and not _is_zip(trailer):
        raise KpacError(
            f"{len(trailer)} bytes of unknown data follow the ELF image, and their reader may "
            "not find them in a longer file",
            "harden the file before that data is appended",
        )
    return kept, trailer


def _ends_in_section_table(data: memoryview) -> bool:
    """Some tools drop the section headers by clearing e_shoff, and leave the bytes."""
    if len(data) < 2 * SHDR.size:
        return False
    last = Section(*SHDR.unpack(data[-SHDR.size :]))
    return last.sh_type == SHT_STRTAB and not last.sh_addr and last.sh_addralign <= 1


def _is_zip(data: memoryview) -> bool:
    """A ZIP archive that counts offsets from its own start, and so can lie anywhere."""
    start = max(len(data) - _ZIP_END.size - 0xFFFF, 0)
    at = bytes(data[start:]).rfind(b"PK\5\6")
    if at < 0 or start + at + _ZIP_END.size > len(data):
        return False
    _, size, offset, comment = _ZIP_END.unpack_from(data, start + at)
    return bool(offset + size == start + at == len(data) - _ZIP_END.size - comment)


def gap_after(image: Image, load: Segment) -> range:
    """The addresses after a segment that share no page with the next, with any page size."""
    address = load.p_vaddr + load.p_filesz
    later = [other.p_vaddr for other in image.loads if other.p_vaddr > load.p_vaddr]
    if load.p_memsz != load.p_filesz or not later:
        return range(address, address)
    return range(address, max(later[0] // PAGE * PAGE, address))


def padding_after(image: Image, load: Segment) -> range:
    """The part of the gap for which the file has unused bytes."""
    offset, gap = load.p_offset + load.p_filesz, gap_after(image, load)
    extents = _extents(image)
    stops = [e.start for e in (*extents, section_table(image)) if e.stop > offset]
    if not gap or all(e.stop <= offset for e in extents):
        return gap[:0]
    size = max(min(min(stops) - offset, len(gap)), 0)
    return gap[: size if is_zero(image.data[offset : offset + size]) else 0]


def can_cut(image: Image, cut: int) -> bool:
    """Whether the file can be cut at this offset, and the rest moved on by whole PAGEs."""
    return (
        not any(extent.start < cut < extent.stop for extent in _extents(image))
        and not any(s.sh_offset < cut < s.sh_offset + s.file_size for s in image.sections)
        and not section_table(image).start < cut < section_table(image).stop
        and all(s.p_align <= PAGE for s in image.segments if s.p_offset >= cut)
    )


def can_pad(image: Image, load: Segment) -> bool:
    cut = load.p_offset + load.p_filesz
    return (
        len(image.data) + PAGE <= MAX_SIZE
        and 0 < len(gap_after(image, load)) <= PAGE
        and image.header.e_phoff < cut
        and any(extent.start >= cut for extent in _extents(image))
        and can_cut(image, cut)
    )


def padded(image: Image, load: Segment) -> Image:
    """The same program with a PAGE of padding after a segment.

    lld leaves a gap in the addresses after the code, but no bytes in the file to fill it with.
    """
    cut = load.p_offset + load.p_filesz
    return Image(spliced(image, range(cut, cut), bytes(PAGE)))


def without(image: Image, offsets: range) -> memoryview:
    """The file with some unused bytes taken out, unless that would move a segment."""
    if any(s.p_filesz and s.p_offset + s.p_filesz > offsets.start for s in image.segments):
        return image.data
    return spliced(image, offsets, b"", empty_stays=True)


def spliced(image: Image, old: range, new: bytes, empty_stays: bool = False) -> memoryview:
    """The file with a range of offsets replaced. Only the later offsets in its headers change.

    With `empty_stays`, those of parts with no bytes in the file, such as .bss, do not.
    """

    def moved(offset: int) -> int:
        return offset + len(new) - len(old) & _WORD if offset >= old.stop else offset

    parts = (image.data[: old.start], new, image.data[old.stop :])
    data = np.concatenate([np.frombuffer(part, np.uint8) for part in parts]).data
    header = image.header._replace(e_phoff=moved(image.header.e_phoff))
    header = header._replace(e_shoff=moved(header.e_shoff)) if image.sections else header
    EHDR.pack_into(data, 0, *header)
    for index, segment in enumerate(image.segments):
        if segment.p_type != PT_NULL and (segment.p_filesz or not empty_stays):
            fields = segment._replace(p_offset=moved(segment.p_offset))
            PHDR.pack_into(data, header.e_phoff + index * PHDR.size, *fields)
    for index, section in enumerate(image.sections):
        if section.file_size or not empty_stays:
            shifted = section._replace(sh_offset=moved(section.sh_offset))
            SHDR.pack_into(data, header.e_shoff + index * SHDR.size, *shifted)
    return data
