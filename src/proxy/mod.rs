//! The data path: listeners, and each connection's way from its hello to its last byte.

mod ballast;
mod dial;
mod doors;
mod gate;
mod greeting;
mod listeners;
mod lobby;
mod opening;
mod reactor;
mod registry;
mod roster;
mod session;
mod sockets;
mod ticket;
mod watcher;
mod workers;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::Fixed;
use crate::logging::Throttle;
use crate::metrics::Metrics;
use crate::relay::{Commons, Pipes};
use crate::routing::{Ledger, LiveTable};
use crate::tally::Outcome;

use ballast::Ballast;
pub(crate) use gate::Descriptors;
use gate::Gate;
pub(crate) use greeting::{Greeting, Prelude, ProxyHeader, Via};
pub(crate) use listeners::Listeners;
use lobby::Lobby;
pub(crate) use registry::{Connection, ConnectionId, Order, Registry};
pub(crate) use session::{Adoption, Arrival, Parked, Session, Stage};
pub(crate) use sockets::listen;
use workers::Workers;

pub(crate) struct Proxy {
    pub(crate) table: Arc<LiveTable>,
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) registry: Registry,
    pub(crate) gate: Gate,
    pub(crate) ballast: Ballast,
    pub(crate) lobby: Lobby,
    pub(crate) workers: Workers,
    pub(crate) commons: Commons,
    settings: Fixed,
    log_throttles: [Throttle; Outcome::ALL.len()],
}

impl Proxy {
    pub(crate) fn start(
        settings: &Fixed,
        descriptors: Descriptors,
        table: Arc<LiveTable>,
        ledger: Arc<Ledger>,
        metrics: Arc<Metrics>,
    ) -> io::Result<Arc<Self>> {
        let workers = Workers::start(settings.workers)?;
        let budget = descriptors.share_out(workers.count());
        let ballast = Ballast::default();
        ballast.take_up()?;
        Ok(Arc::new(Self {
            table,
            ledger,
            metrics,
            registry: Registry::default(),
            gate: Gate::new(budget.sockets, settings.listen.len()),
            ballast,
            lobby: Lobby::default(),
            workers,
            commons: Commons {
                pipes: Pipes::new(budget.pipes),
                half_close_timeout: settings.timeouts.half_close,
                idle_timeout: settings.timeouts.idle,
            },
            settings: settings.clone(),
            log_throttles: Default::default(),
        }))
    }

    /// Gives back what a burst of traffic left behind.
    pub(crate) async fn tidy(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.commons.pipes.trim();
            self.workers.call_roll(Instant::now());
            mimalloc::collect(false);
        }
    }
}

#[cfg(test)]
mod tests;
