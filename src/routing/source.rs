//! Where a route was written.

use std::fmt;
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Source {
    /// A flag, a config file or a predecessor, in the words that people are shown.
    Local(Arc<str>),
    Object(Arc<ObjectRef>),
}

/// Names a Kubernetes object.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct ObjectRef {
    pub(crate) kind: ObjectKind,
    pub(crate) namespace: Box<str>,
    pub(crate) name: Box<str>,
}

/// In order of precedence, for when two objects of one namespace ask for the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum ObjectKind {
    Ingress,
    Service,
    EndpointSlice,
    GatewayClass,
    Gateway,
    TlsRoute,
    TcpRoute,
    ReferenceGrant,
    Namespace,
    /// A Service that our controller has made for a Gateway.
    GatewayService,
}

impl ObjectKind {
    /// Those that are always watched.
    pub(crate) const CORE: [Self; 3] = [Self::Ingress, Self::Service, Self::EndpointSlice];

    /// Those that `--gateway-api` adds.
    pub(crate) const OF_GATEWAYS: [Self; 7] = [
        Self::GatewayClass,
        Self::Gateway,
        Self::TlsRoute,
        Self::TcpRoute,
        Self::ReferenceGrant,
        Self::Namespace,
        Self::GatewayService,
    ];

    /// As in an object's `kind` field.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ingress => "Ingress",
            Self::Service | Self::GatewayService => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::GatewayClass => "GatewayClass",
            Self::Gateway => "Gateway",
            Self::TlsRoute => "TLSRoute",
            Self::TcpRoute => "TCPRoute",
            Self::ReferenceGrant => "ReferenceGrant",
            Self::Namespace => "Namespace",
        }
    }
}

impl Source {
    /// That of a connection which was handed over, and whose route we don't have.
    pub(crate) const PREDECESSOR: &str = "a predecessor";

    pub(crate) fn of_object(kind: ObjectKind, namespace: &str, name: &str) -> Self {
        Self::Object(Arc::new(ObjectRef { kind, namespace: namespace.into(), name: name.into() }))
    }

    pub(crate) fn is_predecessor(&self) -> bool {
        matches!(self, Self::Local(description) if &**description == Self::PREDECESSOR)
    }

    pub(crate) fn object(&self) -> Option<&ObjectRef> {
        match self {
            Self::Local(_) => None,
            Self::Object(object) => Some(object),
        }
    }
}

impl From<&str> for Source {
    fn from(description: &str) -> Self {
        Self::Local(description.into())
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(description) => f.write_str(description),
            Self::Object(object) => {
                write!(f, "{} {}/{}", object.kind.name(), object.namespace, object.name)
            }
        }
    }
}
