//! Divides a route's new clients among several Services, by weight.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Backends;

/// One Service's part of a route. If it has no endpoints, its clients are refused.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ShareSpec {
    pub(crate) weight: u32,
    /// Each is among the route's endpoints.
    pub(crate) addresses: Vec<SocketAddr>,
}

/// A random number that a client keeps, so that all its attempts stay within one share.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Draw(u32);

/// Each share comes with the sum of the weights up to and including its own.
#[derive(Debug)]
pub(super) struct Shares(Box<[(u64, Backends)]>);

impl Draw {
    pub(crate) fn random() -> Self {
        Self(fastrand::u32(..))
    }
}

impl Shares {
    pub(super) fn new(specs: &[ShareSpec], all: &Backends) -> Self {
        let mut total = 0;
        let share = |ShareSpec { weight, addresses }: &ShareSpec| {
            total += u64::from(*weight);
            let backends = addresses.iter().filter_map(|address| all.at(*address));
            (total, backends.map(|(role, backend)| (role, Arc::clone(backend))).collect())
        };
        Self(specs.iter().map(share).collect())
    }

    /// `None` if no share has any weight.
    pub(super) fn pick(&self, Draw(draw): Draw) -> Option<&Backends> {
        let (total, _) = self.0.last()?;
        let point = u64::from(draw).checked_rem(*total)?;
        self.0.iter().find(|(end, _)| point < *end).map(|(_, backends)| backends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::Role;
    use crate::routing::backends::tests::{address, backends};

    #[test]
    fn each_share_gets_its_weight_even_if_it_has_no_backend() {
        let share = |weight, ports: &[u16]| ShareSpec {
            weight,
            addresses: ports.iter().copied().map(address).collect(),
        };
        let specs = [share(2, &[0]), share(0, &[0, 1, 2]), share(1, &[]), share(3, &[1, 2])];
        let shares = Shares::new(&specs, &backends(&[Role::Preferred; 3]));
        let sizes = (0..6).map(|draw| shares.pick(Draw(draw)).unwrap().offered().len());
        assert_eq!(Vec::from_iter(sizes), [1, 1, 0, 2, 2, 2]);
    }
}
