//! How messina's own costs grow with size: routes, connections, swaps, hand-overs and drains.

#[path = "../../tests/support/mod.rs"]
mod support;

mod bandwidth;
mod discovery;
mod lifecycle;
mod size;

use clap::Parser;
use support::measure::Cores;
use support::process::{Messina, Sandbox};
use support::rounds::Options;

struct Bench {
    options: Options,
    cores: Cores,
}

impl Bench {
    /// Starts the proxy with one worker, unless `flags` say otherwise.
    async fn start(&self, sandbox: &Sandbox, flags: &str) -> Messina {
        let mut command = sandbox.command(&format!("run {flags}"));
        command.env("MESSINA_WORKERS", "1");
        self.cores.for_proxy(|| sandbox.launch(command)).serving().await
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let bench = Bench { options: Options::parse(), cores: Cores::claim() };
    macro_rules! run {
        ($($module:ident::$name:ident),*) => {
            $(if bench.options.includes(stringify!($name)) {
                $module::$name(&bench).await;
            })*
        };
    }
    run!(
        size::routes,
        size::swaps,
        size::reloads,
        size::memory,
        size::scrape,
        size::silent,
        size::stalled,
        bandwidth::bandwidth,
        discovery::discovery,
        discovery::changes,
        lifecycle::handover,
        lifecycle::drain
    );
}
