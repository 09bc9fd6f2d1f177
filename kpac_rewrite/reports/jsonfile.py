"""The JSON report, which report.schema.json describes. It is written one file at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from .. import __version__
from ..coverage import Coverage, Form, Kind, Reason
from ..names import printable, readable
from ..options import Scope
from ..results import (
    COLUMNS,
    WARNINGS,
    Counts,
    FileResult,
    Results,
    function_source,
    function_symbol,
    function_table,
    functions_with_added_signing,
    label,
)
from ..syscalls import listed
from .baseline import ANALYSIS, FORMAT, VERSION
from .findings import findings

if TYPE_CHECKING:
    from .gate import Failure

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def render(results: Results, failures: Sequence[Failure]) -> Iterator[str]:
    yield json.dumps(overview(results, failures), indent=2).removesuffix("\n}")
    yield ',\n  "files": '
    yield from array(map(_file_with_detail, results))
    yield "\n}\n"


def array(items: Iterable[str]) -> Iterator[str]:
    """A JSON array of encoded items, one to a line, so that two reports diff well."""
    separator = "\n"
    yield "["
    for item in items:
        yield separator + item
        separator = ",\n"
    yield "]"


def overview(results: Results, failures: Sequence[Failure]) -> dict[str, Any]:
    """Everything but the files."""
    size = {"size": results.size._asdict()} if results.size else {}
    return {
        "format": FORMAT,
        "format_version": VERSION,
        "analysis_version": ANALYSIS,
        "tool_version": __version__,
        "input": {"path": printable(results.source), "kind": results.kind} | size,
        "totals": {
            "files": dict(results.statuses),
            "unopened": results.unopened,
            "scopes": [scope for scope in Scope if scope in results.scopes],
            "planned_functions": results.planned_functions,
            **figures(results.totals),
        },
        "warnings": results.warnings,
        "gate_failures": [{"gate": each.gate, "message": each.message} for each in failures],
    } | ({"profile": results.profile} if results.profile else {})


def figures(counts: Counts) -> dict[str, Any]:
    return {
        "sites": {
            **{column: getattr(counts, column) for column in COLUMNS},
            "excluded": counts.excluded,
            "added": counts.added,
            "shared": counts.shared,
            "lazy": counts.lazy,
            "protected": counts.protected,
            "percent": _percent(counts.protected, counts.wanted),
        },
        "functions": {
            "protected": counts.protected_functions,
            "added": counts.added_functions,
            "missed": counts.missed_functions,
            "out_of_scope": counts.out_of_scope_functions,
            "left_out": counts.left_out_functions,
            "unsigned": counts.unsigned_functions,
            "percent": _percent(counts.protected_functions, counts.wanted_functions),
            "total": counts.all_functions,
            "percent_of_total": _percent(counts.protected_functions, counts.all_functions),
        },
        "size": {"original": counts.original_size, "hardened": counts.hardened_size},
    } | ({"syscalls": counts.syscalls._asdict()} if any(counts.syscalls) else {})


def file_record(result: FileResult) -> dict[str, Any]:
    """One file, without its functions and sites."""
    record: dict[str, Any] = {"path": printable(result.path), "status": result.status}
    if result.container:
        record |= {"container": printable(result.container), "package": printable(result.package)}
    if result.links:
        record["links"] = [printable(link) for link in result.links]
    if result.rule:
        record["rule"] = result.rule
    if result.unopened:
        record["unopened"] = True
    record["findings"] = [each._asdict() for each in findings(result)]
    if result.counts is None or result.hardening is None:
        return record | {"reason": result.reason}
    return record | {
        "already_hardened": result.already_hardened,
        **asdict(result.hardening),
        "opens_mailbox": result.hardening.opens_mailbox,
        **figures(result.counts),
        "warnings": [{"code": code, "message": WARNINGS[code]} for code in result.warnings],
        "skipped": [
            {
                "reason": label(each.reason),
                "message": each.reason.text,
                "count": each.words,
                "counted_as": each.counted_as,
            }
            for each in result.skipped
        ],
    }


def _percent(part: int, whole: int) -> float | None:
    return part * 10**6 // whole / 10**4 if whole else None


def _file_with_detail(result: FileResult) -> str:
    head, coverage = dumps(file_record(result)), result.coverage
    if coverage is None:
        return head
    skipped, functions = "".join(array(_skipped(coverage))), "".join(array(_functions(coverage)))
    if coverage.syscalls is not None:
        functions += ',\n"syscall_sites":' + "".join(array(_syscalls(coverage)))
    return f'{head[:-1]},\n"skipped_sites":{skipped},\n"by_function":{functions}}}'


def _syscalls(coverage: Coverage) -> Iterator[str]:
    for each in listed(coverage.syscalls):
        yield dumps(
            {
                "address": hex(each.address),
                "binding": label(each.binding),
                "numbers": each.numbers,
                "check": label(each.check),
                "reason": label(each.why),
                "function": function_symbol(coverage, each.function) or None,
            }
        )


def _skipped(coverage: Coverage) -> Iterator[str]:
    sites = coverage.sites[coverage.sites["form"] == Form.SKIPPED]
    for address, kind, reason, owner in sites[["address", "kind", "reason", "function"]].tolist():
        yield dumps(
            {
                "address": hex(address),
                "kind": label(Kind(kind)),
                "reason": label(Reason(reason)),
                "function": function_symbol(coverage, owner) or None,
            }
        )


def _functions(coverage: Coverage) -> Iterator[str]:
    # There can be half a million of these, and a template is several times as quick as a dict.
    template = '{"address":"%#x","size":%d,"name":%s,"unsigned":%s,'
    template += ",".join(f'"{column}":%d' for column in COLUMNS) + "%s}"
    assert coverage.names is not None and coverage.sources is not None
    functions = coverage.functions[["address", "size", "unsigned", "left_out"]].tolist()
    added = functions_with_added_signing(coverage).tolist()
    for index, row in enumerate(function_table(coverage).tolist()):
        address, size, unsigned, left_out = functions[index]
        known = coverage.names[index] or coverage.sources[index]
        name = _name_fields(coverage, index) if known else "null"
        last = ',"added":true' * added[index] + ',"left_out":true' * left_out
        yield template % (address, size, name, "true" if unsigned else "false", *row, last)


def _name_fields(coverage: Coverage, index: int) -> str:
    """The value of "name", then whichever other fields about the name have something to tell."""
    assert coverage.names is not None and coverage.aliases is not None
    symbol, name = function_symbol(coverage, index), readable(coverage.names[index])
    text = dumps(symbol or None)
    if name != symbol:
        text += ',"demangled":' + dumps(name)
    if aliases := coverage.aliases[index]:
        text += ',"aliases":[' + ",".join(dumps(printable(each)) for each in aliases) + "]"
    if source := function_source(coverage, index):
        text += ',"source":' + dumps(source)
    return text
