//! The immutable table of routes. Its maps are persistent: each table shares with the one before
//! all that has not changed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashSet;
use rpds::RedBlackTreeMapSync;

use super::names::{Names, RouteMap};
use super::{
    Cluster, Digest, GatewayPorts, Host, Limits, Mistakes, Pins, Rejection, Route, RouteKey,
    RouteSpec, SharedState, SourceList, SourceLists, TenantMistakes,
};

#[derive(Clone, Default)]
pub(crate) struct Table {
    /// By the listener port that they apply to. Nearly all apply to every port, and are under `None`.
    names: BTreeMap<Option<u16>, Names>,
    /// By the port that is allotted to their Gateway.
    gateway_names: RedBlackTreeMapSync<u16, Names>,
    ports: BTreeMap<u16, Arc<Route>>,
    pub(crate) gateway_ports: Arc<GatewayPorts>,
    /// The routes that offer more than one backend.
    with_choice: RouteMap<RouteKey>,
    tenants: RedBlackTreeMapSync<Arc<str>, TenantPart>,
    /// No other tenant's routes, rejections or mistakes differ from those in the table before.
    pub(crate) rebuilt_tenants: Arc<[Arc<str>]>,
    /// The sum of its routes' digests.
    pub(crate) digest: Digest,
    pub(crate) mistakes: Mistakes,
    /// Namespaces that deny us, or that have yet to catch up after a denial. Routes of theirs that
    /// are missing from the table may well exist, so their connections are left alone.
    pub(crate) forbidden_tenants: BTreeSet<Arc<str>>,
    pub(crate) limits: Arc<Limits>,
    /// The administrator's, by tenant. They apply beside each route's own.
    pub(crate) tenant_source_lists: Arc<BTreeMap<String, SourceLists>>,
    pub(crate) suspended_tenants: Arc<BTreeSet<String>>,
    pub(crate) pins: Arc<Pins>,
    /// The clusters that find their own nodes, by their domain's key.
    pub(crate) clusters: RedBlackTreeMapSync<RouteKey, Cluster>,
    /// The descriptors that asking them takes.
    pub(crate) cluster_sockets: usize,
    /// Some node has yet to answer or fail for the first time.
    pub(crate) awaits_clusters: bool,
    /// A cluster has `/metadata`, and there is no `--metadata-listen`.
    pub(crate) lacks_metadata_listener: bool,
    /// `None` until discovery has loaded every source.
    pub(crate) built: Option<Instant>,
    /// One more than that of the table that it was built from.
    pub(crate) generation: u64,
}

struct TenantPart {
    routes: Box<[Arc<Route>]>,
    rejections: Box<[Rejection]>,
}

/// All that a table is to have of one tenant.
#[derive(Default)]
pub(crate) struct TenantSpec {
    pub(crate) routes: Vec<Arc<RouteSpec>>,
    pub(crate) clusters: Vec<Cluster>,
    pub(crate) rejections: Vec<Rejection>,
    pub(crate) mistakes: Option<Arc<TenantMistakes>>,
}

impl Table {
    /// The next table, in which these tenants have changed. No two routes may have the same key.
    pub(crate) fn with_tenants(
        &self,
        specs: BTreeMap<Arc<str>, TenantSpec>,
        shared_state: &SharedState,
        now: Instant,
    ) -> Self {
        let mut next = Self {
            built: Some(now),
            generation: self.generation + 1,
            rebuilt_tenants: specs.keys().cloned().collect(),
            ..self.clone()
        };
        // A key may go from one tenant to another, so all the removals come first.
        for (tenant, spec) in &specs {
            let kept: HashSet<_> = spec.routes.iter().map(|route| &route.key).collect();
            for key in self.routes_of(tenant).iter().map(|route| &route.spec.key) {
                if !kept.contains(key) {
                    next.remove(key);
                }
                if self.clusters.contains_key(key) {
                    next.clusters.remove_mut(key);
                }
            }
        }
        for (tenant, spec) in specs {
            next.set_tenant(tenant, spec, shared_state);
        }
        next
    }

    /// An exact name beats a wildcard; then a route for this port beats one for every port.
    /// A pinned name never matches another namespace's wildcard. With no name, this finds the
    /// port's own route. A Gateway's port has that Gateway's routes alone.
    pub(crate) fn find(&self, name: Option<&str>, port: u16) -> Option<&Arc<Route>> {
        let Some(name) = name else {
            return self.ports.get(&port);
        };
        if self.gateway_ports.covers(port) {
            let mut matches = self.gateway_matches(name, port);
            return matches.find(|route| self.pins.lets_serve(&route.spec, name));
        }
        let scopes = || [Some(port), None].into_iter().filter_map(|port| self.names.get(&port));
        scopes().find_map(|names| names.exact.get(name)).or_else(|| {
            let (_, suffix) = name.split_once('.')?;
            let mut wildcards = scopes().filter_map(|names| names.wildcards.get(suffix));
            wildcards.find(|route| self.pins.lets_serve(&route.spec, name))
        })
    }

    /// Most specific first.
    pub(crate) fn gateway_matches(
        &self,
        name: &str,
        port: u16,
    ) -> impl Iterator<Item = &Arc<Route>> {
        let both = self.gateway_ports.allotted.get(&port).zip(self.gateway_names.get(&port));
        both.into_iter().flat_map(move |(gateway, names)| gateway.matches(names, name))
    }

    /// What `find` gives for a key. If that names no port, it is asked for each port in turn. A
    /// Gateway's port may be named as its clients know it.
    pub(crate) fn find_all(&self, key: &RouteKey) -> Vec<&Arc<Route>> {
        // No route is for port 0, so it stands for the listeners that have none of their own.
        let mut ports = match key.port() {
            Some(port) => vec![port],
            None => self.names.keys().map(|port| port.unwrap_or(0)).collect(),
        };
        let of_gateways = self.gateway_ports.allotted.values();
        let asked_for = of_gateways.filter(|it| key.port().is_none_or(|port| port == it.port));
        ports.extend(asked_for.map(|it| it.target));
        let mut routes = Vec::<&Arc<Route>>::new();
        for route in ports.into_iter().filter_map(|it| self.find(key.host().map(Host::as_str), it))
        {
            if !routes.iter().any(|known| Arc::ptr_eq(route, known)) {
                routes.push(route);
            }
        }
        routes
    }

    pub(crate) fn is_suspended(&self, route: &RouteSpec) -> bool {
        self.suspended_tenants.contains(&*route.tenant)
    }

    /// Whether a new client passes the source lists.
    pub(crate) fn admits(&self, route: &RouteSpec, client: IpAddr) -> bool {
        self.lists_of(route).all(|lists| lists.admits(client))
    }

    /// Whether the source lists say that a client's established connections must go.
    pub(crate) fn forbids(&self, route: &RouteSpec, client: IpAddr) -> bool {
        self.lists_of(route).any(|lists| lists.forbids(client))
    }

    /// Every list that a client of this route must pass: its tenant's, and then its own.
    pub(crate) fn source_lists<'a>(
        &'a self,
        route: &'a RouteSpec,
    ) -> impl Iterator<Item = &'a SourceList> {
        self.lists_of(route).flat_map(SourceLists::iter)
    }

    fn lists_of<'a>(&'a self, route: &'a RouteSpec) -> impl Iterator<Item = &'a SourceLists> {
        self.tenant_source_lists.get(&*route.tenant).into_iter().chain([&route.source_lists])
    }

    /// In order of tenant.
    pub(crate) fn routes(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.tenants.values().flat_map(|part| &part.routes)
    }

    pub(crate) fn routes_of(&self, tenant: &str) -> &[Arc<Route>] {
        self.tenants.get(tenant).map_or(&[], |part| &part.routes)
    }

    pub(super) fn tenants_with_routes(&self) -> impl Iterator<Item = &str> {
        self.tenants.iter().filter(|(_, part)| !part.routes.is_empty()).map(|(name, _)| &**name)
    }

    /// Those that offer more than one backend.
    pub(crate) fn routes_with_choice(&self) -> impl Iterator<Item = &Arc<Route>> {
        self.with_choice.values()
    }

    /// Those of every listener that match this name.
    pub(crate) fn wildcards_over(&self, host: &Host) -> impl Iterator<Item = &Arc<Route>> {
        self.names.values().filter_map(|names| names.wildcards.get(host.parent()?))
    }

    /// In order of tenant.
    pub(crate) fn rejections(&self) -> impl Iterator<Item = &Rejection> {
        self.tenants.values().flat_map(|part| &part.rejections)
    }

    pub(crate) fn rejections_of(&self, tenant: &str) -> &[Rejection] {
        self.tenants.get(tenant).map_or(&[], |part| &part.rejections)
    }

    pub(crate) fn ports(&self) -> impl ExactSizeIterator<Item = u16> {
        self.ports.keys().copied()
    }

    pub(crate) fn get(&self, key: &RouteKey) -> Option<&Arc<Route>> {
        match key {
            RouteKey::Port(port) => self.ports.get(port),
            RouteKey::Name(host, port) => {
                let of_gateway = || self.gateway_names.get(port.as_ref()?);
                self.names.get(port).or_else(of_gateway)?.get(host)
            }
        }
    }

    /// The cluster that has `/metadata` under this name.
    pub(crate) fn metadata_of(&self, domain: &Host) -> Option<&Cluster> {
        let [first, last] = [None, Some(u16::MAX)].map(|port| RouteKey::Name(domain.clone(), port));
        let mut clusters = self.clusters.range(first..=last).map(|(_, cluster)| cluster);
        clusters.find(|cluster| cluster.metadata.is_some())
    }

    /// `None` unless exactly one domain has `/metadata`.
    pub(crate) fn only_metadata_domain(&self) -> Option<&Host> {
        let served = self.clusters.iter().filter(|(_, cluster)| cluster.metadata.is_some());
        let mut domains = served.filter_map(|(key, _)| key.host());
        domains.next().filter(|first| domains.all(|other| other == *first))
    }

    fn set_tenant(&mut self, tenant: Arc<str>, spec: TenantSpec, shared_state: &SharedState) {
        let TenantSpec { routes, clusters, rejections, mistakes } = spec;
        let routes: Box<[_]> =
            routes.into_iter().map(|it| self.set_route(it, shared_state)).collect();
        self.digest -= self.routes_of(&tenant).iter().map(|route| route.digest).sum();
        self.digest += routes.iter().map(|route| route.digest).sum();
        for cluster in clusters {
            self.clusters.insert_mut(cluster.route.key.clone(), cluster);
        }
        self.mistakes.set(&tenant, mistakes);
        if routes.is_empty() && rejections.is_empty() {
            self.tenants.remove_mut(&tenant);
        } else {
            self.tenants.insert_mut(tenant, TenantPart { routes, rejections: rejections.into() });
        }
    }

    /// An unchanged route stays the one that connections already have.
    fn set_route(&mut self, spec: Arc<RouteSpec>, shared_state: &SharedState) -> Arc<Route> {
        let is_unchanged = |old: &&Arc<Route>| Arc::ptr_eq(&old.spec, &spec) || old.spec == spec;
        if let Some(route) = self.get(&spec.key).filter(is_unchanged) {
            return Arc::clone(route);
        }
        let route = shared_state.route(spec);
        self.insert(Arc::clone(&route));
        route
    }

    fn insert(&mut self, route: Arc<Route>) {
        let key = route.spec.key.clone();
        if route.backends.offered().len() > 1 {
            self.with_choice.insert_mut(key.clone(), Arc::clone(&route));
        } else {
            self.with_choice.remove_mut(&key);
        }
        match key {
            RouteKey::Port(port) => {
                self.ports.insert(port, route);
            }
            RouteKey::Name(host, Some(port)) if route.spec.gateway.is_some() => {
                let mut names = self.gateway_names.get(&port).cloned().unwrap_or_default();
                names.insert(host, route);
                self.gateway_names.insert_mut(port, names);
            }
            RouteKey::Name(host, port) => self.names.entry(port).or_default().insert(host, route),
        }
    }

    fn remove(&mut self, key: &RouteKey) {
        self.with_choice.remove_mut(key);
        match key {
            RouteKey::Port(port) => {
                self.ports.remove(port);
            }
            RouteKey::Name(host, port) => {
                let of_gateway = port.and_then(|port| self.gateway_names.get_mut(&port));
                if let Some(names) = self.names.get_mut(port).or(of_gateway) {
                    names.remove(host);
                }
            }
        }
    }

    /// The next table, with these routes and no others. It is for tests and benchmarks.
    pub(crate) fn with_routes(
        &self,
        routes: impl IntoIterator<Item = Arc<RouteSpec>>,
        shared_state: &SharedState,
    ) -> Self {
        let emptied = self.tenants.keys().map(|tenant| (tenant.clone(), TenantSpec::default()));
        let mut specs: BTreeMap<_, _> = emptied.collect();
        for route in routes {
            specs.entry(route.tenant.clone()).or_default().routes.push(route);
        }
        self.with_tenants(specs, shared_state, Instant::now())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(host: &str, port: Option<u16>) -> Arc<RouteSpec> {
        let key = RouteKey::Name(host.parse().unwrap(), port);
        Arc::new(RouteSpec::new(key, "t".into(), "test".into()))
    }

    fn build(specs: &[Arc<RouteSpec>], previous: &Table) -> Table {
        previous.with_routes(specs.to_vec(), &SharedState::default())
    }

    #[test]
    fn the_most_specific_route_wins() {
        let specs = [
            spec("a.x.test", None),
            spec("a.x.test", Some(2)),
            spec("*.x.test", None),
            spec("*.x.test", Some(3)),
        ];
        let table = build(&specs, &Table::default());
        let find =
            |name, port| table.find(Some(name), port).map(|route| route.spec.key.to_string());
        assert_eq!(find("a.x.test", 1).unwrap(), "a.x.test");
        assert_eq!(find("a.x.test", 2).unwrap(), "a.x.test:2");
        assert_eq!(find("a.x.test", 3).unwrap(), "a.x.test");
        assert_eq!(find("b.x.test", 2).unwrap(), "*.x.test");
        assert_eq!(find("b.x.test", 3).unwrap(), "*.x.test:3");
        assert_eq!(find("x.test", 1), None);
        assert_eq!(find("a.b.x.test", 1), None);
    }

    #[test]
    fn a_held_route_is_reused_and_pins_no_other() {
        let old = build(&[spec("a.test", None), spec("b.test", None)], &Table::default());
        let held = Arc::clone(old.find(Some("a.test"), 1).unwrap());
        let other = Arc::downgrade(old.find(Some("b.test"), 1).unwrap());
        let new = build(&[spec("a.test", None)], &old);
        drop(old);
        assert!(Arc::ptr_eq(&held, new.find(Some("a.test"), 1).unwrap()));
        assert!(other.upgrade().is_none());
    }
}
