//! The digest by which replicas' routes are compared.

use crate::clusters::{expect_up, sandbox_for, shop};
use crate::kubernetes::{cluster, expect_table, move_pod};
use crate::prelude::*;

async fn digest(proxy: &Sandbox) -> f64 {
    proxy.metric("routes_digest").await
}

/// Replicas of two releases are compared during a rollout.
#[tokio::test]
async fn the_digest_of_the_same_routes_is_the_same_in_every_release() {
    let config = "routes:
- {host: a.test, tenant: a, backends: [192.0.2.1:9142], allowSources: [198.51.100.0/24]}
- {host: '*.b.test', port: 29142, cluster: b, backends: ['[2001:db8::1]:1'], proxyProtocol: true}";
    let proxy = Messina::start(config, "").await;
    assert_eq!(digest(&proxy).await, 113_561_270_429_970.0);
    assert_eq!(proxy.json("/routes").await["digest"].as_f64(), Some(digest(&proxy).await));
}

#[tokio::test]
async fn order_and_history_make_no_difference_and_each_setting_of_a_route_does() {
    let a = json!({"host": "a.test", "backends": ["192.0.2.1:1", "192.0.2.2:1"]});
    let b = json!({"host": "b.test", "backends": ["192.0.2.3:1"], "tenant": "b"});
    let proxy = Messina::start(&json!({"routes": [a, b]}).to_string(), "").await;
    let original = digest(&proxy).await;
    let configure = async |route: &Value| {
        proxy.reconfigure(&json!({"routes": [b, route]}).to_string()).await;
        digest(&proxy).await
    };

    let mut seen = vec![original];
    for (key, value) in [
        ("host", json!("c.test")),
        ("port", json!(29142)),
        ("backends", json!(["192.0.2.1:1"])),
        ("backends", json!(["192.0.2.1:1", "192.0.2.2:2"])),
        ("tenant", json!("b")),
        ("cluster", json!("b")),
        ("proxyProtocol", json!(true)),
        ("allowSources", json!(["192.0.2.0/24"])),
        ("allowSources", json!(["192.0.2.0/25"])),
        ("denySources", json!(["192.0.2.0/24"])),
    ] {
        let mut changed = a.clone();
        changed[key] = value;
        let digest = configure(&changed).await;
        assert!(!seen.contains(&digest), "{changed}");
        seen.push(digest);
    }
    let reordered = json!({"host": "A.test.", "backends": ["192.0.2.2:1", "192.0.2.1:1"]});
    assert_eq!(configure(&reordered).await, original);
}

#[tokio::test]
async fn a_replica_that_misses_a_change_disagrees_until_it_has_it() {
    let [(first, first_api), (second, second_api)] = [cluster(), cluster()];
    let (first, second) = (first.start("").await, second.start("").await);
    assert_eq!(digest(&first).await, digest(&second).await);
    expect_table(&first, &[&move_pod(&first_api, 2)]).await;
    assert_ne!(digest(&first).await, digest(&second).await);
    expect_table(&second, &[&move_pod(&second_api, 2)]).await;
    assert_eq!(digest(&first).await, digest(&second).await);
}

#[tokio::test]
async fn a_node_that_stops_answering_does_not_change_it() {
    let mut cluster = shop(3);
    let proxy = sandbox_for(&cluster, "").start("").await;
    expect_up(&proxy, 3).await;
    let before = digest(&proxy).await;
    cluster.stop(cluster.nodes[2].host_id);
    expect_up(&proxy, 2).await;
    assert_eq!(digest(&proxy).await, before);
}
