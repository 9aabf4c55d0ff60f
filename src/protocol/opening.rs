//! Tells whether what a client has sent may go to a second backend after the first has had it.

use std::cmp::Ordering;

use super::cql;
use super::extensions::has_early_data;
use super::hello::{HANDSHAKE_RECORD, HelloReader};

/// Drivers' STARTUP frames are a few hundred bytes.
const MAX_CQL_OPENING: usize = 64 * 1024;

const CQL_STARTUP: u8 = 1;
const CQL_OPTIONS: u8 = 5;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Opening {
    /// Nothing, or a part of a hello or a frame. No backend can have acted on it.
    Unfinished,
    /// A ClientHello with no early data, or one OPTIONS or STARTUP frame, and not a byte more.
    Repeatable,
    /// It may hold a request.
    Other,
}

impl Opening {
    /// Takes everything received so far. `hello` keeps the work linear from one call to the next.
    pub(crate) fn of(received: &[u8], hello: &mut HelloReader) -> Self {
        match received {
            [] => Self::Unfinished,
            [HANDSHAKE_RECORD, ..] => of_tls(received, hello),
            [version, ..] if cql::is_request_version(*version) => of_cql(received),
            _ => Self::Other,
        }
    }
}

fn of_tls(received: &[u8], hello: &mut HelloReader) -> Opening {
    match hello.join_records(received) {
        Ok(None) => Opening::Unfinished,
        Ok(Some(joined)) if joined.is_alone && has_early_data(joined.message) == Some(false) => {
            Opening::Repeatable
        }
        Ok(Some(_)) | Err(_) => Opening::Other,
    }
}

fn of_cql(received: &[u8]) -> Opening {
    let Some((header, body)) = received.split_first_chunk::<{ cql::HEADER }>() else {
        return Opening::Unfinished;
    };
    let [_version, _flags, _, _, opcode, length @ ..] = *header;
    let length = u32::from_be_bytes(length) as usize;
    if !matches!(opcode, CQL_OPTIONS | CQL_STARTUP) || length > MAX_CQL_OPENING {
        return Opening::Other;
    }
    match body.len().cmp(&length) {
        Ordering::Less => Opening::Unfinished,
        Ordering::Equal => Opening::Repeatable,
        Ordering::Greater => Opening::Other,
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::cql::Request;
    use crate::testing::hello::{Hello, in_records};
    use crate::testing::seeded;

    fn of(received: &[u8]) -> Opening {
        Opening::of(received, &mut HelloReader::default())
    }

    #[test]
    fn an_opening_is_repeatable_when_it_is_whole_and_not_a_byte_later() {
        let in_small_records = in_records(&Hello::new("a.test").message(), 7);
        let frames = [Request::Options.encode(), Request::Startup.encode()];
        for opening in [Hello::nameless().bytes(), in_small_records].into_iter().chain(frames) {
            let mut hello = HelloReader::default();
            for end in 0..opening.len() {
                assert_eq!(Opening::of(&opening[..end], &mut hello), Opening::Unfinished, "{end}");
            }
            assert_eq!(Opening::of(&opening, &mut hello), Opening::Repeatable);
            assert_eq!(Opening::of(&[&opening[..], &[22]].concat(), &mut hello), Opening::Other);
        }
    }

    #[test]
    fn what_may_hold_a_request_is_not_repeatable() {
        let message = Hello::new("a.test").message();
        for received in [
            Hello::new("a.test").with_early_data().bytes(),
            in_records(&[&message[..], &[0]].concat(), 1000),
            in_records(&[1, 0, 0, 2, 3, 3], 1000),
            Request::Query("TRUNCATE t").encode(),
            Request::AuthResponse("a", "b").encode(),
            Request::Options.encode().repeat(2),
            vec![4, 0, 0, 0, CQL_STARTUP, 1, 0, 0, 0],
            b"GET /".to_vec(),
        ] {
            assert_eq!(of(&received), Opening::Other, "{received:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded(2000))]

        #[test]
        fn damage_never_panics_and_a_byte_more_is_never_repeatable(
            record in 1..200usize,
            damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
            more: u8,
        ) {
            let mut bytes = in_records(&Hello::new("a.test").message(), record);
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            let was_whole = of(&bytes) != Opening::Unfinished;
            bytes.push(more);
            prop_assert!(!was_whole || of(&bytes) == Opening::Other);
        }
    }
}
