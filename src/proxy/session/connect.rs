//! A session's second stage: tries the route's backends in turn, until one has the client for good.
//!
//! That is as soon as it is connected, unless another stands by and the opening is safe to repeat.
//! Then it is when the backend answers, the client says more, or the time for retries is over.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::attempt::Attempt;
use super::client::Client;
use super::context::WorkerContext;
use super::guard::{ConnectionGuard, End};
use super::late::LateAttempts;
use super::preread::Preread;
use crate::net::tcp;
use crate::protocol::opening::Opening;
use crate::protocol::proxy_header::{self, Ends};
use crate::proxy::admission::spare_sockets::SpareSocket;
use crate::proxy::poller::{ConnectionId, Source};
use crate::relay::{Relay, Side, Socket};
use crate::routing::{
    Backend, Condition, ConnectPlan, Draw, Fault, PlannedAttempt, Route, Silence,
};
use crate::telemetry::stats::Outcome;

/// A turn dials one backend at most, so that a route whose backends all fail holds up no other.
pub(super) struct Connect {
    pub(super) client: Client,
    route: Arc<Route>,
    draw: Draw,
    started: Instant,
    plan: ConnectPlan,
    dials: usize,
    current: Option<Attempt>,
    late: LateAttempts,
    last_failure: Option<Failure>,
    /// The backends that ended an attempt. The opening may be the cause, until another answers it.
    unanswered: Vec<(Arc<Backend>, Fault)>,
}

enum Progress {
    Waiting,
    /// The backend has the client for good.
    Chosen,
    /// No backend has answered, and one must now have the client.
    OutOfTime,
    /// The attempt is over, and the next may begin.
    Dropped,
    /// The next may begin, while this one stays open.
    Late(SpareSocket),
}

struct Failure {
    backend: Arc<Backend>,
    outcome: Outcome,
    cause: String,
}

impl Connect {
    pub(super) fn new(preread: Preread, route: Arc<Route>, id: ConnectionId, now: Instant) -> Self {
        let draw = Draw::random();
        Self {
            client: Client::new(preread, route.backends_for(draw).has_standby()),
            route,
            draw,
            started: now,
            plan: ConnectPlan::new(id, now),
            dials: 0,
            current: None,
            late: LateAttempts::default(),
            last_failure: None,
            unanswered: Vec::new(),
        }
    }

    pub(super) fn advance(
        &mut self,
        guard: &mut ConnectionGuard,
        context: &mut WorkerContext,
    ) -> Poll<Result<Attempt, End>> {
        if let Some(bytes) = self.client.large_memory() {
            guard.hold_hello(bytes);
        }
        if let Some(attempt) = self.take_late_answer(context) {
            return Poll::Ready(resume(attempt, guard, context));
        }
        let current = match self.current.take() {
            None => self.begin(guard, context)?,
            current => current,
        };
        let Some(mut attempt) = current else {
            return Poll::Pending;
        };
        match self.advance_attempt(&mut attempt, guard, context)? {
            Progress::Chosen => return Poll::Ready(Ok(attempt)),
            Progress::OutOfTime => {
                let oldest = self.late.take_oldest().map(|oldest| resume(oldest, guard, context));
                return Poll::Ready(oldest.unwrap_or(Ok(attempt)));
            }
            Progress::Waiting => self.current = Some(attempt),
            Progress::Late(socket) => self.late.keep(attempt, socket),
            Progress::Dropped => {}
        }
        Poll::Pending
    }

    /// The relay begins with what the backend has yet to get, and what it has answered.
    pub(super) fn into_relay(
        self,
        attempt: Attempt,
        guard: &mut ConnectionGuard,
        now: Instant,
    ) -> Relay {
        self.route.count(|stats| stats.dials.add(attempt.connected_after.unwrap_or_default()));
        tracing::debug!(id = %guard.id(), backend = %attempt.backend.address, "relaying");
        guard.set_backend(attempt.backend, self.started, attempt.began);
        guard.find_source_for_log(&attempt.socket);
        guard.log_opening();
        guard.count_bytes(Side::Backend, attempt.bytes.sent);
        Relay::new(self.client.socket, attempt.socket, attempt.bytes, now)
    }

    /// The client's socket, and that of the attempt under way.
    pub(super) fn sockets(&mut self) -> (&mut Socket, Option<&mut Socket>) {
        (&mut self.client.socket, self.current.as_mut().map(|attempt| &mut attempt.socket))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.current.as_ref().map(|attempt| attempt.deadline)
    }

    /// Whether the next turn has work for which no event will come, or that should wait its turn.
    pub(super) fn has_more(&self) -> bool {
        self.current
            .as_ref()
            .is_none_or(|attempt| attempt.is_connected() && self.client.socket.is_readable())
    }

    fn take_late_answer(&mut self, context: &mut WorkerContext) -> Option<Attempt> {
        loop {
            let (attempt, result) = self.late.take_finished(&mut context.relay.buffer)?;
            match result {
                Ok(()) => {
                    self.answered(&attempt, context.relay.now);
                    return Some(attempt);
                }
                Err(fault) => _ = self.got_no_answer(&attempt.planned, fault),
            }
        }
    }

    /// `None` if the dial failed at once.
    fn begin(
        &mut self,
        guard: &ConnectionGuard,
        context: &WorkerContext,
    ) -> Result<Option<Attempt>, End> {
        let now = context.relay.now;
        self.follow_route(guard)?;
        let Some(planned) = self.plan.next(self.route.backends_for(self.draw), now) else {
            let oldest = self.late.take_oldest().ok_or_else(|| self.give_up())?;
            return resume(oldest, guard, context).map(Some);
        };
        let failure = self.last_failure.take();
        if let Some(Failure { backend, cause, .. }) = &failure {
            tracing::debug!(id = %guard.id(), backend = %backend.address, cause, "attempt failed");
        }
        if let Some(failure) = failure.filter(|it| it.outcome != Outcome::OutOfResources) {
            self.route.count_health(&failure.backend, |stats| stats.retries.add(1));
        }
        self.dials += 1;
        tracing::debug!(
            id = %guard.id(),
            backend = %planned.backend.address,
            attempt = self.dials,
            backends = self.route.backends_for(self.draw).offered().len(),
            its_connections = planned.backend.open(),
            its_fault = planned.backend.condition().fault().map(display),
            "dialling"
        );
        match self.dial(planned.backend.address, guard, context) {
            Ok(socket) => Ok(Some(Attempt::new(planned, socket, now))),
            Err(error) => {
                self.dial_failed(&planned, &error, now);
                Ok(None)
            }
        }
    }

    fn dial(
        &self,
        address: SocketAddr,
        guard: &ConnectionGuard,
        context: &WorkerContext,
    ) -> io::Result<Socket> {
        guard.shared.fd_reserve.refill()?;
        let speaks_first = !self.client.state.received.is_empty();
        let socket = tcp::connect(address, speaks_first)?;
        context.poller.register(&socket, Source::Socket(guard.connection.id, Side::Backend))?;
        Ok(Socket::dialled(socket))
    }

    fn advance_attempt(
        &mut self,
        attempt: &mut Attempt,
        guard: &ConnectionGuard,
        context: &mut WorkerContext,
    ) -> Result<Progress, End> {
        let now = context.relay.now;
        if !attempt.is_connected() {
            // After a second dial, an event may belong to either.
            match attempt.poll_dial(self.dials == 1, now) {
                Poll::Pending => return Ok(Progress::Waiting),
                Poll::Ready(Err(error)) => {
                    return Ok(self.dial_failed(&attempt.planned, &error, now));
                }
                Poll::Ready(Ok(())) => {}
            }
            // The address may have passed to another tenant while the SYN was retransmitted.
            if self.follow_route(guard)?
                && !self.route.backends_for(self.draw).offers(&attempt.backend)
            {
                tracing::debug!(id = %guard.id(), "the backend has left the route meanwhile");
                return Ok(Progress::Dropped);
            }
            self.connected(attempt, guard, now)?;
        }

        let buffer = &mut context.relay.buffer;
        if self.client.opening() != Opening::Other {
            match attempt.receive(buffer) {
                Poll::Ready(Ok(())) => return Ok(self.answered(attempt, now)),
                Poll::Ready(Err(fault)) => return Ok(self.got_no_answer(&attempt.planned, fault)),
                Poll::Pending => attempt.bytes.unsent.extend(self.client.read(buffer)?),
            }
        }
        if self.client.opening() == Opening::Other {
            return Ok(Progress::Chosen);
        }
        if let Err(fault) = attempt.send() {
            return Ok(self.got_no_answer(&attempt.planned, fault));
        }
        if self.client.opening() == Opening::Repeatable {
            attempt.asked.get_or_insert(now);
        }
        Ok(self.handle_silence(attempt, guard, now))
    }

    fn handle_silence(
        &mut self,
        attempt: &mut Attempt,
        guard: &ConnectionGuard,
        now: Instant,
    ) -> Progress {
        let planned = &attempt.planned;
        attempt.deadline = match self.plan.judge_silence(
            self.route.backends_for(self.draw),
            planned,
            attempt.asked,
            now,
        ) {
            Silence::OutOfTime => return Progress::OutOfTime,
            Silence::WaitUntil(deadline) => deadline,
            Silence::TryAnother { or_wait_until } => {
                if let Some(socket) = guard.shared.admission.borrow_socket(&self.route.tenant.name)
                {
                    self.plan.skip(planned);
                    self.note_failure(planned, Outcome::NoAnswer, Fault::Silent);
                    return Progress::Late(socket);
                }
                match or_wait_until {
                    Some(deadline) => deadline,
                    None => return self.got_no_answer(planned, Fault::Silent),
                }
            }
        };
        Progress::Waiting
    }

    fn connected(
        &mut self,
        attempt: &mut Attempt,
        guard: &ConnectionGuard,
        now: Instant,
    ) -> Result<(), End> {
        attempt.connected_after = Some(self.started.elapsed());
        tracing::debug!(
            id = %guard.id(),
            backend = %attempt.backend.address,
            sends_proxy_header = self.route.spec.proxy_protocol,
            "connected"
        );
        if let Condition::Failing(Fault::Dial(_)) = attempt.backend.condition() {
            self.route.restore(&attempt.backend, now);
        }
        let is_final = self.client.opening() == Opening::Other;
        let received = &mut self.client.state.received;
        attempt.bytes.unsent = if is_final { std::mem::take(received) } else { received.clone() };
        if self.route.spec.proxy_protocol {
            let destination = self.client.destination()?;
            let ends = Ends { source: guard.connection.client(), destination };
            attempt.bytes.unsent.splice(..0, proxy_header::write(ends));
        }
        Ok(())
    }

    /// Returns whether the client's route has changed since the last call.
    fn follow_route(&mut self, guard: &ConnectionGuard) -> Result<bool, End> {
        let connection = &guard.connection;
        let table = guard.shared.table.load();
        let current = table.find(connection.name(), connection.port);
        // The connection was admitted under its tenant's limits, and can't move to another tenant.
        let Some(route) = current.filter(|route| Arc::ptr_eq(&route.tenant, &self.route.tenant))
        else {
            return Err(End::because(
                Outcome::NoBackend,
                "the route went while it was being dialled",
            ));
        };
        let has_changed = !Arc::ptr_eq(route, &self.route);
        if has_changed {
            self.route = Arc::clone(route);
            self.plan.follow(route.backends_for(self.draw));
        }
        Ok(has_changed)
    }

    fn dial_failed(
        &mut self,
        planned: &PlannedAttempt,
        error: &io::Error,
        now: Instant,
    ) -> Progress {
        // A shortage is not the backend's fault, and another address or family may still work.
        let outcome = if tcp::is_shortage(error) {
            self.plan.skip(planned);
            Outcome::OutOfResources
        } else {
            let fault = Fault::Dial(error.kind());
            self.plan.failed(planned, fault);
            self.route.eject(&planned.backend, fault, now);
            self.route.count(|stats| stats.dial_failures.add(1));
            Outcome::DialFailed
        };
        self.note_failure(planned, outcome, error);
        Progress::Dropped
    }

    fn got_no_answer(&mut self, planned: &PlannedAttempt, fault: Fault) -> Progress {
        // Until the opening is whole, the protocol may be one that no check of ours speaks.
        if self.client.opening() == Opening::Repeatable {
            planned.backend.suspect(fault);
        }
        self.plan.failed(planned, fault);
        self.unanswered.push((Arc::clone(&planned.backend), fault));
        self.note_failure(planned, Outcome::NoAnswer, fault);
        Progress::Dropped
    }

    fn note_failure(&mut self, planned: &PlannedAttempt, outcome: Outcome, cause: impl ToString) {
        let backend = Arc::clone(&planned.backend);
        self.last_failure = Some(Failure { backend, outcome, cause: cause.to_string() });
    }

    /// The opening was good, so the backends that gave it no answer were at fault. One that is late
    /// must be far slower too, or a cluster that is slow all over would lose its nodes in turn.
    fn answered(&self, attempt: &Attempt, now: Instant) -> Progress {
        if self.client.opening() != Opening::Repeatable {
            return Progress::Chosen;
        }
        let ended = self.unanswered.iter().map(|(backend, fault)| (backend, *fault));
        let late = self.late.iter().filter(|late| late.silence(now) > 2 * attempt.silence(now));
        for (backend, fault) in ended.chain(late.map(|late| (&late.planned.backend, Fault::Silent)))
        {
            if !Arc::ptr_eq(backend, &attempt.backend) {
                self.route.eject(backend, fault, now);
            }
        }
        Progress::Chosen
    }

    fn give_up(&self) -> End {
        if let Some(Failure { backend, outcome, cause }) = &self.last_failure {
            return End::because(*outcome, format_args!("{}: {cause}", backend.address));
        }
        match self.route.spec.unresolved.first() {
            Some(name) => End::because(Outcome::NoBackend, format_args!("{name} does not resolve")),
            None if self.route.has_backend() && !self.route.spec.shares.is_empty() => {
                End::because(Outcome::NoBackend, "its share of the route has no backend")
            }
            None => End::because(Outcome::NoBackend, "the route has no backend"),
        }
    }
}

/// A late attempt's events went to another. Registering it again brings one for its present state.
fn resume(
    attempt: Attempt,
    guard: &ConnectionGuard,
    context: &WorkerContext,
) -> Result<Attempt, End> {
    tracing::debug!(id = %guard.id(), backend = %attempt.backend.address, "back to a late backend");
    let source = Source::Socket(guard.connection.id, Side::Backend);
    let registered = context.poller.register(&attempt.socket, source);
    registered.map(|()| attempt).map_err(|error| End::because(Outcome::OutOfResources, error))
}
