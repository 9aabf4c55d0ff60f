//! An SNI-routing TLS passthrough proxy for CQL. docs/architecture.md is the map of this crate.
//!
//! The product is the `messina` binary; this library is not an interface.

// Each group imports only from the groups below it.
mod app;
mod cli;

mod admin;

mod drain;
mod handover;

mod discovery;
mod proxy;

mod logging;
mod unix;

mod config;
mod metrics;
mod relay;
mod vitals;

mod routing;
mod wire;

mod tally;

#[doc(hidden)]
pub mod internals;
#[cfg(test)]
mod testing;

pub use cli::main;
