"""verify holds a file to its claim that it runs anywhere."""

import pytest

from kpac_rewrite.verify.disassembly import decode
from tests.verify.specimen import NOP, Specimen, build_subject

FLAGS, RUNS_ANYWHERE = 26, 8
"""In the record."""


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return build_subject(tmp_path_factory.mktemp("subject"))


def flip_the_claim(specimen):
    specimen.data[specimen.offset(specimen.record + FLAGS)] ^= RUNS_ANYWHERE
    return " ".join(problem.text for problem in specimen.problems())


@pytest.mark.parametrize(
    ("mode", "text"),
    [("cached", "traps before"), ("rcsc", "traps before"), ("svc", "an svc in place")],
)
def test_a_false_claim_fails(subject, mode, text):
    assert text in flip_the_claim(Specimen(subject, mode))


def test_a_missing_claim_fails(subject):
    assert "does not sign" in flip_the_claim(Specimen(subject, on_stock_kernel="run"))


@pytest.mark.parametrize("mode", ["cached", "rcsc", "svc"])
def test_no_test_of_the_header_and_no_pacia_can_be_dropped(subject, mode):
    specimen = Specimen(subject, mode, on_stock_kernel="run")
    assert not specimen.problems()
    needed = [
        address
        for address in specimen.section(".kpac.text")[::4]
        if (each := decode(specimen.word(address))).mnemonic.startswith("pacia")
        or (each.mnemonic.startswith("tb") and each.operands[1] in ("#0x10", "#0x3e"))
    ]
    assert len(needed) >= 6
    for address in needed:
        word = specimen.word(address)
        specimen.put(address, NOP)
        assert specimen.problems(), decode(word)
        specimen.put(address, word)
