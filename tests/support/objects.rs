//! Kubernetes objects in the shapes that Scylla Operator and the EndpointSlice controller give them.

use serde_json::{Value, json};

const PORTS: [(&str, u16); 12] = [
    ("inter-node-communication", 7000),
    ("ssl-inter-node-communication", 7001),
    ("cql", 9042),
    ("cql-ssl", 9142),
    ("cql-shard-aware", 19042),
    ("cql-ssl-shard-aware", 19142),
    ("jmx-monitoring", 7199),
    ("agent-api", 10001),
    ("prometheus", 9180),
    ("agent-prometheus", 5090),
    ("node-exporter", 9100),
    ("thrift", 9160),
];

/// `id` is `namespace/name`.
pub(crate) fn ingress(id: &str, host: &str, service: &str) -> Object {
    let backend = json!({"service": {"name": service, "port": {"name": "cql-ssl"}}});
    let paths = json!([{"path": "/", "pathType": "Prefix", "backend": backend}]);
    let spec =
        json!({"ingressClassName": "messina", "rules": [{"host": host, "http": {"paths": paths}}]});
    object("networking.k8s.io/v1", "Ingress", id).with("/spec", spec)
}

pub(crate) fn service(id: &str) -> Object {
    object("v1", "Service", id).with("/spec", json!({"type": "ClusterIP", "ports": ports()}))
}

/// Each endpoint is an address and those of `ready`, `serving` and `terminating` that are true.
pub(crate) fn slice(id: &str, service: &str, endpoints: &[(&str, &str)]) -> Object {
    let endpoint = |(address, state): &(&str, &str)| {
        let pod = address.rsplit(['.', ':']).next();
        let is = |word| state.contains(word);
        json!({
            "addresses": [address],
            "conditions": {"ready": is("ready"), "serving": is("serving"), "terminating": is("terminating")},
            "targetRef": {"kind": "Pod", "uid": format!("00000000-0000-4000-8000-{:0>12}", pod.unwrap())},
        })
    };
    let is_ipv6 = endpoints.iter().any(|(address, _)| address.contains(':'));
    object("discovery.k8s.io/v1", "EndpointSlice", id)
        .labelled("kubernetes.io/service-name", service)
        .with("/addressType", json!(if is_ipv6 { "IPv6" } else { "IPv4" }))
        .with("/ports", ports())
        .with("/endpoints", endpoints.iter().map(endpoint).collect())
}

/// An Ingress, its Service and one healthy pod, all under one name.
pub(crate) fn routed(id: &str, host: &str, address: &str) -> [Object; 3] {
    let name = id.split_once('/').unwrap().1;
    [ingress(id, host, name), service(id), slice(id, name, &[(address, "ready serving")])]
}

pub(crate) fn object(api_version: &str, kind: &str, id: &str) -> Object {
    let (namespace, name) = id.split_once('/').unwrap();
    let metadata = json!({
        "namespace": namespace,
        "name": name,
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {"scylla/cluster": "shop", "app": "scylla"},
    });
    Object(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata}))
}

fn ports() -> Value {
    PORTS
        .iter()
        .map(|(name, port)| json!({"name": name, "port": port, "protocol": "TCP"}))
        .collect()
}

#[derive(Clone)]
pub(crate) struct Object(pub(crate) Value);

impl Object {
    pub(crate) fn with(mut self, pointer: &str, value: Value) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.0.pointer_mut(parent).unwrap()[key] = value;
        self
    }

    pub(crate) fn labelled(mut self, name: &str, value: &str) -> Self {
        self.0["metadata"]["labels"][name] = value.into();
        self
    }

    pub(crate) fn annotated(mut self, name: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][name] = value.into();
        self
    }
}
