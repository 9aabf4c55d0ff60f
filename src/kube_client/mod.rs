//! A client of the Kubernetes API server. Nothing else uses the kube crate.

pub(crate) mod api;
pub(crate) mod election;
mod http_proxy;
mod kubeconfig;
pub(crate) mod lease;
pub(crate) mod node;
pub(crate) mod owner;
pub(crate) mod pod;
pub(crate) mod replicas;
pub(crate) mod secret;
pub(crate) mod selector;
pub(crate) mod watch;
