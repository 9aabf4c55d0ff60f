//! Joins each annotated Service with the Secret that it names, into a cluster to be asked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio::sync::watch;

use super::model::ClusterRule;
use crate::discovery::clusters::{
    ClusterSpec, Credentials, LoginSpec, MetadataSpec, Reach, Secret,
};
use crate::discovery::ownership::{Claim, Tenants};
use crate::kube_client::secret::{Data, Reading};
use crate::routing::{Rejection, RejectionKind, RouteSpec};

/// Ample for a chain of certificates. It bounds what a Secret costs every replica.
const MAX_VALUE_BYTES: usize = 64 << 10;

/// The keys of a Secret that we read. `tls.*` are as in a Secret of type `kubernetes.io/tls`.
const CA: &str = "ca.crt";
const CLIENT_CERT: &str = "client.crt";
const CLIENT_KEY: &str = "client.key";
const USERNAME: &str = "username";
const PASSWORD: &str = "password";
const METADATA_CERT: &str = "tls.crt";
const METADATA_KEY: &str = "tls.key";
const METADATA_CLIENT_CA: &str = "client-ca.crt";

/// A key, and one that it is no use without.
const NEEDS: [(&str, &str); 8] = [
    (CLIENT_CERT, CLIENT_KEY),
    (CLIENT_KEY, CLIENT_CERT),
    (USERNAME, PASSWORD),
    (PASSWORD, USERNAME),
    (PASSWORD, CA),
    (METADATA_CERT, METADATA_KEY),
    (METADATA_KEY, METADATA_CERT),
    (METADATA_CLIENT_CA, METADATA_CERT),
];

#[derive(Default)]
pub(super) struct Clusters {
    by_namespace: BTreeMap<Arc<str>, NamespaceClusters>,
    /// Nobody subscribes in the controller, where every Secret stays unread.
    wanted: watch::Sender<BTreeSet<SecretName>>,
    secrets: BTreeMap<SecretName, SecretState>,
    with_new_secrets: Tenants,
    has_stopped_awaiting: bool,
}

#[derive(Default, PartialEq)]
struct NamespaceClusters {
    specs: Vec<Arc<ClusterSpec>>,
    rejections: Vec<Rejection>,
    secrets: BTreeSet<SecretName>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SecretName {
    pub(super) namespace: Arc<str>,
    pub(super) name: Arc<str>,
}

/// Each text says why, after the Secret's name.
#[derive(PartialEq)]
pub(super) enum SecretState {
    Usable(Credentials),
    /// The tenant has to put it right.
    Unusable(String),
    /// The API server did not say.
    Unknown(String),
}

impl Clusters {
    pub(super) fn wanted_secrets(&self) -> watch::Receiver<BTreeSet<SecretName>> {
        self.wanted.subscribe()
    }

    /// Returns whether it is news. What is known of a Secret lasts through an outage.
    pub(super) fn record(&mut self, name: &SecretName, state: SecretState) -> bool {
        let is_unknown = matches!(state, SecretState::Unknown(_));
        let stands = self.secrets.get(name).is_some_and(|old| is_unknown || *old == state);
        if stands || !self.wanted.borrow().contains(name) {
            return false;
        }
        self.secrets.insert(name.clone(), state);
        self.with_new_secrets.insert(name.namespace.clone());
        true
    }

    pub(super) fn take_with_new_secrets(&mut self) -> Tenants {
        std::mem::take(&mut self.with_new_secrets)
    }

    pub(super) fn awaits_secrets(&self) -> bool {
        let is_read = !self.wanted.is_closed();
        is_read && !self.has_stopped_awaiting && self.secrets.len() < self.wanted.borrow().len()
    }

    pub(super) fn stop_awaiting_secrets(&mut self) {
        self.has_stopped_awaiting = true;
    }

    pub(super) fn specs(&self, namespace: &str) -> &[Arc<ClusterSpec>] {
        self.by_namespace.get(namespace).map_or(&[], |clusters| &clusters.specs)
    }

    pub(super) fn rejections(&self, namespace: &str) -> &[Rejection] {
        self.by_namespace.get(namespace).map_or(&[], |clusters| &clusters.rejections)
    }

    /// Returns whether any of the namespace's clusters or rejections has changed.
    pub(super) fn rebuild(&mut self, namespace: &Arc<str>, claims: &[Claim]) -> bool {
        let old = self.by_namespace.remove(namespace).unwrap_or_default();
        let new = self.join_secrets(claims);
        if old.secrets != new.secrets {
            self.wanted.send_modify(|wanted| {
                for unwanted in old.secrets.difference(&new.secrets) {
                    self.secrets.remove(unwanted);
                    wanted.remove(unwanted);
                }
                wanted.extend(new.secrets.iter().cloned());
            });
        }
        let differs = old != new;
        if !new.specs.is_empty() {
            self.by_namespace.insert(namespace.clone(), new);
        }
        differs
    }

    fn join_secrets(&self, claims: &[Claim]) -> NamespaceClusters {
        let mut specs = Vec::new();
        let mut rejections = Vec::new();
        let mut secrets = BTreeSet::new();
        for Claim { created, spec, cluster, .. } in claims {
            let Some(rule) = cluster else { continue };
            let mut credentials = Ok(Credentials::default());
            if rule.is_invalid {
                credentials = Err("its Service or Ingress has a mistake".into());
            } else if let Some(name) = &rule.secret {
                let secret = SecretName { namespace: spec.tenant.clone(), name: name.clone() };
                let state = self.secrets.get(&secret);
                credentials =
                    credentials_of(rule, state).map_err(|why| format!("Secret {name} {why}"));
                if let Some(SecretState::Unusable(why)) = state {
                    let kind =
                        RejectionKind::UnusableSecret { secret: name.clone(), why: why.clone() };
                    let source = rule.source.clone();
                    rejections.push(Rejection { source, ..Rejection::about(spec, kind) });
                }
                secrets.insert(secret);
            }
            let route = RouteSpec::clone(spec);
            let created = *created;
            specs.push(Arc::new(ClusterSpec { route, reach: Reach::Seeds, created, credentials }));
        }
        NamespaceClusters { specs, rejections, secrets }
    }
}

fn credentials_of<'a>(
    rule: &ClusterRule,
    state: Option<&'a SecretState>,
) -> Result<Credentials, &'a str> {
    match state.ok_or(ClusterSpec::UNREAD)? {
        SecretState::Usable(credentials) => {
            let mut credentials = credentials.clone();
            if let Some(metadata) = &mut credentials.metadata {
                metadata.port = rule.metadata_port;
                metadata.datacenter.clone_from(&rule.datacenter);
            }
            Ok(credentials)
        }
        SecretState::Unusable(why) | SecretState::Unknown(why) => Err(why),
    }
}

impl From<Reading> for SecretState {
    fn from(reading: Reading) -> Self {
        match reading {
            Reading::Found(data) => read_keys(&data).map_or_else(Self::Unusable, Self::Usable),
            Reading::Missing => Self::Unusable("does not exist".into()),
            Reading::Denied => Self::Unusable(
                "is not granted to the proxy, which needs a Role with get and watch on that name"
                    .into(),
            ),
            Reading::Failed(error) => Self::Unknown(format!("can't be read: {error}")),
        }
    }
}

fn read_keys(data: &Data) -> Result<Credentials, String> {
    let bytes = |key: &str| data.get(key).map(|value| &value.0[..]).filter(|it| !it.is_empty());
    for (key, needed) in NEEDS {
        if bytes(key).is_some() && bytes(needed).is_none() {
            return Err(format!("has {key} but no {needed}"));
        }
    }
    let value = |key| match bytes(key) {
        Some(bytes) if bytes.len() > MAX_VALUE_BYTES => Err(format!("has a {key} of over 64 KiB")),
        bytes => Ok(bytes.map(|bytes| Secret(bytes.into()))),
    };
    let username = value(USERNAME)?.map(|Secret(bytes)| String::from_utf8(bytes.to_vec()));
    let login = LoginSpec {
        ca: value(CA)?,
        cert: value(CLIENT_CERT)?,
        key: value(CLIENT_KEY)?,
        username: username.transpose().map_err(|_| "has a username that is not UTF-8")?,
        password: value(PASSWORD)?,
        allow_unverified_password: false,
    };
    let client_ca = value(METADATA_CLIENT_CA)?;
    let metadata = (value(METADATA_CERT)?.zip(value(METADATA_KEY)?))
        .map(|(cert, key)| MetadataSpec { cert, key, client_ca, port: None, datacenter: None });
    let credentials = Credentials { login, metadata };
    if credentials == Credentials::default() {
        return Err(format!("has none of {CA}, {CLIENT_CERT}, {USERNAME} and {METADATA_CERT}"));
    }
    Ok(credentials)
}
