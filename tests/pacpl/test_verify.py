"""`verify` holds a pacpl stub to the accelerator's protocol."""

import re

import pytest

from tests.verify.specimen import Specimen, build_subject


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return build_subject(tmp_path_factory.mktemp("subject"))


@pytest.mark.parametrize(
    ("start", "replacements", "text"),
    [
        ("str x16, [x8, #16]", ["stp x16, x17, [x8, #16]", "nop"], "does not sign"),
        ("str x16, [x8, #16]", ["str x17, [x8, #24]", "str x16, [x8, #16]"], "does not sign"),
        ("str x16, [x8, #16]", ["str x17, [x8, #16]"], "does not sign"),
        ("str x16, [x8, #32]", ["str x16, [x8, #16]"], "does not authenticate"),
        ("str x16, [x8, #32]", ["str x16, [x8, #40]"], "touches memory"),
        ("ldr x0, [x8, #32]", ["ldr x0, [x8, #32]", "nop"], "does not (sign|authenticate)"),
        ("ldr x0, [x8, #32]", ["ldr w0, [x8, #32]"], "does not (sign|authenticate)"),
        ("ldr x8, [x8, #40]", ["ldr x8, [x8, #40]", "nop"], "touches memory"),
        ("ldr x8, [x8, #40]", ["ldr x8, [x8, #8]"], "touches memory"),
    ],
)
def test_a_stub_that_breaks_it_is_refused(subject, start, replacements, text):
    specimen = Specimen(subject, "pacpl")
    assert not specimen.problems(with_original=True)
    at = specimen.find(specimen.section(".kpac.text").start, start)
    for index, instruction in enumerate(replacements):
        specimen.put(at + 4 * index, instruction)
    assert any(re.search(text, problem.text) for problem in specimen.problems())
