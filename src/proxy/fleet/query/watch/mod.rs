//! One watch across many clusters. Each cluster that is in it has a task, which lists its objects and
//! then follows them. No object is kept.

mod follower;
mod lines;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::page::PageError;
use super::{OutputLines, Query};
use crate::cluster::registry::Cluster;
use crate::model::{ClusterId, Refusal};
use crate::net::budget::{Charge, Need};
use crate::net::wire::Broken;
use crate::proxy::fleet::membership::{Membership, Sighting};
use crate::proxy::fleet::output::ReplyWriter;
use follower::Follower;
use lines::Mark;

/// The memory of one cluster's task and entries. The pipeline charges for its watch.
const FOLLOWER_COST: usize = 4 << 10;

struct FollowedCluster {
    cluster: Arc<Cluster>,
    task: AbortOnDropHandle<()>,
    _charge: Charge,
}

impl Query {
    /// Writes the clusters' lines until the watch is over. Dropping this ends every cluster's watch.
    pub async fn watch_all(
        self: Arc<Self>,
        membership: Membership,
        mut ready: mpsc::Receiver<OutputLines>,
        output: ReplyWriter,
    ) -> Result<(), Broken> {
        let mut following = pin!(self.follow_members(membership));
        let outcome = loop {
            tokio::select! {
                outcome = &mut following => break outcome,
                Some(lines) = ready.recv() => output.send(lines.into_bytes()).await?,
            }
        };
        let Err(refusal) = outcome else { return output.finish("").await };
        self.fleet.pipeline.count_refusal(&refusal);
        output.finish(&format!("{}\n", json!({"error": PageError::from(refusal)}))).await
    }

    /// Keeps a task for each cluster that is in the watch.
    async fn follow_members(self: &Arc<Self>, mut membership: Membership) -> Result<(), Refusal> {
        let mut followed = HashMap::<ClusterId, FollowedCluster>::new();
        while let Some(sighting) = membership.next().await? {
            let (id, member) = match sighting {
                Sighting::Member(cluster) => (cluster.id.clone(), Some(cluster)),
                Sighting::Left(id) => (id, None),
            };
            // An id that was removed and added again between two looks leaves, and then joins.
            if followed
                .get(&id)
                .zip(member.as_ref())
                .is_some_and(|(it, now)| Arc::ptr_eq(&it.cluster, now))
            {
                continue;
            }
            if let Some(FollowedCluster { task, .. }) = followed.remove(&id) {
                // Wait for the task to end, so that none of its lines comes after GONE.
                task.abort();
                let _ = task.await;
                self.say(Mark::Gone.line(&id)).await;
            }
            if let Some(cluster) = member {
                let charge = self.account.charge(FOLLOWER_COST, Need::NewWork)?;
                let task = tokio::spawn(Follower::new(self.clone(), cluster.clone()).run());
                let task = AbortOnDropHandle::new(task);
                followed.insert(id, FollowedCluster { cluster, task, _charge: charge });
            }
        }
        Ok(())
    }
}
