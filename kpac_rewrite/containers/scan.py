"""List a directory tree. Symlinks are never followed, and hard links come as one file."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from .. import outputs
from ..names import unescaped
from ..outputs.metadata import xattr_names
from . import globs
from .container import Member
from .files import open_quietly
from .rules import Rules
from .survey import Verdict, judge
from .views import NamedFile, OpenFile, View


@dataclass(frozen=True, slots=True)
class Node:
    """One inode and its names below the root, in order. The root itself is named ``""``."""

    names: tuple[str, ...]
    mode: int
    size: int
    stamp: outputs.Stamp | None = None
    """Of all but a directory, from before anything read it."""


def nodes(root: str, on_error: Callable[[str, OSError], None]) -> Iterator[Node]:
    """Everything under `root`, each directory before its contents."""
    virtual = _virtual_mounts()
    linked: dict[tuple[int, int], tuple[list[str], Node]] = {}
    pending = [("", os.stat(root).st_mode)]
    while pending:
        directory, mode = pending.pop()
        yield Node((directory,), mode, 0)
        if os.path.join(root, directory) in virtual:
            continue
        try:
            entries = sorted(os.listdir(os.path.join(root, directory)))
        except OSError as error:
            on_error(directory or ".", error)
            continue
        below = []
        for entry in entries:
            if outputs.is_staging_name(entry):
                continue
            name = os.path.join(directory, entry)
            try:
                status = os.lstat(os.path.join(root, name))
            except OSError as error:
                on_error(name, error)
                continue
            # fakeroot 1.31 shows no type for a file made by mknod(), as `tar --xattrs` makes them.
            mode = status.st_mode if stat.S_IFMT(status.st_mode) else status.st_mode | stat.S_IFREG
            if stat.S_ISDIR(mode):
                below.append((name, mode))
                continue
            node = Node((name,), mode, status.st_size, outputs.Stamp.of(status))
            if status.st_nlink == 1:
                yield node
            else:
                linked.setdefault((status.st_dev, status.st_ino), ([], node))[0].append(name)
        pending += reversed(below)
    for names, node in linked.values():
        yield replace(node, names=tuple(sorted(names)))


def rules_in_tree(root: str, rules: Rules) -> Rules:
    """The rules for a tree's files. Globs take a pass of their own, before anything is written."""
    if not rules.globs:
        return rules
    names: list[str] = []
    symlinks = {}
    for node in nodes(root, lambda *_: None):  # The next pass reports any failure.
        names += node.names
        for name in node.names if stat.S_ISLNK(node.mode) else ():
            with suppress(OSError):
                symlinks[name] = os.readlink(os.path.join(root, name))
    return globs.among(rules, names, symlinks, root=root)


def examine(root: str, node: Node, rules: Rules) -> Verdict | None:
    """Judge a node, or return None for one that is of no interest. Raises OSError."""
    if not stat.S_ISREG(node.mode) or node.size < 4:
        return None

    def exists(name: str) -> bool:
        return os.path.lexists(os.path.join(root, name))

    path = os.path.join(root, node.names[0])
    with open_quietly(path) as file:
        member = Member(node.names, OpenFile(file), xattrs=lambda: xattr_names(path))
        return judge(member, exists, rules)


def plain_file(root: str, name: str) -> View | None:
    """Of a plain file that can be read, if no symlink or `..` leads to it."""
    path = os.path.join(root, name)
    with suppress(OSError, ValueError):
        status = os.lstat(path)
        is_inside = os.path.realpath(path) == path and path.startswith(root)
        if is_inside and stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK):
            return NamedFile(path, status.st_size)
    return None


def _virtual_mounts() -> set[str]:
    """Where proc and sysfs are mounted, as in a chroot that is in use. They hold no real files."""
    try:
        with open("/proc/self/mounts", "rb") as file:
            mounts = [line.split()[1:3] for line in file]
    except OSError:
        return set()
    return {unescaped(os.fsdecode(place)) for place, kind in mounts if kind in (b"proc", b"sysfs")}
