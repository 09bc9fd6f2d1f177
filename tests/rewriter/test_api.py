"""The Python API: refusals, repeatability and appended data."""

import io
import logging
import os
import re
import zipfile

import numpy as np
import pytest

import kpac_rewrite
from kpac_rewrite import (
    Form,
    Kind,
    KpacError,
    MalformedError,
    Notice,
    Options,
    Reason,
    UnsupportedError,
    harden,
    harden_file,
    inspect,
)
from kpac_rewrite.elf.image import MAX_SIZE
from kpac_rewrite.verify import verify
from tests.rewriter import helpers, kinds
from tests.rewriter.helpers import PROGRAMS, VARIANTS
from tests.support.tools import REPOSITORY, cross_compile


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sources = [PROGRAMS / "traps.c", PROGRAMS / "traps.S"]
    return cross_compile(sources, tmp_path_factory.mktemp("api") / "traps")


@pytest.fixture(scope="module")
def original(program):
    return program.read_bytes()


@pytest.mark.parametrize("variant", VARIANTS)
def test_hardening_repeats_and_a_second_run_changes_nothing(original, variant):
    first = bytes(harden(original, VARIANTS[variant]).data)
    assert first != original
    assert first == harden(bytearray(original), VARIANTS[variant]).data
    again = harden(first, VARIANTS[variant])
    assert again.data is first
    assert again.coverage.already_hardened


@pytest.mark.parametrize(
    ("done", "wanted", "cause"),
    [
        (Options(mode="svc"), Options(mode="rcsc"), "in svc mode, not rcsc"),
        (Options("rcsc"), Options("rcsc", race_free=True), "without --race-free"),
        (Options(scope="strong"), Options(), "with scope strong, not all"),
    ],
)
def test_a_file_hardened_otherwise_is_refused(original, done, wanted, cause):
    with pytest.raises(KpacError, match=f"^x: already hardened {cause}; harden the original"):
        harden(harden(original, done).data, wanted, path="x")


def test_the_default_mode_is_race_free(original):
    done = harden(original)
    assert (done.coverage.race_free, done.coverage.count(Form.CALL)) == (True, 0)
    assert harden(done.data, Options(race_free=True)).coverage.already_hardened


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("sections", [True, False])
def test_a_hardened_file_reports_what_was_planned(program, variant, sections):
    data = (program if sections else helpers.sectionless_copy(program)).read_bytes()
    output, planned = harden(data, VARIANTS[variant], detail=True)
    stored = inspect(output, detail=True)
    for name in (
        "mode",
        "race_free",
        "scope",
        "original_size",
        "hardened_size",
        "notices",
        "names",
    ):
        assert getattr(stored, name) == getattr(planned, name)
    assert stored.sites.tolist() == planned.sites.tolist()
    assert stored.functions["address"].tolist() == planned.functions["address"].tolist()
    for index, address in enumerate(stored.excerpts.address.tolist()):
        words = slice(*stored.excerpts.bounds[index : index + 2])
        where = range(address, address + 4 * (words.stop - words.start))
        for coverage in (planned, stored):
            assert coverage.excerpts.before[words].tobytes() == helpers.read_at(data, where)
            assert coverage.excerpts.after[words].tobytes() == helpers.read_at(output, where)


def test_a_file_without_sites_comes_back_with_its_unsigned_functions(tmp_path):
    data = cross_compile(kinds.WORK, tmp_path / "plain", "-mbranch-protection=none").read_bytes()
    output, coverage = harden(data, detail=True)
    assert output is data
    assert (coverage.protected, coverage.missed, coverage.notices) == (0, 0, (Notice.NO_SITES,))
    pairs = zip(coverage.names, coverage.functions["unsigned"], strict=True)
    assert {b"main", b"fibonacci", b"sum"} <= {name for name, unsigned in pairs if unsigned}


def test_the_unwinders_own_functions_stay_unsigned(shell_root):
    coverage = inspect((shell_root / kinds.LIBDIR / "libgcc_s.so.1").read_bytes(), detail=True)
    left = coverage.sites[
        (coverage.sites["form"] == Form.SKIPPED) & (coverage.sites["kind"] != Kind.OTHER)
    ]
    assert set(left["reason"].tolist()) == {Reason.EH_RETURN}
    assert {coverage.names[index].removeprefix(b"_Unwind_") for index in left["function"]} == {
        *(b"RaiseException", b"ForcedUnwind", b"Resume", b"Resume_or_Rethrow")
    }


def test_warnings_about_unwinders_that_will_stop(tmp_path):
    fake = cross_compile([], tmp_path / "lib", "-shared", "-lc", "-Wl,-soname,libunwind.so.8")
    user = cross_compile(kinds.WORK, tmp_path / "user", "-Wl,--no-as-needed", fake)
    assert inspect(user.read_bytes()).notices == (Notice.NONGNU_LIBUNWIND,)
    flags = ("-g", "-fno-asynchronous-unwind-tables", "-fno-unwind-tables")
    debug_only = cross_compile(kinds.WORK, tmp_path / "debug", *flags)
    assert inspect(debug_only.read_bytes()).notices == (Notice.DEBUG_FRAME,)


def test_a_zip_archive_stays_at_the_end(original):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("member", "payload")
    output = bytes(harden(original + archive.getvalue()).data)
    assert output.endswith(archive.getvalue())
    assert not verify(output, original + archive.getvalue()).problems
    assert zipfile.ZipFile(io.BytesIO(output)).read("member") == b"payload"


def test_a_setuid_file_does_not_become_the_callers(original, tmp_path):
    path = tmp_path / "program"
    path.write_bytes(original)
    owner = os.getuid() or 1000
    os.chown(path, owner, -1)
    path.chmod(0o4755)
    for target in (tmp_path / "copy", path):
        harden_file(path, target)
        assert (target.stat().st_uid, target.stat().st_mode & 0o7777) == (owner, 0o4755)


def test_other_appended_data_is_refused(original):
    with pytest.raises(KpacError, match="7 bytes of unknown data follow"):
        harden(original + b"payload")
    assert bytes(harden(original + bytes(512)).data).endswith(bytes(512))


@pytest.mark.parametrize(
    ("offset", "patch", "error", "cause"),
    [
        (0, b"#!", UnsupportedError, "not an ELF file"),
        (4, b"\1", UnsupportedError, "ILP32"),
        (5, b"\2" + bytes(13) + b"\xb7", UnsupportedError, "big-endian"),
        (16, b"\1", UnsupportedError, "object file"),
        (16, b"\4", UnsupportedError, "core dump"),
        (18, b"\x3e", UnsupportedError, "x86-64"),
        (32, b"\xff" * 8, MalformedError, "truncated: the program header table"),
        (62, b"\1", MalformedError, "section name table"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(original, offset, patch, error, cause):
    with pytest.raises(error, match=f"^some/file: .*{cause}.*; .+"):
        harden(original[:offset] + patch + original[offset + len(patch) :], path="some/file")


def test_harden_file_keeps_the_mode_and_leaves_nothing_on_failure(original, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_bytes(original[:-1])
    with pytest.raises(MalformedError, match="truncated"):
        harden_file(source, target)
    with source.open("wb") as stream:
        stream.truncate(MAX_SIZE + 1)
    with pytest.raises(KpacError, match="limit of 8 GiB"):
        harden_file(source, target)
    with pytest.raises(KpacError, match="absent: No such file"):
        harden_file(tmp_path / "absent", target)
    assert list(tmp_path.iterdir()) == [source]
    source.write_bytes(original)
    source.chmod(0o4751)
    harden_file(source, target)
    assert (target.read_bytes(), target.stat().st_mode) == (harden(original).data, 0o104751)


def test_every_reason_and_notice_has_a_text():
    assert all(member.text for member in [*Reason, *Notice] if member is not Reason.NONE)


def test_the_documented_example_runs(original, tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/api.md").read_text(), re.S)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.elf").write_bytes(original)
    exec(example, {})
    assert "key B" in capsys.readouterr().out
    assert np.any(inspect((tmp_path / "out.elf").read_bytes()).sites["form"] == Form.CALL)
    assert all(hasattr(kpac_rewrite, name) for name in kpac_rewrite.__all__)


def test_inspect_plans_all_in_the_documented_passes(original, caplog):
    output, coverage = harden(original)
    with caplog.at_level(logging.DEBUG, "kpac_rewrite.timing"):
        planned = inspect(original)
    assert (planned.hardened_size, planned.sites.tolist()) == (len(output), coverage.sites.tolist())

    passes = [record.args[0] for record in caplog.records]
    manual = (REPOSITORY / "docs/development.md").read_text().split("## The passes")[1]
    assert re.findall(r"^\| (\w+) \| `", manual.split("\n#")[0], re.MULTILINE) == passes
