//! Host names, validated and normalised.

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// An exact name, or `*.suffix`. In lower case, with no final dot.
///
/// The `*` stands for one label, except on a Gateway, where it stands for one or more.
#[derive(Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Host(Arc<str>);

impl Host {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn is_wildcard(&self) -> bool {
        self.0.starts_with('*')
    }

    /// Whether it is this name, or a wildcard for it.
    pub(crate) fn matches(&self, name: &str) -> bool {
        let parent = name.split_once('.').map(|(_, parent)| parent);
        self.as_str() == name || (self.is_wildcard() && self.parent() == parent)
    }

    /// As `matches`, on a Gateway. It also spans a wildcard whose every name it spans.
    pub(crate) fn spans(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(dot_and_suffix) => name.ends_with(dot_and_suffix),
            None => self.as_str() == name,
        }
    }

    /// Of two hosts that span a name, the more specific has the greater.
    pub(crate) fn specificity(&self) -> u8 {
        self.wildcard_suffix().map_or(u8::MAX, |suffix| suffix.len() as u8)
    }

    /// What follows `*.`.
    pub(crate) fn wildcard_suffix(&self) -> Option<&str> {
        self.0.strip_prefix("*.")
    }

    /// The name without its first label.
    pub(crate) fn parent(&self) -> Option<&str> {
        self.0.split_once('.').map(|(_, parent)| parent)
    }

    pub(crate) fn domains(&self) -> impl Iterator<Item = &str> {
        domains(self.as_str())
    }

    /// `<host-id>` out of `<host-id>.cql.<domain>`.
    pub(crate) fn host_id(&self) -> Option<Self> {
        self.leading_host_id().filter(|_| self.parent().is_some_and(|it| it.starts_with("cql.")))
    }

    /// `<host-id>` out of `<host-id>.<domain>`.
    pub(crate) fn leading_host_id(&self) -> Option<Self> {
        let (label, _) = self.0.split_once('.')?;
        is_uuid(label).then(|| Self(label.into()))
    }

    pub(crate) fn is_bare_host_id(&self) -> bool {
        is_uuid(&self.0)
    }
}

impl From<Host> for Arc<str> {
    fn from(host: Host) -> Self {
        host.0
    }
}

/// The name itself and then each domain above it.
pub(super) fn domains(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| Some(name.split_once('.')?.1))
}

fn is_uuid(label: &str) -> bool {
    label.split('-').map(str::len).eq([8, 4, 4, 4, 12])
        && label.bytes().all(|byte| byte == b'-' || byte.is_ascii_hexdigit())
}

impl FromStr for Host {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        let trimmed = text.trim();
        let name = trimmed.strip_suffix('.').unwrap_or(trimmed).to_ascii_lowercase();
        match why_invalid(&name) {
            None => Ok(Self(name.into())),
            Some(why) => Err(InvalidHost { text: text.chars().take(300).collect(), why }),
        }
    }
}

fn why_invalid(name: &str) -> Option<&'static str> {
    let labels = name.strip_prefix("*.").unwrap_or(name);
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let last = labels.rsplit('.').next().unwrap_or(labels);
    if name.is_empty() {
        return Some("it is empty");
    }
    if name.len() > 253 {
        return Some("it is longer than 253 characters");
    }
    if labels.contains('*') {
        return Some("a wildcard is a whole first label, as in *.example.com");
    }
    if labels.contains([':', '/']) {
        return Some("leave out any scheme, port or path");
    }
    if !labels.bytes().all(allowed) {
        return Some("only ASCII letters, digits, - and _ are allowed");
    }
    if labels.split('.').any(|label| !(1..=63).contains(&label.len())) {
        return Some("each label has 1 to 63 characters");
    }
    if labels.split('.').any(|label| label.starts_with('-') || label.ends_with('-')) {
        return Some("a label can't begin or end with a hyphen");
    }
    if last.bytes().all(|byte| byte.is_ascii_digit()) {
        return Some("clients never send an IP address as a server name");
    }
    None
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{text:?} is not a host name: {why}")]
pub(crate) struct InvalidHost {
    text: String,
    why: &'static str,
}

impl Borrow<str> for Host {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_spaces_and_a_final_dot_do_not_matter() {
        assert_eq!(" *.DB.Example.com. ".parse::<Host>().unwrap().as_str(), "*.db.example.com");
    }

    #[test]
    fn names_that_no_client_can_send_are_refused() {
        for text in ["", ".", "*", "a.*.b", "a*.b", "a..b", "a:1", "é.b", "-a.b", "10.0.0.1", "a b"]
        {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn only_a_node_name_has_a_host_id() {
        let id = "11111111-2222-4333-8444-555555555555";
        let host_id = |text: &str| text.parse::<Host>().unwrap().host_id();
        assert_eq!(host_id(&format!("{id}.cql.shop.test")).unwrap().as_str(), id);
        assert_eq!(host_id(&format!("{id}.shop.test")), None);
        assert_eq!(host_id("node1.cql.shop.test"), None);
    }
}
