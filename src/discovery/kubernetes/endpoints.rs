//! From a Service and its slices to a route's endpoints.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use super::model::{Body, Object, PortRef, Readiness, Service, Slice, SliceEndpoint};
use crate::discovery::address_policy::AddressPolicy;
use crate::routing::{Endpoint, RejectionKind, Role};

/// One namespace's Services and their slices, each by the Service's name.
pub(super) struct Targets<'a> {
    pub(super) services: HashMap<&'a str, &'a Service>,
    pub(super) slices: HashMap<&'a str, Vec<&'a Slice>>,
}

impl<'a> Targets<'a> {
    pub(super) fn new(objects: &[(&'a str, &'a Object)]) -> Self {
        let mut services = HashMap::new();
        let mut slices = HashMap::<_, Vec<_>>::new();
        for &(name, object) in objects {
            match &object.body {
                Body::Service(service) => _ = services.insert(name, service),
                Body::Slice(slice) => slices.entry(&*slice.service).or_default().push(slice),
                _ => {}
            }
        }
        Self { services, slices }
    }

    pub(super) fn get<'t>(&'t self, name: &'t str) -> Target<'t> {
        let slices = self.slices.get(name).map_or(&[][..], Vec::as_slice);
        Target { name, service: self.services.get(name).copied(), slices }
    }
}

/// A Service that a rule names, with what its namespace holds of it.
pub(super) struct Target<'a> {
    pub(super) name: &'a str,
    pub(super) service: Option<&'a Service>,
    pub(super) slices: &'a [&'a Slice],
}

/// An endpoint with the port to dial on it.
struct Candidate<'a> {
    address: SocketAddr,
    endpoint: &'a SliceEndpoint,
}

impl<'a> Target<'a> {
    /// Fails if the Service can't be routed to at all. The first forbidden address is left out and
    /// added to `rejections`, and any others are only left out.
    pub(super) fn endpoints(
        &self,
        port: &PortRef,
        policy: &AddressPolicy,
        rejections: &mut Vec<RejectionKind>,
    ) -> Result<Vec<Endpoint>, RejectionKind> {
        let service = self.usable_service()?;
        let mut candidates = self.candidates(service, port)?;
        rejections.extend(candidates.iter().find_map(|&Candidate { address, .. }| {
            Some(RejectionKind::ForbiddenAddress { address, why: policy.forbids(address)? })
        }));
        candidates.retain(|candidate| policy.forbids(candidate.address).is_none());
        Ok(assign_roles(&candidates, service.prefers_ipv6))
    }

    /// Whether the Service, its port or the slices for that port are missing. A Service with no
    /// pods is complete, since it has a slice that says so.
    pub(super) fn is_incomplete(&self, port: &PortRef) -> bool {
        let Some(service) = self.service else {
            return true;
        };
        if service.is_external_name {
            return false;
        }
        let Ok(candidates) = self.candidates(service, port) else {
            return true;
        };
        let has_pods = self.slices.iter().any(|slice| !slice.endpoints.is_empty());
        self.slices.is_empty() || (has_pods && candidates.is_empty())
    }

    pub(super) fn usable_service(&self) -> Result<&'a Service, RejectionKind> {
        let name = || self.name.into();
        let service = self.service.ok_or_else(|| RejectionKind::NoService { service: name() })?;
        if service.is_external_name {
            return Err(RejectionKind::ExternalName { service: name() });
        }
        Ok(service)
    }

    /// Sorted by address. An address that is in several slices keeps its best readiness.
    fn candidates(
        &self,
        service: &Service,
        port: &PortRef,
    ) -> Result<Vec<Candidate<'_>>, RejectionKind> {
        let port_name = service.port(port).map(|(name, _)| name);
        if port_name.is_none() && !matches!(port, PortRef::Pod(_)) {
            let port = port.to_string();
            return Err(RejectionKind::NoServicePort { service: self.name.into(), port });
        }
        // A slice's port has the name of the Service's port, and the number of the pod's.
        let pod_port = |slice: &Slice| match port {
            PortRef::Pod(number) => Some(*number),
            _ => Some(slice.ports.iter().find(|(name, _)| Some(name) == port_name)?.1),
        };

        let mut candidates = Vec::new();
        for slice in self.slices {
            let Some(port) = pod_port(slice) else { continue };
            candidates.extend(slice.endpoints.iter().map(|endpoint| Candidate {
                address: SocketAddr::new(endpoint.ip, port),
                endpoint,
            }));
        }
        candidates.sort_by_key(|candidate| (candidate.address, candidate.endpoint.readiness));
        candidates.dedup_by_key(|candidate| candidate.address);
        Ok(candidates)
    }
}

/// Only the endpoints with the best readiness get new connections. The others stay in the route as
/// withheld, so that they keep the connections that they have.
fn assign_roles(candidates: &[Candidate<'_>], prefers_ipv6: bool) -> Vec<Endpoint> {
    let endpoints = || candidates.iter().map(|candidate| candidate.endpoint);
    let best = endpoints().map(|endpoint| endpoint.readiness).min();
    let best = best.filter(|best| *best != Readiness::NotReady);
    let is_chosen = |endpoint: &SliceEndpoint| Some(endpoint.readiness) == best;
    let is_preferred_family = |endpoint: &SliceEndpoint| endpoint.ip.is_ipv6() == prefers_ipv6;
    let pods_in_preferred_family: HashSet<_> = endpoints()
        .filter(|endpoint| is_chosen(endpoint) && is_preferred_family(endpoint))
        .filter_map(|endpoint| endpoint.pod.as_ref())
        .collect();

    let role = |endpoint: &SliceEndpoint| {
        if !is_chosen(endpoint) {
            return Role::Withheld;
        }
        let has_preferred_address =
            endpoint.pod.as_ref().is_some_and(|pod| pods_in_preferred_family.contains(pod));
        if has_preferred_address && !is_preferred_family(endpoint) {
            return Role::Fallback;
        }
        Role::Preferred
    };
    let with_role = |&Candidate { address, endpoint }: &Candidate<'_>| Endpoint {
        address,
        pod: endpoint.pod.clone(),
        zone: endpoint.zone,
        role: role(endpoint),
    };
    candidates.iter().map(with_role).collect()
}
