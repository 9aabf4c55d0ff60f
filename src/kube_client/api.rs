//! Calls to the API server. kube supplies credentials and transport.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use http_body_util::BodyExt;
use hyper::header::{CONTENT_TYPE, RETRY_AFTER};
use hyper::{Method, Request, Response};
use kube::client::Body;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use super::kubeconfig;
use super::watch::Rechecks;
use crate::config::NamespacedName;
use crate::telemetry::metrics::Metrics;

/// Bounds one page of a list, or one watch event. As JSON, the largest object that etcd holds can
/// be six times its stored size.
pub(super) const MAX_RESPONSE_BYTES: usize = 32 << 20;

#[derive(Clone)]
pub(crate) struct Api {
    client: kube::Client,
    pub(crate) timeout: Duration,
    pub(crate) metrics: Arc<Metrics>,
    /// A watch that recovers tells the others here that the server is back.
    pub(super) recoveries: watch::Sender<()>,
    pub(super) rechecks: Rechecks,
}

/// The label that ties an EndpointSlice to its Service.
pub(crate) const SERVICE_NAME: &str = "kubernetes.io/service-name";

pub(crate) const GATEWAY_GROUP: &str = "gateway.networking.k8s.io";

const JSON: &str = "application/json";
const MERGE_PATCH: &str = "application/merge-patch+json";
const APPLY_PATCH: &str = "application/apply-patch+yaml";

/// Where the API serves one kind of object.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Resource {
    pub(crate) group: &'static str,
    pub(crate) plural: &'static str,
}

impl Resource {
    pub(crate) const INGRESSES: Self = Self { group: "networking.k8s.io", plural: "ingresses" };
    pub(crate) const SLICES: Self = Self { group: "discovery.k8s.io", plural: "endpointslices" };
    pub(crate) const LEASES: Self = Self { group: "coordination.k8s.io", plural: "leases" };
    pub(crate) const SERVICES: Self = Self { group: "", plural: "services" };
    pub(crate) const NODES: Self = Self { group: "", plural: "nodes" };
    pub(crate) const PODS: Self = Self { group: "", plural: "pods" };
    pub(crate) const SECRETS: Self = Self { group: "", plural: "secrets" };
    pub(crate) const EVENTS: Self = Self { group: "", plural: "events" };
    pub(crate) const DEPLOYMENTS: Self = Self { group: "apps", plural: "deployments" };
    pub(crate) const DAEMON_SETS: Self = Self { group: "apps", plural: "daemonsets" };
    pub(crate) const NAMESPACES: Self = Self { group: "", plural: "namespaces" };
    pub(crate) const CONFIG_MAPS: Self = Self { group: "", plural: "configmaps" };
    pub(crate) const GATEWAY_CLASSES: Self =
        Self { group: GATEWAY_GROUP, plural: "gatewayclasses" };
    pub(crate) const GATEWAYS: Self = Self { group: GATEWAY_GROUP, plural: "gateways" };
    pub(crate) const TLS_ROUTES: Self = Self { group: GATEWAY_GROUP, plural: "tlsroutes" };
    pub(crate) const TCP_ROUTES: Self = Self { group: GATEWAY_GROUP, plural: "tcproutes" };
    pub(crate) const GRANTS: Self = Self { group: GATEWAY_GROUP, plural: "referencegrants" };

    /// Whether it exists only where someone has installed its CRD.
    pub(super) fn is_custom(self) -> bool {
        self.group == GATEWAY_GROUP
    }

    pub(crate) fn path(self, namespace: Option<&str>) -> String {
        let root =
            if self.group.is_empty() { "/api".into() } else { format!("/apis/{}", self.group) };
        match namespace {
            Some(namespace) => format!("{root}/v1/namespaces/{namespace}/{}", self.plural),
            None => format!("{root}/v1/{}", self.plural),
        }
    }

    pub(crate) fn path_of(self, NamespacedName { namespace, name }: &NamespacedName) -> String {
        format!("{}/{name}", self.path(Some(namespace)))
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("the API server answered {}: {}", .0.code, .0.message)]
    Refused(Status),
    #[error("the API server was silent for {0:?}")]
    TimedOut(Duration),
    #[error("can't reach the API server: {0}")]
    Unreachable(String),
    #[error("the API server's answer makes no sense: {0}")]
    Malformed(String),
    #[error("the API server's answer is over 32 MiB")]
    TooLarge,
    #[error("the watch is overdue: the API server, or the way to it, is slow or silent")]
    Overdue,
    #[error("the watch ended early")]
    EndedEarly,
}

/// The API's Status object, which says why a request was refused.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(crate) code: u16,
    pub(crate) message: String,
    #[serde(skip)]
    pub(crate) retry_after: Option<Duration>,
}

impl ApiError {
    pub(crate) fn code(&self) -> Option<u16> {
        match self {
            Self::Refused(status) => Some(status.code),
            _ => None,
        }
    }

    /// Zero unless the server asked us to wait.
    pub(super) fn retry_after(&self) -> Duration {
        match self {
            Self::Refused(status) => status.retry_after.unwrap_or_default(),
            _ => Duration::ZERO,
        }
    }

    /// Whether our resource version has expired, or is ahead of a server that was restored.
    pub(super) fn is_unusable_version(&self) -> bool {
        let Self::Refused(status) = self else {
            return false;
        };
        status.code == 410 || status.message.contains("Too large resource version")
    }
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        Self::Unreachable(anyhow::Error::new(error).root_cause().to_string())
    }
}

impl Api {
    pub(crate) async fn connect(timeout: Duration, metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        // This reads files and may run a credential plugin. Signals must be handled meanwhile.
        let client = tokio::task::spawn_blocking(Self::new_client).await??;
        Ok(Self {
            client,
            timeout,
            metrics,
            recoveries: watch::Sender::default(),
            rechecks: Rechecks::new(),
        })
    }

    fn new_client() -> anyhow::Result<kube::Client> {
        let mut config = kube::Config::incluster()
            .or_else(|_| kubeconfig::load())
            .context("no in-cluster credentials, and no usable kubeconfig")?;
        // kube's own retries would hide a 429 for many minutes; our callers back off themselves.
        config.default_retry = false;
        config.try_into().context("can't set up the Kubernetes client")
    }

    pub(crate) fn own_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, ApiError> {
        Ok(serde_json::from_slice(&self.call(Method::GET, path, Vec::new()).await?)?)
    }

    /// `None` if there is no such object.
    pub(crate) async fn find<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<Option<T>, ApiError> {
        match self.get(path).await {
            Err(error) if error.code() == Some(404) => Ok(None),
            found => found.map(Some),
        }
    }

    /// `PATCH` is a merge patch.
    pub(crate) async fn write(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<(), ApiError> {
        self.call(method, path, serde_json::to_vec(body)?).await.map(drop)
    }

    /// Makes or updates an object by server-side apply. Fields that we no longer set are removed,
    /// and those of other writers stay.
    pub(crate) async fn apply(&self, path: &str, object: &impl Serialize) -> Result<(), ApiError> {
        let path = format!("{path}?fieldManager=messina&force=true");
        self.call_with(Method::PATCH, &path, APPLY_PATCH, serde_json::to_vec(object)?)
            .await
            .map(drop)
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, ApiError> {
        let content = if method == Method::PATCH { MERGE_PATCH } else { JSON };
        self.call_with(method, path, content, body).await
    }

    async fn call_with(
        &self,
        method: Method,
        path: &str,
        content: &str,
        body: Vec<u8>,
    ) -> Result<Vec<u8>, ApiError> {
        let call = async { collect(self.open(method, path, content, body).await?).await };
        timeout(self.timeout, call).await.map_err(|_| ApiError::TimedOut(self.timeout))?
    }

    /// The caller sets the deadline.
    pub(super) async fn stream(&self, path: &str) -> Result<Lines, ApiError> {
        let body = self.open(Method::GET, path, JSON, Vec::new()).await?;
        Ok(Lines { body, buffer: Vec::new(), scanned: 0 })
    }

    async fn open(
        &self,
        method: Method,
        path: &str,
        content: &str,
        body: Vec<u8>,
    ) -> Result<Body, ApiError> {
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, content);
        let request =
            request.body(body.into()).map_err(|error| ApiError::Malformed(error.to_string()))?;
        let response = self.client.send(request).await?;
        if !response.status().is_success() {
            return Err(ApiError::Refused(read_status(response).await));
        }
        Ok(response.into_body())
    }
}

/// A load balancer in front of the API server answers in HTML. That is left out of the message.
async fn read_status(response: Response<Body>) -> Status {
    let (head, body) = response.into_parts();
    let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let body = collect(body).await.unwrap_or_default();
    let message = match serde_json::from_slice(&body) {
        Ok(Status { message, .. }) => message,
        Err(_) => head.status.canonical_reason().unwrap_or("no reason given").into(),
    };
    Status { code: head.status.as_u16(), message, retry_after: seconds.map(Duration::from_secs) }
}

async fn collect(mut body: Body) -> Result<Vec<u8>, ApiError> {
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        bytes.extend(frame?.data_ref().map_or(&[][..], |data| data));
        if bytes.len() > MAX_RESPONSE_BYTES {
            return Err(ApiError::TooLarge);
        }
    }
    Ok(bytes)
}

/// The lines of a watch.
pub(super) struct Lines {
    body: Body,
    buffer: Vec<u8>,
    /// This much of the buffer is known to hold no newline.
    scanned: usize,
}

impl Lines {
    /// `None` when the server ends the watch.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<u8>>, ApiError> {
        loop {
            let newline = self.buffer[self.scanned..].iter().position(|byte| *byte == b'\n');
            if let Some(offset) = newline {
                let end = std::mem::take(&mut self.scanned) + offset;
                return Ok(Some(self.buffer.drain(..=end).collect()));
            }
            self.scanned = self.buffer.len();
            if self.scanned > MAX_RESPONSE_BYTES {
                return Err(ApiError::TooLarge);
            }
            match self.body.frame().await {
                Some(frame) => self.buffer.extend(frame?.data_ref().map_or(&[][..], |data| data)),
                None => {
                    self.scanned = 0;
                    let rest = std::mem::take(&mut self.buffer);
                    return Ok((!rest.is_empty()).then_some(rest));
                }
            }
        }
    }
}
