//! Looks names up with the system's resolver, so that a name that hangs delays no other.
//!
//! Only `getaddrinfo` follows all of nsswitch.conf, resolv.conf and /etc/hosts. But each call holds
//! a thread and some sockets until it ends, and can't be cancelled, so only a few may run at once.
//! Half of them are kept for names that the name server has just been seen to answer.

mod precheck;
#[cfg(target_env = "gnu")]
pub(crate) mod static_glibc;

use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{AcquireError, OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use precheck::Precheck;

/// A few of tokio's 512 blocking threads, so reloads and scrapes always find one.
const MAX_LOOKUPS: usize = 32;

/// glibc keeps a socket for each name server that it has tried, and uses at most three.
const DESCRIPTORS_PER_LOOKUP: usize = 3;

/// A precheck costs the name server extra queries, so a short queue goes without.
const PRECHECK_DELAY: Duration = Duration::from_millis(100);

/// How often a waiting name that failed its precheck gets another, on average.
const PRECHECK_INTERVAL: Duration = Duration::from_secs(5);

pub(crate) struct SystemResolver {
    for_any_name: Arc<Semaphore>,
    for_prechecked_names: Arc<Semaphore>,
    precheck: Precheck,
}

impl SystemResolver {
    pub(crate) fn new(descriptor_limit: usize) -> Self {
        let half = max_lookups(descriptor_limit) / 2;
        Self {
            for_any_name: Arc::new(Semaphore::new(half)),
            for_prechecked_names: Arc::new(Semaphore::new(half)),
            precheck: Precheck::new(),
        }
    }

    /// The most descriptors that lookups hold at once, in a process with this limit.
    pub(crate) fn max_descriptors(descriptor_limit: usize) -> usize {
        max_lookups(descriptor_limit) * DESCRIPTORS_PER_LOOKUP + precheck::MAX_DESCRIPTORS
    }

    /// The addresses come in the system's order of preference.
    pub(crate) async fn lookup(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        let permit = tokio::select! {
            biased;
            permit = Arc::clone(&self.for_any_name).acquire_owned() => permit,
            permit = self.permit_after_precheck(name) => permit,
        };
        let name = name.to_owned();
        let lookup = spawn_blocking(move || {
            // The thread holds the permit, since it runs on even if the caller is cancelled.
            let _permit = permit;
            let addresses = (name, 0).to_socket_addrs()?;
            Ok(addresses.map(|address| address.ip()).collect())
        });
        lookup.await?
    }

    async fn permit_after_precheck(
        &self,
        name: &str,
    ) -> Result<OwnedSemaphorePermit, AcquireError> {
        sleep(PRECHECK_DELAY).await;
        // Boxed, since every name has a task and few of them ever get here.
        while !Box::pin(self.precheck.is_answered(name)).await {
            // Names that failed together must not come back together, as a burst.
            sleep(PRECHECK_INTERVAL.mul_f64(0.5 + fastrand::f64())).await;
        }
        Arc::clone(&self.for_prechecked_names).acquire_owned().await
    }
}

/// Lookups get about a hundredth of the descriptors.
fn max_lookups(descriptor_limit: usize) -> usize {
    (descriptor_limit / 256).clamp(2, MAX_LOOKUPS)
}
