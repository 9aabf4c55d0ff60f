"""The files that packaging/release writes."""

import json
import re
import tarfile

import pytest
import yaml
from harness import ROOT, run


@pytest.fixture(scope="module")
def unpacked(dist, tmp_path_factory):
    """The directory in the tarball."""
    [tarball] = dist.glob("*.tar.gz")
    directory = tmp_path_factory.mktemp("tarball")
    run("tar", "--extract", "--file", tarball, "--directory", directory)
    return directory / tarball.name.removesuffix(".tar.gz")


@pytest.fixture
def image(dist, tmp_path):
    """The image's tags, its settings, and a directory with its files."""
    [path] = dist.glob("*-image-*.tar")
    with tarfile.open(path) as archive:
        [manifest] = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(manifest["Config"]))["config"]
        [layer] = manifest["Layers"]
        tarfile.open(fileobj=archive.extractfile(layer)).extractall(tmp_path / "image")
    return manifest["RepoTags"], config, tmp_path / "image"


def test_every_file_has_its_checksum(dist):
    checked = re.findall(r"^(.*): OK$", run("sha256sum", "--check", "SHA256SUMS", cwd=dist).stdout, re.M)
    assert len(checked) == 4
    assert {*checked, "SHA256SUMS"} == {path.name for path in dist.iterdir()}


def test_the_tarball_the_package_and_the_image_hold_one_binary(unpacked, deb, image, tmp_path):
    run("dpkg-deb", "--extract", deb, tmp_path / "deb")
    run("cmp", unpacked / "messina", tmp_path / "deb/usr/bin/messina")
    run("cmp", unpacked / "messina", image[2] / "messina")


def test_the_tarball_has_an_example_that_its_binary_accepts(unpacked):
    assert run("./messina", "check", "--config", "messina.yaml", cwd=unpacked).stdout.startswith("ok")


def test_the_image_runs_as_the_dockerfile_has_it(image):
    _, config, root = image
    said = dict(re.findall(r"^(USER|ENTRYPOINT|CMD) (.*)$", (ROOT / "Dockerfile").read_text(), re.M))
    assert config == {
        "User": said["USER"],
        "Entrypoint": json.loads(said["ENTRYPOINT"]),
        "Cmd": json.loads(said["CMD"]),
    }
    version = run("chroot", f"--userspec={config['User']}", root, *config["Entrypoint"], "--version")
    assert version.stdout.startswith("messina ")


def test_skopeo_finds_the_image_by_its_tag_and_copies_it(dist, image, tmp_path):
    [path], [tag] = dist.glob("*-image-*.tar"), image[0]
    run("skopeo", "copy", f"docker-archive:{path}:{tag}", f"dir:{tmp_path}/copy")
    assert json.loads(run("skopeo", "inspect", "--config", f"dir:{tmp_path}/copy").stdout)["config"] == image[1]


def test_the_chart_names_the_image(dist, image):
    [chart] = dist.glob("*.tgz")
    objects = filter(None, yaml.safe_load_all(run("helm", "template", "messina", chart).stdout))
    [proxy] = [item for item in objects if (item["kind"], item["metadata"]["name"]) == ("DaemonSet", "messina")]
    assert [container["image"] for container in proxy["spec"]["template"]["spec"]["containers"]] == image[0]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--binary"], "usage:"),
        (["--binary", "no such file"], "no such file is not an executable file"),
        (["--binary", "/bin/true"], "is not a messina binary"),
    ],
)
def test_a_wrong_argument_leaves_the_last_release(dist, arguments, error):
    before = (dist / "SHA256SUMS").stat()
    done = run(ROOT / "packaging/release", *arguments, check=False)
    assert done.returncode == 1 and error in done.stderr
    assert (dist / "SHA256SUMS").stat().st_ino == before.st_ino
