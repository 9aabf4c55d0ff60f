//! Names, routes, the table that holds them, and the choice of a backend. No I/O happens here.

mod backend;
mod backends;
mod bandwidth;
mod cluster;
mod connect_plan;
mod digest;
mod gateway;
mod health;
mod limits;
mod mistakes;
mod name;
mod names;
mod pins;
mod rejection;
mod retired;
mod route;
mod shared_state;
mod shares;
mod source;
mod source_list;
pub(crate) mod spelling;
mod table;
mod unused;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::watch;

use crate::telemetry::figures::{Figures, Visitor};
use crate::telemetry::stats::Counter;
pub(crate) use backend::{Backend, BackendGuard, DatabaseNode};
pub(crate) use backends::Backends;
pub(crate) use bandwidth::{Bandwidth, Bucket, Priority, Wait};
pub(crate) use cluster::{Cluster, ClusterNode, ClusterState, LoginExpiries, MetadataSettings};
pub(crate) use connect_plan::{ConnectPlan, MAX_SILENCE, PlannedAttempt, Silence};
pub(crate) use digest::Digest;
pub(crate) use gateway::{GatewayPort, GatewayPorts, Protocol};
pub(crate) use health::{Condition, Fault, Health};
pub(crate) use limits::{Limits, RateLimiter, TenantLimits};
pub(crate) use mistakes::{GatewayHolds, Hold, Mistakes, TenantMistakes};
pub(crate) use name::Host;
pub(crate) use pins::{DomainPin, Pins, PortPin};
pub(crate) use rejection::{Precedence, Rejection, RejectionKind};
use retired::Retired;
pub(crate) use route::{Endpoint, Role, Route, RouteKey, RouteKind, RouteSpec};
pub(crate) use shared_state::{SharedState, Tenant};
pub(crate) use shares::{Draw, ShareSpec};
pub(crate) use source::{ObjectKind, ObjectRef, Source};
pub(crate) use source_list::{Networks, SourceList, SourceLists, canonical_network};
pub(crate) use table::{Table, TenantSpec};

/// The current table. Discovery is its only writer, and readers never wait.
#[derive(Default)]
pub(crate) struct LiveTable {
    current: ArcSwap<Table>,
    retired: Retired<Table>,
    is_in_doubt: AtomicBool,
    swaps: watch::Sender<()>,
}

/// The count is the table's own generation, so it is never ahead of the table or behind it.
impl Figures for LiveTable {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let swaps = Counter::new();
        swaps.add(self.load().generation);
        visitor.counter(Self::SWAPS, &swaps);
    }
}

impl LiveTable {
    pub(crate) const SWAPS: &str = "table_swaps";

    pub(crate) fn load(&self) -> Guard<Arc<Table>> {
        self.current.load()
    }

    pub(crate) fn publish(&self, table: Table) {
        self.retired.keep(self.current.swap(Arc::new(table)));
        self.swaps.send_replace(());
    }

    /// Frees the earlier tables that a worker was still reading when they were replaced.
    pub(crate) fn drop_unused(&self) {
        self.retired.drop_unused();
    }

    /// Whether the table may be out of date: a Kubernetes watch is unhealthy, or they have not all
    /// caught up since one was. What is missing from such a table may still exist.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Ordering::Acquire)
    }

    pub(crate) fn set_in_doubt(&self, is_in_doubt: bool) {
        let was_in_doubt = self.is_in_doubt.swap(is_in_doubt, Ordering::AcqRel);
        if was_in_doubt != is_in_doubt {
            self.swaps.send_replace(());
        }
    }

    /// Wakes its receiver when a table is published, and when doubt begins or ends.
    pub(crate) fn swaps(&self) -> watch::Receiver<()> {
        self.swaps.subscribe()
    }
}
