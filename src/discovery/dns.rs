//! Keeps the addresses of backends that are given by name.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use crate::config::{BackendName, StaticRoute, Target};
use crate::net::resolver::SystemResolver;
use crate::routing::{Endpoint, Role, RouteSpec};

/// The system resolver doesn't report a TTL. This is the TTL that cluster DNS commonly gives.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// How often a name with no address is tried while a take-over waits for it.
const URGENT_RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// How long a new name may hold up the table, which is due within a second of a change.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(400);

/// The publisher's side: it chooses the names, and puts their addresses in the table.
pub(super) struct Resolver {
    shared: Arc<Shared>,
    tasks: HashMap<BackendName, AbortHandle>,
    /// The version of the answers that the next table is built from.
    taken_version: u64,
}

/// The backends' names and their addresses, as a hand-over needs them.
#[derive(Clone)]
pub(crate) struct BackendNames(Arc<Shared>);

struct Shared {
    system: SystemResolver,
    answers: watch::Sender<Answers>,
    /// Wakes the publisher.
    changed: Arc<Notify>,
    /// Wakes the tasks of the names that have no address.
    retry_now: Notify,
}

#[derive(Default)]
struct Answers {
    /// Every name that is followed. It has no addresses until it has resolved.
    addresses: HashMap<BackendName, Vec<IpAddr>>,
    /// The names whose first lookup has not ended.
    untried: HashSet<BackendName>,
    /// Counts the changes to `addresses`. It is 0 until the names are known.
    version: u64,
    /// The version that the published table was built from.
    published_version: u64,
}

impl Resolver {
    pub(super) fn new(changed: Arc<Notify>) -> Self {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let shared = Shared {
            system: SystemResolver::new(descriptor_limit as usize),
            answers: watch::Sender::default(),
            changed,
            retry_now: Notify::new(),
        };
        Self { shared: Arc::new(shared), tasks: HashMap::new(), taken_version: 0 }
    }

    pub(super) fn backend_names(&self) -> BackendNames {
        BackendNames(Arc::clone(&self.shared))
    }

    /// Follows these routes' names and no others, and waits briefly for the new ones.
    pub(super) async fn follow(&mut self, routes: Vec<&StaticRoute>) {
        let targets = routes.iter().flat_map(|route| &route.backends);
        let names: HashSet<&BackendName> = targets.filter_map(Target::name).collect();
        for (_, task) in self.tasks.extract_if(|name, _| !names.contains(name)) {
            task.abort();
        }
        let new_names: Vec<BackendName> =
            names.iter().copied().filter(|name| !self.tasks.contains_key(*name)).cloned().collect();
        self.shared.answers.send_modify(|answers| {
            answers.addresses.retain(|name, _| names.contains(name));
            answers.addresses.extend(new_names.iter().map(|name| (name.clone(), Vec::new())));
            // A name that is still hanging since an earlier reload is not waited for again.
            answers.untried = new_names.iter().cloned().collect();
            answers.version += 1;
        });
        for name in new_names {
            let task = tokio::spawn(Arc::clone(&self.shared).refresh(name.clone()));
            self.tasks.insert(name, task.abort_handle());
        }
        let all_tried = self.shared.wait_until(|answers| answers.untried.is_empty());
        let _ = timeout(FIRST_ANSWER_TIMEOUT, all_tried).await;
    }

    /// Whether any address has changed since the last call. Call it before `resolve`.
    pub(super) fn take_changed(&mut self) -> bool {
        let version = self.shared.answers.borrow().version;
        let is_changed = version != self.taken_version;
        self.taken_version = version;
        is_changed
    }

    pub(super) fn resolve(&self, route: &StaticRoute) -> RouteSpec {
        let answers = self.shared.answers.borrow();
        let mut spec = route.spec.clone();
        spec.endpoints.reserve_exact(route.backends.len());
        for target in &route.backends {
            match target {
                Target::Address(address) => spec.endpoints.push((*address).into()),
                Target::Name(name, port) => match answers.addresses.get(name).map(Vec::as_slice) {
                    None | Some([]) => spec.unresolved.push(target.to_string()),
                    Some(ips) => spec.endpoints.extend(endpoints(ips, *port)),
                },
            }
        }
        let mut seen = HashSet::new();
        spec.endpoints.retain(|endpoint| seen.insert(endpoint.address));
        spec
    }

    /// Records that the table now has every change up to the last `take_changed`.
    pub(super) fn mark_published(&self) {
        self.shared.answers.send_modify(|answers| answers.published_version = self.taken_version);
    }
}

/// The family of the first address is preferred.
fn endpoints(ips: &[IpAddr], port: u16) -> impl Iterator<Item = Endpoint> {
    ips.iter().map(move |ip| Endpoint {
        role: if ip.is_ipv4() == ips[0].is_ipv4() { Role::Preferred } else { Role::Fallback },
        ..SocketAddr::new(*ip, port).into()
    })
}

impl BackendNames {
    /// Every name that has addresses now. A name keeps its final dot, if it was written with one.
    pub(crate) fn addresses(&self) -> BTreeMap<String, Vec<IpAddr>> {
        let answers = self.0.answers.borrow();
        let resolved = answers.addresses.iter().filter(|(_, ips)| !ips.is_empty());
        resolved.map(|(name, ips)| (name.to_string(), ips.clone())).collect()
    }

    /// Gives a predecessor's addresses to those of our names that have none, until their own
    /// lookups succeed. Returns once the published table has them.
    pub(crate) async fn inherit(&self, mut addresses: BTreeMap<String, Vec<IpAddr>>) {
        self.0.wait_until(|answers| answers.version > 0).await;
        let is_changed = self.0.answers.send_if_modified(|answers| {
            let mut is_changed = false;
            for (name, ips) in answers.addresses.iter_mut().filter(|(_, ips)| ips.is_empty()) {
                *ips = addresses.remove(name.as_str()).unwrap_or_default();
                is_changed |= !ips.is_empty();
            }
            answers.version += u64::from(is_changed);
            is_changed
        });
        if is_changed {
            self.0.changed.notify_one();
            self.0.wait_until_published().await;
        }
    }

    /// Whether every name has an address, which the table then has in a moment.
    pub(crate) fn are_complete(&self) -> bool {
        self.0.answers.borrow().is_complete()
    }

    /// Returns once every name has an address in the published table, which may be never.
    pub(crate) async fn resolved(&self) {
        loop {
            self.0.retry_now.notify_waiters();
            let all_resolved = self.0.wait_until(Answers::is_complete);
            let outcome = timeout(URGENT_RETRY_INTERVAL, all_resolved).await;
            if outcome.is_ok() {
                break;
            }
        }
        self.0.wait_until_published().await;
    }
}

impl Shared {
    /// A name that stops resolving keeps its last addresses: DNS fails more often than nodes move.
    async fn refresh(self: Arc<Self>, name: BackendName) {
        let mut was_failing = false;
        loop {
            let found = self.lookup(&name).await;
            if let Err(error) = &found
                && !was_failing
            {
                tracing::warn!(%name, %error, "a backend's name does not resolve");
            }
            was_failing = found.is_err();
            self.record(&name, found.unwrap_or_default());

            let has_address = self.answers.borrow().has_address(&name);
            tokio::select! {
                () = tokio::time::sleep(REFRESH_INTERVAL) => {}
                () = self.retry_now.notified(), if !has_address => {}
            }
        }
    }

    /// The addresses are sorted, so that a server that rotates them causes no change. The family
    /// that the system prefers stays first.
    async fn lookup(&self, name: &BackendName) -> io::Result<Vec<IpAddr>> {
        let mut ips = self.system.lookup(name.as_str()).await?;
        let preferred = ips.first().map(IpAddr::is_ipv4);
        ips.sort_by_key(|ip| (Some(ip.is_ipv4()) != preferred, *ip));
        Ok(ips)
    }

    /// `found` is empty after a lookup that failed.
    fn record(&self, name: &BackendName, found: Vec<IpAddr>) {
        self.answers.send_modify(|answers| {
            answers.untried.remove(name);
            if let Some(known) = answers.addresses.get_mut(name)
                && !found.is_empty()
                && *known != found
            {
                *known = found;
                answers.version += 1;
                self.changed.notify_one();
            }
        });
    }

    async fn wait_until_published(&self) {
        let version = self.answers.borrow().version;
        self.wait_until(|answers| answers.published_version >= version).await;
    }

    async fn wait_until(&self, condition: impl FnMut(&Answers) -> bool) {
        // This fails only if the sender is dropped, and `self` holds it.
        let _ = self.answers.subscribe().wait_for(condition).await;
    }
}

impl Answers {
    fn has_address(&self, name: &BackendName) -> bool {
        self.addresses.get(name).is_some_and(|ips| !ips.is_empty())
    }

    fn is_complete(&self) -> bool {
        self.version > 0 && self.addresses.values().all(|ips| !ips.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    /// `follow` is polled only once and the test never yields, so no lookup runs.
    #[tokio::test]
    async fn inherited_addresses_fill_only_gaps_and_count_once_they_are_published() {
        let route: StaticRoute = "a.test=known:1,missing.:1".parse().unwrap();
        let mut resolver = Resolver::new(Arc::default());
        let names = resolver.backend_names();
        assert!(names.resolved().now_or_never().is_none(), "the names are not known yet");
        resolver.follow(vec![&route]).now_or_never();
        let [ours, theirs, fresh] = [1, 2, 3].map(|last| vec![IpAddr::from([192, 0, 2, last])]);
        resolver.shared.record(&"known".parse().unwrap(), ours.clone());
        assert_eq!(names.addresses(), [("known".into(), ours.clone())].into());

        let offered = ["known", "missing.", "other"].map(|name| (name.into(), theirs.clone()));
        let mut inherit = pin!(names.inherit(offered.clone().into()));
        assert!(inherit.as_mut().now_or_never().is_none());
        assert!(names.resolved().now_or_never().is_none());
        assert!(resolver.take_changed());
        assert_eq!(resolver.resolve(&route).endpoints.len(), 2);
        resolver.mark_published();
        assert!(inherit.now_or_never().is_some());
        assert!(names.resolved().now_or_never().is_some());
        assert!(names.inherit(offered.into()).now_or_never().is_some(), "nothing changes");
        assert_eq!(names.addresses(), [("known".into(), ours), ("missing.".into(), theirs)].into());

        resolver.shared.record(&"missing.".parse().unwrap(), fresh.clone());
        assert_eq!(names.addresses()["missing."], fresh);
    }
}
