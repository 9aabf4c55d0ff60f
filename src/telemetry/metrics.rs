//! Figures about the process as a whole.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use parking_lot::Mutex;

use crate::telemetry::figures::{Figures, Visitor};
use crate::telemetry::stats::{Counter, Histogram, Stats};
use crate::telemetry::zone::AtomicZone;

#[derive(Default)]
pub(crate) struct Metrics {
    /// Connections that ended before they had a route.
    pub(crate) unrouted: Stats,
    pub(crate) accept_errors: Counter,
    pub(crate) admin_shed: Counter,
    pub(crate) mass_removals: Counter,
    pub(crate) reloads: Attempts,
    pub(crate) last_reload_failed: AtomicBool,
    pub(crate) handovers: Attempts,
    pub(crate) adopted: Counter,
    pub(crate) is_node_drain_held: AtomicBool,
    pub(crate) is_guard_missing: AtomicBool,
    /// The zone of our Node.
    pub(crate) zone: AtomicZone,
    pub(crate) watches: Mutex<BTreeMap<WatchId, WatchHealth>>,
    /// By the worker's number.
    pub(crate) worker_lateness: Mutex<Vec<Arc<Histogram>>>,
    metadata_calls: [Counter; MetadataOutcome::ALL.len()],
}

impl Metrics {
    pub(crate) fn with_workers(count: usize) -> Self {
        let lateness = (0..count).map(|_| Arc::default()).collect();
        Self { worker_lateness: Mutex::new(lateness), ..Self::default() }
    }

    pub(crate) fn metadata_calls(&self, outcome: MetadataOutcome) -> &Counter {
        &self.metadata_calls[outcome as usize]
    }
}

impl Figures for Metrics {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        self.unrouted.visit(visitor);
        visitor.counter("accept_errors", &self.accept_errors);
        visitor.counter("admin_shed", &self.admin_shed);
        visitor.counter("mass_removals", &self.mass_removals);
        visitor.counter("reloads/success", &self.reloads.succeeded);
        visitor.counter("reloads/failure", &self.reloads.failed);
        visitor.counter("handovers/success", &self.handovers.succeeded);
        visitor.counter("handovers/failure", &self.handovers.failed);
        visitor.counter("adopted", &self.adopted);
        for outcome in MetadataOutcome::ALL {
            let name = format_args!("metadata_calls/{}", outcome.label());
            visitor.counter(name, self.metadata_calls(outcome));
        }
        for (worker, times) in self.worker_lateness.lock().iter().enumerate() {
            times.visit(&format!("worker_lateness/{worker}"), visitor);
        }
        for (watch, health) in self.watches.lock().iter() {
            let errors = Counter::new();
            errors.add(health.errors);
            visitor.counter(watch.errors_figure(), &errors);
        }
    }
}

/// How a connection to `--metadata-listen` ended.
#[derive(Clone, Copy)]
pub(crate) enum MetadataOutcome {
    Served,
    NoNodes,
    UnknownName,
    Suspended,
    SourceDenied,
    BadHello,
    BadHandshake,
    BadRequest,
    Closed,
    Timeout,
    Shed,
}

impl MetadataOutcome {
    pub(crate) const ALL: [Self; 11] = [
        Self::Served,
        Self::NoNodes,
        Self::UnknownName,
        Self::Suspended,
        Self::SourceDenied,
        Self::BadHello,
        Self::BadHandshake,
        Self::BadRequest,
        Self::Closed,
        Self::Timeout,
        Self::Shed,
    ];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Served => "served",
            Self::NoNodes => "no_nodes",
            Self::UnknownName => "unknown_name",
            Self::Suspended => "suspended",
            Self::SourceDenied => "source_denied",
            Self::BadHello => "bad_hello",
            Self::BadHandshake => "bad_handshake",
            Self::BadRequest => "bad_request",
            Self::Closed => "closed",
            Self::Timeout => "timeout",
            Self::Shed => "shed",
        }
    }
}

#[derive(Default)]
pub(crate) struct Attempts {
    pub(crate) succeeded: Counter,
    pub(crate) failed: Counter,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WatchId {
    pub(crate) kind: &'static str,
    /// The namespace watched, or empty for all.
    pub(crate) scope: String,
}

impl WatchId {
    /// The name of its errors among the proxy's figures.
    pub(crate) fn errors_figure(&self) -> String {
        format!("watch_errors/{}/{}", self.kind, self.scope)
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct WatchHealth {
    pub(crate) unhealthy_since: Option<Instant>,
    pub(crate) errors: u64,
}
