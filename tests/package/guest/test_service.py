"""The unit: start, reload, upgrade in place, and stop."""

import os
import pwd
import signal
from pathlib import Path

from harness import run, until
from service import (
    CONFIG,
    DROP_INS,
    UPGRADE,
    expect_successor_of,
    has_drained_and_stopped,
    log,
    show,
    state,
    until_routed,
)


def test_it_starts_confined_and_is_restarted_after_a_crash(clients):
    show("systemctl", "status", "messina")
    assert (state("ActiveState"), state("UnitFileState")) == ("active", "enabled")
    clients.expect_served()
    pid = state("MainPID")
    status = Path(f"/proc/{pid}/status").read_text()
    assert f"Uid:\t{pwd.getpwnam('messina').pw_uid}\t" in status and "Seccomp:\t2" in status

    # A backend's name resolves inside the sandbox.
    CONFIG.write_text(CONFIG.read_text() + "  - {host: b.test, backends: [localhost:1]}\n")
    until_routed("127.0.0.1:1 ")
    assert "not permitted" not in log()

    # systemd must notice the crash of a process that it did not start, too.
    show(UPGRADE)
    expect_successor_of(pid)
    os.kill(int(state("MainPID")), signal.SIGKILL)
    until("a restart", lambda: (state("NRestarts"), state("ActiveState")), ("1", "active"))
    clients.pairs.clear()
    clients.expect_served()


def test_a_reload_works_and_fails_on_a_bad_file(clients):
    pid, good = state("MainPID"), CONFIG.read_text()
    # The file has not changed, so only the signal can cause this.
    reloads = log().count("config reloaded")
    show("systemctl", "reload", "messina")
    until("a reload", lambda: log().count("config reloaded"), reloads + 1)

    CONFIG.write_text(good.replace("backends: [127", "backend: [127"))
    assert show("systemctl", "reload", "messina", check=False).returncode != 0
    assert "`backend`" in show("systemctl", "status", "messina").stdout
    clients.expect_served()

    CONFIG.write_text(good)
    show("systemctl", "reload", "messina")
    assert state("MainPID") == pid


def test_sigusr2_applies_new_settings_and_a_bad_file_changes_nothing(clients):
    pid, good = state("MainPID"), CONFIG.read_text()
    CONFIG.write_text(good + "drainDelay: soon\n")
    # The second failure has the same cause, and must be told from the first.
    for _ in range(2):
        done = show(UPGRADE, check=False)
        assert done.returncode == 1 and "soon" in done.stdout and "the upgrade failed" in done.stdout
    assert (state("MainPID"), state("ActiveState")) == (pid, "active")
    clients.expect_served()

    CONFIG.write_text(good.replace('"[::]:9142"', '"[::]:9142", "[::]:443"'))
    show("systemctl", "kill", "--kill-who=main", "--signal=USR2", "messina")
    expect_successor_of(pid)
    clients.open(1, via="127.0.0.1:443")
    clients.expect_served()
    show("systemctl", "reload", "messina")


def test_a_stop_after_an_upgrade_waits_for_a_drain_that_outlasts_the_units_timeout(clients):
    DROP_INS.mkdir()
    (DROP_INS / "short.conf").write_text("[Service]\nTimeoutStopSec=5s\n")
    run("systemctl", "daemon-reload")
    CONFIG.write_text(CONFIG.read_text() + "drainDelay: 10s\ndrainWindow: 3s\n")
    pid = state("MainPID")
    show(UPGRADE)
    expect_successor_of(pid)

    run("systemctl", "stop", "--no-block", "messina")
    until("the drain", lambda: "drain begins" in log() or state("MainPID") == "0")
    clients.expect_served()
    show("systemctl", "stop", "messina")
    assert has_drained_and_stopped()
    assert (state("ActiveState"), state("Result")) == ("inactive", "success")
    assert all(client.recv(1) == b"" for client, _ in clients.pairs)
