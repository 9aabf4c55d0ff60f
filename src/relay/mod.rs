//! Two sockets, and what is pending between them.

mod flow;
mod pipe;
mod socket;

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

use flow::{Flow, Step};
pub(crate) use flow::{FlowState, poll_receive};
pub(crate) use pipe::Pipes;
use socket::{has_undelivered_bytes, shut};

/// With nothing left to deliver, how long a peer gets to answer our FIN with its own.
const LINGER: Duration = Duration::from_secs(2);

/// A stream keeps others waiting for this many pipefuls. Yielding after each costs it a fifth more.
const STEPS_PER_TURN: usize = 4;

/// After any request or answer on a thread, its streams pay that fifth for this many turns.
const COURTEOUS_TURNS: u32 = 1024;

thread_local! {
    static COURTESY: Cell<u32> = const { Cell::new(0) };
}

/// All of a relay's state is in its fields, so `run` may be dropped at any await and called again,
/// in this process or, through `snapshot`, in another.
pub(crate) struct Relay {
    /// This and `flows` are indexed by `Side`; a flow is listed under the side that it reads.
    sockets: [TcpStream; 2],
    flows: [Flow; 2],
    spoke_last: Side,
    /// The first thing that began to end the connection.
    ending: Option<Ending>,
    silence: Option<Pin<Box<Sleep>>>,
    close_by: Option<Pin<Box<Sleep>>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Client,
    Backend,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Closed(Side),
    Failed(Side, ErrorKind),
    Idle,
    Drained,
}

/// What all relays share.
pub(crate) struct Commons {
    pub(crate) pipes: Pipes,
    pub(crate) half_close_timeout: Duration,
    pub(crate) idle_timeout: Option<Duration>,
}

/// A relay without its sockets.
pub(crate) struct Snapshot {
    pub(crate) from_client: (FlowState, Vec<u8>),
    pub(crate) from_backend: (FlowState, Vec<u8>),
    pub(crate) spoke_last: Side,
}

impl Relay {
    /// `opening` goes to the backend first, in one write if the socket has room.
    pub(crate) fn new(client: TcpStream, backend: TcpStream, opening: Vec<u8>) -> Self {
        let snapshot = Snapshot {
            from_client: (FlowState::Open, opening),
            from_backend: (FlowState::Open, Vec::new()),
            spoke_last: Side::Client,
        };
        Self::restore(client, backend, snapshot)
    }

    pub(crate) fn restore(client: TcpStream, backend: TcpStream, snapshot: Snapshot) -> Self {
        let flows = [snapshot.from_client, snapshot.from_backend];
        let flows = flows.map(|(state, pending)| Flow::new(state, pending));
        let closed =
            Side::BOTH.into_iter().find(|side| flows[*side as usize].state == FlowState::Finished);
        Self {
            sockets: [client, backend],
            flows,
            spoke_last: snapshot.spoke_last,
            ending: closed.map(Ending::Closed),
            silence: None,
            close_by: None,
        }
    }

    /// The relay stays whole, and can run on if nobody takes the snapshot up.
    pub(crate) fn snapshot(&mut self) -> io::Result<Snapshot> {
        let [from_client, from_backend] = &mut self.flows;
        Ok(Snapshot {
            from_client: (from_client.state, from_client.pending()?),
            from_backend: (from_backend.state, from_backend.pending()?),
            spoke_last: self.spoke_last,
        })
    }

    /// The client's, then the backend's.
    pub(crate) fn sockets(&self) -> &[TcpStream; 2] {
        &self.sockets
    }

    /// Asks `run` to close at the next quiet moment, or after `patience` if none comes.
    pub(crate) fn close_when_quiet(&mut self, patience: Duration) {
        self.close_by.get_or_insert_with(|| Box::pin(tokio::time::sleep(patience)));
    }

    /// Relays until both directions have ended. `count` is told of bytes as they reach a side.
    pub(crate) async fn run(&mut self, commons: &Commons, count: impl Fn(Side, u64)) -> Ending {
        loop {
            if let Some(ending) = poll_fn(|cx| self.poll_turn(cx, commons, &count)).await {
                return ending;
            }
            // Unlike a plain wake-up, this lets the worker look for newly ready sockets first.
            tokio::task::yield_now().await;
        }
    }

    /// Ready with `None` when the turn is used up and there is more to do.
    fn poll_turn(
        &mut self,
        cx: &mut Context<'_>,
        commons: &Commons,
        count: &impl Fn(Side, u64),
    ) -> Poll<Option<Ending>> {
        let mut turn = Turn::default();
        for source in Side::BOTH {
            self.advance(cx, source, &commons.pipes, count, &mut turn);
        }
        if self.poll_close_due(cx, &turn) {
            self.close();
            turn = Turn { changed: true, unfinished: true };
        }
        let finished = self.flows.iter().all(|flow| flow.state == FlowState::Finished);
        if finished || self.poll_silence(cx, commons, turn.changed).is_ready() {
            return Poll::Ready(Some(self.ending.unwrap_or(Ending::Idle)));
        }
        if turn.unfinished { Poll::Ready(None) } else { Poll::Pending }
    }

    fn advance(
        &mut self,
        cx: &mut Context<'_>,
        source: Side,
        pipes: &Pipes,
        count: &impl Fn(Side, u64),
        turn: &mut Turn,
    ) {
        let sink = source.other();
        for _ in 0..STEPS_PER_TURN {
            let [client, backend] = &mut self.sockets;
            let (from, to) =
                if source == Side::Client { (client, backend) } else { (backend, client) };
            let Poll::Ready(step) = self.flows[source as usize].poll_step(cx, from, to, pipes)
            else {
                return;
            };
            match step {
                Step::Moved(0) | Step::Discarded => {}
                Step::Moved(sent) => {
                    count(sink, sent as u64);
                    turn.changed = true;
                    if std::mem::replace(&mut self.spoke_last, source) != source {
                        COURTESY.set(COURTEOUS_TURNS);
                    }
                    if self.flows[source as usize].is_streaming() && COURTESY.get() > 0 {
                        COURTESY.set(COURTESY.get() - 1);
                        break;
                    }
                }
                Step::SinkFailed(error) => {
                    self.ending.get_or_insert(Ending::Failed(sink, error.kind()));
                    turn.changed = true;
                }
                Step::SourceEnded(result) => {
                    self.source_ended(source, result);
                    turn.changed = true;
                    // The other flow may have been waiting on the socket that just failed.
                    if self.flows[sink as usize].state == FlowState::Discarding {
                        break;
                    }
                }
            }
        }
        turn.unfinished = true;
    }

    fn source_ended(&mut self, source: Side, result: io::Result<()>) {
        let sink = source.other() as usize;
        self.ending.get_or_insert(match &result {
            Ok(()) => Ending::Closed(source),
            Err(error) => Ending::Failed(source, error.kind()),
        });
        if result.is_err() {
            self.flows[sink].discard();
        }
        // When both flows are finished, dropping the socket sends the FIN.
        if self.flows[sink].state != FlowState::Finished {
            shut(&self.sockets[sink], Shutdown::Write);
        }
    }

    /// Quiet is a guess that no request is in flight: nothing pending, and the backend spoke last.
    fn poll_close_due(&mut self, cx: &mut Context<'_>, turn: &Turn) -> bool {
        let Some(close_by) = &mut self.close_by else {
            return false;
        };
        let busy = turn.unfinished || self.flows.iter().any(Flow::has_pending);
        (!busy && self.spoke_last == Side::Backend) || close_by.as_mut().poll(cx).is_ready()
    }

    /// Shutting the backend's socket both ways leaves what it has already sent to be read, and
    /// then reads as its end. The usual path delivers those bytes and sends the client a FIN.
    fn close(&mut self) {
        self.close_by = None;
        self.ending.get_or_insert(Ending::Drained);
        self.flows[Side::Client as usize].discard();
        shut(&self.sockets[Side::Backend as usize], Shutdown::Both);
    }

    /// Ready when nothing has moved for as long as the relay's state allows. An open relay with no
    /// idle timeout has no timer, and never reads the clock.
    fn poll_silence(&mut self, cx: &mut Context<'_>, commons: &Commons, restart: bool) -> Poll<()> {
        let allowed = match self.flows.each_ref().map(|flow| flow.state == FlowState::Open) {
            [true, true] => commons.idle_timeout,
            [false, false] => Some(LINGER),
            _ => Some(commons.half_close_timeout),
        };
        let Some(allowed) = allowed else {
            return Poll::Pending;
        };
        let silence = self.silence.get_or_insert_with(|| Box::pin(tokio::time::sleep(allowed)));
        if restart {
            silence.as_mut().reset(Instant::now() + allowed);
        }
        while silence.as_mut().poll(cx).is_ready() {
            // Once we close, the peer's next byte would draw a reset and destroy what the kernel
            // has yet to deliver. The user timeout bounds this wait.
            if !self.sockets.iter().any(has_undelivered_bytes) {
                return Poll::Ready(());
            }
            silence.as_mut().reset(Instant::now() + LINGER);
        }
        Poll::Pending
    }
}

#[derive(Default)]
struct Turn {
    /// Bytes were delivered, or a flow changed its state.
    changed: bool,
    /// A flow stopped without waiting on a socket, so nothing would wake it.
    unfinished: bool,
}

impl Side {
    const BOTH: [Self; 2] = [Self::Client, Self::Backend];

    fn other(self) -> Self {
        match self {
            Self::Client => Self::Backend,
            Self::Backend => Self::Client,
        }
    }
}

#[cfg(test)]
mod tests;
