"""What each format says, checked against the program's source and against the schemas."""

import json
import os
import re

import jsonschema
import pytest

from kpac_rewrite.names import printable
from tests.cli.helpers import by_path, kpac, make_tree, program, put, report, spawn
from tests.containers.helpers import make_deb
from tests.reports.samples import (
    EVERYTHING,
    ODD_NAME,
    ODD_SHOWN,
    ODD_SYMBOL_SHOWN,
    SCHEMA,
    closed,
    mixed_tree,
)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return mixed_tree(tmp_path_factory.mktemp("reports") / "root")


def test_json_tells_each_kind_of_site_and_function_apart(tmp_path):
    app = put(tmp_path / "app", program(*EVERYTHING))
    plain = report(put(tmp_path / "plain", program()))["totals"]
    [file] = report(app, "--unprotect", "without_buffer")["files"]
    sites, functions = file["sites"], {each["name"]: each for each in file["by_function"]}
    # main, with_buffer and caller are protected. Neither the xpaclri nor the table counts.
    assert (sites["protected"], sites["missed"], sites["out_of_scope"]) == (6, 2, 2)
    assert sites["percent"] == 75
    assert functions["key_b"]["missed"] == functions["without_buffer"]["out_of_scope"] == 2
    assert functions["never_signs"]["unsigned"] and not functions["main"]["unsigned"]
    assert file["functions"]["unsigned"] == plain["functions"]["unsigned"] + 1
    for column in ("call", "detour", "svc", "missed", "out_of_scope"):
        assert sum(each[column] for each in file["by_function"]) == sites[column]
    assert {(each["reason"], each["counted_as"], each["count"]) for each in file["skipped"]} == {
        ("data", "not_counted", 2),
        ("key_b", "missed", 2),
        ("excluded", "out_of_scope", 2),
    }
    assert len(file["skipped_sites"]) == 6


def test_report_before_during_and_after_a_rewrite_agree(tree, tmp_path):
    flags = ("--mode=rcsc", "--unprotect=without_buffer")
    before = report(tree, *flags, status=3)["files"]
    kpac(tree, "-o", tmp_path / "out", *flags, "--report", tmp_path / "during.json", status=3)
    during = json.loads((tmp_path / "during.json").read_text())["files"]
    after = report(tmp_path / "out", status=3)["files"]
    changed = [index for index, each in enumerate(before) if each["status"] == "planned"]
    assert len(changed) == 3
    for index in changed:
        assert during[index] == before[index] | {"status": "hardened"}
        assert after[index] == during[index] | {"already_hardened": True}
    size = by_path({"files": after})["bin/everything"]["size"]
    assert size["hardened"] == (tmp_path / "out/bin/everything").stat().st_size
    assert size["original"] == (tree / "bin/everything").stat().st_size


def test_json_follows_its_schema(tree):
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    document = report(tree, "--fail-under=100", "--fail-under-functions=100", status=3)
    jsonschema.validate(document, closed(SCHEMA))
    assert document["totals"]["files"] == {
        "hardened": 0,
        "planned": 3,
        "unchanged": 1,
        "left-alone": 1,
        "failed": 1,
    }
    del document["files"][0]["status"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)


def test_text_has_the_table_and_every_reason(tree):
    text = kpac("report", tree, status=3).stdout
    [row] = [line.split() for line in text.splitlines() if line.endswith("%  bin/everything")]
    assert (int(row[0]) + int(row[1]), *row[2:6]) == (8, "0", "2", "0", "80.00%")
    for lines in (
        "without +b-key; in V8's built-ins this is expected\n    1 function in bin/everything\n",
        "data that looks like an instruction\n    2 words in bin/everything\n",
        "left alone: not for AArch64 (ELF machine 62)\n    bin/x86\n",
        "remedy: use --add-signing, or compile with -mbranch-protection=pac-ret\n"
        "    6 functions in bin/plain\n",
        "Failed\n  bin/broken: truncated",
    ):
        assert lines in text
    assert "key_b" not in text
    long = kpac("report", tree, "--functions", status=3).stdout
    assert "never_signs (unsigned)" in long
    assert len(re.findall(r"0x\w+ key_b +key_b\n", long)) == 2


def test_file_built_without_pac_does_not_look_protected(system_root, tmp_path):
    """Debian builds binutils without PAC, but links start-up files that have a few sites."""
    assembler = system_root / "usr/bin/aarch64-linux-gnu-as"
    [file] = report(assembler)["files"]
    assert file["sites"]["percent"] == 100 and file["functions"]["percent"] < 5
    assert "mostly_unsigned" in [each["code"] for each in file["warnings"]]
    assert "-mbranch-protection=pac-ret" in kpac(assembler, "-o", tmp_path / "out").stderr
    kpac("report", assembler, "--fail-under-functions=50", status=1)
    assert "never sign" not in kpac("report", system_root / "usr/bin/ls", "--scope=strong").stdout


@pytest.mark.parametrize("packed", [False, True])
def test_names_stay_text_everywhere(tree, tmp_path, packed):
    odd = (tree / os.fsdecode(ODD_NAME)).read_bytes()
    members = {os.fsdecode(ODD_NAME): odd, os.fsdecode(ODD_NAME + b"!"): odd[:3000]}
    source = tmp_path / os.fsdecode(b"in\xff\x1b")
    put(source, make_deb(members)) if packed else make_tree(source, members)
    reports = [tmp_path / f"report.{suffix}" for suffix in ("txt", "json", "sarif", "html")]
    flags = [f"--report={path}" for path in reports]
    done = spawn(source, "--in-place", *flags, status=3, env={"LC_ALL": "C"})
    assert f"error: {ODD_SHOWN}!: " in done.stderr
    table = kpac("report", source, "--functions", status=3).stdout
    assert ODD_SHOWN in table and ODD_SYMBOL_SHOWN in table
    for text in (done.stdout, done.stderr, table, *(path.read_text("utf-8") for path in reports)):
        assert text.replace("\n", "").isprintable()
    file = by_path(json.loads(reports[1].read_text()))[ODD_SHOWN]
    assert ODD_SYMBOL_SHOWN in [each["name"] for each in file["by_function"]]


def test_different_names_stay_different():
    names = [b"\xe9", "é".encode(), b"\\xe9", b"\x85", "\x85".encode(), b"\n", b"\\x0a"]
    assert len({printable(name) for name in names}) == len(names)


def test_reports_are_reproducible_and_take_their_format_from_the_suffix(tree, tmp_path):
    starts = {"a.txt": str(tree), "a.JSON": '{\n  "format"', "a.sarif.json": '{"$', "a.html": "<!"}
    for name, start in starts.items():
        assert kpac("report", tree, "-o", tmp_path / name, status=3).stdout == ""
        assert (tmp_path / name).read_text().startswith(start)
    for jobs in "12":
        flags = [f"--report={tmp_path}/{jobs}{name}" for name in starts]
        spawn(tree, "-o", tmp_path / jobs, "-j", jobs, *flags, status=3)
    for name in starts:
        assert (tmp_path / f"1{name}").read_bytes() == (tmp_path / f"2{name}").read_bytes()


def test_reader_that_stops_early_causes_no_complaint(system_root):
    script = f"kpac-rewrite report {system_root}/usr/bin/bash --functions | head -1"
    assert spawn(command=("sh", "-c", script)).stderr == ""


def test_empty_input_says_so(tmp_path):
    assert "found no ELF files" in kpac("report", make_tree(tmp_path / "empty", {})).stdout


def test_glob_that_matches_no_function_in_the_whole_run_is_warned_of(tmp_path):
    root = make_tree(tmp_path / "root", {"a": program(), "b": program("-s")})
    flags = ["--protect=main", "--protect=mian", "--unprotect=with*", "--unprotect=no_such_*"]
    said = kpac(root, "--in-place", *flags).stderr
    warnings = report(root, *flags)["warnings"]
    assert [each.partition(" matches no function")[0] for each in warnings] == [
        "--protect mian",
        "--unprotect no_such_*",
    ]
    assert all(each in said for each in warnings) and said.count("matches no") == 2
    for name in ("text", "sarif", "html"):
        assert "mian matches no" in kpac("report", root, "--format", name, *flags).stdout
