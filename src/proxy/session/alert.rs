//! The one thing that the proxy itself ever says to a client.

use super::preread::{Preread, RouteBy};
use crate::telemetry::stats::Outcome;

/// An alert record of TLS 1.2, which TLS 1.3 uses too: two bytes, `fatal` and `unrecognized_name`.
const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

/// Tells a TLS client that its name has no route. A bare close looks like a fault of the network.
pub(super) fn send_if_due(preread: &mut Preread, outcome: Outcome) {
    let is_about_name = matches!(outcome, Outcome::UnknownName | Outcome::NoName);
    if is_about_name && preread.state.route_by == RouteBy::Name {
        // Nothing has been sent yet, so it fits. If the client has gone, nobody misses it.
        let _ = preread.client.send(&UNRECOGNIZED_NAME);
    }
}
