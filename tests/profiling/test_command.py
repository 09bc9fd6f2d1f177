"""`profile`, on a program whose calls are known."""

import shutil

import pytest

from kpac_rewrite import Options, harden
from kpac_rewrite.profiling import profile
from kpac_rewrite.vm.host import SYSROOT
from tests.cli.helpers import contents, kpac, make_tree, put, spawn
from tests.containers.images import MIB, make_ext
from tests.profiling.helpers import APP, busy, profiled_tree, write_profile
from tests.support import debian
from tests.support.guest import run_batch
from tests.vm.test_boot import firmware

COUNT = 200_000
CALLS = {"hot": COUNT, "with_buffer": COUNT // 2, "warm": COUNT // 4, "cool": COUNT // 100}


def profiled(directory, *arguments, status=0):
    output = directory / "profile.json"
    done = spawn("profile", "-o", output, *map(str, arguments), cwd=directory, status=status)
    return done if status else (done, profile.load(output)[-1])


def costs(run):
    (file,) = (each for each in run.files if each.path.endswith("busy"))
    return {each.name: each for each in file.functions}


def assert_counts_calls(run):
    assert {name: costs(run)[name].sites_run for name in CALLS} == {
        name: 2 * calls for name, calls in CALLS.items()
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    names = ("lib/ld-linux-aarch64.so.1", "lib/libc.so.6")
    files = {name: (SYSROOT / name).read_bytes() for name in names}
    return make_tree(tmp_path_factory.mktemp("profile") / "root", files | {APP: busy()})


@pytest.fixture(scope="module")
def first(root):
    before = contents(root)
    result = profiled(root.parent, "--root", root, "--", f"/{APP}", COUNT)
    assert contents(root) == before
    return result


@pytest.mark.guest
def test_it_ranks_functions_by_what_they_add(first):
    done, run = first
    assert_counts_calls(run)
    assert list(costs(run))[:4] == list(CALLS)
    assert "never" not in costs(run)
    assert 0 <= run.fixed < run.overhead / 20
    assert f"adds {run.overhead:.1f}% to the run time, in a model of" in done.stdout
    rows = [line.split()[3:] for line in done.stdout.splitlines() if line.endswith(" in busy")]
    assert [row[:2] for row in rows[:2]] == [["-", "hot"], ["exposed", "with_buffer"]]


@pytest.mark.guest
def test_its_total_is_what_the_guests_own_clock_shows(root, first, tmp_path):
    files = {"before": busy(), "after": bytes(harden(busy()).data)}
    commands = {name: [f"./{name}", 50 * COUNT] for name in files}
    results = run_batch(commands, root=root, cwd=make_tree(tmp_path, files), icount=True)
    measured = 100 * (results["after"].cpu_ns / results["before"].cpu_ns - 1)
    assert first[1].overhead == pytest.approx(measured, rel=0.1)


@pytest.mark.guest
def test_a_budget_holds_for_another_input(root, first, tmp_path):
    budget = round(first[1].overhead / 3, 1)
    flags = ("--profile", root.parent / "profile.json", f"--max-overhead={budget}")
    _, run = profiled(tmp_path, "--root", root, *flags, "--", f"/{APP}", 2 * COUNT + 1)
    assert "with_buffer" in costs(run)
    assert "hot" not in costs(run)
    assert 0.7 * budget < run.overhead <= budget


@pytest.mark.guest
def test_a_program_outside_any_tree_in_a_mode_that_is_priced(first, tmp_path):
    put(tmp_path / "busy", busy())
    _, run = profiled(tmp_path, "--mode=svc", "--", "./busy", COUNT)
    assert_counts_calls(run)
    assert run.overhead > 10 * first[1].overhead
    assert (tmp_path / "busy").read_bytes() == busy()


@pytest.mark.guest
def test_a_boards_prices_take_the_place_of_the_models(root, first, tmp_path):
    """As a serial console leaves them. Each is twice the model's."""
    lines = (f"# cycles of {each}.0\r\n" for each in ("trap: 4340", "hit: 18", "miss: 220"))
    put(tmp_path / "board.txt", ("TAP version 13\r\n" + "".join(lines)).encode())
    done, run = profiled(tmp_path, "--prices=board.txt", "--root", root, "--", f"/{APP}", COUNT)
    assert "in a model with a board's prices" in done.stdout
    assert costs(run)["hot"].added == pytest.approx(2 * costs(first[1])["hot"].added, rel=0.02)
    assert run.overhead - run.fixed == pytest.approx(run.overhead, rel=0.05)


@pytest.mark.parametrize(
    "text", [b"", b"Bail out!\n", b"# cycles of trap: nan\n", bytes(2 << 20)], ids=len
)
def test_a_file_without_prices_is_refused_before_any_run(root, tmp_path, text):
    put(tmp_path / "board.txt", text)
    done = profiled(tmp_path, "--prices=board.txt", "--root", root, "--", f"/{APP}", status=3)
    assert "board.txt: " in done.stderr
    assert "all that board-check has printed" in done.stderr


@pytest.mark.guest
@pytest.mark.full
def test_a_booted_image(tmp_path):
    tree = firmware(tmp_path / "root", f"/{APP} {COUNT}\n")
    shutil.copy(debian.package_files("busybox-static") / "usr/bin/busybox", tree / "bin")
    put(tree / APP, busy("-static"))
    image = make_ext(tmp_path / "image", tree, 16 * MIB)
    assert_counts_calls(profiled(tmp_path, "--boot", image, "--", f"/{APP}", COUNT)[1])
    _, run = profiled(tmp_path, "--boot", image)
    assert run.command == f"a boot of {image}"
    assert_counts_calls(run)


@pytest.mark.guest
def test_a_command_that_fails_is_no_profile(root, tmp_path):
    done = profiled(tmp_path, "--root", root, "--", f"/{APP}", -1, status=3)
    assert "it ends with status 1; name a command that succeeds" in done.stderr
    assert not (tmp_path / "profile.json").exists()


@pytest.mark.guest
@pytest.mark.parametrize("mode", ["cached", pytest.param("svc", marks=pytest.mark.full)])
def test_samples_from_perf_give_the_same_ranking(first, tmp_path, mode):
    """The guest stands in for a board."""
    program = put(tmp_path / "board" / "busy", bytes(harden(busy(), Options(mode)).data))
    record = "perf record -q -B -N -e cpu-clock -c 99991 -a -g --user-regs=pc,lr,x15 -o data"
    command = (
        f"cp board/busy /tmp && {record} /tmp/busy {20 * COUNT if mode == 'cached' else COUNT}"
    )
    root = debian.debian_root("dash", "coreutils", "linux-perf")
    assert run_batch({0: command}, root=root, cwd=tmp_path, icount=True)[0].status == 0
    put(tmp_path / "tree/tmp/busy", program.read_bytes())
    done, run = profiled(tmp_path, "--perf=data", "--root=tree")
    assert list(costs(run))[:3] == list(CALLS)[:3]
    assert "going by perf's samples" in done.stdout
    assert mode != "cached" or run.overhead == pytest.approx(first[1].overhead, rel=0.2)
    done = profiled(tmp_path, "--perf=data", "--root=board", status=3)
    assert "none of its samples lies in a stub" in done.stderr
    put(tmp_path / "data", (tmp_path / "data").read_bytes()[:9000])
    assert "cut short" in profiled(tmp_path, "--perf=data", "--root=tree", status=3).stderr


def test_profiles_merge_by_command(tmp_path):
    root, old = profiled_tree(tmp_path)
    new = write_profile(tmp_path / "new.json", root, {"hot": 3})
    other = write_profile(tmp_path / "other.json", root, {"cool": 5}, "other")
    kpac("profile", "--merge", old, "--merge", other, "--merge", new, "-o", old)
    assert [(run.command, run.overhead) for run in profile.load(old)] == [("busy", 4), ("other", 6)]


def test_what_is_not_from_perf_is_refused(tmp_path):
    root, text = profiled_tree(tmp_path)
    assert "not a file of perf" in kpac("profile", "--perf", text, "--root", root, status=3).stderr


def test_its_output_replaces_no_input(tmp_path):
    root, _ = profiled_tree(tmp_path)
    kpac("profile", "--root", root, "-o", root / APP, "--", "true", status=2)
    assert (root / APP).read_bytes() == busy()
