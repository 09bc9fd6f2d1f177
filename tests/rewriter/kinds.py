"""Recipes for every ordinary kind of ELF file. Each program's output ends in "done".

A recipe takes the output's path, and any further flags for the compiler.
"""

import struct
from pathlib import Path

from tests.rewriter import helpers
from tests.rewriter.helpers import PROGRAMS
from tests.support import debian
from tests.support.tools import cross_compile

WORK, THROW = PROGRAMS / "work.c", PROGRAMS / "throw.cc"
LIBDIR = "usr/lib/aarch64-linux-gnu"


def _compiled(source, *flags, compiler=None):
    return lambda output, *more: cross_compile(source, output, *flags, *more, compiler=compiler)


def _then(recipe, change):
    return lambda output, *more: change(recipe(output, *more)).replace(output)


def _library(*flags):
    """The whole program as a shared object, which a stub beside it links."""
    return _compiled(WORK, "-shared", "-fPIC", *flags)


def _static_debian(source, *flags, compiler=None):
    """With Debian 13's libc.a, whose own code is signed."""

    def build(output, *more):
        libc = debian.package_files("libc6-dev") / LIBDIR
        return _compiled(source, *flags, f"-B{libc}", f"-L{libc}", compiler=compiler)(output, *more)

    return build


def with_musl(source, output, *flags):
    """A program or a library. A program's loader is ld-musl, beside it."""
    files = debian.package_files("musl-dev") / "usr"
    libraries = files / "lib/aarch64-linux-musl"
    static = "-static" in flags
    libc = [libraries / "libc.a"] if static else [f"-L{musl_loader().parent}", "-lc"]
    loader = [] if static else [f"-Wl,--dynamic-linker={output.parent}/ld-musl"]
    headers = ["-nostdinc", f"-I{files}/include/aarch64-linux-musl"]
    start = [libraries / "Scrt1.o"] * ("-shared" not in flags)
    sources = [*start, libraries / "crti.o", source, libraries / "crtn.o"]
    options = [*headers, "-nostdlib", *libc, "-lgcc", *loader, *flags]
    return cross_compile(sources, output, *options, compiler="clang")


def _musl(*flags):
    return lambda output, *more: with_musl(WORK, output, *flags, *more)


def musl_loader():
    return debian.package_files("musl") / "usr/lib/aarch64-linux-musl/libc.so"


def _edited(change):
    def edit(path):
        data = bytearray(path.read_bytes())
        change(data)
        path.write_bytes(data)
        return path

    return edit


def forget_sections(data):
    data[40:48], data[60:64] = bytes(8), bytes(4)


def _move_sections_early(data):
    """Into the padding between the two segments."""
    (shoff,), (count,) = struct.unpack_from("<Q", data, 40), struct.unpack_from("<H", data, 60)
    text = next(helpers.parse(data).iter_segments("PT_LOAD"))
    offset = text["p_filesz"] + 7 & -8
    assert not any(data[offset : offset + 64 * count])
    data[offset : offset + 64 * count] = data[shoff:]
    struct.pack_into("<Q", data, 40, offset)
    del data[shoff:]


_PLAIN = _compiled(WORK)
_LLD = "-fuse-ld=lld"
_NO_TABLES = ("-fno-asynchronous-unwind-tables", "-fno-unwind-tables")
_LEAF = "-mbranch-protection=pac-ret+leaf"

PROGRAM_KINDS = {
    **{f"gcc{o}": _compiled(WORK, o) for o in ("-O0", "-O1", "-O2", "-O3", "-Os", "-flto")},
    **{
        f"clang{o}": _compiled(WORK, o, _LLD, compiler="clang")
        for o in ("-O0", "-O1", "-O2", "-O3", "-Os", "-Oz", "-flto")
    },
    "gcc-leaf": _compiled(WORK, _LEAF),
    "clang-leaf": _compiled(WORK, _LEAF, compiler="clang"),
    "gcc-cold": _compiled(WORK, "-freorder-blocks-and-partition"),
    "gcc-no-frame-pointer": _compiled(WORK, "-Os", "-fomit-frame-pointer"),
    "clang-outlined": _compiled(THROW, "-Oz", "-moutline", "-flto", _LLD, compiler="clang++"),
    "bti": _compiled(WORK, "-mbranch-protection=standard", "-Wl,-z,force-bti"),
    "no-pie": _compiled(WORK, "-no-pie"),
    "gold": _compiled(THROW, "-fuse-ld=gold"),
    "lld": _compiled(THROW, _LLD, compiler="clang++"),
    "separate-code": _compiled(THROW, "-Wl,-z,separate-code"),
    "rosegment": _compiled(THROW, f"-T{PROGRAMS}/rosegment.ld"),
    "static": _compiled(THROW, "-static"),
    "static-pie": _compiled(THROW, "-static-pie"),
    "static-libgcc": _compiled(THROW, "-static-libgcc", "-static-libstdc++"),
    "signed-static": _static_debian(WORK, "-static"),
    "signed-static-pie": _static_debian(WORK, "-static-pie"),
    "signed-static-lld": _static_debian(WORK, "-static", _LLD, compiler="clang"),
    "musl": _musl(_LLD, "-pie"),
    "musl-relr": _musl(_LLD, "-pie", "-Wl,--pack-dyn-relocs=relr"),
    "musl-static": _musl(_LLD, "-static"),
    "4k-aligned": _compiled(THROW, "-Wl,-z,max-page-size=4096"),
    "2m-aligned": _compiled(THROW, "-Wl,-z,max-page-size=0x200000"),
    "bss-300m": _compiled(THROW, "-DBSS=300000000"),
    "bss-3g": _compiled(THROW, "-DBSS=3000000000", "-Wl,-z,max-page-size=4096"),
    "static-bss-300m": _compiled(THROW, "-DBSS=300000000", "-static"),
    "lld-bss-900m": _compiled(WORK, "-DBSS=900000000", _LLD, compiler="clang"),
    "lld-merged-bss-900m": _compiled(
        THROW, "-DBSS=900000000", _LLD, "-Wl,--no-rosegment", compiler="clang++"
    ),
    "stripped": _then(_PLAIN, helpers.stripped_copy),
    "no-metadata": _then(_compiled(WORK, *_NO_TABLES), helpers.stripped_copy),
    "no-metadata-leaf": _then(_compiled(WORK, _LEAF, *_NO_TABLES), helpers.sectionless_copy),
    "sectionless": _then(_compiled(THROW), helpers.sectionless_copy),
    "sectionless-static": _then(_static_debian(WORK, "-static"), _edited(forget_sections)),
    "sectionless-static-c++": _then(_compiled(THROW, "-static"), _edited(forget_sections)),
    "sections-forgotten": _then(_PLAIN, _edited(forget_sections)),
    "sections-early": _then(_PLAIN, _edited(_move_sections_early)),
}

LIBRARY_KINDS = {
    "library": _library(),
    "library-gold": _library("-fuse-ld=gold"),
    "library-no-notes": _library("-Wl,--build-id=none", "-Wl,--hash-style=both"),
    "library-sectionless": _then(_library(), helpers.sectionless_copy),
}


def command(kind, path):
    if kind in LIBRARY_KINDS:
        return ["env", f"LD_PRELOAD={path}", path.with_name("host")]
    return [path]


def library_user(library: Path):
    """A program that finds main in whichever file is preloaded under the library's name."""
    return cross_compile([], library.with_name("host"), library, "-Wl,--allow-shlib-undefined")
