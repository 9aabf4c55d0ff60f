//! `messina connections`.

use crate::prelude::*;

#[tokio::test]
async fn each_filter_narrows_the_listing_and_they_combine() {
    let (first, second) = (Backend::new().echo(), Backend::new().echo());
    let config = routes(&[("a.test", &[first.address]), ("*.b.test", &[second.address])]);
    let proxy = Messina::start(&config, "").await;
    let mut clients = Vec::new();
    for (source, name) in
        [("127.0.1.1", "a.test"), ("127.0.1.2", "x.b.test"), ("127.0.2.1", "y.b.test")]
    {
        let mut client = connect_from(source, proxy.listen).await;
        client.write_all(&Hello::new(name).bytes()).await.unwrap();
        expect(&mut client, &Hello::new(name).bytes()).await;
        clients.push(client);
    }

    for (flags, expected) in [
        ("--name X.B.Test.", "x.b.test"),
        ("--name *.b.test", "x.b.test y.b.test"),
        ("--name b.test", ""),
        ("--name :29142", "a.test x.b.test y.b.test"),
        ("--name a.test:1", ""),
        ("--client 127.0.2.1", "y.b.test"),
        ("--client 127.0.1.0/24", "a.test x.b.test"),
        (&format!("--client {}", clients[1].local_addr().unwrap()), "x.b.test"),
        ("--client 127.0.1.2:1", ""),
        (&format!("--backend {}", first.address), "a.test"),
        (&format!("--backend {}", second.address.ip()), "x.b.test y.b.test"),
        ("--tenant b --client 127.0.1.0/24", "x.b.test"),
    ] {
        let (ok, said) = proxy.cli(&format!("connections {flags}")).await;
        let names = said.lines().skip(1).map(|row| row.split_whitespace().nth(2).unwrap());
        assert_eq!((ok, &*names.collect::<Vec<_>>().join(" ")), (true, expected), "{flags}");
    }
    for (flags, words) in
        [("--backend node1", "not an address"), ("--name a..b", "not a host name")]
    {
        let (ok, said) = proxy.cli(&format!("connections {flags}")).await;
        assert!(!ok && said.contains(words), "{flags}: {said}");
    }
    // A drain has no such filter, so it must not take one and close everything.
    assert_eq!(proxy.http("POST /drain?name=a.test").await.0, 400);
}

#[tokio::test]
async fn idle_time_grows_until_a_byte_moves_either_way_and_each_side_has_a_round_trip_time() {
    let (proxy, backend) = one_route("").await;
    let (mut client, mut server) = proxy.pair("a.test", &backend).await;
    let figure = async |name: &str| proxy.json("/connections").await[0][name].as_f64().unwrap();
    for is_from_client in [true, false] {
        until("idleness", async || figure("idleSeconds").await > 0.5).await;
        let sent = Instant::now();
        let (from, to) =
            if is_from_client { (&mut client, &mut server) } else { (&mut server, &mut client) };
        from.write_all(b"x").await.unwrap();
        expect(to, b"x").await;
        // The kernel counts in ticks of up to 10 ms.
        assert!(figure("idleSeconds").await <= sent.elapsed().as_secs_f64() + 0.02);
    }
    assert!(figure("clientRttSeconds").await > 0.0 && figure("backendRttSeconds").await > 0.0);

    let listing = proxy.cli("connections").await.1;
    assert!(listing.contains("IDLE  CLIENT RTT  BACKEND RTT"), "{listing}");
    let row: Vec<_> = listing.lines().nth(1).unwrap().split_whitespace().collect();
    assert!(row[6].ends_with("ms") && row[7].ends_with("ms"), "{listing}");
}
