//! What one watch has told its caller, and the events that bring that up to date.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use crate::model::{ClusterId, Status};
use crate::net::budget::{Account, Charge, Need, OverBudget};
use crate::proxy::fleet::membership::ENTRY_COST;

const API_VERSION: &str = "fleetgate.dev/v1";
const KIND: &str = "ClusterStatus";

pub struct Reported {
    /// Each cluster's last object. A DELETED event repeats it, and so says nothing new to a caller
    /// that has lost its grant.
    objects: HashMap<ClusterId, Box<str>>,
    charge: Charge,
}

/// A status with the two fields that Kubernetes' decoders need.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusObject<'a> {
    api_version: &'static str,
    kind: &'static str,
    #[serde(flatten)]
    status: &'a Status,
}

impl Reported {
    pub fn new(account: &Arc<Account>) -> Self {
        Self { objects: HashMap::new(), charge: account.empty_charge() }
    }

    /// The event for a cluster's present status, unless the caller has had that already.
    pub fn update(
        &mut self,
        id: &ClusterId,
        status: &Status,
    ) -> Result<Option<String>, OverBudget> {
        let object =
            json!(StatusObject { api_version: API_VERSION, kind: KIND, status }).to_string();
        let (kind, freed) = match self.objects.get(id) {
            Some(last) if **last == object => return Ok(None),
            Some(last) => ("MODIFIED", cost(last)),
            None => ("ADDED", 0),
        };
        self.charge.resize(self.charge.bytes() - freed + cost(&object), Need::NewWork)?;
        let event = line(kind, &object);
        self.objects.insert(id.clone(), object.into());
        Ok(Some(event))
    }

    /// The event for a cluster that is out of the caller's view, unless it was never in it.
    pub fn remove(&mut self, id: &ClusterId) -> Option<String> {
        let last = self.objects.remove(id)?;
        self.charge.shrink_to(self.charge.bytes() - cost(&last));
        Some(line("DELETED", &last))
    }
}

/// The bookmark with which Kubernetes marks the end of the initial events.
pub fn initial_events_end() -> String {
    let metadata = json!({"annotations": {"k8s.io/initial-events-end": "true"}});
    let object = json!({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata});
    line("BOOKMARK", &object.to_string())
}

fn line(kind: &str, object: &str) -> String {
    format!("{{\"type\":\"{kind}\",\"object\":{object}}}\n")
}

fn cost(object: &str) -> usize {
    ENTRY_COST + object.len()
}
