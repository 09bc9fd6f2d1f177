"""Random functions that sign and check in right and wrong places, with an emulator as the judge."""

import io
import random

import pytest
import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import arm64_const as arm

from kpac_rewrite import Options, harden, inspect
from kpac_rewrite.coverage import Form
from kpac_rewrite.verify import problems, verify
from tests.rewriter.helpers import symbols
from tests.support.release import harden_with_release
from tests.support.tools import cross_compile

BITS, STACK, CALLER = 4, 0x7000_0000, 0x6000_0000
SWITCH = ("adr x3, 1f", "add x3, x3, x2, lsl #2", "br x3")
ADDRESS = (1 << 48) - 1
NAMES = [f"f{number}" for number in range(300)]


def function(rng):
    """Without its paciasp and autiasp it always works. Each bit of x0 decides one branch."""
    bits = iter(range(BITS))

    def rarely(instruction):
        return [instruction] * (rng.random() < 0.02)

    def epilogue(sizes):
        steps = ["bl leaf"] * rng.randrange(2) + ["ldr x30, [sp], #16"]
        steps += [
            f"mov x12, #{n}; add sp, sp, x12" if n > 4095 else f"add sp, sp, #{n}" for n in sizes
        ]
        steps.insert(len(steps) - outer + rng.choice([0] * 12 + [-1, 1]), "autiasp")
        if rng.random() < 0.06:
            steps.remove("autiasp")
        return [*steps, *rarely("autiasp"), rng.choice(["ret", "b leaf", "br x1"])]

    sizes = [rng.choice([16, 48, 4080, 8192]) for _ in range(rng.randrange(4))]
    outer = rng.randrange(len(sizes) + 1)  # How many steps of the frame come before paciasp.
    lines = [f"mov x12, #{n}; sub sp, sp, x12" for n in sizes]
    lines.insert(outer, "paciasp")
    lines += [*rarely("paciasp"), "str x30, [sp, #-16]!"]
    if rng.random() < 0.3:
        lines.insert(0, f"tbz x0, #{next(bits)}, 9f")
    for bit in bits:
        first = epilogue(sizes[::-1])
        lines += rng.choice(
            [
                [f"tbz x0, #{bit}, 1f", "bl leaf", "1:"],
                [f"tbz x0, #{bit}, 1f", *first, "1:"],
                [f"ubfx x2, x0, #{bit}, #1", *SWITCH, "1: b 2f", *first, "2:"],
            ]
        )
    return [*lines, *epilogue(sizes[::-1]), "9:", *rarely("autiasp") * ("9f" in lines[0]), "ret"]


class Kernel:
    """Runs hardened code in svc mode."""

    def __init__(self, elf):
        self.cpu = cpu = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
        cpu.ctl_set_cpu_model(arm.UC_CPU_ARM64_A72)
        text = elf.get_section_by_name(".text")
        cpu.mem_map(0, text["sh_addr"] + text["sh_size"] + 0xFFF & -0x1000)
        cpu.mem_write(text["sh_addr"], text.data())
        cpu.mem_map(STACK - (1 << 16), 1 << 16)
        cpu.mem_map(CALLER, 4096)
        cpu.hook_add(unicorn.UC_HOOK_INTR, self._request)

    def _request(self, cpu, number, _):
        x30, sp = cpu.reg_read(arm.UC_ARM64_REG_X30), cpu.reg_read(arm.UC_ARM64_REG_SP)
        signature = (sp >> 4 & 0x3FFF | 0x4000) << 48
        signs = cpu.mem_read(cpu.reg_read(arm.UC_ARM64_REG_PC) - 4, 1)[0] == 0x81
        if number != 2 or x30 & ~ADDRESS != (0 if signs else signature):
            cpu.emu_stop()
        cpu.reg_write(arm.UC_ARM64_REG_X30, x30 ^ signature)

    def survives(self, start, x0, leaf):
        registers = (arm.UC_ARM64_REG_X0, arm.UC_ARM64_REG_X1, arm.UC_ARM64_REG_X30)
        self.cpu.reg_write_batch([*zip(registers, (x0, leaf, CALLER), strict=True)])
        self.cpu.reg_write(arm.UC_ARM64_REG_SP, STACK)
        try:
            self.cpu.emu_start(start, CALLER, count=1000)
        except unicorn.UcError:
            return False
        return self.cpu.reg_read(arm.UC_ARM64_REG_PC) == CALLER


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    rng, directory = random.Random(0), tmp_path_factory.mktemp("random")
    # Without a constructor each svc that signs would get a guard, which lies outside .text.
    lines = [".globl _init", "_init: nop; ret"]
    for name, body in [("leaf", ["ret"]), *((name, function(rng)) for name in NAMES)]:
        lines += [f".type {name}, %function", f"{name}:", *body, f".size {name}, . - {name}"]
    (directory / "random.S").write_text("\n".join([*lines, ""]))
    return cross_compile(directory / "random.S", directory / "plain", "-shared", "-nostdlib")


@pytest.fixture(scope="module")
def old(plain):
    """Hardened by the first release, which patched without a proof."""
    return harden_with_release(plain, plain.with_name("old"), "--mode=svc").read_bytes()


def survivals(data):
    """For each function whose sites are all patched, by its address: whether it always returns."""
    elf, sites, ranges = ELFFile(io.BytesIO(data)), inspect(data).sites, symbols(data)
    skipped = sites["address"][sites["form"] == Form.SKIPPED].tolist()
    kernel, leaf = Kernel(elf), ranges["leaf"].start
    return {
        code.start: all(kernel.survives(code.start, x0, leaf) for x0 in range(1 << BITS))
        for code in map(ranges.get, NAMES)
        if not any(address in code for address in skipped)
    }


def test_verify_rejects_just_the_functions_that_die(old, monkeypatch):
    monkeypatch.setattr(problems, "MAX_LISTED", 10_000)
    rejected = {int(problem.text.split()[-1], 0) for problem in verify(old).problems}
    verdicts = survivals(old)
    assert {start: start not in rejected for start in verdicts} == verdicts
    assert 60 < sum(verdicts.values()) < len(verdicts) - 60


def test_the_rewriter_skips_just_the_functions_that_would_die(plain, old):
    new = bytes(harden(plain.read_bytes(), Options("svc")).data)
    assert survivals(new) == {start: True for start, lives in survivals(old).items() if lives}
    assert not verify(new, plain.read_bytes()).problems
