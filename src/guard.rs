//! The `guard` command. Whatever removes a Node evicts its pods and waits for them, but it skips a
//! DaemonSet's. The guard is a pod that it does wait for, and that outlasts the proxy's drain.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use hyper::StatusCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::level_filters::LevelFilter;

use crate::admin::client::{Client, Refusal};
use crate::config::{DEFAULT_ADMIN, NamespacedName, ObjectName};
use crate::kube_client::api::{Api, ApiError};
use crate::kube_client::node::Node;
use crate::kube_client::replicas::{self, Replica};
use crate::telemetry::logging::{Log, LogFormat};

const CHECK_PERIOD: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// An uninstall takes our rights away. So does an API server that is starting, but only for a moment.
const UNINSTALLED_AFTER: Duration = Duration::from_secs(15);

/// How a proxy without `/drainz` shows that it has drained.
const DRAINED: &str = r#"messina_drain_state{cause="node",phase="done"} 1"#;

#[derive(Args)]
pub(crate) struct Guard {
    /// The Node that this runs on
    #[arg(long, env = "MESSINA_NODE_NAME", value_name = "NAME")]
    node_name: ObjectName,

    /// The Service whose endpoints are the proxy's replicas
    #[arg(long, env = "MESSINA_REPLICA_SERVICE", value_name = "NAMESPACE/NAME")]
    replica_service: NamespacedName,

    /// The port of the proxy's admin server
    #[arg(long, value_name = "PORT", default_value_t = DEFAULT_ADMIN.port())]
    admin_port: u16,

    /// [default: text]
    #[arg(long, env = "MESSINA_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(ignore_case = true)]
    log_format: Option<LogFormat>,
}

enum Finding {
    /// There is nothing to wait for, and this is why.
    Done(&'static str),
    Waiting(String),
}

impl Guard {
    /// The wait has no bound of its own. The kubelet ends it with the pod's grace period.
    pub(crate) async fn run(self) -> Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let _log = Log::start(self.log_format.unwrap_or_default(), LevelFilter::INFO)?;
        let api = Api::connect(CALL_TIMEOUT, Arc::default()).await?;
        tracing::info!(node = self.node_name.0, "guarding");
        terminate.recv().await;
        let why = self.wait(&api).await;
        tracing::info!("exiting: {why}");
        Ok(())
    }

    /// Returns why the wait has ended.
    async fn wait(&self, api: &Api) -> &'static str {
        let mut last_reason = String::new();
        let mut denied_since = None;
        loop {
            let finding = self.check(api).await;
            let is_denied =
                matches!(finding.as_ref().map_err(ApiError::code), Err(Some(401 | 403)));
            denied_since = is_denied.then(|| denied_since.unwrap_or_else(Instant::now));
            if denied_since.is_some_and(|since| since.elapsed() >= UNINSTALLED_AFTER) {
                return "our rights have gone, as after an uninstall";
            }
            let reason = match finding {
                Ok(Finding::Done(why)) => return why,
                Ok(Finding::Waiting(reason)) => reason,
                Err(error) => error.to_string(),
            };
            if reason != last_reason {
                tracing::info!("waiting: {reason}");
                last_reason = reason;
            }
            sleep(CHECK_PERIOD).await;
        }
    }

    async fn check(&self, api: &Api) -> Result<Finding, ApiError> {
        let ObjectName(node) = &self.node_name;
        if Node::fetch_if_staying(api, node).await?.is_some() {
            return Ok(Finding::Done("the Node is staying"));
        }
        let replicas = replicas::list(api, &self.replica_service).await?;
        for replica in replicas.iter().filter(|replica| replica.node == *node) {
            if let Some(reason) = self.why_undrained(replica).await {
                return Ok(Finding::Waiting(reason));
            }
        }
        Ok(Finding::Done("no proxy on the Node has a drain left"))
    }

    async fn why_undrained(&self, replica: &Replica) -> Option<String> {
        let admin = Client::Tcp(SocketAddr::new(replica.address?, self.admin_port).to_string());
        let Ok(answer) = timeout(CALL_TIMEOUT, confirm_drained(&admin)).await else {
            return Some(format!("no answer from the proxy at {admin}"));
        };
        let error = answer.err()?;
        // The proxy has exited, or has never started, and no balancer counts on it.
        let is_absent = is_connection_refused(&error) && !replica.is_ready;
        (!is_absent).then(|| format!("{error:#}"))
    }
}

async fn confirm_drained(admin: &Client) -> Result<()> {
    match admin.call("GET", "/drainz", &[]).await {
        Err(error) if is_unknown_route(&error) => {
            let metrics = admin.call("GET", "/metrics", &[]).await?;
            ensure!(metrics.lines().any(|line| line == DRAINED), "the node's drain has not ended");
            Ok(())
        }
        answer => answer.map(drop),
    }
}

/// The first release has no `/drainz`, and tells no remote caller which routes it has.
fn is_unknown_route(error: &anyhow::Error) -> bool {
    let status = error.downcast_ref().map(|Refusal { status, .. }| *status);
    matches!(status, Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND))
}

fn is_connection_refused(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::ConnectionRefused)
}
