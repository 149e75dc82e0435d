//! `fleetgate top`.

use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::connection::ConnectionFlags;
use super::filter::Filter;
use super::output::{complain, print, table};
use super::{CommandResult, succeed_with};
use crate::model::TrafficReport;
use crate::util::text::yaml;

pub const EXAMPLES: &str = "\
Shows the last one to two minutes, as one replica saw them. An error is any reply with a code of
400 or more. SENT is the bodies of the caller's requests, and RECEIVED those of its replies.

Examples:
  kubectl -n fleetgate port-forward service/fleetgate-admin 8080 &
  fleetgate top
  fleetgate top --cluster capi/team-a/prod-1";

#[derive(Args)]
pub struct Top {
    /// Only the callers of this cluster. Its name is enough if no other has it.
    #[arg(long, value_name = "ID")]
    cluster: Option<String>,
    /// The proxy's admin listener.
    #[arg(long, value_name = "URL", default_value = "http://localhost:8080")]
    admin: String,
    /// How many callers to show, up to 100.
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    limit: usize,
    #[arg(long, short, value_name = "FORMAT")]
    output: Option<TopFormat>,
    /// Leave out the table's heading.
    #[arg(long)]
    no_headers: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum TopFormat {
    Json,
    Yaml,
}

impl Top {
    pub async fn run(self) -> CommandResult {
        let client = ConnectionFlags::to_admin(&self.admin).client().await?;
        let path = match &self.cluster {
            Some(name) => format!("/callers/{}", Filter::default().one(&client, name).await?.id),
            None => "/callers".into(),
        };
        let mut report: TrafficReport = client.get(&path).await?;
        report.items.truncate(self.limit);
        match self.output {
            Some(TopFormat::Json) => return succeed_with(&serde_json::to_string_pretty(&report)?),
            Some(TopFormat::Yaml) => return succeed_with(yaml::write(&report)?.trim_end()),
            None if report.items.is_empty() => {}
            None => {
                let heading = TrafficReport::HEADINGS.map(str::to_uppercase);
                let rows = [heading].into_iter().chain(report.rows()).skip(self.no_headers.into());
                print(&table(&Vec::from_iter(rows.map(Vec::from))))?;
            }
        }
        let TrafficReport { total, seconds, .. } = report;
        complain("note", &format!("{} requests in the last {seconds} seconds", total.requests));
        Ok(ExitCode::SUCCESS)
    }
}
