"""Mutates containers of every format. Each case must give a result or a refusal.

Compression and checksums would stop nearly every mutation at the door. So a sample is mutated
before it is packed, and some samples get their checksums renewed afterwards.
"""

import base64
import gzip
import hashlib
import json
import random
import re
import sqlite3
import struct
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from kpac_rewrite.containers.batch import process
from kpac_rewrite.containers.formats.crc import crc32
from kpac_rewrite.containers.formats.rpm_header import Header
from kpac_rewrite.containers.jobs import Settings
from kpac_rewrite.containers.kinds import detect
from kpac_rewrite.containers.rules import Rules
from kpac_rewrite.containers.runner import Runner
from kpac_rewrite.containers.views import Bytes
from kpac_rewrite.containers.walk import elf_files
from kpac_rewrite.errors import KpacError
from kpac_rewrite.results import Results
from tests.cli.helpers import make_tree, program, put
from tests.containers import images, packages
from tests.containers.helpers import make_cpio, make_deb, make_tar, make_zip, pipe
from tests.containers.test_boot_path import make_fit
from tests.fuzz.mutation import mutate
from tests.support.tools import run_tool

_TEXT = (b'"', b"[]", b"{}", b"null", b"0", b"-1", b",", b"\n", b"/", b"..", b"=", b" ", b"7" * 12)
_SHAPES = (None, 0, -1, True, "", "sha256:" + "0" * 64, [], {}, [[]], [{}], {"digest": 1})


@dataclass
class Sample:
    name: str
    data: bytes
    pack: Callable[[bytes], bytes] = bytes

    def __post_init__(self):
        """Its parts are the stretches with anything in them, other than the program."""
        blank = self.data.replace(_program(), bytes(len(_program())))
        rows = (range(at, min(at + 32, len(blank))) for at in range(0, len(blank), 32))
        self.parts = {"used": [row for row in rows if blank[row.start : row.stop].strip(b"\0\xff")]}


def _program():
    return program("-s", "-Wl,-z,max-page-size=4096")


def _renew_tar(data):
    data = bytearray(data)
    for at in range(0, len(data) - 511, 512):
        if data[at + 257 : at + 262] == b"ustar":
            data[at + 148 : at + 156] = b" " * 8
            data[at + 148 : at + 156] = b"%06o\0 " % sum(data[at : at + 512])
    return bytes(data)


def _renew_gpt(data):
    data = bytearray(data.ljust(1024))
    struct.pack_into("<I", data, 512 + 88, zlib.crc32(data[1024 : 1024 + 128 * 128]))
    struct.pack_into("<I", data, 512 + 16, 0)
    struct.pack_into("<I", data, 512 + 16, zlib.crc32(data[512 : 512 + 92]))
    return bytes(data)


def _without_digests(rpm):
    seals = Header(Bytes(rpm), 96)
    end = 96 + len(seals.original) + -len(seals.original) % 8
    seals.remove((269, 273, 1004))
    return rpm[:96] + seals.pack() + bytes(-len(seals.pack()) % 8) + rpm[end:]


def _image(noise):
    """An image in which every digest is right, and `noise` chooses a value of another shape."""
    rng, made = random.Random(hashlib.sha256(noise).digest()), packages.Layout()

    def reshape(value):
        if rng.random() < 0.02:
            return rng.choice(_SHAPES)
        if isinstance(value, dict):
            return {key: reshape(each) for key, each in value.items() if rng.random() > 0.01}
        return [reshape(each) for each in value] if isinstance(value, list | tuple) else value

    store = made.blob
    made.blob = lambda data, kind, **fields: store(reshape(data), kind, **fields)
    image = made.image("arm64", make_tar({"app": _program()}))
    files = made.index(image, made.statement("signature", image), made.image("amd64"))
    config, layer = list(files)[1:3]
    docker = reshape([{"Config": config, "Layers": [layer], "RepoTags": ["app:1"]}])
    return make_tar(files | {"manifest.json": json.dumps(docker).encode()})


def _renew_ubifs(data):
    data = bytearray(data)
    for match in re.finditer(b"\x31\x18\x10\x06", data):
        at, length = match.start(), int.from_bytes(data[match.start() + 16 :][:4], "little")
        data[at + 4 : at + 8] = struct.pack("<I", crc32(data[at + 8 : at + length]))
    return bytes(data)


def _renew_ubi(data):
    data = bytearray(data)
    for at in (match.start() for match in re.finditer(b"UBI[#!]", data)):
        data[at + 60 : at + 64] = struct.pack(">I", crc32(data[at : at + 60]))
    return bytes(data)


def _made_for_flash(directory, root, cpio):
    def read(name):
        return (directory / name).read_bytes()

    images.make_fat(
        directory / "fat", 128 << 10, *root.iterdir(), make_tree(directory / "d", {"e": b"e"})
    )
    images.make_erofs(directory / "erofs", root, "-zlz4", "-Enosbcrc")
    images.make_ubifs(directory / "ubifs", root, unit=8, block=16256, most=40)
    images.make_ubi(directory / "ubi", {"a": {"image": directory / "cpio"}})
    run_tool("img2simg", directory / "ext", directory / "simg")
    run_tool("mkimage", "-A", "arm64", "-T", "multi", "-d", "cpio:cpio", "legacy", cwd=directory)
    fits = [make_fit(make_tree(directory / f"fit{n}", {}), cpio, *["-E"] * n) for n in (0, 1)]
    apk = zlib.decompress(packages.make_apk_3({"a/app": _program(), "b/c": "a/app"})[4:], -15)
    run_tool("bmaptool", "create", "-o", directory / "bmap", directory / "ext")
    hashed = base64.b64encode(hashlib.sha1(_program()).digest())
    rpm = ["rpm", f"--dbpath={directory}/db", "--justdb", "--nodeps", "--noscripts", "--ignorearch"]
    run_tool(*rpm, "-i", directory / "w.ufdio")
    with closing(sqlite3.connect(directory / "db/rpmdb.sqlite")) as database:
        [(header,)] = database.execute("SELECT blob FROM Packages")

    ext = read("ext")

    def installed(name):
        return lambda data: make_tar({"opt/setuid": _program(), name: data})

    def with_header(blob):
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute("CREATE TABLE Sha1header (key, hnum)")
            database.execute("CREATE TABLE Packages AS SELECT 1 AS hnum, ? AS blob", [blob])
            return installed("var/lib/rpm/rpmdb.sqlite")(database.serialize())

    return [
        *(Sample(name, read(name)) for name in ("fat", "erofs", "simg", "legacy")),
        *(Sample("fit", each.read_bytes()) for each in fits),
        Sample("ubifs", read("ubifs"), _renew_ubifs),
        Sample("ubi", read("ubi"), _renew_ubi),
        Sample("sysupgrade", images.with_trailers(cpio, (1, b"{}"), (0, b"signature"))),
        Sample("apk 3", apk),
        Sample("bmap", read("bmap"), lambda text: make_tar({"a": ext, "a.bmap": text})),
        Sample(
            "apk's database",
            b"P:a\nF:opt\nR:setuid\nZ:Q1%s\n" % hashed,
            installed("lib/apk/db/installed"),
        ),
        Sample("RPM's database", header, with_header),
    ]


def build(directory):
    files = {"app": _program(), "long" * 30: b"text"}
    root = make_tree(directory / "root", files)
    cpio = make_cpio(root)
    (directory / "cpio").write_bytes(cpio)
    run_tool("zip", "-qr0", "-fz", directory / "64.zip", ".", cwd=root)
    partitions = [(None, 1, "L")] * 3 + [(directory / "cpio", 1, "L"), (None, 1, "L")]
    images.make_disk(directory / "mbr", "dos", partitions)
    images.make_disk(directory / "gpt", "gpt", partitions[3:])
    images.make_ext(directory / "ext", root, 256 << 10, "-O", "^has_journal,^metadata_csum")
    images.make_squashfs(directory / "squashfs", root, "-noI", "-noD", "-noF", "-noX")
    rpm = packages.make_rpm(directory, _program(), "w.ufdio", 8).read_bytes()
    record = b"app,sha256=%s,1\n" % packages.record_hash(_program())
    info = b"pkgname = a\nsize = 1\n"
    data = gzip.compress(make_tar(files), mtime=0)
    control = make_tar({"control": b"Package: a\nInstalled-Size: 1\n", "md5sums": b"00  text\n"})
    ipk = {"debian-binary": b"2.0\n", "control.tar": control, "data.tar": make_tar(files)}
    pax = make_tar({"a": {"data": b"x", "mtime": 2e9 + 0.5}} | files, tarfile.PAX_FORMAT)
    run_tool(
        "cp",
        "--sparse=always",
        put(directory / "padded", _program() + bytes(9000)),
        directory / "holes",
    )
    sparse = [pipe(f"tar -Scf - -H {form} -C {directory} holes", b"") for form in ("gnu", "posix")]
    made = _made_for_flash(directory, root, cpio)
    read = {name: (directory / name).read_bytes() for name in ("mbr", "gpt", "ext", "squashfs")}
    return [
        Sample("cpio", cpio),
        Sample("odc", pipe(f"bsdtar -cf - --format=odc -C {root} .", b"")),
        Sample("pax", pax, _renew_tar),
        *(Sample("sparse", each, _renew_tar) for each in sparse),
        Sample("tar.gz", make_tar(files), lambda plain: gzip.compress(_renew_tar(plain), 1)),
        *(Sample(tool, pipe(tool, cpio)) for tool in ("xz -0", "zstd", "lz4 -l")),
        Sample("deb", make_deb(files)),
        Sample("ipk", make_tar(ipk), _renew_tar),
        Sample("apk", make_tar({".PKGINFO": info})[:1024], lambda c: gzip.compress(c) + data),
        Sample("rpm", _without_digests(rpm)),
        Sample("zip", make_zip(files)),
        Sample("zip64", (directory / "64.zip").read_bytes()),
        Sample("wheel", record, lambda r: make_zip(files | {"a-1.dist-info/RECORD": r})),
        Sample("stored", make_zip(files, zipfile.ZIP_STORED)),
        *made,
        Sample("oci", bytes(range(256)), _image),
        *(Sample(n, d, _renew_gpt if n == "gpt" else bytes) for n, d in read.items()),
    ]


def make_case(samples, seed, number):
    rng = random.Random(f"{seed}/{number}")
    sample = rng.choice(samples)
    data, _ = mutate(rng, sample)
    if rng.random() < 0.3:
        at, text = rng.choice(rng.choice(sample.parts["used"])), rng.choice(_TEXT)
        data = sample.data[:at] + text + sample.data[at + len(text) :]
    return sample, sample.pack(data), rng.choice((None, 5))


def exercise(sample, data, epoch):
    """Whether it was accepted or refused. What was written must be readable in its turn."""
    rules = Rules(ignore=frozenset({"signed"}))
    settings = Settings(rules=rules, epoch=epoch, max_expanded=64 << 20, grow=epoch and 1 << 20)
    with tempfile.TemporaryDirectory() as directory:
        source, target = f"{directory}/in", f"{directory}/out"
        Path(source).write_bytes(data)
        with suppress(KpacError):
            list(elf_files(source, rules, settings.max_expanded))
        try:
            _run(source, target, settings)
        except KpacError as error:
            assert not error.cause.startswith("internal error"), repr(error.__cause__)
            assert not Path(target).exists()
            return "refused"
        _run(target, None, settings)
    return "accepted"


def _run(source, target, settings):
    with closing(Results(source, detect(source))) as results:
        process(source, target, settings, Runner(), results)
        assert not any("internal error" in each.reason for each in results)
