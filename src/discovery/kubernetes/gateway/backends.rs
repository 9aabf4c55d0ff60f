//! From a route's backendRefs to Services, in its own namespace or by a ReferenceGrant. It is pure.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use super::model::{BackendRef, Grant, Route};
use crate::discovery::kubernetes::endpoints::{Target, Targets};
use crate::discovery::kubernetes::model::{Body, Delivery, PortRef, Service};
use crate::discovery::kubernetes::store::Store;
use crate::routing::{GatewayPort, ObjectKind, Protocol, RejectionKind};

/// Finds the backends of one namespace's routes.
pub(super) struct Resolver<'a> {
    store: &'a Store,
    /// The namespaces in which the routes may use some Service.
    targets: HashMap<&'a str, Targets<'a>>,
}

/// One backendRef.
pub(super) struct Share<'a> {
    pub(super) weight: u32,
    pub(super) backend: Result<Backend<'a>, RejectionKind>,
}

pub(super) struct Backend<'a> {
    pub(super) target: Target<'a>,
    pub(super) service: &'a Service,
    pub(super) delivery: Delivery,
    port: u16,
}

impl<'a> Resolver<'a> {
    pub(super) fn new(store: &'a Store, routes: impl Iterator<Item = &'a Route>) -> Self {
        let mut targets = HashMap::new();
        for route in routes {
            for namespace in route.backends.iter().map(|reference| &*reference.namespace) {
                if namespace == route.namespace()
                    || grants(store, route, namespace).next().is_some()
                {
                    targets
                        .entry(namespace)
                        .or_insert_with(|| Targets::new(&store.objects_in(namespace)));
                }
            }
        }
        Self { store, targets }
    }

    /// The pods of all the Services that the route may use, in the other namespaces that it names.
    pub(super) fn granted_pods(&self, route: &Route) -> HashSet<IpAddr> {
        let named: BTreeSet<_> = route.backends.iter().map(|it| &*it.namespace).collect();
        let mut pods = HashSet::new();
        for namespace in named.into_iter().filter(|it| *it != route.namespace()) {
            let slices = self.targets.get(namespace).into_iter().flat_map(|it| &it.slices);
            let granted = slices.filter(|(service, _)| self.permits(route, namespace, service));
            pods.extend(
                granted.flat_map(|(_, slices)| slices).flat_map(|it| &it.endpoints).map(|it| it.ip),
            );
        }
        pods
    }

    pub(super) fn shares<'r>(&'r self, route: &'r Route) -> Vec<Share<'r>> {
        let mut sends_header = None;
        let share = |reference: &'r BackendRef| {
            // One route has one answer to this, and the wrong one would break the handshake.
            let agrees = |backend: Backend<'r>| {
                let own = backend.delivery.sends_proxy_header();
                match *sends_header.get_or_insert(own) == own {
                    true => Ok(backend),
                    false => {
                        Err(RejectionKind::MixedProxyProtocol { service: reference.name.clone() })
                    }
                }
            };
            Share {
                weight: reference.weight,
                backend: self.resolve(route, reference).and_then(agrees),
            }
        };
        route.backends.iter().map(share).collect()
    }

    fn resolve<'r>(
        &'r self,
        route: &Route,
        reference: &'r BackendRef,
    ) -> Result<Backend<'r>, RejectionKind> {
        let BackendRef { other_kind, namespace, name, port, .. } = reference;
        if let Some(kind) = other_kind {
            return Err(RejectionKind::UnsupportedBackend { kind: kind.clone() });
        }
        let targets =
            self.targets.get(&**namespace).filter(|_| self.permits(route, namespace, name));
        let Some(target) = targets.map(|targets| targets.get(name)) else {
            let (namespace, service) = (namespace.clone(), name.clone());
            return Err(RejectionKind::NoReferenceGrant { namespace, service });
        };
        let service = target.usable_service()?;
        if service.port(&PortRef::Number(*port)).is_none() {
            let port = port.to_string();
            return Err(RejectionKind::NoServicePort { service: name.clone(), port });
        }
        let mut delivery = route.settings.delivery.over(Some(&service.settings.delivery));
        // A grant is for the Service as its owner has set it up, and not for its pods' other ports.
        if **namespace != *route.namespace() {
            delivery =
                Delivery { is_invalid: delivery.is_invalid, ..service.settings.delivery.clone() };
        }
        Ok(Backend { target, service, delivery, port: *port })
    }

    fn permits(&self, route: &Route, namespace: &str, service: &str) -> bool {
        let covers = |grant: &Grant| {
            grant.to.iter().any(|name| name.as_deref().is_none_or(|name| name == service))
        };
        namespace == route.namespace() || grants(self.store, route, namespace).any(covers)
    }
}

/// A namespace's grants to this route's kind and namespace.
fn grants<'a>(
    store: &'a Store,
    route: &'a Route,
    namespace: &str,
) -> impl Iterator<Item = &'a Grant> + use<'a> {
    let is_for_route =
        |(kind, name): &(ObjectKind, Box<str>)| *kind == route.kind && **name == *route.namespace();
    store.of_kind(namespace, ObjectKind::ReferenceGrant).filter_map(move |(_, body)| match body {
        Body::Grant(grant) if grant.from.iter().any(is_for_route) => Some(&**grant),
        _ => None,
    })
}

impl Backend<'_> {
    /// As for an Ingress, annotations may choose another port for the clients that come by name.
    pub(super) fn port_for(&self, listener: &GatewayPort) -> PortRef {
        let Delivery { listener_ports, backend_port, .. } = &self.delivery;
        let of_listener = listener_ports.iter().find(|(port, _)| *port == listener.port);
        let annotated =
            of_listener.map(|(_, port)| port.clone()).or(backend_port.map(PortRef::Pod));
        annotated
            .filter(|_| listener.protocol == Protocol::Tls)
            .unwrap_or(PortRef::Number(self.port))
    }
}
