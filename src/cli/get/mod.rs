//! `fleetgate get`.

mod lines;
mod render;
mod resource;

use std::collections::{BTreeMap, HashSet};
use std::process::ExitCode;

use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::clusters::encode;
use super::connection::Connection;
use super::output::{Format, complain, print, table};
use super::{Fallible, Outcome};
use crate::model::Selector;
use crate::util::text::yaml;
use lines::{Line, Lines, Progress};
pub use resource::Resource;

pub const EXAMPLES: &str = "\
A cluster that fails is named on standard error, and the exit code is then 1.

Examples:
  fleetgate get nodes -o wide
  fleetgate get deploy coredns -n kube-system --cluster-selector env=prod
  fleetgate get pods -A -l app=web -o json";

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

#[derive(Args)]
pub struct Get {
    /// As kubectl takes it: pods, deploy, certificates.cert-manager.io, or pod/NAME.
    resource: String,
    /// A cluster that has no such object is left out, and has not failed.
    name: Option<String>,
    /// The namespace within each cluster. The default is the context's.
    #[arg(long, short)]
    namespace: Option<String>,
    #[arg(long, short = 'A', conflicts_with_all = ["namespace", "name"])]
    all_namespaces: bool,
    /// Only the objects with these labels.
    #[arg(long, short = 'l', conflicts_with = "name")]
    selector: Option<String>,
    /// Only the objects with these fields, such as status.phase=Failed.
    #[arg(long, value_name = "SELECTOR", conflicts_with = "name")]
    field_selector: Option<String>,
    /// Only the clusters with these labels.
    #[arg(long, value_name = "SELECTOR")]
    cluster_selector: Option<Selector>,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    /// Leave out the table's heading.
    #[arg(long)]
    no_headers: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Default)]
struct Answers {
    /// Each page with its cluster's id, sorted by cluster.
    pages: Vec<(String, Value)>,
    failures: BTreeMap<String, String>,
    asked: usize,
}

impl Get {
    pub async fn run(mut self) -> Outcome {
        if let (Some((resource, name)), None) = (self.resource.split_once('/'), &self.name) {
            if self.all_namespaces || self.selector.is_some() || self.field_selector.is_some() {
                return Err("a name cannot be combined with -A or a selector".into());
            }
            self.name = Some(name.into());
            self.resource = resource.into();
        }
        if [&self.name, &self.namespace].into_iter().flatten().any(String::is_empty) {
            return Err("a name or namespace cannot be empty".into());
        }
        let client = self.connection.client().await?;
        let progress = Progress;
        progress.show("Asking the clusters what they serve...");
        let clusters = self.cluster_selector.clone().unwrap_or_default().to_string();
        let clusters = format!("clusterSelector={}", encode(&clusters));
        let resource = Resource::find(&client, &self.resource, &clusters).await?;

        let escape = |segment: &String| utf8_percent_encode(segment, NON_ALPHANUMERIC).to_string();
        let namespace = escape(self.namespace.as_ref().unwrap_or(&client.namespace));
        let mut target = resource.path(Some(&*namespace).filter(|_| !self.all_namespaces));
        target.extend(self.name.iter().map(|name| format!("/{}", escape(name))));
        target += &format!("?{clusters}");
        for (name, value) in
            [("labelSelector", &self.selector), ("fieldSelector", &self.field_selector)]
        {
            target.extend(value.iter().map(|value| format!("&{name}={}", encode(value))));
        }
        let accept = if matches!(self.output, None | Some(Format::Wide)) {
            TABLE
        } else {
            "application/json"
        };
        let answers = self.gather(Lines::ask(&client, &target, accept).await?, &progress).await?;
        drop(progress);

        let is_missing = self.name.is_some() && answers.pages.is_empty();
        match self.render(answers.pages, &resource)? {
            text if text.is_empty() && is_missing => {}
            text if text.is_empty() => complain("note", "no resources found"),
            text => print(text.trim_end())?,
        }
        for (cluster, message) in &answers.failures {
            complain("error", &format!("{cluster}: {message}"));
        }
        match (answers.failures.len(), &self.name) {
            (0, Some(name)) if is_missing => {
                Err(format!("no cluster has {} {name}", resource.kind).into())
            }
            (0, _) => Ok(ExitCode::SUCCESS),
            (failed, _) => Err(format!("{failed} of {} clusters failed", answers.asked).into()),
        }
    }

    async fn gather(&self, mut lines: Lines, progress: &Progress) -> Fallible<Answers> {
        let mut answers = Answers::default();
        let mut heard = HashSet::new();
        loop {
            match lines.next().await? {
                Line::Page { cluster, result } => {
                    heard.insert(cluster.clone());
                    answers.pages.push((cluster, result));
                }
                Line::Failure { cluster, error } => {
                    heard.insert(cluster.clone());
                    let is_absent =
                        error.code == 404 && self.name.is_some() && error.name.is_some();
                    if !is_absent {
                        answers.failures.insert(cluster, error.message);
                    }
                }
                Line::End { summary } => {
                    answers.asked = summary.succeeded + summary.failed;
                    answers.pages.sort_by(|(a, _), (b, _)| a.cmp(b));
                    return Ok(answers);
                }
            }
            progress.show(&format!(
                "Heard from {} clusters, of which {} failed...",
                heard.len(),
                answers.failures.len()
            ));
        }
    }

    fn render(&self, mut pages: Vec<(String, Value)>, resource: &Resource) -> Fallible<String> {
        let format = match self.output {
            Some(format) if format != Format::Wide => format,
            wide => {
                pages.iter_mut().for_each(|(_, page)| render::tabulate(page));
                let rows = render::rows(
                    &pages,
                    wide.is_some(),
                    self.all_namespaces && resource.is_namespaced,
                );
                return Ok(table(&rows[usize::from(self.no_headers || rows.len() == 1)..]));
            }
        };
        let items = render::objects(pages, resource, self.name.is_none());
        if format == Format::Name {
            return Ok(table(&Vec::from_iter(
                items.iter().map(|item| render::name_row(item, resource)),
            )));
        }
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        if format == Format::Json { Ok(format!("{list:#}")) } else { Ok(yaml::write(&list)?) }
    }
}
