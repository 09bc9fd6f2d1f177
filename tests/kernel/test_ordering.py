"""kernel/litmus against Arm's memory model. QEMU on a strongly ordered host would pass anything."""

import re

import pytest

from tests.support.debian import debian_root
from tests.support.tools import REPOSITORY, require, run_tool

LITMUS = sorted((REPOSITORY / "kernel/litmus").glob("*.litmus"))
WITHOUT_ORDER = {
    **{"LDAR": "LDR", "STLR": "STR", "CASA": "CAS", "LDSETA": "LDSET", "LDCLRL": "LDCLR"},
    **dict.fromkeys(("DMB ISH", "DMB ISHST", "DMB ISHLD"), "NOP"),
}
BARRIER = re.compile(rf"\b({'|'.join(WITHOUT_ORDER)})\b")
each_test = pytest.mark.parametrize("path", LITMUS, ids=lambda path: path.stem)


def holds(path):
    require("qemu-aarch64")
    root = debian_root("herdtools7", suite="forky")  # Debian 13 has none for arm64.
    herd = (root / "usr/bin/herd7", "-set-libdir", root / "usr/share/herdtools7/herd")
    (verdict,) = re.findall(r"^(Ok|No)$", run_tool("qemu-aarch64", "-L", root, *herd, path), re.M)
    return verdict == "Ok"


@pytest.mark.kernels
@each_test
def test_it_holds_and_needs_each_barrier(path, tmp_path):
    assert holds(path)
    text, weaker = path.read_text(), tmp_path / path.name
    barriers = list(BARRIER.finditer(text))
    assert barriers or path.stem.startswith("log-")
    for found in barriers:
        weaker.write_text(text[: found.start()] + WITHOUT_ORDER[found[0]] + text[found.end() :])
        assert not holds(weaker), found


@each_test
def test_the_source_has_what_it_quotes(path):
    quotes = re.findall(r"^ \* (\w+\.[chS]): (.*)", path.read_text(), re.M)
    assert quotes
    for name, code in quotes:
        folder = "trampolines" if name == "rcsc.h" else "kernel/src/arch/arm64/kpac"
        source = re.sub(r"/\*.*?\*/", "", (REPOSITORY / folder / name).read_text(), flags=re.S)
        assert code in " ".join(source.split())
