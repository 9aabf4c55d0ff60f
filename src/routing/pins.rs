//! The domains and ports that the administrator keeps for a namespace.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;

use foldhash::HashSet;

use super::name::domains;
use super::{Host, Rejection, RejectionKind, RouteSpec};

const PLACEHOLDER: &str = "{namespace}";

/// It covers the domain and every name below it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum DomainPin {
    One { domain: Host, namespace: String },
    Template(PinTemplate),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PortPin {
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) namespace: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Pins {
    /// The namespaces that may use each domain.
    domains: BTreeMap<Host, Vec<String>>,
    /// Longest first, so that `{namespace}-db.test` counts before `{namespace}.test`.
    templates: Vec<PinTemplate>,
    ports: Vec<PortPin>,
}

impl Pins {
    pub(crate) fn new(domains: Vec<DomainPin>, ports: Vec<PortPin>) -> Self {
        let mut pins = Self { ports, ..Self::default() };
        for pin in domains {
            match pin {
                DomainPin::One { domain, namespace } => {
                    pins.domains.entry(domain).or_default().push(namespace);
                }
                DomainPin::Template(template) => pins.templates.push(template),
            }
        }
        pins.templates.sort_by_key(|it| Reverse(it.before.len() + it.after.len()));
        pins
    }

    /// Refuses a claim on another namespace's domain or port.
    pub(crate) fn check(&self, spec: &RouteSpec) -> Result<(), RejectionKind> {
        let host = spec.key.host();
        if let Some(domain) = host.and_then(|it| self.pin_against(it.as_str(), &spec.tenant)) {
            return Err(RejectionKind::Pinned { key: spec.key.clone(), domain: domain.into() });
        }
        // No tenant chooses the port that a Gateway is allotted.
        match spec.key.port().filter(|_| spec.gateway.is_none()) {
            Some(port) if !self.allows_port(port, &spec.tenant) => {
                Err(RejectionKind::PinnedPort { port })
            }
            _ => Ok(()),
        }
    }

    /// The pinned domain that is nearest to a name, if it is pinned to other namespaces.
    pub(crate) fn pin_against<'a>(&self, name: &'a str, namespace: &str) -> Option<&'a str> {
        let nearest = domains(name).find_map(|it| Some((it, self.allows(it, namespace)?)));
        nearest.filter(|(_, is_allowed)| !is_allowed).map(|(domain, _)| domain)
    }

    /// Whether this very name is pinned.
    pub(crate) fn contains(&self, host: &Host) -> bool {
        self.domains.contains_key(host) || self.template_owner(host.as_str()).is_some()
    }

    /// Whether this very name is pinned, and not to this namespace.
    pub(crate) fn keeps_from(&self, name: &str, namespace: &str) -> bool {
        self.allows(name, namespace) == Some(false)
    }

    /// Whether a pin now keeps a route from the clients that asked it for this name.
    pub(crate) fn takes_from(&self, route: &RouteSpec, name: Option<&str>) -> bool {
        self.check(route).is_err()
            || name.is_some_and(|name| self.pin_against(name, &route.tenant).is_some())
    }

    /// Whether a wildcard may serve a name that it matches. Pins don't bind the administrator's
    /// own routes.
    pub(crate) fn lets_serve(&self, wildcard: &RouteSpec, name: &str) -> bool {
        wildcard.source.object().is_none() || self.pin_against(name, &wildcard.tenant).is_none()
    }

    /// One rejection for each wildcard among these routes that has lost a name to a pin. A name
    /// that has a route of its own would not have reached the wildcard anyway.
    pub(crate) fn overridden_wildcards(&self, routes: &[Arc<RouteSpec>]) -> Vec<Rejection> {
        if !routes.iter().any(|spec| spec.key.host().is_some_and(Host::is_wildcard)) {
            return Vec::new();
        }
        let on_every_port = routes.iter().filter(|spec| spec.key.port().is_none());
        let routed: HashSet<_> =
            on_every_port.filter_map(|spec| spec.key.host().map(Host::as_str)).collect();
        let mut by_parent = BTreeMap::<_, Vec<_>>::new();
        for domain in self.domains.keys() {
            by_parent.entry(domain.parent()).or_default().push(domain.as_str());
        }
        let reject = |spec: &Arc<RouteSpec>| {
            let suffix = spec.key.host()?.as_str().strip_prefix("*.")?;
            let written = by_parent.get(&Some(suffix)).into_iter().flatten();
            let domain = (written.map(|domain| domain.to_string()))
                .chain(self.templates.iter().filter_map(|it| it.directly_under(suffix)))
                .find(|domain| !self.lets_serve(spec, domain) && !routed.contains(&**domain))?;
            let kind = RejectionKind::WildcardOverPin { key: spec.key.clone(), domain };
            Some(Rejection::about(spec, kind))
        };
        routes.iter().filter_map(reject).collect()
    }

    /// `None` unless this very domain is pinned. A written pin is an exception to the templates.
    fn allows(&self, domain: &str, namespace: &str) -> Option<bool> {
        match self.domains.get(domain) {
            Some(owners) => Some(owners.iter().any(|owner| owner == namespace)),
            None => self.template_owner(domain).map(|owner| owner == namespace),
        }
    }

    fn template_owner<'a>(&self, domain: &'a str) -> Option<&'a str> {
        self.templates.iter().find_map(|template| template.namespace_of(domain))
    }

    /// Only the narrowest pins count, as only the nearest domain does.
    fn allows_port(&self, port: u16, namespace: &str) -> bool {
        let covering = || self.ports.iter().filter(|pin| pin.ports.contains(&port));
        let Some(narrowest) = covering().map(|pin| pin.ports.len()).min() else {
            return true;
        };
        covering().any(|pin| pin.ports.len() == narrowest && pin.namespace == namespace)
    }
}

/// A domain with `{namespace}` in it. It pins a domain for every namespace, even one that does not
/// exist yet.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct PinTemplate {
    before: String,
    after: String,
}

impl PinTemplate {
    fn namespace_of<'a>(&self, domain: &'a str) -> Option<&'a str> {
        let namespace = domain.strip_prefix(&self.before)?.strip_suffix(&self.after)?;
        (!namespace.is_empty() && !namespace.contains(['.', '*'])).then_some(namespace)
    }

    /// The only name that it could pin one label below `suffix`. If that label holds the
    /// placeholder there are many, and the template itself stands for them.
    fn directly_under(&self, suffix: &str) -> Option<String> {
        let text = self.to_string();
        let (label, _) = text.split_once('.')?;
        let name = format!("{label}.{suffix}");
        self.namespace_of(&name).is_some().then_some(name)
    }
}

impl FromStr for PinTemplate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let Some((before, after)) = name.split_once(PLACEHOLDER) else {
            return Err(format!(
                "{text:?} is neither DOMAIN=NAMESPACE nor a template such as {PLACEHOLDER}.example.com"
            ));
        };
        if before.contains(['{', '}']) || after.contains(['{', '}']) {
            return Err(format!("{text:?} may have {PLACEHOLDER} once, and no other placeholder"));
        }
        if before.starts_with('*') {
            return Err(format!("leave out the * in {text:?}: a pin covers all names below it"));
        }
        // Otherwise it would pin every top-level domain, and every bare host id.
        if !after.contains('.') {
            return Err(format!("{text:?} needs a domain after {PLACEHOLDER}"));
        }
        match format!("{before}a{after}").parse::<Host>() {
            Ok(_) => Ok(Self { before: before.into(), after: after.into() }),
            Err(error) => Err(format!("{text:?} makes no domains: {error}")),
        }
    }
}

impl fmt::Display for PinTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{PLACEHOLDER}{}", self.before, self.after)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::routing::{ObjectKind, ObjectRef, RouteKey, Source};

    fn pins(texts: &[&str]) -> Pins {
        let pin = |text: &&str| match text.split_once('=') {
            Some((domain, namespace)) => {
                DomainPin::One { domain: domain.parse().unwrap(), namespace: namespace.into() }
            }
            None => DomainPin::Template(text.parse().unwrap()),
        };
        Pins::new(texts.iter().map(pin).collect(), Vec::new())
    }

    fn claim(namespace: &str, key: RouteKey) -> RouteSpec {
        let object =
            ObjectRef { kind: ObjectKind::Ingress, namespace: namespace.into(), name: "db".into() };
        RouteSpec::new(key, namespace.into(), Source::Object(Arc::new(object)))
    }

    fn name(host: &str) -> RouteKey {
        RouteKey::Name(host.parse().unwrap(), None)
    }

    /// Those of three namespaces that may have the key.
    fn allowed(pins: &Pins, key: &RouteKey) -> String {
        let is_allowed = |namespace: &&str| pins.check(&claim(namespace, key.clone())).is_ok();
        ["a", "b", "a-db"].into_iter().filter(is_allowed).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn the_nearest_pin_counts_and_then_a_written_one_and_then_the_longest_template() {
        let pins = pins(&[
            "{namespace}.x.test",
            "{Namespace}-DB.x.test.",
            "db.{namespace}.y.test",
            "www.x.test=b",
            "lent.a.x.test=b",
            "y.test=a",
        ]);
        for (host, expected) in [
            ("a.x.test", "a"),
            ("one.cql.a.x.test", "a"),
            ("*.b.x.test", "b"),
            ("a-db.x.test", "a"),
            ("www.x.test", "b"),
            ("cql.lent.a.x.test", "b"),
            ("not-yet.x.test", ""),
            ("cql.db.b.y.test", "b"),
            ("b.y.test", "a"),
            ("x.test", "a b a-db"),
            ("*.x.test", "a b a-db"),
            ("a.xx.test", "a b a-db"),
        ] {
            assert_eq!(allowed(&pins, &name(host)), expected, "{host}");
        }
    }

    #[test]
    fn the_narrowest_pins_of_a_port_count() {
        let pin = |ports, namespace: &str| PortPin { ports, namespace: namespace.into() };
        let ports = vec![pin(1..=9, "a"), pin(5..=5, "b"), pin(6..=6, "a"), pin(6..=6, "b")];
        let pins = Pins::new(Vec::new(), ports);
        for (port, expected) in [(9, "a"), (5, "b"), (6, "a b"), (10, "a b a-db")] {
            assert_eq!(allowed(&pins, &RouteKey::Port(port)), expected, "{port}");
        }
        assert_eq!(allowed(&pins, &RouteKey::Name("x.test".parse().unwrap(), Some(5))), "b");
    }

    #[test]
    fn a_wildcard_is_listed_only_if_it_matches_a_name_of_another_namespace() {
        for (pin, wildcard, expected) in [
            ("db.x.test=b", "*.x.test", Some("db.x.test")),
            ("db.x.test=a", "*.x.test", None),
            ("cql.db.x.test=b", "*.x.test", None),
            ("{namespace}.x.test", "*.x.test", Some("{namespace}.x.test")),
            ("{namespace}.x.test", "*.a.x.test", None),
            ("{namespace}.x.test", "*.test", None),
            ("db.{namespace}.x.test", "*.b.x.test", Some("db.b.x.test")),
            ("db.{namespace}.x.test", "*.a.x.test", None),
        ] {
            let listed = pins(&[pin]).overridden_wildcards(&[claim("a", name(wildcard)).into()]);
            let kind = |domain: &str| RejectionKind::WildcardOverPin {
                key: name(wildcard),
                domain: domain.into(),
            };
            let listed = listed.first().map(|rejection| rejection.kind.clone());
            assert_eq!(listed, expected.map(kind), "{pin} and {wildcard}");
        }
    }
}
