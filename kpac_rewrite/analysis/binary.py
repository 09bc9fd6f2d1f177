"""Everything that is read from an input before any decision is made."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..arrays import Bools
from ..elf.dynamic import Dynamic
from ..elf.image import Image
from ..elf.symbols import Symbols
from ..unwind import program
from ..unwind.tables import read_tables
from .code import Code
from .marks import MarkFinder


class Binary:
    def __init__(self, image: Image, code: Code) -> None:
        self.image = image
        self.code = code
        self.dynamic = Dynamic(image)
        self.symbols = Symbols(image, self.dynamic)
        self.tables = read_tables(image)
        self.marks = MarkFinder(image)

    @property
    def has_entry(self) -> bool:
        entry = self.image.header.e_entry
        return entry > 0 and self.image.load_at(entry) is not None

    @property
    def is_program(self) -> bool:
        return self.has_entry and self.dynamic.is_program

    @cached_property
    def _traits(self) -> Bools:
        known = {body: program.traits(body) for body in set(self.tables.instructions)}
        rows = [known[body] for body in self.tables.instructions]
        return np.array(rows, dtype=bool).reshape(-1, len(program.Traits._fields))

    def fdes_that_are(self, trait: str) -> Bools:
        """One field of ``program.Traits``, for each FDE."""
        return self._traits[:, program.Traits._fields.index(trait)]
