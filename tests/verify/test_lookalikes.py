"""Sound code that verify must not take for faulty: see programs/lookalikes.S."""

import pytest

from kpac_rewrite import harden
from tests.rewriter.helpers import outcomes, symbols
from tests.support.tools import cross_compile
from tests.verify.specimen import PROGRAMS, Specimen


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    output = tmp_path_factory.mktemp("lookalikes") / "lookalikes"
    return cross_compile(PROGRAMS / "lookalikes.S", output, "-nostdlib", "-shared").read_bytes()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("bare_switch", "sign shared"),
        ("padded_switch", "sign shared"),
        ("with_veneer", "sign lazy"),
        ("below_collects", "sign shared"),
    ],
)
def test_each_has_the_form_that_could_go_wrong(original, name, form):
    assert outcomes(harden(original).coverage, symbols(original)[name])[0] == form


def test_they_pass(original):
    assert not Specimen(original).problems(with_original=True)


def test_a_branch_to_the_next_function_that_could_be_taken_fails(original):
    s = Specimen(original)
    test = s.find_word(s.bare_switch, "b.hi")
    s.put(test, s.word(test) & ~0xF)  # b.eq
    assert any("overwrites x30" in each.text for each in s.problems())
