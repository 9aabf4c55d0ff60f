//! What the log says of refused clients, of changes to routes, and of each decision.

use crate::clusters::{sandbox_for, shop};
use crate::kubernetes::{cluster, move_pod};
use crate::prelude::*;
use crate::support::objects::{ingress, routed};

#[tokio::test]
async fn a_refusal_shows_what_was_sent_and_only_one_for_a_name_gets_an_alert() {
    let config = json!({"routes": [
        {"host": "dead.test", "backends": [refusing()]},
        {"host": "closed.test", "backends": [refusing()], "allowSources": []},
    ]});
    let proxy = Messina::start(&config.to_string(), "").await;
    let hello = |name: &str| Hello::new(name).bytes();
    let (long, cut) = ("x".repeat(9000), format!("sent_name={}... ", "x".repeat(256)));
    for (bytes, outcome, shown) in [
        (hello("Typo.Test."), "unknown_name", "sent_name=Typo.Test. "),
        (hello("dead.test:9142"), "unknown_name", "sent_name=dead.test:9142 "),
        (hello("a\n\u{202e} b=c"), "unknown_name", r"sent_name=a\n\xe2\x80\xae\x20b\x3dc "),
        (hello(&long), "unknown_name", &cut),
        (hello("192.0.2.1"), "no_name", "sent_name=192.0.2.1 "),
        (Hello::nameless().bytes(), "no_name", r"sent_bytes=\x16\x03\x01"),
        (Hello::new("old.test").obsolete().bytes(), "bad_hello", "sent_name=old.test "),
        (hello("DEAD.test"), "dial_failed", "sent_name=DEAD.test "),
        (hello("closed.test"), "source_denied", "sent_name=closed.test "),
        (vec![4, 0, 0, 0, 5, 0, 0, 0, 0], "plain_cql", r"sent_bytes=\x04\x00\x00\x00\x05\x00"),
        (b"GET /\x1b[2J\r\n".to_vec(), "not_tls", r"sent_bytes=GET\x20/\x1b[2J\r\n "),
    ] {
        let mut client = proxy.connect().await;
        client.write_all(&bytes).await.unwrap();
        match outcome {
            "unknown_name" | "no_name" => expect_unrecognized(&mut client).await,
            _ => expect_closed(&mut client).await,
        }
        let line = proxy.expect_log(shown).await;
        assert!(line.contains(outcome) && line.is_ascii() && line.len() < 1000, "{line}");
    }
}

#[tokio::test]
async fn changes_from_the_file_are_logged_and_what_stays_the_same_is_not() {
    let route =
        |host, tenant, backend| json!({"host": host, "tenant": tenant, "backends": [backend]});
    let same = route("same.test", "a", "192.0.2.9:1");
    let (old, gone) = (route("a.test", "a", "192.0.2.1:1"), route("gone.test", "a", "192.0.2.3:1"));
    let proxy = Messina::start(&json!({"routes": [same, old, gone]}).to_string(), "").await;
    let (moved, new) = (route("a.test", "b", "192.0.2.2:1"), route("new.test", "b", "192.0.2.4:1"));
    proxy.configure(&json!({"routes": [same, moved, new]}).to_string());

    proxy.expect_log(r#"route added route=new.test tenant="b" source="config.yaml""#).await;
    proxy.expect_log(r#"route removed route=gone.test tenant="a""#).await;
    let change = proxy.expect_log("route changed route=a.test").await;
    let fields =
        r#"changed="backends, tenant" added="192.0.2.2:1" removed="192.0.2.1:1" old_tenant="a""#;
    assert!(change.ends_with(fields), "{change}");
    assert_eq!(proxy.logged(" route=").len(), 3);
}

#[tokio::test]
async fn so_are_those_from_a_cluster() {
    let mut cluster = shop(1);
    let proxy = sandbox_for(&cluster, "").start("").await;
    let node = cluster.join();
    let line = proxy.expect_log(&format!("route added route={}.cql.shop.test", node.host_id)).await;
    assert!(line.contains(&node.address.to_string()), "{line}");
}

#[tokio::test]
async fn so_are_those_from_kubernetes_where_one_tenants_flood_hides_no_others_change() {
    let (sandbox, api) = cluster();
    let proxy = sandbox.start("").await;
    let began = Instant::now();
    api.apply((0..200).map(|n| ingress(&format!("loud/n{n}"), &format!("n{n}.test"), "db")));
    proxy.expect_metric("routes", 201).await;
    proxy.expect_log("more routes have changed than are logged suppressed=").await;

    move_pod(&api, 2);
    proxy.expect_log(r#"added="192.0.2.2:9142" removed="192.0.2.1:9142""#).await;
    api.delete(routed("a/db", "a.test", "192.0.2.1")[0].clone());
    proxy.expect_log(r#"route removed route=a.test tenant="a" source="Ingress a/db""#).await;
    let periods = 1 + began.elapsed().as_secs() as usize / 10;
    assert!((20..=20 * periods).contains(&proxy.logged("route added").len()));
}

#[tokio::test]
async fn debug_shows_each_decision_under_the_connections_id_and_the_default_shows_none() {
    let (echo, dead) = (Backend::new().echo(), refusing());
    let config = routes(&[("a.test", &[echo.address]), ("b.test", &[dead, refusing()])]);
    let proxy = Messina::start(&config, "--log-level debug").await;
    let mut client = proxy.connect_echo("a.test").await;
    let id = proxy.json("/connections").await[0]["id"].as_str().unwrap().to_owned();
    client.shutdown().await.unwrap();
    proxy.expect_log(&format!("closing id={id}")).await;
    let steps = [
        "client accepted",
        "hello read",
        "route chosen",
        "admitted",
        "dialling",
        "connected",
        "relaying",
        "backend answered",
        "client_closed",
    ];
    let lines = proxy.logged(&id);
    assert_eq!(lines.len(), steps.len(), "{lines:#?}");
    assert!(lines.iter().zip(steps).all(|(line, step)| line.contains(step)), "{lines:#?}");

    expect_closed(&mut proxy.send_hello("b.test").await).await;
    assert!(proxy.expect_log("attempt failed").await.contains("refused"));

    let quiet = Messina::start(&config, "").await;
    let _client = quiet.connect_echo("a.test").await;
    expect_closed(&mut quiet.send_hello("b.test").await).await;
    quiet.expect_log("connection refused").await;
    assert!(!quiet.has_logged("DEBUG") && !quiet.has_logged("connection opened"));
}

#[tokio::test]
async fn a_hidden_character_in_a_tenants_name_is_escaped_wherever_it_is_shown() {
    const TENANT: &str = "shop\u{202e}x";
    let echo = Backend::new().echo();
    let config =
        json!({"routes": [{"host": "a.test", "tenant": TENANT, "backends": [echo.address]}]});
    for (format, escaped) in [("text", r"shop\u{202e}x"), ("json", r"shop\u202ex")] {
        let sandbox = Sandbox::new(&config.to_string());
        let proxy = sandbox.spawn(&format!("--log-connections --log-format {format}"));
        proxy.expect_log("serving").await;
        let _client = proxy.connect_echo("a.test").await;
        assert!(proxy.expect_log("connection opened").await.contains(escaped));
        for command in ["routes", "routes a.test", "connections", "drain --dry-run"] {
            let said = proxy.cli(command).await.1;
            assert!(said.contains(r"shop\u{202e}x") && said.is_ascii(), "{command}: {said}");
        }
        assert!(proxy.cli("routes --json").await.1.is_ascii());
        assert_eq!(proxy.json("/routes").await["routes"][0]["tenant"], TENANT);
    }
}
