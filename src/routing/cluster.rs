//! What is known of a cluster that finds its own nodes, as the table publishes it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use rustls::ServerConfig;
use uuid::Uuid;

use super::{Endpoint, Host, RouteSpec};

pub(crate) struct Cluster {
    /// The domain's route.
    pub(crate) route: Arc<RouteSpec>,
    pub(crate) state: ClusterState,
    /// Why it is not fresh, or else what is wrong with its seeds.
    pub(crate) error: Option<String>,
    /// In order of host id.
    pub(crate) nodes: Vec<ClusterNode>,
    /// That of the seeds, and the first by name if they are in several.
    pub(crate) default_datacenter: Option<String>,
    /// The seeds, as written, that chose this cluster. `None` while the choice is provisional.
    pub(crate) chosen_by: Option<BTreeSet<String>>,
    /// The listener port on which no other tenant can contest its host ids.
    pub(crate) own_port: Option<u16>,
    pub(crate) metadata: Option<Arc<MetadataSettings>>,
    pub(crate) login_expiries: LoginExpiries,
}

/// When the certificates expire with which we ask a cluster for its nodes.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoginExpiries {
    pub(crate) client: Option<SystemTime>,
    /// The last in the file, since an old CA often stays there beside its successor.
    pub(crate) ca: Option<SystemTime>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum ClusterState {
    /// No node has answered yet.
    #[default]
    Pending,
    Fresh,
    /// No node answers, so the nodes are those of the last answer.
    Stale,
}

impl ClusterState {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Fresh => "fresh",
            Self::Stale => "stale",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ClusterNode {
    pub(crate) host_id: Uuid,
    pub(crate) datacenter: String,
    /// Empty if its address is forbidden, or another node answers there.
    pub(crate) endpoints: Vec<Endpoint>,
    /// It gave this host id when it was last asked.
    pub(crate) is_up: bool,
    /// Why it is not up.
    pub(crate) error: Option<String>,
}

impl ClusterNode {
    /// `None` if the name would be too long.
    pub(crate) fn name_under(&self, domain: &Host) -> Option<Host> {
        format!("{}.{domain}", self.host_id).parse().ok()
    }
}

/// How a cluster's `/metadata` is served.
pub(crate) struct MetadataSettings {
    pub(crate) tls: Arc<ServerConfig>,
    pub(crate) expires: SystemTime,
    /// The port that drivers dial for CQL.
    pub(crate) port: Option<u16>,
    pub(crate) datacenter: Option<String>,
}
