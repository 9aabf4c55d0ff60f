//! Prints `messina routes NAME`.

use std::net::IpAddr;

use super::columns::align;
use super::tables::{self, networks, route_name};
use crate::admin::explain::{Explanation, Limits, Match};
use crate::admin::json::{Backend, Share};
use crate::telemetry::text::escaped;

pub(super) fn describe(explanation: Explanation, client: Option<IpAddr>) -> String {
    let Explanation { name, matches, refused, cluster, why_not, nearest, in_doubt } = explanation;
    let mut parts: Vec<_> = matches.iter().map(|found| describe_match(found, client)).collect();
    if matches.is_empty() {
        let mut fields = vec![("Name", vec![name]), ("Route", vec!["none".into()])];
        fields.extend([("Why", why_not), ("Nearest", or_none(nearest))]);
        parts.push(labelled(fields));
    }
    parts.extend(cluster.map(|cluster| tables::clusters(vec![cluster])));
    if !refused.is_empty() {
        parts.push(tables::refused(refused));
    }
    if in_doubt {
        parts.push("warning: a Kubernetes watch is behind, so this may be out of date".into());
    }
    parts.join("\n\n")
}

fn describe_match(found: &Match, client: Option<IpAddr>) -> String {
    let Match { route, why, suspended, limits, admits_client } = found;
    let suspension = if *suspended { " (suspended, so every client is refused)" } else { "" };
    let lists = route.source_lists.iter().map(|list| match &*list.kind {
        "unreadable" => "unreadable, so no new client is admitted".into(),
        kind if list.networks.is_empty() => format!("{kind} nobody"),
        kind => format!("{kind} {}", networks(list)),
    });
    let verdict = client.zip(*admits_client).map(|(client, is_admitted)| match is_admitted {
        true => format!("{client} passes the source lists"),
        false => format!("{client} is kept out by a source list"),
    });
    let header = route.proxy_protocol.then(|| "sent to the backend".to_owned());
    let fields = labelled(vec![
        ("Route", vec![route_name(route)]),
        ("Source", vec![route.source.clone()]),
        ("Why", why.clone()),
        ("Tenant", vec![format!("{}{suspension}", route.tenant)]),
        ("Source lists", or_none(lists.collect())),
        ("Client", verdict.into_iter().collect()),
        ("Limits", describe_limits(limits)),
        ("Weights", route.shares.iter().map(describe_share).collect()),
        ("PROXY header", header.into_iter().collect()),
    ]);
    if route.backends.is_empty() {
        return format!("{fields}\n\nIt has no backend, so every client is refused.");
    }
    let rows = route.backends.iter().map(|backend @ Backend { address, health, .. }| {
        [address.clone(), health.clone(), backend.connections.to_string(), detail(backend)]
    });
    format!("{fields}\n\n{}", align(["BACKEND", "HEALTH", "CONNECTIONS", "DETAIL"], rows))
}

fn describe_share(Share { weight, backends }: &Share) -> String {
    let backends: Vec<_> = backends.iter().map(ToString::to_string).collect();
    match &backends[..] {
        [] => format!("{weight} refused, for want of a backend"),
        _ => format!("{weight} to {}", backends.join(", ")),
    }
}

fn detail(backend: &Backend) -> String {
    let meaning = match &*backend.health {
        "withheld" => "gets no new clients: it is unready or terminating, or its object is refused",
        "fallback" => "tried after those that are up",
        "unresolved" => "its name has no address",
        _ => return tables::fault(backend),
    };
    meaning.into()
}

fn describe_limits(limits: &Limits) -> Vec<String> {
    let open = |open, max, whose| {
        let is_full = if open >= max { ", so new clients are refused" } else { "" };
        format!("{open} of {max} connections {whose}{is_full}")
    };
    let mut lines = vec![
        open(limits.tenant_connections, limits.max_tenant_connections, "for the tenant"),
        open(limits.connections, limits.max_connections, "in all"),
    ];
    let Limits { max_client_connections, max_tenant_rate, max_tenant_bytes_per_second, .. } =
        limits;
    lines.extend(max_client_connections.map(|max| format!("{max} connections from each address")));
    lines.extend(max_tenant_rate.map(|max| format!("{max} new connections a second")));
    lines.extend(max_tenant_bytes_per_second.map(|max| format!("{max} bytes a second each way")));
    lines
}

fn or_none(lines: Vec<String>) -> Vec<String> {
    if lines.is_empty() { vec!["none".into()] } else { lines }
}

/// A field with no lines is left out.
fn labelled(fields: Vec<(&str, Vec<String>)>) -> String {
    let mut text = Vec::new();
    for (label, lines) in fields {
        let mut label = format!("{label}:");
        for line in lines {
            text.push(format!("{:<15}{}", std::mem::take(&mut label), escaped(&line)));
        }
    }
    text.join("\n")
}
