//! One connection to one backend, from its dial to the first byte of its answer.

use std::io::{self, ErrorKind};
use std::task::Poll;
use std::time::{Duration, Instant};

use crate::relay::{FirstBytes, Socket};
use crate::routing::{BackendGuard, Fault, PlannedAttempt};

pub(super) struct Attempt {
    pub(super) planned: PlannedAttempt,
    pub(super) socket: Socket,
    pub(super) backend: BackendGuard,
    pub(super) began: Instant,
    pub(super) deadline: Instant,
    /// How long the client waited for it to connect, earlier attempts included. `None` until then.
    pub(super) connected_after: Option<Duration>,
    /// Since when the backend has had a whole opening to answer.
    pub(super) asked: Option<Instant>,
    pub(super) bytes: FirstBytes,
}

impl Attempt {
    pub(super) fn new(planned: PlannedAttempt, socket: Socket, now: Instant) -> Self {
        Self {
            backend: planned.backend.acquire(),
            deadline: planned.dial_ends,
            planned,
            socket,
            began: now,
            connected_after: None,
            asked: None,
            bytes: FirstBytes::default(),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connected_after.is_some()
    }

    /// Ready once the dial has succeeded or failed.
    pub(super) fn poll_dial(&mut self, trusts_events: bool, now: Instant) -> Poll<io::Result<()>> {
        // At its deadline the session assumes that the socket is ready, which proves nothing.
        let has_time = now < self.deadline;
        let is_connected = if trusts_events && has_time && !self.socket.is_ending() {
            self.socket.is_writable()
        } else {
            // An empty send tells how it stands.
            self.socket.send(&[])?.is_some()
        };
        match (is_connected, has_time) {
            (true, _) => Poll::Ready(Ok(())),
            (false, true) => Poll::Pending,
            (false, false) => Poll::Ready(Err(ErrorKind::TimedOut.into())),
        }
    }

    /// For how long the backend has had the opening.
    pub(super) fn silence(&self, now: Instant) -> Duration {
        self.asked.map_or(Duration::ZERO, |asked| now.saturating_duration_since(asked))
    }

    /// Ready once the backend has answered, or never will.
    pub(super) fn receive(&mut self, buffer: &mut [u8]) -> Poll<Result<(), Fault>> {
        if !self.socket.is_readable() {
            return Poll::Pending;
        }
        match self.socket.receive(buffer) {
            Ok(None) => Poll::Pending,
            Ok(Some([])) => Poll::Ready(Err(Fault::Closed)),
            Err(_) => Poll::Ready(Err(Fault::Reset)),
            Ok(Some(answer)) => {
                self.bytes.answer = answer.to_vec();
                Poll::Ready(Ok(()))
            }
        }
    }

    pub(super) fn send(&mut self) -> Result<(), Fault> {
        let FirstBytes { unsent, sent, .. } = &mut self.bytes;
        if unsent.is_empty() {
            return Ok(());
        }
        let length = self.socket.send(unsent).map_err(|_| Fault::Reset)?.unwrap_or(0);
        *sent += length;
        *unsent = unsent.split_off(length);
        Ok(())
    }
}
