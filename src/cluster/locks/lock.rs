//! One lock, and the requests that it stops.

use std::sync::Arc;

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::stored::{LockSpec, spec_of};
use crate::model::{ClusterId, Failure, Identity, LockLevel, LockStatus, Refusal, names};
use crate::util::text::{excerpt, printable, split_at_first};

const LEASES: &str = "leases.coordination.k8s.io";

#[derive(Debug, PartialEq)]
pub struct Lock {
    pub status: Arc<LockStatus>,
    /// The name of the DeletionBudget that made it, if one did.
    pub budget: Option<String>,
    pub spec: LockSpec,
}

/// A request as locks see it.
#[derive(Clone, Copy)]
pub struct Act<'a> {
    /// The lowest level that stops it.
    pub level: LockLevel,
    /// As a Role names it. A question about every resource has `*`.
    pub resource: &'a str,
    /// Whether its verb is one with which a leader keeps its Lease.
    pub is_election_verb: bool,
}

impl Lock {
    pub fn read(object: &DynamicObject) -> serde_json::Result<Self> {
        Ok(Self::new(object, spec_of(object)?))
    }

    /// Stands in for an object that cannot be used, and stops all that the object might have.
    pub(super) fn in_place_of(object: &DynamicObject, level: LockLevel, cause: &str) -> Self {
        let reason = format!("it cannot be used, since {}", excerpt(cause, 200));
        Self::new(object, LockSpec { reason, level, ..LockSpec::default() })
    }

    pub(super) fn new(object: &DynamicObject, spec: LockSpec) -> Self {
        let status = Arc::new(LockStatus {
            name: format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any()),
            level: spec.level,
            reason: printable(spec.reason.trim()).into(),
            until: spec.until,
            for_everyone: spec.callers.names_nobody(),
        });
        Self { status, budget: object.labels().get(names::BUDGET).cloned(), spec }
    }

    pub(super) fn stops(&self, caller: &Identity, act: Act<'_>) -> bool {
        self.spec.level >= act.level
            && self.covers_resource(act)
            && self.spec.callers.covers(caller)
    }

    fn covers_resource(&self, act: Act<'_>) -> bool {
        let mut named = self.spec.resources.iter();
        // A leader that loses its Lease exits, and a freeze is not meant to crash anything.
        if act.is_election_verb && act.resource == LEASES {
            return named.any(|name| name == LEASES);
        }
        named.len() == 0 || act.resource == "*" || named.any(|name| includes(name, act.resource))
    }

    pub fn refusal(&self, id: &ClusterId) -> Refusal {
        let LockStatus { name, level, .. } = &*self.status;
        let what = format!("the lock {name} stops {} in cluster {id}", level.stops());
        Failure::Locked.because(self.status.explain(&what))
    }
}

/// Whether a name in a list of resources stands for `resource`. It includes its subresources, or a
/// lock on `pods` would leave evictions and `exec` open.
pub(super) fn includes(name: &str, resource: &str) -> bool {
    name == "*" || name == resource || name == without_subresource(resource)
}

pub(super) fn without_subresource(resource: &str) -> &str {
    split_at_first(resource, b'/').map_or(resource, |(whole, _)| whole)
}
