"""tar and cpio archives, made and read back by the usual tools."""

import gzip
import lzma
import os
import random
import re
import struct
import tarfile
import zlib

import pytest

from kpac_rewrite.containers.walk import elf_files
from tests.cli.helpers import (
    by_path,
    contents,
    hardened,
    kpac,
    make_tree,
    program,
    put,
    report,
    spawn,
)
from tests.containers import rootfs
from tests.containers.helpers import (
    flipped,
    harden_and_check,
    load,
    make_cpio,
    make_tar,
    pipe,
    read_tar,
    refusal,
    shell,
)
from tests.containers.images import MIB, holes, make_ext
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

XATTRS = "--xattrs --xattrs-include='*'"
UNTAR = f"tar {XATTRS} --numeric-owner -xpf -"
UNCPIO = "cpio -idm --quiet"
DIALECTS = {
    "gnu": ("tar --format=gnu -cf - .", UNTAR),
    "ustar": ("tar --format=ustar -cf - .", UNTAR),
    "pax": (f"tar --format=posix {XATTRS} -cf - .", UNTAR),
    "newc": ("find . | cpio -o -H newc --quiet", UNCPIO),
    "crc": ("find . | cpio -o -H crc --quiet", UNCPIO),
    "odc": ("find . | cpio -o -H odc --reproducible --quiet", UNCPIO),
    "binary": ("find . | cpio -o -H bin --reproducible --quiet", UNCPIO),
    "libarchive": ("bsdtar --format=newc -cf - .", UNCPIO),
}
COMPRESSORS = ["gzip -9", "xz --check=crc32", "lzma", "bzip2", "zstd", "pzstd -c", "lz4", "lz4 -l"]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    require("cpio", "bsdtar")
    directory = tmp_path_factory.mktemp("archives")
    steps = (f"{pack} >../{name}" for name, (pack, _) in DIALECTS.items())
    shell("\n".join(["rootfs build root program", "cd root", *steps]), directory)
    return directory


def listing(path):
    """Every member in order, with all its fields but its size."""
    if path.read_bytes()[257:262] == b"ustar":  # libarchive balks at GNU's non-UTF-8 pax names.
        with tarfile.open(path) as archive:
            return [
                (each.get_info() | {"size": 0, "chksum": 0}, each.pax_headers) for each in archive
            ]
    text = run_tool("bsdtar", "-cf", "-", "--format=mtree", "--options=!size", f"@{path}")
    return run_tool("bsdtar", "-tf", path), text


@pytest.mark.parametrize("dialect", mostly_full(DIALECTS, "gnu", "pax", "newc", "binary"))
def test_all_metadata_survives_and_two_runs_agree(archives, tmp_path, dialect):
    original, unpack = archives / dialect, DIALECTS[dialect][1]
    kpac(original, "-o", tmp_path / "first")
    kpac(put(tmp_path / "second", original.read_bytes()), "--in-place")
    kpac(tmp_path / "first", "-o", tmp_path / "third")
    assert len({(tmp_path / name).read_bytes() for name in ("first", "second", "third")}) == 1
    assert listing(tmp_path / "first") == listing(original)
    script = f"""
        mkdir old new; (cd old; {unpack} <{original}); (cd new; {unpack} <../first)
        rootfs snapshot old >before; rootfs snapshot new >after
    """
    assert shell(script, tmp_path).stderr == ""
    before, after = load(tmp_path / "before"), load(tmp_path / "after")
    if unpack == UNCPIO:  # GNU cpio does not restore these times. The listing has compared them.
        for each in (*before.values(), *after.values()):
            each["time"] *= each["mode"][0] == "-"
    assert after == rootfs.with_programs(before, hardened())
    assert after["sbin/linked too"]["same as"] == "bin/linked"
    assert dialect != "pax" or "security.capability" in after["bin/capable"]["xattrs"]
    files = by_path(report(tmp_path / "first"))
    assert len(files) == len(rootfs.PROGRAMS) - 1
    assert files["bin/linked"]["links"] == ["sbin/linked too"]


@pytest.mark.parametrize("dialect", mostly_full(DIALECTS, "pax", "odc"))
def test_source_date_epoch_clamps_later_times_only(archives, tmp_path, dialect):
    epoch = rootfs.TIME + 5
    kpac(archives / dialect, "-o", tmp_path / "out", env={"SOURCE_DATE_EPOCH": str(epoch)})

    def members(path):
        if DIALECTS[dialect][1] == UNCPIO:
            path = put(tmp_path / "converted", pipe(f"bsdtar -cf - --format=gnutar @{path}", b""))
        with tarfile.open(path) as archive:
            return archive.getmembers()

    before, after = members(archives / dialect), members(tmp_path / "out")
    assert [each.mtime for each in after] == [min(each.mtime, epoch) for each in before]
    assert min(each.mtime for each in after) < epoch < max(each.mtime for each in before)
    assert all(float(each.pax_headers.get("ctime", 0)) <= epoch for each in after)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_compression_is_kept_and_reproducible(tmp_path, compressor):
    files = {"zeros": bytes(9 << 20 if "lz4" in compressor else 2 << 20), "app": program()}
    original = put(tmp_path / "in", pipe(compressor, make_tar(files)))
    for name in ("first", "second"):
        kpac(original, "-o", tmp_path / name)
    output = (tmp_path / "first").read_bytes()
    assert output == (tmp_path / "second").read_bytes()
    tool = compressor.split()[0].removeprefix("p")
    assert read_tar(pipe(f"{tool} -dc", output)) == files | {"app": hardened()}
    # The magic; for xz the kind of check too, and for gzip the level and a time of zero.
    same = {"xz": 8, "gzip": 9}.get(tool, 4)
    assert compressor == "pzstd -c" or output[:same] == original.read_bytes()[:same]


@pytest.mark.parametrize("tool", ["xz", "zstd"])
def test_cores_change_no_byte_of_a_large_archive(tmp_path, tool):
    files = {"app": program(), "data": random.Random(1).randbytes(1000) * 10_000}
    original = put(tmp_path / "in", pipe(f"{tool} -1", make_tar(files)))
    kpac(original, "-o", tmp_path / "one", "--compress-level=1")
    spawn(original, "-o", tmp_path / "three", "--compress-level=1", "-j3")
    output = (tmp_path / "three").read_bytes()
    assert output == (tmp_path / "one").read_bytes()
    assert read_tar(pipe(f"{tool} -dc", output)) == files | {"app": hardened()}
    if tool == "xz":  # One stream of four blocks.
        assert "\nfile\t1\t4\t" in run_tool("xz", "--robot", "--list", tmp_path / "three")


def _gzip_that_passes_for_tar(plain):
    """Its extra field makes the first 512 bytes add up, as a rare stream's do by chance."""
    head = bytearray(b"\x1f\x8b\x08\x04" + bytes(6) + struct.pack("<H", 500) + bytes(500))
    head[148:156] = b"%06o\0 " % (sum(head) + 8 * ord(" "))
    assert tarfile.TarInfo.frombuf(bytes(head), "utf-8", "surrogateescape")
    return bytes(head) + zlib.compress(plain, wbits=31)[10:]


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda plain: pipe("pixz", plain), "pixz -d"),
        (lambda plain: pipe("zstd --long=31", plain), "zstd -d"),
        (lambda plain: pipe("zstd", plain) + b"\x5e\x2a\x4d\x18\1\0\0\0x", "zstd -d"),
        (lambda plain: pipe("xz", plain[:999]) + bytes(8) + pipe("xz", plain[999:]), "xz -d"),
        (_gzip_that_passes_for_tar, "gzip -d"),
    ],
    ids=["pixz", "long window", "seek table", "stream padding", "like a tar header"],
)
def test_unusual_but_sound_compression(tmp_path, pack, unpack):
    archive = put(tmp_path / "in", pack(make_tar({"app": program()})))
    kpac(archive, "--in-place")
    assert read_tar(pipe(unpack, archive.read_bytes())) == {"app": hardened()}


@pytest.mark.parametrize("name", ["]", "BZh91AY&SY", "hsqs", "070701", "PK\3\4", "UBI#\1"])
def test_first_name_may_look_like_a_magic_number(tmp_path, name):
    archive = put(tmp_path / "in", make_tar({name: program()}))
    kpac(archive, "--in-place")
    assert archive.read_bytes().rstrip(b"\0") == make_tar({name: hardened()}).rstrip(b"\0")


def test_damaged_member_gets_no_new_checksum(archives, tmp_path):
    bad = put(tmp_path / "bad", flipped((archives / "crc").read_bytes()))
    assert "does not match the checksum in its header" in refusal(bad)
    kpac("report", bad, status=3)


def test_compress_level(tmp_path):
    original = put(tmp_path / "in", gzip.compress(make_tar({"app": program("-static")})))
    kpac(original, "-o", tmp_path / "fast", "--compress-level", "1")
    kpac(original, "-o", tmp_path / "small", "--compress-level", "19")
    assert (tmp_path / "small").stat().st_size < (tmp_path / "fast").stat().st_size


def test_archive_split_over_streams_and_archives_joined(tmp_path):
    data = make_tar({"a": program()}) + make_tar({"b": program()})
    original = put(tmp_path / "in", gzip.compress(data[:5000]) + gzip.compress(data[5000:]))
    kpac(original, "--in-place")
    assert read_tar(original.read_bytes()) == {"a": hardened(), "b": hardened()}


def test_initramfs_of_several_parts(tmp_path):
    early, main, late = (
        make_cpio(make_tree(tmp_path / name, {name: data}))
        for name, data in (("early", b"microcode"), ("main", program()), ("late", program()))
    )
    packed = lzma.compress(main, check=lzma.CHECK_CRC32)
    bootconfig = b"a=b\0" + (4).to_bytes(4, "little") + bytes(4) + b"#BOOTCONFIG\n"
    image = put(tmp_path / "image", early + packed + bytes(-len(packed) % 4) + late + bootconfig)
    kpac(image, "--in-place")
    data = image.read_bytes()
    assert data.startswith(early) and data.endswith(bootconfig) and len(data) % 4 == 0
    stream = lzma.LZMADecompressor()
    assert pipe("cpio -i --to-stdout main", stream.decompress(data[len(early) :])) == hardened()
    rest = stream.unused_data.lstrip(b"\0")
    assert (len(data) - len(rest)) % 4 == 0
    assert pipe("cpio -i --to-stdout late", rest) == hardened()


SPARSE = ["--format=gnu", *(f"--sparse-version={v}" for v in ("0.0", "0.1", "1.0"))]


@pytest.mark.parametrize("flags", mostly_full(SPARSE, *SPARSE[:2]))
def test_sparse_members(tmp_path, flags):
    name = "long" * 30
    root = make_tree(tmp_path / "root", {"app": program(), "data": b"a" + bytes(1 << 20) + b"z"})
    for source, target in (("app", name), ("data", "holes")):
        run_tool("cp", "--sparse=always", root / source, root / target)
    archive = tmp_path / "root.tar"
    dialect = [flags] if "gnu" in flags else ["--format=posix", flags]
    run_tool("tar", "-Scf", archive, *dialect, "-C", root, name, "holes")
    with tarfile.open(archive) as opened:
        assert all(member.issparse() for member in opened)
    kpac(archive, "--in-place")
    (tmp_path / "out").mkdir()
    run_tool("tar", "-xf", archive, "-C", tmp_path / "out")
    assert contents(tmp_path / "out") == {name: hardened(), "holes": (root / "data").read_bytes()}


@pytest.mark.parametrize("flags", [SPARSE[0], SPARSE[-1]])
def test_sparse_disk_image_stays_sparse_and_its_holes_count_for_little(tmp_path, flags):
    root = make_tree(tmp_path / "root", {"app": program()})
    image = make_ext(tmp_path / "disk.raw", root, 32 * MIB, "-O", "^has_journal")
    with image.open("r+b") as file:  # Zeros that are written, and a map of several blocks.
        for index in range(40):
            file.seek(26 * MIB + index * 65536)
            file.write(bytes(4096))
    dialect = [flags] if "gnu" in flags else ["--format=posix", flags]
    run_tool("tar", "-Scf", "old", *dialect, "disk.raw", "root", cwd=tmp_path)
    new = harden_and_check(tmp_path / "old", tmp_path, "--max-expanded=12M")
    assert new.stat().st_size < (tmp_path / "old").stat().st_size + len(hardened())
    assert "limit" in refusal(new, "--max-expanded=1M")
    kpac(image, "--in-place")
    for tool in ("tar", "bsdtar"):
        out = make_tree(tmp_path / tool, {})
        run_tool(tool, "-xf", new, "-C", out)
        assert contents(out) == {"disk.raw": image.read_bytes(), "root/app": hardened()}
    assert holes(tmp_path / "tar/disk.raw")[-30:] == holes(image)[-30:]


def test_size_in_a_pax_record_is_renewed(tmp_path):
    member = {"data": program(), "pax_headers": {"size": str(len(program()))}}
    archive = put(tmp_path / "in", make_tar({"app": member, "next": b"x"}, tarfile.PAX_FORMAT))
    kpac(archive, "--in-place")
    assert read_tar(archive.read_bytes()) == {"app": hardened(), "next": b"x"}


def test_members_cannot_write_outside_the_output(tmp_path, monkeypatch):
    work = make_tree(tmp_path / "a/b", {})
    monkeypatch.chdir(work)
    monkeypatch.setattr("tempfile.tempdir", str(work))
    names = ["../up", str(tmp_path / "absolute"), "door/through"]
    door = {"door": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)}}
    debug = {"../usr/lib/debug/.build-id/../../../../../x.debug": program()}
    put(work / "in", make_tar(door | dict.fromkeys(names, program()) | debug))
    kpac("in", "-o", "out", "--scope", "array", "--protect", "*")
    assert sorted(contents(tmp_path)) == ["a/b/in", "a/b/out"]
    assert list(read_tar((work / "out").read_bytes())) == [*names, *debug]


def test_broken_member_stays_and_is_named(tmp_path):
    files = {"broken": program()[:3000], "app": program()}
    archive = put(tmp_path / "in", make_tar(files))
    assert "error: broken: " in kpac(archive, "--in-place", status=3).stderr
    assert read_tar(archive.read_bytes()) == files | {"app": hardened()}


def _header(size, kind=tarfile.REGTYPE):
    member = tarfile.TarInfo("huge")
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def test_declared_size_is_refused_before_it_is_expanded(tmp_path):
    # Expanding even a few megabytes would meet the damage at the end, and another message.
    data = gzip.compress(_header(1 << 40) + bytes(3 << 20))[:-8] + bytes(8)
    done = kpac(put(tmp_path / "bomb", data), "-o", tmp_path / "out", status=3)
    assert "limit of 1,073,741,824 bytes" in done.stderr and "--max-expanded" in done.stderr
    assert os.listdir(tmp_path) == ["bomb"]


@pytest.mark.parametrize(
    "plain",
    [
        lambda: make_tar({"zeros": bytes(2 << 20)}),
        lambda: make_tar({"padded": b""}) + bytes(2 << 20),
        lambda: make_tar({str(number): b"" for number in range(300)}),
    ],
    ids=["contents", "padding", "members"],
)
def test_limit_counts_everything_and_can_be_raised(tmp_path, plain):
    archive = put(tmp_path / "in", gzip.compress(plain()))
    assert "limit" in kpac("report", archive, "--max-expanded", "1M", status=3).stderr
    kpac("report", archive, "--max-expanded", "4MiB")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: make_tar({"app": program()})[:5000], "truncated"),
        (lambda: gzip.compress(make_tar({"app": program()}))[:-20], "truncated"),
        (lambda: gzip.compress(make_tar({"app": program()}))[:-8] + bytes(8), "damaged"),
        (lambda: make_tar({"a": b""})[:512] + b"x" * 512 + make_tar({"b": b""}), "damaged"),
        (lambda: make_tar({"a": b""}) + b"signature", "unknown kind"),
        (lambda: gzip.compress(b"text"), "not an ELF file, an archive"),
        (lambda: gzip.compress(_header(1 << 29, tarfile.GNUTYPE_LONGNAME)), "longer than"),
        (lambda: make_tar({"a": b""})[:512] + _header(-512) + bytes(1024), "tar"),
        (lambda: _header(9216, tarfile.XHDTYPE) + b"1" * 9216, "digits"),
        (lambda: b"070701" + b"-0000001" * 13, "bad filesize"),
    ],
)
def test_damaged_archive_is_refused(tmp_path, data, cause):
    bad = put(tmp_path / "bad", data())
    message = kpac(bad, "-o", tmp_path / "out", status=3).stderr
    assert cause in message.partition(f"{bad}: ")[2]
    assert os.listdir(tmp_path) == ["bad"]


def test_walk_gives_the_same_names_before_and_after(archives, tmp_path):
    kpac(archives / "newc", "-o", tmp_path / "out")
    before = [(each.name, each.contents.read_all()) for each in elf_files(str(archives / "newc"))]
    after = [(each.name, each.contents.read_all()) for each in elf_files(str(tmp_path / "out"))]
    assert {name for name, _ in before} == set(rootfs.PROGRAMS) - {"sbin/linked too"}
    assert after == [(name, hardened()) for name, data in before if data == program()]


@pytest.mark.parametrize("dialect", ["hpbin", "hpodc"])
def test_hp_s_cpio_has_a_device_s_number_in_place_of_its_size(tmp_path, dialect):
    script = "mkdir root; cd root; mknod a c 1 3; cp ../program b; mkfifo c"
    shell(f"{script}; ls | cpio -o -H {dialect} >../old", tmp_path)
    new = harden_and_check(tmp_path / "old", tmp_path).read_bytes()
    assert pipe(f"cpio -i -H {dialect} --to-stdout b", new) == hardened()
    assert re.search(rb"1, +3 ", pipe(f"cpio -tv -H {dialect}", new))
