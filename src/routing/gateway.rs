//! The ports that are allotted to Gateways. Each has routes of its own, and sees no others.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::name::domains;
use super::names::Names;
use super::{Host, Route, Source};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct GatewayPorts {
    /// No port in it leads to any route but a Gateway's, even while no Gateway has the port.
    pub(crate) range: Option<RangeInclusive<u16>>,
    /// By the port that we listen on.
    pub(crate) allotted: BTreeMap<u16, Arc<GatewayPort>>,
}

/// One port of one Gateway. Several TLS listeners may share it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct GatewayPort {
    pub(crate) gateway: Source,
    pub(crate) uid: Arc<str>,
    pub(crate) protocol: Protocol,
    /// The one that clients dial.
    pub(crate) port: u16,
    /// The one that we listen on.
    pub(crate) target: u16,
    /// Those of its listeners that have one.
    pub(crate) hostnames: BTreeSet<Host>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Protocol {
    Tls,
    Tcp,
}

impl GatewayPorts {
    pub(crate) fn covers(&self, port: u16) -> bool {
        self.range.as_ref().is_some_and(|range| range.contains(&port))
    }

    /// Whether the same Gateway still has this port's target.
    pub(crate) fn has(&self, port: &GatewayPort) -> bool {
        self.allotted
            .get(&port.target)
            .is_some_and(|now| (&now.uid, now.port) == (&port.uid, port.port))
    }
}

impl GatewayPort {
    /// The hostname of the listener that gets this name's clients. That is the most specific one.
    pub(crate) fn listener_for(&self, name: &str) -> Option<&Host> {
        let covering = self.hostnames.iter().filter(|hostname| hostname.spans(name));
        covering.max_by_key(|hostname| hostname.specificity())
    }

    /// The routes that match a name, most specific first. Those of a less specific listener than
    /// the name's own are left out.
    pub(super) fn matches<'t>(
        &self,
        names: &'t Names,
        name: &str,
    ) -> impl Iterator<Item = &'t Arc<Route>> {
        let listener = self.listener_for(name);
        let is_within = move |suffix: &&str| {
            listener
                .is_none_or(|it| it.wildcard_suffix().is_some_and(|own| own.len() <= suffix.len()))
        };
        let suffixes = domains(name).skip(1).take_while(is_within);
        names.exact.get(name).into_iter().chain(suffixes.filter_map(|it| names.wildcards.get(it)))
    }
}

impl fmt::Display for GatewayPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {}", self.port, self.gateway)
    }
}
