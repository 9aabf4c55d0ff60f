//! The host of an Ingress that is not served may still lead to its namespace, by a wildcard or as a
//! node that a cluster reported. This puts the Ingress's lists on that route. It is pure.
//!
//! It runs once every name has its owner, so such an Ingress takes a name from nobody.

use std::sync::Arc;

use foldhash::HashMap;

use crate::routing::{Host, Pins, RouteKey, RouteSpec, SourceLists};

/// It bounds the routes and endpoints that are copied from one namespace's wildcards.
const MAX_COPIED: usize = 10_000;

pub(super) fn apply<'a>(
    specs: &mut Vec<Arc<RouteSpec>>,
    unclaimed: impl Iterator<Item = (&'a str, &'a [(Host, SourceLists)])>,
    pins: &Pins,
) {
    let mut unclaimed = unclaimed.filter(|(_, hosts)| !hosts.is_empty()).peekable();
    if unclaimed.peek().is_none() {
        return;
    }
    let mut routes = Routes::new(specs);
    for (tenant, hosts) in unclaimed {
        let mut room = MAX_COPIED;
        for (host, lists) in hosts {
            for index in routes.serving(tenant, host, pins, &mut room) {
                let spec = Arc::make_mut(&mut routes.specs[index]);
                spec.source_lists.add_within_limit(lists.iter().cloned());
            }
        }
    }
}

struct Routes<'a> {
    specs: &'a mut Vec<Arc<RouteSpec>>,
    /// Where each host's routes are in `specs`.
    indexes: HashMap<Host, Vec<usize>>,
}

impl<'a> Routes<'a> {
    fn new(specs: &'a mut Vec<Arc<RouteSpec>>) -> Self {
        let mut indexes = HashMap::<_, Vec<_>>::default();
        for (index, spec) in specs.iter().enumerate() {
            if let Some(host) = spec.key.host().filter(|_| spec.gateway.is_none()) {
                indexes.entry(host.clone()).or_default().push(index);
            }
        }
        Self { specs, indexes }
    }

    /// The tenant's routes that a client of this host may get.
    fn serving(&mut self, tenant: &str, host: &Host, pins: &Pins, room: &mut usize) -> Vec<usize> {
        let is_tenants =
            |spec: &RouteSpec| &*spec.tenant == tenant && spec.source.object().is_some();
        let mut found = self.of(Some(host));
        if found.iter().any(|&index| is_tenants(&self.specs[index])) {
            found.extend(self.of(host.leading_host_id().as_ref()));
        }
        let ports: Vec<_> =
            self.of(Some(host)).iter().map(|&it| self.specs[it].key.port()).collect();
        if !ports.contains(&None) {
            let wildcard = host.parent().and_then(|parent| format!("*.{parent}").parse().ok());
            let mut wildcards = self.of(wildcard.as_ref());
            wildcards.retain(|&index| {
                let spec = &self.specs[index];
                !ports.contains(&spec.key.port()) && pins.lets_serve(spec, host.as_str())
            });
            if wildcards.iter().any(|&index| is_tenants(&self.specs[index])) {
                found.extend(self.copy(wildcards, host, room));
            }
        }
        found.retain(|&index| is_tenants(&self.specs[index]));
        found
    }

    /// Gives the host routes of its own, so that the wildcard's other names stay open. With no room
    /// left, it returns the wildcards themselves.
    fn copy(&mut self, wildcards: Vec<usize>, host: &Host, room: &mut usize) -> Vec<usize> {
        let size = wildcards.iter().map(|&index| 1 + self.specs[index].endpoints.len()).sum();
        let Some(left) = room.checked_sub(size) else {
            return wildcards;
        };
        *room = left;
        let first = self.specs.len();
        for index in wildcards {
            let wildcard = RouteSpec::clone(&self.specs[index]);
            let key = RouteKey::Name(host.clone(), wildcard.key.port());
            self.indexes.entry(host.clone()).or_default().push(self.specs.len());
            self.specs.push(Arc::new(RouteSpec { key, ..wildcard }));
        }
        (first..self.specs.len()).collect()
    }

    fn of(&self, host: Option<&Host>) -> Vec<usize> {
        host.and_then(|host| self.indexes.get(host)).cloned().unwrap_or_default()
    }
}
