//! One connection, from its arrival to its end. `Session::advance` tells the whole of its life.

mod alert;
mod attempt;
mod client;
mod connect;
pub(super) mod context;
mod guard;
mod late;
pub(super) mod preread;
pub(super) mod snapshot;

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use mio::event::Event;
use socket2::SockRef;

use super::poller::{Poller, Source};
use super::registry::{Connection, SessionCommand, Timings};
use crate::net::tcp::{self, SendState};
use crate::relay::{OVERDUE, Relay, Report, Side, Socket};
use crate::telemetry::stats::Outcome;
use connect::Connect;
use context::{SessionShared, WorkerContext};
use guard::{ConnectionGuard, End};
use preread::{Preread, PrereadState, ProxyHeader, RouteBy};

/// A loss that hurts costs a retransmission timeout, so a shorter connection is not worth a sample.
const MIN_LOSSY_AGE: Duration = Duration::from_millis(200);

/// A session never blocks. Its worker advances it at each of its events, and at its deadline.
///
/// The methods that take it by value give it back, unless it has ended.
pub(super) struct Session {
    guard: ConnectionGuard,
    stage: Stage,
    /// Its sockets have been through a hand-over, so another process may still hold them.
    is_shared: bool,
    backend_has_keepalive: bool,
}

/// The two brief stages are boxed, so that a lasting connection is only as large as its relay.
enum Stage {
    Preread(Box<Preread>),
    Connect(Box<Connect>),
    Relay(Relay),
}

/// A client that a listener has just accepted.
pub(super) struct Accepted {
    pub(super) socket: socket2::Socket,
    pub(super) peer: SocketAddr,
    pub(super) port: u16,
    pub(super) route_by: RouteBy,
}

impl Session {
    pub(super) fn new(shared: &Arc<SessionShared>, client: Accepted, now: Instant) -> Box<Self> {
        let Accepted { socket, peer, port, route_by } = client;
        let balancers = &shared.settings.accept_proxy_protocol;
        let is_from_balancer = balancers.iter().any(|network| network.contains(&peer.ip()));
        let header = if is_from_balancer { ProxyHeader::Expected } else { ProxyHeader::Absent };
        let state = PrereadState { was_admitted: false, route_by, header, received: Vec::new() };

        let audit_id = shared.audit_ids.issue(Duration::ZERO);
        let guard = ConnectionGuard::new(shared, audit_id, peer, port, now);
        tracing::debug!(id = %audit_id, %peer, port, is_from_balancer, "client accepted");
        let stage = Stage::preread(&guard, socket, state);
        Box::new(Self { guard, stage, is_shared: false, backend_has_keepalive: false })
    }

    /// Takes the session as far through its life as its sockets allow.
    pub(super) fn advance(mut self: Box<Self>, context: &mut WorkerContext) -> Option<Box<Self>> {
        let now = context.relay.now;
        // Nothing may time out while bytes wait whose event is still in epoll's queue.
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.stage.sockets().for_each(|(_, socket)| socket.assume_ready());
        }

        // Read the hello, find its route, and pass the limits.
        if let Stage::Preread(mut preread) = self.stage {
            match preread.advance(&mut self.guard, &mut context.relay) {
                Poll::Ready(Ok(route)) => {
                    let connect = Connect::new(*preread, route, self.guard.connection.id, now);
                    self.stage = Stage::Connect(Box::new(connect));
                }
                unfinished => {
                    self.stage = Stage::Preread(preread);
                    return self.wait_or_end(unfinished);
                }
            }
        }

        // Reach one of the route's backends. While another stands by, wait for its answer too.
        if let Stage::Connect(mut connect) = self.stage {
            match connect.advance(&mut self.guard, context) {
                Poll::Ready(Ok(chosen)) => {
                    self.stage = Stage::Relay(connect.into_relay(chosen, &mut self.guard, now));
                }
                unfinished => {
                    self.stage = Stage::Connect(connect);
                    return self.wait_or_end(unfinished);
                }
            }
        }

        // Relay both ways until the end.
        if let Stage::Relay(relay) = &mut self.stage
            && let Some(route) = self.guard.route()
        {
            let report = |report| match report {
                Report::Sent(destination, bytes) => self.guard.count_bytes(destination, bytes),
                Report::Waited(wait) => {
                    route.count(|stats| stats.answers.add(wait));
                    self.guard.connection.longest_wait.raise(wait);
                }
            };
            let shared = &self.guard.shared.relay;
            let ending = relay.advance(shared, &mut context.relay, &route.tenant, report);
            self.guard.note_first_byte();
            if !relay.has_pending() {
                self.guard.release_hello();
            }
            if let Some(ending) = ending {
                return self.end(ending);
            }
        }
        Some(self)
    }

    /// The process that it came from may have had other timeouts. If this fails, those still serve.
    pub(super) fn apply_own_timeouts(&mut self) {
        let peer_timeout = self.guard.shared.settings.timeouts.peer;
        for (_, socket) in self.stage.sockets() {
            let _ = tcp::tune(&SockRef::from(&*socket), peer_timeout);
        }
    }

    /// Call it once a second. No probe is due sooner, so a storm of new clients need not wait for
    /// these five system calls.
    pub(super) fn keep_backend_alive(&mut self) {
        if let Stage::Relay(relay) = &mut self.stage
            && !self.backend_has_keepalive
        {
            let [_, backend] = relay.sockets();
            let peer_timeout = self.guard.shared.settings.timeouts.peer;
            self.backend_has_keepalive =
                tcp::keep_alive(&SockRef::from(&*backend), peer_timeout).is_ok();
        }
    }

    /// The process that it came from has counted the retransmissions so far.
    pub(super) fn skip_earlier_retransmissions(&mut self) {
        if let Stage::Relay(relay) = &mut self.stage {
            relay.sample_retransmissions();
        }
    }

    /// Its first turn on a worker: when it is new, adopted, or back from being parked.
    pub(super) fn start(mut self: Box<Self>, context: &mut WorkerContext) -> Option<Box<Self>> {
        context.relay.shorten_turns();
        // The sockets may be registered already, but the worker dropped their earlier events.
        match self.register(&context.poller) {
            Ok(()) => self.handle_commands(context),
            Err(error) => self.end(End::because(Outcome::OutOfResources, error)),
        }
    }

    pub(super) fn handle_commands(
        mut self: Box<Self>,
        context: &mut WorkerContext,
    ) -> Option<Box<Self>> {
        for command in self.connection().take_commands() {
            match (command, &mut self.stage) {
                (SessionCommand::Close(wait), Stage::Relay(relay)) => {
                    tracing::debug!(id = %self.guard.id(), within = ?wait, "a drain will close it");
                    relay.close_when_quiet(context.relay.now, context.relay.now + wait);
                }
                (SessionCommand::Close(_), _) => return self.end(Outcome::Drained),
                (SessionCommand::KeepOpen, Stage::Relay(relay)) => {
                    tracing::debug!(id = %self.guard.id(), "its drain is called off");
                    relay.keep_open();
                }
                (SessionCommand::KeepOpen, _) => {}
                (SessionCommand::Abort(outcome), _) => return self.end(outcome),
                (SessionCommand::FollowRoute, _) => self.guard.follow_route(),
                (SessionCommand::Measure(asker), Stage::Relay(relay)) => {
                    let sockets @ [_, backend] = &*relay.sockets();
                    self.guard.find_source(backend);
                    let _ = asker.send((self.guard.connection.id, timings(sockets)));
                }
                (SessionCommand::Measure(_), _) => {}
            }
        }
        self.advance(context)
    }

    /// Counts the retransmissions since the last call.
    pub(super) fn count_retransmissions(&mut self) {
        if let Stage::Relay(relay) = &mut self.stage
            && let Some(route) = self.guard.route()
        {
            let [to_client, to_backend] = relay.sample_retransmissions();
            route.count(|stats| {
                stats.retransmissions_to_client.add(to_client.into());
                stats.retransmissions_to_backend.add(to_backend.into());
            });
        }
    }

    /// Call it once a second. It shows a backend that is frozen now, before any answer has come.
    pub(super) fn count_overdue_answer(&self, now: Instant) {
        let wait = self.relay().and_then(|relay| relay.open_wait(now));
        if let Some(route) = self.guard.route().filter(|_| wait >= Some(OVERDUE)) {
            route.count(|stats| stats.overdue_seconds.add(1));
        }
    }

    /// A wait that is still open counts toward the longest, for whoever lists or logs it next.
    pub(super) fn note_open_wait(&self, now: Instant) {
        if let Some(wait) = self.relay().and_then(|relay| relay.open_wait(now)) {
            self.guard.connection.longest_wait.raise(wait);
        }
    }

    pub(super) fn handle_event(&mut self, side: Side, event: &Event) {
        if let Some((_, socket)) = self.stage.sockets().nth(side as usize) {
            socket.handle_event(event);
        }
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.guard.connection
    }

    pub(super) fn awaits_first_byte(&self) -> bool {
        self.guard.awaits_first_byte()
    }

    pub(super) fn relay(&self) -> Option<&Relay> {
        match &self.stage {
            Stage::Preread(_) | Stage::Connect(_) => None,
            Stage::Relay(relay) => Some(relay),
        }
    }

    /// Whether the last turn left work undone. No event may come for that work.
    pub(super) fn has_more(&self) -> bool {
        match &self.stage {
            Stage::Preread(preread) => preread.has_more(),
            Stage::Connect(connect) => connect.has_more(),
            Stage::Relay(relay) => relay.has_more(),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Preread(preread) => Some(preread.deadline),
            Stage::Connect(connect) => connect.deadline(),
            Stage::Relay(relay) => relay.deadline(),
        }
    }

    /// Adds its sockets to its worker's epoll set. An event follows for their current state.
    pub(super) fn register(&mut self, poller: &Poller) -> io::Result<()> {
        let id = self.connection().id;
        let mut sockets = self.stage.sockets();
        sockets.try_for_each(|(side, socket)| poller.register(socket, Source::Socket(id, side)))
    }

    /// Closes our descriptors. The peers notice nothing, since the other process holds the sockets.
    pub(super) fn leave_to_other_process(mut self, poller: &Poller) {
        self.stage.sockets().for_each(|(_, socket)| poller.deregister(socket));
        self.guard.end(Outcome::HandedOver.into(), &[]);
    }

    fn wait_or_end<T>(self: Box<Self>, progress: Poll<Result<T, End>>) -> Option<Box<Self>> {
        match progress {
            Poll::Ready(Err(end)) => self.end(end),
            _ => Some(self),
        }
    }

    fn end(mut self, end: impl Into<End>) -> Option<Box<Self>> {
        let now = Instant::now();
        self.note_open_wait(now);
        if self.guard.connection.since + MIN_LOSSY_AGE <= now {
            self.count_retransmissions();
        }
        let end = end.into();
        if let Stage::Preread(preread) = &mut self.stage {
            alert::send_if_due(preread, &self.guard, end.outcome);
        }
        self.guard.end(end, self.stage.received());
        // Closing sends no FIN while another process, which may be hung, holds the sockets.
        if self.is_shared {
            self.stage.sockets().for_each(|(_, socket)| socket.shut(Shutdown::Both));
        }
        None
    }
}

fn timings(sockets: &[Socket; 2]) -> Timings {
    let states = sockets.each_ref().map(|socket| SendState::of(&SockRef::from(socket)));
    let [client, backend] = states.map(|state| (!state.round_trip.is_zero()).then_some(state));
    let live = client.iter().chain(&backend);
    Timings {
        idle: live.map(|state| state.since_last_send.min(state.since_last_receive)).min(),
        client_round_trip: client.map(|state| state.round_trip),
        backend_round_trip: backend.map(|state| state.round_trip),
    }
}

impl Stage {
    fn preread(guard: &ConnectionGuard, client: socket2::Socket, state: PrereadState) -> Self {
        let deadline = guard.connection.since + guard.shared.settings.timeouts.hello;
        Self::Preread(Box::new(Preread::new(Socket::new(client), state, deadline)))
    }

    /// What the client has sent, for as long as no backend has it for good.
    fn received(&self) -> &[u8] {
        match self {
            Self::Preread(preread) => &preread.state.received,
            Self::Connect(connect) => &connect.client.state.received,
            Self::Relay(_) => &[],
        }
    }

    /// The client's socket, and then the backend's if there is one yet.
    fn sockets(&mut self) -> impl Iterator<Item = (Side, &mut Socket)> {
        let (client, backend) = match self {
            Self::Preread(preread) => (&mut preread.client, None),
            Self::Connect(connect) => connect.sockets(),
            Self::Relay(relay) => {
                let [client, backend] = relay.sockets();
                (client, Some(backend))
            }
        };
        Side::BOTH.into_iter().zip(std::iter::once(client).chain(backend))
    }
}
