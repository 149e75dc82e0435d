//! Which clusters are in a watch: those that match its selection and that its caller may use.
//!
//! No queue of changes is kept. The watch learns which cluster to look at and sees how it is now, so
//! a slow reader skips states and costs no more memory. A round at each
//! `authorization.recheckInterval` finds what nothing announces: tokens and grants that have ended,
//! and grants that have begun.

mod forbidden;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::selection::{Selection, parameter};
use super::{FleetApi, Visibility};
use crate::cluster::registry::Cluster;
use crate::model::{ClusterId, Refusal};
use crate::proxy::access::Caller;
use forbidden::ForbiddenClusters;

/// The memory of one cluster's entries in a watch's tables.
pub const ENTRY_COST: usize = 160;
/// How many forbidden clusters are asked about again in each round.
const FORBIDDEN_PER_ROUND: usize = 100;

pub struct Membership {
    fleet: &'static FleetApi,
    caller: Arc<Caller>,
    pub selection: Selection,
    deadline: Option<Instant>,
    changes: broadcast::Receiver<ClusterId>,
    members: HashSet<ClusterId>,
    forbidden: ForbiddenClusters,
    /// The clusters that the present round has yet to look at.
    unchecked: BTreeSet<ClusterId>,
    /// How many forbidden clusters the present round has yet to ask about.
    forbidden_left: usize,
    /// Changes and the round take turns, so that neither can starve the other.
    is_rounds_turn: bool,
    next_round: Instant,
}

/// What a look at one cluster has found.
pub enum Sighting {
    /// The cluster is in the watch. It may have been so before, and may not have changed.
    Member(Arc<Cluster>),
    Left(ClusterId),
}

impl Membership {
    /// Fails as a list would, before any header is sent.
    pub async fn begin(
        fleet: &'static FleetApi,
        caller: Arc<Caller>,
        selection: Selection,
        query: &str,
    ) -> Result<Self, Refusal> {
        let seconds = parameter(query, "timeoutSeconds", str::parse::<u32>)?.unwrap_or(0);
        parameter(query, "resourceVersion", |version| match version {
            "0" => Ok(()),
            _ => Err("the fleet has no versions; leave it out, and begin with the present state"),
        })?;

        // Subscribe first, so that no change falls between the list and the watch.
        let changes = fleet.pipeline.registry.changes();
        let selected = fleet.select(&caller, &selection).await?;
        let mut forbidden =
            ForbiddenClusters::new(&fleet.pipeline.budget.caller(caller.user_key()));
        for id in selected.forbidden {
            forbidden.add_last(id)?;
        }
        Ok(Self {
            caller,
            selection,
            deadline: (seconds > 0).then(|| Instant::now() + Duration::from_secs(seconds.into())),
            changes,
            members: HashSet::new(),
            forbidden,
            unchecked: selected.usable.iter().map(|cluster| cluster.id.clone()).collect(),
            forbidden_left: 0,
            is_rounds_turn: false,
            next_round: Instant::now() + fleet.recheck_interval,
            fleet,
        })
    }

    /// The next of the clusters with which the watch begins.
    pub async fn next_initial(&mut self) -> Result<Option<Sighting>, Refusal> {
        while let Some(id) = self.unchecked.pop_first() {
            self.recheck_caller_if_due().await?;
            if let Some(sighting) = self.look_at(id).await? {
                return Ok(Some(sighting));
            }
        }
        Ok(None)
    }

    /// Waits for a cluster that may have changed. Returns `None` at the timeout or at a shutdown.
    pub async fn next(&mut self) -> Result<Option<Sighting>, Refusal> {
        loop {
            if self.recheck_caller_if_due().await? {
                self.unchecked.extend(self.members.iter().cloned());
                self.forbidden_left = FORBIDDEN_PER_ROUND.min(self.forbidden.len());
            }
            let is_in_round = !self.unchecked.is_empty() || self.forbidden_left > 0;
            self.is_rounds_turn = is_in_round && !self.is_rounds_turn;
            let id = match self.is_rounds_turn {
                true => self.next_of_round().await?,
                false => tokio::select! {
                    biased;
                    () = until_over(self.fleet, self.deadline) => return Ok(None),
                    change = self.changes.recv() => match change {
                        Ok(id) => Some(id),
                        Err(RecvError::Lagged(_)) => {
                            self.recheck_all();
                            None
                        }
                        Err(RecvError::Closed) => return Ok(None),
                    },
                    () = sleep_until(self.next_round) => None,
                    () = async {}, if is_in_round => None,
                },
            };
            if let Some(id) = id
                && let Some(sighting) = self.look_at(id).await?
            {
                return Ok(Some(sighting));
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

    /// After changes were missed, any cluster may have come or gone.
    fn recheck_all(&mut self) {
        let all = self.fleet.pipeline.registry.all();
        self.unchecked.extend(all.iter().map(|cluster| cluster.id.clone()));
        self.unchecked.extend(self.members.iter().cloned());
    }

    /// Takes one step of the round, and returns a cluster if that is worth a look.
    async fn next_of_round(&mut self) -> Result<Option<ClusterId>, Refusal> {
        if let Some(id) = self.unchecked.pop_first() {
            return Ok(Some(id));
        }
        self.forbidden_left -= 1;
        let id = self.forbidden.take_next();
        let Some(cluster) = id.and_then(|id| self.fleet.pipeline.registry.get(id.as_str())) else {
            return Ok(None);
        };
        match self.fleet.standing(&self.caller, &self.selection, &cluster).await {
            // A review that fails leaves the cluster out, which is what the caller knows already.
            Ok(Visibility::Forbidden) | Err(_) => self.forbidden.add_last(cluster.id.clone())?,
            Ok(_) => return Ok(Some(cluster.id.clone())),
        }
        Ok(None)
    }

    /// Returns `None` for a cluster that is not in the watch, and was not.
    async fn look_at(&mut self, id: ClusterId) -> Result<Option<Sighting>, Refusal> {
        if !self.selection.covers(&id) {
            return Ok(None);
        }
        let cluster = self.fleet.pipeline.registry.get(id.as_str());
        if self.forbidden.contains(&id) && !self.has_joined_a_set(cluster.as_deref()).await {
            return Ok(None);
        }
        self.forbidden.remove(&id);
        if let Some(cluster) = cluster {
            match self.fleet.standing(&self.caller, &self.selection, &cluster).await? {
                Visibility::Selected if !cluster.closed.is_cancelled() => {
                    self.members.insert(id);
                    return Ok(Some(Sighting::Member(cluster)));
                }
                Visibility::Selected | Visibility::Unselected => {}
                Visibility::Forbidden => self.forbidden.add_first(id.clone())?,
            }
        }
        Ok(self.members.take(&id).map(Sighting::Left))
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
