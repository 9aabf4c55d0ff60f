//! Logs the routes that each table adds, changes and removes, whatever their source.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::routing::{Role, Route, RouteSpec, Table};

const PERIOD: Duration = Duration::from_secs(10);

/// In a period. Each tenant has a share, so that one whose objects keep changing hides no other.
const LINES_OF_A_TENANT: usize = 20;
const LINES_IN_ALL: usize = 500;

const MAX_SHOWN_BACKENDS: usize = 8;

#[derive(Default)]
pub(super) struct ChangeLog {
    period_ends: Option<Instant>,
    lines: usize,
    lines_by_tenant: HashMap<Arc<str>, usize>,
    /// Changes that had no line, and that no summary has counted yet.
    suppressed: usize,
    next_summary: Option<Instant>,
}

impl ChangeLog {
    /// It reads only the tenants that were rebuilt. The first table is no change.
    pub(super) fn record(&mut self, previous: &Table, next: &Table, now: Instant) {
        if previous.built.is_none() {
            return;
        }
        for tenant in next.rebuilt_tenants.iter() {
            for new in next.routes_of(tenant) {
                match previous.get(&new.spec.key) {
                    None if self.admit(tenant, now) => log_whole(&new.spec, "route added"),
                    Some(old) if differs(old, new) && self.admit(tenant, now) => {
                        log_change(&old.spec, &new.spec);
                    }
                    _ => {}
                }
            }
            for old in previous.routes_of(tenant) {
                if next.get(&old.spec.key).is_none() && self.admit(tenant, now) {
                    log_whole(&old.spec, "route removed");
                }
            }
        }
    }

    /// Call it now and then even if nothing changes, so that the end of a burst is counted too.
    pub(super) fn summarise(&mut self, now: Instant) {
        if self.suppressed > 0 && self.next_summary.is_none_or(|due| due <= now) {
            self.next_summary = Some(now + PERIOD);
            let suppressed = std::mem::take(&mut self.suppressed);
            tracing::info!(suppressed, "more routes have changed than are logged");
        }
    }

    fn admit(&mut self, tenant: &Arc<str>, now: Instant) -> bool {
        if self.period_ends.is_none_or(|ends| ends <= now) {
            self.period_ends = Some(now + PERIOD);
            self.lines = 0;
            self.lines_by_tenant.clear();
        }
        let of_tenant = self.lines_by_tenant.get(tenant).copied().unwrap_or(0);
        if self.lines == LINES_IN_ALL || of_tenant == LINES_OF_A_TENANT {
            self.suppressed += 1;
            return false;
        }
        self.lines += 1;
        self.lines_by_tenant.insert(Arc::clone(tenant), of_tenant + 1);
        true
    }
}

/// A backend's health is no part of the digest, and has lines of its own.
fn differs(old: &Route, new: &Route) -> bool {
    old.digest != new.digest || old.spec.source != new.spec.source
}

fn log_whole(spec: &RouteSpec, message: &str) {
    tracing::info!(
        route = %spec.key,
        tenant = &*spec.tenant,
        source = spec.source.to_string(),
        backends = listed(backends(spec).iter()),
        "{message}"
    );
}

fn log_change(old: &RouteSpec, new: &RouteSpec) {
    let (before, after) = (backends(old), backends(new));
    let parts = [
        ("backends", before != after),
        ("tenant", old.tenant != new.tenant),
        ("cluster", old.cluster != new.cluster),
        ("source", old.source != new.source),
        ("source lists", old.source_lists != new.source_lists),
        ("proxy protocol", old.proxy_protocol != new.proxy_protocol),
    ];
    let changed: Vec<_> = parts.iter().filter(|(_, differs)| *differs).map(|it| it.0).collect();
    tracing::info!(
        route = %new.key,
        tenant = &*new.tenant,
        source = new.source.to_string(),
        changed = changed.join(", "),
        added = listed(after.difference(&before)),
        removed = listed(before.difference(&after)),
        old_tenant = (old.tenant != new.tenant).then_some(&*old.tenant),
        old_source = (old.source != new.source).then(|| old.source.to_string()),
        "route changed"
    );
}

fn backends(spec: &RouteSpec) -> BTreeSet<String> {
    let backends = spec.endpoints.iter().map(|endpoint| match endpoint.role {
        Role::Withheld => format!("{} (withheld)", endpoint.address),
        Role::Preferred | Role::Fallback => endpoint.address.to_string(),
    });
    backends.collect()
}

/// `None` if there are none.
fn listed<'a>(mut backends: impl Iterator<Item = &'a String>) -> Option<String> {
    let shown: Vec<_> = backends.by_ref().take(MAX_SHOWN_BACKENDS).map(String::as_str).collect();
    match backends.count() {
        0 => (!shown.is_empty()).then(|| shown.join(", ")),
        more => Some(format!("{} and {more} more", shown.join(", "))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_tenants_are_bounded_together_and_the_next_period_starts_afresh() {
        let (mut log, now) = (ChangeLog::default(), Instant::now());
        let admitted = (0..2000).filter(|tenant| log.admit(&tenant.to_string().into(), now));
        assert_eq!(admitted.count(), LINES_IN_ALL);
        log.summarise(now);
        assert!(!log.admit(&"late".into(), now));
        log.summarise(now);
        assert_eq!(log.suppressed, 1, "summaries are limited too");
        log.summarise(now + PERIOD);
        assert!(log.suppressed == 0 && log.admit(&"late".into(), now + PERIOD));
    }
}
