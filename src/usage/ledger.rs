//! The totals of all the processes, and how long those of a departed subject stay. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::collector::Gains;
use crate::telemetry::figures::{Counts, Subject, SubjectKind};

/// Long enough for several scrapes, at any usual interval.
const RETENTION: Duration = Duration::from_secs(600);

/// For tenants, routes and backends each. Anyone who can make namespaces can make tenants.
const MAX_DEPARTED: usize = 1000;

/// Other releases read this, as CBOR. A new field needs a default, and none is renamed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Ledger {
    entries: BTreeMap<Subject, Entry>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Entry {
    counts: Counts,
    /// When its last route and connection were found to have gone.
    departed: Option<SystemTime>,
}

/// Each subject that is present, or that left a short while ago.
pub(crate) struct Totals(Box<[(Subject, Counts)]>);

impl Totals {
    pub(crate) fn of(&self, kind: SubjectKind) -> impl Iterator<Item = &(Subject, Counts)> {
        self.0.iter().filter(move |(subject, _)| subject.kind == kind)
    }

    pub(crate) fn of_proxy(&self) -> Counts {
        self.of(SubjectKind::Proxy).next().map(|(_, counts)| counts.clone()).unwrap_or_default()
    }
}

impl Ledger {
    pub(super) fn add(&mut self, subject: &Subject, gain: &Counts) {
        let entry = self.entries.entry(subject.clone()).or_default();
        entry.counts.add(gain);
        // A scraper needs the whole retention to see this gain.
        entry.departed = None;
    }

    /// Notes who has left or returned, and forgets those that left long ago. Returns whether
    /// anything has changed.
    pub(super) fn expire(&mut self, present: &BTreeSet<&Subject>, now: SystemTime) -> bool {
        let mut has_changed = false;
        let mut departures = BTreeMap::<_, Vec<_>>::new();
        for (subject, entry) in &mut self.entries {
            let departed = (!present.contains(subject)).then(|| entry.departed.unwrap_or(now));
            has_changed |= entry.departed != departed;
            entry.departed = departed;
            if let Some(time) = departed {
                departures.entry(subject.kind).or_default().push((time, subject.clone()));
            }
        }
        for mut alike in departures.into_values() {
            alike.sort_unstable();
            for (newer, (time, subject)) in alike.iter().rev().enumerate() {
                let is_old = now.duration_since(*time).is_ok_and(|age| age > RETENTION);
                if is_old || newer >= MAX_DEPARTED {
                    self.entries.remove(subject);
                    has_changed = true;
                }
            }
        }
        has_changed
    }

    pub(super) fn totals(&self, unsaved: &Gains, present: &BTreeSet<&Subject>) -> Totals {
        let total = |subject: &Subject| {
            let mut counts =
                self.entries.get(subject).map(|it| it.counts.clone()).unwrap_or_default();
            unsaved.get(subject).into_iter().for_each(|gain| counts.add(gain));
            (subject.clone(), counts)
        };
        let subjects = self.entries.keys().chain(unsaved.keys()).chain(present.iter().copied());
        Totals(subjects.collect::<BTreeSet<_>>().into_iter().map(total).collect())
    }
}

#[cfg(test)]
mod tests {
    use ciborium::cbor;

    use super::*;
    use crate::telemetry::stats::Stats;

    const START: SystemTime = SystemTime::UNIX_EPOCH;
    const SECOND: Duration = Duration::from_secs(1);

    fn tenant(name: impl ToString) -> Subject {
        Subject::new(SubjectKind::Tenant, &name.to_string().into(), "")
    }

    fn bytes(bytes: u64) -> Counts {
        let stats = Stats::default();
        stats.to_client.add(bytes);
        Counts::take_from(&stats)
    }

    fn bytes_of(ledger: &Ledger, subject: &Subject) -> Option<u64> {
        Some(ledger.entries.get(subject)?.counts.get("to_client"))
    }

    #[test]
    fn a_departed_tenant_stays_ten_minutes_from_its_last_departure() {
        let (mut ledger, shop, nobody) = (Ledger::default(), tenant("shop"), BTreeSet::new());
        ledger.add(&shop, &bytes(5));
        ledger.expire(&nobody, START);
        ledger.expire(&[&shop].into(), START + RETENTION);

        let left = START + 10 * RETENTION;
        ledger.expire(&nobody, left);
        ledger.expire(&nobody, left + RETENTION);
        assert_eq!(bytes_of(&ledger, &shop), Some(5));
        assert!(ledger.expire(&nobody, left + RETENTION + SECOND));
        assert_eq!(bytes_of(&ledger, &shop), None);
    }

    #[test]
    fn too_many_departures_push_out_the_oldest_of_their_own_kind() {
        let (mut ledger, staying) = (Ledger::default(), tenant("staying"));
        let route = Subject::new(SubjectKind::Route, &"shop".into(), "a.test");
        for subject in [staying.clone(), route.clone(), tenant("first")] {
            ledger.add(&subject, &bytes(1));
        }
        ledger.expire(&[&staying].into(), START);
        (0..MAX_DEPARTED).for_each(|number| ledger.add(&tenant(number), &bytes(1)));
        ledger.expire(&[&staying].into(), START + SECOND);

        assert_eq!(ledger.entries.len(), MAX_DEPARTED + 2);
        assert_eq!(bytes_of(&ledger, &tenant("first")), None);
        assert!(bytes_of(&ledger, &staying).and(bytes_of(&ledger, &route)).is_some());
    }

    #[test]
    fn the_released_form_is_read_and_a_later_release_keeps_its_figures() {
        let written = cbor!({
            "later" => 1,
            "entries" => {
                {"kind" => "tenant", "tenant" => "shop", "name" => ""} =>
                    {"counts" => {"to_client" => 7, "later" => 9}, "later" => 1},
                {"kind" => "later", "tenant" => "shop", "name" => ""} => {},
            },
        });
        let mut cbor = Vec::new();
        ciborium::into_writer(&written.unwrap(), &mut cbor).unwrap();
        let mut ledger: Ledger = ciborium::from_reader(&cbor[..]).unwrap();
        ledger.add(&tenant("shop"), &bytes(1));
        assert_eq!(bytes_of(&ledger, &tenant("shop")), Some(8));
        assert_eq!(ledger.entries[&tenant("shop")].counts.get("later"), 9);
    }
}
