//! Whether the watches, taken together, show the cluster as it is. It is pure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::kube_client::watch::Health;
use crate::routing::ObjectKind;

/// New RBAC rules take a moment to apply, and an API server that is starting denies everyone.
/// A namespace that denies us for this long, while another allows us, means it.
const MIN_DENIAL: Duration = Duration::from_secs(5);

/// The namespace that a watch covers, or `None` for all.
pub(super) type Scope = Option<Arc<str>>;

pub(super) struct Freshness {
    watches: BTreeMap<(ObjectKind, Scope), Watch>,
    /// Set when a watch fails, and cleared once every watch has been current since then. One
    /// watch's failure casts doubt on the others, which may be dead without knowing it yet.
    in_doubt_since: Option<Instant>,
    /// The same for each namespace that has denied us. A tenant can delete the Role in its own
    /// namespace, so a denial must hold up no other.
    namespaces_in_doubt: BTreeMap<Arc<str>, Instant>,
    /// When no namespace allows us, each counts as forbidden only after this long.
    api_timeout: Duration,
}

#[derive(Default)]
struct Watch {
    has_listed: bool,
    /// When we made the last request that the server accepted.
    last_allowed: Option<Instant>,
    state: State,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Unhealthy,
    Current {
        as_of: Instant,
    },
    /// Its namespace denies us, perhaps only for a moment.
    Denied,
    /// Its namespace keeps denying us.
    Forbidden,
}

impl Freshness {
    pub(super) fn new(
        watches: impl IntoIterator<Item = (ObjectKind, Scope)>,
        api_timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            watches: watches.into_iter().map(|id| (id, Watch::default())).collect(),
            in_doubt_since: Some(now),
            namespaces_in_doubt: BTreeMap::new(),
            api_timeout,
        }
    }

    pub(super) fn record_list(&mut self, kind: ObjectKind, scope: &Scope) {
        self.watches.entry((kind, scope.clone())).or_default().has_listed = true;
    }

    pub(super) fn record_health(
        &mut self,
        kind: ObjectKind,
        scope: &Scope,
        health: Health,
        now: Instant,
    ) {
        let state = match health {
            Health::Allowed { asked } => {
                self.watches.entry((kind, scope.clone())).or_default().last_allowed = Some(asked);
                return;
            }
            Health::Current { as_of } | Health::Absent { as_of } => State::Current { as_of },
            _ if self.is_forbidden(kind, scope) => State::Forbidden,
            // A watch of all namespaces is never given up, since no tenant can deny it.
            Health::Denied { duration } if scope.is_some() => {
                if self.is_lasting_denial(kind, scope, duration, now) {
                    State::Forbidden
                } else {
                    State::Denied
                }
            }
            Health::Denied { .. } | Health::Failing => State::Unhealthy,
        };
        if state == State::Unhealthy {
            self.in_doubt_since.get_or_insert(now);
        }
        if let (State::Denied, Some(name)) = (&state, scope) {
            self.namespaces_in_doubt.entry(name.clone()).or_insert(now);
        }
        self.watches.entry((kind, scope.clone())).or_default().state = state;

        if self.in_doubt_since.is_some_and(|since| self.has_caught_up(since)) {
            self.in_doubt_since = None;
        }
        if let Some(name) = scope
            && let Some(since) = self.namespaces_in_doubt.get(name)
            && self.has_namespace_caught_up(scope, *since)
        {
            self.namespaces_in_doubt.remove(name);
        }
    }

    /// Whether there is enough to build a first table. If a kind can be listed in no namespace, the
    /// fault is in our own installation, and we stay unready.
    pub(super) fn is_listed(&self) -> bool {
        let is_settled = |watch: &Watch| watch.has_listed || watch.state == State::Forbidden;
        let mut kinds = ObjectKind::CORE.into_iter().chain(ObjectKind::OF_GATEWAYS);
        let is_readable = |kind| {
            self.of_kind(kind).next().is_none() || self.of_kind(kind).any(|watch| watch.has_listed)
        };
        self.watches.values().all(is_settled) && kinds.all(is_readable)
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.in_doubt_since.is_some()
    }

    /// Those that are in doubt by themselves, whether or not the whole table is.
    pub(super) fn namespaces_in_doubt(&self) -> impl Iterator<Item = &Arc<str>> {
        self.namespaces_in_doubt.keys()
    }

    pub(super) fn is_forbidden(&self, kind: ObjectKind, scope: &Scope) -> bool {
        let watch = self.watches.get(&(kind, scope.clone()));
        watch.is_some_and(|watch| watch.state == State::Forbidden)
    }

    /// A namespace comes once for each kind that it forbids.
    pub(super) fn forbidden_namespaces(&self) -> impl Iterator<Item = &Arc<str>> {
        let forbidden = self.watches.iter().filter(|(_, watch)| watch.state == State::Forbidden);
        forbidden.filter_map(|((_, scope), _)| scope.as_ref())
    }

    fn is_lasting_denial(
        &self,
        kind: ObjectKind,
        scope: &Scope,
        duration: Duration,
        now: Instant,
    ) -> bool {
        // Access is checked only when a watch opens, so one from before the denial shows nothing.
        let is_allowed = |watch: &Watch| {
            matches!(watch.state, State::Current { .. })
                && watch.last_allowed.is_some_and(|asked| now - asked < duration)
        };
        let mut others = self
            .watches
            .iter()
            .filter(|((other_kind, other_scope), _)| *other_kind == kind && other_scope != scope);
        let another_allows_us = others.any(|(_, watch)| is_allowed(watch));
        duration >= MIN_DENIAL && (another_allows_us || duration >= self.api_timeout)
    }

    fn has_caught_up(&self, since: Instant) -> bool {
        self.watches
            .values()
            .all(|watch| watch.state == State::Denied || watch.has_caught_up(since))
    }

    fn has_namespace_caught_up(&self, scope: &Scope, since: Instant) -> bool {
        let mut watches = self.watches.iter().filter(|((_, other), _)| other == scope);
        watches.all(|(_, watch)| watch.has_caught_up(since))
    }

    fn of_kind(&self, kind: ObjectKind) -> impl Iterator<Item = &Watch> {
        self.watches.iter().filter(move |((other, _), _)| *other == kind).map(|(_, watch)| watch)
    }
}

impl Watch {
    fn has_caught_up(&self, since: Instant) -> bool {
        match self.state {
            State::Current { as_of } => as_of >= since,
            State::Forbidden => true,
            State::Unhealthy | State::Denied => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ObjectKind::{EndpointSlice, Ingress, Service};

    const API_TIMEOUT: Duration = Duration::from_secs(60);

    /// Every watch is current at the time returned.
    fn current(scopes: &[Scope]) -> (Freshness, Instant) {
        let start = Instant::now();
        let in_scope = |scope: &Scope| ObjectKind::CORE.map(|kind| (kind, scope.clone()));
        let mut freshness = Freshness::new(scopes.iter().flat_map(in_scope), API_TIMEOUT, start);
        for scope in scopes {
            for kind in ObjectKind::CORE {
                assert!(freshness.is_in_doubt());
                freshness.record_health(kind, scope, Health::Current { as_of: start }, start);
            }
        }
        assert!(!freshness.is_in_doubt());
        (freshness, start)
    }

    #[test]
    fn doubt_lasts_until_even_the_watches_that_did_not_fail_have_been_current() {
        let (mut freshness, start) = current(&[None]);
        let later = start + Duration::from_secs(1);
        freshness.record_health(Service, &None, Health::Failing, later);
        for kind in [Service, Ingress, EndpointSlice] {
            assert!(freshness.is_in_doubt());
            freshness.record_health(kind, &None, Health::Current { as_of: later }, later);
        }
        assert!(!freshness.is_in_doubt());
    }

    #[test]
    fn a_denial_counts_soon_if_another_namespace_allows_us_and_late_if_none_does() {
        let is_forbidden_after = |scopes: &[Scope], duration| {
            let (mut freshness, now) = current(scopes);
            if let Some(other) = scopes.get(1) {
                freshness.record_health(Service, other, Health::Allowed { asked: now }, now);
            }
            freshness.record_health(Service, &scopes[0], Health::Denied { duration }, now);
            freshness.is_forbidden(Service, &scopes[0])
        };
        let two = [Some("a".into()), Some("b".into())];
        assert!(!is_forbidden_after(&two, MIN_DENIAL / 2));
        assert!(is_forbidden_after(&two, MIN_DENIAL));
        assert!(!is_forbidden_after(&two[..1], MIN_DENIAL));
        assert!(is_forbidden_after(&two[..1], API_TIMEOUT));
        assert!(!is_forbidden_after(&[None], API_TIMEOUT * 100));
    }

    #[test]
    fn a_watch_from_before_a_denial_does_not_show_that_another_namespace_allows_us() {
        let [a, b] = [Some("a".into()), Some("b".into())];
        let (mut freshness, start) = current(&[a.clone(), b.clone()]);
        let now = start + MIN_DENIAL * 2;
        freshness.record_health(Service, &b, Health::Allowed { asked: start }, start);
        freshness.record_health(Service, &b, Health::Current { as_of: now }, now);
        freshness.record_health(Service, &a, Health::Denied { duration: MIN_DENIAL }, now);
        assert!(!freshness.is_forbidden(Service, &a));
    }

    #[test]
    fn a_denial_puts_only_its_own_namespace_in_doubt_until_all_its_kinds_have_been_current() {
        let scopes = [Some("a".into()), Some("b".into())];
        let (mut freshness, start) = current(&scopes);
        let now = start + Duration::from_secs(1);
        freshness.record_health(
            Service,
            &scopes[0],
            Health::Denied { duration: Duration::ZERO },
            now,
        );
        for kind in [Service, Ingress, EndpointSlice] {
            assert!(!freshness.is_in_doubt());
            assert!(freshness.namespaces_in_doubt().eq(&scopes[0]));
            freshness.record_health(kind, &scopes[0], Health::Current { as_of: now }, now);
        }
        assert_eq!(freshness.namespaces_in_doubt().count(), 0);
    }

    #[test]
    fn a_forbidden_namespace_casts_no_doubt_and_stays_forbidden_until_it_is_current() {
        let scopes = [Some("a".into()), Some("b".into())];
        let (mut freshness, now) = current(&scopes);
        for health in [Health::Denied { duration: API_TIMEOUT }, Health::Failing] {
            freshness.record_health(Service, &scopes[0], health, now);
            assert!(freshness.is_forbidden(Service, &scopes[0]) && !freshness.is_in_doubt());
        }
        freshness.record_health(Service, &scopes[0], Health::Current { as_of: now }, now);
        assert_eq!(freshness.forbidden_namespaces().count(), 0);
    }
}
