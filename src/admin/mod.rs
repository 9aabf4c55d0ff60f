//! The admin server: health and metrics for anyone, and the rest for local callers.

mod answer_queue;
mod body;
mod callers;
pub(crate) mod client;
pub(crate) mod explain;
mod filter;
mod health;
mod http;
pub(crate) mod json;
mod listeners;
mod metrics;
mod proxied;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use hyper::{Method, StatusCode};
use ipnet::IpNet;
use serde::Serialize;
use tokio::sync::Semaphore;

use crate::config::{Cidr, DurationValue};
use crate::drain::{self, Cause, Drains, Scope};
use crate::lifecycle::Lifecycle;
use crate::proxy::{FdReserve, Listeners, Proxy, Registry};
use crate::routing::{LiveTable, SharedState, canonical_network};
use crate::tasks::Tasks;
use crate::telemetry::metrics::Metrics;
use crate::telemetry::text::escaped_json;
use crate::usage::Usage;
use body::Body;
use explain::Question;
use filter::Filter;
pub(crate) use listeners::AdminListeners;

/// Large answers are made off the main thread, one at a time.
static RENDERING: Semaphore = Semaphore::const_new(1);

/// The parts of the process that the admin server reports on.
pub(crate) struct Admin {
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) proxy: Arc<Proxy>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) listeners: Arc<Listeners>,
    pub(crate) fd_reserve: Arc<FdReserve>,
    pub(crate) drains: Arc<Drains>,
    pub(crate) table: Arc<LiveTable>,
    pub(crate) shared_state: Arc<SharedState>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) usage: Arc<Usage>,
    /// The sources that may send a PROXY header before their request.
    pub(crate) balancers: Vec<IpNet>,
}

#[derive(Clone, PartialEq)]
struct Call {
    method: Method,
    path: String,
    query: String,
    /// It comes from this machine, and not from a web page.
    is_local: bool,
}

#[derive(Clone)]
struct Reply {
    status: StatusCode,
    content_type: &'static str,
    body: Body,
}

#[derive(Default)]
struct Parameters {
    scope: Scope,
    delay: Option<Duration>,
    window: Option<Duration>,
}

impl Admin {
    async fn answer(self: Arc<Self>, call: Call) -> Reply {
        let is_read = matches!(call.method, Method::GET | Method::HEAD);
        match &*call.path {
            // These two take any method, since HAProxy's health checks use OPTIONS.
            "/healthz" => return Reply::check(self.why_unhealthy()),
            "/readyz" => return Reply::check(self.why_unready(&call.query)),
            "/drainz" if is_read => {
                return Reply::check(health::why_undrained(self.drains.node_progress()));
            }
            "/metrics" if is_read => return self.render(metrics::render).await,
            _ => {}
        }
        if !call.is_local {
            return Reply::text(StatusCode::FORBIDDEN, "for loopback callers only");
        }
        let answer = self.answer_local(call).await;
        answer.unwrap_or_else(|error| Reply::text(StatusCode::BAD_REQUEST, error))
    }

    /// Fails if the query is bad.
    async fn answer_local(self: Arc<Self>, call: Call) -> Result<Reply, String> {
        let is_read = matches!(call.method, Method::GET | Method::HEAD);
        // These have parameters of their own, which a drain would ignore and so must refuse.
        match &*call.path {
            "/routes/explain" if is_read => {
                let question = Question::parse(&call.query)?;
                let explain = move |admin: &Self| Reply::json(&explain::explain(admin, &question));
                return Ok(self.render(explain).await);
            }
            "/connections" if is_read => {
                let filter = Filter::parse(&call.query)?;
                let list = move |admin: &Self| Reply::json(&json::connections(admin, &filter));
                return Ok(self.render(list).await);
            }
            _ => {}
        }
        let Parameters { scope, delay, window } = Parameters::parse(&call.query)?;
        Ok(match (&*call.path, call.method) {
            ("/routes", _) if is_read => {
                self.render(move |admin| Reply::json(&json::routes(admin, scope.tenant.as_deref())))
                    .await
            }
            ("/drain/plan", _) if is_read => self.plan_drain(scope, window).await,
            ("/drain", _) if is_read => Reply::json(&self.drains.progress()),
            ("/drain", Method::POST) => self.begin_drain(scope, delay, window),
            ("/drain", Method::DELETE) => self.cancel_drain(&scope),
            (
                "/drainz" | "/metrics" | "/routes" | "/routes/explain" | "/connections" | "/drain"
                | "/drain/plan",
                _,
            ) => Reply::text(StatusCode::METHOD_NOT_ALLOWED, "method not allowed"),
            _ => Reply::text(StatusCode::NOT_FOUND, "not found"),
        })
    }

    fn why_unhealthy(&self) -> Option<String> {
        health::why_unhealthy(self.proxy.dead_worker(), &self.tasks)
    }

    fn why_unready(&self, query: &str) -> Option<String> {
        let mut drains = self.drains.unready_causes();
        if query.split('&').any(|parameter| parameter == "ignore=node-drain") {
            drains.retain(|cause| *cause != Cause::Node);
        }
        health::why_unready(self.lifecycle.state(), drains.first().copied(), self.proxy.outage())
    }

    async fn plan_drain(self: Arc<Self>, scope: Scope, window: Option<Duration>) -> Reply {
        if let Some(refusal) = self.refuse_unknown_tenant(&scope) {
            return refusal;
        }
        let window = window.unwrap_or(self.drains.times.window);
        self.render(move |admin| Reply::json(&drain::preview(&admin.registry, &scope, window)))
            .await
    }

    fn begin_drain(
        &self,
        scope: Scope,
        delay: Option<Duration>,
        window: Option<Duration>,
    ) -> Reply {
        if let Some(refusal) = self.refuse_unknown_tenant(&scope) {
            return refusal;
        }
        self.drains.begin_or_reschedule(scope, delay, window);
        Reply::json(&self.drains.progress())
    }

    fn refuse_unknown_tenant(&self, scope: &Scope) -> Option<Reply> {
        let name = scope.tenant.as_deref()?;
        if self.shared_state.tenants().iter().any(|tenant| &*tenant.name == name) {
            return None;
        }
        Some(Reply::text(StatusCode::NOT_FOUND, format!("no tenant is named {name:?}")))
    }

    fn cancel_drain(&self, scope: &Scope) -> Reply {
        let existed = self.drains.cancel(Cause::Manual, scope.clone());
        if !existed {
            let no_drain =
                || Reply::text(StatusCode::NOT_FOUND, "no such drain was started by hand");
            return self.refuse_unknown_tenant(scope).unwrap_or_else(no_drain);
        }
        Reply::json(&self.drains.progress())
    }

    async fn render(self: Arc<Self>, make: impl FnOnce(&Self) -> Reply + Send + 'static) -> Reply {
        let permit = RENDERING.acquire().await;
        let made = tokio::task::spawn_blocking(move || {
            // The work goes on if the caller is shed, so the permit stays with the work.
            let _permit = permit;
            let reply = make(&self);
            // The allocator returns a thread's free pages only when that thread asks it to.
            mimalloc::collect(true);
            reply
        });
        made.await.unwrap_or_else(|panic| Reply::text(StatusCode::INTERNAL_SERVER_ERROR, panic))
    }
}

/// JSON is read in terminals too, and its strings hold what tenants wrote.
struct Escaping;

impl serde_json::ser::Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        writer: &mut W,
        text: &str,
    ) -> io::Result<()> {
        writer.write_all(escaped_json(text).as_bytes())
    }
}

impl Parameters {
    /// A misspelt `tenant` or `client` must not turn into a drain of everyone.
    fn parse(query: &str) -> Result<Self, String> {
        let mut parameters = Self::default();
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            match &*name {
                "tenant" => parameters.scope.tenant = Some(value.into()),
                "client" if parameters.scope.client.is_some() => {
                    return Err("give one client, or one network, at a time".into());
                }
                "client" => {
                    parameters.scope.client = Some(canonical_network(value.parse::<Cidr>()?.0));
                }
                "delay" => parameters.delay = Some(value.parse::<DurationValue>()?.0),
                "window" => parameters.window = Some(value.parse::<DurationValue>()?.0),
                _ => return Err(format!("unknown parameter {name:?}")),
            }
        }
        Ok(parameters)
    }
}

impl Reply {
    fn text(status: StatusCode, text: impl std::fmt::Display) -> Self {
        let body = Body::Plain(format!("{text}\n").into());
        Self { status, content_type: "text/plain; charset=utf-8", body }
    }

    fn check(problem: Option<String>) -> Self {
        match problem {
            None => Self::text(StatusCode::OK, "ok"),
            Some(problem) => Self::text(StatusCode::SERVICE_UNAVAILABLE, problem),
        }
    }

    fn json(value: &impl Serialize) -> Self {
        Self::large("application/json", |writer| {
            Ok(value.serialize(&mut serde_json::Serializer::with_formatter(writer, Escaping))?)
        })
    }

    fn large(
        content_type: &'static str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Self {
        match Body::compress(write) {
            Ok(body) => Self { status: StatusCode::OK, content_type, body },
            Err(error) => Self::text(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}
