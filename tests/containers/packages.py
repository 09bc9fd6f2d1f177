"""Making RPM packages, wheels and container images, for their tests and for the fuzzer."""

import base64
import hashlib
import json
import struct
import zlib

from tests.cli.helpers import put
from tests.support.tools import run_tool

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
SPEC = """\
Name: sample
Version: 1.0
Release: 1
Summary: A sample
License: MIT
Prefix: /opt
AutoReqProv: no
%define __os_install_post %nil
%define _build_id_links none
%description
A sample.
%install
mkdir -p %buildroot/opt; cd %buildroot/opt
for name in setuid capable linked; do cp %_topdir/program $name; done
ln linked 'linked too'; ln -s setuid link; echo text >text
%post
true
%files
%attr(4755, root, daemon) /opt/setuid
%caps(cap_net_raw=p) /opt/capable
/opt/link*
%config /opt/text
%ghost /opt/ghost
"""


def make_rpm(directory, program, payload, algorithm, rpmbuild=("rpmbuild",)):
    put(directory / "program", program)
    macros = {"_topdir": directory, "_rpmdir": directory, "_tmppath": directory}
    macros |= {"_rpmfilename": payload, "_dbpath": directory / "db", "_binary_payload": payload}
    macros["_binary_filedigest_algorithm"] = algorithm
    defines = [f"--define={key} {value}" for key, value in macros.items()]
    spec = put(directory / "sample.spec", SPEC.encode())
    run_tool(*rpmbuild, "-bb", "--target=aarch64-linux", *defines, spec)
    return directory / payload


def make_apk_3(files, signed=False):
    """As `apk mkpkg` would, which Debian lacks. A file has contents, or a hard link's name."""
    store, seen = bytearray(8), {}

    def value(item):
        if item is None or isinstance(item, int):
            return 0 if item is None else 1 << 28 | item
        if isinstance(item, bytes):
            kind, data = 8, bytes([len(item)]) + item
        else:
            kind, data = 14, struct.pack(f"<{len(item) + 1}I", len(item) + 1, *map(value, item))
        if data not in seen:  # Equal values are stored once.
            store.extend(bytes(-len(store) % 4))
            seen[data] = kind << 28 | len(store)
            store.extend(data)
        return seen[data]

    def block(kind, data):
        return struct.pack("<I", kind << 30 | 4 + len(data)) + data + bytes(-(4 + len(data)) % 8)

    paths, blocks = [], b""
    for number, (path, data) in enumerate(files.items(), 1):
        directory, name = path.encode().split(b"/")
        link = b"\0\x80" + data.encode() if isinstance(data, str) else None
        data = files[data] if link else data
        paths.append(
            [directory, None, [[name, [0o755], len(data), 1, hashlib.sha256(data).digest(), link]]]
        )
        blocks += b"" if link else block(2, struct.pack("<II", number, 1) + data)
    information = [b"sample", b"1.0", b"i" * 20, None, b"aarch64", *[None] * 6, 99999]
    struct.pack_into("<I", store, 4, value([information, paths]))
    plain = b"ADB.pckg" + block(0, bytes(store)) + block(1, b"signature") * signed + blocks
    return b"ADBd" + zlib.compress(plain, wbits=-15)


def record_hash(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")


class Layout:
    """An OCI layout put together here, for what umoci and skopeo cannot make."""

    def __init__(self):
        self.files = {"oci-layout": b'{"imageLayoutVersion":"1.0.0"}'}

    def blob(self, data, media_type, **fields):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        self.files[f"blobs/sha256/{digest}"] = data
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data), **fields}

    def image(self, architecture, *layers, pack=bytes, notes=None):
        platform = {"architecture": architecture, "os": "linux"}
        plain = [f"sha256:{hashlib.sha256(each).hexdigest()}" for each in layers]
        config = platform | {"rootfs": {"type": "layers", "diff_ids": plain}}
        kind = "application/vnd.oci.image.layer.v1.tar"
        manifest = {
            "schemaVersion": 2,
            "config": self.blob(config, "application/vnd.oci.image.config.v1+json"),
            "layers": [self.blob(pack(each), kind, annotations=notes or {}) for each in layers],
        }
        return self.blob(manifest, MANIFEST, platform=platform)

    def statement(self, media_type, subject=None, **fields):
        manifest = {"config": self.blob({}, "x"), "layers": [self.blob([media_type], media_type)]}
        return self.blob(manifest | {"subject": subject}, MANIFEST, **fields)

    def index(self, *manifests):
        name = {"org.opencontainers.image.ref.name": "app"}
        inner = {"schemaVersion": 2, "manifests": manifests}
        outer = [self.blob(inner, "application/vnd.oci.image.index.v1+json", annotations=name)]
        self.files["index.json"] = json.dumps({"schemaVersion": 2, "manifests": outer}).encode()
        return self.files

    def read(self, descriptor):
        return json.loads(self.files["blobs/" + descriptor["digest"].replace(":", "/")])

    def manifests(self):
        return self.read(json.loads(self.files["index.json"])["manifests"][0])["manifests"]
