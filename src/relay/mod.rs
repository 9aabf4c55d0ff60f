//! Moves bytes both ways between a client and its backend, and decides when that has ended.

mod answer_timer;
mod direction;
mod drain;
mod ending;
mod liveness;
mod packed_instant;
mod pending_close;
mod pipe;
mod retransmissions;
mod silences;
mod socket;
mod throttle;
mod transfer;

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use answer_timer::AnswerTimer;
pub(crate) use answer_timer::OVERDUE;
pub(crate) use direction::DirectionState;
use direction::{COPY_SIZE, Direction};
pub(crate) use drain::DrainCloses;
use liveness::LivenessCheck;
use packed_instant::PackedInstant;
use pending_close::PendingClose;
pub(crate) use pipe::Pipes;
use retransmissions::Retransmissions;
pub(crate) use socket::Socket;
use throttle::Throttle;
use transfer::SHORT_TURN_BYTES;

use crate::net::tcp::PeerTimeouts;
use crate::routing::Tenant;

/// Any peer's receive buffer holds this much, so a connection that has carried less can't be held
/// up by a closed window. Its end then costs no system call to find that out.
const SMALL_TRANSFER_BYTES: u16 = 8 * 1024;

/// Turns are short for this long after a thread sees a new client, a request or an answer, since
/// more of those are likely to follow and should not wait behind a stream.
const SHORT_TURN_PERIOD: Duration = Duration::from_millis(100);

/// A client's socket, its backend's socket, and the bytes on their way between them.
///
/// A relay never blocks. Its owner passes it the sockets' events, and calls `advance` after each
/// event, at the `deadline`, for as long as it `has_more`, and within a second once it
/// `needs_liveness_check`. Another process can carry on from a `snapshot`.
pub(crate) struct Relay {
    /// This and `directions` are indexed by `Side`; a direction is under the side that it reads.
    sockets: [Socket; 2],
    directions: [Direction; 2],
    spoke_last: Side,
    /// When `spoke_last` last did. `None` until bytes have moved in this process.
    spoke_at: Option<PackedInstant>,
    /// What `spoke_last` has sent since the other side spoke. It stops counting at its maximum.
    unanswered_bytes: u32,
    /// Both ways together. It stops counting at its maximum.
    bytes_moved: u16,
    liveness: LivenessCheck,
    /// The first thing that began to end the connection.
    ending: Option<Ending>,
    /// The relay ends then if nothing has moved. `None` while silence has no limit.
    silence_deadline: Option<PackedInstant>,
    /// Set while a drain waits for a quiet moment to close in. Boxed, since that is rare.
    pending_close: Option<Box<PendingClose>>,
    /// Set while the tenant has a limit on its bandwidth.
    throttle: Option<Box<Throttle>>,
    answer_timer: AnswerTimer,
    retransmissions: Retransmissions,
}

/// What a relay tells its owner during a turn.
pub(crate) enum Report {
    /// This many bytes were written to this side.
    Sent(Side, usize),
    /// The backend took this long to answer, or the connection gave up on it after this long.
    Waited(Duration),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Client,
    Backend,
}

/// Why a relay ended.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// This side sent its FIN first.
    Closed(Side),
    Failed(Side, ErrorKind),
    /// Nothing moved for the idle timeout.
    Idle,
    /// We closed it, for `close_when_quiet`.
    Drained,
}

/// What the relays of all threads share.
pub(crate) struct RelayShared {
    pub(crate) pipes: Pipes,
    pub(crate) drain_closes: DrainCloses,
    pub(crate) peer_timeouts: PeerTimeouts,
    pub(crate) half_close_timeout: Duration,
    pub(crate) idle_timeout: Option<Duration>,
}

/// What the relays of one thread share.
pub(crate) struct RelayContext {
    /// The clock is read once for each batch of events.
    pub(crate) now: Instant,
    /// Every read goes through this, so that no connection needs a buffer of its own.
    pub(crate) buffer: Box<[u8]>,
    short_turns_until: Instant,
}

impl RelayContext {
    pub(crate) fn new(now: Instant) -> Self {
        Self { now, buffer: vec![0; COPY_SIZE].into(), short_turns_until: now }
    }

    /// Makes streams yield sooner for a while, because someone is waiting for an answer.
    pub(crate) fn shorten_turns(&mut self) {
        self.short_turns_until = self.now + SHORT_TURN_PERIOD;
    }
}

/// A relay as plain data, without its sockets. Each direction comes with its pending bytes.
pub(crate) struct Snapshot {
    pub(crate) from_client: (DirectionState, Vec<u8>),
    pub(crate) from_backend: (DirectionState, Vec<u8>),
    pub(crate) spoke_last: Side,
    pub(crate) ending: Option<Ending>,
    /// For how long the backend has owed an answer.
    pub(crate) open_wait: Option<Duration>,
}

/// What passed between us and the backend before the relay began.
#[derive(Default)]
pub(crate) struct FirstBytes {
    /// How much of the client's opening the backend has been sent.
    pub(crate) sent: usize,
    /// The rest of it. It goes in one write if the socket has room.
    pub(crate) unsent: Vec<u8>,
    pub(crate) answer: Vec<u8>,
}

impl Relay {
    pub(crate) fn new(client: Socket, backend: Socket, first: FirstBytes, now: Instant) -> Self {
        let snapshot = Snapshot {
            from_client: (DirectionState::Open, first.unsent),
            from_backend: (DirectionState::Open, first.answer),
            spoke_last: Side::Client,
            ending: None,
            open_wait: None,
        };
        let mut relay = Self::from_parts(client, backend, snapshot);
        if first.sent > 0 {
            relay.bytes_moved = first.sent.try_into().unwrap_or(u16::MAX);
            relay.liveness.note_write(now);
            if !relay.directions[Side::Backend as usize].has_pending() {
                relay.answer_timer.start(PackedInstant::new(now));
            }
        }
        relay
    }

    pub(crate) fn restore(client: Socket, backend: Socket, snapshot: Snapshot) -> Self {
        let now = Instant::now();
        let asked = snapshot.open_wait.and_then(|wait| now.checked_sub(wait));
        let mut relay = Self::from_parts(client, backend, snapshot);
        if let Some(asked) = asked {
            relay.answer_timer.start(PackedInstant::new(asked));
        }
        // The other process may have left any number of bytes with the kernel.
        relay.bytes_moved = u16::MAX;
        relay.liveness = LivenessCheck::due_at(now);
        if let Some(Ending::Failed(side, _)) = relay.ending {
            relay.sockets[side as usize].mark_failed();
        }
        relay
    }

    fn from_parts(client: Socket, backend: Socket, snapshot: Snapshot) -> Self {
        let directions = [snapshot.from_client, snapshot.from_backend];
        let directions = directions.map(|(state, pending)| Direction::new(state, pending));
        let closed = Side::BOTH.into_iter().find(|side| directions[*side as usize].is_finished());
        Self {
            sockets: [client, backend],
            directions,
            spoke_last: snapshot.spoke_last,
            spoke_at: None,
            unanswered_bytes: 0,
            bytes_moved: 0,
            liveness: LivenessCheck::default(),
            ending: snapshot.ending.or(closed.map(Ending::Closed)),
            silence_deadline: None,
            pending_close: None,
            throttle: None,
            answer_timer: AnswerTimer::default(),
            retransmissions: Retransmissions::default(),
        }
    }

    /// Takes nothing away, so the relay can carry on if the hand-over fails.
    pub(crate) fn snapshot(&mut self) -> io::Result<Snapshot> {
        let [from_client, from_backend] = &mut self.directions;
        Ok(Snapshot {
            from_client: (from_client.state, from_client.pending()?),
            from_backend: (from_backend.state, from_backend.pending()?),
            spoke_last: self.spoke_last,
            ending: self.ending,
            open_wait: self.answer_timer.elapsed(Instant::now()),
        })
    }

    /// The client's, then the backend's.
    pub(crate) fn sockets(&mut self) -> &mut [Socket; 2] {
        &mut self.sockets
    }

    pub(crate) fn is_streaming_from(&self, source: Side) -> bool {
        self.directions[source as usize].is_streaming()
    }

    /// Whether this side has sent more than a turn's worth, with no word from the other.
    pub(crate) fn is_one_way_from(&self, source: Side) -> bool {
        self.spoke_last == source && self.unanswered_bytes as usize >= SHORT_TURN_BYTES
    }

    pub(crate) fn has_pending(&self) -> bool {
        self.directions.iter().any(Direction::has_pending)
    }

    /// Whether the last turn left work undone. No event will come for that work.
    pub(crate) fn has_more(&self) -> bool {
        Side::BOTH.into_iter().any(|source| {
            let [from, to] = [source, source.other()].map(|side| &self.sockets[side as usize]);
            self.directions[source as usize].can_step(from, to) && !self.is_throttled(source)
        })
    }

    /// For how long the backend has had bytes from the client and said nothing.
    pub(crate) fn open_wait(&self, now: Instant) -> Option<Duration> {
        self.answer_timer.elapsed(now)
    }

    /// When `advance` is due even without an event. An idle relay with no idle timeout has none.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let silence_deadline = self.silence_deadline.map(PackedInstant::get);
        let throttle_deadline = self.throttle.as_deref().and_then(Throttle::deadline);
        [self.close_deadline(), silence_deadline, self.liveness.deadline(), throttle_deadline]
            .into_iter()
            .flatten()
            .min()
    }

    pub(crate) fn needs_liveness_check(&self, now: Instant) -> bool {
        self.liveness.is_due(now)
    }

    /// Takes one turn, and returns the ending if the relay has ended.
    pub(crate) fn advance(
        &mut self,
        shared: &RelayShared,
        context: &mut RelayContext,
        tenant: &Tenant,
        report: impl Fn(Report),
    ) -> Option<Ending> {
        self.follow_limit(tenant, context.now);
        let mut has_changed = self.close_before_request(shared, context.now);
        for source in Side::BOTH {
            has_changed |= self.advance_direction(source, shared, context, tenant, &report);
        }
        has_changed |= self.find_failed_peers(shared, context.now);
        has_changed |= self.close_if_due(shared, context.now);
        if has_changed {
            self.silence_deadline = None;
            self.liveness.note_write(context.now);
            self.retransmissions.note_write();
        }
        if self.ending.is_some()
            && let Some(wait) = self.answer_timer.abandon(context.now)
        {
            report(Report::Waited(wait));
        }
        let ending = self.ending.unwrap_or(Ending::Idle);
        if self.directions.iter().all(Direction::is_finished) {
            if self.bytes_moved < SMALL_TRANSFER_BYTES || !self.is_still_delivering(shared) {
                return Some(ending);
            }
            // Dropping the sockets would have sent the last FIN. Each shutdown raises an event.
            if has_changed {
                self.sockets.iter().for_each(|socket| socket.shut(Shutdown::Write));
            }
        }
        let has_timed_out = self.check_silence(shared, context.now);
        has_timed_out.then_some(ending)
    }
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Client, Self::Backend];

    fn other(self) -> Self {
        match self {
            Self::Client => Self::Backend,
            Self::Backend => Self::Client,
        }
    }
}

#[cfg(test)]
mod tests;
