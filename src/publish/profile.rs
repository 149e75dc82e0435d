//! The status of a ClusterProfile, which other providers and controllers may share.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::model::{State, Status};

const HEALTHY: &str = "ControlPlaneHealthy";

/// `old` with the proxy's access provider, and the cluster's version and health.
pub fn status(old: &Value, provider: &Value, cluster: &Status, now: Timestamp) -> Value {
    let mut new = if old.is_object() { old.clone() } else { json!({}) };
    put(&mut new["accessProviders"], "name", provider.clone());
    if let Some(version) = &cluster.version {
        new["version"] = json!({"kubernetes": version.trim_start_matches('v')});
    }
    let former =
        old["conditions"].as_array().into_iter().flatten().find(|it| it["type"] == HEALTHY);
    let (verdict, reason) = match cluster.state {
        // A replica that has just started knows nothing yet, which is no news of the cluster.
        State::Pending if former.is_some() => return new,
        State::Pending => ("Unknown", "Pending"),
        State::Healthy => ("True", "Healthy"),
        State::Unhealthy => ("False", "Unhealthy"),
        State::Invalid => ("False", "Invalid"),
    };
    let since =
        former.filter(|it| it["status"] == verdict).map(|it| it["lastTransitionTime"].clone());
    let condition = json!({
        "type": HEALTHY,
        "status": verdict,
        "reason": reason,
        // The cause is left out, since a reader of the profile may have no grant for the cluster.
        "message": "",
        "lastTransitionTime": since.unwrap_or_else(|| format!("{now:.0}").into()),
    });
    put(&mut new["conditions"], "type", condition);
    new
}

/// Adds `item` to a list, in place of any with the same `key`.
fn put(list: &mut Value, key: &str, item: Value) {
    let mut items = list.as_array().cloned().unwrap_or_default();
    match items.iter_mut().find(|it| it[key] == item[key]) {
        Some(same) => *same = item,
        None => items.push(item),
    }
    *list = items.into();
}
