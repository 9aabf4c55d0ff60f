//! `messina routes`.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::Args;

use super::{Target, explain, say, tables};
use crate::admin::explain::Explanation;
use crate::admin::json;

#[derive(Args)]
pub(super) struct Routes {
    /// Explain this one server name, or NAME:PORT, or a port route's PORT; fail if it has no route
    name: Option<String>,
    #[command(flatten)]
    target: Target,
    /// Only this tenant's
    #[arg(long, value_name = "NAME", conflicts_with = "name")]
    tenant: Option<String>,
    /// With a name, say whether the source lists admit this address
    #[arg(long, value_name = "IP", requires = "name")]
    client: Option<IpAddr>,
    /// Print the admin server's JSON
    #[arg(long)]
    json: bool,
}

impl Routes {
    pub(super) async fn run(self) -> Result<()> {
        if self.name.is_some() { self.explain().await } else { self.list().await }
    }

    async fn explain(self) -> Result<()> {
        let query = [("name", self.name), ("client", self.client.map(|ip| ip.to_string()))];
        let body = self.target.admin.call("GET", "/routes/explain", &query).await?;
        let explanation: Explanation = serde_json::from_str(&body)?;
        let (name, has_route) = (explanation.name.clone(), !explanation.matches.is_empty());
        say(if self.json { body } else { explain::describe(explanation, self.client) })?;
        ensure!(has_route, "{name} has no route");
        Ok(())
    }

    async fn list(self) -> Result<()> {
        let body = self.target.admin.call("GET", "/routes", &[("tenant", self.tenant)]).await?;
        if self.json {
            return say(body);
        }
        let json::Routes { routes, refused, clusters, suspended, warnings, .. } =
            serde_json::from_str(&body)?;
        let has_lists = routes.iter().any(|route| !route.source_lists.is_empty());
        let parts = [
            Some(tables::routes(&routes)),
            has_lists.then(|| tables::source_lists(&routes)),
            (!clusters.is_empty()).then(|| tables::clusters(clusters)),
            (!suspended.is_empty()).then(|| tables::column("SUSPENDED TENANT", suspended)),
            (!refused.is_empty()).then(|| tables::refused(refused)),
            (!warnings.is_empty()).then(|| tables::column("WARNING", warnings)),
        ];
        say(parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n"))
    }
}
