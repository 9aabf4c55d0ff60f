//! Which listeners a route attaches to, and for which names. It is pure.

use super::index::{Gateways, OurGateway};
use super::model::{AllowedNamespaces, Listener, ParentRef, Refusal, Route};
use crate::kube_client::selector::Labels;
use crate::routing::{Host, ObjectKind};

/// What becomes of one of a route's references to a Gateway of ours.
pub(super) struct Attachment<'a> {
    pub(super) parent: &'a ParentRef,
    pub(super) gateway: &'a OurGateway,
    /// Never an empty list.
    pub(super) listeners: Result<Vec<&'a Listener>, Refusal>,
}

/// A name that both a route and a listener cover.
pub(super) struct Intersection<'a> {
    pub(super) host: &'a Host,
    /// That of the route's own hostname.
    pub(super) specificity: u8,
}

/// `labels` are those of the route's namespace. Without them, no selector admits the route.
pub(super) fn attach<'a>(
    route: &'a Route,
    labels: Option<&Labels>,
    gateways: &'a Gateways,
) -> Vec<Attachment<'a>> {
    let attach_to = |parent: &'a ParentRef| {
        let gateway = gateways.get(&parent.gateway)?;
        Some(Attachment { parent, gateway, listeners: listeners(route, labels, parent, gateway) })
    };
    route.parents.iter().filter_map(attach_to).collect()
}

pub(super) fn intersections<'a>(
    route: &'a Route,
    listener: &'a Listener,
) -> impl Iterator<Item = Intersection<'a>> {
    route.hostnames.iter().filter_map(move |own| {
        let host = match &listener.hostname {
            None => own,
            Some(theirs) if theirs.spans(own.as_str()) => own,
            Some(theirs) if own.spans(theirs.as_str()) => theirs,
            Some(_) => return None,
        };
        Some(Intersection { host, specificity: own.specificity() })
    })
}

fn listeners<'a>(
    route: &Route,
    labels: Option<&Labels>,
    parent: &ParentRef,
    gateway: &'a OurGateway,
) -> Result<Vec<&'a Listener>, Refusal> {
    let is_named = |listener: &Listener| {
        parent.section.as_ref().is_none_or(|name| *name == listener.name)
            && parent.port.is_none_or(|port| port == listener.port)
    };
    let allows_namespace = |listener: &Listener| match &listener.namespaces {
        AllowedNamespaces::Same => route.namespace() == gateway.spec.namespace(),
        AllowedNamespaces::All => true,
        AllowedNamespaces::Selected(selector) => labels.is_some_and(|it| selector.matches(it)),
        AllowedNamespaces::None => false,
    };
    let shares_a_name = |listener: &Listener| {
        route.kind == ObjectKind::TcpRoute || intersections(route, listener).next().is_some()
    };

    let mut left: Vec<_> = gateway.spec.listeners.iter().collect();
    let mut keep = |test: &dyn Fn(&Listener) -> bool, reason, message: &str| {
        left.retain(|listener| test(listener));
        if left.is_empty() { Err(Refusal::new(reason, message)) } else { Ok(()) }
    };
    keep(&is_named, "NoMatchingParent", "no listener has that sectionName and port")?;
    let takes_kind = |listener: &Listener| listener.route_kind == Some(route.kind);
    keep(&takes_kind, "NotAllowedByListeners", "no listener takes this kind of route")?;
    keep(&allows_namespace, "NotAllowedByListeners", "no listener allows this namespace")?;
    keep(&shares_a_name, "NoMatchingListenerHostname", "no listener covers any of its hostnames")?;
    Ok(left)
}
