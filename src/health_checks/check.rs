//! One check. It opens as a driver would, and any byte in answer passes, so it needs no key.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustls::ClientConnection;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::net::tcp;
use crate::protocol::cql::Request;
use crate::protocol::proxy_header::{self, Ends};
use crate::routing::{Backend, Condition, Fault, Host, Route};
use crate::tls::ServerVerifier;

/// For the dial, and again for the answer. A client would have gone elsewhere by then.
const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Check {
    route: Arc<Route>,
    backend: Arc<Backend>,
}

enum Failure {
    Backend(Fault),
    /// The check could not be made here, which tells nothing about the backend.
    Local,
}

impl Check {
    pub(super) fn new(route: &Arc<Route>, backend: &Arc<Backend>) -> Self {
        Self { route: Arc::clone(route), backend: Arc::clone(backend) }
    }

    /// Returns whether it is still due. If so, it must be run.
    pub(super) fn claim(&self, interval: Option<Duration>, now: Instant) -> bool {
        let mut health = self.backend.health.lock();
        let is_due = health.check_due(interval, now).is_some();
        if is_due {
            health.begin_check();
        }
        is_due
    }

    /// Records the result, and returns the backend's tenant.
    pub(super) async fn run(self) -> Arc<str> {
        let result = match self.route.spec.key.host() {
            Some(host) => self.ask_in_tls(Some(host)).await,
            None => self.ask_on_port_route().await,
        };
        let now = Instant::now();
        self.backend.health.lock().end_check(now);
        match result {
            Ok(()) => self.route.restore(&self.backend, now),
            Err(Failure::Backend(fault)) => self.route.eject(&self.backend, fault, now),
            Err(Failure::Local) => {}
        }
        Arc::clone(&self.route.tenant.name)
    }

    /// A port route may carry plain CQL, TLS, or something else that we can only connect to.
    async fn ask_on_port_route(&self) -> Result<(), Failure> {
        if let Condition::Failing(Fault::Dial(_)) = self.backend.condition() {
            return self.connect().await?.send(&[]).await.map_err(Failure::Backend);
        }
        match self.connect().await?.ask(&Request::Options.encode()).await {
            Ok(()) => Ok(()),
            Err(_) => self.ask_in_tls(None).await,
        }
    }

    async fn ask_in_tls(&self, host: Option<&Host>) -> Result<(), Failure> {
        // Making a hello's keys costs more than a dial that is refused, so it comes second.
        let connection = self.connect().await?;
        let name = host.map(|host| host.as_str().replace('*', "health-check"));
        // rustls sends no name for an address.
        let name = name.and_then(|name| name.try_into().ok());
        let name = name.unwrap_or(ServerName::from(self.backend.address.ip()));
        let hello = client_hello(name).map_err(|_| Failure::Local)?;
        connection.ask(&hello).await.map_err(Failure::Backend)
    }

    async fn connect(&self) -> io::Result<Connection> {
        let destination = self.backend.address;
        let dial = timeout(TIMEOUT, TcpStream::connect(destination)).await;
        let stream = dial.unwrap_or_else(|_| Err(ErrorKind::TimedOut.into()))?;
        let ends = Ends { source: stream.local_addr()?, destination };
        // A connection with no header can stall ScyllaDB's PROXY listener.
        let header = self.route.spec.proxy_protocol.then(|| proxy_header::write(ends));
        Ok(Connection { stream, header: header.unwrap_or_default() })
    }
}

struct Connection {
    stream: TcpStream,
    header: Vec<u8>,
}

impl Connection {
    async fn send(&mut self, opening: &[u8]) -> Result<(), Fault> {
        self.stream.write_all(&[&self.header, opening].concat()).await.map_err(|_| Fault::Reset)
    }

    async fn ask(mut self, opening: &[u8]) -> Result<(), Fault> {
        self.send(opening).await?;
        // Closing with bytes unread would reset the connection, which a database logs as an error.
        let mut answer = vec![0; 16 * 1024];
        match timeout(TIMEOUT, self.stream.read(&mut answer)).await {
            Ok(Ok(1..)) => Ok(()),
            Ok(Ok(0)) => Err(Fault::Closed),
            Ok(Err(_)) => Err(Fault::Reset),
            Err(_) => Err(Fault::Silent),
        }
    }
}

/// The first random bytes cost aws-lc some 60 ms of CPU, which is better spent before a backend fails.
pub(super) fn prepare() {
    static SEEDED: Once = Once::new();
    SEEDED.call_once(|| _ = spawn_blocking(|| aws_lc_rs::rand::fill(&mut [0])));
}

fn client_hello(name: ServerName<'static>) -> anyhow::Result<Vec<u8>> {
    let config = ServerVerifier::new(None, None).client_config(None)?;
    let mut hello = Vec::new();
    ClientConnection::new(config, name)?.write_tls(&mut hello)?;
    Ok(hello)
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        if tcp::is_shortage(&error) {
            Self::Local
        } else {
            Self::Backend(Fault::Dial(error.kind()))
        }
    }
}
