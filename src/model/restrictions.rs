//! What a cluster's own object tells its manager not to do.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The largest and the deepest restrictions that a status carries.
const MAX_SIZE: usize = 64 << 10;
const MAX_DEPTH: usize = 16;

/// The settings that a pointer at the cluster must repeat. Every caller with `use` sees them, so
/// nothing that may be secret belongs here, such as a SveltosCluster's `data`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Restrictions {
    /// From a Cluster or a SveltosCluster, as are the next seven.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sharding_key: Option<String>,
    /// The ConfigMaps that patch Sveltos's two agents, each as `namespace/name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_override: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drift_detection_override: Option<String>,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub active_window: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub readiness_checks: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub liveness_checks: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub consecutive_failure_threshold: Option<i64>,
    /// From an Argo CD Secret, as are the rest, each of which is the text of its key.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub skip_reconcile: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespaces: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_resources: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard: Option<String>,
}

impl Restrictions {
    /// Returns `None` if they are too large for a status, which then says that they are not known.
    pub fn within_limits(self) -> Option<Self> {
        let json = serde_json::to_value(&self).ok()?;
        (depth(&json) <= MAX_DEPTH && json.to_string().len() <= MAX_SIZE).then_some(self)
    }
}

fn depth(value: &Value) -> usize {
    let deepest_part = match value {
        Value::Array(items) => items.iter().map(depth).max(),
        Value::Object(fields) => fields.values().map(depth).max(),
        _ => None,
    };
    deepest_part.map_or(0, |depth| depth + 1)
}
