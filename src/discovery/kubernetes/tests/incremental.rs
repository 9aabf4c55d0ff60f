//! A table that is built change by change equals one for which every tenant is decided at once.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::discovery::{HeldId, Learnt, LearntCluster, LearntNodes};
use crate::kube_client::watch::Health;
use crate::routing::{ClusterNode, RouteKey};
use crate::testing::seeded;

const TENANTS: [&str; 3] = ["a", "b", "c"];

/// Each has a way to meet another: by itself, its parent, its host id, or a pin.
const NAMES: [&str; 8] = [
    "cql.x.test",
    "n.cql.x.test",
    "ID.cql.x.test",
    "cql.y.test",
    "ID.cql.y.test",
    "ID",
    "*.z.test",
    "p.z.test",
];

const CONFIGS: [&str; 6] = [
    "",
    "bareHostIds: true",
    "pinDomain: [p.z.test=b]",
    "bareHostIds: true\ntenants: {a: {ownPort: 9143}}",
    "routes: [{host: p.z.test, tenant: c, backends: [a:1]}, {port: 20001, backends: [a:1]}]",
    "clusters: [{domain: cql.y.test, tenant: c, seeds: [a:1]}]",
];

#[derive(Debug, Clone)]
enum Event {
    Route {
        tenant: usize,
        slot: u8,
        rule: Rule,
        year: u16,
        shares_pod: bool,
    },
    Removal {
        tenant: usize,
        slot: u8,
    },
    /// The tenant's clusters have the node, or have another in its place.
    Report {
        tenant: usize,
        has_node: bool,
    },
    /// A predecessor says that this tenant holds the id.
    HandOver {
        tenant: usize,
    },
    Reload(&'static str),
    Watches {
        are_current: bool,
    },
}

#[derive(Debug, Clone)]
enum Rule {
    Ingress { name: &'static str, annotation: (&'static str, &'static str) },
    SkippedIngress(&'static str),
    Service { annotation: (&'static str, &'static str) },
}

fn event() -> impl Strategy<Value = Event> {
    let of_ingress = select(
        &[
            ("note", ""),
            ("haproxy.org/ssl-passthrough", "true"),
            ("messina/listener-ports", "9143=9042"),
            ("messina/proxy-protocol", "a mistake"),
        ][..],
    );
    let of_service = select(
        &[
            ("messina/domain", "cql.x.test"),
            ("messina/domain", "cql.y.test"),
            ("messina/port-routes", "20001=cql"),
        ][..],
    );
    let rule = prop_oneof![
        4 => (select(&NAMES[..]), of_ingress).prop_map(|(name, annotation)| Rule::Ingress { name, annotation }),
        1 => Just(Rule::SkippedIngress("p.z.test")),
        2 => of_service.prop_map(|annotation| Rule::Service { annotation }),
    ];
    let (tenant, slot) = (0..TENANTS.len(), 0..2u8);
    let route = (tenant.clone(), slot.clone(), rule, 2020..2023u16, prop::bool::weighted(0.1));
    prop_oneof![
        8 => route.prop_map(|(tenant, slot, rule, year, shares_pod)| Event::Route { tenant, slot, rule, year, shares_pod }),
        3 => (tenant.clone(), slot).prop_map(|(tenant, slot)| Event::Removal { tenant, slot }),
        1 => tenant.clone().prop_map(|tenant| Event::HandOver { tenant }),
        3 => (tenant, any::<bool>()).prop_map(|(tenant, has_node)| Event::Report { tenant, has_node }),
        1 => select(&CONFIGS[..]).prop_map(Event::Reload),
        1 => prop::bool::weighted(0.7).prop_map(|are_current| Event::Watches { are_current }),
    ]
}

fn pod(tenant: usize, slot: u8) -> String {
    format!("192.0.2.1{tenant}{slot}")
}

fn objects(id: &str, rule: &Rule, year: u16, pod: &str) -> [Object; 3] {
    let named = |name: &str| routed(id, &name.replace("ID", ID), pod);
    let objects = match *rule {
        Rule::Ingress { name, annotation: (key, value) } => {
            let [ingress, service, slice] = named(name);
            [ingress.annotated(key, value), service, slice]
        }
        Rule::SkippedIngress(name) => {
            let [ingress, service, slice] = named(name);
            let ingress = ingress.annotated("haproxy.org/ssl-passthrough", "false");
            [ingress.annotated("messina/deny-sources", "198.51.100.1"), service, slice]
        }
        Rule::Service { annotation: (key, value) } => {
            let [ingress, service, slice] = named("unused.test");
            let ingress = ingress.with("/spec/ingressClassName", json!("another"));
            [ingress, service.annotated(key, value), slice]
        }
    };
    let created = json!(format!("{year}-01-01T00:00:00Z"));
    objects.map(|object| object.with("/metadata/creationTimestamp", created.clone()))
}

fn report(tenant: usize, has_node: bool) -> Learnt {
    let node = |slot| {
        let address = SocketAddr::new(pod(tenant, slot).parse().unwrap(), 9142);
        let mut endpoint = crate::routing::Endpoint::from(address);
        endpoint.pod = Some(format!("00000000-0000-4000-8000-0000000001{tenant}{slot}").into());
        let other = uuid::Uuid::from_u128(tenant as u128);
        ClusterNode {
            host_id: if has_node { ID.parse().unwrap() } else { other },
            datacenter: "dc1".into(),
            endpoints: vec![endpoint],
            is_up: true,
            error: None,
        }
    };
    let cluster = |domain: &str| LearntCluster {
        tenant: TENANTS[tenant].into(),
        domain: domain.into(),
        learnt: LearntNodes { nodes: vec![node(0), node(1)], chosen_by: None, datacenter: None },
    };
    Learnt { clusters: vec![cluster("cql.x.test"), cluster("cql.y.test")], holders: Vec::new() }
}

fn with_listeners(config: &str) -> String {
    format!("listen: ['0.0.0.0:9142', '0.0.0.0:9143']\nportRange: 20000-20009\n{config}")
}

struct World {
    replica: Replica,
    objects: BTreeMap<String, [Object; 3]>,
}

impl World {
    fn new(config: &str) -> Self {
        let replica = Replica::new(&with_listeners(config));
        let mut world = Self { replica, objects: BTreeMap::new() };
        world.apply(&Event::Watches { are_current: true });
        world
    }

    fn apply(&mut self, event: &Event) {
        let replica = &mut self.replica;
        match *event {
            Event::Route { tenant, slot, ref rule, year, shares_pod } => {
                let id = format!("{}/db{slot}", TENANTS[tenant]);
                let pod = if shares_pod { "192.0.2.1".into() } else { pod(tenant, slot) };
                let objects = objects(&id, rule, year, &pod);
                objects.iter().for_each(|object| replica.put(object, true));
                self.objects.insert(id, objects);
            }
            Event::Removal { tenant, slot } => {
                let objects = self.objects.remove(&format!("{}/db{slot}", TENANTS[tenant]));
                objects.iter().flatten().for_each(|object| replica.put(object, false));
            }
            Event::Report { tenant, has_node } => replica.builder.inherit(report(tenant, has_node)),
            Event::HandOver { tenant } => {
                let (tenant, cluster) = (TENANTS[tenant].into(), Some("cql.x.test".into()));
                let holders = vec![HeldId { host_id: ID.into(), tenant, cluster }];
                replica.builder.inherit(Learnt { clusters: Vec::new(), holders });
            }
            Event::Reload(config) => {
                replica.configured = configure(&with_listeners(config)).1;
                replica.builder.mark_all_changed(&replica.configured);
            }
            Event::Watches { are_current } => {
                for kind in ObjectKind::CORE {
                    let current = Health::Current { as_of: Instant::now() };
                    let health = if are_current { current } else { Health::Failing };
                    replica.store.apply(kind, &None, Change::Health(health));
                }
            }
        }
    }

    fn rebuild_all(&mut self) {
        self.objects.values().flatten().for_each(|object| self.replica.put(object, true));
        self.replica.builder.mark_changed(TENANTS.into_iter().chain(["default"]).map(Arc::from));
        self.replica.table = Table::default();
        self.replica.build();
    }
}

/// What a table says, by each of the ways in which it is read.
fn contents(table: &Table) -> Vec<String> {
    let mut lines: Vec<_> = table.routes().map(|route| format!("{:?}", route.spec)).collect();
    lines.extend(table.rejections().map(|rejection| format!("{rejection:?}")));
    lines.push(format!("{:?}", table.digest));
    lines.extend(table.clusters.iter().map(|(key, it)| format!("{key} {:?}", it.route)));
    lines.extend(table.get(&RouteKey::Port(20001)).map(|route| format!("{:?}", route.spec)));
    for name in NAMES.map(|name| name.replace("ID", ID).replace('*', "any")) {
        let found = [9142, 9143].map(|port| table.find(Some(&name), port).map(|it| &it.spec));
        lines.push(format!("{name} {found:?}"));
    }
    lines
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn every_table_equals_a_full_rebuild(
        config in select(&CONFIGS[..]),
        steps in prop::collection::vec(prop::collection::vec(event(), 1..3), 1..16),
    ) {
        let [mut stepwise, mut whole] = [config; 2].map(World::new);
        for events in steps {
            for event in &events {
                stepwise.apply(event);
                whole.apply(event);
            }
            stepwise.replica.build();
            whole.rebuild_all();
            let (built, expected) = (&stepwise.replica.table, &whole.replica.table);
            prop_assert_eq!(contents(built), contents(expected));
            prop_assert_eq!(&built.mistakes, &expected.mistakes);
        }
    }
}

#[test]
fn a_change_rebuilds_only_its_tenant_and_that_tenants_rivals() {
    let mut replica = World::new("").replica;
    let mut route = |id: &str, host: &str, pod: &str| {
        routed(id, host, pod).iter().for_each(|object| replica.put(object, true));
        replica.build();
        replica.table.rebuilt_tenants.join(" ")
    };
    assert_eq!(route("a/db", "a.cql.x.test", "192.0.2.1"), "a");
    assert_eq!(route("b/db", "b.cql.x.test", "192.0.2.2"), "b", "nobody has their domain");
    assert_eq!(route("c/db", "a.cql.x.test", "192.0.2.3"), "a c");
    assert_eq!(route("c/db", "c.test", "192.0.2.3"), "a c");
    assert_eq!(route("c/db", "c.test", "192.0.2.4"), "c");
    assert_eq!(route("d/db", "cql.x.test", "192.0.2.5"), "a b d");
    assert_eq!(route("d/db", "cql.x.test", "192.0.2.5"), "");
}
