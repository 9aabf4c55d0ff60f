//! The counters of tenants, routes and backends, which carry over from one table to the next.

use std::collections::HashMap;
use std::hash::Hash;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::limits::RateLimiter;
use super::shares::Shares;
use super::{Backend, Bandwidth, Digest, Endpoint, Limits, Retired, Route, RouteKey, RouteSpec};
use crate::telemetry::figures::{Figures, NewFigures, Subject, SubjectKind};
use crate::telemetry::logging::Throttle;
use crate::telemetry::stats::{HealthStats, Stats};

type TenantName = Arc<str>;
type PodUid = Option<Arc<str>>;

/// Freeing a route with more endpoints than this would hold up a worker.
const LARGE_ROUTE: usize = 256;

/// An entry is dropped with the last route or connection that uses it.
#[derive(Default)]
pub(crate) struct SharedState {
    tenants: WeakMap<TenantName, Tenant>,
    backends: WeakMap<(TenantName, SocketAddr, PodUid), Backend>,
    routes: Option<WeakMap<(TenantName, RouteKey), Stats>>,
    /// By address alone, since that is the label, and two pods may have it in turn.
    backend_stats: Option<WeakMap<(TenantName, SocketAddr), HealthStats>>,
    large_routes: Retired<Route>,
    /// Absent where nothing takes them, as in the controller.
    new_figures: Option<Arc<NewFigures>>,
    limits: Mutex<Limits>,
}

impl SharedState {
    pub(crate) fn new(route_metrics: bool, new_figures: Arc<NewFigures>) -> Self {
        Self {
            new_figures: Some(new_figures),
            routes: route_metrics.then(WeakMap::default),
            backend_stats: route_metrics.then(WeakMap::default),
            ..Self::default()
        }
    }

    pub(crate) fn route(&self, spec: Arc<RouteSpec>) -> Arc<Route> {
        let name = &spec.tenant;
        let tenant = self.tenants.get_or_create(name.clone(), || {
            Arc::new(Tenant {
                name: name.clone(),
                stats: self.figures(SubjectKind::Tenant, name, ""),
                rate_limiter: RateLimiter::default(),
                bandwidth: Bandwidth::new(self.limits.lock().tenant_bandwidth(name)),
                health_log: Throttle::default(),
            })
        });
        let stats = self.routes.as_ref().map(|routes| {
            let create = || self.figures(SubjectKind::Route, name, &spec.key);
            routes.get_or_create((name.clone(), spec.key.clone()), create)
        });
        let backends = spec.endpoints.iter().map(|it| (it.role, self.backend(name, it))).collect();
        let digest = Digest::of_route(&spec);
        let shares = Shares::new(&spec.shares, &backends);
        let route = Arc::new(Route { backends, shares, tenant, stats, spec, digest });
        if route.spec.endpoints.len() > LARGE_ROUTE {
            self.large_routes.keep(Arc::clone(&route));
        }
        route
    }

    /// Relays read their bandwidth from their tenant, since they keep no table.
    pub(crate) fn apply_limits(&self, limits: &Limits) {
        if *self.limits.lock() == *limits {
            return;
        }
        *self.limits.lock() = limits.clone();
        for tenant in self.tenants() {
            tenant.bandwidth.set_limit(limits.tenant_bandwidth(&tenant.name));
        }
    }

    /// Frees the large routes that no table or connection has any more.
    pub(crate) fn drop_unused(&self) {
        self.large_routes.drop_unused();
    }

    /// In order of name.
    pub(crate) fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.tenants.entries().into_iter().map(|(_, tenant)| tenant).collect()
    }

    pub(crate) fn route_stats(&self) -> Vec<((TenantName, RouteKey), Arc<Stats>)> {
        self.routes.as_ref().map(WeakMap::entries).unwrap_or_default()
    }

    pub(crate) fn has_route_metrics(&self) -> bool {
        self.routes.is_some()
    }

    fn backend(&self, tenant: &TenantName, endpoint: &Endpoint) -> Arc<Backend> {
        let Endpoint { address, pod, zone, .. } = endpoint;
        let backend = self.backends.get_or_create((tenant.clone(), *address, pod.clone()), || {
            let stats = self.backend_stats.as_ref().map(|all| {
                let create = || self.figures(SubjectKind::Backend, tenant, address);
                all.get_or_create((tenant.clone(), *address), create)
            });
            Arc::new(Backend::new(*address, pod.clone(), stats))
        });
        // Several routes may lead to the backend, and only some of them name its zone.
        if zone.is_some() {
            backend.zone.set(*zone);
        }
        backend
    }

    fn figures<F: Figures + Default + 'static>(
        &self,
        kind: SubjectKind,
        tenant: &TenantName,
        name: impl ToString,
    ) -> Arc<F> {
        let figures = Arc::new(F::default());
        if let Some(new_figures) = &self.new_figures {
            new_figures.push(Subject::new(kind, tenant, name), figures.clone());
        }
        figures
    }
}

#[derive(Debug)]
pub(crate) struct Tenant {
    pub(crate) name: TenantName,
    pub(crate) stats: Arc<Stats>,
    pub(crate) rate_limiter: RateLimiter,
    pub(crate) bandwidth: Bandwidth,
    /// Each tenant has its own, so that one with many sick backends hides no other.
    pub(super) health_log: Throttle,
}

/// A map that finds values for as long as something else keeps them alive.
struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K: Hash + Ord + Clone, V> WeakMap<K, V> {
    fn get_or_create(&self, key: K, create: impl FnOnce() -> Arc<V>) -> Arc<V> {
        let mut entries = self.0.lock();
        if let Some(value) = entries.get(&key).and_then(Weak::upgrade) {
            return value;
        }
        // Dead entries are removed only when the map would grow, which keeps insertion O(1) on
        // average.
        if entries.len() == entries.capacity() {
            entries.retain(|_, value| value.strong_count() > 0);
            let headroom = entries.len() / 4;
            entries.reserve(headroom);
        }
        let value = create();
        entries.insert(key, Arc::downgrade(&value));
        value
    }

    fn entries(&self) -> Vec<(K, Arc<V>)> {
        let upgrade = |(key, value): (&K, &Weak<V>)| Some((key.clone(), value.upgrade()?));
        let mut entries: Vec<_> = self.0.lock().iter().filter_map(upgrade).collect();
        entries.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        entries
    }
}

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_are_shared_while_alive_and_do_not_pile_up() {
        let map = WeakMap::default();
        let kept = map.get_or_create(0, || Arc::new("first"));
        for key in 1..10_000 {
            map.get_or_create(key, || Arc::new("passing"));
        }
        assert!(Arc::ptr_eq(&kept, &map.get_or_create(0, || Arc::new("second"))));
        assert!(map.0.lock().len() < 10);
    }
}
