"""A listing is a file of a database. It has a line for each installed file, whatever its format."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..views import View, digest


class Line(NamedTuple):
    """What a line says. Its place in the listing would not outlast an upgrade."""

    checksum: str
    """In hexadecimal. It may be only the start of the hash."""
    path: str
    algorithm: str

    def checksum_of(self, contents: View) -> str:
        return digest(self.algorithm, contents)[: len(self.checksum)]


class Manager(NamedTuple):
    """Both functions take a listing's name and contents, and raise KpacError if it is unusable."""

    listing: re.Pattern[str]
    """Matches its listings' names. The first group is the root of the installed system."""
    lines: Callable[[str, View], list[Line]]
    renewed: Callable[[str, View, Mapping[Line, View]], View]
    """With these lines brought up to date for these contents."""
