//! Relay threads, each with a runtime of its own. A connection stays on one for life, so its
//! wake-ups never cross threads.

use std::io;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

/// Beside proving life, the beat is always the runtime's nearest timer. Setting a later one, as
/// every connection does, then costs no system call to wake the poller.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Long enough for a throttled or swapped-out process, since a failed liveness probe cuts
/// every connection.
const PRESUMED_DEAD: Duration = Duration::from_secs(10);

pub(crate) struct Workers(Vec<Arc<Worker>>);

pub(super) struct Worker {
    pub(super) runtime: Handle,
    pub(super) connections: AtomicUsize,
    last_beat: Mutex<Instant>,
}

impl Workers {
    pub(super) fn start(count: Option<NonZeroUsize>) -> io::Result<Self> {
        let count = count.map_or_else(thread::available_parallelism, Ok)?;
        (0..count.get()).map(Worker::start).collect::<io::Result<_>>().map(Self)
    }

    pub(super) fn count(&self) -> usize {
        self.0.len()
    }

    /// The one that also accepts.
    pub(super) fn first(&self) -> &Worker {
        &self.0[0]
    }

    pub(super) fn least_loaded(&self) -> &Arc<Worker> {
        let least = self.0.iter().min_by_key(|worker| worker.connections.load(Relaxed));
        least.expect("the count is not zero")
    }

    pub(crate) fn loads(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|worker| worker.connections.load(Relaxed))
    }

    /// The number of a worker that has died or is stuck.
    pub(crate) fn dead(&self, now: Instant) -> Option<usize> {
        self.0.iter().position(|worker| *worker.last_beat.lock() + PRESUMED_DEAD < now)
    }
}

impl Worker {
    fn start(number: usize) -> io::Result<Arc<Self>> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let worker = Arc::new(Self {
            runtime: runtime.handle().clone(),
            connections: AtomicUsize::new(0),
            last_beat: Mutex::new(Instant::now()),
        });
        let alive = Arc::downgrade(&worker);
        thread::Builder::new().name(format!("relay-{number}")).spawn(move || {
            runtime.block_on(async {
                while let Some(worker) = alive.upgrade() {
                    *worker.last_beat.lock() = Instant::now();
                    drop(worker);
                    // The allocator returns a thread's free pages only when that thread calls on it.
                    mimalloc::collect(false);
                    tokio::time::sleep(HEARTBEAT).await;
                }
            });
        })?;
        Ok(worker)
    }
}
