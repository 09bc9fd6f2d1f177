"""libkpac protects whatever a process loads, and stands aside where it cannot or need not."""

import re
import shutil

import pytest

from kpac_rewrite import harden_file
from tests.cli.helpers import kpac
from tests.kernel.boot import boot
from tests.libkpac.helpers import HIJACKED, PROGRAMS, host, run
from tests.rewriter import kinds
from tests.rewriter.helpers import symbols
from tests.support import debian
from tests.support.frontends import LOADER, libkpac, statistics
from tests.support.guest import PAC_CPU, SIGILL_STATUS, run_batch
from tests.support.tools import cross_compile
from tests.system.builds import MODES, machine

pytestmark = pytest.mark.guest

SOURCE = PROGRAMS / "host.c"
ATTACKS = ("program", "library", "plugin", "constructor", "namespace", "reloaded")
CLANG = "clang --target=aarch64-linux-gnu -Werror"
ODD_NAME = "new\nline\x1b[2J"


def build_all(directory, compile_):
    shared = ("-shared", "-fPIC", "-DLIBRARY")
    library = compile_(directory / "library.so", *shared, "-DNAME=in_library")
    shutil.copy(compile_(directory / "plugin.so", *shared, "-DNAME=in_plugin"), directory / "2.so")
    compile_(directory / "host", "-DNAME=in_program", "-fPIE", "-pie", library)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    top = tmp_path_factory.mktemp("loading")
    shutil.copy(libkpac(), top)
    build_all(top, lambda output, *flags: cross_compile(SOURCE, output, *flags))
    (top / "musl").mkdir()
    build_all(top / "musl", lambda output, *flags: kinds.with_musl(SOURCE, output, *flags))
    shutil.copy(kinds.musl_loader(), top / "musl/ld-musl")
    kpac("build", "libkpac", "-o", top / "clang.so", "--compiler", CLANG)
    harden_file(top / "plugin.so", top / "hardened.so")
    shutil.copy(top / "plugin.so", top / ODD_NAME)
    threads = ("-DLIBRARY", "-DNAME=unused", "-DSTARTS_A_THREAD", "-Wl,-z,initfirst")
    cross_compile(SOURCE, top / "threads.so", "-shared", "-fPIC", *threads)
    based = ("-DLIBRARY", "-DNAME=in_plugin", "-Wl,-Ttext-segment=0x30000000")
    cross_compile(SOURCE, top / "based.so", "-shared", "-fPIC", *based)
    return top


@pytest.fixture(scope="module")
def results(directory):
    commands = {}
    for attack in (*ATTACKS, "calm"):
        commands["original", attack] = host(attack, "./plugin.so", "./2.so", preload="")
        for mode in MODES:
            commands[mode, attack] = host(attack, "./plugin.so", "./2.so", mode=mode)
        plugins = ("musl/plugin.so", "musl/2.so")
        commands["musl", attack] = host(attack, *plugins, program="musl/host")
    commands |= {
        "table": host("calm", f"./{ODD_NAME}", statistics=1),
        "hardened": host("plugin", "./hardened.so", statistics=1),
        "based": host("plugin", "./based.so"),
        "built by clang": host("plugin", "./plugin.so", preload="./clang.so"),
        "by the loader": [LOADER, "--preload", "./libkpac.so", "./host", "program"],
        "misspelt": host("program", mode="fast"),
        "late": host("late", "./libkpac.so", preload=""),
        "threads": host("program", preload="./libkpac.so ./threads.so"),
        "denied later": host("denied", "./plugin.so"),
        **{("denied", mode): ["./host", "deny", *host("program", mode=mode)] for mode in MODES},
        "denied, exit": ["./host", "deny", *host("program", if_unprotected="exit")],
    }
    return run(directory, commands, **machine("rcsc"))


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("mode", MODES)
def test_an_attack_is_stopped(results, mode, attack):
    assert results["original", attack].status == HIJACKED
    result = results[mode, attack]
    assert (result.status, result.stderr) == (SIGILL_STATUS, b"")
    assert result.stats["auth_failures"] == 1


@pytest.mark.parametrize("attack", ["program", "library", "plugin", "constructor"])
def test_it_is_stopped_with_musl_too(results, attack):
    assert (results["musl", attack].status, results["musl", attack].stderr) == (SIGILL_STATUS, b"")


@pytest.mark.parametrize("way", ["based", "built by clang", "by the loader", "hardened"])
def test_other_ways_to_be_loaded(results, way):
    assert (results[way].status, results[way].stats["auth_failures"]) == (SIGILL_STATUS, 1)


@pytest.mark.parametrize("mode", [*MODES, "musl"])
def test_without_an_attack_nothing_shows_and_no_code_is_writable(results, mode):
    result = results[mode, "calm"]
    assert (result.status, result.text, result.stderr) == (0, "0 writable\n", b"")


def test_each_mode_makes_its_own_kind_of_request(results):
    svc, cached = (results[mode, "reloaded"].stats for mode in ("svc", "cached"))
    assert cached["log_entries"] > 0 == svc["log_entries"]
    assert cached["svc_ops"] < svc["svc_ops"] / 10
    assert results["rcsc", "reloaded"].stats["cache_misses"] == 1  # Which asks for the service.


def test_stubs_go_with_their_library(results):
    assert results["cached", "reloaded"].text == "0 left\n"


@pytest.mark.parametrize("mode", MODES)
def test_the_log_names_the_function(directory, mode):
    """In a boot of its own, since the kernel logs only ten failures in five seconds."""
    (result,) = run(directory, {0: host("plugin", "./plugin.so", mode=mode)}).values()
    (site,) = re.findall(r"site \S*/plugin\.so\+(0x\w+) ", result.log)
    assert int(site, 16) in symbols((directory / "plugin.so").read_bytes())["in_plugin"]


def test_the_table_has_each_object_and_names_stay_text(results):
    rows = statistics(results["table"])
    assert rows["host"].lean + rows["host"].saving == rows["host"].sites > 4
    assert rows["libc.so.6"].lean > 0.95 * rows["libc.so.6"].sites > 4000
    assert rows["libc.so.6"].strips > 0 and rows["libc.so.6"].microseconds > 0
    assert rows["ld-linux-aarch64.so.1"].lean > 300 and rows["ld-linux-aarch64.so.1"].skipped > 0
    assert rows["new\\x0aline\\x1b[2J"].lean > 0
    assert statistics(results["hardened"])["hardened.so (hardened)"].sites == 0


def test_a_misspelt_mode_is_named_and_the_default_protects(results):
    said = b"libkpac: KPAC_MODE=fast is not known, so cached is used; "
    said += b"choose cached, svc, rcsc or pacpl\n"
    assert (results["misspelt"].status, results["misspelt"].stderr) == (SIGILL_STATUS, said)


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("late", "libkpac came too late"),
        ("threads", "it has threads already"),
        *((("denied", mode), "it may not make memory executable") for mode in MODES),
    ],
)
def test_where_it_cannot_patch_it_says_so_and_patches_nothing(results, case, cause):
    result = results[case]
    assert re.fullmatch(f"libkpac: ./host runs unprotected: {cause}; .*\n", result.stderr.decode())
    assert (result.status, result.stats["svc_ops"]) == (HIJACKED, 1)


def test_or_exits_if_asked_to(results):
    assert results["denied, exit"].status == 126
    assert results["denied, exit"].stderr.startswith(b"libkpac: ./host cannot be protected: ")


def test_a_later_library_that_cannot_be_patched_runs_beside_the_rest(results):
    result = results["denied later"]
    assert (result.status, result.text) == (SIGILL_STATUS, "0\n")
    assert result.stderr.startswith(b"libkpac: ./plugin.so runs unprotected: it may not make")


def test_ld_so_preload_reaches_a_set_gid_program_whose_caller_has_no_say(directory):
    install = """cp libkpac.so host /tmp; chgrp 1 /tmp/host; chmod 2755 /tmp/host
        mkdir -p /etc; echo /tmp/libkpac.so >/etc/ld.so.preload"""
    commands = {
        "install": install,
        "attack": "KPAC_MODE=x KPAC_STATISTICS=1 exec /tmp/host program",
    }
    result = run_batch(commands, root=debian.shell_root(), cwd=directory)["attack"]
    assert (result.status, result.stderr) == (SIGILL_STATUS, b"")


def test_it_does_nothing_on_a_cpu_with_pac(directory):
    result = run(directory, {0: host("calm", "./plugin.so", statistics=1)}, cpu=PAC_CPU)[0]
    assert (result.status, result.stderr, result.stats["svc_ops"]) == (0, b"", 0)


def test_on_a_stock_kernel_it_says_so_once(directory):
    root = debian.shell_root() / "usr"
    files = {name: (directory / name).read_bytes() for name in ("libkpac.so", "plugin.so")}
    flags = ("-DNAME=in_program", "-Din_library=in_program")
    files["host"] = cross_compile(SOURCE, directory / "alone", *flags).read_bytes()
    files["ld.so"] = (root / "lib/ld-linux-aarch64.so.1").read_bytes()
    files["libc.so.6"] = (root / "lib/aarch64-linux-gnu/libc.so.6").read_bytes()
    files["env"] = (root / "bin/env").read_bytes()
    start = ["/ld.so", "--library-path", "/"]
    attack = [*start, "--preload", "/libkpac.so", "/host", "plugin", "/plugin.so"]
    commands = {
        reaction: [*start, "/env", f"KPAC_IF_UNPROTECTED={reaction}", *attack]
        for reaction in ("", "exit", "ignore")
    }
    results, _ = boot(files, commands, kernel=debian.stock_kernel(), smp=1)
    cause = "this kernel has no KPAC; boot one with CONFIG_KPAC\n"
    assert {key: (each.status, each.text) for key, each in results.items()} == {
        "": (HIJACKED, f"libkpac: /host runs unprotected: {cause}"),
        "exit": (126, f"libkpac: /host cannot be protected: {cause}"),
        "ignore": (HIJACKED, ""),
    }
