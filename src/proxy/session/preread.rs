//! A session's first stage: reads any PROXY header and the ClientHello, and finds the route.

use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Instant;

use super::guard::{ConnectionGuard, End};
use crate::protocol::hello::{HelloError, HelloReader, ServerName};
use crate::protocol::proxy_header;
use crate::relay::{RelayContext, Socket};
use crate::routing::Route;
use crate::telemetry::stats::Outcome;

/// A driver's hello is smaller, even with a post-quantum key share and a ticket. A larger one is
/// read in the worker's spare time, and its memory stays counted after it has been admitted.
pub(super) const LARGE_HELLO: usize = 8 * 1024;

pub(super) struct Preread {
    pub(super) client: Socket,
    pub(super) state: PrereadState,
    pub(super) deadline: Instant,
    pub(super) hello: HelloReader,
    /// The last turn read a part of a large hello, and left it for the next to parse.
    has_unparsed: bool,
}

/// What is known of a client before anything has gone to a backend. With this and the socket,
/// another process can start the session over.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PrereadState {
    /// A predecessor has admitted it, so no limit of ours may refuse it.
    pub(crate) was_admitted: bool,
    pub(crate) route_by: RouteBy,
    pub(crate) header: ProxyHeader,
    /// Every byte read except the PROXY header. They are replayed to the backend.
    pub(crate) received: Vec<u8>,
}

/// What chooses the route on a listener.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum RouteBy {
    Name,
    Port,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum ProxyHeader {
    Expected,
    /// None was expected, or it named no client.
    Absent,
    /// It says that the client connected to this address.
    Read(SocketAddr),
}

impl ProxyHeader {
    pub(crate) fn destination(self) -> Option<SocketAddr> {
        match self {
            Self::Read(destination) => Some(destination),
            Self::Expected | Self::Absent => None,
        }
    }
}

impl Preread {
    pub(super) fn new(client: Socket, state: PrereadState, deadline: Instant) -> Self {
        Self { client, state, deadline, hello: HelloReader::default(), has_unparsed: false }
    }

    /// Whether a large hello has more to read or to parse.
    pub(super) fn has_more(&self) -> bool {
        self.has_unparsed || (self.is_large() && self.client.is_readable())
    }

    fn is_large(&self) -> bool {
        self.state.received.len() > LARGE_HELLO
    }

    /// Ready once the connection has a route and has passed the limits.
    pub(super) fn advance(
        &mut self,
        guard: &mut ConnectionGuard,
        context: &mut RelayContext,
    ) -> Poll<Result<Arc<Route>, End>> {
        let name = ready!(self.read(guard, context))?;
        if let Some(name) = name.as_deref() {
            let bytes = self.state.received.len();
            tracing::debug!(id = %guard.id(), name, bytes, "hello read");
        }
        guard.hello_is_over();
        if !self.is_large() {
            guard.release_hello();
        }

        let table = guard.shared.table.load();
        let port = guard.connection.port;
        let route = table.find(name.as_deref(), port).ok_or_else(|| no_route(&name, port))?;
        guard.set_route(route, name.as_deref());
        tracing::debug!(
            id = %guard.id(),
            route = %route.spec.key,
            tenant = &*route.spec.tenant,
            source = route.spec.source.to_string(),
            "route chosen"
        );
        if table.is_suspended(&route.spec) {
            return Poll::Ready(Err(End::because(Outcome::Suspended, "the tenant is suspended")));
        }
        if !table.admits(&route.spec, guard.connection.client().ip()) {
            let cause = "a source list does not admit this address";
            return Poll::Ready(Err(End::because(Outcome::SourceDenied, cause)));
        }
        if self.state.was_admitted {
            guard.admit_adopted(route);
        } else {
            guard.admit(&table, route, context.now)?;
        }
        tracing::debug!(id = %guard.id(), "admitted by the source lists and the limits");
        Poll::Ready(Ok(Arc::clone(route)))
    }

    /// Ready with the server name, or with `None` on a port route.
    fn read(
        &mut self,
        guard: &mut ConnectionGuard,
        context: &mut RelayContext,
    ) -> Poll<Result<Option<ServerName>, End>> {
        self.has_unparsed = false;
        while !self.has_unparsed {
            if let Poll::Ready(name) = self.parse(guard)? {
                return Poll::Ready(Ok(name));
            }
            if !self.client.is_readable() {
                break;
            }
            match self.client.receive(&mut context.buffer) {
                Ok(None) => break,
                Ok(Some([])) | Err(_) => return Poll::Ready(Err(self.client_left())),
                Ok(Some(bytes)) => self.state.received.extend_from_slice(bytes),
            }
            self.has_unparsed = self.is_large();
        }
        if self.deadline <= context.now && !self.has_unparsed {
            return Poll::Ready(Err(self.timed_out()));
        }
        guard.hello_is_pending();
        if !self.state.received.is_empty() {
            guard.hold_hello(self.state.received.capacity() + self.hello.memory());
        }
        Poll::Pending
    }

    fn parse(&mut self, guard: &ConnectionGuard) -> Poll<Result<Option<ServerName>, End>> {
        if self.state.header == ProxyHeader::Expected {
            ready!(self.parse_proxy_header(guard))?;
        }
        if self.state.route_by == RouteBy::Port {
            return Poll::Ready(Ok(None));
        }
        match self.hello.read(&self.state.received)? {
            None => Poll::Pending,
            name => Poll::Ready(Ok(name)),
        }
    }

    fn parse_proxy_header(&mut self, guard: &ConnectionGuard) -> Poll<Result<(), End>> {
        let header = proxy_header::read(&self.state.received)
            .map_err(|error| End::because(Outcome::BadProxyHeader, error))?;
        let Some(header) = header else {
            return Poll::Pending;
        };
        self.state.received.drain(..header.length);
        self.state.header = ProxyHeader::Absent;
        if let Some(ends) = header.ends {
            guard.connection.set_client(ends.source);
            self.state.header = ProxyHeader::Read(ends.destination);
        }
        tracing::debug!(id = %guard.id(), client = %guard.connection.client(), "PROXY header read");
        Poll::Ready(Ok(()))
    }

    fn client_left(&self) -> End {
        let length = self.state.received.len();
        if length == 0 {
            return Outcome::Probe.into();
        }
        let outcome = match self.state.header {
            ProxyHeader::Expected => Outcome::BadProxyHeader,
            ProxyHeader::Absent | ProxyHeader::Read(_) => Outcome::BadHello,
        };
        End::because(outcome, format_args!("the client left after {length} bytes"))
    }

    fn timed_out(&self) -> End {
        let awaited = match self.state.header {
            ProxyHeader::Expected => "PROXY header",
            ProxyHeader::Absent | ProxyHeader::Read(_) => "ClientHello",
        };
        let length = self.state.received.len();
        End::because(Outcome::HelloTimeout, format_args!("only {length} bytes of a {awaited} came"))
    }
}

fn no_route(name: &Option<ServerName>, port: u16) -> End {
    match name {
        Some(name) => End::because(Outcome::UnknownName, format_args!("no route for {name:?}")),
        None => End::because(Outcome::UnknownName, format_args!("no route for port {port}")),
    }
}

impl From<HelloError> for End {
    fn from(error: HelloError) -> Self {
        let outcome = match error {
            HelloError::PlainCql => Outcome::PlainCql,
            HelloError::ProxyHeader | HelloError::NotTls(_) => Outcome::NotTls,
            HelloError::TooLarge(_) => Outcome::HelloTooLarge,
            HelloError::Obsolete | HelloError::Malformed(_) => Outcome::BadHello,
            HelloError::NoName | HelloError::AddressAsName => Outcome::NoName,
            HelloError::InvalidName => Outcome::UnknownName,
        };
        Self::because(outcome, error)
    }
}
