//! Conditions, merged into those that an object already has.

use std::time::SystemTime;

use serde_json::{Value, json};

use crate::discovery::kubernetes::gateway::model::Refusal;

/// Well within the API's limit.
const MAX_MESSAGE: usize = 2000;

pub(super) struct Condition {
    pub(super) kind: &'static str,
    pub(super) holds: bool,
    pub(super) reason: &'static str,
    pub(super) message: String,
}

impl Condition {
    /// One that holds has its own type as its reason.
    pub(super) fn of(kind: &'static str, outcome: Result<String, Refusal>) -> Self {
        match outcome {
            Ok(message) => Self { kind, holds: true, reason: kind, message },
            Err(Refusal { reason, message }) => Self { kind, holds: false, reason, message },
        }
    }
}

/// Conditions of other types stay as they are, and in their places.
pub(super) fn merge(
    existing: &Value,
    ours: impl IntoIterator<Item = Condition>,
    generation: i64,
) -> Value {
    let mut all = items(existing).to_vec();
    for Condition { kind, holds, reason, message } in ours {
        let mut new = json!({
            "type": kind,
            "status": if holds { "True" } else { "False" },
            "reason": reason,
            "message": format!("{message:.MAX_MESSAGE$}"),
            "observedGeneration": generation,
            "lastTransitionTime": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        });
        let Some(old) = all.iter_mut().find(|old| old["type"] == kind) else {
            all.push(new);
            continue;
        };
        if old["status"] == new["status"] {
            new["lastTransitionTime"] = old["lastTransitionTime"].take();
        }
        *old = new;
    }
    all.into()
}

/// Empty for a list that is left out.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
