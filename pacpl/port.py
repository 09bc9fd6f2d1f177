"""Inside the simulator: drive the port cycle by cycle, and measure the design's latencies."""

from __future__ import annotations

import json
import os
import random
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge

from .bound import Latencies

KEY_LOW, KEY_HIGH, CTRL, PLAIN, TWK, CIPH = 0x0, 0x8, 0x10, 0x1010, 0x1018, 0x1020
ON, FAILED = 16, 1 << 63
PERIOD = 2
"""In the simulator's steps."""


async def reset(pins: Any) -> None:
    cocotb.start_soon(Clock(pins.aclk, PERIOD).start())
    # Name every input now. Once a library has listed the pins, Verilator gives copies of them.
    for name in ("awaddr", "awvalid", "wdata", "wstrb", "wvalid", "araddr", "arvalid"):
        getattr(pins, f"s_axi_{name}").value = 0
    pins.s_axi_bready.value = pins.s_axi_rready.value = 1
    pins.aresetn.value = 0
    await ClockCycles(pins.aclk, 2)
    pins.aresetn.value = 1


async def _transfer(pins: Any, valids: list[Any], ready: Any, response: Any) -> int:
    """The cycles until the response is taken, at the first edge that can."""
    for valid in valids:
        valid.value = 1
    cycles = 0
    while True:
        await RisingEdge(pins.aclk)
        cycles += 1
        if response.value:
            return cycles
        for valid in valids if ready.value else ():
            valid.value = 0


async def write(pins: Any, address: int, value: int) -> int:
    pins.s_axi_awaddr.value, pins.s_axi_wdata.value, pins.s_axi_wstrb.value = address, value, 0xFF
    valids = [pins.s_axi_awvalid, pins.s_axi_wvalid]
    return await _transfer(pins, valids, pins.s_axi_awready, pins.s_axi_bvalid)


async def read(pins: Any, address: int) -> tuple[int, int]:
    """The value and the cycles."""
    pins.s_axi_araddr.value = address
    cycles = await _transfer(pins, [pins.s_axi_arvalid], pins.s_axi_arready, pins.s_axi_rvalid)
    return int(pins.s_axi_rdata.value), cycles


@cocotb.test()  # type: ignore[untyped-decorator]
async def measure(pins: Any) -> None:
    """The most that signing, a good check and a bad one take, each read as early as can be."""
    await reset(pins)
    writes, reads, waits = [], [], []

    async def request(*operands: tuple[int, int]) -> int:
        writes.extend([await write(pins, *operand) for operand in operands])
        result, waited = await read(pins, CIPH)
        _, alone = await read(pins, CIPH)
        reads.append(alone)
        waits.append(waited - alone)
        return result

    for _ in range(20):
        low, high, pointer, modifier = (random.getrandbits(64) for _ in range(4))
        for address, value in ((KEY_LOW, low), (KEY_HIGH, high), (CTRL, ON)):
            await write(pins, address, value)
        signed = await request((PLAIN, pointer), (TWK, modifier))
        assert await request((TWK, modifier), (CIPH, signed))
        assert not await request((TWK, modifier), (CIPH, signed ^ 1 << 63))
    found = Latencies(max(writes), max(reads), max(waits))
    Path(os.environ["PACPL_OUTPUT"]).write_text(json.dumps(found))
