"""A kill or a full disk leaves no half-written file, and a second run completes the job."""

import gzip
import itertools
import multiprocessing
import os
import resource
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from kpac_rewrite.containers import pool
from kpac_rewrite.containers.jobs import Job, Outcome, Settings
from kpac_rewrite.outputs import atomic, lock
from tests.cli.helpers import (
    COMMAND,
    contents,
    environment,
    hardened,
    killed_at,
    kpac,
    make_tree,
    program,
    put,
    spawn,
)
from tests.containers.helpers import make_deb, make_tar, read_tar
from tests.support.cases import mostly_full

LINKS = ("a/one", "b/three", "b/two")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("in_place", mostly_full([True, False], True))
def test_kill_at_every_step(tmp_path, in_place):
    whole = {program(), hardened(), b"text"}
    for step in itertools.count():
        files = {LINKS[0]: program(), "b/alone": program(), "text": b"text"}
        root = make_tree(tmp_path / f"root{step}", files)
        for name in LINKS[1:]:
            os.link(root / LINKS[0], root / name)
        out = root if in_place else tmp_path / f"out{step}"
        if not killed_at(step, [root, "-o", out]):
            break
        assert set(contents(out).values()) <= whole
        if in_place:
            assert {*files, *LINKS} <= set(contents(root))
        kpac(root, "-o", out)
        assert contents(out) == dict.fromkeys([*LINKS, "b/alone"], hardened()) | {"text": b"text"}
        assert len({(out / name).stat().st_ino for name in LINKS}) == 1
    assert step > 8


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_at_every_step_of_an_archive(tmp_path):
    original = make_tar({"app": program()})
    kpac(archive := put(tmp_path / "root.tar", original), "--in-place")
    whole = archive.read_bytes()
    for step in itertools.count():
        archive = put(tmp_path / "root.tar", original)
        if not killed_at(step, [archive, "--in-place"]):
            break
        assert archive.read_bytes() in (original, whole)
        kpac(archive, "--in-place")
        assert os.listdir(tmp_path) == ["root.tar"]
        assert read_tar(archive.read_bytes()) == {"app": hardened()}
    assert step > 2


@pytest.mark.parametrize("in_place", mostly_full([True, False], True))
def test_full_disk(tmp_path, in_place):
    files = {"small": program(), "large": program("-static")}
    root = make_tree(tmp_path / "root", files)
    out = root if in_place else tmp_path / "out"
    room = len(hardened()) + 1
    done = spawn(
        *(root, "-o", out, "-j2"),
        status=3,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert "large: cannot write" in done.stderr and "make room" in done.stderr
    assert set(contents(out).values()) <= {*files.values(), hardened()}
    assert not any(map(atomic.is_staging_name, os.listdir(out)))
    kpac(root, "-o", out)
    assert contents(out) == {"small": hardened(), "large": hardened("-static")}


def test_full_disk_for_temporary_files(tmp_path):
    archive = put(tmp_path / "root.tgz", gzip.compress(make_tar({"app": program()})))
    done = spawn(
        *(archive, "-o", tmp_path / "out"),
        status=3,
        env={"PYTHONDONTWRITEBYTECODE": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20000, 20000)),
    )
    assert "TMPDIR" in done.stderr
    assert os.listdir(tmp_path) == ["root.tgz"]


@pytest.mark.parametrize("jobs", mostly_full(["-j1", "-j2"], "-j2"))
@pytest.mark.parametrize("packed", [True, False], ids=["packages", "results"])
def test_full_tmpdir_stops_a_batch_at_once_and_is_named(tmp_path, jobs, packed):
    small = program("-Wl,-z,max-page-size=4096")
    files = {str(n): make_deb({"app": small}) if packed else small for n in range(12)}
    root, scratch = make_tree(tmp_path / "root", files), make_tree(tmp_path / "scratch", {})
    arguments = [root, "-o", tmp_path / "out"] if packed else ["report", root, "--functions"]
    done = spawn(
        *(*arguments, jobs),
        status=3,
        env={"PYTHONDONTWRITEBYTECODE": "1", "TMPDIR": str(scratch)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
    )
    assert done.stderr.startswith(f"kpac-rewrite: error: {scratch}: cannot write a temporary")
    assert done.stderr.count("\n") == 1
    assert not packed or contents(tmp_path / "out") == {}


@pytest.mark.parametrize("other", ["", "a", ".."])
def test_run_waits_for_another_in_the_same_tree(tmp_path, monkeypatch, other):
    root = make_tree(tmp_path / "top/root", {LINKS[0]: program(), "b/text": b""})
    os.link(root / LINKS[0], root / LINKS[1])
    before, waits = contents(root), []
    with ExitStack() as first_run:
        first_run.enter_context(lock.tree_lock(os.path.realpath(root / other), pytest.fail))
        kpac(make_tree(tmp_path / "beside", {"app": program()}), "--in-place")

        def sleep(seconds):
            waits.append(contents(root))
            if len(waits) == 3:
                first_run.close()

        monkeypatch.setattr(lock.time, "sleep", sleep)
        kpac(root, "--in-place")
    assert waits == [before] * 3
    assert (root / LINKS[1]).read_bytes() == hardened()


def test_runs_at_once_keep_hard_links_and_ignore_a_script_s_flock(tmp_path):
    root = make_tree(tmp_path / "root", {f"{n}.0": program() for n in range(10)})
    for number, link in itertools.product(range(10), range(1, 30)):
        os.link(root / f"{number}.0", root / f"{number}.{link}")
    run = shlex.join([*COMMAND, str(root), "--in-place", "-qj1"])
    spawn(command=["flock", root, "sh", "-ec", f"{run} & {run}; wait $!"])
    assert {path.stat().st_nlink for path in root.iterdir()} == {30}
    assert set(contents(root).values()) == {hardened()}


def _children(process):
    return [
        int(pid)
        for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    ]


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def _wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("victim", mostly_full(["parent", "ctrl-c", "worker"], "parent"))
def test_no_worker_is_left_behind(tmp_path, shell_root, victim):
    command = [*COMMAND, shell_root, "-qo", tmp_path / "out", "-j2"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        env=environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        _wait_until(lambda: len(_children(process)) == 2)
        workers = _children(process)
        _wait_until(lambda: all(len(os.listdir(f"/proc/{pid}/task")) > 1 for pid in workers))
        if victim == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        else:
            os.kill(process.pid if victim == "parent" else workers[0], signal.SIGKILL)
        message = process.communicate(timeout=120)[1].decode()
    _wait_until(lambda: not any(map(_is_running, workers)))
    assert process.returncode == {"parent": -signal.SIGKILL, "worker": 3, "ctrl-c": 130}[victim]
    assert "Traceback" not in message
    if victim == "worker":
        assert message.count("lower -j") == 1
        assert contents(tmp_path / "out").keys() == contents(shell_root).keys()


def test_ctrl_c_during_a_fork_is_not_lost(tmp_path):
    root = make_tree(tmp_path, dict.fromkeys("ab", program()))
    script = """if True:
        import os, signal
        from kpac_rewrite.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        main()
    """
    spawn(root, "--in-place", "-j2", command=[sys.executable, "-c", script], status=130)


def _dies_while_answering(job):
    # Larger than a pipe holds, so the worker is still sending when its alarm goes off.
    Path(job.source).write_text(str(os.getpid()))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    return Outcome([], bytes(4 << 20))


def _answers(job):
    return Outcome([], b"done")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_worker_that_dies_halfway_through_its_answer_fails_one_file(tmp_path):
    note = tmp_path / "pid"

    def jobs():
        yield "doomed", Job(_dies_while_answering, ("doomed",), str(note), Settings())
        _wait_until(lambda: note.exists() and note.read_text())
        _wait_until(lambda: not _is_running(note.read_text()))
        for name in "abc":
            yield name, Job(_answers, (name,), b"", Settings())

    outcomes = dict(pool.outcomes(jobs(), 2))
    assert outcomes.pop("doomed").results[0].status == "failed"
    assert outcomes == dict.fromkeys("abc", Outcome([], b"done"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_job_that_cannot_be_made_leaves_no_worker():
    def jobs():
        yield "a", Job(_answers, ("a",), b"", Settings())
        raise KeyError

    before = multiprocessing.active_children()
    with pytest.raises(KeyError):
        list(pool.outcomes(jobs(), 1))
    assert multiprocessing.active_children() == before
