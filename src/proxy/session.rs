//! One connection's life: hello, route, dial, replay, relay.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use tokio::net::TcpStream;

use super::dial::dial;
use super::ticket::{End, Ticket};
use super::{Connection, Greeting, Order, Prelude, Proxy, ProxyHeader};
use crate::relay::{Relay, Snapshot};
use crate::routing::{Endpoint, Route, RouteSpec};
use crate::tally::Outcome;
use crate::wire::hello::ServerName;
use crate::wire::proxy_header::{self, Ends, canonical};

/// A connection that no task is running. It is whole, and stays counted.
pub(crate) struct Session {
    ticket: Ticket,
    pub(crate) stage: Stage,
}

pub(crate) enum Stage {
    Greeting(Greeting),
    Relaying(Relay),
}

/// A client's socket, fresh from a listener or from a predecessor.
pub(crate) struct Arrival {
    pub(crate) socket: socket2::Socket,
    pub(crate) client: SocketAddr,
    pub(crate) port: u16,
    pub(crate) since: Instant,
}

/// The rest of a connection that a predecessor was relaying.
pub(crate) struct Adoption {
    pub(crate) backend: socket2::Socket,
    pub(crate) name: Option<ServerName>,
    /// The predecessor's route, with this connection's backend as its one endpoint.
    pub(crate) route: RouteSpec,
    pub(crate) snapshot: Snapshot,
    pub(crate) to_backend: u64,
    pub(crate) to_client: u64,
}

impl Session {
    pub(crate) fn greet(
        proxy: &Arc<Proxy>,
        arrival: Arrival,
        prelude: Prelude,
    ) -> io::Result<Self> {
        let ticket = Ticket::issue(proxy, arrival.client, arrival.port, arrival.since);
        let (ticket, [client]) = register(ticket, [arrival.socket])?;
        Ok(Self { ticket, stage: Stage::Greeting(Greeting { client, prelude }) })
    }

    pub(crate) fn adopt(proxy: &Arc<Proxy>, arrival: Arrival, old: Adoption) -> io::Result<Self> {
        let ticket = Ticket::issue(proxy, arrival.client, arrival.port, arrival.since);
        let (mut ticket, [client, backend]) = register(ticket, [arrival.socket, old.backend])?;

        // It joins our own route if that leads to the same place. Otherwise it keeps the old one,
        // and is drained as any connection is whose route has gone.
        let address = old.route.endpoints.first().map(|Endpoint { address, .. }| *address);
        let backend_on = |route: &Route| route.backend_at(address?).map(|backend| backend.occupy());
        let current = proxy.table.load().find(old.name.as_deref(), arrival.port).cloned();
        let route = current.filter(|route| backend_on(route).is_some());
        let route = route.unwrap_or_else(|| Arc::new(proxy.ledger.route(Arc::new(old.route))));

        let connection = &ticket.connection;
        let route = connection.set_route(route, old.name);
        if let Some(backend) = backend_on(route) {
            connection.backend.get_or_init(|| backend);
        }
        connection.to_backend.add(old.to_backend);
        connection.to_client.add(old.to_client);
        proxy.gate.seat(route, arrival.client.ip());
        ticket.seated = true;
        Ok(Self { ticket, stage: Stage::Relaying(Relay::restore(client, backend, old.snapshot)) })
    }

    pub(crate) fn connection(&self) -> &Arc<Connection> {
        &self.ticket.connection
    }

    /// The two stages are separate tasks, so that a lasting connection holds only the small one.
    pub(crate) fn start(self) {
        let worker = Arc::clone(&self.ticket.worker);
        match self.stage {
            Stage::Greeting(greeting) => worker.runtime.spawn(establish(self.ticket, greeting)),
            Stage::Relaying(relay) => worker.runtime.spawn(carry(self.ticket, relay)),
        };
    }

    /// Closes our descriptors. The peers notice nothing, as the other process holds the sockets.
    pub(crate) fn leave_to_other_process(self) {
        self.ticket.end(Outcome::HandedOver);
    }

    fn obey(mut self, order: Order) {
        match (order, &mut self.stage) {
            (Order::Abort(outcome), _) => self.ticket.end(outcome),
            (Order::Close(_), Stage::Greeting(_)) => self.ticket.end(Outcome::Drained),
            (Order::Close(patience), Stage::Relaying(relay)) => {
                relay.close_when_quiet(patience);
                self.start();
            }
            (Order::Park(to), _) => drop(to.send(Parked(Some(self)))),
        }
    }
}

/// A session that runs on when this is dropped, so that no failure or cancellation can lose it.
pub(crate) struct Parked(Option<Session>);

impl Parked {
    pub(crate) fn session(&mut self) -> &mut Session {
        self.0.as_mut().expect("only `let_go` and `drop` take it")
    }

    pub(crate) fn let_go(mut self) {
        if let Some(session) = self.0.take() {
            session.leave_to_other_process();
        }
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        if let Some(session) = self.0.take() {
            session.start();
        }
    }
}

/// Puts sockets on the ticket's worker.
fn register<const N: usize>(
    ticket: Ticket,
    sockets: [socket2::Socket; N],
) -> io::Result<(Ticket, [TcpStream; N])> {
    let worker = Arc::clone(&ticket.worker);
    let _on_worker = worker.runtime.enter();
    let registered = sockets.into_iter().map(|socket| TcpStream::from_std(socket.into()));
    match registered.collect::<io::Result<Vec<_>>>() {
        Ok(sockets) => Ok((ticket, sockets.try_into().expect("as many as went in"))),
        Err(error) => {
            ticket.end(End::because(Outcome::OutOfResources, &error));
            Err(error)
        }
    }
}

async fn establish(mut ticket: Ticket, mut greeting: Greeting) {
    let connection = Arc::clone(&ticket.connection);
    let reached = tokio::select! {
        biased;
        order = connection.next_order() => Err(order),
        reached = reach_backend(&mut ticket, &mut greeting) => Ok(reached),
    };
    match reached {
        Ok(Ok((backend, opening))) => {
            let stage = Stage::Relaying(Relay::new(greeting.client, backend, opening));
            Session { ticket, stage }.start();
        }
        Ok(Err(end)) => ticket.end(end),
        Err(order) => Session { ticket, stage: Stage::Greeting(greeting) }.obey(order),
    }
}

/// Returns the backend's socket, and the bytes that go to it first.
async fn reach_backend(
    ticket: &mut Ticket,
    greeting: &mut Greeting,
) -> Result<(TcpStream, Vec<u8>), End> {
    // A session that was parked while dialling has its route and its seat already.
    let route = match ticket.connection.route() {
        Some(route) => Arc::clone(route),
        None => {
            let name = greeting.read(ticket).await?;
            admit(ticket, name, greeting.prelude.was_admitted)?
        }
    };
    let connection = &ticket.connection;
    let (socket, backend) =
        dial(&route, connection.id, ticket.proxy.settings.timeouts.peer).await?;
    connection.backend.get_or_init(|| backend);

    let mut opening = std::mem::take(&mut greeting.prelude.received);
    if route.spec.proxy_protocol {
        let ends = Ends { source: connection.client(), destination: dialled(greeting)? };
        opening.splice(..0, proxy_header::write(ends));
    }
    Ok((socket, opening))
}

fn admit(
    ticket: &mut Ticket,
    name: Option<ServerName>,
    was_admitted: bool,
) -> Result<Arc<Route>, End> {
    let (proxy, connection) = (&ticket.proxy, &ticket.connection);
    let table = proxy.table.load();
    let Some(route) = table.find(name.as_deref(), connection.port) else {
        let asked = name.map_or(format!("port {}", connection.port), |name| format!("{name:?}"));
        return Err(End::because(Outcome::UnknownName, format_args!("no route for {asked}")));
    };
    connection.set_route(Arc::clone(route), name);
    let client = connection.client().ip();
    match was_admitted {
        true => proxy.gate.seat(route, client),
        false => proxy.gate.admit(&table, route, client, Instant::now())?,
    }
    ticket.seated = true;
    Ok(Arc::clone(route))
}

/// The address that the client connected to.
fn dialled(greeting: &Greeting) -> Result<SocketAddr, End> {
    if let ProxyHeader::Read(destination) = greeting.prelude.header {
        return Ok(destination);
    }
    let local = greeting.client.local_addr();
    local.map(canonical).map_err(|error| End::because(Outcome::ClientError, error))
}

#[expect(clippy::manual_async_fn, reason = "an `async fn` stores its arguments twice")]
fn carry(ticket: Ticket, mut relay: Relay) -> impl Future<Output = ()> {
    async move {
        let ended = tokio::select! {
            biased;
            order = ticket.connection.next_order() => Err(order),
            ending = relay.run(&ticket.proxy.commons, |to, bytes| ticket.count_bytes(to, bytes)) => {
                Ok(ending)
            }
        };
        match ended {
            Ok(ending) => ticket.end(ending),
            Err(order) => Session { ticket, stage: Stage::Relaying(relay) }.obey(order),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::proxy::Descriptors;

    #[test]
    fn a_lasting_connection_holds_a_small_future() {
        fn size<F>(_: fn(Ticket, Relay) -> F) -> usize {
            size_of::<F>()
        }
        // With tokio's own header and trailer, this fills a task of 384 bytes.
        assert!(size(carry) <= 280, "{}", size(carry));
    }

    #[tokio::test]
    async fn a_panic_ends_one_connection_and_a_stuck_worker_is_noticed() {
        let settings = Config::parse(b"workers: 1").unwrap().fixed;
        let (table, ledger, metrics) = Default::default();
        let proxy = Proxy::start(&settings, Descriptors(1024), table, ledger, metrics).unwrap();
        let issue = || Ticket::issue(&proxy, ([192, 0, 2, 1], 1).into(), 1, Instant::now());
        let (doomed, bystander) = (issue(), issue());
        let runtime = &proxy.workers.first().runtime;

        let (wake, woken) = tokio::sync::oneshot::channel();
        let bystander = runtime.spawn(async move {
            woken.await.unwrap();
            bystander.end(Outcome::ClientClosed);
        });
        let doomed = runtime.spawn(async move { panic!("in connection {}", doomed.connection.id) });
        assert!(doomed.await.unwrap_err().is_panic());
        assert_eq!(proxy.metrics.unrouted.ended(Outcome::Panicked).get(), 1);
        assert_eq!(proxy.registry.count(), 1);
        wake.send(()).unwrap();
        bystander.await.unwrap();
        assert_eq!(proxy.metrics.unrouted.ended(Outcome::ClientClosed).get(), 1);

        assert_eq!(proxy.workers.dead(Instant::now()), None);
        let with_no_beat = Instant::now() + std::time::Duration::from_secs(60);
        assert_eq!(proxy.workers.dead(with_no_beat), Some(0));
    }
}
