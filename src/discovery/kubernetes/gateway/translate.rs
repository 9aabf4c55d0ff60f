//! Turns one namespace's TLSRoutes and TCPRoutes into claims. It is pure.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use super::attachment::{Attachment, Intersection, attach, intersections};
use super::backends::{Backend, Resolver, Share};
use super::dependents::Dependency;
use super::holds::{Terms, holds};
use super::index::OurGateway;
use super::model::{Listener, Route};
use crate::discovery::address_policy::AddressPolicy;
use crate::discovery::kubernetes::model::Body;
use crate::discovery::kubernetes::store::Store;
use crate::discovery::kubernetes::translate::{MAX_ENDPOINTS, MAX_ROUTES};
use crate::discovery::ownership::{Claim, ClaimState};
use crate::routing::{
    Endpoint, GatewayHolds, GatewayPort, ObjectKind, Protocol, Rejection, RejectionKind, Role,
    RouteKey, RouteSpec, ShareSpec, Source, SourceLists,
};

/// It bounds what a route with many hostnames and parents adds to every table.
const MAX_REJECTIONS: usize = 16;

#[derive(Default)]
pub(crate) struct GatewayRoutes {
    pub(crate) claims: Vec<Claim>,
    pub(crate) rejections: Vec<Rejection>,
    pub(crate) holds: GatewayHolds,
    pub(crate) dependencies: BTreeSet<Dependency>,
}

pub(crate) fn translate(namespace: &Arc<str>, store: &Store) -> GatewayRoutes {
    let mut translator = Translator {
        namespace,
        policy: store.policy(),
        endpoints_used: 0,
        held: 0,
        faults: Vec::new(),
        result: GatewayRoutes::default(),
    };
    for (_, body) in store.of_kind(namespace, ObjectKind::Gateway) {
        if let Body::Gateway(gateway) = body
            && let Some(gateway) = store.gateways.get(&gateway.spec.source)
        {
            translator.report_gateway(gateway);
        }
    }

    let mut ours = Vec::new();
    let labels = store.labels_of(namespace);
    for route in store.gateway_routes(namespace) {
        let parents = route.parents.iter().map(|it| Dependency::Parent(it.gateway.clone()));
        translator.result.dependencies.extend(parents);
        for other in route.other_namespaces().filter(|it| store.is_forbidden(it)) {
            translator.result.holds.covers_all = true;
            translator.result.dependencies.insert(Dependency::Backends(other.into()));
        }
        ours.push((route, attach(route, labels, &store.gateways)));
    }
    ours.retain(|(_, attachments)| !attachments.is_empty());
    // The newest are those that go over a limit.
    ours.sort_by_key(|(route, _)| route.created);
    let resolver = Resolver::new(store, ours.iter().map(|(route, _)| *route));
    for (route, attachments) in &ours {
        translator.add_route(route, attachments, &resolver);
    }
    translator.result
}

struct Translator<'a> {
    namespace: &'a Arc<str>,
    policy: &'a AddressPolicy,
    /// Counted once for each claim that uses them.
    endpoints_used: usize,
    /// The names and pods in its holds.
    held: usize,
    /// Those of the object in hand.
    faults: Vec<RejectionKind>,
    result: GatewayRoutes,
}

/// What a route asks of one port of a Gateway.
struct Request<'a> {
    gateway: &'a OurGateway,
    port: &'a Arc<GatewayPort>,
    /// Each with its specificity.
    keys: BTreeMap<RouteKey, u8>,
}

impl Translator<'_> {
    fn report_gateway(&mut self, OurGateway { spec, ports, .. }: &OurGateway) {
        let of_listeners =
            spec.listeners.iter().filter_map(|Listener { name, refusal, .. }| {
                Some(format!("listener {name}: {}", refusal.as_ref()?.message))
            });
        let waiting = spec.ports().into_iter().filter(|port| !ports.contains_key(port));
        let waiting =
            waiting.map(|it| format!("the controller has yet to open port {}", it.number));
        let of_gateway = spec.refusal.iter().map(|refusal| refusal.message.clone());
        let reasons = of_gateway.chain(of_listeners).chain(waiting);
        self.faults.extend(reasons.map(|why| RejectionKind::GatewayNotServed { why }));
        self.faults.extend(spec.rejections.iter().cloned());

        let key = |listener: &Listener| match &listener.hostname {
            Some(host) => RouteKey::Name(host.clone(), None),
            None => RouteKey::Port(listener.port),
        };
        self.record_faults(&spec.source, spec.listeners.iter().map(key));
    }

    fn add_route(
        &mut self,
        route: &Route,
        attachments: &[Attachment<'_>],
        resolver: &Resolver<'_>,
    ) {
        let shares = &resolver.shares(route);
        let elsewhere = route.backends.iter().filter(|it| *it.namespace != **self.namespace);
        let elsewhere = elsewhere.map(|backend| Dependency::Backends(backend.namespace.clone()));
        self.result.dependencies.extend(elsewhere);

        self.faults.extend(route.rejections.iter().cloned());
        shares.iter().for_each(|share| self.report_share(share));
        let requests = self.requests(route, attachments);
        let added = requests.iter().try_for_each(|it| self.add_claims(route, it, shares));
        self.faults.extend(added.err());

        self.add_holds(route, attachments, shares, resolver);

        let names = route.hostnames.iter().map(|host| RouteKey::Name(host.clone(), None));
        let ports = requests.iter().filter(|it| it.port.protocol == Protocol::Tcp);
        self.record_faults(
            &route.source,
            names.chain(ports.map(|it| RouteKey::Port(it.port.port))),
        );
    }

    fn add_holds(
        &mut self,
        route: &Route,
        attachments: &[Attachment<'_>],
        shares: &[Share<'_>],
        resolver: &Resolver<'_>,
    ) {
        // A slip in the name of another namespace's Service looks like a missing grant.
        let is_mistake = |fault: &RejectionKind| {
            fault.is_mistake() || matches!(fault, RejectionKind::NoReferenceGrant { .. })
        };
        let has_mistake =
            self.faults.iter().any(is_mistake) || resolved(shares).any(|it| it.service.has_mistake);
        let slices = resolved(shares).flat_map(|backend| backend.target.slices);
        let mut pods: HashSet<_> = slices.flat_map(|it| &it.endpoints).map(|it| it.ip).collect();
        if has_mistake {
            pods.extend(resolver.granted_pods(route));
        }
        let mut source_lists = route.settings.source_lists.clone();
        let of_services = resolved(shares).flat_map(|it| it.service.settings.source_lists.iter());
        source_lists.add_within_limit(of_services.cloned());

        let terms = Terms { source_lists, pods, has_mistake };
        for hold in holds(route, attachments, &terms) {
            self.held += hold.hosts.len() + hold.pods.len();
            if self.held > MAX_ENDPOINTS {
                break;
            }
            self.result.holds.holds.push(hold);
        }
    }

    fn report_share(&mut self, share: &Share<'_>) {
        let Backend { target, service, .. } = match &share.backend {
            Ok(backend) => backend,
            Err(fault) => return self.faults.push(fault.clone()),
        };
        if service.settings.delivery.is_invalid {
            self.faults.push(RejectionKind::InvalidService { service: target.name.into() });
        }
        if service.settings.source_lists.is_closed() {
            self.faults.push(RejectionKind::RestrictedService { service: target.name.into() });
        }
    }

    fn requests<'r>(&mut self, route: &Route, attachments: &[Attachment<'r>]) -> Vec<Request<'r>> {
        let mut by_target = BTreeMap::new();
        let mut passed_over = Vec::new();
        for &Attachment { gateway, ref listeners, .. } in attachments {
            if let Some(refusal) = listeners.as_ref().err().or(gateway.spec.refusal.as_ref()) {
                self.not_attached(&gateway.spec.source, refusal.message.clone());
                continue;
            }
            for listener in listeners.iter().flatten() {
                if let Some(refusal) = &listener.refusal {
                    let why = format!("listener {}: {}", listener.name, refusal.message);
                    self.not_attached(&gateway.spec.source, why);
                }
                let port = listener.served_port().and_then(|port| gateway.ports.get(&port));
                let Some(port) = port else { continue };
                let new = || Request { gateway, port, keys: BTreeMap::new() };
                let keys = &mut by_target.entry(port.target).or_insert_with(new).keys;
                if port.protocol == Protocol::Tcp {
                    keys.insert(RouteKey::Port(port.target), 0);
                }
                for Intersection { host, specificity } in intersections(route, listener) {
                    if port.listener_for(host.as_str()) != listener.hostname.as_ref() {
                        passed_over.push((port, host.clone()));
                        continue;
                    }
                    let best =
                        keys.entry(RouteKey::Name(host.clone(), Some(port.target))).or_default();
                    *best = specificity.max(*best);
                }
            }
        }
        for (port, host) in passed_over {
            let why = format!("{host} belongs to a more specific listener on port {}", port.port);
            if !by_target[&port.target].keys.contains_key(&RouteKey::Name(host, Some(port.target)))
            {
                self.not_attached(&port.gateway, why);
            }
        }
        by_target.into_values().collect()
    }

    fn add_claims(
        &mut self,
        route: &Route,
        request: &Request<'_>,
        shares: &[Share<'_>],
    ) -> Result<(), RejectionKind> {
        self.check_limits()?;
        let spec = self.spec(route, request, shares);
        let is_missing = |share: &Share<'_>| match &share.backend {
            Ok(backend) => backend.target.is_incomplete(&backend.port_for(request.port)),
            Err(RejectionKind::NoService { .. } | RejectionKind::NoServicePort { .. }) => true,
            Err(_) => false,
        };
        let is_incomplete = spec.endpoints.is_empty() && shares.iter().all(is_missing);
        let state = if is_incomplete { ClaimState::Incomplete } else { ClaimState::Complete };
        let in_shares: usize = spec.shares.iter().map(|share| share.addresses.len()).sum();
        for (key, &specificity) in &request.keys {
            self.endpoints_used += spec.endpoints.len().max(in_shares);
            self.check_limits()?;
            let spec = Arc::new(RouteSpec { key: key.clone(), ..spec.clone() });
            self.result.claims.push(Claim {
                specificity,
                state,
                ..Claim::new(route.created, spec)
            });
        }
        Ok(())
    }

    /// Its key is for the caller to replace.
    fn spec(&mut self, route: &Route, request: &Request<'_>, shares: &[Share<'_>]) -> RouteSpec {
        let Request { gateway, port, .. } = *request;
        let mut endpoints = BTreeMap::<SocketAddr, Endpoint>::new();
        let mut share_specs = Vec::new();
        for share in shares {
            let own = self.endpoints(share, port);
            let offered = own.iter().filter(|endpoint| endpoint.role != Role::Withheld);
            let addresses = offered.map(|endpoint| endpoint.address).collect();
            share_specs.push(ShareSpec { weight: share.weight, addresses });
            for endpoint in own {
                let role = endpoint.role;
                let known = endpoints.entry(endpoint.address).or_insert(endpoint);
                known.role = known.role.min(role);
            }
        }
        if share_specs.len() == 1 {
            share_specs.clear();
        }

        let of_services = || resolved(shares).map(|backend| &backend.service.settings);
        let settings = of_services().chain([&route.settings]);
        let lists = settings.map(|it| &it.source_lists).chain([&gateway.spec.source_lists]);
        let mut source_lists = SourceLists::default();
        if !source_lists.add_within_limit(lists.flat_map(SourceLists::iter).cloned()) {
            let (key, max) = (RouteKey::Port(port.port), SourceLists::MAX);
            self.faults.push(RejectionKind::TooManyLists { key, max });
        }
        RouteSpec {
            cluster: of_services().chain([&route.settings]).find_map(|it| it.cluster.clone()),
            proxy_protocol: resolved(shares).any(|backend| backend.delivery.sends_proxy_header()),
            source_lists,
            endpoints: endpoints.into_values().collect(),
            shares: share_specs.into(),
            gateway: Some(Arc::clone(port)),
            ..RouteSpec::new(
                RouteKey::Port(port.target),
                self.namespace.clone(),
                route.source.clone(),
            )
        }
    }

    /// A Service with no weight gets no new client, and keeps those that it has.
    fn endpoints(&mut self, share: &Share<'_>, port: &GatewayPort) -> Vec<Endpoint> {
        let Ok(backend) = &share.backend else { return Vec::new() };
        let found =
            backend.target.endpoints(&backend.port_for(port), self.policy, &mut self.faults);
        let mut endpoints = found.unwrap_or_else(|fault| {
            self.faults.push(fault);
            Vec::new()
        });
        if share.weight == 0 || backend.delivery.is_invalid {
            endpoints.iter_mut().for_each(|endpoint| endpoint.role = Role::Withheld);
        }
        endpoints
    }

    fn check_limits(&self) -> Result<(), RejectionKind> {
        let (max_routes, max_endpoints) = (MAX_ROUTES, MAX_ENDPOINTS);
        if self.result.claims.len() >= max_routes || self.endpoints_used > max_endpoints {
            return Err(RejectionKind::NamespaceOverLimit { max_routes, max_endpoints });
        }
        Ok(())
    }

    fn not_attached(&mut self, gateway: &Source, why: String) {
        self.faults.push(RejectionKind::NotAttached { gateway: gateway.clone(), why });
    }

    fn record_faults(&mut self, source: &Source, keys: impl Iterator<Item = RouteKey>) {
        let mut faults = std::mem::take(&mut self.faults);
        if faults.is_empty() {
            return;
        }
        faults.sort_by_cached_key(|fault| (fault.reason(), fault.to_string()));
        faults.dedup();
        let keys: Arc<[_]> = keys.collect();
        self.result.rejections.extend(faults.into_iter().take(MAX_REJECTIONS).map(|kind| {
            Rejection {
                tenant: self.namespace.clone(),
                source: source.clone(),
                kind,
                keys: Arc::clone(&keys),
                precedence: None,
            }
        }));
    }
}

fn resolved<'s, 'b>(shares: &'s [Share<'b>]) -> impl Iterator<Item = &'s Backend<'b>> {
    shares.iter().filter_map(|share| share.backend.as_ref().ok())
}
