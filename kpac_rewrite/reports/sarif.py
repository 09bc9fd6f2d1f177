"""The report as SARIF 2.1.0, for code-scanning services, within the limits of GitHub's.

Each file is an artifact with its figures. Results are only what someone may have to act on, the
most urgent first, so that those beyond a limit are the least urgent.
"""

from __future__ import annotations

import hashlib
import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from heapq import nsmallest
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from .. import __version__
from ..coverage import EXPECTED, Coverage, Notice, Reason
from ..names import printable
from ..results import (
    MISSED,
    MOSTLY_UNSIGNED,
    FileResult,
    Results,
    Status,
    columns,
    function_name,
    function_source,
    function_symbol,
    label,
    plural,
)
from .findings import UNSIGNED, Finding, Level, findings, urgency
from .jsonfile import array, dumps, file_record, overview
from .text import plan

if TYPE_CHECKING:
    from .gate import Failure

MAX_RESULTS = 5_000
"""GitHub refuses a run of over 25,000 results, and shows this many."""
MAX_PACKED = 4_500_000
"""Bytes after gzip, for the results and again for the artifacts. GitHub takes 10 MB in all."""
MAX_LISTED = 100
"""More functions than this that a file misses for one reason make one result. Also of addresses."""

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LEVELS = ("error", "warning", "note")
_IN_MESSAGE = "each result's message ends with the remedy for its cause"
# GitHub requires a region, though a binary has no lines.
_START = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 1}


class _Rule(NamedTuple):
    level: str
    summary: str
    remedy: str


_RULES = {
    "missed-site": _Rule(
        "warning", "a function's return address could not be protected", _IN_MESSAGE
    ),
    "unsigned-functions": _Rule("note", *UNSIGNED),
    "out-of-scope": _Rule("note", "sites were left out by the scope or by name", EXPECTED),
    "policy": _Rule("note", "a rule of the policy gave the file its options", EXPECTED),
    "left-alone": _Rule("note", "a rule left the file as it was", _IN_MESSAGE),
    "unopened": _Rule("warning", "a container that may hold programs was not opened", _IN_MESSAGE),
    "failed": _Rule("error", "the file could not be hardened", _IN_MESSAGE),
    "gate": _Rule(
        "error",
        "protection is below the floor or the baseline",
        "mend what the other results name, or accept the change with a new floor or baseline",
    ),
    "planned": _Rule(
        "note",
        "the report is a plan, and its files are not hardened yet",
        "run kpac-rewrite IN -o OUT",
    ),
    "mostly-unsigned": _Rule("warning", *MOSTLY_UNSIGNED),
    **{
        label(each).replace("_", "-"): _Rule(
            "note" if each.remedy == EXPECTED else "warning", each.cause, each.remedy
        )
        for each in Notice
    },
}
_RULE_OF = {
    "unsigned": "unsigned-functions",
    "excluded": "out-of-scope",
    "left_out": "out-of-scope",
    **{
        label(reason): "missed-site"
        for reason in set(Reason) - {Reason.OUT_OF_SCOPE, Reason.EXCLUDED}
    },
}


class _Alert(NamedTuple):
    """A result that has no fingerprint yet."""

    rank: tuple[float, ...]
    identity: tuple[str, ...]
    """What stays the same from build to build: no address, figure or version."""
    result: dict[str, Any]


def render(results: Results, failures: Sequence[Failure]) -> Iterator[str]:
    total = 0

    def counted() -> Iterator[_Alert]:
        nonlocal total
        for alert in _alerts(results, failures):
            total += 1
            yield alert

    alerts = nsmallest(MAX_RESULTS, counted(), key=lambda alert: alert.rank)
    kept = list(_within_size(_fingerprinted(alerts)))
    notes = [*results.warnings]
    if len(kept) < total:
        notes.append(
            f"the {total - len(kept):,} least urgent of {total:,} results are left out, to stay "
            "within GitHub's limits; the JSON report has them all"
        )
    rules = [_described(name, rule) for name, rule in _RULES.items()]
    run = {
        "tool": {"driver": {"name": "kpac-rewrite", "version": __version__, "rules": rules}},
        "invocations": [
            {
                "executionSuccessful": not results.statuses[Status.FAILED],
                "toolExecutionNotifications": [{"message": _message(text)} for text in notes],
            }
        ],
        "properties": overview(results, ())["totals"],
    }
    yield f'{{"$schema":{dumps(_SCHEMA)},"version":"2.1.0","runs":[{dumps(run)[:-1]},\n"artifacts":'
    yield from array(_within_size(_artifacts(results.brief())))
    yield ',\n"results":'
    yield from array(kept)
    yield "}]}\n"


def _described(name: str, rule: _Rule) -> dict[str, Any]:
    summary = rule.summary[0].upper() + rule.summary[1:]
    return {
        "id": name,
        "shortDescription": {"text": summary},
        "fullDescription": {"text": f"{summary}; {rule.remedy}."},
        "help": {"text": f"Remedy: {rule.remedy}."},
        "defaultConfiguration": {"level": rule.level},
        "properties": {"tags": ["security"]},
    }


def _within_size(items: Iterable[dict[str, Any]]) -> Iterator[str]:
    packer, size = zlib.compressobj(1), 0
    for text in map(dumps, items):
        size += len(packer.compress(text.encode()))
        if size > MAX_PACKED:
            return
        yield text


def _fingerprinted(alerts: list[_Alert]) -> Iterator[dict[str, Any]]:
    """GitHub reads no key but this one. Alerts that share an identity are numbered."""
    seen: Counter[str] = Counter()
    for _, identity, result in alerts:
        digest = hashlib.sha256(dumps([result["ruleId"], *identity]).encode()).hexdigest()[:16]
        seen[digest] += 1
        yield result | {
            "partialFingerprints": {"primaryLocationLineHash": f"{digest}:{seen[digest]}"}
        }


def _uri(path: str) -> str:
    return ("file://" if os.path.isabs(path) else "") + quote(os.fsencode(os.path.normpath(path)))


def _place(results: Results, file: FileResult) -> tuple[str, str]:
    """The URI of the file on disk, and the member's name if that file is a package or archive."""
    outer, *inner = *file.containers, file.path
    if results.kind == "directory":
        return _uri(os.path.join(results.source, outer)), "!".join(inner)
    return _uri(results.source), "" if results.kind == "elf" else "!".join((outer, *inner))


def _artifacts(results: Results) -> Iterator[dict[str, Any]]:
    parents: dict[str, int] = {}
    count = 0
    for file in results:
        uri, member = _place(results, file)
        artifact: dict[str, Any] = {"location": {"uri": uri}}
        if member:
            if uri not in parents:
                parents[uri] = count
                count += 1
                yield artifact
            nested = {"uri": quote("/" + member, errors="surrogateescape")}
            artifact = {"location": nested, "parentIndex": parents[uri]}
        # Artifacts must differ, and an archive may hold the same file twice.
        yield artifact | {"properties": file_record(file) | {"index": count}}
        count += 1


def _message(text: str) -> dict[str, str]:
    """In SARIF text, braces make placeholders and brackets make links."""
    return {"text": re.sub(r"[\[\]]", r"\\\g<0>", text).replace("{", "{{").replace("}", "}}")}


def _result(rule: str, text: str, uri: str, member: str = "") -> dict[str, Any]:
    location: dict[str, Any] = {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": _START}
    }
    if member:
        location["logicalLocations"] = [{"name": printable(member), "kind": "module"}]
    level = _RULES[rule].level
    return {"ruleId": rule, "level": level, "message": _message(text), "locations": [location]}


def _alerts(results: Results, failures: Sequence[Failure]) -> Iterator[_Alert]:
    source = _uri(results.source)
    for failure in failures:
        gist = re.sub(r"\d[\d,.]*", "#", failure.message.replace("would be", "are"))
        yield _Alert((0,), (failure.gate, gist), _result("gate", failure.message, source))
    if results.is_plan:
        yield _Alert((0,), (), _result("planned", f"This is a plan: {plan(results)}", source))
    for file in results:
        place, rank = _place(results, file), urgency(file)
        name = "" if results.kind == "elf" else re.sub(r"(?<=\.so)(\.\d+)+$", "", file.path)
        for finding in findings(file):
            for subject, result in _about(file, finding, place):
                identity = file.package or file.container, name, finding.code, subject
                if finding.level == Level.EXPECTED:
                    result["level"] = "note"
                # A word on each file comes before the single functions of any.
                order = _LEVELS.index(result["level"]), bool(subject), *rank
                yield _Alert(order, tuple(map(printable, identity)), result)


def _about(
    file: FileResult, finding: Finding, place: tuple[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The results for one finding, each with the function that it names, if it names one."""
    rule = _RULE_OF.get(finding.code, finding.code.replace("_", "-"))
    rule = "left-alone" if rule.startswith("left-alone") else rule
    if rule == "missed-site" and finding.functions <= MAX_LISTED and file.coverage is not None:
        yield from _missed(file, file.coverage, finding, place)
    elif rule in _RULES:  # Words that are in no count get no result.
        yield "", _result(rule, f"{file.name}: {finding.text}; {finding.remedy}", *place)


def _missed(
    file: FileResult, coverage: Coverage, finding: Finding, place: tuple[str, str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    sites, reason = coverage.sites, Reason[finding.code.upper()]
    sites = sites[(columns(coverage) == MISSED) & (sites["reason"] == reason)]
    by_owner: defaultdict[int, list[int]] = defaultdict(list)
    for address, owner in sites[["address", "function"]].tolist():
        by_owner[owner].append(address)
    for owner, addresses in by_owner.items():
        name, source = function_name(coverage, owner), function_source(coverage, owner)
        where = f"in {name}" if name else f"from {addresses[0]:#x}"
        where += f" at {source}" if source else ""
        text = f"{plural(len(addresses), 'site')} {where}: {finding.cause}; {finding.remedy}"
        result = _result("missed-site", f"{file.name}: {text}", *place)
        [location] = result["locations"]
        address = {"absoluteAddress": addresses[0], "kind": "instruction"}
        location["physicalLocation"]["address"] = address
        if name:
            symbol = function_symbol(coverage, owner)
            logical = {"name": name, "kind": "function"}
            logical |= {"decoratedName": symbol} if symbol != name else {}
            location.setdefault("logicalLocations", []).append(logical)
        listed = [hex(each) for each in addresses[:MAX_LISTED]]
        yield name or "?", result | {"properties": {"reason": finding.code, "sites": listed}}
