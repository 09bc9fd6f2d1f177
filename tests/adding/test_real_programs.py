"""Software that others built without PAC works with signing added."""

import functools
import json
import re
import sys
import zipfile
from pathlib import Path

import pytest

from kpac_rewrite import Options, harden_file
from kpac_rewrite.results import Counts
from kpac_rewrite.verify import verify
from kpac_rewrite.vm.host import cache_dir, digest, make_once
from tests.support import debian
from tests.support.guest import PAC_CPU, TREE_CHECKS, run_batch
from tests.support.tools import REPOSITORY, run_tool
from tests.support.trees import KPAC_REWRITE, hardened_tree
from tests.system.unwinding import EXPECTED, build_unwind
from tests.system.workloads import WORKLOADS, assert_same, original_results, run_work

SUITE = debian.UNSIGNED_SUITE
FLAG = "--add-signing"
PROGRAMS = Path(__file__).with_name("programs")
FIRMWARE = {
    "busybox": "bin/busybox",
    "busybox-static": "bin/busybox",
    "musl": "lib/aarch64-linux-musl/libc.so",
}
SHELL_JOB = """
busybox mkdir /tmp/bin; busybox --install -s /tmp/bin; PATH=/tmp/bin
f() { [ $1 = 0 ] || f $(($1 - 1)); echo $1; }; f 3; (: ${unset?}) 2>&-; cd /tmp
seq 3000 | awk '{ n += $1 % 7 } END { print n }'; seq 900 | sort -rn | sed -n '2p;/^1.$/p' >list
tar cz list | tar xzO | sha256sum; find . -name list | xargs wc; echo '2 ^ 70' | bc
"""
PANICKING = {
    SUITE: r"""rg "$(printf -- '--\377')" """,
    debian.SUITE: f"rg -j {2**64 - 1} GNU /usr/share/common-licenses",
}
WHEELS = ("numpy==2.2.6", "cryptography==45.0.7", "cffi==1.17.1", "pycparser==2.22")


def totals(path):
    return json.loads(run_tool(*KPAC_REWRITE, "report", path, "--format=json"))["totals"]


def share(path):
    return totals(path)["functions"]["percent_of_total"]


@pytest.mark.parametrize("package", FIRMWARE)
def test_busybox_and_musl_have_nine_in_ten_functions_protected(tmp_path, package):
    original = debian.package_files(package, SUITE) / FIRMWARE[package]
    counts = Counts.of(harden_file(original, tmp_path / "out", Options(add_signing=True)))
    assert counts.added_functions >= 0.9 * counts.all_functions > 900
    assert not verify((tmp_path / "out").read_bytes(), original.read_bytes()).problems


@pytest.mark.guest
def test_busybox_works_on_a_hardened_glibc():
    root = debian.debian_root("busybox", "dash", "libstdc++6", suite=SUITE)
    before, after = (
        run_batch({0: ["/bin/busybox", "sh", "-c", SHELL_JOB]}, root=each, service_cores=0)[0]
        for each in (root, hardened_tree(root, FLAG))
    )
    assert before.text.endswith("1180591620717411303424\n")
    assert_same(after, before, TREE_CHECKS)


@pytest.mark.guest
@pytest.mark.parametrize("cpu", ["cortex-a72", pytest.param(PAC_CPU, marks=pytest.mark.full)])
def test_every_way_out_of_a_function(tmp_path, cpu):
    """Exceptions, cancellation, longjmp, contexts and vfork, through the libraries too."""
    program = build_unwind(tmp_path / "unwind", "-mbranch-protection=none")
    harden_file(program, program, Options(add_signing=True))
    root = hardened_tree(debian.debian_root("busybox", "dash", "libstdc++6", suite=SUITE), FLAG)
    commands = {case: [program, case] for case in EXPECTED}
    results = run_batch(commands, root=root, cwd=tmp_path, cpu=cpu, service_cores=0)
    assert {case: (r.status, r.text) for case, r in results.items()} == {
        case: (0, text) for case, text in EXPECTED.items()
    }
    assert min(result.site_requests(TREE_CHECKS) for result in results.values()) > 0


def tree():
    return hardened_tree(debian.system_root(SUITE), FLAG)


@pytest.mark.full
def test_debian_12_is_protected_stays_small_and_verifies():
    found = totals(tree())
    assert found["files"]["hardened"] >= 600
    assert found["functions"]["percent_of_total"] >= 97
    assert found["size"]["hardened"] <= 1.25 * found["size"]["original"]
    run_tool(*KPAC_REWRITE, "verify", tree(), "--original", debian.system_root(SUITE))


@functools.cache
def hardened_results():
    return run_work(tree(), WORKLOADS, service_cores=0)


@pytest.mark.guest
@pytest.mark.full
@pytest.mark.parametrize("name", WORKLOADS)
def test_debian_12_does_the_originals_work(name):
    assert_same(hardened_results()[name], original_results(WORKLOADS, SUITE)[name], TREE_CHECKS)


def wheels():
    def download(target):
        platforms = [f"--platform=manylinux{each}_aarch64" for each in ("2014", "_2_28")]
        choice = ("--no-deps", "--only-binary=:all:", "--python-version=3.11", *platforms)
        run_tool(sys.executable, "-m", "pip", "download", *choice, "-d", target, *WHEELS)

    return make_once(cache_dir("wheels") / digest(*WHEELS), download)


@pytest.mark.guest
@pytest.mark.full
def test_numpy_and_cryptography(tmp_path):
    run_tool(*KPAC_REWRITE, wheels(), "-o", tmp_path / "wheels", FLAG)
    run_tool(*KPAC_REWRITE, "verify", tmp_path / "wheels", "--original", wheels())
    for name in ("numpy", "cryptography"):
        assert share(next(tmp_path.glob(f"wheels/{name}-*"))) >= 97
    commands = {}
    for name, directory in (("before", wheels()), ("after", tmp_path / "wheels")):
        for wheel in directory.iterdir():
            zipfile.ZipFile(wheel).extractall(tmp_path / name)
        commands[name] = ["env", f"PYTHONPATH={tmp_path / name}", "python3", PROGRAMS / "wheels.py"]
    bytecode = cache_dir("pycache")
    results = run_batch(
        commands,
        root=debian.system_root(SUITE),
        shares=[tmp_path, PROGRAMS, bytecode],
        env={"PYTHONPYCACHEPREFIX": str(bytecode)},
        service_cores=0,
    )
    assert results["before"].text.endswith("refused\n")
    assert_same(results["after"], results["before"], TREE_CHECKS)


@pytest.mark.guest
@pytest.mark.full
@pytest.mark.parametrize("suite", [SUITE, debian.SUITE])
def test_ripgrep_searches_and_panics_with_a_backtrace(suite):
    root = debian.debian_root("dash", "ripgrep", suite=suite)
    hardened = hardened_tree(root, FLAG)
    assert share(hardened / "usr/bin/rg") >= 97
    commands = {
        "search": r"rg -j2 --sort=path --count '\bGNU\s+\w+' /usr/share/common-licenses",
        "panic": f"RUST_BACKTRACE=full {PANICKING[suite]}",
    }
    before, after = (run_batch(commands, root=each, service_cores=0) for each in (root, hardened))
    assert_same(after["search"], before["search"], TREE_CHECKS)

    def frames(result):
        """Each one's place in its page, since load addresses are random."""
        assert result.status == 101 and b"panicked" in result.stderr, result
        return re.findall(rb"^ +\d+: +0x\w*(\w{3}) - ", result.stderr, re.MULTILINE)

    assert frames(after["panic"]) == frames(before["panic"])
    assert len(frames(after["panic"])) > 8
    assert not re.search(rb"0x[0-9a-f]{13}", after["panic"].stderr)


@pytest.mark.guest
@pytest.mark.full
@pytest.mark.parametrize("suite", [SUITE, debian.SUITE])
def test_node_runs_with_v8s_built_ins_left_alone(suite):
    root = debian.debian_root("dash", "nodejs", suite=suite)
    hardened = hardened_tree(root, FLAG)
    [library] = (each for each in hardened.glob("usr/lib/*/libnode.so.*") if not each.is_symlink())
    assert share(library) >= 90
    run_tool(*KPAC_REWRITE, "verify", hardened, "--original", root)
    script = REPOSITORY / "tests/wide/runtimes/workers.js"
    before, after = (
        run_batch({0: ["node", script]}, root=each, shares=[script.parent], service_cores=0)[0]
        for each in (root, hardened)
    )
    assert_same(after, before, TREE_CHECKS)
