"""The tree that the wide test runs on, before and after hardening. Both lie in the cache."""

import filecmp
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kpac_rewrite import KpacError, inspect
from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, make_once
from tests.support import debian
from tests.support.guest import GuestError, run_guest
from tests.support.tools import REPOSITORY, run_tool
from tests.support.trees import KPAC_REWRITE, source_version, tool_version
from tests.wide.cases import RUNTIMES, exclusions, hardening_flags

_COMPILED = (".cc", ".go", ".java", ".ml", ".rs", ".sh")
_LIBRARIES = "usr/lib/aarch64-linux-gnu"


@dataclass(frozen=True)
class Tree:
    root: Path
    identity: str
    """Changes whenever the programs in `root` do."""


def original(suite, packages):
    """Debian's packages, with the programs of runtimes/ compiled into /opt/built."""
    unpacked = debian.debian_root(*packages, suite=suite)
    sources = [path.read_bytes() for path in sorted(RUNTIMES.iterdir()) if path.suffix in _COMPILED]
    # The list of files tells one download from a later one of the same names.
    versions = sorted(f"{path.name} {path.lstat().st_mtime}" for path in unpacked.glob("usr/bin/*"))
    identity = digest(unpacked.name, *versions, *sources)

    def make(root):
        run_tool("cp", "--archive", "--link", unpacked, root)
        for library in root.glob(f"{_LIBRARIES}/*/lib[bl][la][ap]*.so.3"):  # BLAS's alternatives.
            (root / _LIBRARIES / library.name).symlink_to(library.relative_to(root / _LIBRARIES))
        shutil.copytree(_built(suite, unpacked, sources), root / "opt/built")

    return Tree(_only(cache_dir("wide", suite, "original"), identity, make), identity)


def hardened(suite, tree, flags):
    """Its identity is that of the output, so results outlive edits that do not change that."""

    flags = [*flags, *hardening_flags(suite), *exclusions(suite)]

    def make(directory):
        directory.mkdir()
        root = directory / "root"
        command = (*KPAC_REWRITE, tree.root, "-o", root, *flags)
        (directory / "summary").write_text(run_tool(*command, cwd=REPOSITORY))
        hashes = (digest(path.read_bytes()) for path in sorted(root.rglob("*")) if _is_elf(path))
        (directory / "identity").write_text(digest(tree.identity, *hashes))

    name = digest(tree.identity, tool_version(), *flags)
    directory = _only(cache_dir("wide", suite, "hardened"), name, make)
    return Tree(directory / "root", (directory / "identity").read_text())


def hardening_summary(tree):
    return (tree.root.parent / "summary").read_text()


def verify(suite, before, after):
    """Whether `verify` passes the hardened tree, and what it printed. A pass is remembered."""
    passed = cache_dir("wide", suite, "verified") / digest(after.identity, source_version("verify"))
    if passed.exists():
        return True, passed.read_text()
    command = (*KPAC_REWRITE, "verify", after.root, "--original", before.root, *exclusions(suite))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=REPOSITORY, **options)
    if done.returncode == 0:
        passed.write_text(done.stdout)
    return done.returncode == 0, done.stdout


def not_restored(suite, before, after):
    """The files that `restore` does not bring back bit for bit. A pass is remembered."""
    passed = cache_dir("wide", suite, "restored") / digest(after.identity, tool_version())
    if passed.exists():
        return []
    with tempfile.TemporaryDirectory(dir=passed.parent) as scratch:
        root = Path(scratch, "root")
        run_tool("cp", "--archive", "--link", after.root, root)  # In place, the other link stays.
        run_tool(*KPAC_REWRITE, "restore", root, "--in-place", cwd=REPOSITORY)
        names = (path.relative_to(root) for path in root.rglob("*") if _is_elf(path))
        found = [name for name in names if not filecmp.cmp(root / name, before.root / name, False)]
    if not found:
        passed.touch()
    return found


def holds_programs(tree, paths):
    """Whether one of the paths is an executable ELF file that is not named like a library."""
    files = (tree.root / path for path in paths if ".so" not in Path(path).name)
    return any(os.access(file, os.X_OK) and _is_elf(file) for file in files)


def protected_sites(tree, package, paths):
    """How many sites are protected in a package's own files."""

    def count(file):
        try:
            coverage = inspect(file.read_bytes())
        except KpacError:  # An object file, another architecture's, or one that is excluded.
            return 0
        return coverage.protected if coverage.already_hardened else 0

    def save(target):
        files = (tree.root / path for path in paths)
        target.write_text(json.dumps(sum(count(file) for file in files if _is_elf(file))))

    counts = tree.root.parent / "sites"
    counts.mkdir(exist_ok=True)
    return json.loads(make_once(counts / f"{package}.json", save).read_text())


def _built(suite, root, sources):
    protection = "none" if "--add-signing" in hardening_flags(suite) else "standard"

    def build(target):
        target.mkdir()
        # Go would first compile its standard library, which is too slow in the guest.
        go = {"GOOS": "linux", "GOARCH": "arm64", "CGO_ENABLED": "1", "CC": CROSS_GCC}
        go |= {"CGO_CFLAGS": f"-O2 -mbranch-protection={protection}"}
        run_tool("go", "build", "-o", target, RUNTIMES / "goroutines.go", env=os.environ | go)
        command = ["bash", "-e", RUNTIMES / "build.sh", target, protection]
        result = run_guest(command, root=root, shares=[RUNTIMES, target], smp=1, timeout=7200)
        if result.status:
            raise GuestError(f"runtimes/build.sh failed: {result}")

    return make_once(cache_dir("wide", suite, "built") / digest(*sources), build)


def _only(parent, name, make):
    """Like make_once, but a tree takes gigabytes, so it replaces the others in `parent`."""
    for other in parent.iterdir():
        if other.is_dir() and other.name != name:
            shutil.rmtree(other)
    return make_once(parent / name, make)


def _is_elf(path):
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
