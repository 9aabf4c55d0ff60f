//! Which namespaces to translate again when a Gateway, or another namespace, changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::discovery::ownership::Tenants;
use crate::routing::Source;

#[derive(Default)]
pub(crate) struct Dependents {
    by_namespace: BTreeMap<Arc<str>, BTreeSet<Dependency>>,
    by_dependency: BTreeMap<Dependency, Tenants>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dependency {
    Parent(Source),
    /// A namespace in which a route has a backend, or that is forbidden to us.
    Backends(Box<str>),
}

impl Dependents {
    pub(crate) fn set(&mut self, namespace: &Arc<str>, dependencies: BTreeSet<Dependency>) {
        let old = self.by_namespace.remove(namespace).unwrap_or_default();
        for gone in old.difference(&dependencies) {
            let Some(dependents) = self.by_dependency.get_mut(gone) else { continue };
            dependents.remove(namespace);
            if dependents.is_empty() {
                self.by_dependency.remove(gone);
            }
        }
        for new in dependencies.difference(&old) {
            self.by_dependency.entry(new.clone()).or_default().insert(namespace.clone());
        }
        if !dependencies.is_empty() {
            self.by_namespace.insert(namespace.clone(), dependencies);
        }
    }

    pub(crate) fn of_gateway(&self, gateway: &Source) -> impl Iterator<Item = &Arc<str>> {
        self.by_dependency.get(&Dependency::Parent(gateway.clone())).into_iter().flatten()
    }

    pub(crate) fn of_namespace(&self, namespace: &str) -> impl Iterator<Item = &Arc<str>> {
        self.by_dependency.get(&Dependency::Backends(namespace.into())).into_iter().flatten()
    }
}
