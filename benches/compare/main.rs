//! Compares messina with its peers, and prints a Markdown table. See docs/performance.md.

#[path = "../../tests/support/mod.rs"]
mod support;

mod bare;
mod database;
mod network;
mod peers;
mod table;
mod workload;

use std::path::PathBuf;

use clap::Parser;
use database::Database;
use network::Network;
use support::measure::Cores;
use support::rounds::Options;
use workload::Workload;

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Run the proxies in this network namespace, as benches/veth does
    #[arg(long, hide = true)]
    veth: Option<PathBuf>,
    /// Query the cluster whose certificates are here, as benches/cassandra does
    #[arg(long, hide = true)]
    cassandra: Option<PathBuf>,
}

struct Bench {
    options: Options,
    cores: Cores,
    network: Network,
}

fn main() {
    if let Some(routes) = bare::requested_routes() {
        bare::run(&routes);
    }
    compare(Arguments::parse());
}

#[tokio::main(flavor = "current_thread")]
async fn compare(Arguments { options, veth, cassandra }: Arguments) {
    let network = veth.as_deref().map_or(Network::Loopback, Network::veth);
    let bench = Bench { options, cores: Cores::claim(), network };
    table::print_head();
    if let Some(directory) = cassandra {
        let database = Database::prepare(directory, &bench.options).await;
        let measure = async |path| database.measure(path, &bench).await;
        return table::print_rows(database::ROWS, database::paths(), &bench.options, measure).await;
    }
    for workload in Workload::ALL.into_iter().filter(|it| bench.options.includes(&it.name())) {
        let measure = async |path| workload.measure(path, &bench).await;
        table::print_rows(workload.rows(), workload.paths(), &bench.options, measure).await;
    }
}
