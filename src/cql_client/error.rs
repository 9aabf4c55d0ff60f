//! Why a node could not be asked. Each error prints as one short line, whatever the node sent.

use std::time::Duration;
use std::{fmt, io};

use rustls::{AlertDescription, CertificateError};

use crate::protocol::cql::Malformed;
use crate::tls::Invalid;

const MAX_QUOTED_CHARS: usize = 200;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("a password needs a CA that vouches for the nodes, or anyone could collect it")]
    UnverifiedPassword,
    #[error("the domain is not a valid TLS server name")]
    BadServerName,
    #[error("can't connect: {0}")]
    Connect(io::Error),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("{}", explain(.0))]
    Tls(rustls::Error),
    #[error("the node refused the client certificate: {0}")]
    ClientCertificate(Invalid),
    #[error("the node closed the connection; it may want a client certificate, or not speak TLS")]
    Closed(io::Error),
    #[error("the node answered nonsense: {0}")]
    Malformed(Malformed),
    #[error("the node requires a user name and a password")]
    PasswordRequired,
    #[error("the node refused the user name or the password: {0}")]
    LoginRefused(NodeText),
    #[error("the node's authenticator {0} wants more than a password")]
    UnsupportedAuthenticator(NodeText),
    #[error("the node answered with error {code:#06x}: {message}")]
    Refused { code: i32, message: NodeText },
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.downcast() {
            Ok(tls) => Self::Tls(tls),
            Err(error) => Self::Closed(error),
        }
    }
}

impl From<Malformed> for Error {
    fn from(malformed: Malformed) -> Self {
        Self::Malformed(malformed)
    }
}

fn explain(error: &rustls::Error) -> String {
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage};
    match error {
        InvalidCertificate(CertificateError::UnknownIssuer) => {
            "the CA does not vouch for the node's certificate".into()
        }
        InvalidCertificate(CertificateError::Expired) => {
            "the node's certificate has expired".into()
        }
        InvalidCertificate(CertificateError::NotValidYet) => {
            "the node's certificate is not valid yet".into()
        }
        InvalidCertificate(CertificateError::NotValidForName) => {
            "the node's certificate lacks the name that it was asked for".into()
        }
        AlertReceived(AlertDescription::CertificateRequired) => {
            "the node requires a client certificate".into()
        }
        AlertReceived(AlertDescription::CertificateExpired) => {
            "the node says that the client certificate has expired".into()
        }
        AlertReceived(AlertDescription::UnrecognisedName) => {
            "the server does not know this name; is it a proxy, and not a node?".into()
        }
        AlertReceived(alert) => format!(
            "the node refused the handshake ({alert:?}); does it trust the client certificate?"
        ),
        InvalidMessage(_) => "the node does not speak TLS on that port".into(),
        other => format!("TLS failed: {}", NodeText::new(&other.to_string())),
    }
}

/// The start of something that a node said. It prints quoted and escaped.
#[derive(Debug)]
pub(crate) struct NodeText(String);

impl NodeText {
    pub(super) fn new(text: &str) -> Self {
        Self(text.chars().take(MAX_QUOTED_CHARS).collect())
    }
}

impl fmt::Display for NodeText {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:?}", self.0)
    }
}
