//! Counts a connection while it lives, and counts and logs its end exactly once.

mod log;

use std::fmt::Display;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::context::SessionShared;
use crate::protocol::proxy_header::canonical;
use crate::proxy::admission::Permit;
use crate::proxy::audit_id::AuditId;
use crate::proxy::registry::Connection;
use crate::relay::{Ending, Side, Socket};
use crate::routing::{BackendGuard, Fault, MAX_SILENCE, Route, Table};
use crate::telemetry::stats::Outcome;

/// Dropping it takes the connection out of every count, however the connection ended.
pub(super) struct ConnectionGuard {
    pub(super) shared: Arc<SessionShared>,
    pub(super) connection: Arc<Connection>,
    /// These two are the same as the connection's, but can be read without a lock.
    route: Option<Arc<Route>>,
    backend: Option<BackendGuard>,
    permit: Option<Permit>,
    is_hello_pending: bool,
    is_hello_held: bool,
    /// Boxed, since a lasting connection has none.
    unanswered: Option<Box<Unanswered>>,
    outcome: Outcome,
}

/// The times of a connection whose backend has yet to send a byte.
struct Unanswered {
    first_dial: Instant,
    last_dial: Instant,
}

/// How a connection ended, with the cause for its log line.
pub(super) struct End {
    pub(super) outcome: Outcome,
    cause: Option<String>,
}

impl ConnectionGuard {
    pub(super) fn new(
        shared: &Arc<SessionShared>,
        audit_id: AuditId,
        client: SocketAddr,
        port: u16,
        since: Instant,
    ) -> Self {
        Self {
            connection: shared.registry.insert(audit_id, client, port, since),
            shared: Arc::clone(shared),
            route: None,
            backend: None,
            permit: None,
            is_hello_pending: false,
            is_hello_held: false,
            unanswered: None,
            // Only a panic drops a guard without calling `end`.
            outcome: Outcome::Panicked,
        }
    }

    pub(super) fn id(&self) -> AuditId {
        self.connection.audit_id
    }

    pub(super) fn route(&self) -> Option<&Arc<Route>> {
        self.route.as_ref()
    }

    pub(super) fn set_route(&mut self, route: &Arc<Route>, name: Option<&str>) {
        self.connection.set_route(Arc::clone(route), name);
        self.route = Some(Arc::clone(route));
    }

    /// Moves a relay to the route that its name has now, if that leads to the same backend.
    pub(super) fn follow_route(&mut self) {
        let connection = &self.connection;
        let table = self.shared.table.load();
        let (Some(permit), Some((old, backend))) = (&self.permit, connection.link()) else {
            return;
        };
        let new = table.find(connection.name(), connection.port);
        let Some(new) = new.filter(|new| !new.has_same_owner(&old)) else {
            return;
        };
        let Some(backend) = new.backend_at(backend.address) else {
            return;
        };
        self.shared.admission.transfer(permit, &old, new);
        connection.set_link(Arc::clone(new), Arc::clone(backend));
        self.backend = Some(backend.acquire());
        self.route = Some(Arc::clone(new));
        tracing::debug!(id = %self.id(), tenant = &*new.spec.tenant, "its route has a new owner");
        self.log_change_of_tenant(&old);
    }

    /// The log line needs the source, and the socket may have failed by the time that it is written.
    pub(super) fn find_source_for_log(&self, backend: &Socket) {
        if self.shared.settings.log_connections {
            self.find_source(backend);
        }
    }

    pub(super) fn find_source(&self, backend: &Socket) {
        if self.connection.source().is_none()
            && let Ok(source) = backend.local_address()
        {
            self.connection.set_source(canonical(source));
        }
    }

    /// Counts the client as waiting for its hello.
    pub(super) fn hello_is_pending(&mut self) {
        if !self.is_hello_pending {
            self.is_hello_pending = true;
            self.shared.admission.add_pending(&self.connection, &self.shared.table.load());
        }
    }

    pub(super) fn hello_is_over(&mut self) {
        if self.is_hello_pending {
            self.is_hello_pending = false;
            self.shared.admission.remove_pending(self.connection.id);
        }
    }

    /// Counts the memory of the client's hello.
    pub(super) fn hold_hello(&mut self, bytes: usize) {
        self.is_hello_held = true;
        self.shared.admission.hold_hello(&self.connection, bytes, &self.shared.table.load());
    }

    pub(super) fn release_hello(&mut self) {
        if self.is_hello_held {
            self.is_hello_held = false;
            self.shared.admission.release_hello(self.connection.id);
        }
    }

    pub(super) fn admit(&mut self, table: &Table, route: &Route, now: Instant) -> Result<(), End> {
        let client = self.connection.client().ip();
        self.permit = Some(self.shared.admission.admit(table, route, client, now)?);
        Ok(())
    }

    pub(super) fn admit_adopted(&mut self, route: &Route) {
        let client = self.connection.client().ip();
        self.permit = Some(self.shared.admission.admit_adopted(route, client));
    }

    pub(super) fn set_backend(
        &mut self,
        backend: BackendGuard,
        first_dial: Instant,
        last_dial: Instant,
    ) {
        if let Some(route) = self.route() {
            route.count(|stats| stats.opened.add(1));
        }
        self.keep_backend(backend);
        self.unanswered = Some(Box::new(Unanswered { first_dial, last_dial }));
    }

    pub(super) fn keep_backend(&mut self, backend: BackendGuard) {
        self.connection.set_backend(Arc::clone(&backend));
        self.backend = Some(backend);
    }

    pub(super) fn awaits_first_byte(&self) -> bool {
        self.unanswered.is_some()
    }

    /// Call it after each turn of the relay. A backend's first byte shows that it is well.
    pub(super) fn note_first_byte(&mut self) {
        let connection = &self.connection;
        let answered = self.unanswered.take_if(|_| connection.to_client.get() > 0);
        let Some((times, (route, backend))) =
            answered.and_then(|it| Some((it, connection.link()?)))
        else {
            return;
        };
        let now = Instant::now();
        tracing::debug!(id = %self.id(), after = ?(now - times.first_dial), "backend answered");
        route.count(|stats| stats.health.first_bytes.add(now - times.first_dial));
        if let Some(stats) = &backend.stats {
            stats.first_bytes.add(now - times.last_dial);
        }
        route.restore(&backend, now);
    }

    pub(super) fn count_bytes(&self, destination: Side, bytes: usize) {
        let Some(route) = self.route() else {
            return;
        };
        let bytes = bytes as u64;
        match destination {
            Side::Backend => {
                self.connection.to_backend.add(bytes);
                route.count(|stats| stats.to_backend.add(bytes));
            }
            Side::Client => {
                self.connection.to_client.add(bytes);
                route.count(|stats| stats.to_client.add(bytes));
            }
        }
        if self.crosses_zones() {
            route.count(|stats| match destination {
                Side::Backend => stats.cross_zone_to_backend.add(bytes),
                Side::Client => stats.cross_zone_to_client.add(bytes),
            });
        }
    }

    fn crosses_zones(&self) -> bool {
        let own_zone = &self.shared.metrics.zone;
        self.backend.as_ref().is_some_and(|backend| backend.zone.differs_from(own_zone))
    }

    /// A connection that is handed over has not ended, so only its last process logs it.
    /// `received` is what the client has sent, which a refusal's line shows.
    pub(super) fn end(mut self, End { outcome, cause }: End, received: &[u8]) {
        tracing::debug!(id = %self.id(), outcome = outcome.label(), cause, "closing");
        self.outcome = outcome;
        self.suspect_backend();
        if outcome.is_refusal() {
            self.log_refusal(cause, received);
        } else if !matches!(outcome, Outcome::Probe | Outcome::HandedOver) {
            self.log_end(cause);
        }
    }

    /// A backend that has left a hello unanswered may do so on its other routes.
    fn suspect_backend(&self) {
        let Some(times) = self.unanswered.as_ref().filter(|_| self.connection.name().is_some())
        else {
            return;
        };
        let is_late = times.last_dial.elapsed() >= MAX_SILENCE;
        let fault = match self.outcome {
            Outcome::BackendClosed => Fault::Closed,
            Outcome::BackendError => Fault::Reset,
            Outcome::ClientClosed | Outcome::ClientError | Outcome::IdleTimeout if is_late => {
                Fault::Silent
            }
            _ => return,
        };
        if let Some((_, backend)) = self.connection.link() {
            backend.suspect(fault);
        }
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        if self.outcome == Outcome::Panicked {
            self.log_end(None);
        }
        self.hello_is_over();
        self.release_hello();
        let permit = self.permit.take();
        let route = self.route();
        match route.filter(|_| !self.outcome.needs_no_route()) {
            // It has not ended. The hand-over counts it, if that breaks off.
            _ if self.outcome == Outcome::HandedOver => {}
            Some(route) => route.count(|stats| stats.ended(self.outcome).add(1)),
            None => self.shared.metrics.unrouted.ended(self.outcome).add(1),
        }
        if let Some((permit, route)) = permit.zip(route) {
            self.shared.admission.release(permit, route, self.connection.client().ip());
        }
        self.shared.registry.remove(&self.connection);
    }
}

impl End {
    pub(crate) fn because(outcome: Outcome, cause: impl Display) -> Self {
        Self { outcome, cause: Some(cause.to_string()) }
    }
}

impl From<Outcome> for End {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, cause: None }
    }
}

impl From<Ending> for End {
    fn from(ending: Ending) -> Self {
        match ending {
            Ending::Closed(Side::Client) => Outcome::ClientClosed.into(),
            Ending::Closed(Side::Backend) => Outcome::BackendClosed.into(),
            Ending::Failed(Side::Client, cause) => Self::because(Outcome::ClientError, cause),
            Ending::Failed(Side::Backend, cause) => Self::because(Outcome::BackendError, cause),
            Ending::Idle => Outcome::IdleTimeout.into(),
            Ending::Drained => Outcome::Drained.into(),
        }
    }
}
