"""`make demo` tells its story. The script itself stops at any status that it does not expect."""

import os
import re
import sys

import pytest

from kpac_rewrite.vm.host import CROSS_GCC
from kpac_rewrite.vm.qemu import QEMU
from tests.support.tools import REPOSITORY, require, run_tool

pytestmark = pytest.mark.guest


def test_the_demo(monkeypatch):
    require(QEMU, CROSS_GCC)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    output = run_tool(REPOSITORY / "examples/demo/run", timeout=3600)
    assert output.count("HIJACKED") == output.count("[exit status 132]") == 2
    assert '"auth_failures": 1' in output
    assert "found 46 primes" in output
    # How many of bash's requests the service core takes depends on how often the host runs it.
    answered, trapped = (
        re.findall(rf'"{name}_ops": (\d+)', output)[-1] for name in ("rcsc", "svc")
    )
    assert int(answered) + int(trapped) > 10_000
