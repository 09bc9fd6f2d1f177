"""`kpac-rewrite run`: one command on the patched kernel, under QEMU."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

import click

from kpac_rewrite import outputs
from kpac_rewrite.cli.machine import (
    DIRECTORY,
    environment_option,
    machine_options,
    share_option,
    timeout_option,
)
from kpac_rewrite.names import inert
from kpac_rewrite.vm import guest
from kpac_rewrite.vm.host import SYSROOT
from kpac_rewrite.vm.qemu import Machine
from kpac_rewrite.vm.relay import Streams

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_PROMISED_COUNTERS = ("auth_failures", "rcsc_ops", "svc_ops")


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--root",
    type=DIRECTORY,
    metavar="DIR",
    help="The guest's /; never changed. [default: the cross compiler's sysroot]",
)
@click.option(
    "--boot",
    type=click.Path(exists=True, path_type=Path),
    metavar="IMAGE",
    help="Boot this tree, initramfs or disk image with its own init; never changed. CMD is then "
    "optional, and runs once the system is up.",
)
@click.option(
    "--may-fail",
    multiple=True,
    metavar="GLOB",
    help="With --boot: a program or start-up script whose failure does not count. May be repeated.",
)
@share_option
@environment_option
@machine_options
@click.option("--stats", type=_OUTPUT, help="Write the kernel's counters here, as JSON.")
@click.option("--kernel-log", type=_OUTPUT, help="Write the kernel's messages here.")
@click.option("--console", type=_OUTPUT, help="Write what appeared on the console here.")
@timeout_option("Kill the command after S seconds and exit 124. An image has as long to boot.")
@click.argument("arguments", metavar="-- CMD [ARG]...", nargs=-1)
def command(
    root: Path | None,
    boot: Path | None,
    may_fail: tuple[str, ...],
    shares: tuple[Path, ...],
    environment: dict[str, str],
    machine: Machine,
    stats: Path | None,
    kernel_log: Path | None,
    console: Path | None,
    timeout: float | None,
    arguments: tuple[str, ...],
) -> None:
    """Boot the patched kernel under QEMU and run one command.

    The guest shares the current directory and the standard streams. The exit status is the
    command's: 128 + N for signal N, 124 on timeout, 125 for a lost VM or a kernel warning. With
    --boot it is 1 in place of 0 if any check or service has failed.

    \b
    Examples:
      kpac-rewrite run -- ./a.out
      kpac-rewrite run --root rootfs --stats stats.json -- bash script.sh
      kpac-rewrite run --boot sdcard.img -- systemctl is-active nginx
    """
    if boot and root:
        raise click.UsageError("give either --root or --boot")
    if not boot and not arguments:
        raise click.UsageError("name a command after --, or an image with --boot")
    plan = outputs.Plan()
    plan.reads("image", boot)
    plan.reads("root", root or (None if boot else SYSROOT))
    plan.reads("kernel", machine.kernel or os.environ.get("KPAC_KERNEL"))
    plan.reads("command", arguments[0] if arguments and "/" in arguments[0] else None)
    named = {"kernel's log": kernel_log, "console's log": console, "counters' file": stats}
    paths = [path and plan.writes(role, path) for role, path in named.items()]

    job = guest.Job(arguments, root, Path(), shares, environment, timeout, boot, may_fail=may_fail)
    outcome = guest.run(job, machine, Streams(), forward_signals=True)

    counters = None
    if outcome.counters is not None:
        counters = (
            json.dumps(dict.fromkeys(_PROMISED_COUNTERS, 0) | outcome.counters, indent=2) + "\n"
        )
    for path, text in zip(paths, (outcome.log, outcome.console, counters), strict=True):
        if path and text is not None:
            with outputs.replacing(path) as file:
                file.write(text.encode())
    if outcome.problem:
        log = outcome.log if outcome.status == guest.LOST else ""
        if boot and outcome.counters is None:
            log = "".join(f"{inert(line)}\n" for line in outcome.console.splitlines())
        click.echo(f"{log}kpac-rewrite: {outcome.problem}", err=True)
    elif not arguments:
        click.echo("kpac-rewrite: the image came up, and no check failed", err=True)
    sys.exit(outcome.status)
