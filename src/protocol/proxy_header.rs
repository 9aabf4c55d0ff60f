//! The PROXY protocol header: versions 1 and 2 are read, and version 2 is written.

use std::net::{IpAddr, SocketAddr};

use proxy_header::{ParseConfig, Protocol, ProxiedAddress, ProxyHeader};

const V1_SIGNATURE: &[u8] = b"PROXY ";
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const SIGNATURES: [&[u8]; 2] = [V1_SIGNATURE, V2_SIGNATURE];

/// The specification's limit for a version 1 line, with its CRLF.
pub(super) const MAX_V1_LENGTH: usize = 107;

/// The version and command byte of a balancer that speaks for itself.
const V2_LOCAL: u8 = 0x20;

#[derive(Debug, PartialEq)]
pub struct Header {
    pub length: usize,
    /// Absent when the balancer speaks for itself, as in a health check.
    pub ends: Option<Ends>,
}

/// The two ends of the client's own connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Ends {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HeaderError {
    #[error("no PROXY header, which --accept-proxy-protocol requires from this source")]
    Missing,
    #[error("malformed PROXY header")]
    Malformed,
}

/// Takes everything received so far, and returns `None` while the header is incomplete.
pub fn read(received: &[u8]) -> Result<Option<Header>, HeaderError> {
    if received.starts_with(V1_SIGNATURE) {
        return read_v1(received);
    }
    if received.starts_with(V2_SIGNATURE) {
        return read_v2(received);
    }
    let could_become_one = SIGNATURES.iter().any(|whole| whole.starts_with(received));
    if could_become_one { Ok(None) } else { Err(HeaderError::Missing) }
}

/// The crate wants both addresses in the family that the line names. But nginx names the client's
/// family, and its own address may be in the other.
fn read_v1(received: &[u8]) -> Result<Option<Header>, HeaderError> {
    let start = &received[..received.len().min(MAX_V1_LENGTH)];
    let Some(newline) = start.iter().position(|byte| *byte == b'\n') else {
        return if start.len() < MAX_V1_LENGTH { Ok(None) } else { Err(HeaderError::Malformed) };
    };
    let line = start[..newline].strip_suffix(b"\r").ok_or(HeaderError::Malformed)?;
    let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let ends = match fields[..] {
        [_, b"UNKNOWN", ..] => None,
        [_, b"TCP4" | b"TCP6", source, destination, source_port, destination_port] => Some(Ends {
            source: v1_address(source, source_port).ok_or(HeaderError::Malformed)?,
            destination: v1_address(destination, destination_port).ok_or(HeaderError::Malformed)?,
        }),
        _ => return Err(HeaderError::Malformed),
    };
    Ok(Some(Header { length: newline + 1, ends }))
}

fn v1_address(ip: &[u8], port: &[u8]) -> Option<SocketAddr> {
    let ip = str::from_utf8(ip).ok()?.parse().ok()?;
    let port = str::from_utf8(port).ok()?.parse().ok()?;
    Some(canonical(SocketAddr::new(ip, port)))
}

fn read_v2(received: &[u8]) -> Result<Option<Header>, HeaderError> {
    // The specification says to ignore a LOCAL header's family. The crate looks for its addresses.
    if let [V2_LOCAL, _family, high, low, ..] = received[V2_SIGNATURE.len()..] {
        let length = V2_SIGNATURE.len() + 4 + usize::from(u16::from_be_bytes([high, low]));
        return Ok((length <= received.len()).then_some(Header { length, ends: None }));
    }
    let config = ParseConfig { include_tlvs: false, allow_v1: false, allow_v2: true };
    match ProxyHeader::parse(received, config) {
        Ok((header, length)) => {
            let stream = header.proxied_address().filter(|ends| ends.protocol == Protocol::Stream);
            let ends = stream.map(|ends| Ends {
                source: canonical(ends.source),
                destination: canonical(ends.destination),
            });
            Ok(Some(Header { length, ends }))
        }
        Err(proxy_header::Error::BufferTooShort) => Ok(None),
        Err(_) => Err(HeaderError::Malformed),
    }
}

pub(crate) fn write(Ends { source, destination }: Ends) -> Vec<u8> {
    // A header has one address family.
    let address = if source.is_ipv4() == destination.is_ipv4() {
        ProxiedAddress::stream(source, destination)
    } else {
        ProxiedAddress::stream(mapped(source), mapped(destination))
    };
    let mut bytes = Vec::new();
    ProxyHeader::with_address(address)
        .encode_v2(&mut bytes)
        .expect("two addresses of one family always fit a header");
    bytes
}

pub(super) fn has_signature(bytes: &[u8]) -> bool {
    SIGNATURES.iter().any(|signature| bytes.starts_with(signature))
}

/// Turns `::ffff:a.b.c.d`, as a dual-stack socket reports it, back into IPv4.
pub(crate) fn canonical(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(address.ip().to_canonical());
    address
}

fn mapped(address: SocketAddr) -> SocketAddr {
    match address.ip() {
        IpAddr::V4(ip) => (ip.to_ipv6_mapped(), address.port()).into(),
        IpAddr::V6(_) => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn ends(source: &str, destination: &str) -> Ends {
        Ends { source: source.parse().unwrap(), destination: destination.parse().unwrap() }
    }

    fn samples() -> Vec<(Vec<u8>, Option<Ends>)> {
        let v4 = ends("192.0.2.1:1234", "192.0.2.2:9142");
        let v6 = ends("[2001:db8::1]:1234", "[2001:db8::2]:9142");
        let mixed = ends("192.0.2.1:1234", "[2001:db8::2]:9142");
        let mut unknown_tlv = write(v4);
        unknown_tlv[15] += 5;
        unknown_tlv.extend([0xea, 0, 2, 7, 7]);
        vec![
            (b"PROXY TCP4 192.0.2.1 192.0.2.2 1234 9142\r\n".into(), Some(v4)),
            (b"PROXY TCP6 2001:db8::1 2001:db8::2 1234 9142\r\n".into(), Some(v6)),
            (b"PROXY UNKNOWN\r\n".into(), None),
            (b"PROXY UNKNOWN ::1 ::1 1 1\r\n".into(), None),
            (b"PROXY TCP4 192.0.2.1 2001:db8::2 1234 9142\r\n".into(), Some(mixed)),
            (b"PROXY TCP6 ::ffff:192.0.2.1 192.0.2.2 1234 9142\r\n".into(), Some(v4)),
            ([V2_SIGNATURE, &[V2_LOCAL, 0, 0, 0]].concat(), None),
            ([V2_SIGNATURE, &[V2_LOCAL, 0x11, 0, 0]].concat(), None),
            ([V2_SIGNATURE, &[V2_LOCAL, 0x21, 0, 4], &[0xea, 0, 1, 7]].concat(), None),
            (write(v6), Some(v6)),
            (write(mixed), Some(mixed)),
            (unknown_tlv, Some(v4)),
        ]
    }

    #[test]
    fn every_prefix_is_incomplete_and_what_follows_is_left_alone() {
        for (bytes, ends) in samples() {
            for end in 0..bytes.len() {
                assert_eq!(read(&bytes[..end]), Ok(None), "{}", bytes[..end].escape_ascii());
            }
            let expected = Ok(Some(Header { length: bytes.len(), ends }));
            assert_eq!(read(&bytes), expected);
            assert_eq!(read(&[&bytes[..], b"\x16\x03"].concat()), expected);
        }
    }

    #[test]
    fn anything_else_is_refused_at_once() {
        assert_eq!(read(b"\x16"), Err(HeaderError::Missing));
        for line in [
            "PROXY TCP4 a b c d\r\n",
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 65536\r\n",
            "PROXY TCP4 192.0.2.1 192.0.2.2 1 2\n",
            "PROXY UDP4 192.0.2.1 192.0.2.2 1 2\r\n",
            &format!("{:MAX_V1_LENGTH$}", "PROXY UNKNOWN"),
        ] {
            assert_eq!(read(line.as_bytes()), Err(HeaderError::Malformed), "{line:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(5000))]

        #[test]
        fn damage_never_panics_or_claims_bytes_that_are_not_there(
            (mut bytes, _) in prop::sample::select(samples()),
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
            cut in any::<prop::sample::Index>(),
        ) {
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            for bytes in [&bytes[..], &bytes[..cut.index(bytes.len())]] {
                if let Ok(Some(header)) = read(bytes) {
                    prop_assert!(header.length <= bytes.len());
                }
            }
        }
    }
}
