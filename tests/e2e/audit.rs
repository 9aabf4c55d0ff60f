//! A connection's id and its record, and whose refusals reach the log.

use std::collections::HashSet;
use std::time::SystemTime;

use crate::handover::FLAGS;
use crate::prelude::*;

const LOGGED: &str = "--log-format json --log-connections";

async fn start_logging(sandbox: &Sandbox, flags: &str) -> Messina {
    let proxy = sandbox.spawn(&format!("{LOGGED} {flags}"));
    proxy.expect_log("\"serving\"").await;
    proxy
}

fn records(proxy: &Messina, message: &str) -> Vec<Value> {
    proxy.logged(message).iter().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn only_record(proxy: &Messina) -> Value {
    proxy.expect_log("connection ended").await;
    let [record] = records(proxy, "connection ended").try_into().unwrap();
    record
}

#[tokio::test]
async fn a_connection_keeps_its_id_through_upgrades_and_a_rollback_and_ends_once() {
    let backend = Backend::new();
    let sandbox = Sandbox::new(&routes(&[("a.test", &[backend.address])]));
    let mut first = start_logging(&sandbox, FLAGS).await;
    let before = SystemTime::now() - Duration::from_millis(1);
    let (mut client, mut server) = sandbox.pair("a.test", &backend).await;
    let wait = async || sandbox.json("/connections").await[0]["longestWaitSeconds"].as_f64();
    until("a wait that is still open", async || wait().await > Some(0.2)).await;
    server.write_all(b"slow").await.unwrap();
    expect(&mut client, b"slow").await;
    let listed = sandbox.json("/connections").await[0].clone();
    let started = humantime::parse_rfc3339(listed["started"].as_str().unwrap()).unwrap();
    assert!(before <= started && started <= SystemTime::now());

    let second = start_logging(&sandbox, &format!("{FLAGS} --linger")).await;
    assert!(first.exited().await);
    let mut third = start_logging(&sandbox, FLAGS).await;
    second.expect_log("waiting for SIGTERM").await;
    assert_eq!(sandbox.json("/connections").await[0]["id"], listed["id"]);
    third.signal(Signal::TERM);
    assert!(third.exited().await);

    server.write_all(b"rows").await.unwrap();
    expect(&mut client, b"rows").await;
    let source = server.peer_addr().unwrap().to_string();
    reset(server);
    drop(client);
    let record = only_record(&second).await;
    assert_eq!([&record["id"], &record["started"]], [&listed["id"], &listed["started"]]);
    assert_eq!(record["source"], source);
    assert_eq!(record["to_backend"], Hello::new("a.test").bytes().len());
    assert_eq!(record["to_client"], 8);
    assert_eq!(record["longest_wait"], listed["longestWaitSeconds"]);
    let [opening] = records(&first, "connection opened").try_into().unwrap();
    for field in ["id", "client", "tenant", "name", "backend", "source"] {
        assert_eq!(opening[field], record[field], "{field}");
    }
    assert!(!second.has_logged("connection opened") && !third.has_logged("connection opened"));
    assert!(!first.has_logged("connection ended") && !third.has_logged("connection ended"));
}

#[tokio::test]
async fn with_the_defaults_a_backends_peer_is_traced_to_its_client_by_an_id_of_its_own() {
    let mut ids = HashSet::new();
    for _replica in 0..2 {
        let (proxy, backend) = one_route("").await;
        let pairs = many(40, async || proxy.pair("a.test", &backend).await).await;
        let listing = proxy.cli("connections").await.1;
        let listed = proxy.json("/connections").await;
        for ((client, server), connection) in pairs.iter().zip(listed.as_array().unwrap()) {
            let source = server.peer_addr().unwrap().to_string();
            assert_eq!(connection["source"], source);
            assert_eq!(connection["client"], client.local_addr().unwrap().to_string());
            let id = connection["id"].as_str().unwrap().to_owned();
            assert!(listing.lines().any(|row| row.contains(&source) && row.contains(&id)));
            ids.insert(id);
        }
    }
    assert_eq!(ids.len(), 80);
}

#[tokio::test]
async fn the_record_of_a_drained_connection_says_which_drain_closed_it() {
    let (sandbox, echo) = two_tenants();
    let proxy = start_logging(&sandbox, "--removal-grace 0s --drain-window 1s").await;
    for (name, cause) in [("a.test", "manual"), ("b.test", "route_removed")] {
        let mut client = proxy.connect_echo(name).await;
        match cause {
            "manual" => assert!(proxy.cli("drain --tenant a --detach").await.0),
            _ => proxy.configure(&routes(&[("a.test", &[echo.address])])),
        }
        expect_closed(&mut client).await;
        drop(client);
        let record = proxy.expect_log(&format!("\"cause\":\"{cause}\",\"started")).await;
        let record: Value = serde_json::from_str(&record).unwrap();
        assert_eq!([&record["outcome"], &record["name"]], ["drained", name]);
    }
}

#[tokio::test]
async fn floods_of_refusals_hide_no_other_tenants_and_stay_bounded() {
    let names: Vec<_> = (0..=100).map(|number| format!("t{number}.test")).collect();
    let backends = [refusing()];
    let all: Vec<_> = names.iter().map(|name| (name.as_str(), &backends[..])).collect();
    let sandbox = Sandbox::new(&routes(&all));
    let proxy = start_logging(&sandbox, "").await;
    let began = Instant::now();
    let (quiet, loud) = names.split_last().unwrap();
    for name in loud.iter().flat_map(|name| [name; 8]).chain([quiet]) {
        expect_closed(&mut proxy.send_hello(name).await).await;
    }

    proxy.expect_log("\"name\":\"t100.test\"").await;
    let refusals = records(&proxy, r#""message":"connection refused""#);
    let tenants: HashSet<_> = refusals.iter().map(|it| it["tenant"].as_str().unwrap()).collect();
    assert_eq!(tenants.len(), names.len());
    let periods = 1 + began.elapsed().as_secs() as usize / 10;
    assert!(refusals.len() <= periods * (names.len() + 200), "{}", refusals.len());
    assert!(refusals.iter().all(|refusal| refusal["id"].is_string()));
}
