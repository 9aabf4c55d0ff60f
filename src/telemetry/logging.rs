//! Log output that never blocks a worker or the main thread, and a limit on how often a line repeats.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::MakeWriterExt;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;
use tracing_subscriber::{Layer, fmt};

use crate::telemetry::figures::{Figures, Visitor};
use crate::telemetry::stats::Counter;
use crate::telemetry::text::{escaped, escaped_json};

/// About 1 MB of lines may wait for a slow reader; more are dropped and counted.
const QUEUED_LINES: usize = 4096;

/// How long a blocked reader may hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The target of usage records. They are written at any level, and never dropped: the thread that
/// logs one writes it itself, and may block.
pub(crate) const USAGE: &str = "messina::usage_record";

static DROPPED_LINES: Counter = Counter::new();

pub(crate) struct LogFigures;

impl LogFigures {
    pub(crate) const DROPPED_LINES: &str = "dropped_lines";
}

impl Figures for LogFigures {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        visitor.counter(Self::DROPPED_LINES, &DROPPED_LINES);
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl std::str::FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let format = clap::ValueEnum::from_str(text, true);
        format.map_err(|_| format!("{text:?} is not a log format: write text or json"))
    }
}

/// The queue of the thread that writes the log. Dropping it flushes the queue.
///
/// tracing-appender does nearly the same. But it reports a full queue on stdout, and under a
/// container runtime stdout blocks whenever stderr does.
pub(crate) struct Log(SyncSender<Entry>);

enum Entry {
    Line(Vec<u8>),
    Flush(SyncSender<()>),
}

impl Log {
    pub(crate) fn start(format: LogFormat, level: LevelFilter) -> io::Result<Self> {
        let (queue, entries) = sync_channel(QUEUED_LINES);
        thread::Builder::new().name("log".into()).spawn(move || {
            for entry in entries {
                match entry {
                    Entry::Line(line) => drop(Stderr(format).write_all(&line)),
                    Entry::Flush(done) => drop(done.send(())),
                }
            }
        })?;

        let lines = queue.clone();
        let direct = (move || Stderr(format)).with_filter(|event| event.target() == USAGE);
        let writer = direct.or_else(move || QueueWriter(lines.clone()));
        // A failed write would be reported on stderr, which panics if that fails too.
        let layer = fmt::layer().with_target(false).log_internal_errors(false).with_writer(writer);
        let layer = match format {
            LogFormat::Text => layer.boxed(),
            LogFormat::Json => layer.json().flatten_event(true).boxed(),
        };
        // Libraries log errors that we report ourselves, with more context.
        let only_ours =
            Targets::new().with_target("messina", level).with_target(USAGE, LevelFilter::INFO);
        tracing_subscriber::registry().with(layer.with_filter(only_ours)).init();

        // The default hook writes to stderr from the panicking thread.
        std::panic::set_hook(Box::new(|panic| tracing::error!("{panic}")));
        Ok(Self(queue))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        let (done, flushed) = sync_channel(1);
        let _ = self.0.try_send(Entry::Flush(done.clone()));
        let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

/// Takes a whole line in each write. Any field may hold what a tenant or a client wrote.
struct Stderr(LogFormat);

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line));
        let text = match self.0 {
            LogFormat::Text => escaped(&text),
            LogFormat::Json => escaped_json(&text),
        };
        io::stderr().write_all((text + "\n").as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct QueueWriter(SyncSender<Entry>);

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let queued = self.0.try_send(Entry::Line(line.to_vec()));
        if queued.is_err() {
            DROPPED_LINES.add(1);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `write`, which writes to stderr outside the log, and gives up on it if stderr is blocked.
pub(crate) fn write_to_stderr(write: impl Fn() + Send + Sync + 'static) {
    let write = Arc::new(write);
    let (done, written) = sync_channel(1);
    let in_thread = Arc::clone(&write);
    let writer = thread::Builder::new().spawn(move || {
        in_thread();
        let _ = done.send(());
    });
    match writer {
        Ok(_) => drop(written.recv_timeout(FLUSH_TIMEOUT)),
        // The message may well be about the lack of threads, so it must not be lost.
        Err(_) => write(),
    }
}

/// Lets a few lines of one kind through in each period.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<Period>);

#[derive(Debug, Default)]
struct Period {
    ends: Option<Instant>,
    lines: u32,
    suppressed: u64,
}

impl Throttle {
    const PERIOD: Duration = Duration::from_secs(10);
    const LINES: u32 = 5;

    /// Returns `None` if this line must be suppressed. Otherwise returns how many lines were
    /// suppressed since the last one that was logged.
    pub(crate) fn admit(&self, now: Instant) -> Option<u64> {
        let mut period = self.0.lock();
        if period.ends.is_none_or(|ends| ends <= now) {
            period.ends = Some(now + Self::PERIOD);
            period.lines = 0;
        }
        if period.lines == Self::LINES {
            period.suppressed += 1;
            return None;
        }
        period.lines += 1;
        Some(std::mem::take(&mut period.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_period_reports_what_was_suppressed() {
        let throttle = Throttle::default();
        let now = Instant::now();
        assert_eq!((0..100).filter_map(|_| throttle.admit(now)).count(), 5);
        assert_eq!(throttle.admit(now + Throttle::PERIOD), Some(95));
        assert_eq!(throttle.admit(now + Throttle::PERIOD), Some(0));
    }
}
