//! One worker's sessions, and whose turn it is.

use std::collections::{BTreeSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;
use mio::event::Event;

use crate::proxy::poller::{ConnectionId, Poller};
use crate::proxy::session::Session;
use crate::proxy::session::context::WorkerContext;
use crate::relay::{RelayContext, Side};

/// A sweep visits this many sessions in a turn. Each is a cache miss, and some make system calls.
const VISITS_PER_TURN: usize = 16;

/// A connection's retransmissions are sampled in one sweep of this many.
const SWEEPS_PER_SAMPLE: u64 = 5;

pub(super) struct Scheduler {
    entries: HashMap<ConnectionId, Entry>,
    /// Indexed by `Queue`.
    queues: [VecDeque<ConnectionId>; 4],
    timers: BTreeSet<(Instant, ConnectionId)>,
    /// The sessions that have a command waiting.
    commanded: VecDeque<ConnectionId>,
    /// The sessions that the current sweep has yet to visit.
    unvisited: Vec<ConnectionId>,
    sweeps: u64,
    context: WorkerContext,
}

/// What a session waits for a turn to do.
#[derive(Clone, Copy)]
enum Queue {
    /// Pass on a request or an answer. All of these get their turn in the round of their event.
    Message,
    /// Pass on a FIN, or close. This and the next come by the thousand in a storm.
    Close,
    /// Read a hello, go on from a dial that has ended, or pass on a backend's first bytes.
    Open,
    /// Go on with a stream or a large hello, or try another backend.
    LongWork,
}

struct Entry {
    session: Box<Session>,
    /// Indexed by `Queue`.
    is_queued: [bool; 4],
    timer: Option<Instant>,
}

/// Returns the session, unless it has ended.
type Turn = fn(Box<Session>, &mut WorkerContext) -> Option<Box<Session>>;

impl Scheduler {
    pub(super) fn new(poller: Arc<Poller>, now: Instant) -> Self {
        Self {
            entries: HashMap::default(),
            queues: Default::default(),
            timers: BTreeSet::new(),
            commanded: VecDeque::new(),
            unvisited: Vec::new(),
            sweeps: 0,
            context: WorkerContext { poller, relay: RelayContext::new(now) },
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn next_due(&self) -> Option<Instant> {
        let has_queued = self.queues.iter().chain([&self.commanded]).any(|queue| !queue.is_empty());
        if has_queued || !self.unvisited.is_empty() {
            return Some(self.context.relay.now);
        }
        self.timers.first().map(|(at, _)| *at)
    }

    pub(super) fn begin_round(&mut self, now: Instant) {
        self.context.relay.now = now;
    }

    pub(super) fn start(&mut self, session: Box<Session>) {
        let id = session.connection().id;
        self.run(id, Entry { session, is_queued: [false; 4], timer: None }, Session::start);
    }

    pub(super) fn remove(&mut self, id: ConnectionId) -> Option<Box<Session>> {
        let entry = self.entries.remove(&id)?;
        self.update_timer(id, entry.timer, None);
        Some(entry.session)
    }

    pub(super) fn queue_commands(&mut self, connections: Vec<ConnectionId>) {
        self.commanded.extend(connections);
    }

    pub(super) fn handle_event(&mut self, id: ConnectionId, side: Side, event: &Event) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.session.handle_event(side, event);
            entry.enqueue(id, entry.queue_for(side, event), &mut self.queues);
        }
    }

    pub(super) fn relay_messages(&mut self) {
        while !self.queues[Queue::Message as usize].is_empty() {
            self.run_next(Queue::Message);
        }
    }

    /// New clients wait for these, since one that reconnects may need the place that it has left.
    /// A connection has only two FINs, so the wait ends.
    pub(super) fn has_closes(&self) -> bool {
        !self.queues[Queue::Close as usize].is_empty()
    }

    /// One turn for each kind of work, other than messages, that is waiting.
    pub(super) fn take_turns(&mut self) {
        self.run_next(if self.has_closes() { Queue::Close } else { Queue::Open });
        self.run_command();
        self.run_timer();
        self.sweep();
        self.run_next(Queue::LongWork);
    }

    /// Visits every session over the next rounds. Calling this every second saves each a timer.
    pub(super) fn begin_sweep(&mut self) {
        if self.unvisited.is_empty() {
            self.unvisited.extend(self.entries.keys());
            self.sweeps += 1;
        }
    }

    /// Frees the memory that a peak left behind.
    pub(super) fn shrink(&mut self) {
        self.entries.shrink_to(2 * self.entries.len());
        self.queues.iter_mut().for_each(VecDeque::shrink_to_fit);
        self.commanded.shrink_to_fit();
    }

    /// Gives a turn to each relay that must ask the kernel about its peers, and takes the samples.
    fn sweep(&mut self) {
        if self.unvisited.is_empty() {
            return;
        }
        let now = self.context.relay.now;
        for id in self.unvisited.drain(self.unvisited.len().saturating_sub(VISITS_PER_TURN)..) {
            let Some(entry) = self.entries.get_mut(&id) else { continue };
            entry.session.keep_backend_alive();
            entry.session.note_open_wait(now);
            entry.session.count_overdue_answer(now);
            if (id + self.sweeps).is_multiple_of(SWEEPS_PER_SAMPLE) {
                entry.session.count_retransmissions();
            }
            let is_due = entry.session.relay().is_some_and(|relay| relay.needs_liveness_check(now));
            if is_due {
                entry.enqueue(id, Queue::LongWork, &mut self.queues);
            }
        }
        if self.unvisited.is_empty() {
            self.unvisited.shrink_to_fit();
        }
    }

    fn run_command(&mut self) {
        if let Some(id) = self.commanded.pop_front()
            && let Some(entry) = self.entries.remove(&id)
        {
            self.run(id, entry, Session::handle_commands);
        }
    }

    fn run_timer(&mut self) {
        let due = self.timers.first().filter(|(at, _)| *at <= self.context.relay.now);
        let Some(&(_, id)) = due else { return };
        self.timers.pop_first();
        if let Some(entry) = self.entries.remove(&id) {
            self.run(id, Entry { timer: None, ..entry }, Session::advance);
        }
    }

    fn run_next(&mut self, queue: Queue) {
        if let Some(id) = self.queues[queue as usize].pop_front()
            && let Some(mut entry) = self.entries.remove(&id)
        {
            entry.is_queued[queue as usize] = false;
            self.run(id, entry, Session::advance);
        }
    }

    fn run(&mut self, id: ConnectionId, entry: Entry, turn: Turn) {
        let Entry { session, is_queued, timer } = entry;
        // A panic drops the session, and its guard counts that.
        let turn = AssertUnwindSafe(|| turn(session, &mut self.context));
        let session = catch_unwind(turn).ok().flatten();

        let deadline = session.as_deref().and_then(Session::deadline);
        let timer = self.update_timer(id, timer, deadline);
        if let Some(session) = session {
            self.keep(id, Entry { session, is_queued, timer });
        }
    }

    /// Returns the timer that is now set. One that has become too early is left to fire, so that an
    /// idle timeout adds no work to each message.
    fn update_timer(
        &mut self,
        id: ConnectionId,
        timer: Option<Instant>,
        deadline: Option<Instant>,
    ) -> Option<Instant> {
        if let Some(at) = timer {
            if deadline.is_some_and(|deadline| at <= deadline) {
                return timer;
            }
            self.timers.remove(&(at, id));
        }
        if let Some(at) = deadline {
            self.timers.insert((at, id));
        }
        deadline
    }

    fn keep(&mut self, id: ConnectionId, mut entry: Entry) {
        if entry.session.has_more() {
            entry.enqueue(id, Queue::LongWork, &mut self.queues);
        }
        self.entries.insert(id, entry);
    }
}

impl Entry {
    fn enqueue(&mut self, id: ConnectionId, queue: Queue, queues: &mut [VecDeque<ConnectionId>]) {
        if !std::mem::replace(&mut self.is_queued[queue as usize], true) {
            queues[queue as usize].push_back(id);
        }
    }

    fn queue_for(&self, side: Side, event: &Event) -> Queue {
        let has_long_work = self.is_queued[Queue::LongWork as usize];
        match self.session.relay() {
            None if self.session.has_more() => Queue::LongWork,
            None => Queue::Open,
            Some(relay) if relay.has_pending() || relay.is_one_way_from(side) => Queue::LongWork,
            Some(relay) if has_long_work && relay.is_streaming_from(side) => Queue::LongWork,
            Some(_) if event.is_read_closed() => Queue::Close,
            Some(_) if side == Side::Backend && self.session.awaits_first_byte() => Queue::Open,
            Some(_) => Queue::Message,
        }
    }
}

#[cfg(test)]
mod tests;
