//! Upgrades and rollbacks that pass live connections on, and the ways in which they fail.

use std::os::unix::fs::PermissionsExt;

use tokio::net::UnixStream;

use crate::interceptor;
use crate::prelude::*;
use crate::support::fake_api::{FakeApi, Fault};
use crate::support::traffic::{StreamMode, Traffic};

pub(crate) const FLAGS: &str = "--handover handover.sock --peer-timeout 5m";
pub(crate) const VIA_INTERCEPTOR: &str = "--handover interceptor.sock";

pub(crate) async fn upgrade(old: &mut Messina, flags: &str) {
    let new = old.start(flags).await;
    assert!(old.exited().await);
    *old = new;
}

/// A successor that has started, but calls its predecessor only when it is released. This keeps
/// the time that a process takes to start out of the predecessor's timeouts.
struct HeldSuccessor {
    process: Messina,
    api: FakeApi,
}

impl HeldSuccessor {
    /// A successor first loads its routes, so a stalled API server holds it back.
    async fn start(sandbox: &Sandbox, flags: &str) -> Self {
        let api = FakeApi::start(sandbox);
        api.fail("list services", Fault::Stall);
        let process = sandbox.spawn(&format!("{flags} --kubernetes"));
        until("its first call", async || !api.calls("list services").is_empty()).await;
        Self { process, api }
    }

    fn release(&self) {
        self.api.clear_fault("list services");
    }
}

pub(crate) async fn traffic_in_every_mode(proxy: &Sandbox, backend: &Backend) -> Traffic {
    use StreamMode::*;
    let mut traffic = Traffic::new();
    for modes in [
        [Steady, Steady],
        [Stalled, Slow],
        [Slow, Stalled],
        [HalfClosed, Steady],
        [Slow, HalfClosed],
    ] {
        traffic.add(proxy.pair("a.test", backend).await, modes);
    }
    let (mut client, mut server) = proxy.pair("a.test", backend).await;
    let stuck = fill(&mut server).await;
    traffic.also(async move {
        expect(&mut client, &stuck).await;
        drop(server);
    });
    traffic
}

#[tokio::test]
async fn twenty_upgrades_close_refuse_and_corrupt_nothing() {
    let backend = Backend::new();
    let echo = Backend::new().echo();
    let sandbox =
        Sandbox::new(&routes(&[("a.test", &[backend.address]), ("b.test", &[echo.address])]));
    let mut proxy = sandbox.start(FLAGS).await;
    let traffic = traffic_in_every_mode(&proxy, &backend).await;
    let mut idle = many(100, async || sandbox.connect_echo("b.test").await).await;

    let new_clients = async {
        loop {
            ping(&mut sandbox.connect_echo("b.test").await).await;
            assert!(sandbox.is_ready().await);
        }
    };
    tokio::select! {
        () = new_clients => {}
        () = async { for _ in 0..20 { upgrade(&mut proxy, FLAGS).await } } => {}
    }
    assert_eq!(proxy.metric("connections_open tenant=a").await, 6.0);
    ping_all(&mut idle).await;
    traffic.finish().await;
}

#[tokio::test]
async fn adopted_connections_keep_their_state_and_are_like_any_other() {
    let (sandbox, _echo) = two_tenants();
    let mut proxy = sandbox.start(FLAGS).await;
    let mut client = proxy.connect_echo("a.test").await;
    proxy.expect_metric("bytes_total", 2 * Hello::new("a.test").bytes().len() as u32).await;
    let mut before = proxy.json("/connections").await;
    upgrade(&mut proxy, &format!("{FLAGS} --max-tenant-connections 1")).await;
    let mut after = proxy.json("/connections").await;
    assert!(after[0]["ageSeconds"].take().as_f64() > before[0]["ageSeconds"].take().as_f64());
    for measured in ["idleSeconds", "clientRttSeconds", "backendRttSeconds"] {
        assert!(before[0][measured].take().is_f64() && after[0][measured].take().is_f64());
    }
    assert_eq!(after, before);

    assert_eq!(proxy.metric("connections_adopted_total").await, 1.0);
    expect_closed(&mut proxy.send_hello("a.test").await).await;
    proxy.expect_ended("limit_tenant", 1).await;
    ping(&mut client).await;

    // The next successor has never had this connection's route, and so drains it.
    std::fs::write(sandbox.path("empty.yaml"), "routes: []").unwrap();
    upgrade(
        &mut proxy,
        &format!(
            "{FLAGS} --config empty.yaml --allow-route-loss --removal-grace 0s --drain-window 1s"
        ),
    )
    .await;
    expect_fin(&mut client).await;
}

#[tokio::test]
async fn a_rollback_takes_the_connections_back_and_restores_the_earlier_settings() {
    let backend = Backend::new();
    let echo = Backend::new().echo();
    let sandbox =
        Sandbox::new(&routes(&[("a.test", &[backend.address]), ("b.test", &[echo.address])]));
    let earlier =
        format!("{FLAGS} --linger --listen {},{}", sandbox.listen, sandbox.on_port(29144));
    let mut original = sandbox.start(&earlier).await;
    let traffic = traffic_in_every_mode(&sandbox, &backend).await;
    let mut old_client = sandbox.connect_echo("b.test").await;

    // The upgrade is a mistake: it loses a route and a listener.
    std::fs::write(sandbox.path("bad.yaml"), routes(&[("a.test", &[backend.address])])).unwrap();
    let mut upgraded =
        sandbox.start(&format!("{FLAGS} --config bad.yaml --removal-grace 1h")).await;
    original.expect_log("waiting for SIGTERM").await;
    upgraded.expect_metric("drain_connections_remaining cause=route_removed", 1).await;
    expect_unrecognized(&mut upgraded.send_hello("b.test").await).await;
    assert!(TcpStream::connect(sandbox.on_port(29144)).await.is_err());
    let (mut new_client, mut new_server) = upgraded.pair("a.test", &backend).await;

    let restored = sandbox.start(&earlier).await;
    assert!(upgraded.exited().await);
    original.signal(Signal::TERM);
    assert!(original.exited().await);
    assert_eq!(restored.metric("connections_adopted_total").await, 7.0 + 8.0);
    assert_eq!(restored.metric("drain_state").await, 0.0);
    assert!(restored.is_ready().await);

    ping(&mut old_client).await;
    new_client.write_all(b"still here").await.unwrap();
    expect(&mut new_server, b"still here").await;
    ping(&mut restored.connect_echo("b.test").await).await;
    connect(sandbox.on_port(29144)).await;
    traffic.finish().await;
}

#[tokio::test]
async fn connections_that_are_mid_hello_or_dialling_get_through() {
    let backend = Backend::new();
    let slow = BlackHole::new();
    let sandbox =
        Sandbox::new(&routes(&[("a.test", &[backend.address]), ("b.test", &[slow.address])]));
    let flags = format!("{FLAGS} --accept-proxy-protocol 127.0.0.0/8 --hello-timeout 1h");
    let mut old = sandbox.start(&flags).await;
    let config = std::fs::read_to_string(sandbox.path("config.yaml")).unwrap();
    let config = format!("{config}tenants: {{b: {{maxConnections: 0}}}}");
    std::fs::write(sandbox.path("new.yaml"), config).unwrap();
    let new = HeldSuccessor::start(&sandbox, &format!("{flags} --config new.yaml")).await;
    let opening = |name| {
        [&b"PROXY TCP4 192.0.2.7 192.0.2.1 40001 443\r\n"[..], &Hello::new(name).bytes()].concat()
    };
    let begin = async |bytes: &[u8]| {
        let mut client = sandbox.connect().await;
        client.write_all(bytes).await.unwrap();
        client
    };
    let mut mid_hello = Vec::new();
    for sent in [0, 10, 60] {
        mid_hello.push((sent, begin(&opening("a.test")[..sent]).await));
    }
    let _dialling = begin(&opening("b.test")).await;
    old.expect_metric("connections_open tenant=b", 1).await;

    new.release();
    assert!(old.exited().await);
    let mut servers = vec![slow.recover().accept_expecting(&Hello::new("b.test").bytes()).await];
    for (sent, client) in &mut mid_hello {
        client.write_all(&opening("a.test")[*sent..]).await.unwrap();
        servers.push(backend.accept_expecting(&Hello::new("a.test").bytes()).await);
    }
    assert_eq!(sandbox.cli("connections").await.1.matches("192.0.2.7:40001").count(), 4);
}

#[tokio::test]
async fn a_successor_that_dies_or_hangs_before_it_acknowledges_loses_nothing() {
    let (mut proxy, backend) = one_route(FLAGS).await;
    let traffic = traffic_in_every_mode(&proxy, &backend).await;
    // With these pending, the batch is larger than the hand-over socket's buffer.
    let mut unread = many(4, async || {
        let (client, mut server) = proxy.pair("a.test", &backend).await;
        (fill(&mut server).await, client, server)
    })
    .await;
    // After 0, 1 or 2 rounds, the last message that the successor gets is the challenge, the offer,
    // or the connections and their descriptors.
    for (failures, (rounds, dies)) in (0..).zip([(0, true), (1, true), (2, true), (2, false)]) {
        let listener = interceptor::listen(&proxy);
        let successor = proxy.spawn(VIA_INTERCEPTOR);
        let channel = interceptor::pass(&proxy, listener, rounds, |_| ()).await;
        successor.signal(Signal::STOP);
        let mut held = Some((channel.pass_unanswered().await, successor));
        if dies {
            held = None;
        }
        proxy.expect_metric("handovers_total result=failure", failures).await;
        drop(held);
        assert!(proxy.is_ready().await && proxy.metric("connections_open").await == 10.0);
    }
    upgrade(&mut proxy, FLAGS).await;
    for (sent, client, _server) in &mut unread {
        expect(client, sent).await;
    }
    traffic.finish().await;
}

#[tokio::test]
async fn a_hung_successor_that_holds_the_sockets_keeps_back_no_byte_and_no_fin() {
    let (proxy, backend) = one_route(FLAGS).await;
    let mut unrouted = proxy.connect().await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    let listener = interceptor::listen(&proxy);
    let successor = proxy.spawn(VIA_INTERCEPTOR);
    let channel = interceptor::pass(&proxy, listener, 2, |_| ()).await;
    successor.signal(Signal::STOP);
    let _channel = channel.pass_unanswered().await;

    // These arrive while both connections are parked, and epoll will not report them again.
    unrouted.write_all(&Hello::new("unknown.test").bytes()).await.unwrap();
    server.write_all(b"last words").await.unwrap();
    server.shutdown().await.unwrap();
    expect(&mut client, b"last words").await;
    client.write_all(b"heard").await.unwrap();
    client.shutdown().await.unwrap();
    expect(&mut server, b"heard").await;
    expect_fin(&mut client).await;
    expect_fin(&mut server).await;
    expect_unrecognized(&mut unrouted).await;
    proxy.expect_ended("backend_closed", 1).await;
}

#[tokio::test]
async fn a_lingering_predecessor_is_not_woken_by_the_connections_that_it_gave_away() {
    let (sandbox, _echo) = two_tenants();
    let old = sandbox.start(&format!("{FLAGS} --linger")).await;
    let _clients = many(50, async || sandbox.connect_echo("a.test").await).await;
    let watched = || {
        let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", old.pid())).unwrap();
        let info = descriptors.flatten().flat_map(|entry| std::fs::read_to_string(entry.path()));
        info.collect::<String>().matches("tfd:").count()
    };
    assert!(watched() > 100);
    let _new = sandbox.start(FLAGS).await;
    old.expect_log("waiting for SIGTERM").await;
    assert!(watched() < 50);
}

#[tokio::test]
async fn a_successor_that_dies_holding_the_listeners_leaves_them_served() {
    let (proxy, backend) = one_route(FLAGS).await;
    let listener = interceptor::listen(&proxy);
    let successor = proxy.spawn(VIA_INTERCEPTOR);
    let channel = interceptor::pass(&proxy, listener, 2, |_| ()).await;
    successor.signal(Signal::STOP);
    let channel = channel.pass_unanswered().await;
    let _queued = proxy.send_hello("a.test").await;
    drop((successor, channel));
    backend.accept_expecting(&Hello::new("a.test").bytes()).await;
    assert!(proxy.is_ready().await);
}

#[tokio::test]
async fn a_transfer_cut_between_batches_is_taken_up_again() {
    let (sandbox, _echo) = two_tenants();
    let mut old = sandbox.start(FLAGS).await;
    let mut clients = many(100, async || sandbox.connect_echo("a.test").await).await;
    let listener = interceptor::listen(&sandbox);
    let new = sandbox.spawn(VIA_INTERCEPTOR);
    let channel = interceptor::pass(&sandbox, listener, 3, |_| ()).await;
    old.expect_metric("connections_open", 68).await;

    interceptor::bypass(&sandbox);
    drop(channel);
    ping_all(&mut clients).await;
    assert!(old.exited().await);
    assert_eq!(new.serving().await.metric("connections_open").await, 100.0);
}

#[tokio::test]
async fn a_successor_short_of_descriptors_or_of_a_port_takes_nothing() {
    let (sandbox, echo) = two_tenants();
    let old = sandbox.start(FLAGS).await;
    let mut clients = many(30, async || sandbox.connect_echo("a.test").await).await;

    let mut small = crate::limits::under_ulimit(&sandbox, "-n 64", FLAGS);
    assert!(!small.exited().await);
    old.expect_log("too low for 30 connections").await;

    // This successor runs out of descriptors only when it receives the connections.
    let listener = interceptor::listen(&sandbox);
    let mut starved = sandbox.spawn(VIA_INTERCEPTOR);
    let channel = interceptor::pass(&sandbox, listener, 2, |_| ()).await;
    starved.limit_descriptors(starved.descriptors() + 10);
    drop(channel.pass_unanswered().await);
    starved.expect_log("out of file descriptors").await;
    assert!(!starved.exited().await);

    assert!(!sandbox.spawn(&format!("{FLAGS} --listen {}", echo.address)).exited().await);
    assert!(old.is_ready().await && old.metric("connections_ended_total").await == 0.0);
    ping_all(&mut clients).await;
}

#[tokio::test]
async fn silent_clients_cannot_make_a_successor_with_the_same_limit_look_too_small() {
    let (sandbox, _echo) = two_tenants();
    let start = async || {
        crate::limits::under_ulimit(&sandbox, "-n 256", &format!("{FLAGS} --hello-timeout 1h"))
            .serving()
            .await
    };
    let old = start().await;
    let _silent = many(180, async || sandbox.connect().await).await;
    old.expect_metric("hellos_waiting", 180).await;
    assert_eq!(start().await.metric("connections_adopted_total").await, 180.0);
}

#[tokio::test]
async fn with_no_format_in_common_the_listeners_pass_and_the_rest_is_drained() {
    let (sandbox, _echo) = two_tenants();
    let mut old = sandbox.start(&format!("{FLAGS} --drain-window 2s")).await;
    let mut client = sandbox.connect_echo("a.test").await;
    let listener = interceptor::listen(&sandbox);
    let new = sandbox.spawn(VIA_INTERCEPTOR);
    // The first byte is the kind of message, and 1 is a request. Its list of formats follows.
    let ask_for_later_formats = |body: &mut [u8]| {
        if body[0] == 1 {
            body[2..4].copy_from_slice(&[98, 99]);
        }
    };
    interceptor::pass(&sandbox, listener, usize::MAX, ask_for_later_formats).await;

    expect_fin(&mut client).await;
    assert!(old.exited().await);
    old.expect_log("no format in common").await;
    ping(&mut new.connect_echo("a.test").await).await;
}

#[tokio::test]
async fn of_two_successors_at_once_one_wins() {
    let (sandbox, _echo) = two_tenants();
    let old = sandbox.start(FLAGS).await;
    let mut client = sandbox.connect_echo("a.test").await;
    let mut second = HeldSuccessor::start(&sandbox, FLAGS).await;
    let listener = interceptor::listen(&sandbox);
    let first = sandbox.spawn(VIA_INTERCEPTOR);
    let mut channel = interceptor::pass(&sandbox, listener, 1, |_| ()).await;
    second.release();
    old.expect_log("another successor is taking over").await;
    channel = channel.pass_more(usize::MAX, |_| ()).await;

    let first = first.serving().await;
    assert!(!second.process.exited().await && !channel.transcript.is_empty());
    assert_eq!(first.metric("connections_adopted_total").await, 1.0);
    ping(&mut client).await;
}

#[tokio::test]
async fn only_a_successor_with_the_secret_is_served_and_the_secret_is_not_sent() {
    let (sandbox, _echo) = two_tenants();
    std::fs::write(sandbox.path("right"), "correct horse\n").unwrap();
    std::fs::write(sandbox.path("wrong"), "other").unwrap();
    let mut old = sandbox.start(&format!("{FLAGS} --handover-secret-file right")).await;
    let mut client = sandbox.connect_echo("a.test").await;
    assert_eq!(
        std::fs::metadata(sandbox.path("handover.sock")).unwrap().permissions().mode() & 0o777,
        0o600
    );

    for secret in ["", "--handover-secret-file wrong"] {
        let (ok, output) = sandbox.cli(&format!("run {FLAGS} {secret}")).await;
        assert!(!ok && output.contains("the hand-over secrets differ"), "{output}");
    }
    for nonsense in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        b"MSNA\xff\xff\xff\xff",
        b"MSNA\0\0\0\x01\x63",
        b"MSNA\0\0\0\x01\x04",
        b"MS",
    ] {
        let mut caller = UnixStream::connect(sandbox.path("handover.sock")).await.unwrap();
        caller.write_all(nonsense).await.unwrap();
        let _ = with_timeout("a refusal", caller.read_to_end(&mut vec![])).await;
    }
    old.expect_metric("handovers_total result=failure", 7).await;

    let listener = interceptor::listen(&sandbox);
    let _new = sandbox.spawn(&format!("{VIA_INTERCEPTOR} --handover-secret-file right"));
    let transcript = interceptor::pass(&sandbox, listener, usize::MAX, |_| ()).await.transcript;
    assert!(old.exited().await && !transcript.windows(7).any(|bytes| bytes == b"correct"));
    ping(&mut client).await;
}

#[tokio::test]
async fn a_stale_socket_is_no_predecessor_and_only_listeners_that_still_apply_are_kept() {
    let echo = Backend::new().echo();
    let sandbox =
        Sandbox::new(&json!({"routes": [{"port": 29201, "backends": [echo.address]}]}).to_string());
    drop(sandbox.start(FLAGS).await);
    let listen = |ports: [u16; 2]| {
        format!("{FLAGS} --listen {},{}", sandbox.on_port(ports[0]), sandbox.on_port(ports[1]))
    };
    let mut proxy = sandbox.start(&listen([29142, 29144])).await;
    let mut on_port_route = connect(sandbox.on_port(29201)).await;
    ping(&mut on_port_route).await;

    upgrade(&mut proxy, &listen([29142, 29145])).await;
    for (port, is_open) in [(29142, true), (29144, false), (29145, true), (29201, true)] {
        assert_eq!(TcpStream::connect(sandbox.on_port(port)).await.is_ok(), is_open, "{port}");
    }
    ping(&mut on_port_route).await;
}

#[tokio::test]
async fn in_a_pod_the_old_process_waits_for_its_sigterm_and_serves_again_if_its_successor_goes() {
    let (sandbox, _echo) = two_tenants();
    let pod = async |name: &str| {
        let mut command = sandbox.command(&format!(
            "run --handover @{} --admin-socket ./{name} --drain-delay 1h",
            sandbox.listen
        ));
        command.env("KUBERNETES_SERVICE_HOST", "192.0.2.1");
        sandbox.launch(command).serving().await
    };
    let mut first = pod("first").await;
    let mut client = sandbox.connect_echo("a.test").await;
    let second = pod("second").await;
    first.expect_log("waiting for SIGTERM").await;
    assert!(sandbox.cli("health --admin ./first").await.0);
    assert_eq!(sandbox.cli("connections --json --admin ./first").await.1, "[]\n");
    first.signal(Signal::TERM);
    assert!(first.exited().await);
    ping(&mut client).await;

    let third = pod("third").await;
    second.expect_log("waiting for SIGTERM").await;
    drop(third);
    until("a second start", async || second.logged(" serving ").len() == 2).await;
    ping(&mut sandbox.connect_echo("a.test").await).await;
}

#[tokio::test]
async fn a_draining_predecessor_still_hands_over() {
    for (delay, phase) in [("1h", "waiting"), ("0s", "closing")] {
        let (sandbox, _echo) = two_tenants();
        let flags = format!("{FLAGS} --linger --drain-delay {delay} --drain-window 1day");
        let mut proxy = sandbox.start(&flags).await;
        let _clients = many(5, async || sandbox.connect_echo("a.test").await).await;
        proxy.signal(Signal::TERM);
        proxy.expect_metric(&format!("drain_state cause=shutdown phase={phase}"), 1).await;

        upgrade(&mut proxy, &flags).await;
        assert!(proxy.is_ready().await && proxy.metric("connections_adopted_total").await >= 4.0);
        ping(&mut sandbox.connect_echo("a.test").await).await;
    }
}
