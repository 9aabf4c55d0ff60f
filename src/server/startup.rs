//! The way up: wire the parts, load the routes, and serve.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::signal::unix::Signal;
use tokio::sync::watch;
use tokio::time::timeout;

use super::{Event, Server, service_manager};
use crate::admin::{Admin, AdminListeners};
use crate::config::{Config, Options};
use crate::discovery::{Discovery, Role};
use crate::drain::{self, Drains, NodeVerdict};
use crate::handover::{self, Handover};
use crate::health_checks::HealthChecks;
use crate::kube_client::api::Api;
use crate::lifecycle::Lifecycle;
use crate::metadata::MetadataServer;
use crate::proxy::{FdLimit, Proxy};
use crate::routing::{LiveTable, SharedState};
use crate::tasks::{Tasks, start_low_priority_thread};
use crate::telemetry::figures::{NewFigures, Subject};
use crate::telemetry::logging::LogFigures;
use crate::telemetry::metrics::Metrics;
use crate::usage::Usage;

/// A pod on a cordoned Node should not turn ready first, but a missing permission should not keep
/// a pod unready.
const NODE_VERDICT_TIMEOUT: Duration = Duration::from_secs(3);

/// Time for clusters that are well to name their nodes before the first client comes. One that hangs
/// costs no more than this.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_millis(500);

impl Server {
    /// Starts every part, and gives each what it uses. No client is accepted yet.
    pub(super) async fn new(
        flags: Options,
        config: Config,
        fd_limit: FdLimit,
        hangups: Signal,
    ) -> Result<Self> {
        let settings = config.startup.clone();
        let lifecycle = Arc::new(Lifecycle::default());
        let tasks = Arc::new(Tasks::default());
        let table = Arc::new(LiveTable::default());
        let new_figures = Arc::new(NewFigures::default());
        let shared_state = Arc::new(SharedState::new(settings.route_metrics, new_figures.clone()));
        let metrics = Arc::new(Metrics::default());

        let proxy = Proxy::start(
            &settings,
            fd_limit,
            table.clone(),
            shared_state.clone(),
            metrics.clone(),
        )?;
        new_figures.push(Subject::proxy(), metrics.clone());
        new_figures.push(Subject::proxy(), proxy.clone());
        new_figures.push(Subject::proxy(), table.clone());
        new_figures.push(Subject::proxy(), Arc::new(LogFigures));
        let usage = Usage::start(&settings, new_figures, shared_state.clone(), lifecycle.clone())?;
        let drains = Arc::new(Drains::new(proxy.registry().clone(), table.clone(), settings.drain));

        let health_checks = HealthChecks {
            table: table.clone(),
            lifecycle: lifecycle.clone(),
            fd_reserve: proxy.fd_reserve().clone(),
            fd_limit,
            interval: settings.health_check_interval,
        };
        tasks.spawn("health checks", health_checks.run());

        // It opens before the routes load, so that a probe can tell a slow start from a dead one.
        let admin = Admin {
            lifecycle: lifecycle.clone(),
            tasks: tasks.clone(),
            proxy: proxy.clone(),
            registry: proxy.registry().clone(),
            listeners: proxy.listeners().clone(),
            fd_reserve: proxy.fd_reserve().clone(),
            drains: drains.clone(),
            table: table.clone(),
            shared_state: shared_state.clone(),
            metrics: metrics.clone(),
            usage: usage.clone(),
            balancers: settings.accept_proxy_protocol.clone(),
        };
        let admin_listeners = AdminListeners::open(admin, &settings)?;

        let start_metadata = |address| {
            MetadataServer::start(address, &settings, proxy.clone(), table.clone(), metrics.clone())
        };
        let metadata = settings.metadata_listen.map(start_metadata).transpose()?;

        // A change of routes should delay neither a query, nor a probe or a hand-over.
        let discovery_thread =
            start_low_priority_thread("discovery").context("can't start discovery")?;
        let mut api = None;
        if settings.kubernetes.is_some() {
            let connecting = Api::connect(settings.timeouts.api, metrics.clone());
            api = Some(discovery_thread.spawn(connecting).await??);
        }
        let discovery = Discovery {
            table: table.clone(),
            shared_state,
            metrics: metrics.clone(),
            role: Role::Proxy,
        };
        let config_file = flags.config.clone();
        let (backend_names, learnt) = {
            let _in_thread = discovery_thread.enter();
            discovery.start(flags, config, api.as_ref(), hangups, &tasks)?
        };
        let node = match &settings.node {
            Some(node) => {
                // It has a client of its own, so that a drain never waits behind a table build.
                let api = Api::connect(settings.timeouts.api, metrics.clone()).await?;
                drain::follow_node(&api, node, &drains, &lifecycle, &tasks)
            }
            None => watch::channel(NodeVerdict::Serve).1,
        };

        let parts = handover::Parts {
            lifecycle: lifecycle.clone(),
            proxy: proxy.clone(),
            table: table.clone(),
            backend_names: backend_names.clone(),
            learnt,
            metrics,
            usage: usage.clone(),
        };
        let watches_kubernetes = settings.kubernetes.is_some();
        let new_handover =
            |settings| Handover::new(settings, config_file.as_deref(), watches_kubernetes, parts);
        let handover = settings.handover.as_ref().map(new_handover).transpose()?;

        Ok(Self {
            settings,
            config_file,
            lifecycle,
            tasks,
            table,
            backend_names,
            node,
            proxy,
            drains,
            usage,
            admin_listeners,
            metadata,
            handover,
        })
    }

    pub(super) async fn load_routes(&self) -> Event {
        let mut swaps = self.table.swaps();
        while self.table.load().built.is_none() {
            let _ = swaps.changed().await;
        }
        let first_answers = async {
            while self.table.load().awaits_clusters {
                let _ = swaps.changed().await;
            }
        };
        let _ = timeout(FIRST_ANSWER_TIMEOUT, first_answers).await;
        let mut node = self.node.clone();
        let verdict = node.wait_for(|verdict| *verdict != NodeVerdict::Unknown);
        let _ = timeout(NODE_VERDICT_TIMEOUT, verdict).await;

        self.tasks.spawn("port routes", self.proxy.listeners().clone().follow_port_routes());
        self.tasks.spawn("tidying", self.proxy.clone().run_housekeeping());
        self.tasks.spawn("admin sockets", self.admin_listeners.clone().keep_open());
        if let Some(metadata) = &self.metadata {
            self.tasks.spawn("metadata socket", metadata.clone().keep_open(self.lifecycle.clone()));
        }
        self.drains.handle_node(*node.borrow_and_update());
        self.tasks.spawn("drain pacer", self.drains.clone().run(node));
        if let Some(handover) = &self.handover {
            self.tasks.spawn("adoptions", report_adoptions(handover.clone(), self.drains.clone()));
        }
        Event::RoutesLoaded
    }

    pub(super) async fn serve(&self) -> Event {
        // If this fails, `keep_open` reports it and tries again.
        let _ = self.admin_listeners.open_missing();
        let capacity = self.proxy.stats().capacity;
        tracing::info!(version = env!("CARGO_PKG_VERSION"), capacity, "serving");
        service_manager::report_serving();
        if let Some(handover) = &self.handover {
            handover.prune_standbys().await;
        }
        pending().await
    }
}

/// A drain that is under way must cover the connections that a hand-over brings.
async fn report_adoptions(handover: Arc<Handover>, drains: Arc<Drains>) {
    loop {
        handover.adoption().await;
        drains.connections_adopted();
    }
}
