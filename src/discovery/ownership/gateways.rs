//! Decides among the routes that ask for the same name, or the same port, of one Gateway.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Claim, precedence};
use crate::routing::{Precedence, Rejection, RejectionKind, RouteKey, RouteSpec};

/// `claims` are in order of precedence.
pub(super) fn assign(claims: &[&Claim], rejections: &mut Vec<Rejection>) -> Vec<Arc<RouteSpec>> {
    let mut winners = HashMap::<_, &Claim>::default();
    let mut routes = Vec::new();
    for &claim in claims {
        match winners.entry(&claim.spec.key) {
            Entry::Occupied(winner) => rejections.push(defeat(claim, winner.get())),
            Entry::Vacant(entry) => {
                entry.insert(claim);
                routes.push(claim.spec.clone());
            }
        }
    }
    routes
}

fn defeat(loser: &Claim, winner: &Claim) -> Rejection {
    let rule = match winner.specificity > loser.specificity {
        true => Precedence::Specific,
        false => precedence((winner.created, winner.mark), (loser.created, loser.mark)),
    };
    let key = as_dialled(&loser.spec);
    let kind = RejectionKind::KeyTaken { key: key.clone(), owner: winner.spec.source.clone() };
    Rejection { keys: [key].into(), precedence: Some(rule), ..Rejection::about(&loser.spec, kind) }
}

/// Tenants know their listener's port, and not the one that is allotted to it.
fn as_dialled(spec: &RouteSpec) -> RouteKey {
    match (&spec.key, &spec.gateway) {
        (RouteKey::Name(host, _), Some(it)) => RouteKey::Name(host.clone(), Some(it.port)),
        (RouteKey::Port(_), Some(it)) => RouteKey::Port(it.port),
        (key, None) => key.clone(),
    }
}
