//! The custom resources `Lock` and `DeletionBudget`. Their schemas are in the chart's `files/crds.yaml`.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::config::Timeout;
use crate::model::{ClusterId, Identity, Labels, LockLevel, Selector};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
pub enum BrakeKind {
    Lock,
    DeletionBudget,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct LockSpec {
    pub reason: String,
    #[serde(default)]
    pub level: LockLevel,
    #[serde(flatten)]
    pub callers: CallerScope,
    #[serde(flatten)]
    pub clusters: ClusterScope,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetSpec {
    #[serde(flatten)]
    pub callers: CallerScope,
    #[serde(flatten)]
    pub clusters: ClusterScope,
    pub max_clusters: usize,
    pub window: Timeout,
    pub action: BudgetAction,
    pub except_resources: Vec<String>,
    #[serde(default)]
    pub approvals: Vec<Approval>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, strum::Display)]
pub enum BudgetAction {
    Lock,
    Report,
}

/// Until its time, a user's deletions are not counted.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Approval {
    pub user: String,
    pub until: Timestamp,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CallerScope {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub users: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub groups: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except_users: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except_groups: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ClusterScope {
    #[serde(rename = "clusterSelector", skip_serializing_if = "Option::is_none")]
    pub selector: Option<Selector>,
    #[serde(rename = "clusters", skip_serializing_if = "BTreeSet::is_empty")]
    pub ids: BTreeSet<String>,
}

impl BrakeKind {
    pub const BOTH: [Self; 2] = [Self::Lock, Self::DeletionBudget];

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk("fleetgate.dev", "v1", self.into()))
    }

    /// An empty namespace stands for all.
    pub fn api(self, client: &kube::Client, namespace: &str) -> Api<DynamicObject> {
        match namespace {
            "" => Api::all_with(client.clone(), &self.resource()),
            namespace => Api::namespaced_with(client.clone(), namespace, &self.resource()),
        }
    }
}

pub fn spec_of<S: DeserializeOwned>(object: &DynamicObject) -> serde_json::Result<S> {
    S::deserialize(&object.data["spec"])
}

impl CallerScope {
    pub fn names_nobody(&self) -> bool {
        self.users.is_empty() && self.groups.is_empty()
    }

    pub fn covers(&self, caller: &Identity) -> bool {
        (self.names_nobody() || caller.is_among(&self.users, &self.groups))
            && !caller.is_among(&self.except_users, &self.except_groups)
    }
}

impl ClusterScope {
    pub fn covers(&self, id: &ClusterId, labels: &Labels) -> bool {
        self.ids.contains(id.as_str())
            || self.selector.as_ref().map_or(self.ids.is_empty(), |it| it.matches(labels))
    }
}
