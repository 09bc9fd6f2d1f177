"""Functions with unusual unwind rules are hardened, and `verify` proves their stubs' rules."""

from pathlib import Path

import pytest

from kpac_rewrite import Options, harden
from kpac_rewrite.unwind.program import Traits, traits
from kpac_rewrite.verify import verify
from tests.rewriter.helpers import outcomes, parse, symbols
from tests.support.tools import cross_compile

PROGRAMS = Path(__file__).with_name("programs")
WAYS = [Options(mode, race_free) for mode in ("cached", "rcsc") for race_free in (False, True)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    target = tmp_path_factory.mktemp("rules") / "rules.so"
    # GNU ld 2.40 cannot parse DW_CFA_AARCH64_set_ra_state, and then writes no search table.
    flags = ("-shared", "-DSET_RA_STATE", "-DWITH_PC", "-fuse-ld=lld")
    return cross_compile(PROGRAMS / "rules.S", target, *flags, compiler="clang").read_bytes()


def found(library, options):
    coverage = harden(library, options).coverage
    return {name: outcomes(coverage, where) for name, where in symbols(library).items()}


@pytest.mark.parametrize("options", WAYS, ids=lambda way: f"{way.mode}-{way.race_free}")
def test_verify_accepts_every_stub(library, options):
    assert not verify(bytes(harden(library, options).data), library).problems


def test_only_rules_that_a_detour_would_break_need_an_svc(library):
    sites = found(library, Options("rcsc", race_free=True))
    for name in ("cfa_in_x0", "cfa_in_x8", "cfa_in_x14", "cfa_in_x15", "signs_in_a_frame"):
        assert sites[name] == ["sign detour", "auth detour"], name
    for name in ("cfa_in_x16", "cfa_in_x17", "kept_in_x17", "cfa_by_expression"):
        assert sites[name] == ["sign svc unwind_register", "auth detour"], name


def test_set_ra_state_is_rewritten_unless_it_signs_with_the_pc(library):
    sites = found(library, Options("rcsc"))
    assert sites["sets_state"] == ["sign call", "auth call"]
    assert sites["sets_state_with_pc"] == ["sign skipped unwind_rule", "auth skipped unwind_rule"]
    table = parse(bytes(harden(library).data)).get_section_by_name(".eh_frame").data()
    assert b"\x2b\x01\x00" not in table
    assert b"\x2b\x02\x7f" in table


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("41 2b 01 00 43 2b 00 00", Traits(True, False, False, False)),
        ("2b 01 00", Traits(True, True, False, False)),
        ("2b 00 00 41 2b 01 00", Traits(True, False, False, False)),
        ("2b 00 00", Traits(False, False, False, False)),
        ("41 2b 02 ff 7e", Traits(True, False, False, True)),
        ("41 0e 2b", Traits(False, False, False, False)),  # An operand, not the opcode.
    ],
)
def test_what_set_ra_state_tells(program, expected):
    assert traits(bytes.fromhex(program)) == expected


def test_verify_rejects_a_trace_that_leads_into_a_frame(library):
    hardened = bytearray(harden(library, Options(race_free=True)).data)
    stubs = parse(hardened).get_section_by_name(".kpac.text")
    words = range(0, stubs["sh_size"], 4)
    after_prologue = symbols(library)["sets_state"].start + 4
    (at,) = (
        stubs["sh_offset"] + offset
        for offset in words
        if stubs["sh_addr"] + offset + int.from_bytes(stubs.data()[offset:][:4], "little")
        == after_prologue + (1 << 31)
    )
    word = int.from_bytes(hardened[at : at + 4], "little")
    hardened[at : at + 4] = (word + 8).to_bytes(4, "little")
    (problem,) = verify(bytes(hardened)).problems
    assert "names another place" in problem.text
