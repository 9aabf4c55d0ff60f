//! Admits connections within the limits: the administrator's, and that on descriptors.

pub(super) mod fd_budget;
mod hello_memory;
mod pending;
pub(super) mod spare_sockets;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use super::poller::ConnectionId;
use super::registry::Connection;
use crate::routing::{Route, Table};
use crate::telemetry::stats::Outcome;
use hello_memory::HelloMemory;
use pending::PendingHellos;
use spare_sockets::{SpareSocket, SpareSockets};

pub(super) struct Admission {
    /// The descriptors for connections and for port routes' listeners.
    sockets: usize,
    usage: Mutex<Usage>,
    hello_memory: Mutex<HelloMemory>,
    spare_sockets: Arc<SpareSockets>,
}

#[derive(Default)]
struct Usage {
    admitted: usize,
    by_client: HashMap<IpAddr, usize>,
    pending: PendingHellos,
    port_listeners: usize,
    /// What discovery takes to ask clusters for their nodes.
    cluster_sockets: usize,
    /// During a hand-over, the descriptors that the successor has for what we still hold.
    successor_sockets: Option<usize>,
}

/// Shows that a connection counts toward the limits. It goes back through `Admission::release`.
///
/// It has no `Drop`, since the references that one needs would be paid for by every idle connection.
#[must_use]
pub(super) struct Permit(());

impl Admission {
    pub(super) fn new(sockets: usize) -> Self {
        Self {
            sockets,
            usage: Mutex::default(),
            hello_memory: Mutex::default(),
            spare_sockets: SpareSockets::new(sockets / 16),
        }
    }

    pub(super) fn admit(
        &self,
        table: &Table,
        route: &Route,
        client: IpAddr,
        now: Instant,
    ) -> Result<Permit, Outcome> {
        let limits = &table.limits;
        let tenant = &route.tenant;
        let mut usage = self.usage.lock();
        let capacity = self.capacity_with(&usage);
        if usage.admitted >= limits.total(capacity) || self.room_for_pending(&usage) < 2 {
            return Err(Outcome::TotalLimit);
        }
        if tenant.stats.open.load(Relaxed) >= limits.tenant_connections(&tenant.name, capacity) {
            return Err(Outcome::TenantLimit);
        }
        if limits.per_client.is_some_and(|max| usage.by_client.get(&client) >= Some(&max)) {
            return Err(Outcome::ClientLimit);
        }
        // This comes last, so that a connection refused above uses none of the tenant's rate.
        if let Some(rate) = limits.tenant_rate(&tenant.name) {
            let is_within_rate = tenant.rate_limiter.admits(rate, now);
            if !is_within_rate {
                return Err(Outcome::RateLimit);
            }
        }
        let permit = usage.add(route, client);
        // The backend's descriptor may be one that a pending hello has borrowed.
        let room = self.room_for_pending(&usage);
        usage.pending.shed_to_count(room);
        Ok(permit)
    }

    /// A predecessor's connection counts toward the limits, but no limit refuses it.
    pub(super) fn admit_adopted(&self, route: &Route, client: IpAddr) -> Permit {
        self.usage.lock().add(route, client)
    }

    /// The connection counts toward the new tenant's limit from now on, even if that is reached.
    pub(super) fn transfer(&self, _permit: &Permit, from: &Route, to: &Route) {
        let _usage = self.usage.lock();
        from.count(|stats| _ = stats.open.fetch_sub(1, Relaxed));
        to.count(|stats| _ = stats.open.fetch_add(1, Relaxed));
    }

    pub(super) fn release(&self, _permit: Permit, route: &Route, client: IpAddr) {
        route.count(|stats| _ = stats.open.fetch_sub(1, Relaxed));
        let mut usage = self.usage.lock();
        usage.admitted -= 1;
        match usage.by_client.get_mut(&client) {
            Some(open @ 2..) => *open -= 1,
            _ => _ = usage.by_client.remove(&client),
        }
    }

    /// Counts a client whose hello is unfinished. It may use any descriptor that connections don't.
    pub(super) fn add_pending(&self, connection: &Arc<Connection>, table: &Table) {
        let mut usage = self.usage.lock();
        let max_pending = self.room_for_pending(&usage).clamp(1, table.limits.waiting_hellos());
        usage.pending.shed_to_count(max_pending - 1);
        usage.pending.insert(connection);
    }

    /// Records the memory that a client's hello takes, until `release_hello`.
    pub(super) fn hold_hello(&self, connection: &Arc<Connection>, bytes: usize, table: &Table) {
        let mut memory = self.hello_memory.lock();
        memory.set(connection, bytes);
        memory.shed_to(table.limits.hello_memory());
    }

    pub(super) fn release_hello(&self, id: ConnectionId) {
        self.hello_memory.lock().remove(id);
    }

    /// They are lent only while half of the descriptors are free, so they cost no client its place.
    pub(super) fn borrow_socket(&self, tenant: &Arc<str>) -> Option<SpareSocket> {
        (self.free_sockets() > self.sockets / 2).then(|| self.spare_sockets.borrow(tenant))?
    }

    pub(super) fn remove_pending(&self, id: ConnectionId) {
        self.usage.lock().pending.remove(id);
    }

    pub(super) fn pending_count(&self) -> usize {
        self.usage.lock().pending.count()
    }

    /// The connections that the descriptors allow.
    pub(super) fn capacity(&self) -> usize {
        self.capacity_with(&self.usage.lock())
    }

    /// The descriptors that connections and pending hellos hold.
    pub(super) fn used_sockets(&self) -> usize {
        self.usage.lock().sockets()
    }

    pub(super) fn free_sockets(&self) -> usize {
        self.free_sockets_with(&self.usage.lock())
    }

    /// Adopted connections pass no limit, so a hand-over must ask this.
    pub(super) fn is_within_budget(&self) -> bool {
        let usage = self.usage.lock();
        2 * usage.admitted + usage.port_listeners <= self.sockets
    }

    /// Port routes' listeners take at most three quarters of the descriptors that connections
    /// aren't using, so that clients can always have some.
    pub(super) fn has_room_for_listener(&self) -> bool {
        let usage = self.usage.lock();
        usage.port_listeners < 3 * self.free_sockets_with(&usage).saturating_sub(1)
    }

    pub(super) fn add_port_listener(&self) {
        self.usage.lock().port_listeners += 1;
    }

    pub(super) fn set_port_listeners(&self, count: usize) {
        self.usage.lock().port_listeners = count;
    }

    pub(super) fn set_cluster_sockets(&self, count: usize) {
        self.usage.lock().cluster_sockets = count;
    }

    pub(super) fn set_successor_sockets(&self, sockets: Option<usize>) {
        self.usage.lock().successor_sockets = sockets;
    }

    pub(super) fn spend_successor_sockets(&self, spent: usize) {
        if let Some(sockets) = &mut self.usage.lock().successor_sockets {
            *sockets = sockets.saturating_sub(spent);
        }
    }

    /// Some descriptors are kept for pending hellos, so that a full proxy can still read one.
    fn capacity_with(&self, usage: &Usage) -> usize {
        let sockets = self.sockets.saturating_sub(usage.set_aside());
        (sockets - sockets.div_ceil(32)) / 2
    }

    fn free_sockets_with(&self, usage: &Usage) -> usize {
        self.sockets.saturating_sub(usage.set_aside() + usage.sockets())
    }

    /// The descriptors that admitted connections leave, both here and in a successor.
    fn room_for_pending(&self, usage: &Usage) -> usize {
        let own = self.sockets.saturating_sub(usage.set_aside() + self.spare_sockets.lent());
        let sockets = own.min(usage.successor_sockets.unwrap_or(usize::MAX));
        sockets.saturating_sub(2 * usage.admitted)
    }
}

impl Usage {
    fn set_aside(&self) -> usize {
        self.port_listeners + self.cluster_sockets
    }

    fn sockets(&self) -> usize {
        2 * self.admitted + self.pending.count()
    }

    fn add(&mut self, route: &Route, client: IpAddr) -> Permit {
        route.count(|stats| _ = stats.open.fetch_add(1, Relaxed));
        self.admitted += 1;
        *self.by_client.entry(client).or_default() += 1;
        Permit(())
    }
}

#[cfg(test)]
mod tests {
    use super::fd_budget::FdLimit;
    use super::*;

    #[test]
    fn a_full_proxy_stays_within_its_descriptors_and_can_still_read_a_hello() {
        for limit in [64, 256, 1024, 20_000, 1 << 20] {
            let budget = FdLimit(limit).budget(2);
            let capacity = Admission::new(budget.sockets).capacity();
            assert!(capacity > limit / 8 && 2 * capacity < budget.sockets, "{limit}: {capacity}");
            assert!(budget.sockets + 2 * budget.pipes + 32 <= limit, "{limit}");
        }
    }
}
