"""`kpac-rewrite run` as a script or a user at a terminal meets it."""

import fcntl
import json
import os
import random
import select
import signal
import struct
import subprocess
import termios
from pathlib import Path

import pytest

from kpac_rewrite.vm.host import CROSS_GCC
from kpac_rewrite.vm.qemu import QEMU
from tests.cli.helpers import put
from tests.support.tools import cross_compile, require
from tests.support.trees import KPAC_REWRITE

PIPE = subprocess.PIPE


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    require(QEMU, CROSS_GCC)
    directory = tmp_path / "a,b c"  # QEMU's options are separated by commas.
    directory.mkdir()
    monkeypatch.chdir(directory)


@pytest.fixture
def bash(shell_root):
    """The arguments that run a script."""
    return lambda script, *flags: ["--root", shell_root, *flags, "--", "bash", "-c", script]


def command_line(arguments):
    return [*KPAC_REWRITE, "run", "--timeout", "900", *arguments]


def run(arguments, input=b"", **options):
    options = {"stdout": PIPE, "stderr": PIPE} | options
    return subprocess.run(command_line(arguments), input=input, timeout=1800, **options)


def start(arguments, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": PIPE} | options
    return subprocess.Popen(command_line(arguments), **options)


@pytest.mark.guest
def test_streams_and_arguments_pass_byte_for_byte(bash):
    data = random.Random(1).randbytes(1_000_000)
    arguments = [b"", b"two words", b"new\nline", b"\xff\xfe", b"--help"]
    done = run([*bash('printf "%s\\0" "$@" >&2; cat; exit 42'), "name", *arguments], data)
    assert (done.returncode, done.stderr) == (42, b"".join(a + b"\0" for a in arguments))
    assert done.stdout == data


@pytest.mark.guest
def test_the_guest_has_the_usual_furnishings(bash, shell_root, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSED", "on")
    monkeypatch.setenv("PRIVATE", "host")
    Path("given").write_text("from the host\n")
    (tmp_path / "shared").mkdir()
    script = f"""
        set -e
        pwd; cat given; echo made > made; echo shared > {tmp_path}/shared/file
        echo "$PASSED $SET ${{PRIVATE-unset}}"
        echo changed > /etc/debian_version; rm /usr/bin/sed; touch /tmp/x /dev/shm/x
        cat /sys/devices/system/cpu/online /sys/class/net/lo/flags
        grep -o 'kpac.service_cores=.*' /proc/cmdline
        grep -m1 'CPU part' /proc/cpuinfo
        echo error > /dev/stderr; echo last
    """
    flags = ["-e", "PASSED", "-e", "SET=a=b", "--share", tmp_path / "shared", "--append", "x=y"]
    flags += ["--stats", "stats.json", "--kernel-log", "log"]
    done = run(bash(script, *flags), stderr=subprocess.STDOUT)
    assert done.stdout.decode().splitlines() == [
        *(os.getcwd(), "from the host", "on a=b unset", "0-1", "0x9"),
        *("kpac.service_cores=1 x=y", "CPU part\t: 0xd08", "error", "last"),
    ]
    assert done.returncode == 0
    assert Path("made").read_text() + (tmp_path / "shared/file").read_text() == "made\nshared\n"
    assert (shell_root / "etc/debian_version").read_text().startswith("13")
    assert (shell_root / "usr/bin/sed").exists()
    stats = json.loads(Path("stats.json").read_text())
    assert [stats[name] for name in ("svc_ops", "rcsc_ops", "auth_failures")] == [0, 0, 0]
    assert "Booting Linux" in Path("log").read_text()


@pytest.mark.guest
@pytest.mark.parametrize("cwd", [".", "root/tmp"])
def test_the_root_is_safe_through_the_current_directory(shell_root, cwd):
    subprocess.run(["cp", "-a", shell_root, "root"], check=True)
    file = Path("root/tmp/file").absolute()
    file.write_text("kept\n")
    name = os.path.relpath(file, cwd)
    script = f"cat {name}; echo changed > {name}"
    done = run(["--root", file.parents[1], "bash", "-c", script], cwd=cwd)
    assert done.stdout.decode() == "kept\n" == file.read_text()


@pytest.mark.guest
def test_a_system_directory_does_not_hide_the_guests(bash):
    done = run(bash("pwd; ls -d apt-get /usr/bin/ls"), cwd="/usr/bin")
    assert done.stdout.split() == [b"/host/usr/bin", b"/usr/bin/ls", b"apt-get"]


@pytest.mark.guest
def test_icount_counts_instructions_with_the_default_root():
    cross_compile(Path(__file__).with_name("count.c"), "a.out")
    cpus, nanoseconds = map(int, run(["--icount", "--", "./a.out"]).stdout.split())
    assert cpus == 1
    assert nanoseconds == pytest.approx(2_000_000, abs=500)


@pytest.mark.guest
def test_a_missing_command_exits_127():
    done = run(["--", "./absent"])
    assert done.returncode == 127
    assert done.stderr.startswith(b"kpac-rewrite: ./absent: No such file or directory; ")


@pytest.mark.guest
@pytest.mark.parametrize("command", ["./a.out", "a.out", "./script"])
def test_a_missing_loader_is_named_as_the_cause(command):
    cross_compile(Path(__file__).with_name("count.c"), "a.out", "-Wl,-I,/lib/ld-absent.so")
    put(Path("script"), b"#!/lib/ld-absent.so -e\n")
    done = run(["-e", "PATH=/bin:.", "--smp=1", "--", command])
    assert done.returncode == 127
    cause = f"kpac-rewrite: /lib/ld-absent.so: No such file or directory; {command} needs it"
    assert done.stderr.startswith(cause.encode())


@pytest.mark.guest
def test_a_signal_is_the_status_and_a_daemon_does_not_hold_the_guest(bash):
    done = run(bash("sleep 1000 & kill -SEGV $$"))
    assert (done.returncode, done.stdout, done.stderr) == (128 + signal.SIGSEGV, b"", b"")


@pytest.mark.guest
def test_the_timeout_holds_when_nobody_reads(bash):
    with start(bash("yes", "--timeout", "0.5"), stderr=PIPE) as process:
        assert process.wait(600) == 124
        assert process.stderr.read() == b"kpac-rewrite: the command ran out of time\n"


@pytest.mark.guest
def test_a_reader_that_leaves_ends_the_writer(bash):
    with start(bash("yes")) as process:
        assert process.stdout.read(4) == b"y\ny\n"
        process.stdout.close()
        assert process.wait(600) == 128 + signal.SIGPIPE


@pytest.mark.guest
def test_signals_reach_a_command_that_ignores_its_input(bash):
    script = "trap 'echo caught; exit 9' TERM; echo ready; while :; do sleep 0.1; done"
    with open("/dev/zero") as endless, start(bash(script), stdin=endless) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert (process.stdout.read(), process.wait()) == (b"caught\n", 9)


@pytest.mark.guest
def test_qemu_does_not_outlive_a_kill(bash):
    with start(bash("echo ready; sleep 1000")) as process:
        process.stdout.readline()
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        qemu = os.pidfd_open(int(children))
        process.kill()
    assert select.select([qemu], [], [], 60)[0] == [qemu]
    os.close(qemu)


@pytest.mark.guest
def test_a_terminal_stays_a_terminal(bash):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(ours, (31, 97))
    before = termios.tcgetattr(theirs)
    with start(
        bash("echo $(stty size); read -r"),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, struct.pack("i", 0)),
    ) as process:
        seen = b""
        while not seen.endswith(b"31 97\r\n"):
            assert select.select([ours], [], [], 600)[0], seen
            seen += os.read(ours, 100)
        os.write(ours, b"\x03")
        assert process.wait(600) == 128 + signal.SIGINT
    assert termios.tcgetattr(ours) == before
    os.close(ours)
    os.close(theirs)


@pytest.mark.guest
def test_a_kernel_warning_exits_125_with_the_log(bash):
    done = run(bash("echo '<4>WARNING: possible recursive locking detected' > /dev/kmsg"))
    assert done.returncode == 125
    assert b"recursive locking" in done.stderr
    assert done.stderr.endswith(b"kpac-rewrite: the kernel warned\n")


@pytest.mark.guest
def test_a_tainted_kernel_exits_125(bash):
    assert run(bash("echo 512 > /proc/sys/kernel/tainted")).returncode == 125


@pytest.mark.guest
@pytest.mark.parametrize(
    ("flags", "log"),
    [(["--append", "rdinit=/absent"], b"Kernel panic"), (["--cpu", "pentium"], b"pentium")],
)
def test_a_lost_vm_exits_125_with_the_log(flags, log):
    done = run([*flags, "--stats", "stats.json", "--", "true"])
    assert (done.returncode, done.stdout) == (125, b"")
    assert log in done.stderr
    assert not Path("stats.json").exists()


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--icount", "--smp", "2"], 2, "one CPU"),
        (["--service-cores", "2"], 2, "less than --smp"),
        (["--timeout", "nan"], 2, "not a number"),
        (["--root", "absent"], 2, "does not exist"),
        (["--kernel", __file__], 3, "not an arm64 kernel image"),
        (["--stats", "absent/stats.json"], 3, "stats.json: its directory does not exist"),
    ],
)
def test_bad_options_are_refused_before_the_boot(flags, status, message):
    done = run([*flags, "--", "true"])
    assert done.returncode == status
    assert message in done.stderr.decode()


def test_a_missing_tool_is_named_by_its_package(monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = run(["true"])
    assert done.returncode == 3
    assert b"apt install qemu-system-arm" in done.stderr
