//! The listening sockets: those of `--listen`, and those that come and go with port routes and
//! Gateways.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use parking_lot::Mutex;
use socket2::Socket;
use tokio::time::timeout;

use super::session::context::SessionShared;
use super::session::preread::RouteBy;
use super::worker::handle::{AcceptorHandle, Workers};
use crate::net::inherited::{self, InheritedListeners};
use crate::net::tcp;
use crate::routing::Protocol;

/// How soon a port that could not be bound is tried again, and a stuck worker's listeners move.
const RECONCILE_PERIOD: Duration = Duration::from_secs(1);

/// A stuck worker must not hold up a drain or a hand-over.
const PAUSE_TIMEOUT: Duration = Duration::from_secs(2);

/// One table can name thousands of ports. `messina routes` lists every failure.
const MAX_LOGGED_FAILURES: usize = 20;

/// There is one socket for each address, never an `SO_REUSEPORT` group. So there is one accept
/// queue, which a successor inherits whole.
pub(crate) struct Listeners {
    shared: Arc<SessionShared>,
    workers: Workers,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// By the address that was asked for. With port 0, that differs from the one bound.
    bound: BTreeMap<SocketAddr, Listener>,
    failures: BTreeMap<SocketAddr, String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Closed,
    Accepting,
    /// Clients wait in the kernel's queues, for us or for a successor.
    Paused,
}

struct Listener {
    socket: Arc<Socket>,
    acceptor: Option<AcceptorHandle>,
}

/// Open sockets on which nothing has been accepted. Dropping them undoes `Listeners::open`.
pub(crate) struct OpenListeners(Vec<(SocketAddr, Socket)>);

impl Listeners {
    pub(super) fn new(shared: Arc<SessionShared>, workers: Workers) -> Self {
        Self { shared, workers, state: Mutex::default() }
    }

    /// Fails if `open` would, given a predecessor that listens on `held`.
    pub(crate) fn check(&self, held: &[SocketAddr]) -> Result<()> {
        for address in self.required(held) {
            inherited::check(address, self.is_v6_only(address), held)
                .with_context(|| format!("can't listen on {address}"))?;
        }
        Ok(())
    }

    /// Opens every listener that we can't do without, from the predecessor's where it has them.
    pub(crate) fn open(&self, inherited: &mut InheritedListeners) -> Result<OpenListeners> {
        let mut sockets = Vec::new();
        for address in self.required(&inherited.addresses()) {
            let socket = inherited.listen(address, self.is_v6_only(address));
            sockets.push((address, socket.with_context(|| format!("can't listen on {address}"))?));
        }
        Ok(OpenListeners(sockets))
    }

    /// Begins to accept, and closes the inherited listeners that `open` did not use.
    pub(crate) fn start(&self, opened: OpenListeners, inherited: InheritedListeners) {
        let mut state = self.state.lock();
        for (address, socket) in opened.0 {
            state.bound.insert(address, self.tuned(address, socket));
        }
        state.mode = Mode::Accepting;
        self.reconcile(&mut state);

        // A port that has moved to another address may still have clients in its old queue. An
        // acceptor takes what is queued as it stops.
        let by_port: BTreeMap<_, _> =
            self.wanted().into_iter().map(|(address, by)| (address.port(), by)).collect();
        for (address, socket) in inherited.into_unused() {
            if let Some(route_by) = by_port.get(&address.port()) {
                drop(AcceptorHandle::start(self.workers.get(0), &Arc::new(socket), *route_by));
            }
        }
    }

    /// When this returns, every client accepted so far has been sent to its worker.
    pub(crate) async fn pause(&self) {
        let acceptors: Vec<_> = {
            let mut state = self.state.lock();
            if state.mode == Mode::Accepting {
                state.mode = Mode::Paused;
            }
            state.bound.values_mut().filter_map(|listener| listener.acceptor.take()).collect()
        };
        let _ =
            timeout(PAUSE_TIMEOUT, join_all(acceptors.into_iter().map(AcceptorHandle::stop))).await;
    }

    /// Undoes `pause`, but not `close`.
    pub(crate) fn resume(&self) {
        let mut state = self.state.lock();
        if state.mode == Mode::Paused {
            state.mode = Mode::Accepting;
            self.reconcile(&mut state);
        }
    }

    pub(crate) async fn close(&self) {
        self.state.lock().mode = Mode::Closed;
        self.pause().await;
        *self.state.lock() = State::default();
        self.shared.admission.set_port_listeners(0);
    }

    pub(crate) fn sockets(&self) -> Vec<(SocketAddr, Arc<Socket>)> {
        let state = self.state.lock();
        state.bound.iter().map(|(address, listener)| (*address, listener.socket.clone())).collect()
    }

    pub(crate) fn failures(&self) -> BTreeMap<SocketAddr, String> {
        self.state.lock().failures.clone()
    }

    /// A `--listen` address on which no client would be served.
    pub(super) fn missing(&self) -> Option<SocketAddr> {
        let state = self.state.lock();
        let is_served = |address: &SocketAddr| {
            state.bound.contains_key(address) && !state.failures.contains_key(address)
        };
        self.shared.settings.listen.iter().copied().find(|address| !is_served(address))
    }

    pub(crate) async fn follow_port_routes(self: Arc<Self>) {
        let mut swaps = self.shared.table.swaps();
        loop {
            let _ = timeout(RECONCILE_PERIOD, swaps.changed()).await;
            self.reconcile(&mut self.state.lock());
        }
    }

    /// Makes the sockets and their acceptors match the settings and the table.
    fn reconcile(&self, state: &mut State) {
        if state.mode != Mode::Accepting {
            return;
        }
        let wanted = self.wanted();
        state.bound.retain(|address, Listener { acceptor, .. }| {
            let fits = |route_by: &RouteBy| acceptor.iter().all(|it| it.route_by == *route_by);
            wanted.get(address).is_some_and(fits)
        });
        let port_listeners = state.bound.len().saturating_sub(self.shared.settings.listen.len());
        self.shared.admission.set_port_listeners(port_listeners);

        let known_failures = std::mem::take(&mut state.failures);
        for (address, route_by) in wanted {
            let Err(error) = self.accept_on(state, address, route_by) else { continue };
            let is_news = !known_failures.contains_key(&address);
            if is_news && state.failures.len() < MAX_LOGGED_FAILURES {
                tracing::error!(%address, %error, "can't listen; will keep trying");
            }
            state.failures.insert(address, error.to_string());
        }
    }

    fn accept_on(
        &self,
        state: &mut State,
        address: SocketAddr,
        route_by: RouteBy,
    ) -> io::Result<()> {
        let listener = match state.bound.entry(address) {
            Entry::Occupied(bound) => bound.into_mut(),
            Entry::Vacant(unbound) => unbound.insert(self.open_port(address)?),
        };
        let now = Instant::now();
        if listener.acceptor.as_ref().is_some_and(|acceptor| !acceptor.is_stuck(now)) {
            return Ok(());
        }
        // With every worker stuck there is nowhere to move to.
        let Some(worker) = self.workers.first_responsive(now) else {
            return Ok(());
        };
        let acceptor = AcceptorHandle::start(worker, &listener.socket, route_by)?;
        tracing::info!(address = %acceptor.address, "listening");
        listener.acceptor = Some(acceptor);
        Ok(())
    }

    fn open_port(&self, address: SocketAddr) -> io::Result<Listener> {
        self.shared.fd_reserve.refill()?;
        if !self.shared.admission.has_room_for_listener() {
            return Err(io::Error::other("the descriptor limit leaves no room for more ports"));
        }
        let socket = tcp::listen(address, self.is_v6_only(address))?;
        self.shared.admission.add_port_listener();
        Ok(self.tuned(address, socket))
    }

    /// Accepted sockets inherit these options. A predecessor's listener may have had others.
    fn tuned(&self, address: SocketAddr, socket: Socket) -> Listener {
        if let Err(error) = tcp::tune(&socket, self.shared.settings.timeouts.peer) {
            tracing::warn!(%address, %error, "can't set a listener's options");
        }
        Listener { socket: Arc::new(socket), acceptor: None }
    }

    /// Every `--listen` address, and the others that a predecessor serves on `held`. The rest can
    /// wait, so that a port that is taken never stops the proxy.
    fn required(&self, held: &[SocketAddr]) -> Vec<SocketAddr> {
        let held_ports: HashSet<_> = held.iter().map(SocketAddr::port).collect();
        let gateway_ports = Arc::clone(&self.shared.table.load().gateway_ports);
        let is_required = |address: &SocketAddr| match address.port() {
            _ if self.shared.settings.listen.contains(address) => true,
            port if gateway_ports.covers(port) => held.contains(address),
            port => held_ports.contains(&port),
        };
        self.wanted().into_keys().filter(is_required).collect()
    }

    /// A port route or a Gateway's port listens on the IP address of each `--listen`.
    fn wanted(&self) -> BTreeMap<SocketAddr, RouteBy> {
        let listen = &self.shared.settings.listen;
        let table = self.shared.table.load();
        let of_routes = table.ports().map(|port| (port, RouteBy::Port));
        let of_gateways = table.gateway_ports.allotted.values().map(|port| match port.protocol {
            Protocol::Tls => (port.target, RouteBy::Name),
            Protocol::Tcp => (port.target, RouteBy::Port),
        });
        let on_each_ip = |(port, route_by)| {
            listen.iter().map(move |address| (SocketAddr::new(address.ip(), port), route_by))
        };
        let others = of_routes.chain(of_gateways).flat_map(on_each_ip);
        others.chain(listen.iter().map(|address| (*address, RouteBy::Name))).collect()
    }

    /// Whether an IPv4 listener has this address's port, so that `[::]` must leave IPv4 to it.
    fn is_v6_only(&self, address: SocketAddr) -> bool {
        let listen = &self.shared.settings.listen;
        let is_port_route = !listen.contains(&address);
        let has_our_port = |other: &SocketAddr| is_port_route || other.port() == address.port();
        listen.iter().any(|other| other.is_ipv4() && has_our_port(other))
    }
}
