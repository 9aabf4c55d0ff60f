//! How messina's own costs move with size: routes, connections, swaps, hand-overs and drains.

#[path = "../../tests/support/mod.rs"]
mod support;

mod discovery;
mod lifecycle;
mod size;

use clap::Parser;
use support::measure::{Cores, Plan};
use support::process::{Messina, Site};

struct Bench {
    plan: Plan,
    cores: Cores,
}

impl Bench {
    /// With one worker, unless `flags` say otherwise.
    async fn start(&self, site: &Site, flags: &str) -> Messina {
        let mut command = site.command(&format!("run {flags}"));
        command.env("MESSINA_WORKERS", "1");
        self.cores.for_proxy(|| site.launch(command)).serving().await
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let bench = Bench { plan: Plan::parse(), cores: Cores::claim() };
    macro_rules! run {
        ($($module:ident::$name:ident),*) => {
            $(if bench.plan.includes(stringify!($name)) {
                $module::$name(&bench).await;
            })*
        };
    }
    run!(
        size::routes,
        size::connections,
        size::swaps,
        size::reloads,
        size::memory,
        size::silent,
        size::stalled,
        discovery::discovery,
        lifecycle::handover,
        lifecycle::drain
    );
}
