//! From objects to a table, with no API server.

mod access;
mod gateways;
mod incremental;
mod ingress_status;
mod mistakes;
mod own_addresses;
mod precedence;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::clusters::Clusters;
use super::decode::Decoder;
use super::freshness::Freshness;
use super::gateway::UID_LABEL;
use super::model::{Readiness, SliceEndpoint};
use super::retain::AddressOwners;
use super::store::Store;
use crate::config::{Config, StartupConfig};
use crate::discovery::address_policy::AddressPolicy;
use crate::discovery::builder::{Builder, Sources};
use crate::discovery::clusters::Followers;
use crate::discovery::configured::Configured;
use crate::kube_client::watch::{Change, Key};
use crate::routing::{ObjectKind, Role, RouteSpec, SharedState, Table};
use crate::testing::objects::{Object, ingress, routed, service, slice};

const ID: &str = "11111111-2222-4333-8444-555555555555";
const UP: &str = "ready serving";
const SERVICE: &str = "/spec/rules/0/http/paths/0/backend/service/name";
const PORT: &str = "/spec/rules/0/http/paths/0/backend/service/port";

fn table(config: &str, objects: impl IntoIterator<Item = Object>) -> Table {
    translate(config, objects).1
}

fn translate(config: &str, objects: impl IntoIterator<Item = Object>) -> (Store, Table) {
    let mut replica = Replica::new(config);
    objects.into_iter().for_each(|object| replica.put(&object, true));
    replica.build();
    (replica.store, replica.table)
}

/// Discovery without its tasks.
struct Replica {
    startup: StartupConfig,
    configured: Configured,
    store: Store,
    builder: Builder,
    shared_state: SharedState,
    table: Table,
}

impl Replica {
    fn new(config: &str) -> Self {
        let (startup, configured) = configure(config);
        let freshness = Freshness::new(
            ObjectKind::CORE.map(|kind| (kind, None)),
            Duration::MAX,
            Instant::now(),
        );
        let settings = startup.kubernetes.as_ref().unwrap();
        let store = Store::new(freshness, Clusters::default(), settings);
        let mut builder =
            Builder::new(Followers::new(&startup, false, Arc::default()), Arc::default());
        builder.mark_all_changed(&configured);
        let (shared_state, table) = Default::default();
        Self { startup, configured, store, builder, shared_state, table }
    }

    fn put(&mut self, Object(object): &Object, exists: bool) {
        let mut kinds = ObjectKind::CORE.into_iter().chain(ObjectKind::OF_GATEWAYS);
        let kind = match &object["metadata"]["labels"][UID_LABEL] {
            serde_json::Value::Null => kinds.find(|kind| object["kind"] == kind.name()).unwrap(),
            _ => ObjectKind::GatewayService,
        };
        let key: Key = serde_json::from_value(object["metadata"].clone()).unwrap();
        let decoded = Decoder::new(kind, self.startup.kubernetes.clone().unwrap())
            .decode(&key, &object.to_string());
        self.store.apply(kind, &None, Change::Updated(key, decoded.filter(|_| exists)));
    }

    fn build(&mut self) {
        self.builder.mark_changed(self.store.translate(&self.configured.policy).namespaces);
        let sources = Sources { configured: &self.configured, store: Some(&self.store) };
        self.builder.refresh(sources);
        self.table = self.builder.build(sources, &self.table, &self.shared_state);
    }
}

fn configure(config: &str) -> (StartupConfig, Configured) {
    let Config { startup, reloadable } =
        Config::parse(format!("kubernetes: true\n{config}").as_bytes()).unwrap();
    let policy = AddressPolicy::new(&startup, &reloadable, [].into());
    (startup, Configured::new(Arc::new(reloadable), policy, |route| route.spec.clone()))
}

/// One line for each route and then for each rejection, sorted.
fn outcome(config: &str, objects: impl IntoIterator<Item = Object>) -> Vec<String> {
    let table = table(config, objects);
    let routes = table.routes().map(|route| {
        let backends = route.backends().map(|(role, backend)| match role {
            Role::Preferred => format!(" {}", backend.address),
            other => format!(" {other:?}({})", backend.address),
        });
        let header = if route.spec.proxy_protocol { " +PROXY" } else { "" };
        format!("{} {}:{}{header}", route.spec.key, route.spec.tenant, backends.collect::<String>())
    });
    let rejections = table
        .rejections()
        .map(|rejection| format!("~ {}: {}", rejection.source, rejection.kind.label()));
    let mut lines: Vec<_> = routes.chain(rejections).collect();
    lines.sort();
    lines
}

/// A tenant's one route, with its Ingress edited.
fn with_ingress(config: &str, edit: impl FnOnce(Object) -> Object) -> Vec<String> {
    let [ingress, service, slice] = routed("a/db", "db.test", "192.0.2.1");
    outcome(config, [edit(ingress), service, slice])
}

fn newer(objects: [Object; 3]) -> [Object; 3] {
    objects.map(later)
}

fn later(object: Object) -> Object {
    object.with("/metadata/creationTimestamp", json!("2026-06-01T00:00:00Z"))
}

fn marked(ingress: Object) -> Object {
    ingress.annotated("haproxy.org/ssl-passthrough", "true")
}

const SERVED: [&str; 1] = ["db.test a: 192.0.2.1:9142"];

#[test]
fn an_ingress_is_ours_by_class_name_or_legacy_annotation() {
    let classless = |object: Object| object.with("/spec/ingressClassName", json!(""));
    let haproxy = |object: Object| object.with("/spec/ingressClassName", json!("haproxy"));
    assert_eq!(with_ingress("", |object| object), SERVED);
    assert_eq!(
        with_ingress("", |object| classless(object)
            .annotated("kubernetes.io/ingress.class", "messina")),
        SERVED
    );
    assert_eq!(
        with_ingress("ingressClass: haproxy", |object| haproxy(object)
            .annotated("haproxy.org/ssl-passthrough", "true")),
        SERVED
    );
    assert!(with_ingress("", classless).is_empty() && with_ingress("", haproxy).is_empty());
}

#[test]
fn a_service_port_by_name_or_number_leads_to_the_pods_port() {
    let [ingress, service, slice] = routed("a/db", "db.test", "192.0.2.1");
    let objects = [
        ingress.with(PORT, json!({"number": 9042})),
        service,
        slice.with("/ports/2/port", json!(1234)),
    ];
    assert_eq!(outcome("", objects), ["db.test a: 192.0.2.1:1234"]);
    assert_eq!(
        with_ingress("", |object| object.with(PORT, json!({"name": "x"}))),
        ["db.test a:", "~ Ingress a/db: no_service"]
    );
}

#[test]
fn what_cannot_be_passed_through_is_skipped_with_a_reason() {
    let refused = |reason| [format!("~ Ingress a/db: {reason}")];
    assert_eq!(
        with_ingress("", |object| object.annotated("haproxy.org/ssl-passthrough", "false")),
        refused("not_passthrough")
    );
    assert_eq!(
        with_ingress("", |object| object.annotated("route.openshift.io/termination", "edge")),
        refused("not_passthrough")
    );
    assert_eq!(
        with_ingress("", |object| object.with("/spec/rules/0/host", json!(null))),
        refused("unsupported")
    );
    assert_eq!(
        with_ingress("", |object| object.with("/spec/rules/0/host", json!("a..b"))),
        refused("invalid")
    );
    assert_eq!(
        with_ingress("", |object| object.with("/spec/rules", json!(7))),
        refused("undecodable")
    );
}

#[test]
fn external_names_fqdn_slices_and_loopback_are_refused() {
    let [ingress, service, healthy] = routed("a/db", "db.test", "192.0.2.1");
    let external = service.clone().with("/spec/type", json!("ExternalName"));
    assert_eq!(
        outcome("", [ingress.clone(), external, healthy.clone()]),
        ["db.test a:", "~ Ingress a/db: unsupported"]
    );

    let fqdn =
        |name, of| slice(name, of, &[("db.internal", UP)]).with("/addressType", json!("FQDN"));
    let loopback = slice("a/lo", "db", &[("127.0.0.1", UP)]);
    assert_eq!(
        outcome(
            "",
            [ingress, service, healthy, fqdn("a/f", "db"), fqdn("a/g", "unrouted"), loopback]
        ),
        [SERVED[0], "~ EndpointSlice a/f: unsupported", "~ Ingress a/db: forbidden_address"]
    );
}

#[test]
fn the_operators_services_give_the_same_names_once_a_template_is_set() {
    let typed =
        |id, kind| service(id).labelled("scylla-operator.scylladb.com/scylla-service-type", kind);
    let objects = [
        typed("a/shop-client", "identity"),
        typed("a/shop-0", "member").annotated("internal.scylla-operator.scylladb.com/host-id", ID),
        typed("a/shop-1", "member"),
        slice("a/s", "shop-0", &[("192.0.2.1", "ready")]),
    ];
    assert!(outcome("", objects.clone()).is_empty());

    let template = "domainTemplate: '{cluster}.{namespace}.test'";
    let expected = [format!("{ID}.cql.shop.a.test a: 192.0.2.1:9142"), "cql.shop.a.test a:".into()];
    assert_eq!(outcome(template, objects.clone()), expected);
    let twin = ingress("a/shop-client-cql", "cql.shop.a.test", "shop-client");
    assert_eq!(outcome(template, objects.into_iter().chain([twin])), expected);
}

#[test]
fn an_annotated_service_needs_no_ingress() {
    let [_, service, slice] = routed("a/db", "", "192.0.2.1");
    let service =
        service.annotated("messina/hosts", "One.test, *.two.test").annotated("messina/port", "cql");
    assert_eq!(
        outcome("", [service, slice]),
        ["*.two.test a: 192.0.2.1:9042", "one.test a: 192.0.2.1:9042"]
    );
}

#[test]
fn new_connections_go_to_the_best_group_of_endpoints_and_the_rest_are_withheld() {
    let pods = [
        ("192.0.2.1", UP),
        ("192.0.2.2", "ready"),
        ("192.0.2.3", "ready serving terminating"),
        ("192.0.2.4", "ready terminating"),
        ("192.0.2.5", ""),
    ];
    for first in 0..pods.len() {
        let objects = [
            ingress("a/db", "db.test", "db"),
            service("a/db"),
            slice("a/db", "db", &pods[first..]),
        ];
        let backends = pods.iter().enumerate().skip(first).map(|(index, (ip, _))| {
            let is_chosen = index == first && index < 3;
            if is_chosen { format!(" {ip}:9142") } else { format!(" Withheld({ip}:9142)") }
        });
        assert_eq!(outcome("", objects), [format!("db.test a:{}", backends.collect::<String>())]);
    }
}

#[test]
fn slices_are_joined_without_repeats_and_a_pods_second_family_is_its_fallback() {
    let objects = |family| {
        [
            ingress("a/db", "db.test", "db"),
            service("a/db").with("/spec/ipFamilies", json!([family])),
            slice("a/one", "db", &[("192.0.2.1", UP)]),
            slice("a/again", "db", &[("192.0.2.1", "")]),
            slice("a/six", "db", &[("2001:db8::1", UP)]),
        ]
    };
    assert_eq!(
        outcome("", objects("IPv4")),
        ["db.test a: 192.0.2.1:9142 Fallback([2001:db8::1]:9142)"]
    );
    assert_eq!(
        outcome("", objects("IPv6")),
        ["db.test a: Fallback(192.0.2.1:9142) [2001:db8::1]:9142"]
    );
}

#[test]
fn the_oldest_claim_wins_in_any_order_on_every_listener_and_a_static_route_beats_it() {
    let [young, service, slice] = newer(routed("a/db", "db.test", "192.0.2.1"));
    let young = young.annotated("messina/listener-ports", "9142=9142");
    let mut objects = [[young, service, slice], routed("b/db", "DB.test", "192.0.2.2")].concat();
    let expected =
        ["db.test b: 192.0.2.2:9142", "~ Ingress a/db: conflict", "~ Ingress a/db: conflict"];
    assert_eq!(outcome("", objects.clone()), expected);
    objects.reverse();
    assert_eq!(outcome("", objects), expected);

    let routes = "routes: [{host: db.test, backends: [x:1]}]";
    assert_eq!(
        with_ingress(routes, |object| object),
        ["db.test default:", "~ Ingress a/db: conflict"]
    );
}

#[test]
fn of_two_routes_with_one_key_only_the_later_is_refused() {
    let objects =
        [routed("a/old", "db.test", "192.0.2.1"), newer(routed("a/new", "db.test", "192.0.2.2"))];
    assert_eq!(outcome("", objects.concat()), [SERVED[0], "~ Ingress a/new: conflict"]);
}

#[test]
fn node_names_belong_to_the_owner_of_the_any_node_name() {
    let objects = [
        newer(routed("a/any", "cql.shop.test", "192.0.2.1")),
        newer(routed("a/node", "n1.cql.shop.test", "192.0.2.1")),
        routed("b/node", "n1.cql.shop.test", "192.0.2.2"),
        routed("b/rest", "*.cql.shop.test", "192.0.2.2"),
    ];
    assert_eq!(
        outcome("", objects.concat()),
        [
            "cql.shop.test a: 192.0.2.1:9142",
            "n1.cql.shop.test a: 192.0.2.1:9142",
            "~ Ingress b/node: conflict",
            "~ Ingress b/rest: conflict"
        ]
    );
}

#[test]
fn a_pin_beats_both_age_and_specificity() {
    let objects = [
        newer(routed("a/db", "*.shop.test", "192.0.2.1")),
        routed("b/db", "db.shop.test", "192.0.2.2"),
    ];
    assert_eq!(
        outcome("pinDomain: [shop.test=a]", objects.concat()),
        ["*.shop.test a: 192.0.2.1:9142", "~ Ingress b/db: pinned"]
    );
    assert_eq!(
        outcome("pinDomain: [shop.test=a, db.shop.test=b]", objects.concat())
            .iter()
            .filter(|line| line.starts_with('~'))
            .count(),
        0
    );
}

#[test]
fn a_pod_address_listed_in_two_namespaces_is_flagged() {
    let objects =
        [routed("a/db", "a.test", "192.0.2.1"), newer(routed("b/db", "b.test", "192.0.2.1"))];
    assert_eq!(outcome("", objects.concat())[2], "~ Ingress b/db: shared_address");
}

#[test]
fn annotations_turn_on_proxy_headers_and_choose_ports() {
    let proxied = [format!("{} +PROXY", SERVED[0])];
    assert_eq!(
        with_ingress("", |object| object.annotated("haproxy.org/send-proxy-protocol", "proxy-v2")),
        proxied
    );
    assert_eq!(
        with_ingress("", |object| object.annotated("messina/proxy-protocol", "true")),
        proxied
    );

    let ports = |object: Object| {
        object
            .annotated("messina/backend-port", "9242")
            .annotated("messina/listener-ports", "19142=19242, 1=2")
    };
    assert_eq!(
        with_ingress("listen: ['[::]:9142', '[::]:19142']", ports),
        [
            "db.test a: 192.0.2.1:9242",
            "db.test:19142 a: 192.0.2.1:19242",
            "~ Ingress a/db: port_unavailable"
        ]
    );
}

#[test]
fn port_routes_stay_within_the_range_and_go_to_the_oldest_claim() {
    let claim = |[_, service, slice]: [Object; 3], ports| {
        [service.annotated("messina/port-routes", ports), slice]
    };
    let objects = [
        claim(newer(routed("a/db", "", "192.0.2.1")), "20001=cql, 20002=9242"),
        claim(routed("b/db", "", "192.0.2.2"), "20001=cql, 22=cql"),
    ];
    assert_eq!(
        outcome("portRange: 20000-20009", objects.concat()),
        [
            ":20001 b: 192.0.2.2:9042",
            ":20002 a: 192.0.2.1:9242",
            "~ Service a/db: conflict",
            "~ Service b/db: port_unavailable"
        ]
    );
}

#[test]
fn a_bare_host_id_is_an_alias_that_a_later_claim_cannot_take() {
    let objects = [
        routed("a/db", &format!("{ID}.cql.a.test"), "192.0.2.1"),
        newer(routed("b/db", ID, "192.0.2.2")),
    ];
    assert_eq!(outcome("", objects[0].clone()).len(), 1);
    assert_eq!(
        outcome("bareHostIds: true", objects.concat()),
        [
            format!("{ID} a: 192.0.2.1:9142"),
            format!("{ID}.cql.a.test a: 192.0.2.1:9142"),
            "~ Ingress b/db: conflict".into()
        ]
    );
}

#[test]
fn a_route_knows_its_cluster_by_the_operators_label() {
    let east = routed("a/east", "east.test", "192.0.2.1")
        .map(|object| object.labelled("scylla/cluster", "east"));
    let table = table("", east.into_iter().chain(routed("a/db", "db.test", "192.0.2.2")));
    let cluster = |name| table.find(Some(name), 9142).unwrap().spec.cluster.as_deref();
    assert_eq!(["east.test", "db.test"].map(cluster), [Some("east"), Some("shop")]);
}

#[test]
fn a_shared_pin_leaves_node_names_with_their_cluster() {
    let objects =
        [routed("a/db", "cql.a.test", "192.0.2.1"), routed("b/db", "n.cql.a.test", "192.0.2.2")];
    assert_eq!(
        outcome("pinDomain: [test=a, test=b]", objects.concat())[1],
        "~ Ingress b/db: conflict"
    );
}

#[test]
fn a_static_route_for_one_listener_leaves_the_name_on_the_others() {
    let routes = "routes: [{host: db.test, port: 9142, backends: [x:1]}]";
    assert_eq!(with_ingress(routes, |object| object), [SERVED[0], "db.test:9142 default:"]);
}

#[test]
fn a_services_invalid_annotation_stops_its_ingress_rather_than_changing_it() {
    let [ingress, service, slice] = routed("a/db", "db.test", "192.0.2.1");
    let service = service.annotated("messina/backend-port", "92 42");
    assert_eq!(
        outcome("", [ingress, service, slice]),
        [
            "db.test a: Withheld(192.0.2.1:9142)",
            "~ Ingress a/db: invalid",
            "~ Service a/db: invalid"
        ]
    );
}

#[test]
fn no_object_or_namespace_can_ask_for_unbounded_routes() {
    let greedy = |number: usize| {
        let hosts: Vec<_> = (0..300).map(|host| format!("h{host}.s{number}.test")).collect();
        service(&format!("greedy/s{number}")).annotated("messina/hosts", &hosts.join(","))
    };
    let routes = |objects: Vec<Object>| {
        let lines = outcome("", objects.into_iter().chain(routed("z/db", "db.test", "192.0.2.1")));
        assert!(
            lines.contains(&"db.test z: 192.0.2.1:9142".into())
                && lines.last().unwrap().starts_with('~')
        );
        lines.iter().filter(|line| line.contains("greedy:")).count()
    };
    assert_eq!(routes(vec![greedy(0)]), 256);
    assert_eq!(routes((0..50).map(greedy).collect()), 10_000);
    assert_eq!(
        routes(vec![greedy(0).annotated("messina/listener-ports", &"9142=1,".repeat(9))]),
        256
    );

    let addresses: Vec<_> = (0..1000).map(|pod| format!("2001:db8::{pod}")).collect();
    let pods: Vec<_> = addresses.iter().map(|address| (&**address, UP)).collect();
    assert_eq!(routes(vec![greedy(0), slice("greedy/all", "s0", &pods)]), 100);
}

const SERVICE_TYPE: &str = "scylla-operator.scylladb.com/scylla-service-type";

#[test]
fn any_service_of_a_cluster_takes_all_of_it_out_of_the_template() {
    let of = |cluster, id, kind| {
        service(id).labelled("scylla/cluster", cluster).labelled(SERVICE_TYPE, kind)
    };
    let with = |value| {
        let objects = [
            of("manager", "a/manager-client", "identity")
                .annotated("messina/domain-template", value)
                .annotated("messina/hosts", "chosen.test"),
            of("manager", "a/manager-0", "member")
                .annotated("internal.scylla-operator.scylladb.com/host-id", ID),
            of("shop", "a/shop-client", "identity"),
            of("manager", "b/manager-client", "identity"),
        ];
        outcome("domainTemplate: '{cluster}.{namespace}.test'", objects)
    };
    let others = ["chosen.test a:", "cql.manager.b.test b:", "cql.shop.a.test a:"];
    assert_eq!(with("true").len(), 5);
    assert_eq!(with("False"), others);
    assert_eq!(with("never"), [&others[..], &["~ Service a/manager-client: invalid"]].concat());
}

#[test]
fn cass_operators_port_and_cluster_label_are_recognised() {
    let ports = json!([{"name": "native", "port": 9042}, {"name": "tls-native", "port": 9142}]);
    let objects = [
        service("a/east-dc1-service")
            .with("/metadata/labels", json!({"cassandra.datastax.com/cluster": "east"}))
            .with("/spec/ports", ports.clone())
            .annotated("messina/hosts", "db.test"),
        slice("a/s", "east-dc1-service", &[("192.0.2.1", UP)]).with("/ports", ports),
    ];
    assert_eq!(outcome("", objects.clone()), SERVED);
    let table = table("", objects);
    assert_eq!(table.find(Some("db.test"), 9142).unwrap().spec.cluster.as_deref(), Some("east"));
}

#[test]
fn a_cluster_has_its_own_services_allowed_endpoints_even_beside_an_ingress() {
    let pods = [("192.0.2.1", UP), ("192.0.2.2", ""), ("127.0.0.1", UP)];
    let objects = [
        ingress("a/db", "db.test", "db"),
        service("a/db").with("/metadata/labels", json!({})).annotated("messina/domain", "DB.test"),
        slice("a/db", "db", &pods),
        slice("a/other", "other", &[("192.0.2.3", UP)]),
        slice("b/db", "db", &[("192.0.2.4", UP)]),
        service("a/db-0").labelled(SERVICE_TYPE, "member").annotated("messina/domain", "db.test"),
    ];
    let (store, _) = translate("", objects);
    let [cluster] = store.clusters("a") else { panic!("not one cluster") };
    let addresses: Vec<_> =
        cluster.route.endpoints.iter().map(|it| it.address.to_string()).collect();
    assert_eq!(addresses, ["192.0.2.1:9142", "192.0.2.2:9142"]);
    assert_eq!(cluster.route.cluster.as_deref(), Some("db"));
}

#[test]
fn a_clusters_annotations_can_name_no_file_and_no_other_namespace() {
    let names = ["/etc/key", "../key", "..", "b/login", "login?watch=1", "a%2Fb", "a,b", "Login"];
    let others = [
        ("messina/domain", "*.db.test"),
        ("messina/domain", ID),
        ("messina/domain", ""),
        ("messina/metadata-port", "0"),
    ];
    let good =
        service("a/db").annotated("messina/domain", "db.test").annotated("messina/secret", "a.b-1");
    assert_eq!(outcome("", [good.clone()]), ["db.test a:"]);
    for (name, value) in names.map(|name| ("messina/secret", name)).into_iter().chain(others) {
        let bad = good.clone().annotated(name, value);
        let (store, table) = translate("", [bad]);
        let [rejection] = table.rejections_of("a") else { panic!("not one rejection for {value}") };
        assert_eq!(rejection.kind.label(), "invalid", "{value}");
        assert!(store.clusters.wanted_secrets().borrow().is_empty(), "{value}");
        assert_eq!(store.clusters("a").len(), usize::from(name != "messina/domain"), "{value}");
    }
}

#[test]
fn a_namespace_has_a_bounded_number_of_clusters() {
    let cluster =
        |n| service(&format!("a/n{n}")).annotated("messina/domain", &format!("n{n}.test"));
    let (store, table) = translate("", (0..33).map(cluster));
    assert_eq!(
        (store.clusters("a").len(), table.rejections_of("a")[0].kind.label()),
        (32, "over_limit")
    );
}

#[test]
fn a_cluster_that_is_kept_in_doubt_loses_an_address_that_another_pod_has_now() {
    let objects = [
        service("a/db").annotated("messina/domain", "db.test"),
        slice("a/db", "db", &[("192.0.2.1", UP), ("192.0.2.2", "")]),
    ];
    let mut claim = translate("", objects).0.claims("a")[0].clone();
    let mut owners = AddressOwners::default();
    let ip = "192.0.2.2".parse().unwrap();
    owners.add(
        &"b".into(),
        &SliceEndpoint { ip, pod: None, zone: None, readiness: Readiness::Serving },
    );
    assert!(owners.withhold_stale(&mut claim, &AddressPolicy::default()));
    let left: Vec<_> = claim.spec.endpoints.iter().map(|it| it.address.to_string()).collect();
    assert_eq!(left, ["192.0.2.1:9142"]);
}
