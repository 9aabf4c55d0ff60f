//! The writes that bring the status of our classes, Gateways and routes up to date. It is pure.

use serde_json::{Value, json};

use super::conditions::{Condition, items, merge};
use super::route_status::{AttachedRoutes, RouteStatus};
use super::writes::{Verb, Write};
use super::{Problems, gateway_status};
use crate::discovery::kubernetes::gateway::model::{Class, Written};
use crate::discovery::kubernetes::model::Body;
use crate::discovery::kubernetes::resource;
use crate::discovery::kubernetes::store::Store;
use crate::kube_client::api::Resource;
use crate::routing::{ObjectKind, ObjectRef, Source, Table};

/// In alphabetical order, as the API requires.
const FEATURES: [&str; 4] = ["Gateway", "ReferenceGrant", "TCPRoute", "TLSRoute"];

pub(super) fn plan(
    store: &Store,
    table: &Table,
    controller_name: &str,
    problems: &Problems,
) -> Vec<Write> {
    let mut writes = Vec::new();
    for (name, body) in store.everywhere(ObjectKind::GatewayClass) {
        let Body::GatewayClass(class) = body else { continue };
        let path = || format!("{}/{name}", Resource::GATEWAY_CLASSES.path(None));
        writes.extend(patch(path, &class.written, |old| class_status(class, old)));
    }

    let is_readable = |namespace: &str| !store.denying_namespaces().contains(namespace);
    let mut attached = AttachedRoutes::default();
    for namespace in store.namespaces() {
        let status = RouteStatus::new(namespace, store, table, controller_name);
        for route in store.gateway_routes(namespace) {
            if route.other_namespaces().chain([&**namespace]).all(is_readable) {
                let new = |old: &Value| status.of(route, old, &mut attached);
                writes.extend(patch(|| path_of(&route.source), &route.written, new));
            }
        }
    }

    for (_, body) in store.everywhere(ObjectKind::Gateway) {
        let Body::Gateway(gateway) = body else { continue };
        let source = &gateway.spec.source;
        // The index may be a moment behind the object.
        let ours = store.gateways.get(source).filter(|ours| ours.spec == gateway.spec);
        let Some(ours) = ours.filter(|_| is_readable(gateway.spec.namespace())) else { continue };
        let facts = gateway_status::Facts {
            gateway: ours,
            service: store.gateways.service_of(&ours.spec.uid).map(|service| &**service),
            problem: problems.get(&ours.spec.uid),
            attached: &attached,
        };
        writes.extend(patch(|| path_of(source), &gateway.written, |old| facts.status(old)));
    }
    writes
}

fn class_status(class: &Class, old: &Value) -> Value {
    let accepted = Condition::of("Accepted", Ok("messina serves this class".into()));
    json!({
        "conditions": merge(&old["conditions"], [accepted], class.generation),
        "supportedFeatures": FEATURES.map(|name| json!({"name": name})),
    })
}

/// `status` gives the lists that are ours to write. `None` if they are as it gives them.
fn patch(
    path: impl FnOnce() -> String,
    written: &Option<Written>,
    status: impl FnOnce(&Value) -> Value,
) -> Option<Write> {
    let Written { resource_version, status: old } = written.as_ref()?;
    let new = status(old);
    if new.as_object()?.iter().all(|(key, list)| items(list) == items(&old[key])) {
        return None;
    }
    // A list is replaced whole, so the write must fail if another controller has added to it.
    let body = json!({"metadata": {"resourceVersion": resource_version}, "status": new});
    let path = format!("{}/status", path());
    Some(Write { verb: Verb::Patch, path, body, basis: resource_version.clone() })
}

fn path_of(source: &Source) -> String {
    let path = |ObjectRef { kind, namespace, name }: &ObjectRef| {
        format!("{}/{name}", resource(*kind).path(Some(namespace)))
    };
    source.object().map(path).unwrap_or_default()
}
