# SPDX-License-Identifier: GPL-2.0-only
%YAML 1.2
---
$id: http://devicetree.org/schemas/misc/kpac,pacpl.yaml#
$schema: http://devicetree.org/meta-schemas/core.yaml#

title: PAC-PL pointer authentication accelerator

maintainers:
  - kpac-rewrite <kpac-rewrite@localhost>

description:
  Signs and checks pointers with QARMA-64, in programmable logic. Each CPU
  needs an instance to itself, and any will do. The logic must be configured
  and out of reset before the system boots, and stay so.

properties:
  compatible:
    const: kpac,pacpl

  reg:
    items:
      - description: The privileged page and then the user page, of 4 KiB each.

  clocks:
    items:
      - description: The port's clock, unless it always runs.

  interrupts:
    items:
      - description: High from a failed check until it is acknowledged.

required:
  - compatible
  - reg
  - interrupts

additionalProperties: false

examples:
  - |
    #include <dt-bindings/interrupt-controller/arm-gic.h>

    accelerator@a0000000 {
        compatible = "kpac,pacpl";
        reg = <0xa0000000 0x2000>;
        interrupts = <GIC_SPI 89 IRQ_TYPE_LEVEL_HIGH>;
    };
