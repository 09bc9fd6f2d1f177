"""Harden a directory, into another or in place."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial

from .. import outputs
from ..errors import KpacError
from ..results import FileResult, Results, Size
from . import bmap
from .budget import Budget
from .builtin import block_maps
from .container import Member
from .databases.installed import Installed
from .files import explain, io_error, open_quietly
from .formats.oci import Changes, ImageArchive, Images
from .jobs import Job, Settings, failed, harden_elf, left_alone
from .layouts import Layouts
from .nested import Level, harden_in_worker, harden_members, harden_nested
from .order import in_turns
from .runner import Runner
from .scan import Node, examine, nodes, plain_file, rules_in_tree
from .survey import Verdict
from .tree_writer import TreeWriter
from .views import Bytes, NamedFile, OpenFile, Spool, View

_MAX_JOB = 64 << 20
"""A container up to this size is one job. A larger one stays here, and its files are the jobs."""
_DOUBTFUL = ".kpac-blobs"
"""In an OCI layout that is being changed: the blobs of which a kill would leave some unused."""
_INDEXES = {
    *("Packages", "Packages.gz", "Packages.xz", "Release", "InRelease"),
    *("repomd.xml", "APKINDEX.tar.gz"),
}


def harden_tree(
    source: str, target: str | None, settings: Settings, runner: Runner, results: Results
) -> set[str]:
    """Harden `source` into `target`, which may be the same directory, or None to write nothing.

    Return the globs of the rules that match something.
    """
    root = os.path.realpath(source)
    settings = with_debug_files(settings, root)
    with ExitStack() as stack:
        target = target and os.path.realpath(target)
        writer, installed = TreeWriter(root, target, settings.epoch, results), None
        if target is not None:
            waiting = partial(runner.progress, "waiting", 0, 0)
            stack.enter_context(outputs.tree_lock(writer.make_root(), waiting))
            writer.recover()
            installed = Installed(root, target, writer, stack)
        settings = replace(settings, rules=rules_in_tree(root, settings.rules))
        tree = _Tree(root, writer, installed, settings, runner, results)
        try:
            tree.harden()
        except BaseException:
            with suppress(OSError, KpacError):  # The first failure is the one to tell.
                if installed:
                    installed.settle()
            raise
        if installed:
            installed.settle()
        writer.finish()
    return tree.matched


def with_debug_files(settings: Settings, root: str) -> Settings:
    """With the tree's own debug directory, if it has one. `root` is a real path."""
    debug = os.path.join(root, "usr/lib/debug")
    if not os.path.isdir(debug) or os.path.realpath(debug) != debug:
        return settings
    options = replace(settings.options, debug_dirs=(*settings.options.debug_dirs, debug))
    return replace(settings, options=options)


class _Tree:
    def __init__(
        self,
        root: str,
        writer: TreeWriter,
        installed: Installed | None,
        settings: Settings,
        runner: Runner,
        results: Results,
    ) -> None:
        self._root, self._writer, self._installed = root, writer, installed
        self._settings, self._runner, self._results = settings, runner, results
        self.matched = set(settings.rules.matched)
        self._index: str | None = None
        self._consequences: set[str] = set()
        self._layouts = Layouts(root, settings.rules)
        self._block_maps: dict[str, tuple[Node, View]] = {}
        self._void: set[str] = set()
        """The warnings about block maps that have been renewed."""
        self._size = self._growth = 0

    def harden(self) -> None:
        wanted = self._scan()
        if self._installed:
            self._installed.read(wanted)
        large = {
            node for node, verdict in wanted.items() if verdict.format and self._is_large(node)
        }

        def job_for(node: Node) -> Job:
            work = partial(harden_in_worker, wanted[node]) if wanted[node].format else harden_elf
            return Job(work, node.names, self._path(node), self._settings)

        small = [node for node in wanted if node not in large]
        for turn in in_turns(small, self._path, self._settings):
            with closing(self._runner.map(turn, lambda node: node.size, job_for)) as outcomes:
                for node, outcome in outcomes:
                    self.matched |= outcome.matched
                    new = None if outcome.data is None else Bytes(outcome.data)
                    if self._store(node, new, outcome.results):
                        self._changed(wanted[node], outcome.results, outcome.warnings)
        for node in filter(large.__contains__, wanted):
            self._harden_large(node, wanted[node])
        self._harden_layouts()
        if self._settings.write:
            self._results.warnings += sorted(self._consequences - self._void)
            self._results.warnings += self._installed.warnings if self._installed else ()
        if self._settings.makes_contents or not self._results.is_plan:
            self._results.size = Size(self._size, self._size + self._growth)

    def _scan(self) -> dict[Node, Verdict]:
        """The files to harden or open. All others go to the output at once."""
        wanted = {}
        for count, node in enumerate(nodes(self._root, self._unreadable)):
            self._runner.progress("scanning", count, 0)
            if (base := os.path.basename(node.names[0])) in _INDEXES:
                self._index = base
            self._size += node.size * stat.S_ISREG(node.mode)
            if ".bmap" in base and (text := plain_file(self._root, node.names[0])):
                self._block_maps[node.names[0]] = node, Bytes(text.read(0, _MAX_JOB))
            if self._installed:
                self._installed.see(node)
            if self._layouts.take(node):
                continue
            try:
                verdict = examine(self._root, node, self._settings.rules)
            except OSError as error:
                self._unreadable(node.names[0], error)
                continue
            if verdict is None:
                self._writer.store(node, None, [])
            elif verdict.left_alone:
                contents = NamedFile(self._path(node), node.size)
                self._writer.store(
                    node, None, [left_alone(node.names, verdict.left_alone, contents)]
                )
            else:
                wanted[node] = verdict
        return wanted

    def _store(self, node: Node, new: View | None, results: Iterable[FileResult]) -> bool:
        """Return whether the file has changed."""
        announce = self._installed.announce if self._installed else None
        maps = list(self._renewed_maps(node, new)) if new and self._block_maps else []
        if not self._writer.store(node, new, results, announce) or new is None:
            return False
        self._growth += new.size - node.size
        for name, text, warning in maps:
            old, _ = self._block_maps[name]
            stamp = outputs.Stamp.of(os.lstat(self._path(old)))  # Another image may share it.
            if self._writer.store(replace(old, stamp=stamp), text, []):
                self._void.add(warning)
        return True

    def _renewed_maps(self, node: Node, new: View) -> Iterator[tuple[str, View, str]]:
        texts = {name: text for name, (_, text) in self._block_maps.items()}
        if self._settings.write and not texts.keys().isdisjoint(block_maps(node.names[0])):
            with suppress(OSError), open_quietly(self._path(node)) as file:
                versions = node.names[0], OpenFile(file), new
                yield from bmap.renewed_beside(*versions, texts.get, self._settings.max_expanded)

    def _harden_large(self, node: Node, verdict: Verdict) -> None:
        try:
            file = open_quietly(self._path(node))
        except OSError as error:
            return self._unreadable(node.names[0], error)
        with file, closing(Spool()) as spool, closing(Results("", "")) as results:
            budget = Budget(node.size, self._settings.max_expanded)
            level = Level(self._settings, self._runner, budget, results, self.matched)
            new = harden_nested(Member(node.names, OpenFile(file)), verdict, level, spool)
            if self._store(node, new, results):
                self._changed(verdict, results, results.warnings)

    def _harden_layouts(self) -> None:
        superseded: set[str] = set()
        for directory in self._layouts.files:
            try:
                superseded |= self._harden_layout(directory)
            except (OSError, KpacError) as error:
                if isinstance(error, KpacError) and error.path:
                    raise  # It names the output or TMPDIR, which is full.
                self._results.add(failed((directory or ".",), explain(error)))
        nodes = {node: None for files in self._layouts.files.values() for node in files.values()}
        for node in nodes:
            if names := tuple(name for name in node.names if name not in superseded):
                self._writer.store(replace(node, names=names), None, [])
        if "" in self._layouts.files:
            self._results.kind = ImageArchive.kind

    def _harden_layout(self, directory: str) -> set[str]:
        """Return the names that are not to be copied.

        New blobs come first, then the index, and only then do the old blobs go. So the layout is
        sound at every moment.
        """
        images, budget = self._layouts.open(directory, self._settings.max_expanded)
        files, journal = self._layouts.files[directory], os.path.join(directory, _DOUBTFUL)
        gone = self._left_by_a_kill(journal, images) & files.keys()
        with ExitStack() as stack:
            results = stack.enter_context(closing(Results("", "")))
            outer = Level(self._settings, self._runner, budget, results, self.matched, depth=1)
            inner = replace(outer, containers=(directory,) if directory else ())
            changes = Changes()
            if harden_members(images, (directory or ".",), Verdict(), outer, inner, stack):
                changes = images.renew(inner.writing())
            coming = set(map(changes.renamed, changes.contents))
            gone = (gone | changes.dropped | changes.contents.keys()) - coming
            if coming and self._writer.in_place:
                self._writer.append(
                    journal, "".join(f"\n{n}" for n in sorted(gone | coming)).encode()
                )
            self._growth += sum(new.size - files[n].size for n, new in changes.contents.items())
            for name, new in changes.contents.items():
                old, renamed = (os.path.join(directory, n) for n in (name, changes.renamed(name)))
                node = replace(files[name], names=(old,))
                self._writer.store_as(renamed, node, new)
            self._results.extend(results)
        for name in sorted(gone & files.keys()):
            self._writer.remove(os.path.join(directory, name))
        if plain_file(self._root, journal):
            self._writer.remove(journal)
        return {os.path.join(directory, name) for name in (*gone, *changes.contents)}

    def _left_by_a_kill(self, journal: str, images: Images) -> set[str]:
        text = plain_file(self._root, journal)
        names = text.read(0, _MAX_JOB).decode("latin-1").split() if text else ()
        return {name for name in names if name.startswith("blobs/") and not images.needs(name)}

    def _changed(
        self, verdict: Verdict, results: Iterable[FileResult], warnings: Iterable[str]
    ) -> None:
        self._results.warnings += warnings
        self._consequences.update(verdict.consequences)
        if self._index and any(result.package for result in results):
            is_apt = self._index.startswith(("Packages", "Release", "InRelease"))
            files = "Packages and Release files" if is_apt else "index files"
            self._index = None
            self._results.warnings.append(
                f"the repository's {files} no longer match its packages; "
                "generate and sign them again"
            )

    def _is_large(self, node: Node) -> bool:
        """A job's result is held in memory, where it has no holes."""
        try:
            return node.size > _MAX_JOB or os.lstat(self._path(node)).st_blocks * 512 < node.size
        except OSError:
            return False  # Its job will say so.

    def _path(self, node: Node) -> str:
        return os.path.join(self._root, node.names[0])

    def _unreadable(self, name: str, error: OSError) -> None:
        self._results.add(failed((name,), io_error(error, "read")))
