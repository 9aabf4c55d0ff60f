//! A tenant's limit on bytes a second, which all workers share.

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::telemetry::stats::Counter;

/// A tenant that has been idle may send this much of its rate at once.
const BURST: Duration = Duration::from_millis(100);

/// Small messages may overdraw by this much of the rate, so they pass while streams wait. With the
/// burst, it comes to 6% of five seconds.
const OVERDRAFT: Duration = Duration::from_millis(200);

/// Higher priorities can use up a limit by themselves, so each is sure of one read in this many.
const GUARANTEED_SHARE: u32 = 10;

/// A connection asks again after this long at most, so a new limit soon applies to it.
const MAX_WAIT: Duration = Duration::from_millis(250);

/// Smaller reads cost too much CPU, and larger ones queue on the link in front of other tenants.
const USUAL_READ: f64 = 16.0 * 1024.0;

#[derive(Debug, Default)]
pub(crate) struct Bandwidth {
    /// Zero for no limit.
    bytes_per_second: AtomicU64,
    /// Made at their first use, since most tenants have no limit.
    buckets: OnceLock<Box<Buckets>>,
}

#[derive(Debug, Default)]
pub(crate) struct Buckets {
    pub(crate) to_backend: Bucket,
    pub(crate) to_client: Bucket,
}

/// A token bucket for one direction.
#[derive(Debug, Default)]
pub(crate) struct Bucket {
    level: Mutex<Level>,
    /// Each connection that waits holds a copy.
    waiters: Arc<()>,
}

#[derive(Debug, Default)]
struct Level {
    /// The bytes so far have been paid for up to this time. Kept as a time, it suits any new limit.
    paid_until: Option<Instant>,
    /// The time spent throttled has been counted up to this time.
    counted_until: Option<Instant>,
    /// When each priority last got a read.
    served: [Option<Instant>; 3],
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Priority {
    Stream,
    MediumMessage,
    SmallMessage,
}

/// Tells a connection when to ask again. It counts as waiting until this is dropped.
pub(crate) struct Wait {
    pub(crate) until: Instant,
    _waiter: Arc<()>,
}

impl Bandwidth {
    pub(super) fn new(limit: Option<NonZeroU64>) -> Self {
        let bandwidth = Self::default();
        bandwidth.set_limit(limit);
        bandwidth
    }

    pub(crate) fn limit(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.bytes_per_second.load(Relaxed))
    }

    pub(crate) fn buckets(&self) -> &Buckets {
        self.buckets.get_or_init(Box::default)
    }

    pub(super) fn set_limit(&self, limit: Option<NonZeroU64>) {
        self.bytes_per_second.store(limit.map_or(0, NonZeroU64::get), Relaxed);
    }
}

impl Bucket {
    /// How many bytes may be read now. The time for which any connection waits goes to `throttled`.
    pub(crate) fn allow(
        &self,
        limit: NonZeroU64,
        priority: Priority,
        throttled_nanos: &Counter,
        now: Instant,
    ) -> Result<usize, Wait> {
        let mut level = self.level.lock();
        let paid_until = level.paid_until(now);
        let may_pay_until = now + priority.overdraft();
        let step = smallest_read(limit);
        let is_starved =
            level.served[priority as usize].is_none_or(|at| at + GUARANTEED_SHARE * step <= now);
        let credit = match may_pay_until.saturating_duration_since(paid_until) {
            credit if credit >= step => Some(credit),
            _ => (is_starved && paid_until <= now + OVERDRAFT + step).then_some(step),
        };
        if let Some(credit) = credit {
            level.served[priority as usize] = Some(now);
            return Ok((credit.as_secs_f64() * limit.get() as f64) as usize);
        }

        // At random times, so that all get a fair share and about two ask for each read on offer.
        let waiter = Arc::clone(&self.waiters);
        let waiters = u32::try_from(Arc::strong_count(&waiter) - 1).unwrap_or(u32::MAX);
        let spread = step.saturating_mul(waiters).min(MAX_WAIT / 2).mul_f64(fastrand::f64());
        let until = now + (paid_until + step - may_pay_until).min(MAX_WAIT / 2) + spread;

        let counted_until = level.counted_until.map_or(now, |counted| counted.max(now));
        throttled_nanos.add(until.saturating_duration_since(counted_until).as_nanos() as u64);
        level.counted_until = Some(counted_until.max(until));
        Err(Wait { until, _waiter: waiter })
    }

    pub(crate) fn spend(&self, limit: NonZeroU64, bytes: usize, now: Instant) {
        let mut level = self.level.lock();
        let cost = Duration::from_secs_f64(bytes as f64 / limit.get() as f64);
        level.paid_until = Some(level.paid_until(now) + cost);
    }
}

impl Priority {
    fn overdraft(self) -> Duration {
        match self {
            Self::Stream => Duration::ZERO,
            Self::MediumMessage => OVERDRAFT / 2,
            Self::SmallMessage => OVERDRAFT,
        }
    }
}

impl Level {
    fn paid_until(&self, now: Instant) -> Instant {
        let full = now - BURST;
        self.paid_until.map_or(full, |until| until.max(full))
    }
}

/// As the time that it takes at the limit.
fn smallest_read(limit: NonZeroU64) -> Duration {
    let usual = Duration::from_secs_f64(USUAL_READ / limit.get() as f64);
    usual.clamp(Duration::from_millis(1), Duration::from_millis(20))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    const SPAN: Duration = Duration::from_secs(5);

    #[derive(Default, Clone)]
    struct Flow {
        bytes: usize,
        refusals: usize,
    }

    /// Runs connections that read up to a size and then pause. Returns the share of the time spent
    /// throttled too.
    fn simulate(limit: u64, flows: &[(Priority, usize, Duration)]) -> (Vec<Flow>, f64) {
        fastrand::seed(limit);
        let limit = NonZeroU64::new(limit).unwrap();
        let bucket = Bucket::default();
        let throttled = Counter::new();
        let start = Instant::now();
        let mut results = vec![Flow::default(); flows.len()];
        let mut due: BTreeMap<_, Option<Wait>> =
            (0..flows.len()).map(|index| ((start, index), None)).collect();
        while let Some(((now, index), wait)) =
            due.pop_first().filter(|((at, _), _)| *at < start + SPAN)
        {
            drop(wait);
            let (priority, size, pause) = flows[index];
            match bucket.allow(limit, priority, &throttled, now) {
                Ok(allowed) => {
                    bucket.spend(limit, allowed.min(size), now);
                    results[index].bytes += allowed.min(size);
                    due.insert((now + pause, index), None)
                }
                Err(wait) => {
                    results[index].refusals += 1;
                    due.insert((wait.until, index), Some(wait))
                }
            };
        }
        (results, throttled.get() as f64 / SPAN.as_nanos() as f64)
    }

    const STREAM: (Priority, usize, Duration) = (Priority::Stream, 1 << 20, Duration::ZERO);

    #[test]
    fn any_number_of_streams_or_small_messages_come_within_a_tenth_of_any_limit() {
        let flood = (Priority::SmallMessage, 4000, Duration::ZERO);
        for limit in [1000, 100_000, 10_000_000, 1_000_000_000] {
            for (flow, count) in [(STREAM, 1), (STREAM, 8), (STREAM, 2000), (flood, 50)] {
                let (results, throttled) = simulate(limit, &vec![flow; count]);
                let bytes: usize = results.iter().map(|flow| flow.bytes).sum();
                let share = bytes as f64 / (5 * limit) as f64;
                assert!((0.97..1.07).contains(&share), "{limit}, {count}: {share}");
                assert!((0.9..1.06).contains(&throttled), "{limit}, {count}: {throttled}");
            }
        }
    }

    #[test]
    fn streams_share_alike_and_small_messages_never_wait_for_them() {
        let mut flows = vec![STREAM; 8];
        flows.push((Priority::SmallMessage, 1000, Duration::from_millis(1)));
        let (mut results, _) = simulate(10_000_000, &flows);
        assert_eq!(results.pop().unwrap().refusals, 0);
        for stream in results {
            assert!((4_000_000..8_000_000).contains(&stream.bytes), "{}", stream.bytes);
        }
    }

    #[test]
    fn a_flood_of_small_messages_leaves_streams_a_share() {
        let mut flows = vec![(Priority::SmallMessage, 1000, Duration::ZERO); 50];
        flows.extend([STREAM; 8]);
        let (results, _) = simulate(1_000_000, &flows);
        let bytes = |flows: &[Flow]| flows.iter().map(|flow| flow.bytes).sum::<usize>();
        assert!(bytes(&results[50..]) > 300_000 && bytes(&results) < 5_400_000);
    }

    #[test]
    fn a_tenant_under_its_limit_is_never_throttled() {
        let flows = [(Priority::Stream, 50_000, Duration::from_millis(100)); 4];
        assert_eq!(simulate(10_000_000, &flows).1, 0.0);
    }
}
