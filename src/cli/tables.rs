//! The tables that `messina routes` prints.

use super::columns::align;
use crate::admin::json::{Backend, Cluster, Refused, Route, SourceList};

pub(super) fn routes(routes: &[Route]) -> String {
    let heading = ["TENANT", "ROUTE", "BACKEND", "HEALTH", "CONNECTIONS", "SOURCE", "DETAIL"];
    align(heading, routes.iter().flat_map(route_rows))
}

pub(super) fn source_lists(routes: &[Route]) -> String {
    let rows = routes.iter().flat_map(|route| {
        let row = |list: &SourceList| {
            [route.tenant.clone(), route_name(route), list.kind.clone(), networks(list)]
        };
        route.source_lists.iter().map(row)
    });
    align(["TENANT", "ROUTE", "SOURCE LIST", "NETWORKS"], rows)
}

pub(super) fn clusters(clusters: Vec<Cluster>) -> String {
    align(
        ["TENANT", "CLUSTER", "STATE", "NODES UP", "DETAIL"],
        clusters.into_iter().map(cluster_row),
    )
}

pub(super) fn refused(refused: Vec<Refused>) -> String {
    align(["REFUSED", "REASON", "DETAIL"], refused.into_iter().map(refused_row))
}

pub(super) fn column(heading: &str, cells: Vec<String>) -> String {
    align([heading], cells.into_iter().map(|cell| [cell]))
}

pub(super) fn route_name(route: &Route) -> String {
    let dialled = route.gateway.as_ref().map(|gateway| gateway.port).or(route.port);
    let port = dialled.map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}{port}", route.host.as_deref().unwrap_or_default())
}

pub(super) fn networks(SourceList { networks, more, .. }: &SourceList) -> String {
    let more = if *more > 0 { format!(" and {more} more") } else { String::new() };
    networks.join(", ") + &more
}

pub(super) fn fault(Backend { ejected, detail, .. }: &Backend) -> String {
    let prefix = if *ejected { "ejected: " } else { "" };
    format!("{prefix}{}", detail.as_deref().unwrap_or_default())
}

/// One row for each backend, and one for a route with none.
fn route_rows(route: &Route) -> Vec<[String; 7]> {
    let name = route_name(route);
    let source = match &route.gateway {
        Some(gateway) => format!("{} on {}", route.source, gateway.source),
        None => route.source.clone(),
    };
    let placeholder = [Backend {
        address: "-".into(),
        health: "none".into(),
        connections: route.connections,
        ..Backend::default()
    }];
    let backends = if route.backends.is_empty() { &placeholder[..] } else { &route.backends };
    let row = |backend @ Backend { address, health, connections, .. }: &Backend| {
        let detail = fault(backend);
        [&route.tenant, &name, address, health, &connections.to_string(), &source, &detail]
            .map(String::clone)
    };
    backends.iter().map(row).collect()
}

fn cluster_row(Cluster { tenant, domain, state, error, nodes, .. }: Cluster) -> [String; 5] {
    let up = nodes.iter().filter(|node| node.up).count();
    let first_down = || {
        nodes.iter().find_map(|node| Some(format!("{}: {}", node.host_id, node.error.as_ref()?)))
    };
    let detail = error.or_else(first_down).unwrap_or_default();
    [tenant, domain, state, format!("{up} of {}", nodes.len()), detail]
}

fn refused_row(Refused { source, reason, detail, waits_for, .. }: Refused) -> [String; 3] {
    let waits_for = waits_for.map(|what| format!("; it waits for {what}")).unwrap_or_default();
    [source, reason, detail + &waits_for]
}
