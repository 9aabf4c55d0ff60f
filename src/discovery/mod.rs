//! Starts the sources of routes, and the task that publishes them as a table.

mod address_policy;
mod builder;
mod change_log;
mod clusters;
mod configured;
mod dns;
mod holders;
mod kubernetes;
mod learnt;
mod ownership;
mod preview;
mod publisher;
mod reload;
mod unclaimed_lists;

use std::sync::Arc;

use anyhow::Result;
use tokio::signal::unix::Signal;
use tokio::sync::{Notify, watch};

use crate::config::{Config, Options};
use crate::kube_client::api::Api;
use crate::routing::{LiveTable, SharedState};
use crate::tasks::Tasks;
use crate::telemetry::metrics::Metrics;
pub(crate) use clusters::{LearntCluster, LearntNodes, credential_faults};
pub(crate) use dns::BackendNames;
pub(crate) use holders::HeldId;
pub(crate) use learnt::{Learnt, LearntState};
pub(crate) use preview::preview;
use publisher::Publisher;

pub(crate) struct Discovery {
    pub(crate) table: Arc<LiveTable>,
    pub(crate) shared_state: Arc<SharedState>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) role: Role,
}

/// Both build the same table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Proxy,
    /// It neither logs in to databases nor reads Secrets. It makes the Gateways' Services.
    Controller,
}

impl Discovery {
    pub(crate) fn start(
        self,
        flags: Options,
        Config { startup, reloadable }: Config,
        api: Option<&Api>,
        hangups: Signal,
        tasks: &Tasks,
    ) -> Result<(BackendNames, LearntState)> {
        let changed = Arc::new(Notify::new());
        let (reloads, reloadable) = watch::channel(Arc::new(reloadable));
        let file =
            reload::ConfigReloader::new(flags, startup.clone(), reloads, self.metrics.clone());
        tasks.spawn("config watcher", file.run(hangups));

        let store = api.zip(startup.kubernetes.as_ref()).map(|(api, settings)| {
            kubernetes::start_watches(
                api,
                settings,
                &startup,
                self.role,
                &self.table,
                &changed,
                tasks,
            )
        });

        let (publisher, learnt) = Publisher::new(self, startup, reloadable, store, changed)?;
        let backend_names = publisher.backend_names();
        tasks.spawn("table publisher", publisher.run());
        Ok((backend_names, learnt))
    }
}
