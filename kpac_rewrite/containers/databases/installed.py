"""The package databases in a directory tree: keep their managers out, and renew their checksums.

A file and its line in a listing cannot change in one step. So before a file is replaced, its new
checksum goes into a journal beside the listing. Settling a journal renews each line whose file does
have that checksum, and writes the listing once. A run settles when it ends, in whatever way, and
the next run settles what a kill has left.
"""

from __future__ import annotations

import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from ... import outputs
from ...errors import KpacError
from ..container import read_small
from ..scan import Node, plain_file
from ..tree_writer import TreeWriter
from ..views import View
from . import matching
from .lines import Line

_JOURNAL = re.compile(r"(.*/)\.([^/]+)\.kpac", re.DOTALL)
_LOCKS = {
    "var/lib/dpkg": ("dpkg or apt", "lock-frontend", "lock"),
    "lib/apk/db": ("apk", "lock"),
    "var/lib/rpm": ("rpm", ".rpm.lock"),
    "usr/lib/sysimage/rpm": ("rpm", ".rpm.lock"),
}


class Installed:
    """The systems that are installed in `source`, as they are written to `target`."""

    def __init__(self, source: str, target: str, writer: TreeWriter, stack: ExitStack) -> None:
        self._source, self._target, self._writer, self._stack = source, target, writer, stack
        self._listings: dict[str, Node] = {}
        self._unsettled: set[str] = set()
        self.warnings: list[str] = []

    def see(self, node: Node) -> None:
        """Take note of each node of the scan."""
        name = node.names[0]
        if stat.S_ISDIR(node.mode):
            for place in (each for each in _LOCKS if f"/{name}".endswith(f"/{each}")):
                self._lock(os.path.join(self._source, name), *_LOCKS[place])
        elif stat.S_ISREG(node.mode) and matching.is_listing(name):
            self._listings[name] = node
        elif (journal := _JOURNAL.fullmatch(name)) and matching.is_listing(journal[1] + journal[2]):
            self._unsettled.add(journal[1] + journal[2])

    def read(self, wanted: Iterable[Node]) -> None:
        """Find the lines of the files that may change."""
        if self._source == self._target:
            self.settle()
        contents = partial(plain_file, self._source)
        files = ((node.names, contents(node.names[0])) for node in wanted if self._listings)
        readable = {names: view for names, view in files if view}
        self._database = matching.Database(self._listings, readable, contents)

    def announce(self, node: Node, new: View) -> None:
        """Call this before a file gets `new` contents. Raises OSError."""
        self.warnings = self._database.warnings
        for listing, line in self._database.lines_of(node.names):
            self._unsettled.add(listing)
            # A line end comes first, since a full disk may have cut the last record short.
            name = node.names[0].removeprefix(matching.root_of(listing))
            record = "\n" + json.dumps([*line, name, line.checksum_of(new)])
            self._writer.append(_journal(listing), record.encode())

    def settle(self) -> None:
        for listing in sorted(self._unsettled):
            self._unsettled.remove(listing)
            if plain_file(self._target, _journal(listing)) and self._renew(listing):
                self._writer.discard(_journal(listing))

    def _renew(self, listing: str) -> bool:
        """Return whether the journal has served."""
        contents = dict(self._done(listing))
        if not contents or listing not in self._listings:
            return True
        stamp = outputs.Stamp.of(os.lstat(os.path.join(self._source, listing)))
        if (old := plain_file(self._source, listing)) is None:
            return False
        new = matching.renewed(listing, old, contents)
        node = replace(self._listings[listing], stamp=stamp)
        return new.read_all() == old.read_all() or self._writer.store(node, new, [])

    def _done(self, listing: str) -> Iterator[tuple[Line, View]]:
        """The lines in a journal whose files were replaced, with those files."""
        journal = plain_file(self._target, _journal(listing))
        for record in read_small(journal, listing).splitlines() if journal else ():
            with suppress(ValueError, TypeError, OSError, KpacError):
                *said, name, new = map(str, json.loads(record))
                line, file = Line(*said), plain_file(self._target, matching.root_of(listing) + name)
                if file and line.checksum_of(file) == new:
                    yield line, file

    def _lock(self, directory: str, manager: str, *locks: str) -> None:
        """As dpkg's frontend.txt has it. Waiting could be for the apt that started this run."""
        for name in locks[-1:] if "DPKG_FRONTEND_LOCKED" in os.environ else locks:
            path = os.path.join(directory, name)
            if not self._stack.enter_context(outputs.keeping_out(path, manager == "apk")):
                raise KpacError(f"in use: {manager} holds this lock", "let that end first", path)


def _journal(listing: str) -> str:
    """dpkg passes over names that start with a dot."""
    directory, name = os.path.split(listing)
    return f"{directory}/.{name}.kpac"
