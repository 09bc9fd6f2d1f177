"""Which functions the plugin has GCC sign."""

import re

import pytest

from kpac_rewrite.options import Scope
from kpac_rewrite.vm.host import CROSS_GCC
from tests.cli.helpers import kpac
from tests.plugin.helpers import CHOSEN, HEADERS, KINDS, SHARED, chosen, gcc
from tests.support.canaries import LIBRARIES, compare
from tests.support.cases import mostly_full
from tests.support.tools import cross_compile, run_tool

SCOPES = ("nil", "char", "array", "strong", "all")
NAMES = set(re.findall(r"(?m)^\w+ (\w+)\(.*\) \{", KINDS.read_text()))
WAYS = {
    "c": (),
    "c++": ("-x", "c++"),
    "unoptimised": ("-O0",),
    "lto": ("-flto",),
    "c++ lto": ("-x", "c++", "-flto", "-Os"),
    "bti": ("-mbranch-protection=bti",),
    "standard": ("-mbranch-protection=standard",),
}


def within(scope):
    return {n for n in NAMES if SCOPES.index(n.partition("_")[0]) <= SCOPES.index(scope)}


def source_file(directory, text, name="unit.c"):
    (directory / name).write_text(text)
    return directory / name


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("scope", SCOPES)
def test_each_scope_signs_its_functions_and_marks_the_rest(tmp_path, scope, way):
    library = gcc(KINDS, tmp_path / "lib.so", *SHARED, *WAYS[way], scope=scope)
    assert len(NAMES) == 13
    assert chosen(library) == (within(scope), NAMES - within(scope))


@pytest.mark.parametrize(("scope", "protection"), [("all", "pac-ret"), ("nil", "none")])
def test_the_code_is_what_gcc_makes_without_it(tmp_path, scope, protection):
    ours = gcc(KINDS, tmp_path / "ours.s", "-S", scope=scope).read_text()
    plain = cross_compile(KINDS, tmp_path / "plain.s", "-S", f"-mbranch-protection={protection}")

    def instructions(text):
        return re.findall(r"(?m)^\t(?!brk\t#0x9a0)[a-z].*", text)

    assert instructions(ours) == instructions(plain.read_text()) != []


@pytest.mark.parametrize("library", mostly_full(LIBRARIES, "stb"))
@pytest.mark.parametrize("scope", [Scope.STRONG, Scope.CHAR])
def test_it_keeps_every_function_that_the_stack_protector_guards(library, scope):
    found = compare(library, scope, by_plugin=True)
    assert len(found.guarded) > 10
    assert found.guarded - found.kept == set()
    assert len(found.kept) < 1.5 * len(found.guarded)


@pytest.mark.parametrize("flags", [(), ("-flto",)])
@pytest.mark.parametrize("scope", SCOPES)
def test_the_attribute_overrides_both_ways(tmp_path, scope, flags):
    signed, left_out = chosen(gcc(CHOSEN, tmp_path / "chosen", *flags, scope=scope))
    assert "forced_in" in signed and "forced_out" in left_out
    assert ("buffer" in signed, "plain" in signed) == (scope != "nil", scope == "all")


def test_the_attribute_holds_for_templates_and_members(tmp_path):
    text = """
        void use(void *);
        template <int N> [[gnu::pac_scope("char")]] void f() { char t[N]; use(t); }
        template void f<4>();
        template void f<40>();
        struct S { __attribute__((pac_scope("all"))) S(); void g(); };
        S::S() { use(this); use(this); }
        void S::g() { use(this); use(this); }
    """
    library = gcc(source_file(tmp_path, text, "unit.cc"), tmp_path / "lib.so", *SHARED, scope="nil")
    signed, left_out = chosen(library)
    assert {name.replace("C2", "C1") for name in signed} == {"_Z1fILi40EEvv", "_ZN1SC1Ev"}
    assert left_out == {"_Z1fILi4EEvv", "_ZN1S1gEv"}


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("protection", ["none", "pac-ret", "standard"])
def test_the_header_gives_nil_and_all_without_the_plugin(tmp_path, compiler, protection):
    kpac("build", "header", "-o", tmp_path / "kpac_scope.h")
    flags = (f"-I{tmp_path}", f"-mbranch-protection={protection}", "-Werror")
    signed, _ = chosen(cross_compile(CHOSEN, tmp_path / "chosen", *flags, compiler=compiler))
    assert "forced_in" in signed and "forced_out" not in signed
    assert ("buffer" in signed) == (protection != "none")


def test_the_header_is_nothing_on_another_architecture():
    flags = ("--target=x86_64-linux-gnu", "-E", "-P", "-include", "kpac_scope.h", HEADERS)
    assert run_tool("clang", *flags, "-", input="KPAC_SCOPE(all) f;").split() == ["f;"]


def test_under_lto_each_file_keeps_its_scope_and_without_the_plugin_all_sign(tmp_path):
    other = source_file(tmp_path, "int next(void);\nint other(void) { return next() + 2; }")
    objects = [
        gcc(KINDS, tmp_path / "kinds.o", "-flto", "-fPIC", "-c", scope="char"),
        gcc(other, tmp_path / "other.o", "-flto", "-fPIC", "-c", scope="all"),
    ]
    linked = gcc(objects[0], tmp_path / "with.so", "-flto", *SHARED, objects[1], scope="nil")
    assert chosen(linked)[0] == within("char") | {"other"}
    run_tool(CROSS_GCC, "-O2", "-flto", *SHARED, *objects, "-o", tmp_path / "without.so")
    assert chosen(tmp_path / "without.so") == (NAMES | {"other"}, set())


def test_branch_protection_none_is_obeyed_and_marks_nothing(tmp_path):
    program = gcc(CHOSEN, tmp_path / "chosen", "-mbranch-protection=none", scope="strong")
    assert chosen(program) == ({"forced_in"}, {"forced_out"})


@pytest.mark.parametrize(("leaf", "signs"), [(True, True), ("y", True), ("n", False)])
def test_leaf_signs_those_in_scope_that_never_save_x30(tmp_path, leaf, signs):
    text = """
        int with(int n) { volatile char t[64]; t[n] = 1; return t[0]; }
        int without(int n) { return n + 1; }
    """
    library = gcc(
        source_file(tmp_path, text), tmp_path / "lib.so", *SHARED, scope="char", leaf=leaf
    )
    assert chosen(library) == ({"with"} if signs else set(), set())


def test_a_cold_part_is_marked_too(tmp_path):
    text = """
        __attribute__((cold)) void rare(void);
        int f(int n) { if (n) { rare(); rare(); return 2; } return 1; }
    """
    flags = ("-S", "-freorder-blocks-and-partition")
    assembly = gcc(source_file(tmp_path, text), tmp_path / "unit.s", *flags, scope="nil")
    assert [part.count("brk") for part in assembly.read_text().split("f.cold:")] == [1, 1]


def test_dump_adds_a_line_for_each_function_and_names_stay_text(tmp_path):
    text = """void use(void *);
        void buffer(void) { char t[9]; use(t); }
        void pointer(void) { int n; use(&n); }
        int leaf(void) { return 1; }
        __attribute__((target("branch-protection=none"))) void off(void) { char t[9]; use(t); }
    """
    source, dump = source_file(tmp_path, text, "a\tb\n.c"), tmp_path / "dump"
    for _ in range(2):
        gcc(source, tmp_path / "unit.o", "-c", scope="array", dump=dump)
    name = f"{tmp_path}/a\\x09b\\x0a.c"
    assert [line.split("\t") for line in dump.read_text().splitlines()] == 2 * [
        [f"{name}:2", "buffer", "array", "signed", "char-array"],
        [f"{name}:3", "pointer", "array", "left-out", "address-taken"],
        [f"{name}:4", "leaf", "array", "leaf", "-"],
        [f"{name}:5", "off", "array", "off", "char-array"],
    ]


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("", {"scope": "weak"}, "takes one of .nil., .char."),
        ("", {"scope": True}, "takes one of .nil., .char."),
        ("", {"leaf": "maybe"}, "takes .y. or .n."),
        ("", {"scoop": "all"}, "scoop. is not known"),
        ("void f(void) {}", {"dump": "/"}, "cannot write ./.: Is a directory"),
        ('__attribute__((pac_scope("weak"))) void f(void);', {}, "takes one of"),
        ("__attribute__((pac_scope(1))) void f(void);", {}, "as a string"),
        ('__attribute__((pac_scope("all"))) int n;', {}, "applies only to functions"),
        ('__attribute__((pac_scope("all"), pac_scope("nil"))) void f(void);', {}, "differs"),
    ],
)
def test_a_mistake_stops_the_compiler(tmp_path, text, options, said):
    with pytest.raises(RuntimeError, match=said):
        gcc(source_file(tmp_path, text), tmp_path / "unit.o", "-c", **options)
