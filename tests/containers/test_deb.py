"""Debian packages, one at a time and by the folder."""

import hashlib
import io
import tarfile

import pytest

from kpac_rewrite import __version__
from kpac_rewrite.containers.formats.preinst import check
from kpac_rewrite.containers.walk import elf_files
from tests.cli.helpers import contents, foreign, hardened, kpac, make_tree, program, put, report
from tests.containers import rootfs
from tests.containers.helpers import (
    CONTROL,
    flipped,
    make_deb,
    pipe,
    read_deb,
    read_tar,
    refusal,
    shell,
)
from tests.support.cases import mostly_full
from tests.support.tools import require, run_tool

COMPRESSIONS = ("xz", "zstd", "gzip", "none")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    require("dpkg-deb")
    directory = tmp_path_factory.mktemp("packages")
    (directory / "control").write_text(CONTROL.format(version="1:2.0-3"))
    script = f"""
        rootfs build root program; cd root; cp ../program 'bin/back\\slash'
        find * -type f -exec md5sum {{}} + >../md5sums
        mkdir -m755 DEBIAN; mv ../control ../md5sums DEBIAN
        printf '#!/bin/sh\\n' >DEBIAN/postinst; chmod 755 DEBIAN/postinst
        for z in {" ".join(COMPRESSIONS)}; do dpkg-deb -Z$z --build . ../$z.deb; done
    """
    shell(script, directory)
    return directory


def part(path, which):
    return pipe(f"dpkg-deb --{which}-tarfile {path}", b"")


def headers(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return [each.get_info() | {"size": 0, "chksum": 0} for each in archive]


@pytest.mark.parametrize("compression", mostly_full(COMPRESSIONS, "xz"))
def test_only_programs_digests_a_field_and_the_preinst_change(packages, tmp_path, compression):
    old, new = packages / f"{compression}.deb", tmp_path / "new.deb"
    kpac(old, "-o", new)
    kpac(old, "-o", tmp_path / "again.deb")
    kpac(new, "-o", tmp_path / "twice.deb")
    assert len(set(contents(tmp_path).values())) == 1
    assert run_tool("ar", "t", new) == run_tool("ar", "t", old)
    assert headers(part(new, "fsys")) == headers(part(old, "fsys"))
    added, *kept = headers(part(new, "ctrl"))
    assert kept == headers(part(old, "ctrl"))
    assert (added["name"], added["mode"], added["uid"]) == ("./preinst", 0o755, 0)
    files = read_deb(old)
    assert read_deb(new) == {n: hardened() if d == program() else d for n, d in files.items()}

    before, after = read_tar(part(old, "ctrl")), read_tar(part(new, "ctrl"))
    digests = [hashlib.md5(data).hexdigest().encode() for data in (program(), hardened())]
    assert before["./md5sums"].count(digests[0]) == len(rootfs.PROGRAMS) + 1
    record = f"Kpac-Hardening: mode=cached scope=all race-free=yes version={__version__}"
    assert after == before | {
        "./md5sums": before["./md5sums"].replace(*digests),
        "./control": before["./control"].replace(b" 100\n", f" 100\n{record}\n".encode()),
        "./preinst": b"#!/bin/sh\n" + check("CONFIG_KPAC"),
    }
    assert run_tool("dpkg-deb", "--field", new, "Version") == "1:2.0-3\n"


def test_damaged_file_gets_no_new_checksum(packages, tmp_path):
    bad = put(tmp_path / "pool/bad", flipped((packages / "none.deb").read_bytes()))
    assert "does not match the package's md5sums" in refusal(bad)
    assert "error: bad: damaged" in kpac(bad.parent, "-o", tmp_path / "out", status=3).stderr
    assert contents(tmp_path / "out") == contents(bad.parent)


def test_source_date_epoch_reaches_every_layer(packages, tmp_path):
    kpac(packages / "gzip.deb", "-o", tmp_path / "new.deb", env={"SOURCE_DATE_EPOCH": "86400"})
    for which in ("ctrl", "fsys"):
        assert {each["mtime"] for each in headers(part(tmp_path / "new.deb", which))} == {86400}
    listing = run_tool("env", "TZ=UTC", "LC_ALL=C", "ar", "tv", tmp_path / "new.deb")
    assert listing.count("Jan  2 00:00 1970") == 3


FOLDER = {
    "pool/a_1.0_arm64.deb": lambda: make_deb({"bin/a": program(), "bin/skip": program()}),
    "pool/told by content": lambda: make_deb({"bin/b": program()}),
    "pool/amd64.deb": lambda: make_deb({"bin/c": foreign()}),
    "pool/text.deb": lambda: make_deb({"text": b"text"}),
    "pool/signed.deb": lambda: make_deb({"bin/d": program()}, extra={b"_gpgorigin": b"sig"}),
    "pool/cut.deb": lambda: make_deb({"bin/e": program()})[:30000],
    "pool/page_1.0_arm64.deb": lambda: b"<html>Not found</html>",
    "Packages": lambda: b"Package: a\n",
}


def test_folder_of_packages(tmp_path):
    files = {name: make() for name, make in FOLDER.items()}
    root, out = make_tree(tmp_path / "mirror", files), tmp_path / "out"
    done = kpac(root, "-o", out, "--exclude", "bin/skip", status=3)
    assert "error: pool/cut.deb: the package is truncated" in done.stderr
    assert "Packages and Release" in done.stderr
    changed = {name for name, data in contents(out).items() if data != files[name]}
    assert changed == {"pool/a_1.0_arm64.deb", "pool/told by content"}
    assert read_deb(out / "pool/a_1.0_arm64.deb") == {"bin/a": hardened(), "bin/skip": program()}
    listed = report(out, "--exclude", "bin/skip", status=3)["files"]
    assert [(f.get("container"), f["path"], f.get("rule", f["status"])) for f in listed] == [
        ("pool/a_1.0_arm64.deb", "bin/a", "hardened"),
        ("pool/a_1.0_arm64.deb", "bin/skip", "excluded"),
        ("pool/amd64.deb", "bin/c", "architecture"),
        (None, "pool/cut.deb", "failed"),
        (None, "pool/page_1.0_arm64.deb", "failed"),
        (None, "pool/signed.deb", "signed"),
        ("pool/told by content", "bin/b", "hardened"),
    ]
    walked = {each.name: each.error or each.contents.read_all() for each in elf_files(str(out))}
    assert walked["pool/told by content!bin/b"] == hardened()
    assert "truncated" in str(walked["pool/cut.deb"])


def test_signed_package_is_hardened_only_on_request(tmp_path):
    data = FOLDER["pool/signed.deb"]()
    package = put(tmp_path / "signed.deb", data)
    assert "_gpgorigin" in kpac(package, "--in-place").stderr
    assert package.read_bytes() == data
    done = kpac(package, "--in-place", "--ignore-rule", "signed")
    assert read_deb(package) == {"bin/d": hardened()}
    assert "removed the signature _gpgorigin" in done.stderr
    assert "_gpg" not in run_tool("ar", "t", package)
