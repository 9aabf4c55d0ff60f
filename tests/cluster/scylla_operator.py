"""Does for a ScyllaCluster what Scylla Operator does, with stand-in nodes beside the control plane in place of pods."""

import base64
import json
import uuid

import yaml
from cluster import OPERATOR, apply, ingress, resource
from harness import Sandbox, Standin, host_id
from nodes import Object

HOST_ID = f"internal.{OPERATOR}/host-id"
OTHER_HOST_IDS = ["7d94b1e6-52c8-4f03-9a17-c6e0d83f45b2", "c2a85f70-1b3d-4e69-8c54-0f7b92d1a6e8"]


class ScyllaCluster:
    """`service` and `member_ingress` are the first member's. The other members' are copies with other names."""

    def __init__(self, sandbox: Sandbox, cluster: Object, service: Object, member_ingress: Object) -> None:
        spec = cluster["spec"]
        self._name, self._namespace = cluster["metadata"]["name"], cluster["metadata"]["namespace"]
        [self._domain], [rack] = spec["dnsDomains"], spec["datacenter"]["racks"]
        self._ports = service["spec"]["ports"]
        self.host_ids = [service["metadata"]["annotations"][HOST_ID], *OTHER_HOST_IDS]
        assert rack["members"] == len(self.host_ids)

        # The stand-in takes a host id as its distance from the one numbered 0. Pods reach this subnet of the rig's.
        numbers = [uuid.UUID(each).int - uuid.UUID(host_id(0)).int for each in self.host_ids]
        self._standin = Standin(sandbox, self._name, "127.0.0.1:9142", subnet=1, host_ids=numbers)
        assert self._standin.domain == self._domain

        options = spec["exposeOptions"]["cql"]["ingress"]
        assert member_ingress["spec"]["ingressClassName"] == options["ingressClassName"]
        assert member_ingress["metadata"]["annotations"] == options["annotations"]
        self._expose_any_node(options["ingressClassName"])
        self._expose_members(f"{self._name}-{spec['datacenter']['name']}-{rack['name']}", [service, member_ingress])
        self._write_bundle()

    def _expose_any_node(self, ingress_class: str) -> None:
        name = f"{self._name}-client"
        labels = {"scylla/cluster": self._name, f"{OPERATOR}/scylla-service-type": "identity"}
        apply(
            resource("v1", "Service", self._namespace, name, labels, spec={"ports": self._ports}),
            self._slice(name, self._standin.ips),
            ingress(self._namespace, f"{name}-cql", f"cql.{self._domain}", name, ingress_class),
        )

    def _expose_members(self, rack: str, first: list[Object]) -> None:
        assert [each["metadata"]["name"] for each in first] == [f"{rack}-0", f"{rack}-0-cql"]
        for ordinal, (own_id, ip) in enumerate(zip(self.host_ids, self._standin.ips, strict=True)):
            name = f"{rack}-{ordinal}"
            objects = json.dumps(first).replace(f"{rack}-0", name).replace(self.host_ids[0], own_id)
            apply(*json.loads(objects), self._slice(name, [ip]))

    def _slice(self, service: str, ips: list[str]) -> Object:
        labels = {"kubernetes.io/service-name": service}
        body = {"addressType": "IPv4", "ports": self._ports, "endpoints": [{"addresses": [ip]} for ip in ips]}
        return resource("discovery.k8s.io/v1", "EndpointSlice", self._namespace, service, labels, **body)

    def _write_bundle(self) -> None:
        """The operator names no port, and gives ScyllaDB's default login."""
        bundle = json.loads(self._standin.bundle.read_text())
        bundle |= {"apiVersion": "cqlclient.scylla.scylladb.com/v1alpha1", "kind": "CQLConnectionConfig"}
        bundle["datacenters"]["dc1"]["server"] = f"cql.{self._domain}"
        bundle["authInfos"]["user"] |= {"username": "cassandra", "password": "cassandra"}
        data = {self._domain: base64.b64encode(yaml.dump(bundle).encode()).decode()}
        apply(resource("v1", "Secret", self._namespace, f"{self._name}-local-cql-connection-configs-admin", data=data))
