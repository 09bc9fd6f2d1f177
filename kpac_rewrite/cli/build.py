"""`kpac-rewrite build`: libkpac, the GCC plugin and its header, and board-check."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

import click

from kpac_rewrite import outputs
from kpac_rewrite.frontends.build import (
    build_board_check,
    build_libkpac,
    build_plugin,
    scope_header,
)
from kpac_rewrite.vm.host import CROSS_GCC, shipped

_output_option = click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    required=True,
    metavar="FILE",
    help="Where it goes.",
)
_compiler_option = click.option(
    "--compiler",
    default=CROSS_GCC,
    show_default=True,
    metavar="COMMAND",
    help="The compiler for the board, with any options, as in $CC.",
)


@click.group("build")
def command() -> None:
    """Build libkpac, the GCC plugin, or a board's self-check."""


@command.command()
@_output_option
@_compiler_option
def libkpac(output: Path, compiler: str) -> None:
    """Build the library that protects a program as it is loaded, with glibc or musl.

    \b
    Example:
      kpac-rewrite build libkpac -o libkpac.so
      LD_PRELOAD=$PWD/libkpac.so bash    # on the board
    """
    _write(output, lambda: build_libkpac(compiler), 0o777, compiler)


@command.command("gcc-plugin")
@_output_option
@_compiler_option
@click.option(
    "--host-compiler",
    default="g++",
    show_default=True,
    metavar="COMMAND",
    help="The C++ compiler for the machine on which GCC runs.",
)
def gcc_plugin(output: Path, compiler: str, host_compiler: str) -> None:
    """Build the plugin with which GCC signs only the functions of a scope.

    \b
    Example:
      kpac-rewrite build gcc-plugin -o kpac.so
      aarch64-linux-gnu-gcc -fplugin=./kpac.so -fplugin-arg-kpac-scope=strong app.c
    """
    _write(output, lambda: build_plugin(compiler, host_compiler), 0o777, compiler, host_compiler)


@command.command()
@_output_option
def header(output: Path) -> None:
    """Write kpac_scope.h, which sets one function's scope with GCC or Clang."""
    _write(output, scope_header, 0o666)


@command.command("board-check")
@_output_option
@_compiler_option
def board_check(output: Path, compiler: str) -> None:
    """Build one static program that tests a board's kernel, and measures what requests cost.

    \b
    Example:
      kpac-rewrite build board-check -o board-check
      ./board-check | tee board.txt    # on the board, as root
    """
    _write(output, lambda: build_board_check(compiler), 0o777, compiler)


def _write(output: Path, build: Callable[[], bytes], mode: int, *compilers: str) -> None:
    plan = outputs.Plan()
    for folder in ("libkpac", "gcc-plugin", "trampolines", "kernel"):
        plan.reads("sources", shipped(folder))
    for word in " ".join(compilers).split():
        plan.reads("compiler", shutil.which(word))
    target, data = plan.writes("output", output, earlier=b"\x7fELF"), build()
    with outputs.replacing(target, mode) as file:
        file.write(data)
