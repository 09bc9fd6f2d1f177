"""A file that is left alone since it checks its own bytes counts as unprotected."""

import pytest

from tests.cli.helpers import by_path, hardened, kpac, make_tree, program, report


@pytest.mark.parametrize("gate", ["--fail-under=51", "--fail-under-functions=26"])
def test_it_is_in_the_totals_and_the_gates(tmp_path, gate):
    alone = report(make_tree(tmp_path / "alone", {"app": program()}))["totals"]
    files = {"app": program(), "libx.so": program(), ".libx.so.hmac": b""}
    root = make_tree(tmp_path / "root", files)
    both = report(root)
    (finding,) = by_path(both)["libx.so"]["findings"]
    assert finding["functions"] == alone["functions"]["total"] > 0
    assert both["totals"]["functions"]["total"] == 2 * finding["functions"]
    assert both["totals"]["functions"]["protected"] == alone["functions"]["protected"]
    assert "which is under" in kpac("report", root, gate, status=1).stderr
    kpac("report", root, gate, "--exclude", "libx.so")


def test_one_that_was_hardened_first_is_not(tmp_path):
    files = {"libx.so": hardened(), ".libx.so.hmac": b""}
    assert report(make_tree(tmp_path / "root", files))["totals"]["functions"]["total"] == 0
