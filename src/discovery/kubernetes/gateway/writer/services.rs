//! The Services that the Gateways should have, and the writes that bring that about. It is pure.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};
use twox_hash::XxHash64;

use super::ports::{Demand, Ports};
use super::writes::{Verb, Write};
use crate::config::NamespacedName;
use crate::discovery::kubernetes::gateway::model::{GatewayService, GatewaySpec, Port};
use crate::discovery::kubernetes::gateway::{GATEWAY_ANNOTATION, INSTALLATION_LABEL, UID_LABEL};
use crate::kube_client::api::Resource;

/// It shows that a key has left the template, which no comparison of the other keys would.
const DIGEST_ANNOTATION: &str = "messina/digest";

/// The Gateway API's own label for what is made for a Gateway.
const NAME_LABEL: &str = "gateway.networking.k8s.io/gateway-name";
const MAX_LABEL_VALUE: usize = 63;

/// The chart's settings for its own Service, less those that name one address.
pub(super) struct Template(Service);

impl Template {
    pub(super) fn parse(json: &str, config_map: &ObjectMeta) -> Result<Self> {
        let mut service: Service =
            serde_json::from_str(json).context("its template is no Service")?;
        service.metadata.owner_references = Some(vec![OwnerReference {
            api_version: "v1".into(),
            kind: "ConfigMap".into(),
            name: config_map.name.clone().unwrap_or_default(),
            uid: config_map.uid.clone().unwrap_or_default(),
            ..OwnerReference::default()
        }]);
        Ok(Self(service))
    }

    fn fill(
        &self,
        name: &str,
        gateway: &GatewaySpec,
        targets: &BTreeMap<Port, u16>,
        installation: &str,
    ) -> Value {
        let mut service = self.0.clone();
        service.metadata.name = Some(name.into());
        let labels = service.metadata.labels.get_or_insert_default();
        labels.extend(gateway.infrastructure.labels.clone());
        if gateway.name().len() <= MAX_LABEL_VALUE {
            labels.insert(NAME_LABEL.into(), gateway.name().into());
        }
        labels.insert(INSTALLATION_LABEL.into(), installation.into());
        labels.insert(UID_LABEL.into(), gateway.uid.to_string());
        let annotations = service.metadata.annotations.get_or_insert_default();
        annotations.extend(gateway.infrastructure.annotations.clone());
        annotations.insert(
            GATEWAY_ANNOTATION.into(),
            format!("{}/{}", gateway.namespace(), gateway.name()),
        );
        service.spec.get_or_insert_default().ports =
            Some(targets.iter().map(service_port).collect());

        let mut json = json!(service);
        let digest = XxHash64::oneshot(0, json.to_string().as_bytes());
        json["metadata"]["annotations"][DIGEST_ANNOTATION] = format!("{digest:016x}").into();
        json
    }
}

/// Each write comes with its Gateway's UID.
pub(super) fn plan(
    template: &Template,
    ports: &Ports,
    demand: &Demand,
    installation: &NamespacedName,
) -> Vec<(Arc<str>, Write)> {
    let path =
        |name: &str| format!("{}/{name}", Resource::SERVICES.path(Some(&installation.namespace)));
    let mut writes = Vec::new();
    for service in demand.services.iter().filter(|service| !service.is_terminating) {
        if ports.of_service(&service.gateway_uid, demand).is_empty() {
            // Our copy may be behind, and a newer Service may have the name.
            let body = json!({"preconditions": {"uid": service.json["metadata"]["uid"]}});
            let (verb, path, basis) = (Verb::Delete, path(&service.name), body.to_string());
            writes.push((service.gateway_uid.clone(), Write { verb, path, body, basis }));
        }
    }
    for gateway in &demand.gateways {
        let existing = demand.services.iter().find(|service| service.gateway_uid == gateway.uid);
        let targets = ports.of_service(&gateway.uid, demand);
        let is_unwanted = existing.is_none() && gateway.ports().is_empty();
        if targets.is_empty() || is_unwanted || existing.is_some_and(|it| it.is_terminating) {
            continue;
        }
        let name =
            existing.map_or_else(|| name_for(gateway, &installation.name), |it| it.name.clone());
        let body = template.fill(&name, gateway, &targets, &installation.name);
        if existing.is_none_or(|service| !contains(&service.json, &body)) {
            let basis = basis(existing.map(Arc::as_ref), &body);
            writes.push((
                gateway.uid.clone(),
                Write { verb: Verb::Apply, path: path(&name), body, basis },
            ));
        }
    }
    writes
}

fn basis(existing: Option<&GatewayService>, wanted: &Value) -> String {
    let version = existing.map_or(&Value::Null, |it| &it.json["metadata"]["resourceVersion"]);
    format!("{version} {}", wanted["metadata"]["annotations"][DIGEST_ANNOTATION])
}

/// A Service's name has at most 63 characters, and no dot.
fn name_for(gateway: &GatewaySpec, installation: &str) -> String {
    format!("{installation:.20}-{:.32}-{:.8}", gateway.name().replace('.', "-"), gateway.uid)
}

fn service_port((port, target): (&Port, &u16)) -> ServicePort {
    ServicePort {
        name: Some(port.to_string()),
        port: port.number.into(),
        protocol: Some("TCP".into()),
        target_port: Some(IntOrString::Int((*target).into())),
        ..ServicePort::default()
    }
}

/// Whether `actual` has all that is `wanted`. The API server and other controllers add more.
fn contains(actual: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(fields) => {
            // The items of a list have no kind or version.
            let mut own =
                fields.iter().filter(|(key, _)| !matches!(key.as_str(), "apiVersion" | "kind"));
            own.all(|(key, wanted)| contains(&actual[key], wanted))
        }
        Value::Array(items) => {
            let has =
                |wanted| actual.as_array().into_iter().flatten().any(|it| contains(it, wanted));
            items.iter().all(has)
        }
        _ => actual == wanted,
    }
}
