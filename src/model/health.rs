//! What a replica says about its own view of the fleet.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ClusterId, SourceKind};

/// One source, in one namespace or in all.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct SourceStatus {
    pub source: SourceKind,
    /// Empty for every namespace.
    pub namespace: String,
    /// Whether its objects have been read, and changes to them are being seen.
    pub up: bool,
    pub since: Timestamp,
    /// Why the source is not up.
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ManagementStatus {
    /// Whether the management cluster answers.
    pub up: bool,
    pub since: Timestamp,
    /// Why the management cluster is not up.
    pub message: String,
}

impl SourceStatus {
    /// Whether it covers any of this source and namespace. `None` stands for any.
    pub fn overlaps(&self, source: Option<SourceKind>, namespace: Option<&str>) -> bool {
        source.is_none_or(|source| source == self.source)
            && namespace
                .is_none_or(|namespace| self.namespace.is_empty() || self.namespace == namespace)
    }

    pub fn holds(&self, id: &ClusterId) -> bool {
        self.overlaps(Some(id.source()), Some(id.namespace()))
    }

    /// The cause as a tenant may see it. The error of a list across namespaces can name any
    /// tenant's object, so that one is left out.
    pub fn cause_for_tenants(&self) -> &str {
        match self.namespace.as_str() {
            "" => "fleetgate's admin page has the cause",
            _ => &self.message,
        }
    }

    /// Its name for a message, such as "the capi source in namespace team-a".
    pub fn name(&self) -> String {
        match self.namespace.as_str() {
            "" => format!("the {} source", self.source),
            namespace => format!("the {} source in namespace {namespace}", self.source),
        }
    }
}
