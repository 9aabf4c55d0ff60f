//! What the process says about itself: logs and metrics.

pub(crate) mod exposition;
pub(crate) mod figures;
pub(crate) mod logging;
pub(crate) mod metrics;
pub(crate) mod refusal_log;
pub(crate) mod stats;
pub(crate) mod text;
pub(crate) mod zone;
