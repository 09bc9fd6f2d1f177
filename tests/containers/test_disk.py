"""Partitioned images, made by sfdisk."""

import random

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, patched, program, put, report
from tests.containers.helpers import harden_and_check, make_cpio, names, pipe, refusal
from tests.containers.images import (
    EFI,
    LINUX,
    MIB,
    holes,
    make_disk,
    make_ext,
    make_fat,
    make_squashfs,
    read_ext,
)
from tests.support.cases import mostly_full
from tests.support.tools import run_tool


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("partitions")
    root = make_tree(directory / "root", {"app": program()})
    make_fat(directory / "fat", MIB, put(directory / "config.txt", b"arm_64bit=1"))
    put(directory / "raw with a program", bytes(512) + program())
    make_ext(directory / "ext", root, 2 * MIB, "-O", "^has_journal")
    make_squashfs(directory / "squashfs", root)
    put(directory / "cpio", make_cpio(root))
    put(directory / "raw", b"u-boot" * 100)
    put(directory / "f2fs", bytes(1024) + b"\x10\x20\xf5\xf2")
    return directory


@pytest.mark.parametrize(("label", "numbers"), [("dos", (5, 6, 7)), ("gpt", (4, 5, 6))])
def test_only_the_file_systems_change(parts, tmp_path, label, numbers):
    contents = [
        parts / "fat",
        parts / "raw",
        None,
        parts / "ext",
        parts / "squashfs",
        parts / "cpio",
    ]
    old = tmp_path / "old"
    offsets = make_disk(old, label, [(each, 2, LINUX) for each in contents])
    new = harden_and_check(old, tmp_path)
    document = report(new)
    assert document["input"]["kind"] == "disk"
    assert names(document) == {"partition2": "boot"} | {
        f"partition{number}!app": "hardened" for number in numbers
    }
    ext, squashfs, cpio = offsets[3:]
    run_tool("e2fsck", "-fn", f"{new}?offset={ext}")
    assert read_ext(new, "app", ext) == hardened()
    assert pipe(f"unsquashfs -o {squashfs} -cat {new} app", b"") == hardened()
    assert pipe("cpio -i --to-stdout app", new.read_bytes()[cpio:][: MIB // 2]) == hardened()

    def around(path):
        data = bytearray(path.read_bytes())
        for offset in (ext, squashfs, cpio):
            data[offset : offset + 2 * MIB] = bytes(2 * MIB)
        return data

    assert around(new) == around(old)
    assert holes(new)[:4] == holes(old)[:4]
    assert "No errors" in run_tool("sfdisk", "--verify", new)


@pytest.mark.parametrize("compressor", mostly_full(["xz -0", "gzip", "zstd"], "xz -0"))
def test_compressed_image(parts, tmp_path, compressor):
    plain = tmp_path / "plain"
    make_disk(plain, "dos", [(parts / "fat", 1, EFI), (parts / "ext", 9, LINUX)])
    packed = put(tmp_path / "sdcard", pipe(compressor, plain.read_bytes()))
    new = tmp_path / "new"
    # The blank 9 MiB count for little, and fill whole blocks of xz.
    kpac(packed, "-o", new, "--compress-level=1", "--max-expanded=8M")
    kpac("verify", new, "--original", packed)
    kpac(plain, "--in-place")
    assert pipe(f"{compressor.split()[0]} -d", new.read_bytes()) == plain.read_bytes()
    assert names(report(new)) == names(report(plain))
    assert "limit" in refusal(packed, "--max-expanded=1M")


@pytest.mark.parametrize("name", ["raw with a program", "f2fs"])
def test_partition_that_may_hold_programs_fails_a_gate(parts, tmp_path, name):
    image = tmp_path / "image"
    make_disk(image, "gpt", [(parts / name, 1, LINUX), (parts / "ext", 2, LINUX)])
    done = kpac(image, "--in-place", "--fail-under=50", status=1)
    assert "gate failed: partition1 was not opened" in done.stderr
    kpac("report", image, "--fail-under=50", "--exclude=partition1")


def test_full_partition_is_refused_with_what_it_lacks(tmp_path):
    root = make_tree(tmp_path / "root", {"app": program("-static")})
    slack = MIB - make_squashfs(tmp_path / "squashfs", root).stat().st_size
    put(root / "filler", random.Random(1).randbytes(slack - 4096))
    image = tmp_path / "image"
    make_disk(image, "dos", [(make_squashfs(tmp_path / "squashfs", root), 1, LINUX)])
    kpac(tmp_path / "squashfs", "--in-place", "--compress-level=1")
    lacks = (tmp_path / "squashfs").stat().st_size - MIB
    assert f"partition1 lacks {lacks:,} bytes" in refusal(image, "--compress-level=1")


def test_damage_anywhere_refuses_the_whole_image(parts, tmp_path):
    image = tmp_path / "image"
    layout = [(parts / "squashfs", 1, LINUX), (parts / "ext", 2, LINUX)]
    _, ext = make_disk(image, "gpt", layout)
    data = image.read_bytes()
    assert "header does not match" in refusal(put(image, patched(data, 512 + 40, b"\1")))
    assert "entries do not match" in refusal(put(image, patched(data, 1024 + 60, b"\1")))
    assert "partition2: e2fsck finds" in refusal(put(image, patched(data, ext + 1024 + 120, b"x")))
    assert "partition2: truncated" in refusal(put(image, data[: ext + MIB]))
    assert "partition2 starts beyond" in refusal(put(image, data[:ext]))
    make_disk(image, "dos", layout)
    assert "overlaps" in refusal(put(image, patched(image.read_bytes(), 446 + 13, b"\x20")))


def test_verity_partition_holds_the_image_and_only_a_stale_one_goes(parts, tmp_path):
    for data in ("ext", "fat"):
        run_tool("veritysetup", "format", parts / data, tmp_path / f"{data}.hash")
    contents = [parts / "fat", tmp_path / "fat.hash", parts / "ext", tmp_path / "ext.hash"]
    image = tmp_path / "image"
    _, kept, ext, stale = make_disk(image, "gpt", [(each, 2, LINUX) for each in contents])
    before = image.read_bytes()
    assert "dm-verity" in kpac(image, "--in-place").stderr
    assert image.read_bytes() == before
    assert "removed the dm-verity" in kpac(image, "--in-place", "--ignore-rule=signed").stderr
    after = image.read_bytes()
    assert after[:ext] == before[:ext] and after[kept:].startswith(b"verity")
    assert after[stale:][: 2 * MIB] == bytes(2 * MIB)
    assert read_ext(image, "app", ext) == hardened()


def test_verity_over_an_excluded_partition_does_not_hold_the_others(parts, tmp_path):
    run_tool("veritysetup", "format", parts / "squashfs", tmp_path / "hash")
    contents, image = [parts / "squashfs", tmp_path / "hash", parts / "ext"], tmp_path / "image"
    *_, ext = make_disk(image, "gpt", [(each, 2, LINUX) for each in contents])
    before = image.read_bytes()
    assert "dm-verity" not in kpac(image, "--in-place", "--exclude=partition1").stderr
    assert image.read_bytes()[:ext] == before[:ext] and read_ext(image, "app", ext) == hardened()


def test_image_in_a_directory_keeps_its_holes_and_its_block_map_is_named(parts, tmp_path):
    root = make_tree(tmp_path / "deploy", {"sd.wic.bmap": b"<bmap/>"})
    make_disk(root / "sd.wic", "dos", [(parts / "ext", 40, LINUX)])
    assert "sd.wic.bmap no longer matches" in kpac(root, "--in-place").stderr
    assert names(report(root)) == {"sd.wic!partition1!app": "hardened"}
    assert (root / "sd.wic").stat().st_blocks * 512 < MIB


def test_an_earlier_file_system_s_superblock_does_not_hide_the_partitions(parts, tmp_path):
    image = tmp_path / "sd.img"
    (offset,) = make_disk(image, "dos", [(parts / "ext", 2, LINUX)])
    stale = make_ext(tmp_path / "stale", make_tree(tmp_path / "empty", {}), MIB, kind="ext2")
    put(image, patched(image.read_bytes(), 512, stale.read_bytes()[512:]))
    run_tool("e2fsck", "-fn", image)
    kpac(image, "--in-place")
    assert read_ext(image, "app", offset) == hardened()


def test_a_table_of_empty_partitions_does_not_hide_the_file_system(parts, tmp_path):
    make_disk(tmp_path / "table", "dos", [(None, 1, LINUX)])
    table = (tmp_path / "table").read_bytes()[:512]
    image = put(tmp_path / "sd.img", patched((parts / "ext").read_bytes(), 0, table))
    kpac(image, "--in-place")
    assert read_ext(image, "app") == hardened()


@pytest.mark.parametrize(
    ("place", "mib", "algorithm"),
    [
        ("after", 3, "sha256"),
        ("after", 64, "sha256"),
        ("after", 3, "sha1"),
        ("beside", 3, "sha512"),
    ],
)
def test_a_hash_tree_without_a_superblock_holds_the_image(parts, tmp_path, place, mib, algorithm):
    image = make_ext(tmp_path / "ext", parts / "root", mib * MIB, kind="ext2")
    command = [
        "veritysetup",
        "format",
        "--no-superblock",
        f"--hash={algorithm}",
        "--salt=5a",
        image,
    ]
    if place == "after":
        run_tool(*command, image, f"--hash-offset={mib * MIB}")
    else:
        run_tool(*command, tree := tmp_path / "tree")
        make_disk(disk := tmp_path / "disk", "gpt", [(image, 8, LINUX), (tree, 1, LINUX)])
        image = disk
    assert "a change would break the dm-verity" in kpac(image, "--in-place").stderr
    assert list(names(report(image)).values()) == ["signed"]


@pytest.mark.parametrize("mib", [3, 64])
def test_stale_data_after_a_file_system_is_no_hash_tree(parts, tmp_path, mib):
    image = make_ext(tmp_path / "ext", parts / "root", mib * MIB, kind="ext2")
    with image.open("ab") as file:
        file.write(random.Random(1).randbytes(MIB))
    assert names(report(image)) == {"app": "planned"}
