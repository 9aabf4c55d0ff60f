//! Checks the Gateways' ports against this machine's own ephemeral range.

use std::ops::RangeInclusive;

/// The config refuses the default range, but a node may have another.
pub(crate) fn warn_of_ephemeral_ports(ports: &RangeInclusive<u16>) {
    let ephemeral = read_ranges("ip_local_port_range");
    let reserved = read_ranges("ip_local_reserved_ports");
    let is_in = |ranges: &[RangeInclusive<u16>], port| ranges.iter().any(|it| it.contains(&port));
    if let Some(port) = ports.clone().find(|&it| is_in(&ephemeral, it) && !is_in(&reserved, it)) {
        tracing::warn!(
            port,
            "an outgoing connection may take a Gateway's port on this machine; move \
             --gateway-ports out of net.ipv4.ip_local_port_range, or add it to \
             net.ipv4.ip_local_reserved_ports"
        );
    }
}

/// Reads `1024 65535`, or `28000-28999,31000`.
fn read_ranges(sysctl: &str) -> Vec<RangeInclusive<u16>> {
    let text = std::fs::read_to_string(format!("/proc/sys/net/ipv4/{sysctl}")).unwrap_or_default();
    let range = |item: &str| {
        let (first, last) = item.split_once(['-', '\t']).unwrap_or((item, item));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    text.trim().split(',').filter_map(range).collect()
}
