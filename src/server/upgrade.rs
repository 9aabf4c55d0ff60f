//! SIGUSR2: starts the binary that is now at our path, with our arguments, as our successor.
//!
//! From there on it is an ordinary hand-over.

use std::ffi::OsStr;
use std::future::pending;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::OptionFuture;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until};

use super::{Server, service_manager};
use crate::lifecycle::State;

/// A successor that hangs would block every later upgrade. The package's command waits for 60 s.
const START_TIMEOUT: Duration = Duration::from_secs(50);

#[derive(Default)]
pub(super) struct Upgrade {
    /// The process that we have started, until it exits.
    successor: Option<Child>,
    /// When it is told to stop, unless it has taken over by then.
    deadline: Option<Instant>,
    failures: u32,
}

impl Upgrade {
    /// It is safe to cancel, and never returns while there is no successor.
    pub(super) async fn exited(&mut self) -> io::Result<ExitStatus> {
        loop {
            let deadline = OptionFuture::from(self.deadline.map(sleep_until));
            let Some(child) = &mut self.successor else {
                return pending().await;
            };
            tokio::select! {
                status = child.wait() => {
                    (self.successor, self.deadline) = (None, None);
                    return status;
                }
                Some(()) = deadline => {
                    tracing::warn!("the successor has not taken over in {START_TIMEOUT:?}; stopping it");
                    self.deadline = None;
                    self.call_off();
                }
            }
        }
    }

    pub(super) fn succeeded(&mut self) {
        self.deadline = None;
    }

    fn follow(&mut self, successor: Child) {
        self.successor = Some(successor);
        self.deadline = Some(Instant::now() + START_TIMEOUT);
    }

    /// Whoever stops us means to stop the proxy, and doesn't know of a successor that is starting.
    pub(super) fn call_off(&self) {
        if let Some(pid) = self.pid().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, Signal::TERM);
        }
    }

    fn pid(&self) -> Option<u32> {
        self.successor.as_ref()?.id()
    }

    fn fail(&mut self, cause: &str) {
        tracing::error!("upgrade failed; still serving: {cause}");
        self.report_failure(cause);
    }

    fn report_failure(&mut self, cause: &str) {
        self.failures += 1;
        service_manager::report_failed_upgrade(self.failures, cause);
    }
}

impl Server {
    pub(super) fn begin_upgrade(&self, upgrade: &mut Upgrade) {
        if let Err(reason) = self.check_upgrade(upgrade) {
            tracing::warn!("SIGUSR2 ignored: {reason}");
            // The status belongs to the process that serves, and an attempt under way may yet succeed.
            if self.lifecycle.state() == State::Serving && upgrade.pid().is_none() {
                upgrade.report_failure(&reason.to_string());
            }
            return;
        }
        match start_successor() {
            Ok(child) => {
                tracing::info!(pid = child.id(), "started a successor");
                upgrade.follow(child);
            }
            Err(error) => upgrade.fail(&format!("{error:#}")),
        }
    }

    pub(super) fn successor_exited(&self, upgrade: &mut Upgrade, status: io::Result<ExitStatus>) {
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        // In any other state it has taken over, or we have told it to stop.
        if self.lifecycle.state() == State::Serving {
            upgrade.fail(&format!("the successor ended with {status}"));
        }
    }

    fn check_upgrade(&self, upgrade: &Upgrade) -> Result<()> {
        ensure!(self.handover.is_some(), "an upgrade needs --handover");
        ensure!(self.lifecycle.state() == State::Serving, "this process is not the one serving");
        ensure!(std::process::id() != 1, "a container ends with its first process");
        let is_pipe = |file: &PathBuf| file.metadata().is_ok_and(|file| !file.is_file());
        ensure!(
            !self.config_file.as_ref().is_some_and(is_pipe),
            "--config is a pipe, which can be read only once"
        );
        if let Some(pid) = upgrade.pid() {
            bail!("process {pid} is still starting as our successor");
        }
        Ok(())
    }
}

fn start_successor() -> Result<Child> {
    // This is the path that we were started by. `current_exe` would give the file that it led to
    // then, and miss a symlink that has been moved since.
    let program = path::absolute(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()))?;
    let started = Command::new(&program).args(std::env::args_os().skip(1)).spawn();
    started.with_context(|| format!("can't start {}", program.display()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_successor_is_stopped_at_its_deadline_unless_it_has_taken_over() {
        for (seconds, has_taken_over, signal) in
            [("60", false, Some(libc::SIGTERM)), ("0.2", true, None)]
        {
            let mut upgrade = Upgrade::default();
            upgrade.follow(Command::new("sleep").arg(seconds).spawn().unwrap());
            if has_taken_over {
                upgrade.succeeded();
            }
            assert_eq!(upgrade.exited().await.unwrap().signal(), signal);
        }
    }
}
