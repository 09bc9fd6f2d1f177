"""Build the patched kernel.

Images are cached by the hash of their inputs. Each variant (a source and a list of fragments)
also keeps its objects, so that an edit to the patch rebuilds only what it touches.
"""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import kbuild, patch, tree
from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, locked, make_once, require_tools
from kpac_rewrite.vm.progress import Progress

_KEPT_IMAGES = 40
_REPRODUCIBLE = {
    "KBUILD_BUILD_USER": "kpac",
    "KBUILD_BUILD_HOST": "kpac",
    "KBUILD_BUILD_VERSION": "1",
    "KBUILD_BUILD_TIMESTAMP": "Thu Jan  1 00:00:00 UTC 1970",
}


def default_kernel() -> Path:
    """The image named by $KPAC_KERNEL, or else the default build."""
    chosen = os.environ.get("KPAC_KERNEL")
    return Path(chosen).absolute() if chosen else build_kernel()


def build_kernel(
    linux: str | None = None,
    configs: Sequence[str | Path] = (),
    *,
    source: Path | None = None,
    jobs: int | None = None,
) -> Path:
    """Return the cached image for these inputs, building it first if there is none.

    `configs` are fragments to apply after guest.config: files, or names in kernel/configs.
    `source` is a Linux tree or its archive; the default is Debian's package for `linux`.
    """
    require_tools(CROSS_GCC)
    fragments = [_fragment(config) for config in configs]
    with Progress() as progress:
        if source is None:
            linux = linux or patch.DEFAULT_LINUX
            source = tree.debian_source(linux).resolve()
        else:
            source = source.resolve()
            found = tree.version_of(source)
            if linux not in (None, found):
                raise KpacError(f"this is Linux {found}", "leave out --linux", str(source))
            linux = found

        hooks, new_files = patch.hooks(linux), patch.new_files()
        base = _fragment("guest").read_text()
        extra = "".join(fragment.read_text() + "\n" for fragment in fragments)
        origin = tree.fingerprint(source)
        compiler = subprocess.run([CROSS_GCC, "--version"], capture_output=True).stdout
        key = digest(origin, compiler, hooks, *new_files, *new_files.values(), base, extra)
        image = cache_dir("images") / f"linux-{linux}-{key}.Image"
        if image.exists():
            return image

        require_tools(*kbuild.TOOLS)
        variant = digest(tree.identity(source), *(fragment.name for fragment in fragments))
        work = cache_dir("builds", f"linux-{linux}-{variant}")
        with locked(work, lambda: progress.step("Waiting for another build of this kernel")):
            if not image.exists():
                progress.step(f"Preparing Linux {linux} in {work}")
                kbuild.prepare(work, source, linux)
                _configure(work, base, extra)
                progress.step("Compiling (the first build takes some minutes)")
                arguments = (kbuild.jobs_flag(jobs), "Image")
                kbuild.make(work, *arguments, variables=_REPRODUCIBLE, on_object=progress.advance)
                make_once(image, lambda to: shutil.copy(work / "obj/arch/arm64/boot/Image", to))
                _prune(image.parent)
        return image


def _fragment(config: str | Path) -> Path:
    shipped = patch.kernel_dir() / "configs"
    for path in (shipped / f"{config}.config", Path(config)):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in shipped.glob("*.config")))
    raise KpacError("no such configuration", f"name a fragment file or one of {names}", str(config))


def _configure(work: Path, base: str, extra: str) -> None:
    kbuild.make(work, "tinyconfig")
    tiny = (work / "obj/.config").read_text()
    result = kbuild.configure(work, kbuild.parse_config(tiny + base + extra))
    asked = {"CONFIG_KPAC": "y"} | kbuild.parse_config(extra)
    if lost := [
        f"{name}={value}" for name, value in asked.items() if result.get(name, "n") != value
    ]:
        raise KpacError(
            f"the kernel's configuration does not take {', '.join(lost)}",
            "check the names and add what they depend on to the fragment",
        )


def _prune(images: Path) -> None:
    for old in sorted(images.glob("*.Image"), key=os.path.getmtime)[:-_KEPT_IMAGES]:
        old.unlink(missing_ok=True)
        Path(f"{old}.lock").unlink(missing_ok=True)
