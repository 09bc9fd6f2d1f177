"""The gates, passing and failing."""

import json
from pathlib import Path

import jsonschema
import pytest

from tests.cli.helpers import (
    NO_PAC,
    by_path,
    foreign,
    hardened,
    kpac,
    make_tree,
    program,
    put,
    report,
    spawn,
)
from tests.containers.helpers import make_deb, make_tar
from tests.reports.samples import EVERYTHING, SCHEMA, library
from tests.support.release import run_release

FORMAT_1 = Path(__file__).with_name("format-1.json")
FLAG = "-mbranch-protection=pac-ret"


@pytest.mark.parametrize(
    ("flags", "options", "status"),
    [
        ((), ["--fail-under=100"], 0),
        (("-DMISSED",), ["--fail-under=75"], 0),
        (("-DMISSED",), ["--fail-under=75%"], 0),
        (("-DMISSED",), ["--fail-under=75.001"], 1),
        (("-DUNCOUNTED",), ["--fail-under=100"], 0),
        ((), ["--fail-under=100", "--scope=strong"], 0),
        ((), ["--fail-under=100", "--unprotect=with*"], 0),
        (("-DUNSIGNED",), ["--fail-under=100"], 0),
        (("-DUNSIGNED",), ["--fail-under-functions=76"], 1),
        (("-DUNSIGNED",), ["--fail-under-functions=30"], 0),
    ],
)
def test_floor(tmp_path, flags, options, status):
    app, out = put(tmp_path / "app", program(*flags)), tmp_path / "out"
    for arguments in (["report", app], [app, "-o", out], ["report", out]):
        assert ("gate failed" in kpac(*arguments, *options, status=status).stderr) == bool(status)


@pytest.mark.parametrize("gate", ["--fail-under", "--fail-under-functions"])
def test_no_sites_at_all_fails_and_names_the_flag(tmp_path, gate):
    for path in (put(tmp_path / "app", program(NO_PAC)), make_tree(tmp_path / "empty", {})):
        assert FLAG in kpac("report", path, gate, "0", status=1).stderr


def test_a_few_signing_functions_do_not_pass_for_a_whole_build(tmp_path):
    """The sample has six functions, and three of them sign."""
    files = {"signed": program(), **{f"unsigned{n}": program(NO_PAC) for n in range(4)}}
    tree = make_tree(tmp_path / "tree", files)
    kpac("report", tree, "--fail-under=99")
    kpac("report", tree, "--fail-under=99", "--unprotect=*")
    put(tree / "one more", program(NO_PAC))
    said = kpac("report", tree, "--fail-under=0", status=1).stderr
    assert "only 3 of 36 functions sign their return address" in said and "--add-signing" in said
    kpac("report", tree, "--fail-under=99", "--add-signing")


def test_a_broken_file_is_not_blamed_on_the_compiler(tmp_path):
    tree = make_tree(tmp_path / "tree", {"app": program()[:200]})
    errors = kpac("report", tree, "--fail-under", "0", status=3).stderr
    assert "mend the files that failed" in errors
    assert FLAG not in errors


def earlier():
    return {
        "bin/app": program(),
        "bin/legacy": program(NO_PAC),
        "bin/partial": program("-DMISSED"),
        "lib/libx.so.1.2": program(),
        "sample_1.0_arm64.deb": make_deb({"bin/tool": program()}),
    }


def later_deb(*flags):
    data = make_deb({"bin/tool": program(*flags)}, version="1.1~rc")
    return {"sample_1.0_arm64.deb": None, "sample_1.1~rc_arm64.deb": data}


CHANGES = {
    "nothing": (dict, [], None),
    "hardened": (lambda: {"bin/app": hardened()}, [], None),
    "file gone": (lambda: {"bin/app": None}, [], None),
    "more code": (lambda: {"bin/app": program("-DUNCOUNTED")}, [], None),
    "mended": (lambda: {"bin/legacy": program(), "bin/partial": program()}, [], None),
    "good new file": (lambda: {"bin/new": program(), "bin/x86": foreign()}, [], None),
    "new version": (later_deb, [], None),
    "missed": (lambda: {"bin/app": program("-DMISSED")}, [], "bin/app: missed sites rose from 0"),
    "unsigned": (lambda: {"bin/app": program("-DUNSIGNED")}, [], "bin/app: functions that never"),
    "flag lost": (lambda: {"bin/app": program(NO_PAC)}, [], "bin/app: had 6 protected sites"),
    "bad new file": (lambda: {"bin/new": program(NO_PAC)}, [], "bin/new: is new and has no sites"),
    "weak new file": (lambda: {"bin/new": program("-DMISSED")}, [], "is new and only 75.00%"),
    "worse library": (
        lambda: {"lib/libx.so.1.2": None, "lib/libx.so.1.10.3": program("-DUNSIGNED")},
        [],
        "libx.so.1.10.3: functions that never",
    ),
    "worse version": (lambda: later_deb("-DUNSIGNED"), [], "deb!bin/tool: functions that never"),
    "excluded": (dict, ["--exclude=app"], "bin/app: was protected and is now left alone"),
    "package excluded": (dict, ["--exclude=*.deb"], "deb: was protected and is now left alone"),
    "narrower scope": (dict, ["--scope=strong"], "scope narrowed from all to strong"),
    "unprotected": (dict, ["--unprotect=main"], "left out by name rose from 0 to 2"),
    "emptied": (lambda: dict.fromkeys(earlier()), [], "no site is protected"),
}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    kpac("report", make_tree(directory / "root", earlier()), "-o", directory / "baseline.json")
    return directory / "baseline.json"


@pytest.mark.parametrize("change", CHANGES)
def test_baseline(baseline, tmp_path, change):
    changes, flags, complaint = CHANGES[change]
    files = {name: data for name, data in (earlier() | changes()).items() if data}
    root = make_tree(tmp_path / "root", files)
    done = kpac(root, "--in-place", "--baseline", baseline, *flags, status=int(bool(complaint)))
    assert complaint is None or complaint in done.stderr


def test_lone_files_are_compared_whatever_their_names(tmp_path):
    kpac("report", put(tmp_path / "a.out", program("-DMISSED")), "-o", tmp_path / "a.json")
    kpac("report", put(tmp_path / "same", program("-DMISSED")), "--baseline", tmp_path / "a.json")
    worse = put(tmp_path / "worse", program("-DMISSED", "-DUNSIGNED"))
    kpac("report", worse, "--baseline", tmp_path / "a.json", status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_still_loads(tmp_path, encoding):
    """The fixture is a report as the first release wrote it. Never make it anew."""
    text = FORMAT_1.read_text()
    jsonschema.validate(json.loads(text), SCHEMA)
    saved = put(tmp_path / "baseline.json", text.replace("\n", "\r\n").encode(encoding))
    root = make_tree(tmp_path / "root", {"bin/everything": program(*EVERYTHING)})
    kpac("report", root, "--baseline", saved)
    put(root / "bin/everything", program(NO_PAC))
    put(root / "bin/plain", program())
    done = kpac("report", root, "--baseline", saved, status=1)
    assert "bin/everything: had 8 protected sites" in done.stderr


def test_an_upgrade_alone_is_no_regression(tmp_path):
    """The first release patched functions that are now skipped, and opened fewer containers."""
    files = {
        "app": program(),
        "libdoubtful.so": library("doubtful.S"),
        "libunsignable.so": library("unsignable.S"),
        "opt/sdk.tar": make_tar({"tool": program(NO_PAC)}),
        "opt/cut.tar": make_tar({"tool": program()})[:2000],
    }
    root, saved = make_tree(tmp_path / "root", files), tmp_path / "saved.json"
    run_release("report", root, "-o", saved)
    old, new = by_path(json.loads(saved.read_text())), report(root)
    assert new["totals"]["unopened"] == 1 and "tool" in by_path(new) and "tool" not in old
    was, now = old["libdoubtful.so"], by_path(new)["libdoubtful.so"]
    assert (was["sites"]["protected"], now["sites"]["protected"]) == (6, 0)
    assert (was["functions"]["unsigned"], now["functions"]["unsigned"]) == (0, 1)
    kpac("report", root, "--baseline", saved)

    # That release counted the PLT header, which must not hide one more unsigned function.
    put(root / "app", program("-DUNSIGNED"))
    put(root / "new.deb", make_deb({"bin/new": program(NO_PAC)}))
    first, second = report(root, "--baseline", saved, status=1)["gate_failures"]
    assert first["message"].startswith("app: functions that never sign rose")
    assert second["message"].startswith("new.deb!bin/new: is new")

    run_release("report", root / "libdoubtful.so", "-o", saved)
    kpac("report", root / "libdoubtful.so", "--baseline", saved)


def test_a_function_that_loses_its_proof_is_a_regression(tmp_path):
    path, saved = put(tmp_path / "lib", library("doubtful.S", "-DSOUND")), tmp_path / "saved.json"
    kpac("report", path, "-o", saved)
    kpac("report", put(path, library("doubtful.S")), "--baseline", saved, status=1)


@pytest.mark.full
def test_a_whole_system_passes_its_baseline_from_the_first_release(system_root, tmp_path):
    run_release("report", system_root, "-o", tmp_path / "saved.json")
    spawn("report", system_root, "--baseline", tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: text[:900], "not JSON"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: '{"version": "2.1.0"}', "not a kpac-rewrite JSON report"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format 2"),
        (lambda text: text.replace('"missed":2', '"missed":"2"'), 'missed is "2"'),
        (lambda text: text.replace('"sites":', '"places":'), "lacks the field 'sites'"),
        (lambda text: text.replace('"files": [', '"files": [7,'), "damaged"),
    ],
)
def test_bad_baseline_stops_the_run_before_it_starts(tmp_path, edit, cause):
    app = put(tmp_path / "app", program())
    bad = put(tmp_path / "bad.json", edit(FORMAT_1.read_text()).encode())
    assert cause in kpac(app, "--in-place", "--baseline", bad, status=3).stderr
    assert app.read_bytes() == program()
