//! Decides which refused clients get a TLS alert. The proxy says nothing else to a client itself.

use super::guard::ConnectionGuard;
use super::preread::{Preread, RouteBy};
use crate::protocol::hello::UNRECOGNIZED_NAME;
use crate::telemetry::stats::Outcome;

/// Tells a TLS client that its name has no route. A bare close looks like a fault of the network.
pub(super) fn send_if_due(preread: &mut Preread, guard: &ConnectionGuard, outcome: Outcome) {
    let is_about_name = matches!(outcome, Outcome::UnknownName | Outcome::NoName);
    // The Gateway API's conformance suite takes only a bare close for a refusal.
    let is_gateways = || guard.shared.table.load().gateway_ports.covers(guard.connection.port);
    if is_about_name && preread.state.route_by == RouteBy::Name && !is_gateways() {
        // Nothing has been sent yet, so it fits. If the client has gone, nobody misses it.
        let _ = preread.client.send(&UNRECOGNIZED_NAME);
    }
}
