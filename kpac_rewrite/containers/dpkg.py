"""The checksums that dpkg keeps of installed files, so that `dpkg --verify` passes hardened ones.

A line is found by its checksum and not by its path, which a merged /usr or a diversion makes
wrong. So only a checksum that was right is renewed.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from .container import Listing, read_small
from .views import Bytes, View, digest

_LISTING = re.compile(r"(.*/|)var/lib/dpkg/(?:info|status\.d)/[^/]+\.md5sums", re.DOTALL)
_LINE = re.compile(rb"(?m)^([0-9a-f]{32})  (?:\./)?(.+)$")
_DIGITS = 32


def is_listing(name: str) -> bool:
    return name.endswith(".md5sums") and bool(_LISTING.fullmatch(name))


def md5(contents: View) -> bytes:
    return digest("md5", contents).encode()


class Database:
    """Where the listings name some files. `contents` gives a file by its name, if there is one."""

    def __init__(
        self,
        listings: Collection[str],
        files: Mapping[tuple[str, ...], bytes],
        contents: Callable[[str], View | None],
    ) -> None:
        """`files` has the checksum of each file that may change, by its hard links."""
        self._lines: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(dict)
        owners = defaultdict(list)
        for names, checksum in files.items():
            owners[checksum].append(names)
        for listing in listings:
            root, text = listing.rpartition("var/lib/dpkg/")[0], contents(listing)
            for line in _LINE.finditer(read_small(text, listing) if text else b""):
                if line[1] not in owners:
                    continue
                path = line[2].decode("utf-8", "surrogateescape")
                places = (root + path, f"{root}usr/{path}")
                below = [names for names in owners[line[1]] if names[0].startswith(root)]
                named = [names for names in below if not set(places).isdisjoint(names)]
                # A copy there that stays as it is keeps its line. Otherwise the file was diverted.
                if not named and not any(md5(v) == line[1] for v in map(contents, places) if v):
                    named = below
                for names in named[:1]:
                    self._lines[names].setdefault(listing, []).append(line.start())

    def listings_of(self, names: tuple[str, ...]) -> Collection[str]:
        return self._lines.get(names, ())

    def renewed(self, listing: str, text: View, names: tuple[str, ...], new: View) -> View:
        """The listing's `text` with the checksum of one file's `new` contents."""
        changed, checksum = bytearray(text.read_all()), md5(new)
        for offset in self._lines[names][listing]:
            changed[offset : offset + _DIGITS] = checksum
        return Bytes(changed)


def renew_in(container: Listing) -> None:
    """For a container whose members have their new contents."""
    listings = {n: each for each in container.members for n in each.names[:1] if is_listing(n)}
    if not listings:
        return
    contents = {name: each.contents for each in container.members for name in each.names}
    changed = {each: each.new for each in container.members if each.new is not None}
    checksums = {each.names: md5(each.contents) for each in changed}
    database = Database(listings, checksums, contents.get)
    for member, new in changed.items():
        for name in database.listings_of(member.names):
            listing = listings[name]
            if listing.new is None:
                container.check(listing)
            listing.new = database.renewed(name, listing.new or listing.contents, member.names, new)
