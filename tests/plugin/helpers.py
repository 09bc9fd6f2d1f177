"""Compiling with the plugin, and reading what it chose."""

from pathlib import Path

from kpac_rewrite import Kind, inspect
from kpac_rewrite.vm.host import CROSS_GCC
from tests.support.frontends import with_plugin
from tests.support.tools import REPOSITORY, run_tool

KINDS = Path(__file__).with_name("programs") / "kinds.c"
CHOSEN = KINDS.with_name("chosen.c")
HEADERS = f"-I{REPOSITORY}/gcc-plugin"
SHARED = ("-shared", "-fPIC", "-nostdlib")


def gcc(source, output, *flags, **options):
    """With the plugin and its `options`, and no -mbranch-protection."""
    run_tool(CROSS_GCC, "-O2", HEADERS, *with_plugin(**options), *flags, source, "-o", output)
    return output


def chosen(path):
    """The names of the functions that sign, and of those that are marked as left out."""
    coverage = inspect(path.read_bytes(), detail=True)
    names = [name.decode() for name in coverage.names]
    signers = coverage.sites["function"][coverage.sites["kind"] == Kind.SIGN]
    marked = coverage.functions["left_out"].nonzero()[0]
    return {names[each] for each in signers}, {names[each] for each in marked}
