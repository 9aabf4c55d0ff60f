//! Which clients may connect, by their address.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::{IpNet, Ipv4Net};

use super::Digest;

/// A client must pass every list. So one more list can keep a client out, and never let one in.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct SourceLists(Vec<SourceList>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum SourceList {
    Allow(Networks),
    Deny(Networks),
    /// These two are from an object that is not served, so they close no connection.
    AllowNew(Networks),
    DenyNew(Networks),
    /// It could have said anything, so it admits no new client and closes no connection.
    Unreadable,
}

impl SourceList {
    pub(crate) fn label(&self) -> &'static str {
        match self {
            Self::Allow(_) => "allow",
            Self::Deny(_) => "deny",
            Self::AllowNew(_) => "allow_new",
            Self::DenyNew(_) => "deny_new",
            Self::Unreadable => "unreadable",
        }
    }

    pub(crate) fn networks(&self) -> Option<&Networks> {
        match self {
            Self::Allow(networks)
            | Self::Deny(networks)
            | Self::AllowNew(networks)
            | Self::DenyNew(networks) => Some(networks),
            Self::Unreadable => None,
        }
    }

    pub(crate) fn for_new_clients(&self) -> Self {
        match self {
            Self::Allow(networks) => Self::AllowNew(networks.clone()),
            Self::Deny(networks) => Self::DenyNew(networks.clone()),
            other => other.clone(),
        }
    }

    fn admits(&self, client: IpAddr) -> bool {
        match self {
            Self::Allow(networks) | Self::AllowNew(networks) => networks.contains(client),
            Self::Deny(networks) | Self::DenyNew(networks) => !networks.contains(client),
            Self::Unreadable => false,
        }
    }

    /// Whether `other` would add nothing beside it.
    fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Allow(own), Self::AllowNew(theirs))
            | (Self::Deny(own), Self::DenyNew(theirs)) => own == theirs,
            _ => self == other,
        }
    }
}

impl SourceLists {
    /// A worker checks each new client against all of a route's lists.
    pub(crate) const MAX: usize = 16;

    /// Adds a tenant's lists. At one too many it reads no further, admits no new client from then
    /// on, and returns false.
    pub(crate) fn add_within_limit(&mut self, lists: impl IntoIterator<Item = SourceList>) -> bool {
        for list in lists {
            if self.0.iter().any(|known| known.covers(&list)) {
                continue;
            }
            if self.0.len() >= Self::MAX {
                if !self.is_closed() {
                    self.0.push(SourceList::Unreadable);
                }
                return false;
            }
            self.0.push(list);
        }
        true
    }

    /// Whether a list can't be read, so that no new client is admitted.
    pub(crate) fn is_closed(&self) -> bool {
        self.0.contains(&SourceList::Unreadable)
    }

    /// Whether a new client may connect.
    pub(crate) fn admits(&self, client: IpAddr) -> bool {
        self.0.iter().all(|list| list.admits(client))
    }

    /// Whether a client's established connections must go.
    pub(crate) fn forbids(&self, client: IpAddr) -> bool {
        let closes =
            |list: &&SourceList| matches!(list, SourceList::Allow(_) | SourceList::Deny(_));
        self.0.iter().filter(closes).any(|list| !list.admits(client))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &SourceList> {
        self.0.iter()
    }
}

/// It takes quadratic time, so it is for lists whose number is already bounded.
impl FromIterator<SourceList> for SourceLists {
    fn from_iter<I: IntoIterator<Item = SourceList>>(lists: I) -> Self {
        let mut distinct = Vec::new();
        for list in lists {
            if !distinct.contains(&list) {
                distinct.push(list);
            }
        }
        Self(distinct)
    }
}

/// In order and with no overlap, so that a list of any length is searched in a few steps.
#[derive(Debug, Clone)]
pub(crate) struct Networks {
    sorted: Arc<[IpNet]>,
    /// It is worked out once, for all the routes that share the list.
    pub(super) digest: Digest,
}

/// Thousands of routes may share one long list, and a full rebuild compares them all.
impl PartialEq for Networks {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.sorted, &other.sorted) || self.sorted == other.sorted
    }
}

impl Eq for Networks {}

impl Networks {
    pub(crate) fn new(networks: Vec<IpNet>) -> Self {
        let mut networks: Vec<_> = networks.into_iter().map(canonical_network).collect();
        networks.sort();
        networks.dedup_by(|later, earlier| earlier.contains(&*later));
        Self { digest: networks.iter().map(Digest::of_network).sum(), sorted: networks.into() }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &IpNet> {
        self.sorted.iter()
    }

    fn contains(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let after = self.sorted.partition_point(|network| network.network() <= address);
        self.sorted[..after].last().is_some_and(|network| network.contains(&address))
    }
}

/// Dual-stack programs log an IPv4 client as `::ffff:a.b.c.d`, and people paste that in a list.
pub(crate) fn canonical_network(network: IpNet) -> IpNet {
    let network = network.trunc();
    let IpNet::V6(v6) = network else { return network };
    let mapped = v6.addr().to_ipv4_mapped().zip(v6.prefix_len().checked_sub(96));
    mapped
        .and_then(|(address, length)| Ipv4Net::new(address, length).ok())
        .map_or(network, IpNet::V4)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn networks(texts: &[&str]) -> Networks {
        Networks::new(texts.iter().map(|text| text.parse().unwrap()).collect())
    }

    #[test]
    fn an_ipv4_address_is_the_same_in_either_form_and_no_ipv6_network_holds_it() {
        for client in ["192.0.2.7", "::ffff:192.0.2.7"] {
            let is_in = |network| networks(&[network]).contains(client.parse().unwrap());
            assert!(is_in("192.0.2.99/24") && is_in("::ffff:192.0.2.0/120") && is_in("0.0.0.0/0"));
            assert!(!is_in("::ffff:192.0.2.8/125") && !is_in("::/0"));
        }
    }

    #[test]
    fn an_unreadable_list_admits_nobody_and_closes_only_what_another_list_does() {
        let deny = SourceList::Deny(networks(&["192.0.2.1/32"]));
        let lists = SourceLists::from_iter([SourceList::Unreadable, deny]);
        let [denied, other] = [1, 2].map(|last| IpAddr::from([192, 0, 2, last]));
        assert!(!lists.admits(other) && !lists.forbids(other) && lists.forbids(denied));
    }

    #[test]
    fn nothing_is_read_after_the_list_that_is_one_too_many() {
        let deny = |last| SourceList::Deny(networks(&[&format!("192.0.2.{last}/32")]));
        let mut offered = (0..100).map(deny);
        let mut lists = SourceLists::default();
        assert!(!lists.add_within_limit(&mut offered) && lists.is_closed());
        assert_eq!(offered.next(), Some(deny(SourceLists::MAX + 1)));
    }

    /// Only the first and the last bits vary, so that networks overlap and reach both ends.
    fn address() -> impl Strategy<Value = IpAddr> {
        (any::<bool>(), any::<bool>(), any::<u8>()).prop_map(|(is_v4, is_high, last)| {
            let mut bytes = [if is_high { 255 } else { 0 }; 16];
            bytes[15] = last;
            if is_v4 { [bytes[0], bytes[0], bytes[0], last].into() } else { bytes.into() }
        })
    }

    fn network() -> impl Strategy<Value = IpNet> {
        (address(), 0..10u8).prop_map(|(address, free_bits)| {
            IpNet::new(address, IpNet::from(address).max_prefix_len() - free_bits).unwrap()
        })
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn the_search_agrees_with_trying_every_network(all in vec(network(), 0..20), client in address()) {
            let expected = all.iter().any(|network| network.contains(&client));
            prop_assert_eq!(Networks::new(all).contains(client), expected);
        }
    }
}
