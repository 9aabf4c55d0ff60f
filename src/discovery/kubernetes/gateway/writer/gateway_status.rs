//! The status of a Gateway and of its listeners. It is pure.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::conditions::{Condition, items, merge};
use super::route_status::AttachedRoutes;
use crate::discovery::kubernetes::gateway::index::OurGateway;
use crate::discovery::kubernetes::gateway::model::{GatewayService, Listener, Port, Refusal};
use crate::kube_client::api::GATEWAY_GROUP;

/// The API's limit.
const MAX_ADDRESSES: usize = 16;

pub(super) struct Facts<'a> {
    pub(super) gateway: &'a OurGateway,
    pub(super) service: Option<&'a GatewayService>,
    /// Why its Service is not as it should be.
    pub(super) problem: Option<&'a String>,
    pub(super) attached: &'a AttachedRoutes<'a>,
}

impl Facts<'_> {
    pub(super) fn status(&self, old: &Value) -> Value {
        let spec = &self.gateway.spec;
        let programmed = Condition::of("Programmed", self.programmed(spec.ports()));
        let listener = |listener: &Listener| {
            let old = items(&old["listeners"]).iter().find(|it| it["name"] == *listener.name);
            self.listener(listener, old.unwrap_or(&Value::Null))
        };
        let addresses = self.service.iter().flat_map(|service| &service.addresses);
        json!({
            "conditions": merge(&old["conditions"], [self.accepted(), programmed], spec.generation),
            "addresses": Value::from_iter(addresses.take(MAX_ADDRESSES).map(|it| address(it))),
            "listeners": Value::from_iter(spec.listeners.iter().map(listener)),
        })
    }

    fn accepted(&self) -> Condition {
        let spec = &self.gateway.spec;
        if let Some(refusal) = &spec.refusal {
            return Condition::of("Accepted", Err(refusal.clone()));
        }
        let mut notes = vec!["messina serves this Gateway".to_owned()];
        let refused = spec.listeners.iter().filter(|listener| listener.refusal.is_some());
        let refused: Vec<_> = refused.map(|listener| &*listener.name).collect();
        if !refused.is_empty() {
            notes.push(format!("these listeners are not served: {}", refused.join(", ")));
        }
        if !spec.infrastructure.ignored.is_empty() {
            let keys = spec.infrastructure.ignored.join(", ");
            notes.push(format!(
                "the administrator has not allowed these infrastructure keys: {keys}"
            ));
        }
        notes.extend(spec.rejections.iter().map(|fault| fault.for_tenant()));
        let reason = if refused.is_empty() { "Accepted" } else { "ListenersNotValid" };
        Condition { kind: "Accepted", holds: true, reason, message: notes.join("; ") }
    }

    /// Whether clients can reach these ports.
    fn programmed(&self, ports: impl IntoIterator<Item = Port>) -> Result<String, Refusal> {
        if let Some(refusal) = &self.gateway.spec.refusal {
            return Err(Refusal::new("Invalid", &refusal.message));
        }
        if self.gateway.spec.source_lists.is_closed() {
            return Err(Refusal::new(
                "Invalid",
                "a source list can't be read, so no new client is admitted",
            ));
        }
        let has_ports = ports.into_iter().all(|port| self.gateway.ports.contains_key(&port));
        let service = self.service.filter(|service| has_ports && !service.is_terminating);
        match (service, self.problem) {
            (None, Some(problem)) => Err(Refusal::new("NoResources", problem)),
            (None, None) => Err(Refusal::new("Pending", "its Service is being written")),
            (Some(GatewayService { name, addresses, .. }), _) if addresses.is_empty() => Err(
                Refusal::new("AddressNotAssigned", format!("Service {name} has no address yet")),
            ),
            (Some(service), None) => Ok(format!("Service {} leads to it", service.name)),
            (Some(service), Some(problem)) => {
                Ok(format!("Service {} leads to it, but {problem}", service.name))
            }
        }
    }

    fn listener(&self, listener: &Listener, old: &Value) -> Value {
        let spec = &self.gateway.spec;
        let accepted = listener.refusal.clone().map_or(Ok("it can be served".into()), Err);
        let programmed = match &listener.refusal {
            Some(refusal) => Err(Refusal::new("Invalid", &refusal.message)),
            None => {
                self.programmed(listener.served_port()).map_err(|refusal| match refusal.reason {
                    "Invalid" => refusal,
                    _ => Refusal { reason: "Pending", ..refusal },
                })
            }
        };
        let resolved = match &listener.invalid_kinds[..] {
            [] => Ok("it refers to nothing that is missing".into()),
            kinds => {
                let message =
                    format!("these kinds of route can't attach to it: {}", kinds.join(", "));
                Err(Refusal::new("InvalidRouteKinds", message))
            }
        };
        let conditions = [
            Condition::of("Accepted", accepted),
            Condition::of("Programmed", programmed),
            Condition::of("ResolvedRefs", resolved),
            conflicted(listener),
        ];
        let kinds =
            listener.route_kind.map(|kind| json!({"group": GATEWAY_GROUP, "kind": kind.name()}));
        json!({
            "name": listener.name,
            "supportedKinds": Value::from_iter(kinds),
            "attachedRoutes": self.attached.get(&(&spec.source, &*listener.name)).unwrap_or(&0),
            "conditions": merge(&old["conditions"], conditions, spec.generation),
        })
    }
}

fn conflicted(listener: &Listener) -> Condition {
    let conflict = listener.refusal.clone().filter(|it| it.reason == Listener::PROTOCOL_CONFLICT);
    let holds = conflict.is_some();
    let none = || Refusal::new("NoConflicts", "no other listener is in its way");
    let Refusal { reason, message } = conflict.unwrap_or_else(none);
    Condition { kind: "Conflicted", holds, reason, message }
}

fn address(value: &str) -> Value {
    let kind = if value.parse::<IpAddr>().is_ok() { "IPAddress" } else { "Hostname" };
    json!({"type": kind, "value": value})
}
