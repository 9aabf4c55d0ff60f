"""The installed service, and clients of it."""

import os
import socket
from pathlib import Path

from harness import Backend, run, until

CONFIG = Path("/etc/messina/messina.yaml")
DROP_INS = Path("/etc/systemd/system/messina.service.d")
OWN_UNIT = Path("/etc/systemd/system/messina.service")
UPGRADE = "/usr/libexec/messina/upgrade"


def show(*command, check=True):
    """Runs a command, and prints it with its output."""
    done = run("sh", "-c", '"$@" 2>&1', "sh", *command, check=check)
    print("#", *command, f"\n{done.stdout}")
    return done


def install(package, check=True):
    return show("dpkg", "--install", f"/mnt/packages/{package}.deb", check=check)


def state(name):
    return run("systemctl", "show", "--value", "--property", name, "messina").stdout.strip()


def log():
    run("journalctl", "--sync")
    return run("journalctl", "--unit=messina", "--output=cat").stdout


def has_drained_and_stopped():
    """A process that is killed in its drain doesn't log its own end."""
    return "INFO stopped" in log().partition("drain begins")[2]


def processes():
    return Path("/sys/fs/cgroup/system.slice/messina.service/cgroup.procs").read_text().split()


def route_to(backend):
    return f"routes:\n  - {{host: a.test, backends: [{backend.address}]}}\n"


def until_routed(text):
    until(text, lambda: text in run("messina", "routes", check=False).stdout)


def expect_successor_of(pid, binary="/usr/bin/messina"):
    """Waits until another process, of the installed binary, is the whole service."""
    until("a successor", lambda: state("MainPID") != pid)
    successor = state("MainPID")
    until("the predecessor's exit", processes, [successor])
    assert os.path.samefile(f"/proc/{successor}/exe", binary)
    assert (state("ActiveState"), state("NRestarts")) == ("active", "0")


class Clients:
    def __init__(self, sandbox):
        self.backend = Backend(sandbox, "127.0.0.1")
        self.pairs = []

    def open(self, count, via="127.0.0.1:9142"):
        self.pairs += [self.backend.pair(via) for _ in range(count)]

    def expect_served(self):
        """Every connection that was ever opened still carries bytes both ways, and so does a new one."""
        self.open(1)
        for client, server in self.pairs:
            for sender, receiver in (client, server), (server, client):
                message = os.urandom(16)
                sender.sendall(message)
                assert receiver.recv(len(message), socket.MSG_WAITALL) == message
