//! A session as plain data, and back. The sockets travel beside the data.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::context::SessionShared;
use super::guard::ConnectionGuard;
use super::preread::PrereadState;
use super::{Session, Stage};
use crate::proxy::audit_id::AuditId;
use crate::proxy::registry::Connection;
use crate::relay::{self, Relay, Socket};
use crate::routing::{Endpoint, Route, RouteKey, RouteSpec, Source};

pub(crate) struct SessionSnapshot {
    /// `None` from a release that has no ids.
    pub(crate) audit_id: Option<AuditId>,
    pub(crate) client: SocketAddr,
    pub(crate) port: u16,
    pub(crate) age: Duration,
    pub(crate) stage: StageSnapshot,
}

pub(crate) enum StageSnapshot {
    /// It has the client's socket. A session that was connecting starts over from here.
    Preread(PrereadState),
    /// It has the client's socket, and then the backend's.
    Relay(RelaySnapshot),
}

pub(crate) struct RelaySnapshot {
    pub(crate) name: Option<String>,
    pub(crate) tenant: String,
    pub(crate) cluster: Option<String>,
    pub(crate) backend: SocketAddr,
    pub(crate) pod: Option<String>,
    /// The bytes delivered so far.
    pub(crate) to_backend: u64,
    pub(crate) to_client: u64,
    pub(crate) longest_wait: Duration,
    pub(crate) relay: relay::Snapshot,
}

impl Session {
    /// The session stays whole, and can run on if no other process takes it.
    pub(in crate::proxy) fn snapshot(&mut self) -> Result<(SessionSnapshot, Vec<BorrowedFd<'_>>)> {
        self.is_shared = true;
        // The first release sets no options on the sockets that it adopts.
        self.keep_backend_alive();
        self.note_open_wait(Instant::now());
        let connection = &self.guard.connection;
        let stage = match &mut self.stage {
            Stage::Preread(preread) => StageSnapshot::Preread(preread.state.clone()),
            Stage::Connect(connect) => StageSnapshot::Preread(PrereadState {
                was_admitted: true,
                ..connect.client.state.clone()
            }),
            Stage::Relay(relay) => StageSnapshot::Relay(RelaySnapshot::new(connection, relay)?),
        };
        let socket_count = if matches!(stage, StageSnapshot::Relay(_)) { 2 } else { 1 };
        let sockets = self.stage.sockets().take(socket_count);
        let descriptors = sockets.map(|(_, socket)| Socket::as_fd(socket)).collect();
        let snapshot = SessionSnapshot {
            audit_id: Some(connection.audit_id),
            client: connection.client(),
            port: connection.port,
            age: connection.since.elapsed(),
            stage,
        };
        Ok((snapshot, descriptors))
    }

    /// Takes its sockets from `descriptors`, and does not touch them.
    pub(in crate::proxy) fn restore(
        shared: &Arc<SessionShared>,
        snapshot: SessionSnapshot,
        descriptors: &mut impl Iterator<Item = OwnedFd>,
    ) -> Result<Box<Self>> {
        let mut next_socket = || descriptors.next().map(Into::into).context("too few descriptors");
        let now = Instant::now();
        let since = now.checked_sub(snapshot.age).unwrap_or(now);
        let audit_id = snapshot.audit_id.unwrap_or_else(|| shared.audit_ids.issue(snapshot.age));
        let new_guard =
            || ConnectionGuard::new(shared, audit_id, snapshot.client, snapshot.port, since);

        let client = next_socket()?;
        let (guard, stage) = match snapshot.stage {
            StageSnapshot::Preread(state) => {
                let guard = new_guard();
                let stage = Stage::preread(&guard, client, state);
                (guard, stage)
            }
            StageSnapshot::Relay(relaying) => {
                let backend = Socket::new(next_socket()?);
                let mut guard = new_guard();
                relaying.restore_connection(&mut guard);
                guard.find_source_for_log(&backend);
                let relay = Relay::restore(Socket::new(client), backend, relaying.relay);
                (guard, Stage::Relay(relay))
            }
        };
        tracing::debug!(id = %audit_id, client = %snapshot.client, "taken over");
        Ok(Box::new(Self {
            guard,
            backend_has_keepalive: matches!(stage, Stage::Relay(_)),
            stage,
            is_shared: true,
        }))
    }
}

impl RelaySnapshot {
    fn new(connection: &Connection, relay: &mut Relay) -> Result<Self> {
        let (route, backend) = connection.link().context("a relay has no backend")?;
        Ok(Self {
            name: connection.name().map(String::from),
            tenant: route.spec.tenant.to_string(),
            cluster: route.spec.cluster.as_deref().map(String::from),
            backend: backend.address,
            pod: backend.pod.as_deref().map(String::from),
            to_backend: connection.to_backend.get(),
            to_client: connection.to_client.get(),
            longest_wait: connection.longest_wait.get(),
            relay: relay.snapshot()?,
        })
    }

    fn restore_connection(&self, guard: &mut ConnectionGuard) {
        let route = self.route(&guard.shared, guard.connection.port);
        guard.admit_adopted(&route);
        guard.set_route(&route, self.name.as_deref());
        if let Some(backend) = route.backend_at(self.backend) {
            guard.keep_backend(backend.acquire());
        }

        let connection = &guard.connection;
        connection.longest_wait.raise(self.longest_wait);
        connection.to_backend.add(self.to_backend);
        connection.to_client.add(self.to_client);
    }

    /// Our own route, if it leads to the same backend. Otherwise the connection gets a route that is
    /// in no table, and is drained like any other whose route has gone.
    fn route(&self, shared: &SessionShared, port: u16) -> Arc<Route> {
        if let Some(route) = shared.table.load().find(self.name.as_deref(), port)
            && route.backend_at(self.backend).is_some()
        {
            return Arc::clone(route);
        }
        let host = self.name.as_ref().and_then(|name| name.parse().ok());
        let key = host.map_or(RouteKey::Port(port), |host| RouteKey::Name(host, None));
        let pod = self.pod.as_deref().map(Arc::from);
        let spec = RouteSpec {
            cluster: self.cluster.as_deref().map(Arc::from),
            endpoints: vec![Endpoint { pod, ..self.backend.into() }],
            ..RouteSpec::new(key, self.tenant.as_str().into(), Source::PREDECESSOR.into())
        };
        shared.shared_state.route(Arc::new(spec))
    }
}
