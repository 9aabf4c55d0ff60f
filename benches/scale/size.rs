//! CPU, latency and memory with many routes or connections.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::Bench;
use crate::support::measure::{micros, until_idle};
use crate::support::peers::connect;
use crate::support::process::{self, Messina, Sandbox};
use crate::support::rounds::Samples;
use crate::support::workloads::{Backends, ECHO, SOURCE, Target, UNREAD};

/// Makes a sandbox with `count` routes, one of which is the echo route.
pub(crate) fn sandbox(backends: &Backends, count: usize) -> Sandbox {
    let others = (1..count).map(|n| {
        format!("- {{host: n{n}.t{0}.test, tenant: t{0}, backends: [192.0.2.1:9142]}}\n", n / 10)
    });
    Sandbox::new(&format!(
        "routes:\n- {{host: {ECHO}, backends: ['{}']}}\n{}",
        backends.echo.address,
        others.collect::<String>()
    ))
}

pub(crate) fn target(proxy: &Messina) -> Target {
    Target::proxy(proxy.listen, proxy.pid())
}

/// Takes a figure at two sizes, round after round, and prints how they compare.
async fn compare_sizes(
    bench: &Bench,
    title: &str,
    sizes: [usize; 2],
    measure: impl AsyncFn(usize) -> f64,
) {
    let mut figures = [Samples::default(), Samples::default()];
    for (index, size) in (0..bench.options.rounds()).flat_map(|_| sizes.into_iter().enumerate()) {
        figures[index].0.push(measure(size).await);
    }
    let [small, large] = &figures;
    println!(
        "{title}: {:.1} at {}, {:.1} at {}; {}",
        small.median(),
        sizes[0],
        large.median(),
        sizes[1],
        large.over(small)
    );
}

pub(crate) async fn routes(bench: &Bench) {
    let sizes = [10, bench.options.scaled(100_000)];
    compare_sizes(bench, "µs of CPU per connection, by routes", sizes, async |count| {
        let backends = Backends::start();
        let proxy = bench.start(&sandbox(&backends, count), "").await;
        // Right after its start the proxy reads the file once more, which is not a connection's cost.
        until_idle(proxy.pid()).await;
        target(&proxy).churn(16).cost(proxy.pid(), bench.options.span() / 2).await
    })
    .await;
    compare_sizes(bench, "ms from start to serving, by routes", sizes, async |count| {
        let sandbox = sandbox(&Backends::start(), count);
        let started = Instant::now();
        let _proxy = bench.cores.for_proxy(|| sandbox.spawn(""));
        while tokio::net::TcpStream::connect(sandbox.listen).await.is_err() {
            assert!(started.elapsed() < crate::support::TEST_TIMEOUT);
        }
        micros(started.elapsed()) / 1e3
    })
    .await;
}

pub(crate) async fn swaps(bench: &Bench) {
    let backends = Backends::start();
    let proxy = bench.start(&sandbox(&backends, 10), "").await;
    let stopped = bench.start(&sandbox(&backends, 10), "").await;
    let reload = |is_real| if is_real { &proxy } else { &stopped }.signal(Signal::HUP);
    p99_beside_changes(bench, "reloads", [&proxy, &stopped], reload).await;
}

/// Compares one connection's p99 with and without 100 changes a second. Making a change delays the
/// client too, so the other rounds send as many to a second proxy, which is stopped.
pub(crate) async fn p99_beside_changes(
    bench: &Bench,
    changes: &str,
    [proxy, stopped]: [&Messina; 2],
    change: impl Fn(bool),
) {
    until_idle(stopped.pid()).await;
    stopped.signal(Signal::STOP);
    let _awake = bench.cores.keep_awake();
    compare_sizes(bench, &format!("p99 µs, by {changes} a second"), [0, 100], async |rate| {
        let changes = async {
            let mut ticks = tokio::time::interval(Duration::from_millis(10));
            loop {
                ticks.tick().await;
                change(rate > 0);
            }
        };
        tokio::select! {
            latencies = target(proxy).latencies(256, bench.options.span()) => latencies.quantile(0.99),
            never = changes => never,
        }
    })
    .await;
}

pub(crate) async fn reloads(bench: &Bench) {
    let backends = Backends::start();
    let proxy = bench.start(&sandbox(&backends, 1000), "").await;
    let config = std::fs::read_to_string(proxy.path("config.yaml")).unwrap();
    let mut waits = Samples::default();
    for change in 1..=3 * bench.options.rounds() {
        // A random wait spreads the changes over the proxy's polling interval.
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..200))).await;
        let started = Instant::now();
        proxy.reconfigure(&format!("{config}maxConnections: {change}")).await;
        waits.0.push(micros(started.elapsed()) / 1e3);
    }
    let median = waits.median();
    let worst = waits.quantile(1.0);
    println!(
        "from a change to a file of 1,000 routes to its table: {median:.0} ms; {worst:.0} ms at worst"
    );
}

pub(crate) async fn memory(bench: &Bench) {
    let backends = Backends::start();
    let count = bench.options.scaled(8000);
    let proxy = bench.start(&sandbox(&backends, 1), "--workers=2").await;
    let megabytes = || process::memory(proxy.pid(), "VmRSS") / 1024.0;
    let _first = target(&proxy).open(10).await;
    let before = megabytes();
    let peak = target(&proxy).open(count).await;
    let at_peak = megabytes();
    let spread = [
        proxy.metric("worker_connections worker=0").await,
        proxy.metric("worker_connections worker=1").await,
    ];
    drop(peak);
    tokio::time::sleep(Duration::from_secs(bench.options.scaled(10) as u64)).await;
    println!(
        "MB resident: {before:.1} before {count} connections, {at_peak:.1} with them, {:.1} 10 s after",
        megabytes()
    );
    println!("connections on each of two workers: {spread:?}");
}

/// Each tenant has one route, and has had a connection, so that it has every usual series.
pub(crate) async fn scrape(bench: &Bench) {
    let backends = Backends::start();
    let count = bench.options.scaled(10_000);
    let host = |n| format!("cql.tenant-{n}.test");
    let route = |n| {
        let backend = backends.echo.address;
        format!("- {{host: {}, tenant: tenant-{n}, backends: ['{backend}']}}\n", host(n))
    };
    let sandbox = Sandbox::new(&format!("routes:\n{}", (0..count).map(route).collect::<String>()));
    let proxy = bench.start(&sandbox, "").await;
    // A scrape between the two makes the proxy add to totals that it has, as it does for the rest of its life.
    for is_first in [true, false] {
        for n in 0..count {
            proxy.connect_echo(&host(n)).await;
        }
        if is_first {
            proxy.http("GET /metrics").await;
        }
    }
    until_idle(proxy.pid()).await;

    let megabytes = |figure| process::memory(proxy.pid(), figure) / 1024.0;
    let (before, earlier_peak) = (megabytes("VmRSS"), megabytes("VmHWM"));
    // This sets the peak back to what is resident now.
    std::fs::write(format!("/proc/{}/clear_refs", proxy.pid()), "5").unwrap();
    let mut times = Samples::default();
    let mut length = 0;
    for _ in 0..bench.options.rounds() {
        let started = Instant::now();
        length = proxy.http("GET /metrics").await.1.len();
        times.0.push(micros(started.elapsed()) / 1e3);
    }
    println!(
        "a scrape of {count} tenants is {:.1} MB and takes {:.0} ms; MB resident: {before:.1} before, \
         {:.1} at the peak of the scrapes, {earlier_peak:.1} at the peak of the start; \
         {:.1} of each are the program's own code",
        length as f64 / 1e6,
        times.median(),
        megabytes("VmHWM"),
        megabytes("RssFile")
    );
}

pub(crate) async fn silent(bench: &Bench) {
    let backends = Backends::start();
    let count = bench.options.scaled(9000);
    let routes = [(ECHO, &[backends.echo.address][..]), (SOURCE, &[backends.source.address])];
    let proxy = bench.start(&Sandbox::new(&process::routes(&routes)), "").await;
    let _stream = target(&proxy).streams(1).await;
    let mut silent = Vec::new();
    let mut waits = Samples::default();
    for number in 0..count {
        silent.push(connect(proxy.listen).await);
        if number % 1000 == 999 || number + 1 == count {
            let started = Instant::now();
            target(&proxy).open(1).await;
            waits.0.push(micros(started.elapsed()) / 1e3);
        }
    }
    let peak = process::memory(proxy.pid(), "VmHWM") / 1024.0;
    println!(
        "as {count} silent clients arrive beside a stream: a real one waits at most {:.1} ms; {peak:.1} MB at the peak",
        waits.quantile(1.0)
    );
}

pub(crate) async fn stalled(bench: &Bench) {
    let backends = Backends::start();
    let count = bench.options.scaled(2000);
    let sandbox = Sandbox::new(&process::routes(&[(UNREAD, &[backends.unread.address])]));
    let proxy = bench.start(&sandbox, "").await;
    let before = process::memory(proxy.pid(), "VmRSS");
    let _stalled = target(&proxy).stalled(count).await;
    until_idle(proxy.pid()).await;
    let each = (process::memory(proxy.pid(), "VmRSS") - before) / count as f64;
    println!("{count} stalled readers: {each:.1} KiB each");
}
