//! Reads the parts of a ClientHello that rustls does not show.

const SERVER_NAME: u16 = 0;
const EARLY_DATA: u16 = 42;

/// `None` if the message is malformed.
pub(super) fn has_early_data(message: &[u8]) -> Option<bool> {
    find(message, EARLY_DATA).map(|data| data.is_some())
}

/// The name byte for byte, even if it is no valid name.
pub(super) fn server_name(message: &[u8]) -> Option<&[u8]> {
    let (names, _) = split_vector::<2>(find(message, SERVER_NAME)??)?;
    let (_name_type, rest) = names.split_first()?;
    split_vector::<2>(rest).map(|(name, _)| name)
}

/// The outer `None` is for a malformed message.
fn find(message: &[u8], wanted: u16) -> Option<Option<&[u8]>> {
    // The message's header, the version and the random.
    let rest = message.get(4 + 2 + 32..)?;
    let (_session_id, rest) = split_vector::<1>(rest)?;
    let (_cipher_suites, rest) = split_vector::<2>(rest)?;
    let (_compression_methods, rest) = split_vector::<1>(rest)?;
    let (mut extensions, _) = split_vector::<2>(rest)?;
    while let Some((kind, rest)) = extensions.split_first_chunk() {
        let (data, rest) = split_vector::<2>(rest)?;
        if u16::from_be_bytes(*kind) == wanted {
            return Some(Some(data));
        }
        extensions = rest;
    }
    Some(None)
}

/// Splits off the bytes that a length of `N` bytes announces.
fn split_vector<const N: usize>(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first_chunk::<N>()?;
    rest.split_at_checked(length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}
