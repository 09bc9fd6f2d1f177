"""No output is one of the inputs, or replaces what has changed since it was read, or is in use."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

import pytest
from click.testing import CliRunner

from kpac_rewrite import KpacError, Options, api, harden_file, outputs
from kpac_rewrite.cli import main
from kpac_rewrite.outputs import atomic, lock
from kpac_rewrite.vm.host import shipped
from tests.cli.helpers import (
    SAMPLE,
    contents,
    hardened,
    kpac,
    make_tree,
    meanwhile,
    move_over,
    program,
    put,
    sh,
)
from tests.containers.helpers import make_tar, read_tar
from tests.support.tools import CROSS_COMPILE, cross_compile, run_tool

CHANGED = "changed after it was read"


def copy_over(path, data):
    """As `cp -p` does between two reproducible builds: the inode, size and time all stay."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_bytes(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@contextmanager
def held(path, mode):
    with path.open(mode) as file:
        holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with holder:
        yield


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        ("report tree -o tree/bin/app", "a file of the input"),
        ("report tree -o tree/notes.txt", "a file of the input"),
        ("report tree -o into-tree", "a file of the input"),
        ("report app -o hard", "the input"),
        ("report app -o soft", "the input"),
        ("report app --debug-dir tree -o tree/bin/app", "a file of the debug directory"),
        ("tree --in-place --report tree/notes.txt", "a file of the input"),
        ("tree -o out --report out/notes.txt", "a file of the input"),
        ("tree -o old --baseline old/notes.txt", "the baseline"),
        ("app -o out --report a.txt --report ./a.txt", "the report"),
        ("app -o image --baseline image", "the baseline"),
        ("app -o image --debug-dir image", "the debug file"),
        ("run --boot image --kernel-log image", "the image"),
        ("run --boot tree --console tree/notes.txt", "a file of the image"),
        ("run --root tree --stats into-tree -- true", "a file of the root"),
        ("run --kernel image --stats image -- true", "the kernel"),
        ("run --console hard -- ./app", "the command"),
        ("run --console log --kernel-log log -- true", "the kernel's log"),
        ("kernel build --source image -o image", "the source"),
        ("kernel build --source tree -o tree/notes.txt", "a file of the source"),
        ("kernel build --config image -o image", "the configuration"),
        ("build libkpac --compiler ./app -o hard", "the compiler"),
        ("build header -o sources/gcc-plugin/kpac_scope.h", "a file of the sources"),
    ],
)
def test_an_output_over_an_input_is_wrong_usage(tmp_path, monkeypatch, line, victim):
    monkeypatch.chdir(tmp_path)
    files = {"app": program(), "tree/bin/app": program(), "image": b"image"}
    make_tree(tmp_path, files | {"tree/notes.txt": b"notes", "old/notes.txt": b"{}"})
    shutil.copytree(shipped("gcc-plugin"), "sources/gcc-plugin")
    monkeypatch.setattr("kpac_rewrite.cli.build.shipped", lambda name: tmp_path / "sources" / name)
    os.link("app", "hard")
    os.symlink("app", "soft")
    os.symlink("tree/bin/app", "into-tree")
    before = contents(tmp_path)
    done = CliRunner().invoke(main, line.split())
    assert done.exit_code == 2 and f"would replace {victim};" in done.stderr, done.output
    assert contents(tmp_path) == before


def test_a_debug_file_that_is_found_counts_too(tmp_path):
    app, debug = cross_compile(SAMPLE, tmp_path / "app", "-g"), tmp_path / "app.debug"
    for _ in range(2):  # An earlier output with DWARF in it is no debug file.
        kpac(app, "-o", tmp_path / "out", "--debug-dir", tmp_path)
    run_tool(f"{CROSS_COMPILE}objcopy", "--only-keep-debug", app, debug)
    run_tool(f"{CROSS_COMPILE}objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", app)
    before = debug.read_bytes()
    assert "would replace the debug file" in kpac(app, "-o", debug, status=2).stderr
    with pytest.raises(KpacError, match="would replace the debug file"):
        harden_file(app, debug, Options(scope="array"))
    assert debug.read_bytes() == before


def test_standard_output_may_not_lead_to_the_input(tmp_path):
    app = put(tmp_path / "app", program())
    assert "would replace the input" in sh("kpac app -o - >>app", tmp_path, status=2).stderr
    assert app.read_bytes() == program()


@pytest.mark.parametrize("files", [{"app": program}, {}], ids=["programs", "empty"])
def test_reports_in_the_tree_can_be_written_again(tmp_path, files):
    root = make_tree(tmp_path / "root", {name: make() for name, make in files.items()})
    reports = [f"--report={root}/r.{suffix}" for suffix in ("txt", "json", "html", "sarif")]
    for _ in range(2):
        kpac(root, "--in-place", *reports)
    assert len(contents(root)) == len(files) + 4


def test_another_link_to_the_input_can_be_the_output(tmp_path):
    app = put(tmp_path / "app", program())
    os.link(app, tmp_path / "out")
    kpac(app, "-o", tmp_path / "out")
    assert contents(tmp_path) == {"app": program(), "out": hardened()}


def test_a_dash_is_never_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_tree(tmp_path / "tree", {"app": program()})
    assert "OUT must be one too" in kpac("tree", "-o", "-", status=2).stderr
    header = (shipped("gcc-plugin") / "kpac_scope.h").read_text()
    assert sh("kpac build header -o -", tmp_path).stdout == header
    assert os.listdir() == ["tree"]


@pytest.mark.parametrize("change", [move_over, copy_over])
@pytest.mark.parametrize("kind", ["elf", "archive", "tree", "hard links"])
def test_what_changes_during_the_run_is_kept(tmp_path, monkeypatch, kind, change):
    old = make_tar({"app": program()}) if kind == "archive" else program()
    new, path = old.replace(b"GCC: (", b"New: ("), put(tmp_path / "in", old)
    others = {"another": old} if kind == "hard links" else {}
    for name in others:
        os.link(path, tmp_path / name)
    meanwhile(monkeypatch, lambda: change(path, new))
    source = path if kind in ("elf", "archive") else tmp_path
    assert CHANGED in kpac(source, "--in-place", status=3).stderr
    others = dict.fromkeys(others, old if change is move_over else new)
    assert contents(tmp_path) == {"in": new, **others}


@pytest.mark.parametrize("kind", ["file", "tree"])
def test_what_changes_after_the_last_check_is_kept(tmp_path, monkeypatch, kind):
    app = put(tmp_path / "app", program())
    meanwhile(monkeypatch, lambda: move_over(app, b"newer"), atomic, "exchange")
    assert CHANGED in kpac(app if kind == "file" else tmp_path, "--in-place", status=3).stderr
    assert contents(tmp_path) == {"app": b"newer"}


def test_a_file_system_that_cannot_swap_names_is_checked_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "exchange", lambda *_: False)
    make_tree(tmp_path, {"a": program(), "b": program()})
    meanwhile(monkeypatch, lambda: move_over(tmp_path / "a", program("-DUNSIGNED")))
    assert f"a: {CHANGED}" in kpac(tmp_path, "--in-place", status=3).stderr
    assert contents(tmp_path) == {"a": program("-DUNSIGNED"), "b": hardened()}


def test_a_deleted_file_does_not_come_back(tmp_path, monkeypatch):
    app = put(tmp_path / "app", program())
    meanwhile(monkeypatch, app.unlink, api)
    with pytest.raises(KpacError, match=CHANGED):
        harden_file(app, app)
    assert os.listdir(tmp_path) == []


def test_no_copy_is_made_of_a_file_that_is_being_written(tmp_path, monkeypatch):
    old = make_tar({"app": program(), "text": b"old"})
    meanwhile(monkeypatch, lambda: copy_over(tmp_path / "in", old.replace(b"old\0", b"new\0")))
    assert CHANGED in kpac(put(tmp_path / "in", old), "-o", tmp_path / "out", status=3).stderr
    assert os.listdir(tmp_path) == ["in"]


def test_a_new_hard_link_is_no_change(tmp_path, monkeypatch):
    app = put(tmp_path / "root/app", program())
    meanwhile(monkeypatch, lambda: os.link(app, tmp_path / "cached"))
    kpac(app.parent, "--in-place")
    assert contents(tmp_path) == {"root/app": hardened(), "cached": program()}


@pytest.mark.parametrize("first", ["the file", "its tree"])
def test_a_second_run_waits_and_starts_from_the_first_s_result(tmp_path, monkeypatch, first):
    archive = put(tmp_path / "in", make_tar({"a": program(), "b": program()}))
    with ExitStack() as first_run:
        take = outputs.file_lock if first == "the file" else outputs.tree_lock
        first_run.enter_context(take(archive if first == "the file" else tmp_path, pytest.fail))

        def finish(_):
            move_over(archive, make_tar({"a": hardened(), "b": program()}))
            first_run.close()

        monkeypatch.setattr(lock.time, "sleep", finish)
        kpac(archive, "--in-place", "--exclude=a")
    assert read_tar(archive.read_bytes()) == {"a": hardened(), "b": hardened()}


def test_runs_on_two_files_of_a_directory_do_not_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(lock.time, "sleep", lambda _: pytest.fail("it waited"))
    with outputs.file_lock(tmp_path / "other"):
        kpac(put(tmp_path / "app", program()), "--in-place")
    assert contents(tmp_path) == {"app": hardened()}


@pytest.mark.parametrize("line", ["held/app --in-place", "held --in-place", "free -o held"])
def test_a_file_that_is_open_for_writing_stays(tmp_path, monkeypatch, line):
    monkeypatch.chdir(make_tree(tmp_path, {"held/app": program(), "free/app": program()}))
    with held(tmp_path / "held/app", "ab"):
        assert "app: in use: another program has it open" in kpac(*line.split(), status=3).stderr
    assert contents(tmp_path / "held") == {"app": program()}


def test_a_file_that_is_opened_at_the_last_moment_stays(tmp_path, monkeypatch):
    app = put(tmp_path / "app", program())
    with ExitStack() as stack:
        meanwhile(monkeypatch, lambda: stack.enter_context(held(app, "ab")), atomic, "exchange")
        assert f"{app}: in use" in kpac(app, "--in-place", status=3).stderr
    assert contents(tmp_path) == {"app": program()}


def test_readers_and_running_programs_are_no_obstacle(tmp_path):
    app, out = put(tmp_path / "app", program()), shutil.copy(shutil.which("cat"), tmp_path / "cat")
    with held(app, "rb"), subprocess.Popen([out], stdin=subprocess.PIPE) as running:
        kpac(app, "-o", out)
        kpac(app, "--in-place")
        assert running.poll() is None
    assert contents(tmp_path) == {"app": hardened(), "cat": hardened()}


def test_the_caller_s_own_temporary_file_is_no_obstacle(tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path, buffering=0) as file:
        file.write(program())
        harden_file(file.name, file.name)
        assert list(contents(tmp_path).values()) == [hardened()]
