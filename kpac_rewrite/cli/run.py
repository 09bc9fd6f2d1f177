"""`kpac-rewrite run`: one command on the patched kernel, under QEMU."""

from __future__ import annotations

import json
import math
import os
import sys
from pathlib import Path

import click

from kpac_rewrite import outputs
from kpac_rewrite.names import inert
from kpac_rewrite.vm import guest
from kpac_rewrite.vm.host import SYSROOT
from kpac_rewrite.vm.qemu import MAX_CPUS, Machine
from kpac_rewrite.vm.relay import Streams

_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)
_PROMISED_COUNTERS = ("auth_failures", "rcsc_ops", "svc_ops")


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "--root",
    type=_DIRECTORY,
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
    "--share",
    "shares",
    type=_DIRECTORY,
    metavar="DIR",
    multiple=True,
    help="Another directory for the guest to see and write, at the same path. Repeatable.",
)
@click.option(
    "-e",
    "--env",
    "variables",
    metavar="NAME[=VALUE]",
    multiple=True,
    help="Set an environment variable, or pass on the caller's. Repeatable.",
)
@click.option("--cpu", default=Machine.cpu, metavar="MODEL", show_default=True, help="QEMU's CPU.")
@click.option("--smp", type=click.IntRange(1, MAX_CPUS), metavar="N", help="CPUs. [default: 2]")
@click.option(
    "--service-cores",
    type=click.IntRange(0),
    metavar="N",
    help="How many of them, the highest-numbered, answer rcsc requests. [default: 1]",
)
@click.option(
    "--memory",
    type=click.IntRange(64),
    default=Machine.memory,
    metavar="MIB",
    show_default=True,
    help="The guest's memory.",
)
@click.option(
    "--kernel",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="IMAGE",
    help="The kernel to boot. [default: $KPAC_KERNEL, or a cached build]",
)
@click.option("--append", default="", metavar="ARGS", help="More kernel arguments.")
@click.option(
    "--icount",
    is_flag=True,
    help="Advance the guest's clocks 1 ns per instruction, on one CPU with no service core.",
)
@click.option("--stats", type=_OUTPUT, help="Write the kernel's counters here, as JSON.")
@click.option("--kernel-log", type=_OUTPUT, help="Write the kernel's messages here.")
@click.option("--console", type=_OUTPUT, help="Write what appeared on the console here.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    metavar="S",
    help="Kill the command after S seconds and exit 124. An image has as long to boot.",
)
@click.argument("arguments", metavar="-- CMD [ARG]...", nargs=-1)
def command(
    root: Path | None,
    boot: Path | None,
    shares: tuple[Path, ...],
    variables: tuple[str, ...],
    cpu: str,
    smp: int | None,
    service_cores: int | None,
    memory: int,
    kernel: Path | None,
    append: str,
    icount: bool,
    stats: Path | None,
    kernel_log: Path | None,
    console: Path | None,
    timeout: float | None,
    arguments: tuple[str, ...],
) -> None:
    """Boot the patched kernel under QEMU and run one command.

    The guest shares the current directory and the standard streams. The exit status is the
    command's: 128 + N for signal N, 124 on timeout, 125 for a lost VM or a kernel warning. With
    --boot it is 1 in place of 0 if any check or systemd unit has failed.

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
    try:
        machine = Machine(kernel, cpu, smp, service_cores, memory, icount, append)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if timeout is not None and math.isnan(timeout):
        raise click.BadParameter("not a number", param_hint="--timeout")
    plan = outputs.Plan()
    plan.reads("image", boot)
    plan.reads("root", root or (None if boot else SYSROOT))
    plan.reads("kernel", kernel or os.environ.get("KPAC_KERNEL"))
    plan.reads("command", arguments[0] if arguments and "/" in arguments[0] else None)
    named = {"kernel's log": kernel_log, "console's log": console, "counters' file": stats}
    paths = [path and plan.writes(role, path) for role, path in named.items()]

    job = guest.Job(arguments, root, Path(), shares, _environment(variables), timeout, boot)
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


def _environment(variables: tuple[str, ...]) -> dict[str, str]:
    environment = {}
    for variable in ("TERM", *variables):
        name, assigned, value = variable.partition("=")
        if assigned or name in os.environ:
            environment[name] = value if assigned else os.environ[name]
    return environment
