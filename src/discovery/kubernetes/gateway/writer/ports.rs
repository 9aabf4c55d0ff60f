//! Which Gateway has each target port. It is pure, and is stored as JSON, in format 1.
//!
//! A port that is no longer wanted stays in its Service while its connections drain. Then it rests,
//! since a balancer or a proxy that is behind would take its next Gateway for its last.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::discovery::kubernetes::gateway::model::{GatewayService, GatewaySpec, Port};
use crate::discovery::ownership::Tenants;

const FORMAT: u32 = 1;

const REST: Duration = Duration::from_secs(10 * 60);

/// A namespace with this many closing or resting ports gets no new one. Otherwise it could use up
/// the range by changing one Gateway again and again.
const MAX_FREED: usize = 128;

/// What the cluster has and asks for.
pub(super) struct Demand {
    /// Both are oldest first.
    pub(super) gateways: Vec<Arc<GatewaySpec>>,
    pub(super) services: Vec<Arc<GatewayService>>,
    /// The namespaces whose Gateways we can't see just now.
    pub(super) unreadable: Tenants,
    pub(super) range: RangeInclusive<u16>,
    /// How long a port stays in its Service once it is not wanted.
    pub(super) linger: Duration,
    pub(super) now: SystemTime,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Ports {
    format: u32,
    /// Ports are given out in turn, so that each is reused as late as can be.
    last: u16,
    targets: BTreeMap<u16, Allotment>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Allotment {
    /// These two are the Gateway's.
    namespace: String,
    uid: Arc<str>,
    port: Port,
    state: State,
}

/// Each time is when the state began, in seconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum State {
    InUse,
    Closing(u64),
    Resting(u64),
}

impl Ports {
    /// It begins anywhere. If an earlier record was lost, its resting ports are then seldom hit.
    pub(super) fn new(range: &RangeInclusive<u16>) -> Self {
        Self { format: FORMAT, last: fastrand::u16(range.clone()), targets: BTreeMap::new() }
    }

    pub(super) fn parse(json: &str) -> Result<Self> {
        let hint = "its record of ports can't be read; remove that key to have it rebuilt";
        let ports: Self = serde_json::from_str(json).context(hint)?;
        ensure!(ports.format == FORMAT, "its record of ports is from a later release");
        Ok(ports)
    }

    pub(super) fn update(&mut self, demand: &Demand) {
        self.adopt(demand);
        self.advance(demand);
        for gateway in &demand.gateways {
            if self.freed_by(gateway.namespace()) >= MAX_FREED {
                continue;
            }
            for port in self.lacking(gateway) {
                let Some(target) = self.next_free(&demand.range) else { return };
                self.last = target;
                let (namespace, uid) = (gateway.namespace().into(), gateway.uid.clone());
                self.targets
                    .insert(target, Allotment { namespace, uid, port, state: State::InUse });
            }
        }
    }

    pub(super) fn lacks_any(&self, gateway: &GatewaySpec) -> bool {
        !self.lacking(gateway).is_empty()
    }

    /// The ports that a Gateway's Service should have, with their targets.
    pub(super) fn of_service(&self, uid: &str, demand: &Demand) -> BTreeMap<Port, u16> {
        let is_draining = |since| seconds(demand.now) < since + demand.linger.as_secs();
        let mut own: Vec<_> = self.targets.iter().filter(|(_, it)| &*it.uid == uid).collect();
        own.sort_by_key(|(_, allotment)| allotment.state);
        // A Service can have a number only once, and a port that is in use comes first.
        let mut numbers = BTreeSet::new();
        own.retain(|(_, Allotment { port, state, .. })| match *state {
            State::InUse => numbers.insert(port.number),
            State::Closing(since) => is_draining(since) && numbers.insert(port.number),
            State::Resting(_) => false,
        });
        own.into_iter().map(|(target, allotment)| (allotment.port, *target)).collect()
    }

    /// Takes in the ports that Services have and the record lacks, as after its loss.
    fn adopt(&mut self, demand: &Demand) {
        for service in &demand.services {
            for (&port, &target) in &service.targets {
                self.targets.entry(target).or_insert_with(|| Allotment {
                    namespace: service.gateway_namespace.clone(),
                    uid: service.gateway_uid.clone(),
                    port,
                    state: State::InUse,
                });
            }
        }
    }

    fn advance(&mut self, demand: &Demand) {
        let now = seconds(demand.now);
        let gateways: HashMap<_, _> = demand.gateways.iter().map(|it| (&it.uid, it)).collect();
        let in_services: BTreeSet<_> =
            demand.services.iter().flat_map(|it| it.targets.values()).collect();
        let mut served = BTreeSet::new();
        let mut allotments: Vec<_> = self.targets.iter_mut().collect();
        allotments.sort_by_key(|(_, allotment)| allotment.state);
        for (target, Allotment { namespace, uid, port, state }) in allotments {
            let is_wanted = match gateways.get(uid) {
                Some(gateway) if gateway.holds_back(*port) => *state == State::InUse,
                Some(gateway) => gateway.ports().contains(port),
                None => demand.unreadable.contains(namespace.as_str()) && *state == State::InUse,
            };
            let is_in_service = in_services.contains(target);
            *state = match *state {
                _ if is_wanted
                    && demand.range.contains(target)
                    && served.insert((uid.clone(), *port)) =>
                {
                    State::InUse
                }
                State::InUse => State::Closing(now),
                State::Closing(_) if !is_in_service => State::Resting(now),
                State::Resting(_) if is_in_service => State::Closing(now),
                unchanged => unchanged,
            };
        }
        self.targets.retain(
            |_, it| !matches!(it.state, State::Resting(since) if now >= since + REST.as_secs()),
        );
    }

    fn lacking(&self, gateway: &GatewaySpec) -> BTreeSet<Port> {
        let mut ports = gateway.ports();
        for allotment in self.targets.values() {
            if allotment.uid == gateway.uid && allotment.state == State::InUse {
                ports.remove(&allotment.port);
            }
        }
        ports
    }

    fn freed_by(&self, namespace: &str) -> usize {
        let freed = self.targets.values().filter(|allotment| allotment.state != State::InUse);
        freed.filter(|allotment| allotment.namespace == namespace).count()
    }

    fn next_free(&self, range: &RangeInclusive<u16>) -> Option<u16> {
        let after_last = range.clone().filter(|target| *target > self.last);
        after_last.chain(range.clone()).find(|target| !self.targets.contains_key(target))
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

#[cfg(test)]
mod tests;
