//! Signals. None but SIGKILL and SIGQUIT should end the process without a drain.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum StopSignal {
    Terminate,
    Interrupt,
}

pub(super) enum Request {
    Stop(StopSignal),
    Upgrade,
}

pub(super) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    /// HAProxy and nginx give this a meaning, so a script may send it out of habit.
    user1: Signal,
    user2: Signal,
}

impl Signals {
    /// Also returns the stream of SIGHUPs, which ask for a reload.
    pub(super) fn install() -> io::Result<(Self, Signal)> {
        let hangups = signal(SignalKind::hangup())?;
        let signals = Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            user1: signal(SignalKind::user_defined1())?,
            user2: signal(SignalKind::user_defined2())?,
        };
        Ok((signals, hangups))
    }

    pub(super) async fn next(&mut self) -> Request {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return Request::Stop(StopSignal::Terminate),
                _ = self.interrupt.recv() => return Request::Stop(StopSignal::Interrupt),
                _ = self.user1.recv() => tracing::warn!("SIGUSR1 ignored"),
                _ = self.user2.recv() => return Request::Upgrade,
            }
        }
    }

    /// `None` if we are told to stop first. It is for work that comes before any connection.
    pub(super) async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        let stopped = async {
            while let Request::Upgrade = self.next().await {
                tracing::warn!("SIGUSR2 ignored: this process is still starting");
            }
        };
        tokio::select! {
            () = stopped => None,
            done = work => Some(done),
        }
    }
}
