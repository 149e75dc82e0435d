//! `fleetgate locks`.

use std::process::ExitCode;

use clap::Args;
use jiff::Timestamp;
use kube::api::ListParams;

use super::{explain, namespace};
use crate::cli::contexts::Contexts;
use crate::cli::output::{complain, table};
use crate::cli::{CommandResult, succeed_with};
use crate::cluster::locks::{BrakeKind, CallerScope, ClusterScope, DeletionBudget, Lock};
use crate::util::text::relative;

const LOCK_HEADINGS: &str = "LOCK STOPS CALLERS CLUSTERS RESOURCES ENDS REASON";
const BUDGET_HEADINGS: &str = "BUDGET ACTION WINDOW CLUSTERS CALLER USED";

#[derive(Args)]
pub struct ListLocks {
    /// The default is every namespace.
    #[arg(long, short, value_parser = namespace)]
    namespace: Option<String>,
    /// The default, taken for kubectl's sake.
    #[arg(long, short = 'A', conflicts_with = "namespace")]
    all_namespaces: bool,
    #[command(flatten)]
    contexts: Contexts,
}

impl ListLocks {
    pub async fn run(self) -> CommandResult {
        let (_, client) = self.contexts.management().await?;
        let list = async |kind: BrakeKind| {
            let api = kind.api(&client, self.namespace.as_deref().unwrap_or_default());
            api.list(&ListParams::default()).await.map_err(|error| explain(&error))
        };
        let (locks, budgets) =
            tokio::try_join!(list(BrakeKind::Lock), list(BrakeKind::DeletionBudget))?;
        let now = Timestamp::now();
        let (mut lock_rows, mut budget_rows) = (Vec::new(), Vec::new());
        for lock in locks {
            lock_rows.push(lock_row(&Lock::read(&lock)?, now));
        }
        for budget in budgets {
            budget_rows.extend(rows_of_budget(&DeletionBudget::read(&budget)?, now));
        }
        let tables = [(LOCK_HEADINGS, lock_rows), (BUDGET_HEADINGS, budget_rows)];
        let tables =
            tables.into_iter().filter(|(_, rows)| !rows.is_empty()).map(|(headings, mut rows)| {
                rows.insert(0, headings.split(' ').map(String::from).collect());
                table(&rows)
            });
        match Vec::from_iter(tables).join("\n\n") {
            text if text.is_empty() => {
                complain("note", "there is no lock and no deletion budget");
                Ok(ExitCode::SUCCESS)
            }
            text => succeed_with(&text),
        }
    }
}

fn lock_row(Lock { status, spec, .. }: &Lock, now: Timestamp) -> Vec<String> {
    let ends =
        |until| format!("{}{}", if until > now { "" } else { "ended " }, relative(until, now));
    vec![
        status.name.clone(),
        status.level.to_string(),
        callers(&spec.callers),
        clusters(&spec.clusters),
        joined(spec.resources.iter().cloned()).unwrap_or("all".into()),
        spec.until.map_or("-".into(), ends),
        status.reason.clone(),
    ]
}

/// A row for each caller that has used some of the budget or is approved.
fn rows_of_budget(budget: &DeletionBudget, now: Timestamp) -> Vec<Vec<String>> {
    let (spec, counts) = (&budget.spec, budget.counts.load());
    let mut uses = Vec::new();
    for (user, used) in counts.by_user(spec, now) {
        uses.push([user.into(), format!("{used}/{}", spec.max_clusters)]);
    }
    for approval in spec.approvals.iter().filter(|approval| approval.until > now) {
        uses.push([
            approval.user.clone(),
            format!("approved, ends {}", relative(approval.until, now)),
        ]);
    }
    if uses.is_empty() {
        uses.push(["-".into(), format!("0/{}", spec.max_clusters)]);
    }
    let name = format!("{}/{}", budget.namespace, budget.name);
    let terms = [name, spec.action.to_string(), spec.window.into(), clusters(&spec.clusters)];
    uses.into_iter().map(|used| terms.iter().cloned().chain(used).collect()).collect()
}

pub fn callers(scope: &CallerScope) -> String {
    let names = |users: &[String], groups: &[String]| {
        joined(users.iter().cloned().chain(groups.iter().map(|group| format!("group:{group}"))))
    };
    let except = names(&scope.except_users, &scope.except_groups).map(|it| format!(" except {it}"));
    names(&scope.users, &scope.groups).unwrap_or("everyone".into()) + &except.unwrap_or_default()
}

pub fn clusters(scope: &ClusterScope) -> String {
    let selector = scope.selector.iter().map(ToString::to_string);
    let parts = Vec::from_iter(selector.chain(joined(scope.ids.iter().cloned())));
    if parts.is_empty() { "all".into() } else { parts.join(" and ") }
}

fn joined(names: impl Iterator<Item = String>) -> Option<String> {
    names.reduce(|all, name| format!("{all},{name}"))
}
