"""A proxy and a controller with the chart's rights and settings, on an API server that has no kubelet."""

import os
import socket
import threading
from typing import Any

import yaml
from cluster import apply, control_plane, create_namespace, kubectl, rendered
from gateway_objects import Object, expose, gateway, services_of
from harness import BUILD_DIR, Messina, Sandbox, connect, free_address, hello, until
from pool import patch_status

QUICK = ["--api-timeout=6s", "--removal-grace=1s", "--drain-delay=0s", "--drain-window=1s"]

# The proxy knows a pod by its address, so no two backends may share one.
_POD_ADDRESSES = (f"198.18.190.{number}" for number in range(1, 255))


class Installation:
    """Its namespace, its class and its tenant's namespace are named after it, since tests share the API server."""

    def __init__(self, sandbox: Sandbox, name: str, *settings: str, start: bool = True) -> None:
        self.sandbox, self.name, self.tenant = sandbox, name, f"{name}-shop"
        create_namespace(name)
        create_namespace(self.tenant)
        ours = ["gateway.enabled=true", f"gateway.className={name}", f"gateway.controllerName=messina/{name}"]
        self.objects = rendered(*ours, "drain.withNode=false", "ingressClass.create=false", *settings, namespace=name)
        self._listen, self._admin = free_address(), free_address()
        if start:
            apply(*self.objects)
            self.start_controller()
            self.proxy = self.start_proxy()

    def start_controller(self) -> None:
        container = self._container("Deployment")
        arguments = [each for each in container["args"] if not each.startswith(("--config", "--drain"))]
        env = self._env(container, "messina-controller") | {"PATH": os.environ["PATH"], "HOSTNAME": "controller"}
        self.controller = self.sandbox.spawn(BUILD_DIR / "messina", *arguments, *QUICK, env=env)

    def start_proxy(self) -> Messina:
        """It takes over from the one before."""
        container = self._container("DaemonSet")
        flags = [each for each in container["args"] if each.startswith(("--kubernetes", "--namespace", "--handover="))]
        env = self._env(container, "messina")
        return Messina(self.sandbox, *flags, *QUICK, listen=self._listen, admin=self._admin, **env)

    def add_gateway(self, name: str, *listeners: Object, **spec: object) -> None:
        apply(gateway(self.tenant, name, self.name, *listeners, **spec))

    def service(self, name: str) -> Object:
        until(f"the Service of {name}", lambda: len(services_of(self.name, self.tenant, name)), 1)
        return services_of(self.name, self.tenant, name)[0]

    def targets(self, name: str) -> dict[int, int]:
        return {port["port"]: port["targetPort"] for port in self.service(name)["spec"]["ports"]}

    def address(self, name: str, port: int = 443) -> str:
        """Where the Gateway's Service would send this port's clients."""
        until(f"port {port} of {name}", lambda: port in self.targets(name))
        return f"127.0.0.1:{self.targets(name)[port]}"

    def give_address(self, name: str, **entry: str) -> None:
        service = self.service(name)["metadata"]["name"]
        patch_status("-n", self.name, f"service/{service}", loadBalancer={"ingress": [entry]})

    def add_backend(self, name: str, namespace: str | None = None) -> Object:
        """A server that speaks first, to say its name, and then echoes. Returns a backendRef to it."""
        ip = next(_POD_ADDRESSES)
        listener = self.sandbox.enter_context(socket.create_server((ip, 0)))
        threading.Thread(target=_serve, args=[listener, name], daemon=True).start()
        return expose(namespace or self.tenant, name, [ip], listener.getsockname()[1])

    def delete(self, kind_and_name: str) -> None:
        kubectl("delete", "-n", self.tenant, kind_and_name)

    def _container(self, kind: str) -> Any:
        workloads = (each for each in self.objects if each["kind"] == kind and "anchor" not in each["metadata"]["name"])
        return next(workloads)["spec"]["template"]["spec"]["containers"][0]

    def _env(self, container: Object, account: str) -> dict[str, str]:
        kubeconfig = yaml.safe_load(control_plane("sa-kubeconfig", self.name, account))
        kubeconfig["contexts"][0]["context"]["namespace"] = self.name
        ours = {each["name"]: each["value"] for each in container["env"] if "GATEWAY" in each["name"]}
        return ours | {"KUBECONFIG": str(self.sandbox.file(yaml.dump(kubeconfig)))}


def _serve(listener: socket.socket, name: str) -> None:
    def echo(connection: socket.socket) -> None:
        with connection:
            try:
                connection.sendall(f"{name}\n".encode())
                while data := connection.recv(4096):
                    connection.sendall(data)
            except OSError:
                pass

    try:
        while True:
            threading.Thread(target=echo, args=[listener.accept()[0]], daemon=True).start()
    except OSError:
        pass


class Client:
    """With no server name it sends nothing. `answer` is the first line that it gets, or None if it is refused."""

    def __init__(self, address: str, name: str | None = None) -> None:
        self.answer: str | None = None
        try:
            self._socket = connect(address)
        except ConnectionRefusedError:
            return
        self._lines = self._socket.makefile("rb")
        try:
            self._socket.sendall(hello(name) if name else b"")
            self.answer = self._lines.readline().decode().strip()
        except ConnectionResetError:
            self.answer = ""

    def is_open(self) -> bool:
        try:
            self._socket.sendall(b"\nping\n")
            return any(line == b"ping\n" for line in self._lines)
        except OSError:
            return False


def answer(address: str, name: str | None = None) -> str | None:
    """The backend's name, or "" for a bare close."""
    return Client(address, name).answer


def expect_answer(address: str, name: str | None, expected: str | None) -> None:
    until(f"the answer for {name} at {address}", lambda: answer(address, name), expected)
