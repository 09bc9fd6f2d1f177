"""Debian 13 for arm64, which is built with return-address signing throughout; and 12, without.

Packages come from the host's own apt mirror, or from $KPAC_DEBIAN_MIRROR, through a private
apt state that needs no root. Everything returned lies in the cache: treat it as read-only.

    python -m tests.support.debian [PACKAGE]...     prints the path of such a root
"""

import json
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from kpac_rewrite.vm.host import cache_dir, digest, locked, make_once
from tests.support.tools import missing, run_tool

SUITE, UNSIGNED_SUITE = "trixie", "bookworm"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

SHELL_PACKAGES = ("bash", "coreutils", "dash", "grep", "sed")
SYSTEM_PACKAGES = (
    *SHELL_PACKAGES,
    *("binutils", "bzip2", "curl", "diffutils", "dpkg", "findutils", "gawk", "gdb", "git", "gzip"),
    *("jq", "libc-bin", "libmemcached-tools", "libpython3.13-testsuite", "lua5.4", "memcached"),
    *("nginx", "openssl", "perl", "procps", "python3", "ripgrep", "sqlite3", "strace", "tar"),
    *("util-linux", "xz-utils", "zstd"),
)

# What maintainer scripts and an installer would have written.
_CONFIGURATION = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "etc/hosts": "127.0.0.1 localhost kpac\n",
}


def debian_root(*packages, suite=SUITE):
    """A tree with `packages` and their dependencies unpacked. No package script has run."""
    packages = sorted({"base-files", *packages})

    def unpack(root):
        root.mkdir()
        debs = _download(_closure(packages, suite), suite)
        # base-files goes first: it holds the links that merge /bin and /lib into /usr.
        for deb in sorted(debs, key=lambda deb: not deb.name.startswith("base-files_")):
            run_tool("dpkg-deb", "--extract", deb, root)
        for name, text in _CONFIGURATION.items():
            (root / name).write_text(text)

    return make_once(cache_dir(suite, "roots") / digest(*packages), unpack)


def installed_root(*packages):
    """The same, with a database in which dpkg finds them installed."""

    def register(root):
        run_tool("cp", "--archive", "--link", debian_root(*packages), root)
        database, stanzas = root / "var/lib/dpkg", []
        (database / "info").mkdir(parents=True, exist_ok=True)
        (database / "info/format").write_text("1\n")
        for deb in _download(_closure(["base-files", *packages], SUITE), SUITE):
            fields, sums = (run_tool("dpkg-deb", "-I", deb, n) for n in ("control", "md5sums"))
            stanzas.append(f"Status: install ok installed\n{fields}")
            name = deb.name.split("_")[0] + ":arm64" * ("\nMulti-Arch: same" in fields)
            (database / f"info/{name}.md5sums").write_text(sums)
            (database / f"info/{name}.list").write_text(re.sub(r"(?m)^\w+  ", "/", sums))
        (database / "status").write_text("\n".join(stanzas))

    return make_once(cache_dir(SUITE, "roots") / f"installed-{digest(*packages)}", register)


def shell_root():
    """bash, coreutils, grep and sed."""
    return debian_root(*SHELL_PACKAGES)


def system_root(suite=SUITE):
    """More than 700 ELF files: interpreters, servers, compressors, git and gdb."""
    python = "3.11" if suite == UNSIGNED_SUITE else "3.13"
    return debian_root(*(name.replace("3.13", python) for name in SYSTEM_PACKAGES), suite=suite)


def chromium_root():
    """All that /usr/lib/chromium/chromium needs to run."""
    return debian_root(*SHELL_PACKAGES, "chromium", "fonts-dejavu-core")


def download_deb(package, suite=SUITE):
    """One package's .deb."""
    link = cache_dir(suite, "by-name") / f"{package}.deb"
    return make_once(link, lambda to: os.link(_download([package], suite)[0], to))


def unpack_source(package, suite, target):
    """Debian's source package, with its patches applied."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        _apt(suite, "source", "--download-only", package, cwd=scratch, sources=True)
        run_tool("dpkg-source", "--no-copy", "--extract", *Path(scratch).glob("*.dsc"), target)


def package_files(package, suite=SUITE):
    """One package unpacked, without its dependencies."""
    return make_once(
        cache_dir(suite, "packages") / package,
        lambda to: run_tool("dpkg-deb", "--extract", download_deb(package, suite), to),
    )


def package_contents(packages, suite=SUITE):
    """{package: the paths of its regular files, relative to the root}."""

    def files(deb):
        if "md5sums" not in run_tool("dpkg-deb", "--info", deb):  # Which is quicker to read.
            return re.findall(
                r"^-.* \./(.*)$", run_tool("dpkg-deb", "--contents", deb), re.MULTILINE
            )
        sums = run_tool("dpkg-deb", "--info", deb, "md5sums")
        return [line.split(maxsplit=1)[1] for line in sums.splitlines()]

    def save(target):
        contents = {deb.name.split("_")[0]: files(deb) for deb in _download(packages, suite)}
        target.write_text(json.dumps(contents))

    return json.loads(
        make_once(cache_dir(suite, "roots") / f"{digest(*packages)}.json", save).read_text()
    )


def chromium():
    return package_files("chromium") / "usr/lib/chromium/chromium"


def libllvm():
    return package_files("libllvm19") / "usr/lib/aarch64-linux-gnu/libLLVM.so.19.1"


def stock_kernel_files(suite=SUITE):
    """The package of Debian's own arm64 kernel, which knows nothing of KPAC."""
    latest = download_deb("linux-image-cloud-arm64", suite)
    depends = run_tool("dpkg-deb", "--field", latest, "Depends")
    return package_files(re.search(r"linux-image-\S+", depends)[0], suite)


def stock_kernel(suite=SUITE):
    return next(stock_kernel_files(suite).glob("boot/vmlinuz-*"))


def _mirror():
    if chosen := os.environ.get("KPAC_DEBIAN_MIRROR"):
        return chosen
    release = platform.freedesktop_os_release()
    query = ("apt-get", "indextargets", "--no-release-info", "--format", "$(RELEASE) $(REPO_URI)")
    for line in run_tool(*query).splitlines() if release["ID"] == "debian" else ():
        suite, uri = line.split(maxsplit=1)
        if suite in (release.get("VERSION_CODENAME"), "stable") and uri.endswith("/debian/"):
            return uri
    return missing("a Debian mirror in apt's sources or in $KPAC_DEBIAN_MIRROR")


def _apt(suite, *arguments, cwd=None, sources=False):
    state = cache_dir(suite, "apt-sources" if sources else "apt")
    command = ("apt-get", "-q", "-c", state / "apt.conf")
    with locked(state):
        if (state / "updated").exists():
            try:
                return run_tool(*command, *arguments, cwd=cwd)
            except RuntimeError:  # The mirror drops the files that old lists name.
                pass
        _configure_apt(state, suite, sources)
        run_tool(*command, "update", "--error-on=any")
        (state / "updated").touch()
        return run_tool(*command, *arguments, cwd=cwd)


def _configure_apt(state, suite, sources):
    """The host's settings stay in force for proxies and credentials, but not its hooks."""
    if not KEYRING.exists():
        missing(KEYRING)
    for directory in ("lists/partial", "archives/partial", "empty"):
        (state / directory).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()
    (state / "sources.list").write_text(
        f"deb [signed-by={KEYRING} target=Packages] {_mirror()} {suite} main\n"
        + f"deb-src [signed-by={KEYRING}] {_mirror()} {suite} main\n" * sources
    )
    (state / "apt.conf").write_text(f"""
        #clear APT::Update;
        #clear APT::Architectures;
        #clear APT::Default-Release;
        APT {{ Architecture "arm64"; Architectures {{ "arm64"; }}; Install-Recommends "false"; }};
        APT::Sandbox::User "root";
        Acquire::Retries "3";
        Dir {{ State "{state}"; State::status "{state}/status"; Cache "{state}"; }};
        Dir::Cache {{ pkgcache "pkgcache.bin"; srcpkgcache "srcpkgcache.bin"; }};
        Dir::Etc {{ SourceList "{state}/sources.list"; SourceParts "{state}/empty"; }};
        Dir::Etc {{ Preferences "{state}/none"; PreferencesParts "{state}/empty"; }};
    """)


def _closure(packages, suite):
    plan = _apt(suite, "install", "--simulate", *packages)
    return re.findall(r"^Inst (\S+)", plan, re.MULTILINE)


def _download(packages, suite):
    debs = cache_dir(suite, "debs")
    _apt(suite, "download", *packages, cwd=debs)  # It keeps files that are already there.
    empty = cache_dir(suite, "apt", "empty")
    listing = _apt(suite, "download", "--print-uris", *packages, cwd=empty)
    return [debs / name for name in re.findall(r"^'\S+' (\S+)", listing, re.MULTILINE)]


if __name__ == "__main__":
    print(debian_root(*sys.argv[1:]) if sys.argv[1:] else system_root())
