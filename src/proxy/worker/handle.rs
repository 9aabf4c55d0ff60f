//! A worker as other threads see it: its commands, its heartbeat, and the sessions lent out of it.

use std::io;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use socket2::Socket;
use tokio::sync::oneshot;

use super::acceptor::Acceptor;
use crate::proxy::poller::{AcceptorId, ConnectionId, Notifier, Poller};
use crate::proxy::registry::Connection;
use crate::proxy::session::Session;
use crate::proxy::session::preread::RouteBy;
use crate::proxy::session::snapshot::SessionSnapshot;
use crate::routing::Route;

/// A worker that is silent for this long gets no new clients, and the proxy is unready.
const STUCK_TIMEOUT: Duration = Duration::from_secs(3);

/// A failed liveness probe cuts every connection, so this allows for a process that is throttled
/// or swapped out.
const DEAD_TIMEOUT: Duration = Duration::from_secs(10);

/// Every worker's handle, by its number.
#[derive(Clone)]
pub(in crate::proxy) struct Workers(Arc<[Arc<WorkerHandle>]>);

impl Workers {
    pub(in crate::proxy) fn new(polls: &[mio::Poll]) -> io::Result<Self> {
        let handles =
            polls.iter().enumerate().map(|(number, poll)| WorkerHandle::new(number, poll));
        handles.collect::<io::Result<_>>().map(Self)
    }

    pub(in crate::proxy) fn get(&self, number: usize) -> &Arc<WorkerHandle> {
        &self.0[number]
    }

    pub(in crate::proxy) fn notifiers(&self) -> impl Iterator<Item = Arc<Notifier>> {
        self.0.iter().map(|worker| Arc::clone(&worker.notifier))
    }

    /// Asks each worker to show that it is alive.
    pub(in crate::proxy) fn heartbeat(&self, now: Instant) {
        self.0.iter().for_each(|worker| worker.heartbeat(now));
    }

    pub(in crate::proxy) fn first_responsive(&self, now: Instant) -> Option<&Arc<WorkerHandle>> {
        self.0.iter().find(|worker| !worker.is_stuck(now))
    }

    /// The number of a worker that is stuck.
    pub(in crate::proxy) fn stuck(&self, now: Instant) -> Option<usize> {
        self.0.iter().position(|worker| worker.is_stuck(now))
    }

    /// The number of a worker that has been stuck for so long that it is taken for dead.
    pub(in crate::proxy) fn dead(&self, now: Instant) -> Option<usize> {
        self.0.iter().position(|worker| worker.is_dead(now))
    }
}

pub(in crate::proxy) struct WorkerHandle {
    pub(super) poller: Arc<Poller>,
    pub(super) notifier: Arc<Notifier>,
    inbox: Mutex<Inbox>,
}

/// It needs no limit, since each connection and listener causes only a few commands in its life.
#[derive(Default)]
struct Inbox {
    commands: Vec<WorkerCommand>,
    /// When a heartbeat was sent, if the worker has yet to take it.
    heartbeat_sent: Option<Instant>,
}

pub(super) enum WorkerCommand {
    Start(Box<Session>),
    /// Stop this session and send it back. There is no reply if the worker doesn't have it.
    Park(ConnectionId, oneshot::Sender<Parked>),
    StartAcceptor(Box<Acceptor>),
    StopAcceptor(AcceptorId),
    Heartbeat,
}

impl WorkerHandle {
    fn new(number: usize, poll: &mio::Poll) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            poller: Arc::new(Poller::new(poll)?),
            notifier: Arc::new(Notifier::new(number, poll)?),
            inbox: Mutex::default(),
        }))
    }

    pub(in crate::proxy) fn is_stuck(&self, now: Instant) -> bool {
        self.silence(now) > STUCK_TIMEOUT
    }

    pub(in crate::proxy) fn is_dead(&self, now: Instant) -> bool {
        self.silence(now) > DEAD_TIMEOUT
    }

    pub(in crate::proxy) fn park(&self, connection: &Connection) -> oneshot::Receiver<Parked> {
        let (reply, parked) = oneshot::channel();
        self.send(WorkerCommand::Park(connection.id, reply));
        parked
    }

    pub(super) fn send(&self, command: WorkerCommand) {
        self.inbox.lock().commands.push(command);
        self.notifier.wake();
    }

    /// For the worker itself. Taking its commands also answers the heartbeat.
    pub(super) fn take_commands(&self) -> Vec<WorkerCommand> {
        std::mem::take(&mut *self.inbox.lock()).commands
    }

    fn heartbeat(&self, now: Instant) {
        let mut inbox = self.inbox.lock();
        if inbox.heartbeat_sent.is_none() {
            inbox.heartbeat_sent = Some(now);
            drop(inbox);
            self.send(WorkerCommand::Heartbeat);
        }
    }

    /// For how long a heartbeat has gone unanswered.
    fn silence(&self, now: Instant) -> Duration {
        let sent = self.inbox.lock().heartbeat_sent;
        sent.map_or(Duration::ZERO, |sent| now.saturating_duration_since(sent))
    }
}

/// Keeps a worker accepting on a listener, until this is stopped or dropped.
pub(in crate::proxy) struct AcceptorHandle {
    id: AcceptorId,
    pub(in crate::proxy) address: SocketAddr,
    pub(in crate::proxy) route_by: RouteBy,
    worker: Arc<WorkerHandle>,
    stopped: Option<oneshot::Receiver<()>>,
}

impl AcceptorHandle {
    pub(in crate::proxy) fn start(
        worker: &Arc<WorkerHandle>,
        listener: &Arc<Socket>,
        route_by: RouteBy,
    ) -> io::Result<Self> {
        let (on_stop, stopped) = oneshot::channel();
        let acceptor = Acceptor::new(Arc::clone(listener), route_by, on_stop)?;
        let id = acceptor.id;
        let address = acceptor.address;
        worker.poller.register_listener(listener, id)?;
        worker.send(WorkerCommand::StartAcceptor(Box::new(acceptor)));
        Ok(Self { id, address, route_by, worker: Arc::clone(worker), stopped: Some(stopped) })
    }

    pub(in crate::proxy) fn is_stuck(&self, now: Instant) -> bool {
        self.worker.is_stuck(now)
    }

    /// When this returns, every client accepted so far has been sent to its worker.
    pub(in crate::proxy) async fn stop(mut self) {
        let stopped = self.stopped.take();
        drop(self);
        if let Some(stopped) = stopped {
            let _ = stopped.await;
        }
    }
}

impl Drop for AcceptorHandle {
    fn drop(&mut self) {
        self.worker.send(WorkerCommand::StopAcceptor(self.id));
    }
}

/// One of our sessions, stopped so that it can be handed over. It runs on when this is dropped, so
/// that no failure or cancellation can lose it.
pub(crate) struct Parked {
    session: Option<Box<Session>>,
    worker: Arc<WorkerHandle>,
}

impl Parked {
    pub(super) fn new(session: Box<Session>, worker: Arc<WorkerHandle>) -> Self {
        Self { session: Some(session), worker }
    }

    pub(crate) fn snapshot(&mut self) -> Result<(SessionSnapshot, Vec<BorrowedFd<'_>>)> {
        self.session.as_mut().expect("only `release` and `drop` take it").snapshot()
    }

    pub(crate) fn route(&self) -> Option<Arc<Route>> {
        self.session.as_ref()?.connection().route()
    }

    /// Call this once the other process has acknowledged the session.
    pub(crate) fn release(mut self) {
        if let Some(session) = self.session.take() {
            session.leave_to_other_process(&self.worker.poller);
        }
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        if let Some(session) = self.session.take() {
            self.worker.send(WorkerCommand::Start(session));
        }
    }
}

/// Another process's session, ready to run here. It stays that process's when this is dropped.
pub(crate) struct Restored {
    session: Option<Box<Session>>,
    worker: Arc<WorkerHandle>,
}

impl Restored {
    /// Registers the sockets now, so that nothing is left to fail after the acknowledgement.
    pub(in crate::proxy) fn new(mut session: Box<Session>, workers: &Workers) -> io::Result<Self> {
        let worker = Arc::clone(workers.get(session.connection().worker()));
        let registered = session.register(&worker.poller);
        let restored = Self { session: Some(session), worker };
        registered.map(|()| restored)
    }

    /// Call this once our acknowledgement has been delivered.
    pub(crate) fn start(mut self) {
        if let Some(mut session) = self.session.take() {
            // On the worker this would make it slower than the transfer, and queries would queue there.
            session.apply_own_timeouts();
            session.skip_earlier_retransmissions();
            self.worker.send(WorkerCommand::Start(session));
        }
    }
}

impl Drop for Restored {
    fn drop(&mut self) {
        if let Some(session) = self.session.take() {
            session.leave_to_other_process(&self.worker.poller);
        }
    }
}
