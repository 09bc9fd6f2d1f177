"""ext2, ext3 and ext4 images, made by mke2fs and judged by e2fsck, dumpe2fs and debugfs."""

import re

import pytest

from kpac_rewrite.containers.formats import libext2fs, tools
from tests.cli.helpers import hardened, kpac, make_tree, program, put, report
from tests.containers import rootfs
from tests.containers.helpers import (
    harden_and_check,
    make_tar,
    names,
    read_tar,
    refusal,
    shell,
)
from tests.containers.images import MIB, holes, make_ext, read_ext
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

VARIANTS = {
    "ext2": "-t ext2 -b 1024",
    "ext3": "-t ext3",
    "ext4": "-t ext4 -b 4096",
    "uncommon": "-t ext4 -O inline_data,bigalloc,^64bit,^metadata_csum,^has_journal -C 16384",
}
LABEL = "system_u:object_r:bin_t:s0"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    require("mke2fs", "debugfs")
    directory = tmp_path_factory.mktemp("ext")
    steps = [
        f"mke2fs -q {flags} -L root -d root {name} 12M; "
        f"debugfs -w -R 'ea_set bin/setuid security.selinux {LABEL}' {name}"
        for name, flags in VARIANTS.items()
    ]
    shell("\n".join(["rootfs build root program", *steps]), directory)
    return directory


def inodes(image):
    """What debugfs says of each inode, and of each directory's entries."""
    script = "".join(f"stat <{number}>\nls -p <{number}>\n" for number in range(1, 80))
    return run_tool("debugfs", "-f", "-", image, input=script).split("debugfs: ")


def without_extent(text):
    text = re.sub(r"(Size|Blockcount|checksum): \w+", "", text.partition("BLOCKS:")[0])
    return text.partition("EXTENTS:")[0]


@pytest.mark.parametrize("variant", mostly_full(VARIANTS, "ext2", "ext4"))
def test_only_the_programs_blocks_and_sizes_change(images, tmp_path, variant):
    old = images / variant
    new = harden_and_check(old, tmp_path)
    run_tool("e2fsck", "-fn", new)
    assert new.stat().st_size == old.stat().st_size
    for name in rootfs.PROGRAMS:
        assert read_ext(new, name) == hardened()

    sizes = f"/{len(hardened())}/", f"/{len(program())}/"
    before, after = inodes(old), [each.replace(*sizes) for each in inodes(new)]
    changed = [(a, b) for a, b in zip(before, after, strict=True) if a != b]
    assert len(changed) == len(rootfs.PROGRAMS) - 1
    assert all(without_extent(a) == without_extent(b) for a, b in changed)
    assert all(text in "".join(b for _, b in changed) for text in (LABEL, "capability", "06755"))
    headers = [set(run_tool("dumpe2fs", "-h", each).splitlines()) for each in (old, new)]
    assert {line.split(":")[0] for line in headers[0] ^ headers[1]} <= {"Free blocks", "Checksum"}


def test_holes_stay_holes_and_written_zeros_stay_written(tmp_path):
    old = make_ext(tmp_path / "old", make_tree(tmp_path / "root", {"app": program()}), 256 * MIB)
    with old.open("r+b") as file:
        file.seek(200 * MIB)
        file.write(bytes(MIB))
    kpac(old, "-o", tmp_path / "new")
    before, after = (sum(end - start for start, end in holes(p)) for p in (old, tmp_path / "new"))
    assert 200 * MIB < before - 2 * len(hardened()) < after <= before
    assert not any(start <= 200 * MIB < end for start, end in holes(tmp_path / "new"))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("sif app links_count 5", "e2fsck finds the file system damaged (Inode 12 ref count"),
        ("feature needs_recovery", "not unmounted"),
        ("feature shared_blocks", "unshare"),
        ("feature quota", "tune2fs"),
        ("feature FEATURE_C20", "e2fsck lacks (FEATURE_C20); install a newer e2fsprogs"),
        ("ssv blocks_count 99999", "truncated"),
    ],
)
def test_unsound_file_system_is_refused(tmp_path, command, cause):
    root = make_tree(tmp_path / "root", {"app": program()})
    image = make_ext(tmp_path / "image", root, 4 * MIB, "-b", "4096")
    run_tool("debugfs", "-w", "-R", command, image)
    assert cause in refusal(image)


def test_rules_see_attributes_neighbours_and_flags(tmp_path):
    files = dict.fromkeys(("ima", "boot/loader", "lib/a.so", "verity", "secret/app"), program())
    files |= {"lib/.a.so.hmac": b"0", "inner.tar": make_tar({"app": program()})}
    image = make_ext(tmp_path / "image", make_tree(tmp_path / "root", files), 4 * MIB)
    script = "feature verity\nea_set ima security.ima x\nsif verity flags 0x180000\n"
    run_tool("debugfs", "-w", "-f", "-", image, input=script)
    kpac(image, "--in-place", "--exclude=secret")
    assert names(report(image, "--exclude=secret")) == {
        "boot/loader": "boot",
        "ima": "signed",
        "inner.tar!app": "hardened",
        "lib/a.so": "self-checking",
        "secret/app": "excluded",
        "verity": "unsupported",
    }
    assert read_tar(read_ext(image, "inner.tar")) == {"app": hardened()}


@pytest.mark.parametrize("inode_size", ["128", "256"])  # With 128, attributes take a block.
def test_stale_ima_attribute_is_removed(tmp_path, inode_size):
    root = make_tree(tmp_path / "root", dict.fromkeys("ab", program()))
    image = make_ext(tmp_path / "image", root, 4 * MIB, "-I", inode_size)
    script = (
        f"ea_set a security.ima x\nea_set b security.ima x\nea_set b security.selinux {LABEL}\n"
    )
    run_tool("debugfs", "-w", "-f", "-", image, input=script)
    assert "removed the stale security.ima" in kpac(image, "--in-place", "--include=*").stderr
    listed = run_tool("debugfs", "-f", "-", image, input="ea_list a\nea_list b\n")
    assert LABEL in listed and "security.ima" not in listed
    assert read_ext(image, "a") == read_ext(image, "b") == hardened()


def test_appended_hash_tree_holds_the_image_until_the_rule_is_off(tmp_path):
    image = make_ext(tmp_path / "image", make_tree(tmp_path / "root", {"app": program()}), 4 * MIB)
    run_tool(
        "veritysetup", "format", image, image, f"--hash-offset={4 * MIB}", "--data-blocks=1024"
    )
    before = image.read_bytes()
    assert "dm-verity" in kpac(image, "--in-place", "--fail-under=1", status=1).stderr
    assert image.read_bytes() == before
    assert "removed the dm-verity" in kpac(image, "--in-place", "--ignore-rule=signed").stderr
    assert image.read_bytes()[4 * MIB :] == bytes(len(before) - 4 * MIB)
    assert read_ext(image, "app") == hardened()


def test_missing_tool_or_library_is_named_with_its_package(images, tmp_path, monkeypatch):
    image = put(tmp_path / "root/image", (images / "ext4").read_bytes())
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.setattr(tools, "_SYSTEM_DIRECTORIES", ())
        assert refusal(image) == "e2fsck is not installed; install the package e2fsprogs\n"
        assert "not opened: image: e2fsck is not" in kpac(image.parent, "--in-place").stderr
    monkeypatch.setattr(libext2fs, "_LIBRARY", "libabsent.so")
    libext2fs.library.cache_clear()
    assert "install the package e2fsprogs" in refusal(image)
