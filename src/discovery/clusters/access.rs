//! Turns a cluster's certificates, keys and password into what asks its nodes and serves its
//! `/metadata`.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use rustls::ServerConfig;
use rustls::server::NoServerSessionStorage;
use rustls::sign::SingleCertAndKey;

use super::spec::{Credentials, LoginSpec, MetadataSpec, Secret};
use crate::cql_client::{self, Client, Login};
use crate::routing::{Host, LoginExpiries, MetadataSettings, RejectionKind, RouteSpec};
use crate::tls::{self, Authorities, Identity};

/// With a question every 2 s, an informant that hangs loses its vote well within 10 s.
const ASK_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Clone, Default)]
pub(super) struct Access {
    pub(super) client: Option<Arc<Client>>,
    pub(super) metadata: Option<Arc<MetadataSettings>>,
    /// Those of the login that `client` has.
    pub(super) login_expiries: LoginExpiries,
    pub(super) login_error: Option<String>,
    pub(super) metadata_error: Option<String>,
}

/// Besides the credentials, a change to any of this calls for new connections.
#[derive(Clone, PartialEq)]
pub(super) struct Target {
    pub(super) domain: Host,
    pub(super) proxy_protocol: bool,
}

impl Target {
    pub(super) fn of(route: &RouteSpec) -> Option<Self> {
        Some(Self { domain: route.key.host()?.clone(), proxy_protocol: route.proxy_protocol })
    }
}

impl Access {
    pub(super) fn new(target: &Target, credentials: &Credentials) -> Self {
        let mut access = Self::default();
        access.set_login(target, Ok(&credentials.login));
        if let Some(metadata) = &credentials.metadata {
            access.set_metadata(target, Ok(metadata));
        }
        access
    }

    /// After an error, the last good login stays.
    pub(super) fn set_login(&mut self, target: &Target, spec: Result<&LoginSpec, &String>) {
        let client =
            spec.map_err(String::clone).and_then(|spec| client(target, spec).map_err(line));
        self.login_error = client.as_ref().err().cloned();
        if let Ok((client, expiries)) = client {
            self.client = Some(client.into());
            self.login_expiries = expiries;
        }
    }

    /// After an error, the last good certificate stays. A renewal seldom writes both files at once.
    pub(super) fn set_metadata(&mut self, target: &Target, spec: Result<&MetadataSpec, &String>) {
        match spec.map_err(String::clone).and_then(|spec| metadata(target, spec).map_err(line)) {
            Ok((settings, warning)) => {
                self.metadata = Some(settings.into());
                self.metadata_error = warning;
            }
            Err(error) => self.metadata_error = Some(error),
        }
    }

    pub(super) fn rejections(&self, domain: &Host) -> impl Iterator<Item = RejectionKind> {
        let errors = [("login", &self.login_error), ("metadata", &self.metadata_error)];
        errors.into_iter().filter_map(move |(part, error)| {
            let error = error.clone()?;
            Some(RejectionKind::ClusterCredentials { domain: domain.clone(), part, error })
        })
    }
}

fn client(target: &Target, spec: &LoginSpec) -> Result<(Client, LoginExpiries)> {
    let identity = match (&spec.cert, &spec.key) {
        (Some(cert), Some(key)) => Some(identity(cert, key)?),
        (None, None) => None,
        _ => bail!("a certificate and its key go together, and only one is given"),
    };
    let credentials = match (&spec.username, &spec.password) {
        (Some(name), Some(Secret(password))) => {
            Some(cql_client::Credentials::new(name.as_bytes(), password)?)
        }
        (None, None) => None,
        _ => bail!("a username and a password go together, and only one is given"),
    };
    let login = Login {
        ca: spec.ca.as_ref().map(|ca| Authorities::from_pem(&ca.0)).transpose().context("ca")?,
        identity,
        credentials,
        allow_unverified_password: spec.allow_unverified_password,
    };
    let authorities = login.ca.iter().flat_map(Authorities::certificates);
    let expiries = LoginExpiries {
        client: login.identity.as_ref().map(|identity| identity.certificate().not_after),
        ca: authorities.map(|certificate| certificate.not_after).max(),
    };
    // A node is dialled by its address, which its certificate seldom has. So any name will do.
    Ok((Client::new(&login, target.domain.as_str(), ASK_TIMEOUT)?, expiries))
}

/// Also returns why drivers will refuse the certificate, if they will.
fn metadata(target: &Target, spec: &MetadataSpec) -> Result<(MetadataSettings, Option<String>)> {
    let identity = identity(&spec.cert, &spec.key)?;
    let builder = ServerConfig::builder_with_provider(tls::provider())
        .with_safe_default_protocol_versions()?;
    let builder = match &spec.client_ca {
        Some(Secret(ca)) => {
            let authorities = Authorities::from_pem(ca).context("clientCa")?;
            builder.with_client_cert_verifier(authorities.client_verifier())
        }
        None => builder.with_no_client_auth(),
    };
    let mut tls =
        builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(identity.certified_key())));
    // A driver asks once, so sessions would only take memory.
    tls.session_storage = Arc::new(NoServerSessionStorage {});
    tls.send_tls13_tickets = 0;

    let certificate = identity.certificate();
    let warning = if certificate.not_after < SystemTime::now() {
        Some("the certificate has expired, so drivers will refuse it".into())
    } else if !certificate.covers(target.domain.as_str()) {
        Some("the certificate does not cover the domain, so drivers will refuse it".into())
    } else {
        None
    };
    let settings = MetadataSettings {
        tls: Arc::new(tls),
        expires: certificate.not_after,
        port: spec.port,
        datacenter: spec.datacenter.clone(),
    };
    Ok((settings, warning))
}

fn identity(cert: &Secret, key: &Secret) -> Result<Identity> {
    Identity::from_pem(&cert.0, &key.0).context("cert and key")
}

fn line(error: anyhow::Error) -> String {
    format!("{error:#}")
}
