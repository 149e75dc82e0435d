//! `/fleet/v1/clusters?watch=true`: the clusters that the caller may use, and then each change.
//!
//! A watch keeps no queue of events. It learns which cluster to look at, and reports how that
//! differs from what it last said, so a slow reader skips states and costs no more memory. A round
//! at each `authorization.recheckInterval` finds what nothing announces: tokens and grants that have
//! ended, and grants that have begun.

mod events;
mod forbidden;

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::output::ReplyWriter;
use super::selection::{Selection, flag, parameter};
use super::{FleetApi, Visibility};
use crate::cluster::registry::Cluster;
use crate::model::{ClusterId, Refusal};
use crate::net::budget::OverBudget;
use crate::net::wire::Broken;
use crate::proxy::access::Caller;
use events::Reported;
use forbidden::ForbiddenClusters;

/// How many forbidden clusters are asked about again in each round.
const FORBIDDEN_PER_ROUND: usize = 100;

pub struct FleetWatch {
    fleet: &'static FleetApi,
    caller: Arc<Caller>,
    selection: Selection,
    wants_bookmark: bool,
    deadline: Option<Instant>,
    changes: broadcast::Receiver<ClusterId>,
    reported: Reported,
    forbidden: ForbiddenClusters,
    /// The clusters that the present round has yet to look at.
    unchecked: BTreeSet<ClusterId>,
    /// How many forbidden clusters the present round has yet to ask about.
    forbidden_left: usize,
    next_round: Instant,
}

#[derive(derive_more::From)]
enum WatchStop {
    #[from(Refusal, OverBudget)]
    Refused(Refusal),
    #[from]
    Broken(Broken),
}

impl FleetWatch {
    /// Fails as a list would, before any header is sent.
    pub async fn begin(
        fleet: &'static FleetApi,
        caller: Arc<Caller>,
        query: &str,
    ) -> Result<Self, Refusal> {
        let selection = fleet.selection(query, Selection::OF_LIST)?;
        let wants_bookmark =
            flag(query, "sendInitialEvents")? || flag(query, "allowWatchBookmarks")?;
        let seconds = parameter(query, "timeoutSeconds", str::parse::<u32>)?.unwrap_or(0);
        parameter(query, "resourceVersion", |version| match version {
            "0" => Ok(()),
            _ => Err("the fleet has no versions; leave it out, and begin with the present state"),
        })?;

        // Subscribe first, so that no change falls between the list and the watch.
        let changes = fleet.pipeline.registry.changes();
        let selected = fleet.select(&caller, &selection).await?;
        let account = fleet.pipeline.budget.caller(caller.user_key());
        let mut forbidden = ForbiddenClusters::new(&account);
        for id in selected.forbidden {
            forbidden.add_last(id)?;
        }
        Ok(Self {
            caller,
            selection,
            wants_bookmark,
            deadline: (seconds > 0).then(|| Instant::now() + Duration::from_secs(seconds.into())),
            changes,
            reported: Reported::new(&account),
            forbidden,
            unchecked: selected.usable.iter().map(|cluster| cluster.id.clone()).collect(),
            forbidden_left: 0,
            next_round: Instant::now() + fleet.recheck_interval,
            fleet,
        })
    }

    pub async fn run(mut self, mut output: ReplyWriter) -> Result<(), Broken> {
        match self.report(&mut output).await {
            Ok(()) => output.finish("").await,
            Err(WatchStop::Refused(refusal)) => {
                self.fleet.pipeline.count_refusal(&refusal);
                output.finish(&refusal.to_event()).await
            }
            Err(WatchStop::Broken(broken)) => Err(broken),
        }
    }

    /// Returns at the timeout or at a shutdown, and only between two events after the initial ones.
    async fn report(&mut self, output: &mut ReplyWriter) -> Result<(), WatchStop> {
        let mut over = pin!(until_over(self.fleet, self.deadline));
        while let Some(id) = self.unchecked.pop_first() {
            self.recheck_caller_if_due().await?;
            self.look_at(&id, output).await?;
        }
        if self.wants_bookmark {
            output.text(&events::initial_events_end());
        }
        loop {
            if self.recheck_caller_if_due().await? {
                self.unchecked.extend(self.reported.ids().cloned());
                self.forbidden_left = FORBIDDEN_PER_ROUND.min(self.forbidden.len());
            }
            // Changes and the round take turns, so that neither can starve the other.
            let is_in_round = self.advance_round(output).await?;
            output.flush().await?;
            tokio::select! {
                biased;
                () = &mut over => return Ok(()),
                change = self.changes.recv() => self.changed(change, output).await?,
                () = sleep_until(self.next_round) => {}
                () = async {}, if is_in_round => {}
            }
        }
    }

    /// Returns whether it was due, in which case a round begins.
    async fn recheck_caller_if_due(&mut self) -> Result<bool, Refusal> {
        if Instant::now() < self.next_round {
            return Ok(false);
        }
        self.caller = self.fleet.pipeline.access.reauthenticate(&self.caller).await?;
        self.fleet.check_whole(&self.caller, &self.selection).await?;
        self.next_round = Instant::now() + self.fleet.recheck_interval;
        Ok(true)
    }

    /// Looks at one cluster of the round. Returns false once there is none left.
    async fn advance_round(&mut self, output: &mut ReplyWriter) -> Result<bool, WatchStop> {
        if let Some(id) = self.unchecked.pop_first() {
            self.look_at(&id, output).await?;
            return Ok(true);
        }
        if self.forbidden_left == 0 {
            return Ok(false);
        }
        self.forbidden_left -= 1;
        let id = self.forbidden.take_next();
        if let Some(cluster) = id.and_then(|id| self.fleet.pipeline.registry.get(id.as_str())) {
            match self.fleet.standing(&self.caller, &self.selection, &cluster).await {
                // A review that fails leaves the cluster out, which is what the caller knows already.
                Ok(Visibility::Forbidden) | Err(_) => {
                    self.forbidden.add_last(cluster.id.clone())?
                }
                Ok(_) => self.look_at(&cluster.id, output).await?,
            }
        }
        Ok(true)
    }

    async fn changed(
        &mut self,
        change: Result<ClusterId, RecvError>,
        output: &mut ReplyWriter,
    ) -> Result<(), WatchStop> {
        match change {
            Ok(id) => self.look_at(&id, output).await,
            // Some changes were missed, so any cluster may have come or gone.
            Err(RecvError::Lagged(_)) => {
                let all = self.fleet.pipeline.registry.all();
                self.unchecked.extend(all.iter().map(|cluster| cluster.id.clone()));
                self.unchecked.extend(self.reported.ids().cloned());
                Ok(())
            }
            Err(RecvError::Closed) => Err(Broken.into()),
        }
    }

    /// Writes an event if the cluster is not as the caller last heard.
    async fn look_at(&mut self, id: &ClusterId, output: &mut ReplyWriter) -> Result<(), WatchStop> {
        if !self.selection.covers(id) {
            return Ok(());
        }
        let cluster = self.fleet.pipeline.registry.get(id.as_str());
        if self.forbidden.contains(id) && !self.has_joined_a_set(cluster.as_deref()).await {
            return Ok(());
        }
        self.forbidden.remove(id);
        let mut status = None;
        if let Some(cluster) = cluster {
            match self.fleet.standing(&self.caller, &self.selection, &cluster).await? {
                Visibility::Selected if !cluster.closed.is_cancelled() => {
                    status = Some(cluster.status());
                }
                Visibility::Selected | Visibility::Unselected => {}
                Visibility::Forbidden => self.forbidden.add_first(id.clone())?,
            }
        }
        let event = match status {
            Some(status) if self.selection.labels.matches(&status.labels) => {
                self.reported.update(id, &status)?
            }
            _ => self.reported.remove(id),
        };
        output.text(&event.unwrap_or_default());
        Ok(output.flush_if_full().await?)
    }

    /// Whether a forbidden cluster is now in a set that the caller may use. It need not wait for its
    /// turn then, since that costs no review of its own.
    async fn has_joined_a_set(&self, cluster: Option<&Cluster>) -> bool {
        let Some(cluster) = cluster else { return false };
        let authorizer = &self.fleet.pipeline.access.authorizer;
        authorizer.may_use_set(&self.caller, &cluster.id, &cluster.spec().sets).await == Ok(true)
    }
}

async fn until_over(fleet: &'static FleetApi, deadline: Option<Instant>) {
    let draining = fleet.pipeline.in_flight.draining();
    match deadline {
        Some(deadline) => drop(timeout_at(deadline, draining).await),
        None => draining.await,
    }
}
