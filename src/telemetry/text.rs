//! Makes what others wrote safe to show in a log or a terminal.

use std::borrow::Cow;
use std::fmt::Write;

/// A message may quote a bad value of megabytes. A list of every key of the config file fits.
const MAX_BYTES: usize = 1500;

/// Of each end of a longer message.
const KEPT_BYTES: usize = 500;

/// Whether a terminal would act on it, or show it as nothing or as a plain space. U+202E, for
/// one, reverses the rest of its line. Letters and accents of any script are not hidden.
pub(crate) fn is_hidden(character: char) -> bool {
    if character.is_ascii() {
        return character.is_control();
    }
    // The standard library escapes an accent only at the start of a string.
    String::from_iter(['a', character]).escape_debug().nth(1) == Some('\\')
}

/// With each hidden character written as in `\n` or `\u{202e}`.
pub(crate) fn escaped(text: &str) -> Cow<'_, str> {
    replace_hidden(text, |character, escaped| escaped.extend(character.escape_debug()))
}

/// For JSON on one line. A parser reads the same values from it as before.
pub(crate) fn escaped_json(json: &str) -> Cow<'_, str> {
    replace_hidden(json, |character, escaped| {
        for unit in character.encode_utf16(&mut [0; 2]) {
            let _ = write!(escaped, "\\u{unit:04x}");
        }
    })
}

/// Leaves out the middle of a long message. The cause is often at its end.
pub(crate) fn shortened(mut message: String) -> String {
    if message.len() > MAX_BYTES {
        let start = message.floor_char_boundary(KEPT_BYTES);
        let end = message.ceil_char_boundary(message.len() - KEPT_BYTES);
        message.replace_range(start..end, "...");
    }
    message
}

fn replace_hidden(text: &str, escape: impl Fn(char, &mut String)) -> Cow<'_, str> {
    if !text.contains(is_hidden) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_hidden(character) {
            escape(character, &mut escaped);
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_escaped() {
        let plain = "shop \"é\" e\u{301} दुकान 商店 a\\b";
        assert_eq!(escaped(plain), plain);
        let hidden = "\n\u{1b}\u{7f}\u{9b}\u{a0}\u{200b}\u{2028}\u{202e}\u{feff}\u{e0001}";
        let written = r"\n\u{1b}\u{7f}\u{9b}\u{a0}\u{200b}\u{2028}\u{202e}\u{feff}\u{e0001}";
        assert_eq!(escaped(hidden), written);

        let json = serde_json::to_string(hidden).unwrap();
        let json = escaped_json(&json);
        assert!(json.is_ascii(), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hidden);
    }
}
