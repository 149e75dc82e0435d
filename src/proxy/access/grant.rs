//! The cluster that a caller asks for, and the proof that it may have it.

use std::sync::Arc;

use parking_lot::Mutex;

use super::caller::Caller;
use super::request::ApiRequest;
use crate::cluster::registry::Cluster;
use crate::cluster::spec::ClusterSpec;
use crate::config::IdentityMode;
use crate::model::{ClusterId, Failure, Refusal};

/// A cluster as grants see it. It need not exist.
pub struct GrantTarget {
    pub id: ClusterId,
    /// `None` if the cluster is absent.
    pub spec: Option<Arc<ClusterSpec>>,
}

/// Proof that a caller may make a request of a cluster. Only this module's parent can make one.
pub struct Grant {
    pub(super) caller: Arc<Caller>,
    pub(super) cluster: ClusterId,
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

impl GrantTarget {
    pub fn of(cluster: &Cluster) -> Self {
        Self { id: cluster.id.clone(), spec: Some(cluster.spec()) }
    }

    pub(super) fn sets(&self) -> &[Arc<str>] {
        self.spec.as_ref().map_or(&[], |spec| &spec.sets)
    }

    pub(super) fn impersonates(&self, caller: &Caller) -> bool {
        let mode = self.spec.as_ref().map(|spec| spec.modes.of(caller.identity()));
        mode == Some(IdentityMode::Impersonate)
    }
}

impl Grant {
    pub fn caller(&self) -> &Arc<Caller> {
        &self.caller
    }

    pub fn cluster(&self) -> &ClusterId {
        &self.cluster
    }

    pub fn request(&self) -> &ApiRequest {
        &self.request
    }

    /// Fails if the cluster's labels have changed in a way that the grant depended on.
    pub fn check_conditions(&self, cluster: &Cluster) -> Result<(), Refusal> {
        let Conditions { sets, is_impersonated } = &*self.conditions.lock();
        if sets.is_empty() && !is_impersonated {
            return Ok(());
        }
        let now = GrantTarget::of(cluster);
        if sets.iter().all(|set| now.sets().contains(set))
            && (!is_impersonated || now.impersonates(&self.caller))
        {
            return Ok(());
        }
        Err(Failure::Forbidden.because(format!(
            "the labels of cluster {} have changed, and the grant that allowed this request no \
             longer covers it",
            self.cluster
        )))
    }

    /// A grant without a review, for tests.
    #[cfg(test)]
    pub fn assumed(user: &str, cluster: ClusterId, request: ApiRequest) -> Self {
        let identity = crate::model::Identity { user: user.into(), ..Default::default() };
        let caller = Caller::new(identity, super::caller::Proof::Token(user.into())).unwrap();
        Self { caller, cluster, request, conditions: Mutex::default() }
    }
}
