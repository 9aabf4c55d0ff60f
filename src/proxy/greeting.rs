//! Reads what a client sends before it has a route: any PROXY header, then the hello.

use std::future::poll_fn;
use std::net::SocketAddr;

use tokio::net::TcpStream;

use super::ticket::{End, Ticket};
use crate::relay::poll_receive;
use crate::tally::Outcome;
use crate::wire::hello::{HelloError, HelloReader, ServerName};
use crate::wire::proxy_header;

/// A connection that is not yet relaying. Nothing has gone to a backend, so it can start over
/// from these fields at any await.
pub(crate) struct Greeting {
    pub(crate) client: TcpStream,
    pub(crate) prelude: Prelude,
}

pub(crate) struct Prelude {
    /// By a predecessor, so that no limit of ours may refuse it.
    pub(crate) was_admitted: bool,
    pub(crate) via: Via,
    pub(crate) header: ProxyHeader,
    /// Every byte read, less the PROXY header, to be replayed to the backend.
    pub(crate) received: Vec<u8>,
}

/// What chooses the route on a listener.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Name,
    Port,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ProxyHeader {
    Due,
    /// None was due, or it spoke for no client.
    Absent,
    /// The client had dialled this address.
    Read(SocketAddr),
}

impl Greeting {
    /// Returns the server name, or `None` on a port route.
    pub(super) async fn read(&mut self, ticket: &Ticket) -> Result<Option<ServerName>, End> {
        let (proxy, connection) = (&ticket.proxy, &ticket.connection);
        let mut place = None;
        let deadline = (connection.since + proxy.settings.timeouts.hello).into();
        let mut hello = HelloReader::default();

        loop {
            if self.prelude.header == ProxyHeader::Due {
                self.read_header(ticket)?;
            }
            match (self.prelude.header, self.prelude.via) {
                (ProxyHeader::Due, _) => {}
                (_, Via::Port) => return Ok(None),
                (_, Via::Name) => {
                    if let Some(name) = hello.read(&self.prelude.received)? {
                        return Ok(Some(name));
                    }
                }
            }
            let place = place.get_or_insert_with(|| {
                proxy.lobby.enter(connection, proxy.gate.room_to_wait(&proxy.table.load()))
            });
            if !self.prelude.received.is_empty() {
                let memory = self.prelude.received.capacity() + hello.memory();
                place.holds(memory, proxy.table.load().limits.hello_memory());
            }
            match tokio::time::timeout_at(deadline, self.receive()).await {
                Ok(Ok(1..)) => {}
                Ok(_) if self.prelude.received.is_empty() => return Err(Outcome::Probe.into()),
                Ok(_) => return Err(self.cut_short()),
                Err(_) => return Err(self.timed_out()),
            }
        }
    }

    fn read_header(&mut self, ticket: &Ticket) -> Result<(), End> {
        let header = proxy_header::read(&self.prelude.received)
            .map_err(|error| End::because(Outcome::BadProxyHeader, error))?;
        if let Some(header) = header {
            self.prelude.received.drain(..header.length);
            self.prelude.header = header.ends.map_or(ProxyHeader::Absent, |ends| {
                *ticket.connection.client.lock() = ends.source;
                ProxyHeader::Read(ends.destination)
            });
        }
        Ok(())
    }

    fn receive(&mut self) -> impl Future<Output = std::io::Result<usize>> {
        poll_fn(|cx| {
            poll_receive(cx, &mut self.client, |bytes| {
                self.prelude.received.extend_from_slice(bytes);
                bytes.len()
            })
        })
    }

    fn cut_short(&self) -> End {
        let outcome = match self.prelude.header {
            ProxyHeader::Due => Outcome::BadProxyHeader,
            _ => Outcome::BadHello,
        };
        End::because(
            outcome,
            format_args!("the client left after {} bytes", self.prelude.received.len()),
        )
    }

    fn timed_out(&self) -> End {
        let awaited =
            if self.prelude.header == ProxyHeader::Due { "PROXY header" } else { "ClientHello" };
        let length = self.prelude.received.len();
        End::because(Outcome::HelloTimeout, format_args!("only {length} bytes of a {awaited} came"))
    }
}

impl From<HelloError> for End {
    fn from(error: HelloError) -> Self {
        let outcome = match error {
            HelloError::PlainCql => Outcome::PlainCql,
            HelloError::ProxyHeader | HelloError::NotTls(_) => Outcome::NotTls,
            HelloError::TooLarge(_) => Outcome::HelloTooLarge,
            HelloError::Obsolete | HelloError::Malformed(_) => Outcome::BadHello,
            HelloError::NoName => Outcome::NoName,
        };
        Self::because(outcome, error)
    }
}
