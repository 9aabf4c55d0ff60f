//! The listening sockets: those of `--listen`, and those that come and go with port routes.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::net::{SocketFlags, acceptfrom_with};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::{Arrival, Prelude, Proxy, ProxyHeader, Session, Via, sockets};
use crate::logging::Throttle;
use crate::wire::proxy_header::canonical;

/// Connections accepted before the worker's relays get a turn.
const ACCEPTS_PER_TURN: usize = 16;

/// The listener stays readable while we have no descriptor for what it holds, so wait.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

const REBIND_PERIOD: Duration = Duration::from_secs(2);

/// There is one socket for each address, never an `SO_REUSEPORT` group: it has one accept queue,
/// which a successor inherits whole.
pub(crate) struct Listeners {
    proxy: Arc<Proxy>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    accepting: bool,
    /// For good: `accept` no longer has any effect.
    closed: bool,
    /// By the address asked for, which for port 0 is not the one bound.
    bound: BTreeMap<SocketAddr, Listener>,
    failures: BTreeMap<SocketAddr, String>,
}

struct Listener {
    socket: Arc<Socket>,
    acceptor: Option<Acceptor>,
}

/// Dropping it ends its task.
struct Acceptor {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Listeners {
    pub(crate) fn new(proxy: Arc<Proxy>) -> Self {
        Self { proxy, state: Mutex::default() }
    }

    /// Binds the `--listen` addresses, except on ports that a predecessor is about to pass us.
    pub(crate) fn bind(&self, ports_in_use: &[u16]) -> Result<()> {
        let mut state = self.state.lock();
        for &address in &self.proxy.settings.listen {
            if !state.bound.contains_key(&address) && !ports_in_use.contains(&address.port()) {
                let listener =
                    self.open(address).with_context(|| format!("can't listen on {address}"))?;
                state.bound.insert(address, listener);
            }
        }
        Ok(())
    }

    /// Keeps a predecessor's listener if it still applies.
    pub(crate) fn inherit(&self, address: SocketAddr, socket: Socket) {
        let has_same_families = !address.ip().is_unspecified()
            || socket.only_v6().ok().is_none_or(|only_v6| only_v6 == self.has_ipv4_twin(address));
        if self.wanted().contains_key(&address) && has_same_families {
            // The timeouts may have changed. If this fails, the old ones serve.
            let _ = sockets::tune(&socket, self.proxy.settings.timeouts.peer);
            let listener = Listener { socket: Arc::new(socket), acceptor: None };
            self.state.lock().bound.insert(address, listener);
        }
    }

    pub(crate) fn accept(&self) {
        self.state.lock().accepting = true;
        self.reconcile();
    }

    /// When this returns, every connection accepted so far is in the registry.
    pub(crate) async fn pause(&self) {
        let acceptors: Vec<_> = {
            let mut state = self.state.lock();
            state.accepting = false;
            state.bound.values_mut().filter_map(|listener| listener.acceptor.take()).collect()
        };
        for Acceptor { stop, task } in acceptors {
            drop(stop);
            let _ = task.await;
        }
    }

    pub(crate) async fn close(&self) {
        self.state.lock().closed = true;
        self.pause().await;
        self.state.lock().bound.clear();
    }

    pub(crate) fn sockets(&self) -> Vec<(SocketAddr, Arc<Socket>)> {
        let state = self.state.lock();
        state.bound.iter().map(|(address, listener)| (*address, listener.socket.clone())).collect()
    }

    pub(crate) fn failures(&self) -> BTreeMap<SocketAddr, String> {
        self.state.lock().failures.clone()
    }

    pub(crate) async fn follow_port_routes(self: Arc<Self>) {
        let mut swaps = self.proxy.table.swaps();
        loop {
            let _ = tokio::time::timeout(REBIND_PERIOD, swaps.changed()).await;
            self.reconcile();
        }
    }

    fn reconcile(&self) {
        let state = &mut *self.state.lock();
        if !state.accepting || state.closed {
            return;
        }
        let wanted = self.wanted();
        state.bound.retain(|address, _| wanted.contains_key(address));
        let known_failures = std::mem::take(&mut state.failures);

        for (address, via) in wanted {
            let listener = state.bound.remove(&address).map_or_else(|| self.open(address), Ok);
            match listener.and_then(|listener| self.start(listener, via)) {
                Ok(listener) => _ = state.bound.insert(address, listener),
                Err(error) => {
                    if !known_failures.contains_key(&address) {
                        tracing::error!(%address, %error, "can't listen; will keep trying");
                    }
                    state.failures.insert(address, error.to_string());
                }
            }
        }
    }

    /// A port route listens on the IP address of each `--listen`.
    fn wanted(&self) -> BTreeMap<SocketAddr, Via> {
        let (listen, table) = (&self.proxy.settings.listen, self.proxy.table.load());
        let on_port = |port| listen.iter().map(move |address| SocketAddr::new(address.ip(), port));
        let by_port = table.ports().flat_map(on_port).map(|address| (address, Via::Port));
        by_port.chain(listen.iter().map(|address| (*address, Via::Name))).collect()
    }

    /// Whether an IPv4 listener has this address's port, so that `[::]` must leave IPv4 to it.
    fn has_ipv4_twin(&self, address: SocketAddr) -> bool {
        let listen = &self.proxy.settings.listen;
        let is_port_route = !listen.contains(&address);
        listen
            .iter()
            .any(|other| other.is_ipv4() && (is_port_route || other.port() == address.port()))
    }

    fn open(&self, address: SocketAddr) -> io::Result<Listener> {
        let socket = sockets::listen(address, self.has_ipv4_twin(address))?;
        sockets::tune(&socket, self.proxy.settings.timeouts.peer)?;
        Ok(Listener { socket: Arc::new(socket), acceptor: None })
    }

    fn start(&self, mut listener: Listener, via: Via) -> io::Result<Listener> {
        if listener.acceptor.as_ref().is_some_and(|acceptor| !acceptor.task.is_finished()) {
            return Ok(listener);
        }
        let address = listener.socket.local_addr()?.as_socket().ok_or(ErrorKind::InvalidInput)?;
        let runtime = &self.proxy.workers.first().runtime;
        let _on_worker = runtime.enter();
        // tokio's `TcpListener` would put every accepted socket on this worker, not on its own.
        #[expect(unsafe_code)]
        // SAFETY: the `AsyncFd` owns a share of the socket, so the descriptor stays open and the same.
        let socket = unsafe {
            AsyncFd::register_with_interest(listener.socket.clone(), Interest::READABLE)
        }?;
        let door = Door { proxy: self.proxy.clone(), socket, port: address.port(), via };
        let (stop, stopped) = oneshot::channel();
        listener.acceptor =
            Some(Acceptor { stop, task: runtime.spawn(door.accept_until(stopped)) });
        tracing::info!(%address, "listening");
        Ok(listener)
    }
}

struct Door {
    proxy: Arc<Proxy>,
    socket: AsyncFd<Arc<Socket>>,
    port: u16,
    via: Via,
}

impl Door {
    async fn accept_until(self, stopped: oneshot::Receiver<()>) {
        tokio::select! {
            biased;
            _ = stopped => {}
            () = self.accept_forever() => {}
        }
        // Closing a listener resets what is in its queue, so take that first.
        let _ = (0..1024).try_for_each(|_| self.accept_one());
    }

    async fn accept_forever(&self) {
        let throttle = Throttle::default();
        while let Ok(mut readable) = self.socket.readable().await {
            match readable.try_io(|_| (0..ACCEPTS_PER_TURN).try_for_each(|_| self.accept_one())) {
                Err(_drained) => {}
                Ok(Err(error)) if error.kind() != ErrorKind::ConnectionAborted => {
                    self.proxy.ballast.drop_all();
                    self.proxy.metrics.accept_errors.add(1);
                    if throttle.admit(Instant::now()).is_some() {
                        tracing::warn!(port = self.port, %error, "can't accept; pausing");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
                Ok(_) => tokio::task::yield_now().await,
            }
        }
    }

    fn accept_one(&self) -> io::Result<()> {
        self.proxy.ballast.take_up()?;
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let (socket, peer) = acceptfrom_with(&self.socket, flags)?;
        let client = canonical(peer.ok_or(ErrorKind::ConnectionAborted)?.try_into()?);

        let balancers = &self.proxy.settings.accept_proxy_protocol;
        let header = match balancers.iter().any(|network| network.contains(&client.ip())) {
            true => ProxyHeader::Due,
            false => ProxyHeader::Absent,
        };
        let arrival =
            Arrival { socket: socket.into(), client, port: self.port, since: Instant::now() };
        Session::greet(
            &self.proxy,
            arrival,
            Prelude { via: self.via, header, received: Vec::new(), was_admitted: false },
        )?
        .start();
        Ok(())
    }
}
