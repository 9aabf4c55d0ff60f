//! Finds the tenants whose routes a change can affect.
//!
//! One tenant's routes depend on another's only through a name, a port or a pod address that both
//! have an interest in. So a group of tenants that shares no interest with the rest can be decided
//! by itself, with the result that deciding all of them would give. Most groups are one tenant.
//!
//! A new rule that reads another tenant's route needs an interest here.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash};
use std::net::SocketAddr;
use std::sync::Arc;

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};

use crate::routing::{Host, Pins, RouteKey, RouteSpec};

pub(in crate::discovery) type Tenants = BTreeSet<Arc<str>>;

#[derive(Default)]
pub(in crate::discovery) struct Rivals {
    hasher: RandomState,
    /// Each list is sorted.
    by_tenant: HashMap<Arc<str>, Box<[Interest]>>,
    by_interest: BTreeSet<(Interest, Arc<str>)>,
}

/// It holds a hash, to stay small. A collision only makes a group larger than it need be.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(in crate::discovery) enum Interest {
    AsksFor(u32),
    /// Many tenants may have names under a domain. They are rivals only if someone asks for it.
    Under(u32),
}

#[derive(Hash)]
enum Subject<'a> {
    Name(&'a str),
    /// By the suffix after `*.`.
    Wildcard(&'a str),
    Port(u16),
    Pod(SocketAddr),
    OnGateway(&'a RouteKey),
}

impl Rivals {
    pub(in crate::discovery) fn tenants(&self) -> impl Iterator<Item = &Arc<str>> {
        self.by_tenant.keys()
    }

    /// `names` are those that the tenant affects without a route for them.
    pub(in crate::discovery) fn interests<'r, 'n>(
        &self,
        routes: impl Iterator<Item = &'r RouteSpec>,
        names: impl Iterator<Item = &'n Host>,
        pins: &Pins,
    ) -> Box<[Interest]> {
        let mut interests: Vec<_> = names.map(|host| self.asks_for(Subject::of(host))).collect();
        for RouteSpec { key, endpoints, gateway, .. } in routes {
            if gateway.is_some() {
                interests.push(self.asks_for(Subject::OnGateway(key)));
                continue;
            }
            match key {
                RouteKey::Name(host, _) => self.add_name(&mut interests, host, pins),
                RouteKey::Port(port) => interests.push(self.asks_for(Subject::Port(*port))),
            }
            let pods = endpoints.iter().filter(|endpoint| endpoint.pod.is_some());
            interests.extend(pods.map(|pod| self.asks_for(Subject::Pod(pod.address))));
        }
        interests.sort_unstable();
        interests.dedup();
        interests.into()
    }

    fn add_name(&self, interests: &mut Vec<Interest>, host: &Host, pins: &Pins) {
        interests.push(self.asks_for(Subject::of(host)));
        interests.extend(host.leading_host_id().map(|id| self.asks_for(Subject::of(&id))));
        let Some(parent) = host.parent() else { return };
        if super::is_a_nodes_name(host) {
            interests.push(Interest::Under(self.hash(Subject::Name(parent))));
        }
        // A wildcard is told of a pinned name only while that name has no route.
        if pins.contains(host) {
            interests.push(Interest::Under(self.hash(Subject::Wildcard(parent))));
        }
    }

    /// Returns the tenants that it was a rival of, by an interest that it no longer has.
    pub(in crate::discovery) fn set(&mut self, tenant: &Arc<str>, new: Box<[Interest]>) -> Tenants {
        let old = self.by_tenant.remove(tenant).unwrap_or_default();
        let mut former_rivals = Tenants::new();
        for &interest in old.iter().filter(|it| new.binary_search(it).is_err()) {
            self.by_interest.remove(&(interest, tenant.clone()));
            former_rivals.extend(self.rivals_by(interest).cloned());
        }
        for &interest in new.iter().filter(|it| old.binary_search(it).is_err()) {
            self.by_interest.insert((interest, tenant.clone()));
        }
        if !new.is_empty() {
            self.by_tenant.insert(tenant.clone(), new);
        }
        former_rivals
    }

    /// These tenants, their rivals, the rivals of those, and so on.
    pub(in crate::discovery) fn group_of(&self, mut group: Tenants) -> Tenants {
        if self.tenants().all(|tenant| group.contains(tenant)) {
            return group;
        }
        let mut unvisited: Vec<_> = group.iter().cloned().collect();
        let mut followed = HashSet::default();
        while let Some(tenant) = unvisited.pop() {
            let interests = self.by_tenant.get(&tenant).into_iter().flatten().copied();
            for interest in interests.filter(|interest| followed.insert(*interest)) {
                let added = self.rivals_by(interest).filter(|&rival| group.insert(rival.clone()));
                unvisited.extend(added.cloned());
            }
        }
        group
    }

    fn rivals_by(&self, interest: Interest) -> impl Iterator<Item = &Arc<str>> {
        let opposed = match interest {
            Interest::AsksFor(subject) => [Some(interest), Some(Interest::Under(subject))],
            Interest::Under(subject) => [Some(Interest::AsksFor(subject)), None],
        };
        opposed.into_iter().flatten().flat_map(|interest| {
            let from_first = self.by_interest.range((interest, Arc::default())..);
            from_first.take_while(move |(it, _)| *it == interest).map(|(_, tenant)| tenant)
        })
    }

    fn asks_for(&self, subject: Subject) -> Interest {
        Interest::AsksFor(self.hash(subject))
    }

    fn hash(&self, subject: Subject) -> u32 {
        self.hasher.hash_one(subject) as u32
    }
}

impl<'a> Subject<'a> {
    fn of(host: &'a Host) -> Self {
        host.as_str().strip_prefix("*.").map_or(Self::Name(host.as_str()), Self::Wildcard)
    }
}
