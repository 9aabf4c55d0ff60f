//! Moves what this process has counted into the ledger, and keeps the same for the usage log.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Result;

use super::collector::{Collector, Gains};
use super::ledger::{Ledger, Totals};
use super::shared_file::{Header, SharedFile};
use crate::lifecycle::{Lifecycle, State};
use crate::telemetry::figures::{NewFigures, SubjectKind};
use crate::telemetry::logging::Throttle;

pub(super) struct Books {
    new_figures: Arc<NewFigures>,
    lifecycle: Arc<Lifecycle>,
    collector: Collector,
    /// Present with `--handover`.
    file: Option<Arc<SharedFile>>,
    ledger: Ledger,
    /// The contents of the file that `ledger` is a copy of. `None` if it must be read again.
    copied: Option<Header>,
    /// The file's totals are void, and we have yet to overwrite them.
    is_restarting: bool,
    unsaved: Gains,
    /// Present with `--usage-interval`.
    unlogged: Option<Gains>,
    warnings: Throttle,
}

impl Books {
    pub(super) fn new(
        new_figures: Arc<NewFigures>,
        lifecycle: Arc<Lifecycle>,
        file: Option<Arc<SharedFile>>,
        is_logged: bool,
    ) -> Self {
        Self {
            new_figures,
            lifecycle,
            collector: Collector::default(),
            file,
            ledger: Ledger::default(),
            copied: None,
            is_restarting: false,
            unsaved: Gains::new(),
            unlogged: is_logged.then(Gains::new),
            warnings: Throttle::default(),
        }
    }

    pub(super) fn totals(&mut self) -> Totals {
        self.save();
        self.ledger.totals(&self.unsaved, &self.collector.present())
    }

    /// The tenants' gains since the last call.
    pub(super) fn take_unlogged(&mut self) -> Gains {
        self.collect();
        self.unlogged.as_mut().map(std::mem::take).unwrap_or_default()
    }

    pub(super) fn join(&mut self, file: Arc<SharedFile>) {
        self.file = Some(file);
        self.copied = None;
        self.is_restarting = false;
        self.save();
    }

    pub(super) fn restart(&mut self) {
        self.collect();
        self.unsaved.clear();
        self.ledger = Ledger::default();
        self.is_restarting = true;
        self.save();
    }

    /// What can't be saved now is kept for the next time.
    pub(super) fn save(&mut self) {
        self.collect();
        let Some(file) = self.file.clone() else {
            self.update_ledger();
            return;
        };
        if let Err(error) = self.save_to(&file)
            && self.warnings.admit(Instant::now()).is_some()
        {
            tracing::warn!("can't save the counters for a hand-over: {error:#}");
        }
    }

    fn collect(&mut self) {
        self.collector.collect(&self.new_figures, |subject, gain| {
            if let Some(unlogged) = &mut self.unlogged
                && subject.kind == SubjectKind::Tenant
            {
                unlogged.entry(subject.clone()).or_default().add(gain);
            }
            match self.file {
                Some(_) => self.unsaved.entry(subject.clone()).or_default().add(gain),
                // No write can fail, so the gain need not be kept apart.
                None => self.ledger.add(subject, gain),
            }
        });
    }

    fn save_to(&mut self, file: &SharedFile) -> Result<()> {
        // Without the lock we still read, so that a scrape shows all that others have saved.
        let lock = file.lock();
        self.read_from(file)?;
        let lock = lock?;
        if !self.update_ledger() && !self.is_restarting {
            return Ok(());
        }
        let mut contents = Vec::new();
        ciborium::into_writer(&self.ledger, &mut contents)?;
        match lock.write(&contents) {
            Ok(header) => {
                self.copied = Some(header);
                self.is_restarting = false;
                self.unsaved.clear();
                Ok(())
            }
            Err(error) => {
                // Our copy has gains that the file lacks, and `unsaved` has them too.
                self.ledger = Ledger::default();
                self.copied = None;
                self.read_from(file)?;
                Err(error.into())
            }
        }
    }

    fn read_from(&mut self, file: &SharedFile) -> Result<()> {
        let header = file.header()?;
        if self.is_restarting || self.copied == Some(header) {
            return Ok(());
        }
        self.ledger = match &file.read(header)?[..] {
            [] => Ledger::default(),
            contents => ciborium::from_reader(contents)?,
        };
        self.copied = Some(header);
        Ok(())
    }

    /// Returns whether the ledger has changed.
    fn update_ledger(&mut self) -> bool {
        self.unsaved.iter().for_each(|(subject, gain)| self.ledger.add(subject, gain));
        // Only the routes of the process that serves say who has left.
        let is_serving = self.lifecycle.state() == State::Serving;
        let has_expired =
            is_serving && self.ledger.expire(&self.collector.present(), SystemTime::now());
        has_expired || !self.unsaved.is_empty()
    }
}
