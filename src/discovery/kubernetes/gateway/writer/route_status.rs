//! The status of a route: one entry for each of its references to a Gateway of ours. It is pure.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::conditions::{Condition, items, merge};
use crate::discovery::kubernetes::gateway::attachment::{Attachment, attach, intersections};
use crate::discovery::kubernetes::gateway::backends::Resolver;
use crate::discovery::kubernetes::gateway::model::{Listener, ParentRef, Refusal, Route};
use crate::discovery::kubernetes::store::Store;
use crate::kube_client::api::GATEWAY_GROUP;
use crate::kube_client::selector::Labels;
use crate::routing::{ObjectKind, Pins, RejectionKind, Source, Table};

/// How many routes each listener has accepted, by its Gateway and its name.
pub(super) type AttachedRoutes<'a> = HashMap<(&'a Source, &'a str), usize>;

/// For the routes of one namespace.
pub(super) struct RouteStatus<'a> {
    store: &'a Store,
    controller_name: &'a str,
    pins: &'a Pins,
    labels: Option<&'a Labels>,
    resolver: Resolver<'a>,
    faults: HashMap<&'a Source, Vec<&'a RejectionKind>>,
}

impl<'a> RouteStatus<'a> {
    pub(super) fn new(
        namespace: &str,
        store: &'a Store,
        table: &'a Table,
        controller_name: &'a str,
    ) -> Self {
        let mut faults = HashMap::<_, Vec<_>>::new();
        for rejection in table.rejections_of(namespace) {
            faults.entry(&rejection.source).or_default().push(&rejection.kind);
        }
        let resolver = Resolver::new(store, store.gateway_routes(namespace));
        Self {
            store,
            controller_name,
            pins: &table.pins,
            labels: store.labels_of(namespace),
            resolver,
            faults,
        }
    }

    /// It also counts the route on its listeners. Other controllers' entries stay as they are.
    pub(super) fn of(
        &self,
        route: &'a Route,
        old: &Value,
        attached: &mut AttachedRoutes<'a>,
    ) -> Value {
        let is_ours = |entry: &Value| entry["controllerName"] == self.controller_name;
        let attachments = attach(route, self.labels, &self.store.gateways);
        let references: Vec<_> = attachments.iter().map(|it| reference(it.parent)).collect();
        let mut entries = items(&old["parents"]).to_vec();
        entries.retain(|entry| !is_ours(entry) || references.contains(&entry["parentRef"]));

        let mut listeners = HashSet::new();
        for (attachment, reference) in attachments.iter().zip(references) {
            let accepting = self.accepting_listeners(route, attachment);
            let gateway = &attachment.gateway.spec.source;
            listeners.extend(accepting.iter().flatten().map(|listener| (gateway, &*listener.name)));
            let conditions = [
                Condition::of("Accepted", accepting.map(|it| self.acceptance(route, gateway, &it))),
                Condition::of("ResolvedRefs", self.resolved(route)),
            ];
            let place = entries.iter().position(|it| is_ours(it) && it["parentRef"] == reference);
            let place = place.unwrap_or_else(|| {
                entries
                    .push(json!({"parentRef": reference, "controllerName": self.controller_name}));
                entries.len() - 1
            });
            entries[place]["conditions"] =
                merge(&entries[place]["conditions"], conditions, route.generation);
        }
        for listener in listeners {
            *attached.entry(listener).or_default() += 1;
        }
        json!({"parents": entries})
    }

    fn accepting_listeners(
        &self,
        route: &Route,
        attachment: &Attachment<'a>,
    ) -> Result<Vec<&'a Listener>, Refusal> {
        let is_free = |name: &str| self.pins.pin_against(name, route.namespace()).is_none();
        let mut listeners = attachment.listeners.clone()?;
        let refuses = |fault: &&&RejectionKind| {
            fault.refuses_object() || matches!(fault, RejectionKind::NamespaceOverLimit { .. })
        };
        if let Some(fault) = self.faults.get(&route.source).into_iter().flatten().find(refuses) {
            return Err(Refusal::new("UnsupportedValue", fault.for_tenant()));
        }
        listeners.retain(|listener| {
            route.kind == ObjectKind::TcpRoute
                || intersections(route, listener).any(|it| is_free(it.host.as_str()))
        });
        if listeners.is_empty() {
            return Err(Refusal::new("Pinned", "its hostnames are pinned to another namespace"));
        }
        Ok(listeners)
    }

    /// The specification accepts a route that loses to an older one, so only the message can tell.
    fn acceptance(&self, route: &Route, gateway: &Source, listeners: &[&Listener]) -> String {
        let names: Vec<_> = listeners.iter().map(|listener| &*listener.name).collect();
        let mut notes = vec![format!("it is attached to {}", names.join(", "))];
        for fault in self.faults.get(&route.source).into_iter().flatten() {
            match fault {
                RejectionKind::NotAttached { gateway: other, .. } if other != gateway => {}
                _ => notes.push(fault.for_tenant()),
            }
        }
        notes.join("; ")
    }

    fn resolved(&self, route: &Route) -> Result<String, Refusal> {
        let shares = self.resolver.shares(route);
        let Some(fault) = shares.iter().find_map(|share| share.backend.as_ref().err()) else {
            return Ok("every backend was found".into());
        };
        let reason = match fault {
            RejectionKind::NoReferenceGrant { .. } => "RefNotPermitted",
            RejectionKind::UnsupportedBackend { .. } | RejectionKind::ExternalName { .. } => {
                "InvalidKind"
            }
            RejectionKind::MixedProxyProtocol { .. } => "UnsupportedProtocol",
            _ => "BackendNotFound",
        };
        Err(Refusal::new(reason, fault.for_tenant()))
    }
}

fn reference(ParentRef { gateway, names_namespace, section, port }: &ParentRef) -> Value {
    let gateway = gateway.object();
    let fields = [
        ("group", json!(GATEWAY_GROUP)),
        ("kind", json!(ObjectKind::Gateway.name())),
        ("namespace", json!(gateway.filter(|_| *names_namespace).map(|it| &it.namespace))),
        ("name", json!(gateway.map(|it| &it.name))),
        ("sectionName", json!(section)),
        ("port", json!(port)),
    ];
    fields.into_iter().filter(|(_, value)| !value.is_null()).collect()
}
