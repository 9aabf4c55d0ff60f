//! Drives the built binary. These need no root and nothing installed; tests/system has the rest.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod audit;
mod bad_input;
mod balancers;
mod bandwidth;
mod bundle;
mod check;
mod cluster_settings;
mod clusters;
mod config;
mod connections;
mod diagnostic_log;
mod digest;
mod drain;
mod drain_changes;
mod drivers;
mod explain;
mod handover;
mod in_place;
mod interceptor;
mod kubernetes;
mod kubernetes_clusters;
mod limits;
mod metadata;
mod misspellings;
mod pins;
mod probe_bundle;
mod quiet_close;
mod random_events;
mod ratios;
mod relay;
mod rollback;
mod routing;
mod shortage;
mod sick_backends;
mod signals;
mod source_lists;
mod stalls;
mod take_over;
mod tenants;
mod usage;
mod watcher;

/// Nearly every test needs these.
mod prelude {
    pub(crate) use std::time::{Duration, Instant};

    pub(crate) use rustix::process::Signal;
    pub(crate) use serde_json::{Value, json};
    pub(crate) use tokio::io::{AsyncReadExt, AsyncWriteExt};
    pub(crate) use tokio::net::TcpStream;

    pub(crate) use crate::support::hello::Hello;
    pub(crate) use crate::support::peers::*;
    pub(crate) use crate::support::process::{Messina, Sandbox, routes};
    pub(crate) use crate::support::{until, until_equal, with_timeout};

    /// A proxy with the one route `a.test`, of tenant `a`.
    pub(crate) async fn one_route(flags: &str) -> (Messina, Backend) {
        let backend = Backend::new();
        (Messina::start(&routes(&[("a.test", &[backend.address])]), flags).await, backend)
    }

    /// A sandbox with `a.test` and `b.test`, of two tenants, on one echoing backend.
    pub(crate) fn two_tenants() -> (Sandbox, RunningBackend) {
        let echo = Backend::new().echo();
        (Sandbox::new(&routes(&[("a.test", &[echo.address]), ("b.test", &[echo.address])])), echo)
    }

    pub(crate) async fn many<T>(count: usize, make: impl AsyncFn() -> T) -> Vec<T> {
        let mut made = Vec::new();
        for _ in 0..count {
            made.push(make().await);
        }
        made
    }

    pub(crate) async fn ping_all(clients: &mut [TcpStream]) {
        for client in clients {
            ping(client).await;
        }
    }
}
