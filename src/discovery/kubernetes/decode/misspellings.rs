//! Finds a class or an annotation that was meant for us, and that does nothing as it is written.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::access;
use super::annotations::{Annotation, Annotations, HOSTS, OURS, PORT, PORT_ROUTES};
use crate::routing::{Host, ObjectKind, RejectionKind, spelling};

pub(super) const LEGACY_CLASS: &str = "kubernetes.io/ingress.class";

const PREFIX: &str = "messina";

/// A shorter start of a name could be the start of anything.
const MIN_START: usize = 4;

/// For an Ingress that does not have our class. `class` is the one that it has.
pub(super) fn of_class(
    class: Option<&str>,
    ours: &str,
    annotations: Annotations<'_>,
) -> Option<RejectionKind> {
    let ours_owned = || ours.to_owned();
    if let Some(class) = class {
        let is_slip = spelling::slips(class, ours).is_some() && !is_sibling(class, ours);
        return is_slip
            .then(|| RejectionKind::MisspeltClass { class: class.into(), ours: ours_owned() });
    }
    let is_for_class = |it: &Annotation<'_>| spelling::slips(it.name, LEGACY_CLASS).is_some();
    if let Some(annotation) = annotations.iter().find(|it| it.value == ours && is_for_class(it)) {
        return Some(misspelt(annotation.name, LEGACY_CLASS));
    }
    let has_one_of_ours = annotations.iter().any(|annotation| OURS.contains(&annotation.name));
    has_one_of_ours.then(|| RejectionKind::NoClass { ours: ours_owned() })
}

/// Two installations in one cluster are often told apart by a number or by a last part, as in
/// `messina2`, or `cql-a` and `cql-b`.
fn is_sibling(class: &str, ours: &str) -> bool {
    fn stem(name: &str) -> &str {
        match name.rsplit_once('-') {
            Some((stem, last)) if last.len() <= 2 => stem,
            _ => name.trim_end_matches(|it: char| it.is_ascii_digit()),
        }
    }
    stem(class) == stem(ours)
}

pub(super) fn of_annotations(
    meta: &ObjectMeta,
    kind: ObjectKind,
) -> impl Iterator<Item = RejectionKind> {
    let of_annotation = move |annotation: Annotation<'_>| {
        let name = annotation.name;
        if kind != ObjectKind::Service && [HOSTS, PORT, PORT_ROUTES].contains(&name) {
            let on = if kind == ObjectKind::Ingress { "an Ingress" } else { "this kind of object" };
            return Some(RejectionKind::OnlyForService { annotation: name.into(), on });
        }
        // One that may restrict access is either enforced as it is, or refused in its own words.
        let meant = meant_by(annotation).filter(|_| !access::restricts(annotation, kind))?;
        Some(misspelt(name, meant))
    };
    let labels = OURS.into_iter().filter(|name| super::label(meta, name).is_some());
    let labels = labels.map(|name| RejectionKind::LabelForAnnotation { name });
    Annotations::of(meta).iter().filter_map(of_annotation).chain(labels)
}

/// The names that a Service would have asked for, had its annotations been spelt right.
pub(super) fn intended_hosts(annotations: Annotations<'_>) -> impl Iterator<Item = Host> {
    let misspelt = annotations.iter().filter(|annotation| meant_by(*annotation).is_some());
    misspelt.flat_map(move |it| annotations.list(it.name)).filter_map(|item| item.parse().ok())
}

/// The annotation of ours that an unknown one is near to.
pub(super) fn meant_by(annotation: Annotation<'_>) -> Option<&'static str> {
    let (prefix, setting) = annotation.name.split_once('/').or_else(|| {
        // The slash itself may be what is mistyped.
        annotation.name.split_once(['.', '-', '_'])
    })?;
    let is_for_us = annotation.is_meant_for_us() || spelling::slips(prefix, PREFIX).is_some();
    if !is_for_us || OURS.contains(&annotation.name) {
        return None;
    }
    let setting = setting.to_ascii_lowercase();
    let known = OURS.map(|name| &name[PREFIX.len() + 1..]);
    let shares_start = |known: &&str| {
        setting.starts_with(known.trim_end_matches('s'))
            || (setting.len() >= MIN_START && known.starts_with(&setting))
    };
    let meant = spelling::nearest(&setting, known).or_else(|| {
        known.into_iter().filter(shares_start).min_by_key(|it| it.len().abs_diff(setting.len()))
    })?;
    OURS.into_iter().zip(known).find_map(|(name, setting)| (setting == meant).then_some(name))
}

fn misspelt(annotation: &str, meant: &'static str) -> RejectionKind {
    RejectionKind::MisspeltAnnotation { annotation: annotation.into(), meant }
}
