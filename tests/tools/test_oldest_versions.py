"""The oldest version of each dependency that pyproject.toml allows does work."""

import re
import sys
import sysconfig
import tomllib

import pytest

from tests.support.tools import REPOSITORY, run_tool

# Between them, these use every dependency.
TESTS = [
    "tests/cli/test_single_file.py",
    "tests/cli/test_usage.py",
    "tests/containers/test_archives.py",
    "tests/containers/test_cluster.py",
    "tests/scope",
    "tests/verify/test_damage.py",
]


def requirements():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    return project["dependencies"] + project["optional-dependencies"]["dask"]


def test_every_dependency_has_a_lower_bound():
    assert [line for line in requirements() if not re.match(r"[\w.-]+>=\d", line)] == []


@pytest.mark.full
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="the oldest wheels are for Python 3.11")
def test_the_lower_bounds_work(tmp_path):
    python = tmp_path / "bin/python"
    run_tool(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    oldest = [line.replace(">=", "==", 1) for line in requirements()]
    pip = (sys.executable, "-m", "pip", "--python", python)
    run_tool(*pip, "install", "--no-compile", "--editable", REPOSITORY, *oldest)
    # pytest and the other tools of the tests come from this environment, which is searched last.
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "tools.pth").write_text(sysconfig.get_path("purelib"))
    where = run_tool(python, "-c", "import lief; print(lief.__file__)")
    assert where.startswith(str(packages))
    selection = ("-m", "not guest and not full and not pacpl", f"--basetemp={tmp_path}/scratch")
    run_tool(python, "-m", "pytest", "-q", *selection, *TESTS, cwd=REPOSITORY)
