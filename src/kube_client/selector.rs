//! Label selectors, for objects that we have already read.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::SelectorExt;

pub(crate) type Labels = BTreeMap<String, String>;

#[derive(Debug, PartialEq)]
pub(crate) struct Selector(kube::core::Selector);

impl Selector {
    pub(crate) fn new(written: LabelSelector) -> Result<Self, String> {
        written.try_into().map(Self).map_err(|kube::core::ParseExpressionError(why)| why)
    }

    pub(crate) fn matches(&self, labels: &Labels) -> bool {
        self.0.matches(labels)
    }
}
