//! `messina connections`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::columns::align;
use super::{Target, say};
use crate::admin::json::Connection;

const HEADING: [&str; 14] = [
    "TENANT",
    "CLIENT",
    "NAME",
    "BACKEND",
    "AGE",
    "IDLE",
    "CLIENT RTT",
    "BACKEND RTT",
    "TO BACKEND",
    "TO CLIENT",
    "LONGEST WAIT",
    "SOURCE",
    "STARTED",
    "ID",
];

#[derive(Args)]
pub(super) struct Connections {
    #[command(flatten)]
    target: Target,
    /// Only this tenant's
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Only those that asked for this server name, or *.suffix; :PORT selects a listener
    #[arg(long, value_name = "NAME")]
    name: Option<String>,
    /// Only those from this address, address and port, or network
    #[arg(long, value_name = "ADDR")]
    client: Option<String>,
    /// Only those to this address, address and port, or network
    #[arg(long, value_name = "ADDR")]
    backend: Option<String>,
    /// Print the admin server's JSON
    #[arg(long)]
    json: bool,
}

impl Connections {
    pub(super) async fn run(self) -> Result<()> {
        let Self { target, tenant, name, client, backend, json } = self;
        let query = [("tenant", tenant), ("name", name), ("client", client), ("backend", backend)];
        let body = target.admin.call("GET", "/connections", &query).await?;
        if json {
            return say(body);
        }
        let connections: Vec<Connection> = serde_json::from_str(&body)?;
        say(align(HEADING, connections.into_iter().map(row)))
    }
}

fn row(connection: Connection) -> [String; 14] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let whole_seconds =
        |seconds: f64| humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    let millis = |seconds: f64| format!("{:.2}ms", seconds * 1000.0);
    [
        connection.tenant,
        connection.client.to_string(),
        connection.name.unwrap_or_else(|| format!(":{}", connection.port)),
        connection.backend.to_string(),
        whole_seconds(connection.age_seconds),
        or_dash(connection.idle_seconds.map(whole_seconds)),
        or_dash(connection.client_rtt_seconds.map(millis)),
        or_dash(connection.backend_rtt_seconds.map(millis)),
        connection.bytes_to_backend.to_string(),
        connection.bytes_to_client.to_string(),
        or_dash(connection.longest_wait_seconds.map(|seconds| format!("{seconds:.3}s"))),
        or_dash(connection.source.map(|source| source.to_string())),
        or_dash(connection.started),
        or_dash(connection.id),
    ]
}
