//! One direction's part of a turn: moves its bytes, within the tenant's bandwidth, and times the backend.

use std::time::Instant;

use super::answer_timer::AnswerTimer;
use super::direction::{COPY_SIZE, Step};
use super::packed_instant::PackedInstant;
use super::throttle::Throttle;
use super::{Ending, Relay, RelayContext, RelayShared, Report, Side};
use crate::routing::Tenant;

/// A stream moves at most this many pipefuls before other connections get a turn. Yielding after
/// each one would cost it more CPU.
const STEPS_PER_TURN: usize = 8;

/// A short turn ends once it has moved this much. A page of results still fits in one.
pub(super) const SHORT_TURN_BYTES: usize = 128 * 1024;

impl Relay {
    /// Returns whether bytes were delivered, or the direction changed its state.
    pub(super) fn advance_direction(
        &mut self,
        source: Side,
        shared: &RelayShared,
        context: &mut RelayContext,
        tenant: &Tenant,
        report: &impl Fn(Report),
    ) -> bool {
        let sink = source.other();
        let is_short = context.now < context.short_turns_until;
        let mut allowance = if is_short { SHORT_TURN_BYTES } else { usize::MAX };
        let mut has_changed = false;
        for _ in 0..STEPS_PER_TURN {
            let Some(step) = self.step(source, allowance, shared, context, tenant) else {
                break;
            };
            match step {
                Step::Moved(0) => continue,
                Step::Moved(sent) => {
                    report(Report::Sent(sink, sent));
                    self.note_bytes(source, sent, shared, context, report);
                    allowance = allowance.saturating_sub(sent);
                    // A smaller read would end the direction's splicing.
                    if allowance < COPY_SIZE {
                        return true;
                    }
                }
                Step::SinkFailed(error) => self.peer_failed(sink, error.kind()),
                Step::SourceEnded(result) => self.source_ended(source, result),
            }
            has_changed = true;
        }
        // The time that we hold back an answer, or the rest of a request, is not the backend's.
        if self.answer_timer.is_running() && self.is_holding_back(source) {
            match source {
                Side::Backend => self.stop_answer_timer(PackedInstant::new(context.now), report),
                Side::Client => self.answer_timer = AnswerTimer::default(),
            }
        }
        has_changed
    }

    /// `None` if the direction must wait, for a socket or for bandwidth.
    fn step(
        &mut self,
        source: Side,
        max_bytes: usize,
        shared: &RelayShared,
        context: &mut RelayContext,
        tenant: &Tenant,
    ) -> Option<Step> {
        let direction = &mut self.directions[source as usize];
        let [client, backend] = &mut self.sockets;
        let (from, to) = match source {
            Side::Client => (client, backend),
            Side::Backend => (backend, client),
        };
        if !direction.can_step(from, to) {
            return None;
        }
        let Some(throttle) = self.throttle.as_mut().filter(|_| direction.would_read()) else {
            return Some(direction.step(from, to, max_bytes, &mut context.buffer, &shared.pipes));
        };
        let allowed = throttle.allow(source, tenant, context.now)?.min(max_bytes);
        let step = direction.step(from, to, allowed, &mut context.buffer, &shared.pipes);
        if let Step::Moved(sent) = step {
            throttle.spend(source, sent + direction.pending_length(), tenant, context.now);
        }
        Some(step)
    }

    /// What is left after a drain's close goes at full speed, so that the drain ends on time.
    pub(super) fn follow_limit(&mut self, tenant: &Tenant, now: Instant) {
        match tenant.bandwidth.limit().filter(|_| self.ending != Some(Ending::Drained)) {
            None => self.throttle = None,
            Some(limit) => {
                let throttle = self.throttle.get_or_insert_with(|| Box::new(Throttle::new(limit)));
                throttle.limit = limit;
                throttle.end_waits(now);
            }
        }
    }

    pub(super) fn is_throttled(&self, source: Side) -> bool {
        self.throttle.as_ref().is_some_and(|throttle| throttle.is_holding(source))
            && self.directions[source as usize].would_read()
    }

    /// Whether this side has sent bytes that only the throttle keeps us from reading.
    pub(super) fn is_holding_back(&self, source: Side) -> bool {
        self.is_throttled(source) && self.sockets[source as usize].has_unread_bytes()
    }

    fn stop_answer_timer(&mut self, now: PackedInstant, report: &impl Fn(Report)) {
        if let Some(wait) = self.answer_timer.stop(now) {
            report(Report::Waited(wait));
        }
    }

    fn note_bytes(
        &mut self,
        source: Side,
        bytes: usize,
        shared: &RelayShared,
        context: &mut RelayContext,
        report: &impl Fn(Report),
    ) {
        let now = PackedInstant::new(context.now);
        match source {
            Side::Backend => self.stop_answer_timer(now, report),
            // While the client has yet to take earlier bytes, we would not see the backend's next.
            Side::Client if self.directions[Side::Backend as usize].has_pending() => {}
            Side::Client => self.answer_timer.start(now),
        }
        if self.spoke_last != source {
            self.unanswered_bytes = 0;
            context.shorten_turns();
            if let Some(since) = self.spoke_at {
                self.liveness.note_exchange(since.get(), context.now, &shared.peer_timeouts);
            }
        }
        if let Some(close) = &mut self.pending_close {
            close.note_bytes(self.spoke_last, source, bytes, context.now);
        }
        self.spoke_last = source;
        self.spoke_at = Some(now);
        self.unanswered_bytes = self.unanswered_bytes.saturating_add(bytes as u32);
        self.bytes_moved = self.bytes_moved.saturating_add(bytes.try_into().unwrap_or(u16::MAX));
    }
}
