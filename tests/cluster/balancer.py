"""HAProxy as a cloud's balancer: it sends clients to the Service's node port, and checks its health check port."""

import csv
import json
import socket
from collections.abc import Iterable

from cluster import get, kubectl
from harness import Sandbox
from nodes import ALL_NODES, Node
from release import NAMESPACE
from waiting import eventually

IP = "198.18.0.1"
ADDRESS = f"{IP}:9142"
HOSTNAME = "balancer.example.com"

# No retries, and a dial ends before its SYN is sent again, so that each refusal reaches the client.
CONFIG = """
global
 stats socket {stats}
listen cql
 bind {address}
 retries 0
 timeout connect 900ms
 timeout check 3s
 option httpchk GET /healthz
 default-server check port {health_port} inter 200ms fall 6 rise 1 {when_down}
"""
SERVER = """
 bind {address}
 use-server {node.name} if {{ dst_port {port} }}
 server {node.name} {node.ip}:{node_port}
"""
METADATA = """
listen metadata
 bind {ip}:{port}
"""
METADATA_SERVER = " server {node.name} {node.ip}:{node_port} track cql/{node.name}\n"


class Balancer:
    """A node is down after 1 s of failed checks. One that `cuts` then closes that node's connections."""

    def __init__(self, sandbox: Sandbox, healthy: Iterable[Node], *, cuts: bool, service: str = "messina") -> None:
        spec = get(NAMESPACE, f"service/{service}")["spec"]
        self._stats = sandbox.directory / "haproxy.sock"
        when_down = "on-marked-down shutdown-sessions" if cuts else ""
        config = CONFIG.format(
            stats=self._stats, address=ADDRESS, health_port=spec["healthCheckNodePort"], when_down=when_down
        )
        for node in ALL_NODES:
            address = self.address_through(node)
            port = address.split(":")[1]
            config += SERVER.format(node=node, address=address, port=port, node_port=spec["ports"][0]["nodePort"])
        for metadata in (port for port in spec["ports"] if port["name"] == "metadata"):
            config += METADATA.format(ip=IP, port=metadata["port"])
            config += "".join(METADATA_SERVER.format(node=node, node_port=metadata["nodePort"]) for node in ALL_NODES)
        sandbox.haproxy(ADDRESS, config)

        status = json.dumps({"status": {"loadBalancer": {"ingress": [{"hostname": HOSTNAME}]}}})
        kubectl(NAMESPACE, "patch", f"service/{service}", "--subresource=status", "--type=merge", "--patch", status)
        self.expect_healthy(healthy)

    def address_through(self, node: Node) -> str:
        """Clients of this address go to that node, if it is up."""
        return f"{IP}:{10000 + node.number}"

    def healthy(self) -> set[Node]:
        """The nodes that passed their last check."""
        return {node for node, stats in self._servers().items() if stats["check_status"].endswith("L7OK")}

    def expect_healthy(self, nodes: Iterable[Node]) -> None:
        """Waits until these are up and all others are down."""
        expected = set(nodes)
        eventually("the healthy nodes", self.healthy, expected)
        eventually(
            "the nodes that are up",
            lambda: {node for node, stats in self._servers().items() if stats["status"] != "DOWN"},
            expected,
        )

    def failed_checks(self, nodes: Iterable[Node]) -> int:
        """Counts only those of a node that was up, so one that is down adds to it only by passing a check first."""
        servers = self._servers()
        return sum(int(servers[node]["chkfail"]) for node in nodes)

    def connections(self, node: Node) -> int:
        return int(self._servers()[node]["scur"])

    def _servers(self) -> dict[Node, dict[str, str]]:
        with socket.socket(socket.AF_UNIX) as stats:
            stats.connect(str(self._stats))
            stats.sendall(b"show stat\n")
            with stats.makefile() as answer:
                rows = {row["svname"]: row for row in csv.DictReader(answer) if row["# pxname"] == "cql"}
        return {node: rows[node.name] for node in ALL_NODES}
