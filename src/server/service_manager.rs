//! Tells a service manager, such as systemd, which process serves. Without one it does nothing.

use std::time::Duration;

use sd_notify::NotifyState;

/// Beyond the drain, for a hand-over that is settling and for the exit.
const STOP_MARGIN: Duration = Duration::from_secs(30);

pub(super) fn report_serving() {
    let main_pid = NotifyState::MainPid(std::process::id());
    notify(&[main_pid, NotifyState::Ready, NotifyState::Status("serving")]);
}

/// The successor says so too, but our exit could be seen first, and that would stop the service.
pub(super) fn report_successor(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

/// The number tells whoever waits for an attempt from the one before, which may have failed alike.
pub(super) fn report_failed_upgrade(attempt: u32, cause: &str) {
    notify(&[NotifyState::Status(&format!("serving; upgrade {attempt} failed: {cause}"))]);
}

/// Asks for time to drain, so that a longer drain needs no change to the unit.
pub(super) fn report_stopping(drain: Duration) {
    // The crate's own state for this holds 71 minutes at most.
    let extension = format!("EXTEND_TIMEOUT_USEC={}", (drain + STOP_MARGIN).as_micros());
    let status = NotifyState::Status("draining");
    notify(&[NotifyState::Stopping, status, NotifyState::Custom(&extension)]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "can't reach the service manager on NOTIFY_SOCKET");
    }
}
