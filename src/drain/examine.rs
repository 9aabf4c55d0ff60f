//! Compares one live connection with the table.

use std::sync::Arc;

use super::orphans;
use super::pacer::ClusterKey;
use super::state::{ConnectionInfo, Link};
use crate::proxy::{CloseReason, Connection, SessionCommand};
use crate::routing::{Backend, Route, RouteSpec, Table};

/// A connection whose route has a new owner is told to follow it, and is that owner's at once.
pub(super) fn examine(connection: &Connection, table: &Table) -> ConnectionInfo {
    let (id, client) = (connection.id, connection.client().ip());
    let Some((mut route, mut backend)) = connection.link() else {
        let tenant = connection.route().map(|route| Arc::clone(&route.tenant.name));
        return ConnectionInfo { id, client, tenant, link: None };
    };
    let current_route = table.find(connection.name(), connection.port);
    if let Some(current_route) = current_route.filter(|current| !current.has_same_owner(&route))
        && let Some(same_backend) = current_route.backend_at(backend.address)
    {
        connection.send(SessionCommand::FollowRoute);
        route = Arc::clone(current_route);
        backend = Arc::clone(same_backend);
    }
    let link = Link {
        cluster: ClusterKey::of(&route),
        node: backend.node(),
        orphan_reason: orphan_reason(connection, table, &route, current_route, &backend),
    };
    ConnectionInfo { id, client, tenant: Some(Arc::clone(&route.tenant.name)), link: Some(link) }
}

/// `current_route` is the route that the connection's name would get now.
fn orphan_reason(
    connection: &Connection,
    table: &Table,
    route: &Arc<Route>,
    current_route: Option<&Arc<Route>>,
    backend: &Backend,
) -> Option<CloseReason> {
    if table.is_suspended(&route.spec) {
        return Some(CloseReason::Suspended);
    }
    let is_orphan = orphans::is_orphan(route, backend.address, current_route);
    let client = connection.client().ip();
    if orphans::is_denied(table, route, current_route.filter(|_| !is_orphan), client) {
        return Some(CloseReason::SourceDenied);
    }
    let current_spec = current_route.map(|route| &*route.spec);
    if !is_orphan {
        return None;
    }
    // Otherwise a tenant could make a mistake on purpose, and keep another's clients.
    let is_pinned_away = table.pins.takes_from(&route.spec, connection.name());
    let grace = match table.gateway_ports.covers(connection.port) {
        _ if is_pinned_away => Grace::None,
        true => grace_on_gateway(connection, table, &route.spec, current_spec, backend),
        false => grace_for_mistake(connection, table, &route.spec, current_spec, backend),
    };
    match grace {
        Grace::Spared => return None,
        Grace::Forbidden => return Some(CloseReason::SourceDenied),
        Grace::None if table.forbidden_tenants.contains(&route.spec.tenant) => return None,
        Grace::None => {}
    }
    let has_route = current_spec.is_some_and(|current| current.tenant == route.spec.tenant);
    Some(if has_route { CloseReason::BackendRemoved } else { CloseReason::RouteRemoved })
}

/// Whether an orphan is left alone.
enum Grace {
    None,
    Spared,
    /// It would be spared, but a source list forbids its client.
    Forbidden,
}

fn grace_for_mistake(
    connection: &Connection,
    table: &Table,
    own: &RouteSpec,
    current: Option<&RouteSpec>,
    backend: &Backend,
) -> Grace {
    if !table.mistakes.spare(own, current, backend.address.ip()) {
        return Grace::None;
    }
    if table.mistakes.forbid(own, current, connection.client().ip()) {
        Grace::Forbidden
    } else {
        Grace::Spared
    }
}

fn grace_on_gateway(
    connection: &Connection,
    table: &Table,
    own: &RouteSpec,
    current: Option<&RouteSpec>,
    backend: &Backend,
) -> Grace {
    let has_gone_to_another = current.is_some_and(|current| current.tenant != own.tenant);
    let Some(mistakes) = table.mistakes.of(&own.tenant).filter(|_| !has_gone_to_another) else {
        return Grace::None;
    };
    match mistakes.hold_for(connection.name(), connection.port, backend.address.ip()) {
        Some(hold) if hold.source_lists.forbids(connection.client().ip()) => Grace::Forbidden,
        Some(_) => Grace::Spared,
        None if mistakes.on_gateways.covers_all => Grace::Spared,
        None => Grace::None,
    }
}
