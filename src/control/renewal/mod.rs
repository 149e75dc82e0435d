//! Credentials that fleetgate obtains itself, kept fresh off the request path.
//!
//! This stands between the sources and the registry. It fills in each spec's minted credentials, and
//! sends the spec again whenever one is renewed, so the registry sees a rotation like any other.

mod aws;
mod azure;
mod exec;
mod fill;
mod forcing;
mod gcp;
mod http;
mod minter;
mod registered;
mod schedule;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

pub use exec::run as run_plugin;
pub use fill::mint_once;
pub use minter::Minter;

use crate::cluster::credential::{Mint, Minted};
use crate::cluster::spec::{Candidate, ClusterSpec, Update};
use crate::model::ClusterId;
use fill::MintProgress;
use forcing::Forcings;

type Attempt = (Arc<Mint>, Result<Minted, String>);

pub struct Renewal {
    minter: Arc<Minter>,
    /// The specs that have a mint, as the sources sent them.
    specs: HashMap<ClusterId, ClusterSpec>,
    jobs: HashMap<Arc<Mint>, Job>,
    forcings: Forcings,
    attempts: mpsc::UnboundedSender<Attempt>,
    registry: mpsc::UnboundedSender<Update>,
}

/// One credential, however many clusters use it.
struct Job {
    users: HashSet<ClusterId>,
    progress: MintProgress,
    force: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl Renewal {
    /// `rejections` names the clusters that have answered 401.
    pub async fn run(
        minter: Minter,
        mut sources: mpsc::UnboundedReceiver<Update>,
        mut rejections: mpsc::UnboundedReceiver<ClusterId>,
        registry: mpsc::UnboundedSender<Update>,
    ) {
        let (attempts, mut outcomes) = mpsc::unbounded_channel();
        let (specs, jobs, forcings) = Default::default();
        let mut this = Self { minter: Arc::new(minter), specs, jobs, forcings, attempts, registry };
        let mut forced = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(update) = sources.recv() => this.apply(update),
                Some(id) = rejections.recv() => {
                    let due = this.forcings.schedule(&id, Instant::now());
                    forced.extend(due.map(|due| async move {
                        sleep_until(due).await;
                        id
                    }));
                }
                Some(id) = forced.next() => this.force(&id),
                Some((mint, outcome)) = outcomes.recv() => this.record(&mint, outcome),
                else => return,
            }
        }
    }

    fn apply(&mut self, update: Update) {
        let (id, wanted) = match &update {
            Update::Upsert(spec) => (spec.id.clone(), Vec::from_iter(mints(spec).cloned())),
            Update::Remove(id) => (id.clone(), Vec::new()),
            Update::Scopes(_) | Update::Synced => return self.send(update),
        };
        if wanted.is_empty() {
            self.forcings.forget(&id);
        }
        for mint in self.specs.remove(&id).iter().flat_map(mints).filter(|m| !wanted.contains(m)) {
            let Some(job) = self.jobs.get_mut(mint) else { continue };
            if job.users.remove(&id) && job.users.is_empty() {
                self.jobs.remove(mint);
            }
        }
        match update {
            Update::Upsert(spec) if !wanted.is_empty() => {
                spec.candidates().iter().for_each(|candidate| self.join(&id, candidate));
                self.publish(&spec);
                self.specs.insert(id, *spec);
            }
            update => self.send(update),
        }
    }

    fn join(&mut self, id: &ClusterId, candidate: &Candidate) {
        let Some(mint) = &candidate.mint else { return };
        let start = || {
            let force = Arc::<Notify>::default();
            let (minter, attempts) = (self.minter.clone(), self.attempts.clone());
            let (mint, candidate, forced) = (mint.clone(), candidate.clone(), force.clone());
            let task = async move {
                let attempt = |reason| minter.mint(&mint, &candidate, reason);
                let report = |outcome| drop(attempts.send((mint.clone(), outcome)));
                let first_rest = schedule::stored_rest(&candidate, minter.renew_within);
                schedule::run(attempt, first_rest, minter.renew_within, &forced, report).await;
            };
            let _task = AbortOnDropHandle::new(tokio::spawn(task));
            Job { users: HashSet::new(), progress: MintProgress::default(), force, _task }
        };
        self.jobs.entry(mint.clone()).or_insert_with(start).users.insert(id.clone());
    }

    fn force(&self, id: &ClusterId) {
        let mints = self.specs.get(id).into_iter().flat_map(mints);
        for job in mints.filter_map(|mint| self.jobs.get(mint)) {
            job.force.notify_waiters();
        }
    }

    fn record(&mut self, mint: &Mint, outcome: Result<Minted, String>) {
        let Some(Job { progress, users, .. }) = self.jobs.get_mut(mint) else { return };
        let kind = mint.kind();
        let cluster = users.iter().next().map(ClusterId::as_str);
        match outcome {
            Ok(minted) => {
                if progress.error.take().is_some() {
                    info!(cluster, %kind, "renewal works again");
                }
                progress.minted = Some(minted);
            }
            Err(error) if progress.error.as_ref() == Some(&error) => return,
            Err(error) => {
                warn!(cluster, %kind, error, "cannot obtain a credential");
                progress.error = Some(error);
            }
        }
        let users = self.jobs.get(mint).into_iter().flat_map(|job| &job.users);
        users.filter_map(|id| self.specs.get(id)).for_each(|spec| self.publish(spec));
    }

    fn publish(&self, spec: &ClusterSpec) {
        let filled = fill::fill(spec, |mint| self.jobs.get(mint).map(|job| &job.progress));
        self.send(Update::Upsert(Box::new(filled)));
    }

    fn send(&self, update: Update) {
        // The channel is closed only while the process exits.
        let _ = self.registry.send(update);
    }
}

fn mints(spec: &ClusterSpec) -> impl Iterator<Item = &Arc<Mint>> {
    spec.candidates().iter().filter_map(|candidate| candidate.mint.as_ref())
}
