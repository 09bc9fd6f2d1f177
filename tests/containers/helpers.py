"""Making archives and packages, with the usual tools where the details matter."""

import io
import json
import shlex
import subprocess
import sys
import tarfile
import zipfile

from tests.cli.helpers import kpac, program, put, report, spawn
from tests.containers import rootfs
from tests.support.tools import require

CONTROL = """\
Package: sample
Version: {version}
Architecture: arm64
Maintainer: Nobody <nobody@example.org>
Installed-Size: 100
Description: a sample
 Installed-Size: 7 is only text here.
"""


def shell(script, cwd, *, wrapper="fakeroot", env=None):
    """Run a script in which `rootfs` is rootfs.py, and ./program the sample."""
    prefix = [wrapper, "--"] if wrapper else []
    require(*prefix[:1])
    put(cwd / "program", program())
    helper = shlex.join([sys.executable, "-IS", rootfs.__file__])
    script = f'rootfs() {{ {helper} "$@"; }}\n{script}'
    return spawn(command=[*prefix, "sh", "-ec", script], cwd=cwd, env=env)


def load(path):
    return json.loads(path.read_text())


def pipe(command, data):
    require(command.split()[0])
    return subprocess.run(command.split(), input=data, capture_output=True, check=True).stdout


def make_tar(files, dialect=tarfile.GNU_FORMAT):
    """`files` maps names to contents, or to the fields of a member that has none."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=dialect) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            fields = dict(data) if isinstance(data, dict) else {"data": data}
            data = fields.pop("data", b"")
            for key, value in ({"size": len(data), "mtime": rootfs.TIME} | fields).items():
                setattr(member, key, value)
            archive.addfile(member, io.BytesIO(data))
    return output.getvalue()


def read_tar(data):
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as archive:
        return {each.name: archive.extractfile(each).read() for each in archive if each.isreg()}


def make_cpio(root):
    require("cpio")
    script = "find . | LC_ALL=C sort | cpio -o -H newc --quiet"
    return subprocess.run(script, shell=True, cwd=root, capture_output=True, check=True).stdout


def make_ar(members):
    data = b"!<arch>\n"
    for name, contents in members.items():
        data += b"%-16s%-12d0     0     100644  %-10d`\n" % (name, rootfs.TIME, len(contents))
        data += contents + b"\n" * (len(contents) % 2)
    return data


def make_deb(files, version="1.0", extra=None, name="sample", scripts=None):
    fields = CONTROL.format(version=version).replace("sample", name, 1)
    control = make_tar({"./control": fields.encode(), **(scripts or {})})
    data = make_tar({f"./{name}": contents for name, contents in files.items()})
    members = {b"debian-binary": b"2.0\n", b"control.tar": control, b"data.tar": data}
    return make_ar(members | (extra or {}))


def read_deb(path):
    files = read_tar(pipe("dpkg-deb --fsys-tarfile /dev/stdin", path.read_bytes()))
    return {name.removeprefix("./"): data for name, data in files.items()}


def harden_and_check(original, directory, *flags, gate="--fail-under=100"):
    """Harden a container, and check what must hold of every format. Return the output's path."""
    first, second, twice = (directory / name for name in ("first", "second", "twice"))
    planned = report(original, *flags)
    assert planned["totals"]["files"]["planned"]
    kpac(original, "-o", first, gate, *flags)
    kpac(put(second, original.read_bytes()), "--in-place", *flags)
    kpac(first, "-o", twice, *flags)
    assert first.read_bytes() == second.read_bytes() == twice.read_bytes()
    done = report(first, *flags)
    assert done["totals"]["files"]["hardened"] == planned["totals"]["files"]["planned"]
    assert list(names(done)) == list(names(planned))
    rules = [flag for flag in flags if not flag.startswith("--grow")]
    verified = kpac("verify", first, "--original", original, *rules).stderr
    assert f": {done['totals']['files']['hardened']} file" in verified
    return first


def harden_static(original, directory, *flags):
    """The same for the static sample. It grows by many blocks, but its C library does not sign."""
    return harden_and_check(original, directory, *flags, gate="--fail-under-functions=0.4")


def restored(hardened, *flags):
    """The path of what `restore` makes of a container, in which nothing is hardened any more."""
    back = hardened.with_name("restored")
    said = kpac("restore", hardened, "-o", back, *flags).stdout
    assert "restored bit for bit" in said and "equivalent" not in said
    assert not report(back, "--grow=0")["totals"]["files"]["hardened"]
    return back


def refusal(bad, *flags):
    """What is said of an input that must give exit 3 and no output, and stay as it is."""
    before, out = bad.read_bytes(), bad.with_name("refused")
    message = kpac(bad, "-o", out, *flags, status=3).stderr
    kpac(bad, "--in-place", *flags, status=3)
    assert not out.exists() and bad.read_bytes() == before
    assert message.startswith(f"kpac-rewrite: error: {bad}: ")
    return message.partition(f"{bad}: ")[2]


def names(document):
    """The files of a JSON report by their full names, each with its rule or else its status."""
    return {
        "!".join(filter(None, (each.get("container"), each["path"]))): each.get(
            "rule", each["status"]
        )
        for each in document["files"]
    }


def flipped(data, inside=None):
    """`data` with a changed byte in the sample's .comment, which only a checksum can notice."""
    at = data.index(inside or b"GCC: (")
    return data[:at] + bytes([data[at] ^ 0x20]) + data[at + 1 :]


def make_zip(files, method=zipfile.ZIP_DEFLATED):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return output.getvalue()


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}
