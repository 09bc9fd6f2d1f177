"""dpkg's database in a directory tree: keep dpkg out of it, and renew its checksums.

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

from .. import outputs
from ..errors import KpacError
from . import dpkg
from .container import read_small
from .scan import Node
from .tree_writer import TreeWriter
from .views import NamedFile, View

_JOURNAL = re.compile(r"(.*/)\.([^/]+)\.kpac", re.DOTALL)


class Installed:
    """The systems that dpkg has installed in `source`, as they are written to `target`."""

    def __init__(self, source: str, target: str, writer: TreeWriter, stack: ExitStack) -> None:
        self._source, self._target, self._writer, self._stack = source, target, writer, stack
        self._listings: dict[str, Node] = {}
        self._unsettled: set[str] = set()

    def see(self, node: Node) -> None:
        """Take note of each node of the scan."""
        name = node.names[0]
        if stat.S_ISDIR(node.mode) and f"/{name}/".endswith(f"/{dpkg.DIRECTORY}"):
            self._lock(os.path.join(self._source, name))
        elif stat.S_ISREG(node.mode) and dpkg.is_listing(name):
            self._listings[name] = node
        elif (journal := _JOURNAL.fullmatch(name)) and dpkg.is_listing(journal[1] + journal[2]):
            self._unsettled.add(journal[1] + journal[2])

    def read(self, wanted: Iterable[Node]) -> None:
        """Find the lines of the files that may change."""
        if self._source == self._target:
            self.settle()
        checksums = {}
        for node in wanted if self._listings else ():
            if checksum := _checksum(self._source, node.names[0]):  # If not, its job will say why.
                checksums[node.names] = checksum
        listings = self._listings if checksums else ()
        self._database = dpkg.Database(listings, checksums, lambda n: _contents(self._source, n))

    def announce(self, node: Node, new: View) -> None:
        """Call this before a file gets `new` contents. Raises OSError."""
        lines = self._database.lines_of(node.names)
        checksum = dpkg.md5(new) if lines else ""
        for listing, line in lines:
            self._unsettled.add(listing)
            # A line end comes first, since a full disk may have cut the last record short.
            record = "\n" + json.dumps(
                [*line, node.names[0].removeprefix(dpkg.root_of(listing)), checksum]
            )
            self._writer.append(_journal(listing), record.encode())

    def settle(self) -> None:
        for listing in sorted(self._unsettled):
            self._unsettled.remove(listing)
            if _contents(self._target, _journal(listing)) and self._renew(listing):
                self._writer.discard(_journal(listing))

    def _renew(self, listing: str) -> bool:
        """Return whether the journal has served."""
        checksums = dict(self._done(listing))
        if not checksums or listing not in self._listings:
            return True
        stamp = outputs.Stamp.of(os.lstat(os.path.join(self._source, listing)))
        if (old := _contents(self._source, listing)) is None:
            return False
        new = dpkg.renewed(listing, old, checksums)
        node = replace(self._listings[listing], stamp=stamp)
        return new.read_all() == old.read_all() or self._writer.store(node, new, [])

    def _done(self, listing: str) -> Iterator[tuple[dpkg.Line, str]]:
        """The lines in a journal whose files were replaced, with their new checksums."""
        journal = _contents(self._target, _journal(listing))
        for record in read_small(journal, listing).splitlines() if journal else ():
            with suppress(ValueError, TypeError):
                old, path, name, new = map(str, json.loads(record))
                if _checksum(self._target, dpkg.root_of(listing) + name) == new:
                    yield dpkg.Line(old, path), new

    def _lock(self, directory: str) -> None:
        """As dpkg's frontend.txt has it. Waiting could be for the apt that started this run."""
        is_under_apt = "DPKG_FRONTEND_LOCKED" in os.environ
        for name in ("lock",) if is_under_apt else ("lock-frontend", "lock"):
            path = os.path.join(directory, name)
            if not self._stack.enter_context(outputs.keeping_out(path)):
                raise KpacError("in use: dpkg or apt holds this lock", "let that end first", path)


def _journal(listing: str) -> str:
    """dpkg passes over names that start with a dot."""
    directory, name = os.path.split(listing)
    return f"{directory}/.{name}.kpac"


def _checksum(root: str, name: str) -> str | None:
    with suppress(OSError, KpacError):
        contents = _contents(root, name)
        return dpkg.md5(contents) if contents else None
    return None


def _contents(root: str, name: str) -> View | None:
    """Of a plain file that can be read, if no symlink or `..` leads to it."""
    path = os.path.join(root, name)
    with suppress(OSError, ValueError):
        status = os.lstat(path)
        is_inside = os.path.realpath(path) == path and path.startswith(root)
        if is_inside and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            return NamedFile(path, status.st_size)
    return None
