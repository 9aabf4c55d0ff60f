//! Every setting as the user writes it. `--drain-delay` is also `MESSINA_DRAIN_DELAY` and, in the
//! file, `drainDelay`.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{Arg, Args};
use serde::{Deserialize, Deserializer, de};
use serde_saphyr::Spanned;
use tracing::level_filters::LevelFilter;

use super::bandwidth::BandwidthValue;
use super::clusters::{ClusterEntry, ClusterFlag};
use super::routes::{Label, Port, RouteEntry, StaticRoute};
use super::source_lists;
use super::values::*;
use crate::net::unix::UnixAddress;
use crate::routing::{DomainPin, Host, Networks, PortPin};
use crate::telemetry::logging::LogFormat;

/// The value name that marks a flag as an on/off switch, for `as_switch`.
const SWITCH: &str = "BOOL";

// The headings in `--help`.
const CLUSTERS: &str = "Clusters that find their own nodes";
const KUBERNETES: &str = "Kubernetes";
const GATEWAYS: &str = "Gateway API";
const LIFECYCLE: &str = "Drain and upgrade";
const LIMITS: &str = "Limits and timeouts";
const OUTPUT: &str = "Logs and metrics";

#[derive(Clone, Default, Args, Deserialize)]
#[command(mut_args(as_switch), mut_args(hide_pasted_secret))]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Options {
    /// Settings and static routes, in YAML; routes and limits are re-read when it changes
    #[arg(long, env = "MESSINA_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    pub(crate) config: Option<PathBuf>,

    /// A static route; repeatable
    #[arg(long, env = "MESSINA_ROUTE", value_name = "HOST=ADDR[,ADDR]", value_delimiter = ';')]
    #[serde(skip)]
    pub(super) route: Vec<StaticRoute>,

    #[arg(skip)]
    #[serde(deserialize_with = "super::routes::not_null")]
    pub(super) routes: Vec<Spanned<RouteEntry>>,

    /// Where clients connect; repeatable [default: port 9142, IPv4 and IPv6]
    #[arg(long, env = "MESSINA_LISTEN", value_name = "ADDR", value_delimiter = ',')]
    pub(super) listen: Option<Vec<Text<Address>>>,

    /// Health, metrics and, for loopback callers, control [default: 127.0.0.1:9143]
    #[arg(long, env = "MESSINA_ADMIN", value_name = "ADDR")]
    pub(super) admin: Option<Text<Address>>,

    /// The admin server on a Unix socket too, which always reaches this very process
    #[arg(long, env = "MESSINA_ADMIN_SOCKET", value_name = "PATH")]
    pub(super) admin_socket: Option<Text<UnixAddress>>,

    /// Relay threads [default: the CPUs allowed to the process]
    #[arg(long, env = "MESSINA_WORKERS", value_name = "N")]
    #[serde(deserialize_with = "count")]
    pub(super) workers: Option<NonZeroUsize>,

    /// Sources that must send a PROXY header, and may send one to --admin; repeatable
    #[arg(long, env = "MESSINA_ACCEPT_PROXY_PROTOCOL", value_name = "CIDR", value_delimiter = ',')]
    pub(super) accept_proxy_protocol: Option<Vec<Text<Cidr>>>,

    /// Check healthy backends too, this often; each check is a line in a database's log
    /// [default: only ejected ones are checked]
    #[arg(long, env = "MESSINA_HEALTH_CHECK_INTERVAL", value_name = "D")]
    pub(super) health_check_interval: Option<Text<Timeout>>,

    /// Also route a bare host id as <host-id>.cql.<domain>
    #[arg(long, env = "MESSINA_BARE_HOST_IDS", value_name = SWITCH)]
    pub(super) bare_host_ids: Option<bool>,

    /// A cluster whose nodes are learnt from these seeds; repeatable
    #[arg(long, env = "MESSINA_CLUSTER", value_name = "DOMAIN=SEED[,SEED]", value_delimiter = ';', help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster: Vec<ClusterFlag>,

    #[arg(skip)]
    #[serde(deserialize_with = "super::clusters::not_null")]
    pub(super) clusters: Vec<Spanned<ClusterEntry>>,

    /// The CA that vouches for the nodes of each --cluster
    #[arg(long, env = "MESSINA_CLUSTER_CA", value_name = "FILE", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_ca: Option<PathBuf>,

    /// The client certificate with which we ask those nodes
    #[arg(long, env = "MESSINA_CLUSTER_CERT", value_name = "FILE", requires = "cluster_key", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_cert: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, env = "MESSINA_CLUSTER_KEY", value_name = "FILE", requires = "cluster_cert", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_key: Option<PathBuf>,

    /// The role as which we ask those nodes; it needs no grants
    #[arg(long, env = "MESSINA_CLUSTER_USERNAME", value_name = "NAME", requires = "cluster_password_file", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_username: Option<Text<Label>>,

    /// That role's password
    #[arg(long, env = "MESSINA_CLUSTER_PASSWORD_FILE", value_name = "FILE", requires = "cluster_username", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_password_file: Option<PathBuf>,

    /// With no --cluster-ca, send the password to whoever answers
    #[arg(long, env = "MESSINA_CLUSTER_ALLOW_UNVERIFIED_PASSWORD", value_name = SWITCH, help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) cluster_allow_unverified_password: Option<bool>,

    /// Serve HTTPS /metadata here, for drivers with a secure connect bundle [default: off]
    #[arg(long, env = "MESSINA_METADATA_LISTEN", value_name = "ADDR", help_heading = CLUSTERS)]
    pub(super) metadata_listen: Option<Text<Address>>,

    /// The port that /metadata tells drivers to dial [default: the first --listen port]
    #[arg(long, env = "MESSINA_METADATA_PORT", value_name = "PORT", help_heading = CLUSTERS)]
    pub(super) metadata_port: Option<Text<Port>>,

    /// The cluster for callers of /metadata that send no server name, as the C++ driver does
    /// [default: the only cluster that has /metadata]
    #[arg(long, env = "MESSINA_METADATA_DEFAULT_DOMAIN", value_name = "DOMAIN", help_heading = CLUSTERS)]
    pub(super) metadata_default_domain: Option<Text<Host>>,

    /// The /metadata certificate of each --cluster; it must cover the domain
    #[arg(long, env = "MESSINA_METADATA_CERT", value_name = "FILE", requires = "metadata_key", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) metadata_cert: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, env = "MESSINA_METADATA_KEY", value_name = "FILE", requires = "metadata_cert", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) metadata_key: Option<PathBuf>,

    /// Serve their /metadata only to clients with a certificate from this CA
    #[arg(long, env = "MESSINA_METADATA_CLIENT_CA", value_name = "FILE", requires = "metadata_cert", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) metadata_client_ca: Option<PathBuf>,

    /// The datacenter of their contact points [default: the seeds']
    #[arg(long, env = "MESSINA_METADATA_DATACENTER", value_name = "NAME", requires = "metadata_cert", help_heading = CLUSTERS)]
    #[serde(skip)]
    pub(super) metadata_datacenter: Option<Text<Label>>,

    /// Take routes from the cluster, with in-cluster credentials or else the kubeconfig
    #[arg(long, env = "MESSINA_KUBERNETES", value_name = SWITCH, help_heading = KUBERNETES)]
    pub(super) kubernetes: Option<bool>,

    /// Serve Ingresses of this class [default: messina]
    #[arg(long, env = "MESSINA_INGRESS_CLASS", value_name = "NAME", help_heading = KUBERNETES)]
    pub(super) ingress_class: Option<Text<ObjectName>>,

    /// Also serve Ingresses that are not marked for passthrough and look as if they were for HTTP
    #[arg(long, env = "MESSINA_SERVE_HTTP_INGRESSES", value_name = SWITCH, help_heading = KUBERNETES)]
    pub(super) serve_http_ingresses: Option<bool>,

    /// Route Scylla Operator's Services with no Ingress, as in {cluster}.{namespace}.example.com
    #[arg(long, env = "MESSINA_DOMAIN_TEMPLATE", value_name = "TEMPLATE", help_heading = KUBERNETES)]
    pub(super) domain_template: Option<Text<DomainTemplate>>,

    /// Watch only these namespaces; repeatable
    #[arg(long, env = "MESSINA_NAMESPACE", value_name = "NAME", value_delimiter = ',', help_heading = KUBERNETES)]
    pub(super) namespace: Option<Vec<Text<ObjectName>>>,

    /// Watch only the Ingresses, TLSRoutes, TCPRoutes, Services and EndpointSlices with these labels
    #[arg(long, env = "MESSINA_LABEL_SELECTOR", value_name = "SELECTOR", help_heading = KUBERNETES)]
    pub(super) label_selector: Option<String>,

    /// Keep a domain, and all names below it, for a namespace; repeatable. A template such as
    /// {namespace}.example.com gives every namespace its own
    #[arg(long, env = "MESSINA_PIN_DOMAIN", value_name = "DOMAIN=NAMESPACE|TEMPLATE", value_delimiter = ',', help_heading = KUBERNETES)]
    pub(super) pin_domain: Option<Vec<Text<DomainPin>>>,

    /// Keep a port, or a range of them, for a namespace; repeatable
    #[arg(long, env = "MESSINA_PIN_PORT", value_name = "PORT=NAMESPACE", value_delimiter = ',', help_heading = KUBERNETES)]
    pub(super) pin_port: Option<Vec<Text<PortPin>>>,

    /// Confine discovered backends to these networks; repeatable
    #[arg(long, env = "MESSINA_BACKEND_CIDR", value_name = "CIDR", value_delimiter = ',', help_heading = KUBERNETES)]
    pub(super) backend_cidr: Option<Vec<Text<Cidr>>>,

    /// The ports that Services may claim as port routes [default: none]
    #[arg(long, env = "MESSINA_PORT_RANGE", value_name = "FIRST-LAST", help_heading = KUBERNETES)]
    pub(super) port_range: Option<Text<PortRange>>,

    /// Write this Service's addresses to our Ingresses' status, and Events for refused objects
    #[arg(long, env = "MESSINA_PUBLISH_SERVICE", value_name = "NAMESPACE/NAME", help_heading = KUBERNETES)]
    pub(super) publish_service: Option<Text<NamespacedName>>,

    /// The longest that a call to the API server may take, or a watch stay silent [default: 60s]
    #[arg(long, env = "MESSINA_API_TIMEOUT", value_name = "D", help_heading = KUBERNETES)]
    pub(super) api_timeout: Option<Text<Timeout>>,

    /// The Node that this runs on, watched so as to drain before it goes
    #[arg(long, env = "MESSINA_NODE_NAME", value_name = "NAME", help_heading = KUBERNETES)]
    pub(super) node_name: Option<Text<ObjectName>>,

    /// Drain when the Node is cordoned or marked for removal [default: true]
    #[arg(long, env = "MESSINA_DRAIN_WITH_NODE", value_name = SWITCH, help_heading = KUBERNETES)]
    pub(super) drain_with_node: Option<bool>,

    /// The Service whose endpoints are the proxy's replicas [default: the published Service, else
    /// `messina` in our namespace]
    #[arg(long, env = "MESSINA_REPLICA_SERVICE", value_name = "NAMESPACE/NAME", help_heading = KUBERNETES)]
    pub(super) replica_service: Option<Text<NamespacedName>>,

    /// How many Nodes may drain at once; the replicas take turns by a Lease [default: no limit]
    #[arg(long, env = "MESSINA_MAX_DRAINING_NODES", value_name = "N", help_heading = KUBERNETES)]
    #[serde(deserialize_with = "count")]
    pub(super) max_draining_nodes: Option<NonZeroUsize>,

    /// The labels of the guard pods, whose eviction says that a Node can wait no longer
    #[arg(long, env = "MESSINA_GUARD_SELECTOR", value_name = "SELECTOR", help_heading = KUBERNETES)]
    pub(super) guard_selector: Option<String>,

    /// Also serve Gateways, with their TLSRoutes and TCPRoutes; it needs `messina controller`
    #[arg(long, env = "MESSINA_GATEWAY_API", value_name = SWITCH, help_heading = GATEWAYS)]
    pub(super) gateway_api: Option<bool>,

    /// Serve the GatewayClasses with this controllerName [default: messina/gateway-controller]
    #[arg(long, env = "MESSINA_GATEWAY_CONTROLLER", value_name = "NAME", help_heading = GATEWAYS)]
    pub(super) gateway_controller: Option<Text<Label>>,

    /// The ports to allot to Gateways' listeners [default: 28000-28999]
    #[arg(long, env = "MESSINA_GATEWAY_PORTS", value_name = "FIRST-LAST", help_heading = GATEWAYS)]
    pub(super) gateway_ports: Option<Text<PortRange>>,

    /// Only these namespaces may have a Gateway; repeatable [default: all]
    #[arg(long, env = "MESSINA_GATEWAY_NAMESPACE", value_name = "NAME", value_delimiter = ',', help_heading = GATEWAYS)]
    pub(super) gateway_namespace: Option<Vec<Text<ObjectName>>>,

    /// A label or annotation that a Gateway's spec.infrastructure may put on its Service; repeatable
    #[arg(long, env = "MESSINA_GATEWAY_INFRASTRUCTURE_KEY", value_name = "KEY", value_delimiter = ',', help_heading = GATEWAYS)]
    pub(super) gateway_infrastructure_key: Option<Vec<Text<Label>>>,

    /// Unready but still accepting, so that the balancer can move away [default: 15s]
    #[arg(long, env = "MESSINA_DRAIN_DELAY", value_name = "D", help_heading = LIFECYCLE)]
    pub(super) drain_delay: Option<Text<DurationValue>>,

    /// The time over which closes are spread, after the delay [default: 180s]
    #[arg(long, env = "MESSINA_DRAIN_WINDOW", value_name = "D", help_heading = LIFECYCLE)]
    pub(super) drain_window: Option<Text<DurationValue>>,

    /// How long a removed route or backend may come back before it is drained [default: 60s]
    #[arg(long, env = "MESSINA_REMOVAL_GRACE", value_name = "D", help_heading = LIFECYCLE)]
    pub(super) removal_grace: Option<Text<DurationValue>>,

    /// Unix socket (@: abstract) for passing live connections to a successor
    #[arg(long, env = "MESSINA_HANDOVER", value_name = "PATH|@NAME", help_heading = LIFECYCLE)]
    pub(super) handover: Option<Text<UnixAddress>>,

    /// A secret that both sides of a hand-over must hold
    #[arg(long, env = "MESSINA_HANDOVER_SECRET_FILE", value_name = "FILE", help_heading = LIFECYCLE)]
    pub(super) handover_secret_file: Option<PathBuf>,

    /// After handing over, stand by to take everything back, until SIGTERM [default: true in a pod]
    #[arg(long, env = "MESSINA_LINGER", value_name = SWITCH, help_heading = LIFECYCLE)]
    pub(super) linger: Option<bool>,

    /// Take over even if most of the predecessor's routes, or its /metadata, would be lost
    #[arg(long, env = "MESSINA_ALLOW_ROUTE_LOSS", value_name = SWITCH, help_heading = LIFECYCLE)]
    pub(super) allow_route_loss: Option<bool>,

    /// Open connections in all [default: what the descriptor limit allows]
    #[arg(long, env = "MESSINA_MAX_CONNECTIONS", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_connections: Option<NonZeroUsize>,

    /// Open connections of each tenant [default: nine tenths of the total]
    #[arg(long, env = "MESSINA_MAX_TENANT_CONNECTIONS", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_tenant_connections: Option<NonZeroUsize>,

    /// New connections a second of each tenant [default: unlimited]
    #[arg(long, env = "MESSINA_MAX_TENANT_RATE", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_tenant_rate: Option<NonZeroU32>,

    /// Each tenant's bytes in each direction, as in 10MB/s or 80Mbit/s [default: unlimited]
    #[arg(long, env = "MESSINA_MAX_TENANT_BANDWIDTH", value_name = "RATE", help_heading = LIMITS)]
    pub(super) max_tenant_bandwidth: Option<Text<BandwidthValue>>,

    #[arg(skip)]
    #[serde(deserialize_with = "tenants")]
    pub(super) tenants: BTreeMap<String, TenantEntry>,

    /// Open connections from each client address [default: unlimited]
    #[arg(long, env = "MESSINA_MAX_CLIENT_CONNECTIONS", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_client_connections: Option<NonZeroUsize>,

    /// Clients yet to finish their hello; beyond this the oldest is shed [default: 16384]
    #[arg(long, env = "MESSINA_MAX_WAITING_HELLOS", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_waiting_hellos: Option<NonZeroUsize>,

    /// Memory for hellos that no backend has yet; beyond this the largest is shed [default: 33554432]
    #[arg(long, env = "MESSINA_MAX_HELLO_BYTES", value_name = "N", help_heading = LIMITS)]
    #[serde(deserialize_with = "count")]
    pub(super) max_hello_bytes: Option<NonZeroUsize>,

    /// The wait for a client's whole hello [default: 10s]
    #[arg(long, env = "MESSINA_HELLO_TIMEOUT", value_name = "D", help_heading = LIMITS)]
    pub(super) hello_timeout: Option<Text<Timeout>>,

    /// How long a peer may be unreachable; a dead one is found within 1.5 times this [default: 30s]
    #[arg(long, env = "MESSINA_PEER_TIMEOUT", value_name = "D", help_heading = LIMITS)]
    pub(super) peer_timeout: Option<Text<Timeout>>,

    /// Once one side has closed, how long the other may stay silent [default: 30s]
    #[arg(long, env = "MESSINA_HALF_CLOSE_TIMEOUT", value_name = "D", help_heading = LIMITS)]
    pub(super) half_close_timeout: Option<Text<Timeout>>,

    /// Close connections that are silent for this long [default: never]
    #[arg(long, env = "MESSINA_IDLE_TIMEOUT", value_name = "D", help_heading = LIMITS)]
    pub(super) idle_timeout: Option<Text<Timeout>>,

    /// [default: text]
    #[arg(long, env = "MESSINA_LOG_FORMAT", value_name = "FORMAT", help_heading = OUTPUT)]
    #[arg(ignore_case = true)]
    #[serde(deserialize_with = "log_format")]
    pub(super) log_format: Option<LogFormat>,

    /// off, error, warn, info, or debug for each decision about a connection [default: info]
    #[arg(long, env = "MESSINA_LOG_LEVEL", value_name = "LEVEL", help_heading = OUTPUT)]
    pub(super) log_level: Option<Text<LevelFilter>>,

    /// Log a line as each connection opens, and one as it ends
    #[arg(long, env = "MESSINA_LOG_CONNECTIONS", value_name = SWITCH, help_heading = OUTPUT)]
    pub(super) log_connections: Option<bool>,

    /// Log each active tenant's bytes and connections this often, at any log level [default: off]
    #[arg(long, env = "MESSINA_USAGE_INTERVAL", value_name = "D", help_heading = OUTPUT)]
    pub(super) usage_interval: Option<Text<Timeout>>,

    /// Export metrics for each route, beside those for each tenant
    #[arg(long, env = "MESSINA_ROUTE_METRICS", value_name = SWITCH, help_heading = OUTPUT)]
    pub(super) route_metrics: Option<bool>,
}

/// One item under `tenants:`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct TenantEntry {
    #[serde(deserialize_with = "count")]
    pub(super) max_connections: Option<usize>,
    #[serde(deserialize_with = "count")]
    pub(super) max_rate: Option<NonZeroU32>,
    pub(super) max_bandwidth: Option<Text<BandwidthValue>>,
    #[serde(deserialize_with = "count")]
    pub(super) own_port: Option<u16>,
    #[serde(deserialize_with = "switch")]
    pub(super) suspended: bool,
    #[serde(deserialize_with = "source_lists::networks")]
    pub(super) allow_sources: Option<Networks>,
    #[serde(deserialize_with = "source_lists::networks")]
    pub(super) deny_sources: Option<Networks>,
}

/// Its flag is no `Text`, so that `--help` and completions list the formats.
fn log_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<LogFormat>, D::Error> {
    Ok(Option::deserialize(deserializer)?.map(|Text(format)| format))
}

/// A route's tenant is read without stray spaces, so these names must be too, or they match none.
fn tenants<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, TenantEntry>, D::Error> {
    let mut tenants = BTreeMap::new();
    for (name, entry) in BTreeMap::<String, TenantEntry>::deserialize(deserializer)? {
        if tenants.insert(name.trim().to_owned(), entry).is_some() {
            return Err(de::Error::custom(format!("duplicate tenant {:?}", name.trim())));
        }
    }
    Ok(tenants)
}

/// `--name` means true, and `--name=false` overrides the environment and the file.
fn as_switch(arg: Arg) -> Arg {
    if arg.get_value_names().is_none_or(|names| names[0] != SWITCH) {
        return arg;
    }
    arg.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

/// People put a key or a password in the variable that is meant for its path, and `--help` would
/// print it. A certificate's file may hold the key too.
fn hide_pasted_secret(arg: Arg) -> Arg {
    let names_file = arg.get_value_names().is_some_and(|names| names[0] == "FILE");
    arg.hide_env_values(names_file)
}
