"""Write a hardened tree, so that a kill at any moment loses nothing."""

from __future__ import annotations

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from .. import outputs
from ..errors import KpacError
from ..names import printable
from ..outputs.metadata import NEEDS_ROOT, Lost, Metadata, times
from ..results import FileResult, Results, plural
from .files import io_error, open_quietly
from .jobs import failed
from .scan import Node
from .views import FileSink, OpenFile, View, copy

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class TreeWriter:
    """Puts each node in its place in the output, and its results in the report."""

    def __init__(self, source: str, target: str | None, epoch: int | None, results: Results):
        self._source = source
        self._target = target or ""
        self.in_place = target == source
        self._copying = target is not None and not self.in_place
        self._epoch = epoch
        self._results = results
        self._directories: list[str] = []
        self._owners_lost = 0
        self._strangers: list[str] = []

    def make_root(self) -> str:
        """The output's top directory, which now exists."""
        try:
            if not os.path.isdir(self._target):
                os.makedirs(os.path.dirname(self._target), exist_ok=True)
                with suppress(FileExistsError):  # `store` tells if it is no directory.
                    os.mkdir(self._target, 0o700)
        except OSError as error:
            raise io_error(error, "write", self._target) from None
        return self._target

    def recover(self) -> None:
        """Clear up after a run that was killed."""
        if self.in_place:
            _recover(self._source)

    def store(
        self,
        node: Node,
        new: View | None,
        results: Iterable[FileResult],
        announce: Callable[[Node, View], None] | None = None,
    ) -> bool:
        """Write a node, with `new` contents if it has any. Return whether that worked.

        `announce` is called before new contents are written, and may fail as the writing may.
        """
        failure = None
        try:
            if announce and new is not None:
                announce(node, new)
            if self._copying or (self.in_place and new is not None):
                self._write(node, new)
        except OSError as error:
            # Without a directory, later names could resolve through whatever stands in its place.
            if error.errno in _NO_ROOM or stat.S_ISDIR(node.mode):
                raise io_error(error, "write", self._new(node.names[0])) from None
            failure = io_error(error, "write")
        except KpacError as error:
            failure = error
        for result in [failed(node.names, failure)] if failure else results:
            self._results.add(result)
        return failure is None

    def store_as(self, name: str, old: Node, new: View) -> None:
        """Write a file under another name, with the metadata of the `old` one. Raises KpacError."""
        try:
            if self._copying or self.in_place:
                self._write(old, new, name)
        except OSError as error:
            path = self._new(name) if error.errno in _NO_ROOM else None
            raise io_error(error, "write", path) from None
        except KpacError as error:
            raise KpacError(f"{printable(name)}: {error.cause}", error.remedy) from None

    def remove(self, name: str) -> None:
        """Delete a file, if the tree is hardened in place."""
        if self.in_place:
            self.discard(name)

    def append(self, name: str, record: bytes) -> None:
        """Add to a file of this tool's own in the output, so that a power cut cannot undo it."""
        path, flags = self._new(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with (
            self._keeping_times([path]),
            open(os.open(path, flags | os.O_NONBLOCK, 0o644), "wb") as file,
        ):
            file.write(record)
            file.flush()
            if self.in_place:
                os.fsync(file.fileno())

    def discard(self, name: str) -> None:
        """Delete a file of the output."""
        with self._keeping_times([self._new(name)]):
            outputs.remove(self._new(name))

    def finish(self) -> None:
        """Give directories their modes and times, now that nothing more goes into them."""
        for name in reversed(self._directories):
            try:
                metadata = Metadata.read(os.path.join(self._source, name))
                self._check(metadata.restore(self._new(name), self._epoch))
            except KpacError as error:
                self._results.add(failed((name or ".",), error))
            except OSError as error:
                raise io_error(error, "write", self._new(name)) from None
        if self._owners_lost:
            self._results.warnings.append(
                f"could not keep the owner of {plural(self._owners_lost, 'file')}; "
                "run as root or under fakeroot"
            )
        if self._strangers:
            self._results.warnings.append(
                f"the output already held {plural(len(self._strangers), 'name')} that the input "
                f"lacks, such as {printable(min(self._strangers))}; they are still there"
            )

    def _new(self, name: str) -> str:
        return os.path.join(self._target, name) if name else self._target

    def _write(self, node: Node, new: View | None, name: str | None = None) -> None:
        if stat.S_ISDIR(node.mode):
            return self._make_directory(node.names[0])
        old = os.path.join(self._source, node.names[0])
        paths = [self._new(each) for each in ((name,) if name else node.names)]
        read = node.stamp if self.in_place and old in paths else None
        metadata = Metadata.read(old) if new is None else Metadata.read(old).unsigned()
        if self._copying:
            for path in paths:
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
        direct = len(paths) == 1 and stat.S_ISREG(node.mode)
        with self._keeping_times(paths), _staged([] if direct else paths, read):
            first = paths[0] if direct else _link_name(paths[0], read)
            if stat.S_ISREG(node.mode):
                with outputs.replacing(
                    first, 0o600, read=read if direct else None, follow=False
                ) as file:
                    sink = FileSink(file, can_have_holes=True)
                    if new is not None:
                        copy(new, sink)
                        if node.stamp:
                            node.stamp.require(old)
                    else:
                        with open_quietly(old) as original:
                            copy(OpenFile(original), sink)
                    replaced = None if new is None else paths[0]
                    lost = metadata.restore(file, self._epoch, replaced)
                    if self.in_place:
                        self._check(lost)  # Before the rename: the original stays.
            else:
                _make_special(old, first, metadata.status)
                lost = metadata.restore(first, self._epoch)
        if self._copying:
            self._check(lost)

    def _check(self, lost: Lost) -> None:
        lost.require_none(self.in_place)
        self._owners_lost += lost.owner

    def _make_directory(self, name: str) -> None:
        path = self._new(name)
        self._directories.append(name)
        try:
            return os.mkdir(path, 0o700)
        except FileExistsError:
            mode = os.lstat(path).st_mode
        if not stat.S_ISDIR(mode):
            if not name:
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            outputs.remove(path)
            return os.mkdir(path, 0o700)
        if mode & 0o700 != 0o700:
            os.chmod(path, stat.S_IMODE(mode) | 0o700)
        for entry in os.listdir(path):
            if outputs.is_staging_name(entry):
                os.unlink(os.path.join(path, entry))
            elif not os.path.lexists(os.path.join(self._source, name, entry)):
                self._strangers.append(os.path.join(name, entry))

    @contextmanager
    def _keeping_times(self, paths: list[str]) -> Iterator[None]:
        """In place, a rename must not show in the time of its directory."""
        parents = {os.path.dirname(path) for path in paths} if self.in_place else ()
        before = {parent: os.stat(parent) for parent in parents}
        try:
            yield
        finally:
            for parent, status in before.items():
                with suppress(PermissionError):
                    os.utime(parent, ns=times(status, self._epoch))


def _make_special(old: str, new: str, status: os.stat_result) -> None:
    if stat.S_ISLNK(status.st_mode):
        return os.symlink(os.readlink(old), new)
    try:
        os.mknod(new, stat.S_IFMT(status.st_mode) | 0o600, status.st_rdev)
    except PermissionError:
        raise KpacError("cannot create this device", NEEDS_ROOT) from None


def _link_name(path: str, old: outputs.Stamp | None) -> str:
    """Where a new hard link waits. It belongs to `path` only while that is the `old` file."""
    return outputs.staging_name(f"{path}:{old and old.inode}")


@contextmanager
def _staged(paths: list[str], read: outputs.Stamp | None) -> Iterator[None]:
    """The block makes the staging file of the first path. Then every path becomes a link to it.

    All staging links exist before the first rename, which is what `_recover` relies on.
    """
    staging = [_link_name(path, read) for path in paths]
    is_begun = False
    try:
        yield
        for link in staging[1:]:
            os.link(staging[0], link, follow_symlinks=False)
        if read:
            for path in paths:
                read.require(path)
        is_begun = True
        for link, path in zip(staging, paths, strict=True):
            outputs.put(link, path, read)
    except BaseException as error:
        for link in staging if not is_begun or isinstance(error, KpacError) else ():
            with suppress(OSError):
                os.unlink(link)
        raise


def _recover(root: str) -> None:
    """Finish or undo the replacement that a killed run was making.

    If a staging file's inode already has a real name, the renames had begun and the remaining hard
    links follow. Otherwise the originals are all still there, and the staging files go. So does
    one whose name has been given another file since.
    """
    leftovers = []
    for directory, entries in _listings(root):
        for entry in filter(outputs.is_staging_name, entries):
            path = os.path.join(directory, entry)
            siblings = (os.path.join(directory, other) for other in entries)
            owners = (s for s in siblings if _link_name(s, outputs.Stamp.of(os.lstat(s))) == path)
            leftovers.append((path, next(owners, None), os.lstat(path)))
    links = Counter((status.st_dev, status.st_ino) for _, _, status in leftovers)
    for path, owner, status in leftovers:
        if owner and status.st_nlink > links[status.st_dev, status.st_ino]:
            outputs.put(path, owner)
        else:
            os.unlink(path)


def _listings(root: str) -> Iterator[tuple[str, list[str]]]:
    """Each directory with its other entries. `os.walk` recurses, which a deep tree overflows."""
    pending = [root]
    while pending:
        directory, others = pending.pop(), []
        with suppress(OSError), os.scandir(directory) as entries:  # The scan reports any failure.
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    others.append(entry.name)
        yield directory, others
