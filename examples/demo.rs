//! A stand-in CQL cluster, the real proxy and the real Rust driver, through the changes that make
//! other proxies cut connections. With `--stay` it keeps running afterwards.

#[path = "../tests/support/mod.rs"]
mod support;

use std::process::ExitCode;

use serde_json::json;
use support::driver::Load;
use support::process::{Messina, PROGRAM, Site};
use support::standin::{Cluster, Flavour};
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
    let shop = Cluster::on_loopback("shop.example.test", NODES as u128, Flavour::Tls);
    let config =
        |more: &[_]| json!({"routes": ([&shop.routes("shop"), more].concat())}).to_string();
    let site = Site::new(&config(&[]));
    let mut proxy = site.start(FLAGS).await;
    let load = Load::start(&shop.write_credentials(&site.path(""), site.listen)).await;
    load.reaches(NODES).await;
    println!("Tenant `shop` has {NODES} stand-in nodes behind messina on {}.", site.listen);
    println!("The ScyllaDB Rust driver is querying them over mutual TLS.\n");

    println!("{:<52}{:>8}{:>8}{:>20}", "", "queries", "failed", "connections closed");
    let mut watch = Watch::new(&shop, &load);

    let blog = Cluster::on_loopback("blog.example.test", 2, Flavour::Tls);
    site.reconfigure(&config(&blog.routes("blog"))).await;
    watch.report("Another tenant is added").await;
    site.reconfigure(&config(&[])).await;
    watch.report("The other tenant is removed").await;

    let mut old = std::mem::replace(&mut proxy, site.start(FLAGS).await);
    old.exited().await;
    watch.report("The proxy is upgraded: a new process takes over").await;

    // With one proxy and no balancer, the driver's new connections come back to the same one.
    site.cli("drain --tenant shop").await;
    until("the pools to refill", async || site.metric("connections_open").await > NODES as f64)
        .await;
    watch.report("`messina drain` closes them all, a node at a time").await;

    let score = load.score();
    println!("\nQueries per node:");
    score.per_node.iter().for_each(|(node, count)| println!("  {node}  {count}"));
    println!(
        "Queries failed: {}. Misrouted: {}.",
        score.failed.values().sum::<usize>(),
        score.misrouted
    );
    score.failed.iter().for_each(|(error, count)| println!("  {count}: {error}"));

    if stay {
        suggest(&proxy, &shop);
        let _ = tokio::signal::ctrl_c().await;
    }
    if score.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints what each step did to the tenant.
struct Watch<'a> {
    cluster: &'a Cluster,
    load: &'a Load,
    so_far: [usize; 3],
}

impl<'a> Watch<'a> {
    fn new(cluster: &'a Cluster, load: &'a Load) -> Self {
        let mut watch = Self { cluster, load, so_far: [0; 3] };
        watch.since_last();
        watch
    }

    async fn report(&mut self, step: &str) {
        self.load.reaches(NODES).await;
        let [queries, failed, closed] = self.since_last();
        println!("{step:<52}{queries:>8}{failed:>8}{closed:>20}");
    }

    fn since_last(&mut self) -> [usize; 3] {
        let score = self.load.score();
        let now =
            [score.succeeded(), score.failed.values().sum(), self.cluster.connections_closed()];
        let before = std::mem::replace(&mut self.so_far, now);
        std::array::from_fn(|index| now[index] - before[index])
    }
}

fn suggest(proxy: &Messina, shop: &Cluster) {
    let (admin, files) = (proxy.admin, proxy.path(""));
    let (files, messina) = (files.display(), "cargo run -q --release --");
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
