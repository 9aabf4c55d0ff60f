//! HTTP for the admin server, bounded in connections, header size and time.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue, ORIGIN};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::oneshot::{self, error::RecvError};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::timeout;

use super::answer_queue::AnswerQueue;
use super::body::HttpResponse;
use super::callers::{Caller, Callers};
use super::proxied::Start;
use super::{Admin, Call, Reply};

const MAX_HEADER_BYTES: usize = 16 * 1024;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(20);

/// A listener stays readable while we have no descriptor for its caller, so we wait.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// How long calls in progress may hold up a stop.
const STOP_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) struct Server {
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Server {
    pub(super) fn on_tcp(admin: Arc<Admin>, listener: Arc<TcpListener>) -> Self {
        Self::start(admin, move || {
            let listener = Arc::clone(&listener);
            async move {
                let (stream, peer) = listener.accept().await?;
                Ok((stream, Some(peer.ip().to_canonical())))
            }
        })
    }

    pub(super) fn on_unix(admin: Arc<Admin>, listener: UnixListener) -> Self {
        let listener = Arc::new(listener);
        Self::start(admin, move || {
            let listener = Arc::clone(&listener);
            async move { Ok((listener.accept().await?.0, None)) }
        })
    }

    pub(super) async fn stop(self) {
        drop(self.stop);
        let _ = timeout(STOP_TIMEOUT, self.task).await;
    }

    /// `accept` also returns the caller's IP address, if it has one.
    fn start<S, F>(admin: Arc<Admin>, accept: impl Fn() -> F + Send + 'static) -> Self
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
        F: Future<Output = io::Result<(S, Option<IpAddr>)>> + Send,
    {
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let service = Arc::new(Service::new(Arc::clone(&admin)));
            let _queue_tasks = service.start_queues();
            let mut callers = Callers::default();
            loop {
                let accepted = tokio::select! {
                    biased;
                    _ = &mut stopped => break,
                    accepted = accept() => accepted,
                };
                let Ok((stream, address)) = accepted else {
                    // Descriptors are short, and idle callers must not keep those of the reserve.
                    admin.fd_reserve.release();
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    admin.metrics.admin_shed.add(callers.shed_idle());
                    continue;
                };
                let (caller, when_shed) = Caller::new(address);
                let has_shed_another = callers.add(Arc::clone(&caller));
                admin.metrics.admin_shed.add(has_shed_another.into());
                tokio::spawn(Arc::clone(&service).serve(stream, caller, when_shed));
                // Let the call begin, so that a flood of callers can't shed it before it is read.
                tokio::task::yield_now().await;
            }
            drop(accept);
            callers.all_gone().await;
        });
        Self { stop, task }
    }
}

struct Service {
    admin: Arc<Admin>,
    /// Scrapes have a queue of their own, so that no number of listings can hold one up.
    scrapes: Arc<AnswerQueue>,
    listings: Arc<AnswerQueue>,
}

impl Service {
    fn new(admin: Arc<Admin>) -> Self {
        Self { admin, scrapes: Arc::default(), listings: Arc::default() }
    }

    /// The tasks end when the set is dropped.
    fn start_queues(&self) -> JoinSet<()> {
        let queues = [&self.scrapes, &self.listings];
        queues.into_iter().map(|queue| Arc::clone(queue).run(Arc::clone(&self.admin))).collect()
    }

    /// Serves one request, so that a scraper never stays with a process that has handed over.
    async fn serve(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        caller: Arc<Caller>,
        mut when_shed: watch::Receiver<()>,
    ) {
        tokio::select! {
            _ = timeout(CALL_TIMEOUT, self.serve_request(stream, caller)) => {}
            _ = when_shed.changed() => {}
        }
    }

    async fn serve_request(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        caller: Arc<Caller>,
    ) -> anyhow::Result<()> {
        let (mut reader, writer) = tokio::io::split(stream);
        let mut start = Start::default();
        if caller.is_in(&self.admin.balancers) {
            start = timeout(HEADER_TIMEOUT, Start::read(&mut reader)).await??;
        }
        let is_local = caller.is_local() && !start.is_for_remote_client;
        let stream = tokio::io::join(start.request.as_slice().chain(reader), writer);

        let service = service_fn(|request| self.respond(request, Arc::clone(&caller), is_local));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_TIMEOUT)
            .max_buf_size(MAX_HEADER_BYTES)
            .keep_alive(false)
            .half_close(true)
            // Otherwise hyper may copy a shared body for each caller.
            .writev(true)
            .serve_connection(TokioIo::new(stream), service);
        Ok(connection.await?)
    }

    async fn respond(
        &self,
        request: Request<Incoming>,
        caller: Arc<Caller>,
        is_local: bool,
    ) -> Result<HttpResponse, RecvError> {
        caller.mark_request_sent();
        let call = Call {
            method: request.method().clone(),
            path: request.uri().path().into(),
            query: request.uri().query().unwrap_or_default().into(),
            is_local: is_local && !request.headers().contains_key(ORIGIN),
        };
        let is_read = matches!(call.method, Method::GET | Method::HEAD);
        let Reply { status, content_type, body } = match &*call.path {
            "/metrics" if is_read => {
                // Every scrape gets the same answer, whoever asks and however.
                let scrape =
                    Call { method: Method::GET, query: String::new(), is_local: false, ..call };
                self.scrapes.answer(scrape, caller).await?
            }
            "/routes" | "/routes/explain" | "/connections" | "/drain/plan"
                if is_read && call.is_local =>
            {
                self.listings.answer(call, caller).await?
            }
            _ => Arc::clone(&self.admin).answer(call).await,
        };
        let mut response = body.into_response(request.headers());
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        Ok(response)
    }
}
