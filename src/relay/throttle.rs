//! Holds a relay to its tenant's bandwidth, by reading less. The kernel then pushes back on the
//! sender, so nothing is buffered here.

use std::num::NonZeroU64;
use std::time::Instant;

use super::Side;
use crate::routing::{Bucket, Priority, Tenant, Wait};
use crate::telemetry::stats::Counter;

/// A side that sends more than this before the other speaks is streaming, or paging through a scan.
const MEDIUM_MESSAGE: usize = 16 * 1024;

/// A query by key, or its answer. Every new stream begins as one, so it must be cheap to be wrong.
const SMALL_MESSAGE: usize = 2 * 1024;

/// Only the relays of a tenant with a limit have one.
pub(super) struct Throttle {
    pub(super) limit: NonZeroU64,
    /// Under the side that each reads.
    lanes: [Lane; 2],
}

#[derive(Default)]
struct Lane {
    /// The bytes read since the other side last spoke.
    message: usize,
    /// The same of the message before. One page of a scan foretells the next.
    last_message: usize,
    wait: Option<Wait>,
}

impl Throttle {
    pub(super) fn new(limit: NonZeroU64) -> Self {
        Self { limit, lanes: Default::default() }
    }

    /// How many bytes may be read from this side now. `None` until the `deadline`.
    pub(super) fn allow(&mut self, source: Side, tenant: &Tenant, now: Instant) -> Option<usize> {
        let lane = &mut self.lanes[source as usize];
        if lane.wait.as_ref().is_some_and(|wait| now < wait.until) {
            return None;
        }
        lane.wait = None;
        let (priority, max_bytes) = lane.priority();
        let (bucket, throttled_nanos) = bucket(tenant, source);
        match bucket.allow(self.limit, priority, throttled_nanos, now) {
            Ok(allowed) => Some(allowed.min(max_bytes)),
            Err(wait) => {
                lane.wait = Some(wait);
                None
            }
        }
    }

    pub(super) fn spend(&mut self, source: Side, bytes: usize, tenant: &Tenant, now: Instant) {
        if bytes == 0 {
            return;
        }
        bucket(tenant, source).0.spend(self.limit, bytes, now);
        self.lanes[source as usize].message += bytes;
        let other = &mut self.lanes[source.other() as usize];
        // A message that is still being held back has not ended.
        if other.message > 0 && other.wait.is_none() {
            other.last_message = std::mem::take(&mut other.message);
        }
    }

    /// Ends the waits that are over, even for a side that has nothing to read any more.
    pub(super) fn end_waits(&mut self, now: Instant) {
        for lane in &mut self.lanes {
            lane.wait.take_if(|wait| wait.until <= now);
        }
    }

    pub(super) fn is_holding(&self, source: Side) -> bool {
        self.lanes[source as usize].wait.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.lanes.iter().filter_map(|lane| Some(lane.wait.as_ref()?.until)).min()
    }
}

impl Lane {
    /// With the most that may be read at it: one byte more than such a message has.
    fn priority(&self) -> (Priority, usize) {
        let size = self.message.max(self.last_message);
        let classes =
            [(Priority::SmallMessage, SMALL_MESSAGE), (Priority::MediumMessage, MEDIUM_MESSAGE)];
        let class = classes.into_iter().find(|(_, max)| size <= *max);
        class.map_or((Priority::Stream, usize::MAX), |(priority, max)| {
            (priority, max + 1 - self.message)
        })
    }
}

fn bucket(tenant: &Tenant, source: Side) -> (&Bucket, &Counter) {
    match source {
        Side::Client => {
            (&tenant.bandwidth.buckets().to_backend, &tenant.stats.throttled_to_backend)
        }
        Side::Backend => (&tenant.bandwidth.buckets().to_client, &tenant.stats.throttled_to_client),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::routing::{RouteKey, RouteSpec, SharedState};

    /// A client that asks again as soon as it has the whole of an answer.
    struct Flow {
        throttle: Throttle,
        answer: usize,
        left: usize,
    }

    impl Flow {
        /// Returns whether it had to wait.
        fn step(&mut self, tenant: &Tenant, now: Instant) -> bool {
            if self.left == 0 {
                self.throttle.spend(Side::Client, 1, tenant, now);
                self.left = self.answer;
            }
            let allowed = self.throttle.allow(Side::Backend, tenant, now);
            let read = allowed.unwrap_or(0).min(self.left);
            self.throttle.spend(Side::Backend, read, tenant, now);
            self.left -= read;
            allowed.is_none()
        }
    }

    #[test]
    fn small_queries_never_wait_for_any_number_of_streams_or_scans_once_those_have_begun() {
        for (count, answer) in [(8, usize::MAX), (200, usize::MAX), (200, 100_000), (50, 12_000)] {
            let spec = RouteSpec::new(RouteKey::Port(1), "t".into(), "test".into());
            let route = SharedState::default().route(Arc::new(spec));
            let limit = NonZeroU64::new(1_000_000).unwrap();
            let flow = |answer| Flow { throttle: Throttle::new(limit), answer, left: 0 };
            let mut large: Vec<_> = (0..count).map(|_| flow(answer)).collect();
            let mut small = flow(100);
            let start = Instant::now();
            for millis in 0..8000 {
                let now = start + Duration::from_millis(millis);
                large.iter_mut().for_each(|flow| _ = flow.step(&route.tenant, now));
                let has_waited = small.step(&route.tenant, now);
                assert!(!has_waited || millis < 1500, "{count} of {answer} at {millis}");
            }
        }
    }
}
