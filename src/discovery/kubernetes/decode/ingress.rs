//! An Ingress of our class asks for a route for each of its hosts.

use k8s_openapi::api::networking::v1::{Ingress, IngressBackend, IngressRule, IngressSpec};

use super::annotations::Annotations;
use super::misspellings::{self, LEGACY_CLASS};
use super::{Decoded, MAX_RULES, access, passthrough};
use crate::config::Kubernetes;
use crate::discovery::kubernetes::model::{
    HTTP_PORT, PortRef, RestrictedHost, RouteRule, RuleKind,
};
use crate::discovery::ownership::Mark;
use crate::routing::{ObjectKind, RejectionKind, RouteKey, SourceList};

/// An Ingress of another class asks for nothing, but its status may still have our address.
pub(super) fn decode(ingress: Ingress, config: &Kubernetes) -> Decoded {
    let Ingress { metadata, spec, status } = ingress;
    let spec = spec.unwrap_or_default();
    let addresses = status.and_then(|status| status.load_balancer?.ingress).unwrap_or_default();
    let mut decoded = Decoded { addresses, ..Decoded::default() };

    let annotations = Annotations::of(&metadata);
    let class = spec.ingress_class_name.as_deref().filter(|class| !class.is_empty());
    let class = class.or(annotations.get(LEGACY_CLASS));
    decoded.has_our_class = class == Some(&config.ingress_class);
    if decoded.has_our_class {
        match passthrough::mark(annotations) {
            Ok(mark) => {
                decoded.mark = mark;
                decoded.may_be_for_http = mark == Mark::Unmarked && !config.serve_http_ingresses;
                decoded.http_sign = http_sign(annotations, &spec);
                decoded.read_settings(&metadata, ObjectKind::Ingress);
                add_rules(&mut decoded, &spec);
            }
            Err(kind) => {
                decoded.reject(kind);
                // It says that it is for HTTP, so what we can't enforce is not about a database.
                let lists = access::source_lists(annotations, ObjectKind::Ingress, &mut Vec::new());
                let readable = lists.iter().filter(|list| **list != SourceList::Unreadable);
                decoded.settings.source_lists = readable.cloned().collect();
            }
        }
        if !decoded.settings.source_lists.is_empty() {
            decoded.restricted_hosts = restricted_hosts(&spec);
        }
        decoded.note_misspellings(&metadata, ObjectKind::Ingress);
    } else if let Some(kind) = misspellings::of_class(class, &config.ingress_class, annotations) {
        decoded.reject(kind);
    }
    let rules = spec.rules.iter().flatten();
    decoded.note_unserved(rules.filter_map(|rule| rule.host.as_deref()?.parse().ok()));
    Decoded { meta: metadata, ..decoded }
}

fn http_sign(annotations: Annotations<'_>, spec: &IngressSpec) -> Option<String> {
    if let Some(name) = passthrough::http_annotation(annotations) {
        return Some(format!("it has {name}"));
    }
    let backends = spec.rules.iter().flatten().flat_map(backends).chain(&spec.default_backend);
    let mut names = backends.filter_map(|it| it.service.as_ref()?.port.as_ref()?.name.as_deref());
    names.any(|name| name == HTTP_PORT).then(|| format!("its port is named {HTTP_PORT}"))
}

fn add_rules(decoded: &mut Decoded, spec: &IngressSpec) {
    if spec.default_backend.is_some() {
        decoded.reject(RejectionKind::DefaultBackend);
    }
    for rule in spec.rules.iter().flatten() {
        let Some(host) = rule.host.as_deref().filter(|host| !host.is_empty()) else {
            decoded.reject(RejectionKind::RuleWithoutHost);
            continue;
        };
        let first = backends(rule).next();
        let route_rule = route_rule(host, first);
        if backends(rule).all(|other| Some(other) == first) {
            decoded.add_rule(route_rule);
            continue;
        }
        decoded.reject(RejectionKind::SeveralBackends { host: host.into() });
        // With no mark it is most likely a web site, which must not hold a database's name.
        if decoded.mark == Mark::Marked {
            decoded.add_rule(route_rule.map(|rule| RouteRule { is_withheld: true, ..rule }));
        }
    }
}

fn restricted_hosts(spec: &IngressSpec) -> Vec<RestrictedHost> {
    let restricted = |rule: &IngressRule| {
        let host = rule.host.as_deref()?.parse().ok()?;
        let service = backends(rule).find_map(|backend| backend.service.as_ref());
        Some(RestrictedHost { host, service: service.map(|service| service.name.as_str().into()) })
    };
    spec.rules.iter().flatten().filter_map(restricted).take(MAX_RULES).collect()
}

fn backends(rule: &IngressRule) -> impl Iterator<Item = &IngressBackend> {
    rule.http.iter().flat_map(|http| &http.paths).map(|path| &path.backend)
}

fn route_rule(host: &str, backend: Option<&IngressBackend>) -> Result<RouteRule, RejectionKind> {
    let Some(service) = backend.and_then(|backend| backend.service.as_ref()) else {
        return Err(RejectionKind::RuleWithoutService { host: host.into() });
    };
    let port = service.port.clone().unwrap_or_default();
    let port = match (port.name.filter(|name| !name.is_empty()), port.number.map(u16::try_from)) {
        (Some(name), _) => PortRef::Name(name.into()),
        (None, Some(Ok(number))) => PortRef::Number(number),
        _ => return Err(RejectionKind::RuleWithoutPort { host: host.into() }),
    };
    let key = RouteKey::Name(host.parse()?, None);
    Ok(RouteRule::new(key, &service.name, port, RuleKind::Plain))
}
