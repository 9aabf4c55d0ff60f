//! The JSON of /routes and /connections.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Admin;
use super::filter::Filter;
use crate::proxy::Registry;
use crate::routing::{self, Condition, Digest, Networks, Rejection, Role, RouteKey, Table};

const MAX_SHOWN_NETWORKS: usize = 16;

#[derive(Serialize, Deserialize)]
pub(crate) struct Routes {
    pub(crate) routes: Vec<Route>,
    pub(crate) refused: Vec<Refused>,
    /// Earlier releases have none.
    #[serde(default)]
    pub(crate) clusters: Vec<Cluster>,
    /// The tenants that are suspended. Earlier releases have none.
    #[serde(default)]
    pub(crate) suspended: Vec<String>,
    /// Likely mistakes in the config. Earlier releases have neither of these.
    #[serde(default)]
    pub(crate) warnings: Vec<String>,
    /// Of the routes that are listed.
    pub(crate) digest: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Cluster {
    pub(crate) domain: String,
    pub(crate) tenant: String,
    pub(crate) source: String,
    /// `pending`, `fresh` or `stale`.
    pub(crate) state: String,
    pub(crate) error: Option<String>,
    pub(crate) nodes: Vec<Node>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Node {
    pub(crate) host_id: String,
    pub(crate) address: Option<SocketAddr>,
    pub(crate) datacenter: String,
    pub(crate) up: bool,
    pub(crate) error: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Route {
    pub(crate) host: Option<String>,
    pub(crate) port: Option<u16>,
    pub(crate) tenant: String,
    pub(crate) cluster: Option<String>,
    pub(crate) source: String,
    pub(crate) proxy_protocol: bool,
    pub(crate) connections: usize,
    pub(crate) backends: Vec<Backend>,
    /// A client must pass them all. The tenant's come first. Earlier releases have none.
    #[serde(default)]
    pub(crate) source_lists: Vec<SourceList>,
    pub(crate) digest: Option<u64>,
    /// Present for a TLSRoute or a TCPRoute. `port` is then the one that is allotted to it.
    pub(crate) gateway: Option<Gateway>,
    /// Empty unless new clients are divided among several Services.
    #[serde(default)]
    pub(crate) shares: Vec<Share>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Gateway {
    pub(crate) source: String,
    /// The one that clients dial.
    pub(crate) port: u16,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Share {
    pub(crate) weight: u32,
    pub(crate) backends: Vec<SocketAddr>,
}

/// Thousands of routes may share one long list, so only its start is shown.
#[derive(Serialize, Deserialize)]
pub(crate) struct SourceList {
    /// `allow`, `deny` or `unreadable`; or `allow_new` or `deny_new`, which close no connection.
    pub(crate) kind: String,
    pub(crate) networks: Vec<String>,
    /// How many networks are not shown.
    pub(crate) more: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Backend {
    pub(crate) address: String,
    /// `up`, `suspect`, `failing`, `fallback`, `withheld` or `unresolved`.
    pub(crate) health: String,
    /// It is failing, and this route has a backend that is not. Earlier releases don't say.
    #[serde(default)]
    pub(crate) ejected: bool,
    /// Why it is suspect or failing.
    pub(crate) detail: Option<String>,
    /// Those that came through this route.
    pub(crate) connections: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Refused {
    pub(crate) tenant: String,
    pub(crate) source: String,
    pub(crate) reason: String,
    pub(crate) detail: String,
    /// What stands in the way of a claim that is otherwise good.
    pub(crate) waits_for: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Connection {
    pub(crate) tenant: String,
    pub(crate) client: SocketAddr,
    pub(crate) port: u16,
    pub(crate) name: Option<String>,
    pub(crate) backend: SocketAddr,
    pub(crate) age_seconds: f64,
    pub(crate) bytes_to_backend: u64,
    pub(crate) bytes_to_client: u64,
    /// Earlier releases have none of these.
    pub(crate) id: Option<String>,
    pub(crate) started: Option<String>,
    pub(crate) longest_wait_seconds: Option<f64>,
    /// Our end of the connection to the backend. It is also missing if a worker is stuck, as are
    /// those below.
    pub(crate) source: Option<SocketAddr>,
    pub(crate) idle_seconds: Option<f64>,
    pub(crate) client_rtt_seconds: Option<f64>,
    pub(crate) backend_rtt_seconds: Option<f64>,
}

pub(super) fn routes(admin: &Admin, tenant: Option<&str>) -> Routes {
    let is_wanted = |name: &str| tenant.is_none_or(|tenant| tenant == name);
    let open = open_connections(admin);
    let table = admin.table.load();
    let (mut routes, mut refused): (Vec<_>, Vec<_>) = match tenant {
        Some(name) => (table.routes_of(name).iter().collect(), table.rejections_of(name).to_vec()),
        None => (table.routes().collect(), table.rejections().cloned().collect()),
    };
    let digest = Some(routes.iter().map(|route| route.digest).sum::<Digest>().number());
    routes.sort_by_key(|route| (&route.spec.tenant, &route.spec.key));
    let routes = routes.into_iter().map(|route| describe(route, &table, open.get(&route.spec.key)));

    refused.extend(unbound(admin, &table).filter(|rejection| is_wanted(&rejection.tenant)));
    let refused = refused.iter().map(describe_rejection).collect();
    let clusters = table.clusters.values().filter(|cluster| is_wanted(&cluster.route.tenant));
    let clusters = clusters.map(describe_cluster).collect();
    let suspended =
        table.suspended_tenants.iter().filter(|name| is_wanted(name)).cloned().collect();
    let unused = table.unused_tenants();
    let unused = unused.filter(|it| is_wanted(it.name) || it.nearest.is_some_and(is_wanted));
    let warnings = unused.map(|unused| unused.to_string()).chain(failed_reload(admin)).collect();
    Routes { routes: routes.collect(), refused, clusters, suspended, warnings, digest }
}

pub(super) fn failed_reload(admin: &Admin) -> Option<String> {
    let text = "The config file failed to reload, so its last good routes stand. `messina check` says why.";
    admin.metrics.last_reload_failed.load(Relaxed).then(|| text.into())
}

/// How many each route has to each backend.
pub(super) fn open_connections(admin: &Admin) -> HashMap<RouteKey, HashMap<SocketAddr, usize>> {
    let mut open = HashMap::<RouteKey, HashMap<SocketAddr, usize>>::new();
    for connection in admin.registry.snapshot() {
        if let Some((route, backend)) = connection.link() {
            let by_backend = open.entry(route.spec.key.clone()).or_default();
            *by_backend.entry(backend.address).or_default() += 1;
        }
    }
    open
}

pub(super) fn describe_rejection(rejection: &Rejection) -> Refused {
    Refused {
        tenant: rejection.tenant.to_string(),
        source: rejection.source.to_string(),
        reason: rejection.kind.label().into(),
        detail: rejection.kind.to_string(),
        waits_for: rejection.kind.waits_for(),
    }
}

pub(super) fn describe_cluster(cluster: &routing::Cluster) -> Cluster {
    let node = |node: &routing::ClusterNode| Node {
        host_id: node.host_id.to_string(),
        address: node.endpoints.first().map(|endpoint| endpoint.address),
        datacenter: node.datacenter.clone(),
        up: node.is_up,
        error: node.error.clone(),
    };
    Cluster {
        domain: cluster.route.key.to_string(),
        tenant: cluster.route.tenant.to_string(),
        source: cluster.route.source.to_string(),
        state: cluster.state.label().into(),
        error: cluster.error.clone(),
        nodes: cluster.nodes.iter().map(node).collect(),
    }
}

/// `open` counts the route's connections to each backend.
pub(super) fn describe(
    route: &routing::Route,
    table: &Table,
    open: Option<&HashMap<SocketAddr, usize>>,
) -> Route {
    let spec = &route.spec;
    let ejected: HashSet<_> = route.backends.ejected().map(|backend| backend.address).collect();
    let backends = route.backends().map(|(role, backend)| {
        let condition = backend.condition();
        let health = match (role, condition) {
            (Role::Withheld, _) => "withheld",
            (_, Condition::Failing(_)) => "failing",
            (_, Condition::Suspect(_)) => "suspect",
            (Role::Fallback, Condition::Up) => "fallback",
            (Role::Preferred, Condition::Up) => "up",
        };
        Backend {
            address: backend.address.to_string(),
            health: health.into(),
            ejected: ejected.contains(&backend.address),
            detail: condition.fault().map(|fault| fault.to_string()),
            connections: open.and_then(|open| open.get(&backend.address)).copied().unwrap_or(0),
        }
    });
    let unresolved = spec.unresolved.iter().map(|name| Backend {
        address: name.clone(),
        health: "unresolved".into(),
        ..Backend::default()
    });
    let (host, port) = match &spec.key {
        RouteKey::Name(host, port) => (Some(host.to_string()), *port),
        RouteKey::Port(port) => (None, Some(*port)),
    };
    Route {
        host,
        port,
        tenant: spec.tenant.to_string(),
        cluster: spec.cluster.as_deref().map(String::from),
        source: spec.source.to_string(),
        proxy_protocol: spec.proxy_protocol,
        connections: open.map_or(0, |open| open.values().sum()),
        backends: backends.chain(unresolved).collect(),
        source_lists: table.source_lists(spec).map(describe_source_list).collect(),
        digest: Some(route.digest.number()),
        gateway: (spec.gateway.as_ref())
            .map(|it| Gateway { source: it.gateway.to_string(), port: it.port }),
        shares: (spec.shares.iter())
            .map(|it| Share { weight: it.weight, backends: it.addresses.clone() })
            .collect(),
    }
}

fn describe_source_list(list: &routing::SourceList) -> SourceList {
    let all = || list.networks().into_iter().flat_map(Networks::iter);
    SourceList {
        kind: list.label().into(),
        networks: all().take(MAX_SHOWN_NETWORKS).map(ToString::to_string).collect(),
        more: all().count().saturating_sub(MAX_SHOWN_NETWORKS),
    }
}

/// The rejections of ports that could not be bound, which are in no table.
pub(super) fn unbound(admin: &Admin, table: &Table) -> impl Iterator<Item = Rejection> {
    admin.listeners.failures().into_iter().filter_map(|(address, error)| {
        if let Some(port) = table.gateway_ports.allotted.get(&address.port()) {
            return Some(Rejection::unbound_gateway(port, address, error));
        }
        let spec = &table.get(&RouteKey::Port(address.port()))?.spec;
        Some(Rejection::unbound(spec, address, error))
    })
}

/// By tenant, and then oldest first.
pub(super) fn connections(admin: &Admin, filter: &Filter) -> Vec<Connection> {
    let mut wanted = admin.registry.snapshot();
    wanted.retain(|connection| filter.matches(connection));
    let timings = Registry::measure(&wanted);
    let seconds = |time: Option<Duration>| time.map(|time| time.as_secs_f64());
    let relaying = wanted.iter().filter_map(|connection| {
        let timings = timings.get(&connection.id);
        // It may have ended, or gone to a successor, while the workers were asked.
        if timings.is_none() && admin.registry.get(connection.id).is_none() {
            return None;
        }
        let (route, backend) = connection.link()?;
        Some(Connection {
            tenant: route.spec.tenant.to_string(),
            client: connection.client(),
            port: connection.port,
            name: connection.name().map(String::from),
            backend: backend.address,
            age_seconds: connection.since.elapsed().as_secs_f64(),
            bytes_to_backend: connection.to_backend.get(),
            bytes_to_client: connection.to_client.get(),
            id: Some(connection.audit_id.to_string()),
            started: Some(connection.audit_id.started().to_string()),
            longest_wait_seconds: Some(connection.longest_wait.get().as_secs_f64()),
            source: connection.source(),
            idle_seconds: seconds(timings.and_then(|it| it.idle)),
            client_rtt_seconds: seconds(timings.and_then(|it| it.client_round_trip)),
            backend_rtt_seconds: seconds(timings.and_then(|it| it.backend_round_trip)),
        })
    });
    let mut listed: Vec<_> = relaying.collect();
    listed.sort_by(|a, b| a.tenant.cmp(&b.tenant));
    listed
}
