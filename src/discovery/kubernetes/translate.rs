//! Turns one namespace's objects into claims for routes. It is pure.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use super::endpoints::{Target, Targets};
use super::gateway::GatewayRoutes;
use super::host_lists::HostLists;
use super::model::{
    Body, ClusterRule, Delivery, Object, PortRef, RouteObject, RouteRule, RuleKind, Service, Slice,
};
use super::purpose;
use super::requests::{self, Request, Wish};
use crate::discovery::address_policy::AddressPolicy;
use crate::discovery::ownership::{Claim, ClaimState, Mark, precedence};
use crate::routing::{
    GatewayHolds, Host, Precedence, Rejection, RejectionKind, Role, RouteKey, RouteKind, RouteSpec,
    Source, SourceList, SourceLists, TenantMistakes,
};

/// These bound what one namespace can cost every replica. A cluster of 200 nodes on five domains
/// takes a tenth of the routes.
pub(super) const MAX_ROUTES: usize = 10_000;
pub(super) const MAX_ENDPOINTS: usize = 100_000;

/// Each costs every replica a connection to each of its nodes, and perhaps a watch.
pub(super) const MAX_CLUSTERS: usize = 32;

/// One namespace's objects with their names, in order of kind and name.
type Objects<'a> = [(&'a str, &'a Object)];

#[derive(Default, PartialEq)]
pub(super) struct Translation {
    pub(super) claims: Vec<Claim>,
    pub(super) rejections: Vec<Rejection>,
    pub(super) mistakes: Option<Arc<TenantMistakes>>,
    /// The lists of Ingresses' hosts that no claim has.
    pub(super) unclaimed_lists: Vec<(Host, SourceLists)>,
}

pub(super) fn translate(
    namespace: &Arc<str>,
    objects: &Objects<'_>,
    of_gateways: GatewayRoutes,
    policy: &AddressPolicy,
) -> Translation {
    let mut translator = Translator::new(namespace, objects, policy);
    let wishes = translator.wishes(objects);
    translator.gather_host_lists(objects, &wishes);
    for request in requests::merge(wishes, &translator.services) {
        if let Err(kind) = translator.add_claims(&request) {
            translator.reject(request.leader.object, kind);
        }
    }
    translator.finish(objects, of_gateways)
}

struct Translator<'a> {
    namespace: &'a Arc<str>,
    policy: &'a AddressPolicy,
    services: HashMap<&'a str, &'a Service>,
    /// By the name of their Service.
    slices: HashMap<&'a str, Vec<&'a Slice>>,
    /// The clusters that any of their Services takes out of `--domain-template`.
    opted_out: HashSet<&'a str>,
    /// The clusters with a Service that has a mistake, which may be what took them out.
    clusters_with_mistakes: HashSet<&'a str>,
    host_lists: HostLists<'a>,
    claims: Vec<Claim>,
    rejections: BTreeMap<&'a Source, Vec<RejectionKind>>,
    /// Why each object that a neighbour has overruled lost its key.
    overruled: HashMap<(&'a Source, &'a RouteKey), Precedence>,
    /// The objects that may have lost a route or a backend to a mistake.
    mistaken: HashSet<&'a Source>,
    /// Counted once for each route that uses them.
    endpoints_used: usize,
    clusters: usize,
}

impl<'a> Translator<'a> {
    fn new(namespace: &'a Arc<str>, objects: &Objects<'a>, policy: &'a AddressPolicy) -> Self {
        let Targets { services, slices } = Targets::new(objects);
        let opting_out = || services.values().copied().filter(|it| it.opts_out.is_some());
        let cluster_of = |service: &'a Service| service.opts_out.as_deref();
        Self {
            namespace,
            policy,
            opted_out: opting_out().filter_map(cluster_of).collect(),
            clusters_with_mistakes: (opting_out().filter(|it| it.has_mistake))
                .filter_map(cluster_of)
                .collect(),
            services,
            slices,
            host_lists: HostLists::default(),
            claims: Vec::new(),
            rejections: BTreeMap::new(),
            overruled: HashMap::new(),
            mistaken: HashSet::new(),
            endpoints_used: 0,
            clusters: 0,
        }
    }

    /// The rules that are ours to serve. It also takes note of what is wrong with each object.
    fn wishes(&mut self, objects: &Objects<'a>) -> Vec<Wish<'a>> {
        let mut wishes = Vec::new();
        let mut routed = HashSet::new();
        for &(name, Object { route_object, body }) in objects {
            let Some(object) = route_object.as_deref() else { continue };
            let mark = purpose::mark(object, &self.services);
            if let Some(sign) = purpose::http_sign(object, mark, &self.services) {
                self.reject(object, RejectionKind::ForHttp { sign });
                continue;
            }
            for rule in &object.rules {
                let mut wish = Wish { object, rule, mark };
                if mark == Mark::Marked && !self.is_servable(wish) {
                    wish.mark = Mark::Unservable;
                    self.mistaken.insert(&object.source);
                }
                if self.is_wanted(wish) {
                    routed.insert(&*rule.service);
                    wishes.push(wish);
                }
            }
            // Kinds come in order, so by now it is known whether a route uses this object.
            let is_ours = |kind: &&RejectionKind| match body {
                Body::Slice(slice) => routed.contains(&*slice.service),
                Body::Service(_) => routed.contains(name) || !kind.is_about_access(),
                _ => true,
            };
            for kind in object.rejections.iter().filter(is_ours) {
                self.reject(object, kind.clone());
            }
        }
        wishes
    }

    /// Pods that come and go make no difference, or a name would change hands with them.
    fn is_servable(&self, Wish { object, rule, .. }: Wish<'a>) -> bool {
        let Some(service) = self.services.get(&*rule.service) else {
            return false;
        };
        let delivery = object.settings.delivery.over(Some(&service.settings.delivery));
        let exists =
            |port: &PortRef| matches!(port, PortRef::Pod(_)) || service.port(port).is_some();
        let has_ports = keys_and_ports(rule, &delivery).iter().all(|(_, port)| exists(port));
        let has_mistake =
            delivery.is_invalid || object.rejections.iter().any(RejectionKind::is_mistake);
        let is_closed =
            object.settings.source_lists.is_closed() || service.settings.source_lists.is_closed();
        has_ports && !has_mistake && !is_closed && !service.is_external_name
    }

    fn gather_host_lists(&mut self, objects: &Objects<'a>, wishes: &[Wish<'a>]) {
        let (host_lists, closing) = HostLists::gather(route_objects(objects), wishes);
        self.host_lists = host_lists;
        // What is wrong with an Ingress for HTTP is otherwise not reported.
        for object in closing {
            for kind in object.rejections.iter().filter(|kind| kind.is_about_access()) {
                self.reject(object, kind.clone());
            }
        }
    }

    fn is_wanted(&mut self, Wish { object, rule, .. }: Wish<'a>) -> bool {
        if self.services.get(&*rule.service).is_some_and(|service| service.has_mistake) {
            self.mistaken.insert(&object.source);
        }
        let (RuleKind::Templated, Some(cluster)) = (&rule.kind, &object.settings.cluster) else {
            return true;
        };
        if self.clusters_with_mistakes.contains(&**cluster) {
            self.mistaken.insert(&object.source);
        }
        !self.opted_out.contains(&**cluster)
    }

    /// Fails if the rest of the request gets no route.
    fn add_claims(&mut self, request: &Request<'a>) -> Result<(), RejectionKind> {
        let Wish { object, rule, .. } = request.leader;
        if let RouteKey::Port(port) = rule.key
            && !self.policy.tenants_may_take(port)
        {
            return Err(RejectionKind::OutsidePortRange { port });
        }
        for overruled in &request.overruled {
            let loser = (overruled.object.created, overruled.mark);
            let rule_applied = precedence((request.created(), request.mark()), loser);
            self.overruled.insert((&overruled.object.source, &rule.key), rule_applied);
            let owner = object.source.clone();
            self.reject(overruled.object, RejectionKind::KeyTaken { key: rule.key.clone(), owner });
        }

        let name = &*rule.service;
        let service = self.services.get(name).copied();
        let of_service = service.map(|service| &service.settings);
        let own = &object.settings;
        let delivery = own.delivery.over(of_service.map(|settings| &settings.delivery));
        let is_withheld = delivery.is_invalid || rule.is_withheld;
        if let Some(settings) = of_service.filter(|_| request.leader.is_ingress()) {
            if settings.delivery.is_invalid {
                self.reject(object, RejectionKind::InvalidService { service: name.into() });
            }
            if settings.source_lists.is_closed() {
                self.reject(object, RejectionKind::RestrictedService { service: name.into() });
            }
        }
        let mut cluster_rule = self.cluster_rule(request, is_withheld);
        // The Service knows best which cluster it is in. With no operator's label, its name is
        // what tells a cluster that finds its own nodes from the tenant's others.
        let cluster = (of_service.and_then(|settings| settings.cluster.clone()))
            .or_else(|| cluster_rule.as_ref().map(|_| name.into()))
            .or_else(|| own.cluster.clone());
        // A node's own route ignores its endpoint's role, so only a list keeps clients from it.
        let closes_nodes = is_withheld && cluster_rule.is_some();
        let source_lists = self.source_lists(request, service, closes_nodes);
        let mut mark = request.mark();
        // The list that closes it may be a neighbour's.
        if mark == Mark::Marked && source_lists.is_closed() {
            mark = Mark::Unservable;
            self.mistaken.insert(&object.source);
        }

        for (key, port) in keys_and_ports(rule, &delivery) {
            self.count_against_limits(name)?;

            // A route with no usable Service keeps its name, so that nobody else can take it.
            let mut rejections = Vec::new();
            let target = Target { name, service, slices: self.slices_of(name) };
            let mut endpoints =
                target.endpoints(&port, self.policy, &mut rejections).unwrap_or_else(|kind| {
                    rejections.push(kind);
                    Vec::new()
                });
            let is_incomplete = endpoints.is_empty() && !is_withheld && target.is_incomplete(&port);
            let state = if is_incomplete { ClaimState::Incomplete } else { ClaimState::Complete };
            for kind in rejections {
                self.reject(object, kind);
            }
            if is_withheld {
                endpoints.iter_mut().for_each(|endpoint| endpoint.role = Role::Withheld);
            }

            let mut spec = RouteSpec {
                cluster: cluster.clone(),
                proxy_protocol: delivery.sends_proxy_header(),
                source_lists: source_lists.clone(),
                endpoints,
                ..RouteSpec::new(key, self.namespace.clone(), object.source.clone())
            };
            // Only the route for all listeners is the cluster's, and it comes first.
            let cluster = cluster_rule.take();
            if cluster.is_some() {
                spec.kind = RouteKind::Cluster;
                self.clusters += 1;
                // Each endpoint is to be dialled, and to get a route under two names.
                self.endpoints_used += 2 * spec.endpoints.len();
            }
            let created = request.created();
            self.claims.push(Claim { mark, state, cluster, ..Claim::new(created, Arc::new(spec)) });
        }
        Ok(())
    }

    fn cluster_rule(
        &mut self,
        request: &Request<'a>,
        is_withheld: bool,
    ) -> Option<Arc<ClusterRule>> {
        let (object, rule) = request.satisfied.iter().find_map(|wish| match &wish.rule.kind {
            RuleKind::Cluster(rule) => Some((wish.object, rule)),
            _ => None,
        })?;
        if self.clusters == MAX_CLUSTERS {
            self.reject(object, RejectionKind::TooManyClusters { max: MAX_CLUSTERS });
            return None;
        }
        let is_invalid = rule.is_invalid || is_withheld;
        Some(Arc::new(ClusterRule { is_invalid, ..ClusterRule::clone(rule) }))
    }

    fn source_lists(
        &mut self,
        request: &Request<'a>,
        service: Option<&Service>,
        is_closed: bool,
    ) -> SourceLists {
        let key = &request.leader.rule.key;
        let settings = request.satisfied.iter().map(|wish| &wish.object.settings);
        let settings = settings.chain(service.map(|service| &service.settings));
        let own = settings.flat_map(|settings| settings.source_lists.iter());
        let of_host = self.host_lists.of(key);
        let mut lists = SourceLists::from_iter(is_closed.then_some(SourceList::Unreadable));
        if !lists.add_within_limit(own.chain(of_host).cloned()) {
            let kind = RejectionKind::TooManyLists { key: key.clone(), max: SourceLists::MAX };
            self.reject(request.leader.object, kind);
        }
        lists
    }

    /// Counts one more route to this Service.
    fn count_against_limits(&mut self, service: &str) -> Result<(), RejectionKind> {
        if !self.is_over_limit() {
            let sizes = self.slices_of(service).iter().map(|slice| slice.endpoints.len().max(1));
            self.endpoints_used += sizes.sum::<usize>();
        }
        if self.is_over_limit() {
            return Err(RejectionKind::NamespaceOverLimit {
                max_routes: MAX_ROUTES,
                max_endpoints: MAX_ENDPOINTS,
            });
        }
        Ok(())
    }

    fn is_over_limit(&self) -> bool {
        self.claims.len() >= MAX_ROUTES || self.endpoints_used > MAX_ENDPOINTS
    }

    fn slices_of(&self, service: &str) -> &[&'a Slice] {
        self.slices.get(service).map_or(&[], Vec::as_slice)
    }

    fn reject(&mut self, object: &'a RouteObject, kind: RejectionKind) {
        if kind.is_mistake() {
            self.mistaken.insert(&object.source);
        }
        self.rejections.entry(&object.source).or_default().push(kind);
    }

    fn mistakes(&self, all: &Objects<'a>, on_gateways: GatewayHolds) -> TenantMistakes {
        let mut objects = HashMap::new();
        let mut hosts = HashMap::<_, Vec<_>>::new();
        for object in route_objects(all).filter(|object| self.mistaken.contains(&object.source)) {
            let own = &object.settings.source_lists;
            objects.insert(object.source.clone(), own.clone());
            for rule in &object.rules {
                let mut lists = own.clone();
                if let Some(service) = self.services.get(&*rule.service) {
                    lists.add_within_limit(service.settings.source_lists.iter().cloned());
                }
                let Some(host) = rule.key.host().filter(|_| !lists.is_empty()) else { continue };
                for name in host.leading_host_id().into_iter().chain([host.clone()]) {
                    hosts.entry(name).or_default().push((object.source.clone(), lists.clone()));
                }
            }
        }
        let slices = self.services.keys().flat_map(|service| self.slices_of(service));
        let pod_addresses = slices.flat_map(|slice| &slice.endpoints).map(|it| it.ip).collect();
        TenantMistakes { objects, hosts, pod_addresses, on_gateways }
    }

    fn finish(mut self, objects: &Objects<'a>, of_gateways: GatewayRoutes) -> Translation {
        let has_mistakes = !self.mistaken.is_empty() || !of_gateways.holds.is_empty();
        let mistakes = has_mistakes.then(|| Arc::new(self.mistakes(objects, of_gateways.holds)));
        let mut rejections = Vec::new();
        for object in route_objects(objects) {
            let Some(mut kinds) = self.rejections.remove(&object.source) else { continue };
            let all_keys = object.keys();
            kinds.sort_by_cached_key(|kind| (kind.reason(), kind.to_string()));
            kinds.dedup();
            for kind in kinds {
                let (keys, precedence) = match &kind {
                    RejectionKind::KeyTaken { key, .. } => {
                        ([key.clone()].into(), self.overruled.get(&(&object.source, key)).copied())
                    }
                    _ => (Arc::clone(&all_keys), None),
                };
                let (tenant, source) = (self.namespace.clone(), object.source.clone());
                rejections.push(Rejection { tenant, source, kind, keys, precedence });
            }
        }
        let unclaimed_lists = self.host_lists.unclaimed(&self.claims);
        rejections.extend(of_gateways.rejections);
        self.claims.extend(of_gateways.claims);
        self.claims.shrink_to_fit();
        Translation { claims: self.claims, rejections, mistakes, unclaimed_lists }
    }
}

fn route_objects<'a>(objects: &Objects<'a>) -> impl Iterator<Item = &'a RouteObject> {
    objects.iter().filter_map(|&(_, object)| object.route_object.as_deref())
}

/// A rule for a name makes one route for all listeners, and one more for each listener that has a
/// backend port of its own.
fn keys_and_ports(rule: &RouteRule, delivery: &Delivery) -> Vec<(RouteKey, PortRef)> {
    let RouteKey::Name(host, _) = &rule.key else {
        return vec![(rule.key.clone(), rule.port.clone())];
    };
    let port = delivery.backend_port.map_or_else(|| rule.port.clone(), PortRef::Pod);
    let mut routes = vec![(rule.key.clone(), port)];
    for (listener, port) in &delivery.listener_ports {
        if routes.iter().all(|(key, _)| key.port() != Some(*listener)) {
            routes.push((RouteKey::Name(host.clone(), Some(*listener)), port.clone()));
        }
    }
    routes
}
