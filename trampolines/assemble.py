"""Assembles the trampolines into kpac_rewrite/stubs/templates.json.

The result is checked in, so that hardening needs no assembler. Run this after any change here;
a test fails until you do.
"""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from elftools.elf.descriptions import describe_reloc_type
from elftools.elf.elffile import ELFFile

HERE = Path(__file__).resolve().parent
OUTPUT = HERE.parent / "kpac_rewrite" / "stubs" / "templates.json"
_FDE_HEADER = 17  # Length, CIE pointer, start, range and an empty augmentation.
_RETURN_COLUMN, _CIE_HEADER = 14, 17  # In a CIE of version 1 with the augmentation "zR".
_DEF_CFA_SP = bytes([0x0C, 31, 0])


def _relocations(elf: Any, section: str) -> Iterator[tuple[int, str, Any, int]]:
    table = elf.get_section_by_name(".rela" + section)
    for entry in table.iter_relocations() if table else ():
        symbol = elf.get_section(table["sh_link"]).get_symbol(entry["r_info_sym"])
        r_type = describe_reloc_type(entry["r_info_type"], elf)
        yield entry["r_offset"], r_type, symbol, entry["r_addend"]


def _templates(elf: Any) -> Iterator[dict[str, Any]]:
    eh_frame = elf.get_section_by_name(".eh_frame").data()
    for field, _, start, _ in _relocations(elf, ".eh_frame"):
        fde = field - 8
        end = fde + 4 + int.from_bytes(eh_frame[fde : fde + 4], "little")
        cie = fde + 4 - int.from_bytes(eh_frame[fde + 4 : fde + 8], "little")
        # GNU as moves the rules that hold from a function's start into its CIE.
        cie_end = cie + 4 + int.from_bytes(eh_frame[cie : cie + 4], "little")
        initial = eh_frame[cie + _CIE_HEADER : cie_end].removeprefix(_DEF_CFA_SP)
        section = elf.get_section(start["st_shndx"])
        role, mode = section.name.removeprefix(".text.").split(".")
        yield (
            {
                "role": role,
                "mode": mode,
                "code": section.data().hex(" ", 4),
                "cfi": (initial + eh_frame[fde + _FDE_HEADER : end]).hex(),
                "return_column": eh_frame[cie + _RETURN_COLUMN],
                "relocations": [
                    [offset, r_type, symbol.name, addend]
                    for offset, r_type, symbol, addend in _relocations(elf, section.name)
                ],
            }
        )


def _all_templates(anywhere: bool) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "stubs.o")
        command = ["aarch64-linux-gnu-gcc", f"-DANYWHERE={anywhere:d}", "-c", "-o", output]
        for source in sorted(HERE.glob("*.S")):
            subprocess.run([*command, source], check=True)
            with output.open("rb") as stream:
                yield from _templates(ELFFile(stream))


def assemble() -> str:
    plain = list(_all_templates(False))
    changed = [each | {"anywhere": True} for each in _all_templates(True) if each not in plain]
    return "[\n" + ",\n".join(sorted(map(json.dumps, plain + changed))) + "\n]\n"


if __name__ == "__main__":
    OUTPUT.write_text(assemble())
