//! The annotations that restrict access, ours and other controllers'. Each is enforced, or it
//! closes its object's routes to new clients.

use super::annotations::{ALLOW_SOURCES, Annotation, Annotations};
use super::misspellings::meant_by;
use crate::config::Cidr;
use crate::routing::{Networks, ObjectKind, RejectionKind, SourceList, SourceLists};

/// These count under any prefix, so that a misspelt one opens nothing.
const OUR_LISTS: [&str; 2] = ["allow-sources", "deny-sources"];

const ALLOW_LISTS: [&str; 8] = [
    "allow-sources",
    // haproxytech
    "allow-list",
    "whitelist",
    // ingress-nginx, haproxy-ingress, APISIX and Traefik 1
    "allowlist-source-range",
    "whitelist-source-range",
    // OpenShift
    "ip_allowlist",
    "ip_whitelist",
    // AWS ALB
    "inbound-cidrs",
];

const DENY_LISTS: [&str; 5] =
    ["deny-sources", "deny-list", "blacklist", "denylist-source-range", "blocklist-source-range"];

/// These have the proxy ask for credentials, which takes the end of TLS.
const LOGINS: [&str; 12] = [
    "auth-type",
    "auth-secret",
    "auth-url",
    "auth-uri",
    "auth-signin",
    "auth-tls-secret",
    "auth-tls-verify-client",
    "basic-auth-secret",
    "client-ca",
    "jwt-key",
    "mutual-authentication",
    "oauth",
];

/// These hold or name rules that we can't evaluate, and any of those may keep clients out.
const RULES: [&str; 25] = [
    // haproxytech
    "cr-backend",
    "route-acl",
    // haproxy-ingress
    "config-backend",
    "config-frontend",
    "config-tcp-service",
    "waf",
    // ingress-nginx and NGINX
    "enable-modsecurity",
    "enable-owasp-core-rules",
    "policies",
    // Traefik
    "router.middlewares",
    "router.tls.options",
    // Kong and APISIX
    "plugins",
    "plugins.konghq.com",
    "plugin-config-name",
    "http-allow-methods",
    "http-block-methods",
    // AWS ALB and Azure Application Gateway
    "security-groups",
    "security-group-prefix-lists",
    "waf-acl-id",
    "wafv2-acl-arn",
    "waf-policy-for-path",
    "use-private-ip",
    // Pomerium and Skipper
    "policy",
    "skipper-filter",
    "skipper-predicate",
];

/// haproxytech reads these on an Ingress whatever their prefix, as it does its lists.
const UNDER_ANY_PREFIX: [&str; 3] = ["auth-type", "backend-config-snippet", "cr-backend"];

/// A name with one of these is taken for a list that we don't know, or a misspelt one.
const LIST_WORDS: [&str; 9] = [
    "allowlist",
    "whitelist",
    "denylist",
    "blacklist",
    "blocklist",
    "allowsource",
    "allowedsource",
    "denysource",
    "sourcerange",
];

/// Under our own prefix these are enough, if the value has an address in it.
const ACCESS_WORDS: [&str; 10] =
    ["allow", "deny", "denied", "block", "permit", "restrict", "trust", "source", "cidr", "acl"];

/// It bounds what one annotation costs every replica.
const MAX_NETWORKS: usize = 2000;

/// Each restriction that can't be enforced is added to `rejections`.
pub(super) fn source_lists(
    annotations: Annotations<'_>,
    kind: ObjectKind,
    rejections: &mut Vec<RejectionKind>,
) -> SourceLists {
    let lists = annotations.iter().filter_map(|annotation| source_list(annotation, kind));
    let mut or_closed = |rejection| {
        rejections.push(rejection);
        SourceList::Unreadable
    };
    // Each route that gets too many lists says so.
    let mut bounded = SourceLists::default();
    bounded.add_within_limit(lists.map(|list| list.unwrap_or_else(&mut or_closed)));
    bounded
}

/// Whether it is taken for a restriction, be that one that can be enforced or not.
pub(super) fn restricts(annotation: Annotation<'_>, kind: ObjectKind) -> bool {
    source_list(annotation, kind).is_some()
}

pub(super) fn asks_for_login(annotation: Annotation<'_>) -> bool {
    LOGINS.contains(&annotation.setting)
}

/// `None` if the annotation restricts nothing.
fn source_list(
    annotation: Annotation<'_>,
    kind: ObjectKind,
) -> Option<Result<SourceList, RejectionKind>> {
    let Annotation { name, setting, value, .. } = annotation;
    // Other controllers take an empty list for none. An empty one of ours is a template's slip.
    if value.is_empty() && name != ALLOW_SOURCES {
        return None;
    }
    let is_on_ingress = kind == ObjectKind::Ingress;
    let is_ours = annotation.is_meant_for_us();
    if is_on_ingress || is_ours || annotation.is_a_controllers() || OUR_LISTS.contains(&setting) {
        if ALLOW_LISTS.contains(&setting) {
            return Some(networks(annotation).map(SourceList::Allow));
        }
        if DENY_LISTS.contains(&setting) {
            return Some(networks(annotation).map(SourceList::Deny));
        }
    }
    let is_read =
        annotation.is_a_controllers() || (is_on_ingress && UNDER_ANY_PREFIX.contains(&setting));
    let restricts =
        if is_ours { is_near_miss(annotation) } else { is_read && may_restrict(annotation) };
    (restricts && !annotation.is_off()).then(|| {
        let meant = meant_by(annotation);
        Err(RejectionKind::UnenforcedRestriction { annotation: name.into(), meant })
    })
}

/// Any other unknown name of ours is harmless, and is ignored.
fn is_near_miss(annotation: Annotation<'_>) -> bool {
    let setting = annotation.setting.to_ascii_lowercase();
    let has_address = || items(annotation.value).any(|item| network(item).is_ok());
    asks_for_login(annotation)
        || looks_like_a_list(&setting)
        || ["allow", "deny"].contains(&&*setting)
        || (ACCESS_WORDS.iter().any(|word| setting.contains(word)) && has_address())
}

fn may_restrict(annotation: Annotation<'_>) -> bool {
    let Annotation { setting, value, .. } = annotation;
    asks_for_login(annotation)
        || RULES.contains(&setting)
        || setting.trim_end_matches('s').ends_with("snippet")
        || setting.starts_with("conditions.")
        || (setting == "scheme" && value == "internal")
        || looks_like_a_list(setting)
}

/// A list of the clients that a rate limit spares keeps nobody out.
fn looks_like_a_list(setting: &str) -> bool {
    let letters = setting.to_ascii_lowercase().replace(['-', '_', '.'], "");
    LIST_WORDS.iter().any(|word| letters.contains(word)) && !letters.contains("limit")
}

fn networks(Annotation { name, value, .. }: Annotation<'_>) -> Result<Networks, RejectionKind> {
    let unreadable = |why| RejectionKind::UnreadableList { annotation: name.into(), why };
    if value.starts_with("patterns/") {
        return Err(unreadable("pattern files are not read, so list the networks here".into()));
    }
    let mut networks = Vec::new();
    for item in items(value) {
        if networks.len() == MAX_NETWORKS {
            return Err(unreadable(format!("it has over {MAX_NETWORKS} networks")));
        }
        let Cidr(network) = network(item).map_err(unreadable)?;
        networks.push(network);
    }
    if networks.is_empty() {
        return Err(unreadable("it lists no network".into()));
    }
    Ok(Networks::new(networks))
}

fn items(value: &str) -> impl Iterator<Item = &str> {
    value.split(|c: char| c == ',' || c.is_whitespace()).filter(|item| !item.is_empty())
}

/// No network is this long, and the error quotes what it is given.
fn network(item: &str) -> Result<Cidr, String> {
    format!("{item:.100}").parse()
}
