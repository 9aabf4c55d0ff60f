//! A Service names the ports of its pods. It may also ask for routes of its own, by our
//! annotations or by scylla-operator's labels.

use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::annotations::{self, Annotations};
use super::ports::{PortLists, tcp_port};
use super::{CLUSTER, Decoded, label, misspellings, passthrough};
use crate::config::Kubernetes;
use crate::discovery::kubernetes::model::{
    Body, ClusterRule, Exposure, PortRef, Ports, RouteRule, RuleKind, Service,
};
use crate::discovery::kubernetes::own_services;
use crate::routing::{ObjectKind, RejectionKind, RouteKey, Source};

const SERVICE_TYPE: &str = "scylla-operator.scylladb.com/scylla-service-type";
const HOST_ID: &str = "internal.scylla-operator.scylladb.com/host-id";

/// The names that scylla-operator and cass-operator give the port for CQL over TLS.
const SCYLLA_TLS_PORT: &str = "cql-ssl";
const CASSANDRA_TLS_PORT: &str = "tls-native";

pub(super) fn decode(
    service: core::Service,
    config: &Kubernetes,
    port_lists: &mut PortLists,
) -> Decoded {
    let is_beside_us = own_services::named_by(config)
        .any(|own| service.metadata.namespace.as_ref() == Some(&own.namespace));
    let exposure = is_beside_us.then(|| Box::new(exposure(&service)));
    let meta = service.metadata;
    let spec = service.spec.unwrap_or_default();
    let ports = spec.ports.into_iter().flatten();
    let ports = port_lists
        .intern(ports.filter_map(|port| tcp_port(port.name, port.protocol, port.port)).collect());

    let mut decoded = Decoded::default();
    decoded.read_settings(&meta, ObjectKind::Service);
    add_rules(&mut decoded, &meta, &ports, config);

    // A mistyped value publishes nothing.
    let allows_template = Annotations::of(&meta).allows_domain_template().unwrap_or_else(|kind| {
        decoded.reject(kind);
        false
    });

    decoded.note_misspellings(&meta, ObjectKind::Service);
    decoded.note_unserved(misspellings::intended_hosts(Annotations::of(&meta)));

    let first_family = spec.ip_families.iter().flatten().next();
    let service = Service {
        ports,
        settings: decoded.settings.clone(),
        passthrough: passthrough::of_service(Annotations::of(&meta)),
        is_external_name: spec.type_.as_deref() == Some("ExternalName"),
        has_mistake: decoded.rejections.iter().any(RejectionKind::is_mistake),
        prefers_ipv6: first_family.is_some_and(|family| family == "IPv6"),
        opts_out: label(&meta, CLUSTER).filter(|_| !allows_template).map(Arc::from),
        exposure,
    };
    Decoded { meta, body: Body::Service(service), ..decoded }
}

pub(super) fn exposure(service: &core::Service) -> Exposure {
    let spec = service.spec.iter();
    let ips = spec.clone().flat_map(|spec| {
        let lists = spec.cluster_ips.iter().chain(&spec.external_ips);
        spec.cluster_ip.iter().chain(lists.flatten())
    });
    let balancers =
        service.status.iter().filter_map(|it| it.load_balancer.as_ref()?.ingress.as_ref());
    let ips = ips.chain(balancers.flatten().filter_map(|entry| entry.ip.as_ref()));
    let ports = spec.flat_map(|spec| spec.ports.iter().flatten());
    Exposure {
        ips: ips.filter_map(|ip| ip.parse().ok()).collect(),
        node_ports: ports.filter_map(|port| port.node_port?.try_into().ok()).collect(),
    }
}

fn add_rules(decoded: &mut Decoded, meta: &ObjectMeta, ports: &Ports, config: &Kubernetes) {
    let annotations = Annotations::of(meta);
    let name = meta.name.as_deref().unwrap_or_default();
    let rule = |key, port, kind| RouteRule::new(key, name, port, kind);
    let port =
        annotations.get(annotations::PORT).map_or_else(|| tls_port(ports), PortRef::of_service);
    let named = |host, kind| rule(RouteKey::Name(host, None), port.clone(), kind);

    // scylla-operator copies a cluster's annotations to each member's Service too.
    let is_member = label(meta, SERVICE_TYPE) == Some("member");
    // It comes first, so that no number of other names can crowd it out.
    if !is_member && let Some(domain) = annotations.domain().transpose() {
        let kind = |decoded: &mut Decoded| RuleKind::Cluster(Arc::new(cluster_rule(decoded, meta)));
        let rule = domain.map(|domain| named(domain, kind(decoded)));
        decoded.add_rule(rule);
    }
    let hosts = annotations.list(annotations::HOSTS).map(|host| (host.into(), RuleKind::Plain));
    let templated = operator_host(meta, config).map(|host| (host, RuleKind::Templated));
    for (host, kind) in hosts.chain(templated) {
        let host = host.parse().map_err(RejectionKind::InvalidHost);
        decoded.add_rule(host.map(|host| named(host, kind)));
    }
    for pair in annotations.port_pairs(annotations::PORT_ROUTES) {
        let to_rule = |(listener, port)| rule(RouteKey::Port(listener), port, RuleKind::Plain);
        decoded.add_rule(pair.map(to_rule));
    }
}

/// A cluster with a mistake keeps its domain, and the nodes that are known keep their routes.
fn cluster_rule(decoded: &mut Decoded, meta: &ObjectMeta) -> ClusterRule {
    Annotations::of(meta).cluster(source(meta)).unwrap_or_else(|kind| {
        decoded.reject(kind);
        let source = source(meta);
        ClusterRule {
            source,
            secret: None,
            metadata_port: None,
            datacenter: None,
            is_invalid: true,
        }
    })
}

fn tls_port(ports: &Ports) -> PortRef {
    let has = |wanted| ports.iter().any(|(name, _)| &**name == wanted);
    match &ports[..] {
        [(_, only)] => PortRef::Number(*only),
        _ if has(CASSANDRA_TLS_PORT) && !has(SCYLLA_TLS_PORT) => PortRef::named(CASSANDRA_TLS_PORT),
        _ => PortRef::named(SCYLLA_TLS_PORT),
    }
}

fn source(meta: &ObjectMeta) -> Source {
    let [namespace, name] =
        [&meta.namespace, &meta.name].map(|text| text.as_deref().unwrap_or_default());
    Source::of_object(ObjectKind::Service, namespace, name)
}

/// The name that scylla-operator would give this Service's Ingress.
fn operator_host(meta: &ObjectMeta, config: &Kubernetes) -> Option<String> {
    let template = config.domain_template.as_ref()?;
    let domain = template.fill(label(meta, CLUSTER)?, meta.namespace.as_deref()?);
    match label(meta, SERVICE_TYPE)? {
        "identity" => Some(format!("cql.{domain}")),
        "member" => Some(format!("{}.cql.{domain}", Annotations::of(meta).get(HOST_ID)?)),
        _ => None,
    }
}
