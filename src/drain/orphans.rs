//! Orphans are connections whose route or backend has left the table, whose client a source list
//! now forbids, or whose tenant is suspended. Each is drained after a grace period, in which that
//! may be undone.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::report::{Cause, Phase, Progress};
use crate::proxy::{CloseReason, ConnectionId};
use crate::routing::{Route, RouteKey, Table};

/// Whether a connection's name no longer leads to its backend, even as a withheld one.
/// `current_route` is the route that the name would get now.
pub(super) fn is_orphan(
    own_route: &Arc<Route>,
    backend: SocketAddr,
    current_route: Option<&Arc<Route>>,
) -> bool {
    let Some(current_route) = current_route else {
        return true;
    };
    if Arc::ptr_eq(current_route, own_route) {
        return false;
    }
    // A backend name that has not resolved yet may turn out to be this backend's.
    current_route.spec.unresolved.is_empty() && current_route.backend_at(backend).is_none()
}

/// Whether a source list now forbids a connection's client. `serving_route` is the route that still
/// leads its name to its backend. With none, only its tenant's lists are left to apply.
pub(super) fn is_denied(
    table: &Table,
    own_route: &Route,
    serving_route: Option<&Arc<Route>>,
    client: IpAddr,
) -> bool {
    match serving_route {
        Some(route) => table.forbids(&route.spec, client),
        None => (table.tenant_source_lists.get(&*own_route.spec.tenant))
            .is_some_and(|lists| lists.forbids(client)),
    }
}

/// Whether going from one table to the next could make an orphan of any connection, or give it to
/// another tenant. It takes no look at the connections, so that a busy cluster's many harmless
/// changes cost no scan.
pub(super) fn may_make_orphans(old: &Table, new: &Table) -> bool {
    // A connection may have been made under a table that we never saw.
    if new.generation > old.generation + 1 {
        return true;
    }
    // A namespace that can be read again may have lost routes while it could not. One that can no
    // longer be read needs a scan too, to stop its graces.
    if old.forbidden_tenants != new.forbidden_tenants {
        return true;
    }
    if old.suspended_tenants != new.suspended_tenants {
        return true;
    }
    // A new pin takes a name from a wildcard.
    if old.tenant_source_lists != new.tenant_source_lists || old.pins != new.pins {
        return true;
    }
    // A new listener takes a name from a less specific one.
    if old.gateway_ports != new.gateway_ports {
        return true;
    }
    let may_drop_clients = |before: &Route, after: &Route| {
        !before.has_same_owner(after)
            || loses_a_backend(before, after)
            || gains_a_source_list(before, after, new)
    };
    let may_be_dropped = |route: &Arc<Route>| {
        new.get(&route.spec.key).is_none_or(|current| may_drop_clients(route, current))
    };
    // A new route takes clients from a wildcard, or from a route that is for every port.
    let may_take_clients = |route: &Arc<Route>| {
        let Some(host) = route.spec.key.host().filter(|_| old.get(&route.spec.key).is_none())
        else {
            return false;
        };
        if let Some(port) = &route.spec.gateway {
            let mut shadowed = old.gateway_matches(host.as_str(), port.target);
            return shadowed.any(|shadowed| may_drop_clients(shadowed, route));
        }
        let for_every_port = old.get(&RouteKey::Name(host.clone(), None));
        let mut shadowed = old.wildcards_over(host).chain(for_every_port);
        shadowed.any(|shadowed| may_drop_clients(shadowed, route))
    };
    new.rebuilt_tenants.iter().any(|tenant| {
        old.mistakes.of(tenant) != new.mistakes.of(tenant)
            || old.routes_of(tenant).iter().any(may_be_dropped)
            || new.routes_of(tenant).iter().any(may_take_clients)
    })
}

fn gains_a_source_list(old: &Route, new: &Route, table: &Table) -> bool {
    let is_new = |list| table.source_lists(&old.spec).all(|known| known != list);
    !std::ptr::eq(old, new) && table.source_lists(&new.spec).any(is_new)
}

fn loses_a_backend(old: &Route, new: &Route) -> bool {
    if std::ptr::eq(old, new) || !new.spec.unresolved.is_empty() {
        return false;
    }
    let kept: HashSet<_> = new.spec.endpoints.iter().map(|endpoint| endpoint.address).collect();
    // While a name was unresolved, connections to any address at all were kept.
    !old.spec.unresolved.is_empty()
        || old.spec.endpoints.iter().any(|endpoint| !kept.contains(&endpoint.address))
}

/// A suspension is no slip that a grace would let someone undo.
pub(super) fn grace(reason: CloseReason, removal_grace: Duration) -> Duration {
    if reason == CloseReason::Suspended { Duration::ZERO } else { removal_grace }
}

pub(super) struct Orphans {
    removal_grace: Duration,
    by_id: HashMap<ConnectionId, Orphan>,
    is_in_doubt: bool,
}

pub(super) struct Orphan {
    pub(super) tenant: Arc<str>,
    pub(super) reason: CloseReason,
    /// `None` while doubt keeps the grace from running.
    pub(super) grace_end: Option<Instant>,
}

impl Orphans {
    pub(super) fn new(removal_grace: Duration) -> Self {
        Self { removal_grace, by_id: HashMap::new(), is_in_doubt: false }
    }

    /// Takes all the connections that are orphans now. A new one's grace starts, and any other
    /// connection is forgotten. A grace that a doubt has stopped starts again from the beginning.
    pub(super) fn update(
        &mut self,
        orphans: impl Iterator<Item = (ConnectionId, Arc<str>, CloseReason)>,
        is_in_doubt: bool,
        now: Instant,
    ) {
        self.is_in_doubt = is_in_doubt;
        let with_grace_end = |(id, tenant, reason)| {
            (id, Orphan { tenant, reason, grace_end: self.next_grace_end(id, reason, now) })
        };
        self.by_id = orphans.map(with_grace_end).collect();
    }

    fn next_grace_end(
        &self,
        id: ConnectionId,
        reason: CloseReason,
        now: Instant,
    ) -> Option<Instant> {
        use CloseReason::{BackendRemoved, RouteRemoved, Suspended};
        // Discovery may be wrong about what is missing. Someone wrote a list or a suspension.
        if self.is_in_doubt && matches!(reason, RouteRemoved | BackendRemoved) {
            return None;
        }
        let if_new = now + grace(reason, self.removal_grace);
        // Once a suspension is lifted, any other reason gets its whole grace.
        let known = self.get(id).filter(|known| known.reason != Suspended || reason == Suspended);
        Some(known.and_then(|known| known.grace_end).map_or(if_new, |end| end.min(if_new)))
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<&Orphan> {
        self.by_id.get(&id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ConnectionId, &Orphan)> {
        self.by_id.iter().map(|(id, orphan)| (*id, orphan))
    }

    /// `None` if the connection is not an orphan, or its grace is not running.
    pub(super) fn grace_end(&self, id: ConnectionId) -> Option<Instant> {
        self.get(id)?.grace_end
    }

    pub(super) fn is_paused(&self, id: ConnectionId) -> bool {
        self.get(id).is_some_and(|orphan| orphan.grace_end.is_none())
    }

    /// The orphans of each reason are reported as one drain, with the times of the first.
    pub(super) fn progress(&self, window: Duration, now: Instant) -> Vec<Progress> {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for orphan in self.by_id.values() {
            by_reason.entry(orphan.reason).or_default().push(orphan.grace_end);
        }
        let describe = |(reason, grace_ends): (CloseReason, Vec<Option<Instant>>)| {
            let (phase, phase_ends) = match grace_ends.iter().flatten().min() {
                None => (Phase::Waiting, now + self.removal_grace),
                Some(&opens) if now < opens => (Phase::Waiting, opens),
                Some(&opens) => (Phase::Closing, opens + window),
            };
            Progress {
                cause: Cause::RouteRemoved,
                reason: reason.label().into(),
                tenant: None,
                client: None,
                phase,
                remaining: grace_ends.len(),
                seconds_left: phase_ends.saturating_duration_since(now).as_secs_f64(),
            }
        };
        by_reason.into_iter().map(describe).collect()
    }

    pub(super) fn count(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::btree_map;
    use proptest::prelude::*;
    use proptest::sample::{select, subsequence};

    use super::*;
    use crate::config::Config;
    use crate::routing::{Endpoint, Role, RouteSpec, SharedState, Source};
    use crate::testing::seeded;

    fn address(port: u16) -> SocketAddr {
        SocketAddr::from(([192, 0, 2, 1], port))
    }

    fn name(host: &str, port: Option<u16>) -> RouteKey {
        RouteKey::Name(host.parse().unwrap(), port)
    }

    /// A backend is a port, and 0 is a name that has not resolved.
    fn spec(key: RouteKey, backends: &[u16], role: Role) -> Arc<RouteSpec> {
        let mut spec = RouteSpec::new(key, "shop".into(), Source::Local("test".into()));
        for &port in backends {
            if port == 0 {
                spec.unresolved.push("db.test:9042".into());
            } else {
                spec.endpoints.push(Endpoint { role, ..address(port).into() });
            }
        }
        Arc::new(spec)
    }

    fn table(routes: impl IntoIterator<Item = (RouteKey, Vec<u16>)>, previous: &Table) -> Table {
        let specs = routes.into_iter().map(|(key, backends)| spec(key, &backends, Role::Preferred));
        previous.with_routes(specs, &SharedState::default())
    }

    #[test]
    fn a_connection_is_an_orphan_once_its_name_cannot_lead_to_its_backend() {
        let route = |backends: &[u16], role| {
            SharedState::default().route(spec(RouteKey::Port(9042), backends, role))
        };
        let own = route(&[1], Role::Preferred);
        let is_orphan_under = |current| is_orphan(&own, address(1), Some(&current));

        assert!(is_orphan(&own, address(1), None));
        assert!(is_orphan_under(route(&[2], Role::Preferred)));
        assert!(!is_orphan_under(Arc::clone(&own)));
        assert!(!is_orphan_under(route(&[1], Role::Withheld)));
        assert!(!is_orphan_under(route(&[2, 0], Role::Preferred)));
    }

    #[test]
    fn a_table_that_only_adds_routes_and_backends_makes_no_orphans() {
        let old = [(name("a.test", None), vec![1]), (name("*.x.test", None), vec![1])];
        let old = table(old, &Table::default());
        let new = [
            (name("a.test", None), vec![1, 2]),
            (name("*.x.test", None), vec![1]),
            (name("same.x.test", None), vec![1]),
            (name("b.test", None), vec![3]),
            (RouteKey::Port(9042), vec![4]),
        ];
        let next = table(new.clone(), &old);
        assert!(!may_make_orphans(&old, &next));
        assert!(may_make_orphans(&old, &table(new, &next)), "a table was missed");
    }

    #[test]
    fn a_new_source_list_or_pin_may_make_orphans_and_one_that_stays_does_not() {
        let table = |top: &str, routes: &[&str], previous: &Table| {
            let routes = routes.iter().map(|keys| format!("- {{backends: [a:1], {keys}}}\n"));
            let text = format!("{top}\nroutes:\n{}", routes.collect::<String>());
            let config = Config::parse(text.as_bytes()).unwrap().reloadable;
            let specs = config.routes.into_iter().map(|route| Arc::new(route.spec));
            let mut table = previous.with_routes(specs, &SharedState::default());
            table.tenant_source_lists = config.tenant_source_lists;
            table.pins = config.pins;
            table
        };
        let top = "tenants: {b: {denySources: ['::1']}}";
        let wildcard = "host: '*.test', denySources: ['::2']";
        let old = table(top, &[wildcard], &Table::default());
        for (top, routes, expected) in [
            (top, &[wildcard, "host: a.other, allowSources: []"][..], false),
            (top, &["host: '*.test'"], false),
            (top, &["host: '*.test', denySources: ['::3']"], true),
            (top, &["host: '*.test', tenant: b"], true),
            (top, &["host: '*.test', tenant: c"], true),
            (top, &[wildcard, "host: a.test, tenant: c"], true),
            (top, &[wildcard, "host: a.test, allowSources: []"], true),
            ("tenants: {default: {allowSources: []}}", &[wildcard], true),
            (&format!("{top}\npinDomain: [a.test=a]"), &[wildcard], true),
        ] {
            let new = table(top, routes, &old);
            assert_eq!(may_make_orphans(&old, &new), expected, "{top} {routes:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn no_table_makes_an_orphan_unnoticed(kept in routes(), changed in routes()) {
            let old = table(kept.clone(), &Table::default());
            let new = table(kept.into_iter().chain(changed).collect::<HashMap<_, _>>(), &old);
            let own = SharedState::default().route(spec(RouteKey::Port(7), &[], Role::Preferred));
            for (name, port) in [(Some("a.x.test"), 1), (Some("a.x.test"), 2), (Some("b.x.test"), 1), (None, 1)] {
                for backend in 1..=3 {
                    let is_orphan_in = |table: &Table| is_orphan(&own, address(backend), table.find(name, port));
                    if !is_orphan_in(&old) && is_orphan_in(&new) {
                        prop_assert!(may_make_orphans(&old, &new));
                        prop_assert!(may_make_orphans(&old, &table([], &old)));
                    }
                }
            }
        }
    }

    fn routes() -> impl Strategy<Value = Vec<(RouteKey, Vec<u16>)>> {
        let names = ["a.x.test", "*.x.test"].map(|host| [name(host, None), name(host, Some(1))]);
        let keys = [names.concat(), vec![RouteKey::Port(1)]].concat();
        btree_map(select(keys), subsequence(vec![0, 1, 2], 0..=2), 1..3).prop_map(Vec::from_iter)
    }
}
