"""UBI and UBIFS, held to what ubinize and mkfs.ubifs make. test_mounting.py mounts them."""

import io
import random
from contextlib import ExitStack

import pytest

from kpac_rewrite.containers.budget import Budget
from kpac_rewrite.containers.container import Writing
from kpac_rewrite.containers.formats.ubifs import Ubifs
from kpac_rewrite.containers.views import Bytes, FileSink
from tests.cli.helpers import kpac, make_tree, patched, program, put, report
from tests.containers.helpers import flipped, harden_static, names, refusal, restored, shell
from tests.containers.images import make_squashfs, make_ubi, make_ubifs
from tests.support.cases import mostly_full
from tests.support.tools import require

GEOMETRIES = {
    "NAND": "-m 2048 -e 126976 -c 200",
    "large NAND": "-m 4096 -e 253952 -c 4000 -x zlib -f 5 -F",
    "NOR": "-m 8 -e 65408 -c 300 -x none",
    "many small blocks": "-m 512 -e 15360 -c 60000 -x zstd",
}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_with_no_change_the_bytes_are_those_of_mkfs(tmp_path, geometry):
    require("mkfs.ubifs")
    put(tmp_path / "noise", random.Random(1).randbytes(900_000))
    script = (
        f"rootfs build root program; cp noise root; mkfs.ubifs {GEOMETRIES[geometry]} -r root old"
    )
    shell(script, tmp_path)
    data, out = (tmp_path / "old").read_bytes(), io.BytesIO()
    with ExitStack() as stack:
        writing = Writing(None, None, 1, frozenset(), lambda *_: None, print)
        Ubifs(Bytes(data), Budget(len(data), None), stack).write(FileSink(out, False), writing)
    assert out.getvalue() == data


@pytest.mark.parametrize("compression", mostly_full(["lzo", "zlib", "zstd", "none"], "lzo"))
def test_files_are_hardened_and_restored(tmp_path, compression):
    root = make_tree(tmp_path / "root", {"bin/app": program("-static"), "text": b"text"})
    old = make_ubifs(tmp_path / "old", root, "-x", compression)
    new = harden_static(old, tmp_path)
    assert names(report(new)) == {"bin/app": "hardened"}
    assert restored(new).stat().st_size == old.stat().st_size


@pytest.fixture
def volumes(tmp_path):
    root = make_tree(
        tmp_path / "root", {f"app{n}": program("-static", f"-DN={n}") for n in range(2)}
    )
    return {
        "kernel": {"image": put(tmp_path / "kernel", b"kernel" * 30000), "vol_type": "static"},
        "fixed": {"image": make_squashfs(tmp_path / "fixed", root, "-noD"), "vol_type": "static"},
        "empty": {"vol_size": "1MiB"},
        "rootfs": {
            "image": make_ubifs(tmp_path / "rootfs", root, "-xnone"),
            "vol_flags": "autoresize",
        },
    }


def test_the_image_is_what_ubinize_makes_of_the_hardened_volumes(tmp_path, volumes):
    new = harden_static(make_ubi(tmp_path / "old", volumes), tmp_path)
    assert names(report(new)) == {"kernel": "boot"} | {
        f"{volume}!app{n}": "hardened" for volume in ("fixed", "rootfs") for n in range(2)
    }
    for name in ("fixed", "rootfs"):
        kpac(volumes[name]["image"], "--in-place")
    assert new.read_bytes() == make_ubi(tmp_path / "anew", volumes).read_bytes()
    restored(new)


def test_a_volume_of_a_given_size_grows_only_on_request(tmp_path):
    root = make_tree(tmp_path / "root", {f"app{n}": program("-static") for n in range(8)})
    inside = make_ubifs(tmp_path / "rootfs", root, "-xnone")
    volume = {"image": inside, "vol_size": inside.stat().st_size + 126976}
    image = make_ubi(tmp_path / "image", {"rootfs": volume})
    assert refusal(image).startswith("the volume rootfs ")
    kpac(image, "--in-place", "--grow=1M")
    kpac(inside, "--in-place")
    volume["vol_size"] = inside.stat().st_size + (1 << 20)
    assert image.read_bytes() == make_ubi(tmp_path / "anew", {"rootfs": volume}).read_bytes()
    blocks = inside.stat().st_size // 126976
    tight = make_ubifs(tmp_path / "tight", root, "-xnone", most=blocks - 1)
    assert "a larger --max-leb-cnt" in refusal(tight, "--grow=0")


def test_damaged_and_used_images_are_refused(tmp_path, volumes):
    image, inside = make_ubi(tmp_path / "image", volumes), volumes["rootfs"]["image"]
    data = image.read_bytes()
    assert "header at byte 0 does not match" in refusal(put(image, patched(data, 9, b"x")))
    assert "fixed does not match the checksums" in refusal(put(image, flipped(data)))
    assert "truncated" in refusal(put(image, data[:-999]))
    swapped = data[: 2 << 17] + data[3 << 17 : 4 << 17] + data[2 << 17 : 3 << 17] + data[4 << 17 :]
    assert "has been in use" in refusal(put(image, swapped))
    data = inside.read_bytes()
    assert "does not match its checksum" in refusal(put(image, flipped(data)))
    assert "has been mounted" in refusal(
        put(image, patched(data, 126976 + 2048, data[126976:][:512]))
    )
