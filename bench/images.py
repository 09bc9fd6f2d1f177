"""Memory and time for each format of image: with ten times the files, and filled to nearly 4 GiB.

python -m bench.images [--formats card,ubi] [--copies 1,10] [--fill-mib 3840]
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from bench.process import cost_of
from tests.containers import images
from tests.containers.images import EFI, LINUX, MIB
from tests.support import debian
from tests.support.tools import run_tool
from tests.support.trees import KPAC_REWRITE

PROGRAMS = 12
"""In each copy. So few leave most of the time to the format, and not to the rewriter."""
FILLER_MIB = 256


def card(root, out):
    boot, system = images.make_fat(out.with_name("boot"), 32 * MIB), ext(root, out.with_name("ext"))
    images.make_disk(out, "dos", [(boot, 32, EFI), (system, 4096, LINUX)])
    system.unlink()


def ext(root, out):
    return images.make_ext(out, root, 4096 * MIB, "-N40000")


def sparse(root, out):
    run_tool("img2simg", raw := ext(root, out.with_name("ext")), out)
    raw.unlink()


def fat(root, out):
    images.make_fat(out, 4096 * MIB)
    run_tool("mcopy", "-s", "-Do", "-i", out, root, "::")


def squashfs(root, out):
    images.make_squashfs(out, root, "-comp", "lz4", "-no-duplicates")


def erofs(root, out):
    images.make_erofs(out, root)


def ubi(root, out):
    inside = images.make_ubifs(out.with_name("ubifs"), root, "-xnone", most=40000)
    images.make_ubi(out, {"rootfs": {"image": inside, "vol_flags": "autoresize"}})
    inside.unlink()


def u_boot(root, out):
    """mkimage takes under 2 GiB."""
    run_tool(
        "sh",
        "-c",
        "find . ! -name 'filler[7-9]' ! -name 'filler??' | cpio -o -H newc --quiet >../cpio",
        cwd=root,
    )
    run_tool("mkimage", "-A", "arm64", "-T", "ramdisk", "-d", out.with_name("cpio"), out)
    out.with_name("cpio").unlink()


FORMATS = {each.__name__: each for each in (card, sparse, fat, squashfs, erofs, ubi, u_boot)}


def make_root(root, copies, fill_mib):
    """Real copies, since hard links would be hardened only once. FAT has no symlinks."""
    source = debian.shell_root()
    files = [path for path in sorted(source.rglob("*")) if path.is_file() and not path.is_symlink()]
    programs = [path for path in files if path.read_bytes().startswith(b"\x7fELF")]
    for path in set(files) - set(programs[PROGRAMS:]):
        for copy in range(copies):
            (target := root / str(copy) / path.relative_to(source)).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, target)
    for number in range(fill_mib // FILLER_MIB):
        with (root / f"filler{number}").open("wb") as file:
            for _ in range(FILLER_MIB // 16):
                file.write(b"x" + (noise := os.urandom(MIB - 1)) + (b"x" + noise) * 15)
    return sum(1 for _ in root.rglob("*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--copies", default="1,10")
    parser.add_argument("--fill-mib", type=int, default=3840, help="0 leaves that case out")
    arguments = parser.parse_args()
    cases = [(int(each), 0) for each in arguments.copies.split(",") if each]
    print("format      files  filler MiB  CPU s  peak MiB")
    for copies, fill in cases + [(1, arguments.fill_mib)] * bool(arguments.fill_mib):
        with tempfile.TemporaryDirectory() as directory:
            scratch = Path(directory)
            files = make_root(scratch / "root", copies, fill)
            for name in arguments.formats.split(","):
                FORMATS[name](scratch / "root", image := scratch / name)
                _, cpu, peak = cost_of([*KPAC_REWRITE, image, "-q", "--in-place", "--grow=0"])
                image.unlink()
                print(f"{name:9} {files:7,} {fill:11,} {cpu:6.1f} {peak / MIB:9.0f}", flush=True)


if __name__ == "__main__":
    main()
