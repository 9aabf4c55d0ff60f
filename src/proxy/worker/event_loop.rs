//! One worker thread's loop.
//!
//! Sessions are plain values on mio, not tasks on tokio. A task and its two registrations are
//! larger than all the rest of an idle connection, and every message pays for their cache misses.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mio::{Events, Poll};

use super::acceptor::Acceptors;
use super::handle::{Parked, WorkerCommand, WorkerHandle, Workers};
use super::lateness::Lateness;
use super::scheduler::Scheduler;
use crate::proxy::poller::{ConnectionId, Source};
use crate::proxy::session::context::SessionShared;
use crate::proxy::session::{Accepted, Session};

/// Few enough that the sockets which epoll has just looked at are still in the cache.
const EVENTS_PER_ROUND: usize = 64;

/// Other work gets at least this long in a round, so that several short turns share one poll.
const MIN_SHARE: Duration = Duration::from_micros(40);

/// A query may be behind thousands of events in epoll's queue. Other work waits for that queue to
/// empty, but no longer than this.
const MAX_BACKLOG: Duration = Duration::from_millis(1);

pub(super) struct EventLoop {
    handle: Arc<WorkerHandle>,
    acceptors: Acceptors,
    sessions: Sessions,
}

/// This worker's sessions, and the way to start new ones on any worker.
struct Sessions {
    number: usize,
    scheduler: Scheduler,
    workers: Workers,
    shared: Arc<SessionShared>,
}

impl EventLoop {
    pub(super) fn new(number: usize, workers: Workers, shared: Arc<SessionShared>) -> Self {
        let handle = Arc::clone(workers.get(number));
        let acceptors = Acceptors::new(
            handle.poller.clone(),
            shared.fd_reserve.clone(),
            shared.metrics.clone(),
        );
        let scheduler = Scheduler::new(Arc::clone(&handle.poller), Instant::now());
        Self { handle, acceptors, sessions: Sessions { number, scheduler, workers, shared } }
    }

    pub(super) fn run(mut self, mut poll: Poll, mut lateness: Lateness) -> ! {
        let mut events = Events::with_capacity(EVENTS_PER_ROUND);
        let mut backlog_began = None;
        loop {
            let notified = self.wait(&mut poll, &mut events);
            let now = Instant::now();
            self.sessions.scheduler.begin_round(now);
            let count = events.iter().count();
            for event in &events {
                match event.token().into() {
                    Source::Socket(id, side) => {
                        self.sessions.scheduler.handle_event(id, side, event)
                    }
                    Source::Acceptor(id) => self.acceptors.handle_event(id, count, now),
                    Source::Timer => lateness.handle_event(self.has_work()),
                    Source::Notifier => {}
                }
            }
            self.sessions.scheduler.relay_messages();
            if let Some(connections) = notified {
                self.handle_commands(connections, now);
            }
            let began = backlog_began.take().unwrap_or(now);
            if count == EVENTS_PER_ROUND && now < began + MAX_BACKLOG {
                backlog_began = Some(began);
            } else {
                self.do_other_work(now, began);
            }
        }
    }

    /// Each kind of work takes turns, for as long as the events took. So a query waits for little of
    /// it however much there is, and no flood of queries starves it.
    fn do_other_work(&mut self, now: Instant, events_began: Instant) {
        let is_due = |this: &Self| this.next_due().is_some_and(|due| due <= now);
        if !is_due(self) {
            return;
        }
        let events_ended = Instant::now();
        let deadline = events_ended + (events_ended - events_began).max(MIN_SHARE);
        loop {
            if !self.sessions.scheduler.has_closes()
                && let Some(client) = self.acceptors.accept(now)
            {
                self.sessions.start(client, now);
            }
            self.sessions.scheduler.take_turns();
            if !is_due(self) || deadline <= Instant::now() {
                return;
            }
        }
    }

    fn next_due(&self) -> Option<Instant> {
        [self.sessions.scheduler.next_due(), self.acceptors.next_due()].into_iter().flatten().min()
    }

    fn has_work(&self) -> bool {
        !self.acceptors.is_empty() || !self.sessions.scheduler.is_empty()
    }

    /// Sleeps until there is work. If any is a command, returns the connections that have one.
    fn wait(&self, poll: &mut Poll, events: &mut Events) -> Option<Vec<ConnectionId>> {
        let time_left = self.next_due().map(|due| due.saturating_duration_since(Instant::now()));
        let may_block = self.handle.notifier.begin_sleep();
        let timeout = if may_block { time_left } else { Some(Duration::ZERO) };
        match poll.poll(events, timeout) {
            Ok(()) => {}
            Err(error) if error.kind() == ErrorKind::Interrupted => events.clear(),
            Err(error) => panic!("epoll failed: {error}"),
        }
        self.handle.notifier.end_sleep()
    }

    fn handle_commands(&mut self, connections: Vec<ConnectionId>, now: Instant) {
        self.sessions.scheduler.queue_commands(connections);
        for command in self.handle.take_commands() {
            match command {
                WorkerCommand::Start(session) => self.sessions.scheduler.start(session),
                WorkerCommand::Park(id, reply) => {
                    if let Some(session) = self.sessions.scheduler.remove(id) {
                        // If nobody waits for it any more, dropping it starts it again.
                        let _ = reply.send(Parked::new(session, Arc::clone(&self.handle)));
                    }
                }
                WorkerCommand::StartAcceptor(acceptor) => self.acceptors.start(*acceptor),
                WorkerCommand::StopAcceptor(id) => {
                    let serve = |client| self.sessions.start(client, now);
                    self.acceptors.stop(id, serve);
                }
                WorkerCommand::Heartbeat => {
                    self.sessions.scheduler.shrink();
                    self.sessions.scheduler.begin_sweep();
                    // The allocator returns a thread's free pages only when that thread asks it to.
                    mimalloc::collect(false);
                }
            }
        }
    }
}

impl Sessions {
    fn start(&mut self, client: Accepted, now: Instant) {
        let session = Session::new(&self.shared, client, now);
        let worker = session.connection().worker();
        if worker == self.number {
            self.scheduler.start(session);
        } else {
            self.workers.get(worker).send(WorkerCommand::Start(session));
        }
    }
}
