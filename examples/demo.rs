//! Runs a stand-in CQL cluster, the real proxy and the real Rust driver through the changes that
//! make other proxies cut connections. With `--stay` it keeps running afterwards.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::ExitCode;

use serde_json::json;
use support::driver::Load;
use support::process::{Messina, PROGRAM, Sandbox};
use support::standin::{Cluster, Transport};
use support::until;

const NODES: usize = 3;
const FLAGS: &str = "--handover handover.sock --drain-delay 1s --drain-window 10s";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        // The demo starts copies of itself as the proxy.
        [PROGRAM, ..] => messina::main(),
        [_] => demo(false),
        [_, "--stay"] => demo(true),
        _ => {
            eprintln!("usage: demo [--stay]");
            ExitCode::from(2)
        }
    }
}

#[tokio::main]
async fn demo(stay: bool) -> ExitCode {
    let shop = Cluster::on_loopback("shop.example.test", NODES as u128, Transport::Tls);
    let config =
        |more: &[_]| json!({"routes": ([&shop.routes("shop"), more].concat())}).to_string();
    let sandbox = Sandbox::new(&config(&[]));
    let mut proxy = sandbox.start(FLAGS).await;
    let load = Load::start(&shop.write_credentials(&sandbox.path(""), sandbox.listen)).await;
    load.reaches(NODES).await;
    println!("Tenant `shop` has {NODES} stand-in nodes behind messina on {}.", sandbox.listen);
    println!("The ScyllaDB Rust driver is querying them over mutual TLS.\n");

    println!("{:<52}{:>8}{:>8}{:>20}", "", "queries", "failed", "connections closed");
    let mut reporter = Reporter::new(&shop, &load);

    let blog = Cluster::on_loopback("blog.example.test", 2, Transport::Tls);
    sandbox.reconfigure(&config(&blog.routes("blog"))).await;
    reporter.report("Another tenant is added").await;
    sandbox.reconfigure(&config(&[])).await;
    reporter.report("The other tenant is removed").await;

    let mut old = std::mem::replace(&mut proxy, sandbox.start(FLAGS).await);
    old.exited().await;
    reporter.report("The proxy is upgraded: a new process takes over").await;

    // With one proxy and no balancer, the driver's new connections come back to the same one.
    sandbox.cli("drain --tenant shop").await;
    until("the pools to refill", async || sandbox.metric("connections_open").await > NODES as f64)
        .await;
    reporter.report("`messina drain` closes them all, a node at a time").await;

    let stats = load.stats();
    println!("\nQueries per node:");
    for (node, count) in &stats.per_node {
        println!("  {node}  {count}");
    }
    println!(
        "Queries failed: {}. Misrouted: {}.",
        stats.failed.values().sum::<usize>(),
        stats.misrouted
    );
    for (error, count) in &stats.failed {
        println!("  {count}: {error}");
    }

    if stay {
        suggest(&proxy, &shop);
        let _ = tokio::signal::ctrl_c().await;
    }
    if stats.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints what each step did to the tenant.
struct Reporter<'a> {
    cluster: &'a Cluster,
    load: &'a Load,
    so_far: [usize; 3],
}

impl<'a> Reporter<'a> {
    fn new(cluster: &'a Cluster, load: &'a Load) -> Self {
        let mut reporter = Self { cluster, load, so_far: [0; 3] };
        reporter.since_last();
        reporter
    }

    async fn report(&mut self, step: &str) {
        self.load.reaches(NODES).await;
        let [queries, failed, closed] = self.since_last();
        println!("{step:<52}{queries:>8}{failed:>8}{closed:>20}");
    }

    fn since_last(&mut self) -> [usize; 3] {
        let stats = self.load.stats();
        let now =
            [stats.succeeded(), stats.failed.values().sum(), self.cluster.connections_closed()];
        let before = std::mem::replace(&mut self.so_far, now);
        std::array::from_fn(|index| now[index] - before[index])
    }
}

fn suggest(proxy: &Messina, shop: &Cluster) {
    let admin = proxy.admin;
    let files = proxy.path("");
    let files = files.display();
    let messina = "cargo run -q --";
    println!(
        "\nStill running; Ctrl-C ends it. In another terminal, try:
  {messina} routes --admin {admin}
  {messina} connections --admin {admin}
  {messina} drain --admin {admin} --dry-run
  {messina} probe cql.{} --via {} --ca {files}ca.crt --cert {files}client.crt --key {files}client.key
  curl http://{admin}/metrics
  $EDITOR {files}config.yaml",
        shop.domain, proxy.listen
    );
}
