//! Churn, resets, reloads, backend loss and upgrades, all at once, for a bounded time. It fails on
//! any wrong byte, and unless descriptors, memory and metric series return to their baseline.

#[path = "../tests/support/mod.rs"]
mod support;

use std::cell::Cell;
use std::time::{Duration, Instant};

use clap::Parser;
use support::hello::Hello;
use support::peers::{Backend, UNRECOGNIZED_NAME, refusing, reset};
use support::process::{Messina, Sandbox, memory, routes};
use support::traffic::{StreamMode, Traffic, pattern};
use support::until_equal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

const FLAGS: &str = "--handover handover.sock --route-metrics --removal-grace 1s --drain-window 2s --peer-timeout 1h";

/// This allows for what the allocator keeps, and for code pages first used after the baseline.
const MAX_MEMORY_GROWTH_KIB: f64 = 6144.0;

const MAX_DEPARTED_TENANTS: usize = 1000;

#[derive(Parser)]
struct Soak {
    #[arg(long, default_value = "10m")]
    duration: humantime::Duration,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let duration = Duration::from(Soak::parse().duration);
    let lasting = Backend::new();
    let steady = Backend::new().echo();
    let flaky = refusing();
    let base = [
        ("a.test", &[lasting.address][..]),
        ("b.test", &[steady.address]),
        ("c.test", &[flaky, steady.address]),
    ];
    let sandbox = Sandbox::new(&routes(&base));
    let mut proxy = sandbox.start(FLAGS).await;
    let baseline_descriptors = proxy.descriptors();
    let baseline_series = series(&sandbox).await;
    let baseline_memory = memory(proxy.pid(), "VmRSS");

    let mut traffic = Traffic::new();
    for mode in [StreamMode::Steady, StreamMode::Stalled, StreamMode::Slow, StreamMode::HalfClosed]
        .repeat(3)
    {
        traffic.add(sandbox.pair("a.test", &lasting).await, [mode, StreamMode::Steady]);
    }
    let connections = Cell::new(0);
    let reloads = Cell::new(0);
    let upgrades = Cell::new(0);
    let churn = futures_util::future::join_all((0..8).map(async |_| {
        loop {
            connect_once(&sandbox, reloads.get()).await;
            connections.update(|count| count + 1);
            sleep(Duration::from_millis(10)).await;
        }
    }));
    let reload = async {
        loop {
            reloads.update(|count| count + 1);
            let passing = format!("t{}.test", reloads.get());
            sandbox.configure(&routes(&[&base[..], &[(&passing, &[steady.address])]].concat()));
            sleep(Duration::from_millis(500)).await;
        }
    };
    let lose_backend = async {
        loop {
            let serving = Backend::at(flaky).echo();
            sleep(Duration::from_millis(1500)).await;
            drop(serving);
            sleep(Duration::from_millis(500)).await;
        }
    };
    // Upgrades stop half-way, because a new process would hide any leak of the old one.
    let upgrade = async {
        let started = Instant::now();
        while started.elapsed() < duration / 2 {
            sleep(duration / 60).await;
            let mut old: Messina = std::mem::replace(&mut proxy, sandbox.start(FLAGS).await);
            assert!(old.exited().await);
            upgrades.update(|count| count + 1);
        }
        sleep(duration / 2).await;
    };
    tokio::select! {
        _ = churn => {}
        () = reload => {}
        () = lose_backend => {}
        () = upgrade => {}
    }
    let bytes = traffic.finish().await;

    sandbox.configure(&routes(&base));
    until_equal("descriptors", baseline_descriptors, async || proxy.descriptors()).await;
    until_equal("series", baseline_series, async || series(&sandbox).await).await;
    let growth = || memory(proxy.pid(), "VmRSS") - baseline_memory;
    support::until("memory to return", async || growth() < MAX_MEMORY_GROWTH_KIB).await;
    assert_eq!(sandbox.metric("connections_ended_total outcome=panicked").await, 0.0);
    println!(
        "{} connections, {} reloads, {} upgrades, {} MB checked on lasting streams; \
         {} descriptors and {} series as at the start, memory {:+} KiB",
        connections.get(),
        reloads.get(),
        upgrades.get(),
        bytes >> 20,
        baseline_descriptors,
        baseline_series,
        growth()
    );
}

/// Only `b.test` must succeed: the others' backends and routes come and go. No byte may be wrong.
async fn connect_once(sandbox: &Sandbox, reloads: usize) {
    let passing = format!("t{reloads}.test");
    let name = ["b.test", "b.test", "c.test", &passing][fastrand::usize(..4)];
    let sent =
        [&Hello::new(name).bytes(), pattern(fastrand::usize(..), fastrand::usize(..100_000))]
            .concat();
    let mut client = sandbox.connect().await;
    if fastrand::u8(..4) == 0 {
        let _ = client.write_all(&sent[..fastrand::usize(..sent.len())]).await;
        return reset(client);
    }
    let (mut reader, mut writer) = client.split();
    let mut echoed = Vec::new();
    let send = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
    let _ = support::with_timeout("an echo", async {
        tokio::join!(send, reader.read_to_end(&mut echoed))
    })
    .await;
    if name == passing && echoed == UNRECOGNIZED_NAME {
        return;
    }
    assert!(
        sent.starts_with(&echoed) && (name != "b.test" || echoed == sent),
        "{name}: {} of {} bytes",
        echoed.len(),
        sent.len()
    );
}

/// It leaves out the passing tenants, whose series stay for ten minutes, and checks their bound.
async fn series(sandbox: &Sandbox) -> usize {
    let (_, text) = sandbox.http("GET /metrics").await;
    let all = text.lines().filter(|line| !line.starts_with('#'));
    let (passing, lasting): (Vec<_>, Vec<_>) = all.partition(|line| line.contains("tenant=\"t"));
    let departed = passing.iter().filter(|line| line.starts_with("messina_dial_failures_total"));
    assert!(departed.count() <= MAX_DEPARTED_TENANTS + 1);
    lasting.len()
}
