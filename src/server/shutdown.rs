//! The way down: pass the connections to another process if one can take them, and drain the rest.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::net::UnixListener;
use tokio::time::{sleep, sleep_until};

use super::backoff::Backoff;
use super::signals::StopSignal;
use super::{Event, Server, service_manager};
use crate::drain::Cause;
use crate::handover::{Handover, HttpSockets};

/// How soon the exit follows the last close.
const DRAIN_POLL: Duration = Duration::from_millis(10);

/// A predecessor needs a moment to notice that we have left a transfer.
const FIRST_RETURN_PAUSE: Duration = Duration::from_millis(50);
const MAX_RETURN_PAUSE: Duration = Duration::from_secs(4);

/// The drain waits this long for a predecessor that is slow to take its connections back.
const RETURN_TIMEOUT: Duration = Duration::from_secs(3);

impl Server {
    /// Returns once a successor has the listeners.
    pub(super) async fn answer_successors(&self, listener: Option<UnixListener>) -> Event {
        let (Some(handover), Some(listener)) = (&self.handover, listener) else {
            return pending().await;
        };
        let http_sockets = || HttpSockets {
            admin: self.admin_listeners.tcp(),
            metadata: self.metadata.as_ref().and_then(|metadata| metadata.socket()),
        };
        Event::SuccessorTookOver(handover.hand_over(listener, &http_sockets).await)
    }

    pub(super) async fn stop(&self, signal: StopSignal, has_listeners: bool) -> Event {
        let mut delay = self.settings.drain.delay;
        if signal == StopSignal::Interrupt {
            tracing::info!("interrupted: draining now; a second SIGINT stops at once");
            delay = Duration::ZERO;
        }
        let longest_drain = delay + self.settings.drain.window;
        match &self.handover {
            None => {
                service_manager::report_stopping(longest_drain);
                self.drain(delay).await;
            }
            Some(handover) if has_listeners => {
                handover.announce_stop().await;
                service_manager::report_stopping(longest_drain);
                self.drain(delay).await;
            }
            Some(handover) => self.leave_take_over(handover, delay).await,
        }
        Event::Finished
    }

    /// The connections that an unfinished take-over brought go back. They are drained only for as
    /// long as that keeps failing.
    async fn leave_take_over(&self, handover: &Arc<Handover>, delay: Duration) {
        let give_all_back = async {
            let mut backoff = Backoff::new(FIRST_RETURN_PAUSE, MAX_RETURN_PAUSE);
            while self.proxy.registry().count() > 0 {
                backoff.pause().await;
                self.give_back(handover).await;
            }
        };
        let drain = async {
            sleep(RETURN_TIMEOUT).await;
            handover.settled().await;
            self.drain(delay).await;
        };
        tokio::select! {
            () = give_all_back => {}
            () = drain => {}
        }
        handover.settled().await;
    }

    pub(super) async fn give_back(&self, handover: &Arc<Handover>) {
        if self.proxy.registry().count() == 0 {
            return;
        }
        if let Err(error) = handover.give_back().await {
            tracing::warn!("{error:#}");
        }
    }

    pub(super) async fn drain(&self, delay: Duration) {
        let window = self.settings.drain.window;
        let opens = self.drains.begin(Cause::Shutdown, None, delay, window);
        sleep_until(opens.into()).await;
        // A successor that is half-way must still get the listeners, with the clients in their queues.
        self.settle_transfer().await;
        tokio::join!(self.proxy.listeners().close(), self.close_metadata());
        while self.proxy.registry().count() > 0 && Instant::now() < opens + window {
            sleep(DRAIN_POLL).await;
        }
        self.settle_transfer().await;
    }

    pub(super) async fn close_metadata(&self) {
        if let Some(metadata) = &self.metadata {
            metadata.close().await;
        }
    }

    pub(super) async fn finish_metadata(&self) {
        if let Some(metadata) = &self.metadata {
            metadata.finish().await;
        }
    }

    async fn settle_transfer(&self) {
        if let Some(handover) = &self.handover {
            handover.settled().await;
        }
    }
}
