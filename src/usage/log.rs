//! The usage log: what this process alone has relayed for each tenant, since its last record.
//!
//! It has a thread of its own, which waits for a slow reader. Usage adds up meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::books::Books;
use crate::routing::SharedState;
use crate::telemetry::figures::{Counts, FiguresReader};
use crate::telemetry::logging::USAGE;
use crate::telemetry::stats::{Outcome, Stats};

pub(super) struct UsageLog(mpsc::Sender<Request>);

enum Request {
    Begin,
    Write,
    Finish(oneshot::Sender<()>),
}

struct Writer {
    books: Arc<Mutex<Books>>,
    shared_state: Arc<SharedState>,
    /// Tells this process's records from those of any other, on any machine.
    run: String,
    /// The number of the next line.
    sequence: u64,
    last_record: Instant,
}

impl UsageLog {
    pub(super) fn start(
        interval: Duration,
        books: Arc<Mutex<Books>>,
        shared_state: Arc<SharedState>,
    ) -> io::Result<Self> {
        let run = format!("{:016x}", getrandom::u64().map_err(io::Error::other)?);
        let writer = Writer { books, shared_state, run, sequence: 0, last_record: Instant::now() };
        let (requests, queue) = mpsc::channel();
        thread::Builder::new().name("usage".into()).spawn(move || writer.run(interval, &queue))?;
        Ok(Self(requests))
    }

    pub(super) fn begin(&self) {
        let _ = self.0.send(Request::Begin);
    }

    pub(super) fn write_now(&self) {
        let _ = self.0.send(Request::Write);
    }

    /// Returns once the last line has been written.
    pub(super) async fn finish(&self) {
        let (done, finished) = oneshot::channel();
        let _ = self.0.send(Request::Finish(done));
        let _ = finished.await;
    }
}

impl Writer {
    fn run(mut self, interval: Duration, queue: &mpsc::Receiver<Request>) {
        if queue.recv().is_err() {
            return;
        }
        self.write_mark("usage log started");
        let done = loop {
            match queue.recv_timeout(interval.saturating_sub(self.last_record.elapsed())) {
                Ok(Request::Begin | Request::Write) | Err(RecvTimeoutError::Timeout) => {
                    self.write_records()
                }
                Ok(Request::Finish(done)) => break Some(done),
                Err(RecvTimeoutError::Disconnected) => break None,
            }
        };
        self.write_records();
        self.write_mark("usage log ended");
        if let Some(done) = done {
            let _ = done.send(());
        }
    }

    fn write_records(&mut self) {
        let gains = self.books.lock().take_unlogged();
        let now = Instant::now();
        let seconds = (now - self.last_record).as_millis() as f64 / 1000.0;
        self.last_record = now;

        let mut tenants = BTreeMap::<Arc<str>, (Counts, usize)>::new();
        tenants.extend(gains.into_iter().map(|(subject, gain)| (subject.tenant, (gain, 0))));
        for tenant in self.shared_state.tenants() {
            tenants.entry(tenant.name.clone()).or_default().1 = tenant.stats.open.load(Relaxed);
        }
        let reader = FiguresReader::new();
        for (tenant, (gain, open)) in tenants {
            self.write_record(&tenant, seconds, &reader.read(&gain), open);
        }
    }

    /// It writes nothing for a tenant that was idle.
    fn write_record(&mut self, tenant: &str, seconds: f64, gain: &Stats, open: usize) {
        let refusals = Outcome::ALL.iter().filter(|outcome| outcome.is_refusal());
        let refused: u64 = refusals.map(|outcome| gain.ended(*outcome).get()).sum();
        let (to_backend, to_client) = (gain.to_backend.get(), gain.to_client.get());
        let opened = gain.opened.get();
        if [to_backend, to_client, opened, refused, open as u64] == [0; 5] {
            return;
        }
        tracing::info!(
            target: USAGE,
            run = &*self.run,
            seq = self.sequence,
            tenant,
            seconds,
            to_backend,
            to_client,
            cross_zone_to_backend = gain.cross_zone_to_backend.get(),
            cross_zone_to_client = gain.cross_zone_to_client.get(),
            opened,
            refused,
            open,
            "usage"
        );
        self.sequence += 1;
    }

    fn write_mark(&mut self, message: &str) {
        tracing::info!(target: USAGE, run = &*self.run, seq = self.sequence, "{message}");
        self.sequence += 1;
    }
}
