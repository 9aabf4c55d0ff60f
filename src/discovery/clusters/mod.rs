//! Clusters that find their own nodes. The publisher gives them their specs, and takes their routes.

mod access;
mod asker;
mod dials;
mod files;
mod follower;
mod membership;
mod source_lists;
mod spec;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashSet;
use rustix::process::{Resource, getrlimit};
use tokio::sync::Notify;

use super::address_policy::AddressPolicy;
use super::ownership::{Claim, Tenants};
use crate::config::{ClusterFiles, StartupConfig};
use crate::routing::{ClusterNode, RouteKey, RouteKind, RouteSpec, Source, Table, TenantSpec};
use dials::Sockets;
pub(crate) use files::credential_faults;
use follower::{Author, CredentialSource, Follower};
pub(super) use source_lists::restrict_written_nodes;
pub(super) use spec::{ClusterSpec, Credentials, LoginSpec, MetadataSpec, Reach, Secret};

/// The routes that the clusters add. On Kubernetes, the store has the domain's claim already.
#[derive(Default)]
pub(super) struct ClusterRoutes {
    pub(super) statics: Vec<Arc<RouteSpec>>,
    pub(super) claims: Vec<Claim>,
}

/// What a predecessor knows of one cluster.
pub(crate) struct LearntCluster {
    pub(crate) tenant: String,
    /// With the listener's port, if it has one.
    pub(crate) domain: String,
    pub(crate) learnt: LearntNodes,
}

pub(crate) struct LearntNodes {
    pub(crate) nodes: Vec<ClusterNode>,
    /// The seeds, as written, that chose these nodes' cluster.
    pub(crate) chosen_by: Option<BTreeSet<String>>,
    pub(crate) datacenter: Option<String>,
}

/// A cluster that the administrator wrote.
pub(super) struct StaticCluster {
    /// The domain's, with the seeds' addresses as its endpoints.
    pub(super) route: RouteSpec,
    pub(super) written_seeds: BTreeSet<String>,
    pub(super) files: ClusterFiles,
}

pub(super) struct Followers {
    /// With another tenant or source, a domain is another cluster, and nothing that was learnt
    /// carries over.
    by_tenant: BTreeMap<Arc<str>, BTreeMap<(Source, RouteKey), Follower>>,
    /// The tenants with a node that has yet to answer or fail for the first time.
    awaiting: Tenants,
    sockets: Arc<Sockets>,
    /// Otherwise no file is read and no node is dialled.
    asks: bool,
    has_metadata_listener: bool,
    changed: Arc<Notify>,
}

impl Followers {
    pub(super) fn new(startup: &StartupConfig, asks: bool, changed: Arc<Notify>) -> Self {
        let descriptor_limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self {
            by_tenant: BTreeMap::new(),
            awaiting: Tenants::new(),
            sockets: Arc::new(Sockets::new(descriptor_limit.min(i32::MAX as u64) as usize)),
            asks,
            has_metadata_listener: startup.metadata_listen.is_some(),
            changed,
        }
    }

    /// Follows these clusters of a tenant, and none of its others.
    pub(super) fn follow<'a>(
        &mut self,
        tenant: &Arc<str>,
        statics: &[StaticCluster],
        objects: impl Iterator<Item = &'a Arc<ClusterSpec>>,
        policy: &Arc<AddressPolicy>,
    ) {
        let statics = statics.iter().map(|StaticCluster { route, written_seeds, files }| {
            let credentials = CredentialSource::Files(files.clone());
            (route, written_seeds, Reach::Reported, Author::Administrator, credentials)
        });
        let unwritten = BTreeSet::new();
        let objects = objects.map(|spec| {
            let credentials = CredentialSource::Given(spec.credentials.clone());
            (
                &spec.route,
                &unwritten,
                spec.reach,
                Author::Tenant { created: spec.created },
                credentials,
            )
        });
        let mut previous = self.by_tenant.remove(tenant).unwrap_or_default();
        for (route, written_seeds, reach, author, credentials) in statics.chain(objects) {
            let id = (route.source.clone(), route.key.clone());
            let new =
                || Follower::new(route, reach, author, self.sockets.clone(), self.changed.clone());
            let mut follower = previous.remove(&id).unwrap_or_else(new);
            follower.author = author;
            follower.set_route(route, written_seeds, policy);
            if self.asks {
                follower.set_credentials(credentials);
            }
            self.by_tenant.entry(tenant.clone()).or_default().insert(id, follower);
        }
    }

    pub(super) fn inherit(&self, learnt: &[LearntCluster]) {
        for LearntCluster { tenant, domain, learnt } in learnt {
            let same = self.of(tenant).filter(|((_, key), _)| key.to_string() == *domain);
            same.for_each(|(_, follower)| follower.inherit(learnt));
        }
    }

    /// Takes in what the clusters' tasks have found. Returns the tenants that have news.
    pub(super) fn refresh(&mut self) -> Tenants {
        let mut with_news = Tenants::new();
        for (tenant, followers) in &mut self.by_tenant {
            for follower in followers.values_mut() {
                if follower.refresh() {
                    with_news.insert(tenant.clone());
                }
            }
        }
        with_news
    }

    pub(super) fn routes_of(&self, tenant: &str) -> impl Iterator<Item = &Arc<RouteSpec>> {
        self.of(tenant).flat_map(|(_, follower)| &follower.routes)
    }

    /// In order of source, so that `--cluster` beats the file.
    pub(super) fn routes(&self, tenants: &Tenants) -> ClusterRoutes {
        let mut followers: Vec<_> = tenants.iter().flat_map(|tenant| self.of(tenant)).collect();
        followers.sort_by_key(|(id, _)| *id);
        let mut all = ClusterRoutes::default();
        for (_, follower) in followers {
            let routes = follower.routes.iter().cloned();
            match follower.author {
                Author::Administrator => all.statics.extend(routes),
                Author::Tenant { created } => {
                    all.claims.extend(routes.skip(1).map(|spec| Claim::new(created, spec)))
                }
            }
        }
        all
    }

    /// Asks the clusters whose domain the tenant has been given, and adds what is known of them.
    pub(super) fn serve(
        &mut self,
        tenant: &Arc<str>,
        spec: &mut TenantSpec,
        own_ports: &BTreeMap<u16, Arc<str>>,
    ) {
        self.awaiting.remove(tenant);
        let Some(followers) = self.by_tenant.get_mut(tenant) else { return };
        let own_port = own_ports.iter().find_map(|(port, it)| (it == tenant).then_some(*port));
        let domains = spec.routes.iter().filter(|route| route.kind == RouteKind::Cluster);
        let domains: HashSet<_> = domains.map(|route| (&route.source, &route.key)).collect();
        for ((source, key), follower) in followers {
            if !domains.contains(&(source, key)) {
                follower.stop_asking();
                continue;
            }
            follower.ask();
            spec.rejections.extend(follower.rejections(self.has_metadata_listener));
            spec.clusters.extend(follower.describe(own_port));
            if follower.awaits_first_answer() {
                self.awaiting.insert(tenant.clone());
            }
        }
    }

    /// Adds to a table what holds for all the clusters together.
    pub(super) fn summarise(&self, table: &mut Table) {
        let followers = || self.by_tenant.values().flat_map(BTreeMap::values);
        let addresses = followers().map(Follower::asked_addresses).sum();
        table.cluster_sockets = self.sockets.needed_for(table.clusters.size(), addresses);
        table.awaits_clusters = !self.awaiting.is_empty();
        // A static cluster counts even while its files are unread or broken.
        table.lacks_metadata_listener = !self.has_metadata_listener
            && (followers().any(Follower::has_metadata_files)
                || table.clusters.values().any(|cluster| cluster.metadata.is_some()));
    }

    fn of(&self, tenant: &str) -> impl Iterator<Item = (&(Source, RouteKey), &Follower)> {
        self.by_tenant.get(tenant).into_iter().flatten()
    }
}
