"""The builder's caching and its care for the source, on a toy tree that builds in no time.

The real build is what every guest test boots.
"""

import pytest
from click.testing import CliRunner

from kpac_rewrite.cli import main
from kpac_rewrite.errors import KpacError
from kpac_rewrite.vm import patch
from kpac_rewrite.vm.build import build_kernel
from kpac_rewrite.vm.host import CROSS_GCC
from kpac_rewrite.vm.kbuild import parse_config
from tests.support.tools import require, run_tool

MAKEFILE = """\
VERSION = 6
PATCHLEVEL = 12
tinyconfig:
\tmkdir -p $(O)/arch/arm64/boot; echo CONFIG_TINY=y > $(O)/.config
olddefconfig:
\tsed -i /CONFIG_UNKNOWN/d $(O)/.config
Image: $(O)/hooked.o $(O)/new.o $(O)/plain.o
\tcat $^ > $(O)/arch/arm64/boot/Image
$(O)/%.o: %.c
\t@echo "  CC      $(@F)"; ! grep error $< && cp $< $@
"""
HOOKS = "--- a/hooked.c\n+++ b/hooked.c\n@@ -1 +1 @@ [all]\n-old\n+hook\n"


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Stands in for the repository's kernel/."""
    require(CROSS_GCC, "make", "flex", "bison", "bc")
    files = {
        "hooks.patch": HOOKS,
        "src/new.c": "new\n",
        "configs/guest.config": "CONFIG_KPAC=y\n",
        "configs/unknown.config": "CONFIG_UNKNOWN=y\n",
    }
    monkeypatch.setenv("KPAC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(patch, "kernel_dir", lambda: tmp_path / "kernel")
    return write_tree(tmp_path / "kernel", files)


@pytest.fixture
def source(tmp_path, kernel):
    files = {"Makefile": MAKEFILE, "hooked.c": "old\n", "plain.c": "plain\n"}
    return write_tree(tmp_path / "linux", files)


def write_tree(top, files):
    for name, text in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def contents(top):
    return {path.name: path.read_text() for path in top.iterdir()}


def compiled(tmp_path):
    (log,) = tmp_path.glob("cache/builds/*/build.log")
    return [line.split()[1] for line in log.read_text().splitlines() if line.startswith("  CC")]


def test_a_build_is_cached_and_leaves_the_source_alone(source, capsys):
    before = contents(source)
    image = build_kernel(source=source)
    assert image.read_text() == "hook\nnew\nplain\n"
    assert "Compiling" in capsys.readouterr().err
    assert build_kernel(source=source) == image
    assert capsys.readouterr().err == ""
    assert contents(source) == before


@pytest.mark.parametrize(
    ("name", "text", "image", "objects"),
    [
        ("kernel/src/new.c", "edit\n", "hook edit plain", ["new.o"]),
        ("linux/plain.c", "edit\n", "hook new edit", ["plain.o"]),
        ("kernel/hooks.patch", "", "old new plain", ["hooked.o"]),
    ],
)
def test_an_edit_rebuilds_only_what_it_touches(tmp_path, source, name, text, image, objects):
    build_kernel(source=source)
    run_tool("sleep", "0.05")  # File times are as coarse as the scheduler's tick.
    (tmp_path / name).unlink()
    (tmp_path / name).write_text(text)
    assert build_kernel(source=source).read_text().split() == image.split()
    assert compiled(tmp_path) == objects


def test_the_command_builds_an_archive(tmp_path, source):
    run_tool("tar", "-czf", "linux.tgz", "linux", cwd=tmp_path)
    arguments = ["--source", str(tmp_path / "linux.tgz"), "-o", str(tmp_path / "Image")]
    assert CliRunner().invoke(main, ["kernel", "build", *arguments]).exit_code == 0
    assert (tmp_path / "Image").read_text() == "hook\nnew\nplain\n"


@pytest.mark.parametrize(
    ("files", "configs", "message"),
    [
        ({"hooked.c": "hook\n"}, [], "the patch does not apply"),
        ({"plain.c": "error: oh dear\n"}, [], "(?s)build failed.*oh dear.*build.log"),
        ({"Makefile": "all:\n"}, [], "not a Linux source tree"),
        ({"Makefile": "VERSION = 5\nPATCHLEVEL = 4\n"}, [], "no patch for Linux 5.4"),
        ({".config": ""}, [], "make mrproper"),
        ({"arch/arm64/kpac/Kconfig": ""}, [], "has the patch already"),
        ({}, ["unknown"], "does not take CONFIG_UNKNOWN=y"),
        ({}, ["absent"], "absent: no such configuration.*guest, unknown"),
    ],
)
def test_failures_name_their_cause_and_cache_nothing(tmp_path, source, files, configs, message):
    with pytest.raises(KpacError, match=message):
        build_kernel(configs=configs, source=write_tree(source, files))
    assert not list(tmp_path.glob("cache/images/*.Image"))


def test_a_later_setting_wins_and_moves_to_the_end():
    settings = parse_config("# CONFIG_A is not set\nCONFIG_B=y\n# comment\nCONFIG_A=y\n")
    assert list(settings.items()) == [("CONFIG_B", "y"), ("CONFIG_A", "y")]
