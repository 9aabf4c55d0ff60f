//! Why a name has no route, and which names are near it.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::routing::{
    Cluster, ClusterState, Host, Rejection, Route, RouteKey, RouteSpec, Table, spelling,
};

const MAX_NEAREST: usize = 5;

pub(super) fn why(
    name: &RouteKey,
    table: &Table,
    cluster: Option<&Cluster>,
    rejections: &[Rejection],
) -> Vec<String> {
    if table.built.is_none() {
        return vec!["The proxy is still loading its routes.".into()];
    }
    let mut reasons = Vec::new();
    if !rejections.is_empty() {
        reasons.push("Something asks for it, but is refused.".into());
    }
    reasons.extend(cluster.map(unknown_node));
    if let Some(host) = name.host() {
        reasons.extend(other_listeners(host, table));
        reasons.extend(passed_wildcards(host, table));
        reasons.extend(passed_gateway_routes(host, table));
        reasons.extend(full_name(host, table));
    }
    reasons
}

pub(super) fn forbidden_namespace(table: &Table) -> Option<String> {
    let namespace = table.forbidden_tenants.first()?;
    Some(format!("The proxy may not read namespace {namespace}, whose routes are missing."))
}

/// `listening` has every port that is open.
pub(super) fn wrong_port(
    name: &RouteKey,
    listening: &BTreeSet<u16>,
    table: &Table,
) -> Option<String> {
    let port = name.port()?;
    let goes_by_name =
        |port: &&u16| table.find(None, **port).is_none() && !table.gateway_ports.covers(**port);
    let by_name: Vec<_> = listening.iter().filter(goes_by_name).collect();
    let shown = by_name.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let is_gateways =
        table.gateway_ports.allotted.values().any(|it| it.port == port || it.target == port);
    match (name.host(), by_name.contains(&&port)) {
        _ if by_name.is_empty() || is_gateways => None,
        (None, true) => Some(format!("Port {port} routes by name, so ask about a name.")),
        (Some(_), false) => {
            Some(format!("The proxy routes no names on port {port}, but on {shown}."))
        }
        _ => None,
    }
}

/// Nearest first. Beside slips of the keyboard, it finds names with a label more or less.
pub(super) fn nearest(name: &RouteKey, table: &Table) -> Vec<String> {
    let near = table.routes().filter_map(|route| {
        let key = &route.spec.key;
        let distance = match (name.host(), key.host()) {
            (Some(asked), Some(known)) => distance(asked, known)?,
            (None, None) => spelling::slips(&name.to_string(), &key.to_string())?,
            _ => return None,
        };
        Some((distance, key))
    });
    let near: BTreeSet<_> = near.collect();
    near.into_iter().take(MAX_NEAREST).map(|(_, key)| key.to_string()).collect()
}

fn distance(asked: &Host, known: &Host) -> Option<usize> {
    let (asked, known) = match known.as_str().strip_prefix("*.") {
        Some(suffix) if asked.domains().any(|domain| domain == suffix) => return Some(1),
        Some(suffix) => (asked.parent()?, suffix),
        None => (asked.as_str(), known.as_str()),
    };
    let is_within = |short: &str, long: &str| {
        long.strip_suffix(short).is_some_and(|rest| rest.ends_with('.'))
            || long.strip_prefix(short).is_some_and(|rest| rest.starts_with('.'))
    };
    if is_within(asked, known) || is_within(known, asked) {
        return Some(asked.len().abs_diff(known.len()));
    }
    spelling::slips(asked, known)
}

fn unknown_node(cluster: &Cluster) -> String {
    let domain = &cluster.route.key;
    match cluster.state {
        ClusterState::Pending => {
            format!("No node of {domain} has answered yet, so none has a name.")
        }
        ClusterState::Fresh => format!("{domain} reports no node with this host id."),
        ClusterState::Stale => format!("No node of {domain} answers, so new nodes are not learnt."),
    }
}

fn other_listeners(host: &Host, table: &Table) -> Vec<String> {
    let routes = table.find_all(&RouteKey::Name(host.clone(), None));
    let place = |route: &Arc<Route>| match &route.spec.gateway {
        Some(port) => Some(port.to_string()),
        None => route.spec.key.port().map(|port| format!("port {port}")),
    };
    let places = routes.into_iter().filter_map(place);
    places.map(|place| format!("It has a route for clients that connect to {place}.")).collect()
}

/// The routes of a Gateway that would match, and that a pin or a listener keeps from the name.
fn passed_gateway_routes(host: &Host, table: &Table) -> Vec<String> {
    let name = host.as_str();
    let reason = |route: &Arc<Route>| {
        let (RouteSpec { key, source, .. }, port) = (&*route.spec, route.spec.gateway.as_ref()?);
        if !key.host()?.spans(name) || table.find(Some(name), port.target).is_some() {
            return None;
        }
        let why = match port.listener_for(name) {
            Some(listener) if table.pins.lets_serve(&route.spec, name) => {
                format!("goes to the listener for {listener}, which has no route for it")
            }
            _ => "is pinned to another namespace".into(),
        };
        Some(format!("{source} would match on {port}, but this name {why}."))
    };
    table.routes().filter_map(reason).take(MAX_NEAREST).collect()
}

fn passed_wildcards(host: &Host, table: &Table) -> Option<String> {
    let is_pinned =
        table.wildcards_over(host).find(|it| !table.pins.lets_serve(&it.spec, host.as_str()));
    if let Some(wildcard) = is_pinned {
        let key = &wildcard.spec.key;
        return Some(format!("{key} would match, but this name is pinned to another namespace."));
    }
    let parents = host.domains().skip(1).filter_map(|domain| domain.parse().ok());
    let higher =
        parents.flat_map(|parent: Host| table.wildcards_over(&parent).next().cloned()).next()?;
    Some(format!("{} does not match, because a wildcard stands for one label.", higher.spec.key))
}

fn full_name(host: &Host, table: &Table) -> Option<String> {
    if !host.is_bare_host_id() {
        return None;
    }
    let mut hosts = table.routes().filter_map(|route| route.spec.key.host());
    let full = hosts.find(|known| known.host_id().as_ref() == Some(host))?;
    Some(format!("{full} has a route, but the host id alone needs --bare-host-ids."))
}
