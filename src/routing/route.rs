//! A route: as discovery describes it, and as sessions use it.

use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Instant;

use super::shares::Shares;
use super::{
    Backend, Backends, Digest, Draw, Fault, GatewayPort, Host, ShareSpec, Source, SourceLists,
    Tenant,
};
use crate::telemetry::stats::{HealthStats, Stats};
use crate::telemetry::zone::Zone;

/// What a client must ask for to get a route.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum RouteKey {
    /// A server name, on one listener's port or on all.
    Name(Host, Option<u16>),
    /// A port of its own, with no need for TLS.
    Port(u16),
}

impl RouteKey {
    pub(crate) fn host(&self) -> Option<&Host> {
        match self {
            Self::Name(host, _) => Some(host),
            Self::Port(_) => None,
        }
    }

    /// The one listener port that it applies to.
    pub(crate) fn port(&self) -> Option<u16> {
        match *self {
            Self::Name(_, port) => port,
            Self::Port(port) => Some(port),
        }
    }
}

impl fmt::Display for RouteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(host, None) => write!(f, "{host}"),
            Self::Name(host, Some(port)) => write!(f, "{host}:{port}"),
            Self::Port(port) => write!(f, ":{port}"),
        }
    }
}

/// Reads what `Display` writes, and a port with no colon.
impl FromStr for RouteKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
        let key = match port.parse().map(NonZeroU16::get) {
            Ok(port) if host.is_empty() => Ok(Self::Port(port)),
            Ok(port) => host.parse().map(|host| Self::Name(host, Some(port))),
            Err(_) => text.parse().map(|host| Self::Name(host, None)),
        };
        key.map_err(|error| error.to_string())
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum RouteKind {
    /// Someone wrote its name.
    Plain,
    /// The domain of a cluster that finds its own nodes.
    Cluster,
    /// A node of such a cluster, under the host id that the database reported.
    Node,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct RouteSpec {
    pub(crate) key: RouteKey,
    pub(crate) kind: RouteKind,
    pub(crate) tenant: Arc<str>,
    /// Tells a tenant's clusters apart, so that each gets its own turns in a drain.
    pub(crate) cluster: Option<Arc<str>>,
    pub(crate) source: Source,
    pub(crate) proxy_protocol: bool,
    pub(crate) source_lists: SourceLists,
    pub(crate) endpoints: Vec<Endpoint>,
    /// Backend names that have no address yet.
    pub(crate) unresolved: Vec<String>,
    /// Empty unless its new clients are divided among several Services.
    pub(crate) shares: Box<[ShareSpec]>,
    /// Present if it is a Gateway's. Its key then has that port's target.
    pub(crate) gateway: Option<Arc<GatewayPort>>,
}

impl RouteSpec {
    /// A route with no endpoints, for the caller to fill in.
    pub(crate) fn new(key: RouteKey, tenant: Arc<str>, source: Source) -> Self {
        Self {
            key,
            kind: RouteKind::Plain,
            tenant,
            cluster: None,
            source,
            proxy_protocol: false,
            source_lists: SourceLists::default(),
            endpoints: Vec::new(),
            unresolved: Vec::new(),
            shares: Box::default(),
            gateway: None,
        }
    }

    /// Whether two routes for one host id lead to one node. A node may have several ports, but two
    /// clusters in the config may also share an address, as they do behind NAT.
    pub(crate) fn shares_node_with(&self, other: &Self) -> bool {
        let is_from_seeds =
            |it: &Self| it.kind == RouteKind::Node && matches!(it.source, Source::Local(_));
        let port_counts = is_from_seeds(self) && is_from_seeds(other);
        let is_ours = |theirs: &Endpoint| {
            self.endpoints.iter().any(|Endpoint { address, .. }| {
                address.ip() == theirs.address.ip()
                    && (!port_counts || address.port() == theirs.address.port())
            })
        };
        other.endpoints.iter().any(is_ours)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    /// The pod's UID. It is the same for all of a pod's addresses and ports, and is never reused.
    pub(crate) pod: Option<Arc<str>>,
    pub(crate) zone: Option<Zone>,
    pub(crate) role: Role,
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { address, pod: None, zone: None, role: Role::Preferred }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Preferred,
    /// Dialled after the others: the other address family, or a cluster's node that is down.
    Fallback,
    /// Gets no new connections, and keeps those that it has.
    Withheld,
}

#[derive(Debug)]
pub(crate) struct Route {
    pub(crate) spec: Arc<RouteSpec>,
    pub(crate) tenant: Arc<Tenant>,
    /// Present with `--route-metrics`.
    pub(super) stats: Option<Arc<Stats>>,
    pub(crate) backends: Backends,
    pub(super) shares: Shares,
    pub(crate) digest: Digest,
}

impl Route {
    /// In the order of the spec's endpoints.
    pub(crate) fn backends(&self) -> impl Iterator<Item = (Role, &Arc<Backend>)> {
        self.backends.iter()
    }

    /// Those that a new client may try.
    pub(crate) fn backends_for(&self, draw: Draw) -> &Backends {
        self.shares.pick(draw).unwrap_or(&self.backends)
    }

    pub(crate) fn backend_at(&self, address: SocketAddr) -> Option<&Arc<Backend>> {
        self.backends.at(address).map(|(_, backend)| backend)
    }

    pub(crate) fn has_backend(&self) -> bool {
        self.backends.offered().len() > 0
    }

    /// Whether connections of the two count for the same tenant, and drain with the same cluster.
    pub(crate) fn has_same_owner(&self, other: &Self) -> bool {
        self.spec.tenant == other.spec.tenant && self.spec.cluster == other.spec.cluster
    }

    /// Records an event for the tenant, and for the route if it has figures of its own.
    pub(crate) fn count(&self, record: impl Fn(&Stats)) {
        record(&self.tenant.stats);
        if let Some(stats) = &self.stats {
            record(stats);
        }
    }

    /// As `count`, and for the backend too if it has figures of its own.
    pub(crate) fn count_health(&self, backend: &Backend, record: impl Fn(&HealthStats)) {
        self.count(|stats| record(&stats.health));
        if let Some(stats) = &backend.stats {
            record(stats);
        }
    }

    /// Puts the backend last, on all of its routes.
    pub(crate) fn eject(&self, backend: &Backend, fault: Fault, now: Instant) {
        let is_new = backend.health.lock().fail(fault, now);
        if !is_new {
            return;
        }
        self.count_health(backend, |stats| stats.ejections.add(1));
        if let Some(suppressed) = self.tenant.health_log.admit(now) {
            tracing::warn!(
                tenant = &*self.tenant.name,
                backend = %backend.address,
                cause = %fault,
                suppressed = (suppressed > 0).then_some(suppressed),
                "backend is failing"
            );
        }
    }

    pub(crate) fn restore(&self, backend: &Backend, now: Instant) {
        let was_failing = backend.health.lock().recover(now);
        if was_failing && let Some(suppressed) = self.tenant.health_log.admit(now) {
            tracing::info!(
                tenant = &*self.tenant.name,
                backend = %backend.address,
                suppressed = (suppressed > 0).then_some(suppressed),
                "backend has recovered"
            );
        }
    }
}
