"""Harden hundreds of Debian's packages, and compare what they do before and after.

Exits 1 if a case differs or `verify` or `restore` fails, or if too little worked to mean much.
"""

import argparse
import fnmatch
import sys

from kpac_rewrite.vm.host import cache_dir, locked
from tests.support import debian
from tests.wide import runs, table, trees
from tests.wide.cases import SUITES, read_list, with_installed_tests
from tests.wide.verdicts import Verdict, works

MIN_PACKAGES = 300


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.wide", description=__doc__)
    add = parser.add_argument
    add("globs", nargs="*", metavar="GLOB", help="run these cases or groups only, without verify")
    add("--suite", choices=SUITES, default=debian.SUITE, help="the release of Debian")
    for flag in ("--race-free", "--bind-syscalls"):
        add(flag, dest="flags", action="append_const", const=flag, help=f"harden with {flag}")
    add("--again", action="store_true", help="run the cases even if their outcomes are saved")
    add("--originals", action="store_true", help="harden nothing; show the originals that fail")
    return parser.parse_args()


def choose(cases, globs):
    def matching(glob):
        found = {case for case in cases if fnmatch.filter([case.name, case.group], glob)}
        return found or sys.exit(f"no case or group matches {glob}")

    chosen = set().union(*map(matching, globs or ["*"]))
    return [case for case in cases if case in chosen]


def step(text):
    print(text, file=sys.stderr)


def show(lines):
    print(*lines, "", sep="\n")


def shortfalls(rows, matched):
    """Ways in which a whole run without a difference would still prove too little."""
    if len(matched) < MIN_PACKAGES:
        yield f"fewer than {MIN_PACKAGES} packages that hold programs were the same"
    for row in rows:
        if row.case.group == "runtimes" and row.verdict is not Verdict.SAME:
            yield f"the runtime {row.case.name} was not shown to be the same"


def main(arguments):
    suite, whole = arguments.suite, not arguments.globs
    listed = read_list(suite)
    packages = sorted({package for case in listed for package in case.packages})
    step(f"Unpacking {len(packages)} packages with their libraries, and building runtimes/")
    before = trees.original(suite, packages)
    contents = debian.package_contents(packages, suite)
    cases = list(with_installed_tests(suite, listed, before.root, contents))
    cases = choose(cases, arguments.globs)

    step(f"Running the originals in {before.root}")
    originals = runs.outcomes(suite, before, cases, again=arguments.again)
    working = [case for case in cases if works(case, originals[case])]
    if arguments.originals:
        for case in (case for case in cases if case not in working):
            show(table.detail_lines(table.Row(case, originals[case], None, 0)))
        print(f"{len(working)} of {len(cases)} originals work")
        return 0

    step("Hardening")
    after = trees.hardened(suite, before, sorted(arguments.flags or ()))
    step(f"Running the hardened programs in {after.root}")
    results = runs.outcomes(suite, after, working, slowdown=runs.SLOWDOWN, again=arguments.again)

    def own_sites(case):
        return sum(trees.protected_sites(after, name, contents[name]) for name in case.packages)

    rows = [table.Row(case, originals[case], results.get(case), own_sites(case)) for case in cases]
    different = [row for row in rows if row.verdict is Verdict.DIFFERENT]
    matched = [
        p for p in table.matching_packages(rows) if trees.holds_programs(before, contents[p])
    ]
    show(table.case_lines(rows))
    for row in different:
        show(table.detail_lines(row))
    show(table.total_lines(rows))
    print(f"{len(matched)} packages that hold programs are the same.")

    failures = [f"{len(different)} of the cases differ"] if different else []
    if whole:
        print(trees.hardening_summary(after))
        step("Verifying")
        passed, output = trees.verify(suite, before, after)
        print(output)
        failures += [*shortfalls(rows, matched), *([] if passed else ["verify failed"])]
        step("Restoring")
        failures += [f"{name} is not restored" for name in trees.not_restored(suite, before, after)]
    for failure in failures:
        print(f"FAILED: {failure}")
    return 1 if failures else 0


if __name__ == "__main__":
    options = parse_arguments()
    with locked(cache_dir("wide", options.suite), lambda: step("Waiting for another run")):
        sys.exit(main(options))
