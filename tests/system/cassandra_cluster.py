"""A real Apache Cassandra cluster. It is slow to start, so the tests share one and take it as they find it."""

import re

from harness import HERE, TEST_TIMEOUT, run, until

RIG = HERE / "rig/cassandra"
DOMAIN = "cql.shop.example.com"
PORT = 9142


def logged_host_id(log):
    """From the node's own log, so that it owes nothing to the proxy. Only a first start logs it."""
    return re.search(r"host ?id.*([0-9a-f]{8}-[0-9a-f-]{27})", log, re.I)[1]


class Node:
    def __init__(self, cluster, number):
        self.cluster, self.number, self.ip = cluster, number, f"198.18.1.{number}"

    @property
    def address(self):
        return f"{self.ip}:{PORT}"

    def start(self):
        settings = self.cluster.directory, self.number, self.ip, self.cluster.authentication
        self.process = self.cluster.sandbox.spawn(RIG / "node.sh", *settings)

    def stop(self):
        self.process.terminate()
        self.process.wait(TEST_TIMEOUT)

    def log(self):
        assert self.process.poll() is None, self.process.log.read_text()[-3000:]
        return self.process.log.read_text()

    def wait(self):
        # Two waits, since each has a time limit, and a start on a busy machine can outlast one.
        for line in ("Cassandra version", "Starting listening for CQL clients"):
            until(f"node {self.number}", lambda line=line: line in self.log(), pause=0.3)

    def read_host_id(self):
        self.host_id = logged_host_id(self.log())


class Cassandra:
    def __init__(self, sandbox):
        self.sandbox, self.directory = sandbox, sandbox.directory
        self.authentication = "certificates"
        self.nodes = []
        run(RIG / "certificates.sh", self.directory, DOMAIN)
        self.add_nodes(3)

    def addresses(self):
        return {node.host_id: node.address for node in self.nodes}

    def add_nodes(self, count):
        new = [Node(self, len(self.nodes) + 1 + index) for index in range(count)]
        self._start(new)
        for node in new:
            node.read_host_id()
        self.nodes += new
        self._wait_for_ring()

    def authenticate_by(self, authentication):
        """`passwords` or client `certificates`. A change restarts the cluster."""
        if authentication == self.authentication:
            return
        self.authentication = authentication
        for node in self.nodes:
            node.process.terminate()
        for node in self.nodes:
            node.process.wait(TEST_TIMEOUT)
        self._start(self.nodes)
        self._wait_for_ring()

    def _start(self, nodes):
        for node in nodes:
            node.start()
        for node in nodes:
            node.wait()

    def _wait_for_ring(self):
        lines = [(a, f"/{b.ip}:7000 is now UP") for a in self.nodes for b in self.nodes if a is not b]
        until("every node to see the others", lambda: all(line in node.log() for node, line in lines), pause=0.3)
