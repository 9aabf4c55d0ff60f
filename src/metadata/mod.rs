//! Serves `/metadata`, where a driver with a secure connect bundle learns which nodes to ask for.
//!
//! It faces the internet and does TLS. So it has a thread of its own, at a low priority.

mod answer;
mod callers;
mod https;
mod pacer;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use socket2::Socket;
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::config::StartupConfig;
use crate::lifecycle::{Lifecycle, State};
use crate::net::tcp;
use crate::proxy::Proxy;
use crate::routing::LiveTable;
use crate::tasks::start_low_priority_thread;
use crate::telemetry::metrics::Metrics;
use https::Service;

const REOPEN_PERIOD: Duration = Duration::from_secs(1);

/// How long calls in progress may hold up the exit. A driver's call takes three round trips.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
const FINISH_POLL: Duration = Duration::from_millis(10);

pub(crate) struct MetadataServer {
    address: SocketAddr,
    runtime: Handle,
    service: Arc<Service>,
    /// Absent while another process has the address.
    listener: Mutex<Option<(Arc<TcpListener>, JoinHandle<()>)>>,
}

impl MetadataServer {
    /// Starts the thread. Nothing listens yet.
    pub(crate) fn start(
        address: SocketAddr,
        settings: &StartupConfig,
        proxy: Arc<Proxy>,
        table: Arc<LiveTable>,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        let runtime =
            start_low_priority_thread("metadata").context("can't start the /metadata server")?;
        let service = Arc::new(Service::new(settings, proxy, table, metrics));
        Ok(Arc::new(Self { address, runtime, service, listener: Mutex::default() }))
    }

    /// The address, unless we listen there.
    pub(crate) fn missing(&self) -> Option<SocketAddr> {
        self.listener.lock().is_none().then_some(self.address)
    }

    /// Opens a socket for `serve`, unless we listen already.
    pub(crate) fn bind(&self) -> Result<Option<Socket>> {
        let socket = self.missing().map(|address| tcp::listen(address, false)).transpose();
        socket.with_context(|| format!("can't listen on {} for --metadata-listen", self.address))
    }

    /// We have the clients by now, so a failure is not worth exiting for. `keep_open` goes on.
    pub(crate) fn serve(&self, socket: Socket) {
        let _on_its_thread = self.runtime.enter();
        let listener = match TcpListener::from_std(socket.into()) {
            Ok(listener) => Arc::new(listener),
            Err(error) => return tracing::error!(%error, "can't serve /metadata"),
        };
        let address = listener.local_addr().unwrap_or(self.address);
        tracing::info!(%address, "metadata server listening");
        let task = tokio::spawn(Arc::clone(&self.service).accept(Arc::clone(&listener)));
        *self.listener.lock() = Some((listener, task));
    }

    /// Takes the address once it is free, if a take-back had to go without it.
    pub(crate) async fn keep_open(self: Arc<Self>, lifecycle: Arc<Lifecycle>) {
        let mut was_failing = false;
        loop {
            sleep(REOPEN_PERIOD).await;
            let bound = if lifecycle.state() == State::Serving { self.bind() } else { Ok(None) };
            let is_failing = bound.is_err();
            match bound {
                Ok(Some(socket)) => self.serve(socket),
                Err(error) if !was_failing => tracing::warn!("{error:#}; will keep trying"),
                _ => {}
            }
            was_failing = is_failing;
        }
    }

    /// The listener to pass to a successor.
    pub(crate) fn socket(&self) -> Option<(SocketAddr, Arc<TcpListener>)> {
        self.listener.lock().as_ref().map(|(listener, _)| (self.address, Arc::clone(listener)))
    }

    /// Stops accepting. Calls in progress go on.
    pub(crate) async fn close(&self) {
        let Some((_, task)) = self.listener.lock().take() else {
            return;
        };
        task.abort();
        let _ = task.await;
    }

    /// Waits for the calls in progress, since they can't be handed over.
    pub(crate) async fn finish(&self) {
        self.close().await;
        let all_answered = async {
            while self.service.has_callers() {
                sleep(FINISH_POLL).await;
            }
        };
        let _ = timeout(FINISH_TIMEOUT, all_answered).await;
    }
}
