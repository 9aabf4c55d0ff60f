//! The settings for the Gateway API.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};

use super::{ReloadableConfig, StartupConfig};

pub(super) const DEFAULT_CONTROLLER: &str = "messina/gateway-controller";

/// Below the node ports, and clear of the ports that ScyllaDB and Cassandra use.
pub(super) const DEFAULT_PORTS: RangeInclusive<u16> = 28000..=28999;

/// The defaults of Kubernetes and of Linux.
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;
const EPHEMERAL_PORTS: RangeInclusive<u16> = 32768..=60999;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct GatewayApi {
    pub(crate) controller_name: String,
    pub(crate) ports: RangeInclusive<u16>,
    /// Those that may have a Gateway. Empty means all.
    pub(crate) namespaces: Vec<String>,
    /// The labels and annotations in `spec.infrastructure` that may reach a Gateway's Service.
    pub(crate) infrastructure_keys: Vec<String>,
}

/// A port with two uses would take one tenant's clients to another.
pub(super) fn check_ports(startup: &StartupConfig, reloadable: &ReloadableConfig) -> Result<()> {
    let Some(kubernetes) = &startup.kubernetes else { return Ok(()) };
    let Some(GatewayApi { ports, .. }) = &kubernetes.gateway_api else { return Ok(()) };

    let mut taken = vec![("the node ports", NODE_PORTS), ("the ephemeral ports", EPHEMERAL_PORTS)];
    taken.extend(kubernetes.port_range.clone().map(|range| ("--port-range", range)));
    let mut take = |what, port| taken.push((what, port..=port));
    startup.listen.iter().for_each(|address| take("--listen", address.port()));
    take("--admin", startup.admin.port());
    startup.metadata_listen.iter().for_each(|address| take("--metadata-listen", address.port()));
    let of_routes = reloadable.routes.iter().filter_map(|route| route.spec.key.port());
    of_routes.for_each(|port| take("a static route", port));

    let (first, last) = (*ports.start(), *ports.end());
    for (what, other) in taken {
        let shared = first.max(*other.start());
        if shared <= last.min(*other.end()) {
            bail!(
                "--gateway-ports {first}-{last} must share no port with {what}, but has {shared}"
            );
        }
    }
    Ok(())
}
