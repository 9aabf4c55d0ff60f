from pathlib import Path

import pytest
from harness import Sandbox, run
from service import CONFIG, DROP_INS, OWN_UNIT, Clients, install, route_to, until_routed


def pytest_configure(config):
    # These tests install packages and start services.
    if not Path("/etc/systemd/system/tests.service").exists():
        raise pytest.UsageError("run these through tests/package/on-systemd, which gives them a machine of their own")


@pytest.fixture
def sandbox(tmp_path):
    """A machine with no messina and an empty journal."""
    with Sandbox(tmp_path) as sandbox:
        run("journalctl", "--rotate", "--vacuum-time=1us")
        sandbox.callback(purge)
        yield sandbox


@pytest.fixture
def clients(sandbox):
    """Installs the package, adds a route, and holds connections open through it."""
    install("current")
    clients = Clients(sandbox)
    CONFIG.write_text(CONFIG.read_text() + route_to(clients.backend))
    until_routed("a.test")
    clients.open(10)
    return clients


def purge():
    print(run("journalctl", "--unit=messina", "--no-pager").stdout)
    # SIGINT skips the drain's delay.
    run("systemctl", "kill", "--signal=INT", "messina", check=False)
    run("systemctl", "disable", "--now", "messina", check=False)
    run("dpkg", "--purge", "messina")
    run("rm", "-rf", CONFIG.parent, DROP_INS, OWN_UNIT, "/usr/local/bin/messina")
    run("systemctl", "reset-failed")
