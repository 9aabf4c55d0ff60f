//! What a refused client sent, for its line in the log.

use std::fmt;

use super::hello::HelloReader;
use super::{extensions, proxy_header};

/// Enough to tell one protocol from another, and too little to reach a password.
const MAX_BYTES: usize = 32;

/// A little over the longest valid name.
const MAX_NAME: usize = 256;

/// It has one of the two, unless the client sent nothing.
pub(crate) struct Sent {
    /// The server name of a whole hello, in its own case and with any final dot.
    pub(crate) name: Option<Excerpt>,
    /// The start of anything else.
    pub(crate) bytes: Option<Excerpt>,
}

/// It prints as one word of ASCII, so that it can't pass for another field of the line.
pub(crate) struct Excerpt {
    bytes: Vec<u8>,
    is_cut: bool,
}

impl Sent {
    pub(crate) fn of(received: &[u8]) -> Self {
        let mut reader = HelloReader::default();
        let hello = reader.join_records(received).ok().flatten();
        if let Some(name) = hello.and_then(|hello| extensions::server_name(hello.message)) {
            return Self { name: Some(Excerpt::new(name, MAX_NAME)), bytes: None };
        }
        let is_header = proxy_header::has_signature(received);
        let max = if is_header { proxy_header::MAX_V1_LENGTH } else { MAX_BYTES };
        Self { name: None, bytes: (!received.is_empty()).then(|| Excerpt::new(received, max)) }
    }
}

impl Excerpt {
    fn new(bytes: &[u8], max: usize) -> Self {
        Self { bytes: bytes[..bytes.len().min(max)].into(), is_cut: bytes.len() > max }
    }
}

impl fmt::Display for Excerpt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for byte in &self.bytes {
            match byte {
                b' ' | b'=' => write!(f, "\\x{byte:02x}")?,
                _ => write!(f, "{}", byte.escape_ascii())?,
            }
        }
        f.write_str(if self.is_cut { "..." } else { "" })
    }
}
