"""Run the scripts in work/, whose output depends on nothing but the programs they use."""

import functools
from pathlib import Path

from kpac_rewrite.vm.host import cache_dir
from tests.support import debian
from tests.support.guest import run_batch

SCRIPTS = Path(__file__).with_name("work")
QUICK = ("bash", "coreutils", "perl", "sqlite3", "lua", "jq", "xz", "zstd", "memcached")
LONG = ("openssl", "git", "ripgrep", "gdb", "nginx", "cpython")
WORKLOADS = (*QUICK, *LONG)


def run_work(root, names, *, path=None, env=None, shares=(), **machine):
    """Run each script in an empty directory. Programs in the directory `path`/NAME come first."""
    bytecode = cache_dir("pycache")  # The tree has none, and compiling it is slow in the guest.
    env = {"PYTHONPYCACHEPREFIX": str(bytecode), **(env or {})}
    launch = 'mkdir /tmp/work-{0} && cd /tmp/work-{0} && exec bash -eu -o pipefail "$0"'
    if path:
        launch = f"PATH={path}/{{0}}:$PATH; {launch}"
    commands = {name: ["sh", "-c", launch.format(name), SCRIPTS / f"{name}.sh"] for name in names}
    shares = [SCRIPTS, bytecode, *([path] if path else []), *shares]
    return run_batch(commands, root=root, shares=shares, env=env, timeout=3600, **machine)


@functools.cache
def original_results(names, suite=debian.SUITE):
    return run_work(debian.system_root(suite), names, service_cores=0)


def assert_same(hardened, original, checks):
    """The original did its work, and the hardened run did the same while making requests."""
    assert original.status == 0 and original.stdout, original
    assert (hardened.status, hardened.text) == (0, original.text), hardened
    assert hardened.stats["auth_failures"] == 0
    assert hardened.site_requests(checks) > 0
    assert original.stats["svc_ops"] == 0
