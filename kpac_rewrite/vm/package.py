"""A board's own kernel with the patch, as Debian packages, by the kernel's `bindeb-pkg`."""

from __future__ import annotations

import gzip
import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path

from kpac_rewrite import outputs
from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import kbuild, patch, tree
from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, locked, require_tools
from kpac_rewrite.vm.progress import Progress

# The patch changes struct task_struct. Under the name of the board's present kernel, the package
# would replace the one kernel that is known to boot, and load modules that were built for it.
SUFFIX = "-kpac"

_TOOLS = ("dpkg-buildpackage", "dh_builddeb", "kmod", "rsync", "cpio", "gzip", "xz")
_PASSED_ON = re.compile(r"DEBEMAIL|DEBFULLNAME|SOURCE_DATE_EPOCH|KDEB_\w+|KBUILD_BUILD_\w+")
_KEY_FILES = ("SYSTEM_TRUSTED_KEYS", "SYSTEM_REVOCATION_KEYS", "MODULE_SIG_KEY")
_GENERATED_KEY = "certs/signing_key.pem"
_OF_THE_TOOLCHAIN = re.compile(r"CONFIG_(CC|GCC|CLANG|AS|LD|LLD|PAHOLE|RUSTC|TOOLS|HAVE|ARCH_HAS)_")
_NAME_A_CONFIG = "name the board's /boot/config-*, its /proc/config.gz or a defconfig"


def build_packages(source: Path, config: Path, output: Path, jobs: int | None = None) -> list[Path]:
    """Build in the cache, so that a second run is quick, and copy the packages to `output`."""
    settings = _read_config(config)
    require_tools(*kbuild.TOOLS, *_TOOLS)
    source = source.resolve()
    linux = tree.version_of(source)
    patch.hooks(linux)  # Refuses a version that has none.
    _require_keys(settings, tree.unpacked(source), config)
    output.mkdir(parents=True, exist_ok=True)
    if not os.access(output, os.W_OK):  # Say so before the build, not after it.
        raise KpacError("cannot write there", "name another directory", str(output))

    work = cache_dir("builds", f"package-{linux}-{digest(tree.identity(source), config.name)}")
    with (
        Progress() as progress,
        locked(work, lambda: progress.step("Waiting for another build of this kernel")),
    ):
        progress.step(f"Preparing Linux {linux} in {work}")
        kbuild.prepare(work, source, linux)
        result = kbuild.configure(work, settings | {"CONFIG_KPAC": "y"})
        if result.get("CONFIG_KPAC") != "y":
            cause = "CONFIG_KPAC cannot be set with this configuration"
            raise KpacError(cause, "build a little-endian kernel", str(config))
        if lost := _lost(settings, result):
            progress.step(
                f"warning: this source and compiler cannot give {len(lost)} of the settings in "
                f"{config}; make sure that the board boots without: {' '.join(lost)}"
            )

        variables = {"KDEB_CHANGELOG_DIST": "unstable", "LOCALVERSION": _suffix(result)}
        variables |= {k: v for k, v in os.environ.items() if _PASSED_ON.fullmatch(k)}
        if not _can_build_headers(result):
            progress.step("warning: no headers package, for want of libssl-dev:arm64")
            variables["DEB_BUILD_PROFILES"] = "pkg.linux-upstream.nokernelheaders"

        for old in [*work.glob("*.deb"), *work.glob("*.changes"), *work.glob("*.buildinfo")]:
            old.unlink()
        progress.step("Compiling (a distribution's configuration takes hours)")
        # Without -d, dpkg asks for every library that some configuration might need.
        arguments = (kbuild.jobs_flag(jobs), "DPKG_FLAGS=-d", "bindeb-pkg")
        kbuild.make(work, *arguments, variables=variables, on_object=progress.advance)

        # linux-libc-dev would replace the distribution's, and KPAC needs nothing from it.
        built = [deb for deb in sorted(work.glob("*.deb")) if "linux-libc-dev" not in deb.name]
        plan = outputs.Plan()
        plan.reads("source", source)
        plan.reads("configuration", config)
        targets = [plan.writes("package", output / deb.name, earlier=b"!<arch>") for deb in built]
        for deb, target in zip(built, targets, strict=True):
            with deb.open("rb") as original, outputs.replacing(target) as copy:
                shutil.copyfileobj(original, copy)
    return [output / deb.name for deb in built]


def _read_config(config: Path) -> dict[str, str]:
    data = config.read_bytes()
    try:
        text = (gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data).decode(errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        raise KpacError(f"damaged gzip data ({error})", "copy it again", str(config)) from error

    settings = kbuild.parse_config(text.replace("\r\n", "\n"))
    if not settings:
        raise KpacError("not a kernel configuration", _NAME_A_CONFIG, str(config))
    made_for = re.search(r"^# Linux/(\S+) .* Kernel Configuration", text, re.MULTILINE)
    if made_for and made_for[1] != "arm64":
        raise KpacError(f"a configuration for {made_for[1]}", _NAME_A_CONFIG, str(config))
    return settings


def _require_keys(settings: dict[str, str], top: Path, config: Path) -> None:
    """A distribution's configuration may name keys that only the distribution has."""
    for name in _KEY_FILES:
        path = settings.get(f"CONFIG_{name}", "n").strip('"')
        if path in ("n", "", _GENERATED_KEY) or path.startswith("pkcs11:") or (top / path).exists():
            continue
        instead = _GENERATED_KEY if name == "MODULE_SIG_KEY" else ""
        raise KpacError(
            f"CONFIG_{name} names {path}, which the source lacks",
            f'set it to a file of your own, or to "{instead}"',
            str(config),
        )


def _lost(asked: dict[str, str], result: dict[str, str]) -> list[str]:
    return [
        name.removeprefix("CONFIG_")
        for name, value in asked.items()
        if value in ("y", "m") and result.get(name, "n") == "n"
        if not _OF_THE_TOOLCHAIN.match(name)
    ]


def _suffix(settings: dict[str, str]) -> str:
    return "" if SUFFIX in settings.get("CONFIG_LOCALVERSION", "") else SUFFIX


def _can_build_headers(settings: dict[str, str]) -> bool:
    """That package holds programs for the board, and the one that signs modules needs OpenSSL."""
    if settings.get("CONFIG_MODULE_SIG_FORMAT") != "y":
        return True
    found = subprocess.run([CROSS_GCC, "-print-file-name=libcrypto.so"], capture_output=True)
    return found.stdout.startswith(b"/")
