"""Read back as much of a JSON report as the regression gate needs."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from ..errors import KpacError
from ..options import Scope
from ..results import COLUMNS, Counts
from ..syscalls import SyscallCounts

FORMAT = "kpac-rewrite-report"
VERSION = 1
"""Raised only when a field changes meaning or goes. New fields do not raise it."""
ANALYSIS = 2
"""Raised when the same input comes to other counts. The first release's reports lack the field."""

_REMEDY = "make the baseline with `kpac-rewrite report PATH -o FILE.json`"


@dataclass(frozen=True, slots=True)
class Before:
    """One file of the baseline. Names are in their printable form."""

    path: str
    container: str
    package: str
    scope: Scope | None
    counts: Counts | None
    strict_syscalls: bool = False


@dataclass(frozen=True)
class Baseline:
    kind: str
    files: list[Before]
    totals: Counts
    is_from_first_release: bool


def load(path: str) -> Baseline:
    """Raises KpacError if `path` is not a JSON report of a known version."""
    try:
        with open(path, "rb") as file:
            # From bytes, json accepts a byte-order mark and UTF-16, as some shells write them.
            report = json.loads(file.read(), object_hook=_without_detail)
    except OSError as error:
        raise KpacError(f"cannot read the baseline: {error.strerror}", _REMEDY, path) from None
    except (ValueError, RecursionError) as error:
        raise KpacError(f"the baseline is not JSON ({error})", _REMEDY, path) from None
    if not isinstance(report, dict) or report.get("format") != FORMAT:
        raise KpacError("the baseline is not a kpac-rewrite JSON report", _REMEDY, path)
    try:
        if (version := _typed(report, "format_version", int)) != VERSION:
            cause = f"the baseline has format {version}, and this release reads format {VERSION}"
            raise KpacError(cause, f"upgrade kpac-rewrite, or {_REMEDY}", path)
        files = [_file(each) for each in _typed(report, "files", list)]
        kind = _typed(report["input"], "kind", str)
        analysis = _typed(report, "analysis_version", int) if "analysis_version" in report else 1
    except KeyError as error:
        raise KpacError(f"the baseline lacks the field {error}", _REMEDY, path) from None
    except (TypeError, ValueError) as error:
        raise KpacError(f"the baseline is damaged ({error})", _REMEDY, path) from None
    totals = sum((each.counts for each in files if each.counts), Counts())
    return Baseline(kind, files, totals, analysis == 1)


def _without_detail(record: dict[str, Any]) -> dict[str, Any]:
    record.pop("by_function", None)
    record.pop("skipped_sites", None)
    record.pop("syscall_sites", None)
    return record


def _typed(record: Any, key: str, kind: type) -> Any:
    value = record[key]
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not kind or (isinstance(value, int) and value < 0):
        wanted = {int: "a count", str: "a string", list: "a list", bool: "true or false"}[kind]
        raise ValueError(f"{key} is {json.dumps(value)[:40]}, not {wanted}")
    return value


def _file(record: Any) -> Before:
    path = _typed(record, "path", str)
    container, package = (
        _typed(record, key, str) if record.get(key) is not None else ""
        for key in ("container", "package")
    )
    if record["status"] in ("left-alone", "failed"):
        return Before(path, container, package, None, None)
    sites, functions = record["sites"], record["functions"]
    counts = Counts(
        **{key: _typed(sites, key, int) for key in (*COLUMNS, "excluded")},
        **{
            f"{key}_functions": _typed(functions, key, int)
            for key in ("protected", "missed", "out_of_scope", "unsigned")
        },
        left_out_functions=_typed({"left_out": 0, **functions}, "left_out", int),
        syscalls=_syscalls(record["syscalls"]) if "syscalls" in record else SyscallCounts(),
    )
    is_strict = _typed({"strict_syscalls": False, **record}, "strict_syscalls", bool)
    return Before(path, container, package, Scope(record["scope"]), counts, is_strict)


def _syscalls(record: Any) -> SyscallCounts:
    return SyscallCounts(*(_typed(record, key, int) for key in SyscallCounts._fields))
