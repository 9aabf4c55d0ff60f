//! `messina check`. What would stop `run` is an error, and what it would not serve is a warning.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Result, ensure};

use super::{counted, say};
use crate::config::{Config, ObjectName, Options, StartupConfig};
use crate::discovery::{credential_faults, preview};
use crate::net::inherited::overlap;
use crate::routing::{RouteKey, Table};
use crate::telemetry::text::{escaped, shortened};

pub(super) fn run(flags: &Options) -> Result<()> {
    ensure!(flags.config.is_some(), "give the file to check with --config");
    let config = Config::load(flags)?;
    let (routes, clusters) = (&config.reloadable.routes, &config.reloadable.clusters);
    let mut errors = port_clashes(&config.startup);
    errors.extend(clusters.iter().flat_map(|cluster| cluster.login_faults()));
    ensure!(errors.is_empty(), "{}", errors.join("\n"));

    let table = preview(&config)?;
    let warnings = [
        repeated_listeners(&config.startup),
        refusals(&table),
        unused_tenants(&config, &table),
        similar_tenants(&table),
        repeated_backends(&config),
        unserved_metadata(&config),
        unusable_credentials(&config),
    ];
    let warnings = warnings.concat();
    for warning in &warnings {
        say(format!("warning: {}", escaped(&shortened(warning.clone()))))?;
    }
    let mut counts = vec![counted(routes.len(), "route")];
    counts.extend((!clusters.is_empty()).then(|| counted(clusters.len(), "cluster")));
    counts.extend((!warnings.is_empty()).then(|| counted(warnings.len(), "warning")));
    say(format!("ok: {}", counts.join(", ")))
}

fn port_clashes(startup: &StartupConfig) -> Vec<String> {
    let mut clashes = Vec::new();
    for (index, &address) in startup.listen.iter().enumerate() {
        // `[::]` leaves IPv4 to another `--listen` address that has its port.
        let has_ipv4_twin =
            startup.listen.iter().any(|other| other.is_ipv4() && other.port() == address.port());
        let earlier = startup.listen[..index].iter();
        let earlier = earlier.filter(|it| it.is_ipv4() == address.is_ipv4() && **it != address);
        let admin = Some(&startup.admin).filter(|admin| match admin.is_ipv4() {
            true => address.is_ipv4() || (address.ip().is_unspecified() && !has_ipv4_twin),
            false => address.is_ipv6() || admin.ip().is_unspecified(),
        });
        let others = earlier.map(|it| ("--listen", it)).chain(admin.map(|it| ("--admin", it)));
        for (flag, other) in others.filter(|(_, other)| overlap(address, **other)) {
            let port = address.port();
            clashes
                .push(format!("port {port} is used twice: --listen {address} and {flag} {other}"));
        }
    }
    clashes
}

/// `run` listens there once, but another port was most likely meant.
fn repeated_listeners(startup: &StartupConfig) -> Vec<String> {
    let mut seen = HashSet::new();
    let repeats = startup.listen.iter().filter(|address| !seen.insert(*address));
    repeats.map(|address| format!("--listen {address} is given twice")).collect()
}

fn refusals(table: &Table) -> Vec<String> {
    let refusals = table.rejections().map(|rejection| {
        let (source, detail) = (&rejection.source, rejection.kind.to_string());
        match rejection.keys.first().map(RouteKey::to_string) {
            Some(key) if !detail.starts_with(&key) => format!("{source}: route {key}: {detail}"),
            _ => format!("{source}: {detail}"),
        }
    });
    refusals.collect()
}

/// On Kubernetes a tenant may be a namespace, whose routes are not in the file.
fn unused_tenants(config: &Config, table: &Table) -> Vec<String> {
    let may_be_a_namespace = |name: &str| {
        config.startup.kubernetes.as_ref().is_some_and(|settings| {
            let is_watched =
                settings.namespaces.is_empty() || settings.namespaces.iter().any(|it| it == name);
            is_watched && name.parse::<ObjectName>().is_ok()
        })
    };
    let unused = table.unused_tenants();
    let unused = unused.filter(|it| it.nearest.is_some() || !may_be_a_namespace(it.name));
    unused.map(|unused| unused.to_string()).collect()
}

/// A route under `Shop` escapes the limits and the source lists of `shop`.
fn similar_tenants(table: &Table) -> Vec<String> {
    let tenants: BTreeSet<&str> = table.routes().map(|route| &*route.spec.tenant).collect();
    let mut seen = HashMap::new();
    let pairs = tenants.into_iter().filter_map(|name| {
        let other = seen.insert(name.trim_end_matches(['.', ',', ';']).to_lowercase(), name)?;
        Some(format!("{other:?} and {name:?} are two tenants; did you mean one?"))
    });
    pairs.collect()
}

/// It does no harm, but another node was most likely meant.
fn repeated_backends(Config { reloadable, .. }: &Config) -> Vec<String> {
    let seeds = reloadable.clusters.iter().map(|cluster| &cluster.route);
    let repeats = reloadable.routes.iter().chain(seeds).filter_map(|route| {
        let mut seen = HashSet::new();
        let repeated = route.backends.iter().find(|backend| !seen.insert(backend.to_string()))?;
        Some(format!("{}: route {}: {repeated} is listed twice", route.spec.source, route.spec.key))
    });
    repeats.collect()
}

fn unserved_metadata(Config { startup, reloadable }: &Config) -> Vec<String> {
    let with_metadata = reloadable.clusters.iter().filter(|it| it.files.metadata.is_some());
    let unserved = with_metadata.filter(|_| startup.metadata_listen.is_none()).map(|cluster| {
        let spec = &cluster.route.spec;
        format!("{}: {} has `metadata`, but there is no --metadata-listen", spec.source, spec.key)
    });
    unserved.collect()
}

/// It is no error, since the files may be only on the proxy's machine.
fn unusable_credentials(Config { reloadable, .. }: &Config) -> Vec<String> {
    let faults = reloadable.clusters.iter().flat_map(|cluster| {
        let spec = &cluster.route.spec;
        let faults = credential_faults(spec, &cluster.files);
        faults.into_iter().map(|fault| format!("{}: {fault}", spec.source))
    });
    faults.collect()
}
