"""RPM's database in SQLite. It holds each package's header, with further tags from installing it.

Among those are the header's digests, which are renewed, and its signatures. rpm would pass over a
package whose signature fails, so they are set aside under tags that it does not know. They come
back if the header ever has its old digest again, as after `restore`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ...errors import MalformedError, UnsupportedError
from ..budget import Budget
from ..container import read_small
from ..formats.rpm_files import HEADER_DIGESTS, SHA1, Files
from ..formats.rpm_header import Header, joined, parted
from ..views import Bytes, View, digest
from .lines import Line, Manager

if TYPE_CHECKING:
    import sqlite3

_SQLITE = "rpmdb.sqlite"
_JOURNAL_MODE = slice(18, 20)  # A database in memory cannot have the write-ahead log that it names.
# Of the header and the payload, of the header, and of single files.
_SIGNATURES = (259, 262, 263, 267, 268, 278, 276, 277, 5090, 5091)
_ASIDE = 0x6B700000
_REINSTALL = "harden the packages before they are installed"


def lines(listing: str, text: View) -> list[Line]:
    with _opened(listing, text) as database:
        return [line for _, header, _ in _packages(database) for line in _lines(_files(header))]


def renewed(listing: str, text: View, contents: Mapping[Line, View]) -> View:
    with _opened(listing, text) as database:
        for number, header, more in list(_packages(database)):
            files = _files(header)
            new = {index: contents[n] for index, n in enumerate(_lines(files)) if n in contents}
            if not new or not _is_sealed(header, more):
                continue
            files.renew(new)
            _reseal(header, more)
            database.execute(
                "UPDATE Packages SET blob=? WHERE hnum=?", (joined(header, more), number)
            )
            for sha1 in more.strings(SHA1):
                database.execute("UPDATE Sha1header SET key=? WHERE hnum=?", (sha1, number))
        database.commit()
        data = bytearray(database.serialize())
    data[_JOURNAL_MODE] = text.read(0, _JOURNAL_MODE.stop)[_JOURNAL_MODE]
    return Bytes(data)


@contextmanager
def _opened(listing: str, text: View) -> Iterator[sqlite3.Connection]:
    import sqlite3

    if not listing.endswith(_SQLITE):
        cause = "in use" if listing.endswith("-wal") else "not in SQLite"
        raise UnsupportedError(f"RPM's database is {cause}", _REINSTALL)
    data = bytearray(read_small(text, listing, 1 << 30))
    data[_JOURNAL_MODE] = b"\1\1"
    try:
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(data)
            database.execute("PRAGMA secure_delete=ON")  # Builds of SQLite differ in their default.
            yield database
    except sqlite3.Error as error:
        raise MalformedError(
            f"RPM's database is damaged ({error})", "run `rpm --rebuilddb`"
        ) from None


def _packages(database: sqlite3.Connection) -> Iterator[tuple[int, Header, Header]]:
    """Keys that rpm has imported have no region, and no files."""
    for number, blob in database.execute("SELECT hnum, CAST(blob AS BLOB) FROM Packages"):
        if parts := parted(blob or b""):
            yield number, *parts


def _files(header: Header) -> Files:
    return Files(header, Budget(0, None))


def _lines(files: Files) -> list[Line]:
    pairs = zip(files.digests, files.names, strict=True)
    return [Line(checksum, name, files.algorithm) for checksum, name in pairs]


def _is_sealed(header: Header, more: Header) -> bool:
    stated = ((more.strings(tag), name) for tag, name in HEADER_DIGESTS.items())
    return all(each in ([], [digest(name, Bytes(header.original))]) for each, name in stated)


def _reseal(header: Header, more: Header) -> None:
    new = Bytes(header.pack())
    for tag, name in HEADER_DIGESTS.items():
        more.set_strings(tag, [digest(name, new)])
    if any(tag in more for tag in _SIGNATURES):
        more.add_string(_ASIDE, digest("sha256", Bytes(header.original)))
        more.move({tag: _ASIDE + tag for tag in _SIGNATURES})
    elif more.strings(_ASIDE) == [digest("sha256", new)]:
        more.remove([_ASIDE])
        more.move({_ASIDE + tag: tag for tag in _SIGNATURES})


RPM = Manager(
    re.compile(
        r"(.*/|)(?:var/lib|usr/lib/sysimage|usr/share)/rpm/(?:rpmdb\.sqlite(?:-wal)?|Packages(?:\.db)?)",
        re.DOTALL,
    ),
    lines,
    renewed,
)
