"""With any flags, each mode gets the mappings that docs/modes.md gives it, and no other."""

import itertools
import re

import pytest

from kpac_rewrite import Form, Kind, Mode, Options, harden
from tests.cli.helpers import make_tree
from tests.support import debian
from tests.support.frontends import libkpac
from tests.support.guest import run_batch
from tests.support.tools import REPOSITORY, cross_compile
from tests.system.builds import PROGRAMS

pytestmark = pytest.mark.guest

BINDINGS = ({}, {"bind_syscalls": True}, {"bind_syscalls": True, "strict_syscalls": True})
NAME = re.compile(r"\[kpac_\w+\]")


def all_options(mode):
    """Every set of the flags that bring stubs of their own; the other two alone, and with those."""
    for adds, on_stock, binding in itertools.product((False, True), ("exit", "run"), BINDINGS):
        if on_stock == "exit" or "strict_syscalls" not in binding:
            yield Options(mode, add_signing=adds, on_stock_kernel=on_stock, **binding)
    stubs = {"add_signing": True, "on_stock_kernel": "run", "bind_syscalls": True}
    for other in ({"race_free": True}, {"scope": "strong"}):
        yield Options(mode, **other)
        yield Options(mode, **other, **stubs)


def documented(mode):
    """The names in the table's two columns: without --bind-syscalls, and with it."""
    section = (REPOSITORY / "docs/modes.md").read_text().split("\n## What a process gets\n")[1]
    cells = re.search(rf"(?m)^\| `{mode}` \|(.*)\|(.*)\|$", section).groups()
    return [set(NAME.findall(cell)) for cell in cells]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mappings")
    flags = ("-static", "-nostdlib", "-fno-stack-protector", "-Wl,--eh-frame-hdr")
    original = cross_compile(PROGRAMS / "mappings.c", directory / "original", *flags).read_bytes()
    files, commands = {}, {"original": ["./original"]}
    for mode in Mode:
        preloaded = (f"LD_PRELOAD={libkpac()}", f"KPAC_MODE={mode}")
        commands["libkpac", mode] = ["env", *preloaded, "cat", "/proc/self/maps"]
        for index, options in enumerate(all_options(mode)):
            data, coverage = harden(original, options)
            patched = coverage.sites[coverage.sites["form"] != Form.SKIPPED]["kind"]
            assert Kind.SIGN in patched and (Kind.RELOAD in patched) == options.add_signing
            files[f"{mode}{index}"], commands[options] = bytes(data), [f"./{mode}{index}"]
    make_tree(directory, files)
    where = {"root": debian.shell_root(), "cwd": directory, "shares": [libkpac().parent]}
    return run_batch(commands, service_cores=1, timeout=60, **where)


def mappings(result):
    assert (result.status, result.stderr) == (0, b"") and "[stack]" in result.text, result
    return set(NAME.findall(result.text))


@pytest.mark.parametrize("mode", Mode)
def test_a_hardened_file(results, mode):
    wanted = {each: documented(mode)[each.bind_syscalls] for each in all_options(mode)}
    assert {each: mappings(results[each]) for each in wanted} == wanted
    assert len(wanted) == 14 and all(results[each].site_requests() for each in wanted)


@pytest.mark.parametrize("mode", Mode)
def test_libkpac(results, mode):
    assert mappings(results["libkpac", mode]) == documented(mode)[0]
    assert results["libkpac", mode].site_requests()


def test_an_unhardened_program_gets_none(results):
    assert mappings(results["original"]) == set()


def test_only_rcsc_mode_is_documented_to_get_the_page_that_signs_for_any_writer():
    """docs/security.md rests on that."""
    opened = {mode for mode in Mode if "[kpac_mailbox]" in set().union(*documented(mode))}
    assert opened == {Mode.RCSC}
