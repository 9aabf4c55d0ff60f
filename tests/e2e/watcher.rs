//! What the proxy does while it can't be sure of the cluster. These tests need one kind to fail
//! while the others work, which a real API server can't show. tests/system has the rest.

use futures_util::future::join_all;

use crate::kubernetes::{cluster, expect_table, move_pod, table};
use crate::prelude::*;
use crate::support::fake_api::{FakeApi, Fault};
use crate::support::objects::{Object, ingress, object, routed, service, slice};

const SERVED: [&str; 1] = ["a.test 192.0.2.1:9142"];
const KINDS: [&str; 3] = ["ingresses", "services", "endpointslices"];

async fn start_current(sandbox: &Sandbox, flags: &str) -> Messina {
    let proxy = sandbox.start(flags).await;
    proxy.expect_metric("table_in_doubt", 0).await;
    proxy
}

fn cut_off(api: &FakeApi, kind: &str) {
    api.fail(&format!("list {kind}"), Fault::Status(503));
    api.fail(&format!("watch {kind}"), Fault::Status(503));
}

fn reconnect(api: &FakeApi, kind: &str) {
    api.clear_fault(&format!("watch {kind}"));
    api.clear_fault(&format!("list {kind}"));
}

#[tokio::test]
async fn while_all_is_well_nothing_is_listed_again() {
    let (sandbox, api) = cluster();
    let proxy = start_current(&sandbox, "--api-timeout 6s").await;
    api.expect_more_calls("watch", 6).await;
    assert_eq!(proxy.metric("watch_errors_total").await, 0.0);
    assert_eq!(api.calls("list").len(), KINDS.len());
}

#[tokio::test]
async fn a_watch_that_ends_on_time_with_a_backlog_is_unhealthy_and_lists_again() {
    let (sandbox, api) = cluster();
    api.fail("watch endpointslices", Fault::Backlog);
    let proxy = start_current(&sandbox, "--api-timeout 4s").await;
    // These take 200 s to send, which is longer than the test waits.
    api.apply((0..1000).map(|_| slice("b/db", "db", &[])));
    expect_table(&proxy, &[&move_pod(&api, 2)]).await;
    proxy.expect_log("the watch is overdue").await;
}

#[tokio::test]
async fn a_busy_watch_that_keeps_up_stays_healthy_and_is_not_listed_again() {
    let (sandbox, api) = cluster();
    // With a second page, a full list can be told from a list of one item.
    api.apply((0..300).map(|number| slice(&format!("many/n{number}"), "db", &[])));
    let proxy = start_current(&sandbox, "--api-timeout 5s").await;
    let enough = api.calls("list endpointslices").len() + 2;
    until("two comparisons of versions", async || {
        move_pod(&api, 2);
        api.calls("list endpointslices").len() >= enough
    })
    .await;
    api.expect_more_calls("watch endpointslices", 2).await;
    assert_eq!(proxy.metric("watch_errors_total").await, 0.0);
    assert_eq!(api.calls("continue endpointslices").len(), 1);
}

#[tokio::test]
async fn doubt_ends_soon_after_the_one_failed_watch_recovers() {
    let (sandbox, api) = cluster();
    let proxy = start_current(&sandbox, "--api-timeout 1h").await;
    api.fail_only("watch services", Fault::Status(503));
    proxy.expect_metric("table_in_doubt", 1).await;
    api.delete(ingress("a/db", "", ""));
    api.clear_fault("watch services");
    expect_table(&proxy, &[]).await;
    proxy.expect_metric("table_in_doubt", 0).await;
}

#[tokio::test]
async fn a_brief_denial_keeps_its_own_namespaces_routes_and_no_others() {
    let (sandbox, api) = cluster();
    api.apply(routed("b/db", "b.test", "192.0.2.2"));
    let proxy = start_current(&sandbox, "--namespace a,b --api-timeout 1h").await;
    // The open watch ends early, which is an outage, and then every new one is denied.
    api.fail("watch services in a", Fault::Status(403));
    proxy.expect_log("403").await;
    proxy.expect_metric("table_in_doubt", 0).await;
    api.delete(ingress("a/db", "", ""));
    api.delete(ingress("b/db", "", ""));
    expect_table(&proxy, &SERVED).await;

    api.clear_fault("watch services in a");
    expect_table(&proxy, &[]).await;
}

#[tokio::test]
async fn the_loss_of_most_routes_to_denials_is_reported() {
    let (sandbox, api) = cluster();
    api.apply(routed("b/db", "b.test", "192.0.2.2"));
    let proxy = start_current(&sandbox, "--namespace a,b --api-timeout 3s").await;
    for namespace in ["a", "b"] {
        for verb in ["list", "watch"] {
            api.fail(&format!("{verb} ingresses in {namespace}"), Fault::Status(403));
        }
    }
    expect_table(&proxy, &[]).await;
    proxy.expect_metric("mass_removals_total", 1).await;
    proxy.expect_log("most routes have gone").await;
}

#[tokio::test]
async fn a_move_to_a_new_service_keeps_its_route_in_whatever_order_the_kinds_recover() {
    let recover_in = async |order: [usize; 3]| {
        let (sandbox, api) = cluster();
        let proxy = start_current(&sandbox, "").await;
        KINDS.iter().for_each(|kind| cut_off(&api, kind));
        proxy.expect_metric("watch_healthy", 0).await;
        proxy.expect_metric("table_in_doubt", 1).await;
        let pod = [("192.0.2.1", "ready serving")];
        api.apply([
            service("a/new"),
            slice("a/new", "new", &pod),
            ingress("a/db", "a.test", "new"),
        ]);
        api.delete(service("a/db"));
        api.delete(slice("a/db", "db", &[]));

        for kind in order.map(|index| KINDS[index]) {
            assert_eq!(proxy.metric("table_in_doubt").await, 1.0);
            reconnect(&api, kind);
            proxy.expect_metric(&format!("watch_healthy kind={kind}"), 1).await;
            assert_eq!(table(&proxy).await, SERVED, "{order:?}, after {kind}");
        }
        proxy.expect_metric("table_in_doubt", 0).await;
        assert_eq!(table(&proxy).await, SERVED);
        assert_eq!(proxy.metric("mass_removals_total").await, 0.0);
    };
    join_all([[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]].map(recover_in))
        .await;
}

#[tokio::test]
async fn in_doubt_pods_are_still_followed_and_a_kept_route_gives_up_a_reused_address() {
    let (sandbox, api) = cluster();
    api.apply(routed("b/db", "b.test", "192.0.2.7"));
    let proxy = start_current(&sandbox, "").await;
    cut_off(&api, "services");
    proxy.expect_metric("table_in_doubt", 1).await;

    api.delete(slice("b/db", "db", &[]));
    expect_table(&proxy, &[&move_pod(&api, 2), "b.test 192.0.2.7:9142"]).await;
    assert_eq!(proxy.metric("routes_without_backend tenant=b").await, 0.0);
    move_pod(&api, 7);
    proxy.expect_metric("routes_without_backend tenant=b", 1).await;

    api.delete(ingress("b/db", "", ""));
    api.apply([ingress("c/db", "c.test", "db")]);
    expect_table(&proxy, &["a.test 192.0.2.7:9142", "b.test 192.0.2.7:9142", "c.test -"]).await;
    reconnect(&api, "services");
    expect_table(&proxy, &["a.test 192.0.2.7:9142", "c.test -"]).await;
    assert_eq!(proxy.metric("mass_removals_total").await, 0.0);
}

#[tokio::test]
async fn while_only_lists_work_the_table_follows_them() {
    let (sandbox, api) = cluster();
    let proxy = start_current(&sandbox, "--api-timeout 3s").await;
    api.fail("watch endpointslices", Fault::Silent);
    expect_table(&proxy, &[&move_pod(&api, 2)]).await;
    assert_eq!(proxy.metric("watch_healthy kind=endpointslices").await, 0.0);
}

#[tokio::test]
async fn a_namespace_that_allows_lists_but_no_watch_holds_up_no_removal_in_another() {
    let (sandbox, api) = cluster();
    api.apply(routed("b/db", "b.test", "192.0.2.2"));
    let proxy = start_current(&sandbox, "--namespace a,b --api-timeout 6s").await;
    api.fail("watch ingresses in b", Fault::Status(403));
    api.delete(ingress("a/db", "", ""));
    expect_table(&proxy, &[]).await;
    proxy.expect_metric("table_in_doubt", 0).await;

    api.clear_fault("watch ingresses in b");
    expect_table(&proxy, &["b.test 192.0.2.2:9142"]).await;
}

#[tokio::test]
async fn pages_grow_again_after_lists_that_timed_out() {
    let (sandbox, api) = cluster();
    api.apply((0..1000).map(|number| service(&format!("many/n{number}"))));
    api.fail("list services", Fault::Stall);
    let proxy = sandbox.spawn("--api-timeout 2s");
    api.expect_more_calls("list services", 5).await;
    api.clear_fault("list services");
    let _proxy = proxy.serving().await;
    // Pages that stayed at 15 objects would take 66 calls.
    assert!(api.calls("continue services").len() < 33);
}

#[tokio::test]
async fn a_list_gets_past_oversized_objects_that_follow_small_ones() {
    let (sandbox, api) = cluster();
    let padding = "x".repeat(200_000);
    api.apply((0..249).map(|number| service(&format!("a/n{number}"))));
    api.apply((0..200).map(|n| service(&format!("big/n{n}")).annotated("padding", &padding)));
    let proxy = sandbox.start("").await;
    assert_eq!(table(&proxy).await, SERVED);
    assert_eq!((proxy.logged("over 32 MiB").len(), api.calls("list services").len()), (1, 1));
}

fn node(name: &str, spec: Value) -> Object {
    object("v1", "Node", &format!("/{name}")).with("/spec", spec)
}

/// The proxy is on the Node `here`, and a replica on `there` could take its clients.
async fn on_a_node(spec: Value) -> (Messina, FakeApi) {
    let sandbox = Sandbox::new("routes: []");
    let api = FakeApi::start(&sandbox);
    let replica = slice("ingress/messina-x", "messina", &[("192.0.2.2", "ready serving")])
        .with("/endpoints/0/nodeName", json!("there"));
    let with_odd_status = |node: Object| node.with("/status", json!({"capacity": "?"}));
    api.apply([node("here", spec), node("there", json!({}))].map(with_odd_status));
    api.apply([replica]);
    let proxy = sandbox.start("--node-name here --drain-delay 1h").await;
    proxy.expect_metric("watch_healthy kind=nodes", 1).await;
    (proxy, api)
}

/// Returns once the proxy has listed its Node again, and acted on what it found.
async fn expire_node_watch(proxy: &Messina, api: &FakeApi, meanwhile: impl FnOnce()) {
    api.fail("list nodes", Fault::Stall);
    api.fail("watch nodes", Fault::GoneInStream);
    proxy.expect_metric("watch_healthy kind=nodes", 0).await;
    api.clear_fault("list nodes");
    api.expect_more_calls("watch nodes", 1).await;
    meanwhile();
    api.expect_more_calls("watch nodes", 1).await;
    api.clear_fault("watch nodes");
    proxy.expect_metric("watch_healthy kind=nodes", 1).await;
}

#[tokio::test]
async fn a_node_that_is_going_stays_going_until_it_is_seen_restored() {
    let (proxy, api) = on_a_node(json!({"unschedulable": true})).await;
    proxy.expect_metric("drain_state cause=node phase=waiting", 1).await;

    expire_node_watch(&proxy, &api, || api.apply([node("here", json!({"taints": 7}))])).await;
    proxy.expect_log("can't decode an object").await;
    expire_node_watch(&proxy, &api, || api.delete(node("here", json!({})))).await;
    assert!(!proxy.is_ready().await && proxy.logged("drain cancelled").is_empty());

    api.apply([node("here", json!({}))]);
    until("readiness", async || proxy.is_ready().await).await;
}

#[tokio::test]
async fn an_undecodable_node_starts_no_drain_and_a_deletion_missed_by_the_watch_does() {
    let (proxy, api) = on_a_node(json!({})).await;
    api.apply([node("here", json!({"unschedulable": "?"}))]);
    proxy.expect_log("can't decode an object").await;
    expire_node_watch(&proxy, &api, || ()).await;
    assert!(proxy.is_ready().await && proxy.logged("drain begins").is_empty());

    expire_node_watch(&proxy, &api, || api.delete(node("here", json!({})))).await;
    proxy.expect_log("the Node is deleted").await;
}
