//! Re-reads the config file when it changes, and on SIGHUP.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::config::read::{self, MAX_CONFIG_BYTES};
use crate::config::{Config, Options, ReloadableConfig, StartupConfig};
use crate::telemetry::metrics::Metrics;

/// Polling sees through any arrangement of symlinks and mounts, which inotify does not.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A file that is being written in place must stay unchanged this long before it is used.
const SETTLE_TIME: Duration = Duration::from_millis(50);

/// A file that is rewritten again and again never settles. After a while, a shorter pause will do.
const SHORT_SETTLE_TIME: Duration = Duration::from_millis(10);
const SHORT_SETTLE_AFTER: Duration = Duration::from_secs(2);

/// A file that has not paused at all in this time counts as a failed reload.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct ConfigReloader {
    flags: Arc<Options>,
    startup: StartupConfig,
    reloadable: watch::Sender<Arc<ReloadableConfig>>,
    metrics: Arc<Metrics>,
    /// As in `--config <(command)`. Start-up has read all that there is to read.
    started_from_pipe: bool,
}

/// What `stat` says of a file. It differs after any write, and after a replacement.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion {
    device: u64,
    inode: u64,
    size: u64,
    changed_at: (i64, i64),
}

impl ConfigReloader {
    pub(super) fn new(
        flags: Options,
        startup: StartupConfig,
        reloadable: watch::Sender<Arc<ReloadableConfig>>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let metadata = flags.config.as_ref().and_then(|path| path.metadata().ok());
        let started_from_pipe = metadata.is_some_and(|metadata| !metadata.is_file());
        Self { flags: Arc::new(flags), startup, reloadable, metrics, started_from_pipe }
    }

    pub(super) async fn run(self, mut hangups: Signal) {
        let why_not = match &self.flags.config {
            None => "there is no --config to reload",
            Some(_) if self.started_from_pipe => "--config is a pipe, which can be read only once",
            Some(path) => return self.follow(path, hangups).await,
        };
        while hangups.recv().await.is_some() {
            tracing::info!("SIGHUP ignored: {why_not}");
        }
    }

    async fn follow(&self, path: &Path, mut hangups: Signal) {
        // The file may have changed since start-up read it, so the first poll always reads it.
        let mut last_read = None;
        let mut must_retry = false;
        loop {
            let got_sighup = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
            let polled_version = FileVersion::of_path(path.into()).await;
            let is_due = got_sighup || last_read != Some(polled_version);
            if !is_due && !must_retry {
                continue;
            }
            // SIGHUP says that the writer has finished.
            let settle_time = if got_sighup { Duration::ZERO } else { SETTLE_TIME };
            let (read_version, config) = self.load(path.into(), settle_time).await;
            must_retry = config.as_ref().is_err_and(may_pass);
            let is_first_poll = last_read.is_none() && !got_sighup;
            last_read = Some(read_version.or(polled_version));
            if is_due || !must_retry {
                self.apply(config, is_first_poll);
            }
        }
    }

    /// Also returns the version that it read, if it got that far.
    async fn load(
        &self,
        path: PathBuf,
        settle_time: Duration,
    ) -> (Option<FileVersion>, Result<Config>) {
        let flags = Arc::clone(&self.flags);
        let loading = spawn_blocking(move || {
            match read_settled(&path, settle_time).with_context(|| path.display().to_string()) {
                Ok((version, bytes)) => (Some(version), Config::from_bytes(&flags, &path, &bytes)),
                Err(error) => (None, Err(error)),
            }
        });
        loading.await.unwrap_or_else(|panic| (None, Err(panic.into())))
    }

    fn apply(&self, config: Result<Config>, is_first_poll: bool) {
        self.metrics.last_reload_failed.store(config.is_err(), Relaxed);
        let Config { startup, reloadable } = match config {
            Ok(config) => config,
            Err(error) => {
                self.metrics.reloads.failed.add(1);
                tracing::error!("reload failed; keeping the last good routes: {error:#}");
                return;
            }
        };
        if startup != self.startup {
            tracing::warn!(
                "the file changes settings that take effect only at the next start; an upgrade in \
                 place (SIGUSR2) applies them and closes nothing"
            );
        }
        if is_first_poll && **self.reloadable.borrow() == reloadable {
            return;
        }
        let (routes, clusters) = (reloadable.routes.len(), reloadable.clusters.len());
        tracing::info!(routes, clusters, "config reloaded");
        self.metrics.reloads.succeeded.add(1);
        self.reloadable.send_replace(Arc::new(reloadable));
    }
}

/// Reads the file, and makes sure that nobody was in the middle of writing it.
///
/// It watches the file that it opened, and not the path. That file is whole even if another has
/// been renamed over it meanwhile.
fn read_settled(path: &Path, mut settle_time: Duration) -> Result<(FileVersion, Vec<u8>)> {
    let started = Instant::now();
    loop {
        let file = read::open(path)?;
        let before = file.metadata()?;
        ensure!(before.is_file(), "it is not a regular file");
        let bytes = read::read_to_end(&file, MAX_CONFIG_BYTES)?;
        #[expect(clippy::disallowed_methods, reason = "this runs on a blocking thread")]
        thread::sleep(settle_time);
        let after = file.metadata()?;
        if before.len() == after.len() && before.modified()? == after.modified()? {
            return Ok((FileVersion::new(&before), bytes));
        }
        let waited = started.elapsed();
        ensure!(waited < SETTLE_TIMEOUT, "it is written without a pause; replace it by renaming");
        settle_time = if waited < SHORT_SETTLE_AFTER { SETTLE_TIME } else { SHORT_SETTLE_TIME };
    }
}

/// A lack of descriptors or of permission can pass with no change to the file.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() != ErrorKind::FileTooLarge)
}

impl FileVersion {
    /// Returns `None` for a missing file.
    async fn of_path(path: PathBuf) -> Option<Self> {
        let metadata = spawn_blocking(move || path.metadata()).await.ok()?.ok()?;
        Some(Self::new(&metadata))
    }

    fn new(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed_at: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}
