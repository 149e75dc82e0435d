//! The cluster that a caller asks for, and the proof that it may have it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::caller::Caller;
use super::request::ApiRequest;
use crate::cluster::registry::ClusterView;
use crate::cluster::spec::ClusterSpec;
use crate::config::IdentityMode;
use crate::model::{ClusterId, Failure, Refusal};

/// A cluster as grants see it. It need not exist.
#[derive(Clone, Copy)]
pub struct GrantTarget<'a> {
    pub id: &'a ClusterId,
    /// `None` if the cluster is absent.
    pub spec: Option<&'a ClusterSpec>,
}

/// Proof that a caller may make a request of a cluster. Only this module's parent can make one.
pub struct Grant {
    pub(super) caller: Arc<Caller>,
    pub(super) request: ApiRequest,
    /// Each recheck replaces these, since another rule may have taken over.
    pub(super) conditions: Mutex<Conditions>,
}

/// What a decision took from the cluster's labels, which may change at any time.
#[derive(Default)]
pub(super) struct Conditions {
    /// The sets through which the caller holds a right.
    pub sets: Vec<Arc<str>>,
    /// The cluster sees the caller itself, and so makes its own second checks.
    pub is_impersonated: bool,
}

impl<'a> GrantTarget<'a> {
    pub fn new(id: &'a ClusterId, found: Option<&'a ClusterView>) -> Self {
        Self { id, spec: found.map(|cluster| &*cluster.seen_spec) }
    }

    pub fn of(spec: &'a ClusterSpec) -> Self {
        Self { id: &spec.id, spec: Some(spec) }
    }

    pub(super) fn sets(self) -> &'a [Arc<str>] {
        self.spec.map_or(&[], |spec| &spec.sets)
    }

    pub(super) fn impersonates(self, caller: &Caller) -> bool {
        let mode = self.spec.map(|spec| spec.modes.of(caller.identity()));
        mode == Some(IdentityMode::Impersonate)
    }
}

impl Conditions {
    /// Notes the set, if any, through which the caller holds a right.
    pub fn rest_on(&mut self, set: Option<&Arc<str>>) {
        if let Some(set) = set.filter(|set| !self.sets.contains(set)) {
            // A copy, since a clone would write to a count that all threads share.
            self.sets.push(Arc::from(&**set));
        }
    }
}

impl Grant {
    pub fn caller(&self) -> &Arc<Caller> {
        &self.caller
    }

    pub fn request(&self) -> &ApiRequest {
        &self.request
    }

    /// Fails if the cluster's labels have changed in a way that the grant depended on.
    pub fn check_conditions(&self, spec: &ClusterSpec) -> Result<(), Refusal> {
        let Conditions { sets, is_impersonated } = &*self.conditions.lock();
        let now = GrantTarget::of(spec);
        if sets.iter().all(|set| now.sets().contains(set))
            && (!is_impersonated || now.impersonates(&self.caller))
        {
            return Ok(());
        }
        Err(Failure::Forbidden.because(format!(
            "the labels of cluster {} have changed, and the grant that allowed this request no \
             longer covers it",
            spec.id
        )))
    }

    /// A grant without a review, for tests.
    #[cfg(test)]
    pub fn assumed(user: &str, request: ApiRequest) -> Self {
        let identity = crate::model::Identity { user: user.into(), ..Default::default() };
        let caller = Caller::new(identity, super::caller::Proof::token(user)).unwrap();
        Self { caller, request, conditions: Mutex::default() }
    }
}
