//! `fleetgate handover`: moves clusters between their originals and their pointers.
//!
//! All that it ever writes is one label on each original, and that label is all of its state. So a run
//! that is killed is finished by the next.

mod argocd;
mod findings;
mod inventory;
mod moving;
mod selection;
mod steps;
mod sveltos;
mod templates;

use std::cell::Cell;
use std::num::NonZeroU8;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, ValueEnum};
use futures_util::{StreamExt, stream};

use super::contexts::Contexts;
use super::output::{complain, print};
use super::{CommandResult, Fallible, succeed_with};
use crate::config::{ManagementSettings, Timeout};
use crate::model::{ClusterId, InvalidValue, Labels, Selector, SourceKind, names};
use crate::net::management::Management;
use argocd::ArgocdRules;
use findings::HandoverFindings;
use inventory::{Inventory, Stored, WatchedKind};
use moving::{ClusterMove, Side, pointers_at};
use steps::Mover;
use sveltos::SveltosRules;

pub const EXAMPLES: &str = "\
It first checks every object that selects or names the clusters. If anything would go wrong, it
changes nothing, prints each cause with its remedy, and exits with 1. It is safe to run again.

Examples:
  fleetgate handover sveltos --dry-run
  fleetgate handover sveltos capi/team-a/prod-1
  fleetgate handover argocd -l env=prod --parallel 5
  fleetgate handover argocd argocd/argocd/prod-1 --back";

#[derive(Args)]
pub struct Handover {
    manager: ManagerName,
    /// The clusters to move. With no id and no selector, it moves all that have a pointer.
    #[arg(value_name = "ID", value_parser = ClusterId::parse)]
    ids: Vec<ClusterId>,
    /// The labels of the clusters to move.
    #[arg(long, short = 'l', conflicts_with = "ids")]
    selector: Option<Selector>,
    /// Move them from their pointers back to their originals.
    #[arg(long)]
    back: bool,
    /// Make the checks, and change nothing.
    #[arg(long)]
    dry_run: bool,
    /// How many clusters move at once.
    #[arg(long, value_name = "N", default_value = "1")]
    parallel: NonZeroU8,
    /// How long to wait for the manager at each step.
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = timeout)]
    timeout: Duration,
    #[command(flatten)]
    contexts: Contexts,
}

#[derive(Clone, Copy, ValueEnum)]
enum ManagerName {
    Sveltos,
    Argocd,
}

/// What differs between the fleet managers.
trait ManagerRules {
    const NAME: &str;
    const KINDS: &[&WatchedKind];
    /// Those of its kinds that stand for clusters, each with the source of its ids.
    const CLUSTER_KINDS: &[(SourceKind, &WatchedKind)];
    /// The labels of every pointer, beside its target's.
    const POINTER_LABELS: &[(&str, &str)] = &[];

    /// Those of a cluster's labels that the manager writes itself, and so will write on the other side.
    fn own_labels(_inventory: &Inventory, _labels: &Labels) -> Labels {
        Labels::new()
    }

    fn is_paused(cluster: &Stored) -> bool;

    /// Whether the manager can act on the cluster through this object.
    fn is_ready(_cluster: &Stored) -> bool {
        true
    }

    async fn check(inventory: &Inventory, cluster: &ClusterMove, findings: &mut HandoverFindings);

    /// The manager's record of each thing that it deploys through one side, and whether that is done.
    fn deployments(inventory: &Inventory, side: &Side) -> Vec<(Stored, bool)>;

    /// An object that selects this side, and for which the manager has no such record yet.
    fn awaited(inventory: &Inventory, side: &Side) -> Option<Stored>;
}

impl Handover {
    pub async fn run(self) -> CommandResult {
        match self.manager {
            ManagerName::Sveltos => self.run_for::<SveltosRules>().await,
            ManagerName::Argocd => self.run_for::<ArgocdRules>().await,
        }
    }

    async fn run_for<M: ManagerRules>(&self) -> CommandResult {
        let (_, client) = self.contexts.management().await?;
        let settings = ManagementSettings { timeout: Timeout::secs(30), ..Default::default() };
        let inventory = Inventory::new(Management::new(client, Default::default(), &settings));
        inventory.while_following(M::KINDS, self.check_and_move::<M>(&inventory)).await
    }

    async fn check_and_move<M: ManagerRules>(&self, inventory: &Inventory) -> CommandResult {
        let ids = self.selected::<M>(inventory)?;
        let mover = Mover { inventory, is_back: self.back, timeout: self.timeout };
        let mut findings = HandoverFindings::default();
        for id in &ids {
            mover.check::<M>(id, &mut findings).await;
        }
        if !findings.is_empty() {
            findings.print()?;
            return Err("nothing was changed; mend the above, and run this again".into());
        }
        let (count, place) = (ids.len(), if self.back { "off the proxy" } else { "on the proxy" });
        let clusters = if count == 1 { "1 cluster".into() } else { format!("{count} clusters") };
        if self.dry_run {
            ids.iter().try_for_each(|id| print(&format!("{id}: safe to move")))?;
            return succeed_with(&format!("{clusters} would be {place} (dry run)"));
        }

        // Moves that are under way are finished after a failure, so that none is left halfway.
        let (moved, has_failed) = (Cell::new(0), Cell::new(false));
        let move_one = async |id| match mover.move_cluster::<M>(id).await {
            Ok(()) => moved.set(moved.get() + 1),
            Err(error) => {
                complain("error", &format!("{id}: {error}"));
                has_failed.set(true);
            }
        };
        let due = stream::iter(ids.iter().take_while(|_| !has_failed.get()));
        due.for_each_concurrent(usize::from(self.parallel.get()), move_one).await;
        if has_failed.get() {
            let other_way = if self.back { "without" } else { "with" };
            return Err(format!(
                "stopped with {} of {clusters} {place}; run this again to go on, or {other_way} \
                 --back to undo it",
                moved.get()
            )
            .into());
        }
        print(&format!("{clusters} {place}"))?;
        let label = names::HANDED_OVER;
        complain(
            "note",
            &format!("if the originals come from Git, make the same change to {label} there"),
        );
        Ok(ExitCode::SUCCESS)
    }

    fn selected<M: ManagerRules>(&self, inventory: &Inventory) -> Fallible<Vec<ClusterId>> {
        let mut ids = self.ids.clone();
        if ids.is_empty() {
            let clusters = M::CLUSTER_KINDS.iter().flat_map(|&(source, kind)| {
                inventory.all(kind).into_iter().filter_map(move |it| {
                    Some((ClusterId::new(source, it.namespace(), it.name()).ok()?, it))
                })
            });
            let (pointers, mut originals): (Vec<_>, Vec<_>) =
                clusters.partition(|(_, it)| it.points_at().is_some());
            match &self.selector {
                Some(selector) => originals.retain(|(_, it)| selector.matches(&it.labels())),
                // Before anything is published, a dry run checks every cluster.
                None if pointers.is_empty() => {}
                None => originals.retain(|(id, _)| !pointers_at::<M>(inventory, id).is_empty()),
            }
            ids.extend(originals.into_iter().map(|(id, _)| id));
        }
        let mut seen = std::collections::BTreeSet::new();
        ids.retain(|id| seen.insert(id.clone()));
        if ids.is_empty() {
            return Err(format!(
                "{} has no such cluster of its own in this management cluster",
                M::NAME
            )
            .into());
        }
        Ok(ids)
    }
}

fn timeout(text: &str) -> Result<Duration, InvalidValue> {
    Timeout::try_from(text.to_owned()).map(Timeout::get)
}
