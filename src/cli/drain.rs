//! `messina drain`.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::columns::align;
use super::{Target, counted, say};
use crate::config::{Cidr, DurationValue};
use crate::drain::{Cause, Phase, PlannedTurn, Progress, Scope};
use crate::routing::canonical_network;
use crate::telemetry::text::escaped;

/// Often enough to look live, and to see a finished drain while it is still listed.
const POLL_PERIOD: Duration = Duration::from_millis(500);

#[derive(Args)]
pub(super) struct Drain {
    #[command(flatten)]
    target: Target,
    /// Only this tenant's connections. With neither this nor --client the whole proxy drains, and
    /// stays unready until --cancel
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only the connections from this address or network. It may connect again at once
    #[arg(long, value_name = "CIDR")]
    client: Option<Cidr>,
    /// The wait before the first close [default: the proxy's --drain-delay, or none for a tenant or
    /// a client]
    #[arg(long, value_name = "D")]
    delay: Option<DurationValue>,
    /// The time over which closes are spread [default: the proxy's --drain-window]. A drain that
    /// is under way takes a new window or delay from now on
    #[arg(long, value_name = "D")]
    window: Option<DurationValue>,
    /// Print the schedule and close nothing
    #[arg(long)]
    dry_run: bool,
    /// Start the drain and return, without following it
    #[arg(long, conflicts_with = "dry_run")]
    detach: bool,
    /// Stop a drain that this command started, and turn ready again
    #[arg(long, conflicts_with_all = ["dry_run", "detach", "delay", "window"])]
    cancel: bool,
}

impl Drain {
    pub(super) async fn run(self) -> Result<()> {
        if self.cancel {
            self.call("DELETE", "/drain").await?;
            return say("cancelled");
        }
        if self.dry_run {
            let plan = self.call("GET", "/drain/plan").await?;
            return print_plan(serde_json::from_str(&plan)?);
        }

        let progress = self.progress("POST").await?;
        let tenant = self.tenant.as_ref().map(|name| format!(" --tenant {}", escaped(name)));
        let tenant = tenant.unwrap_or_default();
        let client = self.scope().client.map(|it| format!(" --client {it}")).unwrap_or_default();
        say(format!(
            "draining; it goes on without this command, until `messina drain{tenant}{client} --cancel`"
        ))?;
        if self.detach && progress.phase != Phase::Done {
            return Ok(());
        }
        self.follow(progress).await
    }

    /// Prints a line whenever the phase or the count changes, until the drain is done.
    async fn follow(&self, mut progress: Progress) -> Result<()> {
        let mut shown = None;
        while progress.phase != Phase::Done {
            let Progress { phase, remaining, seconds_left, .. } = progress;
            if shown != Some((phase, remaining)) {
                shown = Some((phase, remaining));
                let left = counted(remaining, "connection");
                say(format!("{}: {left} left, {seconds_left:.0} s to go", phase.label()))?;
            }
            tokio::time::sleep(POLL_PERIOD).await;
            progress = self.progress("GET").await?;
        }
        say("drained")
    }

    /// Calls `/drain`, which lists every drain, and picks out ours.
    async fn progress(&self, method: &str) -> Result<Progress> {
        let drains: Vec<Progress> = serde_json::from_str(&self.call(method, "/drain").await?)?;
        let is_ours =
            |drain: &Progress| drain.cause == Cause::Manual && drain.scope() == self.scope();
        drains.into_iter().find(is_ours).context("the drain was cancelled")
    }

    fn scope(&self) -> Scope {
        let client = self.client.as_ref().map(|Cidr(network)| canonical_network(*network));
        Scope { tenant: self.tenant.clone(), client }
    }

    async fn call(&self, method: &str, path: &str) -> Result<String> {
        let text = |duration: &Option<DurationValue>| {
            Some(humantime::format_duration(duration.as_ref()?.0).to_string())
        };
        let query = [
            ("tenant", self.tenant.clone()),
            ("client", self.scope().client.map(|network| network.to_string())),
            ("delay", text(&self.delay)),
            ("window", text(&self.window)),
        ];
        self.target.admin.call(method, path, &query).await
    }
}

fn print_plan(turns: Vec<PlannedTurn>) -> Result<()> {
    let has_short_gaps = turns.iter().any(|turn| turn.has_short_gaps);
    let rows = turns.into_iter().map(|turn| {
        [
            turn.tenant,
            turn.cluster.unwrap_or_else(|| "-".into()),
            format!("{:.1} s", turn.first_close_seconds),
            format!("{:.1} s", turn.last_close_seconds),
            format!("{:.1} s", turn.quiet_wait_seconds),
            turn.connections.to_string(),
            Vec::from_iter(turn.backends).join(", "),
        ]
    });
    say(align(["TENANT", "CLUSTER", "FROM", "TO", "WAIT", "CONNECTIONS", "BACKENDS"], rows))?;
    if has_short_gaps {
        say("warning: the window is too short for 3 s between nodes; drivers may fail queries")?;
    }
    Ok(())
}
