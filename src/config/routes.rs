//! Static routes, from `--route` and from the file.

use std::collections::HashMap;
use std::fmt;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, de};
use serde_saphyr::Spanned;

use super::source_lists;
use super::values::Text;
use crate::routing::{Host, Networks, RouteKey, RouteSpec, Source};

pub(crate) const DEFAULT_TENANT: &str = "default";

/// A route whose backends may still be names.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StaticRoute {
    pub(crate) spec: RouteSpec,
    pub(crate) backends: Box<[Target]>,
}

/// Parses the value of `--route`.
impl FromStr for StaticRoute {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, backends) = text.split_once('=').ok_or("write HOST=ADDR[,ADDR]")?;
        let Text(host) = host.parse()?;
        let backends = backends.split(',').map(|text| text.trim().parse());
        Ok(Self {
            spec: RouteSpec::new(
                RouteKey::Name(host, None),
                DEFAULT_TENANT.into(),
                "--route".into(),
            ),
            backends: backends.collect::<Result<_, _>>()?,
        })
    }
}

/// A backend as the user wrote it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Target {
    Address(SocketAddr),
    Name(BackendName, u16),
}

impl Target {
    pub(crate) fn name(&self) -> Option<&BackendName> {
        match self {
            Self::Address(_) => None,
            Self::Name(name, _) => Some(name),
        }
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || {
            let forms = "192.0.2.1:9142, [2001:db8::1]:9142 or node.internal:9142";
            format!("{text:?} is not a backend such as {forms}")
        };
        let (host, port) = text.rsplit_once(':').ok_or_else(invalid)?;
        let Port(port) = port.parse().map_err(|_| invalid())?;
        if let Ok(address) = text.parse() {
            return Ok(Self::Address(address));
        }
        Ok(Self::Name(host.parse().map_err(|()| invalid())?, port))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Name(name, port) => write!(f, "{name}:{port}"),
        }
    }
}

/// A name to look up, in lower case. Unlike a `Host` it keeps a final dot, which tells the resolver
/// to skip the search path.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct BackendName(Arc<str>);

impl BackendName {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for BackendName {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        match text.parse::<Host>() {
            Ok(host) if !host.is_wildcard() => Ok(Self(text.trim().to_ascii_lowercase().into())),
            _ => Err(()),
        }
    }
}

impl fmt::Display for BackendName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One item under `routes:`.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct RouteEntry {
    host: Option<Text<Host>>,
    port: Option<Text<Port>>,
    backends: Vec<Text<Target>>,
    tenant: Option<Text<Label>>,
    cluster: Option<Text<Label>>,
    #[serde(default)]
    proxy_protocol: bool,
    #[serde(default, deserialize_with = "source_lists::networks")]
    allow_sources: Option<Networks>,
    #[serde(default, deserialize_with = "source_lists::networks")]
    deny_sources: Option<Networks>,
}

#[derive(Clone)]
pub(super) struct Port(pub(super) u16);

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let port = text.parse().map(NonZeroU16::get);
        port.map(Self).map_err(|_| format!("{text:?} is not a port from 1 to 65535"))
    }
}

/// A tenant's or a cluster's name, which appears in logs and metric labels.
#[derive(Clone)]
pub(super) struct Label(pub(super) Arc<str>);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=253).contains(&text.len()) || text.contains(char::is_control) {
            return Err(format!("{text:?} is not a name of 1 to 253 printable characters"));
        }
        Ok(Self(text.into()))
    }
}

/// A file cut off after `routes:` must not pass for one with no routes.
pub(super) fn not_null<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Spanned<RouteEntry>>, D::Error> {
    Option::deserialize(deserializer)?
        .ok_or_else(|| de::Error::custom("`routes` has no value; write `routes: []` for none"))
}

/// Checks the entries and makes routes of them. An error is a line number and a cause.
pub(super) fn from_entries(
    entries: Vec<Spanned<RouteEntry>>,
    source: &Arc<str>,
) -> Result<Vec<StaticRoute>, (u64, String)> {
    let default_tenant = Arc::<str>::from(DEFAULT_TENANT);
    let mut lines = HashMap::new();
    let mut routes = Vec::with_capacity(entries.len());

    for Spanned { value: entry, referenced, .. } in entries {
        let line = referenced.line();
        let key = match (entry.host, entry.port.map(|Text(Port(port))| port)) {
            (Some(Text(host)), port) => RouteKey::Name(host, port),
            (None, Some(port)) => RouteKey::Port(port),
            (None, None) => return Err((line, "a route needs a `host` or a `port`".into())),
        };
        if entry.backends.is_empty() {
            return Err((line, format!("{key} has no backends")));
        }
        let earlier_line = lines.insert(key.clone(), line);
        if let Some(first) = earlier_line {
            return Err((line, format!("duplicate route {key}, first given on line {first}")));
        }
        let tenant = entry.tenant.map_or_else(|| default_tenant.clone(), |Text(Label(name))| name);
        let spec = RouteSpec {
            cluster: entry.cluster.map(|Text(Label(name))| name),
            proxy_protocol: entry.proxy_protocol,
            source_lists: source_lists::from_keys(entry.allow_sources, entry.deny_sources),
            ..RouteSpec::new(key, tenant, Source::Local(source.clone()))
        };
        let backends = entry.backends.into_iter().map(|Text(target)| target).collect();
        routes.push(StaticRoute { spec, backends });
    }
    Ok(routes)
}
