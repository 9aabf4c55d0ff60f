"""The package's scripts, while clients are connected."""

import socket
from pathlib import Path

from harness import run, until
from service import CONFIG, OWN_UNIT, UPGRADE, expect_successor_of, has_drained_and_stopped, install, show, state


def package_status():
    return run("dpkg-query", "--show", "--showformat=${db:Status-Status}", "messina").stdout


def test_an_upgrade_and_a_downgrade_close_no_connection(clients):
    for package in "next", "current":
        pid = state("MainPID")
        assert "has taken over" in install(package).stdout
        expect_successor_of(pid)
        assert Path("/usr/bin/messina").read_bytes().endswith(b"next\n") == (package == "next")
        clients.expect_served()


def test_a_failed_upgrade_says_so_and_can_be_rolled_back_or_tried_again(clients):
    pid = state("MainPID")
    done = install("broken", check=False)
    assert done.returncode != 0 and package_status() == "half-configured"
    assert "this build is broken" in done.stdout and f"process {pid} is still serving" in done.stdout
    assert state("MainPID") == pid
    clients.expect_served()
    install("current")
    expect_successor_of(pid)

    pid, good = state("MainPID"), CONFIG.read_text()
    CONFIG.write_text(good + "drainDelay: soon\n")
    assert install("next", check=False).returncode != 0
    CONFIG.write_text(good)
    show("dpkg", "--configure", "messina")
    assert package_status() == "installed"
    expect_successor_of(pid)
    clients.expect_served()


def test_a_policy_against_restarts_leaves_the_process_alone(clients):
    pid, policy = state("MainPID"), Path("/usr/sbin/policy-rc.d")
    policy.write_text("#!/bin/sh\nexit 101\n")
    policy.chmod(0o755)
    try:
        assert UPGRADE in install("next").stdout
    finally:
        policy.unlink()
    assert state("MainPID") == pid


def test_removal_drains_and_a_new_installation_starts_again_once_its_port_is_free(clients):
    CONFIG.write_text(CONFIG.read_text() + "drainDelay: 2s\ndrainWindow: 2s\n")
    show(UPGRADE)
    show("dpkg", "--remove", "messina")
    assert has_drained_and_stopped() and state("LoadState") == "not-found"
    assert not Path("/run/messina").exists()

    with socket.create_server(("127.0.0.1", 9142)):
        assert "it did not start" in install("current").stdout
        assert package_status() == "installed"
    until("a start", lambda: state("ActiveState"), "active")
    clients.pairs.clear()
    clients.expect_served()


def test_a_service_that_was_there_before_the_package_gets_no_signal(sandbox):
    # SIGUSR2 kills this program, as it does the versions that can't upgrade in place.
    OWN_UNIT.write_text("[Service]\nExecStart=sleep infinity\n")
    run("systemctl", "daemon-reload")
    run("systemctl", "start", "messina")
    pid = state("MainPID")

    assert "is left alone" in install("current").stdout
    assert "may not survive SIGUSR2" in show(UPGRADE, check=False).stdout
    assert (state("MainPID"), state("ActiveState")) == (pid, "active")
