"""The checksums that dpkg keeps of installed files, so that `dpkg --verify` passes hardened ones.

A line is found by its checksum and not by its path, which a merged /usr or a diversion makes
wrong. So only a checksum that was right is renewed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from .container import Listing, read_small
from .formats.entry import normal_name
from .views import Bytes, View, digest

DIRECTORY = "var/lib/dpkg/"
_LINE = re.compile(
    rb"(?<![^\r\n])(\\?)([0-9a-fA-F]{32,})( [ *]?)(.+?)(?=\r{0,2}(?:\n|\Z)|\r\\?[0-9a-fA-F]{32})"
)
"""As md5sum and sha256sum print it: an escape's mark, the checksum, a gap and the name. It may end
in LF, CR or both, and a name may have a CR in it."""

_LISTING = re.compile(rf"(.*/|){DIRECTORY}(?:info|status\.d)/[^/]+\.md5sums", re.DOTALL)


class Line(NamedTuple):
    """What a line says. Its place in the listing would not outlast an upgrade."""

    checksum: str
    path: str

    @classmethod
    def of(cls, match: re.Match[bytes]) -> Line:
        name = match[4]
        if match[1]:  # md5sum starts a line with a backslash when it has escaped the name.
            name = re.sub(rb"\\(.)", lambda m: {b"n": b"\n", b"r": b"\r"}.get(m[1], m[1]), name)
        return cls(match[2].decode().lower(), normal_name(name.decode("utf-8", "surrogateescape")))


def is_listing(name: str) -> bool:
    return name.endswith(".md5sums") and bool(_LISTING.fullmatch(name))


def root_of(listing: str) -> str:
    return listing.rpartition(DIRECTORY)[0]


def md5(contents: View) -> str:
    return digest("md5", contents)


def lines(listing: str, text: View) -> list[Line]:
    return list(map(Line.of, _LINE.finditer(read_small(text, listing))))


def renewed(listing: str, text: View, checksums: Mapping[Line, str]) -> View:
    """A listing's `text` with new checksums on these lines."""

    def renew(match: re.Match[bytes]) -> bytes:
        new = checksums.get(Line.of(match))
        return match[1] + new.encode() + match[3] + match[4] if new else match[0]

    return Bytes(_LINE.sub(renew, read_small(text, listing)))


class Database:
    """Where the listings name some files. `contents` gives a file by its name, if there is one."""

    def __init__(
        self,
        listings: Collection[str],
        files: Mapping[tuple[str, ...], str],
        contents: Callable[[str], View | None],
    ) -> None:
        """`files` has the checksum of each file that may change, by its hard links."""
        self._lines: dict[tuple[str, ...], list[tuple[str, Line]]] = defaultdict(list)
        owners = defaultdict(list)
        for names, checksum in files.items():
            owners[checksum].append(names)
        for listing in listings:
            root, text = root_of(listing), contents(listing)
            for line in lines(listing, text) if text else ():
                if line.checksum not in owners:
                    continue
                paths = dict.fromkeys((line.path, line.path.rstrip()))
                places = [root + usr + path for path in paths for usr in ("", "usr/")]
                below = [names for names in owners[line.checksum] if names[0].startswith(root)]
                named = [names for names in below if not set(places).isdisjoint(names)]
                # A copy there that stays as it is keeps its line. Otherwise the file was diverted.
                if not named and line.checksum not in (md5(v) for v in map(contents, places) if v):
                    named = below
                for names in named[:1]:
                    self._lines[names].append((listing, line))

    def lines_of(self, names: tuple[str, ...]) -> list[tuple[str, Line]]:
        """Each with its listing."""
        return self._lines.get(names, [])


def renew_in(container: Listing) -> None:
    """For a container whose members have their new contents."""
    listings = {n: each for each in container.members for n in each.names[:1] if is_listing(n)}
    if not listings:
        return
    contents = {name: each.contents for each in container.members for name in each.names}
    changed = {each: each.new for each in container.members if each.new is not None}
    checksums = {each.names: md5(each.contents) for each in changed}
    database = Database(listings, checksums, contents.get)
    pending: dict[str, dict[Line, str]] = defaultdict(dict)
    for member, new in changed.items():
        for name, line in database.lines_of(member.names):
            pending[name][line] = md5(new)
    for name, renewals in pending.items():
        container.check(listings[name])
        listings[name].new = renewed(name, listings[name].contents, renewals)
