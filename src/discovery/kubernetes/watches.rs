//! Which objects are watched, and where.

use std::sync::Arc;

use tokio::sync::Notify;

use super::decode::Decoder;
use super::freshness::Scope;
use super::gateway::INSTALLATION_LABEL;
use super::{SharedStore, own_services};
use crate::config::Kubernetes;
use crate::discovery::Role;
use crate::kube_client::api::{Api, Resource};
use crate::kube_client::watch::{self, Query};
use crate::routing::ObjectKind;

pub(super) struct Watch {
    pub(super) kind: ObjectKind,
    /// The tenant that could deny it to us.
    pub(super) scope: Scope,
    query: Query,
}

pub(super) fn all(settings: &Kubernetes) -> Vec<Watch> {
    let of_gateways = settings.gateway_api.iter().flat_map(|_| ObjectKind::OF_GATEWAYS);
    let kinds = ObjectKind::CORE.into_iter().chain(of_gateways);
    kinds.flat_map(|kind| of_kind(kind, settings)).collect()
}

fn of_kind(kind: ObjectKind, settings: &Kubernetes) -> Vec<Watch> {
    let watch = |scope: Scope, labels| {
        let namespace = scope.as_deref().map(String::from);
        Watch {
            kind,
            scope,
            query: Query { resource: resource(kind), namespace, labels, fields: None },
        }
    };
    let in_each_namespace = |labels: Option<String>| match &settings.namespaces[..] {
        [] => vec![watch(None, labels)],
        names => names.iter().map(|it| watch(Some(it.as_str().into()), labels.clone())).collect(),
    };
    match kind {
        ObjectKind::GatewayClass | ObjectKind::Namespace => vec![watch(None, None)],
        ObjectKind::Gateway | ObjectKind::ReferenceGrant => in_each_namespace(None),
        // A tenant can't write in our namespace, so it can't choose its own target ports.
        ObjectKind::GatewayService => {
            Vec::from_iter(own_services::named_by(settings).next().map(|own| {
                let mut watch = watch(None, Some(format!("{INSTALLATION_LABEL}={}", own.name)));
                watch.query.namespace = Some(own.namespace.clone());
                watch
            }))
        }
        _ => in_each_namespace(settings.label_selector.clone()),
    }
}

impl Watch {
    /// Updates the store, and then signals `changed`. It never ends.
    pub(super) async fn run(
        self,
        api: Api,
        settings: Kubernetes,
        role: Role,
        store: SharedStore,
        changed: Arc<Notify>,
    ) {
        let Self { kind, scope, query } = self;
        let mut decoder = Decoder::new(kind, settings);
        decoder.keeps_gateway_status = role == Role::Controller;
        let apply = |change| {
            store.lock().apply(kind, &scope, change);
            changed.notify_one();
        };
        watch::list_and_watch(api, query, |key, json| decoder.decode(key, json), apply).await;
    }
}

pub(super) fn resource(kind: ObjectKind) -> Resource {
    match kind {
        ObjectKind::Ingress => Resource::INGRESSES,
        ObjectKind::Service | ObjectKind::GatewayService => Resource::SERVICES,
        ObjectKind::EndpointSlice => Resource::SLICES,
        ObjectKind::GatewayClass => Resource::GATEWAY_CLASSES,
        ObjectKind::Gateway => Resource::GATEWAYS,
        ObjectKind::TlsRoute => Resource::TLS_ROUTES,
        ObjectKind::TcpRoute => Resource::TCP_ROUTES,
        ObjectKind::ReferenceGrant => Resource::GRANTS,
        ObjectKind::Namespace => Resource::NAMESPACES,
    }
}
