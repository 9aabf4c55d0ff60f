//! Reads the store's objects. Those of a kind that their namespace forbids us to read are left out.

use std::sync::Arc;

use super::Store;
use crate::discovery::kubernetes::gateway::model::Route;
use crate::discovery::kubernetes::model::{Body, Object, RouteObject};
use crate::kube_client::selector::Labels;
use crate::routing::{ObjectKind, ObjectRef};

impl Store {
    pub(in crate::discovery::kubernetes) fn namespaces(&self) -> impl Iterator<Item = &Arc<str>> {
        self.namespaces.keys()
    }

    /// With their names, in order of kind and name.
    pub(in crate::discovery::kubernetes) fn objects_in(
        &self,
        namespace: &str,
    ) -> Vec<(&str, &Object)> {
        let kinds = ObjectKind::CORE.into_iter().chain(ObjectKind::OF_GATEWAYS);
        kinds.flat_map(|kind| self.objects_of(namespace, kind)).collect()
    }

    pub(in crate::discovery::kubernetes) fn of_kind<'s>(
        &'s self,
        namespace: &str,
        kind: ObjectKind,
    ) -> impl Iterator<Item = (&'s str, &'s Body)> + use<'s> {
        self.objects_of(namespace, kind).map(|(name, object)| (name, &object.body))
    }

    pub(in crate::discovery::kubernetes) fn everywhere(
        &self,
        kind: ObjectKind,
    ) -> impl Iterator<Item = (&str, &Body)> {
        self.namespaces().flat_map(move |namespace| self.of_kind(namespace, kind))
    }

    pub(in crate::discovery::kubernetes) fn gateway_routes(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = &Route> {
        let tcp = self.of_kind(namespace, ObjectKind::TcpRoute);
        self.of_kind(namespace, ObjectKind::TlsRoute).chain(tcp).filter_map(
            |(_, body)| match body {
                Body::GatewayRoute(route) => Some(&**route),
                _ => None,
            },
        )
    }

    pub(in crate::discovery::kubernetes) fn labels_of(&self, namespace: &str) -> Option<&Labels> {
        match self.of_kind(namespace, ObjectKind::Namespace).next()? {
            (_, Body::Namespace(labels)) => Some(labels),
            _ => None,
        }
    }

    pub(in crate::discovery::kubernetes) fn route_objects(
        &self,
    ) -> impl Iterator<Item = &RouteObject> {
        let objects = self.namespaces.values().flat_map(|namespace| namespace.objects.values());
        objects.filter_map(|object| object.route_object.as_deref())
    }

    pub(in crate::discovery::kubernetes) fn route_object(
        &self,
        object: &ObjectRef,
    ) -> Option<&RouteObject> {
        let objects = &self.namespaces.get(&*object.namespace)?.objects;
        objects.get(&(object.kind, object.name.clone()))?.route_object.as_deref()
    }

    /// Whether it forbids us to read any kind.
    pub(in crate::discovery::kubernetes) fn is_forbidden(&self, namespace: &str) -> bool {
        self.denying.contains(namespace)
            && self.freshness.forbidden_namespaces().any(|it| &**it == namespace)
    }

    fn objects_of<'s>(
        &'s self,
        namespace: &str,
        kind: ObjectKind,
    ) -> impl Iterator<Item = (&'s str, &'s Object)> + use<'s> {
        let found = self.namespaces.get_key_value(namespace);
        let readable =
            found.filter(|(name, _)| !self.freshness.is_forbidden(kind, &Some(Arc::clone(name))));
        let from_first = readable
            .into_iter()
            .flat_map(move |(_, it)| it.objects.range((kind, Box::default())..));
        from_first
            .take_while(move |((own, _), _)| *own == kind)
            .map(|((_, name), object)| (&**name, &**object))
    }
}
