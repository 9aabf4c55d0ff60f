//! Shares out the process's file descriptors, and keeps a few in reserve.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::net::resolver::SystemResolver;

/// Enough for a scrape, a probe, the config file and a few watches.
const RESERVE_SIZE: usize = 6;

/// A client and its backend.
const ONE_CONNECTION: usize = 2;

/// A shortage ends only with this many to spare, so that readiness doesn't flap with each client.
const RECOVERY_MARGIN: usize = 4 * ONE_CONNECTION;

/// A call takes a few round trips, so this many at once is a flood.
const MAX_METADATA_CALLERS: usize = 4096;

/// How many descriptors the process may open.
#[derive(Clone, Copy)]
pub(crate) struct FdLimit(pub(crate) usize);

/// What the data path may use.
pub(in crate::proxy) struct FdBudget {
    pub(in crate::proxy) sockets: usize,
    pub(in crate::proxy) pipes: usize,
}

impl FdLimit {
    /// Raises the soft limit to the hard one. Call it before starting any thread.
    pub(crate) fn raise() -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        // If this is refused, the old limit stands and is what we read back.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(i32::MAX as u64);

        // Once there are threads, each doubling of the kernel's descriptor table stalls its caller
        // for an RCU grace period, which is tens of milliseconds. So grow the table now.
        let _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), limit.min(1 << 16) as i32 - 1);

        // A parent process may have left descriptors open. Four are the standard streams and this listing.
        let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        Self((limit as usize).saturating_sub(open.saturating_sub(4)))
    }

    /// Returns what is left, and the share of callers of `/metadata`.
    pub(in crate::proxy) fn without_metadata(self) -> (Self, usize) {
        let callers = (self.0 / 32).clamp(4, MAX_METADATA_CALLERS);
        // Its listener, its event loop, and a caller that has yet to shed another.
        (Self(self.0.saturating_sub(callers + 8)), callers)
    }

    /// How many health checks may run at once.
    pub(crate) fn health_checks(self) -> usize {
        (self.0 / 256).clamp(1, 32)
    }

    pub(in crate::proxy) fn budget(self, workers: usize) -> FdBudget {
        // The standard streams, the event loops and the reserve.
        let fixed = 28 + 4 * workers;
        // Admin callers, discovery, health checks and hand-over. From a limit of 512, name lookups
        // need under half.
        let control = (self.0 / 16).min(256).max(SystemResolver::max_descriptors(self.0));
        // 28 pipes are under half of a user's usual quota, which leaves room for a successor's.
        let pipes = (self.0 / 128).min(28);
        FdBudget { sockets: self.0.saturating_sub(fixed + control + 2 * pipes), pipes }
    }
}

/// Descriptors that are held open, so that the admin server, a reload and a hand-over can have them
/// in a shortage.
///
/// The budget prevents a shortage, unless the limit is lowered from outside or the machine runs out.
/// Then the reserve is released, and the data path opens nothing until it has been refilled.
#[derive(Default)]
pub(crate) struct FdReserve {
    descriptors: Mutex<Vec<OwnedFd>>,
    /// Every accept and every dial reads this, without the lock.
    is_held: AtomicBool,
}

impl FdReserve {
    pub(crate) fn release(&self) {
        let mut descriptors = self.descriptors.lock();
        self.is_held.store(false, Relaxed);
        descriptors.clear();
    }

    /// Fails unless the reserve is full.
    pub(in crate::proxy) fn refill(&self) -> io::Result<()> {
        if self.is_held() {
            return Ok(());
        }
        let mut descriptors = self.descriptors.lock();
        if descriptors.is_empty() {
            *descriptors = open(RESERVE_SIZE + RECOVERY_MARGIN)?;
            descriptors.truncate(RESERVE_SIZE);
            self.is_held.store(true, Relaxed);
        }
        Ok(())
    }

    /// Notices the start or the end of a shortage, even when no client comes.
    pub(in crate::proxy) fn check(&self) {
        let room = self.refill().and_then(|()| open(ONE_CONNECTION));
        if room.is_err() {
            self.release();
        }
    }

    pub(crate) fn is_held(&self) -> bool {
        self.is_held.load(Relaxed)
    }
}

fn open(count: usize) -> io::Result<Vec<OwnedFd>> {
    (0..count).map(|_| io::stderr().as_fd().try_clone_to_owned()).collect()
}
