//! Reads this process's counters, and tells what they have gained.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{Ordering::Acquire, fence};

use crate::telemetry::figures::{Counts, Figures, NewFigures, Subject, SubjectKind};

pub(super) type Gains = BTreeMap<Subject, Counts>;

#[derive(Default)]
pub(super) struct Collector(Vec<Source>);

struct Source {
    subject: Subject,
    figures: Arc<dyn Figures>,
    /// Only the proxy's own counters have this, since other code reads them too. The rest are emptied
    /// at each collection, which saves a copy for each tenant.
    collected: Option<Counts>,
}

impl Collector {
    /// Reports the gains since the last call. A new tenant is among them even if it has none, so
    /// that its series stay however soon it leaves.
    pub(super) fn collect(&mut self, new: &NewFigures, mut report: impl FnMut(&Subject, &Counts)) {
        for (subject, figures) in new.take() {
            if subject.kind == SubjectKind::Tenant {
                report(&subject, &Counts::default());
            }
            let collected = (subject.kind == SubjectKind::Proxy).then(Counts::default);
            self.0.push(Source { subject, figures, collected });
        }
        let sources = std::mem::take(&mut self.0).into_iter().filter_map(|mut source| {
            // This comes first. Once nothing else holds the figures, the reading below is final.
            let is_unused = Arc::strong_count(&source.figures) == 1;
            fence(Acquire);
            let gain = match &mut source.collected {
                Some(collected) => collected.advance_to(&*source.figures),
                None => Counts::take_from(&*source.figures),
            };
            if !gain.is_empty() {
                report(&source.subject, &gain);
            }
            let may_go = is_unused && source.subject.kind != SubjectKind::Proxy;
            if may_go { source.unless_freed() } else { Some(source) }
        });
        self.0 = sources.collect();
    }

    /// Those that a route or a connection still had at the last `collect`.
    pub(super) fn present(&self) -> BTreeSet<&Subject> {
        self.0.iter().map(|source| &source.subject).collect()
    }
}

impl Source {
    /// Lets go of the figures. A new table may have taken them up again just now.
    fn unless_freed(self) -> Option<Self> {
        let Self { subject, figures, collected } = self;
        let weak = Arc::downgrade(&figures);
        drop(figures);
        Some(Self { subject, figures: weak.upgrade()?, collected })
    }
}
