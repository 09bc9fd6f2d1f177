"""Options that several commands take. Each decorator folds its flags into one argument."""

from __future__ import annotations

import functools
import re
import resource
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any

import click
from click.core import ParameterSource

from ..containers.builtin import OPTIONAL_RULES
from ..containers.rules import Rules
from ..errors import KpacError
from ..names import printable
from ..options import Mode, OnStockKernel, Options, Scope
from . import policy

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]

NUMPY_MIB = 104
"""The address space that loading NumPy takes."""
PATH = click.Path(readable=False)
"""Completes file names and checks nothing: a bad input exits 3 with a remedy, not 2."""


@dataclass(frozen=True)
class Gates:
    fail_under: Decimal | None = None
    fail_under_functions: Decimal | None = None
    baseline: str | None = None
    max_size: int | None = None

    @property
    def first(self) -> str | None:
        """The name of the first gate on protection that is set."""
        names = (name for name, value in asdict(self).items() if value is not None)
        return next((name.replace("_", "-") for name in names if name != "max_size"), None)


@dataclass(frozen=True)
class Resources:
    jobs: int | None
    scheduler: str | None
    max_expanded: int | None


def address_space(needed_mib: int) -> int | None:
    """The limit of `ulimit -v` in MiB, if any. Under too low a one, libraries would abort."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    if limit >> 20 < needed_mib:
        cause = f"out of memory: the address space is limited to {limit >> 20} MiB"
        raise KpacError(cause, f"raise `ulimit -v` to {needed_mib << 10} or more")
    return limit >> 20


def percentage(value: str, most: int = 100) -> Decimal:
    match = re.fullmatch(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*%?\s*", value)
    if not match or Decimal(match[1]) > most:
        raise click.BadParameter(f"{value!r} is not a percentage from 0 to {most}, such as 99.9")
    return Decimal(match[1])


def size(value: str) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([KMGT]?)(I?B)?", value.upper())
    if not match:
        raise click.BadParameter(f"{value!r} is not a size, such as 500M or 8G")
    return int(Decimal(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def bundle(name: str, build: Callable[..., object], **options: Decorator) -> Decorator:
    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def wrapper(**arguments: Any) -> Any:
            value = build(**{key: arguments.pop(key) for key in options})
            return function(**arguments, **{name: value})

        command: Command = wrapper
        for option in reversed(options.values()):
            command = option(command)
        return command

    return decorate


def current_policy() -> policy.Policy:
    found: policy.Policy = click.get_current_context().meta.get("policy", policy.Policy())
    return found


def given(name: str) -> tuple[str, ...]:
    """The part of a repeated option that flags have given, and not the policy."""
    values: tuple[str, ...] = click.get_current_context().meta.get(f"given {name}", ())
    return values


def _use_policy(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None and not context.resilient_parsing:
        context.meta["policy"] = loaded = policy.load(path, context)
        context.default_map = dict(loaded.values)


def _adds_to_policy(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    """One more --exclude must not drop those of the policy."""
    name = option.name or ""
    if context.get_parameter_source(name) is not ParameterSource.COMMANDLINE:
        return values
    context.meta[f"given {name}"] = values
    return (*current_policy().values.get(name, ()), *values)


def _unless_overruled(values: tuple[str, ...], name: str, opposite: str) -> tuple[str, ...]:
    """These usually win over their opposites, but not from a policy over a flag."""
    return tuple(each for each in values if each in given(name) or each not in given(opposite))


policy_option = click.option(
    "--policy",
    type=PATH,
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_use_policy,
    help="Take options from this TOML file, with its rules for paths. Flags win over the rest.",
)


def repeated(*names: str, text: str, **settings: Any) -> Decorator:
    settings = settings or {"metavar": "GLOB"}
    help = f"{text} May be repeated."
    return click.option(*names, multiple=True, callback=_adds_to_policy, help=help, **settings)


debug_dir_option = repeated(
    "--debug-dir",
    "debug_dirs",
    type=click.Path(exists=True),
    text="A separate debug file, or a directory of them. The input's own usr/lib/debug is "
    "searched too.",
)


def _options(protect: tuple[str, ...], **chosen: Any) -> Options:
    try:
        options = Options(protect=_unless_overruled(protect, "protect", "unprotect"), **chosen)
    except ValueError as error:
        path = current_policy().path
        raise click.UsageError(
            f"{error}{f', here or in {printable(path)}' if path else ''}"
        ) from None
    for rule in current_policy().rules:
        try:
            Options(**rule.applied(asdict(options)))
        except ValueError as error:
            raise click.UsageError(f"{rule.where}: {error}") from None
    return options


def rules_of(
    exclude: tuple[str, ...] = (), include: tuple[str, ...] = (), ignore: tuple[str, ...] = ()
) -> Rules:
    include = _unless_overruled(include, "include", "exclude")
    return Rules(exclude, include, frozenset(ignore), by_path=current_policy().rules)


def by_path(options: Options, rules: Rules) -> tuple[Options, Rules]:
    """With each FILE:FUNCTION moved from the options into a rule, which wins over the policy's."""
    options, named = policy.by_file(options)
    return options, replace(rules, by_path=rules.by_path + named)


rewrite_options = bundle(
    "options",
    _options,
    mode=click.option(
        "--mode",
        type=click.Choice([mode.value for mode in Mode]),
        default=Options.mode.value,
        show_default=True,
        help="How a request reaches the kernel: by a trap, through a service core, from a "
        "table of signatures that seldom traps, or through an FPGA's accelerator.",
    ),
    race_free=click.option(
        "--race-free",
        is_flag=True,
        help="Never leave the unsigned address on the stack, where another thread could change it. "
        "Only rcsc mode does otherwise.",
    ),
    add_signing=click.option(
        "--add-signing",
        is_flag=True,
        help="Also protect code that was built without PAC: each function that saves its return "
        "address and does not sign it, where that is proved safe.",
    ),
    bind_syscalls=click.option(
        "--bind-syscalls",
        is_flag=True,
        help="Also let each system call be made only with its own number, and stop the program "
        "if one is skipped.",
    ),
    strict_syscalls=click.option(
        "--strict-syscalls",
        is_flag=True,
        help="With --bind-syscalls: a program refuses every system call that is not bound, so "
        "all its libraries must be bound too.",
    ),
    on_stock_kernel=click.option(
        "--on-stock-kernel",
        type=click.Choice([choice.value for choice in OnStockKernel]),
        default=Options.on_stock_kernel.value,
        show_default=True,
        help="Without the kernel patch: exit with status 126, or run as the original did. With "
        "run, a CPU that has PAC does the signing on any kernel.",
    ),
    scope=click.option(
        "--scope",
        type=click.Choice([scope.value for scope in Scope]),
        default=Options.scope.value,
        show_default=True,
        help="Protect every function; or those that take an address in their frame; or those with "
        "a local array, or char array (these two need DWARF).",
    ),
    protect=repeated(
        "--protect",
        text="Protect these functions whatever the scope: NAME, 0xADDRESS, or FILE: and either.",
    ),
    unprotect=repeated("--unprotect", text="Leave out these functions, named as for --protect."),
    debug_dirs=debug_dir_option,
)

rule_options = bundle(
    "rules",
    rules_of,
    exclude=repeated(
        "--exclude",
        text="Leave alone the files and directories of this name, or path from the root.",
    ),
    include=repeated(
        "--include", text="Harden these files despite --exclude and the built-in rules."
    ),
    ignore=repeated(
        "--ignore-rule",
        "ignore",
        type=click.Choice([rule.value for rule in OPTIONAL_RULES]),
        metavar="RULE",
        text=f"Switch off a rule that leaves files alone: {', '.join(OPTIONAL_RULES)}.",
    ),
)

gate_options = bundle(
    "gates",
    Gates,
    fail_under=click.option(
        "--fail-under",
        type=percentage,
        metavar="PCT",
        help="Exit 1 if less than PCT percent of the sites in scope are protected, or under a "
        "tenth of the functions have any.",
    ),
    fail_under_functions=click.option(
        "--fail-under-functions",
        type=percentage,
        metavar="PCT",
        help="The same for functions, counting those that were compiled without signing.",
    ),
    baseline=click.option(
        "--baseline",
        type=PATH,
        metavar="REPORT.json",
        help="Exit 1 if any file is less protected than in this earlier report.",
    ),
    max_size=click.option(
        "--max-size", type=size, metavar="SIZE", help="Exit 1 if the result is larger than SIZE."
    ),
)

resource_options = bundle(
    "resources",
    Resources,
    jobs=click.option(
        "-j",
        "--jobs",
        type=click.IntRange(min=1),
        metavar="N",
        help="Work on N files at once.  [default: one per core]",
    ),
    scheduler=click.option(
        "--scheduler", metavar="ADDRESS", help="Send the work to this Dask scheduler."
    ),
    max_expanded=click.option(
        "--max-expanded",
        type=size,
        metavar="SIZE",
        help="Refuse a container that expands past SIZE.  "
        "[default: 1G or 100 times its size, whichever is more]",
    ),
)
