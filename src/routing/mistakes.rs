//! A mistake in an object can take a route or a backend out of the table, though nobody meant to
//! remove it. The connections that it has are then left alone.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;

use rpds::RedBlackTreeMapSync;

use super::{Host, RouteSpec, Source, SourceLists};

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Mistakes(RedBlackTreeMapSync<Arc<str>, Arc<TenantMistakes>>);

#[derive(Debug, PartialEq)]
pub(crate) struct TenantMistakes {
    /// Each with its own lists.
    pub(crate) objects: HashMap<Source, SourceLists>,
    /// The lists that each of those objects would give a name, its Service's among them.
    pub(crate) hosts: HashMap<Host, Vec<(Source, SourceLists)>>,
    /// Those of all the tenant's Services. A pod that has left them was removed on purpose.
    pub(crate) pod_addresses: HashSet<IpAddr>,
    pub(crate) on_gateways: GatewayHolds,
}

/// The connections on Gateways' ports that stay, though the table may have no route for them.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct GatewayHolds {
    pub(crate) holds: Vec<Hold>,
    /// A namespace that one of the tenant's routes refers to is forbidden to us.
    pub(crate) covers_all: bool,
}

/// What a route still asks of a listener that still allows it.
#[derive(Debug, PartialEq)]
pub(crate) struct Hold {
    pub(crate) target: u16,
    /// Empty for a TCPRoute.
    pub(crate) hosts: Vec<Host>,
    pub(crate) source_lists: SourceLists,
    pub(crate) pods: HashSet<IpAddr>,
    /// The route has a mistake, so it may have meant any of the tenant's pods.
    pub(crate) has_mistake: bool,
}

impl GatewayHolds {
    pub(crate) fn is_empty(&self) -> bool {
        self.holds.is_empty() && !self.covers_all
    }
}

impl TenantMistakes {
    /// The hold that keeps a connection on a Gateway's port.
    pub(crate) fn hold_for(&self, name: Option<&str>, port: u16, backend: IpAddr) -> Option<&Hold> {
        self.on_gateways.holds.iter().find(|hold| {
            hold.target == port
                && name.is_none_or(|name| hold.hosts.iter().any(|host| host.spans(name)))
                && (hold.pods.contains(&backend)
                    || (hold.has_mistake && self.pod_addresses.contains(&backend)))
        })
    }
}

impl Mistakes {
    pub(crate) fn of(&self, tenant: &str) -> Option<&TenantMistakes> {
        self.0.get(tenant).map(Arc::as_ref)
    }

    pub(super) fn set(&mut self, tenant: &Arc<str>, mistakes: Option<Arc<TenantMistakes>>) {
        if let Some(mistakes) = mistakes {
            self.0.insert_mut(tenant.clone(), mistakes);
        } else {
            self.0.remove_mut(tenant);
        }
    }

    /// Whether a connection stays, whatever the table says of its backend. `current` is the route
    /// that its name would get now.
    pub(crate) fn spare(
        &self,
        own: &RouteSpec,
        current: Option<&RouteSpec>,
        backend: IpAddr,
    ) -> bool {
        let Some(TenantMistakes { objects, pod_addresses, .. }) = self.of(&own.tenant) else {
            return false;
        };
        // A hand-over does not say which object a route came from, so it may be any of them.
        let is_affected = (own.source.is_predecessor() && !objects.is_empty())
            || objects.contains_key(&own.source)
            || current.is_some_and(|route| objects.contains_key(&route.source));
        is_affected && pod_addresses.contains(&backend)
    }

    /// Whether a source list forbids the client of a connection that is spared.
    pub(crate) fn forbid(
        &self,
        own: &RouteSpec,
        current: Option<&RouteSpec>,
        client: IpAddr,
    ) -> bool {
        let Some(tenant) = self.of(&own.tenant) else {
            return false;
        };
        let of_route = current.filter(|it| it.tenant == own.tenant).map(|it| &it.source_lists);
        let of_object = tenant.objects.get(&own.source);
        let of_host = own.key.host().and_then(|host| tenant.hosts.get(host)).into_iter().flatten();
        let of_host = of_host
            .filter(|(source, _)| own.source.is_predecessor() || *source == own.source)
            .map(|(_, lists)| lists);
        of_host.chain(of_object).chain(of_route).any(|lists| lists.forbids(client))
    }
}
