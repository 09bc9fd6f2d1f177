"""The assembled trampolines as libkpac's templates.h. libkpac/stubs.c declares its types."""

from __future__ import annotations

from collections.abc import Iterable

from ..arrays import ints
from ..stubs.block import Block, Home
from ..stubs.rules import rules_at_entry
from ..stubs.templates import CODE_ALIGNMENT_FACTOR, Template, is_role, single_word, template
from ..unwind import program
from ..unwind.builder import Builder
from ..unwind.tables import Cie, Tables

_STUB_WORDS, _MAX_RULES = 16, 32
_IN_PLACE = {
    "SITE_SIGN": "sign_svc",
    "SITE_CHECK": "auth_svc",
    "SITE_CHECK_AND_RETURN": "auth_svc",
    "SITE_XPACLRI": "strip_mask",
    "SITE_AUTIA1716": "strip_x17_mask",
}
_SAVING = ("sign_detour", "auth_detour", "auth_return")
_ROLES = {
    # For each kind of site: where it must keep x16 and x17, and where they are spare.
    "cached": tuple(zip(_SAVING, ("sign_lean", "auth_lean", "auth_lean_return"), strict=True)),
    "rcsc": tuple(zip(_SAVING, _SAVING, strict=True)),
    "pacpl": tuple(zip(_SAVING, _SAVING, strict=True)),
    "svc": (),
}


def templates_header() -> str:
    in_place = (f"[{kind}] = {single_word(role):#x}" for kind, role in _IN_PLACE.items())
    kits = (f"[MODE_{mode.upper()}] = {_kit(mode)}" for mode, roles in _ROLES.items() if roles)
    return (
        f"#define MAX_RULES {_MAX_RULES}\n"
        f'_Static_assert(STUB_WORDS == {_STUB_WORDS}, "");\n'
        f"static const uint32_t in_place[] = {_braces(in_place)};\n"
        f"static const struct kit kits[MODES] = {_braces(kits)};\n"
    )


def _kit(mode: str) -> str:
    stubs = [[template(role, mode) for role in pair] for pair in _ROLES[mode]]
    routines = Block(mode, anywhere=False)
    for stub in (stub for pair in stubs for stub in pair):
        for role in filter(is_role, stub.symbols):
            routines.add(role)
    (cie,) = {rules_at_entry(stub)[0] for pair in stubs for stub in pair}
    shared = routines.link(Home(0), {}).tobytes() + _eh_frame(routines, cie)
    templates = (_braces(_template(stub, routines) for stub in pair) for pair in stubs)
    return _braces([_words(shared), len(shared), routines.size, _braces(templates)])


def _eh_frame(routines: Block, first_cie: Cie) -> bytes:
    """It follows the routines, begins with the CIE for the sites' stubs, and has no terminator."""
    runs, cies = list(routines.runs.values()), {first_cie: 0}
    rules = [rules_at_entry(run.template) for run in runs]
    numbers = ints([cies.setdefault(cie, len(cies)) for cie, _ in rules])
    assert 0 in numbers, "the builder leaves out a CIE that no FDE uses"
    start = ints([run.offset for run in runs])
    tables = Tables(
        cies=list(cies),
        cie=numbers,
        start=start,
        end=start + ints([run.template.size for run in runs]),
        lsda=0 * start,
        instructions=[program.encode(rows, CODE_ALIGNMENT_FACTOR) for _, rows in rules],
    )
    return bytes(Builder(tables, wide=False).eh_frame(routines.size, start)[:-4])


def _template(stub: Template, routines: Block) -> str:
    code, absent = stub.words.copy(), _STUB_WORDS - 1
    fields: dict[str, object] = {"words": len(code), "back": absent, "trace": absent}
    for offset, _, symbol, addend in stub.relocations:
        code[offset // 4] += addend
        if is_role(symbol):
            fields |= {"call": offset // 4, "routine": routines.runs[symbol].offset}
        else:
            fields[symbol] = offset // 4
    assert len(code) <= absent
    fields["code"] = _braces(map(hex, code))
    if stub.rows:
        rules = program.encode([*stub.rows, (stub.size, b"")], CODE_ALIGNMENT_FACTOR)
        assert len(rules) <= _MAX_RULES
        fields |= {"rules_size": len(rules), "rules": f"(const uint8_t[MAX_RULES]){_braces(rules)}"}
    return _braces(f".{name} = {value}" for name, value in fields.items())


def _words(data: bytes) -> str:
    return f"(const uint32_t[]){_braces(map(hex, memoryview(data).cast('I')))}"


def _braces(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"
