"""Container images, made by umoci and skopeo, which check every digest when they read them back."""

import gzip
import itertools
import json
import shutil

import pytest

from tests.cli.helpers import contents, hardened, killed_at, kpac, make_tree, program, put, report
from tests.containers.helpers import flipped, harden_and_check, make_tar, names, read_tar, refusal
from tests.containers.packages import MANIFEST, Layout
from tests.support.tools import run_tool

LAYERS = [{"etc/text": b"text"}, {"bin/app": program}, {}, {"bin/other": program}]
HARDENED = {"layer2!bin/app": "hardened", "layer4!bin/other": "hardened"}


def layer(files):
    return make_tar({name: data() if callable(data) else data for name, data in files.items()})


def skopeo(source, target, *flags):
    run_tool("skopeo", "--insecure-policy", "copy", "--quiet", *flags, source, target)


def unpacked(layout, directory):
    run_tool("umoci", "unpack", "--rootless", "--image", f"{layout}:app", directory)
    return contents(directory / "rootfs")


def expected():
    return {"etc/text": b"text", "bin/app": hardened(), "bin/other": hardened()}


def configuration(reference):
    document = json.loads(run_tool("skopeo", "inspect", "--config", reference))
    return document, document["rootfs"].pop("diff_ids")


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    directory = tmp_path_factory.mktemp("oci")
    image = ("--image", f"{directory}/layout:app")
    run_tool("umoci", "init", "--layout", directory / "layout")
    run_tool("umoci", "new", *image)
    for files in LAYERS:
        run_tool("umoci", "raw", "add-layer", *image, put(directory / "layer", layer(files)))
    run_tool("umoci", "config", *image, "--architecture=arm64", "--config.cmd=caf\u00e9")
    run_tool("umoci", "gc", "--layout", directory / "layout")
    return directory / "layout"


def test_layout_in_place_and_copied_anywhere_in_a_tree(layout, tmp_path):
    root, out = tmp_path / "root", tmp_path / "out"
    shutil.copytree(layout, root / "images/app")
    put(root / "app", program())
    kpac(root, "-o", out, "--fail-under=100")
    assert "3 files" in kpac("verify", out, "--original", root).stderr
    kpac(root / "images/app", "--in-place")
    new = out / "images/app"
    assert contents(new) == contents(root / "images/app")
    assert len(contents(new)) == len(contents(layout))
    assert names(report(new)) == HARDENED and report(new)["input"]["kind"] == "oci"
    assert unpacked(new, tmp_path / "bundle") == expected()
    (before, old_layers), (after, new_layers) = (
        configuration(f"oci:{p}:app") for p in (layout, new)
    )
    assert after == before
    assert [a == b for a, b in zip(old_layers, new_layers, strict=True)] == [True, False] * 2


@pytest.mark.parametrize(
    ("transport", "flags"),
    [
        ("docker-archive", []),
        ("oci-archive", []),
        ("oci-archive", ["--dest-compress-format=zstd", "--dest-compress"]),
    ],
)
def test_archive(layout, tmp_path, transport, flags):
    old = tmp_path / "old"
    skopeo(f"oci:{layout}:app", f"{transport}:{old}:app", *flags)
    new = harden_and_check(old, tmp_path)
    assert names(report(new)) == HARDENED
    assert configuration(f"{transport}:{new}")[0] == configuration(f"{transport}:{old}")[0]
    gzipped = ["--dest-compress-format=gzip", "--dest-compress"]
    skopeo(f"{transport}:{new}", f"oci:{tmp_path}/back:app", *gzipped)
    assert unpacked(tmp_path / "back", tmp_path / "bundle") == expected()
    run_tool("tar", "-xf", new, "-C", make_tree(tmp_path / "files", {}))
    assert all(path.exists() for path in (tmp_path / "files").rglob("*")), "a link dangles"


@pytest.mark.parametrize("last", ["app", "text"])
def test_layer_that_ends_without_padding(tmp_path, last):
    files, layout = {"a": program(), last: program() if last == "app" else b"text"}, tmp_path / "in"
    image = ("--image", f"{layout}:app")
    run_tool("umoci", "init", "--layout", layout)
    run_tool("umoci", "new", *image)
    run_tool("umoci", "insert", "--rootless", *image, make_tree(tmp_path / "root", files), "/")
    run_tool("umoci", "config", *image, "--architecture=arm64")
    kpac(layout, "--in-place", "--fail-under=100")
    expected = {name: b"text" if name == "text" else hardened() for name in files}
    assert unpacked(layout, tmp_path / "bundle") == expected


def test_other_architectures_keep_their_digests_and_stale_attestations_go(tmp_path):
    made, shared = Layout(), layer(LAYERS[0])
    arm = made.image("arm64", shared, layer(LAYERS[1]))
    x86 = made.image("amd64", shared, layer(LAYERS[3]))
    absent = {"mediaType": MANIFEST, "digest": "sha256:" + "0" * 64, "size": 1}
    attestations = [
        made.statement(name, annotations={"vnd.docker.reference.digest": each["digest"]})
        for name, each in (("about/arm", arm), ("about/x86", x86))
    ]
    files = made.index(arm, x86, absent, *attestations)
    blobs = [
        each["digest"].replace("sha256:", "blobs/sha256/") for each in made.read(arm)["layers"]
    ]
    config = made.read(arm)["config"]["digest"].replace("sha256:", "blobs/sha256/")
    # As Docker 25 and later save it.
    docker = [{"Config": config, "RepoTags": ["app:latest"], "Layers": blobs}]
    archive = put(tmp_path / "in", make_tar(files | {"manifest.json": json.dumps(docker).encode()}))
    assert "removed 1 attestation" in kpac(archive, "--in-place", "--fail-under=100").stderr
    assert names(report(archive)) == {"layer2!bin/app": "hardened", "other1": "architecture"}
    made.files = read_tar(archive.read_bytes())
    assert made.manifests()[1:] == [x86, absent, attestations[1]]
    assert b"about/arm" not in archive.read_bytes()
    for transport in ("oci-archive", "docker-archive"):
        target = tmp_path / transport
        skopeo(f"{transport}:{archive}", f"oci:{target}:app", "--override-arch=arm64")
        assert names(report(target)) == {"layer2!bin/app": "hardened"}


def test_signed_image_is_hardened_only_on_request(tmp_path):
    made = Layout()
    image = made.image("arm64", layer(LAYERS[1]))
    files = made.index(image, made.statement("application/vnd.cncf.notary.signature", image))
    root = make_tree(tmp_path / "root", files)
    assert "--ignore-rule signed" in kpac(root, "--in-place", "--fail-under=1", status=1).stderr
    assert contents(root) == files
    assert (
        "removed the image's signature" in kpac(root, "--in-place", "--ignore-rule=signed").stderr
    )
    made.files = contents(root)
    assert len(made.manifests()) == 1 and len(made.files) == len(files) - 3


@pytest.mark.parametrize("cause", ["another architecture shares", "eStargz", "unknown kind"])
def test_layer_that_cannot_change_is_not_passed_over(tmp_path, cause):
    made, plain = Layout(), layer(LAYERS[1])
    notes = {"containerd.io/snapshot/stargz/toc.digest": "x"} if cause == "eStargz" else None
    pack = (lambda data: b"encrypted") if cause == "unknown kind" else bytes
    images = [made.image("arm64", plain, notes=notes, pack=pack)]
    images += [made.image("amd64", plain)] if "shares" in cause else []
    root = make_tree(tmp_path / "root", made.index(*images))
    assert cause in kpac(root, "--in-place", "--fail-under=1", status=1).stderr
    assert contents(root) == made.files


@pytest.mark.parametrize(
    ("pack", "damage", "cause"),
    [
        (bytes, flipped, "does not match the digest that names it"),
        (bytes, lambda data: flipped(data, b"linux"), "does not match the digest that names it"),
        (flipped, bytes, "layer1 does not match its digest in the image's configuration"),
        (lambda data: gzip.compress(data)[:-9], bytes, "layer1: the compressed data is truncated"),
        (bytes, lambda data: data[::-1].replace(b"stsefinam", b"stsefinaM", 1)[::-1], "damaged"),
    ],
)
def test_damage_gets_no_new_digest(tmp_path, pack, damage, cause):
    made = Layout()
    data = damage(make_tar(made.index(made.image("arm64", layer(LAYERS[1]), pack=pack))))
    assert cause in refusal(put(tmp_path / "in", data))
    root = make_tree(tmp_path / "root", read_tar(data))
    assert cause in kpac(root, "-o", tmp_path / "out", status=3).stderr
    assert contents(tmp_path / "out") == contents(root)


def test_blobs_outside_a_layout_keep_the_names_that_are_their_digests(layout, tmp_path):
    skopeo(f"oci:{layout}:app", f"dir:{tmp_path}/blobs")
    before = contents(tmp_path / "blobs")
    assert kpac(tmp_path / "blobs", "--in-place").stderr.count("named by a checksum") == 2
    assert contents(tmp_path / "blobs") == before


@pytest.mark.parametrize("link", ["blobs", "blobs/sha256", "index.json"])
@pytest.mark.parametrize("packed", [False, True], ids=["directory", "tar"])
def test_a_layout_that_lies_behind_a_symlink_is_refused(layout, tmp_path, link, packed):
    source = shutil.copytree(layout, tmp_path / "in")
    (source / link).symlink_to((source / link).rename(tmp_path / "shared"))
    if packed:
        run_tool("tar", "-cf", source := tmp_path / "in.tar", "-C", tmp_path / "in", ".")
    before = contents(tmp_path)
    assert f"the image's {link} is a symlink" in kpac(source, "--in-place", status=3).stderr
    assert contents(tmp_path) == before


def test_a_layout_with_none_of_its_images_is_refused(layout, tmp_path):
    source = shutil.copytree(layout, tmp_path / "in", ignore=shutil.ignore_patterns("sha256"))
    assert "the image lacks blobs/sha256/" in kpac(source, "--in-place", status=3).stderr


def test_a_partial_export_from_containerd_s_store(tmp_path):
    """Of another platform it has only the manifest, and of an attestation only the descriptor."""
    made = Layout()
    ours, theirs = made.image("arm64", layer(LAYERS[1])), made.image("amd64", make_tar({"a": b"b"}))
    notes = {"vnd.docker.reference.digest": ours["digest"]}
    attestation = made.statement("in-toto", annotations=notes)
    files = made.index(ours, theirs, attestation)
    for absent in (made.read(theirs)["config"], *made.read(theirs)["layers"], attestation):
        del files["blobs/" + absent["digest"].replace(":", "/")]
    root = make_tree(tmp_path / "root", files)
    assert "removed 1 attestation" in kpac(root, "--in-place", "--fail-under=100").stderr
    made.files = contents(root)
    hardened_image, other = made.manifests()
    assert other == theirs and hardened_image["digest"] != ours["digest"]


def test_after_a_kill_the_next_run_leaves_no_blob_that_nothing_uses(tmp_path):
    made = Layout()
    files = made.index(made.image("arm64", layer(LAYERS[1])))
    kpac(whole := make_tree(tmp_path / "whole", files), "--in-place")
    for step in itertools.count():
        root = make_tree(tmp_path / str(step), files)
        if not killed_at(step, [root, "--in-place"]):
            break
        kpac(root, "--in-place")
        assert contents(root) == contents(whole), step
    assert step > 6
