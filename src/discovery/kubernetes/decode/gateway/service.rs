//! The Service that our controller has made for a Gateway.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Service, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::Value;

use crate::discovery::kubernetes::decode::annotations::Annotations;
use crate::discovery::kubernetes::decode::service::exposure;
use crate::discovery::kubernetes::decode::{created, label};
use crate::discovery::kubernetes::gateway::model::{GatewayService, Port};
use crate::discovery::kubernetes::gateway::{GATEWAY_ANNOTATION, UID_LABEL};
use crate::discovery::kubernetes::model::{Body, Exposure};
use crate::discovery::kubernetes::status::addresses_of;

pub(super) fn decode(json: &str, keeps_json: bool) -> serde_json::Result<Option<Body>> {
    let service: Service = serde_json::from_str(json)?;
    let meta = &service.metadata;
    let Some(uid) = label(meta, UID_LABEL) else { return Ok(None) };
    let gateway = Annotations::of(meta).get(GATEWAY_ANNOTATION).unwrap_or_default();
    let ports = service.spec.iter().flat_map(|spec| spec.ports.iter().flatten());
    let Exposure { ips, node_ports } = exposure(&service);
    Ok(Some(Body::GatewayService(Arc::new(GatewayService {
        name: meta.name.clone().unwrap_or_default(),
        created: created(meta),
        gateway_uid: uid.into(),
        gateway_namespace: gateway.split('/').next().unwrap_or_default().into(),
        targets: ports.filter_map(target).collect(),
        addresses: addresses_of(service.clone()),
        ips,
        node_ports,
        is_terminating: meta.deletion_timestamp.is_some(),
        json: if keeps_json { serde_json::from_str(json)? } else { Value::Null },
    }))))
}

fn target(port: &ServicePort) -> Option<(Port, u16)> {
    let IntOrString::Int(target) = port.target_port.as_ref()? else { return None };
    Some((Port::named(port.name.as_deref()?)?, u16::try_from(*target).ok()?))
}
