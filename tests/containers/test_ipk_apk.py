"""Packages of OpenWrt, Yocto and Alpine. Debian has none of their tools, so GNU tar stands in."""

import gzip
import hashlib
import io
import tarfile
import zlib

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, program, put, report
from tests.containers.helpers import (
    flipped,
    harden_and_check,
    make_ar,
    make_cpio,
    make_tar,
    make_zip,
    names,
    pipe,
    read_tar,
    refusal,
    restored,
)
from tests.containers.packages import make_apk_3

CONTROL = b"Package: sample\nArchitecture: aarch64_cortex-a53\nInstalled-Size: %d\n"
CHECKSUM = "APK-TOOLS.checksum.SHA1"


def growth():
    return len(hardened()) - len(program())


def headers(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [each.get_info() | {"size": 0, "chksum": 0} for each in archive]


def make_ipk(layout, size=None):
    app = {"data": program(), "mode": 0o4755, "uid": 5}
    data = gzip.compress(make_tar({"./bin/app": app, "./etc/text": b"text"}), mtime=0)
    control = make_tar({"./control": CONTROL % (size or len(data)), "./postinst": b"true"})
    members = {"debian-binary": b"2.0\n", "control.tar.gz": gzip.compress(control, mtime=0)}
    members["data.tar.gz"] = data
    if layout == "ar":
        return make_ar({name.encode() + b"/": each for name, each in members.items()})
    return gzip.compress(make_tar({f"./{name}": each for name, each in members.items()}), mtime=0)


@pytest.mark.parametrize("layout", ["ar", "tar"])
@pytest.mark.parametrize("size", [100_000, 70, None], ids=["bytes", "KiB", "of data.tar.gz"])
def test_ipk(tmp_path, layout, size):
    old = put(tmp_path / "old", make_ipk(layout, size))
    new = harden_and_check(old, tmp_path)

    def part(path, name):
        command = f"ar p {path} {name}" if layout == "ar" else f"tar -xzOf {path} ./{name}"
        return pipe(command, b"")

    for name in ("control.tar.gz", "data.tar.gz"):
        assert headers(part(new, name)) == headers(part(old, name))
    data = part(new, "data.tar.gz")
    assert read_tar(data) == {"./bin/app": hardened(), "./etc/text": b"text"}
    control = read_tar(part(new, "control.tar.gz"))["./control"]
    kibibytes = -len(program()) // 1024 - -len(hardened()) // 1024
    expected = {100_000: 100_000 + growth(), 70: 70 + kibibytes, None: len(data)}[size]
    assert control.startswith(CONTROL % expected + b"Kpac-Hard")
    assert layout == "ar" or headers(new.read_bytes()) == headers(old.read_bytes())


def segment(files):
    """A tar file without its end, so that the next runs on from it."""
    data = make_tar(files, tarfile.PAX_FORMAT).rstrip(b"\0")
    return gzip.compress(data + bytes(-len(data) % 512), mtime=0)


def make_apk(signed=False, before_sha1=bytes, before_datahash=bytes):
    app = {"data": program(), "pax_headers": {CHECKSUM: hashlib.sha1(program()).hexdigest()}}
    plain = before_sha1(make_tar({"usr/bin/app": app, "etc/text": b"text"}, tarfile.PAX_FORMAT))
    datahash = hashlib.sha256(gzip.compress(plain, mtime=0)).hexdigest()
    info = f"pkgname = sample\narch = aarch64\nsize = 99999\ndatahash = {datahash}\n"
    # The size gains a digit, and so .PKGINFO a block.
    control = segment(
        {".PKGINFO": info.rjust(512, "#").replace("#p", "\np").encode(), ".pre": b"x"}
    )
    signature = segment({".SIGN.RSA.key.pub": b"signature"}) if signed else b""
    return signature + control + gzip.compress(before_datahash(plain), mtime=0)


def streams(data):
    while data:
        stream = zlib.decompressobj(31)
        plain = stream.decompress(data)
        yield data[: len(data) - len(stream.unused_data)], plain
        data = stream.unused_data


def test_apk_keeps_its_streams_and_gets_new_checksums(tmp_path):
    old = put(tmp_path / "old", make_apk())
    new = harden_and_check(old, tmp_path)
    (_, control), (packed, data) = streams(new.read_bytes())
    info = read_tar(control)[".PKGINFO"].decode()
    datahash = hashlib.sha256(packed).hexdigest()
    assert info.endswith(f"size = {99999 + growth()}\ndatahash = {datahash}\n") and len(info) > 512
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        assert archive.next().pax_headers == {CHECKSUM: hashlib.sha1(hardened()).hexdigest()}
    assert pipe(f"tar -tzf {new}", b"").split() == [
        b".PKGINFO",
        b".pre",
        b"usr/bin/app",
        b"etc/text",
    ]
    assert headers(new.read_bytes()) == headers(old.read_bytes())
    assert report(new)["input"]["kind"] == "apk"


def test_signed_apk_is_hardened_only_on_request(tmp_path):
    package, unsigned = put(tmp_path / "a", make_apk(signed=True)), put(tmp_path / "b", make_apk())
    assert ".SIGN.RSA.key.pub" in kpac(package, "--in-place").stderr
    assert package.read_bytes() == make_apk(signed=True)
    assert "removed the signature" in kpac(package, "--in-place", "--ignore-rule=signed").stderr
    kpac(unsigned, "--in-place")
    assert package.read_bytes() == unsigned.read_bytes() != make_apk()


def test_damaged_apk_gets_no_new_checksum(tmp_path):
    assert "datahash" in refusal(put(tmp_path / "a", make_apk(before_datahash=flipped)))
    assert "usr/bin/app does not match" in refusal(
        put(tmp_path / "a", make_apk(before_sha1=flipped))
    )


@pytest.mark.parametrize(
    ("first", "compressor", "what"),
    [
        (".BUILDINFO", "zstd", "pacman"),
        (".PKGINFO", "gzip", "pacman"),
        ("metadata.gz", "cat", "gem"),
    ],
)
def test_other_packages_are_not_taken_for_plain_archives(tmp_path, first, compressor, what):
    package = put(tmp_path / "in", pipe(compressor, make_tar({first: b"x", "app": program()})))
    assert what in refusal(package)


@pytest.mark.parametrize(
    ("pack", "others", "what"),
    [
        (make_tar, "version manifest header.tar.gz", "Mender"),
        (make_cpio, "sw-description sw-description.sig", "SWUpdate"),
        (make_tar, "info/index.json info/paths.json", "conda"),
        (make_zip, "metadata.json info-a-1.tar.zst pkg-a-1.tar.zst", "conda"),
        (make_tar, "usr/text .PKGINFO .MTREE", "pacman"),
        (make_tar, "./props.plist ./files.plist", "XBPS"),
    ],
)
def test_bundles_with_checksums_of_their_own_are_not_left_stale(tmp_path, pack, others, what):
    def bundle(names):
        files = dict.fromkeys(names, b"x") | {"app": program()}
        data = pack(make_tree(tmp_path / str(len(names)), files) if pack is make_cpio else files)
        return put(tmp_path / "deploy/bundle", data)

    path = bundle(others.split())
    assert what in refusal(path)
    assert what in kpac(path.parent, "--in-place", "--fail-under=1", status=1).stderr
    kpac(bundle([]), "--in-place", "--fail-under=100")


def test_apk_3_changes_one_of_two_files_that_share_their_description(tmp_path):
    files = {"a/app": program(), "b/app": program(), "c/link": "a/app"}
    old = put(tmp_path / "old", make_apk_3(files))
    new = harden_and_check(old, tmp_path, "--exclude=b")
    found = {each["path"]: (each["status"], each.get("links")) for each in report(new)["files"]}
    assert found == {"a/app": ("hardened", ["c/link"]), "b/app": ("planned", None)}
    plain = zlib.decompress(new.read_bytes()[4:], -15)
    assert hashlib.sha256(hardened()).digest() in plain
    kpac(new, "--in-place")  # That checks the other's hash, as restoring does the first's.
    restored(new)
    assert "does not match its hash" in refusal(
        put(old, flipped(zlib.decompress(old.read_bytes()[4:], -15)))
    )
    assert names(report(put(old, make_apk_3(files, signed=True)))) == {"old": "signed"}
    index = b"ADBd" + zlib.compress(b"ADB.indx" + bytes(99), wbits=-15)
    assert not report(make_tree(tmp_path / "repository", {"packages.adb": index}))["files"]
