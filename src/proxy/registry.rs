//! The live connections, for the parts that list, drain or hand them over.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::audit_id::AuditId;
use super::poller::{ConnectionId, Notifier};
use crate::routing::{Backend, Route};
use crate::telemetry::stats::{Counter, LongestTime, Outcome};

/// Every accept and every close takes the lock, so a snapshot holds it for this many at a time.
const SNAPSHOT_BATCH: usize = 1024;

/// How long a stuck worker, or a hand-over, may hold up a listing.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Registry(Mutex<Entries>);

struct Entries {
    next_id: ConnectionId,
    live: BTreeMap<ConnectionId, Arc<Connection>>,
    /// By the worker's number.
    workers: Vec<WorkerLoad>,
}

struct WorkerLoad {
    notifier: Arc<Notifier>,
    connections: usize,
    is_stuck: bool,
}

impl Registry {
    pub(super) fn new(notifiers: impl Iterator<Item = Arc<Notifier>>) -> Self {
        let workers = notifiers
            .map(|notifier| WorkerLoad { notifier, connections: 0, is_stuck: false })
            .collect();
        Self(Mutex::new(Entries { next_id: 0, live: BTreeMap::new(), workers }))
    }

    /// Assigns the connection to the worker that has the fewest, of those that are not stuck.
    pub(super) fn insert(
        &self,
        audit_id: AuditId,
        client: SocketAddr,
        port: u16,
        since: Instant,
    ) -> Arc<Connection> {
        let entries = &mut *self.0.lock();
        let least_loaded =
            entries.workers.iter_mut().min_by_key(|worker| (worker.is_stuck, worker.connections));
        let worker = least_loaded.expect("there is at least one worker");
        worker.connections += 1;

        let connection = Arc::new(Connection {
            id: entries.next_id,
            audit_id,
            port,
            since,
            name: OnceLock::new(),
            path: Mutex::new(Path { client, route: None, backend: None, source: None }),
            close_reason: Mutex::default(),
            to_backend: Counter::new(),
            to_client: Counter::new(),
            longest_wait: LongestTime::default(),
            notifier: Arc::clone(&worker.notifier),
            commands: Mutex::default(),
        });
        entries.next_id += 1;
        entries.live.insert(connection.id, Arc::clone(&connection));
        connection
    }

    pub(super) fn remove(&self, connection: &Connection) {
        let mut entries = self.0.lock();
        entries.live.remove(&connection.id);
        entries.workers[connection.worker()].connections -= 1;
    }

    pub(crate) fn get(&self, id: ConnectionId) -> Option<Arc<Connection>> {
        self.0.lock().live.get(&id).cloned()
    }

    /// Oldest first. Hold it briefly, since it keeps the routes of ended connections alive.
    pub(crate) fn snapshot(&self) -> Vec<Arc<Connection>> {
        let end = self.next_id();
        let mut all: Vec<Arc<Connection>> = Vec::with_capacity(self.count());
        loop {
            let start = all.last().map_or(0, |last| last.id + 1);
            let entries = self.0.lock();
            let batch = entries.live.range(start..end).take(SNAPSHOT_BATCH);
            let before = all.len();
            all.extend(batch.map(|(_, connection)| Arc::clone(connection)));
            MutexGuard::unlock_fair(entries);
            if all.len() - before < SNAPSHOT_BATCH {
                return all;
            }
        }
    }

    /// Has the workers measure these relays and look up their `Connection::source`, and blocks
    /// until they have. That takes system calls, so it is not done before someone asks.
    pub(crate) fn measure(connections: &[Arc<Connection>]) -> HashMap<ConnectionId, Timings> {
        let (sender, answers) = mpsc::channel();
        for connection in connections {
            connection.send(SessionCommand::Measure(sender.clone()));
        }
        drop(sender);
        let deadline = Instant::now() + MEASURE_TIMEOUT;
        let next = || answers.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        std::iter::from_fn(next).collect()
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().live.len()
    }

    pub(super) fn mark_stuck_workers(&self, is_stuck: impl Fn(usize) -> bool) {
        for (number, worker) in self.0.lock().workers.iter_mut().enumerate() {
            worker.is_stuck = is_stuck(number);
        }
    }

    pub(super) fn count_by_worker(&self) -> Vec<usize> {
        self.0.lock().workers.iter().map(|worker| worker.connections).collect()
    }

    /// Every connection so far has an id below this.
    pub(crate) fn next_id(&self) -> ConnectionId {
        self.0.lock().next_id
    }
}

/// The part of a connection that other threads can see. Its sockets are in its `Session`.
pub(crate) struct Connection {
    /// It means nothing to another process.
    pub(crate) id: ConnectionId,
    pub(crate) audit_id: AuditId,
    /// The port of the listener that it came through.
    pub(crate) port: u16,
    pub(crate) since: Instant,
    name: OnceLock<Arc<str>>,
    path: Mutex<Path>,
    /// Why a drain last told it to close.
    pub(crate) close_reason: Mutex<Option<CloseReason>>,
    pub(crate) to_backend: Counter,
    pub(crate) to_client: Counter,
    /// The longest that its backend has taken to answer.
    pub(crate) longest_wait: LongestTime,
    notifier: Arc<Notifier>,
    /// Commands wait here while the session is parked, or on its way to its worker.
    commands: Mutex<Vec<SessionCommand>>,
}

/// From the client to the backend. Only the connection's own session changes it.
struct Path {
    /// The peer, until a PROXY header names the real client.
    client: SocketAddr,
    route: Option<Arc<Route>>,
    backend: Option<Arc<Backend>>,
    /// Boxed, since few connections are ever asked for it.
    source: Option<Box<SocketAddr>>,
}

pub(crate) enum SessionCommand {
    /// Close at a quiet moment, and wait no longer than this for one.
    Close(Duration),
    /// Call off a close that is still waiting.
    KeepOpen,
    /// Drop the sockets now.
    Abort(Outcome),
    /// Its route has gone to another tenant or cluster.
    FollowRoute,
    /// Look up `Connection::source`, and then answer.
    Measure(mpsc::Sender<(ConnectionId, Timings)>),
}

/// What the kernel knows of a relay. It stays with the sockets through a hand-over.
#[derive(Clone, Copy)]
pub(crate) struct Timings {
    /// Since a byte last moved, either way. Keepalive probes don't count.
    pub(crate) idle: Option<Duration>,
    /// `None` for a side that has ended.
    pub(crate) client_round_trip: Option<Duration>,
    pub(crate) backend_round_trip: Option<Duration>,
}

/// Why a drain closes a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CloseReason {
    Shutdown,
    Node,
    Manual,
    RouteRemoved,
    BackendRemoved,
    SourceDenied,
    Suspended,
}

impl CloseReason {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Shutdown => "shutdown",
            Self::Node => "node",
            Self::Manual => "manual",
            Self::RouteRemoved => "route_removed",
            Self::BackendRemoved => "backend_removed",
            Self::SourceDenied => "source_denied",
            Self::Suspended => "suspended",
        }
    }
}

impl Connection {
    pub(crate) fn client(&self) -> SocketAddr {
        self.path.lock().client
    }

    /// It takes a lock. The session itself has `ConnectionGuard::route`, which takes none.
    pub(crate) fn route(&self) -> Option<Arc<Route>> {
        self.path.lock().route.clone()
    }

    /// The server name that the client sent. A port route has none.
    pub(crate) fn name(&self) -> Option<&str> {
        self.name.get().map(Arc::as_ref)
    }

    /// The route and the backend, once the connection is relaying.
    pub(crate) fn link(&self) -> Option<(Arc<Route>, Arc<Backend>)> {
        let path = self.path.lock();
        Some((path.route.clone()?, path.backend.clone()?))
    }

    /// Our end of the connection to the backend, if it has been looked up.
    pub(crate) fn source(&self) -> Option<SocketAddr> {
        self.path.lock().source.as_deref().copied()
    }

    pub(crate) fn send(&self, command: SessionCommand) {
        self.commands.lock().push(command);
        self.notifier.notify(self.id);
    }

    /// The number of the worker that runs it.
    pub(super) fn worker(&self) -> usize {
        self.notifier.worker
    }

    pub(super) fn take_commands(&self) -> Vec<SessionCommand> {
        std::mem::take(&mut self.commands.lock())
    }

    pub(super) fn set_client(&self, client: SocketAddr) {
        self.path.lock().client = client;
    }

    pub(super) fn set_route(&self, route: Arc<Route>, name: Option<&str>) {
        if let Some(name) = name {
            // The route's own name is shared. Only one under a wildcard needs a copy.
            let own = route.spec.key.host().filter(|host| host.as_str() == name);
            self.name.get_or_init(|| own.map_or_else(|| name.into(), |host| host.clone().into()));
        }
        self.path.lock().route = Some(route);
    }

    pub(super) fn set_backend(&self, backend: Arc<Backend>) {
        self.path.lock().backend = Some(backend);
    }

    pub(super) fn set_link(&self, route: Arc<Route>, backend: Arc<Backend>) {
        let mut path = self.path.lock();
        path.route = Some(route);
        path.backend = Some(backend);
    }

    pub(super) fn set_source(&self, source: SocketAddr) {
        self.path.lock().source = Some(Box::new(source));
    }
}
