"""The Gateway API's objects, and their status as a user reads it."""

from typing import Any

from cluster import apply, get, kubectl, resource
from harness import ROOT

Object = dict[str, Any]

API = "gateway.networking.k8s.io/v1"
TOOLS = ROOT / "target/tools/gateway"
KINDS = ("gatewayclasses", "gateways", "tlsroutes", "tcproutes", "referencegrants")


def install_crds(kinds: tuple[str, ...] = KINDS) -> None:
    files = [f"--filename={TOOLS}/crds/gateway.networking.k8s.io_{kind}.yaml" for kind in kinds]
    kubectl("apply", "--server-side", *files)
    kubectl("wait", "--for=condition=Established", *files)


def tls(name: str = "tls", port: int = 443, **more: object) -> Object:
    return {"name": name, "port": port, "protocol": "TLS", "tls": {"mode": "Passthrough"}} | more


def tcp(name: str = "tcp", port: int = 9042, **more: object) -> Object:
    return {"name": name, "port": port, "protocol": "TCP"} | more


def gateway(namespace: str, name: str, class_name: str, *listeners: Object, **more: object) -> Object:
    return resource(
        API, "Gateway", namespace, name, spec={"gatewayClassName": class_name, "listeners": listeners} | more
    )


def route(namespace: str, name: str, parents: list[Object], backends: list[Object], *hostnames: str) -> Object:
    """With no hostname it is a TCPRoute."""
    spec = {"parentRefs": parents, "rules": [{"backendRefs": backends}]}
    if not hostnames:
        return resource(API, "TCPRoute", namespace, name, spec=spec)
    return resource(API, "TLSRoute", namespace, name, spec=spec | {"hostnames": hostnames})


def expose(namespace: str, name: str, ips: list[str], port: int) -> Object:
    """Makes a Service for these addresses, and returns a backendRef to it."""
    ports = [{"name": "cql-ssl", "port": port}]
    body = {"addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [ip]} for ip in ips]}
    apply(
        resource("v1", "Service", namespace, name, spec={"clusterIP": "None", "ports": ports}),
        resource("discovery.k8s.io/v1", "EndpointSlice", namespace, name, {"kubernetes.io/service-name": name}, **body),
    )
    return {"name": name, "port": port}


def services_of(installation_namespace: str, namespace: str, name: str) -> list[Object]:
    services = get("-n", installation_namespace, "services", "--selector=messina/installation=messina")["items"]
    return [each for each in services if each["metadata"]["annotations"]["messina/gateway"] == f"{namespace}/{name}"]


def summary(holder: Object, generation: int) -> dict[str, str]:
    """Each condition that is of this generation, as in {"Accepted": "False Invalid"}."""
    current = (each for each in holder.get("conditions", []) if each.get("observedGeneration") == generation)
    return {each["type"]: f"{each['status']} {each['reason']}" for each in current}


def gateway_status(namespace: str, name: str) -> dict[str, str]:
    found = get("-n", namespace, f"gateway/{name}")
    return summary(found["status"], found["metadata"]["generation"])


def listener_status(namespace: str, name: str) -> dict[str, Object]:
    found = get("-n", namespace, f"gateway/{name}")
    return {
        each["name"]: summary(each, found["metadata"]["generation"])
        | {"kinds": [kind["kind"] for kind in each["supportedKinds"]], "routes": each["attachedRoutes"]}
        for each in found["status"].get("listeners", [])
    }


def route_status(namespace: str, kind_and_name: str) -> list[dict[str, str]]:
    found = get("-n", namespace, kind_and_name)
    return [summary(each, found["metadata"]["generation"]) for each in found.get("status", {}).get("parents", [])]
