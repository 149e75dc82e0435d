//! The clusters' pages as tables, or as one list.

use clap::Args;
use serde_json::{Value, json};

use super::answers::{Page, ResourcePages};
use super::format::GetFormat;
use super::jsonpath::{JsonPath, Template};
use super::resource::Resource;
use super::sort;
use crate::cli::Fallible;
use crate::cli::output::table;
use crate::model::names;
use crate::util::json::{each, scalar, text};
use crate::util::text::yaml;

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";
const NONE: &str = "<none>";

#[derive(Args)]
pub struct Layout {
    /// wide, json, yaml, name, jsonpath=TEMPLATE or custom-columns=HEADING:.path,..., and also
    /// jsonpath-as-json=TEMPLATE, jsonpath-file=FILE or custom-columns-file=FILE.
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<GetFormat>,
    /// Leave out the table's heading.
    #[arg(long)]
    no_headers: bool,
    /// Sort the objects of all clusters by this field, such as .metadata.name.
    #[arg(long, value_name = "PATH", value_parser = JsonPath::relaxed)]
    sort_by: Option<JsonPath>,
    /// Add a column with each object's labels.
    #[arg(long)]
    show_labels: bool,
    /// Add a column for this label. It can be repeated.
    #[arg(long, short = 'L', value_name = "LABEL", value_delimiter = ',')]
    label_columns: Vec<String>,
}

/// An object, annotated with its cluster.
struct Item<'a> {
    resource: &'a Resource,
    object: Value,
}

impl Layout {
    /// The form in which the clusters are asked to answer.
    pub fn accept(&self) -> &'static str {
        if self.is_servers_table() { TABLE } else { "application/json" }
    }

    /// A Table's rows hold only metadata unless more is asked for, and sorting may need more.
    pub fn included_object(&self) -> Option<&'static str> {
        (self.is_servers_table() && self.sort_by.is_some()).then_some("Object")
    }

    fn is_servers_table(&self) -> bool {
        matches!(self.output, None | Some(GetFormat::Wide))
    }

    pub fn render(
        &self,
        mut groups: Vec<ResourcePages>,
        all_namespaces: bool,
        is_one_object: bool,
    ) -> Fallible<String> {
        let text = match &self.output {
            None | Some(GetFormat::Wide) => {
                let shows_kind = groups.len() > 1;
                groups.retain(|group| !group.is_empty());
                let tables = groups
                    .iter_mut()
                    .map(|group| self.servers_table(group, shows_kind, all_namespaces));
                tables.collect::<Fallible<Vec<_>>>()?.join("\n\n")
            }
            Some(GetFormat::Json) => format!("{:#}", list(self.items(&mut groups)?)),
            Some(GetFormat::Yaml) => yaml::write(&list(self.items(&mut groups)?))?,
            Some(GetFormat::Name) => {
                table(&Vec::from_iter(self.items(&mut groups)?.iter().map(Item::names)))
            }
            Some(GetFormat::Columns(columns)) => {
                self.custom_table(columns, &self.items(&mut groups)?)
            }
            Some(GetFormat::JsonPath(template)) => {
                return Ok(fill(template, self.items(&mut groups)?, is_one_object));
            }
        };
        Ok(if text.is_empty() { text } else { format!("{}\n", text.trim_end()) })
    }

    /// Merges the pages' rows. Columns are matched by name, since clusters may differ in them.
    fn servers_table(
        &self,
        group: &mut ResourcePages,
        shows_kind: bool,
        all_namespaces: bool,
    ) -> Fallible<String> {
        group.pages.iter_mut().for_each(|page| tabulate(&mut page.content));
        let shows_namespace = all_namespaces && group.resource.is_namespaced;
        let columns = self.columns(&group.pages);
        let mut rows = Vec::new();
        for Page { cluster, content } in &group.pages {
            let place = |name: &&str| {
                each(&content["columnDefinitions"]).position(|column| column["name"] == *name)
            };
            let places = Vec::from_iter(columns.iter().map(place));
            for row in each(&content["rows"]) {
                let metadata = &row["object"]["metadata"];
                let mut cells = vec![cluster.clone()];
                cells.extend(shows_namespace.then(|| cell(&metadata["namespace"])));
                for (name, place) in columns.iter().zip(&places) {
                    let value = cell(place.map_or(&Value::Null, |at| &row["cells"][at]));
                    let needs_kind = shows_kind && *name == "Name";
                    cells.push(if needs_kind { group.resource.qualify(&value) } else { value });
                }
                let labels = &metadata["labels"];
                cells.extend(self.label_columns.iter().map(|key| text(&labels[key]).into()));
                cells.extend(self.show_labels.then(|| all_labels(labels)));
                rows.push((cells, &row["object"]));
            }
        }
        if let Some(field) = &self.sort_by {
            rows = sort::by_field(rows, field, |(_, object)| object)?;
        }
        let heading = (["CLUSTER"].into_iter().chain(shows_namespace.then_some("NAMESPACE")))
            .chain(columns)
            .chain(self.label_columns.iter().filter_map(|key| key.rsplit('/').next()))
            .chain(self.show_labels.then_some("LABELS"));
        let heading = heading.map(str::to_uppercase).collect();
        Ok(self.table(heading, rows.into_iter().map(|(cells, _)| cells)))
    }

    fn columns<'a>(&self, pages: &'a [Page]) -> Vec<&'a str> {
        let is_wide = self.output.is_some();
        let mut columns = Vec::new();
        for column in pages.iter().flat_map(|page| each(&page.content["columnDefinitions"])) {
            let is_shown = is_wide || column["priority"].as_i64().unwrap_or(0) == 0;
            if is_shown && !columns.contains(&text(&column["name"])) {
                columns.push(text(&column["name"]));
            }
        }
        columns
    }

    fn custom_table(&self, columns: &[(String, JsonPath)], items: &[Item]) -> String {
        let row = |item: &Item| {
            let cells = columns.iter().map(|(_, path)| match path.find(&item.object).is_empty() {
                true => NONE.into(),
                false => path.show(&item.object, ","),
            });
            [item.cluster()].into_iter().chain(cells).collect()
        };
        let heading =
            ["CLUSTER".into()].into_iter().chain(columns.iter().map(|(name, _)| name.clone()));
        self.table(heading.collect(), items.iter().map(row))
    }

    fn table(&self, heading: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
        let heading = (!self.no_headers).then_some(heading);
        table(&Vec::from_iter(heading.into_iter().chain(rows)))
    }

    /// Takes the objects out of the pages. A list's items lack their kind, and get it here.
    fn items<'a>(&self, groups: &'a mut [ResourcePages]) -> Fallible<Vec<Item<'a>>> {
        let mut items = Vec::new();
        for ResourcePages { resource, pages } in groups {
            for Page { cluster, mut content } in pages.drain(..) {
                let Value::Array(objects) = content["items"].take() else { continue };
                for mut object in objects.into_iter().filter(|item| item["metadata"].is_object()) {
                    let metadata = &mut object["metadata"];
                    if !metadata["annotations"].is_object() {
                        metadata["annotations"] = json!({});
                    }
                    metadata["annotations"][names::CLUSTER_ID] = cluster.as_str().into();
                    metadata.as_object_mut().map(|metadata| metadata.remove("managedFields"));
                    object["apiVersion"] = resource.api_version().into();
                    object["kind"] = resource.kind.as_str().into();
                    items.push(Item { resource, object });
                }
            }
        }
        match &self.sort_by {
            Some(field) => sort::by_field(items, field, |item| &item.object),
            None => Ok(items),
        }
    }
}

impl Item<'_> {
    fn cluster(&self) -> String {
        text(&self.object["metadata"]["annotations"][names::CLUSTER_ID]).into()
    }

    fn names(&self) -> Vec<String> {
        vec![self.cluster(), self.resource.qualify(text(&self.object["metadata"]["name"]))]
    }
}

fn list(items: Vec<Item>) -> Value {
    let items = Vec::from_iter(items.into_iter().map(|item| item.object));
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

/// As in kubectl, a template is about the object itself if one was named, and otherwise about a
/// list. Each cluster that has the object gets a line.
fn fill(template: &Template, items: Vec<Item>, is_one_object: bool) -> String {
    if !is_one_object {
        return template.fill(&list(items));
    }
    let mut filled = String::new();
    for item in &items {
        if !filled.is_empty() && !filled.ends_with('\n') {
            filled.push('\n');
        }
        filled += &template.fill(&item.object);
    }
    filled
}

/// Turns a list of objects into a Table of names. An aggregated API may ignore the request for a
/// Table.
fn tabulate(page: &mut Value) {
    if page.get("rows").is_none() {
        let row = |object: &Value| json!({"cells": [object["metadata"]["name"]], "object": object});
        let rows = Vec::from_iter(each(&page["items"]).map(row));
        *page = json!({"columnDefinitions": [{"name": "Name"}], "rows": rows});
    }
}

fn all_labels(labels: &Value) -> String {
    let pairs = labels.as_object().into_iter().flatten();
    let pairs = Vec::from_iter(pairs.map(|(key, value)| format!("{key}={}", text(value))));
    if pairs.is_empty() { NONE.into() } else { pairs.join(",") }
}

fn cell(value: &Value) -> String {
    if value.is_null() { NONE.into() } else { scalar(value) }
}
