//! Checks the backends whose health is in doubt, so that no client has to.

mod check;
mod queue;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::sleep_until;

use crate::lifecycle::{Lifecycle, State};
use crate::proxy::{FdLimit, FdReserve};
use crate::routing::LiveTable;
use check::Check;
use queue::Queue;

/// How often the backends are searched for checks that are due.
const SEARCH_PERIOD: Duration = Duration::from_millis(250);

/// Dials that are refused at once would otherwise hold a core for milliseconds, and a worker may
/// be waiting for it.
const CHECKS_PER_BURST: usize = 4;
const BURST_PAUSE: Duration = Duration::from_millis(1);

pub(crate) struct HealthChecks {
    pub(crate) table: Arc<LiveTable>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) fd_reserve: Arc<FdReserve>,
    pub(crate) fd_limit: FdLimit,
    /// How often backends that are up are checked, if at all.
    pub(crate) interval: Option<Duration>,
}

impl HealthChecks {
    pub(crate) async fn run(self) {
        let mut queue = Queue::new(self.fd_limit.health_checks(), self.interval);
        let mut running = FuturesUnordered::new();
        let mut searches = tokio::time::interval(SEARCH_PERIOD);
        searches.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut paused_until = None;
        loop {
            tokio::select! {
                Some(tenant) = running.next() => queue.finish(&tenant),
                _ = searches.tick() => self.search(&mut queue),
                Some(()) = OptionFuture::from(paused_until.map(sleep_until)) => paused_until = None,
            }
            if paused_until.is_none() {
                let before = running.len();
                let due = std::iter::from_fn(|| queue.start(Instant::now()));
                running.extend(due.take(CHECKS_PER_BURST).map(Check::run));
                let has_started = running.len() > before;
                paused_until = has_started.then(|| (Instant::now() + BURST_PAUSE).into());
            }
        }
    }

    fn search(&self, queue: &mut Queue) {
        let (table, now) = (self.table.load(), Instant::now());
        if self.interval.is_some() || table.routes_with_choice().next().is_some() {
            check::prepare();
        }
        if !self.may_check() {
            queue.refill([], now);
        } else if self.interval.is_some() {
            queue.refill(table.routes(), now);
        } else {
            // A route's only backend gets every client anyway, and their results are its checks.
            queue.refill(table.routes_with_choice(), now);
        }
    }

    /// A process that takes no new clients has no use for the results.
    fn may_check(&self) -> bool {
        let takes_clients = matches!(self.lifecycle.state(), State::Serving | State::Stopping);
        takes_clients && self.fd_reserve.is_held()
    }
}
