"""Which lines of the installed databases are about which files.

A line is found by its checksum and not by its path, which a merged /usr or a diversion makes
wrong. So only a checksum that was right is renewed.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from ...errors import KpacError
from ...names import printable
from ..container import Listing
from ..views import View, digest
from .apk import APK
from .dpkg import DPKG
from .lines import Line, Manager
from .rpm import RPM

Links = tuple[str, ...]
_SUFFIXES = (".md5sums", "/installed", "/rpmdb.sqlite", "-wal", "/Packages", "/Packages.db")


def is_listing(name: str) -> bool:
    return name.endswith(_SUFFIXES) and any(m.listing.fullmatch(name) for m in (DPKG, APK, RPM))


def root_of(listing: str) -> str:
    return _manager(listing)[1]


def renewed(listing: str, text: View, contents: Mapping[Line, View]) -> View:
    return _manager(listing)[0].renewed(listing, text, contents)


def _manager(listing: str) -> tuple[Manager, str]:
    return next((m, at[1]) for m in (DPKG, APK, RPM) if (at := m.listing.fullmatch(listing)))


class Database:
    """Where the listings name some files. `contents` gives a file by its name, if there is one."""

    def __init__(
        self,
        listings: Collection[str],
        files: Mapping[Links, View],
        contents: Callable[[str], View | None],
    ) -> None:
        """`files` are those that may change."""
        self._lines: dict[Links, list[tuple[str, Line]]] = defaultdict(list)
        self._files, self._contents = files, contents
        self._owners = functools.cache(self._by_checksum)
        self.warnings: list[str] = []
        """Due if any file changes."""
        for listing in listings if files else ():
            try:
                self._read(listing)
            except KpacError as error:
                self.warnings.append(f"{printable(listing)} keeps its old checksums: {error}")

    def lines_of(self, names: Links) -> list[tuple[str, Line]]:
        """Each with its listing."""
        return self._lines.get(names, [])

    def _read(self, listing: str) -> None:
        (manager, root), text = _manager(listing), self._contents(listing)
        log = self._contents(f"{listing}-wal")  # It may hold a later state of the database.
        if not text or not text.size or (log and log.size):
            return
        for line in manager.lines(listing, text):
            if not (owners := self._owners(line.algorithm).get(line.checksum[:32])):
                continue
            paths = dict.fromkeys((line.path, line.path.rstrip()))
            places = [root + usr + path for path in paths for usr in ("", "usr/")]
            below = [
                n
                for whole, n in owners
                if whole.startswith(line.checksum) and n[0].startswith(root)
            ]
            named = [names for names in below if not set(places).isdisjoint(names)]
            # A copy there that stays as it is keeps its line. Otherwise the file was diverted.
            others = filter(None, map(self._contents, () if named else places))
            if not named and line.checksum not in map(line.checksum_of, others):
                named = below
            for names in named[:1]:
                self._lines[names].append((listing, line))

    def _by_checksum(self, algorithm: str) -> dict[str, list[tuple[str, Links]]]:
        """By as many digits as the shortest has."""
        owners = defaultdict(list)
        for names, contents in self._files.items():
            with suppress(OSError, KpacError):  # Its own job will say why not.
                checksum = digest(algorithm, contents)
                owners[checksum[:32]].append((checksum, names))
        return owners


def renew_in(container: Listing) -> list[str]:
    """For a container whose members have their new contents. Return the warnings."""
    listings = {n: each for each in container.members for n in each.names[:1] if is_listing(n)}
    if not listings:
        return []
    contents = {name: each.contents for each in container.members for name in each.names}
    changed = {each: each.new for each in container.members if each.new is not None}
    database = Database(listings, {each.names: each.contents for each in changed}, contents.get)
    pending: dict[str, dict[Line, View]] = defaultdict(dict)
    for member, new in changed.items():
        for name, line in database.lines_of(member.names):
            pending[name][line] = new
    for name, renewals in pending.items():
        container.check(listings[name])
        listings[name].new = renewed(name, listings[name].contents, renewals)
    return database.warnings
