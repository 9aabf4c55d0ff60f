//! Counters through hand-overs, the series of tenants that have left, and the usage log.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::handover::{FLAGS, VIA_INTERCEPTOR, upgrade};
use crate::interceptor;
use crate::prelude::*;
use crate::support::traffic::StreamMode::{HalfClosed, Slow, Stalled, Steady};
use crate::support::traffic::Traffic;

const LOGGED: &str = "--usage-interval 1h --drain-delay 0s --drain-window 0s";

fn hello_bytes() -> u32 {
    Hello::new("a.test").bytes().len() as u32
}

/// Every counter and histogram series, but those that describe one process.
async fn counters(proxy: &Sandbox) -> BTreeMap<String, f64> {
    let (status, text) = proxy.http("GET /metrics").await;
    assert_eq!(status, 200);
    let mut is_counter = false;
    let mut series = BTreeMap::new();
    for line in text.lines().filter(|line| !line.contains("messina_process_")) {
        let (name, value) = line.rsplit_once(' ').unwrap();
        if line.starts_with("# TYPE") {
            is_counter = value != "gauge";
        } else if is_counter && !line.starts_with('#') {
            series.insert(name.into(), value.parse().unwrap());
        }
    }
    series
}

/// Scrapes again, and checks that no series has gone or fallen.
async fn expect_no_fall(proxy: &Sandbox, last: &mut BTreeMap<String, f64>) {
    let now = counters(proxy).await;
    for (series, before) in &*last {
        assert!(now.get(series) >= Some(before), "{series}: {before}, then {:?}", now.get(series));
    }
    *last = now;
}

/// The sum of a field over tenant a's records, in the text format.
fn logged(processes: &[&Messina], field: &str) -> u32 {
    let records = processes.iter().flat_map(|process| process.logged(" usage run="));
    records.filter(|line| line.contains("tenant=\"a\"")).map(|line| number(&line, field)).sum()
}

fn number(line: &str, field: &str) -> u32 {
    let value = line.split(' ').find_map(|word| word.strip_prefix(field)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("no {field} in {line}")).parse().unwrap()
}

/// Waits for the last line, and checks that none before it is missing.
async fn expect_whole_log(process: &Messina) {
    process.expect_log("usage log ended").await;
    let numbers: Vec<_> = process.logged(" seq=").iter().map(|line| number(line, "seq")).collect();
    assert_eq!(numbers, Vec::from_iter(0..numbers.len() as u32));
}

#[tokio::test]
async fn under_traffic_no_scrape_falls_and_both_totals_are_exact_through_upgrades_and_rollbacks() {
    let backend = Backend::new();
    let sandbox = Sandbox::new(&routes(&[("a.test", &[backend.address])]));
    let flags = format!("{FLAGS} --usage-interval 50ms --route-metrics");
    let mut first = sandbox.start(&flags).await;
    let mut traffic = Traffic::new();
    for modes in [[Steady, Steady], [Stalled, Slow], [Steady, HalfClosed]].repeat(2) {
        traffic.add(sandbox.pair("a.test", &backend).await, modes);
    }
    expect_unrecognized(&mut sandbox.send_hello("unknown.test").await).await;

    let mut last = BTreeMap::new();
    let scrapes = async {
        loop {
            expect_no_fall(&sandbox, &mut last).await;
        }
    };
    let changes = async {
        let oldest = sandbox.start(&format!("{flags} --linger")).await;
        assert!(first.exited().await);
        let mut newer = sandbox.start(&format!("{flags} --linger")).await;
        let mut newest = sandbox.start(&flags).await;
        for process in [&mut newest, &mut newer] {
            process.signal(Signal::TERM);
            assert!(process.exited().await);
        }
        [oldest, newer, newest]
    };
    let [mut oldest, newer, newest] = tokio::select! {
        processes = changes => processes,
        () = scrapes => unreachable!(),
    };

    let bytes = traffic.finish().await as u32 + 6 * hello_bytes();
    sandbox.expect_metric("connections_ended_total tenant=a", 6).await;
    expect_no_fall(&sandbox, &mut last).await;
    for (query, total) in [
        ("bytes_total", bytes),
        ("route_bytes_total", bytes),
        ("connections_opened_total", 6),
        ("dial_duration_seconds_count", 6),
        ("connections_ended_total outcome=unknown_name", 1),
        ("handovers_total result=success", 5),
        ("cross_zone_bytes_total", 0),
    ] {
        assert_eq!(sandbox.metric(query).await, f64::from(total), "{query}");
    }

    oldest.signal(Signal::INT);
    assert!(oldest.exited().await);
    let all = [&first, &oldest, &newer, &newest];
    for process in all {
        expect_whole_log(process).await;
    }
    assert_eq!(logged(&all, "to_backend") + logged(&all, "to_client"), bytes);
    assert_eq!(logged(&all, "opened"), 6);
}

#[tokio::test]
async fn after_a_crash_a_lingering_predecessor_goes_on_from_the_last_scrape() {
    let (sandbox, _echo) = two_tenants();
    let old = sandbox.start(&format!("{FLAGS} {LOGGED} --linger")).await;
    let mut client = sandbox.connect_echo("a.test").await;
    let new = sandbox.start(FLAGS).await;
    until_equal("its record", hello_bytes(), async || logged(&[&old], "to_client")).await;
    ping(&mut client).await;
    sandbox.expect_metric("bytes_total tenant=a", 2 * (hello_bytes() + 4)).await;
    let mut last = counters(&sandbox).await;

    drop(new);
    until("a second start", async || old.logged(" serving ").len() == 2).await;
    expect_no_fall(&sandbox, &mut last).await;
    sandbox.connect_echo("a.test").await;
    sandbox.expect_metric("bytes_total tenant=a", 2 * (2 * hello_bytes() + 4)).await;
}

#[tokio::test]
async fn what_a_successor_relays_before_it_gives_up_is_counted_once() {
    let (sandbox, _echo) = two_tenants();
    let mut old = sandbox.start(&format!("{FLAGS} {LOGGED}")).await;
    let mut clients = many(40, async || sandbox.connect_echo("a.test").await).await;
    let listener = interceptor::listen(&sandbox);
    let mut new = sandbox.spawn(&format!("{VIA_INTERCEPTOR} {LOGGED}"));
    let channel = interceptor::pass(&sandbox, listener, 3, |_| ()).await;
    ping_all(&mut clients[..32]).await;

    interceptor::bypass(&sandbox);
    new.signal(Signal::STOP);
    drop(channel);
    new.signal(Signal::TERM);
    new.signal(Signal::CONT);
    assert!(new.exited().await);
    ping_all(&mut clients).await;

    let bytes = 40 * hello_bytes() + 4 * (32 + 40);
    sandbox.expect_metric("bytes_total tenant=a direction=to_client", bytes).await;
    assert_eq!(sandbox.metric("connections_opened_total").await, 40.0);
    assert_eq!(sandbox.metric("connections_ended_total").await, 32.0);
    sandbox.expect_ended("handed_over", 32).await;
    assert_eq!(sandbox.metric("handovers_total result=failure").await, 1.0);

    old.signal(Signal::INT);
    assert!(old.exited().await);
    expect_whole_log(&old).await;
    expect_whole_log(&new).await;
    assert_eq!(logged(&[&new], "to_client"), 4 * 32);
    assert_eq!(logged(&[&old, &new], "to_client"), bytes);
}

#[tokio::test]
async fn a_deleted_tenant_keeps_its_series_through_an_upgrade_and_goes_on_when_it_returns() {
    let (sandbox, echo) = two_tenants();
    let mut proxy = sandbox.start(&format!("{FLAGS} {LOGGED}")).await;
    drop(sandbox.connect_echo("a.test").await);
    sandbox.configure(&routes(&[("b.test", &[echo.address])]));
    // Nothing scrapes the tenant while it exists.
    until("the tenant to go", async || sandbox.http("GET /drain/plan?tenant=a").await.0 == 404)
        .await;
    assert_eq!(sandbox.metric("bytes_total tenant=a").await, f64::from(2 * hello_bytes()));

    let new = sandbox.start(FLAGS).await;
    assert!(proxy.exited().await);
    expect_whole_log(&proxy).await;
    assert_eq!(logged(&[&proxy], "to_backend"), hello_bytes());
    assert!(!proxy.has_logged("tenant=\"b\""));
    assert_eq!(new.metric("bytes_total tenant=a").await, f64::from(2 * hello_bytes()));
    assert_eq!(new.metric("connections_open tenant=a").await, 0.0);

    new.reconfigure(&routes(&[("a.test", &[echo.address])])).await;
    new.connect_echo("a.test").await;
    new.expect_metric("bytes_total tenant=a", 4 * hello_bytes()).await;
}

#[tokio::test]
async fn a_limit_on_file_size_costs_the_totals_and_no_connection() {
    let (sandbox, _echo) = two_tenants();
    let mut proxy = crate::limits::under_ulimit(&sandbox, "-f 0", FLAGS).serving().await;
    let mut client = sandbox.connect_echo("a.test").await;
    for _ in 0..2 {
        sandbox.expect_metric("bytes_total tenant=a", 2 * hello_bytes()).await;
    }
    proxy.expect_log("ulimit -f").await;
    upgrade(&mut proxy, FLAGS).await;
    ping(&mut client).await;
}

#[tokio::test]
async fn no_record_is_lost_to_the_log_level_or_to_a_reader_that_has_stalled() {
    // Their records are more than a pipe holds.
    let names: Vec<_> = (0..600).map(|number| format!("t{number}.test")).collect();
    let echo = Backend::new().echo();
    let backends = [echo.address];
    let all: Vec<_> = names.iter().map(|name| (&**name, &backends[..])).collect();
    let sandbox = Sandbox::new(&routes(&all));
    let mut command =
        sandbox.command("run --usage-interval 10ms --log-level off --log-format json");
    let (reader, writer) = std::io::pipe().unwrap();
    command.stderr(Stdio::from(writer));
    let mut proxy = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    until("the start", async || sandbox.is_ready().await).await;
    for name in &names {
        sandbox.connect_echo(name).await;
    }
    sandbox.expect_metric("connections_ended_total", 600).await;

    let reading = tokio::task::spawn_blocking(|| {
        let lines = BufReader::new(reader).lines();
        lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect::<Vec<Value>>()
    });
    let pid = rustix::process::Pid::from_raw(proxy.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::INT).unwrap();
    assert!(with_timeout("the exit", proxy.wait()).await.unwrap().success());
    let lines = reading.await.unwrap();
    for (number, line) in lines.iter().enumerate() {
        assert_eq!((&line["seq"], &line["run"]), (&json!(number), &lines[0]["run"]));
    }
    assert_eq!(lines.last().unwrap()["message"], "usage log ended");
    assert_eq!(lines.iter().filter_map(|line| line["opened"].as_u64()).sum::<u64>(), 600);
}
