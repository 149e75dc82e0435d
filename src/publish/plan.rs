//! What one target's pointer at one cluster should be, as a pure function of the two.

use std::collections::BTreeSet;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::objects::PointerChange;
use super::rebuild::{SveltosPointer, served_uid};
use super::{fields, profile};
use crate::cluster::pointer::{self, Pointer, PointerReader};
use crate::config::{Form, PublishTarget};
use crate::model::{ClusterId, Labels, Status, names};

/// A longer name of a cluster may be cut short in its pointer's.
const LONGEST_WHOLE_NAME: usize = 29;

pub struct PointerPlan<'a> {
    pub target: &'a PublishTarget,
    pub reader: PointerReader,
    pub id: &'a ClusterId,
    pub status: &'a Rc<Status>,
    /// An entry for each of the form's kinds.
    pub objects: &'a [Option<Rc<Value>>],
}

impl PointerPlan<'_> {
    /// Whether the manager may still act on the cluster's own object, so that a pointer with labels
    /// would make it deploy twice.
    pub fn withholds_labels(&self) -> bool {
        self.needs_hand_over() && !self.status.is_handed_over()
    }

    /// Whether the cluster was handed over, and its label has gone without saying `pending`. The
    /// manager may then act on the original again, and would uninstall if the pointer lost its labels.
    /// So the pointer keeps them all, and is paused.
    pub fn has_lost_hand_over(&self) -> bool {
        self.withholds_labels() && !self.status.is_hand_over_pending() && self.rests_on_hand_over()
    }

    /// The labels that the pointer has, that the cluster still has, and that the configuration no
    /// longer asks for.
    pub fn labels_dropped_by_configuration(&self) -> BTreeSet<String> {
        let Some(Some(selected)) = self.objects.last() else { return BTreeSet::new() };
        // Labels that came with the hand-over follow it, and not the budget. Holding them back at
        // `pending` would make the manager deploy twice.
        if self.rests_on_hand_over() && self.withholds_labels() {
            return BTreeSet::new();
        }
        let mut owned = fields::owned_labels(selected);
        owned.retain(|key| self.status.labels.contains_key(key) && !self.copies(key));
        if owned.is_empty() {
            return owned;
        }
        // The form's own labels are never dropped, even if the cluster happens to have them too.
        let own =
            self.wanted(&BTreeSet::new()).ok().and_then(|mut all| all.pop()).unwrap_or_default();
        owned.retain(|key| own["metadata"]["labels"].get(key).is_none());
        owned
    }

    /// The writes that make the pointer as it should be, except that it keeps the `held` labels.
    pub fn writes(
        &self,
        held: &BTreeSet<String>,
        now: Timestamp,
    ) -> Result<Vec<PointerChange>, String> {
        let are_restrictions_unknown = self.are_restrictions_unknown();
        let is_paused = self.has_lost_hand_over();
        let stays = |section: &str, key: &str| {
            let is_restriction =
                matches!(section, "spec" | "data") || names::REPEATED.contains(&key);
            key == names::CLUSTER_UID
                || (is_paused && (section == "labels" || key == names::HANDED_OVER))
                || (are_restrictions_unknown && is_restriction)
        };
        let sveltos = self.sveltos_pointer();
        let mut writes = Vec::new();
        for (old, mut wanted) in self.objects.iter().zip(self.wanted(held)?) {
            let base = match (old, sveltos.and_then(|pointer| pointer.kept())) {
                (Some(old), _) => Value::clone(old),
                (None, Some(kept)) => restored(&kept, &wanted),
                (None, None) => wanted.clone(),
            };
            // Under a window Sveltos itself pauses the cluster, so only the first value is ours.
            if wanted["spec"].get("activeWindow").is_some() {
                wanted["spec"]["paused"] = Value::Null;
            }
            let mut new = fields::merge(&base, &wanted, stays);
            if sveltos.is_some_and(|it| it.cluster.is_some() && !it.is_outdated(self.status)) {
                SveltosPointer::forget_copy(&mut new);
            }
            if let Some(provider) = wanted.pointer("/status/accessProviders/0") {
                new["status"] = profile::status(&base["status"], provider, self.status, now);
            }
            match old {
                None if are_restrictions_unknown => {
                    return Err(pointer::UNKNOWN_RESTRICTIONS.into());
                }
                None => writes.push(PointerChange::Create(new)),
                Some(old) if **old == new || is_terminating(old) => {}
                Some(old) => writes.push(PointerChange::Update { old: old.clone(), new }),
            }
        }
        Ok(writes)
    }

    pub fn are_restrictions_unknown(&self) -> bool {
        self.target.form.sees_originals_of(self.id.source()) && self.status.restrictions.is_none()
    }

    pub fn sveltos_pointer(&self) -> Option<SveltosPointer<'_>> {
        match (self.target.form, self.objects) {
            (Form::Sveltos, [secret, cluster]) => {
                Some(SveltosPointer { secret: secret.as_ref(), cluster: cluster.as_ref() })
            }
            _ => None,
        }
    }

    fn rests_on_hand_over(&self) -> bool {
        let selected = self.objects.last().cloned().flatten();
        let selected = selected.or_else(|| self.sveltos_pointer()?.kept().map(Rc::new));
        selected.is_some_and(|it| it["metadata"]["annotations"][names::HANDED_OVER] == "true")
    }

    fn needs_hand_over(&self) -> bool {
        self.target.form.sees_originals_of(self.id.source()) && !self.target.originals_ignored
    }

    fn copies(&self, key: &String) -> bool {
        self.target.copy_labels.contains(key) && !self.withholds_labels()
    }

    fn wanted(&self, held: &BTreeSet<String>) -> Result<Vec<Value>, String> {
        let Self { target, ref reader, id, status, .. } = *self;
        let labels =
            status.labels.iter().filter(|(key, _)| self.copies(key) || held.contains(*key));
        let mut restrictions = status.restrictions.as_deref().cloned().unwrap_or_default();
        if self.has_lost_hand_over() {
            // Sveltos would end the pause when a window opens.
            restrictions.active_window = Value::Null;
            (restrictions.paused, restrictions.skip_reconcile) = (true, true);
        }
        let pointer = Pointer {
            id: id.clone(),
            server: match target.form {
                Form::Flux => reader.server_by_host(status.host.as_deref())?,
                _ => reader.server_by_path(id),
            },
            namespace: target.pointer_namespace(id.namespace()),
            name: pointer_name(target.form, id),
            labels: Labels::from_iter(labels.map(|(key, value)| (key.clone(), value.clone()))),
            restrictions,
        };
        let mut objects =
            pointer::render(target.form, reader, &pointer).map_err(|error| error.to_string())?;
        for object in &mut objects {
            object["metadata"]["labels"][names::TARGET] = target.name.clone().into();
            encode_string_data(object);
        }
        // Flux and Sveltos notice a change at once only in an object that is so marked.
        match (target.form, &mut objects[..]) {
            (Form::Flux, [map]) => {
                map["metadata"]["labels"]["reconcile.fluxcd.io/watch"] = "Enabled".into()
            }
            (Form::Sveltos, [secret, cluster]) => {
                secret["type"] = "addons.projectsveltos.io/cluster-profile".into();
                // A SveltosCluster that was made for a former cluster keeps that cluster's UID, which
                // shows that it has yet to be made again.
                let is_outdated = self.sveltos_pointer().is_some_and(|it| it.is_outdated(status));
                if let Some(uid) = served_uid(status).filter(|_| !is_outdated) {
                    cluster["metadata"]["annotations"][names::CLUSTER_UID] = uid.into();
                }
            }
            _ => {}
        }
        if let Some(selected) = objects.last_mut().filter(|_| self.needs_hand_over()) {
            let annotations = &mut selected["metadata"]["annotations"];
            annotations[names::COPY_LABELS] = target.copy_labels.join(",").into();
            if status.is_handed_over() {
                annotations[names::HANDED_OVER] = "true".into();
            }
        }
        Ok(objects)
    }
}

/// The name that `fleetgate kubeconfig` gives by default, unless the cluster's own is long.
///
/// Only the first 30 characters of a name are kept. A tenant could vary the rest until 12 digits of
/// the hash were those of another tenant's cluster, so a long name gets all 32.
pub fn pointer_name(form: Form, id: &ClusterId) -> String {
    let digits = if id.name().len() > LONGEST_WHOLE_NAME { 32 } else { pointer::USUAL_DIGITS };
    pointer::name(form, id, digits)
}

/// `wanted` with the labels, annotations and spec of a copy. Whoever can write the pointer's Secret
/// can write that copy, so it does not choose the object's kind or place.
fn restored(kept: &Value, wanted: &Value) -> Value {
    let mut object = wanted.clone();
    object["spec"] = kept["spec"].clone();
    for part in ["labels", "annotations"] {
        object["metadata"][part] = kept["metadata"][part].clone();
    }
    object
}

fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Turns `stringData` into the `data` that the server gives back, so that the two can be compared.
fn encode_string_data(object: &mut Value) {
    let plain = object.as_object_mut().and_then(|fields| fields.remove("stringData"));
    for (key, text) in plain.iter().filter_map(Value::as_object).flatten() {
        object["data"][key] = json!(STANDARD.encode(text.as_str().unwrap_or_default()));
    }
}
