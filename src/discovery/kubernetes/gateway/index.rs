//! Our Gateways, each with the ports that its Service gives it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::model::{GatewayService, GatewaySpec, Port};
use crate::discovery::address_policy::OwnAddresses;
use crate::discovery::kubernetes::model::Body;
use crate::discovery::kubernetes::store::Store;
use crate::routing::{GatewayPort, GatewayPorts, ObjectKind, Source};

#[derive(Default)]
pub(crate) struct Gateways {
    by_source: BTreeMap<Source, OurGateway>,
    /// Oldest first.
    pub(super) services: Vec<Arc<GatewayService>>,
    pub(crate) ports: Arc<GatewayPorts>,
    pub(crate) own_addresses: OwnAddresses,
}

/// A Gateway of one of our classes.
#[derive(PartialEq)]
pub(super) struct OurGateway {
    pub(super) spec: Arc<GatewaySpec>,
    /// Those that are served.
    pub(super) ports: BTreeMap<Port, Arc<GatewayPort>>,
    /// All that its Service has, even for a listener that is refused.
    pub(super) targets: BTreeMap<Port, u16>,
}

impl Gateways {
    /// `range` is `None` without `--gateway-api`.
    pub(crate) fn none(range: Option<RangeInclusive<u16>>) -> Self {
        let ports = Arc::new(GatewayPorts { range, allotted: BTreeMap::new() });
        Self { ports, ..Self::default() }
    }

    /// What the store has now.
    pub(crate) fn next(&self, store: &Store) -> Self {
        let classes: HashMap<_, _> = store.everywhere(ObjectKind::GatewayClass).collect();
        let mut services = Vec::new();
        for (_, body) in store.everywhere(ObjectKind::GatewayService) {
            if let Body::GatewayService(service) = body {
                services.push(Arc::clone(service));
            }
        }
        services.sort_by_key(|service| service.created);

        let mut next = Self { own_addresses: addresses_of(&services), services, ..Self::default() };
        let mut ports = GatewayPorts { range: self.ports.range.clone(), allotted: BTreeMap::new() };
        let owners = next.owners_of_targets();
        for (_, body) in store.everywhere(ObjectKind::Gateway) {
            let Body::Gateway(gateway) = body else { continue };
            let is_ours = match classes.get(&*gateway.spec.class) {
                Some(class) => matches!(class, Body::GatewayClass(_)),
                // The loss of a class must not cost its Gateways their balancers.
                None => next.service_of(&gateway.spec.uid).is_some(),
            };
            if !is_ours {
                continue;
            }
            let is_its_own = |target| ports.covers(target) && owners[&target] == gateway.spec.uid;
            let gateway = next.with_ports(&gateway.spec, is_its_own);
            ports.allotted.extend(gateway.ports.values().map(|it| (it.target, Arc::clone(it))));
            next.by_source.insert(gateway.spec.source.clone(), gateway);
        }
        next.ports = Arc::new(ports);
        next
    }

    /// Those that have come, gone or changed.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a Source> {
        let all = self.by_source.keys().chain(other.by_source.keys());
        all.filter(|source| self.get(source) != other.get(source)).collect()
    }

    pub(super) fn get(&self, source: &Source) -> Option<&OurGateway> {
        self.by_source.get(source)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &OurGateway> {
        self.by_source.values()
    }

    /// The oldest, should someone have copied it.
    pub(super) fn service_of(&self, uid: &str) -> Option<&Arc<GatewayService>> {
        self.services.iter().find(|service| &*service.gateway_uid == uid)
    }

    /// Should two Services have one target port, the older has it.
    fn owners_of_targets(&self) -> BTreeMap<u16, Arc<str>> {
        let mut owners = BTreeMap::new();
        for service in &self.services {
            for target in service.targets.values() {
                owners.entry(*target).or_insert_with(|| Arc::clone(&service.gateway_uid));
            }
        }
        owners
    }

    fn with_ports(&self, spec: &Arc<GatewaySpec>, is_its_own: impl Fn(u16) -> bool) -> OurGateway {
        let mut targets =
            self.service_of(&spec.uid).map(|it| it.targets.clone()).unwrap_or_default();
        let mut used = HashSet::new();
        targets.retain(|_, target| is_its_own(*target) && used.insert(*target));
        let with_target = |port: Port| {
            // A refused listener keeps its names, or they would go to another listener's tenant.
            let listeners = spec.listeners.iter().filter(|it| it.port == port.number);
            let allotted = GatewayPort {
                gateway: spec.source.clone(),
                uid: Arc::clone(&spec.uid),
                protocol: port.protocol,
                port: port.number,
                target: *targets.get(&port)?,
                hostnames: listeners.filter_map(|listener| listener.hostname.clone()).collect(),
            };
            Some((port, Arc::new(allotted)))
        };
        let ports = spec.ports().into_iter().filter_map(with_target).collect();
        OurGateway { spec: Arc::clone(spec), ports, targets }
    }
}

fn addresses_of(services: &[Arc<GatewayService>]) -> OwnAddresses {
    let mut found = OwnAddresses::default();
    for service in services {
        for port in service.targets.keys() {
            found.services.extend(service.ips.iter().map(|ip| SocketAddr::new(*ip, port.number)));
        }
        found.node_ports.extend(&service.node_ports);
    }
    found
}
