//! What is counted about connections. Plain atomics, which a scrape reads without a lock.

use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::figures::{Figures, Visitor};

macro_rules! outcomes {
    ($($variant:ident = $label:literal,)*) => {
        /// How a connection ended. Each has exactly one, for its counter and its log line.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Outcome { $($variant,)* }

        impl Outcome {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)* }
            }
        }
    };
}

outcomes! {
    // Before a route is chosen.
    Probe = "probe",
    BadProxyHeader = "bad_proxy_header",
    NotTls = "not_tls",
    PlainCql = "plain_cql",
    BadHello = "bad_hello",
    HelloTooLarge = "hello_too_large",
    HelloTimeout = "hello_timeout",
    ShedForCount = "shed_count",
    ShedForMemory = "shed_memory",
    NoName = "no_name",
    UnknownName = "unknown_name",
    // Refused on a route.
    Suspended = "suspended",
    SourceDenied = "source_denied",
    TotalLimit = "limit_total",
    TenantLimit = "limit_tenant",
    RateLimit = "limit_rate",
    ClientLimit = "limit_client",
    NoBackend = "no_backend",
    DialFailed = "dial_failed",
    NoAnswer = "no_answer",
    OutOfResources = "out_of_resources",
    // After relaying.
    ClientClosed = "client_closed",
    BackendClosed = "backend_closed",
    ClientError = "client_error",
    BackendError = "backend_error",
    IdleTimeout = "idle_timeout",
    Drained = "drained",
    HandedOver = "handed_over",
    Panicked = "panicked",
}

impl Outcome {
    pub(crate) fn needs_no_route(self) -> bool {
        self <= Self::UnknownName
    }

    pub(crate) fn is_refusal(self) -> bool {
        (Self::BadProxyHeader..=Self::OutOfResources).contains(&self)
    }
}

/// Upper bounds of the histograms. They tell apart a backend within a zone, one across regions, one
/// that was reached by a retry, and one that met the deadline.
const BUCKETS: [Duration; 6] = [
    Duration::from_millis(1),
    Duration::from_millis(5),
    Duration::from_millis(25),
    Duration::from_millis(250),
    Duration::from_secs(1),
    Duration::from_secs(4),
];

/// Upper bounds for a backend's answers: the usual targets of an SLO, and then drivers' timeouts.
const ANSWER_BUCKETS: [Duration; 13] = [
    Duration::from_millis(1),
    Duration::from_micros(2500),
    Duration::from_millis(5),
    Duration::from_millis(10),
    Duration::from_millis(25),
    Duration::from_millis(50),
    Duration::from_millis(100),
    Duration::from_millis(250),
    Duration::from_millis(500),
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(5),
    Duration::from_secs(10),
];

/// The figures of one tenant or one route.
#[derive(Debug, Default)]
pub(crate) struct Stats {
    pub(crate) open: AtomicUsize,
    pub(crate) to_backend: Counter,
    pub(crate) to_client: Counter,
    /// The part of those bytes whose backend is in another zone.
    pub(crate) cross_zone_to_backend: Counter,
    pub(crate) cross_zone_to_client: Counter,
    /// Connections that have reached a backend. A hand-over adds none.
    pub(crate) opened: Counter,
    pub(crate) dial_failures: Counter,
    pub(crate) dials: Histogram,
    pub(crate) health: HealthStats,
    pub(crate) answers: AnswerTimes,
    /// Connections found waiting over a second for an answer, by a sweep that runs each second.
    pub(crate) overdue_seconds: Counter,
    pub(crate) retransmissions_to_client: Counter,
    pub(crate) retransmissions_to_backend: Counter,
    /// In nanoseconds, and only a tenant's.
    pub(crate) throttled_to_client: Counter,
    pub(crate) throttled_to_backend: Counter,
    ended: [Counter; Outcome::ALL.len()],
}

impl Stats {
    pub(crate) fn ended(&self, outcome: Outcome) -> &Counter {
        &self.ended[outcome as usize]
    }
}

impl Figures for Stats {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.counter("to_backend", &self.to_backend);
        visitor.counter("to_client", &self.to_client);
        visitor.counter("cross_zone_to_backend", &self.cross_zone_to_backend);
        visitor.counter("cross_zone_to_client", &self.cross_zone_to_client);
        visitor.counter("opened", &self.opened);
        visitor.counter("dial_failures", &self.dial_failures);
        self.dials.visit("dials", visitor);
        self.answers.visit("answers", visitor);
        visitor.counter("overdue_seconds", &self.overdue_seconds);
        visitor.counter("retransmissions_to_client", &self.retransmissions_to_client);
        visitor.counter("retransmissions_to_backend", &self.retransmissions_to_backend);
        visitor.counter("throttled_to_client", &self.throttled_to_client);
        visitor.counter("throttled_to_backend", &self.throttled_to_backend);
        self.health.visit(visitor);
        for &outcome in Outcome::ALL {
            visitor.counter(format_args!("ended/{}", outcome.label()), self.ended(outcome));
        }
    }
}

/// The figures of one backend, or of all those of a tenant or a route.
#[derive(Debug, Default)]
pub(crate) struct HealthStats {
    pub(crate) ejections: Counter,
    pub(crate) retries: Counter,
    pub(crate) first_bytes: Histogram,
}

impl Figures for HealthStats {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.counter("ejections", &self.ejections);
        visitor.counter("retries", &self.retries);
        self.first_bytes.visit("first_bytes", visitor);
    }
}

/// Each tenant has three, so the counts are inline and cost no allocation.
#[derive(Debug)]
pub(crate) struct Histogram<const BOUNDS: usize = { BUCKETS.len() }> {
    pub(super) bounds: &'static [Duration; BOUNDS],
    /// Not cumulative.
    pub(super) counts: [Counter; BOUNDS],
    /// The times that are longer than every bound.
    pub(super) longer: Counter,
    pub(super) nanos: Counter,
}

type AnswerTimes = Histogram<{ ANSWER_BUCKETS.len() }>;

impl<const BOUNDS: usize> Histogram<BOUNDS> {
    fn new(bounds: &'static [Duration; BOUNDS]) -> Self {
        let counts = [const { Counter::new() }; BOUNDS];
        Self { bounds, counts, longer: Counter::new(), nanos: Counter::new() }
    }

    pub(crate) fn add(&self, time: Duration) {
        let bucket = self.bounds.partition_point(|bound| *bound < time);
        self.counts.get(bucket).unwrap_or(&self.longer).add(1);
        self.nanos.add(time.as_nanos() as u64);
    }

    /// The names depend on the bounds, so that a release with other bounds starts from zero.
    pub(crate) fn visit(&self, name: &str, visitor: &mut Visitor<'_>) {
        let bounds: u128 = self.bounds.iter().map(Duration::as_micros).sum();
        for (index, count) in self.counts.iter().chain([&self.longer]).enumerate() {
            visitor.counter(format_args!("{name}/{bounds}/{index}"), count);
        }
        visitor.counter(format_args!("{name}/{bounds}/nanos"), &self.nanos);
    }
}

impl Default for Histogram {
    fn default() -> Self {
        Self::new(&BUCKETS)
    }
}

impl Default for AnswerTimes {
    fn default() -> Self {
        Self::new(&ANSWER_BUCKETS)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn take(&self) -> u64 {
        self.0.swap(0, Relaxed)
    }
}

/// In whole milliseconds, up to 49 days.
#[derive(Debug, Default)]
pub(crate) struct LongestTime(AtomicU32);

impl LongestTime {
    /// Only one thread at a time may call it, which saves each answer a locked instruction.
    pub(crate) fn raise(&self, time: Duration) {
        let millis = time.as_millis().try_into().unwrap_or(u32::MAX);
        self.0.store(millis.max(self.0.load(Relaxed)), Relaxed);
    }

    pub(crate) fn get(&self) -> Duration {
        Duration::from_millis(self.0.load(Relaxed).into())
    }
}
