"""The section headers of the output, and the symbols that must follow them."""

from __future__ import annotations

import numpy as np

from .dynamic import records
from .image import SHDR, SHN_ABS, SHN_LORESERVE, SHN_XINDEX, SHT_RELA, Header, Image, Section
from .symbols import SYM, symbol_sections

SHF_INFO_LINK = 0x40
_MAX_MOVED = 64
_NULL, _FIRST, _IN_PLACE, _LAST, _DROPPED = range(5)


class SectionTable:
    def __init__(self, image: Image) -> None:
        self._image = image
        self.headers = list(image.sections)
        self.names_index = image.shstrndx if image.sections else 0
        self.names = bytes(image.contents(self.headers[self.names_index])) if self.headers else b""
        self._rank = {0: _NULL}
        """Of the sections that change their place in the table."""

    def put(self, name: bytes, header: Section) -> None:
        """Replace the section of that name, or add one."""
        if (index := self._image.section_index(name)) is not None:
            self.headers[index] = header._replace(sh_name=self.headers[index].sh_name)
        else:
            self.headers.append(header._replace(sh_name=len(self.names)))
            self.names += name + b"\0"

    def move_from_front(self, index: int, offset: int, address: int) -> None:
        """Such a section also goes to the end of the table.

        patchelf 0.14 takes the first headers for the first sections in the file, and would write
        its own program header over the ones that really are.
        """
        self.headers[index] = self.headers[index]._replace(sh_offset=offset, sh_addr=address)
        self._rank[index] = _LAST

    def move_to_front(self, index: int, offset: int, address: int) -> None:
        self.move_from_front(index, offset, address)
        self._rank[index] = _FIRST

    def drop(self, index: int) -> None:
        self._rank[index] = _DROPPED

    def finish(self, out: memoryview) -> None:
        """Settle the order, and correct the symbol tables at their old offsets in ``out``."""
        image, count = self._image, len(self.headers)
        order = [index for index in range(count) if self._rank.get(index) != _DROPPED]
        if count < SHN_LORESERVE:
            order.sort(key=lambda index: self._rank.get(index, _IN_PLACE))
        new_index = np.arange(max(count, 1 << 16))
        new_index[:count] = SHN_ABS
        new_index[order] = np.arange(len(order))
        pairs = enumerate(zip(image.sections, self.headers, strict=False))
        moved = [(index, old, new) for index, (old, new) in pairs if old != new][:_MAX_MOVED]

        for table in (image.sections[index] for index in symbol_sections(image)):
            symbols = records(out[table.sh_offset :][: table.sh_size], SYM)
            for index, old, new in moved:  # Keep each symbol inside its section.
                chosen = np.flatnonzero(symbols["st_shndx"] == index)
                inside = symbols["st_value"][chosen] - np.uint64(old.sh_addr)
                room = new.sh_size - np.minimum(symbols["st_size"][chosen], new.sh_size)
                symbols["st_value"][chosen] = new.sh_addr + np.minimum(inside, room)
            symbols["st_shndx"] = new_index[symbols["st_shndx"]]

        def renumbered(header: Section) -> Section:
            link, info = header.sh_link, header.sh_info
            if (header.sh_type == SHT_RELA or header.sh_flags & SHF_INFO_LINK) and info < count:
                info = int(new_index[info])
            link = int(new_index[link]) if link < count else link
            return header._replace(sh_link=link, sh_info=info)

        self.headers = [renumbered(self.headers[index]) for index in order]
        self.names_index = int(new_index[self.names_index])

    def pack(self, header: Header) -> tuple[Header, bytes]:
        """The ELF header with this table's counts, and the table."""
        count, index = len(self.headers), self.names_index
        many = count >= SHN_LORESERVE
        first = self.headers[0]._replace(sh_size=count if many else 0)
        header = header._replace(
            e_shnum=0 if many else count, e_shstrndx=index if index < SHN_LORESERVE else SHN_XINDEX
        )
        return header, b"".join(SHDR.pack(*section) for section in (first, *self.headers[1:]))
