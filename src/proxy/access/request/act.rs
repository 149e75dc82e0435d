//! A request as locks see it.

use super::{ApiRequest, Class};
use crate::cluster::locks::Act;
use crate::model::{LockLevel, Verb};

impl ApiRequest {
    /// `None` if no lock stops it, so that a locked caller can still ask what it may do.
    pub fn act(&self) -> Option<Act<'_>> {
        let level = match self.verb {
            _ if matches!(self.class, Class::SelfReview(_) | Class::WhoAmI) => return None,
            Verb::Delete | Verb::DeleteCollection | Verb::UnsafeDelete | Verb::Every => {
                LockLevel::Deletions
            }
            _ if self.is_eviction() => LockLevel::Deletions,
            Verb::Use | Verb::Impersonate => LockLevel::All,
            _ if self.is_write() => LockLevel::Writes,
            _ => LockLevel::All,
        };
        let is_election_verb =
            matches!(self.verb, Verb::Get | Verb::Create | Verb::Update | Verb::Patch);
        Some(Act { level, resource: &self.resource, is_election_verb })
    }
}
