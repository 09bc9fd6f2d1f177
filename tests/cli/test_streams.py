"""Standard output as shells and services really leave it: appended to, a socket, or closed."""

import json
import socket
import subprocess
import sys

import pytest

from tests.cli.helpers import (
    COMMAND,
    environment,
    hardened,
    make_tree,
    program,
    put,
    report,
    sh,
    spawn,
)
from tests.containers.helpers import make_tar
from tests.containers.images import MIB, make_ext, make_squashfs, read_ext
from tests.support.cases import mostly_full


@pytest.mark.parametrize(
    "target",
    mostly_full(
        ["- >>log", "/dev/stdout >>log", "/dev/fd/5 5>>log", "link >>log"], "- >>log", "link >>log"
    ),
)
def test_output_is_appended(tmp_path, target):
    put(tmp_path / "app", program())
    put(tmp_path / "log", b"earlier")
    (tmp_path / "link").symlink_to("/dev/stdout")
    sh(f"kpac app -o {target}", tmp_path)
    assert (tmp_path / "log").read_bytes() == b"earlier" + hardened()


def test_archive_with_holes_and_report_are_appended(tmp_path):
    with put(tmp_path / "in", make_tar({"text": b"text"})).open("r+b") as file:
        file.truncate(1 << 20)
    put(tmp_path / "log", b"earlier")
    sh("kpac in -o - >>log; kpac report in -o /dev/stdout >>log", tmp_path)
    expected = b"earlier" + (tmp_path / "in").read_bytes() + b"in: no ELF files\n"
    assert (tmp_path / "log").read_bytes().startswith(expected)


def test_output_goes_to_a_socket(tmp_path):
    ours, theirs = socket.socketpair()
    command = [*COMMAND, put(tmp_path / "app", program()), "-qo", "-"]
    with ours, subprocess.Popen(command, stdout=theirs, env=environment()) as process:
        theirs.close()
        with ours.makefile("rb") as stream:
            assert stream.read() == hardened()
    assert process.returncode == 0


def test_reports_do_not_depend_on_standard_output(tmp_path):
    put(tmp_path / "app", program())
    sh("kpac app -o out --report closed.json >&- 2>&-", tmp_path)
    sh("kpac app -o out --report full.json >/dev/full", tmp_path, status=3)
    ours, theirs = socket.socketpair()
    with theirs:
        ours.close()
        command = [*COMMAND, "app", "-o", "out", "--report", "unread.json"]
        assert subprocess.call(command, stdout=theirs, cwd=tmp_path, env=environment()) == 3
    for name in ("closed", "full", "unread"):
        assert json.loads((tmp_path / f"{name}.json").read_text())["files"][0]["path"] == "app"
    assert (tmp_path / "out").read_bytes() == hardened()


@pytest.mark.parametrize("arguments", ["report app", "app -o -", "app -o /dev/fd/1"])
def test_closed_standard_output_is_an_error_when_it_is_needed(tmp_path, arguments):
    put(tmp_path / "app", program())
    assert "error: " in sh(f"kpac {arguments} >&-", tmp_path, status=3).stderr
    assert (tmp_path / "app").read_bytes() == program()


def test_every_report_takes_any_name_in_an_ascii_locale(tmp_path):
    put(
        tmp_path / "root/caf\u00e9.tar", make_tar({"\u65e5": program(), "b\u00e4d": program()[:99]})
    )
    reports = " ".join(f"--report r.{suffix}" for suffix in ("txt", "json", "html", "sarif"))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    sh(f"kpac root --in-place {reports}", tmp_path, status=3, env=ascii_only)
    sarif = (tmp_path / "r.sarif").read_text()
    assert "root/caf%C3%A9.tar" in sarif and "/%E6%97%A5" in sarif


@pytest.mark.parametrize("closed", mostly_full(["<&-", ">&-", "2>&-", "<&- >&- 2>&-"], "<&-"))
def test_images_open_with_a_standard_stream_closed(tmp_path, closed):
    root = make_tree(tmp_path / "root", {"app": program()})
    make_ext(tmp_path / "ext", root, MIB, kind="ext2")
    make_squashfs(tmp_path / "squashfs", root)
    sh(f"kpac ext --in-place {closed} && kpac squashfs --in-place {closed}", tmp_path)
    assert read_ext(tmp_path / "ext", "app") == hardened()
    assert report(tmp_path / "squashfs")["totals"]["files"]["hardened"] == 1


@pytest.mark.parametrize(
    ("module", "line"),
    [("dataclasses", "app --in-place"), ("numpy", "app --in-place"), ("decimal", "--help")],
)
def test_ctrl_c_during_start_up_gives_one_line(tmp_path, module, line):
    put(tmp_path / "app", program())
    script = f"""if True:
        import runpy, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def press(event, arguments):
            if event == "import" and arguments[0] == {module!r}:
                signal.raise_signal(signal.SIGINT)
        sys.addaudithook(press)
        runpy.run_module("kpac_rewrite", run_name="__main__")
    """
    done = spawn(*line.split(), command=[sys.executable, "-c", script], cwd=tmp_path, status=130)
    assert done.stderr == "kpac-rewrite: interrupted\n"
    assert (tmp_path / "app").read_bytes() == program()
