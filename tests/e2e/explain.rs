//! `messina routes NAME`.

use crate::clusters::{SHOP, expect_up, sandbox_for, shop};
use crate::kubernetes::cluster;
use crate::prelude::*;
use crate::support::objects::{ingress, routed};
use crate::support::standin::host_id;

/// Runs of spaces count as one, so that the widths of the columns don't matter.
async fn expect_explained(proxy: &Sandbox, arguments: &str, has_route: bool, parts: &[&str]) {
    let (ok, said) = proxy.cli(&format!("routes {arguments}")).await;
    assert_eq!(ok, has_route, "{arguments}: {said}");
    let squeezed = said.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(squeezed.contains(part), "{arguments}: no {part:?} in\n{said}");
    }
}

#[tokio::test]
async fn a_name_is_shown_with_its_lists_its_limits_and_the_state_of_each_backend() {
    let (echo, dead) = (Backend::new().echo(), refusing());
    let config = json!({
        "maxConnections": 100,
        "tenants": {"a": {"maxConnections": 2, "maxRate": 50, "allowSources": ["127.0.0.0/8"]}},
        "routes": [{
            "host": "a.test",
            "tenant": "a",
            "backends": [dead, echo.address],
            "denySources": ["127.0.0.66"],
        }],
    });
    let proxy = Messina::start(&config.to_string(), "").await;
    let _clients = many(2, async || proxy.connect_echo("a.test").await).await;
    let parts = [
        "Route: a.test Source: config.yaml Why: This exact name is written in config.yaml.",
        "Source lists: allow 127.0.0.0/8 deny 127.0.0.66/32",
        "2 of 2 connections for the tenant, so new clients are refused 2 of 100 connections in all",
        "50 new connections a second",
        &format!("{dead} failing 0"),
        &format!("{} up 2", echo.address),
    ];
    expect_explained(&proxy, "A.Test.", true, &parts).await;
    for (client, verdict) in
        [("127.0.0.1", "passes"), ("127.0.0.66", "is kept out"), ("192.0.2.1", "is kept out")]
    {
        let arguments = format!("a.test --client {client}");
        expect_explained(&proxy, &arguments, true, &[&format!("{client} {verdict}")]).await;
    }

    let json: Value = serde_json::from_str(&proxy.cli("routes a.test --json").await.1).unwrap();
    assert_eq!(json["matches"][0]["limits"]["maxTenantConnections"], 2);
}

#[tokio::test]
async fn each_way_to_match_is_told_apart() {
    let backends = [refusing()];
    let config = json!({
        "tenants": {"default": {"suspended": true}},
        "routes": [
            {"host": "*.a.test", "backends": backends},
            {"host": "b.test", "backends": backends},
            {"host": "c.test", "port": 29142, "backends": backends},
            {"port": 29201, "backends": backends},
        ],
    });
    let proxy =
        Messina::start(&config.to_string(), &format!("--route b.test={}", refusing())).await;
    for (name, words) in [
        ("x.a.test", "Route: *.a.test Source: config.yaml Why: No route has this exact name"),
        ("b.test", "It beats config.yaml, because flags come before the config file"),
        ("c.test", "only for clients that connect to port 29142"),
        ("29201", "its clients need no server name"),
    ] {
        expect_explained(&proxy, name, true, &[words, "suspended, so every client"]).await;
    }
    expect_explained(&proxy, "c.test:1", false, &["clients that connect to port 29142"]).await;
}

#[tokio::test]
async fn a_name_with_no_route_is_shown_with_the_reason_and_the_nearest_names() {
    let (id, backends) = (host_id(1).to_string(), [refusing()]);
    let node = format!("{id}.cql.shop.test");
    let names = [SHOP, "*.trial.test", "unrelated.example", &node];
    let proxy = Messina::start(&routes(&names.map(|name| (name, &backends[..]))), "").await;
    for (name, words) in [
        (
            "cql.shpo.test",
            "asks for it. Nearest: cql.shop.test messina: cql.shpo.test has no route",
        ),
        ("shop.test", "Nearest: cql.shop.test"),
        ("x.trail.test", "Nearest: *.trial.test"),
        ("x.y.trial.test", "a wildcard stands for one label"),
        (&id, "needs --bare-host-ids"),
        ("zzz.invalid", "Nearest: none"),
        ("192.0.2.1", "clients never send an IP address"),
        ("https://cql.shop.test", "leave out any scheme"),
    ] {
        expect_explained(&proxy, name, false, &[words]).await;
    }
    for query in ["", "?nmae=a.test", "?name=a.test&client=me"] {
        assert_eq!(proxy.http(&format!("GET /routes/explain{query}")).await.0, 400, "{query}");
    }
}

#[tokio::test]
async fn of_the_objects_that_ask_for_a_name_it_says_which_won_and_by_which_rule() {
    let (sandbox, api) = cluster();
    let younger = json!("2026-02-01T00:00:00Z");
    let rivals = routed("b/young", "a.test", "192.0.2.2");
    api.apply(rivals.map(|it| it.with("/metadata/creationTimestamp", younger.clone())));
    api.apply(routed("c/twin", "a.test", "192.0.2.3"));
    api.apply(routed("d/db", "written.test", "192.0.2.4"));
    api.apply(routed("e/db", "pinned.test", "192.0.2.5"));
    api.apply([ingress("f/db", "broken.test", "missing")]);
    let flags = format!("--route written.test={} --pin-domain pinned.test=z", refusing());
    let proxy = sandbox.start(&flags).await;

    let parts = [
        "Source: Ingress a/db",
        "It beats Ingress b/young, because the older object wins.",
        "It beats Ingress c/twin, because objects of the same age go in order",
        "192.0.2.1:9142 up",
    ];
    expect_explained(&proxy, "a.test", true, &parts).await;
    let words = "It beats Ingress d/db, because flags and the config file come before Kubernetes";
    expect_explained(&proxy, "written.test", true, &[words]).await;
    expect_explained(&proxy, "pinned.test", false, &["but is refused", "Ingress e/db pinned"])
        .await;
    expect_explained(&proxy, "broken.test", true, &["no backend", "Ingress f/db no_service"]).await;
    assert!(!proxy.cli("routes a.test").await.1.contains("f/db"));
}

#[tokio::test]
async fn a_host_id_is_explained_by_its_cluster() {
    let cluster = shop(2);
    let proxy = sandbox_for(&cluster, "").start("").await;
    expect_up(&proxy, 2).await;
    let state = "shop cql.shop.test fresh 2 of 2";
    let node = format!("{} up", cluster.nodes[1].address);
    expect_explained(&proxy, SHOP, true, &["leads to any of its nodes", state]).await;
    for name in [host_id(2).to_string(), format!("{}.{SHOP}", host_id(2))] {
        expect_explained(&proxy, &name, true, &["has reported this host id", &node, state]).await;
    }
    let gone = format!("{}.{SHOP}", host_id(9));
    expect_explained(&proxy, &gone, false, &["reports no node with this host id", state]).await;
}

#[tokio::test]
async fn a_wrong_port_and_a_failed_reload_are_named() {
    let proxy = Messina::start("routes: [{host: a.test, backends: [192.0.2.1:1]}]", "").await;
    let port = proxy.listen.port();
    let (ok, said) = proxy.cli("routes a.test:9042").await;
    assert!(!ok && said.contains(&format!("no names on port 9042, but on {port}")), "{said}");
    assert!(proxy.cli(&format!("routes a.test:{port}")).await.0);
    assert!(proxy.cli(&format!("routes {port}")).await.1.contains("routes by name"));

    proxy.configure("routes: [{host: b.test");
    proxy.expect_log("reload failed").await;
    for command in ["routes", "routes b.test"] {
        let said = proxy.cli(command).await.1;
        assert!(said.contains("failed to reload") && !said.contains("No flag"), "{said}");
    }
}
