"""How closely the scopes follow GCC's stack protector, on real C code.

python -m bench.scope_accuracy [--optimise 2] [--misses] [--plugin]
"""

import argparse

from kpac_rewrite.options import Scope
from tests.support.canaries import CANARY_OPTIONS, LIBRARIES, compare


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimise", default="2", metavar="LEVEL", help="GCC's -O level")
    parser.add_argument("--misses", action="store_true", help="name the functions that are missed")
    parser.add_argument("--plugin", action="store_true", help="let the GCC plugin choose")
    arguments = parser.parse_args()
    columns = ("signed", "kept", "guarded", "both", "extra", "leaves")
    print(f"{'scope':8}{'library':10}" + "".join(f"{column:>9}" for column in columns))
    for scope in (Scope.STRONG, Scope.ARRAY, Scope.CHAR):
        rows, misses = {}, []
        for library in LIBRARIES:
            c = compare(library, scope, arguments.optimise, arguments.plugin)
            sets = (c.guarded, c.guarded & c.kept, c.kept - c.guarded, c.canaries - c.signed)
            rows[library] = [len(s) for s in (c.signed, c.kept, *(sets if c.canaries else ()))]
            misses += sorted(name for name, _ in c.guarded - c.kept)
        rows["total"] = total = [sum(column) for column in zip(*rows.values(), strict=True)]
        for library, row in rows.items():
            print(f"{scope:8}{library:10}" + "".join(f"{count:9}" for count in row))
        if scope in CANARY_OPTIONS:
            print(f"{scope} keeps {total[3] / total[2]:.1%} of what {CANARY_OPTIONS[scope]} guards")
        if arguments.misses and misses:
            print("missed:", *misses)


if __name__ == "__main__":
    main()
