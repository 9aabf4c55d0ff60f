"""Follows the manual's walk-through for virtual machines, which ends with a list of what is replaced here.

tests/system/on-cassandra runs this.
"""

import os
import re

import pytest
from cassandra_cluster import DOMAIN, RIG, logged_host_id
from harness import BUILD_DIR, HERE, run, until
from walkthrough import Walkthrough, Workstation, bash

NODES = {"db1": "192.0.2.11", "db2": "192.0.2.12", "db3": "192.0.2.13"}
PROXY_PRIVATE_IP, PROXY_PUBLIC_IP, WORKSTATION_IP = "192.0.2.10", "203.0.113.10", "203.0.113.2"
# A machine has none of the workstation's programs, so its `messina` can only be the package's.
MACHINE_ENV = {"PATH": "/usr/sbin:/usr/bin", "DEBIAN_FRONTEND": "noninteractive"}
# The tests run as root.
SUDO = 'sudo() { "$@"; }'


class Machine:
    def __init__(self, sandbox, name):
        self.sandbox, self.name, self.home = sandbox, name, sandbox.directory / name
        self.home.mkdir()
        process = sandbox.spawn(HERE / "rig/machine.sh", name)
        assert process.stdout.readline() == "ready\n", process.log.read_text()
        self.pid = process.pid
        namespaces = f"--target={self.pid}", "--net", "--mount", "--uts", f"--pid=/proc/{self.pid}/ns/pid_for_children"
        self._enter = "nsenter", *namespaces, "env", f"--chdir={self.home}"

    def run(self, command):
        return run(*self._enter, *bash(f"{SUDO}\n{command}"), env=MACHINE_ENV).stdout

    def spawn(self, *command):
        return self.sandbox.spawn(*self._enter, *command, env=MACHINE_ENV)

    def assign(self, interface, ip):
        self.run(f"ip address add {ip}/24 dev {interface}; ip link set {interface} up")


@pytest.mark.brief
def test_vms(sandbox):
    workstation, proxy = Workstation(sandbox), Machine(sandbox, "proxy")
    nodes = [Machine(sandbox, name) for name in NODES]
    connect_privately(proxy, nodes)
    connect_publicly(proxy, workstation)
    assert "unreachable" in run("ip", "route", "get", NODES["db1"], check=False).stderr
    for node in nodes:
        provide_cassandra(node)
    # Its last argument is a machine's name and a colon.
    write_script(workstation.bin / "scp", f'target=${{!#}}\ncp "${{@:1:$#-1}}" "{sandbox.directory}/${{target%:}}/"')
    workstation.use_python("cassandra-driver")

    page = Walkthrough("walkthrough-vms.md", workstation, **{each.name: each.run for each in (proxy, *nodes)})
    page.follow(
        skip=["openjdk-17-jre-headless", "archive.apache.org", "python3 -m venv", "pip install"],
        replace={
            "packaging/release": lambda: build_release(workstation),
            "systemctl restart messina": lambda: start_service(proxy),
        },
        before={"messina routes": lambda: await_nodes(proxy)},
    )
    page.expect_every_node({logged_host_id((node.home / "cassandra.log").read_text()) for node in nodes})


def connect_privately(proxy, nodes):
    proxy.run("ip link add private type bridge")
    proxy.assign("private", PROXY_PRIVATE_IP)
    for node in nodes:
        run("ip", "link", "add", node.name, "netns", proxy.pid, "type", "veth", "peer", "eth0", "netns", node.pid)
        proxy.run(f"ip link set {node.name} master private up")
        node.assign("eth0", NODES[node.name])


def connect_publicly(proxy, workstation):
    run("ip", "link", "add", "public", "up", "type", "veth", "peer", "public", "netns", proxy.pid)
    run("ip", "address", "add", f"{WORKSTATION_IP}/24", "dev", "public")
    proxy.assign("public", PROXY_PUBLIC_IP)
    workstation.add_dns_record(DOMAIN, PROXY_PUBLIC_IP)


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)


def provide_cassandra(node):
    """Its first argument is -f."""
    unpacked, log = node.home / "apache-cassandra-5.0.9", node.home / "cassandra.log"
    write_script(unpacked / "bin/cassandra", f'exec "{RIG}/daemon.sh" "{unpacked}/data" "${{@:2}}"')
    log.touch()
    node.sandbox.callback(lambda: print(f"--- {node.name}\n{log.read_text()[-1500:]}"))


def build_release(workstation):
    # The workstation's tree is no git clone.
    env = os.environ | {"MAINTAINER": "Test <test@example.com>", "SOURCE_DATE_EPOCH": "1700000000"}
    run(workstation.source / "packaging/release", "--binary", BUILD_DIR / "messina", env=env)


def start_service(proxy):
    """Runs the installed unit's command as systemd would, and waits until it serves."""
    unit = dict(re.findall(r"^(\w+)=(.*)$", proxy.run("cat /lib/systemd/system/messina.service"), re.M))
    user, group = unit["User"], unit["Group"]
    proxy.run(f"install -d -o {user} -g {group} /run/{unit['RuntimeDirectory']}")
    as_user = "setpriv", f"--reuid={user}", f"--regid={group}", "--init-groups"
    service = proxy.spawn(*as_user, "env", "--chdir=/", *unit["ExecStart"].split())
    until("the service", lambda: "serving" in service.log.read_text() or service.poll() is not None)
    assert service.poll() is None, service.log.read_text()


def await_nodes(proxy):
    """The page allows a few seconds for this."""
    until("every node to answer the proxy", lambda: "3 of 3" in proxy.run("messina routes"), pause=0.3)
