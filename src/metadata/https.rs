//! One call to `/metadata`, bounded in time, size and count.

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use ipnet::IpNet;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;

use super::answer;
use super::callers::{Caller, Callers};
use super::pacer::Pacer;
use crate::config::StartupConfig;
use crate::protocol::hello::UNRECOGNIZED_NAME;
use crate::protocol::proxy_header::{self, HeaderError};
use crate::protocol::sent::Sent;
use crate::proxy::Proxy;
use crate::routing::{Cluster, Host, LiveTable, RateLimiter, Table};
use crate::telemetry::metrics::{MetadataOutcome as Outcome, Metrics};
use crate::telemetry::refusal_log::RefusalLog;

/// The most that rustls buffers of a handshake message.
const MAX_HELLO_BYTES: usize = 64 << 10;
const MAX_HEADER_BYTES: usize = 16 << 10;

/// A driver's hello fits.
const FIRST_READ_BYTES: usize = 4 << 10;

/// All that a caller may send: a hello, a certificate and a request.
const MAX_CALL_BYTES: u64 = 96 << 10;

/// Far above any real load. It bounds the work of accepting a flood and shedding it.
const MAX_ACCEPTS_A_SECOND: NonZeroU32 = NonZeroU32::new(5000).unwrap();
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Service {
    proxy: Arc<Proxy>,
    table: Arc<LiveTable>,
    metrics: Arc<Metrics>,
    call_timeout: Duration,
    /// The sources that may send a PROXY header.
    balancers: Vec<IpNet>,
    first_listener: SocketAddr,
    port: Option<u16>,
    default_domain: Option<Host>,
    callers: Arc<Callers>,
    pacer: Pacer,
    refusal_log: RefusalLog,
}

struct Failure(Outcome, String);

/// What is known of a call so far, for its line in the log.
#[derive(Default)]
struct Known {
    tenant: Option<Arc<str>>,
    /// The caller's first bytes. They nearly always hold the whole hello.
    received: Vec<u8>,
}

impl Service {
    pub(super) fn new(
        settings: &StartupConfig,
        proxy: Arc<Proxy>,
        table: Arc<LiveTable>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            proxy,
            table,
            metrics,
            call_timeout: settings.timeouts.hello,
            balancers: settings.accept_proxy_protocol.clone(),
            first_listener: settings.listen[0],
            port: settings.metadata_port,
            default_domain: settings.metadata_default_domain.clone(),
            callers: Arc::default(),
            pacer: Pacer::new(),
            refusal_log: RefusalLog::default(),
        }
    }

    pub(super) fn has_callers(&self) -> bool {
        self.callers.count() > 0
    }

    pub(super) async fn accept(self: Arc<Self>, listener: Arc<TcpListener>) {
        let rate = RateLimiter::default();
        loop {
            let may_accept = self.proxy.fd_reserve().is_held()
                && rate.admits(MAX_ACCEPTS_A_SECOND, Instant::now());
            let accepted = if may_accept { listener.accept().await.ok() } else { None };
            let Some((stream, peer)) = accepted else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let peer = peer.ip().to_canonical();
            let (caller, when_shed) = self.callers.add(peer, self.max_callers());
            tokio::spawn(Arc::clone(&self).serve(stream, peer, caller, when_shed));
            // Let the call begin, and a shed one close, before the next is accepted.
            tokio::task::yield_now().await;
        }
    }

    fn max_callers(&self) -> usize {
        let limits = &self.table.load().limits;
        let by_memory = limits.hello_memory() / MAX_HELLO_BYTES;
        limits.waiting_hellos().min(by_memory).min(self.proxy.metadata_sockets())
    }

    async fn serve(
        self: Arc<Self>,
        stream: TcpStream,
        peer: IpAddr,
        mut caller: Caller,
        when_shed: oneshot::Receiver<()>,
    ) {
        let mut known = Known::default();
        let call = self.call(stream, peer, &mut caller, &mut known);
        let result = tokio::select! {
            biased;
            _ = when_shed => Ok(Outcome::Shed),
            result = timeout(self.call_timeout, call) => result.unwrap_or(Ok(Outcome::Timeout)),
        };
        let outcome = result.unwrap_or_else(|Failure(outcome, error)| {
            let Known { tenant, received } = known;
            let admitted = self.refusal_log.admit(tenant.as_ref(), outcome.label(), Instant::now());
            if let Some(suppressed) = admitted {
                let sent = Sent::of(&received);
                tracing::warn!(
                    %peer,
                    outcome = outcome.label(),
                    tenant = tenant.as_deref(),
                    sent_name = sent.name.map(display),
                    sent_bytes = sent.bytes.map(display),
                    error,
                    suppressed,
                    "a /metadata call failed"
                );
            }
            outcome
        });
        self.metrics.metadata_calls(outcome).add(1);
    }

    async fn call(
        &self,
        stream: TcpStream,
        peer: IpAddr,
        caller: &mut Caller,
        Known { tenant, received }: &mut Known,
    ) -> Result<Outcome, Failure> {
        let _ = stream.set_nodelay(true);
        let (reader, writer) = stream.into_split();
        let mut reader = reader.take(MAX_CALL_BYTES);
        let Some(client) = self.read_start(&mut reader, peer, received).await? else {
            return Ok(Outcome::Closed);
        };
        let mut stream = tokio::io::join(received.as_slice().chain(reader), writer);
        let hello = LazyConfigAcceptor::new(Acceptor::default(), &mut stream).await;
        let hello = hello.map_err(|error| Failure(Outcome::BadHello, error.to_string()))?;

        let chosen = self.choose_cluster(hello.client_hello().server_name(), client, tenant);
        let (domain, tls) = match chosen {
            Err(failure @ Failure(Outcome::UnknownName, _)) => {
                drop(hello);
                let _ = stream.write_all(&UNRECOGNIZED_NAME).await;
                return Err(failure);
            }
            chosen => chosen?,
        };

        let turn = caller.mark_hello_sent(client);
        // `into_stream` may sign before it returns, so it is called within the paced future.
        let stream = self.pacer.run(&turn, async { hello.into_stream(tls).await }).await;
        let stream = stream.map_err(|error| Failure(Outcome::BadHandshake, error.to_string()))?;
        self.serve_request(stream, &domain).await
    }

    /// Returns the client, and leaves in `received` the bytes that follow any PROXY header. `None`
    /// if the caller left without a word, as a health check does.
    async fn read_start(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        peer: IpAddr,
        received: &mut Vec<u8>,
    ) -> Result<Option<IpAddr>, Failure> {
        let is_balancer = self.balancers.iter().any(|network| network.contains(&peer));
        received.reserve(FIRST_READ_BYTES);
        while let Ok(1..) = reader.read_buf(received).await {
            if !is_balancer {
                return Ok(Some(peer));
            }
            match proxy_header::read(received) {
                Ok(Some(header)) if header.length < received.len() => {
                    received.drain(..header.length);
                    return Ok(Some(header.ends.map_or(peer, |ends| ends.source.ip())));
                }
                Ok(_) => {}
                Err(HeaderError::Missing) => return Ok(Some(peer)),
                Err(error) => return Err(Failure(Outcome::BadHello, error.to_string())),
            }
        }
        Ok(None)
    }

    /// A client that is kept out gets no handshake, and so costs no signature.
    fn choose_cluster(
        &self,
        name: Option<&str>,
        client: IpAddr,
        tenant: &mut Option<Arc<str>>,
    ) -> Result<(Host, Arc<ServerConfig>), Failure> {
        let table = self.table.load();
        let unknown = |why| Failure(Outcome::UnknownName, why);
        let domain = self.choose_domain(name, &table).map_err(unknown)?;
        let Some(Cluster { route, metadata: Some(settings), .. }) = table.metadata_of(&domain)
        else {
            return Err(unknown(format!("no cluster has /metadata for {domain}")));
        };
        *tenant = Some(Arc::clone(&route.tenant));
        if table.is_suspended(route) {
            return Err(Failure(
                Outcome::Suspended,
                format!("the tenant of {domain} is suspended"),
            ));
        }
        if !table.admits(route, client) {
            let why = format!("a source list of {domain} does not admit {client}");
            return Err(Failure(Outcome::SourceDenied, why));
        }
        Ok((domain, settings.tls.clone()))
    }

    /// The C++ driver sends no name.
    fn choose_domain(&self, name: Option<&str>, table: &Table) -> Result<Host, String> {
        if let Some(name) = name {
            return name.parse::<Host>().map_err(|error| error.to_string());
        }
        let domain = self.default_domain.as_ref().or_else(|| table.only_metadata_domain());
        let why_none = "the caller sent no server name, and there is no --metadata-default-domain";
        domain.cloned().ok_or_else(|| why_none.into())
    }

    async fn serve_request(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        domain: &Host,
    ) -> Result<Outcome, Failure> {
        let result = Mutex::new(None);
        let service = service_fn(|request| {
            let (response, outcome) = self.respond(&request, domain);
            *result.lock() = Some(outcome);
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let served = http1::Builder::new()
            .max_buf_size(MAX_HEADER_BYTES)
            .keep_alive(false)
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service)
            .await;
        result.into_inner().unwrap_or_else(|| match served {
            Ok(()) => Ok(Outcome::Closed),
            Err(error) => Err(Failure(Outcome::BadRequest, error.to_string())),
        })
    }

    /// The `Host` header is ignored, since the Java driver always sends `localhost`.
    fn respond(
        &self,
        request: &Request<Incoming>,
        domain: &Host,
    ) -> (Response<Full<Bytes>>, Result<Outcome, Failure>) {
        const TEXT: &str = "text/plain; charset=utf-8";
        if request.uri().path() != "/metadata" {
            return (response(StatusCode::NOT_FOUND, TEXT, "not found"), Ok(Outcome::BadRequest));
        }
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let refusal = response(StatusCode::METHOD_NOT_ALLOWED, TEXT, "method not allowed");
            return (refusal, Ok(Outcome::BadRequest));
        }
        let table = self.table.load();
        let info = table.metadata_of(domain).ok_or("the cluster has gone").and_then(|cluster| {
            let chosen = cluster.metadata.as_ref().and_then(|settings| settings.port);
            let port = chosen.or(cluster.route.key.port()).or(cluster.own_port).or(self.port);
            answer::contact_info(
                &table,
                cluster,
                domain,
                port.unwrap_or_else(|| self.listen_port()),
            )
        });
        match info {
            Ok(info) => (response(StatusCode::OK, "application/json", info), Ok(Outcome::Served)),
            Err(why) => (
                response(StatusCode::SERVICE_UNAVAILABLE, TEXT, why),
                Err(Failure(Outcome::NoNodes, format!("{domain}: {why}"))),
            ),
        }
    }

    /// With port 0, the kernel has chosen one.
    fn listen_port(&self) -> u16 {
        let bound = || {
            let sockets = self.proxy.listeners().sockets();
            let (_, socket) = sockets.iter().find(|(asked, _)| *asked == self.first_listener)?;
            Some(socket.local_addr().ok()?.as_socket()?.port())
        };
        match self.first_listener.port() {
            0 => bound().unwrap_or(0),
            port => port,
        }
    }
}

fn response(
    status: StatusCode,
    content_type: &'static str,
    body: impl std::fmt::Display,
) -> Response<Full<Bytes>> {
    let mut response = Response::new(format!("{body}\n").into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
