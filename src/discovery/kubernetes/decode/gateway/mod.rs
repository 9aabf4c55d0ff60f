//! Reads the kinds that `--gateway-api` watches.

mod listeners;
mod route;
mod service;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::{Decoded, created};
use crate::config::GatewayApi;
use crate::discovery::kubernetes::gateway::model::{
    Class, Gateway, GatewaySpec, Infrastructure, Refusal, Written,
};
use crate::discovery::kubernetes::model::{Body, RouteSettings};
use crate::kube_client::selector::Labels;
use crate::routing::{ObjectKind, RejectionKind, Source};

/// `None` for an object that has nothing to do with us.
pub(super) fn decode(
    kind: ObjectKind,
    json: &str,
    settings: &GatewayApi,
    keeps_status: bool,
) -> serde_json::Result<Option<Body>> {
    Ok(match kind {
        ObjectKind::GatewayClass => Some(class(Object::read(json, keeps_status)?, settings)),
        ObjectKind::Gateway => Some(gateway(Object::read(json, keeps_status)?, settings)),
        ObjectKind::TlsRoute | ObjectKind::TcpRoute => {
            Some(route::decode(Object::read(json, keeps_status)?, kind))
        }
        ObjectKind::ReferenceGrant => Some(route::grant(Object::read(json, false)?.spec)),
        ObjectKind::Namespace => {
            let Object::<IgnoredAny> { metadata, .. } = Object::read(json, false)?;
            Some(Body::Namespace(metadata.labels.unwrap_or_default()))
        }
        ObjectKind::GatewayService => service::decode(json, keeps_status)?,
        ObjectKind::Ingress | ObjectKind::Service | ObjectKind::EndpointSlice => None,
    })
}

struct Object<Spec> {
    metadata: ObjectMeta,
    spec: Spec,
    written: Option<Written>,
}

impl<Spec: Default + for<'de> Deserialize<'de>> Object<Spec> {
    fn read(json: &str, keeps_status: bool) -> serde_json::Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fields<Spec> {
            metadata: ObjectMeta,
            spec: Spec,
            status: Value,
        }
        let Fields { metadata, spec, status } = serde_json::from_str(json)?;
        let resource_version = metadata.resource_version.clone().unwrap_or_default();
        let written = keeps_status.then_some(Written { resource_version, status });
        Ok(Self { metadata, spec, written })
    }
}

fn source(kind: ObjectKind, meta: &ObjectMeta) -> Source {
    let [namespace, name] =
        [&meta.namespace, &meta.name].map(|it| it.as_deref().unwrap_or_default());
    Source::of_object(kind, namespace, name)
}

/// What an object's annotations say, and what is wrong with them.
fn annotations(kind: ObjectKind, meta: &ObjectMeta) -> (RouteSettings, Vec<RejectionKind>) {
    let mut decoded = Decoded::default();
    decoded.read_settings(meta, kind);
    decoded.note_misspellings(meta, kind);
    (decoded.settings, decoded.rejections)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClassFields {
    controller_name: String,
}

/// Of another controller's class, only the name is kept.
fn class(object: Object<ClassFields>, settings: &GatewayApi) -> Body {
    let Object { metadata, spec, written } = object;
    if spec.controller_name != settings.controller_name {
        return Body::None;
    }
    Body::GatewayClass(Box::new(Class {
        generation: metadata.generation.unwrap_or_default(),
        written,
    }))
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GatewayFields {
    gateway_class_name: String,
    listeners: Vec<listeners::Fields>,
    addresses: Vec<Address>,
    infrastructure: InfrastructureFields,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Address {
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct InfrastructureFields {
    labels: Labels,
    annotations: Labels,
    parameters_ref: Option<IgnoredAny>,
}

fn gateway(object: Object<GatewayFields>, settings: &GatewayApi) -> Body {
    let Object { metadata, spec, written } = object;
    let namespace = metadata.namespace.clone().unwrap_or_default();
    let is_allowed = settings.namespaces.is_empty() || settings.namespaces.contains(&namespace);
    let listeners = listeners::decode(&spec.listeners);
    let refusal = if !is_allowed {
        let message =
            format!("the administrator does not let namespace {namespace} have a Gateway");
        Some(Refusal::new("NamespaceNotAllowed", message))
    } else if spec.infrastructure.parameters_ref.is_some() {
        Some(Refusal::new("InvalidParameters", "no kind of parametersRef is supported"))
    } else if spec.addresses.iter().any(|address| !address.value.is_empty()) {
        let message =
            "spec.addresses is not supported, since the load balancer chooses the address";
        Some(Refusal::new("UnsupportedAddress", message))
    } else if listeners.iter().all(|listener| listener.refusal.is_some()) {
        Some(Refusal::new("ListenersNotValid", "none of its listeners can be served"))
    } else {
        None
    };
    let (RouteSettings { source_lists, .. }, rejections) =
        annotations(ObjectKind::Gateway, &metadata);
    let spec = GatewaySpec {
        source: source(ObjectKind::Gateway, &metadata),
        uid: metadata.uid.as_deref().unwrap_or_default().into(),
        created: created(&metadata),
        generation: metadata.generation.unwrap_or_default(),
        class: spec.gateway_class_name.into(),
        is_allowed,
        refusal,
        listeners,
        infrastructure: infrastructure(spec.infrastructure, &settings.infrastructure_keys),
        source_lists,
        rejections,
    };
    Body::Gateway(Box::new(Gateway { spec: Arc::new(spec), written }))
}

fn infrastructure(fields: InfrastructureFields, allowed: &[String]) -> Infrastructure {
    let split = |all: Labels| -> (Labels, Labels) {
        all.into_iter().partition(|(key, _)| allowed.contains(key))
    };
    let (labels, other_labels) = split(fields.labels);
    let (annotations, other_annotations) = split(fields.annotations);
    let ignored = other_labels.into_keys().chain(other_annotations.into_keys()).collect();
    Infrastructure { labels, annotations, ignored }
}
