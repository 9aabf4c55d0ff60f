"""The cluster's nodes, and the ways in which they are taken out of service."""

import json
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cluster import get, kubectl
from harness import HERE, Sandbox, run

RIG = HERE / "rig/cluster.sh"
POOL_SIZE = 3  # As many as tests/system/on-cluster boots.
EXCLUDED = "node.kubernetes.io/exclude-from-external-load-balancers"
DRAIN_TIMEOUT = 180  # It only turns a hang into a failure.

Object = dict[str, Any]


@dataclass(frozen=True, order=True)
class Node:
    number: int

    def __repr__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"node{self.number}"

    @property
    def ip(self) -> str:
        return f"198.18.0.1{self.number}"

    def exclude(self) -> None:
        kubectl("label", "node", self.name, f"{EXCLUDED}=true")

    def import_image(self, archive: Path) -> None:
        run(RIG, "images", self.number, "import", archive)

    def tag_image(self, image: str, name: str) -> None:
        run(RIG, "images", self.number, "tag", "--force", image, name)

    def ip_command(self, *arguments: str) -> None:
        run(RIG, "ip", self.number, *arguments)

    def pods(self) -> list[Object]:
        return get("pods", "--all-namespaces", f"--field-selector=spec.nodeName={self.name}")["items"]

    def marks(self) -> Object:
        """Everything that could be left on the Node object."""
        node = get("node", self.name)
        return {key: node["metadata"].get(key) for key in ("labels", "annotations", "finalizers")} | node["spec"]


# The rig has addresses for these.
ALL_NODES = [Node(number) for number in range(1, 10)]


class Pool:
    def __init__(self) -> None:
        self.running = ALL_NODES[:POOL_SIZE]
        self._powered_off: list[Node] = []
        self._spare = ALL_NODES[POOL_SIZE:]

    def __iter__(self) -> Iterator[Node]:
        return iter(list(self.running))

    def add(self) -> Node:
        node = self._spare.pop(0)
        run(RIG, "add", node.number)
        self.running.append(node)
        return node

    def power_off(self, node: Node) -> None:
        run(RIG, "power-off", node.number)
        self.running.remove(node)
        self._powered_off.append(node)

    def delete_powered_off(self) -> None:
        """Does what a cloud does when a machine has gone."""
        while self._powered_off:
            node = self._powered_off.pop()
            kubectl("delete", "node", node.name)
            # The garbage collector would take a minute.
            kubectl("delete", "pods", "--all-namespaces", f"--field-selector=spec.nodeName={node.name}", "--force")
            self._spare.append(node)

    def restore(self) -> None:
        """Leaves the usual number of nodes, all in service."""
        for node in self.running[POOL_SIZE:]:
            self.power_off(node)
        self.delete_powered_off()
        patch = {"metadata": {"labels": {EXCLUDED: None}}, "spec": {"unschedulable": None, "taints": None}}
        kubectl("patch", "node", *(node.name for node in self), "--type=merge", "--patch", json.dumps(patch))
        while len(self.running) < POOL_SIZE:
            self.add()


def cordon(*nodes: Node) -> None:
    kubectl("cordon", *(node.name for node in nodes))


def uncordon(node: Node) -> None:
    kubectl("uncordon", node.name)


def evict(pod: Object) -> None:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"namespace": namespace, "name": name}}
    path = f"/api/v1/namespaces/{namespace}/pods/{name}/eviction"
    kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


class Drain:
    """A plain `kubectl drain`, in the background."""

    def __init__(self, sandbox: Sandbox, node: Node) -> None:
        self.node = node
        self.started_at = time.monotonic()
        self.returned_at = float("inf")
        self._process: subprocess.Popen[str] = sandbox.spawn("kubectl", "drain", "--ignore-daemonsets", node.name)
        self._waiter = threading.Thread(target=self._note_return, daemon=True)
        self._waiter.start()

    def wait(self) -> float:
        """Returns how many seconds it took."""
        self._waiter.join(DRAIN_TIMEOUT)
        assert self._process.returncode == 0, f"kubectl drain {self.node} hangs, or has failed"
        seconds = self.returned_at - self.started_at
        print(f"kubectl drain {self.node} took {seconds:.1f} s")
        return seconds

    def _note_return(self) -> None:
        self._process.wait()
        self.returned_at = time.monotonic()
