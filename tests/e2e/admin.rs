//! The admin server, the commands that call it, and the log.

use std::process::Stdio;

use futures_util::future::join_all;

use crate::prelude::*;

#[tokio::test]
async fn counters_stay_when_their_route_and_its_last_connection_have_gone() {
    let (sandbox, echo) = two_tenants();
    let proxy = sandbox.start("--route-metrics").await;
    let mut client = proxy.connect_echo("a.test").await;
    ping(&mut client).await;
    let bytes = Hello::new("a.test").bytes().len() as u32 + 4;
    proxy.expect_metric("bytes_total tenant=a direction=to_client", bytes).await;
    proxy.expect_metric("route_bytes_total route=a.test direction=to_backend", bytes).await;
    assert_eq!(proxy.metric("dial_duration_seconds_count tenant=a").await, 1.0);

    proxy.reconfigure(&routes(&[("b.test", &[echo.address])])).await;
    assert_eq!(proxy.metric("route_connections_open tenant=a route=a.test").await, 1.0);
    assert!(proxy.metric("tenant_connections_limit tenant=a").await > 0.0);
    drop(client);
    proxy.expect_no_series("tenant_connections_limit tenant=a").await;
    assert_eq!(proxy.metric("route_connections_open route=a.test").await, 0.0);
    assert_eq!(proxy.metric("route_connections_ended_total route=a.test").await, 1.0);
    assert_eq!(proxy.metric("bytes_total tenant=a direction=to_client").await, f64::from(bytes));
}

#[tokio::test]
async fn routes_and_connections_are_listed_for_people_and_as_json() {
    let (sandbox, echo) = two_tenants();
    let proxy = sandbox.start("--admin-socket ./admin.sock").await;
    let client = proxy.connect_echo("b.test").await;
    let _other = proxy.connect_echo("a.test").await;
    let words = |text: String| {
        text.lines().nth(1).unwrap().split_whitespace().map(String::from).collect::<Vec<_>>()
    };
    let backend = echo.address.to_string();
    let from = client.local_addr().unwrap().to_string();

    assert_eq!(
        words(proxy.cli("routes").await.1),
        ["a", "a.test", &backend, "up", "1", "config.yaml"]
    );
    assert_eq!(
        words(proxy.cli("connections --tenant b").await.1)[..4],
        ["b", &from, "b.test", &backend]
    );
    let listed: Value =
        serde_json::from_str(&proxy.cli("connections --json --admin ./admin.sock").await.1)
            .unwrap();
    assert_eq!(
        (&listed[0]["tenant"], &listed[1]["bytesToBackend"]),
        (&json!("a"), &json!(Hello::new("b.test").bytes().len()))
    );
    let (status, metrics) = proxy.http("GET /metrics").await;
    assert!(status == 200 && !metrics.contains("messina_route_"), "per-route series are opt-in");

    drop(proxy);
    let (ok, output) = sandbox.cli("routes").await;
    assert!(!ok && output.contains("can't reach messina's admin server"), "{output}");
}

#[tokio::test]
async fn json_logs_have_a_line_for_each_connection_on_request() {
    let (sandbox, echo) = two_tenants();
    let proxy = sandbox.spawn("--log-format json --log-connections");
    proxy.expect_log("\"serving\"").await;
    drop(proxy.connect_echo("a.test").await);
    let line: Value = serde_json::from_str(&proxy.expect_log("connection ended").await).unwrap();
    assert_eq!(
        [&line["outcome"], &line["name"], &line["backend"]],
        ["client_closed", "a.test", &echo.address.to_string()]
    );
}

#[tokio::test]
async fn a_blocked_log_pipe_stalls_neither_traffic_nor_the_exit() {
    let (sandbox, _echo) = two_tenants();
    let mut command =
        tokio::process::Command::from(sandbox.command("run --log-connections --drain-delay 0s"));
    let mut unread = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    until("readiness", async || sandbox.is_ready().await).await;
    until("dropped lines", async || {
        join_all((0..200).map(async |_| reset(sandbox.connect_echo("a.test").await))).await;
        sandbox.metric("log_lines_dropped_total").await > 0.0
    })
    .await;
    ping(&mut sandbox.connect_echo("a.test").await).await;

    let pid = rustix::process::Pid::from_raw(unread.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert!(with_timeout("the exit", unread.wait()).await.unwrap().success());
}

#[tokio::test]
async fn the_admin_server_is_bounded_in_callers_header_size_and_time() {
    let (proxy, _backend) = one_route("").await;
    let baseline = proxy.descriptors();
    let mut idle = many(100, async || connect(proxy.admin).await).await;
    assert!(proxy.is_ready().await && proxy.metric("admin_shed_total").await >= 84.0);
    assert!(proxy.descriptors() <= baseline + 17);
    with_timeout("a time-out", idle[99].read_to_end(&mut Vec::new())).await.unwrap();

    let status = proxy.http(&format!("GET /healthz?{}", "x".repeat(20_000))).await.0;
    assert!(matches!(status, 0 | 414 | 431), "{status}");
    assert_eq!(proxy.http("GET /healthz").await.0, 200);
}

#[tokio::test]
async fn scrapes_that_nobody_reads_hold_up_neither_traffic_nor_probes() {
    let echo = Backend::new().echo();
    let names: Vec<_> = (0..1000).map(|n| format!("t{n}.test")).collect();
    let backends = [echo.address];
    let config = routes(&names.iter().map(|name| (&**name, &backends[..])).collect::<Vec<_>>());
    let proxy = Messina::start(&config, "--route-metrics").await;
    let mut scraper = connect(proxy.admin).await;
    scraper.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").await.unwrap();
    expect(&mut scraper, b"HTTP/1.1 200").await;

    ping(&mut proxy.connect_echo("t7.test").await).await;
    assert!(proxy.is_ready().await);
    assert!(
        scraper.read_to_end(&mut Vec::new()).await.unwrap() > 4 << 20,
        "the answer must be larger than the socket buffers"
    );
}

#[tokio::test]
async fn a_mistaken_or_cross_site_call_starts_no_drain() {
    let (proxy, _backend) = one_route("").await;
    for (request, status) in [
        ("POST /drain?tennant=a", 400),
        ("POST /drain?window=soon", 400),
        ("POST /drain?tenant=nobody", 404),
        ("PUT /drain", 405),
        ("GET /nothing", 404),
        ("POST /drain HTTP/1.1\r\nOrigin: http://page.test\r\nX:", 403),
    ] {
        assert_eq!(proxy.http(request).await.0, status, "{request}");
    }
    assert_eq!(proxy.json("/drain").await, json!([]));
}

#[tokio::test]
async fn completions_cover_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (ok, script) = Sandbox::new("").cli(&format!("completions {shell}")).await;
        assert!(ok && script.contains("probe") && script.contains("drain-window"));
    }
}

/// A proxy whose scrapes and listings are larger than a socket's buffers.
async fn proxy_with_large_answers() -> Messina {
    let route = |n| {
        let tenant = format!("{n:0250}");
        json!({"host": format!("t{n}.test"), "tenant": tenant, "backends": ["192.0.2.1:1"]})
    };
    let routes: Value = (0..1000).map(route).collect();
    Messina::start(&json!({"routes": routes}).to_string(), "").await
}

async fn request_without_reading(proxy: &Messina, path: &str) -> TcpStream {
    let mut caller = connect(proxy.admin).await;
    caller
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").as_bytes())
        .await
        .unwrap();
    caller
}

/// The table's age differs in every scrape that is made, so it tells copies apart.
fn table_age(scrape: &str) -> String {
    scrape.lines().find(|line| line.starts_with("messina_table_age_seconds")).unwrap().into()
}

#[tokio::test]
async fn scrapes_that_wait_together_share_one_answer_and_unread_ones_give_way() {
    let proxy = proxy_with_large_answers().await;
    let mut unread = Vec::new();
    for _ in 0..2 {
        let mut scraper = request_without_reading(&proxy, "/metrics").await;
        expect(&mut scraper, b"HTTP/1.1 200").await;
        unread.push(scraper);
    }

    let mut waiting = Vec::new();
    for number in 0..10 {
        waiting.push(request_without_reading(&proxy, &format!("/metrics?{number}")).await);
    }
    assert!(proxy.is_ready().await);
    assert_eq!(proxy.http("GET /routes").await.0, 200);
    let mut ages = std::collections::HashSet::new();
    for mut scraper in waiting {
        let mut scrape = String::new();
        scraper.read_to_string(&mut scrape).await.unwrap();
        assert!(scrape.contains("process_resident_memory_bytes"), "it is whole");
        ages.insert(table_age(&scrape));
    }
    assert!(ages.len() < 5, "ten callers had these copies: {ages:?}");

    let mut cut_short = Vec::new();
    let _ = unread[0].read_to_end(&mut cut_short).await;
    assert!(!String::from_utf8_lossy(&cut_short).contains("process_resident_memory_bytes"));
    assert!(proxy.metric("admin_shed_total").await >= 1.0);
}

#[tokio::test]
async fn a_flood_of_callers_sheds_its_own_kind_and_not_a_scrape_in_progress() {
    let proxy = proxy_with_large_answers().await;
    for is_idle in [true, false] {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        if !is_idle {
            socket.bind((crate::support::private_loopback(), 0).into()).unwrap();
        }
        let mut scraper = socket.connect(proxy.admin).await.unwrap();
        scraper.write_all(b"GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n").await.unwrap();
        expect(&mut scraper, b"HTTP/1.1 200").await;

        let _flood = if is_idle {
            many(100, async || connect(proxy.admin).await).await
        } else {
            many(100, async || request_without_reading(&proxy, "/routes").await).await
        };
        assert!(proxy.is_ready().await);
        let mut scrape = String::new();
        scraper.read_to_string(&mut scrape).await.unwrap();
        assert!(scrape.contains("process_resident_memory_bytes"), "it is whole");
    }
}

/// The head of the answer to a scrape, in lower case, and its body.
async fn scrape(proxy: &Messina, method: &str, encodings: &str) -> (String, Vec<u8>) {
    let mut caller = connect(proxy.admin).await;
    let request =
        format!("{method} /metrics HTTP/1.1\r\nHost: test\r\nAccept-Encoding: {encodings}\r\n\r\n");
    caller.write_all(request.as_bytes()).await.unwrap();
    let mut answer = Vec::new();
    caller.read_to_end(&mut answer).await.unwrap();
    let head_length = answer.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4;
    let body = answer.split_off(head_length);
    (String::from_utf8(answer).unwrap().to_lowercase(), body)
}

#[tokio::test]
async fn a_scrape_has_every_series_once_whether_or_not_it_is_compressed() {
    let proxy = proxy_with_large_answers().await;
    let (head, plain) = scrape(&proxy, "GET", "identity, gzip;q=0").await;
    assert!(head.contains(&format!("content-length: {}\r\n", plain.len())), "{head}");
    assert!(!head.contains("content-encoding"), "{head}");

    let (head, compressed) = scrape(&proxy, "GET", "br, GZIP").await;
    assert!(head.contains("content-encoding: gzip\r\n"), "{head}");
    let expanded = std::io::read_to_string(flate2::read::GzDecoder::new(&compressed[..])).unwrap();

    let without_values = |text: &str| -> Vec<String> {
        text.lines().map(|line| line.rsplit_once(' ').unwrap().0.into()).collect()
    };
    let lines = without_values(&expanded);
    assert!(lines == without_values(str::from_utf8(&plain).unwrap()));
    assert_eq!(lines.iter().collect::<std::collections::HashSet<_>>().len(), lines.len());
    let open = lines.iter().filter(|line| line.starts_with("messina_connections_open{"));
    assert_eq!(open.count(), 1000);

    for encodings in ["identity", "gzip"] {
        let (head, body) = scrape(&proxy, "HEAD", encodings).await;
        assert!(head.starts_with("http/1.1 200") && body.is_empty(), "{head}");
    }
}

#[tokio::test]
async fn each_process_figure_has_its_standard_name_and_ours() {
    let (proxy, _backend) = one_route("").await;
    let text = proxy.http("GET /metrics").await.1;
    let series = |prefix| text.lines().filter_map(move |line| line.strip_prefix(prefix));
    let standard: Vec<_> = series("process_").collect();
    assert!(standard.iter().any(|line| line.starts_with("resident_memory_bytes ")), "{text}");
    assert_eq!(standard, series("messina_process_").collect::<Vec<_>>());
}
