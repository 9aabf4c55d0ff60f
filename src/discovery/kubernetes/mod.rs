//! Routes from a cluster, and the fate of the Node that we run on.

mod annotations;
mod api;
mod cluster;
mod decode;
mod election;
mod endpoints;
mod node;
mod objects;
mod status;
mod translate;
mod watch;

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::config::Kubernetes;
use crate::routing::LiveTable;
use crate::vitals::Vitals;
pub(super) use api::Api;
use cluster::Cluster;
use decode::Decoder;
pub(crate) use node::NodeVerdict;
pub(super) use node::follow_node;
use objects::Kind;
use watch::Query;

pub(super) type SharedCluster = Arc<Mutex<Cluster>>;

/// Starts a watch for each kind in each namespace. They signal `changed` as they update the cluster.
pub(super) fn follow_cluster(
    api: &Api,
    settings: &Kubernetes,
    table: &Arc<LiveTable>,
    changed: &Arc<Notify>,
    vitals: &Vitals,
) -> SharedCluster {
    let scopes: Vec<Option<String>> = match &settings.namespaces[..] {
        [] => vec![None],
        namespaces => namespaces.iter().cloned().map(Some).collect(),
    };
    let cluster = Arc::new(Mutex::new(Cluster::new(Kind::ALL.len() * scopes.len())));

    for (kind, scope) in
        Kind::ALL.into_iter().flat_map(|kind| scopes.iter().map(move |s| (kind, s)))
    {
        let query = Query {
            resource: kind.resource(),
            namespace: scope.clone(),
            selector: settings.label_selector.clone().map(|labels| ("labelSelector", labels)),
        };
        let mut decoder = Decoder::new(kind, settings.clone());
        let (cluster, changed, scope) = (cluster.clone(), changed.clone(), scope.clone());
        let watch = watch::follow(
            api.clone(),
            query,
            move |key, json| decoder.decode(key, json),
            move |change| {
                cluster.lock().apply(kind, scope.as_deref(), change);
                changed.notify_one();
            },
        );
        vitals.spawn("Kubernetes watch", watch);
    }

    if let Some(service) = &settings.publish_service {
        let identity = settings.node_name.clone();
        let writer = status::Writer::new(api, service, identity, cluster.clone(), table.clone());
        vitals.spawn("status writer", writer.run());
    }
    cluster
}

#[cfg(test)]
mod tests;
