//! The table that a config would give, for `messina check`. Nothing is looked up or dialled.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};

use super::address_policy::AddressPolicy;
use super::builder::{Builder, Sources};
use super::clusters::Followers;
use super::configured::Configured;
use super::publisher::interfaces;
use crate::config::{Config, StaticRoute, Target};
use crate::routing::{RouteSpec, SharedState, Table};

pub(crate) fn preview(Config { startup, reloadable }: &Config) -> Result<Table> {
    let interfaces = interfaces().context("can't list this machine's addresses")?;
    let policy = AddressPolicy::new(startup, reloadable, interfaces);
    let configured = Configured::new(Arc::new(reloadable.clone()), policy, with_known_addresses);
    let mut builder = Builder::new(Followers::new(startup, false, Arc::default()), Arc::default());
    builder.mark_all_changed(&configured);
    let sources = Sources { configured: &configured, store: None };
    builder.refresh(sources);
    Ok(builder.build(sources, &Table::default(), &SharedState::default()))
}

fn with_known_addresses(route: &StaticRoute) -> RouteSpec {
    let addresses = route.backends.iter().filter_map(|target| match target {
        Target::Address(address) => Some(*address),
        Target::Name(name, port) => {
            (name.as_str() == "localhost").then(|| SocketAddr::from((Ipv4Addr::LOCALHOST, *port)))
        }
    });
    RouteSpec { endpoints: addresses.map(Into::into).collect(), ..route.spec.clone() }
}
