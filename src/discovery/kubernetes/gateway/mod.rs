//! The Gateway API: TLSRoutes and TCPRoutes, on Gateways that all share the one set of proxies.
//!
//! The controller gives each Gateway a Service, and each of its ports a target port. The proxies
//! read those Services and listen on the target ports, so the port tells whose client it is.

mod attachment;
mod backends;
mod dependents;
mod holds;
mod host_ports;
mod index;
mod missing_kinds;
pub(super) mod model;
mod translate;
pub(super) mod writer;

pub(super) use dependents::Dependents;
pub(super) use host_ports::warn_of_ephemeral_ports;
pub(super) use index::Gateways;
pub(super) use missing_kinds::MissingKinds;
pub(super) use translate::{GatewayRoutes, translate};

/// The labels of a Gateway's Service: the name of the installation, and the Gateway's UID.
pub(super) const INSTALLATION_LABEL: &str = "messina/installation";
pub(super) const UID_LABEL: &str = "messina/gateway-uid";

/// Its annotation with the Gateway's namespace and name.
pub(super) const GATEWAY_ANNOTATION: &str = "messina/gateway";
