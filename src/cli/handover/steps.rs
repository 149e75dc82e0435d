//! The steps that move one cluster.

use std::time::Duration;

use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::ManagerRules;
use super::findings::HandoverFindings;
use super::inventory::Inventory;
use super::moving::{ClusterMove, Side, Stand};
use crate::cli::Fallible;
use crate::cli::output::print;
use crate::model::{ClusterId, names};

pub struct Mover<'a> {
    pub inventory: &'a Inventory,
    pub is_back: bool,
    pub timeout: Duration,
}

impl Mover<'_> {
    /// Returns the cluster as it was checked, unless it cannot be read.
    pub async fn check<M: ManagerRules>(
        &self,
        id: &ClusterId,
        findings: &mut HandoverFindings,
    ) -> Option<ClusterMove> {
        let cluster = ClusterMove::read::<M>(self.inventory, id, self.is_back);
        let cluster =
            cluster.map_err(|cause| findings.add(id, &"The cluster", &cause, None)).ok()?;
        cluster.check::<M>(findings);
        // A cluster that has already moved is not written to, so it no longer needs LeavePolicies.
        if cluster.stand != cluster.goal() {
            M::check(self.inventory, &cluster, findings).await;
        }
        Some(cluster)
    }

    pub async fn move_cluster<M: ManagerRules>(&self, id: &ClusterId) -> Fallible<()> {
        let (say, manager) = (|step: &str| print(&format!("{id}: {step}")), M::NAME);
        let [from, to] =
            if self.is_back { ["pointer", "original"] } else { ["original", "pointer"] };
        say(&format!("waiting for the {to} to be ready"))?;
        self.until::<M, _>(id, |_, _, destination| match M::is_ready(&destination.object) {
            true => Ok(()),
            false => Err(format!("{} is not ready; see its status", destination.object)),
        })
        .await?;

        // The clusters before this one may have taken hours.
        self.inventory.forget_lists();
        let mut findings = HandoverFindings::default();
        let Some(cluster) =
            self.check::<M>(id, &mut findings).await.filter(|_| findings.is_empty())
        else {
            findings.print()?;
            return Err("it is no longer safe to move".into());
        };
        let mut deployed = 0;
        if cluster.stand != cluster.goal() {
            deployed = M::deployments(self.inventory, cluster.source()).len();
            self.label(&cluster, Stand::Pending).await?;
            say(&format!("waiting for {manager} to let go of the {from}"))?;
            let released = self.until::<M, _>(id, |now, source, _| {
                has_label(now, Stand::Pending)?;
                match M::deployments(self.inventory, source).first() {
                    Some((record, _)) => Err(format!("{record} still exists; see {manager}'s log")),
                    None => Ok(()),
                }
            });
            self.label(&released.await?, cluster.goal()).await?;
        }
        say(&format!("waiting for {manager} to take over the {to}"))?;
        self.until::<M, _>(id, |now, _, destination| {
            has_label(now, now.goal())?;
            let records = M::deployments(self.inventory, destination);
            if let Some(awaited) = M::awaited(self.inventory, destination) {
                return Err(format!("{awaited} has not come to the {to}; see {manager}'s log"));
            }
            match records.iter().find(|(_, is_done)| !is_done) {
                Some((record, _)) => Err(format!("{record} is not deployed; see its status")),
                None if records.len() < deployed => Err(format!(
                    "{manager} has taken over only {} of {deployed} deployments",
                    records.len()
                )),
                None => Ok(()),
            }
        })
        .await?;
        Ok(say(&format!("{manager} now uses the {to}"))?)
    }

    /// Waits until `check` passes. It gets the cluster with its source and its destination.
    async fn until<M: ManagerRules, C>(&self, id: &ClusterId, check: C) -> Fallible<ClusterMove>
    where
        C: Fn(&ClusterMove, &Side, &Side) -> Result<(), String>,
    {
        let look = || {
            let cluster = ClusterMove::read::<M>(self.inventory, id, self.is_back);
            let cluster = cluster.map_err(|cause| format!("the cluster {cause}"))?;
            let (source, destination) = cluster.sides().ok_or("the cluster has no pointer")?;
            check(&cluster, source, destination).map(|()| cluster)
        };
        self.inventory.until(self.timeout, look).await
    }

    async fn label(&self, cluster: &ClusterMove, stand: Stand) -> Fallible<()> {
        let original = &cluster.original.object;
        let api = self.inventory.api(original.kind, original.namespace()).await?;
        let api = api.ok_or_else(|| format!("{original} is gone"))?;
        // With the UID, the patch fails on another object of the same name.
        let metadata = json!({"uid": original["metadata"]["uid"], "labels": {names::HANDED_OVER: stand.label()}});
        let options =
            PatchParams { field_manager: Some("fleetgate-handover".into()), ..Default::default() };
        let patch = Patch::Merge(json!({"metadata": metadata}));
        let outcome =
            self.inventory.management.call(api.patch(original.name(), &options, &patch)).await;
        Ok(outcome.map(drop).map_err(|error| format!("cannot label {original}: {error}"))?)
    }
}

/// Fails until the original has the label, and the publisher has made the pointer follow it.
fn has_label(cluster: &ClusterMove, stand: Stand) -> Result<(), String> {
    if cluster.stand != stand {
        return Err(format!("something else has changed the label {}", names::HANDED_OVER));
    }
    if cluster.is_pointer_labelled() != (stand == Stand::OnPointer) {
        return Err("the pointer's labels have not followed; see the publisher's log".into());
    }
    Ok(())
}
