"""The parts that trace whole workloads: what they count, and the run time that this adds."""

from dataclasses import replace
from functools import partial

from bench import attribution, chart, trees
from bench.measure import measure
from bench.tables import show_columns
from bench.workloads import BOOT, INTERPRETERS, OTHERS, means
from kpac_rewrite.cycles import model
from kpac_rewrite.cycles.tracer import instructions
from kpac_rewrite.options import Scope
from tests.support import debian
from tests.support.release import SECOND
from tests.support.tools import REPOSITORY

CHART = REPOSITORY / "build/bench/overhead.svg"
RELEASE = SECOND[:7]


def programs(setup):
    pairs = measure(setup)
    _show_counts(pairs)
    times = _show_times("Added run time in cached mode", pairs)
    if setup.flags:  # The other modes' figures take every site to be protected.
        return
    columns = {
        f"{machine}, {mode}": _with_means(partial(_by_round_trips, price), pairs)
        for machine, prices in model.PAPER.items()
        for mode, price in (("svc", prices.trap), ("rcsc", prices.mailbox))
    }
    show_columns("Added run time in the other modes (by counts)", "Workload", columns, ",.0%")
    CHART.parent.mkdir(parents=True, exist_ok=True)
    CHART.write_text(chart.draw(times))
    print(f"\nThe chart is in {CHART}")


def release(setup):
    """The last release signs at every site, so it makes as many requests as the original runs."""
    old, new = measure(replace(setup, release=True)), measure(setup)
    columns = {}
    for name, overhead in _CACHED.items():
        before, after = _with_means(overhead, old), _with_means(overhead, new)
        columns[f"{name}: {RELEASE}"] = before
        columns[f"{name}: share"] = {row: after[row] / before[row] for row in before}
    title = f"Run time that {RELEASE} adds, and what is added now as a share of that (modelled)"
    show_columns(title, "Workload", columns, ".1%")


def others(setup):
    pairs = measure(replace(setup, workloads=OTHERS))
    _show_counts(pairs, with_sites=False)
    _show_times("Added run time with --add-signing", pairs)


def boot(setup):
    pairs = measure(replace(setup, workloads=BOOT))
    _show_counts(pairs)
    _show_times("Added run time of a boot", pairs)


def strong(setup):
    _show_times("Added run time with --scope strong", measure(setup.with_flags("--scope=strong")))


def scopes(setup):
    """perl and libc both have debug information in Debian's main archive."""
    debug = (debian.package_files(name) / "usr/lib/debug" for name in ("perl-debug", "libc6-dbg"))
    setup = setup.with_flags(*(f"--debug-dir={directory}" for directory in debug))
    setup = replace(setup, workloads={"perl": INTERPRETERS["perl"]._replace(tree=trees.perl_tree)})
    pairs = {scope: measure(setup.with_flags(f"--scope={scope}"))["perl"] for scope in Scope}
    columns = {"Requests": _each(lambda pair: attribution.requests(pair.hardened), pairs)}
    columns |= {name: _each(overhead, pairs) for name, overhead in _CACHED.items()}
    specs = [",", *[".1%"] * len(_CACHED)]
    show_columns(
        "perl by scope: requests (counted), added time (modelled)", "Scope", columns, specs
    )


def _by_round_trips(price, pair):
    """The other modes need no run: every site that the original runs is a request."""
    return attribution.sites_run(pair.original) * price / instructions(pair.original.blocks)


def _of_pair(overhead, pair):
    return overhead(pair.original.blocks, pair.hardened.blocks)


_CACHED = {name: partial(_of_pair, overhead) for name, overhead in model.MODELS.items()}


def _show_counts(pairs, with_sites=True):
    sites = _each(lambda pair: attribution.sites_run(pair.original), pairs) if with_sites else {}
    requests = _each(lambda pair: attribution.requests(pair.hardened), pairs)
    if sites.keys() >= INTERPRETERS.keys():
        for column in (sites, requests):
            column["the interpreters"] = sum(column[name] for name in INTERPRETERS)
    columns = {
        "Original": _each(lambda pair: instructions(pair.original.blocks) / 1e6, pairs),
        "Hardened": _each(lambda pair: instructions(pair.hardened.blocks) / 1e6, pairs),
        "Sites run": sites,
        "Requests": requests,
        "Spared": {name: 1 - requests[name] / count for name, count in sites.items()},
        "Logged": _each(lambda pair: pair.hardened.counters["log_entries"], pairs),
        "Traps": _each(lambda pair: pair.hardened.counters["svc_ops"], pairs),
    }
    title = "Millions of instructions, kernel included, and requests (counted)"
    show_columns(title, "Workload", columns, [",.1f", ",.1f", ",", ",", ".1%", ",", ","])


def _show_times(title, pairs):
    columns = {name: _with_means(overhead, pairs) for name, overhead in _CACHED.items()}
    show_columns(f"{title} (modelled)", "Workload", columns, ".1%")
    return columns


def _each(figure, pairs):
    return {name: figure(pair) for name, pair in pairs.items()}


def _with_means(overhead, pairs):
    column = _each(overhead, pairs)
    return column | means(column)
