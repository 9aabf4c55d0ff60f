//! Finds the server name in a TLS ClientHello.

use rustls::server::Acceptor;
use rustls::{PeerIncompatible, PeerMisbehaved};

use super::extensions;

const RECORD_HEADER: usize = 5;
const MAX_RECORD: usize = 16 * 1024;
pub(super) const HANDSHAKE_RECORD: u8 = 22;
const MESSAGE_HEADER: usize = 4;
const CLIENT_HELLO: u8 = 1;

/// What fits in rustls's 64 KiB buffer, less the headers of the four records that carry it.
const MAX_MESSAGE: usize = 0xffff - 4 * RECORD_HEADER;

/// The answer to a name that is not served. It is an alert record of TLS 1.2, which TLS 1.3 uses
/// too, and holds `fatal` and `unrecognized_name`.
pub(crate) const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];

/// Reads a ClientHello as it arrives, in any number of segments and records.
///
/// Records are joined here and rustls sees only the whole message. That keeps the work linear in
/// the bytes received, and a client that is still sending costs no rustls state.
#[derive(Default)]
pub struct HelloReader {
    /// How many of the received bytes belong to records that are already in `message`.
    consumed: usize,
    message: Vec<u8>,
}

/// A whole ClientHello.
pub(super) struct Joined<'a> {
    pub(super) message: &'a [u8],
    /// No byte has come after it.
    pub(super) is_alone: bool,
}

impl HelloReader {
    /// Takes everything received so far, and returns `None` while the hello is incomplete.
    pub fn read(&mut self, received: &[u8]) -> Result<Option<ServerName>, HelloError> {
        self.join_records(received)?.map(|joined| server_name(joined.message)).transpose()
    }

    pub(super) fn join_records(
        &mut self,
        received: &[u8],
    ) -> Result<Option<Joined<'_>>, HelloError> {
        loop {
            if let Some(length) = self.message_length()?
                && length <= self.message.len()
            {
                let is_alone = length == self.message.len() && self.consumed == received.len();
                return Ok(Some(Joined { message: &self.message[..length], is_alone }));
            }
            let Some(payload) = self.next_record(received)? else {
                return Ok(None);
            };
            self.message.extend_from_slice(payload);
            self.consumed += RECORD_HEADER + payload.len();
        }
    }

    pub(crate) fn memory(&self) -> usize {
        self.message.capacity()
    }

    fn message_length(&self) -> Result<Option<usize>, HelloError> {
        match self.message[..] {
            [kind, ..] if kind != CLIENT_HELLO => Err(malformed("another handshake message")),
            [_, high, middle, low, ..] => {
                match MESSAGE_HEADER + u32::from_be_bytes([0, high, middle, low]) as usize {
                    length @ ..=MAX_MESSAGE => Ok(Some(length)),
                    length => Err(HelloError::TooLarge(length)),
                }
            }
            _ => Ok(None),
        }
    }

    fn next_record<'a>(&mut self, received: &'a [u8]) -> Result<Option<&'a [u8]>, HelloError> {
        match &received[self.consumed..] {
            [] | [HANDSHAKE_RECORD] => Ok(None),
            [HANDSHAKE_RECORD, 3, _, high, low, rest @ ..] => {
                match usize::from(u16::from_be_bytes([*high, *low])) {
                    length @ 1..=MAX_RECORD => Ok(rest.get(..length)),
                    0 => Err(malformed("an empty record")),
                    _ => Err(malformed("a record of more than 16 KiB")),
                }
            }
            [HANDSHAKE_RECORD, 3, ..] => Ok(None),
            _ if self.consumed > 0 => Err(malformed("another kind of record in its middle")),
            other => Err(not_tls(other)),
        }
    }
}

/// The name that a client asked for: in lower case, with no final dot.
pub(crate) type ServerName = Box<str>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HelloError {
    #[error("this looks like plain CQL; turn on TLS in the driver, or use a port route")]
    PlainCql,
    #[error("this looks like a PROXY header, from a source not in --accept-proxy-protocol")]
    ProxyHeader,
    #[error("not TLS; it begins \"{}\"", .0.escape_ascii())]
    NotTls(Vec<u8>),
    #[error("a ClientHello of {0} bytes is over the limit of 64 KiB")]
    TooLarge(usize),
    #[error("the ClientHello lists no signature algorithms; TLS 1.1 and older are not supported")]
    Obsolete,
    #[error("the ClientHello has no server name; send SNI from the driver, or use a port route")]
    NoName,
    #[error("the server name is an IP address; give the driver a name, or use a port route")]
    AddressAsName,
    #[error("the server name is not a valid host name; leave out any port, scheme or space")]
    InvalidName,
    #[error("malformed ClientHello: {0}")]
    Malformed(String),
}

fn server_name(message: &[u8]) -> Result<ServerName, HelloError> {
    let mut records = Vec::with_capacity(message.len() + 4 * RECORD_HEADER);
    for payload in message.chunks(MAX_RECORD) {
        records.extend([HANDSHAKE_RECORD, 3, 1]);
        records.extend((payload.len() as u16).to_be_bytes());
        records.extend_from_slice(payload);
    }

    let mut acceptor = Acceptor::default();
    let mut unread = &records[..];
    while !unread.is_empty() {
        acceptor.read_tls(&mut unread).map_err(malformed)?;
        match acceptor.accept() {
            Ok(None) => {}
            Ok(Some(accepted)) => {
                let hello = accepted.client_hello();
                let name = hello.server_name().ok_or_else(|| no_name(message))?;
                return Ok(name.strip_suffix('.').unwrap_or(name).into());
            }
            Err((error, _alert)) => return Err(from_rustls(error)),
        }
    }
    Err(malformed("it ends early"))
}

/// rustls takes an IP address for no name at all.
fn no_name(message: &[u8]) -> HelloError {
    extensions::server_name(message).map_or(HelloError::NoName, |_| HelloError::AddressAsName)
}

fn from_rustls(error: rustls::Error) -> HelloError {
    match error {
        rustls::Error::PeerIncompatible(PeerIncompatible::SignatureAlgorithmsExtensionRequired) => {
            HelloError::Obsolete
        }
        rustls::Error::PeerMisbehaved(PeerMisbehaved::ServerNameMustContainOneHostName) => {
            HelloError::InvalidName
        }
        other => malformed(other),
    }
}

fn not_tls(bytes: &[u8]) -> HelloError {
    match bytes {
        // A CQL frame opens with its protocol version; 0x41 and 0x42 are DataStax's own.
        [3..=6, ..] | [0x41 | 0x42, 0, ..] => HelloError::PlainCql,
        _ if super::proxy_header::has_signature(bytes) => HelloError::ProxyHeader,
        _ => HelloError::NotTls(bytes[..bytes.len().min(16)].to_vec()),
    }
}

fn malformed(cause: impl ToString) -> HelloError {
    HelloError::Malformed(cause.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::hello::{Hello, in_records};
    use crate::testing::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn read(bytes: &[u8]) -> Result<Option<ServerName>, HelloError> {
        HelloReader::default().read(bytes)
    }

    #[test]
    fn every_prefix_is_incomplete_and_the_whole_has_the_name() {
        let bytes = in_records(&Hello::new("DB.Example.COM.").message(), 40);
        let mut reader = HelloReader::default();
        for end in 0..bytes.len() {
            assert_eq!(reader.read(&bytes[..end]), Ok(None), "at {end}");
        }
        assert_eq!(reader.read(&bytes), Ok(Some("db.example.com".into())));
    }

    #[test]
    fn the_largest_hello_is_read_even_in_one_byte_records() {
        let message = Hello::new("a.test").padded_to(MAX_MESSAGE).message();
        for record in [1, MAX_RECORD] {
            assert_eq!(read(&in_records(&message, record)), Ok(Some("a.test".into())));
        }
    }

    #[test]
    fn an_oversized_hello_is_refused_at_its_first_record() {
        let message = Hello::new("a.test").padded_to(MAX_MESSAGE + 1).message();
        let first = &in_records(&message, 4)[..RECORD_HEADER + 4];
        assert_eq!(read(first), Err(HelloError::TooLarge(MAX_MESSAGE + 1)));
    }

    #[test]
    fn refusals_name_their_cause() {
        assert_eq!(read(&[4, 0, 0, 0, 5, 0, 0, 0, 0]), Err(HelloError::PlainCql));
        assert_eq!(read(b"PROXY TCP4 "), Err(HelloError::ProxyHeader));
        assert_eq!(read(&Hello::nameless().bytes()), Err(HelloError::NoName));
        assert_eq!(read(&Hello::new("192.0.2.1").bytes()), Err(HelloError::AddressAsName));
        assert_eq!(read(&Hello::new("a.test:9142").bytes()), Err(HelloError::InvalidName));
        assert_eq!(read(&Hello::new("a.test").obsolete().bytes()), Err(HelloError::Obsolete));
        assert_eq!(read(&[22, 3, 1, 0, 0]), Err(malformed("an empty record")));
        let text = read(b"GET\n\x1b[2J").unwrap_err().to_string();
        assert_eq!(text, r#"not TLS; it begins "GET\n\x1b[2J""#);
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn damage_never_panics_and_segmenting_never_changes_the_name(
            record in 1..200usize,
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
            segment in 1..64usize,
        ) {
            let mut bytes = in_records(&Hello::new("a.test").message(), record);
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            let mut reader = HelloReader::default();
            let stepwise = (0..bytes.len())
                .step_by(segment)
                .chain([bytes.len()])
                .find_map(|end| reader.read(&bytes[..end]).transpose());
            prop_assert_eq!(stepwise.map(Result::ok), read(&bytes).transpose().map(Result::ok));
        }
    }
}
