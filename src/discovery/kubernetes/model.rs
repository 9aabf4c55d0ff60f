//! What is kept of Ingresses, Services and EndpointSlices: only what routing needs.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use k8s_openapi::api::networking::v1::IngressLoadBalancerIngress;

use super::gateway::model::{Class, Gateway, GatewayService, Grant, Route};
use crate::discovery::ownership::Mark;
use crate::kube_client::selector::Labels;
use crate::routing::{Host, RejectionKind, RouteKey, Source, SourceLists};
use crate::telemetry::zone::Zone;

/// A port with this name shows that an Ingress with no mark is for HTTP.
pub(super) const HTTP_PORT: &str = "http";

pub(super) struct Object {
    /// `None` for the many objects that ask for no route and have nothing wrong.
    pub(super) route_object: Option<Box<RouteObject>>,
    pub(super) body: Body,
}

/// What other objects' routes may use of an object.
#[derive(Default)]
pub(super) enum Body {
    #[default]
    None,
    Service(Service),
    Slice(Slice),
    GatewayClass(Box<Class>),
    Gateway(Box<Gateway>),
    GatewayRoute(Box<Route>),
    Grant(Box<Grant>),
    Namespace(Labels),
    GatewayService(Arc<GatewayService>),
}

/// The routes that an object asks for, and what is wrong with it.
pub(super) struct RouteObject {
    pub(super) source: Source,
    pub(super) created: SystemTime,
    pub(super) mark: Mark,
    /// With no mark, it is not ours if it or one of its Services shows that it is for HTTP.
    pub(super) may_be_for_http: bool,
    /// What shows that in the Ingress itself.
    pub(super) http_sign: Option<Box<str>>,
    pub(super) rules: Box<[RouteRule]>,
    /// The names that it was meant to ask for, and has no rule for.
    pub(super) unserved_hosts: Box<[Host]>,
    pub(super) settings: RouteSettings,
    /// Every host of an Ingress that has lists, whether or not it has a rule that can be served.
    pub(super) restricted_hosts: Box<[RestrictedHost]>,
    pub(super) rejections: Box<[RejectionKind]>,
    /// Kept only for `--publish-service`.
    pub(super) status: Option<Box<Status>>,
}

impl RouteObject {
    pub(super) fn keys(&self) -> Arc<[RouteKey]> {
        let unserved = self.unserved_hosts.iter().map(|host| RouteKey::Name(host.clone(), None));
        self.rules.iter().map(|rule| rule.key.clone()).chain(unserved).collect()
    }
}

pub(super) struct RestrictedHost {
    pub(super) host: Host,
    /// That of its first path.
    pub(super) service: Option<Box<str>>,
}

pub(super) struct Status {
    pub(super) uid: String,
    pub(super) resource_version: Option<String>,
    pub(super) has_our_class: bool,
    /// An Ingress's addresses.
    pub(super) entries: Vec<IngressLoadBalancerIngress>,
    /// The list is always written whole, so all of it is then ours.
    pub(super) was_written_by_us: bool,
}

/// One route that an object asks for.
pub(super) struct RouteRule {
    pub(super) key: RouteKey,
    pub(super) service: Box<str>,
    pub(super) port: PortRef,
    pub(super) kind: RuleKind,
    /// It has a mistake, so it keeps its name and takes no new client.
    pub(super) is_withheld: bool,
}

impl RouteRule {
    pub(super) fn new(key: RouteKey, service: &str, port: PortRef, kind: RuleKind) -> Self {
        Self { key, service: service.into(), port, kind, is_withheld: false }
    }
}

pub(super) enum RuleKind {
    Plain,
    /// The name comes from `--domain-template`, which a cluster can opt out of.
    Templated,
    /// The name is a cluster's domain.
    Cluster(Arc<ClusterRule>),
}

/// What a Service's annotations say of a cluster whose nodes are to be asked who they are.
#[derive(Debug, Clone, PartialEq)]
pub(in crate::discovery) struct ClusterRule {
    /// The Service.
    pub(super) source: Source,
    /// A Secret in the Service's own namespace.
    pub(super) secret: Option<Arc<str>>,
    pub(super) metadata_port: Option<u16>,
    pub(super) datacenter: Option<String>,
    /// An annotation has a mistake, so no node is asked.
    pub(super) is_invalid: bool,
}

/// From the labels and annotations of an Ingress or a Service.
#[derive(Clone, Default)]
pub(super) struct RouteSettings {
    pub(super) cluster: Option<Arc<str>>,
    pub(super) delivery: Delivery,
    pub(super) source_lists: SourceLists,
}

/// How a client's connection is passed on to a pod.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Delivery {
    pub(super) proxy_protocol: Option<bool>,
    /// HAProxy's annotation for the same.
    pub(super) send_proxy_protocol: Option<bool>,
    pub(super) backend_port: Option<u16>,
    /// Pairs of a listener's port and the backend port for its clients. The first for a listener wins.
    pub(super) listener_ports: Box<[(u16, PortRef)]>,
    /// A new client could go to a port, or in a form, that the owner did not mean.
    pub(super) is_invalid: bool,
}

impl Delivery {
    /// With our annotations an Ingress beats its Service. With HAProxy's the Service wins, as it
    /// does there.
    pub(super) fn over(&self, service: Option<&Self>) -> Self {
        let Some(service) = service else {
            return self.clone();
        };
        Self {
            proxy_protocol: self.proxy_protocol.or(service.proxy_protocol),
            send_proxy_protocol: service.send_proxy_protocol.or(self.send_proxy_protocol),
            backend_port: self.backend_port.or(service.backend_port),
            listener_ports: [&*self.listener_ports, &*service.listener_ports].concat().into(),
            is_invalid: self.is_invalid || service.is_invalid,
        }
    }

    pub(super) fn sends_proxy_header(&self) -> bool {
        self.proxy_protocol.or(self.send_proxy_protocol).unwrap_or(false)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum PortRef {
    /// A Service port, by name.
    Name(Box<str>),
    /// A Service port, by number.
    Number(u16),
    /// A port of the pods themselves, which the Service need not list.
    Pod(u16),
}

impl PortRef {
    pub(super) fn of_service(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::named(text), Self::Number)
    }

    /// A port's name has at most 63 characters, so a name that is cut to 64 still matches none.
    pub(super) fn named(text: &str) -> Self {
        Self::Name(format!("{text:.64}").into())
    }
}

impl fmt::Display for PortRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => write!(f, "{name:?}"),
            Self::Number(number) | Self::Pod(number) => number.fmt(f),
        }
    }
}

#[derive(Default)]
pub(super) struct Service {
    pub(super) ports: Ports,
    pub(super) settings: RouteSettings,
    /// What it says of passthrough, for an Ingress that says nothing.
    pub(super) passthrough: Option<bool>,
    pub(super) is_external_name: bool,
    pub(super) has_mistake: bool,
    pub(super) prefers_ipv6: bool,
    /// The cluster that it takes out of `--domain-template`.
    pub(super) opts_out: Option<Arc<str>>,
    /// Kept only in the proxy's own namespace.
    pub(super) exposure: Option<Box<Exposure>>,
}

impl Service {
    pub(super) fn port(&self, port: &PortRef) -> Option<&(Box<str>, u16)> {
        self.ports.iter().find(|(name, number)| match port {
            PortRef::Name(wanted) => wanted == name,
            PortRef::Number(wanted) => wanted == number,
            PortRef::Pod(_) => false,
        })
    }
}

/// Where clients reach a Service.
pub(super) struct Exposure {
    pub(super) ips: Vec<IpAddr>,
    pub(super) node_ports: Vec<u16>,
}

pub(super) struct Slice {
    pub(super) service: Box<str>,
    pub(super) ports: Ports,
    pub(super) endpoints: Box<[SliceEndpoint]>,
}

pub(super) struct SliceEndpoint {
    pub(super) ip: IpAddr,
    pub(super) pod: Option<Arc<str>>,
    pub(super) zone: Option<Zone>,
    pub(super) readiness: Readiness,
}

/// Best first. New connections go to the best of these that any of a Service's endpoints has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Readiness {
    Serving,
    /// Not serving yet, but its Service publishes unready addresses.
    Starting,
    /// Still serving, while it shuts down.
    Terminating,
    /// Never gets a new connection.
    NotReady,
}

/// TCP ports, as names and numbers.
pub(super) type Ports = Arc<[(Box<str>, u16)]>;
