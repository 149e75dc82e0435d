//! Sveltos does not deploy again what it has deployed to a SveltosCluster, whichever cluster that
//! now leads to. So a rebuilt cluster gets its add-ons only if its SveltosCluster is made anew.
//!
//! Deleting one outright uninstalls nothing. Meanwhile the pointer's Secret keeps a copy of it, so
//! that what an operator added comes back, even if the publisher restarts in between.

use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::objects::PointerChange;
use crate::model::{Stage, State, Status, names};

/// How long the SveltosCluster stays away. Sveltos must find it gone while it drops its records,
/// or it would uninstall from the new cluster first. It looks again every ten seconds.
pub const ABSENCE: Duration = Duration::from_secs(15);
/// The key of the Secret that holds the copy.
const KEPT: &str = "sveltoscluster";

/// The objects of a pointer of the form `sveltos`.
#[derive(Clone, Copy)]
pub struct SveltosPointer<'a> {
    pub secret: Option<&'a Rc<Value>>,
    pub cluster: Option<&'a Rc<Value>>,
}

/// The UID of the cluster that the pointer's reader would reach, if that is known.
pub fn served_uid(status: &Status) -> Option<&str> {
    let is_served = status.state != State::Invalid && status.stage != Some(Stage::Identity);
    status.uid.as_deref().filter(|_| is_served)
}

impl SveltosPointer<'_> {
    /// Whether the SveltosCluster was made for another cluster than the one that it leads to.
    pub fn is_outdated(&self, status: &Status) -> bool {
        let made_for =
            self.cluster.and_then(|it| it["metadata"]["annotations"][names::CLUSTER_UID].as_str());
        made_for.zip(served_uid(status)).is_some_and(|(made_for, uid)| made_for != uid)
    }

    /// The writes that keep a copy of the SveltosCluster, and delete it, if it is outdated.
    pub fn removal(&self, status: &Status) -> Option<Vec<PointerChange>> {
        let (secret, cluster) =
            self.secret.zip(self.cluster).filter(|_| self.is_outdated(status))?;
        let (labels, annotations) =
            (&cluster["metadata"]["labels"], &cluster["metadata"]["annotations"]);
        let mut metadata = json!({"labels": labels, "annotations": annotations});
        metadata["annotations"].as_object_mut()?.remove(names::CLUSTER_UID);
        // Sveltos's own labels describe the former cluster.
        metadata["labels"].as_object_mut()?.retain(|key, _| !key.contains("projectsveltos.io/"));
        let copy = json!({"metadata": metadata, "spec": cluster["spec"]});
        let mut keeping = Value::clone(secret);
        keeping["data"][KEPT] = STANDARD.encode(copy.to_string()).into();
        let reason = "the cluster has been rebuilt, and it will be made again".into();
        Some(vec![
            PointerChange::Update { old: secret.clone(), new: keeping },
            PointerChange::Delete { old: cluster.clone(), reason },
        ])
    }

    /// The copy, from the start of a removal until the new SveltosCluster exists.
    pub fn kept(&self) -> Option<Value> {
        let copy = STANDARD.decode(self.secret?["data"][KEPT].as_str()?).ok()?;
        serde_json::from_slice(&copy).ok().filter(Value::is_object)
    }

    pub fn forget_copy(secret: &mut Value) {
        if let Some(data) = secret.get_mut("data").and_then(Value::as_object_mut) {
            data.remove(KEPT);
        }
    }
}
