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

pub struct Grid {
    pub heading: Option<Vec<String>>,
    pub rows: Vec<Vec<String>>,
}

/// One event of a watch, as it is shown.
pub enum ShownEvent {
    Rows(Grid),
    Text(String),
}

impl Grid {
    fn text(self) -> String {
        table(&Vec::from_iter(self.heading.into_iter().chain(self.rows)))
    }

    fn of_names(items: &[Item]) -> Self {
        Self { heading: None, rows: items.iter().map(Item::names).collect() }
    }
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
                let tables = groups.iter_mut().map(|group| {
                    let grid =
                        self.servers_table(group, &mut Vec::new(), shows_kind, all_namespaces);
                    grid.map(Grid::text)
                });
                tables.collect::<Fallible<Vec<_>>>()?.join("\n\n")
            }
            Some(GetFormat::Json) => format!("{:#}", list(self.items(&mut groups)?)),
            Some(GetFormat::Yaml) => yaml::write(&list(self.items(&mut groups)?))?,
            Some(GetFormat::Name) => Grid::of_names(&self.items(&mut groups)?).text(),
            Some(GetFormat::Columns(columns)) => {
                self.custom_table(columns, &self.items(&mut groups)?).text()
            }
            Some(GetFormat::JsonPath(template)) => {
                return Ok(fill(template, self.items(&mut groups)?, is_one_object));
            }
        };
        Ok(if text.is_empty() { text } else { format!("{}\n", text.trim_end()) })
    }

    /// Shows the one object of `group`, with the type of its event if that is given. `columns` are
    /// those of the table so far.
    pub fn render_event(
        &self,
        mut group: ResourcePages,
        kind: Option<&str>,
        columns: &mut Vec<String>,
        all_namespaces: bool,
    ) -> Fallible<ShownEvent> {
        let groups = std::slice::from_mut(&mut group);
        let document = |groups| -> Fallible<Value> {
            let object = self.items(groups)?.pop().map(|item| item.object).unwrap_or_default();
            Ok(if kind.is_some() { json!({"type": kind, "object": object}) } else { object })
        };
        let mut grid = match &self.output {
            None | Some(GetFormat::Wide) => {
                self.servers_table(&mut groups[0], columns, false, all_namespaces)?
            }
            Some(GetFormat::Name) => Grid::of_names(&self.items(groups)?),
            Some(GetFormat::Columns(columns)) => self.custom_table(columns, &self.items(groups)?),
            Some(GetFormat::Json) => {
                return Ok(ShownEvent::Text(format!("{:#}\n", document(groups)?)));
            }
            Some(GetFormat::Yaml) => {
                return Ok(ShownEvent::Text(format!("---\n{}", yaml::write(&document(groups)?)?)));
            }
            Some(GetFormat::JsonPath(template)) => {
                return Ok(ShownEvent::Text(template.fill(&document(groups)?)));
            }
        };
        if let Some(kind) = kind {
            grid.heading.iter_mut().for_each(|heading| heading.insert(0, "EVENT".into()));
            grid.rows.iter_mut().for_each(|row| row.insert(0, kind.into()));
        }
        Ok(ShownEvent::Rows(grid))
    }

    /// Merges the pages' rows. Columns are matched by name, since clusters may differ in them. If
    /// `columns` is empty, it is filled from the pages.
    fn servers_table(
        &self,
        group: &mut ResourcePages,
        columns: &mut Vec<String>,
        shows_kind: bool,
        all_namespaces: bool,
    ) -> Fallible<Grid> {
        group.pages.iter_mut().for_each(|page| tabulate(&mut page.content));
        let shows_namespace = all_namespaces && group.resource.is_namespaced;
        if columns.is_empty() {
            columns.extend(self.columns(&group.pages).into_iter().map(String::from));
        }
        let columns = Vec::from_iter(columns.iter().map(String::as_str));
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
        Ok(self.grid(heading, rows.into_iter().map(|(cells, _)| cells)))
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

    fn custom_table(&self, columns: &[(String, JsonPath)], items: &[Item]) -> Grid {
        let row = |item: &Item| {
            let cells = columns.iter().map(|(_, path)| match path.find(&item.object).is_empty() {
                true => NONE.into(),
                false => path.show(&item.object, ","),
            });
            [item.cluster()].into_iter().chain(cells).collect()
        };
        let heading =
            ["CLUSTER".into()].into_iter().chain(columns.iter().map(|(name, _)| name.clone()));
        self.grid(heading.collect(), items.iter().map(row))
    }

    fn grid(&self, heading: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> Grid {
        Grid { heading: (!self.no_headers).then_some(heading), rows: rows.collect() }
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
