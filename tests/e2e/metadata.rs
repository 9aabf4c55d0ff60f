//! `/metadata`, as a driver with a secure connect bundle asks for it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::clusters::{SHOP, blog, entry, expect_listed, expect_up, sandbox_for, shop, write};
use crate::handover::FLAGS;
use crate::prelude::*;
use crate::support::private_loopback;
use crate::support::standin::{Cluster, Fault, Node, Pki, Transport, host_id};

const PORT: u16 = 29144;
const FILES: &str = "cert: server.crt, key: server.key";

fn listen_flag(sandbox: &Sandbox) -> String {
    format!("--metadata-listen {}", sandbox.on_port(PORT))
}

/// `more` has further keys for `metadata`.
async fn start(cluster: &Cluster, more: &str, flags: &str) -> Messina {
    let sandbox = sandbox_for(cluster, &format!("metadata: {{{FILES}, {more}}}"));
    let proxy = sandbox.start(&format!("{} {flags}", listen_flag(&sandbox))).await;
    expect_up(&proxy, cluster.nodes.len() as u32).await;
    proxy
}

async fn handshake(
    stream: TcpStream,
    client: &Arc<ClientConfig>,
    name: &str,
) -> io::Result<TlsStream<TcpStream>> {
    TlsConnector::from(client.clone()).connect(name.to_owned().try_into().unwrap(), stream).await
}

/// Returns the whole answer, with its head.
async fn request(mut stream: TlsStream<TcpStream>, line: &str) -> io::Result<String> {
    stream.write_all(format!("{line} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes()).await?;
    let mut answer = String::new();
    with_timeout(line, stream.read_to_string(&mut answer)).await?;
    Ok(answer)
}

async fn call(
    proxy: &Sandbox,
    client: &Arc<ClientConfig>,
    name: &str,
    line: &str,
) -> io::Result<String> {
    let stream = TcpStream::connect(proxy.on_port(PORT)).await?;
    request(handshake(stream, client, name).await?, line).await
}

/// Null unless the call succeeds.
async fn contact_info(proxy: &Sandbox, cluster: &Cluster) -> Value {
    let name = format!("cql.{}", cluster.domain);
    let answer = call(proxy, &cluster.pki.client, &name, "GET /metadata").await.unwrap_or_default();
    let body = answer.split_once("\r\n\r\n").map_or("", |(_, body)| body);
    serde_json::from_str::<Value>(body).unwrap_or_default()["contact_info"].take()
}

async fn expect_contacts(proxy: &Sandbox, cluster: &Cluster, numbers: &[u128]) {
    let ids: Vec<_> = numbers.iter().copied().map(host_id).collect();
    let contacts = async || contact_info(proxy, cluster).await["contact_points"].take();
    until_equal("the contact points", json!(ids), contacts).await;
}

fn without_certificate(pki: &Pki) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(pki.ca.as_bytes()).unwrap()).unwrap();
    let builder = ClientConfig::builder_with_provider(pki.client.crypto_provider().clone());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    builder.with_root_certificates(roots).with_no_client_auth().into()
}

#[tokio::test]
async fn the_server_name_chooses_the_cluster_and_its_certificate() {
    let (shop, blog) = (shop(2), blog());
    let sandbox = sandbox_for(&shop, "");
    write(&sandbox, "blog.crt", &blog.pki.server_certificate);
    write(&sandbox, "blog.key", &blog.pki.server_key);
    let entries = [
        entry(&shop, &format!("metadata: {{{FILES}}}")),
        entry(&blog, "metadata: {cert: blog.crt, key: blog.key, port: 443}"),
    ];
    sandbox.configure(&format!("clusters:\n{}", entries.concat()));
    let proxy = sandbox.start(&listen_flag(&sandbox)).await;
    expect_contacts(&proxy, &blog, &[1000]).await;
    assert_eq!(contact_info(&proxy, &blog).await["sni_proxy_address"], "cql.blog.test:443");
    expect_up(&proxy, 2).await;

    let client = without_certificate(&shop.pki);
    let answer = call(&proxy, &client, SHOP, "GET /metadata?version=1").await.unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    assert!(head.starts_with("HTTP/1.1 200") && head.contains("application/json"), "{head}");
    let contact_info = json!({
        "type": "sni_proxy",
        "local_dc": "dc1",
        "contact_points": [host_id(1), host_id(2)],
        "sni_proxy_address": "cql.shop.test:29142",
    });
    let expected = json!({"version": 1, "region": "", "contact_info": contact_info});
    assert_eq!(serde_json::from_str::<Value>(body).unwrap(), expected);

    for (line, status) in [("GET /routes", " 404 "), ("POST /metadata", " 405 ")] {
        assert!(call(&proxy, &client, SHOP, line).await.unwrap().contains(status), "{line}");
    }
    for name in ["other.test", "192.0.2.1"] {
        let error = call(&proxy, &client, name, "GET /metadata").await.unwrap_err();
        assert!(error.to_string().contains("UnrecognisedName"), "{name}: {error}");
    }
    proxy.expect_metric("metadata_requests_total outcome=unknown_name", 2).await;
    proxy.expect_log("sent_name=other.test ").await;
    connect(proxy.on_port(PORT)).await.write_all(b"GET /metadata HTTP/1.1\r\n").await.unwrap();
    proxy.expect_log(r"sent_bytes=GET\x20/metadata\x20HTTP/1.1\r\n ").await;
}

#[tokio::test]
async fn a_caller_with_no_server_name_gets_the_only_cluster_or_the_default_one() {
    let (shop, blog) = (shop(1), blog());
    let mut nameless = ClientConfig::clone(&shop.pki.client);
    nameless.enable_sni = false;
    let nameless = Arc::new(nameless);
    let is_served = async |proxy: &Sandbox| {
        let answer = call(proxy, &nameless, SHOP, "GET /metadata?version=1").await;
        answer.is_ok_and(|answer| answer.contains("cql.shop.test:29142"))
    };
    let proxy = start(&shop, "", FLAGS).await;
    assert!(is_served(&proxy).await);

    let entries = [&blog, &shop].map(|cluster| entry(cluster, &format!("metadata: {{{FILES}}}")));
    proxy.configure(&format!("clusters:\n{}", entries.concat()));
    proxy.expect_metric("cluster_nodes tenant=blog state=up", 1).await;
    assert!(!is_served(&proxy).await);
    proxy.expect_log("no --metadata-default-domain").await;

    let flags = format!("{FLAGS} {} --metadata-default-domain {SHOP}", listen_flag(&proxy));
    let successor = Sandbox::start(&proxy, &flags).await;
    proxy.expect_log("stopped").await;
    assert!(is_served(&successor).await);
}

#[tokio::test]
async fn the_source_lists_of_the_cluster_and_its_tenant_apply_with_or_without_a_server_name() {
    const BALANCER: &str = "127.3.0.1";
    let shop = shop(1);
    let sandbox = sandbox_for(&shop, "");
    let cluster = entry(&shop, &format!("metadata: {{{FILES}}}, denySources: [127.1.0.2]"));
    sandbox.configure(&format!(
        "tenants: {{shop: {{allowSources: [127.1.0.0/16, 2001:db8::/32]}}}}\nclusters:\n{cluster}"
    ));
    let flags = format!("{} --accept-proxy-protocol {BALANCER}", listen_flag(&sandbox));
    let proxy = sandbox.start(&flags).await;
    expect_up(&proxy, 1).await;

    for enable_sni in [true, false] {
        let mut client = ClientConfig::clone(&shop.pki.client);
        client.enable_sni = enable_sni;
        let client = Arc::new(client);
        for (source, header, expected) in [
            ("127.1.0.1", "", true),
            ("127.1.0.2", "", false),
            ("127.2.0.1", "", false),
            (BALANCER, "PROXY TCP6 2001:db8::7 2001:db8::1 1 2\r\n", true),
            (BALANCER, "PROXY TCP4 192.0.2.7 192.0.2.1 1 2\r\n", false),
            (BALANCER, "", false),
        ] {
            let mut stream = connect_from(source, proxy.on_port(PORT)).await;
            stream.write_all(header.as_bytes()).await.unwrap();
            let stream = handshake(stream, &client, SHOP).await;
            assert_eq!(stream.is_ok(), expected, "{source} {header}");
            if let Ok(stream) = stream {
                assert!(request(stream, "GET /metadata").await.unwrap().contains("sni_proxy"));
            }
        }
    }
    proxy.expect_metric("metadata_requests_total outcome=source_denied", 8).await;
}

#[tokio::test]
async fn a_suspended_tenant_gets_no_handshake_and_its_flood_hides_no_other_tenants_refusal() {
    let shop = shop(1);
    let sandbox = sandbox_for(&shop, "");
    let cluster = entry(&shop, &format!("metadata: {{{FILES}}}"));
    let config = |tenant: &str| {
        let cluster = cluster.replace("tenant: shop", &format!("tenant: {tenant}"));
        format!("tenants: {{{tenant}: {{suspended: true}}}}\nclusters:\n{cluster}")
    };
    sandbox.configure(&config("shop"));
    let proxy = sandbox.start(&listen_flag(&sandbox)).await;
    let is_refused = async || {
        handshake(connect(proxy.on_port(PORT)).await, &shop.pki.client, SHOP).await.is_err()
    };
    expect_up(&proxy, 1).await;
    assert_eq!(many(20, is_refused).await, [true; 20]);
    proxy.expect_metric("metadata_requests_total outcome=suspended", 20).await;

    proxy.reconfigure(&config("quiet")).await;
    proxy.expect_metric("cluster_nodes tenant=quiet state=up", 1).await;
    assert!(is_refused().await);
    proxy.expect_log("outcome=\"suspended\" tenant=\"quiet\"").await;
}

#[tokio::test]
async fn flags_alone_serve_a_bundle_that_probe_passes() {
    let cluster = shop(3);
    let sandbox = sandbox_for(&cluster, "");
    sandbox.configure("routes: []");
    let flags = format!(
        "--cluster {SHOP}={} {} --metadata-cert server.crt --metadata-key server.key",
        cluster.nodes[0].address,
        listen_flag(&sandbox),
    );
    let proxy = sandbox.start(&format!("{flags} --metadata-port 443")).await;
    expect_contacts(&proxy, &cluster, &[1, 2, 3]).await;
    assert_eq!(contact_info(&proxy, &cluster).await["sni_proxy_address"], "cql.shop.test:443");

    let (via, metadata_via) = (proxy.listen, proxy.on_port(PORT));
    for line in [
        format!("bundle --host {SHOP} --port {PORT} --ca ca.crt --output shop.zip"),
        format!("probe --bundle shop.zip --via {via} --metadata-via {metadata_via}"),
    ] {
        let (is_ok, said) = proxy.cli(&line).await;
        assert!(is_ok, "{line}: {said}");
    }
}

#[tokio::test]
async fn contact_points_are_the_healthy_nodes_of_one_datacenter() {
    let mut cluster = shop(4);
    cluster.set_datacenter(host_id(3), "Another");
    cluster.set_datacenter(host_id(4), "Another");
    let proxy = start(&cluster, "", "").await;
    expect_contacts(&proxy, &cluster, &[1, 2]).await;

    let chosen = entry(&cluster, &format!("metadata: {{{FILES}, datacenter: Another}}"));
    proxy.configure(&format!("clusters:\n{chosen}"));
    cluster.stop(host_id(3));
    expect_contacts(&proxy, &cluster, &[4]).await;
    assert_eq!(contact_info(&proxy, &cluster).await["local_dc"], "Another");

    cluster.stop(host_id(4));
    expect_up(&proxy, 2).await;
    let answer = call(&proxy, &cluster.pki.client, SHOP, "GET /metadata").await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 503"), "{answer}");

    // Drivers may get through where we can't, so a stale cluster offers its last answer.
    cluster.set_fault(Some(Fault::Error));
    expect_contacts(&proxy, &cluster, &[3, 4]).await;
}

#[tokio::test]
async fn a_datacenter_that_no_node_is_in_is_listed() {
    let proxy = start(&shop(1), "datacenter: DC1", "").await;
    expect_listed(&proxy, r#"no node is in datacenter "DC1""#).await;
}

#[tokio::test]
async fn an_id_that_another_tenant_holds_is_no_contact_point() {
    let (mut shop, blog) = (shop(1), blog());
    let proxy = start(&shop, "", "").await;
    let entries = entry(&shop, &format!("metadata: {{{FILES}}}")) + &entry(&blog, "");
    proxy.configure(&format!("clusters:\n{entries}"));
    proxy.expect_metric("cluster_nodes tenant=blog state=up", 1).await;

    let address = (private_loopback(), 29042).into();
    shop.add(Node { address, host_id: blog.nodes[0].host_id });
    expect_up(&proxy, 2).await;
    assert_eq!(contact_info(&proxy, &shop).await["contact_points"], json!([host_id(1)]));
}

#[tokio::test]
async fn a_clone_in_the_same_tenant_is_not_offered_an_id_that_leads_to_the_original() {
    let shop = shop(1);
    let original = shop.nodes[0];
    let elsewhere = || SocketAddr::from((private_loopback(), 29042));
    let on_another_port = (original.address.ip(), 29043).into();
    let own_port = "tenants: {shop: {ownPort: 29142}}\n";
    for (address, tenants) in [(elsewhere(), ""), (on_another_port, ""), (elsewhere(), own_port)] {
        let mut clone =
            Cluster::on_loopback("blog.test", 0, Transport::TlsWithoutClientCertificate);
        clone.add(Node { address, ..original });
        clone.add(Node {
            address: (private_loopback(), address.port()).into(),
            host_id: host_id(1000),
        });
        let sandbox = sandbox_for(&shop, "");
        write(&sandbox, "clone.crt", &clone.pki.server_certificate);
        write(&sandbox, "clone.key", &clone.pki.server_key);
        let first = format!("{tenants}clusters:\n{}", entry(&shop, ""));
        sandbox.configure(&first);
        let proxy = sandbox.start(&listen_flag(&sandbox)).await;
        expect_up(&proxy, 1).await;

        let second = entry(&clone, "metadata: {cert: clone.crt, key: clone.key}")
            .replace("tenant: blog", "tenant: shop");
        proxy.configure(&(first + &second));
        proxy.expect_metric("cluster_nodes domain=cql.blog.test state=up", 2).await;
        expect_contacts(&proxy, &clone, &[1000]).await;
        expect_listed(&proxy, "stays with tenant shop, for cql.shop.test").await;
        assert_eq!(proxy.metric("contested_host_ids").await, 1.0);
    }
}

#[tokio::test]
async fn a_certificate_is_renewed_live_and_the_old_one_serves_until_both_files_are_in() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "").await;
    let renewed = Pki::new("shop.test");
    let is_trusted_by =
        async |pki: &Pki| call(&proxy, &pki.client, SHOP, "GET /metadata").await.is_ok();

    write(&proxy, "server.crt", &renewed.server_certificate);
    expect_listed(&proxy, "metadata: cert and key").await;
    assert!(is_trusted_by(&cluster.pki).await);

    write(&proxy, "server.key", &renewed.server_key.replace('\n', "\r\n"));
    until("the new certificate", async || is_trusted_by(&renewed).await).await;
    proxy.expect_no_series("refused_objects reason=credentials").await;

    for (issued, why) in [
        (renewed.issue(&["other.test"], |_| {}), "does not cover the domain"),
        (renewed.issue_expired(&[SHOP]), "has expired"),
    ] {
        write(&proxy, "server.crt", &issued.certificate);
        write(&proxy, "server.key", &issued.key);
        expect_listed(&proxy, why).await;
    }
    assert_eq!(proxy.metric("metadata_certificate_expiry_timestamp_seconds").await, 1577836800.0);
    assert_eq!(proxy.metric("cluster_stale").await, 0.0);
}

#[tokio::test]
async fn client_ca_demands_a_certificate_and_fails_closed() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "").await;
    let anonymous = without_certificate(&cluster.pki);
    let is_served = async |client| call(&proxy, client, SHOP, "GET /metadata").await.is_ok();
    assert!(is_served(&anonymous).await);

    let guarded = entry(&cluster, &format!("metadata: {{{FILES}, clientCa: clients.crt}}"));
    proxy.configure(&format!("clusters:\n{guarded}"));
    expect_listed(&proxy, "clients.crt: No such file").await;
    assert!(!is_served(&anonymous).await);

    write(&proxy, "clients.crt", &cluster.pki.ca);
    until("a client with a certificate", async || is_served(&cluster.pki.client).await).await;
    assert!(!is_served(&anonymous).await);

    write(&proxy, "clients.crt", &Pki::new("shop.test").ca);
    until("its refusal by another CA", async || !is_served(&cluster.pki.client).await).await;
}

#[tokio::test]
async fn a_certificate_with_no_listener_is_listed() {
    let cluster = shop(1);
    let proxy = sandbox_for(&cluster, &format!("metadata: {{{FILES}}}")).start("").await;
    expect_listed(&proxy, "there is no --metadata-listen").await;
}

#[tokio::test]
async fn a_call_is_limited_in_time() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "--hello-timeout 1s").await;
    let mut silent = connect(proxy.on_port(PORT)).await;
    let mut half_hello = connect(proxy.on_port(PORT)).await;
    half_hello.write_all(&Hello::new(SHOP).bytes()[..20]).await.unwrap();
    let _no_request =
        handshake(connect(proxy.on_port(PORT)).await, &cluster.pki.client, SHOP).await;

    expect_closed(&mut silent).await;
    expect_closed(&mut half_hello).await;
    proxy.expect_metric("metadata_requests_total outcome=timeout", 3).await;
}

#[tokio::test]
async fn a_call_is_limited_in_size() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "--hello-timeout 1h").await;
    for junk in [Hello::new(SHOP).padded_to(70_000).bytes(), b"GET / HTTP/1.1\r\n\r\n".into()] {
        let _ = connect(proxy.on_port(PORT)).await.write_all(&junk).await;
    }
    proxy.expect_metric("metadata_requests_total outcome=bad_hello", 2).await;

    let long = format!("GET /metadata?{}", "a".repeat(20_000));
    let answer = call(&proxy, &cluster.pki.client, SHOP, &long).await.unwrap_or_default();
    assert!(!answer.contains("contact_info"), "{answer}");
    proxy.expect_metric("metadata_requests_total outcome=bad_request", 1).await;
}

#[tokio::test]
async fn a_flood_sheds_its_own_kind_and_takes_nothing_from_the_relay() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "--max-waiting-hellos 8 --hello-timeout 1h").await;
    let under_way = handshake(connect(proxy.on_port(PORT)).await, &cluster.pki.client, SHOP).await;
    let mut slow_client = proxy.connect().await;

    let _flood = many(200, async || connect(proxy.on_port(PORT)).await).await;
    proxy.expect_metric("metadata_requests_total outcome=shed", 193).await;
    assert!(request(under_way.unwrap(), "GET /metadata").await.unwrap().contains("contact_info"));
    assert_eq!(contact_info(&proxy, &cluster).await["local_dc"], "dc1");
    slow_client.write_all(&Hello::new(SHOP).bytes()).await.unwrap();
    proxy.expect_metric("connections_open", 1).await;

    let niceness = |thread: &str| {
        let threads = std::fs::read_dir(format!("/proc/{}/task", proxy.pid())).unwrap();
        let mut stats =
            threads.flat_map(|it| std::fs::read_to_string(it.unwrap().path().join("stat")));
        let stat = stats.find(|stat| stat.contains(&format!(" ({thread}) "))).unwrap();
        stat.split(' ').nth(18).unwrap().parse::<i32>().unwrap()
    };
    assert_eq!(niceness("metadata"), (niceness("messina") + 10).min(19));
}

#[tokio::test]
async fn a_balancer_may_send_a_proxy_header() {
    let cluster = shop(1);
    let proxy = start(&cluster, "", "--accept-proxy-protocol 127.0.0.0/8").await;
    for header in ["PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", ""] {
        let mut stream = connect(proxy.on_port(PORT)).await;
        stream.write_all(header.as_bytes()).await.unwrap();
        let stream = handshake(stream, &cluster.pki.client, SHOP).await.unwrap();
        assert!(request(stream, "GET /metadata").await.unwrap().contains("contact_info"));
    }
}

#[tokio::test]
async fn no_call_fails_through_upgrades_and_a_rollback() {
    let cluster = shop(2);
    let mut old = start(&cluster, "", FLAGS).await;
    let sandbox = Sandbox::clone(&old);
    let flags = format!("{FLAGS} {}", listen_flag(&sandbox));
    let calls = async {
        loop {
            let contacts = contact_info(&sandbox, &cluster).await["contact_points"].take();
            assert_eq!(contacts, json!([host_id(1), host_id(2)]));
        }
    };
    let changes = async {
        let lingering = sandbox.start(&format!("{flags} --linger")).await;
        assert!(old.exited().await);
        let mut new = sandbox.start(&flags).await;
        let has_served =
            async || sandbox.metric("metadata_requests_total outcome=served").await > 0.0;
        until("a call to the successor", has_served).await;
        new.signal(Signal::TERM);
        assert!(new.exited().await);
        lingering.expect_log("took the listeners back").await;
        assert_eq!(contact_info(&sandbox, &cluster).await["local_dc"], "dc1");
        lingering
    };
    let lingering = tokio::select! { () = calls => unreachable!(), it = changes => it };

    sandbox.start(&flags).await.signal(Signal::KILL);
    until("a second take-back", async || lingering.logged("took the listeners back").len() == 2)
        .await;
    assert_eq!(contact_info(&sandbox, &cluster).await["local_dc"], "dc1");
}

#[tokio::test]
async fn an_upgrade_may_add_or_drop_the_listener_but_not_lose_it_to_another_program() {
    let cluster = shop(1);
    let sandbox = sandbox_for(&cluster, &format!("metadata: {{{FILES}}}"));
    let with_listener = format!("{FLAGS} {}", listen_flag(&sandbox));
    let mut first = sandbox.start(FLAGS).await;

    let other_program = Backend::at(sandbox.on_port(PORT));
    let (is_ok, said) = sandbox.cli(&format!("run {with_listener}")).await;
    assert!(!is_ok && said.contains("for --metadata-listen"), "{said}");
    drop(other_program);

    let mut second = sandbox.start(&with_listener).await;
    assert!(first.exited().await);
    expect_contacts(&second, &cluster, &[1]).await;

    sandbox.configure(&format!("clusters:\n{}", entry(&cluster, "")));
    let _third = sandbox.start(FLAGS).await;
    assert!(second.exited().await);
    assert!(TcpStream::connect(sandbox.on_port(PORT)).await.is_err());
}

#[tokio::test]
async fn a_successor_that_forgets_the_listener_is_refused_unless_that_is_allowed() {
    let cluster = shop(1);
    let mut old = start(&cluster, "", FLAGS).await;
    let sandbox = Sandbox::clone(&old);
    for _ in ["with the key", "with a broken key"] {
        let (is_ok, said) = sandbox.cli(&format!("run {FLAGS}")).await;
        assert!(!is_ok && said.contains("add --metadata-listen"), "{said}");
        expect_contacts(&old, &cluster, &[1]).await;
        write(&sandbox, "server.key", "");
    }

    let _new = sandbox.start(&format!("{FLAGS} --allow-route-loss")).await;
    assert!(old.exited().await);
    assert!(TcpStream::connect(sandbox.on_port(PORT)).await.is_err());
}
