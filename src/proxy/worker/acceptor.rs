//! Accepts clients, and returns their sockets to the event loop.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::net::{SocketFlags, acceptfrom_with};
use socket2::Socket;
use tokio::sync::oneshot;

use crate::protocol::proxy_header::canonical;
use crate::proxy::admission::fd_budget::FdReserve;
use crate::proxy::poller::{AcceptorId, Poller};
use crate::proxy::session::Accepted;
use crate::proxy::session::preread::RouteBy;
use crate::telemetry::logging::Throttle;
use crate::telemetry::metrics::Metrics;

/// Closing a listener resets the clients in its queue, so this many are accepted first.
const LAST_ACCEPTS: usize = 1024;

/// A worker whose poll had no more than this will poll again within microseconds.
const FEW_EVENTS: usize = 4;

/// A listener stays readable while we have no descriptor for its next client, so we wait.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The listeners that one worker accepts on.
pub(super) struct Acceptors {
    running: HashMap<AcceptorId, Acceptor>,
    /// Those that may have clients waiting, and since when. They take turns.
    ready: VecDeque<(AcceptorId, Instant)>,
    /// Those that have failed, and when to try them again.
    paused: VecDeque<(AcceptorId, Instant)>,
    poller: Arc<Poller>,
    fd_reserve: Arc<FdReserve>,
    metrics: Arc<Metrics>,
}

impl Acceptors {
    pub(super) fn new(
        poller: Arc<Poller>,
        fd_reserve: Arc<FdReserve>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (running, ready, paused) = Default::default();
        Self { running, ready, paused, poller, fd_reserve, metrics }
    }

    pub(super) fn start(&mut self, acceptor: Acceptor) {
        self.running.insert(acceptor.id, acceptor);
    }

    pub(super) fn stop(&mut self, id: AcceptorId, serve: impl FnMut(Accepted)) {
        if let Some(acceptor) = self.running.remove(&id) {
            self.poller.deregister(&acceptor.listener);
            (0..LAST_ACCEPTS).map_while(|_| acceptor.accept(&self.fd_reserve).ok()).for_each(serve);
        }
    }

    /// `events` is how many the poll had in all.
    pub(super) fn handle_event(&mut self, id: AcceptorId, events: usize, now: Instant) {
        if let Some(acceptor) = self.running.get_mut(&id).filter(|acceptor| !acceptor.is_queued) {
            acceptor.is_queued = true;
            acceptor.accepts_all = events > FEW_EVENTS;
            self.ready.push_back((id, now));
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        self.ready.front().or(self.paused.front()).map(|(_, due)| *due)
    }

    /// Gives the next listener a turn, in which it accepts one client.
    pub(super) fn accept(&mut self, now: Instant) -> Option<Accepted> {
        if let Some((id, _)) = self.paused.pop_front_if(|(_, due)| *due <= now)
            && let Some(acceptor) = self.running.get_mut(&id)
        {
            acceptor.is_queued = false;
            acceptor.watch(&self.poller, true);
        }
        let (id, _) = self.ready.pop_front()?;
        let acceptor = self.running.get_mut(&id)?;
        let client = acceptor.accept(&self.fd_reserve);
        match client.as_ref().map_err(|error| (error.kind(), error)) {
            Ok(_) | Err((ErrorKind::ConnectionAborted, _)) if acceptor.accepts_all => {
                self.ready.push_back((id, now));
            }
            Ok(_) | Err((ErrorKind::ConnectionAborted | ErrorKind::WouldBlock, _)) => {
                acceptor.is_queued = false;
            }
            Err((_, error)) => {
                self.fd_reserve.release();
                self.metrics.accept_errors.add(1);
                acceptor.log_pause(error, now);
                acceptor.watch(&self.poller, false);
                self.paused.push_back((id, now + ACCEPT_PAUSE));
            }
        }
        client.ok()
    }
}

pub(super) struct Acceptor {
    pub(super) id: AcceptorId,
    pub(super) address: SocketAddr,
    listener: Arc<Socket>,
    route_by: RouteBy,
    /// It is ready or paused.
    is_queued: bool,
    /// It goes on until no client is left, since its next event could be behind thousands of others.
    /// A quiet worker accepts one and polls, which saves the call that finds none.
    accepts_all: bool,
    throttle: Throttle,
    /// This field is last, so that it is dropped after our share of the listener.
    _on_stop: oneshot::Sender<()>,
}

impl Acceptor {
    pub(super) fn new(
        listener: Arc<Socket>,
        route_by: RouteBy,
        on_stop: oneshot::Sender<()>,
    ) -> io::Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            address: listener.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?,
            listener,
            route_by,
            is_queued: false,
            accepts_all: false,
            throttle: Throttle::default(),
            _on_stop: on_stop,
        })
    }

    fn accept(&self, fd_reserve: &FdReserve) -> io::Result<Accepted> {
        fd_reserve.refill()?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = acceptfrom_with(&self.listener, flags)?;
        Ok(Accepted {
            socket: socket.into(),
            peer: canonical(peer.ok_or(ErrorKind::ConnectionAborted)?.try_into()?),
            port: self.address.port(),
            route_by: self.route_by,
        })
    }

    fn watch(&self, poller: &Poller, is_on: bool) {
        if let Err(error) = poller.watch_listener(&self.listener, self.id, is_on) {
            tracing::error!(port = self.address.port(), %error, "can't watch a listener");
        }
    }

    fn log_pause(&self, error: &io::Error, now: Instant) {
        if self.throttle.admit(now).is_some() {
            tracing::warn!(port = self.address.port(), %error, "can't accept; pausing");
        }
    }
}
