//! From Gateways and their routes to a table.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::Value;

use super::*;
use crate::kube_client::watch::Health;
use crate::routing::{Draw, Precedence};
use crate::testing::objects::object;
use crate::testing::seeded;

const CONFIG: &str = "gatewayApi: true\n";
const API: &str = "gateway.networking.k8s.io/v1";
const TARGET: u16 = 28000;

fn class() -> Object {
    object(API, "GatewayClass", "/messina")
        .with("/spec", json!({"controllerName": "messina/gateway-controller"}))
}

fn tls(name: &str, hostname: Option<&str>) -> Value {
    json!({
        "name": name, "port": 443, "protocol": "TLS", "hostname": hostname,
        "tls": {"mode": "Passthrough"}, "allowedRoutes": {"namespaces": {"from": "All"}},
    })
}

/// Its name is its UID too.
fn gateway(name: &str, listeners: &[Value]) -> Object {
    object(API, "Gateway", &format!("infra/{name}"))
        .with("/metadata/uid", json!(name))
        .with("/spec", json!({"gatewayClassName": "messina", "listeners": listeners}))
}

fn service_for(uid: &str, port: &str, target: u16) -> Object {
    let ports = json!([{"name": port, "port": 443, "targetPort": target}]);
    object("v1", "Service", &format!("messina/for-{uid}"))
        .labelled(UID_LABEL, uid)
        .with("/spec", json!({"clusterIP": "198.51.100.1", "ports": ports}))
}

/// The Gateway `main`, with its class and its Service.
fn main_gateway(listeners: &[Value]) -> Vec<Object> {
    vec![class(), gateway("main", listeners), service_for("main", "tls-443", TARGET)]
}

/// A TLSRoute on `main`, its Service and one pod, all under one name.
fn tls_route(id: &str, hostname: &str, pod: u8) -> [Object; 3] {
    let name = id.split_once('/').unwrap().1;
    let spec = json!({
        "parentRefs": [{"namespace": "infra", "name": "main"}],
        "hostnames": [hostname],
        "rules": [{"backendRefs": [{"name": name, "port": 9142}]}],
    });
    let pod = format!("192.0.2.{pod}");
    [object(API, "TLSRoute", id).with("/spec", spec), service(id), slice(id, name, &[(&pod, UP)])]
}

fn changed([route, service, slice]: [Object; 3], pointer: &str, value: Value) -> [Object; 3] {
    [route.with(pointer, value), service, slice]
}

fn build(config: &str, first: Vec<Object>, routes: impl IntoIterator<Item = [Object; 3]>) -> Table {
    table(&format!("{CONFIG}{config}"), first.into_iter().chain(routes.into_iter().flatten()))
}

/// The object whose route a name gets on a port, or `-`.
fn winner(table: &Table, name: &str, port: u16) -> String {
    let object = table.find(Some(name), port).and_then(|route| route.spec.source.object());
    object.map_or("-".into(), |it| format!("{}/{}", it.namespace, it.name))
}

fn faults(table: &Table) -> Vec<String> {
    table.rejections().map(|it| format!("{}: {}", it.source, it.kind)).collect()
}

#[test]
fn a_gateway_sees_only_its_own_routes_and_nothing_else_sees_them() {
    let mut first = main_gateway(&[tls("any", None)]);
    first.extend([
        gateway("other", &[tls("any", None)]),
        service_for("other", "tls-443", TARGET + 1),
    ]);
    let routes = [tls_route("a/route", "db.test", 1), routed("b/ingress", "db.test", "192.0.2.2")];
    let table = build("", first, routes);
    let ports = [TARGET, TARGET + 1, TARGET + 2, 9142];
    assert_eq!(
        ports.map(|port| winner(&table, "db.test", port)),
        ["a/route", "-", "-", "b/ingress"]
    );
    assert_eq!(faults(&table), [""; 0]);
}

#[test]
fn a_wildcard_spans_several_labels_here_and_one_in_an_ingress() {
    let routes = [
        tls_route("a/wide", "*.test", 1),
        tls_route("a/narrow", "*.x.test", 2),
        tls_route("a/exact", "a.b.x.test", 3),
        routed("a/ingress", "*.x.test", "192.0.2.4"),
    ];
    let table = build("", main_gateway(&[tls("any", None)]), routes);
    let names = ["a.b.x.test", "c.b.x.test", "x.test", "a.b.y.test", "test"];
    assert_eq!(
        names.map(|it| winner(&table, it, TARGET)),
        ["a/exact", "a/narrow", "a/wide", "a/wide", "-"]
    );
    assert_eq!(["b.x.test", "c.b.x.test"].map(|it| winner(&table, it, 9142)), ["a/ingress", "-"]);
}

#[test]
fn a_name_goes_to_the_most_specific_listener_even_if_that_has_no_route_for_it() {
    let listeners = [
        tls("wide", Some("*.test")),
        tls("narrow", Some("*.x.test")),
        tls("exact", Some("y.test")),
    ];
    let on_wide = |id, hostname| {
        changed(tls_route(id, hostname, 1), "/spec/parentRefs/0/sectionName", json!("wide"))
    };
    let table = build(
        "",
        main_gateway(&listeners),
        [on_wide("a/all", "*.test"), on_wide("a/stray", "a.x.test")],
    );
    let names = ["x.test", "b.y.test", "y.test", "a.x.test", "b.x.test", "x.other"];
    assert_eq!(names.map(|it| winner(&table, it, TARGET)), ["a/all", "a/all", "-", "-", "-", "-"]);
    assert_eq!(
        faults(&table),
        [
            "TLSRoute a/stray: Gateway infra/main: a.x.test belongs to a more specific listener on port 443"
        ]
    );
}

#[test]
fn the_more_specific_hostname_wins_and_then_the_older_route_and_then_the_first_by_name() {
    let aged = |id, hostname, year: u16| {
        let created = json!(format!("{year}-01-01T00:00:00Z"));
        changed(tls_route(id, hostname, 1), "/metadata/creationTimestamp", created)
    };
    for (first, second, expected, rule) in [
        (aged("a/r", "*.test", 2020), aged("b/r", "*.x.test", 2021), "b/r", Precedence::Specific),
        (aged("a/r", "*.test", 2021), aged("b/r", "*.test", 2020), "b/r", Precedence::Older),
        (aged("b/r", "*.test", 2020), aged("a/r", "*.test", 2020), "a/r", Precedence::Sorted),
    ] {
        let table = build("", main_gateway(&[tls("exact", Some("db.x.test"))]), [first, second]);
        assert_eq!(winner(&table, "db.x.test", TARGET), expected);
        assert_eq!(winner(&table, "other.x.test", TARGET), "-");
        assert_eq!(Vec::from_iter(table.rejections().map(|it| it.precedence)), [Some(rule)]);
    }
}

#[test]
fn only_a_service_with_the_gateways_uid_and_a_target_in_the_range_opens_a_port() {
    for (config, service, expected) in [
        ("", service_for("main", "tls-443", TARGET), 1),
        ("", service_for("an-earlier-main", "tls-443", TARGET), 0),
        ("", service_for("main", "tcp-443", TARGET), 0),
        ("", service_for("main", "tls-443", 9143), 0),
        ("gatewayNamespace: [another]", service_for("main", "tls-443", TARGET), 0),
        ("gatewayController: another/one", service_for("main", "tls-443", TARGET), 0),
    ] {
        let first = vec![class(), gateway("main", &[tls("any", None)]), service];
        let table = build(config, first, [tls_route("a/db", "db.test", 1)]);
        assert_eq!([table.gateway_ports.allotted.len(), table.routes().count()], [expected; 2]);
    }
}

#[test]
fn a_pin_keeps_its_names_from_a_route_and_from_a_wildcard_far_above_them() {
    let routes = [tls_route("a/wide", "*.test", 1), tls_route("a/exact", "db.b.test", 2)];
    let config = "pinDomain: [b.test=b]\npinPort: [28000=b]";
    let table = build(config, main_gateway(&[tls("any", None)]), routes);
    let names = ["db.a.test", "b.test", "db.b.test", "x.y.b.test"];
    assert_eq!(names.map(|it| winner(&table, it, TARGET)), ["a/wide", "-", "-", "-"]);
}

#[test]
fn a_client_must_pass_the_lists_of_the_gateway_the_route_and_the_service() {
    let deny = |object: Object, last: u8| {
        object.annotated("messina/deny-sources", &format!("203.0.113.{last}"))
    };
    let first = vec![
        class(),
        deny(gateway("main", &[tls("any", None)]), 1),
        service_for("main", "tls-443", TARGET),
    ];
    let [route, service, slice] = tls_route("a/db", "db.test", 1);
    let table = build("", first, [[deny(route, 2), deny(service, 3), slice]]);
    let spec = &table.find(Some("db.test"), TARGET).unwrap().spec;
    assert_eq!(
        [1, 2, 3, 4].map(|last| table.admits(spec, [203, 0, 113, last].into())),
        [false, false, false, true]
    );
}

#[test]
fn no_backend_leads_back_to_a_gateway() {
    let [route, service, _] = tls_route("a/db", "db.test", 1);
    let looping = slice("a/db", "db", &[("198.51.100.1", UP)])
        .with("/ports", json!([{"name": "cql-ssl", "port": 443}]));
    let table = build("", main_gateway(&[tls("any", None)]), [[route, service, looping]]);
    assert_eq!(
        faults(&table),
        ["TLSRoute a/db: 198.51.100.1:443 is one of the proxy's own Services"]
    );
    assert!(!table.find(Some("db.test"), TARGET).unwrap().has_backend());
}

#[test]
fn a_service_with_no_weight_keeps_its_connections_and_an_invalid_one_keeps_its_share() {
    let references = json!([
        {"name": "db", "port": 9142, "weight": 3},
        {"name": "old", "port": 9142, "weight": 0},
        {"name": "missing", "port": 9142},
    ]);
    let route = changed(tls_route("a/db", "db.test", 1), "/spec/rules/0/backendRefs", references);
    let table =
        build("", main_gateway(&[tls("any", None)]), [route, tls_route("a/old", "old.test", 2)]);
    let route = table.find(Some("db.test"), TARGET).unwrap();
    assert!(route.backend_at("192.0.2.2:9142".parse().unwrap()).is_some());

    fastrand::seed(1);
    let mut counts = BTreeMap::<_, usize>::new();
    for _ in 0..4000 {
        let offered = route.backends_for(Draw::random()).offered();
        *counts.entry(String::from_iter(offered.map(|it| it.address.to_string()))).or_default() +=
            1;
    }
    assert!(
        counts.keys().eq(["", "192.0.2.1:9142"]) && (900..1100).contains(&counts[""]),
        "{counts:?}"
    );
}

fn grant(name: Option<&str>) -> Object {
    let from =
        json!([{"group": "gateway.networking.k8s.io", "kind": "TLSRoute", "namespace": "a"}]);
    let spec = json!({"from": from, "to": [{"group": "", "kind": "Service", "name": name}]});
    object(API, "ReferenceGrant", "b/grant").with("/spec", spec)
}

#[test]
fn a_grant_opens_one_service_and_not_its_pods_other_ports() {
    let [route, ..] = changed(
        tls_route("a/db", "db.test", 1),
        "/spec/rules/0/backendRefs/0/namespace",
        json!("b"),
    );
    let [_, service, slice] = tls_route("b/db", "", 2);
    let objects = [route.annotated("messina/backend-port", "22"), service, slice];
    for (name, expected) in
        [(None, "192.0.2.2:9142"), (Some("db"), "192.0.2.2:9142"), (Some("another"), "")]
    {
        let first = [main_gateway(&[tls("any", None)]), vec![grant(name)]].concat();
        let table = build("", first, [objects.clone()]);
        let endpoints = &table.find(Some("db.test"), TARGET).unwrap().spec.endpoints;
        assert_eq!(String::from_iter(endpoints.iter().map(|it| it.address.to_string())), expected);
    }
}

fn is_held(table: &Table, name: &str, pod: u8) -> bool {
    let mistakes = table.mistakes.of("a");
    mistakes.is_some_and(|it| it.hold_for(Some(name), TARGET, [192, 0, 2, pod].into()).is_some())
}

#[test]
fn a_misspelt_backend_holds_only_what_the_route_still_asks_of_a_listener_that_allows_it() {
    let misspelt =
        || changed(tls_route("a/db", "*.test", 1), "/spec/rules/0/backendRefs/0/name", json!("bd"));
    let table = build("", main_gateway(&[tls("any", None)]), [misspelt()]);
    assert!(is_held(&table, "db.test", 1));
    assert!(!is_held(&table, "db.other", 1) && !is_held(&table, "db.test", 2));

    let (mut closed, mut elsewhere) = (tls("any", None), tls("elsewhere", None));
    closed["allowedRoutes"] = json!({});
    elsewhere["port"] = json!(444);
    for listeners in [[closed, elsewhere.clone()], [tls("narrowed", Some("x.test")), elsewhere]] {
        assert!(!is_held(&build("", main_gateway(&listeners), [misspelt()]), "db.test", 1));
    }
}

#[test]
fn a_misspelt_backend_in_another_namespace_holds_only_the_pods_that_are_still_granted() {
    let reference = json!([{"namespace": "b", "name": "bd", "port": 9142}]);
    let route = changed(tls_route("a/db", "db.test", 1), "/spec/rules/0/backendRefs", reference);
    for (granted, expected) in [(None, true), (Some("db"), true), (Some("another"), false)] {
        let first = [main_gateway(&[tls("any", None)]), vec![grant(granted)]].concat();
        let table = build("", first, [route.clone(), tls_route("b/db", "b.test", 2)]);
        assert_eq!(is_held(&table, "db.test", 2), expected, "{granted:?}");
    }
}

#[test]
fn a_mistake_in_a_gateway_or_a_new_listener_holds_the_routes_connections() {
    let on_wide =
        changed(tls_route("a/db", "db.test", 1), "/spec/parentRefs/0/sectionName", json!("wide"));
    let wide = || tls("wide", None);
    let tcp = json!({"name": "tcp", "port": 443, "protocol": "TCP"});
    for (config, gateway, expected) in [
        (
            "",
            gateway("main", &[wide()]).with("/spec/addresses", json!([{"value": "198.51.100.2"}])),
            true,
        ),
        ("", gateway("main", &[wide(), tcp]), true),
        ("", gateway("main", &[wide(), tls("new", Some("db.test"))]), true),
        ("gatewayNamespace: [another]", gateway("main", &[wide()]), false),
    ] {
        let table = build(
            config,
            vec![class(), gateway, service_for("main", "tls-443", TARGET)],
            [on_wide.clone()],
        );
        assert_eq!(winner(&table, "db.test", TARGET), "-");
        assert_eq!(is_held(&table, "db.test", 1), expected);
    }
}

#[test]
fn a_refused_listener_keeps_its_names_from_the_others() {
    let mut refused = tls("exact", Some("db.test"));
    refused["tls"]["mode"] = json!("Terminate");
    let table =
        build("", main_gateway(&[refused, tls("any", None)]), [tls_route("a/db", "*.test", 1)]);
    assert_eq!(["db.test", "x.test"].map(|it| winner(&table, it, TARGET)), ["-", "a/db"]);
}

#[test]
fn a_gateway_that_has_its_service_outlives_its_class() {
    let without_class = main_gateway(&[tls("any", None)]).split_off(1);
    let table = build("", without_class, [tls_route("a/db", "db.test", 1)]);
    assert_eq!(winner(&table, "db.test", TARGET), "a/db");
}

#[test]
fn a_route_that_is_kept_through_a_doubt_does_not_follow_its_port_to_another_gateway() {
    let mut replica = Replica::new(CONFIG);
    let route = tls_route("a/db", "db.test", 1);
    main_gateway(&[tls("any", None)]).iter().chain(&route).for_each(|it| replica.put(it, true));
    replica.build();
    replica.put(&route[0], false);
    replica.build();
    assert_eq!(winner(&replica.table, "db.test", TARGET), "a/db");

    replica.put(&service_for("main", "tls-443", TARGET), false);
    replica.put(&service_for("other", "tls-443", TARGET), true);
    replica.put(&gateway("other", &[tls("any", None)]), true);
    replica.build();
    assert_eq!(winner(&replica.table, "db.test", TARGET), "-");
}

/// Several are versions of one object.
fn variants() -> Vec<Object> {
    let mut selecting = tls("any", None);
    selecting["allowedRoutes"]["namespaces"] =
        json!({"from": "Selector", "selector": {"matchLabels": {"in": "yes"}}});
    let namespace = |label| object("v1", "Namespace", "/a").labelled("in", label);
    let [elsewhere, ..] = changed(
        tls_route("a/db", "*.test", 1),
        "/spec/rules/0/backendRefs/0/namespace",
        json!("b"),
    );
    let mut all = main_gateway(&[tls("any", None)]);
    all.extend([gateway("main", &[selecting]), gateway("main", &[tls("exact", Some("db.test"))])]);
    all.extend([
        service_for("main", "tls-443", TARGET + 1),
        namespace("yes"),
        namespace("no"),
        grant(None),
        elsewhere,
    ]);
    all.extend(
        [
            tls_route("a/db", "db.test", 1),
            tls_route("b/db", "db.test", 2),
            tls_route("b/db", "*.test", 3),
        ]
        .concat(),
    );
    all
}

fn current_replica() -> Replica {
    let mut replica = Replica::new(CONFIG);
    for kind in ObjectKind::CORE {
        replica.store.apply(kind, &None, Change::Health(Health::Current { as_of: Instant::now() }));
    }
    replica.build();
    replica
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn every_table_equals_that_of_a_new_replica(
        events in prop::collection::vec((select(Vec::from_iter(0..variants().len())), prop::bool::weighted(0.85)), 1..16),
    ) {
        let variants = variants();
        let start = (0..variants.len()).rev().map(|index| (index, true));
        let (mut stepwise, mut existing) = (current_replica(), BTreeMap::new());
        for (step, (index, exists)) in start.chain(events).enumerate() {
            let object @ Object(json) = &variants[index];
            let id = format!("{} {} {}", json["kind"], json["metadata"]["namespace"], json["metadata"]["name"]);
            existing.insert(id, exists.then_some(object));
            stepwise.put(object, exists);
            stepwise.build();
            if step < variants.len() {
                continue;
            }
            let mut new = current_replica();
            existing.values().flatten().for_each(|object| new.put(object, true));
            new.build();
            let contents = |table: &Table| {
                let specs: Vec<_> = table.routes().map(|route| route.spec.clone()).collect();
                let winners = [TARGET, TARGET + 1].map(|port| ["db.test", "x.test"].map(|it| winner(table, it, port)));
                (specs, faults(table), winners, table.gateway_ports.clone())
            };
            prop_assert_eq!(contents(&stepwise.table), contents(&new.table));
        }
    }
}

#[test]
fn a_route_on_a_shared_gateway_rebuilds_only_its_own_tenant() {
    let mut replica = current_replica();
    let objects =
        [main_gateway(&[tls("any", None)]), tls_route("a/db", "a.test", 1).into()].concat();
    for added in [objects, tls_route("b/db", "b.test", 2).into()] {
        added.iter().for_each(|object| replica.put(object, true));
        replica.build();
    }
    assert_eq!(replica.table.rebuilt_tenants.join(" "), "b");
}
