//! Counters by name, so that they can be added up across processes and releases.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::sync::Arc;

use internment::Intern;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::stats::Counter;

/// A set of counters. Other releases read their names, so a name never changes its meaning.
pub(crate) trait Figures: Send + Sync {
    fn visit(&self, visitor: &mut Visitor<'_>);
}

pub(crate) struct Visitor<'a>(&'a mut dyn FnMut(&dyn fmt::Display, &Counter));

impl Visitor<'_> {
    pub(crate) fn counter(&mut self, name: impl fmt::Display, counter: &Counter) {
        (self.0)(&name, counter);
    }
}

/// Values by name. A figure that is missing is zero.
///
/// Each tenant has several of these, and a scrape takes a copy of all. So it is a sorted list that
/// its clones share, and each name is stored only once.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "BTreeMap<Name, u64>", into = "BTreeMap<Name, u64>")]
pub(crate) struct Counts(Arc<[(Name, u64)]>);

/// It is never freed. Names come from the code and the flags, and no tenant can add one.
type Name = Intern<String>;

impl Counts {
    pub(crate) fn get(&self, name: &str) -> u64 {
        self.search(name).map_or(0, |index| self.0[index].1)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        if self.is_empty() {
            return self.clone_from(other);
        }
        for &(name, amount) in other.0.iter() {
            match self.search(&name) {
                Ok(index) => {
                    let (_, total) = &mut Arc::make_mut(&mut self.0)[index];
                    *total = total.wrapping_add(amount);
                }
                Err(index) => {
                    let (before, after) = self.0.split_at(index);
                    self.0 = [before, &[(name, amount)], after].concat().into();
                }
            }
        }
    }

    /// Catches up with `figures`, and returns how much each has grown.
    pub(crate) fn advance_to(&mut self, figures: &dyn Figures) -> Self {
        let growth =
            Self::read(figures, |name, counter| counter.get().saturating_sub(self.get(name)));
        self.add(&growth);
        growth
    }

    /// Sets the counters back to zero, and returns what they held.
    pub(crate) fn take_from(figures: &dyn Figures) -> Self {
        Self::read(figures, |_, counter| counter.take())
    }

    fn read(figures: &dyn Figures, amount: impl Fn(&str, &Counter) -> u64) -> Self {
        let mut amounts = Vec::new();
        let mut buffer = String::new();
        figures.visit(&mut Visitor(&mut |name, counter| {
            if counter.get() == 0 {
                return;
            }
            let name = spell(name, &mut buffer);
            let amount = amount(name, counter);
            if amount > 0 {
                amounts.push((Name::from_ref(name), amount));
            }
        }));
        amounts.sort_unstable();
        Self(amounts.into())
    }

    /// It leaves out the names that `figures` doesn't have.
    pub(crate) fn add_to(&self, figures: &dyn Figures) {
        if self.is_empty() {
            return;
        }
        let mut buffer = String::new();
        figures.visit(&mut Visitor(&mut |name, counter| {
            counter.add(self.get(spell(name, &mut buffer)));
        }));
    }

    fn search(&self, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by_key(&name, |(known, _)| known.as_str())
    }
}

/// Makes counters from `Counts`. It spells their names only once, so it is cheap to use many times.
pub(crate) struct FiguresReader<F> {
    /// In the order of a visit.
    names: Vec<Name>,
    figures: PhantomData<F>,
}

impl<F: Figures + Default> FiguresReader<F> {
    pub(crate) fn new() -> Self {
        let mut names = Vec::new();
        F::default().visit(&mut Visitor(&mut |name, _| names.push(Name::new(name.to_string()))));
        Self { names, figures: PhantomData }
    }

    pub(crate) fn read(&self, counts: &Counts) -> F {
        let figures = F::default();
        let mut names = self.names.iter();
        figures.visit(&mut Visitor(&mut |_, counter| {
            let name = names.next();
            if let Some((_, count)) = counts.0.iter().find(|(known, _)| Some(known) == name) {
                counter.add(*count);
            }
        }));
        figures
    }
}

impl From<BTreeMap<Name, u64>> for Counts {
    fn from(counts: BTreeMap<Name, u64>) -> Self {
        Self(counts.into_iter().collect())
    }
}

impl From<Counts> for BTreeMap<Name, u64> {
    fn from(counts: Counts) -> Self {
        counts.0.iter().copied().collect()
    }
}

fn spell<'a>(name: &dyn fmt::Display, buffer: &'a mut String) -> &'a str {
    buffer.clear();
    write!(buffer, "{name}").expect("a String takes any text");
    buffer
}

/// Whose figures they are.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Subject {
    pub(crate) kind: SubjectKind,
    pub(crate) tenant: Arc<str>,
    /// A route's name or a backend's address, and otherwise empty.
    pub(crate) name: Box<str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SubjectKind {
    Proxy,
    Tenant,
    Route,
    Backend,
    /// One that a later release has added.
    #[serde(other)]
    Unknown,
}

impl Subject {
    pub(crate) fn new(kind: SubjectKind, tenant: &Arc<str>, name: impl ToString) -> Self {
        Self { kind, tenant: Arc::clone(tenant), name: name.to_string().into() }
    }

    pub(crate) fn proxy() -> Self {
        Self::new(SubjectKind::Proxy, &"".into(), "")
    }
}

/// Figures that have been made, and that wait for the thread which adds them up.
#[derive(Default)]
pub(crate) struct NewFigures(Mutex<Vec<(Subject, Arc<dyn Figures>)>>);

impl NewFigures {
    pub(crate) fn push(&self, subject: Subject, figures: Arc<dyn Figures>) {
        self.0.lock().push((subject, figures));
    }

    pub(crate) fn take(&self) -> Vec<(Subject, Arc<dyn Figures>)> {
        std::mem::take(&mut self.0.lock())
    }
}
