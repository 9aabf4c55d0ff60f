"""The manual's steps for running the tarball as a service."""

import shutil

from harness import ROOT
from service import CONFIG, Clients, expect_successor_of, route_to, show, state, until_routed
from snippets import snippets

STEPS = snippets(ROOT / "docs/install.md")


def test_the_manual_makes_a_service_of_the_tarball_and_upgrades_it(sandbox, monkeypatch):
    [tarball] = ROOT.glob("packages/*.tar.gz")
    shutil.copy(tarball, sandbox.directory)
    monkeypatch.chdir(sandbox.directory)
    [unpack], [start, upgrade] = STEPS["The tarball"], STEPS["As a service"]

    # The package leaves its user behind, and these steps must make their own.
    show("userdel", "messina", check=False)
    show("sh", "-ec", unpack + start)
    clients = Clients(sandbox)
    CONFIG.write_text(route_to(clients.backend))
    until_routed("a.test")
    clients.expect_served()

    pid = state("MainPID")
    show("sh", "-ec", unpack + upgrade)
    expect_successor_of(pid, "/usr/local/bin/messina")
    clients.expect_served()
