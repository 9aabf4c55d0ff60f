//! Publishes a new table whenever the config, the Kubernetes store or a cluster has changed.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::{Notify, mpsc, watch};

use super::address_policy::AddressPolicy;
use super::builder::{Builder, Sources};
use super::change_log::ChangeLog;
use super::clusters::Followers;
use super::configured::Configured;
use super::dns::{BackendNames, Resolver};
use super::kubernetes::{MassRemoval, SharedStore, Translated};
use super::learnt::{Inherited, LearntState};
use super::{Discovery, Role};
use crate::config::{ReloadableConfig, StartupConfig};
use crate::routing::{Rejection, Table, TenantLimits};

/// How soon a new address of this machine's own is noticed.
const INTERFACE_REFRESH: Duration = Duration::from_secs(30);

/// The longest pause between two tables, so that a change is still served within a second.
const MAX_PAUSE: Duration = Duration::from_millis(250);

/// Keeps one object from flooding the log. It is for each tenant, so that none hides another's.
const MAX_LOGGED_REJECTIONS: usize = 20;

/// For all tenants together. `messina routes` lists every rejection.
const MAX_LOGGED_IN_ALL: usize = 1000;

pub(super) struct Publisher {
    discovery: Discovery,
    startup: StartupConfig,
    reloadable: watch::Receiver<Arc<ReloadableConfig>>,
    /// Signalled by the resolver, the clusters and the Kubernetes watches.
    changed: Arc<Notify>,
    resolver: Resolver,
    store: Option<SharedStore>,
    builder: Builder,
    change_log: ChangeLog,
    inherited: mpsc::Receiver<Inherited>,
    interfaces: BTreeSet<IpAddr>,
    /// Something has changed that the published table does not yet show.
    is_stale: bool,
}

impl Publisher {
    pub(super) fn new(
        discovery: Discovery,
        startup: StartupConfig,
        reloadable: watch::Receiver<Arc<ReloadableConfig>>,
        store: Option<SharedStore>,
        changed: Arc<Notify>,
    ) -> Result<(Self, LearntState)> {
        let (sender, inherited) = mpsc::channel(1);
        let learnt = LearntState {
            table: discovery.table.clone(),
            holders: Arc::default(),
            inherited: sender,
        };
        let clusters = Followers::new(&startup, discovery.role == Role::Proxy, changed.clone());
        let publisher = Self {
            builder: Builder::new(clusters, learnt.holders.clone()),
            change_log: ChangeLog::default(),
            discovery,
            startup,
            reloadable,
            resolver: Resolver::new(changed.clone()),
            changed,
            store,
            inherited,
            interfaces: interfaces().context("can't list this machine's addresses")?,
            is_stale: true,
        };
        Ok((publisher, learnt))
    }

    pub(super) fn backend_names(&self) -> BackendNames {
        self.resolver.backend_names()
    }

    pub(super) async fn run(mut self) {
        let mut configured = self.reload().await;
        let mut refresh = tokio::time::interval(INTERFACE_REFRESH);
        loop {
            let started = Instant::now();
            let has_new_answers = self.resolver.take_changed();
            if has_new_answers {
                configured = self.reconfigure(configured.reloadable);
            }
            self.publish(&configured);

            // Pause for as long as the work took. Changes that come meanwhile go out together, so
            // a burst of them leaves time for the thread's other tasks.
            tokio::time::sleep(started.elapsed().min(MAX_PAUSE)).await;
            tokio::select! {
                () = self.changed.notified() => {}
                Ok(()) = self.reloadable.changed() => configured = self.reload().await,
                Some((learnt, published)) = self.inherited.recv() => {
                    self.builder.inherit(learnt);
                    self.is_stale = true;
                    self.publish(&configured);
                    let _ = published.send(());
                }
                _ = refresh.tick() => if let Ok(found) = interfaces() && found != self.interfaces {
                    self.interfaces = found;
                    configured = self.reconfigure(configured.reloadable);
                }
            }
        }
    }

    async fn reload(&mut self) -> Configured {
        let reloadable = self.reloadable.borrow_and_update().clone();
        let seeds = reloadable.clusters.iter().map(|cluster| &cluster.route);
        self.resolver.follow(reloadable.routes.iter().chain(seeds).collect()).await;
        self.resolver.take_changed();
        self.reconfigure(reloadable)
    }

    fn reconfigure(&mut self, reloadable: Arc<ReloadableConfig>) -> Configured {
        self.is_stale = true;
        let policy = AddressPolicy::new(&self.startup, &reloadable, self.interfaces.clone());
        self.discovery.shared_state.apply_limits(&reloadable.limits);
        let configured = Configured::new(reloadable, policy, |route| self.resolver.resolve(route));
        self.builder.mark_all_changed(&configured);
        configured
    }

    /// Publishes nothing until every Kubernetes watch has made its first list.
    fn publish(&mut self, configured: &Configured) {
        let Discovery { table, shared_state, metrics, .. } = &self.discovery;
        let mut store = self.store.as_ref().map(|store| store.lock());
        if let Some(store) = &mut store {
            if !store.is_listed() {
                return;
            }
            let Translated {
                namespaces,
                has_new_policy,
                has_new_denials,
                has_new_ports,
                mass_removal,
            } = store.translate(&configured.policy);
            self.builder.mark_changed(namespaces);
            if has_new_policy {
                self.builder.mark_all_changed(configured);
            }
            self.is_stale |= has_new_denials || has_new_ports;
            if table.load().built.is_none() && store.awaits_secrets() {
                return;
            }
            if let Some(MassRemoval { lost, of }) = mass_removal {
                metrics.mass_removals.add(1);
                tracing::warn!(
                    lost,
                    of,
                    "most routes have gone while the API server was out of reach or denied us; \
                     their connections will be drained --removal-grace after we can read it again"
                );
            }
        }

        // Other threads read these two apart. So doubt begins before the table that it concerns,
        // and ends only once the table shows what was missed.
        let is_in_doubt = store.as_ref().is_some_and(|store| store.is_in_doubt());
        table.set_in_doubt(is_in_doubt || table.is_in_doubt());
        let sources = Sources { configured, store: store.as_deref() };
        self.is_stale |= self.builder.refresh(sources);
        if std::mem::take(&mut self.is_stale) {
            let previous = table.load();
            let next = self.builder.build(sources, &previous, shared_state);
            if previous.built.is_none() {
                tracing::info!(routes = next.routes().count(), "routes loaded");
            }
            table.publish(next);
            self.resolver.mark_published();
            // These lines come last, so that whoever reads one finds the change in force.
            let next = table.load();
            log_changes(&previous, &next);
            self.change_log.record(&previous, &next, Instant::now());
        }
        table.set_in_doubt(is_in_doubt);
        self.change_log.summarise(Instant::now());
    }
}

fn log_changes(previous: &Table, next: &Table) {
    if previous.tenant_source_lists != next.tenant_source_lists {
        log_unused_source_lists(next);
    }
    let has_new_config = !Arc::ptr_eq(&previous.limits, &next.limits);
    if has_new_config && previous.limits.tenants != next.limits.tenants {
        log_unused_limits(next);
    }
    log_suspensions(previous, next);
    let rebuilt = || next.rebuilt_tenants.iter();
    let known = rebuilt().flat_map(|tenant| previous.rejections_of(tenant));
    let known: HashSet<_> = known.map(|it| (&it.tenant, &it.source, &it.kind)).collect();
    let new = rebuilt().flat_map(|tenant| next.rejections_of(tenant));
    let new = new.filter(|it| !known.contains(&(&it.tenant, &it.source, &it.kind)));
    for Rejection { source, kind, .. } in fair_sample(new) {
        tracing::warn!(
            source = source.to_string(),
            reason = kind.label(),
            detail = kind.to_string(),
            "not served as written"
        );
    }
}

/// Every tenant's first rejection comes before any tenant's second.
fn fair_sample<'a>(
    rejections: impl Iterator<Item = &'a Rejection>,
) -> impl Iterator<Item = &'a Rejection> {
    let mut counts = HashMap::<&str, usize>::new();
    let mut ranked = Vec::new();
    for rejection in rejections {
        let count = counts.entry(&rejection.tenant).or_default();
        *count += 1;
        if *count <= MAX_LOGGED_REJECTIONS {
            ranked.push((*count, rejection));
        }
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().take(MAX_LOGGED_IN_ALL).map(|(_, rejection)| rejection)
}

/// Suspending a misspelt tenant leaves the real one served.
fn log_suspensions(previous: &Table, next: &Table) {
    if previous.suspended_tenants == next.suspended_tenants {
        return;
    }
    for tenant in next.suspended_tenants.difference(&previous.suspended_tenants) {
        if next.routes_of(tenant).is_empty() {
            tracing::warn!(tenant, "tenant suspended, but it has no route");
        } else {
            tracing::info!(tenant, "tenant suspended");
        }
    }
    for tenant in previous.suspended_tenants.difference(&next.suspended_tenants) {
        tracing::info!(tenant, "tenant no longer suspended");
    }
}

/// A limit under a misspelt tenant leaves the real one with the default.
fn log_unused_limits(table: &Table) {
    let has_limits = |name: &str| table.limits.tenants[name] != TenantLimits::default();
    let unused = table.unused_tenants().filter(|unused| has_limits(unused.name));
    for unused in unused.take(MAX_LOGGED_REJECTIONS) {
        let tenant = format!("{:.300}", unused.name);
        tracing::warn!(tenant, nearest = unused.nearest, "a tenant has limits, and no route yet");
    }
}

/// A list under a misspelt tenant leaves the real one open.
fn log_unused_source_lists(table: &Table) {
    let unused = table.tenant_source_lists.keys().filter(|name| table.routes_of(name).is_empty());
    for tenant in unused.take(MAX_LOGGED_REJECTIONS) {
        tracing::warn!(tenant, "a tenant has a source list, and no route yet");
    }
}

pub(super) fn interfaces() -> std::io::Result<BTreeSet<IpAddr>> {
    Ok(if_addrs::get_if_addrs()?.iter().map(if_addrs::Interface::ip).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::RejectionKind;

    #[test]
    fn many_rejections_of_other_tenants_do_not_hide_the_last_tenants() {
        let of = |tenant: usize| Rejection {
            tenant: tenant.to_string().into(),
            source: "test".into(),
            kind: RejectionKind::DefaultBackend,
            keys: [].into(),
            precedence: None,
        };
        let all: Vec<_> = (0..100).flat_map(|tenant| [tenant; 50]).chain([100]).map(of).collect();
        let logged: Vec<_> = fair_sample(all.iter()).collect();
        assert!(logged.len() == MAX_LOGGED_IN_ALL && logged.contains(&&of(100)));
        assert_eq!(fair_sample(all[..50].iter()).count(), MAX_LOGGED_REJECTIONS);
    }
}
