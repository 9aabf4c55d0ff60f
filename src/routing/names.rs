//! The routes that go by a server name, on one port or on all.

use std::sync::Arc;

use foldhash::fast::RandomState;
use rpds::HashTrieMapSync;

use super::{Host, Route};

pub(super) type RouteMap<K> = HashTrieMapSync<K, Arc<Route>, RandomState>;

#[derive(Clone, Default)]
pub(super) struct Names {
    pub(super) exact: RouteMap<Host>,
    /// By the suffix after `*.`.
    pub(super) wildcards: RouteMap<Box<str>>,
}

impl Names {
    pub(super) fn get(&self, host: &Host) -> Option<&Arc<Route>> {
        match host.wildcard_suffix() {
            Some(suffix) => self.wildcards.get(suffix),
            None => self.exact.get(host),
        }
    }

    pub(super) fn insert(&mut self, host: Host, route: Arc<Route>) {
        match host.wildcard_suffix() {
            Some(suffix) => self.wildcards.insert_mut(suffix.into(), route),
            None => self.exact.insert_mut(host, route),
        }
    }

    pub(super) fn remove(&mut self, host: &Host) {
        match host.wildcard_suffix() {
            Some(suffix) => self.wildcards.remove_mut(suffix),
            None => self.exact.remove_mut(host),
        };
    }
}
