//! Routes from Kubernetes objects.

mod clusters;
mod decode;
mod endpoints;
mod freshness;
mod gateway;
mod host_lists;
mod ingress_status;
mod model;
mod own_services;
mod purpose;
mod requests;
mod retain;
mod secrets;
mod status;
mod store;
mod translate;
mod watches;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Role;
use crate::config::{Kubernetes, NamespacedName, StartupConfig};
use crate::kube_client::api::Api;
use crate::routing::LiveTable;
use crate::tasks::Tasks;
use clusters::Clusters;
use freshness::Freshness;
pub(super) use model::ClusterRule;
pub(super) use store::{MassRemoval, Store, Translated};
use watches::resource;

pub(super) type SharedStore = Arc<Mutex<Store>>;

/// Starts a watch for each kind in each namespace. They update the store, and then signal `changed`.
pub(super) fn start_watches(
    api: &Api,
    settings: &Kubernetes,
    startup: &StartupConfig,
    role: Role,
    table: &Arc<LiveTable>,
    changed: &Arc<Notify>,
    tasks: &Tasks,
) -> SharedStore {
    let unwatched = own_services::named_by(settings);
    let unwatched = unwatched.filter(|service| !own_services::is_watched(service, settings));
    let settings = &with_default_service(settings, api);
    let watches = watches::all(settings);
    let kinds_and_scopes = watches.iter().map(|watch| (watch.kind, watch.scope.clone()));
    let freshness = Freshness::new(kinds_and_scopes, api.timeout, Instant::now());
    let clusters = Clusters::default();
    let wanted = (role == Role::Proxy).then(|| clusters.wanted_secrets());
    let store = Arc::new(Mutex::new(Store::new(freshness, clusters, settings)));
    for service in unwatched.cloned() {
        let (store, changed) = (store.clone(), changed.clone());
        let follow = own_services::follow(api.clone(), service, settings.clone(), store, changed);
        tasks.spawn("own Service", follow);
    }
    if let Some(wanted) = wanted {
        tasks
            .spawn("Secrets", secrets::follow(api.clone(), wanted, store.clone(), changed.clone()));
    }

    for watch in watches {
        let run = watch.run(api.clone(), settings.clone(), role, store.clone(), changed.clone());
        tasks.spawn("Kubernetes watch", run);
    }

    match (&settings.gateway_api, own_services::named_by(settings).next(), role) {
        (Some(gateways), _, Role::Proxy) => gateway::warn_of_ephemeral_ports(&gateways.ports),
        (Some(gateways), Some(installation), Role::Controller) => {
            let settings = gateway::writer::Settings {
                installation: installation.clone(),
                gateways: gateways.clone(),
                longest_drain: startup.drain.removal_grace + startup.drain.window,
            };
            gateway::writer::start(api, settings, store.clone(), table.clone(), tasks);
        }
        _ => {}
    }
    if let Some(service) = &settings.publish_service {
        let identity = settings.node_name.clone();
        let writer = status::Writer::new(api, service, identity, store.clone(), table.clone());
        tasks.spawn("status writer", writer.run());
    }
    store
}

/// The default is only a guess, so it counts where the watches show it and is never fetched.
fn with_default_service(settings: &Kubernetes, api: &Api) -> Kubernetes {
    let mut settings = settings.clone();
    if own_services::named_by(&settings).next().is_none() {
        let namespace = api.own_namespace().into();
        settings.replica_service = Some(NamespacedName { namespace, name: "messina".into() });
    }
    settings
}

#[cfg(test)]
mod tests;
