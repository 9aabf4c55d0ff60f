//! Compares this build with the binary that `AGAINST` names, both at their defaults. With no
//! `AGAINST` it compares this build with itself, which shows the noise.

#[path = "../tests/support/mod.rs"]
mod support;

use std::ffi::OsStr;
use std::process::Command;

use clap::Parser;
use support::measure::Cores;
use support::process::{Sandbox, routes};
use support::rounds::{Options, Samples};
use support::workloads::{Backends, ECHO, Target};

const ROWS: [&str; 3] = [
    "256 B round trips, 256 connections: µs of CPU each",
    "one connection, 256 B: p50 µs",
    "connect, hello, close: µs of CPU each",
];

/// The differences of interest are a few percent, and single rounds vary by more.
const ROUNDS_FACTOR: usize = 5;

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let options = Options::parse();
    let cores = Cores::claim();
    let this = OsStr::new(env!("CARGO_BIN_EXE_messina"));
    let other = std::env::var_os("AGAINST").unwrap_or(this.into());

    let mut figures = ROWS.map(|_| [Samples::default(), Samples::default()]);
    let mut order = [(0, this), (1, &other)];
    for _ in 0..ROUNDS_FACTOR * options.rounds() {
        order.reverse();
        for (column, binary) in order {
            let measured = measure_once(binary, &options, &cores).await;
            figures.iter_mut().zip(measured).for_each(|(row, figure)| row[column].0.push(figure));
        }
    }
    println!("| Workload | This build | The other | This ÷ the other |\n|{}", " --- |".repeat(4));
    for (title, [this, other]) in ROWS.iter().zip(figures) {
        println!(
            "| {title} | {:.1} | {:.1} | {} |",
            this.median(),
            other.median(),
            this.over(&other)
        );
    }
}

async fn measure_once(binary: &OsStr, options: &Options, cores: &Cores) -> [f64; 3] {
    let backends = Backends::start();
    let sandbox = Sandbox::new(&routes(&[(ECHO, &[backends.echo.address])]));
    let mut command = Command::new(binary);
    command.args(["run", "--workers=1", "--config=config.yaml"]).current_dir(sandbox.path(""));
    command.args([format!("--listen={}", sandbox.listen), format!("--admin={}", sandbox.admin)]);
    let proxy = cores.for_proxy(|| sandbox.launch(command)).serving().await;
    let target = Target::proxy(proxy.listen, proxy.pid());
    let span = options.span();
    [
        target.round_trips(256, 256).await.cost(proxy.pid(), span).await,
        target.latencies(256, span / 2).await.median(),
        target.churn(16).cost(proxy.pid(), span / 2).await,
    ]
}
