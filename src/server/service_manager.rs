//! Tells a service manager, such as systemd, which process serves. Without one it does nothing.

use sd_notify::NotifyState;

pub(super) fn report_serving() {
    let main_pid = NotifyState::MainPid(std::process::id());
    notify(&[main_pid, NotifyState::Ready, NotifyState::Status("serving")]);
}

/// The successor says so too, but our exit could be seen first, and that would stop the service.
pub(super) fn report_successor(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

pub(super) fn report_failed_upgrade(cause: &str) {
    notify(&[NotifyState::Status(&format!("serving; the last upgrade failed: {cause}"))]);
}

pub(super) fn report_stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("draining")]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "can't reach the service manager on NOTIFY_SOCKET");
    }
}
