from pathlib import Path

import pytest
from harness import ROOT, Sandbox, run


def pytest_configure(config):
    # These tests mount over /etc and /usr.
    if b"netns" not in Path("/proc/1/cmdline").read_bytes():
        raise pytest.UsageError("run these through tests/package/run, which gives them namespaces of their own")


@pytest.fixture
def sandbox(tmp_path):
    with Sandbox(tmp_path) as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
def dist():
    return ROOT / "target/dist"


@pytest.fixture(scope="session")
def deb(dist):
    [deb] = dist.glob("*.deb")
    return deb


@pytest.fixture
def installed(sandbox, deb):
    """Installs the package on a copy of this machine's files, which ends with the test."""

    def mount(kind, options, target):
        run("mount", "-t", kind, "-o", options, kind, target)
        sandbox.callback(run, "umount", "--lazy", target)

    # With an empty /run, the package's scripts can't reach this machine's own systemd.
    mount("tmpfs", "mode=755", "/run")
    for name in ("etc", "usr", "var"):
        upper, work = Path(f"/run/changes/{name}"), Path(f"/run/changes/{name}.work")
        upper.mkdir(parents=True)
        work.mkdir()
        mount("overlay", f"lowerdir=/{name},upperdir={upper},workdir={work}", f"/{name}")
    # Some container images tell dpkg to leave out man pages.
    run("dpkg", "--path-include=/usr/share/*", "--install", deb)
