//! Relaying bytes, closes and timeouts once a connection has its backend.

use crate::prelude::*;
use crate::support::traffic::pattern;

#[tokio::test]
async fn every_byte_comes_before_the_fin_though_the_client_was_paused() {
    let (proxy, backend) = one_route("").await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    let sent = fill(&mut server).await;
    drop(server);
    expect(&mut client, &sent).await;
    expect_fin(&mut client).await;
    assert_eq!(proxy.metric("bytes_total tenant=a direction=to_client").await, sent.len() as f64);
}

#[tokio::test]
async fn an_answer_is_delivered_though_the_backend_closed_on_unread_requests() {
    let (proxy, backend) = one_route("").await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    fill(&mut client).await;
    server.write_all(b"overloaded").await.unwrap();
    drop(server);
    expect(&mut client, b"overloaded").await;
    expect_fin(&mut client).await;
    drop(client);
    proxy.expect_ended("backend_error", 1).await;
}

#[tokio::test]
async fn the_end_of_a_response_in_many_small_segments_is_not_stranded() {
    let (proxy, backend) = one_route("").await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    // With the proxy stopped they queue up separately, each to take a slot of the pipe.
    proxy.signal(Signal::STOP);
    for segment in pattern(0, 100_000).chunks(50) {
        server.write_all(segment).await.unwrap();
    }
    proxy.signal(Signal::CONT);
    for piece in pattern(0, 100_000).chunks(1000) {
        expect(&mut client, piece).await;
    }
}

#[tokio::test]
async fn a_byte_marked_urgent_arrives_in_its_place_and_holds_up_nothing() {
    let (proxy, backend) = one_route("").await;
    // The larger size is spliced.
    for length in [10, 40_000] {
        for ends_with_fin in [false, true] {
            let (client, server) = proxy.pair("a.test", &backend).await;
            let reversed = proxy.pair("a.test", &backend).await;
            for (mut writer, mut reader) in [(client, server), (reversed.1, reversed.0)] {
                let bytes = pattern(0, length + 100);
                proxy.signal(Signal::STOP);
                write_with_urgent_byte(&mut writer, bytes, length).await;
                if ends_with_fin {
                    writer.shutdown().await.unwrap();
                }
                proxy.signal(Signal::CONT);
                expect(&mut reader, bytes).await;
            }
        }
    }
}

#[tokio::test]
async fn a_hello_is_routed_and_replayed_whole_though_a_byte_of_it_is_marked_urgent() {
    let (proxy, backend) = one_route("--hello-timeout 1h").await;
    let hello = Hello::new("a.test").bytes();
    for position in [0, 20, hello.len() - 1] {
        proxy.signal(Signal::STOP);
        let mut client = proxy.connect().await;
        write_with_urgent_byte(&mut client, &hello, position).await;
        proxy.signal(Signal::CONT);
        backend.accept_expecting(&hello).await;
    }
}

async fn write_with_urgent_byte(stream: &mut TcpStream, bytes: &[u8], position: usize) {
    stream.write_all(&bytes[..position]).await.unwrap();
    let sent = socket2::SockRef::from(&*stream).send_out_of_band(&bytes[position..=position]);
    assert_eq!(sent.unwrap(), 1);
    stream.write_all(&bytes[position + 1..]).await.unwrap();
}

#[tokio::test]
async fn an_aborted_transfer_leaks_no_byte_into_the_next_connection() {
    let (proxy, backend) = one_route("--workers 1").await;
    for aborted in 1..=3 {
        let (client, mut server) = proxy.pair("a.test", &backend).await;
        fill(&mut server).await;
        reset(client);
        proxy.expect_ended("client_error", aborted).await;

        let (mut client, mut server) = proxy.pair("a.test", &backend).await;
        let bytes = pattern(0, 250_000);
        tokio::join!(expect(&mut client, bytes), server.write_all(bytes)).1.unwrap();
    }
}

#[tokio::test]
async fn a_half_close_passes_either_way_and_the_other_direction_stays_open() {
    let (proxy, backend) = one_route("--half-close-timeout 1h").await;
    let (client, server) = proxy.pair("a.test", &backend).await;
    let (other_client, other_server) = proxy.pair("a.test", &backend).await;
    for (mut first, mut second) in [(client, server), (other_server, other_client)] {
        first.shutdown().await.unwrap();
        expect_fin(&mut second).await;
        second.write_all(b"last words").await.unwrap();
        expect(&mut first, b"last words").await;
    }
}

#[tokio::test]
async fn after_a_half_close_the_wait_for_the_other_side_is_bounded() {
    let (proxy, backend) = one_route("--half-close-timeout 1s").await;
    let (client, server) = proxy.pair("a.test", &backend).await;
    let (other_client, other_server) = proxy.pair("a.test", &backend).await;
    let check = async |mut first: TcpStream, mut second: TcpStream| {
        first.shutdown().await.unwrap();
        expect_fin(&mut second).await;
        expect_fin(&mut first).await;
    };
    tokio::join!(check(client, server), check(other_server, other_client));
    proxy.expect_ended("client_closed", 1).await;
    proxy.expect_ended("backend_closed", 1).await;
}

#[tokio::test]
async fn silence_ends_a_connection_only_if_an_idle_timeout_is_set() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--hello-timeout 1s --half-close-timeout 1s --peer-timeout 1s").await;
    let mut idle = proxy.connect_echo("a.test").await;

    let (strict, backend) = one_route("--idle-timeout 2500ms").await;
    let (mut client, _server) = strict.pair("a.test", &backend).await;
    expect_fin(&mut client).await;
    strict.expect_ended("idle_timeout", 1).await;
    ping(&mut idle).await;
}

#[tokio::test]
async fn after_a_stall_no_timeout_falls_on_a_client_that_spoke_in_time() {
    let (sandbox, _echo) = two_tenants();
    let proxy = sandbox.start("--workers 1 --idle-timeout 5s --hello-timeout 5s").await;
    // These make more events than one call to epoll returns.
    let mut relayed = many(100, async || proxy.connect_echo("a.test").await).await;
    let mut mid_hello = proxy.connect().await;
    proxy.expect_metric("hellos_waiting", 1).await;

    proxy.signal(Signal::STOP);
    for client in &mut relayed {
        client.write_all(b"ping").await.unwrap();
    }
    mid_hello.write_all(&Hello::new("a.test").bytes()).await.unwrap();
    // The proxy stays stopped until both timeouts have passed.
    tokio::time::sleep(Duration::from_secs(5)).await;
    proxy.signal(Signal::CONT);
    for client in &mut relayed {
        expect(client, b"ping").await;
    }
    expect(&mut mid_hello, &Hello::new("a.test").bytes()).await;
}

#[tokio::test]
async fn an_idle_connection_holds_two_descriptors_even_after_a_stream() {
    let (proxy, backend) = one_route("").await;
    let baseline = proxy.descriptors();
    let mut pairs = many(20, async || proxy.pair("a.test", &backend).await).await;
    for (client, server) in &mut pairs {
        let bytes = pattern(0, 250_000);
        tokio::join!(expect(client, bytes), server.write_all(bytes)).1.unwrap();
    }
    until_equal("descriptors", baseline + 40, async || proxy.descriptors()).await;
    drop(pairs);
    until_equal("descriptors", baseline, async || proxy.descriptors()).await;
}

#[tokio::test]
async fn busy_and_stalled_streams_starve_no_one_and_outlast_the_pipes() {
    let streams = Backend::new();
    let quiet = Backend::new().echo();
    let sandbox =
        Sandbox::new(&routes(&[("a.test", &[streams.address]), ("b.test", &[quiet.address])]));
    // This descriptor limit allows only two pipes.
    let proxy = crate::limits::under_ulimit(&sandbox, "-n 256", "--workers 1").serving().await;
    let stalled = many(6, async || {
        let (client, mut server) = proxy.pair("a.test", &streams).await;
        (fill(&mut server).await, client, server)
    })
    .await;
    let (mut sink, mut source) = proxy.pair("a.test", &streams).await;
    let flood = async {
        tokio::join!(
            async { tokio::io::copy(&mut tokio::io::repeat(7), &mut source).await },
            async { tokio::io::copy(&mut sink, &mut tokio::io::sink()).await }
        )
    };
    let mut client = proxy.connect_echo("b.test").await;
    let pings = async {
        let shortages = proxy.metric("pipe_shortages_total").await;
        until("a stream without a pipe", async || {
            ping(&mut client).await;
            proxy.metric("pipe_shortages_total").await > shortages + 1000.0
        })
        .await;
    };
    tokio::select! {
        ended = flood => panic!("{ended:?}"),
        () = pings => {}
    }
    for (sent, mut client, _server) in stalled {
        expect(&mut client, &sent).await;
    }
}

#[tokio::test]
async fn stalled_readers_leave_a_pipe_for_a_stream_that_is_being_read() {
    let streams = Backend::new();
    let sandbox = Sandbox::new(&routes(&[("a.test", &[streams.address])]));
    // This descriptor limit allows four pipes.
    let proxy = crate::limits::under_ulimit(&sandbox, "-n 600", "--workers 1").serving().await;
    let _stalled = many(10, async || {
        let (client, mut server) = proxy.pair("a.test", &streams).await;
        (fill(&mut server).await, client, server)
    })
    .await;
    let (mut sink, mut source) = proxy.pair("a.test", &streams).await;
    let mut stream = async |megabytes: u64| {
        let length = megabytes << 20;
        let (mut bytes, mut nowhere) = (tokio::io::repeat(7).take(length), tokio::io::sink());
        let mut received = (&mut sink).take(length);
        // With the proxy stopped a large read builds up, after which the stream asks for a pipe.
        proxy.signal(Signal::STOP);
        source.write_all(&[7; 40_000]).await.unwrap();
        proxy.signal(Signal::CONT);
        bytes.set_limit(length - 40_000);
        let sending = tokio::io::copy(&mut bytes, &mut source);
        tokio::try_join!(sending, tokio::io::copy(&mut received, &mut nowhere)).unwrap();
        proxy.metric("pipe_shortages_total").await
    };
    let shortages = stream(16).await;
    assert!(shortages > 0.0);
    assert_eq!(stream(16).await, shortages);
}
