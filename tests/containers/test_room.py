"""Images whose hardened files do not fit, or only just: --grow, --max-size and what is refused."""

import random
import re
import time

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, patched, program, put, report
from tests.containers.helpers import harden_static, make_cpio, names, pipe, refusal, restored
from tests.containers.images import (
    EFI,
    LINUX,
    MIB,
    ext_field,
    genimage,
    make_disk,
    make_ext,
    make_fat,
    make_squashfs,
    partition_table,
    read_ext,
    read_fat,
)
from tests.support.cases import mostly_full
from tests.support.tools import run_tool

STATIC = "-static"


def nearly_full(directory, free_kib, *options):
    root = make_tree(directory / "root", dict.fromkeys("ab", program(STATIC)))
    options = ("-O", "^has_journal", *options)
    image = make_ext(directory / "ext", root, 3 * MIB, *options)
    free = int(ext_field(image, "Free blocks")) * int(ext_field(image, "Block size"))
    filler = put(directory / "filler", b"x" * (free - 1024 * free_kib))
    run_tool("debugfs", "-w", "-R", f"write {filler} filler", image)
    return image


def available(image, offset=0):
    """To a user other than root."""
    fields = ("Free blocks", "Reserved block count", "Block size")
    free, reserved, size = (int(ext_field(image, name, offset)) for name in fields)
    return (free - reserved) * size


@pytest.fixture(scope="module")
def needed(tmp_path_factory):
    """The KiB that hardening takes in that file system."""
    image = nearly_full(tmp_path_factory.mktemp("roomy"), 999)
    before = available(image)
    kpac(image, "--in-place")
    return (before - available(image)) // 1024


@pytest.mark.parametrize(
    ("spare", "said"),
    [(-10, r"lacks [\d,]+ bytes"), (10, r"would keep only [\d,]+ of its [\d,]+ free bytes")],
)
def test_too_little_room_is_refused_and_a_report_foresees_it(tmp_path, needed, spare, said):
    image = nearly_full(tmp_path, needed + spare)
    message = refusal(image)
    assert re.match(f"the file system {said}.*--grow SIZE", message)
    document = report(image, status=3)
    assert names(document) == {"a": "planned", "b": "planned", "ext": "failed"}
    assert document["files"][2]["reason"] == message.strip()
    assert names(report(image, "--grow=0")) == {"a": "planned", "b": "planned"}


def test_half_of_the_free_space_may_go(tmp_path, needed):
    image = nearly_full(tmp_path, 2 * needed + 4)
    kpac(image, "--in-place")
    assert int(ext_field(image, "Free blocks")) < 0.05 * int(ext_field(image, "Block count"))


@pytest.mark.parametrize(
    "options", mostly_full(["", "-O^extent,^64bit", "-b4096 -O^resize_inode"], "")
)
def test_a_file_system_grows_as_far_as_it_must_and_keeps_its_identity(tmp_path, options):
    old = nearly_full(tmp_path, 12, "-L", "root", *options.split())
    new = harden_static(old, tmp_path, "--grow=20M")
    run_tool("e2fsck", "-fn", new)
    assert 20 * MIB <= available(new) < 23 * MIB
    assert read_ext(new, "a") == hardened(STATIC)
    for name in ("Filesystem UUID", "Filesystem volume name", "Last write time"):
        assert ext_field(new, name) == ext_field(old, name)
    time.sleep(1.1)  # resize2fs would write the time.
    kpac(old, "-o", tmp_path / "later", "--grow=20M")
    assert (tmp_path / "later").read_bytes() == new.read_bytes()
    assert read_ext(restored(new), "a") == program(STATIC)


def test_growing_overwrites_no_data_after_the_file_system(tmp_path):
    image = nearly_full(tmp_path, 12)
    put(image, image.read_bytes() + b"a footer".rjust(4096, b"\0"))
    kpac(image, "--in-place", "--grow=1M")
    assert image.read_bytes().endswith(b"a footer") and available(image) >= MIB


def identities(table):
    partitions = table["partitions"]
    return table["id"], [[each.get(key) for key in ("type", "uuid", "name")] for each in partitions]


@pytest.mark.parametrize("label", ["dos", "gpt"])
@pytest.mark.parametrize("grow", [0, 6])
def test_partitions_grow_and_later_ones_move(tmp_path, label, grow):
    """With an MBR, the last three are logical. A blank MiB follows each."""
    ext, other = nearly_full(tmp_path, 12), put(tmp_path / "other", b"u-boot" * 999)
    layout = [(other, 1), (ext, 3), (other, 2), (ext, 3), (other, 1), (None, 3)]
    old = tmp_path / "card"
    make_disk(old, label, [(image, size, LINUX) for image, size in layout])
    assert refusal(old).startswith("partition2: the file system lacks")
    assert names(report(old, status=3))["partition2"] == "failed"
    new = harden_static(old, tmp_path, f"--grow={grow}M")
    assert "No errors" in run_tool("sfdisk", "--verify", new)
    if label == "gpt":
        assert "No problems" in run_tool("sgdisk", "--verify", new)
    before, after, data = partition_table(old), partition_table(new), new.read_bytes()
    assert identities(after) == identities(before) and data[32 << 10 :].startswith(b"a boot")
    parts = [(p["start"] * 512, p["size"] * 512) for p in after["partitions"] if p["type"] != "5"]
    for (start, size), (image, mib) in zip(parts, layout, strict=True):
        if image == ext:
            run_tool("e2fsck", "-fn", f"{new}?offset={start}")
            assert read_ext(new, "b", start) == hardened(STATIC)
            assert available(new, start) >= grow * MIB
        elif image:
            assert size == mib * MIB and data[start:].startswith(other.read_bytes())
    assert parts[1][1] == parts[3][1] == parts[5][1] > 3 * MIB, "slots of one size stay so"
    if (label, grow) == ("dos", 0):
        assert parts[2] == (7 * MIB, 2 * MIB), "the blank space before it is enough"


def test_data_outside_the_partitions_is_never_moved(tmp_path):
    card = tmp_path / "card"
    make_disk(card, "dos", [(nearly_full(tmp_path, 12), 3, LINUX)])
    put(card, patched(card.read_bytes(), 4 * MIB + 8192, b"bootcmd="))
    assert f"the data at byte {4 * MIB + 8192:,} is in no partition" in refusal(card, "--grow=2M")


CARD = """
image card.img {{
    hdimage {{ align = 1M  partition-table-type = "{table}" }}
    partition a {{ partition-type = 0x83  image = "ext" }}
    partition data {{ partition-type = 0x83  size = 64M }}
}}
"""


@pytest.mark.parametrize("table", ["mbr", "hybrid"])
def test_a_card_whose_last_partition_is_still_empty(tmp_path, table):
    nearly_full(tmp_path, 12)
    old = genimage(tmp_path, CARD.format(table=table))
    assert table != "mbr" or old.stat().st_size == 4 * MIB
    new = harden_static(old, tmp_path, "--grow=2M")
    assert read_ext(new, "a", MIB) == hardened(STATIC)
    with new.open("r+b") as file:  # As on a card.
        file.truncate(max(new.stat().st_size, 80 * MIB * (table == "mbr")))
    first, second = ((p["start"], p["size"]) for p in partition_table(new)["partitions"])
    assert sum(first) <= second[0] and second[1] * 512 == 64 * MIB
    in_mbr = run_tool("sfdisk", "--dump", "--label-nested=dos" * (table != "mbr") or "-q", new)
    assert re.search(rf"start= *{second[0]}, size= *{second[1]},", in_mbr)


@pytest.mark.parametrize(("bits", "mib"), [(12, 2), (16, 3), (32, 34)])
def test_a_full_fat_partition_grows_too(tmp_path, bits, mib):
    initramfs = make_cpio(make_tree(tmp_path / "root", {"init": program(STATIC)}))
    options = [f"-F{bits}", f"-s{2 if bits == 12 else 1}"]
    boot = make_fat(tmp_path / "boot", mib * MIB, put(tmp_path / "rd", initramfs), options=options)
    free = re.search(r"([\d ]+) bytes free", run_tool("mdir", "-i", boot))[1].replace(" ", "")
    filler = put(tmp_path / "filler", b"x" * (int(free) - 4096))
    run_tool("mcopy", "-i", boot, filler, "::")
    card = tmp_path / "card"
    make_disk(card, "dos", [(boot, mib, EFI)])
    assert refusal(card).startswith("partition1: the FAT file system lacks")
    kpac(card, "--in-place", "--grow=1M")
    (partition,) = partition_table(card)["partitions"]
    grown = put(tmp_path / "grown", card.read_bytes()[MIB:][: partition["size"] * 512])
    run_tool("fsck.fat", "-n", grown)
    assert pipe("cpio -i --to-stdout init", read_fat(grown, "rd")) == hardened(STATIC)
    assert read_fat(grown, "filler") == filler.read_bytes()
    run_tool("mcopy", "-i", grown, put(tmp_path / "more", bytes(4096)), "::")


@pytest.mark.parametrize("fill", [b"\0", b"\xff"])
def test_a_squashfs_does_not_outgrow_its_slot_unasked(tmp_path, fill):
    root = make_tree(tmp_path / "root", {"a": program(STATIC), "b": program(STATIC, "-DMISSED")})
    data = make_squashfs(tmp_path / "image", root).read_bytes()
    slot = put(tmp_path / "slot", data + fill * 4096)
    assert "the slot that the SquashFS image is padded to lacks" in refusal(slot)
    assert names(report(slot, status=3))["slot"] == "failed"
    kpac(slot, "--in-place", "--grow=0")
    assert pipe(f"unsquashfs -cat {slot} a", b"") == hardened(STATIC)


@pytest.mark.parametrize("kind", ["elf", "directory", "archive", "squashfs"])
def test_max_size_is_a_gate_on_the_whole_result_and_a_report_foresees_it(tmp_path, kind):
    root = make_tree(
        tmp_path / "root", {"app": program(), "noise": random.Random(1).randbytes(999)}
    )
    source = {
        "elf": lambda: root / "app",
        "directory": lambda: root,
        "archive": lambda: put(tmp_path / "in", pipe("gzip", make_cpio(root))),
        "squashfs": lambda: make_squashfs(tmp_path / "in", root),
    }[kind]()
    out = tmp_path / "out"
    said = kpac(source, "-o", out).stdout
    before, after = (sum(p.stat().st_size for p in [*t.glob("*")] or [t]) for t in (source, out))
    is_container = kind not in ("elf", "directory")
    assert (f"  container  {before:,} -> {after:,} bytes" in said) == is_container
    for path in (source, out):
        sizes = report(path, f"--max-size={after}")["input"]["size"]
        assert sizes == {"before": before if path == source else after, "after": after}
        (failure,) = report(path, f"--max-size={after - 1}", status=1)["gate_failures"]
        assert failure["gate"] == "max-size" and "which is 1 over" in failure["message"]
    said = kpac(source, "-o", tmp_path / "kept", f"--max-size={after - 1}", status=1).stderr
    assert f"the result takes {after:,} bytes" in said and (tmp_path / "kept").exists()
