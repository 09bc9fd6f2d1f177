"""Patched Linux trees for building.

The user's source is never written. Each build has a mirror of it, made of hard links, in which
only the patched files are copies. A file there gets a new time only when its content changes,
so make rebuilds no more than it must.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import hunks
from kpac_rewrite.vm.host import cache_dir, digest, make_once, require_tools

_NAME_A_TREE = "name a Linux source tree or its tar archive"
_IN_DEBIAN = {"7.3": "trixie-backports", "6.12": "trixie or bookworm", "6.1": "bookworm"}


@dataclass(frozen=True)
class Release:
    series: str
    """Such as "6.12"."""
    sublevel: int

    def __str__(self) -> str:
        return f"{self.series}.{self.sublevel}"


def debian_source(linux: str) -> Path:
    archive = Path(f"/usr/src/linux-source-{linux}.tar.xz")
    if not archive.exists():
        remedy = "give `kernel build` a --source"
        if suite := _IN_DEBIAN.get(linux):
            remedy = f"run `apt install linux-source-{linux}` from Debian's {suite}, or {remedy}"
        raise KpacError(f"the source of Linux {linux} is not installed", remedy, str(archive))
    return archive


def fingerprint(source: Path) -> str:
    """Changes when the archive, or any file of the tree, does. Reads no contents."""
    files = sorted(_files(source)) if source.is_dir() else [""]
    stats = ((name, (source / name).lstat()) for name in files)
    return digest(*(f"{name} {stat.st_size} {stat.st_mtime_ns}" for name, stat in stats))


def identity(source: Path) -> str:
    """Alike for sources that can share objects. Two archives cannot: files keep old times."""
    return str(source) if source.is_dir() else fingerprint(source)


def unpacked(source: Path) -> Path:
    """The source as a directory."""
    if source.is_dir():
        return source

    def unpack(target: Path) -> None:
        require_tools("tar", *(["xz"] if source.suffix == ".xz" else []))
        target.mkdir()
        command = ["tar", "-xf", str(source), "--strip-components=1", "--no-same-owner"]
        done = subprocess.run(command, cwd=target, capture_output=True, errors="replace")
        if done.returncode:
            shutil.rmtree(target)
            cause = done.stderr.partition("\n")[0]
            raise KpacError(f"cannot unpack it ({cause})", _NAME_A_TREE, str(source))

    return make_once(cache_dir("linux") / fingerprint(source), unpack)


def release_of(source: Path) -> Release:
    """Of a tree or archive."""
    makefile = unpacked(source) / "Makefile"
    text = makefile.read_text(errors="replace") if makefile.is_file() else ""
    found = re.search(r"^VERSION = (\d+)\nPATCHLEVEL = (\d+)\n(?:SUBLEVEL = (\d+))?", text, re.M)
    if not found:
        raise KpacError("not a Linux source tree", _NAME_A_TREE, str(source))
    return Release(f"{found[1]}.{found[2]}", int(found[3] or 0))


def version_of(source: Path) -> str:
    """The series of a tree or archive that can be built from."""
    release, tree = release_of(source), unpacked(source)
    if (tree / ".config").exists() or (tree / "include/config").exists():
        remedy = "keep a copy of its .config, and run `make mrproper` in it"
        raise KpacError("the tree holds a build", remedy, str(source))
    if is_patched(tree):
        raise KpacError("the tree has the patch already", "name an unpatched one", str(source))
    return release.series


def is_patched(tree: Path) -> bool:
    return (tree / "arch/arm64/kpac/Kconfig").exists()


def read_files(tree: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Those of them that exist."""
    return {name: (tree / name).read_bytes() for name in names if (tree / name).is_file()}


def patched_files(tree: Path, hooks: bytes) -> dict[str, bytes]:
    """What the files that `hooks` touches become."""
    parsed = hunks.parse(hooks)
    files, misfits = hunks.apply(parsed, read_files(tree, (hunk.path for hunk in parsed)))
    if misfits:
        listing = "".join(f"\n  {hunk}" for hunk in misfits)
        remedy = "`kpac-rewrite kernel patch --check` names the releases that it fits"
        raise KpacError(f"the patch does not apply:{listing}", remedy, str(tree))
    return files


def mirror(tree: Path, target: Path, overlay: dict[str, bytes]) -> None:
    """Make `target` hold `tree` with the files of `overlay` laid over it."""
    target.mkdir(parents=True, exist_ok=True)
    wanted, present = set(_files(tree)) - overlay.keys(), set(_files(target))
    for name in present - wanted - overlay.keys():
        (target / name).unlink()
    for directory in {os.path.dirname(name) for name in wanted - present}:
        (target / directory).mkdir(parents=True, exist_ok=True)
    for name in wanted:
        original, copy = f"{tree}/{name}", f"{target}/{name}"
        if name not in present:
            try:
                os.link(original, copy, follow_symlinks=False)
            except OSError:  # Another file system, or another user's file.
                shutil.copy2(original, copy, follow_symlinks=False)
        elif _stamp(original) != _stamp(copy) and not os.path.islink(original):
            write_if_changed(Path(copy), Path(original).read_bytes())
            shutil.copymode(original, copy)
    for name, data in overlay.items():
        write_if_changed(target / name, data)


def write_if_changed(path: Path, data: bytes) -> None:
    if path.exists() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # Never write through a link to the user's file.
    path.write_bytes(data)


def _stamp(path: str) -> tuple[int, int]:
    stat = os.lstat(path)
    return stat.st_size, stat.st_mtime_ns


def _files(top: Path, prefix: str = "") -> Iterator[str]:
    with os.scandir(top / prefix) as entries:
        for entry in entries:
            if entry.name == ".git":
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from _files(top, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name
