//! `fleetgate publish`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;

use super::CommandResult;
use super::output::{complain, print};
use crate::config::{ConfigFile, PublishConfig};
use crate::publish;
use crate::util::text::printable;

pub const EXAMPLES: &str = "\
It learns of clusters from the proxy's fleet API, and writes pointers to the management cluster.

Examples:
  fleetgate publish --config publish.yaml --dry-run
  fleetgate publish --config publish.yaml";

#[derive(Args)]
pub struct Publish {
    /// A PublishConfig, in YAML or JSON.
    #[arg(long, short, value_name = "FILE")]
    config: PathBuf,
    /// Print what would be written, and exit. The code is 1 if something cannot be read, or a pointer
    /// cannot be made or has a conflict. Rights to write are not tried.
    #[arg(long)]
    dry_run: bool,
}

impl Publish {
    pub async fn run(self) -> CommandResult {
        let config = PublishConfig::load(&self.config)?;
        if !self.dry_run {
            publish::run(config).await?;
            return Ok(ExitCode::SUCCESS);
        }
        let forecast = publish::forecast(config).await?;
        forecast.lines.iter().try_for_each(|line| print(&printable(line)))?;
        forecast.notes.iter().for_each(|note| complain("note", note));
        forecast.faults.iter().for_each(|fault| complain("error", fault));
        if [&forecast.lines, &forecast.notes, &forecast.faults].iter().all(|all| all.is_empty()) {
            complain("note", "every pointer is as it should be");
        }
        Ok(if forecast.faults.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
