//! `fleetgate get`.

mod answers;
mod discovery;
mod format;
mod jsonpath;
mod lines;
mod render;
mod resource;
mod sort;
mod watch;

use std::process::ExitCode;

use clap::Args;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::connection::{Client, ConnectionFlags};
use super::filter::{Filter, encode};
use super::output::{complain, print_exactly};
use super::{CommandResult, Fallible};
use crate::model::Selector;
use answers::Answers;
use discovery::Found;
use lines::{Lines, ProgressLine};
use render::Layout;
pub use resource::Resource;
use watch::WatchPrinter;

pub const EXAMPLES: &str = "\
A cluster that fails is named on standard error, and the exit code is then 1.

Examples:
  fleetgate get nodes -o wide
  fleetgate get pods,deploy -n web --cluster prod-1 --cluster prod-2
  fleetgate get deploy coredns -n kube-system --cluster-selector env=prod
  fleetgate get pods -A -l app=web --watch
  fleetgate get pods -A -l app=web --sort-by .metadata.creationTimestamp
  fleetgate get nodes -o custom-columns=NAME:.metadata.name,KUBELET:.status.nodeInfo.kubeletVersion";

#[derive(Args)]
pub struct Get {
    /// As kubectl takes it: pods, deploy,svc, all, certificates.cert-manager.io, or pod/NAME.
    resource: String,
    /// A cluster that has no such object is left out, and has not failed.
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The namespace within each cluster. The default is the context's.
    #[arg(long, short)]
    namespace: Option<String>,
    #[arg(long, short = 'A', conflicts_with_all = ["namespace", "names"])]
    all_namespaces: bool,
    /// Only the objects with these labels.
    #[arg(long, short = 'l', conflicts_with = "names")]
    selector: Option<String>,
    /// Only the objects with these fields, such as status.phase=Failed.
    #[arg(long, value_name = "SELECTOR", conflicts_with = "names")]
    field_selector: Option<String>,
    /// Only this cluster, by its id, its name, or a context's name. It can be repeated.
    #[arg(long = "cluster", value_name = "CLUSTER", value_delimiter = ',')]
    clusters: Vec<String>,
    /// Only the clusters with these labels.
    #[arg(long, value_name = "SELECTOR")]
    cluster_selector: Option<Selector>,
    /// After the objects, show each change in any cluster, until interrupted.
    #[arg(long, short, conflicts_with = "sort_by")]
    watch: bool,
    /// Show whether each object was added, modified or deleted.
    #[arg(long, requires = "watch")]
    output_watch_events: bool,
    #[command(flatten)]
    layout: Layout,
    #[command(flatten)]
    connection: ConnectionFlags,
}

/// A resource as it was typed, and the objects that were named. With no name, all are listed.
struct WantedResource<'a> {
    typed: &'a str,
    names: Vec<&'a str>,
}

impl Get {
    pub async fn run(self) -> CommandResult {
        let wanted = self.wanted()?;
        let client = self.connection.client().await?;
        let progress = ProgressLine;
        progress.show("Asking the clusters what they serve...");
        let mut chosen = Vec::new();
        for name in &self.clusters {
            chosen.push(Filter::default().one(&client, name).await?.id);
        }
        let clusters = self.cluster_parameters(&client, &chosen);
        let query = self.query(&clusters);
        if self.watch {
            drop(progress);
            return self.watch(&client, &wanted, &clusters, query).await;
        }
        let mut answers = Answers::default();
        for WantedResource { typed, names } in &wanted {
            for found in discovery::find(&client, typed, &clusters).await? {
                let names = names.iter().copied().map(Some).chain(names.is_empty().then_some(None));
                for name in names {
                    let target = self.path(&client, &found.resource, name) + &query;
                    let lines = Lines::ask(&client, &target, self.layout.accept()).await?;
                    answers.gather(lines, &found, name, &progress).await?;
                }
            }
        }
        drop(progress);

        let is_one_object = matches!(&wanted[..], [only] if only.names.len() == 1);
        let is_empty = answers.groups.iter().all(|group| group.is_empty());
        let groups = std::mem::take(&mut answers.groups);
        match self.layout.render(groups, self.all_namespaces, is_one_object)? {
            text if text.is_empty() && is_empty && answers.is_whole() => {
                complain("note", "no resources found")
            }
            text => print_exactly(&text)?,
        }
        let is_unnarrowed = self.clusters.is_empty() && self.cluster_selector.is_none();
        let names_one = self.connection.context.is_some_and(|it| client.contexts.contains_key(&it));
        if names_one && is_unnarrowed && answers.heard.len() > 1 {
            complain("note", "--context only leads to the proxy; --cluster picks one cluster");
        }
        answers.report().map(|()| ExitCode::SUCCESS)
    }

    async fn watch(
        &self,
        client: &Client,
        wanted: &[WantedResource<'_>],
        clusters: &str,
        mut query: String,
    ) -> CommandResult {
        const ONLY_ONE: &str = "--watch takes one resource, and at most one name";
        let ([WantedResource { typed, names }], ..=1) = (wanted, wanted[0].names.len()) else {
            return Err(ONLY_ONE.into());
        };
        let found = discovery::find(client, typed, clusters).await?;
        let [Found { resource, .. }] = <[_; 1]>::try_from(found).map_err(|_| ONLY_ONE)?;
        let by_name = |name| format!("&fieldSelector={}", encode(&format!("metadata.name={name}")));
        query.extend(names.first().map(by_name));
        let target = format!("{}{query}&watch=true", self.path(client, &resource, None));
        WatchPrinter::new(&self.layout, resource, self.all_namespaces, self.output_watch_events)
            .run(&self.connection, &target)
            .await?;
        Ok(ExitCode::SUCCESS)
    }

    fn wanted(&self) -> Fallible<Vec<WantedResource<'_>>> {
        let names = self.names.iter().map(String::as_str);
        let wanted = if self.resource.contains('/') {
            if self.all_namespaces || self.selector.is_some() || self.field_selector.is_some() {
                return Err("a name cannot be combined with -A or a selector".into());
            }
            let pairs = [&*self.resource].into_iter().chain(names).map(|pair| {
                pair.split_once('/')
                    .map(|(typed, name)| WantedResource { typed, names: vec![name] })
            });
            pairs.collect::<Option<_>>().ok_or("write every object as RESOURCE/NAME, or none")?
        } else {
            let with_names = |typed| WantedResource { typed, names: names.clone().collect() };
            Vec::from_iter(self.resource.split(',').map(with_names))
        };
        let is_blank =
            |wanted: &WantedResource| wanted.typed.is_empty() || wanted.names.contains(&"");
        if wanted.iter().any(is_blank) || self.namespace.as_deref() == Some("") {
            return Err("a resource, name or namespace cannot be empty".into());
        }
        Ok(wanted)
    }

    /// The parameters of a fleet query that choose its clusters, and say how long each may take.
    fn cluster_parameters(&self, client: &Client, chosen: &[String]) -> String {
        let selector = self.cluster_selector.clone().unwrap_or_default();
        let mut parameters = format!("clusterSelector={}", encode(&selector.to_string()));
        parameters.extend(chosen.iter().map(|id| format!("&clusterId={}", encode(id))));
        let millis = client.timeout.map(|span| span.as_millis().max(1));
        parameters.extend(millis.map(|millis| format!("&clusterTimeout={millis}ms")));
        parameters
    }

    fn path(&self, client: &Client, resource: &Resource, name: Option<&str>) -> String {
        let escape = |segment: &str| utf8_percent_encode(segment, NON_ALPHANUMERIC).to_string();
        let namespace = escape(self.namespace.as_ref().unwrap_or(&client.namespace));
        let path = resource.path(Some(&*namespace).filter(|_| !self.all_namespaces));
        path + &name.map(|name| format!("/{}", escape(name))).unwrap_or_default()
    }

    fn query(&self, clusters: &str) -> String {
        let mut query = format!("?{clusters}");
        for (name, value) in [
            ("labelSelector", self.selector.as_deref()),
            ("fieldSelector", self.field_selector.as_deref()),
            ("includeObject", self.layout.included_object()),
        ] {
            query.extend(value.map(|value| format!("&{name}={}", encode(value))));
        }
        query
    }
}
