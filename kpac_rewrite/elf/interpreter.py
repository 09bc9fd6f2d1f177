"""Keeps a dynamic loader loadable by Linux before 6.7, once a segment lies above its .bss.

For the file that PT_INTERP names, those kernels map each segment's bytes, and then see to .bss only
once, after the highest of them: they clear the rest of that page, and map zeroes from there on.
With a new segment on top, the real .bss gets neither, and clearing a read-only page is fatal.

    original    | code | data | .bss |
    hardened    | code | data | .bss in the file, zeroes | new segment, zeroes |
                                                         ^ 64 KiB boundaries   ^

So the file itself holds .bss, and the new segment ends where there is nothing left to clear. The
zeroes after .bss matter too: glibc's loader allocates from the rest of that page, and takes it
for cleared.
"""

from __future__ import annotations

from ..errors import KpacError
from .dynamic import DT_NEEDED, Dynamic
from .image import ET_DYN, PF_X, PHDR, PT_INTERP, Image, Segment, align_up
from .space import PAGE, can_cut, spliced

MAX_BSS = 1 << 20
"""No loader comes near this, and a static PIE program beyond it should not grow by its .bss."""


def may_be_interpreter(image: Image, last: Segment) -> bool:
    """It starts by itself, at any address. Static PIE programs too, as gcompat's loader is one.

    `last` is the original's highest segment.
    """
    header = image.header
    return (
        header.e_type == ET_DYN
        and header.e_entry != 0
        and not image.segments_of(PT_INTERP)
        and DT_NEEDED not in Dynamic(image).tags
        and last.p_filesz > 0
        and last.p_memsz - last.p_filesz <= MAX_BSS
    )


def with_bss_in_file(image: Image, last: Segment) -> tuple[Image, range]:
    """The same program, and the addresses of the zeroes that now follow its .bss."""
    if last.p_memsz == last.p_filesz:
        return image, range(0)
    cut, end = last.p_offset + last.p_filesz, last.p_vaddr + last.p_memsz
    zeroes = range(end, align_up(end + 1, PAGE))  # Never empty: its section holds .bss in the file.
    size = zeroes.stop - last.p_vaddr
    code_follows = any(load.p_offset >= cut and load.p_flags & PF_X for load in image.loads)
    if code_follows or not can_cut(image, cut):
        raise KpacError(
            "it may be a dynamic loader, and the file has no place for its .bss after its data",
            "link it with the data last, or leave it out with --exclude",
        )
    filler = bytes(align_up(size - last.p_filesz, PAGE))
    return _grown(image, last, size, filler), zeroes


def for_old_kernels(image: Image) -> memoryview:
    """Both changes, for a file that already has a segment of ours on top."""
    if len(image.loads) < 2 or not may_be_interpreter(image, image.loads[-2]):
        return image.data
    image, _ = with_bss_in_file(image, image.loads[-2])
    top = image.loads[-1]
    zeroes = -(top.p_vaddr + top.p_filesz) % PAGE
    return _grown(image, top, top.p_filesz + zeroes, bytes(align_up(zeroes, 64))).data


def _grown(image: Image, load: Segment, size: int, filler: bytes) -> Image:
    cut = load.p_offset + load.p_filesz
    data = spliced(image, range(cut, cut), filler, empty_stays=True)
    at = Image(data).header.e_phoff + image.segments.index(load) * PHDR.size
    PHDR.pack_into(data, at, *load._replace(p_filesz=size, p_memsz=size))
    return Image(data)
