"""A profile: what each function adds to one or more runs. docs/profile.md describes the file."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

from .. import __version__
from ..errors import KpacError

FORMAT, VERSION = "kpac-rewrite-profile", 1
MODEL, BOARD, PERF = "model", "board", "perf"
STARTS_WITH = rb'\{\s*"format": "%s"' % FORMAT.encode()

_MAX_SIZE = 256 << 20
_REMEDY = "name a file that `kpac-rewrite profile -o` has written"


@dataclass(frozen=True, kw_only=True)
class Cost:
    """Of one function. Like all shares here, `added` is a percentage of the original's run time."""

    name: str
    """Its symbol, made printable; empty where it has none."""
    address: int
    shape: int
    """A hash of its size and of where its sites lie, which outlasts a move."""
    exposes: bool
    """Scope strong keeps it."""
    sites_run: int
    """Zero where only samples were taken."""
    added: float


@dataclass(frozen=True, kw_only=True)
class FileCosts:
    path: str
    """Printable, and without any container around it."""
    copies: list[str]
    """The paths of files with the same code, any of which may be the one that ran."""
    build: int
    """A hash of where its functions lie."""
    hardening: str
    protected: int
    """How many of its functions were."""
    functions: list[Cost]
    """The dearest first."""

    @property
    def added(self) -> float:
        return sum(each.added for each in self.functions)


@dataclass(frozen=True, kw_only=True)
class Run:
    command: str
    source: str
    """MODEL, BOARD for the model with a board's prices, or PERF."""
    overhead: float
    setup: float = 0.0
    """The part of `fixed` that goes once no request at all is made."""
    cores: dict[str, float] = field(default_factory=dict)
    """The same by each model of a core, with its caches."""
    files: list[FileCosts]

    @property
    def fixed(self) -> float:
        """The part that no function accounts for."""
        return self.overhead - sum(each.added for each in self.files)


def dump(runs: Sequence[Run]) -> bytes:
    head = {"format": FORMAT, "format_version": VERSION, "tool_version": __version__}
    return (json.dumps(head | {"runs": list(map(asdict, runs))}, indent=1) + "\n").encode()


def load(path: str) -> list[Run]:
    with open(path, "rb") as file:
        text = file.read(_MAX_SIZE + 1)
    try:
        if len(text) > _MAX_SIZE:
            raise ValueError(f"larger than the limit of {_MAX_SIZE >> 20} MiB")
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT}")
        if document["format_version"] != VERSION:
            raise KpacError("a profile from a later release", "upgrade kpac-rewrite", path)
        runs = [_run(each) for each in document["runs"]]
        if not runs:
            raise ValueError("it has no run")
        return runs
    except KeyError as error:
        raise KpacError(f"not a profile: {error} is missing", _REMEDY, path) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise KpacError(f"not a profile: {error}", _REMEDY, path) from None


def _run(run: dict[str, Any]) -> Run:
    files = [
        _checked(
            FileCosts,
            file,
            functions=[_checked(Cost, each) for each in file["functions"]],
            copies=[_plain("a path", each, "str") for each in file["copies"]],
        )
        for file in run["files"]
    ]
    cores = {_plain("a core", k, "str"): _plain(k, v, "float") for k, v in run["cores"].items()}
    return _checked(Run, run, files=files, cores=cores)


_Record = TypeVar("_Record", Cost, FileCosts, Run)


def _checked(kind: type[_Record], values: dict[str, Any], **done: Any) -> _Record:
    """Fields that a later release has added are passed over."""
    others = (each for each in fields(kind) if each.name not in done)
    return kind(**done, **{f.name: _plain(f.name, values[f.name], str(f.type)) for f in others})


def _plain(name: str, value: Any, kind: str) -> Any:
    is_number = kind == "float" and type(value) in (int, float) and abs(value) < 1e12
    if not (math.isfinite(value) if is_number else type(value).__name__ == kind != "float"):
        raise ValueError(f"{name} is no {kind}")
    if isinstance(value, str) and not value.isprintable():
        raise ValueError(f"{name} has a character that does not print")
    return value
