"""All tests share one cluster, and those of a file one database. Each starts with three nodes, and no release."""

from collections.abc import Iterator
from pathlib import Path

import pytest
from cluster import create_namespace
from database import Database
from harness import Sandbox
from nodes import Pool
from release import Release


def pytest_configure(config: pytest.Config) -> None:
    # These tests cordon and delete the nodes of whatever cluster kubectl reaches.
    if b"cluster.sh\0--isolated" not in Path("/proc/1/cmdline").read_bytes():
        raise pytest.UsageError("run these through tests/system/on-cluster, which gives them a cluster of their own")
    config.addinivalue_line("markers", "brief: the one case of its kind that .ci/run has time for")


# The walk-throughs take its namespace and its addresses for databases of their own.
@pytest.fixture(scope="module")
def database(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Database]:
    with Sandbox(tmp_path_factory.mktemp("database")) as sandbox:
        yield Database(sandbox)


@pytest.fixture(scope="session")
def pool() -> Pool:
    return Pool()


@pytest.fixture
def release(pool: Pool, database: Database) -> Iterator[Release]:
    pool.restore()
    create_namespace("messina", **{"pod-security.kubernetes.io/enforce": "privileged"})
    release = Release(pool)
    yield release
    pool.delete_powered_off()
    release.remove()


@pytest.fixture
def sandbox(tmp_path: Path, release: Release, request: pytest.FixtureRequest) -> Iterator[Sandbox]:
    """It closes before the release is removed."""
    failures = request.session.testsfailed
    with Sandbox(tmp_path) as sandbox:
        yield sandbox
        if request.session.testsfailed > failures:
            release.print_state()
