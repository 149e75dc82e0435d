//! `fleetgate approve`.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, DynamicObject, ListParams, Patch, PatchParams};
use serde_json::json;

use super::unlock::lift;
use super::{BrakePlace, explain, from_now, object_name};
use crate::cli::output::print;
use crate::cli::writer::ATTEMPTS;
use crate::cli::{CommandResult, Fallible};
use crate::cluster::locks::{Approval, BudgetSpec, LockSpec, spec_of};
use crate::model::names;
use crate::net::management::status_code;

pub const APPROVE_EXAMPLES: &str = "\
This adds to the budget's spec.approvals, and lifts any lock that the budget has put on the user.

Example:
  fleetgate approve prod --user system:serviceaccount:ops:deployer --for 30m --reason CHG-7";

#[derive(Args)]
pub struct Approve {
    /// The DeletionBudget.
    #[arg(value_parser = object_name)]
    budget: String,
    /// The user whose deletions are not counted.
    #[arg(long, value_name = "NAME")]
    user: String,
    /// For how long, such as 30m.
    #[arg(long = "for", value_name = "DURATION", value_parser = from_now)]
    until: Timestamp,
    /// Why.
    #[arg(long, value_name = "TEXT")]
    reason: String,
    #[command(flatten)]
    place: BrakePlace,
}

impl Approve {
    pub async fn run(self) -> CommandResult {
        let (namespace, name) = self.place.split(&self.budget);
        let [locks, budgets] = self.place.apis(namespace).await?;
        self.add_approval(&budgets, name).await?;
        let Self { user, until, .. } = &self;
        print(&format!(
            "the deletion budget {namespace}/{name} does not count {user} until {until}"
        ))?;

        let its_own = ListParams::default().labels(&format!("{}={name}", names::BUDGET));
        for lock in locks.list(&its_own).await.map_err(|error| explain(&error))? {
            if spec_of(&lock).is_ok_and(|spec: LockSpec| spec.callers.users == [user.as_str()]) {
                lift(&locks, namespace, &lock.name_any()).await?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Replaces any earlier approval of the user, and drops those that are over.
    async fn add_approval(&self, budgets: &Api<DynamicObject>, name: &str) -> Fallible<()> {
        for _ in 0..ATTEMPTS {
            let budget = budgets.get(name).await.map_err(|error| explain(&error))?;
            let BudgetSpec { mut approvals, .. } = spec_of(&budget)?;
            approvals.retain(|other| other.user != self.user && other.until > Timestamp::now());
            let (user, reason) = (self.user.clone(), self.reason.clone());
            approvals.push(Approval { user, until: self.until, reason });
            let metadata = json!({"resourceVersion": budget.resource_version()});
            let patch =
                Patch::Merge(json!({"metadata": metadata, "spec": {"approvals": approvals}}));
            match budgets.patch(name, &PatchParams::default(), &patch).await {
                Err(error) if status_code(&error) == Some(409) => {}
                outcome => return Ok(outcome.map(drop).map_err(|error| explain(&error))?),
            }
        }
        Err(format!("the deletion budget {name} keeps changing; try again").into())
    }
}
