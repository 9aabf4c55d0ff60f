//! How closely a limit on bandwidth is kept, and what it costs the tenant's small queries.

use std::time::{Duration, Instant};

use crate::Bench;
use crate::support::measure::{cpu_time, micros};
use crate::support::process::{Sandbox, routes};
use crate::support::rounds::Samples;
use crate::support::workloads::{Backends, ECHO, SOURCE, Target, round_trip};

pub(crate) async fn bandwidth(bench: &Bench) {
    for (megabytes, streams) in [(1, 8), (10, 1), (10, 8), (10, 200), (200, 8)] {
        let backends = Backends::start();
        let config =
            routes(&[(ECHO, &[backends.echo.address]), (SOURCE, &[backends.source.address])]);
        // Both names are one tenant's.
        let sandbox = Sandbox::new(&config.replace(r#""tenant":"echo""#, r#""tenant":"source""#));
        let flags = format!("--workers 2 --max-tenant-bandwidth {megabytes}MB/s");
        let proxy = bench.start(&sandbox, &flags).await;
        let target = Target::proxy(proxy.listen, proxy.pid());
        let span = bench.options.span();
        let alone = paced_latencies(target, bench).await;

        let _streams = target.streams(bench.options.scaled(streams)).await;
        tokio::time::sleep(span).await;
        let sent = async || proxy.metric("bytes_total tenant=source direction=to_client").await;
        let (before, cpu_before, began) = (sent().await, cpu_time(proxy.pid()), Instant::now());
        tokio::time::sleep(span * 25 / 3).await;
        let seconds = began.elapsed().as_secs_f64();
        let rate = (sent().await - before) / seconds;
        let cpu = (cpu_time(proxy.pid()) - cpu_before).as_secs_f64() / seconds;
        let beside = paced_latencies(target, bench).await;
        println!(
            "{streams} streams at {megabytes}MB/s: {:.3} of the limit over {seconds:.0} s, for {:.1}% of a core; \
             the tenant's own small queries take {:.0} µs at p50 and {:.0} at p99, and {:.0} and {:.0} with no stream",
            rate / (f64::from(megabytes) * 1e6),
            100.0 * cpu,
            beside.median(),
            beside.quantile(0.99),
            alone.median(),
            alone.quantile(0.99),
        );
    }
}

/// With no pauses, the queries alone would use up the smaller limits.
async fn paced_latencies(target: Target, bench: &Bench) -> Samples {
    let mut client = target.open(1).await.remove(0);
    let mut samples = Samples::default();
    for _ in 0..bench.options.scaled(500) {
        let sent = Instant::now();
        round_trip(&mut client, &mut [0; 256]).await;
        samples.0.push(micros(sent.elapsed()));
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    samples
}
