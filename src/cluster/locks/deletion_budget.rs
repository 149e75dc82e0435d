//! One deletion budget: which deletions it counts, and the lock that going over it makes.

use std::fmt;

use arc_swap::ArcSwap;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::DynamicObject;
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::json;

use super::counts::DeletionCounts;
use super::lock::{Lock, includes};
use super::stored::{BrakeKind, BudgetSpec, CallerScope, LockSpec, spec_of};
use crate::model::{Identity, LockLevel, names};
use crate::util::digest::{hex, sha256};

/// In `exceptResources`, this stands for the records in which Helm keeps a release's revisions.
const HELM_RECORDS: &str = "helm-records";
const HELM_RECORD_PREFIX: &str = "sh.helm.release.v1.";

pub struct DeletionBudget {
    pub namespace: String,
    pub name: String,
    pub reference: ObjectReference,
    pub spec: BudgetSpec,
    /// The object's status, as this replica last saw it.
    pub counts: ArcSwap<DeletionCounts>,
}

impl DeletionBudget {
    pub fn read(object: &DynamicObject) -> serde_json::Result<Self> {
        let counts = Option::<DeletionCounts>::deserialize(&object.data["status"])?;
        Ok(Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            reference: object.object_ref(&BrakeKind::DeletionBudget.resource()),
            spec: spec_of(object)?,
            counts: ArcSwap::from_pointee(counts.unwrap_or_default()),
        })
    }

    /// Whether the two differ in their counts at most.
    pub(super) fn has_terms_of(&self, other: &Self) -> bool {
        self.reference.uid == other.reference.uid && self.spec == other.spec
    }

    /// Whether it counts this caller's deletion of an object or, if `name` is empty, of a collection.
    pub fn covers(&self, caller: &Identity, resource: &str, name: &str, now: Timestamp) -> bool {
        let is_helm_record =
            matches!(resource, "secrets" | "configmaps") && name.starts_with(HELM_RECORD_PREFIX);
        let excepts = |except: &String| {
            includes(except, resource) || (is_helm_record && except == HELM_RECORDS)
        };
        self.spec.callers.covers(caller)
            && !self.spec.except_resources.iter().any(excepts)
            && !self.spec.approves(&caller.user, now)
    }

    /// The Lock for a user that has gone over. Replicas that read the same counts give it the same name.
    pub fn lock_for(&self, user: &str) -> (DynamicObject, Lock) {
        let since = self.counts.load().first_of(user).unwrap_or_default().to_string();
        let digest = sha256([user.as_bytes(), since.as_bytes()]);
        let name = format!("{}-{}", self.name, hex(&digest[..4]));
        let spec = LockSpec {
            reason: format!("a caller went over {self}"),
            level: LockLevel::Deletions,
            callers: CallerScope { users: vec![user.into()], ..CallerScope::default() },
            clusters: self.spec.clusters.clone(),
            ..LockSpec::default()
        };
        let mut lock =
            DynamicObject::new(&name, &BrakeKind::Lock.resource()).within(&self.namespace);
        lock.labels_mut().insert(names::BUDGET.into(), self.name.clone());
        let object = lock.data(json!({"spec": spec}));
        let lock = Lock::new(&object, spec);
        (object, lock)
    }
}

impl BudgetSpec {
    pub fn approves(&self, user: &str, now: Timestamp) -> bool {
        self.approvals.iter().any(|approval| approval.user == user && now < approval.until)
    }
}

impl fmt::Display for DeletionBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { namespace, name, spec, .. } = self;
        let (most, window) = (spec.max_clusters, String::from(spec.window));
        let plural = if most == 1 { "" } else { "s" };
        write!(f, "the deletion budget {namespace}/{name} of {most} cluster{plural} in {window}")
    }
}
