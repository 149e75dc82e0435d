//! `fleetgate clusters`.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;

use super::connection::{Client, Connection};
use super::output::{Format, complain, table};
use super::{Fallible, Outcome, describe, succeed_with};
use crate::model::{ClusterId, Selector, SourceKind, State, Status, StatusList};
use crate::util::text::yaml;
use crate::util::text::{excerpt, relative};

pub const EXAMPLES: &str = "\
Lists the clusters that you may use. Through the admin listener, it lists them all.
Exits 1 if the management cluster or a source is down, since the list may then be wrong.

Examples:
  fleetgate clusters --server https://fleetgate.example:8443 --certificate-authority ca.crt --token \"$TOKEN\"
  fleetgate clusters -n team-a -l env=prod -o wide
  fleetgate clusters capi/team-a/prod-1
  kubectl -n fleetgate port-forward service/fleetgate-admin 8080 &
  fleetgate clusters --admin http://localhost:8080";

/// Messages are cut to this length, to keep a row on one line. `clusters ID` shows them whole.
const SHORT_MESSAGE: usize = 100;

#[derive(Args)]
pub struct Clusters {
    /// Show one cluster in full. Its name is enough if no other has it.
    id: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// The default, taken for kubectl's sake.
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<Format>,
    /// Leave out the table's heading.
    #[arg(long)]
    no_headers: bool,
    /// Read an admin listener, which needs no credential.
    #[arg(long, value_name = "URL", conflicts_with = "server")]
    admin: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Args, Default)]
pub struct Filter {
    /// Only the clusters of this namespace.
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// Only the clusters of this source, such as capi.
    #[arg(long, value_parser = SourceKind::parse)]
    pub source: Option<SourceKind>,
    /// Only the clusters with these labels, such as env=prod,tier!=edge.
    #[arg(long, short = 'l')]
    pub selector: Option<Selector>,
}

impl Clusters {
    pub async fn run(self) -> Outcome {
        let admin = self.admin.as_deref().map(Connection::to_admin);
        let client = admin.as_ref().unwrap_or(&self.connection).client().await?;
        let list = match &self.id {
            Some(id) => StatusList {
                items: vec![self.filter.one(&client, id).await?],
                ..StatusList::default()
            },
            None => self.filter.list(&client).await?,
        };
        let code = self.print(&list)?;
        // Print the replica's own faults after the table, where they will be seen.
        let faults = list.own_faults();
        faults.iter().for_each(|fault| complain("error", fault));
        Ok(if faults.is_empty() { code } else { ExitCode::FAILURE })
    }

    fn print(&self, list: &StatusList) -> Outcome {
        let items = &list.items;
        let now = Timestamp::now();
        let named = self.id.as_ref().and(items.first());
        let text = match (self.output, named) {
            (Some(Format::Json), Some(one)) => serde_json::to_string_pretty(one)?,
            (Some(Format::Json), None) => serde_json::to_string_pretty(list)?,
            (Some(Format::Yaml), Some(one)) => yaml::write(one)?,
            (Some(Format::Yaml), None) => yaml::write(list)?,
            (None, Some(one)) => describe::status(one, &one.state.to_string(), now),
            _ if items.is_empty() => {
                complain("note", "no cluster that you may use matches");
                return Ok(ExitCode::SUCCESS);
            }
            (Some(Format::Name), _) => {
                table(&Vec::from_iter(items.iter().map(|status| vec![status.id.clone()])))
            }
            (format, _) => table(&rows(items, format.is_some(), now)[self.no_headers.into()..]),
        };
        succeed_with(text.trim_end())
    }
}

impl Filter {
    pub async fn all(&self, client: &Client) -> Fallible<Vec<Status>> {
        Ok(self.list(client).await?.items)
    }

    async fn list(&self, client: &Client) -> Fallible<StatusList> {
        let selector = self.selector.clone().unwrap_or_default();
        let path = match client.is_admin_listener() {
            true => "/health".into(),
            false => format!(
                "/fleet/v1/clusters?labelSelector={}&source={}&namespace={}",
                encode(&selector.to_string()),
                self.source.map_or("", SourceKind::as_str),
                encode(self.namespace.as_deref().unwrap_or_default()),
            ),
        };
        let mut list = client.get::<StatusList>(&path).await?;
        if self.selector.is_some() && list.items.iter().any(|status| status.url.is_none()) {
            return Err(
                "the admin listener shows labels only through a port-forward, or with adminDetails"
                    .into(),
            );
        }
        let is_within = |status: &Status| {
            let part = |index| status.id.split('/').nth(index);
            self.source.is_none_or(|wanted| part(0) == Some(wanted.as_str()))
                && self.namespace.as_deref().is_none_or(|wanted| part(1) == Some(wanted))
        };
        list.items.retain(|status| is_within(status) && selector.matches(&status.labels));
        list.sources.retain(|status| status.overlaps(self.source, self.namespace.as_deref()));
        Ok(list)
    }

    /// Finds one cluster by its id, or by a name that no other cluster has.
    pub async fn one(&self, client: &Client, name: &str) -> Fallible<Status> {
        if name.contains('/') && !client.is_admin_listener() {
            return client.get(&format!("/fleet/v1/clusters/{}", ClusterId::parse(name)?)).await;
        }
        let list = self.list(client).await?;
        let faults = list.own_faults();
        let mut items = list.items;
        items.retain(|status| status.id == name || status.id.rsplit('/').next() == Some(name));
        match <[Status; 1]>::try_from(items) {
            Ok([only]) => Ok(only),
            Err(items) if items.is_empty() && !faults.is_empty() => {
                Err(format!("cluster {name} is not known, but {}", faults.join("; ")).into())
            }
            Err(items) if items.is_empty() => Err(format!("you may use no cluster {name}").into()),
            Err(items) => {
                let ids = Vec::from_iter(items.into_iter().take(10).map(|status| status.id));
                Err(format!("several clusters are named {name}; choose from {}", ids.join(", "))
                    .into())
            }
        }
    }
}

pub fn encode(value: &str) -> String {
    form_urlencoded::byte_serialize(value.as_bytes()).collect()
}

fn rows(items: &[Status], is_wide: bool, now: Timestamp) -> Vec<Vec<String>> {
    let row = |status: &Status| {
        let credential = &status.credential;
        let list = |items: Vec<String>| Some(items.join(","));
        let fault = Some(&status.message).filter(|_| status.state != State::Healthy);
        let limit = if is_wide { usize::MAX } else { SHORT_MESSAGE };
        let mut cells = vec![
            Some(status.id.clone()),
            Some(status.state.to_string()),
            status.stage.map(|stage| stage.to_string()),
            status.version.clone(),
            credential.expires_at.map(|at| relative(at, now)),
            list(status.warnings.iter().map(|warning| warning.reason.to_string()).collect()),
        ];
        if is_wide {
            let labels = status.labels.iter().map(|(key, value)| format!("{key}={value}"));
            cells.extend([
                status.server.clone(),
                credential.secret.clone(),
                credential.key.clone(),
                list(labels.collect()),
            ]);
        }
        let cell =
            |cell: Option<String>| cell.filter(|text| !text.is_empty()).unwrap_or("-".into());
        cells.into_iter().map(cell).chain(fault.map(|text| excerpt(text, limit))).collect()
    };
    let wide = if is_wide { "SERVER SECRET KEY LABELS" } else { "" };
    let heading = format!("CLUSTER STATE STAGE VERSION EXPIRES WARNINGS {wide} MESSAGE");
    let heading = heading.split_whitespace().map(String::from).collect();
    [heading].into_iter().chain(items.iter().map(row)).collect()
}
