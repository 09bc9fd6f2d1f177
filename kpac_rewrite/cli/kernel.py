"""`kpac-rewrite kernel`: print the Linux patch, or build a kernel or its packages with it."""

from __future__ import annotations

import sys
from pathlib import Path

import click

from kpac_rewrite import outputs
from kpac_rewrite.vm import fit
from kpac_rewrite.vm.build import build_kernel
from kpac_rewrite.vm.package import build_packages
from kpac_rewrite.vm.patch import DEFAULT_LINUX, LINUX_VERSIONS, full_patch

_jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(1), help="Parallel jobs. [default: all CPUs]"
)


@click.group("kernel")
def command() -> None:
    """Print the Linux patch, or build a kernel or its packages with it."""


@command.command()
@click.option(
    "--linux",
    type=click.Choice(LINUX_VERSIONS),
    help=f"The Linux series to patch. [default: {DEFAULT_LINUX}]",
)
@click.option(
    "--check",
    "source",
    type=click.Path(exists=True, path_type=Path),
    help="Print no patch, but say whether it fits this tree or tar archive. Exit 1 if not.",
)
@click.option(
    "--apply",
    "target",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Print no patch, but patch this tree if it fits, whatever its series. Exit 1 if not.",
)
def patch(linux: str | None, source: Path | None, target: Path | None) -> None:
    """Write the patch to standard output, as a commit for git am or patch.

    \b
    Examples:
      kpac-rewrite kernel patch --check linux
      kpac-rewrite kernel patch --apply linux
      kpac-rewrite kernel patch --linux 6.18 | git -C linux am
    """
    if len([each for each in (linux, source, target) if each]) > 1:
        raise click.UsageError("give one of --linux, --check and --apply; a tree tells its version")
    if tree := source or target:
        verdict = fit.apply(tree) if target else fit.check(tree)
        click.echo(verdict.text)
        sys.exit(0 if verdict.fits else 1)
    sys.stdout.buffer.write(full_patch(linux or DEFAULT_LINUX))
    sys.stdout.buffer.flush()


@command.command()
@click.option(
    "--source",
    type=click.Path(exists=True, path_type=Path),
    help="An unpatched Linux tree or its tar archive; never changed. [default: Debian's package]",
)
@click.option(
    "--linux",
    type=click.Choice(LINUX_VERSIONS),
    help=f"Which of Debian's linux-source packages to build. [default: {DEFAULT_LINUX}]",
)
@click.option(
    "--config",
    "configs",
    multiple=True,
    metavar="NAME|FILE",
    help="A Kconfig fragment to add: a file, or the name of one that is shipped. Repeatable.",
)
@_jobs_option
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="IMAGE",
    help="Copy the image here.",
)
def build(
    source: Path | None,
    linux: str | None,
    configs: tuple[str, ...],
    jobs: int | None,
    output: Path | None,
) -> None:
    """Build the patched kernel for QEMU's virt machine and print the image's path.

    Builds are cached by the hash of their inputs.
    """
    plan = outputs.Plan()
    plan.reads("source", source)
    for config in configs:
        plan.reads("configuration", config)
    target = output and plan.writes("image", output, earlier=b".{56}ARM\x64")
    image = build_kernel(linux, configs, source=source, jobs=jobs)
    if target:
        with outputs.replacing(target) as file:
            file.write(image.read_bytes())
    if target != outputs.STDOUT:
        click.echo(target or image)


@command.command()
@click.option(
    "--source",
    type=click.Path(exists=True, path_type=Path),
    required=True,
    help="The board's unpatched Linux tree or its tar archive; never changed.",
)
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    required=True,
    help="The board's configuration: a .config, a config.gz or a defconfig.",
)
@_jobs_option
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    required=True,
    metavar="DIR",
    help="Where the packages go.",
)
def package(source: Path, config: Path, jobs: int | None, output: Path) -> None:
    """Build a board's own kernel with the patch as Debian packages, and print their paths.

    The release's name gains -kpac, so the kernel installs beside the board's present one.

    \b
    Example:
      kpac-rewrite kernel package --source linux --config config.gz -o debs
    """
    if str(output) == "-":
        raise click.UsageError("there are several packages, so -o must name a directory")
    for path in build_packages(source, config, output, jobs):
        click.echo(path)
