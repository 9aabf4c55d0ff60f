//! Real TLS clients and the real Rust driver, on a stand-in cluster.

use crate::prelude::*;
use crate::support::driver::Load;
use crate::support::standin::{Cluster, Transport};

fn sandbox_for(cluster: &Cluster, more: &[Value]) -> Sandbox {
    let sandbox =
        Sandbox::new(&json!({"routes": ([&cluster.routes("shop"), more].concat())}).to_string());
    cluster.write_credentials(&sandbox.path(""), sandbox.listen);
    sandbox
}

#[tokio::test]
async fn the_driver_notices_neither_another_tenants_changes_nor_upgrades() {
    let cluster = Cluster::on_loopback("shop.test", 3, Transport::Tls);
    let sandbox = sandbox_for(&cluster, &[]);
    let flags = "--handover handover.sock --removal-grace 0s --drain-window 0s";
    let mut proxy = sandbox.start(flags).await;
    let load = Load::start(&sandbox.path("bundle.yaml")).await;
    load.reaches(3).await;
    let before = (cluster.connections_opened(), cluster.connections_closed());

    let other = Cluster::on_loopback("blog.test", 2, Transport::Tls).routes("blog");
    for more in [&other[..1], &other, &[]] {
        proxy
            .reconfigure(&json!({"routes": ([&cluster.routes("shop"), more].concat())}).to_string())
            .await;
        let mut old = std::mem::replace(&mut proxy, sandbox.start(flags).await);
        assert!(old.exited().await);
        load.reaches(3).await;
    }
    assert!(load.stats().is_clean(), "{:?}", load.stats());
    assert_eq!((cluster.connections_opened(), cluster.connections_closed()), before);
}

#[tokio::test]
async fn mutual_tls_passes_through_with_the_hello_in_tiny_records() {
    let cluster = Cluster::on_loopback("shop.test", 1, Transport::Tls);
    let proxy = sandbox_for(&cluster, &[]).start("").await;
    let mut config = rustls::ClientConfig::clone(&cluster.pki.client);
    config.max_fragment_size = Some(32);
    let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config));
    let mut tls = connector
        .connect("cql.shop.test".try_into().unwrap(), proxy.connect().await)
        .await
        .unwrap();
    tls.write_all(&[4, 0, 0, 0, 5, 0, 0, 0, 0]).await.unwrap();
    assert_eq!(with_timeout("SUPPORTED", tls.read_u8()).await.unwrap(), 0x84);
}

#[tokio::test]
async fn probe_shows_each_step_the_certificate_and_the_shard() {
    let cluster = Cluster::on_loopback("shop.test", 1, Transport::TlsWithShards);
    let proxy = sandbox_for(&cluster, &[]).start("").await;
    let line = format!(
        "probe cql.shop.test --via {} --ca ca.crt --cert client.crt --key client.key",
        proxy.listen
    );

    let (ok, text) = proxy.cli(&line).await;
    assert!(
        ok && text.contains("*.cql.shop.test; expires") && text.contains("shard: 1 of 4"),
        "{text}"
    );
    let report: Value =
        serde_json::from_str(&proxy.cli(&format!("{line} --json")).await.1).unwrap();
    let steps: Vec<_> =
        report["steps"].as_array().unwrap().iter().map(|step| &step["step"]).collect();
    assert_eq!(steps, ["resolve", "connect", "tls", "cql"]);
    assert_eq!((&report["ok"], &report["shard"]), (&json!(true), &json!(1)));
}

#[tokio::test]
async fn probe_names_the_step_that_failed_and_the_likely_cause() {
    let [shop, other_ca, plain] = [Transport::Tls, Transport::Tls, Transport::Plain]
        .map(|transport| Cluster::on_loopback("shop.test", 1, transport));
    let (silent, web) = (
        Backend::new(),
        Backend::new().serve(async |mut stream: TcpStream| {
            stream.write_all(b"HTTP/1.1 400 \r\n\r\n").await?;
            stream.read_to_end(&mut vec![]).await
        }),
    );
    let proxy = sandbox_for(
        &shop,
        &[
            json!({"host": "misnamed.test", "backends": [shop.nodes[0].address]}),
            json!({"host": "x.cql.shop.test", "backends": [other_ca.nodes[0].address]}),
            json!({"host": "silent.test", "backends": [silent.address]}),
            json!({"host": "web.test", "backends": [web.address]}),
            json!({"port": 29201, "backends": [plain.nodes[0].address]}),
        ],
    );
    let proxy = proxy.start("").await;
    let via = format!("--via {}", proxy.listen);
    for (arguments, step, cause) in [
        ("cql.shop.test --via no-port".into(), "resolve", "needs a host and a port"),
        (format!("cql.shop.test --via {}", refusing()), "connect", "nothing listens"),
        (format!("unknown.test {via}"), "tls", "no route for this name"),
        (format!("unknown.test {via}"), "tls", "fatal alert: UnrecognisedName"),
        (format!("misnamed.test --ca ca.crt {via}"), "tls", "dnsDomains"),
        (format!("x.cql.shop.test --ca ca.crt {via}"), "tls", "not this cluster's CA"),
        (format!("silent.test --timeout 1s {via}"), "tls", "stalled"),
        (format!("web.test {via}"), "tls", "does not speak TLS"),
        (format!("cql.shop.test {via}"), "cql", "client certificate"),
    ] {
        let (ok, text) = proxy.cli(&format!("probe {arguments}")).await;
        assert!(
            !ok && text.contains(&format!("the {step} step failed")) && text.contains(cause),
            "{arguments}: {text}"
        );
    }
    let (ok, text) = proxy.cli(&format!("probe --plain --via {}", proxy.on_port(29201))).await;
    assert!(ok && text.contains("CQL 3.3.1"), "{text}");
}
