"""The CIE under which a stub's unwind rules hold."""

from __future__ import annotations

from ..unwind import program
from ..unwind.displaced import DATA_FACTOR
from ..unwind.masking import masking_cie
from ..unwind.tables import Cie
from .templates import CODE_ALIGNMENT_FACTOR, Template

STUB_CIE = Cie(b"zR", CODE_ALIGNMENT_FACTOR, DATA_FACTOR, program.X30, program.ENTRY_RULES)


def rules_at_entry(template: Template) -> tuple[Cie, list[program.Row]]:
    """For a stub whose site is in the state of a function's entry."""
    cie = masking_cie(STUB_CIE)
    if template.return_column != program.X30:
        cie = STUB_CIE._replace(return_address_register=template.return_column)
    return with_first_row(cie, template.rows)


def with_first_row(cie: Cie, rows: list[program.Row]) -> tuple[Cie, list[program.Row]]:
    """Move the rules for a stub's first instruction into its CIE.

    For a signal at that instruction, LLVM's libunwind 19 reads nothing of the FDE's program.
    """
    first = b"".join(rule for at, rule in rows if not at)
    cie = cie._replace(initial_instructions=cie.initial_instructions + first)
    return cie, [row for row in rows if row[0]]
