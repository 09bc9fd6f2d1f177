"""A file hardened by this release comes back bit for bit, or else is not called the original."""

import hashlib
import io
import os
import zipfile

import pytest

from kpac_rewrite import KpacError, Options, Restoration, harden, inspect, restore, restore_file
from kpac_rewrite.elf.image import Image
from kpac_rewrite.rewriter.record import read_record
from kpac_rewrite.verify import verify
from tests.cli.helpers import program, put
from tests.rewriter.helpers import parse, sectionless_copy
from tests.rewriter.kinds import LIBDIR
from tests.support import debian

OPTIONS = {
    "cached": Options(),
    "rcsc": Options("rcsc", scope="strong"),
    "svc": Options("svc", bind_syscalls=True, strict_syscalls=True),
    "pacpl": Options("pacpl", unprotect=("*e*",)),
    "all": Options(add_signing=True, bind_syscalls=True, on_stock_kernel="run", race_free=True),
}
LIBRARIES = {
    "Debian 13's loader": (debian.SUITE, f"{LIBDIR}/ld-linux-aarch64.so.1"),
    "Debian 13's libc": (debian.SUITE, f"{LIBDIR}/libc.so.6"),
    "Debian 12's loader": (debian.UNSIGNED_SUITE, "lib/aarch64-linux-gnu/ld-linux-aarch64.so.1"),
}


def origin(data):
    return read_record(Image(data))[0].origin


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("name", LIBRARIES)
def test_debians_libraries_come_back_for_little_room(name, options):
    suite, path = LIBRARIES[name]
    original = (debian.package_files("libc6", suite) / path).read_bytes()
    hardened = harden(original, OPTIONS[options]).data
    restored = restore(hardened)
    assert bytes(restored.data) == original
    if hardened is not original:  # Debian 12's signs nothing.
        assert restored.how is Restoration.EXACT
        assert origin(hardened).digest == hashlib.sha256(original).digest()
        assert len(origin(hardened).recipe) < len(original) * 0.003


@pytest.mark.parametrize("has_sections", [True, False])
def test_an_appended_archive_comes_back(tmp_path, has_sections):
    path = put(tmp_path / "program", program())
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("notes", os.urandom(3000))
    original = (path if has_sections else sectionless_copy(path)).read_bytes() + archive.getvalue()
    hardened = bytes(harden(original).data)
    assert hardened.endswith(archive.getvalue())
    assert len(origin(hardened).recipe) < 1000
    assert not verify(hardened, original).problems
    assert bytes(restore(hardened).data) == original


def test_a_plan_has_the_size_of_the_file_with_its_recipe():
    assert inspect(program()).hardened_size == len(harden(program()).data)


def test_an_original_is_given_back_as_it_is():
    assert restore(program()) == (program(), Restoration.NOT_HARDENED)


def test_a_file_keeps_its_mode(tmp_path):
    path = put(tmp_path / "program", bytes(harden(program()).data))
    path.chmod(0o751)
    assert restore_file(path, path) is Restoration.EXACT
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (program(), 0o751)


def test_a_change_to_its_data_is_kept_and_told():
    data = bytearray(harden(program()).data)
    at = parse(data).get_section_by_name(".rodata")["sh_offset"]
    data[at] ^= 1
    restored = restore(data)
    assert (restored.how, restored.data[at]) == (Restoration.EQUIVALENT, data[at])


def test_no_damage_to_the_recipe_gives_a_wrong_original():
    hardened = bytes(harden(program()).data)
    outcomes = set()
    for at in origin(hardened).recipe[::3]:
        data = bytearray(hardened)
        data[at] ^= 0x10
        restored = restore(data)
        outcomes.add(restored.how)
        assert restored.how is Restoration.EQUIVALENT or bytes(restored.data) == program()
    assert Restoration.EQUIVALENT in outcomes


def test_a_site_that_something_else_has_changed_is_refused():
    result = harden(program())
    address = int(result.coverage.sites["address"][0])
    data = bytearray(result.data)
    (at,) = parse(data).address_offsets(address)
    data[at : at + 4] = bytes.fromhex("1f2003d5")
    assert bytes(restore(data).data) == program()  # The hash shows that nothing else differs.
    data[parse(data).get_section_by_name(".rodata")["sh_offset"]] ^= 1
    with pytest.raises(KpacError, match=f"app: its code at {address:#x} has been changed since"):
        restore(data, path="app")


def test_verify_holds_the_hash_against_the_original():
    hardened = bytes(harden(program()).data)
    wrong = hardened.replace(origin(hardened).digest, bytes(32))
    (problem,) = verify(wrong, program()).problems
    assert problem.text == "the hash in the record is not that of this original"
