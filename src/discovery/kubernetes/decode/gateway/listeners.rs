//! A Gateway's listeners, and why any of them can't be served.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::Deserialize;

use crate::discovery::kubernetes::gateway::model::{AllowedNamespaces, Listener, Refusal};
use crate::kube_client::api::GATEWAY_GROUP;
use crate::kube_client::selector::Selector;
use crate::routing::{Host, ObjectKind, Protocol};

const UNSUPPORTED_VALUE: &str = "UnsupportedValue";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Fields {
    name: String,
    port: u16,
    protocol: String,
    hostname: Option<String>,
    tls: Tls,
    allowed_routes: AllowedRoutes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tls {
    mode: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AllowedRoutes {
    namespaces: Namespaces,
    kinds: Vec<Kind>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Namespaces {
    from: Option<String>,
    selector: Option<LabelSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Kind {
    group: Option<String>,
    kind: String,
}

pub(super) fn decode(all: &[Fields]) -> Vec<Listener> {
    all.iter().map(|fields| listener(fields, all)).collect()
}

fn listener(fields: &Fields, all: &[Fields]) -> Listener {
    let (protocol, hostname) = (protocol(fields), hostname(fields));
    let namespaces = namespaces(&fields.allowed_routes.namespaces);
    let refusals = [protocol.as_ref().err(), hostname.as_ref().err(), namespaces.as_ref().err()];
    let refusal = refusals.into_iter().flatten().next().cloned().or_else(|| conflict(fields, all));

    let protocol = protocol.ok();
    let own_kind = protocol.map(|protocol| match protocol {
        Protocol::Tls => ObjectKind::TlsRoute,
        Protocol::Tcp => ObjectKind::TcpRoute,
    });
    let is_own = |Kind { group, kind }: &Kind| {
        group.as_ref().is_none_or(|group| group == GATEWAY_GROUP)
            && own_kind.is_some_and(|own| own.name() == kind)
    };
    let kinds = &fields.allowed_routes.kinds;
    Listener {
        name: fields.name.as_str().into(),
        port: fields.port,
        protocol,
        hostname: hostname.unwrap_or_default(),
        namespaces: namespaces.unwrap_or(AllowedNamespaces::None),
        route_kind: own_kind.filter(|_| kinds.is_empty() || kinds.iter().any(is_own)),
        invalid_kinds: kinds.iter().filter(|it| !is_own(it)).map(|it| it.kind.clone()).collect(),
        refusal,
    }
}

fn protocol(Fields { protocol, tls, .. }: &Fields) -> Result<Protocol, Refusal> {
    match (protocol.as_str(), tls.mode.as_str()) {
        ("TCP", _) => Ok(Protocol::Tcp),
        ("TLS", "Passthrough") => Ok(Protocol::Tls),
        ("TLS", _) => {
            let message = "messina never decrypts, so tls.mode must be Passthrough";
            Err(Refusal::new(UNSUPPORTED_VALUE, message))
        }
        _ => {
            let message = format!("messina serves the protocols TLS and TCP, and not {protocol}");
            Err(Refusal::new("UnsupportedProtocol", message))
        }
    }
}

fn hostname(fields: &Fields) -> Result<Option<Host>, Refusal> {
    let parsed = fields.hostname.as_deref().map(str::parse::<Host>).transpose();
    parsed.map_err(|error| Refusal::new(UNSUPPORTED_VALUE, error.to_string()))
}

fn namespaces(Namespaces { from, selector }: &Namespaces) -> Result<AllowedNamespaces, Refusal> {
    let invalid = |why: &str| Refusal::new(UNSUPPORTED_VALUE, format!("allowedRoutes: {why}"));
    match (from.as_deref(), selector) {
        (None | Some("Same"), _) => Ok(AllowedNamespaces::Same),
        (Some("All"), _) => Ok(AllowedNamespaces::All),
        (Some("Selector"), None) => Err(invalid("from: Selector needs a selector")),
        (Some("Selector"), Some(selector)) => {
            let selector = Selector::new(selector.clone()).map_err(|why| invalid(&why))?;
            Ok(AllowedNamespaces::Selected(selector))
        }
        (Some(_), _) => Ok(AllowedNamespaces::None),
    }
}

/// A TCP listener needs its port to itself, and the specification lets neither side win.
fn conflict(own: &Fields, all: &[Fields]) -> Option<Refusal> {
    let is_rival = |other: &&Fields| {
        other.port == own.port
            && other.name != own.name
            && other.protocol != "UDP"
            && (own.protocol == "TCP" || other.protocol == "TCP")
    };
    let rival = &all.iter().find(is_rival)?.name;
    let message =
        format!("listener {rival} has port {} too, and a TCP listener can't share", own.port);
    Some(Refusal::new(Listener::PROTOCOL_CONFLICT, message))
}
