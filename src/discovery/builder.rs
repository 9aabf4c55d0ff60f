//! Builds each table from the one before. Only the tenants that have changed, and their rivals,
//! are decided again, so a change costs no more in a large table than in a small one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::clusters::{Followers, restrict_written_nodes};
use super::configured::Configured;
use super::holders::Holders;
use super::kubernetes::Store;
use super::learnt::Learnt;
use super::ownership::{self, Group, Interest, Rivals, Tenants};
use super::unclaimed_lists;
use crate::routing::{SharedState, Table, TenantSpec};

pub(super) struct Builder {
    clusters: Followers,
    holders: Arc<Mutex<Holders>>,
    rivals: Rivals,
    /// Those that have changed since the last table.
    changed: Tenants,
}

/// What routes are made of, beside what the clusters report. The store must be translated.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub(super) configured: &'a Configured,
    pub(super) store: Option<&'a Store>,
}

impl Builder {
    pub(super) fn new(clusters: Followers, holders: Arc<Mutex<Holders>>) -> Self {
        Self { clusters, holders, rivals: Rivals::default(), changed: Tenants::new() }
    }

    pub(super) fn mark_changed(&mut self, tenants: impl IntoIterator<Item = Arc<str>>) {
        self.changed.extend(tenants);
    }

    /// For a new config or address policy, which may change what any tenant gets.
    pub(super) fn mark_all_changed(&mut self, configured: &Configured) {
        self.changed.extend(self.rivals.tenants().chain(configured.tenants.keys()).cloned());
    }

    pub(super) fn inherit(&mut self, Learnt { clusters, holders }: Learnt) {
        self.clusters.inherit(&clusters);
        self.holders.lock().inherit(holders);
    }

    /// Brings the clusters and the reserved host ids up to date. Returns whether the last table
    /// is behind.
    pub(super) fn refresh(&mut self, Sources { configured, store }: Sources) -> bool {
        let policy = Arc::new(store.map_or(&configured.policy, Store::policy).clone());
        for tenant in &self.changed {
            let objects = store.into_iter().flat_map(|store| store.clusters(tenant));
            self.clusters.follow(tenant, &configured.of(tenant).clusters, objects, &policy);
        }
        self.changed.extend(self.clusters.refresh());
        let has_released = self.holders.lock().release_overdue(Instant::now());
        has_released || !self.changed.is_empty()
    }

    /// Call `refresh` first.
    pub(super) fn build(
        &mut self,
        sources: Sources,
        previous: &Table,
        shared_state: &SharedState,
    ) -> Table {
        let reloadable = &sources.configured.reloadable;
        let tenants = self.take_affected(sources);
        let mut specs = self.decide(&tenants, sources);
        for (tenant, spec) in &mut specs {
            self.clusters.serve(tenant, spec, &reloadable.own_ports);
        }

        let mut table = previous.with_tenants(specs, shared_state, Instant::now());
        self.clusters.summarise(&mut table);
        let denying = sources.store.map(Store::denying_namespaces);
        table.forbidden_tenants = denying.cloned().unwrap_or_default();
        table.gateway_ports = sources.store.map(Store::gateway_ports).unwrap_or_default();
        table.limits = reloadable.limits.clone();
        table.tenant_source_lists = reloadable.tenant_source_lists.clone();
        table.suspended_tenants = reloadable.suspended_tenants.clone();
        table.pins = reloadable.pins.clone();
        table
    }

    /// The tenants that have changed, and those that are or were their rivals.
    fn take_affected(&mut self, sources: Sources) -> Tenants {
        let mut changed = std::mem::take(&mut self.changed);
        changed.extend(self.holders.lock().take_changed());
        let mut former_rivals = Tenants::new();
        for tenant in &changed {
            former_rivals.extend(self.rivals.set(tenant, self.interests_of(tenant, sources)));
        }
        changed.extend(former_rivals);
        self.rivals.group_of(changed)
    }

    fn interests_of(
        &self,
        tenant: &str,
        Sources { configured, store }: Sources,
    ) -> Box<[Interest]> {
        let written = configured.of(tenant).routes.iter().map(|(_, spec)| spec);
        let claimed = store.into_iter().flat_map(|store| store.claims(tenant)).map(|it| &it.spec);
        let routes = written.chain(claimed).chain(self.clusters.routes_of(tenant));

        let holders = self.holders.lock();
        let unclaimed = store.into_iter().flat_map(|store| store.unclaimed_lists(tenant));
        let names = unclaimed.map(|(host, _)| host).chain(holders.ids_of(tenant));
        self.rivals.interests(routes.map(Arc::as_ref), names, &configured.reloadable.pins)
    }

    /// What each of these tenants gets. No other tenant may be a rival of theirs.
    fn decide(&self, tenants: &Tenants, sources: Sources) -> BTreeMap<Arc<str>, TenantSpec> {
        let Sources { configured: Configured { reloadable, policy, .. }, store } = sources;
        let of_clusters = self.clusters.routes(tenants);
        let written = tenants.iter().flat_map(|tenant| &sources.configured.of(tenant).routes);
        let mut written: Vec<_> = written.collect();
        written.sort_by_key(|(place, _)| *place);
        let written = written.into_iter().map(|(_, spec)| spec.clone());
        let namespaces = || store.into_iter().flat_map(|it| tenants.iter().map(move |t| (it, t)));
        let claims = namespaces().flat_map(|(store, tenant)| store.claims(tenant));
        let group = Group {
            tenants,
            statics: written.chain(of_clusters.statics).collect(),
            claims: claims.chain(&of_clusters.claims).collect(),
        };

        let mut rejections = Vec::new();
        let mut routes =
            ownership::assign(group, reloadable, policy, &mut self.holders.lock(), &mut rejections);
        restrict_written_nodes(&mut routes);
        rejections.extend(reloadable.pins.overridden_wildcards(&routes));
        let unclaimed =
            namespaces().map(|(store, tenant)| (&**tenant, store.unclaimed_lists(tenant)));
        unclaimed_lists::apply(&mut routes, unclaimed, &reloadable.pins);

        let mut specs: BTreeMap<_, _> =
            tenants.iter().map(|tenant| (tenant.clone(), sources.faults_of(tenant))).collect();
        for route in routes {
            specs.entry(route.tenant.clone()).or_default().routes.push(route);
        }
        for rejection in rejections {
            specs.entry(rejection.tenant.clone()).or_default().rejections.push(rejection);
        }
        specs
    }
}

impl Sources<'_> {
    /// What is wrong with a tenant's config and objects, whatever its rivals ask for.
    fn faults_of(self, tenant: &str) -> TenantSpec {
        let of_objects = self.store.into_iter().flat_map(|store| store.rejections(tenant));
        let rejections = self.configured.of(tenant).rejections.iter().chain(of_objects);
        TenantSpec {
            rejections: rejections.cloned().collect(),
            mistakes: self.store.and_then(|store| store.mistakes(tenant)),
            ..TenantSpec::default()
        }
    }
}
