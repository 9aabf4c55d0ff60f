//! TLSRoutes and TCPRoutes, and the ReferenceGrants that let them use another namespace's Services.

use serde::Deserialize;

use super::{Object, annotations, created, source};
use crate::discovery::kubernetes::gateway::model::{BackendRef, Grant, ParentRef, Route};
use crate::discovery::kubernetes::model::Body;
use crate::kube_client::api::GATEWAY_GROUP;
use crate::routing::{Host, ObjectKind, RejectionKind, Source};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RouteFields {
    parent_refs: Vec<Reference>,
    hostnames: Vec<String>,
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    backend_refs: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct GrantFields {
    from: Vec<Reference>,
    to: Vec<Reference>,
}

/// Each use has some of these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reference {
    group: Option<String>,
    kind: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    section_name: Option<String>,
    port: Option<u16>,
    weight: Option<u32>,
}

impl Reference {
    /// A group or a kind that is left out is the one that its use expects.
    fn is(&self, group: &str, kind: ObjectKind) -> bool {
        self.group.as_ref().is_none_or(|own| own == group)
            && self.kind.as_ref().is_none_or(|own| own == kind.name())
    }

    fn is_service(&self) -> bool {
        self.is("", ObjectKind::Service)
    }
}

pub(super) fn decode(object: Object<RouteFields>, kind: ObjectKind) -> Body {
    let Object { metadata, spec, written } = object;
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    let (settings, mut rejections) = annotations(kind, &metadata);
    let mut hostnames = Vec::new();
    for text in &spec.hostnames {
        match text.parse::<Host>() {
            Ok(host) => hostnames.push(host),
            Err(error) => rejections.push(RejectionKind::InvalidHost(error)),
        }
    }
    let gateways = spec.parent_refs.iter().filter(|it| it.is(GATEWAY_GROUP, ObjectKind::Gateway));
    // Version 1 allows one rule. Older versions allowed more, though only the first could match.
    let backends = spec.rules.iter().take(1).flat_map(|rule| &rule.backend_refs);
    Body::GatewayRoute(Box::new(Route {
        source: source(kind, &metadata),
        kind,
        created: created(&metadata),
        generation: metadata.generation.unwrap_or_default(),
        parents: gateways.map(|reference| parent(reference, namespace)).collect(),
        hostnames,
        backends: backends.map(|reference| backend(reference, namespace)).collect(),
        settings,
        rejections,
        written,
    }))
}

fn parent(reference: &Reference, own_namespace: &str) -> ParentRef {
    let namespace = reference.namespace.as_deref().unwrap_or(own_namespace);
    let name = reference.name.as_deref().unwrap_or_default();
    ParentRef {
        gateway: Source::of_object(ObjectKind::Gateway, namespace, name),
        names_namespace: reference.namespace.is_some(),
        section: reference.section_name.as_deref().map(Box::from),
        port: reference.port,
    }
}

fn backend(reference: &Reference, own_namespace: &str) -> BackendRef {
    let kind = reference.kind.as_deref().unwrap_or("Service");
    let full_kind = || match reference.group.as_deref() {
        None | Some("") => kind.into(),
        Some(group) => format!("{kind}.{group}").into(),
    };
    BackendRef {
        other_kind: (!reference.is_service()).then(full_kind),
        namespace: reference.namespace.as_deref().unwrap_or(own_namespace).into(),
        name: reference.name.as_deref().unwrap_or_default().into(),
        port: reference.port.unwrap_or_default(),
        weight: reference.weight.unwrap_or(1),
    }
}

pub(super) fn grant(GrantFields { from, to }: GrantFields) -> Body {
    let route = |reference: &Reference| {
        let kinds = [ObjectKind::TlsRoute, ObjectKind::TcpRoute];
        let kind = kinds.into_iter().find(|kind| reference.is(GATEWAY_GROUP, *kind))?;
        Some((kind, reference.namespace.as_deref()?.into()))
    };
    let services = to.iter().filter(|reference| reference.is_service());
    Body::Grant(Box::new(Grant {
        from: from.iter().filter_map(route).collect(),
        to: services.map(|reference| reference.name.as_deref().map(Box::from)).collect(),
    }))
}
