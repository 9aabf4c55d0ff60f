//! What the admin server says of drains.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pacer::{ClusterKey, cluster};
use super::schedule::schedule;
use super::{Cause, cluster_key};
use crate::proxy::Registry;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Progress {
    pub(crate) cause: Cause,
    pub(crate) tenant: Option<String>,
    pub(crate) phase: Phase,
    pub(crate) remaining: usize,
    /// Until the phase is due to end.
    pub(crate) seconds_left: f64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    /// In the delay, or a removed route's grace.
    Waiting,
    Closing,
    Done,
}

impl Phase {
    pub(crate) const ALL: [Self; 3] = [Self::Waiting, Self::Closing, Self::Done];

    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Closing => "closing",
            Self::Done => "done",
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlannedTurn {
    pub(crate) tenant: String,
    pub(crate) cluster: Option<String>,
    pub(crate) backends: BTreeSet<String>,
    pub(crate) connections: usize,
    pub(crate) first_close_seconds: f64,
    pub(crate) last_close_seconds: f64,
    /// The window is too short for drivers to recover between this cluster's turns.
    pub(crate) cramped: bool,
}

/// The turns that a drain would have if its window opened now.
pub(crate) fn preview(
    registry: &Registry,
    tenant: Option<&str>,
    window: Duration,
) -> Vec<PlannedTurn> {
    let mut clusters = BTreeMap::<ClusterKey, BTreeMap<_, Vec<_>>>::new();
    for connection in registry.snapshot() {
        if let Some((route, backend)) = connection.link()
            && tenant.is_none_or(|tenant| tenant == &*route.tenant.name)
        {
            let nodes = clusters.entry(cluster_key(route)).or_default();
            nodes.entry(backend.node()).or_default().push((connection.id, backend.address));
        }
    }
    let (keys, clusters): (Vec<_>, _) = (clusters.into_iter())
        .map(|(key, nodes)| (key, cluster(nodes.into_values(), window, |(id, _)| *id)))
        .unzip();

    let mut planned = Vec::new();
    for ((tenant, cluster), schedule) in keys.into_iter().zip(schedule(clusters)) {
        planned.extend(schedule.turns.iter().filter_map(|turn| {
            Some(PlannedTurn {
                tenant: tenant.to_string(),
                cluster: cluster.as_deref().map(String::from),
                backends: turn.iter().map(|(_, (_, address))| address.to_string()).collect(),
                connections: turn.len(),
                first_close_seconds: turn.first()?.0.as_secs_f64(),
                last_close_seconds: turn.last()?.0.as_secs_f64(),
                cramped: schedule.is_cramped(),
            })
        }));
    }
    planned
}
