use serde_json::Value;

use super::*;
use crate::discovery::kubernetes::gateway::model::{AllowedNamespaces, Listener, Refusal};
use crate::routing::{ObjectKind, Protocol, Source};

const PORT: Port = Port { number: 443, protocol: Protocol::Tls };
const LINGER: u64 = 100;

fn gateway(uid: &str) -> GatewaySpec {
    let listener = Listener {
        name: "tls".into(),
        port: PORT.number,
        protocol: Some(PORT.protocol),
        hostname: None,
        namespaces: AllowedNamespaces::Same,
        route_kind: None,
        invalid_kinds: Vec::new(),
        refusal: None,
    };
    GatewaySpec {
        source: Source::of_object(ObjectKind::Gateway, "shop", uid),
        uid: uid.into(),
        created: SystemTime::UNIX_EPOCH,
        generation: 1,
        class: "messina".into(),
        is_allowed: true,
        refusal: None,
        listeners: vec![listener],
        infrastructure: Default::default(),
        source_lists: Default::default(),
        rejections: Vec::new(),
    }
}

/// A cluster with one port to allot, in which the Services follow the record after each round.
struct Cluster {
    ports: Ports,
    demand: Demand,
}

impl Cluster {
    fn with(first: GatewaySpec) -> Self {
        let demand = Demand {
            gateways: Vec::new(),
            services: Vec::new(),
            unreadable: Tenants::new(),
            range: 28000..=28000,
            linger: Duration::from_secs(LINGER),
            now: SystemTime::UNIX_EPOCH,
        };
        let mut cluster = Self { ports: Ports::new(&demand.range), demand };
        assert_eq!(cluster.at(0, [first]), "a");
        cluster
    }

    /// Returns the Gateways that have a Service afterwards.
    fn at(&mut self, second: u64, gateways: impl IntoIterator<Item = GatewaySpec>) -> String {
        self.demand.now = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        self.demand.gateways = gateways.into_iter().map(Arc::new).collect();
        self.ports.update(&self.demand);
        // The record is all that a new controller has.
        self.ports = Ports::parse(&serde_json::to_string(&self.ports).unwrap()).unwrap();
        let service = |uid: &str| GatewayService {
            name: uid.into(),
            created: SystemTime::UNIX_EPOCH,
            gateway_uid: uid.into(),
            gateway_namespace: "shop".into(),
            targets: self.ports.of_service(uid, &self.demand),
            addresses: Vec::new(),
            ips: Vec::new(),
            node_ports: Vec::new(),
            is_terminating: false,
            json: Value::Null,
        };
        let services = ["a", "b"].map(service).into_iter().filter(|it| !it.targets.is_empty());
        self.demand.services = services.map(Arc::new).collect();
        self.demand.services.iter().map(|service| &*service.name).collect()
    }
}

#[test]
fn a_freed_port_stays_for_the_drain_and_then_rests_for_ten_minutes() {
    let mut cluster = Cluster::with(gateway("a"));
    let rests_from = 10 + LINGER + 1;
    for (second, expected) in [
        (10, "a"),
        (9 + LINGER, "a"),
        (10 + LINGER, ""),
        (rests_from, ""),
        (rests_from + 599, ""),
        (rests_from + 600, "b"),
    ] {
        assert_eq!(cluster.at(second, [gateway("b")]), expected, "at {second}");
    }
}

#[test]
fn a_port_does_not_begin_to_rest_while_a_service_still_leads_to_it() {
    let mut cluster = Cluster::with(gateway("a"));
    let stuck = cluster.demand.services.clone();
    for second in [10, 1000, 2000, 3000] {
        cluster.demand.services = stuck.clone();
        assert!(!cluster.at(second, [gateway("b")]).contains('b'));
    }
}

#[test]
fn a_gateway_keeps_its_port_through_a_mistake_and_a_denial_but_not_a_ban() {
    let refused = |is_allowed| GatewaySpec {
        is_allowed,
        refusal: Some(Refusal::new("", "")),
        ..gateway("a")
    };
    let mut cluster = Cluster::with(gateway("a"));
    assert_eq!([10, 5000].map(|second| cluster.at(second, [refused(true)])), ["a", "a"]);
    cluster.demand.unreadable.insert("shop".into());
    assert_eq!([6000, 9000].map(|second| cluster.at(second, [])), ["a", "a"]);
    assert_eq!([9001, 9001 + LINGER].map(|second| cluster.at(second, [refused(false)])), ["a", ""]);
}

#[test]
fn a_listener_that_comes_back_gets_its_resting_port_back() {
    let mut cluster = Cluster::with(gateway("a"));
    let moved = || {
        let mut gateway = gateway("a");
        gateway.listeners[0].port = 444;
        gateway
    };
    assert_eq!([10, 200, 201].map(|second| cluster.at(second, [moved()])), ["a", "", ""]);
    assert_eq!(cluster.at(202, [gateway("a")]), "a");
}

#[test]
fn a_namespace_that_keeps_changing_its_ports_leaves_some_for_the_others() {
    let mut cluster = Cluster::with(gateway("a"));
    cluster.demand.range = 28000..=28000 + MAX_FREED as u16 + 1;
    for port in 1..200 {
        let mut moved = gateway("a");
        moved.listeners[0].port = port;
        cluster.at(1, [moved]);
    }
    let source = Source::of_object(ObjectKind::Gateway, "blog", "b");
    assert_eq!(cluster.at(1, [GatewaySpec { source, ..gateway("b") }]), "ab");
}

#[test]
fn a_lost_record_is_rebuilt_from_the_services() {
    let mut cluster = Cluster::with(gateway("a"));
    cluster.ports = Ports::new(&cluster.demand.range);
    assert_eq!(cluster.at(1, [gateway("b"), gateway("a")]), "a");
}

#[test]
fn format_1_stays_readable_and_a_later_one_is_left_alone() {
    let allotment = |state| {
        format!(
            r#"{{"namespace":"shop","uid":"a","port":{{"number":443,"protocol":"tls"}},"state":{state}}}"#
        )
    };
    let [a, b, c] = [r#""inUse""#, r#"{"closing":5}"#, r#"{"resting":6}"#].map(allotment);
    let stored = format!(r#"{{"format":1,"last":3,"targets":{{"1":{a},"2":{b},"3":{c}}}}}"#);
    assert_eq!(serde_json::to_string(&Ports::parse(&stored).unwrap()).unwrap(), stored);
    assert!(Ports::parse(&stored.replace(r#""format":1"#, r#""format":2"#)).is_err());
}
