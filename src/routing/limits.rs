//! The administrator's limits. They are part of the table, so that a reload changes them.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Limits {
    pub(crate) connections: Option<usize>,
    pub(crate) per_client: Option<usize>,
    pub(crate) waiting_hellos: Option<usize>,
    pub(crate) hello_memory: Option<usize>,
    pub(crate) every_tenant: TenantLimits,
    pub(crate) tenants: BTreeMap<String, TenantLimits>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct TenantLimits {
    pub(crate) max_connections: Option<usize>,
    pub(crate) max_rate: Option<NonZeroU32>,
    /// In bytes a second. `Some(None)` is a tenant that the limit for all does not apply to.
    pub(crate) max_bandwidth: Option<Option<NonZeroU64>>,
}

impl Limits {
    /// `capacity` is what the descriptor limit allows; no setting goes above it.
    pub(crate) fn total(&self, capacity: usize) -> usize {
        self.connections.map_or(capacity, |limit| limit.min(capacity))
    }

    /// By default a tenant leaves the last tenth to the others.
    pub(crate) fn tenant_connections(&self, tenant: &str, capacity: usize) -> usize {
        let total = self.total(capacity);
        let own = self.tenants.get(tenant).and_then(|limits| limits.max_connections);
        let configured = own.or(self.every_tenant.max_connections);
        configured.unwrap_or((total - total.div_ceil(10)).max(1))
    }

    pub(crate) fn tenant_rate(&self, tenant: &str) -> Option<NonZeroU32> {
        let own = self.tenants.get(tenant).and_then(|limits| limits.max_rate);
        own.or(self.every_tenant.max_rate)
    }

    pub(super) fn tenant_bandwidth(&self, tenant: &str) -> Option<NonZeroU64> {
        let own = self.tenants.get(tenant).and_then(|limits| limits.max_bandwidth);
        own.or(self.every_tenant.max_bandwidth).flatten()
    }

    /// In a reconnection storm, thousands of real clients may connect before any has spoken.
    pub(crate) fn waiting_hellos(&self) -> usize {
        self.waiting_hellos.unwrap_or(16_384)
    }

    /// Only a hello that has partly come counts. This holds 8,000 halves of a post-quantum one.
    pub(crate) fn hello_memory(&self) -> usize {
        self.hello_memory.unwrap_or(32 << 20)
    }
}

/// Admits a number of events a second, with up to a second's worth at once.
#[derive(Debug, Default)]
pub(crate) struct RateLimiter {
    /// Each event that is admitted moves this on by its share of a second.
    booked_until: Mutex<Option<Instant>>,
}

impl RateLimiter {
    pub(crate) fn admits(&self, per_second: NonZeroU32, now: Instant) -> bool {
        const SECOND: Duration = Duration::from_secs(1);
        let mut booked_until = self.booked_until.lock();
        let next = booked_until.map_or(now, |until| until.max(now)) + SECOND / per_second.get();
        let admitted = next <= now + SECOND;
        if admitted {
            *booked_until = Some(next);
        }
        admitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenants_own_limit_beats_the_default_which_spares_a_tenth() {
        let mut limits = Limits::default();
        assert_eq!(limits.tenant_connections("a", 1000), 900);
        limits.connections = Some(5000);
        assert_eq!(limits.total(1000), 1000);
        limits.every_tenant.max_connections = Some(10);
        limits
            .tenants
            .insert("a".into(), TenantLimits { max_connections: Some(20), ..Default::default() });
        assert_eq!(limits.tenant_connections("a", 1000), 20);
        assert_eq!(limits.tenant_connections("b", 1000), 10);
    }

    #[test]
    fn a_rate_limiter_allows_one_seconds_burst_and_then_the_rate() {
        let rate_limiter = RateLimiter::default();
        let rate = NonZeroU32::new(10).unwrap();
        let start = Instant::now();
        let admitted = |at| (0..100).filter(|_| rate_limiter.admits(rate, at)).count();
        assert_eq!(admitted(start), 10);
        assert_eq!(admitted(start + Duration::from_millis(300)), 3);
        assert_eq!(admitted(start + Duration::from_secs(60)), 10);
    }
}
