//! `fleetgate clusters`.

use std::process::ExitCode;

use clap::{Args, ValueEnum};
use jiff::Timestamp;

use super::connection::ConnectionFlags;
use super::filter::Filter;
use super::output::{complain, table};
use super::{CommandResult, describe, succeed_with};
use crate::model::{State, Status, StatusList};
use crate::util::text::{excerpt, relative, span, yaml};

pub const EXAMPLES: &str = "\
Lists the clusters that you may use. Through the admin listener, it lists them all.
Exits 1 if the management cluster or a source is down, since the list may then be wrong.

Examples:
  fleetgate clusters --server https://fleetgate.example:8443 --certificate-authority ca.crt --token \"$TOKEN\"
  fleetgate clusters -n team-a -l env=prod -o wide
  fleetgate clusters --state unhealthy,invalid,warning
  fleetgate clusters capi/team-a/prod-1
  kubectl -n fleetgate port-forward service/fleetgate-admin 8080 &
  fleetgate clusters --admin http://localhost:8080";

/// Messages are cut to this length, to keep a row on one line. `clusters ID` shows them whole.
const SHORT_MESSAGE: usize = 100;

#[derive(Args)]
pub struct ClustersCommand {
    /// Show one cluster in full. Its name, or that of a context for it, is enough.
    id: Option<String>,
    #[command(flatten)]
    filter: Filter,
    /// Only the clusters in these states: healthy, unhealthy, invalid or pending. `warning` adds
    /// those that have a warning, in any state.
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = state, conflicts_with = "id")]
    states: Vec<WantedState>,
    /// The default, taken for kubectl's sake.
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<ClustersFormat>,
    /// Leave out the table's heading.
    #[arg(long)]
    no_headers: bool,
    /// Read an admin listener, which needs no credential.
    #[arg(long, value_name = "URL", conflicts_with = "server")]
    admin: Option<String>,
    #[command(flatten)]
    connection: ConnectionFlags,
}

#[derive(Clone, Copy, ValueEnum)]
enum ClustersFormat {
    Wide,
    Json,
    Yaml,
    Name,
}

/// A value of `--state`.
#[derive(Clone, Copy)]
enum WantedState {
    State(State),
    Warning,
}

impl ClustersCommand {
    pub async fn run(self) -> CommandResult {
        let mut admin = self.admin.as_deref().map(ConnectionFlags::to_admin);
        admin.iter_mut().for_each(|admin| admin.request_timeout = self.connection.request_timeout);
        let client = admin.as_ref().unwrap_or(&self.connection).client().await?;
        let mut list = match &self.id {
            Some(id) => StatusList {
                items: vec![self.filter.one(&client, id).await?],
                ..StatusList::default()
            },
            None => self.filter.list(&client).await?,
        };
        let count = count(&list.items, self.states.is_empty());
        list.items.retain(|status| self.wants(status));
        let code = self.print(&list)?;
        if self.id.is_none() && matches!(self.output, None | Some(ClustersFormat::Wide)) {
            count.iter().for_each(|count| complain("note", count));
        }
        // Print the replica's own faults after the table, where they will be seen.
        let faults = list.own_faults();
        faults.iter().for_each(|fault| complain("error", fault));
        Ok(if faults.is_empty() { code } else { ExitCode::FAILURE })
    }

    fn wants(&self, status: &Status) -> bool {
        let matches = |wanted: &WantedState| match wanted {
            WantedState::State(state) => status.state == *state,
            WantedState::Warning => !status.warnings.is_empty(),
        };
        self.states.is_empty() || self.states.iter().any(matches)
    }

    fn print(&self, list: &StatusList) -> CommandResult {
        let items = &list.items;
        let now = Timestamp::now();
        let named = self.id.as_ref().and(items.first());
        let text = match (self.output, named) {
            (Some(ClustersFormat::Json), Some(one)) => serde_json::to_string_pretty(one)?,
            (Some(ClustersFormat::Json), None) => serde_json::to_string_pretty(list)?,
            (Some(ClustersFormat::Yaml), Some(one)) => yaml::write(one)?,
            (Some(ClustersFormat::Yaml), None) => yaml::write(list)?,
            (None, Some(one)) => describe::status(one, &one.state.to_string(), now),
            _ if items.is_empty() => {
                let note = match self.admin {
                    Some(_) => "no cluster was found",
                    None => "no cluster that you may use matches",
                };
                complain("note", note);
                return Ok(ExitCode::SUCCESS);
            }
            (Some(ClustersFormat::Name), _) => {
                table(&Vec::from_iter(items.iter().map(|status| vec![status.id.clone()])))
            }
            (format, _) => table(&rows(items, format.is_some(), now)[self.no_headers.into()..]),
        };
        succeed_with(text.trim_end())
    }
}

fn state(text: &str) -> Result<WantedState, &'static str> {
    match &*text.to_lowercase() {
        "warning" | "warnings" => Ok(WantedState::Warning),
        state => serde_json::from_value(state.into())
            .map(WantedState::State)
            .map_err(|_| "expected healthy, unhealthy, invalid, pending or warning"),
    }
}

/// A line that counts the faults, unless there is no cluster.
fn count(items: &[Status], is_unfiltered: bool) -> Option<String> {
    let in_state = |state| items.iter().filter(|status| status.state == state).count();
    let [unhealthy, invalid] = [State::Unhealthy, State::Invalid].map(in_state);
    let warned = items.iter().filter(|status| !status.warnings.is_empty()).count();
    let clusters = match items.len() {
        0 => return None,
        1 => "1 cluster".into(),
        all => format!("{all} clusters"),
    };
    let advice = if is_unfiltered && unhealthy + invalid + warned > 0 {
        "; --state unhealthy,invalid,warning lists only those"
    } else {
        ""
    };
    let locked = match items.iter().filter(|status| !status.locks.is_empty()).count() {
        0 => String::new(),
        locked => format!(", {locked} with locks"),
    };
    Some(format!(
        "{clusters}: {unhealthy} unhealthy, {invalid} invalid, {warned} with warnings{locked}{advice}"
    ))
}

fn rows(items: &[Status], is_wide: bool, now: Timestamp) -> Vec<Vec<String>> {
    let row = |status: &Status| {
        let credential = &status.credential;
        let list = |items: Vec<String>| Some(items.join(","));
        let fault = Some(&status.message).filter(|_| status.state != State::Healthy);
        let fault = fault.or(status.warnings.first().map(|warning| &warning.message));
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
        cells.push(status.since.map(|since| span(since, now)));
        let cell =
            |cell: Option<String>| cell.filter(|text| !text.is_empty()).unwrap_or("-".into());
        cells.into_iter().map(cell).chain(fault.map(|text| excerpt(text, limit))).collect()
    };
    let wide = if is_wide { "SERVER SECRET KEY LABELS" } else { "" };
    let heading = format!("CLUSTER STATE STAGE VERSION EXPIRES WARNINGS {wide} DURATION MESSAGE");
    let heading = heading.split_whitespace().map(String::from).collect();
    [heading].into_iter().chain(items.iter().map(row)).collect()
}
