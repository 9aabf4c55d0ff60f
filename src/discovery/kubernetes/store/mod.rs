//! Our copy of the watched objects. After a change, only its own namespace is translated again,
//! with those whose routes refer to it.

mod objects;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::clusters::Clusters;
use super::freshness::{Freshness, Scope};
use super::gateway::{self, Dependents, Gateways, MissingKinds};
use super::model::{Body, Object};
use super::own_services::OwnServices;
use super::retain::{self, AddressOwners};
use super::translate::{Translation, translate};
use crate::config::Kubernetes;
use crate::discovery::address_policy::{AddressPolicy, OwnAddresses};
use crate::discovery::clusters::ClusterSpec;
use crate::discovery::ownership::{Claim, ClaimState, Tenants};
use crate::kube_client::watch::{Change, Health, Key};
use crate::routing::{GatewayPorts, Host, ObjectKind, Rejection, SourceLists, TenantMistakes};

pub(in crate::discovery) struct Store {
    namespaces: BTreeMap<Arc<str>, Namespace>,
    /// The namespaces whose objects have changed since they were translated.
    changed: Tenants,
    /// The namespaces with claims that are retained only because the watches are in doubt.
    retaining: Tenants,
    freshness: Freshness,
    /// As it was at the last translation.
    doubt: Doubt,
    /// What the translations were made with.
    policy: AddressPolicy,
    /// The namespaces that are forbidden, or in doubt after a denial.
    denying: Tenants,
    complete_claims: usize,
    /// Namespaces come out of doubt one by one, so their losses add up until none is left in it.
    routes_lost: usize,
    pub(super) clusters: Clusters,
    pub(super) own_services: OwnServices,
    pub(super) gateways: Gateways,
    /// A class, a Gateway or a Gateway's Service has changed since `gateways` was made.
    are_gateways_stale: bool,
    dependents: Dependents,
    missing_kinds: MissingKinds,
}

#[derive(Default)]
struct Namespace {
    objects: BTreeMap<(ObjectKind, Box<str>), Box<Object>>,
    translation: Translation,
}

#[derive(Default)]
struct Doubt {
    covers_all: bool,
    namespaces: Tenants,
}

/// What a call of `Store::translate` did.
pub(in crate::discovery) struct Translated {
    /// Those that ask for something new. Most events concern no route, and leave this empty.
    pub(in crate::discovery) namespaces: Tenants,
    pub(in crate::discovery) has_new_policy: bool,
    /// A namespace has begun or ceased to deny us.
    pub(in crate::discovery) has_new_denials: bool,
    /// A Gateway has gained, lost or changed a port.
    pub(in crate::discovery) has_new_ports: bool,
    pub(in crate::discovery) mass_removal: Option<MassRemoval>,
}

/// Over half of the routes went as a doubt ended, or as their namespaces became forbidden.
pub(in crate::discovery) struct MassRemoval {
    pub(in crate::discovery) lost: usize,
    pub(in crate::discovery) of: usize,
}

impl Store {
    pub(super) fn new(freshness: Freshness, clusters: Clusters, settings: &Kubernetes) -> Self {
        Self {
            namespaces: BTreeMap::new(),
            changed: Tenants::new(),
            retaining: Tenants::new(),
            freshness,
            doubt: Doubt::default(),
            policy: AddressPolicy::default(),
            denying: Tenants::new(),
            complete_claims: 0,
            routes_lost: 0,
            clusters,
            own_services: OwnServices::new(settings),
            gateways: Gateways::none(settings.gateway_api.as_ref().map(|it| it.ports.clone())),
            are_gateways_stale: false,
            dependents: Dependents::default(),
            missing_kinds: MissingKinds::default(),
        }
    }

    pub(super) fn apply(&mut self, kind: ObjectKind, scope: &Scope, change: Change<Object>) {
        match change {
            Change::Updated(key, object) => self.put(kind, key, object),
            Change::Listed(objects) => self.replace(kind, scope, objects),
            Change::Health(health) => self.record_health(kind, scope, health),
        }
    }

    fn put(&mut self, kind: ObjectKind, key: Key, object: Option<Object>) {
        // A Namespace is kept with the objects in it, whose routes depend on its labels.
        let name = if kind == ObjectKind::Namespace { &key.name } else { &key.namespace };
        let namespace = self.namespaces.entry(name.as_str().into());
        self.changed.insert(namespace.key().clone());
        let objects = &mut namespace.or_default().objects;
        let key = (kind, key.name.into());
        let old = objects.remove(&key);
        self.are_gateways_stale |=
            match (old.as_ref().map(|it| &it.body), object.as_ref().map(|it| &it.body)) {
                (Some(Body::Gateway(old)), Some(Body::Gateway(new))) => old.spec != new.spec,
                _ => shapes_gateways(kind),
            };
        objects.extend(object.map(|object| (key, Box::new(object))));
    }

    fn replace(&mut self, kind: ObjectKind, scope: &Scope, objects: Vec<(Key, Object)>) {
        for (name, namespace) in &mut self.namespaces {
            if scope.as_ref().is_none_or(|scope| scope == name) {
                namespace.objects.retain(|(other, _), _| *other != kind);
                self.changed.insert(name.clone());
            }
        }
        for (key, object) in objects {
            self.put(kind, key, Some(object));
        }
        self.are_gateways_stale |= shapes_gateways(kind);
        self.freshness.record_list(kind, scope);
    }

    fn record_health(&mut self, kind: ObjectKind, scope: &Scope, health: Health) {
        self.missing_kinds.record(kind, health);
        let was_forbidden = self.freshness.is_forbidden(kind, scope);
        self.freshness.record_health(kind, scope, health, Instant::now());
        let is_forbidden = self.freshness.is_forbidden(kind, scope);
        if let Some(name) = scope
            && is_forbidden != was_forbidden
        {
            self.changed.insert(name.clone());
            self.are_gateways_stale |= shapes_gateways(kind);
            if is_forbidden {
                tracing::warn!(
                    namespace = &**name,
                    kind = super::resource(kind).plural,
                    "the namespace stays forbidden, so it counts as empty for new clients"
                );
            }
        }
    }

    pub(in crate::discovery) fn is_listed(&self) -> bool {
        self.freshness.is_listed()
    }

    pub(in crate::discovery) fn is_in_doubt(&self) -> bool {
        self.freshness.is_in_doubt()
    }

    /// Brings the claims up to date.
    pub(in crate::discovery) fn translate(&mut self, policy: &AddressPolicy) -> Translated {
        self.missing_kinds.log();
        let has_new_ports = self.index_gateways();
        let policy = policy.with_own_addresses(self.own_addresses());
        let has_new_policy = self.policy != policy;
        if has_new_policy {
            self.policy = policy;
            self.changed.extend(self.namespaces.keys().cloned());
        }
        let doubt = Doubt {
            covers_all: self.is_in_doubt(),
            namespaces: self.freshness.namespaces_in_doubt().cloned().collect(),
        };
        let earlier_doubt = std::mem::replace(&mut self.doubt, doubt);
        let forbidden: Tenants = self.freshness.forbidden_namespaces().cloned().collect();
        let denying = &self.doubt.namespaces | &forbidden;
        let has_new_denials = denying != self.denying;
        self.denying = denying;

        let routes_before = self.routes_lost + self.complete_claims;
        let mut namespaces = std::mem::take(&mut self.changed);
        let dependents = namespaces.iter().flat_map(|name| self.dependents.of_namespace(name));
        namespaces.extend(dependents.cloned().collect::<Vec<_>>());
        namespaces.extend(self.retaining.iter().filter(|it| !self.doubt.covers(it)).cloned());
        namespaces.retain(|name| {
            self.translate_namespace(name, earlier_doubt.covers(name), forbidden.contains(name))
        });
        namespaces.extend(self.withhold_stale_endpoints());
        self.rebuild_clusters(&mut namespaces);
        let mass_removal = self.take_mass_removal(routes_before);
        Translated { namespaces, has_new_policy, has_new_denials, has_new_ports, mass_removal }
    }

    /// Marks the namespaces that a changed Gateway concerns. Returns whether the ports have changed.
    fn index_gateways(&mut self) -> bool {
        if !std::mem::take(&mut self.are_gateways_stale) {
            return false;
        }
        let next = self.gateways.next(self);
        for gateway in next.differences(&self.gateways) {
            self.changed.extend(gateway.object().map(|object| Arc::from(&*object.namespace)));
            self.changed.extend(self.dependents.of_gateway(gateway).cloned());
        }
        self.changed.extend(self.retaining.iter().cloned());
        let previous = std::mem::replace(&mut self.gateways, next);
        previous.ports != self.gateways.ports
    }

    /// Returns whether its translation has changed.
    fn translate_namespace(
        &mut self,
        name: &Arc<str>,
        was_in_doubt: bool,
        is_forbidden: bool,
    ) -> bool {
        let mut of_gateways = gateway::translate(name, self);
        self.dependents.set(name, std::mem::take(&mut of_gateways.dependencies));
        let mut translation = translate(name, &self.objects_in(name), of_gateways, &self.policy);
        let Some(namespace) = self.namespaces.get_mut(name) else { return false };
        let is_in_doubt = self.doubt.covers(name);
        let mut lost = Vec::new();
        if is_in_doubt || was_in_doubt {
            lost = retain::lost_claims(&namespace.translation.claims, &translation.claims);
            // A port that its Gateway has lost may go to another.
            lost.retain(|claim| claim.spec.gateway.iter().all(|it| self.gateways.ports.has(it)));
        }
        // A new replica has no old routes of a forbidden namespace, and we must agree with it.
        if is_in_doubt && !lost.is_empty() && !is_forbidden {
            self.retaining.insert(name.clone());
            retain::restore(&mut translation.claims, lost);
        } else {
            self.retaining.remove(name);
            self.routes_lost += count_complete(lost);
        }

        // An equal translation is dropped, so that the table can share the old one's specs.
        let differs = translation != namespace.translation;
        if differs {
            self.complete_claims -= count_complete(&namespace.translation.claims);
            self.complete_claims += count_complete(&translation.claims);
            namespace.translation = translation;
        }
        if namespace.objects.is_empty() && !self.retaining.contains(name) {
            self.namespaces.remove(name);
        }
        differs
    }

    /// Adds to `changed` the namespaces whose clusters a Secret has changed.
    fn rebuild_clusters(&mut self, changed: &mut Tenants) {
        for name in &*changed | &self.clusters.take_with_new_secrets() {
            let claims = self.namespaces.get(&name).map_or(&[][..], |it| &it.translation.claims);
            if self.clusters.rebuild(&name, claims) {
                changed.insert(name);
            }
        }
    }

    fn take_mass_removal(&mut self, routes_before: usize) -> Option<MassRemoval> {
        let lost = self.routes_lost;
        let is_mass_removal = lost > routes_before / 2;
        if is_mass_removal || (!self.doubt.covers_all && self.doubt.namespaces.is_empty()) {
            self.routes_lost = 0;
        }
        is_mass_removal.then_some(MassRemoval { lost, of: routes_before })
    }

    fn own_addresses(&self) -> OwnAddresses {
        let mut addresses = self.own_services.addresses(|namespace| {
            let objects = self.namespaces.get(namespace).into_iter().flat_map(|it| &it.objects);
            objects.map(|((_, name), object)| (&**name, &**object)).collect()
        });
        addresses.add(&self.gateways.own_addresses);
        addresses
    }

    /// Returns the namespaces in which a retained claim had some.
    fn withhold_stale_endpoints(&mut self) -> Tenants {
        let mut changed = Tenants::new();
        if self.retaining.is_empty() {
            return changed;
        }
        let owners = self.address_owners();
        for (name, namespace) in &mut self.namespaces {
            for claim in &mut namespace.translation.claims {
                if claim.state == ClaimState::Retained && owners.withhold_stale(claim, &self.policy)
                {
                    changed.insert(name.clone());
                }
            }
        }
        changed
    }

    fn address_owners(&self) -> AddressOwners {
        let mut owners = AddressOwners::default();
        for (name, namespace) in &self.namespaces {
            for object in namespace.objects.values() {
                let Body::Slice(slice) = &object.body else { continue };
                for endpoint in &slice.endpoints {
                    owners.add(name, endpoint);
                }
            }
        }
        owners
    }

    fn translation(&self, namespace: &str) -> Option<&Translation> {
        Some(&self.namespaces.get(namespace)?.translation)
    }

    pub(in crate::discovery) fn claims(&self, namespace: &str) -> &[Claim] {
        self.translation(namespace).map_or(&[], |translation| &translation.claims)
    }

    pub(in crate::discovery) fn clusters(&self, namespace: &str) -> &[Arc<ClusterSpec>] {
        self.clusters.specs(namespace)
    }

    /// Whether the first table should wait a moment, so that it serves `/metadata` too.
    pub(in crate::discovery) fn awaits_secrets(&self) -> bool {
        self.clusters.awaits_secrets()
    }

    pub(in crate::discovery) fn rejections(
        &self,
        namespace: &str,
    ) -> impl Iterator<Item = &Rejection> {
        let of_objects = self.translation(namespace).into_iter().flat_map(|it| &it.rejections);
        of_objects.chain(self.clusters.rejections(namespace))
    }

    /// A namespace's lists for the hosts that it has no claim for.
    pub(in crate::discovery) fn unclaimed_lists(&self, namespace: &str) -> &[(Host, SourceLists)] {
        self.translation(namespace).map_or(&[], |translation| &translation.unclaimed_lists)
    }

    pub(in crate::discovery) fn mistakes(&self, namespace: &str) -> Option<Arc<TenantMistakes>> {
        self.translation(namespace)?.mistakes.clone()
    }

    /// The policy that `translate` was last given, with our own Services' and replicas' addresses.
    pub(in crate::discovery) fn policy(&self) -> &AddressPolicy {
        &self.policy
    }

    pub(in crate::discovery) fn denying_namespaces(&self) -> &Tenants {
        &self.denying
    }

    pub(in crate::discovery) fn gateway_ports(&self) -> Arc<GatewayPorts> {
        Arc::clone(&self.gateways.ports)
    }
}

fn shapes_gateways(kind: ObjectKind) -> bool {
    matches!(kind, ObjectKind::GatewayClass | ObjectKind::Gateway | ObjectKind::GatewayService)
}

impl Doubt {
    fn covers(&self, namespace: &str) -> bool {
        self.covers_all || self.namespaces.contains(namespace)
    }
}

/// A route that loses its Service and then its Ingress must count as lost only once.
fn count_complete<'a>(claims: impl IntoIterator<Item = &'a Claim>) -> usize {
    claims.into_iter().filter(|claim| claim.state != ClaimState::Incomplete).count()
}
