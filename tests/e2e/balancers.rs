//! The PROXY protocol both ways, port routes and aliases. tests/system has the real balancers.

use crate::prelude::*;

const SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V1: &[u8] = b"PROXY TCP4 192.0.2.7 192.0.2.1 40001 443\r\n";

/// A version 2 header with the same addresses as `V1`.
fn v2(tlvs: &[u8]) -> Vec<u8> {
    [
        SIGNATURE,
        &[0x21, 0x11, 0, 12 + tlvs.len() as u8],
        &[192, 0, 2, 7, 192, 0, 2, 1, 0x9c, 0x41, 1, 0xbb],
        tlvs,
    ]
    .concat()
}

fn sending_headers(backend: &Backend) -> String {
    json!({"routes": [{"host": "a.test", "backends": [backend.address], "proxyProtocol": true}]})
        .to_string()
}

#[tokio::test]
async fn a_trusted_header_in_any_framing_names_the_client_for_us_and_for_the_backend() {
    let backend = Backend::new();
    let hello = Hello::new("a.test").bytes();
    let flags = "--accept-proxy-protocol 127.0.0.0/8 --max-client-connections 4 --log-connections";
    let proxy = Messina::start(&sending_headers(&backend), flags).await;
    let send = async |bytes: Vec<u8>, segment| {
        let mut client = proxy.connect().await;
        for segment in bytes.chunks(segment) {
            client.write_all(segment).await.unwrap();
        }
        client
    };
    let mut held = Vec::new();
    for (header, segment) in
        [(V1.to_vec(), 1), (V1.to_vec(), 999), (v2(&[0xea, 0, 1, 7]), 1), (v2(&[]), 999)]
    {
        let client = send([&header[..], &hello].concat(), segment).await;
        held.push((client, backend.accept_expecting(&[v2(&[]), hello.clone()].concat()).await));
    }
    assert_eq!(proxy.json("/connections").await[3]["client"], "192.0.2.7:40001");

    expect_closed(&mut send([V1, &hello].concat(), 999).await).await;
    assert!(proxy.expect_log("limit_client").await.contains("192.0.2.7:40001"));
    let _another =
        send([b"PROXY TCP4 192.0.2.8 192.0.2.1 1 1\r\n", &hello[..]].concat(), 999).await;
    backend.accept_expecting(SIGNATURE).await;

    drop(send([SIGNATURE, &[0x20, 0, 0, 0]].concat(), 999).await);
    proxy.expect_ended("probe", 1).await;
    expect_closed(&mut proxy.send_hello("a.test").await).await;
    assert!(proxy.expect_log("bad_proxy_header").await.contains("requires from this source"));
}

#[tokio::test]
async fn a_header_from_anyone_else_is_not_believed_and_ours_has_the_real_source_port() {
    let backend = Backend::new();
    let proxy =
        Messina::start(&sending_headers(&backend), "--accept-proxy-protocol 192.0.2.0/24").await;
    let mut untrusted = proxy.connect().await;
    untrusted.write_all(&[V1, &Hello::new("a.test").bytes()].concat()).await.unwrap();
    expect_closed(&mut untrusted).await;
    assert!(proxy.expect_log("not_tls").await.contains("looks like a PROXY header"));

    let client = proxy.send_hello("a.test").await;
    let mut first_read = [0; 28];
    assert_eq!(backend.accept_expecting(&[]).await.read(&mut first_read).await.unwrap(), 28);
    let (header, _) = proxy_header::ProxyHeader::parse(&first_read, Default::default()).unwrap();
    let ends = header.proxied_address().unwrap();
    assert_eq!((ends.source, ends.destination), (client.local_addr().unwrap(), proxy.listen));
}

#[tokio::test]
async fn one_name_can_lead_to_another_port_on_another_listener() {
    let usual = Backend::new();
    let shard_aware = Backend::new();
    let sandbox = Sandbox::new(
        &json!({"routes": [
            {"host": "a.test", "backends": [usual.address]},
            {"host": "a.test", "port": 29242, "backends": [shard_aware.address]},
        ]})
        .to_string(),
    );
    let proxy = sandbox
        .start(&format!("--listen {} --listen {}", sandbox.listen, sandbox.on_port(29242)))
        .await;
    proxy.pair("a.test", &usual).await;
    let mut second = sandbox.clone();
    second.listen = sandbox.on_port(29242);
    second.pair("a.test", &shard_aware).await;
}

#[tokio::test]
async fn port_routes_come_and_go_live_and_a_busy_port_affects_only_its_own() {
    let backend = Backend::new();
    let sandbox = Sandbox::new("routes: []");
    let proxy =
        sandbox.start("--max-tenant-connections 1 --removal-grace 1s --drain-window 1s").await;
    let other_listener = Backend::at(sandbox.on_port(29202));
    let route =
        |port| json!({"port": port, "backends": [backend.address], "tenant": format!("t{port}")});
    proxy.reconfigure(&json!({"routes": [route(29201), route(29202)]}).to_string()).await;
    proxy.expect_metric("refused_objects tenant=t29202 reason=port_unavailable", 1).await;
    assert!(proxy.cli("routes").await.1.contains("Address already in use"));

    // The client need not speak first, nor speak TLS.
    let mut client = connect(sandbox.on_port(29201)).await;
    let mut server = backend.accept_expecting(&[]).await;
    server.write_all(b"welcome").await.unwrap();
    expect(&mut client, b"welcome").await;
    expect_closed(&mut connect(sandbox.on_port(29201)).await).await;
    proxy.expect_metric("connections_ended_total tenant=t29201 outcome=limit_tenant", 1).await;

    drop(other_listener);
    proxy.expect_no_series("refused_objects").await;
    proxy.reconfigure(&json!({"routes": [route(29202)]}).to_string()).await;
    expect_fin(&mut client).await;
    assert!(TcpStream::connect(sandbox.on_port(29201)).await.is_err());
    let _client = connect(sandbox.on_port(29202)).await;
    backend.accept_expecting(&[]).await;
}

#[tokio::test]
async fn a_bare_host_id_is_an_alias_on_request() {
    let backend = Backend::new();
    let id = "11111111-2222-4333-8444-555555555555";
    let config = routes(&[(&format!("{id}.cql.a.test"), &[backend.address])]);
    let proxy = Messina::start(&config, "").await;
    expect_unrecognized(&mut proxy.send_hello(id).await).await;
    proxy.reconfigure(&format!("{config}bareHostIds: true")).await;
    proxy.pair(id, &backend).await;
}

#[tokio::test]
async fn mixed_families_and_a_health_check_with_a_family_byte_are_accepted() {
    let (proxy, backend) = one_route("--accept-proxy-protocol 127.0.0.0/8").await;
    let (header, hello) =
        (b"PROXY TCP6 2001:db8::7 192.0.2.1 40001 443\r\n", Hello::new("a.test").bytes());
    let mut client = proxy.connect().await;
    client.write_all(&[&header[..], &hello].concat()).await.unwrap();
    let _server = backend.accept_expecting(&hello).await;
    assert_eq!(proxy.json("/connections").await[0]["client"], "[2001:db8::7]:40001");

    proxy.connect().await.write_all(&[SIGNATURE, &[0x20, 0x11, 0, 0]].concat()).await.unwrap();
    proxy.expect_ended("probe", 1).await;
}

/// The answer to an admin request that follows `header`, written a few bytes at a time.
async fn ask_admin(proxy: &Messina, header: &[u8], request: &str) -> String {
    let mut caller = connect(proxy.admin).await;
    let request = format!("{request} HTTP/1.1\r\nHost: messina\r\n\r\n");
    for segment in [header, request.as_bytes()].concat().chunks(3) {
        // A caller that is refused may be cut off before it has finished.
        let _ = caller.write_all(segment).await;
    }
    let mut answer = Vec::new();
    let _ = with_timeout("the answer", caller.read_to_end(&mut answer)).await;
    String::from_utf8(answer).unwrap()
}

#[tokio::test]
async fn the_admin_port_answers_a_trusted_source_with_or_without_a_header() {
    let proxy = Messina::start("routes: []", "--accept-proxy-protocol 127.0.0.0/8").await;
    let own_check = [SIGNATURE, &[0x20, 0, 0, 0]].concat();
    for header in [&[][..], V1, &v2(&[0xea, 0, 1, 7]), &own_check] {
        let answer = ask_admin(&proxy, header, "GET /readyz").await;
        assert!(answer.starts_with("HTTP/1.1 200"), "{header:?}: {answer}");
    }
    // This method begins as a header does.
    assert!(ask_admin(&proxy, &[], "POST /healthz").await.starts_with("HTTP/1.1 200"));
    assert_eq!(ask_admin(&proxy, b"PROXY nonsense\r\n", "GET /readyz").await, "");
}

#[tokio::test]
async fn a_balancer_on_loopback_does_not_make_its_remote_client_a_local_caller() {
    let proxy = Messina::start("routes: []", "--accept-proxy-protocol 127.0.0.0/8").await;
    assert!(ask_admin(&proxy, &[], "GET /routes").await.starts_with("HTTP/1.1 200"));
    assert!(ask_admin(&proxy, V1, "GET /routes").await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn the_admin_port_takes_no_header_from_anyone_else() {
    let proxy = Messina::start("routes: []", "--accept-proxy-protocol 192.0.2.0/24").await;
    assert!(ask_admin(&proxy, &[], "GET /readyz").await.starts_with("HTTP/1.1 200"));
    assert!(!ask_admin(&proxy, V1, "GET /readyz").await.starts_with("HTTP/1.1 200"));
}
