//! Reads each object as it arrives, and keeps only what routing needs of it.

mod access;
mod annotations;
mod endpoint_slice;
mod gateway;
mod ingress;
mod misspellings;
mod passthrough;
mod ports;
mod service;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use k8s_openapi::api::networking::v1::IngressLoadBalancerIngress;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::ingress_status::field_manager;
use super::model::{
    Body, Delivery, Object, RestrictedHost, RouteObject, RouteRule, RouteSettings, Service, Status,
};
use crate::config::Kubernetes;
use crate::discovery::ownership::Mark;
use crate::kube_client::watch::Key;
use crate::routing::{Host, ObjectKind, RejectionKind, Source};
use crate::telemetry::text::shortened;
use annotations::Annotations;
use ports::PortLists;

/// scylla-operator's label for the cluster that an object belongs to.
const CLUSTER: &str = "scylla/cluster";
/// cass-operator's.
const CASSANDRA_CLUSTER: &str = "cassandra.datastax.com/cluster";

/// An Ingress's addresses, as `managedFields` names them.
const ADDRESSES_FIELD: &str = "/f:status/f:loadBalancer/f:ingress";

/// These bound the memory that one object can take in every replica.
const MAX_RULES: usize = 256;
const MAX_REJECTIONS: usize = 16;

pub(super) struct Decoder {
    kind: ObjectKind,
    settings: Kubernetes,
    port_lists: PortLists,
    /// The controller compares what it would write with what is there.
    pub(super) keeps_gateway_status: bool,
}

impl Decoder {
    pub(super) fn new(kind: ObjectKind, settings: Kubernetes) -> Self {
        Self { kind, settings, port_lists: PortLists::default(), keeps_gateway_status: false }
    }

    /// `None` for an object that has nothing to do with us.
    pub(super) fn decode(&mut self, key: &Key, json: &str) -> Option<Object> {
        let decoded = self.decode_kind(json).unwrap_or_else(|error| {
            let mut decoded = Decoded::default();
            let error = shortened(error.to_string());
            decoded.rejections.push(RejectionKind::Undecodable { error });
            if self.kind == ObjectKind::Service {
                decoded.body = Body::Service(Service { has_mistake: true, ..Service::default() });
            }
            Some(decoded)
        })?;

        let status = self.status(&decoded);
        let has_addresses = status.as_ref().is_some_and(|status| !status.entries.is_empty());
        let Decoded { meta, body, mark, may_be_for_http, rules, settings, rejections, .. } =
            decoded;
        if rules.is_empty() && rejections.is_empty() && !has_addresses {
            return Some(Object { route_object: None, body });
        }
        let route_object = RouteObject {
            source: Source::of_object(self.kind, &key.namespace, &key.name),
            created: created(&meta),
            mark,
            may_be_for_http,
            http_sign: decoded.http_sign.map(Box::from),
            rules: rules.into(),
            unserved_hosts: decoded.unserved_hosts.into(),
            settings,
            restricted_hosts: decoded.restricted_hosts.into(),
            rejections: rejections.into(),
            status: status.map(Box::new),
        };
        Some(Object { route_object: Some(Box::new(route_object)), body })
    }

    fn status(&self, Decoded { meta, addresses, has_our_class, .. }: &Decoded) -> Option<Status> {
        let manager = field_manager(self.settings.publish_service.as_ref()?);
        let managed = meta.managed_fields.iter().flatten();
        let ours = managed.filter(|entry| entry.manager.as_ref() == Some(&manager));
        let mut fields = ours.filter_map(|entry| entry.fields_v1.as_ref());
        Some(Status {
            uid: meta.uid.clone().unwrap_or_default(),
            resource_version: meta.resource_version.clone(),
            has_our_class: *has_our_class,
            entries: addresses.clone(),
            was_written_by_us: fields.any(|fields| fields.0.pointer(ADDRESSES_FIELD).is_some()),
        })
    }

    fn decode_kind(&mut self, json: &str) -> serde_json::Result<Option<Decoded>> {
        let Self { kind, settings, port_lists, keeps_gateway_status } = self;
        Ok(match kind {
            ObjectKind::Ingress => Some(ingress::decode(serde_json::from_str(json)?, settings)),
            ObjectKind::Service => {
                Some(service::decode(serde_json::from_str(json)?, settings, port_lists))
            }
            ObjectKind::EndpointSlice => {
                endpoint_slice::decode(serde_json::from_str(json)?, port_lists)
            }
            _ => {
                let Some(settings) = &settings.gateway_api else { return Ok(None) };
                let body = gateway::decode(*kind, json, settings, *keeps_gateway_status)?;
                body.map(|body| Decoded { body, ..Decoded::default() })
            }
        })
    }
}

/// What an object holds, what it asks for, and what is wrong with it.
#[derive(Default)]
struct Decoded {
    meta: ObjectMeta,
    body: Body,
    mark: Mark,
    may_be_for_http: bool,
    http_sign: Option<String>,
    rules: Vec<RouteRule>,
    unserved_hosts: Vec<Host>,
    settings: RouteSettings,
    restricted_hosts: Vec<RestrictedHost>,
    rejections: Vec<RejectionKind>,
    /// Those in an Ingress's status.
    addresses: Vec<IngressLoadBalancerIngress>,
    has_our_class: bool,
}

impl Decoded {
    fn read_settings(&mut self, meta: &ObjectMeta, kind: ObjectKind) {
        let annotations = Annotations::of(meta);
        let delivery = annotations.delivery().unwrap_or_else(|kind| {
            self.reject(kind);
            Delivery { is_invalid: true, ..Delivery::default() }
        });
        let mut unenforced = Vec::new();
        let source_lists = access::source_lists(annotations, kind, &mut unenforced);
        unenforced.into_iter().for_each(|kind| self.reject(kind));
        let cluster = label(meta, CLUSTER).or(label(meta, CASSANDRA_CLUSTER)).map(Arc::from);
        self.settings = RouteSettings { cluster, delivery, source_lists };
    }

    /// Call it last, so that they crowd out nothing that changes what is served.
    fn note_misspellings(&mut self, meta: &ObjectMeta, kind: ObjectKind) {
        misspellings::of_annotations(meta, kind).for_each(|kind| self.reject(kind));
    }

    /// With these, `messina routes NAME` can find an object that was refused.
    fn note_unserved(&mut self, hosts: impl Iterator<Item = Host>) {
        if !self.rejections.is_empty() {
            let has_rule = |host: &Host| self.rules.iter().any(|it| it.key.host() == Some(host));
            self.unserved_hosts = hosts.filter(|host| !has_rule(host)).take(MAX_RULES).collect();
        }
    }

    fn add_rule(&mut self, rule: Result<RouteRule, RejectionKind>) {
        match rule {
            Ok(rule) if self.rules.len() < MAX_RULES => self.rules.push(rule),
            Ok(_) => self.reject(RejectionKind::ObjectOverLimit { max: MAX_RULES }),
            Err(kind) => self.reject(kind),
        }
    }

    fn reject(&mut self, kind: RejectionKind) {
        if self.rejections.len() < MAX_REJECTIONS {
            self.rejections.push(kind);
        }
    }
}

fn label<'a>(meta: &'a ObjectMeta, name: &str) -> Option<&'a str> {
    meta.labels.as_ref().and_then(|labels| labels.get(name)).map(String::as_str)
}

/// An object of unknown age counts as the youngest.
fn created(meta: &ObjectMeta) -> SystemTime {
    let seconds =
        meta.creation_timestamp.as_ref().and_then(|time| time.0.as_second().try_into().ok());
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.unwrap_or(u32::MAX.into()))
}
