"""Real C code, to hold the scopes against GCC's stack protector.

Each library is compiled with a canary option, to learn which functions GCC guards, and once
without canaries. The rewriter's scopes judge only the second build. The plugin's get a third.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import kpac_rewrite
from kpac_rewrite.coverage import Form, Kind
from kpac_rewrite.options import Options, Scope
from kpac_rewrite.vm.host import CROSS_GCC, cache_dir, digest, make_once
from kpac_rewrite.vm.patch import DEFAULT_LINUX
from kpac_rewrite.vm.tree import debian_source, unpacked
from tests.support.debian import package_files
from tests.support.frontends import with_plugin
from tests.support.tools import cross_compile, run_tool

_STB = ("image", "image_write", "rect_pack", "truetype", "ds", "sprintf", "dxt", "c_lexer")

# Debian packages that ship a whole library as source: (package, include directory, C text).
_PACKAGED = {
    "duktape": ("duktape-dev", "usr/share/duktape", '#include "duktape.c"\n'),
    "miniaudio": (
        "libminiaudio-dev",
        "usr/include",
        '#define MINIAUDIO_IMPLEMENTATION\n#include "miniaudio.h"\n',
    ),
    "stb": (
        "libstb-dev",
        "usr/include/stb",
        "".join(f'#define STB_{n.upper()}_IMPLEMENTATION\n#include "stb_{n}.h"\n' for n in _STB),
    ),
}

# User-space programs in the Linux source that build without generated files or other libraries.
_LINUX_TOOLS = (
    "scripts/kconfig/{conf,expr,menu,preprocess,symbol,util}.c",
    "scripts/dtc/{checks,data,dtc,flattree,fstree,livetree,srcpos,treesource,util}.c",
    "scripts/dtc/libfdt/*.c",
    "scripts/{kallsyms,recordmcount,unifdef}.c",
    "tools/lib/{perf,subcmd}/*.c",
    "tools/mm/*.c",
)
_LINUX_INCLUDES = (
    "scripts/include scripts/dtc/libfdt tools/include tools/lib tools/lib/perf/include"
)

LIBRARIES = (*_PACKAGED, "linux")

CANARY_OPTIONS = {Scope.STRONG: "-fstack-protector-strong", Scope.CHAR: "-fstack-protector"}


@dataclass
class Comparison:
    """Sets of functions, each a name and the number of its translation unit."""

    signed: set
    kept: set
    canaries: set

    @property
    def guarded(self):
        """A function that never saves its return address has nothing to keep."""
        return self.canaries & self.signed


def _units(library):
    """The text and the flags of each translation unit."""
    if library in _PACKAGED:
        package, include, text = _PACKAGED[library]
        return [(text, (f"-I{package_files(package) / include}",))]
    tree = unpacked(debian_source(DEFAULT_LINUX))
    flags = ("-D_GNU_SOURCE", "-DNO_YAML", *(f"-I{tree / i}" for i in _LINUX_INCLUDES.split()))
    names = run_tool("bash", "-c", "echo " + " ".join(_LINUX_TOOLS), cwd=tree).split()
    return [(f'#include "{tree / name}"\n', flags) for name in names]


def _build(library, unit, suffix, *flags):
    text, own_flags = unit
    flags = ("-w", "-fPIC", *own_flags, *flags)

    def compile_to(target):
        source = Path(f"{target}.c")
        source.write_text(text)
        cross_compile(source, target, *flags)
        source.unlink()

    key = digest(text, run_tool(CROSS_GCC, "--version"), *flags)
    return make_once(cache_dir("scopes") / f"{library}-{key}{suffix}", compile_to)


def _with_canaries(assembly):
    bodies = re.findall(r"^\t\.type\t(\S+), %function\n(.*?)^\t\.size\t\1,", assembly, re.M | re.S)
    return {name for name, body in bodies if "__stack_chk_guard" in body}


def _signers(binary, scope=Scope.ALL):
    """{name: whether the rewriter keeps it}"""
    coverage = kpac_rewrite.inspect(binary.read_bytes(), Options(scope=scope), detail=True)
    sites = coverage.sites[coverage.sites["kind"] == Kind.SIGN]
    return {coverage.names[s["function"]].decode(): s["form"] != Form.SKIPPED for s in sites}


def compare(library, scope, level="2", by_plugin=False):
    found = Comparison(set(), set(), set())
    for number, unit in enumerate(_units(library)):
        flags = (f"-O{level}", "-g", "-shared", "-fno-stack-protector")
        signers = _signers(_build(library, unit, ".so", *flags), Scope.ALL if by_plugin else scope)
        kept = [name for name, is_kept in signers.items() if is_kept]
        if by_plugin:
            kept = _signers(_build(library, unit, ".so", *flags, *with_plugin(scope=scope)))
        found.signed |= {(name, number) for name in signers}
        found.kept |= {(name, number) for name in kept}
        if option := CANARY_OPTIONS.get(scope):
            assembly = _build(library, unit, ".s", f"-O{level}", "-S", option).read_text()
            found.canaries |= {(name, number) for name in _with_canaries(assembly)}
    return found
