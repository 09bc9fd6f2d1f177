"""Installed systems of apk and RPM keep passing their checks. test_dpkg_database.py has dpkg."""

import base64
import fcntl
import hashlib
import itertools
import sqlite3
from contextlib import closing

import pytest

from kpac_rewrite.containers.formats.rpm_header import joined, parted
from tests.cli.helpers import contents, hardened, killed_at, kpac, make_tree, program, put
from tests.containers.helpers import make_tar, read_tar, shell
from tests.containers.packages import make_rpm

APK, RPM = "lib/apk/db/installed", "var/lib/rpm/rpmdb.sqlite"


def installed(old, new):
    """One package from apk 2 and one from apk 3, and a file that was changed by hand."""

    def q1(name, data):
        return "Q1" + base64.b64encode(hashlib.new(name, data).digest()[:20]).decode()

    return (
        f"C:{q1('sha1', program())}\nP:new\nf:S\nF:bin\nR:new\nZ:{q1('sha256', new)}\n\n"
        f"P:old\nF:bin\nR:old\na:0:0:755\nZ:{q1('sha1', old)}\nR:changed\nZ:{q1('sha1', b'')}\n\n"
    ).encode()


def alpine():
    programs = {"bin/old": program(), "bin/new": program("-DUNSIGNED"), "bin/changed": program()}
    return programs | {APK: installed(program(), program("-DUNSIGNED"))}


def test_apk(tmp_path):
    expected = installed(hardened(), hardened("-DUNSIGNED"))
    kpac(archive := put(tmp_path / "in.tar", make_tar(alpine())), "--in-place")
    assert read_tar(archive.read_bytes())[APK] == expected
    for step in itertools.count():
        root = make_tree(tmp_path / str(step), alpine())
        is_killed = killed_at(step, [root, "--in-place"])
        kpac(root, "--in-place")
        assert contents(root).keys() == alpine().keys() and contents(root)[APK] == expected
        if not is_killed:
            break
    kpac("restore", root, "--in-place")
    assert contents(root) == alpine()
    with put(root / "lib/apk/db/lock", b"").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "in use: apk holds this lock" in kpac(root, "--in-place", status=3).stderr


def blobs(root):
    with closing(sqlite3.connect(root / RPM)) as database:
        return [blob for (blob,) in database.execute("SELECT blob FROM Packages")]


@pytest.mark.parametrize("algorithm", [1, 8])
def test_rpm(tmp_path, algorithm):
    """fakeroot does not see rpm set capabilities, and does not outlast a script."""
    package = make_rpm(tmp_path, program(), "w.ufdio", algorithm)
    rpm = "rpm --dbpath $PWD/root/var/lib/rpm --nodeps --noscripts --nocaps"
    script = f"""
        {rpm} -i --ignorearch --badreloc --relocate /opt=$PWD/root/opt {package}
        cp root/{RPM} before; kpac-rewrite root --in-place -q
        {rpm} -V sample; rpmdb --dbpath $PWD/root/var/lib/rpm --verifydb
        {rpm.partition(" --nodeps")[0]} -q --qf '%{{SIZE}}' sample
    """
    done = shell(script, tmp_path)
    assert (tmp_path / "root/opt/linked").read_bytes() == hardened() and "error" not in done.stderr
    assert int(done.stdout) == 3 * len(hardened()) + len("setuid") + len("text\n")
    kpac("restore", tmp_path / "root", "--in-place")
    assert blobs(tmp_path / "root") == blobs(
        make_tree(tmp_path / "old", {RPM: (tmp_path / "before").read_bytes()})
    )

    # rpm would refuse a header whose signature fails.
    header, more = parted(blobs(tmp_path / "root")[0])
    more.add_string(278, "a signature")
    with closing(sqlite3.connect(tmp_path / "root" / RPM)) as database, database:
        database.execute("UPDATE Packages SET blob=?", [signed := joined(header, more)])
    kpac(tmp_path / "root", "--in-place")
    assert 278 not in parted(blobs(tmp_path / "root")[0])[1]
    assert "sample" in shell(f"{rpm.partition(' --nodeps')[0]} -qa", tmp_path).stdout
    kpac("restore", tmp_path / "root", "--in-place")
    assert blobs(tmp_path / "root") == [signed]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("var/lib/rpm/Packages", "not in SQLite"), (RPM, "damaged"), (f"{RPM}-wal", "in use")],
)
def test_a_database_that_cannot_be_renewed_is_named(tmp_path, name, cause):
    root = make_tree(tmp_path, {"app": program(), name: b"x" * 999})
    said = kpac(root, "--in-place").stderr
    assert f"{name} keeps its old checksums: RPM's database is {cause}" in said
    assert contents(root) == {"app": hardened(), name: b"x" * 999}
