//! Code that the end-to-end tests, the examples and the benchmarks share.

#![allow(dead_code, reason = "each of them uses a different part")]

pub(crate) mod driver;
pub(crate) mod fake_api;
pub(crate) mod hello;
pub(crate) mod measure;
pub(crate) mod metrics;
pub(crate) mod objects;
pub(crate) mod peers;
pub(crate) mod process;
pub(crate) mod quiet;
pub(crate) mod rounds;
pub(crate) mod standin;
pub(crate) mod traffic;
pub(crate) mod workloads;

use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

/// This is far longer than anything should take. It only turns a hang into a failure.
pub(crate) const TEST_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn with_timeout<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(TEST_TIMEOUT, work).await.unwrap_or_else(|_| panic!("timed out: {what}"))
}

/// Polls until the condition holds. `what` names it in the failure message.
pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_equal(what, true, async || holds().await).await;
}

pub(crate) async fn until_equal<T: PartialEq<E> + Debug, E: Debug>(
    what: &str,
    expected: E,
    mut observe: impl AsyncFnMut() -> T,
) {
    let deadline = std::time::Instant::now() + TEST_TIMEOUT;
    loop {
        let seen = observe().await;
        if seen == expected {
            return;
        }
        assert!(std::time::Instant::now() < deadline, "{what}: still {seen:?}, not {expected:?}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// Picks a random loopback address, so that a fixed port on it clashes with no other test.
pub(crate) fn private_loopback() -> IpAddr {
    Ipv4Addr::new(127, fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255)).into()
}
