//! The messages from the sources to the registry.

use super::ClusterSpec;
use crate::model::{ClusterId, SourceStatus};

/// What the sources tell the registry.
pub enum Update {
    Upsert(Box<ClusterSpec>),
    Remove(ClusterId),
    /// The state of every source that reads Secrets.
    Scopes(Vec<ScopeState>),
    /// Every cluster that existed at the start has been reported, except those of scopes that are
    /// down.
    Synced,
}

/// One source, in one namespace or in all.
#[derive(Clone)]
pub struct ScopeState {
    pub status: SourceStatus,
    /// Whether all of its clusters have been reported at some time.
    pub has_synced: bool,
    /// Whether it is down for a fault, and not merely still being read.
    pub has_failed: bool,
}
