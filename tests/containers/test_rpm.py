"""RPM packages, made by rpmbuild and judged by rpm."""

import os
import re
import tempfile

import pytest

from tests.cli.helpers import hardened, kpac, make_tree, program, put, report
from tests.containers.helpers import flipped, harden_and_check, refusal, restored, shell
from tests.containers.packages import SPEC, make_rpm
from tests.support import debian
from tests.support.cases import mostly_full
from tests.support.guest import run_guest
from tests.support.tools import require, run_tool

VARIANTS = {
    "gzip": ("w6.gzdio", 1),
    "xz": ("w1.xzdio", 8),
    "zstd": ("w3.zstdio", 10),
    "none": ("w.ufdio", 8),
}
RENEWED = {
    *("Filedigests", "Filesizes", "Size", "Archivesize", "Payloaddigest", "Payloaddigestalt"),
    *("Sha1header", "Sha256header", "Sigmd5", "Sigsize"),
}


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory = tmp_path_factory.mktemp("rpm")
    for name, variant in VARIANTS.items():
        make_rpm(directory, program(), *variant).rename(directory / name)
    return directory


def rpm(directory, *arguments):
    return run_tool("rpm", f"--dbpath={directory}/db", *arguments)


def tags(path):
    text = rpm(path.parent, "-qp", "--xml", path)
    return dict(re.findall(r'<rpmTag name="(.*?)">(.*?)</rpmTag>', text, re.DOTALL))


@pytest.mark.parametrize("variant", mostly_full(VARIANTS, "zstd"))
def test_rpm_checks_installs_and_verifies_it(packages, tmp_path, variant):
    old = packages / variant
    new = harden_and_check(old, tmp_path)
    assert rpm(tmp_path, "-Kv", new).count(": OK") == rpm(tmp_path, "-Kv", old).count(": OK") > 2
    before, after = tags(old), tags(new)
    assert before.keys() == after.keys()
    assert {"Filedigests", "Size"} < {tag for tag in before if before[tag] != after[tag]} <= RENEWED
    sizes = [rpm(tmp_path, "-qp", "--qf=%{SIZE} %{ARCHIVESIZE}", p).split() for p in (old, new)]
    growth = 3 * (len(hardened()) - len(program()))
    assert [int(b) - int(a) for a, b in zip(*sizes, strict=True)] == [growth, growth]
    # fakeroot does not see rpm set capabilities. The tags above have them.
    flags = "--dbpath $PWD/db --nodeps --noscripts --nocaps"
    script = f"rpm {flags} -i --ignorearch --prefix $PWD/opt first; rpm {flags} -V sample"
    assert shell(script, tmp_path).stdout == ""
    assert (tmp_path / "opt/linked too").read_bytes() == hardened()
    assert (tmp_path / "opt/linked").stat().st_nlink == 2


def test_damage_gets_no_new_digest(packages, tmp_path):
    data, bad = (packages / "none").read_bytes(), tmp_path / "bad"
    assert "the payload does not match" in refusal(put(bad, flipped(data)))
    assert "the header does not match" in refusal(put(bad, flipped(data, b"A sample")))
    assert "truncated" in refusal(put(bad, data[:300]))


def test_signed_package_is_hardened_only_on_request(packages, tmp_path):
    require("rpmsign", "gpgconf")
    root = make_tree(tmp_path / "repo", {"a.rpm": (packages / "gzip").read_bytes()})
    put(root / "repodata/repomd.xml", b"<repomd/>")
    with tempfile.TemporaryDirectory() as home:  # The agent's socket needs a short path.
        env = os.environ | {"GNUPGHOME": home}
        try:
            key = ["--quick-generate-key", "test@example.org", "ed25519"]
            run_tool("gpg", "--batch", "--passphrase=", *key, env=env)
            names = ["--define=_gpg_name test@example.org", "--define=__gpg /usr/bin/gpg"]
            run_tool("rpmsign", "--addsign", *names, root / "a.rpm", env=env)
        finally:
            run_tool("gpgconf", "--kill", "gpg-agent", env=env)
    signed = (root / "a.rpm").read_bytes()
    assert "not opened: a.rpm" in kpac(root, "--in-place").stderr
    assert (root / "a.rpm").read_bytes() == signed
    said = kpac(root, "--in-place", "--ignore-rule=signed").stderr
    assert "a.rpm: removed the package's signature" in said and "index files" in said
    assert rpm(tmp_path, "-K", root / "a.rpm").endswith(": digests OK\n")
    assert {each["package"] for each in report(root)["files"]} == {"sample:aarch64"}


@pytest.mark.guest
@pytest.mark.full
def test_format_6_with_its_own_rpm(tmp_path):
    """That is from Debian's testing suite, and runs in the guest."""
    root = debian.debian_root("rpm", "dash", "coreutils", "sed", "findutils", suite="forky")
    make_tree(tmp_path, {"program": program(), "sample.spec": SPEC.encode()})
    macros = "".join(f" --define '_{name} {tmp_path}'" for name in ("rpmdir", "topdir"))
    build = f"rpmbuild -bb{macros} --define '_builddir /tmp' --define '_rpmformat 6' sample.spec"
    made = run_guest(f"echo daemon:x:1: >/etc/group; {build}", root=root, cwd=tmp_path)
    assert made.status == 0, made
    (old,) = tmp_path.glob("aarch64/*.rpm")
    harden_and_check(old, tmp_path)
    restored(tmp_path / "first")
    script = """
        echo daemon:x:1: >/etc/group; rpm -qp --qf '%{RPMFORMAT}\\n' first
        rpm -Kv --nosignature first restored
        rpm -i --nodeps --noscripts --nosignature first
        rpm -V --nosignature sample && '/opt/linked too' && cp /opt/setuid out
    """
    checked = run_guest(script, root=root, cwd=tmp_path)
    assert checked.status == 0 and checked.text.startswith("6\n"), checked
    assert checked.text.count(": OK") >= 6 and "BAD" not in checked.text, checked
    assert (tmp_path / "out").read_bytes() == hardened()
