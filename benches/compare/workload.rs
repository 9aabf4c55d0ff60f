//! The synthetic workloads, and the figures that each gives.

use std::net::SocketAddr;
use std::time::Instant;

use crate::Bench;
use crate::peers::{Path, Route};
use crate::support::measure::{micros, system_calls, until_idle};
use crate::support::process::memory;
use crate::support::quiet::{QUIET, QuietTenant};
use crate::support::until;
use crate::support::workloads::{Backends, ECHO, SOURCE, Target, UNREAD, Work, round_trip};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Workload {
    Small,
    Large,
    Busy,
    Bulk,
    Latency,
    Connect,
    Storm,
    Idle,
    Streams,
    Pages,
    Stalled,
    Syscalls,
}

impl Workload {
    pub(crate) const ALL: [Self; 12] = [
        Self::Small,
        Self::Large,
        Self::Busy,
        Self::Bulk,
        Self::Latency,
        Self::Connect,
        Self::Storm,
        Self::Idle,
        Self::Streams,
        Self::Pages,
        Self::Stalled,
        Self::Syscalls,
    ];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// A title for each figure that `measure` returns.
    pub(crate) fn rows(self) -> &'static [&'static str] {
        match self {
            Self::Small => &["256 B round trips, 256 connections: µs of CPU each"],
            Self::Large => &["16 KiB round trips, 64 connections: µs of CPU each"],
            Self::Busy => &["256 B round trips, 8,000 connections: µs of CPU each"],
            Self::Bulk => &["4 bulk streams: ms of CPU per GB"],
            Self::Latency => &["one connection, 256 B: p50 µs", "one connection, 256 B: p99 µs"],
            Self::Connect => &["connect, hello, close: µs of CPU each"],
            Self::Storm => {
                &["8,000 clients at once: ms until all are served", "beside those 8,000: p99 µs"]
            }
            Self::Idle => &["5,000 idle connections: bytes each"],
            Self::Streams => &["beside 4 streams: p99 µs"],
            Self::Pages => &["beside 4 streams, 64 KiB round trips: p99 µs"],
            Self::Stalled => &["beside 4 streams and 1,000 stalled readers: p99 µs"],
            Self::Syscalls => &["system calls per round trip", "system calls per short connection"],
        }
    }

    /// A direct connection has only times.
    pub(crate) fn paths(self) -> Vec<Path> {
        Path::ALL.into_iter().filter(|path| self.is_timed() || *path != Path::Direct).collect()
    }

    fn is_timed(self) -> bool {
        matches!(self, Self::Latency | Self::Storm | Self::Streams | Self::Pages | Self::Stalled)
    }

    /// Everything is started afresh, so that no measurement inherits another's memory.
    pub(crate) async fn measure(self, path: Path, bench: &Bench) -> Vec<f64> {
        let backends = Backends::start_at(bench.network.backend_address());
        let quiet = QuietTenant::start(bench.network.backend_address());
        let routes = [
            Route::new(ECHO, backends.echo.address),
            Route::new(SOURCE, backends.source.address),
            Route::new(UNREAD, backends.unread.address),
            Route::new(QUIET, quiet.address),
        ];
        let running = path.start(&routes, bench).await;
        let [echo, source, unread, quiet_address] = running.addresses[..] else { unreachable!() };
        let target = Target { echo, source, unread, pid: running.pid() };
        // Traefik listens before it has read its routes.
        until(path.name(), async || target.answers().await).await;
        let _awake = self.is_timed().then(|| bench.cores.keep_awake());
        self.run(target, (&quiet, quiet_address), bench).await
    }

    async fn run(
        self,
        target: Target,
        quiet: (&QuietTenant, SocketAddr),
        bench: &Bench,
    ) -> Vec<f64> {
        let Bench { options, cores, network } = bench;
        let pid = target.pid;
        let span = options.span();
        let cost =
            async |work: Work| work.cost_by(|| network.proxy_cpu_time(pid, cores), span).await;
        let p99_beside_streams = async |size, stalled| {
            let _stalled = target.stalled(stalled).await;
            // A reader has stalled only once the buffers on its way are full.
            if stalled > 0 && pid != 0 {
                until_idle(pid).await;
            }
            let _streams = target.streams(4).await;
            target.latencies(size, span / 3).await;
            target.latencies(size, span).await.quantile(0.99)
        };
        match self {
            Self::Small => vec![cost(target.round_trips(256, 256).await).await],
            Self::Large => vec![cost(target.round_trips(64, 16 * 1024).await).await],
            Self::Busy => vec![cost(target.round_trips(options.scaled(8000), 256).await).await],
            Self::Bulk => vec![cost(target.streams(4).await).await * 1e6],
            Self::Connect => vec![cost(target.churn(16)).await],
            Self::Latency => {
                let latencies = target.latencies(256, span).await;
                vec![latencies.median(), latencies.quantile(0.99)]
            }
            Self::Storm => {
                let connected = quiet.0.connect(quiet.1).await;
                let began = Instant::now();
                let mut clients = Vec::new();
                let storm = async { clients = target.storm(options.scaled(8000)).await };
                let round_trips = connected.round_trips_during(storm).await;
                vec![micros(began.elapsed()) / 1e3, round_trips.quantile(0.99)]
            }
            Self::Idle => {
                let count = options.scaled(5000);
                let _warm_up = target.open(50).await;
                let before = memory(pid, "VmRSS");
                let mut idle = target.open(count).await;
                for client in &mut idle {
                    round_trip(client, &mut [0; 256]).await;
                }
                vec![(memory(pid, "VmRSS") - before) * 1024.0 / count as f64]
            }
            Self::Streams => vec![p99_beside_streams(256, 0).await],
            Self::Pages => vec![p99_beside_streams(64 * 1024, 0).await],
            Self::Stalled => vec![p99_beside_streams(256, options.scaled(1000)).await],
            Self::Syscalls => {
                let mut client = target.open(1).await.remove(0);
                vec![
                    system_calls(pid, async || round_trip(&mut client, &mut [0; 256]).await).await,
                    system_calls(pid, async || drop(target.open(1).await)).await,
                ]
            }
        }
    }
}
