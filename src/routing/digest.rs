//! A number that is the same wherever the routes are the same.
//!
//! Replicas of different releases are compared during a rollout, so what is hashed must not change.

use std::hash::Hasher;
use std::iter::Sum;
use std::net::IpAddr;
use std::ops::{AddAssign, SubAssign};

use ipnet::IpNet;
use twox_hash::XxHash64;

use super::{Endpoint, Role, RouteKind, RouteSpec, ShareSpec, SourceList};

/// That of a set is the sum of its members'. So their order makes no difference, and a member can
/// be taken out without reading the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Digest(u64);

impl Digest {
    /// It leaves out what replicas may rightly differ on: the path of the config file, which nodes
    /// answer them, and which address family they prefer.
    pub(super) fn of_route(spec: &RouteSpec) -> Self {
        let endpoints = spec.endpoints.iter().map(|it| Self::of_endpoint(it, spec.kind));
        let endpoints: Self = endpoints.chain(spec.shares.iter().map(Self::of_share)).sum();
        let lists: Self = spec.source_lists.iter().map(Self::of_list).sum();
        Self::of(&[
            spec.key.host().map_or("", |host| host.as_str()).as_bytes(),
            &spec.key.port().unwrap_or(0).to_le_bytes(),
            spec.tenant.as_bytes(),
            spec.cluster.as_deref().unwrap_or_default().as_bytes(),
            &[spec.proxy_protocol.into()],
            &endpoints.0.to_le_bytes(),
            &lists.0.to_le_bytes(),
        ])
    }

    pub(super) fn of_network(network: &IpNet) -> Self {
        Self::of(&[&octets(network.addr()), &[network.prefix_len()]])
    }

    /// Cut to 48 bits, which Prometheus and JSON hold exactly.
    pub(crate) fn number(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }

    /// The roles in a node's route follow from which of its pods has answered this replica.
    fn of_endpoint(Endpoint { address, role, .. }: &Endpoint, kind: RouteKind) -> Self {
        let is_withheld = *role == Role::Withheld && kind != RouteKind::Node;
        Self::of(&[&octets(address.ip()), &address.port().to_le_bytes(), &[is_withheld.into()]])
    }

    fn of_share(ShareSpec { weight, addresses }: &ShareSpec) -> Self {
        let addresses: Self = addresses.iter().map(|it| Self::of(&[&octets(it.ip())])).sum();
        Self::of(&[&weight.to_le_bytes(), &addresses.0.to_le_bytes()])
    }

    fn of_list(list: &SourceList) -> Self {
        let networks = list.networks().map(|networks| networks.digest).unwrap_or_default();
        Self::of(&[list.label().as_bytes(), &networks.0.to_le_bytes()])
    }

    fn of(fields: &[&[u8]]) -> Self {
        let mut hasher = XxHash64::with_seed(0);
        for field in fields {
            hasher.write(&(field.len() as u32).to_le_bytes());
            hasher.write(field);
        }
        Self(hasher.finish())
    }
}

fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

impl Sum for Digest {
    fn sum<I: Iterator<Item = Self>>(digests: I) -> Self {
        Self(digests.fold(0, |sum, digest| sum.wrapping_add(digest.0)))
    }
}

impl AddAssign for Digest {
    fn add_assign(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }
}

impl SubAssign for Digest {
    fn sub_assign(&mut self, other: Self) {
        self.0 = self.0.wrapping_sub(other.0);
    }
}
