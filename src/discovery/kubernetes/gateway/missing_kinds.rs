//! Says once that the Gateway API's CRDs are missing, however many watches find that out.

use std::collections::BTreeSet;

use crate::kube_client::watch::Health;
use crate::routing::ObjectKind;

#[derive(Default)]
pub(crate) struct MissingKinds {
    kinds: BTreeSet<ObjectKind>,
    has_warned: bool,
}

impl MissingKinds {
    pub(crate) fn record(&mut self, kind: ObjectKind, health: Health) {
        match health {
            Health::Absent { .. } => _ = self.kinds.insert(kind),
            Health::Allowed { .. } => _ = self.kinds.remove(&kind),
            _ => {}
        }
    }

    pub(crate) fn log(&mut self) {
        let is_missing = !self.kinds.is_empty();
        if std::mem::replace(&mut self.has_warned, is_missing) == is_missing {
            return;
        }
        if is_missing {
            let kinds = self.kinds.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", ");
            tracing::warn!(
                kinds,
                "the Gateway API's CRDs are missing at v1; serving all else until they come"
            );
        } else {
            tracing::info!("the Gateway API's CRDs have come");
        }
    }
}
