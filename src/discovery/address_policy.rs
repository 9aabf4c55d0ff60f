//! Where traffic may go, and which ports a route may take.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use ipnet::IpNet;

use crate::config::{ReloadableConfig, StartupConfig};
use crate::routing::{Endpoint, Rejection, RejectionKind, RouteKey, RouteSpec};

const OWN_LISTENER: &str = "is one of the proxy's own listeners";

/// Tenants can write any address in an EndpointSlice, and the proxy is on the host's network.
/// Without this policy they could reach what only the host should.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct AddressPolicy {
    listen: Vec<SocketAddr>,
    admin: Option<SocketAddr>,
    metadata: Option<SocketAddr>,
    static_ports: BTreeSet<u16>,
    tenant_ports: Option<RangeInclusive<u16>>,
    gateway_ports: Option<RangeInclusive<u16>>,
    interfaces: BTreeSet<IpAddr>,
    allowed: Vec<IpNet>,
    own: Arc<OwnAddresses>,
}

/// Where the cluster says that the proxy's Services and replicas are.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct OwnAddresses {
    pub(super) services: BTreeSet<SocketAddr>,
    pub(super) node_ports: BTreeSet<u16>,
    pub(super) replicas: BTreeSet<IpAddr>,
    /// Those that the Services lead to. During a rollout they may not be the ones that we have.
    pub(super) replica_ports: BTreeSet<u16>,
}

impl OwnAddresses {
    pub(super) fn add(&mut self, other: &Self) {
        self.services.extend(&other.services);
        self.node_ports.extend(&other.node_ports);
        self.replicas.extend(&other.replicas);
        self.replica_ports.extend(&other.replica_ports);
    }
}

impl AddressPolicy {
    pub(super) fn new(
        startup: &StartupConfig,
        reloadable: &ReloadableConfig,
        interfaces: BTreeSet<IpAddr>,
    ) -> Self {
        let static_ports = reloadable.routes.iter().filter_map(|route| match route.spec.key {
            RouteKey::Port(port) => Some(port),
            RouteKey::Name(..) => None,
        });
        let kubernetes = startup.kubernetes.as_ref();
        Self {
            listen: startup.listen.clone(),
            admin: Some(startup.admin),
            metadata: startup.metadata_listen,
            static_ports: static_ports.collect(),
            tenant_ports: kubernetes.and_then(|settings| settings.port_range.clone()),
            gateway_ports: kubernetes.and_then(|it| Some(it.gateway_api.as_ref()?.ports.clone())),
            interfaces,
            allowed: reloadable.backend_cidrs.clone(),
            own: Arc::default(),
        }
    }

    pub(super) fn with_own_addresses(&self, own: OwnAddresses) -> Self {
        Self { own: Arc::new(own), ..self.clone() }
    }

    /// Why a discovered backend may not be dialled.
    pub(super) fn forbids(&self, backend: SocketAddr) -> Option<&'static str> {
        self.forbids_learnt(backend, false)
    }

    /// As `forbids`. A cluster that the administrator has seeded on loopback has its nodes there.
    pub(super) fn forbids_learnt(
        &self,
        backend: SocketAddr,
        has_loopback_seed: bool,
    ) -> Option<&'static str> {
        let ip = backend.ip().to_canonical();
        if (ip.is_loopback() && !has_loopback_seed) || ip.is_unspecified() {
            return Some("is a loopback address");
        }
        if is_link_local(ip) {
            return Some("is a link-local address");
        }
        if ip == Ipv4Addr::BROADCAST || ip.is_multicast() {
            return Some("is not a unicast address");
        }
        if self.is_own(backend) {
            return Some(OWN_LISTENER);
        }
        if self.is_own_service(ip, backend.port()) {
            return Some("is one of the proxy's own Services");
        }
        if self.is_replica(ip, backend.port()) {
            return Some("is a listener of one of the proxy's replicas");
        }
        if !self.allowed.is_empty() && !self.allowed.iter().any(|net| net.contains(&ip)) {
            return Some("is outside --backend-cidr");
        }
        None
    }

    /// Takes the proxy's own listeners out of a static route. Any other backend is allowed there,
    /// since the administrator wrote it.
    pub(super) fn remove_loops(&self, spec: &mut RouteSpec) -> Vec<Rejection> {
        let loops: Vec<_> =
            spec.endpoints.extract_if(.., |endpoint| self.is_own(endpoint.address)).collect();
        let reject = |Endpoint { address, .. }| {
            Rejection::about(spec, RejectionKind::ForbiddenAddress { address, why: OWN_LISTENER })
        };
        loops.into_iter().map(reject).collect()
    }

    pub(super) fn tenants_may_take(&self, port: u16) -> bool {
        self.tenant_ports.as_ref().is_some_and(|range| range.contains(&port))
    }

    /// Fails if no client could reach a route with this key.
    pub(super) fn check_reachable(&self, key: &RouteKey) -> Result<(), RejectionKind> {
        let listens_on = |port| self.listen.iter().any(|address| address.port() == port);
        match *key {
            RouteKey::Name(_, Some(port)) if !listens_on(port) => {
                Err(RejectionKind::NoListener { key: key.clone(), port })
            }
            RouteKey::Port(port) if listens_on(port) => Err(RejectionKind::ListenPort { port }),
            RouteKey::Port(port) if self.admin.is_some_and(|admin| admin.port() == port) => {
                Err(RejectionKind::AdminPort { port })
            }
            RouteKey::Port(port) if self.metadata.is_some_and(|own| own.port() == port) => {
                Err(RejectionKind::MetadataPort { port })
            }
            _ => Ok(()),
        }
    }

    /// The only nodes whose addresses we know are those that replicas on the host network have.
    fn is_own_service(&self, ip: IpAddr, port: u16) -> bool {
        let is_node = self.own.replicas.contains(&ip) || self.interfaces.contains(&ip);
        self.own.services.contains(&SocketAddr::new(ip, port))
            || (is_node && self.own.node_ports.contains(&port))
    }

    /// A replica on the host network shares its address with whatever else runs there, so only its
    /// own ports count.
    fn is_replica(&self, ip: IpAddr, port: u16) -> bool {
        let mut listeners = self.listen.iter().chain(&self.admin).chain(&self.metadata);
        self.own.replicas.contains(&ip)
            && (self.own.replica_ports.contains(&port)
                || self.is_port_route(port)
                || listeners.any(|own| own.port() == port))
    }

    fn is_port_route(&self, port: u16) -> bool {
        let is_for_gateways = self.gateway_ports.as_ref().is_some_and(|it| it.contains(&port));
        self.static_ports.contains(&port) || self.tenants_may_take(port) || is_for_gateways
    }

    /// Whether dialling this address would reach the proxy itself.
    fn is_own(&self, backend: SocketAddr) -> bool {
        let ip = backend.ip().to_canonical();
        let port = backend.port();
        let is_local = ip.is_loopback() || ip.is_unspecified() || self.interfaces.contains(&ip);
        let covers = |own: &SocketAddr| own.ip() == ip || (own.ip().is_unspecified() && is_local);
        let is_port_route = self.is_port_route(port);
        self.listen.iter().any(|own| covers(own) && (own.port() == port || is_port_route))
            || self.admin.iter().chain(&self.metadata).any(|own| covers(own) && own.port() == port)
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn policy(config: &str) -> AddressPolicy {
        let Config { startup, reloadable } = Config::parse(config.as_bytes()).unwrap();
        AddressPolicy::new(&startup, &reloadable, ["192.0.2.1".parse().unwrap()].into())
    }

    #[test]
    fn discovered_backends_never_lead_to_this_machines_private_side() {
        let policy = policy("{kubernetes: true, portRange: 2000-2009, admin: '0.0.0.0:9143'}");
        for (backend, word) in [
            ("127.0.0.2:1", "loopback"),
            ("[::1]:1", "loopback"),
            ("[::ffff:127.0.0.1]:1", "loopback"),
            ("0.0.0.0:1", "loopback"),
            ("169.254.1.1:1", "link-local"),
            ("[::ffff:169.254.1.1]:1", "link-local"),
            ("[fe80::1]:1", "link-local"),
            ("224.0.0.1:1", "unicast"),
            ("192.0.2.1:9142", "own"),
            ("192.0.2.1:9143", "own"),
            ("[::ffff:192.0.2.1]:2005", "own"),
        ] {
            let why = policy.forbids(backend.parse().unwrap());
            assert!(why.is_some_and(|why| why.contains(word)), "{backend}: {why:?}");
        }
        for backend in ["192.0.2.1:9042", "192.0.2.2:9142", "[2001:db8::1]:9142"] {
            assert_eq!(policy.forbids(backend.parse().unwrap()), None);
        }
    }

    #[test]
    fn the_metadata_port_is_neither_a_backend_nor_a_port_route() {
        let policy = policy("metadataListen: '0.0.0.0:9144'");
        let own = "127.0.0.1:9144".parse().unwrap();
        assert_eq!(policy.forbids_learnt(own, true), Some(OWN_LISTENER));
        let refusal = RejectionKind::MetadataPort { port: 9144 };
        assert_eq!(policy.check_reachable(&RouteKey::Port(9144)), Err(refusal));
    }

    #[test]
    fn an_administrator_can_confine_backends_but_not_allow_loopback() {
        let policy = policy("backendCidr: [198.18.0.0/16, 127.0.0.0/8]");
        assert_eq!(policy.forbids("198.18.3.4:1".parse().unwrap()), None);
        assert!(policy.forbids("198.19.0.1:1".parse().unwrap()).is_some());
        assert!(policy.forbids("127.0.0.1:1".parse().unwrap()).is_some());
    }
}
