"""The cases of the wide test, read from a suite's list. The lists describe their format."""

import configparser
import re
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).parent
DATA = HERE / "data"
RUNTIMES = HERE / "runtimes"
SUITES = sorted(path.stem for path in HERE.glob("*.txt"))

GROUPS = ("runtimes", "installed tests", "programs")
INSTALLED_TESTS = "usr/share/installed-tests/"


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    packages: tuple[str, ...]
    """The one under test, then others that the command needs."""
    command: str
    cpu_seconds: int = 30
    """For each process of the original, by the guest's clock: billions of instructions."""

    @property
    def package(self):
        return self.packages[0]


def read_list(suite):
    """A case for each line. Those that stand for a package's installed tests have no command."""
    return [_case(group, line) for group in GROUPS for line in _section(suite, group)]


def exclusions(suite):
    """The flags that leave out the files which the tool is known to refuse."""
    return [f"--exclude={path}" for path in _section(suite, "refused")]


def hardening_flags(suite):
    return _section(suite, "flags")


def with_installed_tests(suite, cases, root, contents):
    """Replace each case that has no command by the tests that its package installs.

    A few of those take minutes in an emulator. The short limit ends their originals early.
    Those in Python start dozens of interpreters, each within the limit, and are left out.
    """
    additions = dict(line.split(maxsplit=1) for line in _section(suite, "additions"))
    for case in cases:
        if case.command:
            yield case
            continue
        for path in sorted(contents[case.package]):
            if path.startswith(INSTALLED_TESTS) and re.search(r"(?<!\.py)\.test$", path):
                description = configparser.ConfigParser(interpolation=None)
                description.read(root / path)
                name = f"{case.package}/{Path(path).stem}"
                command = f"{description['Test']['Exec']} {additions.get(name, '')}".rstrip()
                yield replace(case, name=name, command=command, cpu_seconds=1)


def _section(suite, name):
    """A list may take another's lines, and change them."""
    lines = _own_section(suite, name)
    for base in _own_section(suite, "from"):
        text = "\n".join(_section(base, name))
        for old, new in map(str.split, _own_section(suite, "replaced")):
            text = text.replace(old, new)
        absent = _own_section(suite, "absent")
        lines += [line for line in text.splitlines() if re.split("[ ,:]", line)[0] not in absent]
    return lines


def _own_section(suite, name):
    text = (HERE / f"{suite}.txt").read_text().partition(f"\n[{name}]\n")[2].partition("\n[")[0]
    return [line for line in text.splitlines() if line and not line.startswith("#")]


def _case(group, line):
    head, _, command = line.partition(" ")
    names, _, label = head.partition(":")
    packages = tuple(names.split(","))
    if not command and group == "programs":
        command = f"{packages[0]} --version"
    name = f"{packages[0]}/{label}" if label else packages[0]
    return Case(name, group, packages, command.strip())
