//! Hand-overs and drains of many connections.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::process::Signal;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Bench;
use crate::size::{sandbox, target};
use crate::support::measure::micros;
use crate::support::peers::{Backend, expect_fin};
use crate::support::process::{Sandbox, routes};
use crate::support::rounds::Samples;
use crate::support::workloads::{Backends, round_trip};

/// Batches hold 32 consecutive connections, so pinging one in 32 sees every batch's pause.
const PINGED: usize = 32;
const PING_PERIOD: Duration = Duration::from_millis(10);

pub(crate) async fn handover(bench: &Bench) {
    const FLAGS: &str = "--handover handover.sock";
    let backends = Backends::start();
    let count = bench.options.scaled(8000);
    let sandbox = sandbox(&backends, 1);
    let mut proxy = bench.start(&sandbox, FLAGS).await;
    let mut clients = target(&proxy).open(count).await;

    let [mut totals, mut pauses, mut own_stalls] = [(); 3].map(|()| Samples::default());
    for _ in 0..bench.options.rounds() {
        let started = Instant::now();
        let is_over = Cell::new(false);
        let pings = clients
            .iter_mut()
            .step_by(PINGED)
            .map(|client| longest(&is_over, async || round_trip(client, &mut [0; 256]).await));
        // This measures stalls of the load's own CPU, which would look like the proxy's pauses.
        let control = longest(&is_over, async || sleep(PING_PERIOD).await);
        let upgrade = async {
            let new = bench.start(&sandbox, FLAGS).await;
            totals.0.push(micros(started.elapsed()) / 1e3);
            proxy.exited().await;
            is_over.set(true);
            new
        };
        let (new, pause, stall) = tokio::join!(upgrade, join_all(pings), control);
        proxy = new;
        pauses.0.push(micros(pause.into_iter().max().unwrap()) / 1e3);
        own_stalls.0.push(micros(stall.saturating_sub(PING_PERIOD)) / 1e3);
        assert_eq!(proxy.metric("connections_open").await, count as f64);
    }
    println!(
        "hand-over of {count} connections: {:.0} ms from the successor's start (worst {:.0})",
        totals.median(),
        totals.quantile(1.0),
    );
    println!("  each round's slowest round trip, ms: {:.0?}", pauses.0);
    println!("  and the load's own longest stall, ms: {:.0?}", own_stalls.0);
}

/// Repeats an action until the end, and returns the longest that it took.
async fn longest(is_over: &Cell<bool>, mut action: impl AsyncFnMut()) -> Duration {
    let mut longest = Duration::ZERO;
    while !is_over.get() {
        let started = Instant::now();
        action().await;
        longest = longest.max(started.elapsed());
        sleep(PING_PERIOD).await;
    }
    longest
}

pub(crate) async fn drain(bench: &Bench) {
    let count = bench.options.scaled(8000);
    let window = bench.options.scaled(30);
    let nodes = [(); 3].map(|()| Backend::new().echo());
    let names: Vec<_> =
        (0..300).map(|n| (format!("c{}.n{}.test", n / 3, n % 3), [nodes[n % 3].address])).collect();
    let config = routes(&names.iter().map(|(name, node)| (&**name, &node[..])).collect::<Vec<_>>());
    let mut proxy = bench
        .start(&Sandbox::new(&config), &format!("--drain-delay 0s --drain-window {window}s"))
        .await;

    let mut closes = JoinSet::new();
    for (name, _) in names.iter().cycle().take(count) {
        let mut client = proxy.connect_echo(name).await;
        closes.spawn(async move {
            expect_fin(&mut client).await;
            Instant::now()
        });
    }
    let started = Instant::now();
    proxy.signal(Signal::TERM);
    let mut closes = closes.join_all().await;
    assert!(proxy.exited().await);
    let took = started.elapsed();

    closes.sort();
    let in_the_second_from = |first: usize| {
        closes[first..].partition_point(|at| *at < closes[first] + Duration::from_secs(1))
    };
    let busiest = (0..count).map(in_the_second_from).max().unwrap();
    let ratio = (busiest * window) as f64 / count as f64;
    println!(
        "drain of {count} connections in 100 clusters over {window} s: ended in {took:.1?}; the busiest second held {ratio:.2}× the mean"
    );
}
