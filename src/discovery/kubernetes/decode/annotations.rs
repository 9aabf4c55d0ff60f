//! The annotations that shape a route: ours, and those of the HAProxy ingress that we replace.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use crate::discovery::kubernetes::model::{ClusterRule, Delivery, PortRef};
use crate::routing::{Host, RejectionKind, Source};

pub(super) const HOSTS: &str = "messina/hosts";
pub(super) const PORT: &str = "messina/port";
pub(super) const PORT_ROUTES: &str = "messina/port-routes";
const DOMAIN: &str = "messina/domain";
const SECRET: &str = "messina/secret";
const METADATA_PORT: &str = "messina/metadata-port";
const DATACENTER: &str = "messina/metadata-datacenter";
const DOMAIN_TEMPLATE: &str = "messina/domain-template";
const BACKEND_PORT: &str = "messina/backend-port";
const LISTENER_PORTS: &str = "messina/listener-ports";
const PROXY_PROTOCOL: &str = "messina/proxy-protocol";
pub(super) const ALLOW_SOURCES: &str = "messina/allow-sources";
const DENY_SOURCES: &str = "messina/deny-sources";

pub(super) const OURS: [&str; 13] = [
    HOSTS,
    PORT,
    PORT_ROUTES,
    DOMAIN,
    SECRET,
    METADATA_PORT,
    DATACENTER,
    DOMAIN_TEMPLATE,
    BACKEND_PORT,
    LISTENER_PORTS,
    PROXY_PROTOCOL,
    ALLOW_SOURCES,
    DENY_SOURCES,
];

/// Each listener port adds a route for every one of the object's names.
const MAX_LISTENER_PORTS: usize = 8;

/// A host id and a dot must fit before it, in a name of 253 characters.
const MAX_DOMAIN: usize = 253 - 37;

const MAX_DATACENTER: usize = 256;

const HAPROXY_PREFIXES: [&str; 3] = ["haproxy.org", "haproxy.com", "ingress.kubernetes.io"];

/// Ours, and those of well-known ingress controllers. The names below each count too.
const CONTROLLER_DOMAINS: [&str; 13] = [
    "messina",
    "haproxy.org",
    "haproxy.com",
    // Also ingress-nginx, Traefik, AWS ALB and Azure Application Gateway.
    "ingress.kubernetes.io",
    "haproxy-ingress.github.io",
    "haproxy.router.openshift.io",
    "nginx.org",
    "nginx.com",
    "konghq.com",
    "projectcontour.io",
    "apisix.apache.org",
    "ingress.pomerium.io",
    "zalando.org",
];

#[derive(Clone, Copy)]
pub(super) struct Annotation<'a> {
    pub(super) name: &'a str,
    /// The name without its prefix.
    pub(super) setting: &'a str,
    pub(super) value: &'a str,
}

impl Annotation<'_> {
    pub(super) fn is_a_controllers(self) -> bool {
        let prefix = self.prefix();
        let mut subdomains = CONTROLLER_DOMAINS.iter().filter_map(|it| prefix.strip_suffix(it));
        subdomains.any(|subdomain| subdomain.is_empty() || subdomain.ends_with('.'))
    }

    /// Whether its prefix is ours or a near miss, such as `messina.io`.
    pub(super) fn is_meant_for_us(self) -> bool {
        self.prefix().split(['.', '-', '_']).any(|word| word == "messina")
    }

    /// The API server accepts a prefix in any case.
    fn prefix(self) -> String {
        self.name.split_once('/').map_or(self.name, |(prefix, _)| prefix).to_ascii_lowercase()
    }

    pub(super) fn is_off(self) -> bool {
        self.value.is_empty()
            || self.value.eq_ignore_ascii_case("none")
            || flag(self.value) == Some(false)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Annotations<'a>(Option<&'a BTreeMap<String, String>>);

impl<'a> Annotations<'a> {
    pub(super) fn of(meta: &'a ObjectMeta) -> Self {
        Self(meta.annotations.as_ref())
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Annotation<'a>> {
        self.0.into_iter().flatten().map(|(name, value)| {
            let setting = name.split_once('/').map_or(&**name, |(_, setting)| setting);
            Annotation { name, setting, value: value.trim() }
        })
    }

    /// An empty value counts as none.
    pub(super) fn get(self, name: &str) -> Option<&'a str> {
        Some(self.0?.get(name)?.trim()).filter(|value| !value.is_empty())
    }

    pub(super) fn list(self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let items = self.get(name).unwrap_or_default().split([',', '\n']);
        items.map(str::trim).filter(|item| !item.is_empty())
    }

    /// `LISTENER=PORT` items, where PORT is a Service port's name or a pod port's number.
    pub(super) fn port_pairs(
        self,
        name: &'static str,
    ) -> impl Iterator<Item = Result<(u16, PortRef), RejectionKind>> {
        self.list(name).map(move |item| {
            let pair = item.split_once('=').and_then(|(listener, backend)| {
                let backend = match backend.trim() {
                    named if named.contains(char::is_alphabetic) => PortRef::named(named),
                    number => PortRef::Pod(port(number)?),
                };
                Some((port(listener.trim())?, backend))
            });
            pair.ok_or_else(|| invalid(name, item, "LISTENER=PORT, as in 19142=19242 or 20001=cql"))
        })
    }

    pub(super) fn delivery(self) -> Result<Delivery, RejectionKind> {
        if self.list(LISTENER_PORTS).count() > MAX_LISTENER_PORTS {
            return Err(RejectionKind::TooManyItems {
                annotation: LISTENER_PORTS,
                max: MAX_LISTENER_PORTS,
            });
        }
        // Where HAProxy's annotation asks for version 1, we send version 2. ScyllaDB reads no other.
        let asks_for_header = |(_, value): (_, &str)| value.to_lowercase().starts_with("proxy");
        Ok(Delivery {
            proxy_protocol: self.parse(PROXY_PROTOCOL, "true or false", flag)?,
            send_proxy_protocol: self.haproxy("send-proxy-protocol").map(asks_for_header),
            backend_port: self.parse(BACKEND_PORT, "a port number", port)?,
            listener_ports: self.port_pairs(LISTENER_PORTS).collect::<Result<_, _>>()?,
            is_invalid: false,
        })
    }

    /// Present if the Service is a cluster that finds its own nodes.
    pub(super) fn domain(self) -> Result<Option<Host>, RejectionKind> {
        let Some(text) = self.get(DOMAIN) else {
            return self.check_needs().map(|()| None);
        };
        let domain: Host = text.parse()?;
        if domain.is_wildcard() || domain.is_bare_host_id() || domain.as_str().len() > MAX_DOMAIN {
            return Err(invalid(DOMAIN, text, "an exact domain with room for a host id before it"));
        }
        Ok(Some(domain))
    }

    pub(super) fn cluster(self, source: Source) -> Result<ClusterRule, RejectionKind> {
        self.check_needs()?;
        let datacenter = |text: &str| (text.len() <= MAX_DATACENTER).then(|| text.to_owned());
        Ok(ClusterRule {
            source,
            secret: self.parse(SECRET, "the name of a Secret in this namespace", secret_name)?,
            metadata_port: self.parse(METADATA_PORT, "a port number", port)?,
            datacenter: self.parse(DATACENTER, "a datacenter's name", datacenter)?,
            is_invalid: false,
        })
    }

    fn check_needs(self) -> Result<(), RejectionKind> {
        for (annotation, needs) in [(SECRET, DOMAIN), (METADATA_PORT, SECRET), (DATACENTER, SECRET)]
        {
            if self.get(annotation).is_some() && self.get(needs).is_none() {
                return Err(RejectionKind::IncompleteAnnotations { annotation, needs });
            }
        }
        Ok(())
    }

    pub(super) fn allows_domain_template(self) -> Result<bool, RejectionKind> {
        Ok(self.parse(DOMAIN_TEMPLATE, "true or false", flag)?.unwrap_or(true))
    }

    fn parse<T>(
        self,
        name: &'static str,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, RejectionKind> {
        let value = |text| parse(text).ok_or_else(|| invalid(name, text, expected));
        self.get(name).map(value).transpose()
    }

    /// The name and value of one of HAProxy's settings, under whichever prefix it has.
    pub(super) fn haproxy(self, setting: &str) -> Option<(String, &'a str)> {
        HAPROXY_PREFIXES.iter().find_map(|prefix| {
            let name = format!("{prefix}/{setting}");
            self.get(&name).map(|value| (name, value))
        })
    }
}

fn port(text: &str) -> Option<u16> {
    text.parse().ok().map(NonZeroU16::get)
}

/// The name goes into the path of a request, so it must not be able to lead out of the namespace.
fn secret_name(text: &str) -> Option<Arc<str>> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    let is_label = |label: &str| !label.is_empty() && label.bytes().all(is_allowed);
    (text.len() <= 253 && text.split('.').all(is_label)).then(|| text.into())
}

pub(super) fn flag(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "true" | "t" | "1" | "on" | "enabled" => Some(true),
        "false" | "f" | "0" | "off" | "disabled" => Some(false),
        _ => None,
    }
}

/// A long value is cut short, since it is kept and logged.
fn invalid(annotation: &'static str, value: &str, expected: &'static str) -> RejectionKind {
    RejectionKind::InvalidAnnotation { annotation, value: format!("{value:.100}"), expected }
}
