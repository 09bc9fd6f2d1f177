"""Sound code in unusual shapes is protected whole, and `verify` passes it."""

from pathlib import Path

import pytest

from kpac_rewrite import Options, harden
from kpac_rewrite.verify import verify
from tests.rewriter.helpers import sectionless_copy
from tests.support.tools import cross_compile
from tests.verify.specimen import Specimen

SPLIT = Path(__file__).with_name("programs") / "split.S"
LIBRARY = ("-shared", "-nostdlib")
FRAME = "stp x29, x30, [sp, #-16]!; .cfi_def_cfa_offset 16; .cfi_offset x30, -8"
RELOAD = "ldp x29, x30, [sp], #16; .cfi_def_cfa_offset 0; .cfi_restore x30"
SIGNING = {"signed": "paciasp", "added": ""}


def assemble(directory, text, *flags):
    (directory / "source.s").write_text(text + "\n")
    return cross_compile(directory / "source.s", directory / "built", *flags)


def protected_and_missed(path, add_signing):
    hardened = harden(path.read_bytes(), Options(add_signing=add_signing))
    assert not verify(bytes(hardened.data), path.read_bytes()).problems
    return hardened.coverage.protected, hardened.coverage.missed


@pytest.mark.parametrize("rules", [(), ("-DBARE",)])
@pytest.mark.parametrize("signing", [(), ("-DSIGNED",)])
def test_landing_pads_in_a_cold_part(tmp_path, signing, rules):
    path = cross_compile(SPLIT, tmp_path / "split", *LIBRARY, *signing, *rules)
    assert protected_and_missed(path, add_signing=not signing) == (3, 0)


def test_verify_follows_a_call_to_a_pad_in_a_cold_part(tmp_path):
    path = cross_compile(SPLIT, tmp_path / "split", *LIBRARY, "-DSIGNED")
    s = Specimen(path.read_bytes())
    s.put(s.cold + 4, "sub sp, sp, #16")
    assert any(f"on a path from {s.hot:#x}" in each.text for each in s.problems())


@pytest.mark.parametrize("signing", SIGNING)
def test_a_switch_that_follows_a_call_to_abort(tmp_path, signing):
    """As in gnulib's printf_fetchargs. The table's address is made outside the loop, so the table
    is not read, and only the path to abort has a frame."""
    path = assemble(
        tmp_path,
        f"""
        .global f; .type f, %function; f: .cfi_startproc
        adr x6, table
        1: ldr w2, [x1], #4; cmp w2, #1; b.ls 2f
        .cfi_remember_state; {SIGNING[signing]}; {FRAME}; bl abort; .cfi_restore_state
        2: ldrb w2, [x6, w2, uxtw]; adr x7, 3f; add x2, x7, w2, sxtb #2; br x2
        3: add x0, x0, #1; b 1b; ret; .cfi_endproc
        .section .rodata; table: .byte 0, 2
        """,
        *LIBRARY,
    )
    assert protected_and_missed(path, add_signing=signing == "added") == (1, 0)


@pytest.mark.parametrize("first", [".long 0xc1059ed8", "add x0, x0, #1"])
def test_constants_between_functions_are_no_function(tmp_path, first):
    """SHA-224's first two, as BoringSSL has them. The second is a tbz, here to a save's frame."""
    path = assemble(
        tmp_path,
        f"""
        .global f, g; .type f, %function; .type g, %function
        f: .cfi_startproc; cbz x0, 2f; {FRAME}; blr x1; 1: {RELOAD}; 2: ret; .cfi_endproc
        {first}; tbz w7, #15, 1b; .long 0x3070dd17, 0xf70e5939, 0xffc00b31
        g: stp x29, x30, [sp, #-16]!; blr x1; ldp x29, x30, [sp], #16; ret; .size g, . - g
        """,
        *LIBRARY,
    )
    assert protected_and_missed(path, add_signing=True) == (4, 0)


@pytest.mark.parametrize("section", [".rodata", ".note.constants"])
@pytest.mark.parametrize(("branch", "signs"), [("cbz x0,", True), ("bl", False)])
def test_constants_in_a_segment_of_code_lead_nowhere(tmp_path, section, branch, signs):
    """Without section headers they lie to either side of the code, and look like branches."""
    path = assemble(
        tmp_path,
        f"""
        .global f; .type f, %function; f: .cfi_startproc
        {"paciasp" * signs}; {FRAME}; blr x1; inside: {RELOAD}; {"autiasp" * signs}
        ret; .cfi_endproc
        .section {section}, "a"; .balign 4
        ret; {branch} inside; ret
        """,
        "-shared",
        "-Wl,-z,noseparate-code",
    )
    protected, missed = protected_and_missed(sectionless_copy(path), add_signing=not signs)
    assert protected >= 2 and missed == 0


def test_a_pointer_into_the_frame_that_counts_down(tmp_path):
    """Capstone prints the negative post-index without its sign."""
    path = assemble(
        tmp_path,
        f"""
        .global f; .type f, %function; f: .cfi_startproc
        {FRAME}; add x2, sp, #16; strb w0, [x2], #-24; blr x1; {RELOAD}; ret; .cfi_endproc
        """,
        *LIBRARY,
    )
    assert protected_and_missed(path, add_signing=True) == (2, 0)
