//! What is known of one backend address. It outlives table swaps.

use std::fmt;
use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a failed backend is tried last, before one client is let try it first again.
/// There are no health checks: a silent connection can stall ScyllaDB's PROXY listeners.
const SHUN_FOR: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub(crate) struct Backend {
    pub(crate) address: SocketAddr,
    pub(crate) pod: Option<Arc<str>>,
    open: AtomicUsize,
    shunned_until: Mutex<Option<Instant>>,
}

impl Backend {
    pub(super) fn new(address: SocketAddr, pod: Option<Arc<str>>) -> Self {
        Self { address, pod, open: AtomicUsize::new(0), shunned_until: Mutex::new(None) }
    }

    pub(crate) fn node(&self) -> Node {
        self.pod.clone().map_or(Node::Address(self.address), Node::Pod)
    }

    pub(crate) fn open(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Counts a connection from the start of its dial, so that a burst spreads too.
    pub(crate) fn occupy(self: &Arc<Self>) -> Occupied {
        self.open.fetch_add(1, Relaxed);
        Occupied(Arc::clone(self))
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.shunned_until.lock().is_some()
    }

    pub(super) fn is_shunned(&self, now: Instant) -> bool {
        self.shunned_until.lock().is_some_and(|until| now < until)
    }

    /// A failing backend gets one trial at a time.
    pub(crate) fn dialling(&self, now: Instant) {
        if let Some(until) = &mut *self.shunned_until.lock() {
            *until = now + SHUN_FOR;
        }
    }

    pub(crate) fn failed(&self, now: Instant) {
        *self.shunned_until.lock() = Some(now + SHUN_FOR);
    }

    pub(crate) fn answered(&self) {
        *self.shunned_until.lock() = None;
    }
}

/// One connection's place in a backend's count.
pub(crate) struct Occupied(Arc<Backend>);

impl Deref for Occupied {
    type Target = Arc<Backend>;

    fn deref(&self) -> &Arc<Backend> {
        &self.0
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

/// The database node behind a backend: what a driver marks down.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    Pod(Arc<str>),
    Address(SocketAddr),
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(uid) => write!(f, "pod {uid}"),
            Self::Address(address) => write!(f, "{address}"),
        }
    }
}
