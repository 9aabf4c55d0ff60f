//! The `controller` command: the part that writes to the cluster. It listens on no port.

mod guards;
mod plan;
mod template;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{Arg, Args};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::{Config, NamespacedName, ObjectName, Options};
use crate::discovery::{Discovery, Role};
use crate::kube_client::api::Api;
use crate::routing::SharedState;
use crate::tasks::Tasks;
use crate::telemetry::logging::Log;
use crate::telemetry::metrics::Metrics;
use guards::Guards;
use plan::Planner;
use template::Template;

const TASK_CHECK_PERIOD: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(mut_args(hide_unless_ours))]
pub(crate) struct Flags {
    /// The guard pod, as a pod template in JSON; without it no guard is made
    #[arg(long, env = "MESSINA_GUARD_TEMPLATE", value_name = "FILE")]
    guard_template: Option<PathBuf>,

    /// The proxies' DaemonSet, in our own namespace
    #[arg(long, env = "MESSINA_DAEMON_SET", value_name = "NAME", default_value = "messina")]
    daemon_set: ObjectName,

    /// Our own Deployment, which owns the guards and names our Lease
    #[arg(
        long,
        env = "MESSINA_DEPLOYMENT",
        value_name = "NAME",
        default_value = "messina-controller"
    )]
    deployment: ObjectName,

    #[command(flatten)]
    proxy: Options,
}

/// `messina help run` describes the rest.
fn hide_unless_ours(flag: Arg) -> Arg {
    let ours = ["guard_template", "daemon_set", "deployment", "kubernetes", "publish_service"];
    let id = flag.get_id().as_str();
    let is_ours = ours.contains(&id) || id.starts_with("gateway_");
    flag.hide(!is_ours)
}

/// The workloads of one installation. They share a namespace.
struct Workloads {
    daemon_set: NamespacedName,
    deployment: NamespacedName,
}

pub(crate) async fn run(flags: Flags) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let config = Config::load(&flags.proxy)?;
    let _log = Log::start(config.startup.log_format, config.startup.log_level)?;
    let tasks = start(flags, config).await?;
    loop {
        tokio::select! {
            _ = terminate.recv() => return Ok(()),
            () = tokio::time::sleep(TASK_CHECK_PERIOD) => {}
        }
        // The kubelet starts us again, so no probe is needed.
        if let Some(task) = tasks.dead() {
            bail!("{task} has stopped");
        }
    }
}

async fn start(flags: Flags, config: Config) -> Result<Tasks> {
    let settings = &config.startup;
    let template = flags.guard_template.as_deref().map(Template::read).transpose()?;
    let publishes = settings
        .kubernetes
        .as_ref()
        .is_some_and(|it| it.publish_service.is_some() || it.gateway_api.is_some());
    ensure!(
        template.is_some() || publishes,
        "nothing to do: give --guard-template, or --kubernetes with --publish-service or --gateway-api"
    );
    let tasks = Tasks::default();
    let metrics = Arc::new(Metrics::default());
    let api = Api::connect(settings.timeouts.api, metrics.clone()).await?;

    if let Some(template) = template {
        let namespace = api.own_namespace();
        let ours = |ObjectName(name)| NamespacedName { namespace: namespace.into(), name };
        let workloads =
            Workloads { daemon_set: ours(flags.daemon_set), deployment: ours(flags.deployment) };
        let longest_drain = settings.drain.delay + settings.drain.window;
        let planner = Planner { workloads, template, longest_drain };
        tasks.spawn("guard keeper", Guards::watch(&api, planner, &tasks).run());
    }
    // Status and Events say which objects the proxies serve, so we build the table that they do.
    if publishes {
        let shared_state = Arc::new(SharedState::default());
        let discovery =
            Discovery { table: Arc::default(), shared_state, metrics, role: Role::Controller };
        discovery.start(flags.proxy, config, Some(&api), signal(SignalKind::hangup())?, &tasks)?;
    }
    Ok(tasks)
}
