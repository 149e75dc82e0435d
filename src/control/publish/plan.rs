//! What one target's pointer at one cluster should be, as a pure function of the two.

use std::collections::BTreeSet;
use std::rc::Rc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{fields, profile};
use crate::cluster::pointer::{self, Kind, Pointer, Reader};
use crate::config::{Form, Target};
use crate::model::{ClusterId, Labels, Status, names};

/// A host label has this much of a cluster's name.
const LONGEST_WHOLE_NAME: usize = 29;

pub struct Plan<'a> {
    pub target: &'a Target,
    pub reader: &'a Reader,
    pub id: &'a ClusterId,
    pub status: &'a Status,
    /// An entry for each of the form's kinds.
    pub objects: &'a [Option<Rc<Value>>],
}

pub struct Write {
    pub kind: &'static Kind,
    /// `None` if the object is to be created.
    pub old: Option<Rc<Value>>,
    pub new: Value,
}

impl Plan<'_> {
    /// Whether the manager may still act on the cluster's own object, so that a pointer with labels
    /// would make it deploy twice.
    pub fn withholds_labels(&self) -> bool {
        self.needs_hand_over() && !self.status.is_handed_over()
    }

    /// The labels that the pointer has, that the cluster still has, and that the configuration no
    /// longer asks for.
    pub fn labels_dropped_by_configuration(&self) -> BTreeSet<String> {
        let Some(Some(selected)) = self.objects.last() else {
            return BTreeSet::new();
        };
        let rested_on_hand_over = selected["metadata"]["annotations"][names::HANDED_OVER] == "true";
        if rested_on_hand_over && self.withholds_labels() {
            return BTreeSet::new();
        }
        let mut owned = fields::owned_labels(selected);
        owned.retain(|key| self.status.labels.contains_key(key) && !self.copies(key));
        // The form's own labels are never dropped, even if the cluster happens to have them too.
        let own =
            self.wanted(&BTreeSet::new()).ok().and_then(|mut all| all.pop()).unwrap_or_default();
        owned.retain(|key| own["metadata"]["labels"].get(key).is_none());
        owned
    }

    /// The writes that make the pointer as it should be, except that it keeps the `held` labels.
    pub fn writes(&self, held: &BTreeSet<String>, now: Timestamp) -> Result<Vec<Write>, String> {
        let are_restrictions_unknown =
            self.target.form.is_selected_by_label() && self.status.restrictions.is_none();
        let mut writes = Vec::new();
        let all = pointer::kinds(self.target.form).iter().zip(self.objects).zip(self.wanted(held)?);
        for ((kind, old), mut wanted) in all {
            if old.is_none() && are_restrictions_unknown {
                return Err("the cluster's restrictions are not known: its Secret cannot be read, or they are over 64 KiB".into());
            }
            let base = old.as_deref().unwrap_or(&wanted).clone();
            // Under a window Sveltos itself pauses the cluster, so only the first value is ours.
            let has_window = wanted["spec"].get("activeWindow").is_some();
            if let Some(spec) =
                wanted.get_mut("spec").and_then(Value::as_object_mut).filter(|_| has_window)
            {
                spec.remove("paused");
            }
            let stays = |section: &str, key: &str| match (section, key) {
                ("spec", "paused") if has_window => true,
                ("spec" | "data", _) | (_, names::SVELTOS_SHARD) => are_restrictions_unknown,
                _ => false,
            };
            let mut new = fields::merge(&base, &wanted, stays);
            if let Some(provider) = wanted.pointer("/status/accessProviders/0") {
                new["status"] = profile::status(&base["status"], provider, self.status, now);
            }
            if old.as_deref().is_none_or(|old| *old != new && !is_terminating(old)) {
                writes.push(Write { kind, old: old.clone(), new });
            }
        }
        Ok(writes)
    }

    fn needs_hand_over(&self) -> bool {
        self.target.form.sees_originals_of(self.id.source()) && !self.target.originals_ignored
    }

    fn copies(&self, key: &String) -> bool {
        self.target.copy_labels.contains(key) && !self.withholds_labels()
    }

    fn wanted(&self, held: &BTreeSet<String>) -> Result<Vec<Value>, String> {
        let Self { target, reader, id, status, .. } = *self;
        let labels =
            status.labels.iter().filter(|(key, _)| self.copies(key) || held.contains(*key));
        let pointer = Pointer {
            id: id.clone(),
            server: match target.form {
                Form::Flux => reader.server_by_host(status.host.as_deref())?,
                _ => reader.server_by_path(id),
            },
            namespace: target.pointer_namespace(id.namespace()),
            name: pointer_name(target.form, id),
            labels: Labels::from_iter(labels.map(|(key, value)| (key.clone(), value.clone()))),
            restrictions: status.restrictions.as_deref().cloned().unwrap_or_default(),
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
            (Form::Sveltos, [secret, _]) => {
                secret["type"] = "addons.projectsveltos.io/cluster-profile".into()
            }
            _ => {}
        }
        if let Some(selected) =
            objects.last_mut().filter(|_| self.needs_hand_over() && status.is_handed_over())
        {
            selected["metadata"]["annotations"][names::HANDED_OVER] = "true".into();
        }
        Ok(objects)
    }
}

/// The name that `fleetgate kubeconfig` gives by default, with two exceptions.
pub fn pointer_name(form: Form, id: &ClusterId) -> String {
    // A tenant could try the ends of a long name until 12 digits of its hash were another cluster's.
    let name = if id.name().len() > LONGEST_WHOLE_NAME {
        id.host_label()
    } else {
        pointer::short_name(id)
    };
    // The form argocd has a Secret with the plain name, and may share the namespace.
    if form == Form::MulticlusterRuntime { name + "-runtime" } else { name }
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
