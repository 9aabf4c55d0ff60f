//! The controller's part: it allots ports, makes each Gateway's Service, and writes status.
//!
//! The chart gives it a ConfigMap. That holds a template for the Services and the record of the
//! ports, and it owns the Services, so they go when the chart or its `gateway.enabled` does.

mod conditions;
mod gateway_status;
mod ports;
mod route_status;
mod services;
mod status;
mod writes;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use hyper::Method;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::json;
use tokio::time::sleep;

use super::model::GatewaySpec;
use crate::config::{GatewayApi, NamespacedName};
use crate::discovery::kubernetes::SharedStore;
use crate::kube_client::api::{Api, Resource};
use crate::kube_client::election::{Election, Leadership};
use crate::kube_client::lease::LeaseClient;
use crate::kube_client::watch::{Mirror, Query, mirror};
use crate::routing::LiveTable;
use crate::tasks::Tasks;
use ports::{Demand, Ports};
use services::Template;
use writes::Writes;

/// Another replica takes over this long after the leader has gone.
const LEASE_DURATION: Duration = Duration::from_secs(15);

/// How soon a new Gateway gets its Service, and a new route its status.
const ROUND: Duration = Duration::from_secs(1);

const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(5);

/// For the proxies to hear of a removal, and to finish the drain that follows it.
const DRAIN_MARGIN: Duration = Duration::from_secs(5);

/// The keys of the ConfigMap.
const TEMPLATE_KEY: &str = "service";
const PORTS_KEY: &str = "ports";

pub(crate) struct Settings {
    /// The chart's own Service. Its name tells our Services from another installation's.
    pub(crate) installation: NamespacedName,
    pub(crate) gateways: GatewayApi,
    /// From a route's removal to its last connection's close.
    pub(crate) longest_drain: Duration,
}

/// Why a Gateway's Service is not as it should be, by the Gateway's UID.
type Problems = HashMap<Arc<str>, String>;

pub(crate) fn start(
    api: &Api,
    settings: Settings,
    store: SharedStore,
    table: Arc<LiveTable>,
    tasks: &Tasks,
) {
    let NamespacedName { namespace, name } = &settings.installation;
    let name = NamespacedName { namespace: namespace.clone(), name: format!("{name}-gateways") };
    let query = Query {
        resource: Resource::CONFIG_MAPS,
        namespace: Some(name.namespace.clone()),
        labels: None,
        fields: Some(format!("metadata.name={}", name.name)),
    };
    let (config_maps, watch) = mirror(api, query);
    tasks.spawn("ConfigMap watch", watch);
    let writes = Writes::new(api.clone());
    let api = api.clone();
    let writer =
        Writer { api, settings, name, config_maps, store, table, writes, last_error: None };
    tasks.spawn("Gateway writer", writer.run());
}

struct Writer {
    api: Api,
    settings: Settings,
    /// That of the ConfigMap, and of our Lease.
    name: NamespacedName,
    config_maps: Mirror<ConfigMap>,
    store: SharedStore,
    table: Arc<LiveTable>,
    writes: Writes,
    last_error: Option<String>,
}

impl Writer {
    async fn run(mut self) {
        let owner = Resource::CONFIG_MAPS.path_of(&self.name);
        let lease = LeaseClient::new(&self.api, self.name.clone(), owner);
        // In a pod this is the pod's name, so a container that restarts keeps its Lease.
        let election = Election::new(lease, std::env::var("HOSTNAME").ok(), LEASE_DURATION);
        let mut was_leader = None;
        loop {
            let leadership = match election.try_acquire().await {
                Ok(leadership) => leadership,
                Err(error) => {
                    tracing::warn!(name = %self.name, "can't take the Gateways' Lease: {error}");
                    sleep(PAUSE_AFTER_ERROR).await;
                    continue;
                }
            };
            let is_leader = matches!(leadership, Leadership::Leader);
            if was_leader.replace(is_leader) != Some(is_leader) {
                let who = if is_leader { "this" } else { "another" };
                tracing::info!("{who} replica looks after the Gateways");
            }
            match leadership {
                Leadership::Leader => self.lead(Instant::now() + LEASE_DURATION / 3).await,
                Leadership::Follower(remaining) => sleep(remaining).await,
            }
        }
    }

    async fn lead(&mut self, until: Instant) {
        while Instant::now() < until {
            if let Some(demand) = self.demand() {
                let problems = self.keep_services(&demand).await;
                self.write_status(&problems).await;
            }
            sleep(ROUND).await;
        }
    }

    /// `None` while a Gateway that seems to be missing may not be.
    fn demand(&self) -> Option<Demand> {
        let store = self.store.lock();
        if self.table.is_in_doubt() || self.table.load().built.is_none() || store.is_in_doubt() {
            return None;
        }
        let mut gateways: Vec<_> = store.gateways.iter().map(|it| Arc::clone(&it.spec)).collect();
        // The oldest are served first, should the ports run out.
        gateways.sort_by_key(|gateway| gateway.created);
        Some(Demand {
            gateways,
            services: store.gateways.services.clone(),
            unreadable: store.denying_namespaces().clone(),
            range: self.settings.gateways.ports.clone(),
            linger: self.settings.longest_drain + DRAIN_MARGIN,
            now: SystemTime::now(),
        })
    }

    async fn keep_services(&mut self, demand: &Demand) -> Problems {
        let (template, ports) = match self.allot_ports(demand).await {
            Ok(Some(both)) => both,
            Ok(None) => return Problems::new(),
            Err(error) => return self.fail(demand, format!("ConfigMap {}: {error:#}", self.name)),
        };
        self.last_error = None;
        let mut problems = Problems::new();
        for gateway in demand.gateways.iter().filter(|gateway| ports.lacks_any(gateway)) {
            let problem = "no port is free, or its namespace has lately freed too many";
            problems.insert(gateway.uid.clone(), problem.into());
        }
        for (uid, write) in services::plan(&template, &ports, demand, &self.settings.installation) {
            if let Err(error) = self.writes.make(write).await {
                problems.insert(uid, format!("its Service can't be written: {error}"));
            }
        }
        problems
    }

    /// A port is recorded before any Service has it, so that two leaders can't both give it out.
    /// `None` if our copy of the record is behind.
    async fn allot_ports(&self, demand: &Demand) -> Result<Option<(Template, Ports)>> {
        let Some(listed) = self.config_maps.borrow().clone() else { return Ok(None) };
        let config_map = listed.get(&self.name.name).context("it does not exist")?;
        let text = |key| config_map.data.as_ref()?.get(key);
        let template = text(TEMPLATE_KEY).context("it has no template for the Services")?;
        let template = Template::parse(template, &config_map.metadata)?;
        let recorded = text(PORTS_KEY).map(|text| Ports::parse(text)).transpose()?;

        let mut ports = recorded.clone().unwrap_or_else(|| Ports::new(&demand.range));
        ports.update(demand);
        if recorded.as_ref() != Some(&ports) {
            let patch = json!({
                "metadata": {"resourceVersion": config_map.metadata.resource_version},
                "data": {PORTS_KEY: serde_json::to_string(&ports)?},
            });
            let path = Resource::CONFIG_MAPS.path_of(&self.name);
            match self.api.write(Method::PATCH, &path, &patch).await {
                Err(error) if error.code() == Some(409) => return Ok(None),
                written => written?,
            }
        }
        Ok(Some((template, ports)))
    }

    fn fail(&mut self, demand: &Demand, error: String) -> Problems {
        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!("can't look after the Gateways' Services: {error}");
        }
        let of_gateway = |gateway: &Arc<GatewaySpec>| (gateway.uid.clone(), error.clone());
        let problems = demand.gateways.iter().map(of_gateway).collect();
        self.last_error = Some(error);
        problems
    }

    async fn write_status(&mut self, problems: &Problems) {
        let planned = {
            // The publisher holds this lock while it makes a table, so the table is read second.
            let store = self.store.lock();
            status::plan(
                &store,
                &self.table.load(),
                &self.settings.gateways.controller_name,
                problems,
            )
        };
        self.writes.make_some(planned).await;
    }
}
