// SPDX-License-Identifier: MIT
// An AXI4-Lite manager for the Verilated design. It knows nothing of the registers.
#include "design.h"

#include "Vpacpl.h"

// QEMU's clock does not drive the design, so it runs on after a write, for longer than any work takes.
constexpr int SETTLING_CYCLES = 16;

struct design {
    Vpacpl pins;

    void tick()
    {
        pins.aclk = 0;
        pins.eval();
        pins.aclk = 1;
        pins.eval();
    }

    // Up to and with the edge at which the design's side of a handshake is high.
    void complete(const CData &signal)
    {
        while (!signal)
            tick();
        tick();
    }
};

design *design_new(void)
{
    return new design;
}

void design_reset(design *design)
{
    Vpacpl &pins = design->pins;

    pins.s_axi_awvalid = pins.s_axi_wvalid = pins.s_axi_arvalid = 0;
    pins.s_axi_bready = pins.s_axi_rready = 1;
    pins.aresetn = 0;
    design->tick();
    pins.aresetn = 1;
}

void design_write(design *design, uint16_t address, uint64_t data, uint8_t strobes)
{
    Vpacpl &pins = design->pins;

    pins.s_axi_awaddr = address;
    pins.s_axi_wdata = data;
    pins.s_axi_wstrb = strobes;
    pins.s_axi_awvalid = pins.s_axi_wvalid = 1;
    design->complete(pins.s_axi_awready);
    pins.s_axi_awvalid = pins.s_axi_wvalid = 0;
    design->complete(pins.s_axi_bvalid);
    for (int i = 0; i < SETTLING_CYCLES; i++)
        design->tick();
}

uint64_t design_read(design *design, uint16_t address)
{
    Vpacpl &pins = design->pins;

    pins.s_axi_araddr = address;
    pins.s_axi_arvalid = 1;
    design->complete(pins.s_axi_arready);
    pins.s_axi_arvalid = 0;
    design->complete(pins.s_axi_rvalid);
    return pins.s_axi_rdata;
}

bool design_interrupts(design *design)
{
    return design->pins.irq;
}
