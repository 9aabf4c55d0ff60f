//! Which of a route's connections stay while the table lacks a route for them. It is pure.
//!
//! A hold is only for what the route still asks of a listener that still allows it. So no mistake
//! keeps a tenant on a Gateway that has put it out.

use std::collections::HashSet;
use std::net::IpAddr;

use super::attachment::{Attachment, intersections};
use super::index::OurGateway;
use super::model::{Listener, Port, Route};
use crate::routing::{Hold, Host, SourceLists};

/// What all of one route's holds have in common.
pub(super) struct Terms {
    pub(super) source_lists: SourceLists,
    pub(super) pods: HashSet<IpAddr>,
    pub(super) has_mistake: bool,
}

/// It is lazy, since the caller bounds how many a namespace may have.
pub(super) fn holds<'a>(
    route: &'a Route,
    attachments: &'a [Attachment<'a>],
    terms: &'a Terms,
) -> impl Iterator<Item = Hold> {
    let listeners = attachments.iter().flat_map(|Attachment { gateway, listeners, .. }| {
        listeners.iter().flatten().map(move |listener| (*gateway, *listener))
    });
    listeners.filter_map(|(gateway, listener)| hold(route, gateway, listener, terms))
}

fn hold(route: &Route, gateway: &OurGateway, listener: &Listener, terms: &Terms) -> Option<Hold> {
    let port = Port { number: listener.port, protocol: listener.protocol? };
    let target = *gateway.targets.get(&port).filter(|_| gateway.spec.is_allowed)?;
    let hosts: Vec<_> = intersections(route, listener).map(|it| it.host.clone()).collect();

    let is_refused = gateway.spec.refusal.is_some() || listener.refusal.is_some();
    // A new listener takes names from this one. That closes nothing until a route serves them.
    let takes_a_name = |other: &Host| {
        let own = listener.hostname.as_ref().map_or(0, Host::specificity);
        let overlaps = |host: &Host| host.spans(other.as_str()) || other.spans(host.as_str());
        other.specificity() > own && hosts.iter().any(overlaps)
    };
    let has_lost_a_name =
        gateway.ports.get(&port).is_some_and(|it| it.hostnames.iter().any(takes_a_name));
    if !terms.has_mistake && !is_refused && !has_lost_a_name {
        return None;
    }
    let mut source_lists = terms.source_lists.clone();
    source_lists.add_within_limit(gateway.spec.source_lists.iter().cloned());
    Some(Hold {
        target,
        hosts,
        source_lists,
        pods: terms.pods.clone(),
        has_mistake: terms.has_mistake,
    })
}
