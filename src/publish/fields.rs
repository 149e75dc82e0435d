//! Sets the publisher's fields on an object, and leaves those of others.
//!
//! Sveltos labels a SveltosCluster, its CRD gives defaults, and an operator may pause it. So each
//! pointer has an annotation that lists the publisher's own fields, and only those are ever removed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::model::names;

/// The parts of an object in which the publisher owns single keys.
const SECTIONS: [&str; 4] = ["annotations", "labels", "spec", "data"];

/// Keys, by their section.
type OwnedFields = BTreeMap<String, BTreeSet<String>>;

/// `old` with the fields of `wanted`. A field that was the publisher's and is no longer wanted is
/// removed, unless `stays` says otherwise of its section and key. A null in `wanted` makes a field
/// the publisher's, and leaves its value as it is.
pub fn merge(old: &Value, wanted: &Value, stays: impl Fn(&str, &str) -> bool) -> Value {
    let mut new = old.clone();
    let mut former = owned(old);
    let mut fields = OwnedFields::new();
    for name in SECTIONS {
        let wanted = section(wanted, name).as_object().cloned().unwrap_or_default();
        let mut keys = BTreeSet::from_iter(wanted.keys().cloned());
        for key in &former.remove(name).unwrap_or_default() - &keys {
            if stays(name, &key) {
                keys.insert(key);
            } else if let Some(section) = section_mut(&mut new, name).as_object_mut() {
                section.remove(&key);
            }
        }
        for (key, value) in wanted.into_iter().filter(|(_, value)| !value.is_null()) {
            section_mut(&mut new, name)[key] = value;
        }
        if !keys.is_empty() {
            fields.insert(name.into(), keys);
        }
    }
    new["metadata"]["annotations"][names::FIELDS] = json!(fields).to_string().into();
    new
}

pub fn owned_labels(object: &Value) -> BTreeSet<String> {
    owned(object).remove("labels").unwrap_or_default()
}

/// The fields in which two versions differ, in words. A label comes with its new value.
pub fn differences(old: &Value, new: &Value) -> String {
    let mut words = Vec::new();
    for name in SECTIONS {
        let [old, new] = [old, new].map(|object| section(object, name));
        let keys = [old, new].into_iter().filter_map(Value::as_object).flat_map(|all| all.keys());
        let changed = keys.filter(|key| old[key] != new[key] && *key != names::FIELDS);
        for key in BTreeSet::from_iter(changed) {
            words.push(match (name, &new[key]) {
                (_, Value::Null) => format!("no {name}.{key}"),
                ("labels", Value::String(value)) => format!("labels.{key}={value}"),
                _ => format!("{name}.{key}"),
            });
        }
    }
    words.extend((old["status"] != new["status"]).then(|| "status".into()));
    words.join(", ")
}

fn owned(object: &Value) -> OwnedFields {
    let list = object["metadata"]["annotations"][names::FIELDS].as_str();
    serde_json::from_str(list.unwrap_or_default()).unwrap_or_default()
}

fn section<'a>(object: &'a Value, name: &str) -> &'a Value {
    if matches!(name, "spec" | "data") { &object[name] } else { &object["metadata"][name] }
}

fn section_mut<'a>(object: &'a mut Value, name: &str) -> &'a mut Value {
    let parent = if matches!(name, "spec" | "data") { object } else { &mut object["metadata"] };
    let section = &mut parent[name];
    if !section.is_object() {
        *section = json!({});
    }
    section
}
