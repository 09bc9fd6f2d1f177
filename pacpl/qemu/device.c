/* SPDX-License-Identifier: MIT */
/*
 * -device pacpl: one instance of the design on QEMU 7.2's virt machine, with its device-tree node.
 *
 * Instances take the addresses and interrupts of the machine's platform bus in turn. With wired=off
 * the interrupt never arrives. With flip=N, those bits of all that is read come out wrong.
 */
#include "qemu/osdep.h"

#include "exec/address-spaces.h"
#include "hw/arm/fdt.h"
#include "hw/arm/virt.h"
#include "hw/irq.h"
#include "hw/qdev-properties.h"
#include "sysemu/device_tree.h"

#include "design.h"

#define SIZE 0x2000

#define TYPE_PACPL "pacpl"
OBJECT_DECLARE_SIMPLE_TYPE(Pacpl, PACPL)

struct Pacpl {
    DeviceState parent;
    MemoryRegion registers;
    qemu_irq irq;
    struct design *design;
    bool wired;
    uint64_t flip;
};

static uint64_t pacpl_read(void *opaque, hwaddr address, unsigned size)
{
    Pacpl *pl = opaque;

    return (design_read(pl->design, address) ^ pl->flip) >> 8 * (address & 7);
}

static void pacpl_write(void *opaque, hwaddr address, uint64_t data, unsigned size)
{
    Pacpl *pl = opaque;
    unsigned lane = address & 7;

    design_write(pl->design, address, data << 8 * lane, ((1 << size) - 1) << lane);
    qemu_set_irq(pl->irq, pl->wired && design_interrupts(pl->design));
}

static const MemoryRegionOps pacpl_ops = {
    .read = pacpl_read,
    .write = pacpl_write,
    .endianness = DEVICE_LITTLE_ENDIAN,
    .valid = { .min_access_size = 1, .max_access_size = 8, .unaligned = true },
    .impl = { .min_access_size = 1, .max_access_size = 8, .unaligned = true },
};

static void pacpl_realize(DeviceState *device, Error **errp)
{
    static unsigned instances;
    VirtMachineState *machine = VIRT_MACHINE(qdev_get_machine());
    hwaddr base = machine->memmap[VIRT_PLATFORM_BUS].base + instances * SIZE;
    int line = machine->irqmap[VIRT_PLATFORM_BUS] + instances++;
    g_autofree char *node = g_strdup_printf("/accelerator@%" PRIx64, base);
    void *tree = MACHINE(machine)->fdt;
    Pacpl *pl = PACPL(device);

    pl->design = design_new();
    design_reset(pl->design);
    pl->irq = qdev_get_gpio_in(machine->gic, line);
    memory_region_init_io(&pl->registers, OBJECT(pl), &pacpl_ops, pl, TYPE_PACPL, SIZE);
    memory_region_add_subregion_overlap(get_system_memory(), base, &pl->registers, 1);

    qemu_fdt_add_subnode(tree, node);
    qemu_fdt_setprop_string(tree, node, "compatible", "kpac,pacpl");
    qemu_fdt_setprop_sized_cells(tree, node, "reg", 2, base, 2, SIZE);
    qemu_fdt_setprop_cells(tree, node, "interrupts", GIC_FDT_IRQ_TYPE_SPI, line,
                           GIC_FDT_IRQ_FLAGS_LEVEL_HI);
}

static Property pacpl_properties[] = {
    DEFINE_PROP_BOOL("wired", Pacpl, wired, true),
    DEFINE_PROP_UINT64("flip", Pacpl, flip, 0),
    DEFINE_PROP_END_OF_LIST(),
};

static void pacpl_class_init(ObjectClass *class, void *data)
{
    DeviceClass *device = DEVICE_CLASS(class);

    device->realize = pacpl_realize;
    device->hotpluggable = false;
    device_class_set_props(device, pacpl_properties);
}

static const TypeInfo pacpl_types[] = {
    {
        .name = TYPE_PACPL,
        .parent = TYPE_DEVICE,
        .instance_size = sizeof(Pacpl),
        .class_init = pacpl_class_init,
    },
};

DEFINE_TYPES(pacpl_types)
