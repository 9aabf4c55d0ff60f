//! Follows one cluster: runs its tasks, and makes its routes from what they find.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::LearntNodes;
use super::access::{Access, Target};
use super::asker::Asker;
use super::dials::{Dials, Lane, Sockets};
use super::files;
use super::membership::{Answer, Membership, View};
use super::spec::{ClusterSpec, Credentials, Reach};
use crate::config::ClusterFiles;
use crate::cql_client::Client;
use crate::discovery::address_policy::AddressPolicy;
use crate::routing::{
    Cluster, ClusterNode, ClusterState, Endpoint, Rejection, RejectionKind, Role, RouteKey,
    RouteKind, RouteSpec,
};

/// A listing names no more seeds than this.
const MAX_SEED_ERRORS: usize = 3;

pub(super) struct Follower {
    /// The domain's route as its source gave it, with the seeds as its endpoints.
    seed_route: RouteSpec,
    reach: Reach,
    written_seeds: BTreeSet<String>,
    pub(super) author: Author,
    policy: Option<Arc<AddressPolicy>>,
    credential_source: Option<(Target, CredentialSource)>,
    shared: Arc<Shared>,
    file_reader: Option<Task>,
    /// By address and pod.
    askers: BTreeMap<(SocketAddr, Option<Arc<str>>), Task>,
    /// The one that the askers have.
    client: Option<Arc<Client>>,
    view: View,
    /// The domain's, and then each node's.
    pub(super) routes: Vec<Arc<RouteSpec>>,
}

/// Who asked for a cluster.
#[derive(Clone, Copy)]
pub(super) enum Author {
    Administrator,
    /// With the age of its Kubernetes object, by which rival claims are settled.
    Tenant {
        created: SystemTime,
    },
}

/// Where a cluster's credentials come from.
#[derive(PartialEq)]
pub(super) enum CredentialSource {
    Files(ClusterFiles),
    Given(Result<Credentials, String>),
}

/// What a cluster's tasks write to.
pub(super) struct Shared {
    membership: Mutex<Membership>,
    /// `None` until the credentials have been read.
    access: Mutex<Option<Access>>,
    pub(super) dials: Dials,
    has_news: AtomicBool,
    /// Wakes the publisher.
    changed: Arc<Notify>,
}

/// It ends when it is dropped.
struct Task(JoinHandle<()>);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Follower {
    pub(super) fn new(
        route: &RouteSpec,
        reach: Reach,
        author: Author,
        sockets: Arc<Sockets>,
        changed: Arc<Notify>,
    ) -> Self {
        let shared = Shared {
            membership: Mutex::new(Membership::new(reach)),
            access: Mutex::default(),
            dials: Dials::new(sockets),
            has_news: AtomicBool::new(true),
            changed,
        };
        Self {
            seed_route: route.clone(),
            reach,
            written_seeds: BTreeSet::new(),
            author,
            policy: None,
            credential_source: None,
            shared: Arc::new(shared),
            file_reader: None,
            askers: BTreeMap::new(),
            client: None,
            view: View::default(),
            routes: Vec::new(),
        }
    }

    pub(super) fn set_route(
        &mut self,
        route: &RouteSpec,
        written_seeds: &BTreeSet<String>,
        policy: &Arc<AddressPolicy>,
    ) {
        if self.written_seeds == *written_seeds
            && self.seed_route == *route
            && self.policy.as_ref() == Some(policy)
        {
            return;
        }
        self.seed_route = route.clone();
        self.written_seeds = written_seeds.clone();
        self.policy = Some(policy.clone());
        self.shared.membership.lock().configure(&route.endpoints, written_seeds, policy.clone());
        self.shared.has_news.store(true, Relaxed);
    }

    /// Nothing is kept from other settings: a `clientCa` that can't be read must not leave
    /// `/metadata` open.
    pub(super) fn set_credentials(&mut self, credential_source: CredentialSource) {
        let Some(target) = Target::of(&self.seed_route) else { return };
        let next = (target, credential_source);
        if self.credential_source.as_ref() == Some(&next) {
            return;
        }
        match self.credential_source.insert(next) {
            (target, CredentialSource::Files(files)) => {
                let shared = Arc::clone(&self.shared);
                let apply = move |access| shared.set_access(access, None);
                let reader = files::follow(files.clone(), target.clone(), apply);
                self.file_reader = Some(Task(tokio::spawn(reader)));
            }
            (target, CredentialSource::Given(Ok(credentials))) => {
                self.shared.set_access(Access::new(target, credentials), None);
            }
            (_, CredentialSource::Given(Err(why))) => {
                self.shared.set_access(Access::default(), Some(why))
            }
        }
    }

    pub(super) fn inherit(&self, learnt: &LearntNodes) {
        self.shared.membership.lock().inherit(learnt);
        self.shared.has_news.store(true, Relaxed);
    }

    /// Takes in what the tasks have found. Returns whether there was anything.
    pub(super) fn refresh(&mut self) -> bool {
        if !self.shared.has_news.swap(false, Relaxed) {
            return false;
        }
        let view = self.shared.membership.lock().view();
        if self.credential_source.is_some() {
            self.log_change(&view);
        }
        self.view = view;
        let nodes = self.view.nodes.iter().filter_map(|node| self.node_route(node));
        self.routes = std::iter::once(self.domain_route()).chain(nodes).map(Arc::new).collect();
        true
    }

    /// Starts and ends askers, so that each address has one.
    pub(super) fn ask(&mut self) {
        let client = self.shared.access.lock().as_ref().and_then(|access| access.client.clone());
        if client.as_ref().map(Arc::as_ptr) != self.client.as_ref().map(Arc::as_ptr) {
            self.askers.clear();
            self.client = client;
        }
        let Some(client) = &self.client else { return };
        let wanted = self.shared.membership.lock().addresses();
        self.askers.retain(|key, _| wanted.contains(key));
        for key @ (address, _) in wanted {
            self.askers.entry(key).or_insert_with(|| {
                let (client, cluster) = (client.clone(), self.shared.clone());
                let proxy_protocol = self.seed_route.proxy_protocol;
                let asker = Asker { address, proxy_protocol, client, cluster };
                Task(tokio::spawn(asker.run()))
            });
        }
    }

    pub(super) fn asked_addresses(&self) -> usize {
        self.askers.len()
    }

    pub(super) fn has_metadata_files(&self) -> bool {
        matches!(
            &self.credential_source,
            Some((_, CredentialSource::Files(ClusterFiles { metadata: Some(_), .. })))
        )
    }

    pub(super) fn stop_asking(&mut self) {
        self.askers.clear();
    }

    pub(super) fn awaits_first_answer(&self) -> bool {
        self.credential_source.is_some() && self.shared.membership.lock().awaits_first_answer()
    }

    pub(super) fn describe(&self, own_port: Option<u16>) -> Option<Cluster> {
        let View { state, error, nodes, datacenter, chosen_by, .. } = &self.view;
        let access = self.shared.access.lock();
        Some(Cluster {
            route: self.routes.first()?.clone(),
            state: *state,
            error: error.clone().or_else(|| self.seed_trouble()),
            nodes: nodes.clone(),
            default_datacenter: datacenter.clone(),
            chosen_by: chosen_by.clone(),
            own_port,
            metadata: access.as_ref().and_then(|access| access.metadata.clone()),
            login_expiries: access.as_ref().map(|access| access.login_expiries).unwrap_or_default(),
        })
    }

    pub(super) fn rejections(&self, has_metadata_listener: bool) -> Vec<Rejection> {
        let mut kinds = self.view.rejections.clone();
        if let Some(domain) = self.seed_route.key.host()
            && let Some(access) = &*self.shared.access.lock()
        {
            kinds.extend(access.rejections(domain));
            if let Some(datacenter) = access.metadata.as_ref().and_then(|it| it.datacenter.clone())
                && !self.view.nodes.is_empty()
                && self.view.nodes.iter().all(|node| node.datacenter != datacenter)
            {
                kinds.push(RejectionKind::UnknownDatacenter { domain: domain.clone(), datacenter });
            }
            if access.metadata.is_some() && !has_metadata_listener {
                kinds
                    .push(RejectionKind::ClusterWithoutMetadataListener { domain: domain.clone() });
            }
        }
        kinds.into_iter().map(|kind| Rejection::about(&self.seed_route, kind)).collect()
    }

    fn seed_trouble(&self) -> Option<String> {
        let unresolved = self.seed_route.unresolved.iter();
        let unresolved = unresolved.map(|name| format!("seed {name} has no address"));
        let mut errors: Vec<_> = unresolved.chain(self.view.seed_errors.iter().cloned()).collect();
        if errors.len() > MAX_SEED_ERRORS {
            let more = errors.split_off(MAX_SEED_ERRORS).len();
            errors.push(format!("and {more} more"));
        }
        (!errors.is_empty()).then(|| errors.join("; "))
    }

    /// The nodes that answer come first, and then the other nodes and seeds.
    fn domain_route(&self) -> RouteSpec {
        let mut route = self.seed_route.clone();
        if self.reach == Reach::Seeds {
            return route;
        }
        let is_fresh = self.view.state == ClusterState::Fresh;
        let role = |is_up| if is_up || !is_fresh { Role::Preferred } else { Role::Fallback };
        let mut roles: BTreeMap<_, _> =
            route.endpoints.iter().map(|seed| (seed.address, seed.role.max(role(false)))).collect();
        for node in &self.view.nodes {
            roles
                .extend(node.endpoints.iter().map(|endpoint| (endpoint.address, role(node.is_up))));
        }
        let endpoint = |(address, role)| Endpoint { role, ..SocketAddr::into(address) };
        route.endpoints = roles.into_iter().map(endpoint).collect();
        route
    }

    fn node_route(&self, node: &ClusterNode) -> Option<RouteSpec> {
        let RouteSpec { key: RouteKey::Name(domain, port), tenant, source, .. } = &self.seed_route
        else {
            return None;
        };
        let key = RouteKey::Name(node.name_under(domain)?, *port);
        Some(RouteSpec {
            kind: RouteKind::Node,
            cluster: self.seed_route.cluster.clone(),
            proxy_protocol: self.seed_route.proxy_protocol,
            source_lists: self.seed_route.source_lists.clone(),
            endpoints: node.endpoints.clone(),
            ..RouteSpec::new(key, tenant.clone(), source.clone())
        })
    }

    fn log_change(&self, next: &View) {
        let domain = &self.seed_route.key;
        let ids = |view: &View| view.nodes.iter().map(|node| node.host_id).collect::<Vec<_>>();
        let is_fault = |error: &String| !error.ends_with(ClusterSpec::UNREAD);
        match &next.error {
            Some(error) if is_fault(error) && !self.view.error.as_ref().is_some_and(is_fault) => {
                tracing::warn!(%domain, error, "can't ask a cluster for its nodes");
            }
            None if next.state == ClusterState::Fresh
                && (self.view.state != next.state || ids(&self.view) != ids(next)) =>
            {
                tracing::info!(%domain, nodes = next.nodes.len(), "learnt a cluster's nodes");
            }
            _ => {}
        }
    }
}

impl Shared {
    pub(super) fn wants_peers_of(&self, address: SocketAddr) -> bool {
        self.membership.lock().wants_peers_of(address)
    }

    pub(super) fn lane_of(&self, address: SocketAddr, has_hung: bool) -> Lane {
        self.membership.lock().lane_of(address, has_hung)
    }

    pub(super) fn can_wait(&self, address: SocketAddr) -> bool {
        self.membership.lock().can_wait(address)
    }

    pub(super) fn record(&self, address: SocketAddr, answer: Result<Answer, String>) {
        let has_changed = self.membership.lock().record(address, answer);
        if has_changed {
            self.announce();
        }
    }

    fn set_access(&self, access: Access, why_withheld: Option<&String>) {
        let login_error = access.login_error.as_ref().filter(|_| access.client.is_none());
        self.membership.lock().set_obstacle(why_withheld.or(login_error).cloned());
        *self.access.lock() = Some(access);
        self.announce();
    }

    fn announce(&self) {
        self.has_news.store(true, Relaxed);
        self.changed.notify_one();
    }
}
