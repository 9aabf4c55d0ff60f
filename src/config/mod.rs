//! The settings. Each comes from its flag, else the environment, else the file, else its default.

mod bandwidth;
mod clusters;
mod file;
mod gateway;
mod options;
pub(crate) mod read;
mod routes;
mod source_lists;
mod values;
mod yaml_limits;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use ipnet::IpNet;
use tracing::level_filters::LevelFilter;

use crate::net::inherited;
use crate::net::unix::UnixAddress;
use crate::routing::{Host, Limits, Pins, RouteKey, SourceLists, TenantLimits};
use crate::telemetry::logging::LogFormat;
use bandwidth::BandwidthValue;
use clusters::ClusterFlag;
pub(crate) use clusters::{ClusterFiles, LoginFiles, MetadataFiles, StaticCluster};
use file::File;
pub(crate) use gateway::GatewayApi;
pub(crate) use options::Options;
use options::TenantEntry;
pub(crate) use routes::{BackendName, DEFAULT_TENANT, StaticRoute, Target};
pub(crate) use values::{
    Cidr, DomainTemplate, DurationValue, NamespacedName, ObjectName, Text, Timeout,
};

pub(crate) const DEFAULT_ADMIN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 9143);
const DEFAULT_PORT: u16 = 9142;

/// More than any machine has CPUs. Each worker takes a thread, descriptors and a buffer.
const MAX_WORKERS: usize = 1024;

pub(crate) struct Config {
    pub(crate) startup: StartupConfig,
    pub(crate) reloadable: ReloadableConfig,
}

/// The settings that change only with a restart or an upgrade.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StartupConfig {
    pub(crate) listen: Vec<SocketAddr>,
    pub(crate) admin: SocketAddr,
    pub(crate) admin_socket: Option<UnixAddress>,
    pub(crate) metadata_listen: Option<SocketAddr>,
    /// The port that drivers dial, for the clusters that name none.
    pub(crate) metadata_port: Option<u16>,
    pub(crate) metadata_default_domain: Option<Host>,
    pub(crate) workers: Option<NonZeroUsize>,
    pub(crate) accept_proxy_protocol: Vec<IpNet>,
    pub(crate) health_check_interval: Option<Duration>,
    pub(crate) timeouts: Timeouts,
    pub(crate) drain: DrainTimes,
    pub(crate) handover: Option<Handover>,
    pub(crate) kubernetes: Option<Kubernetes>,
    pub(crate) node: Option<NodeWatch>,
    pub(crate) log_format: LogFormat,
    pub(crate) log_level: LevelFilter,
    pub(crate) log_connections: bool,
    pub(crate) usage_interval: Option<Duration>,
    pub(crate) route_metrics: bool,
}

/// The settings that a reload of the file changes.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ReloadableConfig {
    pub(crate) routes: Vec<StaticRoute>,
    pub(crate) clusters: Vec<StaticCluster>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) tenant_source_lists: Arc<BTreeMap<String, SourceLists>>,
    pub(crate) suspended_tenants: Arc<BTreeSet<String>>,
    pub(crate) pins: Arc<Pins>,
    pub(crate) backend_cidrs: Vec<IpNet>,
    pub(crate) bare_host_ids: bool,
    /// The `--listen` ports on which one tenant's bare host ids can't be contested.
    pub(crate) own_ports: BTreeMap<u16, Arc<str>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Timeouts {
    pub(crate) hello: Duration,
    pub(crate) peer: Duration,
    pub(crate) half_close: Duration,
    pub(crate) idle: Option<Duration>,
    pub(crate) api: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct DrainTimes {
    pub(crate) delay: Duration,
    pub(crate) window: Duration,
    pub(crate) removal_grace: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Handover {
    pub(crate) address: UnixAddress,
    pub(crate) secret_file: Option<PathBuf>,
    pub(crate) linger: bool,
    pub(crate) allow_route_loss: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Kubernetes {
    pub(crate) ingress_class: String,
    pub(crate) serve_http_ingresses: bool,
    pub(crate) domain_template: Option<DomainTemplate>,
    pub(crate) namespaces: Vec<String>,
    pub(crate) label_selector: Option<String>,
    pub(crate) port_range: Option<RangeInclusive<u16>>,
    pub(crate) publish_service: Option<NamespacedName>,
    pub(crate) replica_service: Option<NamespacedName>,
    pub(crate) node_name: Option<String>,
    pub(crate) gateway_api: Option<GatewayApi>,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NodeWatch {
    pub(crate) name: String,
    pub(crate) replica_service: Option<NamespacedName>,
    pub(crate) max_draining_nodes: Option<NonZeroUsize>,
    pub(crate) guard_selector: Option<String>,
}

impl Config {
    /// `flags` holds the environment's values too.
    pub(crate) fn load(flags: &Options) -> Result<Self> {
        let file = flags.config.as_deref().map(File::read).transpose()?;
        Self::resolve(flags, file.unwrap_or_default())
    }

    /// As `load`, with the file at `path` already read.
    pub(crate) fn from_bytes(flags: &Options, path: &Path, bytes: &[u8]) -> Result<Self> {
        Self::resolve(flags, File::parse(path, bytes)?)
    }

    pub(crate) fn parse(text: &[u8]) -> Result<Self> {
        Self::from_bytes(&Options::default(), Path::new("config"), text)
    }

    fn resolve(flags: &Options, File { options: file, routes, clusters }: File) -> Result<Self> {
        // A setting from the flags, or else from the file.
        macro_rules! pick {
            ($name:ident) => {
                flags.$name.clone().or_else(|| file.$name.clone())
            };
        }
        // As `pick`, for a `Text` around a newtype such as `Timeout`. It unwraps both.
        macro_rules! value {
            ($name:ident) => {
                pick!($name).map(|Text(value)| value.0)
            };
        }
        // As `value`, for a list.
        macro_rules! values {
            ($name:ident) => {
                pick!($name).into_iter().flatten().map(|Text(value)| value.0).collect()
            };
        }
        let seconds = Duration::from_secs;
        let count = |limit: Option<NonZeroUsize>| limit.map(NonZeroUsize::get);

        let publish_service = pick!(publish_service).map(|Text(service)| service);
        let replica_service = pick!(replica_service).map(|Text(service)| service);
        let mut namespaces: Vec<String> = values!(namespace);
        namespaces.sort();
        namespaces.dedup();
        let mut listen: Vec<SocketAddr> = values!(listen);
        if listen.is_empty() {
            listen.push((Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into());
        }

        let in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
        let drain_with_node = pick!(drain_with_node).unwrap_or(true);

        let gateway_api = pick!(gateway_api).unwrap_or(false).then(|| GatewayApi {
            controller_name: value!(gateway_controller)
                .map_or(gateway::DEFAULT_CONTROLLER.into(), |name| name.to_string()),
            ports: value!(gateway_ports).unwrap_or(gateway::DEFAULT_PORTS),
            namespaces: values!(gateway_namespace),
            infrastructure_keys: (pick!(gateway_infrastructure_key).into_iter().flatten())
                .map(|Text(key)| key.0.to_string())
                .collect(),
        });
        let has_kubernetes = pick!(kubernetes).unwrap_or(false);
        ensure!(has_kubernetes || gateway_api.is_none(), "--gateway-api needs --kubernetes");

        let startup = StartupConfig {
            listen,
            admin: value!(admin).unwrap_or(DEFAULT_ADMIN),
            admin_socket: pick!(admin_socket).map(|Text(address)| address),
            metadata_listen: value!(metadata_listen),
            metadata_port: value!(metadata_port),
            metadata_default_domain: pick!(metadata_default_domain).map(|Text(domain)| domain),
            workers: pick!(workers),
            accept_proxy_protocol: values!(accept_proxy_protocol),
            health_check_interval: value!(health_check_interval),
            timeouts: Timeouts {
                hello: value!(hello_timeout).unwrap_or(seconds(10)),
                peer: value!(peer_timeout).unwrap_or(seconds(30)),
                half_close: value!(half_close_timeout).unwrap_or(seconds(30)),
                idle: value!(idle_timeout),
                api: value!(api_timeout).unwrap_or(seconds(60)),
            },
            drain: DrainTimes {
                delay: value!(drain_delay).unwrap_or(seconds(15)),
                window: value!(drain_window).unwrap_or(seconds(180)),
                removal_grace: value!(removal_grace).unwrap_or(seconds(60)),
            },
            handover: pick!(handover).map(|Text(address)| Handover {
                address,
                secret_file: pick!(handover_secret_file),
                linger: pick!(linger).unwrap_or(in_pod),
                allow_route_loss: pick!(allow_route_loss).unwrap_or(false),
            }),
            node: value!(node_name).filter(|_| drain_with_node).map(|name| NodeWatch {
                name,
                replica_service: replica_service.clone().or(publish_service.clone()),
                max_draining_nodes: pick!(max_draining_nodes),
                guard_selector: pick!(guard_selector),
            }),
            kubernetes: has_kubernetes.then(|| Kubernetes {
                ingress_class: value!(ingress_class).unwrap_or_else(|| "messina".into()),
                serve_http_ingresses: pick!(serve_http_ingresses).unwrap_or(false),
                domain_template: pick!(domain_template).map(|Text(template)| template),
                namespaces,
                label_selector: pick!(label_selector),
                port_range: value!(port_range),
                publish_service,
                replica_service,
                node_name: value!(node_name),
                gateway_api,
            }),
            log_format: pick!(log_format).unwrap_or_default(),
            log_level: pick!(log_level).map_or(LevelFilter::INFO, |Text(level)| level),
            log_connections: pick!(log_connections).unwrap_or(false),
            usage_interval: value!(usage_interval),
            route_metrics: pick!(route_metrics).unwrap_or(false),
        };
        let tenants = file.tenants.iter().map(|(name, entry)| {
            let TenantEntry { max_connections, max_rate, .. } = *entry;
            let max_bandwidth = entry.max_bandwidth.clone().map(|Text(BandwidthValue(it))| it);
            (name.clone(), TenantLimits { max_connections, max_rate, max_bandwidth })
        });
        let reloadable = ReloadableConfig {
            routes: flags.route.iter().cloned().chain(routes).collect(),
            clusters: clusters::from_flags(flags)?.into_iter().chain(clusters).collect(),
            limits: Arc::new(Limits {
                connections: count(pick!(max_connections)),
                per_client: count(pick!(max_client_connections)),
                waiting_hellos: count(pick!(max_waiting_hellos)),
                hello_memory: count(pick!(max_hello_bytes)),
                every_tenant: TenantLimits {
                    max_connections: count(pick!(max_tenant_connections)),
                    max_rate: pick!(max_tenant_rate),
                    max_bandwidth: value!(max_tenant_bandwidth),
                },
                tenants: tenants.collect(),
            }),
            tenant_source_lists: Arc::new(tenant_source_lists(&file.tenants)),
            suspended_tenants: Arc::new(suspended_tenants(&file.tenants)),
            pins: Arc::new(Pins::new(
                pick!(pin_domain).into_iter().flatten().map(|Text(pin)| pin).collect(),
                pick!(pin_port).into_iter().flatten().map(|Text(pin)| pin).collect(),
            )),
            backend_cidrs: values!(backend_cidr),
            bare_host_ids: pick!(bare_host_ids).unwrap_or(false),
            own_ports: own_ports(&file.tenants, &startup.listen)?,
        };

        if let Some(workers) = startup.workers {
            ensure!(
                workers.get() <= MAX_WORKERS,
                "--workers {workers} is over the limit of {MAX_WORKERS}"
            );
        }
        let mut seen = HashSet::<&RouteKey>::new();
        for route in &flags.route {
            let key = &route.spec.key;
            let is_first = seen.insert(key);
            ensure!(is_first, "--route gives {key} twice; list its backends together: A,B");
        }
        for ClusterFlag(route) in &flags.cluster {
            let key = &route.spec.key;
            let is_first = seen.insert(key);
            ensure!(is_first, "--cluster gives {key}, which another --cluster or --route has");
        }
        if let Some(address) = startup.metadata_listen {
            let mut others = startup.listen.iter().chain([&startup.admin]);
            ensure!(
                !others.any(|other| inherited::overlap(address, *other)),
                "--metadata-listen {address} needs a port of its own"
            );
        }
        ensure!(
            startup.handover.is_some() || pick!(handover_secret_file).is_none(),
            "--handover-secret-file needs --handover"
        );
        gateway::check_ports(&startup, &reloadable)?;
        Ok(Self { startup, reloadable })
    }
}

fn tenant_source_lists(tenants: &BTreeMap<String, TenantEntry>) -> BTreeMap<String, SourceLists> {
    let lists = tenants.iter().map(|(tenant, entry)| {
        let TenantEntry { allow_sources, deny_sources, .. } = entry.clone();
        (tenant.clone(), source_lists::from_keys(allow_sources, deny_sources))
    });
    lists.filter(|(_, lists)| !lists.is_empty()).collect()
}

fn suspended_tenants(tenants: &BTreeMap<String, TenantEntry>) -> BTreeSet<String> {
    tenants.iter().filter(|(_, entry)| entry.suspended).map(|(name, _)| name.clone()).collect()
}

fn own_ports(
    tenants: &BTreeMap<String, TenantEntry>,
    listen: &[SocketAddr],
) -> Result<BTreeMap<u16, Arc<str>>> {
    let mut owners = BTreeMap::new();
    for (tenant, entry) in tenants {
        let Some(port) = entry.own_port else { continue };
        let tenant_shown = format!("{tenant:.300}");
        let is_listener = listen.iter().any(|address| address.port() == port);
        ensure!(
            is_listener,
            "ownPort of tenant {tenant_shown:?}: no --listen address has port {port}"
        );
        let other = owners.insert(port, tenant.as_str().into());
        ensure!(
            other.is_none(),
            "ownPort of tenant {tenant_shown:?}: another tenant has port {port}"
        );
    }
    Ok(owners)
}
