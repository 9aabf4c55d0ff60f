//! Why something that was asked for is not served as written.

use std::net::SocketAddr;
use std::sync::Arc;

use super::name::InvalidHost;
use super::{GatewayPort, Host, ObjectKind, RouteKey, RouteSpec, Source};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Rejection {
    pub(crate) tenant: Arc<str>,
    pub(crate) source: Source,
    pub(crate) kind: RejectionKind,
    /// The names and ports that it bears on: one route's, or all that its object asks for.
    pub(crate) keys: Arc<[RouteKey]>,
    /// Why it lost, if it is an object that lost to another.
    pub(crate) precedence: Option<Precedence>,
}

/// The rule by which one of two claims to a name or a port has won.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum Precedence {
    #[error("flags come before the config file, and routes before what a cluster reports")]
    Written,
    #[error("flags and the config file come before Kubernetes objects")]
    Static,
    #[error("an Ingress with no ssl-passthrough annotation yields when one that has it asks too")]
    Marked,
    #[error("on a Gateway, the route with the more specific hostname wins")]
    Specific,
    #[error("the older object wins")]
    Older,
    #[error("objects of the same age go in order of namespace, kind and name")]
    Sorted,
}

impl Rejection {
    pub(crate) fn about(spec: &RouteSpec, kind: RejectionKind) -> Self {
        let (tenant, source) = (spec.tenant.clone(), spec.source.clone());
        Self { tenant, source, kind, keys: [spec.key.clone()].into(), precedence: None }
    }

    /// Whether it bears on the clients that ask for this name or port.
    pub(crate) fn is_about(&self, asked: &RouteKey) -> bool {
        let kind = self.source.object().map(|object| object.kind);
        let is_on_gateway = matches!(kind, Some(ObjectKind::TlsRoute | ObjectKind::Gateway));
        self.keys.iter().any(|key| match (key.host(), asked.host()) {
            (Some(host), Some(name)) if is_on_gateway => host.spans(name.as_str()),
            (Some(host), Some(name)) => host.matches(name.as_str()),
            _ => key == asked,
        })
    }

    /// Why it lost to `winner`, if it did.
    pub(crate) fn precedence_of(&self, winner: &Source) -> Option<Precedence> {
        match (self.kind.winner().filter(|it| *it == winner)?, &self.source) {
            (Source::Local(_), Source::Local(_)) => Some(Precedence::Written),
            (Source::Local(_), Source::Object(_)) => Some(Precedence::Static),
            (Source::Object(_), _) => self.precedence,
        }
    }

    /// A port route whose listener could not be bound.
    pub(crate) fn unbound(spec: &RouteSpec, address: SocketAddr, error: String) -> Self {
        Self::about(spec, RejectionKind::Unbound { address, error })
    }

    /// The same for a Gateway's port.
    pub(crate) fn unbound_gateway(port: &GatewayPort, address: SocketAddr, error: String) -> Self {
        let namespace = port.gateway.object().map_or("", |gateway| &*gateway.namespace);
        Self {
            tenant: namespace.into(),
            source: port.gateway.clone(),
            kind: RejectionKind::Unbound { address, error },
            keys: [RouteKey::Port(port.port), RouteKey::Port(port.target)].into(),
            precedence: None,
        }
    }
}

/// `Display` gives the detail for an administrator, which may name another tenant's object.
#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
pub(crate) enum RejectionKind {
    #[error("{error}")]
    Undecodable { error: String },

    #[error("{annotation}: {value:?} is not {expected}")]
    InvalidAnnotation { annotation: &'static str, value: String, expected: &'static str },
    #[error("{annotation} has over {max} items")]
    TooManyItems { annotation: &'static str, max: usize },
    #[error("{annotation} needs {needs}")]
    IncompleteAnnotations { annotation: &'static str, needs: &'static str },
    #[error(transparent)]
    InvalidHost(#[from] InvalidHost),
    #[error("{host} has no Service port")]
    RuleWithoutPort { host: String },
    #[error("{address:?} is no IP address")]
    InvalidAddress { address: String },
    #[error("Service {service} has an invalid annotation")]
    InvalidService { service: Box<str> },

    #[error("its class is {class:?}, so it is not served; did you mean {ours:?}?")]
    MisspeltClass { class: String, ours: String },
    #[error("it has no class, so it is not served; did you mean ingressClassName: {ours}?")]
    NoClass { ours: String },
    #[error("{annotation} is ignored; did you mean {meant}?")]
    MisspeltAnnotation { annotation: String, meant: &'static str },
    #[error("{annotation} is ignored on {on}; it belongs on a Service")]
    OnlyForService { annotation: String, on: &'static str },
    #[error("{name} is ignored as a label; it belongs under annotations")]
    LabelForAnnotation { name: &'static str },

    #[error("it has {annotation}: {value:?}")]
    NotPassthrough { annotation: String, value: String },
    #[error("it is taken to be for HTTP, since {sign} and it has no ssl-passthrough annotation")]
    ForHttp { sign: String },

    #[error("{annotation}: {why}; no new client is admitted")]
    UnreadableList { annotation: String, why: String },
    #[error(
        "{annotation} may restrict access, and can't be enforced; no new client is admitted{}",
        .meant.map(|meant| format!("; did you mean {meant}?")).unwrap_or_default()
    )]
    UnenforcedRestriction { annotation: String, meant: Option<&'static str> },
    #[error(
        "Service {service} has a restriction that can't be enforced; no new client is admitted"
    )]
    RestrictedService { service: Box<str> },
    #[error("{key} has over {max} source lists; no new client is admitted")]
    TooManyLists { key: RouteKey, max: usize },

    #[error("{key} is already routed by {owner}")]
    KeyTaken { key: RouteKey, owner: Source },
    #[error("{host} belongs to {owner}")]
    HostTaken { host: Host, owner: Source },
    #[error("{key} is under {cluster}, of {owner}")]
    UnderAnotherCluster { key: RouteKey, cluster: RouteKey, owner: Source },

    #[error(
        "host id {id} is claimed twice, and stays with tenant {holder}{}",
        .domain.as_ref().map(|domain| format!(", for {domain}")).unwrap_or_default()
    )]
    ContestedHostId { id: Host, holder: Arc<str>, domain: Option<Arc<str>> },

    #[error("{key}: {domain} is pinned to another namespace")]
    Pinned { key: RouteKey, domain: String },
    #[error("port {port} is pinned to another namespace")]
    PinnedPort { port: u16 },
    #[error("{key} is served, but not for {domain}, which is pinned to another namespace")]
    WildcardOverPin { key: RouteKey, domain: String },

    #[error("Service {service} does not exist, or is not watched")]
    NoService { service: Box<str> },
    #[error("Service {service} has no TCP port {port}")]
    NoServicePort { service: Box<str>, port: String },

    #[error("no ReferenceGrant in namespace {namespace} lets it use Service {service}")]
    NoReferenceGrant { namespace: Box<str>, service: Box<str> },
    #[error("a backend is a {kind}, and only a Service can be one")]
    UnsupportedBackend { kind: Box<str> },
    #[error("Service {service} differs from the route's first in whether it gets a PROXY header")]
    MixedProxyProtocol { service: Box<str> },
    #[error("{gateway}: {why}")]
    NotAttached { gateway: Source, why: String },
    #[error("{why}")]
    GatewayNotServed { why: String },

    #[error("Secret {secret} {why}")]
    UnusableSecret { secret: Arc<str>, why: String },

    #[error("a default backend is not served on a shared proxy")]
    DefaultBackend,
    #[error("a rule with no host would catch every tenant's names")]
    RuleWithoutHost,
    #[error("{host} has several backends, and paths can't be seen")]
    SeveralBackends { host: String },
    #[error("{host} has no Service as its backend")]
    RuleWithoutService { host: String },
    #[error("Service {service} is an ExternalName, which could lead anywhere")]
    ExternalName { service: Box<str> },
    #[error("addresses of type {address_type:?} are not followed")]
    UnsupportedAddressType { address_type: String },

    #[error("{address} {why}")]
    ForbiddenAddress { address: SocketAddr, why: &'static str },

    #[error("{address} is also a backend of {other}")]
    SharedAddress { address: SocketAddr, other: Source },

    #[error("port {port} is outside --port-range")]
    OutsidePortRange { port: u16 },
    #[error("{key}: no --listen address has port {port}")]
    NoListener { key: RouteKey, port: u16 },
    #[error("port {port} is a --listen port, where routes go by name")]
    ListenPort { port: u16 },
    #[error("port {port} serves another tenant's host ids")]
    AnotherTenantsPort { port: u16 },
    #[error("port {port} is the admin port")]
    AdminPort { port: u16 },
    #[error("port {port} is the --metadata-listen port")]
    MetadataPort { port: u16 },
    #[error("can't listen on {address}: {error}")]
    Unbound { address: SocketAddr, error: String },

    #[error("it asks for over {max} routes")]
    ObjectOverLimit { max: usize },
    #[error("the namespace is over {max} clusters")]
    TooManyClusters { max: usize },
    #[error("the namespace is over {max_routes} routes or {max_endpoints} endpoints")]
    NamespaceOverLimit { max_routes: usize, max_endpoints: usize },

    #[error("{domain}: {part}: {error}")]
    ClusterCredentials { domain: Host, part: &'static str, error: String },
    #[error("{domain} has a /metadata certificate, but there is no --metadata-listen")]
    ClusterWithoutMetadataListener { domain: Host },
    #[error("{domain}: no node is in datacenter {datacenter:?}, which /metadata is to offer")]
    UnknownDatacenter { domain: Host, datacenter: String },
    #[error("the cluster reports over {max} nodes")]
    ClusterOverLimit { max: usize },
}

impl RejectionKind {
    /// The `reason` of metrics, JSON, logs and Events.
    pub(crate) fn label(&self) -> &'static str {
        self.reason().label()
    }

    pub(crate) fn reason(&self) -> Reason {
        match self {
            Self::Undecodable { .. } => Reason::Undecodable,
            Self::InvalidAnnotation { .. }
            | Self::TooManyItems { .. }
            | Self::IncompleteAnnotations { .. }
            | Self::UnknownDatacenter { .. }
            | Self::InvalidHost(_)
            | Self::RuleWithoutPort { .. }
            | Self::InvalidAddress { .. }
            | Self::InvalidService { .. } => Reason::Invalid,
            Self::MisspeltClass { .. }
            | Self::NoClass { .. }
            | Self::MisspeltAnnotation { .. }
            | Self::OnlyForService { .. }
            | Self::LabelForAnnotation { .. } => Reason::Misspelt,
            Self::NotPassthrough { .. } | Self::ForHttp { .. } => Reason::NotPassthrough,
            Self::UnreadableList { .. }
            | Self::UnenforcedRestriction { .. }
            | Self::RestrictedService { .. }
            | Self::TooManyLists { .. } => Reason::AccessControl,
            Self::KeyTaken { .. } | Self::HostTaken { .. } | Self::UnderAnotherCluster { .. } => {
                Reason::Conflict
            }
            Self::ContestedHostId { .. } => Reason::Conflict,
            Self::Pinned { .. } | Self::PinnedPort { .. } | Self::WildcardOverPin { .. } => {
                Reason::Pinned
            }
            Self::NoReferenceGrant { .. } => Reason::NotPermitted,
            Self::NotAttached { .. } | Self::GatewayNotServed { .. } => Reason::Gateway,
            Self::UnusableSecret { .. } => Reason::Secret,
            Self::ClusterCredentials { .. } => Reason::Credentials,
            Self::NoService { .. } | Self::NoServicePort { .. } => Reason::NoService,
            Self::DefaultBackend
            | Self::RuleWithoutHost
            | Self::SeveralBackends { .. }
            | Self::RuleWithoutService { .. }
            | Self::ExternalName { .. }
            | Self::UnsupportedBackend { .. }
            | Self::MixedProxyProtocol { .. }
            | Self::UnsupportedAddressType { .. } => Reason::Unsupported,
            Self::ForbiddenAddress { .. } => Reason::ForbiddenAddress,
            Self::SharedAddress { .. } => Reason::SharedAddress,
            Self::OutsidePortRange { .. }
            | Self::NoListener { .. }
            | Self::ListenPort { .. }
            | Self::AnotherTenantsPort { .. }
            | Self::MetadataPort { .. }
            | Self::ClusterWithoutMetadataListener { .. }
            | Self::AdminPort { .. }
            | Self::Unbound { .. } => Reason::PortUnavailable,
            Self::TooManyClusters { .. }
            | Self::ClusterOverLimit { .. }
            | Self::ObjectOverLimit { .. }
            | Self::NamespaceOverLimit { .. } => Reason::OverLimit,
        }
    }

    /// Who has the name or the port that was asked for.
    pub(crate) fn winner(&self) -> Option<&Source> {
        match self {
            Self::KeyTaken { owner, .. } | Self::HostTaken { owner, .. } => Some(owner),
            _ => None,
        }
    }

    pub(crate) fn is_about_access(&self) -> bool {
        self.reason() == Reason::AccessControl
    }

    /// Whether it can take away a route or a backend that the object's owner meant to keep.
    pub(crate) fn is_mistake(&self) -> bool {
        use Reason::{Invalid, NoService, OverLimit, Undecodable, Unsupported};
        match self {
            Self::DefaultBackend => false,
            Self::ForHttp { .. } | Self::OutsidePortRange { .. } => true,
            _ => {
                matches!(self.reason(), Undecodable | Invalid | NoService | Unsupported | OverLimit)
            }
        }
    }

    /// Whether an Ingress with it takes no new client, though it may hold its names.
    pub(crate) fn refuses_object(&self) -> bool {
        matches!(self.reason(), Reason::NotPassthrough | Reason::AccessControl)
            || matches!(
                self,
                Self::InvalidAnnotation { .. }
                    | Self::TooManyItems { .. }
                    | Self::InvalidService { .. }
            )
    }

    /// What must happen before a claim that lost to another is served. Like `Display`, it may name
    /// another tenant's object.
    pub(crate) fn waits_for(&self) -> Option<String> {
        Some(match self {
            Self::KeyTaken { key, owner }
            | Self::UnderAnotherCluster { cluster: key, owner, .. } => {
                format!("{owner} to give up {key}")
            }
            Self::HostTaken { host, owner } => format!("{owner} to give up {host}"),
            Self::ContestedHostId { id, holder, .. } => format!("tenant {holder} to give up {id}"),
            Self::Pinned { domain, .. } => format!("{domain} to be pinned to this namespace"),
            Self::PinnedPort { port } => format!("port {port} to be pinned to this namespace"),
            _ => return None,
        })
    }

    /// The detail for an Event. Tenants read their own Events, so it names no other tenant's object.
    pub(crate) fn for_tenant(&self) -> String {
        const TAKEN: &str = "is taken by another object or a static route";
        match self {
            Self::KeyTaken { key, .. } | Self::UnderAnotherCluster { key, .. } => {
                format!("{key} {TAKEN}")
            }
            Self::HostTaken { host, .. } => format!("{host} {TAKEN}"),
            // Replicas may differ on who has it, so this says only what is true of them all.
            Self::ContestedHostId { id, .. } => format!("host id {id} is claimed twice"),
            Self::SharedAddress { address, .. } => {
                format!("{address} is also listed in another namespace")
            }
            _ => self.to_string(),
        }
    }
}

/// The groups in which rejections are counted. An object's rejections are listed in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    Undecodable,
    Invalid,
    NotPassthrough,
    AccessControl,
    Conflict,
    Pinned,
    Gateway,
    NotPermitted,
    NoService,
    Secret,
    Credentials,
    Unsupported,
    ForbiddenAddress,
    SharedAddress,
    PortUnavailable,
    OverLimit,
    Misspelt,
}

impl Reason {
    fn label(self) -> &'static str {
        match self {
            Self::Undecodable => "undecodable",
            Self::Invalid => "invalid",
            Self::NotPassthrough => "not_passthrough",
            Self::AccessControl => "access_control",
            Self::Conflict => "conflict",
            Self::Pinned => "pinned",
            Self::Gateway => "gateway",
            Self::NotPermitted => "not_permitted",
            Self::NoService => "no_service",
            Self::Secret => "secret",
            Self::Credentials => "credentials",
            Self::Unsupported => "unsupported",
            Self::ForbiddenAddress => "forbidden_address",
            Self::SharedAddress => "shared_address",
            Self::PortUnavailable => "port_unavailable",
            Self::OverLimit => "over_limit",
            Self::Misspelt => "misspelt",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_administrator_learns_whose_object_is_in_the_way() {
        let host: Host = "db.test".parse().unwrap();
        let key = RouteKey::Name(host.clone(), None);
        let owner = Source::from("rival");
        let address = "192.0.2.1:9142".parse().unwrap();
        for kind in [
            RejectionKind::KeyTaken { key: key.clone(), owner: owner.clone() },
            RejectionKind::ContestedHostId {
                id: host.clone(),
                holder: "rival".into(),
                domain: Some("rival.test".into()),
            },
            RejectionKind::HostTaken { host, owner: owner.clone() },
            RejectionKind::UnderAnotherCluster {
                key: key.clone(),
                cluster: key,
                owner: owner.clone(),
            },
            RejectionKind::SharedAddress { address, other: owner },
        ] {
            assert!(kind.to_string().contains("rival"), "{kind}");
            assert!(!kind.for_tenant().contains("rival"), "{kind}");
        }
    }
}
