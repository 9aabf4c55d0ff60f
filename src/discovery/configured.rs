//! The part of a table that follows from the config alone.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::address_policy::AddressPolicy;
use super::clusters::StaticCluster;
use crate::config::{ReloadableConfig, StaticRoute};
use crate::routing::{Rejection, RouteSpec};

pub(super) struct Configured {
    pub(super) reloadable: Arc<ReloadableConfig>,
    pub(super) policy: AddressPolicy,
    pub(super) tenants: BTreeMap<Arc<str>, ConfiguredTenant>,
}

#[derive(Default)]
pub(super) struct ConfiguredTenant {
    /// Each with its place in the config, by which rivals are settled.
    pub(super) routes: Vec<(usize, Arc<RouteSpec>)>,
    pub(super) clusters: Vec<StaticCluster>,
    pub(super) rejections: Vec<Rejection>,
}

impl Configured {
    /// `resolve` turns the names of a route's backends into addresses.
    pub(super) fn new(
        reloadable: Arc<ReloadableConfig>,
        policy: AddressPolicy,
        resolve: impl Fn(&StaticRoute) -> RouteSpec,
    ) -> Self {
        let mut tenants = BTreeMap::<_, ConfiguredTenant>::new();
        for (place, mut route) in reloadable.routes.iter().map(&resolve).enumerate() {
            let tenant = tenants.entry(route.tenant.clone()).or_default();
            tenant.rejections.extend(policy.remove_loops(&mut route));
            tenant.routes.push((place, Arc::new(route)));
        }
        for cluster in &reloadable.clusters {
            let mut seeds = resolve(&cluster.route);
            let tenant = tenants.entry(seeds.tenant.clone()).or_default();
            tenant.rejections.extend(policy.remove_loops(&mut seeds));
            tenant.clusters.push(StaticCluster {
                route: seeds,
                written_seeds: cluster.route.backends.iter().map(ToString::to_string).collect(),
                files: cluster.files.clone(),
            });
        }
        tenants.values_mut().for_each(|tenant| tenant.routes.shrink_to_fit());
        // Collecting fills the tree's nodes, which insertions leave half empty.
        Self { reloadable, policy, tenants: tenants.into_iter().collect() }
    }

    pub(super) fn of(&self, tenant: &str) -> &ConfiguredTenant {
        static NOTHING: ConfiguredTenant =
            ConfiguredTenant { routes: Vec::new(), clusters: Vec::new(), rejections: Vec::new() };
        self.tenants.get(tenant).unwrap_or(&NOTHING)
    }
}
