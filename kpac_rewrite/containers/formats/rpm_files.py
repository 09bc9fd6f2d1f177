"""What an RPM header says of each file, and the payload that has nothing but their numbers.

Tags are named as in rpmtag.h.
"""

from __future__ import annotations

import stat
from collections.abc import Iterator, Mapping

from ...errors import MalformedError, UnsupportedError
from ..budget import Budget
from ..views import Readable, View, digest, read_exactly
from . import cpio
from .entry import Entry, normal_name
from .rpm_header import Header

SHA1 = 269
HEADER_DIGESTS = {SHA1: "sha1", 273: "sha256", 279: "sha3_256"}
BUILD_ROOT = "harden its build root, or the installed tree"
STRIPPED = b"07070X"

_SIZE, _OLDFILENAMES, _FILESIZES, _FILEMODES, _FILEDIGESTS = 1009, 1027, 1028, 1030, 1035
_FILELINKTOS, _FILEFLAGS, _FILEDEVICES, _FILEINODES = 1036, 1037, 1095, 1096
_DIRINDEXES, _BASENAMES, _DIRNAMES = 1116, 1117, 1118
_LONGFILESIZES, _LONGSIZE, _FILEDIGESTALGO = 5008, 5009, 5011
_GHOST = 0x40
_ALGORITHMS = {1: "md5", 2: "sha1", 8: "sha256", 9: "sha384", 10: "sha512", 11: "sha224"}
_ALGORITHMS |= {12: "sha3_256", 14: "sha3_512"}
_STRIPPED_HEADER = 16


def algorithm(header: Header, tag: int, default: str) -> str:
    for number in header.numbers(tag):
        if number not in _ALGORITHMS:
            raise UnsupportedError(f"an RPM package with digest algorithm {number}", BUILD_ROOT)
        return _ALGORITHMS[number]
    return default


def _damaged() -> MalformedError:
    return MalformedError("the package's list of files is damaged")


class Files:
    """Parallel lists. As a `Dialect`, it reads the payload of format 6, or of a very large file."""

    alignment = record = 4

    def __init__(self, header: Header, budget: Budget) -> None:
        self._header = header
        self.algorithm = algorithm(header, _FILEDIGESTALGO, "md5")
        self.digests = header.strings(_FILEDIGESTS)
        self._sizes = header.numbers(_LONGFILESIZES) or header.numbers(_FILESIZES)
        directories, bases = header.strings(_DIRNAMES), header.strings(_BASENAMES)
        indexes, names = header.numbers(_DIRINDEXES), header.strings(_OLDFILENAMES)
        if len(indexes) != len(bases) or any(index >= len(directories) for index in indexes):
            raise _damaged()
        for index, base in zip(indexes, bases, strict=True):
            names.append(directories[index] + base)
            budget.spend_on_member(len(names[-1]))
        self.names = list(map(normal_name, names))
        self._inodes = list(zip(*map(header.numbers, (_FILEDEVICES, _FILEINODES)), strict=False))
        if not len(names) == len(self._sizes) == len(self.digests):
            raise _damaged()

    def renew(self, contents: Mapping[int, View]) -> None:
        """Bring the header up to date for the files at these indexes."""
        sizes, digests, growth = list(self._sizes), list(self.digests), {}
        for index, new in contents.items():
            inode = self._inodes[index] if index < len(self._inodes) else index
            growth[inode] = new.size - sizes[index]  # Hard links count once.
            sizes[index], digests[index] = new.size, digest(self.algorithm, new)
        self._header.set_strings(_FILEDIGESTS, digests)
        for tag in (_FILESIZES, _LONGFILESIZES):
            self._header.set_numbers(tag, sizes)
        for tag in (_SIZE, _LONGSIZE):
            totals = self._header.numbers(tag)
            self._header.set_numbers(tag, [total + sum(growth.values()) for total in totals])

    def entries(self, view: Readable, start: int) -> Iterator[Entry]:
        """A hard link's data comes with its last name. The trailer is that of plain cpio."""
        modes, flags = map(self._header.numbers, (_FILEMODES, _FILEFLAGS))
        targets = self._header.strings(_FILELINKTOS)
        if {len(modes), len(flags), len(targets), len(self._inodes)} != {len(self.names)}:
            raise _damaged()
        is_stored = [
            stat.S_ISREG(mode) and not flag & _GHOST
            for mode, flag in zip(modes, flags, strict=True)
        ]
        last = {inode: index for index, inode in enumerate(self._inodes) if is_stored[index]}
        while (head := view.read(start, _STRIPPED_HEADER)).startswith(STRIPPED):
            digits = head[len(STRIPPED) : -2]
            if (
                not digits
                or digits.strip(b"0123456789abcdefABCDEF")
                or int(digits, 16) >= len(modes)
            ):
                raise _damaged()
            index, data = int(digits, 16), start + _STRIPPED_HEADER
            is_link = stat.S_ISLNK(modes[index])
            size = self._sizes[index] * (is_link or last.get(self._inodes[index]) == index)
            end = data + size + -size % self.alignment
            read_exactly(view, end - 1, 1)
            yield Entry(
                self.names[index],
                start,
                data,
                end,
                size,
                regular=is_stored[index],
                modified=0,
                latest=0,
                symlink_to=targets[index] if is_link else None,
                inode=self._inodes[index],
            )
            start = end
        yield from cpio.NEWC.entries(view, start)

    def checksum(self, contents: View) -> str:
        return ""

    def edit(
        self, header: bytes, contents: View | None, epoch: int | None, modified: int | None = None
    ) -> bytes:
        return header
