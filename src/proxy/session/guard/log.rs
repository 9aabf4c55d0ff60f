//! A connection's lines in the log. docs/audit.md describes them.

use std::time::Instant;

use super::ConnectionGuard;
use crate::protocol::sent::Sent;
use crate::proxy::registry::CloseReason;
use crate::routing::Route;
use crate::telemetry::stats::Outcome;

impl ConnectionGuard {
    /// A connection that is handed over is not opened again.
    pub(in crate::proxy::session) fn log_opening(&self) {
        if !self.shared.settings.log_connections {
            return;
        }
        let connection = &self.connection;
        tracing::info!(
            id = %connection.audit_id,
            client = %connection.client(),
            tenant = self.tenant(),
            name = connection.name(),
            backend = connection.link().map(|(_, backend)| display(backend.address)),
            source = connection.source().map(display),
            port = connection.port,
            "connection opened"
        );
    }

    pub(super) fn log_change_of_tenant(&self, old: &Route) {
        let from = &*old.tenant.name;
        if self.shared.settings.log_connections && self.tenant() != Some(from) {
            let id = &self.connection.audit_id;
            tracing::info!(%id, from, tenant = self.tenant(), "connection changed tenant");
        }
    }

    pub(super) fn log_refusal(&self, cause: Option<String>, received: &[u8]) {
        let tenant = self.route().map(|route| &route.tenant.name);
        let outcome = self.outcome.label();
        let Some(suppressed) = self.shared.refusal_log.admit(tenant, outcome, Instant::now())
        else {
            return;
        };
        let sent = Sent::of(received);
        tracing::warn!(
            outcome,
            id = %self.connection.audit_id,
            client = %self.connection.client(),
            tenant = self.tenant(),
            name = self.connection.name(),
            port = self.connection.port,
            sent_name = sent.name.map(display),
            sent_bytes = sent.bytes.map(display),
            cause = cause.map(display),
            suppressed = (suppressed > 0).then_some(suppressed),
            "connection refused"
        );
    }

    pub(super) fn log_end(&self, cause: Option<String>) {
        if !self.shared.settings.log_connections {
            return;
        }
        let connection = &self.connection;
        let close_reason =
            connection.close_reason.lock().filter(|_| self.outcome == Outcome::Drained);
        let cause = cause.as_deref().or(close_reason.map(CloseReason::label));
        tracing::info!(
            outcome = self.outcome.label(),
            id = %connection.audit_id,
            client = %connection.client(),
            tenant = self.tenant(),
            name = connection.name(),
            backend = connection.link().map(|(_, backend)| display(backend.address)),
            source = connection.source().map(display),
            cause = cause.map(display),
            started = %connection.audit_id.started(),
            seconds = connection.since.elapsed().as_secs_f64(),
            longest_wait = connection.longest_wait.get().as_secs_f64(),
            to_backend = connection.to_backend.get(),
            to_client = connection.to_client.get(),
            "connection ended"
        );
    }

    fn tenant(&self) -> Option<&str> {
        self.route().map(|route| &*route.tenant.name)
    }
}
