//! The cost of following many Kubernetes objects.

use std::time::{Duration, Instant};

use crate::Bench;
use crate::size::p99_beside_changes;
use crate::support::fake_api::FakeApi;
use crate::support::measure::{cpu_time, micros, named_thread_time};
use crate::support::objects::{Object, routed, slice};
use crate::support::process::{Sandbox, memory, routes};
use crate::support::rounds::Samples;
use crate::support::workloads::{Backends, ECHO};

pub(crate) async fn discovery(bench: &Bench) {
    for count in [1000, 10_000, 100_000].map(|count| bench.options.scaled(count)) {
        let sandbox = Sandbox::new("kubernetes: true");
        let api = FakeApi::start(&sandbox);
        apply_routes(&api, count);
        let proxy = bench.start(&sandbox, "").await;
        let listing = cpu_time(proxy.pid());

        // The tenant's own /routes says when the change is in force. Polling it adds to the delay,
        // but its rendering is on another thread than the one whose CPU is counted.
        let mut delays = Samples::default();
        let mut thread_time = Duration::ZERO;
        let changes = bench.options.scaled(300);
        for change in 0..changes {
            let n = fastrand::usize(..count);
            let address = format!("2001:db8:1::1:{change:x}");
            let moved = moved_slice(n, &address);
            let sent = Instant::now();
            let before = named_thread_time(proxy.pid(), "discovery");
            api.apply([moved]);
            loop {
                tokio::time::sleep(Duration::from_millis(1)).await;
                if proxy
                    .http(&format!("GET /routes?tenant=tenant-{}", n / 10))
                    .await
                    .1
                    .contains(&format!("[{address}]"))
                {
                    break;
                }
            }
            delays.0.push(micros(sent.elapsed()) / 1e3);
            thread_time += named_thread_time(proxy.pid(), "discovery") - before;
        }
        // The peak of memory should include a scrape.
        proxy.metric("routes").await;
        println!(
            "{count} routes: an endpoint change is in force in {:.1} ms at p50 and {:.1} at p99, for {:.2} ms of CPU; \
             the first list takes {} ms of CPU; {:.1} MB at the peak, a scrape included",
            delays.median(),
            delays.quantile(0.99),
            micros(thread_time) / 1e3 / changes as f64,
            listing.as_millis(),
            memory(proxy.pid(), "VmHWM") / 1024.0
        );
    }
}

/// One connection makes round trips, while endpoints move among 10,000 routes on the relay's own core.
pub(crate) async fn changes(bench: &Bench) {
    let count = bench.options.scaled(10_000);
    let backends = Backends::start();
    let routes = routes(&[(ECHO, &[backends.echo.address])]);
    let start = async || {
        let sandbox = Sandbox::new(&format!("{routes}kubernetes: true"));
        let api = FakeApi::start(&sandbox);
        apply_routes(&api, count);
        (bench.start(&sandbox, "").await, api)
    };
    let (proxy, api) = start().await;
    let (stopped, other_api) = start().await;
    let move_endpoint = |is_real| {
        let address = format!("2001:db8:1::1:{:x}", fastrand::u16(..));
        let api = if is_real { &api } else { &other_api };
        api.apply([moved_slice(fastrand::usize(..count), &address)]);
    };
    p99_beside_changes(bench, "endpoint changes", [&proxy, &stopped], move_endpoint).await;
}

/// Each route has an Ingress, a Service and a slice; each namespace has ten routes.
fn apply_routes(api: &FakeApi, count: usize) {
    let host =
        |n: usize| format!("{n:08}-0000-4000-8000-000000000000.cql.tenant-{}.example.com", n / 10);
    api.apply((0..count).flat_map(|n| routed(&id(n), &host(n), &format!("2001:db8::{n:x}"))));
}

fn moved_slice(n: usize, address: &str) -> Object {
    slice(&id(n), id(n).split_once('/').unwrap().1, &[(address, "ready serving")])
}

fn id(n: usize) -> String {
    format!("tenant-{}/shop-dc1-rack1-{}", n / 10, n % 10)
}
