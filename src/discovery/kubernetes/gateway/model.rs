//! What is kept of the Gateway API's objects, and of the Services that are made for Gateways.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::discovery::kubernetes::model::RouteSettings;
use crate::kube_client::selector::{Labels, Selector};
use crate::routing::{Host, ObjectKind, Protocol, RejectionKind, Source, SourceLists};

/// An object's status as the API server has it. Only the controller keeps this.
pub(crate) struct Written {
    pub(crate) resource_version: String,
    pub(crate) status: Value,
}

/// A GatewayClass with our controller's name.
pub(crate) struct Class {
    pub(crate) generation: i64,
    pub(crate) written: Option<Written>,
}

pub(crate) struct Gateway {
    pub(crate) spec: Arc<GatewaySpec>,
    pub(crate) written: Option<Written>,
}

#[derive(PartialEq)]
pub(crate) struct GatewaySpec {
    pub(crate) source: Source,
    pub(crate) uid: Arc<str>,
    pub(crate) created: SystemTime,
    pub(crate) generation: i64,
    pub(crate) class: Box<str>,
    /// Whether the administrator lets its namespace have a Gateway.
    pub(crate) is_allowed: bool,
    /// Why none of it is served.
    pub(crate) refusal: Option<Refusal>,
    pub(crate) listeners: Vec<Listener>,
    pub(crate) infrastructure: Infrastructure,
    /// They apply to all its routes.
    pub(crate) source_lists: SourceLists,
    /// What is wrong with its annotations.
    pub(crate) rejections: Vec<RejectionKind>,
}

impl GatewaySpec {
    pub(crate) fn namespace(&self) -> &str {
        self.source.object().map_or("", |object| &object.namespace)
    }

    pub(crate) fn name(&self) -> &str {
        self.source.object().map_or("", |object| &object.name)
    }

    /// Those that its Service must have.
    pub(crate) fn ports(&self) -> BTreeSet<Port> {
        let listeners = self.listeners.iter().filter(|_| self.refusal.is_none());
        listeners.filter_map(Listener::served_port).collect()
    }

    /// Whether a port that it has is out of service by a mistake, which must not cost it the port.
    pub(crate) fn holds_back(&self, port: Port) -> bool {
        let mut sharing = self.listeners.iter().filter(|it| it.port == port.number).peekable();
        let are_all_refused = sharing.peek().is_some() && sharing.all(|it| it.refusal.is_some());
        self.is_allowed && (self.refusal.is_some() || are_all_refused)
    }
}

/// The reason and the message of a condition that doesn't hold.
#[derive(Clone, PartialEq)]
pub(crate) struct Refusal {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}

#[derive(Default, PartialEq)]
pub(crate) struct Infrastructure {
    pub(crate) labels: Labels,
    pub(crate) annotations: Labels,
    /// The keys that the administrator has not listed.
    pub(crate) ignored: Vec<String>,
}

#[derive(PartialEq)]
pub(crate) struct Listener {
    pub(crate) name: Box<str>,
    pub(crate) port: u16,
    /// `None` for any but TCP, and TLS in Passthrough mode.
    pub(crate) protocol: Option<Protocol>,
    pub(crate) hostname: Option<Host>,
    pub(crate) namespaces: AllowedNamespaces,
    /// The kind of route that may attach, if it allows the one for its protocol.
    pub(crate) route_kind: Option<ObjectKind>,
    /// Those that it allows and that can't attach.
    pub(crate) invalid_kinds: Vec<String>,
    pub(crate) refusal: Option<Refusal>,
}

impl Listener {
    pub(crate) const PROTOCOL_CONFLICT: &str = "ProtocolConflict";

    pub(crate) fn served_port(&self) -> Option<Port> {
        let protocol = self.protocol.filter(|_| self.refusal.is_none())?;
        Some(Port { number: self.port, protocol })
    }
}

#[derive(PartialEq)]
pub(crate) enum AllowedNamespaces {
    Same,
    All,
    Selected(Selector),
    None,
}

/// A port that clients dial. A change of protocol makes it another port, with another target.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Port {
    pub(crate) number: u16,
    pub(crate) protocol: Protocol,
}

impl Port {
    /// Reads what `Display` writes, which is the port's name in the Service.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let (protocol, number) = match name.split_once('-')? {
            ("tls", number) => (Protocol::Tls, number),
            ("tcp", number) => (Protocol::Tcp, number),
            _ => return None,
        };
        Some(Self { number: number.parse().ok()?, protocol })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.protocol {
            Protocol::Tls => write!(f, "tls-{}", self.number),
            Protocol::Tcp => write!(f, "tcp-{}", self.number),
        }
    }
}

/// A TLSRoute or a TCPRoute.
pub(crate) struct Route {
    pub(crate) source: Source,
    pub(crate) kind: ObjectKind,
    pub(crate) created: SystemTime,
    pub(crate) generation: i64,
    /// Those that are Gateways, of any controller.
    pub(crate) parents: Vec<ParentRef>,
    pub(crate) hostnames: Vec<Host>,
    pub(crate) backends: Vec<BackendRef>,
    pub(crate) settings: RouteSettings,
    pub(crate) rejections: Vec<RejectionKind>,
    pub(crate) written: Option<Written>,
}

impl Route {
    /// Those of its parents and its backends. Its own may be among them.
    pub(crate) fn other_namespaces(&self) -> impl Iterator<Item = &str> {
        let parents = self.parents.iter().filter_map(|parent| parent.gateway.object());
        parents.map(|it| &*it.namespace).chain(self.backends.iter().map(|it| &*it.namespace))
    }

    pub(crate) fn namespace(&self) -> &str {
        self.source.object().map_or("", |object| &object.namespace)
    }
}

pub(crate) struct ParentRef {
    pub(crate) gateway: Source,
    /// Status repeats the reference as it was written.
    pub(crate) names_namespace: bool,
    pub(crate) section: Option<Box<str>>,
    pub(crate) port: Option<u16>,
}

pub(crate) struct BackendRef {
    /// Its group and kind, unless it is a Service.
    pub(crate) other_kind: Option<Box<str>>,
    pub(crate) namespace: Box<str>,
    pub(crate) name: Box<str>,
    pub(crate) port: u16,
    pub(crate) weight: u32,
}

/// What a ReferenceGrant says of our kinds of route and of Services.
pub(crate) struct Grant {
    /// Kinds of route, each with a namespace.
    pub(crate) from: Vec<(ObjectKind, Box<str>)>,
    /// `None` stands for every Service.
    pub(crate) to: Vec<Option<Box<str>>>,
}

/// A Service in our own namespace that has our labels.
pub(crate) struct GatewayService {
    pub(crate) name: String,
    pub(crate) created: SystemTime,
    pub(crate) gateway_uid: Arc<str>,
    pub(crate) gateway_namespace: String,
    pub(crate) targets: BTreeMap<Port, u16>,
    /// What clients dial: IP addresses or names.
    pub(crate) addresses: Vec<String>,
    /// These two are every way in, which no backend may be.
    pub(crate) ips: Vec<IpAddr>,
    pub(crate) node_ports: Vec<u16>,
    pub(crate) is_terminating: bool,
    /// The whole object. Only the controller keeps it.
    pub(crate) json: Value,
}
