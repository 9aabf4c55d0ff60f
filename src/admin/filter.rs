//! Which connections a listing is for.

use std::net::SocketAddr;
use std::str::FromStr;

use ipnet::IpNet;

use crate::config::Cidr;
use crate::protocol::proxy_header::canonical;
use crate::proxy::Connection;
use crate::routing::{RouteKey, canonical_network};

/// A connection must match every part that is given.
#[derive(Default)]
pub(super) struct Filter {
    tenant: Option<String>,
    name: Option<RouteKey>,
    client: Option<Peer>,
    backend: Option<Peer>,
}

/// A network, an address, or an address with its port.
enum Peer {
    Network(IpNet),
    Socket(SocketAddr),
}

impl Filter {
    pub(super) fn parse(query: &str) -> Result<Self, String> {
        let mut filter = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let is_repeated = match &*name {
                "tenant" => filter.tenant.replace(value.into()).is_some(),
                "name" => filter.name.replace(value.parse()?).is_some(),
                "client" => filter.client.replace(value.parse()?).is_some(),
                "backend" => filter.backend.replace(value.parse()?).is_some(),
                _ => return Err(format!("unknown parameter {name:?}")),
            };
            if is_repeated {
                return Err(format!("give one {name} at a time"));
            }
        }
        Ok(filter)
    }

    /// One that has yet to reach its backend matches no filter.
    pub(super) fn matches(&self, connection: &Connection) -> bool {
        let Some((route, backend)) = connection.link() else {
            return false;
        };
        self.tenant.as_deref().is_none_or(|tenant| tenant == &*route.spec.tenant)
            && self.name.as_ref().is_none_or(|key| has_name(connection, key))
            && self.client.as_ref().is_none_or(|peer| peer.contains(connection.client()))
            && self.backend.as_ref().is_none_or(|peer| peer.contains(backend.address))
    }
}

fn has_name(connection: &Connection, key: &RouteKey) -> bool {
    key.port().is_none_or(|port| port == connection.port)
        && key.host().is_none_or(|host| connection.name().is_some_and(|name| host.spans(name)))
}

impl Peer {
    fn contains(&self, address: SocketAddr) -> bool {
        match self {
            Self::Network(network) => network.contains(&address.ip().to_canonical()),
            Self::Socket(wanted) => *wanted == canonical(address),
        }
    }
}

impl FromStr for Peer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let socket = text.trim().parse().map(canonical).map(Self::Socket);
        let network = || text.trim().parse().map(|Cidr(it)| Self::Network(canonical_network(it)));
        socket.or_else(|_| network()).map_err(|_| {
            format!("{text:?} is not an address such as 192.0.2.7, 192.0.2.7:9142 or 192.0.2.0/24")
        })
    }
}
