//! Sends writes, and repeats none while its outcome is on its way back through the watches.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hyper::Method;
use serde_json::Value;

use crate::kube_client::api::Api;

/// A write that failed, or whose object still seems to need it, is made again after this long.
const RETRY: Duration = Duration::from_secs(10);

/// With a round in each second, this keeps to 50 writes a second.
const MAX_IN_A_ROUND: usize = 50;

pub(super) struct Write {
    pub(super) verb: Verb,
    pub(super) path: String,
    pub(super) body: Value,
    /// It differs once the object has changed, or what we want of it.
    pub(super) basis: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Verb {
    Apply,
    Patch,
    Delete,
}

pub(super) struct Writes {
    api: Api,
    /// By path.
    recent: HashMap<String, Recent>,
}

struct Recent {
    basis: String,
    until: Instant,
    outcome: Result<(), String>,
}

impl Writes {
    pub(super) fn new(api: Api) -> Self {
        Self { api, recent: HashMap::new() }
    }

    /// The rest wait for a later round. Failures are logged.
    pub(super) async fn make_some(&mut self, mut writes: Vec<Write>) {
        let now = Instant::now();
        self.recent.retain(|_, recent| now < recent.until);
        writes.retain(|write| self.outcome_of(write).is_none());
        // Shuffled, so that objects that can't be written don't fill every round.
        fastrand::shuffle(&mut writes);
        for write in writes.into_iter().take(MAX_IN_A_ROUND) {
            let _ = self.make(write).await;
        }
    }

    pub(super) async fn make(&mut self, write: Write) -> Result<(), String> {
        if let Some(outcome) = self.outcome_of(&write) {
            return outcome.clone();
        }
        let Write { verb, path, body, basis } = write;
        let written = match verb {
            Verb::Apply => self.api.apply(&path, &body).await,
            Verb::Patch => self.api.write(Method::PATCH, &path, &body).await,
            Verb::Delete => self.api.write(Method::DELETE, &path, &body).await,
        };
        match &written {
            Ok(()) if verb == Verb::Apply => tracing::info!(path, "wrote a Gateway's Service"),
            Ok(()) if verb == Verb::Delete => tracing::info!(path, "deleted a Gateway's Service"),
            _ => {}
        }
        let outcome = match written {
            // It has changed or gone meanwhile, and a later round will see that.
            Err(error) if verb != Verb::Apply && matches!(error.code(), Some(404 | 409)) => Ok(()),
            written => written.map_err(|error| error.to_string()),
        };
        if let Err(error) = &outcome {
            tracing::warn!(path, "can't write: {error}");
        }
        self.recent.insert(
            path,
            Recent { basis, until: Instant::now() + RETRY, outcome: outcome.clone() },
        );
        outcome
    }

    fn outcome_of(&self, write: &Write) -> Option<&Result<(), String>> {
        let recent = self.recent.get(&write.path)?;
        (recent.basis == write.basis && Instant::now() < recent.until).then_some(&recent.outcome)
    }
}
