"""Ruby switches stacks by hand, and signs the first return address of each with `pacia1716`."""

import functools

import pytest

from kpac_rewrite import inspect
from tests.support import debian
from tests.support.guest import TREE_CHECKS, run_batch
from tests.support.tools import REPOSITORY
from tests.support.trees import hardened_tree
from tests.system.builds import flags, machine, variants
from tests.system.workloads import assert_same

pytestmark = pytest.mark.guest

SCRIPT = REPOSITORY / "tests/wide/runtimes/fibers.rb"
LIBRUBY = "usr/lib/aarch64-linux-gnu/libruby-3.3.so.3.3"


def tree(variant):
    root = debian.debian_root("ruby3.3")
    return hardened_tree(root, *flags(variant)) if variant else root


@functools.cache
def result(variant):
    command = ["ruby3.3", "--disable-gems", SCRIPT]
    return run_batch({0: command}, root=tree(variant), shares=[SCRIPT.parent], **machine(variant))[
        0
    ]


@pytest.mark.parametrize("variant", variants("cached"))
def test_fibers_enumerators_and_threads_run_with_libruby_protected(variant):
    assert result(None).text.startswith("1\n[0, 1, 1, 2, 3, 5, 8,")
    assert_same(result(variant), result(None), TREE_CHECKS)

    libruby = inspect((tree(variant) / LIBRUBY).read_bytes())
    assert libruby.already_hardened
    assert libruby.protected > 4000
    assert libruby.missed <= 0.001 * (libruby.protected + libruby.out_of_scope)
