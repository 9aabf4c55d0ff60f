//! A cluster as its source describes it, before its nodes are known.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use crate::routing::RouteSpec;

#[derive(Debug, Clone, PartialEq)]
pub(in crate::discovery) struct ClusterSpec {
    /// The route for the domain, whose endpoints are the seeds. Each node's route is made from it.
    pub(in crate::discovery) route: RouteSpec,
    pub(in crate::discovery) reach: Reach,
    /// When its Kubernetes object was created.
    pub(in crate::discovery) created: SystemTime,
    /// The error says why they can't be had. No node is then asked and `/metadata` is not
    /// served, but the nodes that are known keep their routes.
    pub(in crate::discovery) credentials: Result<Credentials, String>,
}

impl ClusterSpec {
    /// How the error in `credentials` ends while their first read is under way. That is no fault.
    pub(in crate::discovery) const UNREAD: &str = "has not been read yet";
}

/// Which addresses may be dialled.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::discovery) enum Reach {
    /// The seeds, and whatever the nodes report that the address policy allows.
    Reported,
    /// The seeds alone, whatever the nodes report.
    Seeds,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(in crate::discovery) struct Credentials {
    pub(in crate::discovery) login: LoginSpec,
    pub(in crate::discovery) metadata: Option<MetadataSpec>,
}

/// How we ask the nodes who they are. Certificates and keys are PEM.
#[derive(Debug, Clone, Default, PartialEq)]
pub(in crate::discovery) struct LoginSpec {
    pub(in crate::discovery) ca: Option<Secret>,
    pub(in crate::discovery) cert: Option<Secret>,
    pub(in crate::discovery) key: Option<Secret>,
    pub(in crate::discovery) username: Option<String>,
    /// As it is stored, with any byte order mark and final newline.
    pub(in crate::discovery) password: Option<Secret>,
    /// Send the password though there is no `ca`.
    pub(in crate::discovery) allow_unverified_password: bool,
}

/// How `/metadata` is served.
#[derive(Debug, Clone, PartialEq)]
pub(in crate::discovery) struct MetadataSpec {
    pub(in crate::discovery) cert: Secret,
    pub(in crate::discovery) key: Secret,
    pub(in crate::discovery) client_ca: Option<Secret>,
    /// The port that drivers dial for CQL.
    pub(in crate::discovery) port: Option<u16>,
    pub(in crate::discovery) datacenter: Option<String>,
}

/// Bytes that are never shown.
#[derive(Clone, PartialEq)]
pub(in crate::discovery) struct Secret(pub(in crate::discovery) Arc<[u8]>);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}
