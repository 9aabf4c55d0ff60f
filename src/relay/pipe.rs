//! Pipes for splice(2), lent for one transfer at a time.

use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::socket::Socket;
use crate::telemetry::stats::Counter;

/// The most that the kernel usually allows. With half of it, a stream costs a third more CPU.
const PIPE_SIZE: usize = 1 << 20;

/// The kernel's default. A user over its pipe quota gets less, and then copying is cheaper.
const MIN_PIPE_SIZE: usize = 64 * 1024;

/// A pool with a limit on how many pipes are open at once.
pub(crate) struct Pipes {
    spare: Mutex<Vec<Pipe>>,
    quota: Arc<Semaphore>,
    /// A reader that stalls keeps its pipe. So the last few go only to readers that have kept up.
    reserve: usize,
    /// The kernel refused a pipe, so we don't ask again before the next `trim`.
    refused: AtomicBool,
    /// Transfers that were copied because no pipe was free.
    pub(crate) shortages: Counter,
}

impl Pipes {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            spare: Mutex::default(),
            quota: Arc::new(Semaphore::new(limit)),
            reserve: limit / 4,
            refused: AtomicBool::new(false),
            shortages: Counter::new(),
        }
    }

    pub(super) fn borrow(&self, may_use_reserve: bool) -> Option<Pipe> {
        let mut spare = self.spare.lock();
        let is_allowed =
            may_use_reserve || spare.len() + self.quota.available_permits() > self.reserve;
        let pipe = spare.pop_if(|_| is_allowed);
        drop(spare);
        let pipe = pipe.or_else(|| is_allowed.then(|| self.open())?);
        if pipe.is_none() {
            self.shortages.add(1);
        }
        pipe
    }

    fn open(&self) -> Option<Pipe> {
        if self.refused.load(Relaxed) {
            return None;
        }
        let permit = Arc::clone(&self.quota).try_acquire_owned().ok()?;
        let pipe = Pipe::open(permit);
        if pipe.is_err() {
            self.refused.store(true, Relaxed);
        }
        pipe.ok()
    }

    /// A pipe that still holds bytes is closed, so that they can't reach another connection.
    pub(super) fn give_back(&self, pipe: Pipe) {
        if pipe.is_empty() {
            self.spare.lock().push(pipe);
        }
    }

    /// Opens no pipe before the next `trim`, since descriptors are short.
    pub(crate) fn stop_opening(&self) {
        self.refused.store(true, Relaxed);
    }

    /// Closes the spare pipes. It is safe at any time, since a stream opens another.
    pub(crate) fn trim(&self) {
        drop(std::mem::take(&mut *self.spare.lock()));
        self.refused.store(false, Relaxed);
    }
}

pub(super) struct Pipe {
    reader: io::PipeReader,
    writer: OwnedFd,
    /// How many bytes are in it.
    held: usize,
    _permit: OwnedSemaphorePermit,
}

impl Pipe {
    fn open(permit: OwnedSemaphorePermit) -> io::Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::NONBLOCK | PipeFlags::CLOEXEC)?;
        let resized = pipe::fcntl_setpipe_size(&writer, PIPE_SIZE);
        if let Err(error) = resized
            && pipe::fcntl_getpipe_size(&writer)? < MIN_PIPE_SIZE
        {
            return Err(error.into());
        }
        Ok(Self { reader: reader.into(), writer, held: 0, _permit: permit })
    }

    pub(super) fn is_empty(&self) -> bool {
        self.held == 0
    }

    pub(super) fn len(&self) -> usize {
        self.held
    }

    /// Only an empty pipe is filled. `WouldBlock` could otherwise mean that the pipe has no free
    /// slot, and taking that for an empty socket would leave the rest of an answer unread.
    pub(super) fn fill(
        &mut self,
        source: &mut Socket,
        max_bytes: usize,
    ) -> io::Result<Option<usize>> {
        debug_assert!(self.is_empty());
        let filled =
            source.read_with(|source| splice(source, &self.writer, max_bytes.min(PIPE_SIZE)))?;
        self.held = filled.unwrap_or(0);
        Ok(filled)
    }

    pub(super) fn empty_into(&mut self, sink: &mut Socket) -> io::Result<Option<usize>> {
        let moved = sink.write_with(|sink| splice(&self.reader, sink, self.held))?;
        self.held -= moved.unwrap_or(0);
        Ok(moved)
    }

    pub(super) fn take_bytes(&mut self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.held];
        self.reader.read_exact(&mut bytes)?;
        self.held = 0;
        Ok(bytes)
    }
}

/// Never with `SpliceFlags::MORE`, which corks the socket for 200 ms.
fn splice(from: impl AsFd, to: impl AsFd, limit: usize) -> rustix::io::Result<usize> {
    pipe::splice(from, None, to, None, limit, SpliceFlags::NONBLOCK)
}
