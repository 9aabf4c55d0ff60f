//! The JSON of /routes/explain: what becomes of a client that asks for one name, and why.

mod missing;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::{Admin, json};
use crate::routing::{self, Host, Rejection, RouteKey, RouteKind, RouteSpec, Source, Table};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Explanation {
    pub(crate) name: String,
    /// There are several if some listeners have a route of their own for the name.
    pub(crate) matches: Vec<Match>,
    /// The objects that ask for the name and are not served as written.
    pub(crate) refused: Vec<json::Refused>,
    /// The cluster that the name belongs to, if that finds its own nodes.
    pub(crate) cluster: Option<json::Cluster>,
    /// These two are empty if there is a match.
    pub(crate) why_not: Vec<String>,
    pub(crate) nearest: Vec<String>,
    /// A Kubernetes watch is behind, so all of this may be out of date.
    pub(crate) in_doubt: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Match {
    pub(crate) route: json::Route,
    pub(crate) why: Vec<String>,
    pub(crate) suspended: bool,
    pub(crate) limits: Limits,
    /// Whether the source lists admit the client that was asked about.
    pub(crate) admits_client: Option<bool>,
}

/// `None` is unlimited.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Limits {
    pub(crate) tenant_connections: usize,
    pub(crate) max_tenant_connections: usize,
    pub(crate) connections: usize,
    pub(crate) max_connections: usize,
    pub(crate) max_client_connections: Option<usize>,
    pub(crate) max_tenant_rate: Option<u32>,
    pub(crate) max_tenant_bytes_per_second: Option<u64>,
}

pub(super) struct Question {
    name: RouteKey,
    client: Option<IpAddr>,
}

impl Question {
    pub(super) fn parse(query: &str) -> Result<Self, String> {
        let (mut name, mut client) = (None, None);
        for (parameter, value) in form_urlencoded::parse(query.as_bytes()) {
            let not_an_address = |_| format!("{value:?} is not an IP address");
            match &*parameter {
                "name" => name = Some(value.parse()?),
                "client" => client = Some(value.parse().map_err(not_an_address)?),
                _ => return Err(format!("unknown parameter {parameter:?}")),
            }
        }
        Ok(Self { name: name.ok_or("give the name to explain, as in ?name=example.com")?, client })
    }
}

pub(super) fn explain(admin: &Admin, Question { name, client }: &Question) -> Explanation {
    let table = admin.table.load();
    let listening: BTreeSet<_> =
        admin.listeners.sockets().iter().map(|(it, _)| it.port()).collect();
    // With none, the proxy is starting or draining, and the table is all that there is to tell of.
    let is_closed = |port: &u16| !listening.is_empty() && !listening.contains(port);
    let closed_port = name.port().filter(is_closed);
    let mut routes = table.find_all(name);
    routes.retain(|route| closed_port.is_none() || route.spec.key.port().is_some());
    let rejections = table.rejections().cloned().chain(json::unbound(admin, &table));
    let rejections: Vec<_> = rejections.filter(|rejection| rejection.is_about(name)).collect();

    let open = json::open_connections(admin);
    let matches = routes.iter().map(|route| Match {
        route: json::describe(route, &table, open.get(&route.spec.key)),
        why: why(name, &route.spec, &rejections),
        suspended: table.is_suspended(&route.spec),
        limits: limits(admin, &table, route),
        admits_client: client.map(|client| table.admits(&route.spec, client)),
    });
    let cluster = name.host().and_then(|host| cluster_of(host, &table));
    let (mut why_not, mut nearest) = (Vec::new(), Vec::new());
    if routes.is_empty() {
        why_not.extend(json::failed_reload(admin));
        why_not.extend(missing::wrong_port(name, &listening, &table));
        why_not.extend(missing::why(name, &table, cluster, &rejections));
        if why_not.is_empty() {
            why_not.push("No flag, config file or watched Kubernetes object asks for it.".into());
        }
        why_not.extend(missing::forbidden_namespace(&table));
        nearest = missing::nearest(name, &table);
    }
    Explanation {
        name: name.to_string(),
        matches: matches.collect(),
        refused: rejections.iter().map(json::describe_rejection).collect(),
        cluster: cluster.map(json::describe_cluster),
        why_not,
        nearest,
        in_doubt: admin.table.is_in_doubt(),
    }
}

fn why(name: &RouteKey, spec: &RouteSpec, rejections: &[Rejection]) -> Vec<String> {
    let mut reasons = vec![how_it_matches(name, spec)];
    if let Some(port) = &spec.gateway {
        let target = port.target;
        reasons.push(format!("It is only for clients of {port}, who arrive on port {target}."));
    } else if let RouteKey::Name(_, Some(port)) = spec.key {
        reasons.push(format!("This route is only for clients that connect to port {port}."));
    }
    let contests = rejections.iter().filter_map(|rejection| {
        let precedence = rejection.precedence_of(&spec.source)?;
        Some(format!("It beats {}, because {precedence}.", rejection.source))
    });
    reasons.extend(contests);
    reasons.dedup();
    reasons
}

fn how_it_matches(name: &RouteKey, spec: &RouteSpec) -> String {
    let source = &spec.source;
    let Some(host) = spec.key.host() else {
        return format!("{source} asks for this port, so its clients need no server name.");
    };
    match (spec.kind, source) {
        _ if name.host() != Some(host) => {
            format!(
                "No route has this exact name, so it goes to the wildcard that {source} asks for."
            )
        }
        (RouteKind::Node, _) => {
            format!("A node of the cluster in {source} has reported this host id.")
        }
        (RouteKind::Cluster, _) => {
            format!("It is the domain of the cluster in {source}, and leads to any of its nodes.")
        }
        (RouteKind::Plain, _) if host.is_bare_host_id() => {
            format!("{source} asks for this host id, or for a node's name that begins with it.")
        }
        (RouteKind::Plain, Source::Local(_)) => format!("This exact name is written in {source}."),
        (RouteKind::Plain, Source::Object(_)) => format!("{source} asks for this exact name."),
    }
}

fn limits(admin: &Admin, table: &Table, route: &routing::Route) -> Limits {
    let (tenant, capacity) = (&route.tenant, admin.proxy.stats().capacity);
    let tenants = admin.shared_state.tenants();
    Limits {
        tenant_connections: tenant.stats.open.load(Relaxed),
        max_tenant_connections: table.limits.tenant_connections(&tenant.name, capacity),
        connections: tenants.iter().map(|tenant| tenant.stats.open.load(Relaxed)).sum(),
        max_connections: table.limits.total(capacity),
        max_client_connections: table.limits.per_client,
        max_tenant_rate: table.limits.tenant_rate(&tenant.name).map(Into::into),
        max_tenant_bytes_per_second: tenant.bandwidth.limit().map(Into::into),
    }
}

/// The cluster that has this name as its domain, as a name under that, or as a node's host id.
fn cluster_of<'a>(host: &Host, table: &'a Table) -> Option<&'a routing::Cluster> {
    let has_domain = |cluster: &&routing::Cluster| {
        cluster.route.key.host().is_some_and(|domain| {
            domain == host
                || (host.leading_host_id().is_some() && host.parent() == Some(domain.as_str()))
        })
    };
    let host_id = host.as_str().parse::<uuid::Uuid>().ok();
    let has_node = |cluster: &&routing::Cluster| {
        let is_served = || {
            table.routes_of(&cluster.route.tenant).iter().any(|it| it.spec.key.host() == Some(host))
        };
        cluster.nodes.iter().any(|node| Some(node.host_id) == host_id) && is_served()
    };
    table.clusters.values().find(|cluster| has_domain(cluster) || has_node(cluster))
}
