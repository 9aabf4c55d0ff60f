//! With `--publish-service`: Ingress status addresses, and Events for refused objects.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use hyper::Method;
use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};

use super::ingress_status::{Change, Planner, field_manager};
use super::{SharedStore, Store, resource};
use crate::config::NamespacedName;
use crate::kube_client::api::{Api, ApiError, Resource};
use crate::kube_client::election::{Election, Leadership};
use crate::kube_client::lease::LeaseClient;
use crate::routing::{LiveTable, ObjectRef, RejectionKind, Source};

/// Each follower reads the Lease once in this time. On 5,000 nodes that is some 100 calls a second.
const LEASE_DURATION: Duration = Duration::from_secs(60);

/// How soon a new Ingress gets its address.
const ROUND: Duration = Duration::from_secs(2);

/// Long enough that every replica's retries add little to an API server's trouble.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(10);

/// With `ROUND`, this keeps to 50 writes a second.
const MAX_WRITES_PER_ROUND: usize = 100;

/// The API server forgets an Event after an hour.
const REPEAT_EVENT: Duration = Duration::from_secs(50 * 60);

pub(super) struct Writer {
    api: Api,
    service: NamespacedName,
    election: Election,
    store: SharedStore,
    table: Arc<LiveTable>,
    /// When each rejection that has had an Event is due another.
    next_event: HashMap<Subject, Instant>,
    planner: Planner,
    was_leader: Option<bool>,
}

/// What an Event is about. Several routes of one object may be refused in the same words.
type Subject = (Source, RejectionKind);

struct Write {
    method: Method,
    path: String,
    body: Value,
}

impl Writer {
    /// A successor on the same node has the same identity, and so keeps the Lease.
    pub(super) fn new(
        api: &Api,
        service: &NamespacedName,
        node_name: Option<String>,
        store: SharedStore,
        table: Arc<LiveTable>,
    ) -> Self {
        let lease = LeaseClient::new(api, service.clone(), Resource::SERVICES.path_of(service));
        let election = Election::new(lease, node_name, LEASE_DURATION);
        Self {
            api: api.clone(),
            service: service.clone(),
            election,
            store,
            table,
            next_event: HashMap::new(),
            planner: Planner::default(),
            was_leader: None,
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let pause = match self.run_election().await {
                Ok(pause) => pause,
                Err(error) => {
                    tracing::warn!("can't publish status: {error}");
                    PAUSE_AFTER_ERROR
                }
            };
            // The jitter keeps the followers from all asking at once.
            tokio::time::sleep(pause.mul_f64(1.0 + fastrand::f64() / 4.0)).await;
        }
    }

    /// Writes for a while if we hold the Lease. Returns how long to wait before asking again.
    async fn run_election(&mut self) -> Result<Duration, ApiError> {
        let leadership = self.election.try_acquire().await?;
        self.log_role(matches!(leadership, Leadership::Leader));
        match leadership {
            Leadership::Follower(remaining) => Ok(remaining),
            Leadership::Leader => {
                self.lead(Instant::now() + LEASE_DURATION / 3).await?;
                Ok(Duration::ZERO)
            }
        }
    }

    fn log_role(&mut self, is_leader: bool) {
        if self.was_leader == Some(is_leader) {
            return;
        }
        self.was_leader = Some(is_leader);
        if is_leader {
            tracing::info!("this replica writes status and Events");
        } else {
            tracing::info!("another replica writes status and Events");
        }
    }

    /// An object that can't be written does not hold up the others. The last such error is returned.
    async fn lead(&mut self, until: Instant) -> Result<(), ApiError> {
        let mut outcome = Ok(());
        while Instant::now() < until {
            for (subject, event) in self.events() {
                let written = self.write(event).await?;
                let pause = if written.is_ok() { REPEAT_EVENT } else { PAUSE_AFTER_ERROR };
                self.next_event.insert(subject, Instant::now() + pause);
                outcome = written.and(outcome);
            }
            match self.addresses().await {
                Ok(addresses) => {
                    for change in self.status_changes(&addresses) {
                        outcome = self.write_status(change).await?.and(outcome);
                    }
                }
                Err(error) => outcome = Err(error),
            }
            tokio::time::sleep(ROUND).await;
        }
        outcome
    }

    /// The inner error is the server's refusal of this one write. The outer means that the server
    /// is out of reach, so that further writes are pointless.
    async fn write(
        &self,
        Write { method, path, body }: Write,
    ) -> Result<Result<(), ApiError>, ApiError> {
        match self.api.write(method, &path, &body).await {
            Ok(()) => Ok(Ok(())),
            Err(refusal @ ApiError::Refused(_)) => Ok(Err(refusal)),
            Err(error) => Err(error),
        }
    }

    async fn addresses(&self) -> Result<Vec<String>, ApiError> {
        self.api.get(&Resource::SERVICES.path_of(&self.service)).await.map(addresses_of)
    }

    fn status_changes(&mut self, addresses: &[String]) -> Vec<Change> {
        // The publisher holds this lock while it makes a table, so the table is read second.
        let store = self.store.lock();
        let table = self.table.load();
        let is_in_doubt = table.built.is_none() || self.table.is_in_doubt();
        let mut changes = self.planner.plan(store.route_objects(), &table, is_in_doubt, addresses);
        // Shuffled, so that objects that can't be written don't fill every round.
        fastrand::shuffle(&mut changes);
        changes.truncate(MAX_WRITES_PER_ROUND);
        changes
    }

    async fn write_status(&mut self, change: Change) -> Result<Result<(), ApiError>, ApiError> {
        let Change { source, entries, removal } = change;
        let Some(ObjectRef { namespace, name, .. }) = source.object() else { return Ok(Ok(())) };
        let mut body = json!({"status": {"loadBalancer": {"ingress": entries}}});
        let mut manager = field_manager(&self.service);
        if let Some(removal) = &removal {
            body["metadata"] = json!({"resourceVersion": removal.resource_version});
            // What is left is not ours, and must not be recorded as such.
            manager = "messina-removal".into();
        }
        let ingresses = Resource::INGRESSES.path(Some(namespace));
        let path = format!("{ingresses}/{name}/status?fieldManager={manager}");
        let written = self.write(Write { method: Method::PATCH, path, body }).await?;
        match (written, removal) {
            (Ok(()), Some(removal)) => self.planner.record_removal(removal),
            // It has changed or gone meanwhile. The next round looks again.
            (Err(error), _) if !matches!(error.code(), Some(404 | 409)) => return Ok(Err(error)),
            _ => {}
        }
        Ok(Ok(()))
    }

    /// An Event for each rejection that has had none lately. While the table is in doubt there are
    /// none, since an object that seems to be missing may not be. The same goes for a namespace
    /// that denies us.
    fn events(&mut self) -> Vec<(Subject, Write)> {
        if self.table.is_in_doubt() {
            return Vec::new();
        }
        let table = self.table.load();
        let now = Instant::now();
        let mut due: HashSet<_> =
            table.rejections().map(|it| (it.source.clone(), it.kind.clone())).collect();
        self.next_event.retain(|subject, at| due.contains(subject) && now < *at);
        due.retain(|subject| !self.next_event.contains_key(subject));
        let is_denied = |object: &ObjectRef| table.forbidden_tenants.contains(&*object.namespace);
        due.retain(|(source, _)| !source.object().is_some_and(is_denied));

        let store = self.store.lock();
        let with_event = |subject: Subject| event(&subject, &store).map(|event| (subject, event));
        due.into_iter().filter_map(with_event).take(MAX_WRITES_PER_ROUND).collect()
    }
}

/// A Service's load balancer addresses and external IPs. If it has neither and is not waiting for a
/// load balancer, its cluster IP.
pub(super) fn addresses_of(service: Service) -> Vec<String> {
    let spec = service.spec.unwrap_or_default();
    let balancer = service.status.and_then(|status| status.load_balancer?.ingress);
    let balancer = balancer.into_iter().flatten().filter_map(|entry| entry.ip.or(entry.hostname));
    let mut addresses: Vec<_> = balancer.chain(spec.external_ips.into_iter().flatten()).collect();
    if addresses.is_empty() && spec.type_.as_deref() != Some("LoadBalancer") {
        addresses.extend(spec.cluster_ip.filter(|ip| ip != "None"));
    }
    addresses
}

/// `None` for a static route, and for an object that has gone.
fn event((source, rejection): &Subject, store: &Store) -> Option<Write> {
    let object @ ObjectRef { kind, namespace, name } = source.object()?;
    let uid = &store.route_object(object)?.status.as_ref()?.uid;
    let group = resource(*kind).group;
    let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    // The name and the message are cut to stay within the API's limits.
    let body = json!({
        "metadata": {"generateName": format!("{name:.200}.")},
        "involvedObject": {
            "apiVersion": if group.is_empty() { "v1".into() } else { format!("{group}/v1") },
            "kind": kind.name(),
            "namespace": namespace,
            "name": name,
            "uid": uid,
        },
        "type": "Warning",
        "reason": "RouteRefused",
        "message": format!("{}: {:.900}", rejection.label(), rejection.for_tenant()),
        "source": {"component": "messina"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    });
    Some(Write { method: Method::POST, path: Resource::EVENTS.path(Some(namespace)), body })
}
