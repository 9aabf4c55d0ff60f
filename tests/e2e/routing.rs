//! Reading the hello, and choosing the route and the backend.

use crate::prelude::*;
use crate::support::hello::in_records;

#[tokio::test]
async fn an_exact_name_beats_a_wildcard_whatever_its_case() {
    let exact = Backend::new();
    let wildcard = Backend::new();
    let config = routes(&[("db.a.test", &[exact.address]), ("*.a.test", &[wildcard.address])]);
    let proxy = Messina::start(&config, "").await;
    proxy.pair("DB.A.Test.", &exact).await;
    proxy.pair("other.a.test", &wildcard).await;
    expect_unrecognized(&mut proxy.send_hello("two.labels.a.test").await).await;
}

#[tokio::test]
async fn any_split_of_a_hello_is_replayed_whole_with_what_follows() {
    let (proxy, backend) = one_route("").await;
    let mut random = fastrand::Rng::with_seed(9142);
    for round in 0..60 {
        let (length, record, segment) = match round {
            0 => (2048, 16384, 1),
            1 => (65_515, 16384, 100_000),
            2 => (20_000, 1, 5000),
            _ => (random.usize(200..9000), random.usize(1..3000), random.usize(10..2000)),
        };
        let mut bytes = in_records(&Hello::new("a.test").padded_to(length).message(), record);
        bytes.extend((0..random.usize(..3000)).map(|_| random.u8(..)));
        let mut client = proxy.connect().await;
        for segment in bytes.chunks(segment) {
            client.write_all(segment).await.unwrap();
            tokio::task::yield_now().await;
        }
        backend.accept_expecting(&bytes).await;
    }
}

#[tokio::test]
async fn the_backend_with_the_fewest_connections_is_chosen() {
    let backends = [Backend::new().echo(), Backend::new().echo(), Backend::new().echo()];
    let addresses = backends.each_ref().map(|backend| backend.address);
    let proxy = Messina::start(&routes(&[("a.test", &addresses[..1])]), "").await;
    let _first = many(4, async || proxy.connect_echo("a.test").await).await;
    proxy.reconfigure(&routes(&[("a.test", &addresses)])).await;
    let _more = many(8, async || proxy.connect_echo("a.test").await).await;

    let route = &proxy.json("/routes").await["routes"][0];
    assert!(
        route["backends"].as_array().unwrap().iter().all(|backend| backend["connections"] == 4),
        "{route}"
    );
    assert_eq!(proxy.metric("worker_connections worker=0").await, 6.0);
}

#[tokio::test]
async fn a_refusing_or_slow_backend_is_passed_over_and_tried_last_until_it_recovers() {
    let slow = BlackHole::new();
    let good = Backend::new().echo();
    let proxy =
        Messina::start(&routes(&[("a.test", &[refusing(), slow.address, good.address])]), "").await;
    let _held = many(10, async || proxy.connect_echo("a.test").await).await;
    let health = async |index: usize| {
        proxy.json("/routes").await["routes"][0]["backends"][index]["health"].clone()
    };
    assert_eq!([health(0).await, health(1).await, health(2).await], ["failing", "failing", "up"]);
    assert!(
        proxy.metric("dial_failures_total").await < 10.0,
        "failing backends must be tried last"
    );

    let _recovered = slow.recover().echo();
    until("the recovery", async || {
        let _client = proxy.connect_echo("a.test").await;
        health(1).await == "up"
    })
    .await;
}

#[tokio::test]
async fn a_route_whose_backends_all_fail_gives_up_and_borrows_no_other() {
    let holes = [BlackHole::new(), BlackHole::new()];
    let other = Backend::new().echo();
    let config = routes(&[
        ("db.a.test", &[holes[0].address, holes[1].address]),
        ("*.a.test", &[other.address]),
    ]);
    let proxy = Messina::start(&config, "").await;
    expect_closed(&mut proxy.send_hello("db.a.test").await).await;
    proxy.expect_ended("dial_failed", 1).await;
    assert!(proxy.expect_log("dial_failed").await.contains("timed out"));
}

#[tokio::test]
async fn a_name_that_does_not_resolve_affects_only_its_own_route() {
    let backend = Backend::at("127.0.0.1:0".parse().unwrap());
    let flags = format!(
        "--route a.test=localhost:{} --route b.test=nowhere.invalid:1",
        backend.address.port()
    );
    let sandbox = Sandbox::new("routes: []");
    let mut command = sandbox.command(&format!("run {flags}"));
    // The resolver then reads /etc/hosts and asks no server.
    command.env("RES_OPTIONS", "attempts:0");
    let proxy = sandbox.launch(command).serving().await;
    proxy.expect_metric("routes_without_backend", 1).await;
    proxy.pair("a.test", &backend).await;
    expect_closed(&mut proxy.send_hello("b.test").await).await;
    assert!(proxy.expect_log("no_backend").await.contains("does not resolve"));
    assert!(proxy.cli("routes").await.1.contains("unresolved"));
}

#[tokio::test]
async fn each_refusal_is_closed_counted_and_explained() {
    let (proxy, _backend) = one_route("--hello-timeout 500ms").await;
    for (bytes, outcome, words) in [
        (Hello::new("b.test").bytes(), "unknown_name", "no route for \"b.test\""),
        (Hello::nameless().bytes(), "no_name", "send SNI"),
        (vec![4, 0, 0, 0, 5, 0, 0, 0, 0], "plain_cql", "looks like plain CQL"),
        (b"GET\n\x1b[2Jforged".to_vec(), "not_tls", r"GET\n\x1b[2Jforged"),
        (vec![22, 3, 1, 0, 4, 1, 2, 0, 0], "hello_too_large", "limit of 64 KiB"),
        (Hello::new("a.test").obsolete().bytes(), "bad_hello", "TLS 1.1"),
        (vec![22, 3], "hello_timeout", "only 2 bytes"),
    ] {
        // The proxy accepts only after the bytes are there, so they can't miss the timeout.
        proxy.signal(Signal::STOP);
        let mut client = proxy.connect().await;
        client.write_all(&bytes).await.unwrap();
        proxy.signal(Signal::CONT);
        match outcome {
            "unknown_name" | "no_name" => expect_unrecognized(&mut client).await,
            _ => expect_closed(&mut client).await,
        }
        proxy.expect_ended(outcome, 1).await;
        assert!(proxy.expect_log(outcome).await.contains(words), "{outcome}");
    }
}

#[tokio::test]
async fn probes_are_not_logged_and_a_flood_is_logged_sparingly() {
    let (mut proxy, _backend) = one_route("--log-connections --drain-delay 0s").await;
    drop(proxy.connect().await);
    reset(proxy.connect().await);
    proxy.expect_ended("probe", 2).await;
    for number in 0..200 {
        expect_unrecognized(&mut proxy.send_hello(&format!("n{number}.test")).await).await;
    }
    proxy.expect_ended("unknown_name", 200).await;
    let (status, metrics) = proxy.http("GET /metrics").await;
    assert!(status == 200 && !metrics.contains(".test"), "no label comes from the wire");

    proxy.signal(Signal::TERM);
    assert!(proxy.exited().await);
    proxy.expect_log("stopped").await;
    assert!(proxy.logged("probe").is_empty());
    assert!((1..=35).contains(&proxy.logged("unknown_name").len()));
}

#[tokio::test]
async fn a_route_to_the_proxy_itself_is_refused() {
    let sandbox = Sandbox::new("routes: []");
    let proxy = sandbox.start(&format!("--route a.test={}", sandbox.listen)).await;
    expect_closed(&mut proxy.send_hello("a.test").await).await;
    proxy.expect_ended("no_backend", 1).await;
    assert_eq!(proxy.metric("refused_objects reason=forbidden_address").await, 1.0);
}

#[tokio::test]
async fn a_dial_that_outlives_its_address_reaches_no_other_tenant() {
    let [removed, moved] = [(); 2].map(|()| BlackHole::new());
    let replacement = Backend::new();
    let config = routes(&[("a.test", &[removed.address]), ("b.test", &[moved.address])]);
    let proxy = Messina::start(&config, "").await;
    let mut client_of_removed = proxy.send_hello("a.test").await;
    let _client_of_moved = proxy.send_hello("b.test").await;
    proxy.expect_metric("connections_open", 2).await;

    let reused = [removed.address, moved.address];
    proxy.reconfigure(&routes(&[("b.test", &[replacement.address]), ("c.test", &reused)])).await;
    // The retransmitted SYNs now reach the addresses' new owner, which must get no byte.
    for new_owner in [removed.recover(), moved.recover()] {
        expect_closed(&mut new_owner.accept_expecting(b"").await).await;
    }
    expect_closed(&mut client_of_removed).await;
    proxy.expect_log("the route went while it was being dialled").await;
    replacement.accept_expecting(&Hello::new("b.test").bytes()).await;
}
