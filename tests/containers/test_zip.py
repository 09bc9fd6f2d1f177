"""Zip archives, made by Info-ZIP and judged by unzip, and wheels, which pip installs."""

import re
import sys
import zipfile

import pytest

from tests.cli.helpers import contents, hardened, kpac, make_tree, program, put, report
from tests.containers.helpers import (
    flipped,
    harden_and_check,
    make_zip,
    names,
    read_zip,
    refusal,
    shell,
)
from tests.containers.packages import record_hash
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

VARIANTS = {
    "deflate": "echo a comment | zip -qryz ../deflate.zip .",
    "stored": "zip -qry0 ../stored.zip .",
    "bzip2": "zip -qry -Z bzip2 ../bzip2.zip .",
    "zip64": "zip -qry -fz ../zip64.zip .",
    "streamed": "zip -qr - . -x link | cat >../streamed.zip",  # A link would end the stream.
    "prefixed": "(echo '#!/usr/bin/python3'; cat ../stored.zip) >../prefixed.zip",
    "adjusted": "cp ../prefixed.zip ../adjusted.zip; zip -qA ../adjusted.zip",
}


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    require("zip", "unzip")
    directory = tmp_path_factory.mktemp("zip")
    make_tree(
        directory / "root", {"bin/a": program(), "bin/b": program(), "text": b"text", "0": b""}
    )
    script = ["cd root; chmod 4750 bin/a; chown 5:6 bin/b; ln -s bin/a link", *VARIANTS.values()]
    shell("\n".join(script), directory)
    return directory


def headers(path):
    """Every field but those that describe the data."""
    fields = ("filename", "date_time", "compress_type", "comment", "create_system", "external_attr")
    with zipfile.ZipFile(path) as archive:
        return archive.comment, [
            (
                *(getattr(info, field) for field in fields),
                re.search(rb"UT.*ux.{13}", info.extra, re.S)[0],
            )
            for info in archive.infolist()
        ]


@pytest.mark.parametrize(
    "variant", mostly_full(VARIANTS, "deflate", "zip64", "streamed", "prefixed")
)
def test_only_the_programs_change(archives, tmp_path, variant):
    old = archives / f"{variant}.zip"
    new = harden_and_check(old, tmp_path)
    assert headers(new) == headers(old)
    assert read_zip(new) == read_zip(old) | {"bin/a": hardened(), "bin/b": hardened()}
    if variant == "prefixed":  # unzip warns of a prefix that the offsets leave out.
        assert new.read_bytes().startswith(b"#!/usr/bin/python3\nPK")
    else:
        assert "No errors" in run_tool("unzip", "-tq", new)
    if variant in ("deflate", "zip64", "streamed"):  # As a stream, by the local headers alone.
        shell("cat first | bsdtar -xOf - bin/b >b", tmp_path, wrapper=None)
        assert (tmp_path / "b").read_bytes() == hardened()


def test_member_that_cannot_be_read_is_not_passed_over(archives, tmp_path):
    run_tool("zip", "-q", "-Psecret", tmp_path / "locked.zip", "bin/a", cwd=archives / "root")
    put(tmp_path / "lzma.zip", make_zip({"a": program()}, zipfile.ZIP_LZMA))
    assert names(report(tmp_path)) == {"locked.zip!bin/a": "unopened", "lzma.zip!a": "unopened"}


def test_damage_gets_no_new_checksum(tmp_path):
    data, bad = make_zip({"a": program(), "b": b"text"}, zipfile.ZIP_STORED), tmp_path / "bad"
    assert "a does not match its CRC" in refusal(put(bad, flipped(data)))
    assert "truncated" in refusal(put(bad, data[:-30]))
    offset = data.rindex(b"PK\1\2") + 42
    assert "zip member" in refusal(put(bad, data[:offset] + bytes(4) + data[offset + 4 :]))


def test_signed_jar_is_hardened_only_on_request(tmp_path):
    signature = {"META-INF/KEY.SF": b"x", "META-INF/KEY.RSA": b"x"}
    make_tree(tmp_path, {"native.jar": make_zip(signature | {"a.so": program()})})
    make_tree(tmp_path, {"pure.jar": make_zip(signature | {"A.class": b"class"})})
    before = contents(tmp_path)
    assert names(report(tmp_path)) == {"native.jar": "signed"}
    kpac(tmp_path, "--in-place")
    assert contents(tmp_path) == before
    assert "removed the signature" in kpac(tmp_path, "--in-place", "--ignore-rule=signed").stderr
    assert read_zip(tmp_path / "native.jar") == {"a.so": hardened()}
    assert (tmp_path / "pure.jar").read_bytes() == before["pure.jar"]


def test_android_signing_block_goes_only_on_request(tmp_path):
    data = make_zip({"a.so": program()})
    directory, size = data.index(b"PK\1\2"), (24).to_bytes(8, "little")
    block = size + size + b"APK Sig Block 42"
    end = (directory + len(block)).to_bytes(4, "little") + b"\0\0"
    signed = put(tmp_path / "a", data[:directory] + block + data[directory:-6] + end)
    assert "signing block" in kpac(signed, "--in-place").stderr
    kpac(signed, "--in-place", "--ignore-rule=signed")
    kpac(put(tmp_path / "b", data), "--in-place")
    assert signed.read_bytes() == (tmp_path / "b").read_bytes()


WHEEL = "sample-1.0-py3-none-linux_aarch64.whl"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    files = {
        "sample/a, b.so": program(),
        "sample/__init__.py": b"",
        "sample-1.0.dist-info/METADATA": b"Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n",
        "sample-1.0.dist-info/WHEEL": b"Wheel-Version: 1.0\nTag: py3-none-linux_aarch64\n",
    }
    run_tool(
        sys.executable, "-m", "wheel", "pack", make_tree(directory / "root", files), "-d", directory
    )
    return directory / WHEEL


def test_wheel_gets_a_new_record_and_installs(wheel, tmp_path):
    new = harden_and_check(wheel, tmp_path).rename(tmp_path / WHEEL)
    run_tool(sys.executable, "-m", "wheel", "unpack", new, "-d", tmp_path)  # It checks RECORD.
    flags = ["--no-index", "--no-deps", "--platform=linux_aarch64", "--disable-pip-version-check"]
    run_tool(sys.executable, "-m", "pip", "install", *flags, "--target", tmp_path / "site", new)
    assert (tmp_path / "site/sample/a, b.so").read_bytes() == hardened()

    def row(data):
        return b'"sample/a, b.so",sha256=%s,%d' % (record_hash(data), len(data))

    before, record = read_zip(wheel), "sample-1.0.dist-info/RECORD"
    renewed = before[record].replace(row(program()), row(hardened()))
    assert read_zip(new) == before | {record: renewed, "sample/a, b.so": hardened()} != before


def test_wheel_with_a_wrong_record_or_a_signature(wheel, tmp_path):
    files = read_zip(wheel)
    assert "RECORD" in refusal(
        put(tmp_path / "a", make_zip(files | {"sample/a, b.so": flipped(program())}))
    )
    signed = put(tmp_path / "b", make_zip(files | {"sample-1.0.dist-info/RECORD.jws": b"{}"}))
    assert names(report(signed)) == {"b": "signed"}
    kpac(signed, "--in-place", "--ignore-rule=signed")
    assert read_zip(signed).keys() == files.keys()


@pytest.mark.parametrize("end", [b"\r", b"\r\n", b" \n", b"\t\r\n"])
def test_odd_line_ends_in_a_record_hide_no_hash(wheel, tmp_path, end):
    files, record = read_zip(wheel), "sample-1.0.dist-info/RECORD"
    files[record] = b"".join(line + end for line in files[record].splitlines())
    kpac(put(tmp_path / "a", make_zip(files)), "--in-place")
    rows = read_zip(tmp_path / "a")[record].splitlines()
    assert b'"sample/a, b.so",sha256=%s,%d' % (record_hash(hardened()), len(hardened())) in rows
    assert len(rows) == len(files[record].splitlines())


def test_a_row_that_cannot_be_renewed_refuses_the_wheel(wheel, tmp_path):
    files, record = read_zip(wheel), "sample-1.0.dist-info/RECORD"
    files[record] = files[record].replace(b",%d" % len(program()), b",many")
    assert "damaged row for sample/a, b.so" in refusal(put(tmp_path / "a", make_zip(files)))
