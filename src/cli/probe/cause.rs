//! From what went wrong at a step to its likely cause.

use std::time::SystemTime;
use std::{fmt, io};

use rustls::{AlertDescription as Alert, CertificateError};
use serde::Serialize;

use crate::cli::bundle::is_placeholder;
use crate::cql_client::Error;
use crate::tls::Identity;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Step {
    Resolve,
    Connect,
    Tls,
    Metadata,
    Cql,
    Login,
    HostId,
    Peers,
}

impl Step {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Resolve => "resolve",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Metadata => "metadata",
            Self::Cql => "cql",
            Self::Login => "login",
            Self::HostId => "host-id",
            Self::Peers => "peers",
        }
    }
}

/// Scripts see these names, as `failure` in the JSON.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Cause {
    Unresolved,
    ConnectionRefused,
    Unreachable,
    Stalled,
    NoRoute,
    NotTls,
    TlsMismatch,
    WrongCa,
    WrongName,
    ServerCertificateExpired,
    ServerCertificateUnusable,
    ClientCertificateRequired,
    ClientCertificateExpired,
    ClientCertificateRefused,
    NoMetadata,
    MetadataUnavailable,
    BadMetadata,
    Closed,
    NotCql,
    PasswordRequired,
    WrongPassword,
    NodeError,
    Misrouted,
}

impl Cause {
    pub(super) fn explanation(self) -> &'static str {
        match self {
            Self::Unresolved => "the address needs a host and a port, and the host must resolve",
            Self::ConnectionRefused => {
                "nothing listens there: a wrong port, or the proxy is starting or has stopped"
            }
            Self::Unreachable => "a firewall, or a balancer with no ready proxy behind it",
            Self::Stalled => {
                "the node is stalled or waits for a PROXY header, or the proxy is still waiting for one"
            }
            Self::NoRoute => {
                "the proxy has no route for this name, can't reach its backend, is at a limit, \
                 or does not admit your address: see `messina routes NAME` and its log"
            }
            Self::NotTls => {
                "the backend does not speak TLS on that port: is it the plain CQL port?"
            }
            Self::TlsMismatch => "the server shares no TLS version or cipher suite with the probe",
            Self::WrongCa => {
                "the CA that was given is not this cluster's CA, or something in between terminates TLS"
            }
            Self::WrongName => {
                "the server's certificate lacks this name: the route leads to another cluster, or \
                 the certificate was issued without it (with Scylla Operator, see dnsDomains)"
            }
            Self::ServerCertificateExpired => {
                "the server's certificate has expired, or is not valid yet"
            }
            Self::ServerCertificateUnusable => {
                "the server's certificate is damaged, weakly signed, or not meant for a server"
            }
            Self::ClientCertificateRequired => {
                "the server requires a client certificate: give --cert and --key, here or to \
                 `messina bundle`"
            }
            Self::ClientCertificateExpired => {
                "the client certificate has expired, or is not valid yet"
            }
            Self::ClientCertificateRefused => {
                "the server refused the handshake: is the client certificate one that it trusts?"
            }
            Self::NoMetadata => {
                "no /metadata is served for this name there: the bundle's port must lead to \
                 --metadata-listen, and the cluster needs `metadata`"
            }
            Self::MetadataUnavailable => {
                "the proxy knows no healthy node of this cluster: `messina routes` says why"
            }
            Self::BadMetadata => "the answer is not the metadata that drivers expect",
            Self::Closed => {
                "the node closed the connection: it may require a client certificate, or TLS"
            }
            Self::NotCql => "the backend is not a CQL server of protocol version 4",
            Self::PasswordRequired => {
                "the node requires a password: give --username and --password-file"
            }
            Self::WrongPassword => "the user name or the password is wrong",
            Self::NodeError => "the path works, but the node refused the request: see its log",
            Self::Misrouted => {
                "the name leads to another node, so drivers send their queries to the wrong one: \
                 see `messina routes`"
            }
        }
    }
}

pub(super) enum Fault {
    /// The step knows the cause, and gives the detail.
    Known(Cause, String),
    Other(Error),
}

pub(super) struct Circumstances<'a> {
    pub(super) step: Step,
    pub(super) is_metadata: bool,
    /// If so, the name was routed, and the server took our hello.
    pub(super) has_seen_certificate: bool,
    pub(super) identity: Option<&'a Identity>,
}

impl Fault {
    pub(super) fn cause(&self, at: &Circumstances<'_>) -> Cause {
        let error = match self {
            Self::Known(cause, _) => return *cause,
            Self::Other(error) => error,
        };
        match error {
            Error::Connect(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Cause::ConnectionRefused
            }
            _ if at.step == Step::Resolve => Cause::Unresolved,
            _ if at.step == Step::Connect => Cause::Unreachable,
            Error::TimedOut(_) => Cause::Stalled,
            Error::Tls(error) => at.tls_cause(error),
            Error::Closed(_) => at.close_cause(),
            Error::Malformed(_) => Cause::NotCql,
            Error::Refused { .. } if at.step == Step::Cql => Cause::NotCql,
            Error::PasswordRequired => Cause::PasswordRequired,
            Error::LoginRefused(_) => Cause::WrongPassword,
            _ => Cause::NodeError,
        }
    }
}

impl Circumstances<'_> {
    fn tls_cause(&self, error: &rustls::Error) -> Cause {
        use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
        match error {
            InvalidCertificate(CertificateError::UnknownIssuer) => Cause::WrongCa,
            InvalidCertificate(CertificateError::NotValidForName) => Cause::WrongName,
            InvalidCertificate(CertificateError::Expired | CertificateError::NotValidYet) => {
                Cause::ServerCertificateExpired
            }
            InvalidCertificate(_) => Cause::ServerCertificateUnusable,
            AlertReceived(Alert::CertificateExpired) => Cause::ClientCertificateExpired,
            AlertReceived(_) if self.has_seen_certificate => self.client_certificate_cause(),
            AlertReceived(Alert::UnrecognisedName | Alert::AccessDenied) => self.unknown_name(),
            AlertReceived(_) | PeerIncompatible(_) => Cause::TlsMismatch,
            _ if self.is_metadata => Cause::NoMetadata,
            _ => Cause::NotTls,
        }
    }

    /// A server may refuse a certificate with no alert, or its reset may overtake the alert. Under
    /// TLS 1.3 that shows only at the first request.
    fn close_cause(&self) -> Cause {
        match (self.step, self.has_seen_certificate, self.client_certificate_cause()) {
            (Step::Tls, false, _) => self.unknown_name(),
            (Step::Tls, true, cause) => cause,
            (Step::Cql | Step::Metadata, true, cause @ Cause::ClientCertificateExpired) => cause,
            _ if self.is_metadata => Cause::NoMetadata,
            _ => Cause::Closed,
        }
    }

    /// Java sends the same alert for most faults of a certificate, so we look at ours.
    fn client_certificate_cause(&self) -> Cause {
        let Some(identity) = self.identity.filter(|identity| !is_placeholder(identity)) else {
            return Cause::ClientCertificateRequired;
        };
        let now = SystemTime::now();
        if identity.chain().iter().any(|certificate| certificate.check_dates(now).is_err()) {
            return Cause::ClientCertificateExpired;
        }
        Cause::ClientCertificateRefused
    }

    fn unknown_name(&self) -> Cause {
        if self.is_metadata { Cause::NoMetadata } else { Cause::NoRoute }
    }
}

impl<E: Into<Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

/// What was seen, with no guess at its cause.
impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Known(_, detail) => detail.fmt(formatter),
            Self::Other(Error::Closed(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                "the connection was closed".fmt(formatter)
            }
            Self::Other(Error::Connect(error) | Error::Closed(error)) => error.fmt(formatter),
            Self::Other(Error::Tls(error)) => error.fmt(formatter),
            Self::Other(Error::Malformed(malformed)) => malformed.fmt(formatter),
            Self::Other(error) => error.fmt(formatter),
        }
    }
}
