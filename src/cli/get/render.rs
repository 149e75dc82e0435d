//! The clusters' pages as one table, or as one list.

use serde_json::{Value, json};

use super::resource::{Resource, each, text};
use crate::model::names;

/// Each page, with its cluster's id.
pub type Pages = [(String, Value)];

/// Turns a page of objects into a Table of names. An aggregated API may ignore the request for a
/// Table.
pub fn tabulate(page: &mut Value) {
    if page.get("rows").is_none() {
        let objects = page["items"].as_array().map_or(std::slice::from_ref(&*page), Vec::as_slice);
        let row = |object: &Value| json!({"cells": [object["metadata"]["name"]], "object": {"metadata": object["metadata"]}});
        let rows = Vec::from_iter(objects.iter().map(row));
        *page = json!({"columnDefinitions": [{"name": "Name"}], "rows": rows});
    }
}

/// Merges the pages' rows. Columns are matched by name, since clusters may differ in them.
pub fn rows(pages: &Pages, is_wide: bool, shows_namespace: bool) -> Vec<Vec<String>> {
    let definitions = pages.iter().flat_map(|(_, page)| each(&page["columnDefinitions"]));
    let mut columns = Vec::new();
    for column in
        definitions.filter(|column| is_wide || column["priority"].as_i64().unwrap_or(0) == 0)
    {
        if !columns.contains(&text(&column["name"])) {
            columns.push(text(&column["name"]));
        }
    }
    let own = ["CLUSTER"].into_iter().chain(shows_namespace.then_some("NAMESPACE"));
    let mut rows = vec![Vec::from_iter(own.chain(columns.iter().copied()).map(str::to_uppercase))];
    for (cluster, page) in pages {
        let place = |name: &&str| {
            each(&page["columnDefinitions"]).position(|column| column["name"] == *name)
        };
        let places = Vec::from_iter(columns.iter().map(place));
        for row in each(&page["rows"]) {
            let namespace = shows_namespace.then(|| cell(&row["object"]["metadata"]["namespace"]));
            let cells =
                places.iter().map(|place| cell(place.map_or(&Value::Null, |at| &row["cells"][at])));
            rows.push([cluster.clone()].into_iter().chain(namespace).chain(cells).collect());
        }
    }
    rows
}

/// Each object, annotated with its cluster. A list's items lack their kind, and get it here.
pub fn objects(pages: Vec<(String, Value)>, resource: &Resource, is_list: bool) -> Vec<Value> {
    let mut objects = Vec::new();
    for (cluster, mut page) in pages {
        let items = match page.get_mut("items").filter(|_| is_list).map(Value::take) {
            Some(Value::Array(items)) => items,
            _ if is_list => Vec::new(),
            _ => vec![page],
        };
        for mut item in items.into_iter().filter(|item| item["metadata"].is_object()) {
            if !item["metadata"]["annotations"].is_object() {
                item["metadata"]["annotations"] = json!({});
            }
            item["metadata"]["annotations"][names::CLUSTER_ID] = cluster.as_str().into();
            item["apiVersion"] = resource.api_version().into();
            item["kind"] = resource.kind.as_str().into();
            item["metadata"].as_object_mut().map(|metadata| metadata.remove("managedFields"));
            objects.push(item);
        }
    }
    objects
}

pub fn name_row(object: &Value, resource: &Resource) -> Vec<String> {
    let metadata = &object["metadata"];
    let kind = format!("{}.{}", resource.kind.to_lowercase(), resource.group);
    let name = format!("{}/{}", kind.trim_end_matches('.'), text(&metadata["name"]));
    vec![text(&metadata["annotations"][names::CLUSTER_ID]).into(), name]
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => "<none>".into(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
