//! Decides who gets each name and port. It is pure, so that replicas agree whatever order their
//! events came in. Only a bare host id depends on the past.
//!
//! 1. Claims of one namespace for the same name and Service are merged.
//! 2. A name under a pinned domain goes only to the namespaces that it is pinned to.
//! 3. Static routes come first, and then claims by age. An Ingress with no mark for passthrough
//!    comes last, if one that has a mark and can be served asks for the same name.
//! 4. The names under `cql.<domain>`, and the host ids under a cluster's domain, belong to that
//!    name's tenant.
//! 5. A bare host id stays with its holder, and is always a tenant's on that tenant's own port.
//! 6. Any other name has one tenant on all listeners, and one of that tenant's objects.
//! 7. Of two routes that are left with the same key, the first wins.
//!
//! A Gateway has names and ports of its own, so its routes are decided apart, in `gateways.rs`.

mod gateways;
mod host_ids;
mod precedence;
mod rivals;

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use foldhash::{HashMap, HashMapExt, HashSet};

use super::address_policy::AddressPolicy;
use super::holders::{Holder, Holders};
use super::kubernetes::ClusterRule;
use crate::config::{DEFAULT_TENANT, ReloadableConfig};
use crate::routing::{Host, Pins, Rejection, RejectionKind, Role, RouteKey, RouteKind, RouteSpec};
use host_ids::{Contest, Request};
pub(super) use precedence::precedence;
pub(super) use rivals::{Interest, Rivals, Tenants};

/// A route that a Kubernetes object asks for.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Claim {
    /// When the object was created.
    pub(super) created: SystemTime,
    pub(super) mark: Mark,
    /// That of the hostname in a TLSRoute, before a listener narrowed it. Zero for other objects.
    pub(super) specificity: u8,
    pub(super) spec: Arc<RouteSpec>,
    pub(super) state: ClaimState,
    /// Present if the name is the domain of a cluster whose nodes are to be asked who they are.
    pub(super) cluster: Option<Arc<ClusterRule>>,
}

impl Claim {
    pub(super) fn new(created: SystemTime, spec: Arc<RouteSpec>) -> Self {
        let (mark, state) = (Mark::NoIngress, ClaimState::Complete);
        Self { created, mark, specificity: 0, spec, state, cluster: None }
    }
}

/// Whether an Ingress says that it is for passthrough. Merged claims have the greatest of their marks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mark {
    Unmarked,
    /// It goes by age alone.
    #[default]
    NoIngress,
    /// It has a mark and can't be served. It goes by age alone, so that it keeps a name that it
    /// was first to ask for, and takes none from an older route that works.
    Unservable,
    Marked,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum ClaimState {
    Complete,
    /// It has no endpoints because its Service, that Service's port or its slices are missing.
    Incomplete,
    /// An object that it needs has gone. It stays as it was while the watches are in doubt.
    Retained,
}

/// Puts claims in order of precedence. They arrive in order of namespace, kind and name, and that
/// breaks ties. A marked claim that may not have its name displaces no other.
pub(super) fn rank(claims: &mut [&Claim], is_allowed: impl Fn(&RouteSpec) -> bool) {
    let with = |mark| claims.iter().copied().filter(move |claim| claim.mark == mark);
    let unmarked: HashSet<_> = with(Mark::Unmarked).filter_map(|it| it.spec.key.host()).collect();
    let contested: HashSet<_> = (with(Mark::Marked))
        .filter_map(|Claim { spec, .. }| {
            spec.key.host().filter(|host| unmarked.contains(host) && is_allowed(spec))
        })
        .collect();
    claims.sort_by_cached_key(|Claim { created, mark, specificity, spec, .. }| {
        let has_marked_rival = || spec.key.host().is_some_and(|host| contested.contains(host));
        (*mark == Mark::Unmarked && has_marked_rival(), Reverse(*specificity), *created)
    });
}

/// Some tenants with all their rivals, and what they ask for.
pub(super) struct Group<'a> {
    pub(super) tenants: &'a Tenants,
    pub(super) statics: Vec<Arc<RouteSpec>>,
    pub(super) claims: Vec<&'a Claim>,
}

/// Returns the routes to serve, each with a key of its own. The rest are added to `rejections`.
pub(super) fn assign(
    Group { tenants, statics, mut claims }: Group,
    reloadable: &ReloadableConfig,
    policy: &AddressPolicy,
    holders: &mut Holders,
    rejections: &mut Vec<Rejection>,
) -> Vec<Arc<RouteSpec>> {
    let pins = &*reloadable.pins;
    rank(&mut claims, |spec| pins.check(spec).is_ok());
    let mut allowed = Vec::with_capacity(claims.len());
    let mut on_gateways = Vec::new();
    for claim @ Claim { spec, .. } in claims.iter().copied() {
        match pins.check(spec) {
            Ok(()) if spec.gateway.is_some() => on_gateways.push(claim),
            Ok(()) => allowed.push(spec),
            Err(kind) => rejections.push(Rejection::about(spec, kind)),
        }
    }

    let clusters = ClusterDomains::new(&statics, &allowed);
    let alias = |spec: &RouteSpec| Request::alias(spec, reloadable.bare_host_ids);
    let mut grants = Grants::new(policy, rejections, statics.len() + allowed.len());
    let mut host_ids = Vec::new();
    let (reported, written): (Vec<_>, Vec<_>) = statics.iter().partition(|spec| is_node(spec));
    let aliases = written.iter().filter_map(|spec| alias(spec)).map(Request::into_spec);
    for spec in written.iter().copied().cloned().chain(aliases) {
        grants.request(spec, Origin::Static);
    }
    let reported = reported.into_iter().map(|spec| (spec, Origin::Static));
    for (spec, origin) in reported.chain(allowed.iter().map(|spec| (*spec, Origin::Tenant))) {
        // The refusal of its cluster's domain is reported, and says all.
        if is_node(spec) && !clusters.has_domain_of(spec) {
            continue;
        }
        if let Err(kind) = clusters.check(spec, pins) {
            grants.rejections.push(Rejection::about(spec, kind));
        } else if let Some(request) = Request::written(spec) {
            host_ids.push(request);
        } else if let Some(written) = clusters.written_twin(spec) {
            // The bare id must not be a way around the written route's lists.
            let lists = spec.source_lists.iter().chain(written.source_lists.iter());
            let source_lists = lists.cloned().collect();
            host_ids.extend(alias(&RouteSpec { source_lists, ..RouteSpec::clone(spec) }));
        } else if grants.request(spec.clone(), origin) {
            host_ids.extend(alias(spec));
        }
    }

    let may_return = |holder: &Holder| clusters.has_cluster_of(holder);
    let contest = Contest { holders, may_return, pins, own_ports: &reloadable.own_ports };
    let served = contest.decide(host_ids, &mut grants);
    holders.record(tenants, &served, may_return, Instant::now());

    let granted = grants.granted;
    rejections.extend(shared_addresses(&granted));
    let (mut unique, repeated) = first_of_each_key(granted);
    rejections.splice(..0, repeated);
    precedence::record(rejections, &claims);
    unique.extend(gateways::assign(&on_gateways, rejections));
    unique
}

/// Who has each database cluster's name for any node. That is a `cql.<domain>`, or the domain of a
/// cluster that finds its own nodes.
struct ClusterDomains<'a> {
    owners: HashMap<&'a str, &'a RouteSpec>,
    /// The domain and tenant of each cluster that finds its own nodes.
    found: HashSet<(&'a str, &'a str)>,
    /// Each route that someone wrote under one of those domains, by key and tenant.
    written: HashMap<(&'a RouteKey, &'a str), &'a RouteSpec>,
}

impl<'a> ClusterDomains<'a> {
    fn new(statics: &'a [Arc<RouteSpec>], claims: &[&'a Arc<RouteSpec>]) -> Self {
        let named = || {
            let specs = statics.iter().chain(claims.iter().copied());
            specs.filter_map(|spec| Some((spec.key.host()?, &**spec)))
        };
        let found: HashSet<_> = (named().filter(|(_, spec)| spec.kind == RouteKind::Cluster))
            .map(|(host, spec)| (host.as_str(), &*spec.tenant))
            .collect();
        let domains: HashSet<_> = found.iter().map(|(domain, _)| *domain).collect();

        let mut owners = HashMap::new();
        let mut written = HashMap::new();
        for (host, spec) in named().filter(|(_, spec)| !is_node(spec)) {
            // A static route with no tenant overrides a cluster's name, and leaves it its nodes' names.
            let is_override = spec.kind == RouteKind::Plain
                && spec.source.object().is_none()
                && &*spec.tenant == DEFAULT_TENANT;
            let name = host.as_str();
            if !is_override && (name.starts_with("cql.") || domains.contains(name)) {
                owners.entry(name).or_insert(spec);
            }
            if host.parent().is_some_and(|parent| domains.contains(parent)) {
                written.entry((&spec.key, &*spec.tenant)).or_insert(spec);
            }
        }
        Self { owners, found, written }
    }

    /// Refuses a name under another tenant's cluster, unless that very name is pinned.
    fn check(&self, spec: &RouteSpec, pins: &Pins) -> Result<(), RejectionKind> {
        let host = spec.key.host().filter(|host| !pins.contains(host));
        match host.filter(|it| is_a_nodes_name(it)).and_then(|it| self.owners.get(it.parent()?)) {
            Some(cluster) if cluster.tenant != spec.tenant => {
                Err(RejectionKind::UnderAnotherCluster {
                    key: spec.key.clone(),
                    cluster: cluster.key.clone(),
                    owner: cluster.source.clone(),
                })
            }
            _ => Ok(()),
        }
    }

    fn has_domain_of(&self, node: &RouteSpec) -> bool {
        let domain = node.key.host().and_then(Host::parent);
        domain.is_some_and(|domain| self.has_cluster(domain, &node.tenant))
    }

    fn has_cluster_of(&self, Holder { tenant, cluster }: &Holder) -> bool {
        cluster.as_ref().is_some_and(|domain| self.has_cluster(domain, tenant))
    }

    fn has_cluster(&self, domain: &str, tenant: &str) -> bool {
        self.found.contains(&(domain, tenant))
            && self.owners.get(domain).is_some_and(|owner| &*owner.tenant == tenant)
    }

    /// Scylla Operator's Services name the same nodes that their cluster reports.
    fn written_twin(&self, spec: &'a RouteSpec) -> Option<&'a RouteSpec> {
        self.written.get(&(&spec.key, &*spec.tenant)).copied().filter(|_| is_node(spec))
    }
}

/// Only such a name belongs to the cluster above it. Otherwise a tenant could call example.com a
/// cluster, and take every name under it.
fn is_a_nodes_name(host: &Host) -> bool {
    host.parent().is_some_and(|parent| parent.starts_with("cql."))
        || host.leading_host_id().is_some()
}

fn is_node(spec: &RouteSpec) -> bool {
    spec.kind == RouteKind::Node
}

/// Gives each name to the first tenant that requests it.
struct Grants<'a> {
    policy: &'a AddressPolicy,
    rejections: &'a mut Vec<Rejection>,
    granted: Vec<Arc<RouteSpec>>,
    owners: HashMap<Host, Owner>,
}

struct Owner {
    /// Where the name's first route is in `granted`.
    index: usize,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Static,
    /// A Kubernetes object, or what a database reported.
    Tenant,
}

impl<'a> Grants<'a> {
    fn new(policy: &'a AddressPolicy, rejections: &'a mut Vec<Rejection>, routes: usize) -> Self {
        let (granted, owners) = (Vec::with_capacity(routes), HashMap::with_capacity(routes));
        Self { policy, rejections, granted, owners }
    }

    /// Returns whether the route was granted.
    fn request(&mut self, spec: Arc<RouteSpec>, origin: Origin) -> bool {
        if let Err(kind) = self.check(&spec, origin) {
            self.rejections.push(Rejection::about(&spec, kind));
            return false;
        }
        // A static route for one listener leaves the name free on the others.
        let is_partial = origin == Origin::Static && matches!(spec.key, RouteKey::Name(_, Some(_)));
        if !is_partial && let Some(host) = spec.key.host() {
            self.owners.entry(host.clone()).or_insert(Owner { index: self.granted.len(), origin });
        }
        self.granted.push(spec);
        true
    }

    fn check(&self, spec: &RouteSpec, origin: Origin) -> Result<(), RejectionKind> {
        self.policy.check_reachable(&spec.key)?;
        if origin == Origin::Tenant
            && let Some(host) = spec.key.host()
            && let Some(owner) = self.owners.get(host)
        {
            let first = &self.granted[owner.index];
            // A route for one listener would take that listener's clients from the first.
            let would_shadow =
                spec.key.port().is_some() && first.source != spec.source && !host.is_bare_host_id();
            if owner.origin == Origin::Static || first.tenant != spec.tenant || would_shadow {
                let owner = first.source.clone();
                return Err(RejectionKind::HostTaken { host: host.clone(), owner });
            }
        }
        Ok(())
    }
}

/// If two tenants list one pod address, a slice is stale or forged. Refusing either would let one
/// tenant cut off another, so both are served and the later one is reported.
fn shared_addresses(specs: &[Arc<RouteSpec>]) -> Vec<Rejection> {
    let mut rejections = Vec::new();
    let mut first_use = HashMap::<SocketAddr, &RouteSpec>::new();
    for spec in specs {
        for endpoint in &spec.endpoints {
            if endpoint.pod.is_none() || endpoint.role == Role::Withheld {
                continue;
            }
            let address = endpoint.address;
            let first = *first_use.entry(address).or_insert(spec);
            if first.tenant != spec.tenant {
                let kind = RejectionKind::SharedAddress { address, other: first.source.clone() };
                rejections.push(Rejection::about(spec, kind));
            }
        }
    }
    rejections
}

fn first_of_each_key(specs: Vec<Arc<RouteSpec>>) -> (Vec<Arc<RouteSpec>>, Vec<Rejection>) {
    let mut winners = HashMap::<&RouteKey, &RouteSpec>::with_capacity(specs.len());
    let mut unique = Vec::with_capacity(specs.len());
    let mut rejections = Vec::new();
    for spec in &specs {
        match winners.entry(&spec.key) {
            Entry::Vacant(entry) => {
                entry.insert(spec);
                unique.push(spec.clone());
            }
            Entry::Occupied(winner) => {
                let owner = winner.get().source.clone();
                let kind = RejectionKind::KeyTaken { key: spec.key.clone(), owner };
                rejections.push(Rejection::about(spec, kind));
            }
        }
    }
    (unique, rejections)
}

#[cfg(test)]
mod tests;
