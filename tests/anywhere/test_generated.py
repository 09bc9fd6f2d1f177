"""Generated functions that run anywhere, at every instruction, on each kind of system."""

import functools
from types import SimpleNamespace

import pytest
import unicorn
from unicorn.arm64_const import UC_ARM64_REG_TPIDRRO_EL0, UC_ARM64_REG_X17, UC_ARM64_REG_X30

from kpac_rewrite import Form, Options, harden
from kpac_rewrite.aarch64.opcodes import PACIASP
from kpac_rewrite.verify import verify
from tests.adding import generator as unsigned
from tests.rewriter import generator as signed
from tests.rewriter.emulator import (
    BLANK,
    ENTRY_SP,
    HEADER,
    MAILBOX,
    MASK,
    RETURN,
    SERVICE,
    TABLE_SIZE,
    TAG,
    AuthFailure,
    Machine,
    sign,
)
from tests.rewriter.helpers import symbols
from tests.rewriter.unwinder import Unwinder
from tests.support.tools import cross_compile

PACIA1716 = 0xD503211F
HARDWARE = 1 << 16


def pacia(pointer, modifier):
    """As with 39-bit addresses: the signature takes bits 39 to 54. Some of each part are set."""
    return pointer & (1 << 39) - 1 | (sign(pointer, modifier + 1) >> 48 | 0x201) << 39


class Patched(Machine):
    first_headers = (BLANK | SERVICE,)
    slot = sign(RETURN, ENTRY_SP)


class Stock(Machine):
    first_headers = (0,)
    slot = RETURN


class StockWithPac(Stock):
    slot = RETURN | pacia(RETURN, ENTRY_SP) & ~MASK

    def _step(self, cpu, address, size, _):
        super()._step(cpu, address, size, _)
        word = int.from_bytes(cpu.mem_read(address, 4), "little")
        if word == PACIASP:
            cpu.reg_write(UC_ARM64_REG_X30, pacia(self.x(30), self.x(31)))
        elif word == PACIA1716:
            cpu.reg_write(UC_ARM64_REG_X17, pacia(self.x(17), self.x(16)))


class PatchedWithPac(StockWithPac):
    """Other files in the process have asked, so there is a mailbox and a table full of hits."""

    def __init__(self, data):
        super().__init__(data)
        header = HEADER | HARDWARE
        self.cpu.mem_map(header - TABLE_SIZE, TABLE_SIZE + 4096)
        self.store(header - TABLE_SIZE, *[Patched.slot, ENTRY_SP] * (TABLE_SIZE // 16))
        self.store(header + 8, MAILBOX)
        self.store(MAILBOX + 32, 50)

    def forget(self):
        header = self._chance.choice([0, HEADER, HEADER | HARDWARE | TAG, HEADER | HARDWARE | TAG])
        self.cpu.reg_write(UC_ARM64_REG_TPIDRRO_EL0, header)


SYSTEMS = (Patched, Stock, StockWithPac, PatchedWithPac)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(adds):
        source = tmp_path_factory.mktemp("generated") / "functions.s"
        if adds:
            text, functions = unsigned.generate(seed=14, count=24, with_rules=True)
            names = [each.name for each in functions]
        else:
            text, names = signed.generate(seed=14, count=24)
        source.write_text(text)
        data = cross_compile(source, source.with_suffix(""), "-nostdlib", "-static").read_bytes()
        return data, [symbols(data)[name].start for name in names]

    return build


@pytest.fixture(
    scope="module",
    params=[(mode, adds) for mode in ("cached", "rcsc", "svc") for adds in (False, True)],
    ids=lambda param: param[0] + "-added" * param[1],
)
def program(request, build):
    mode, adds = request.param
    original, starts = build(adds)
    data, coverage = harden(original, Options(mode, add_signing=adds, on_stock_kernel="run"))
    assert coverage.missed == coverage.count(Form.SVC) == 0
    return SimpleNamespace(original=original, data=bytes(data), starts=starts, mode=mode)


def slots(machine, value):
    return [at for at in range(machine.x(31), ENTRY_SP, 8) if machine.load(at) == value]


def test_verify_agrees(program):
    assert not verify(program.data, program.original).problems


@pytest.mark.parametrize("system", SYSTEMS)
def test_it_signs_as_the_system_does_unwinds_and_changes_nothing_else(program, system):
    before, after = Machine(program.original), system(program.data)
    unwinder, found = Unwinder(program.data), []

    def unwind(machine, pc):
        registers, _ = unwinder.to_caller(machine, pc)
        assert (registers[31], registers[19]) == (ENTRY_SP, machine.callee_saved[19]), hex(pc)

    def in_body(machine):
        found.append(bool(slots(machine, system.slot)))

    for seed, start in enumerate(program.starts * 2):
        if seed % 3 == 0:
            after.forget()
        expected = before.call(start, seed, lambda machine: None)
        final = after.call(start, seed, in_body, unwind)
        if program.mode == "cached":  # Whatever x16 and x17 carried has gone into x18.
            del expected[0][16:18], final[0][16:18]
        assert final == expected, hex(start)
    assert len(found) > len(program.starts) and all(found)
    assert bool(after.traps) == (system is Patched)


@pytest.mark.parametrize("system", [Patched, StockWithPac, PatchedWithPac])
def test_an_unsigned_address_in_the_slot_is_not_returned_to(program, system):
    machine, stopped = system(program.data), 0

    def corrupt(machine):
        corrupted.extend(slots(machine, system.slot))
        for at in corrupted:
            machine.store(at, RETURN)

    for seed, start in enumerate(program.starts):
        corrupted = []
        machine.forget()
        try:
            machine.call(start, seed, corrupt)
        except (AuthFailure, unicorn.UcError) as error:
            assert isinstance(error, AuthFailure) == (system is Patched)
            assert system is Patched or machine.x(30) == system.slot
            stopped += 1
        else:
            assert not corrupted, hex(start)
    assert stopped > len(program.starts) / 2
