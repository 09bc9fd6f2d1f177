"""What libkpac changed in a library, as its process sees it."""

from pathlib import Path

from tests.support.tools import cross_compile

PROGRAMS = Path(__file__).with_name("programs")
_MRS_X16 = 0xD53BD070  # With which a lean stub begins.


def build_changes(directory):
    return cross_compile(PROGRAMS / "changes.c", directory / "changes")


def changes(result):
    """{address: "lean", "saving", "svc" or "mask"}, from the output of programs/changes.c."""
    assert result.status == 0, result
    rows = ([int(each, 16) for each in line.split()] for line in result.text.splitlines())
    return {address: _form(word, target) for address, word, target in rows}


def _form(word, target):
    if word >> 26 == 5:
        return "lean" if target == _MRS_X16 else "saving"
    return "svc" if word >> 24 == 0xD4 else "mask"
