//! Limits on connections, on unfinished hellos and on descriptors.

use std::process::Command;

use crate::prelude::*;

async fn expect_refused(proxy: &Sandbox, name: &str, outcome: &str) {
    let before = proxy.metric(&format!("connections_ended_total outcome={outcome}")).await;
    expect_closed(&mut proxy.send_hello(name).await).await;
    proxy.expect_ended(outcome, before as u32 + 1).await;
}

/// Starts the proxy through a shell, after `ulimit` with these arguments.
pub(crate) fn under_ulimit(sandbox: &Sandbox, ulimit: &str, flags: &str) -> Messina {
    after_shell(sandbox, &format!("ulimit {ulimit}"), flags)
}

/// Starts the proxy through a shell, which first runs `setup`.
pub(crate) fn after_shell(sandbox: &Sandbox, setup: &str, flags: &str) -> Messina {
    let inner = sandbox.command(&format!("run {flags}"));
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", &format!("{setup} && exec \"$@\""), "sh"])
        .arg(inner.get_program())
        .args(inner.get_args());
    shell
        .env_clear()
        .envs(inner.get_envs().map(|(name, value)| (name, value.unwrap())))
        .current_dir(sandbox.path(""));
    sandbox.launch(shell)
}

#[tokio::test]
async fn one_tenant_cannot_take_the_last_tenth() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--max-connections 20").await;
    let mut held = many(18, async || proxy.connect_echo("a.test").await).await;
    expect_refused(&proxy, "a.test", "limit_tenant").await;
    let _others = many(2, async || proxy.connect_echo("b.test").await).await;
    expect_refused(&proxy, "b.test", "limit_total").await;

    held.pop();
    proxy.expect_metric("connections_open", 19).await;
    proxy.connect_echo("a.test").await;
}

#[tokio::test]
async fn limits_change_live_and_lowering_one_closes_nothing() {
    let (sandbox, _echo) = two_tenants();
    let routes = std::fs::read_to_string(sandbox.path("config.yaml")).unwrap();
    let proxy = sandbox.start("").await;
    let mut held = many(5, async || proxy.connect_echo("a.test").await).await;

    proxy
        .reconfigure(&format!(
            "{routes}maxTenantConnections: 1\ntenants: {{b: {{maxConnections: 3}}}}"
        ))
        .await;
    expect_refused(&proxy, "a.test", "limit_tenant").await;
    held.extend(many(3, async || proxy.connect_echo("b.test").await).await);
    expect_refused(&proxy, "b.test", "limit_tenant").await;

    proxy.reconfigure(&format!("{routes}maxClientConnections: 8")).await;
    expect_refused(&proxy, "b.test", "limit_client").await;
    let elsewhere = tokio::net::TcpSocket::new_v4().unwrap();
    elsewhere.bind((crate::support::private_loopback(), 0).into()).unwrap();
    let mut elsewhere = elsewhere.connect(proxy.listen).await.unwrap();
    elsewhere.write_all(&Hello::new("b.test").bytes()).await.unwrap();
    expect(&mut elsewhere, &Hello::new("b.test").bytes()).await;

    proxy.reconfigure(&format!("{routes}tenants: {{a: {{maxRate: 2}}}}")).await;
    let _burst = many(100, async || proxy.send_hello("a.test").await).await;
    many(50, async || proxy.connect_echo("b.test").await).await;
    assert!(proxy.metric("connections_ended_total tenant=a outcome=limit_rate").await > 0.0);
    ping_all(&mut held).await;
}

#[tokio::test]
async fn the_oldest_silent_clients_are_shed_for_a_real_one() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--max-waiting-hellos 50 --hello-timeout 1h --workers 1").await;
    let mut silent = many(300, async || proxy.connect().await).await;
    proxy.expect_ended("shed_count", 250).await;
    assert_eq!(proxy.metric("hellos_waiting").await, 50.0);
    ping(&mut proxy.connect_echo("a.test").await).await;
    expect_closed(&mut silent[0]).await;
    silent[299].write_all(&Hello::new("a.test").bytes()).await.unwrap();
    expect(&mut silent[299], &Hello::new("a.test").bytes()).await;
}

#[tokio::test]
async fn thousands_of_clients_that_connect_before_they_speak_are_not_shed() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--hello-timeout 1h").await;
    let mut clients = many(4200, async || proxy.connect().await).await;
    proxy.expect_metric("hellos_waiting", 4200).await;
    clients[0].write_all(&Hello::new("a.test").bytes()).await.unwrap();
    expect(&mut clients[0], &Hello::new("a.test").bytes()).await;
}

#[tokio::test]
async fn clients_that_reconnect_at_once_find_their_old_places_free() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--max-tenant-connections 250 --workers 1").await;
    let leaving = many(200, async || proxy.connect_echo("a.test").await).await;
    proxy.signal(Signal::STOP);
    leaving.into_iter().for_each(reset);
    let mut returning = many(200, async || proxy.send_hello("a.test").await).await;
    proxy.signal(Signal::CONT);
    for client in &mut returning {
        expect(client, &Hello::new("a.test").bytes()).await;
    }
}

#[tokio::test]
async fn unfinished_hellos_are_bounded_in_memory_and_the_largest_go_first() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--max-hello-bytes 1000000 --hello-timeout 1h").await;
    let small = Hello::new("b.test").bytes();
    let mut older = [proxy.connect().await, proxy.connect().await];
    older[1].write_all(&small[..20]).await.unwrap();
    let hello = Hello::new("a.test").padded_to(60_000).bytes();
    let _slow = many(100, async || {
        let mut client = proxy.connect().await;
        client.write_all(&hello[..50_000]).await.unwrap();
        client
    })
    .await;
    until("shedding", async || {
        proxy.metric("connections_ended_total outcome=shed_memory").await >= 80.0
    })
    .await;
    for (client, sent) in older.iter_mut().zip([0, 20]) {
        client.write_all(&small[sent..]).await.unwrap();
        expect(client, &small).await;
    }
}

#[tokio::test]
async fn a_large_hello_counts_until_a_backend_has_it() {
    let hole = BlackHole::new();
    let echo = Backend::new().echo();
    let config = routes(&[("a.test", &[hole.address]), ("b.test", &[echo.address])]);
    let proxy = Messina::start(&config, "--max-hello-bytes 1000000").await;
    let send_large = async |name| {
        let hello = Hello::new(name).padded_to(60_000).bytes();
        let mut client = proxy.connect().await;
        client.write_all(&hello).await.unwrap();
        (client, hello)
    };
    let replayed = async || {
        let (mut client, hello) = send_large("b.test").await;
        expect(&mut client, &hello).await;
        client
    };
    let mut relaying = many(30, replayed).await;

    let mut dialling = Vec::new();
    for _ in 0..30 {
        dialling.push(send_large("a.test").await);
        proxy.expect_metric("hellos_waiting", 0).await;
    }
    until("shedding", async || {
        proxy.metric("connections_ended_total outcome=shed_memory").await >= 14.0
    })
    .await;
    ping_all(&mut relaying).await;
}

#[tokio::test]
async fn the_soft_descriptor_limit_is_raised() {
    let proxy = under_ulimit(&Sandbox::new("routes: []"), "-Sn 100", "").serving().await;
    assert!(proxy.metric("process_max_fds").await > 100.0);
}

#[tokio::test]
async fn with_64_descriptors_excess_clients_are_refused_by_limit_and_the_rest_goes_on() {
    let (sandbox, _echo) = two_tenants();
    let proxy = under_ulimit(&sandbox, "-n 64", "").serving().await;
    let mut established = proxy.connect_echo("b.test").await;
    let excess = many(200, async || proxy.send_hello("a.test").await).await;
    until("refusals", async || proxy.metric("connections_ended_total").await >= 180.0).await;
    ping(&mut established).await;
    drop(excess);
    proxy.expect_metric("worker_connections", 1).await;
    proxy.connect_echo("a.test").await;
}

#[tokio::test]
async fn out_of_descriptors_accepting_pauses_and_recovers_unaided() {
    let (proxy, backend) = one_route("--hello-timeout 1h").await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    let started = Instant::now();
    proxy.limit_descriptors(proxy.descriptors() + 4);
    let excess = many(50, async || proxy.connect().await).await;

    until("pauses", async || proxy.metric("accept_errors_total").await >= 10.0).await;
    let pauses = proxy.metric("accept_errors_total").await;
    assert!(pauses <= 10.0 * started.elapsed().as_secs_f64() + 1.0, "it spins");
    assert!(
        proxy.logged("can't accept").len() <= 5 * (1 + started.elapsed().as_secs() as usize / 10)
    );
    let bytes = crate::support::traffic::pattern(0, 250_000);
    tokio::join!(expect(&mut client, bytes), server.write_all(bytes)).1.unwrap();

    // With no descriptor at all, a reload has to wait.
    proxy.limit_descriptors(0);
    proxy.configure(&routes(&[("a.test", &[backend.address]), ("b.test", &[backend.address])]));
    proxy.expect_log("reload failed").await;
    proxy.limit_descriptors(200);
    proxy.expect_metric("routes", 2).await;

    drop(excess);
    proxy.expect_ended("probe", 50).await;
    proxy.pair("a.test", &backend).await;
}
