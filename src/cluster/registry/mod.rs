//! The clusters being served. One task writes, and requests read without waiting for it.

mod cluster;
mod coverage;
mod generation;
mod generations;
mod health_state;
mod history;
mod identity;
mod lineage;
mod own_cluster;
mod status;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use dashmap::DashMap;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::{Notify, broadcast, mpsc};
use tokio::time::timeout;
use tracing::info;

pub use cluster::Cluster;
pub use coverage::Coverage;
pub use generation::Generation;
pub use health_state::{ProbeOutcome, Reading};
pub use identity::UidCheck;
pub use own_cluster::OwnCluster;
pub use view::ClusterView;

use crate::cluster::locks::LockSet;
use crate::cluster::spec::{ScopeState, Update};
use crate::config::Upstream;
use crate::model::{ClusterId, Failure, Refusal, StatusList};
use crate::net::budget::Budget;
use crate::net::wire::Via;
use crate::util::per_thread::PerThread;
use lineage::Lineage;

/// How long a request waits for a cluster that a new replica may be about to read.
const SYNC_PATIENCE: Duration = Duration::from_secs(5);
/// How many changes a subscriber may fall behind before it must look at every cluster again.
const CHANGE_BACKLOG: usize = 1024;
/// How many removed ids are remembered, in case they come back as other clusters.
const MAX_REMOVED: usize = 20_000;

pub struct Registry {
    clusters: DashMap<ClusterId, Arc<Cluster>, foldhash::fast::RandomState>,
    views: PerThread<Mutex<foldhash::HashMap<ClusterId, Arc<ClusterView>>>>,
    /// Each cluster's id, by its [`ClusterId::host_label`].
    labels: DashMap<String, ClusterId>,
    synced: AtomicBool,
    /// Notified when a cluster is added, and when the sources have synced.
    progress: Notify,
    pub shared: Arc<RegistryContext>,
}

/// The settings and state that all clusters share.
pub struct RegistryContext {
    upstream: Arc<Upstream>,
    budget: Arc<Budget>,
    pub via: Via,
    pub coverage: Coverage,
    /// `None` if there is no management cluster.
    pub own_cluster: Option<OwnCluster>,
    /// Requests never take this lock, since each cluster has what covers it.
    pub locks: Mutex<LockSet>,
    changes: broadcast::Sender<ClusterId>,
    removed: quick_cache::sync::Cache<ClusterId, Lineage>,
}

impl Registry {
    pub fn new(
        upstream: Upstream,
        budget: Arc<Budget>,
        via: Via,
        coverage: Coverage,
        own_cluster: Option<OwnCluster>,
    ) -> Self {
        Self {
            clusters: DashMap::default(),
            views: PerThread::default(),
            labels: DashMap::new(),
            synced: AtomicBool::new(false),
            progress: Notify::new(),
            shared: Arc::new(RegistryContext {
                upstream: Arc::new(upstream),
                budget,
                via,
                coverage,
                own_cluster,
                locks: Mutex::default(),
                changes: broadcast::Sender::new(CHANGE_BACKLOG),
                removed: quick_cache::sync::Cache::new(MAX_REMOVED),
            }),
        }
    }

    pub fn get(&self, id: &str) -> Option<Arc<Cluster>> {
        self.clusters.get(id).map(|cluster| cluster.clone())
    }

    pub async fn look_up(&self, id: &ClusterId) -> Result<Arc<ClusterView>, Refusal> {
        self.check_served(id, self.view_when_synced(id).await?)
    }

    /// Turns what [`Self::view_when_synced`] has found into the cluster, or the reason for its
    /// absence.
    pub fn check_served(
        &self,
        id: &ClusterId,
        found: Option<Arc<ClusterView>>,
    ) -> Result<Arc<ClusterView>, Refusal> {
        let coverage = &self.shared.coverage;
        match found {
            Some(cluster) => cluster.check_served().map(|()| cluster),
            None => Err(match coverage.down_scope(id) {
                Some(ScopeState { status, .. }) => Failure::NotReady.because(format!(
                    "cluster {id} is not known, and {} is down: {}",
                    status.name(),
                    status.cause_for_tenants()
                )),
                None => coverage.unknown(id),
            }),
        }
    }

    /// Like [`Self::view`], but waits for the cluster while the sources are syncing.
    pub async fn view_when_synced(
        &self,
        id: &ClusterId,
    ) -> Result<Option<Arc<ClusterView>>, Refusal> {
        self.find(|| self.view(id.as_str())).await
    }

    pub async fn look_up_label(&self, label: &str) -> Result<Option<ClusterId>, Refusal> {
        self.find(|| self.labels.get(label).map(|id| id.clone())).await
    }

    /// Resolves once [`Self::all`] is the whole fleet, but for any [`Coverage::gap`].
    pub async fn synced(&self) -> Result<(), Refusal> {
        self.find(|| None::<()>).await.map(drop)
    }

    /// Looks something up, and waits for it while the sources are syncing. Returns `None` only
    /// after the sync.
    async fn find<T>(&self, get: impl Fn() -> Option<T>) -> Result<Option<T>, Refusal> {
        if let Some(found) = get() {
            return Ok(Some(found));
        }
        let waiting = async {
            loop {
                let progress = self.progress.notified();
                let synced = self.is_synced();
                match get() {
                    None if !synced => progress.await,
                    found => return found,
                }
            }
        };
        Box::pin(timeout(SYNC_PATIENCE, waiting)).await.map_err(|_| {
            Failure::NotReady.because("fleetgate is still reading its sources; try again shortly")
        })
    }

    /// Every cluster, sorted by id.
    pub fn all(&self) -> Vec<Arc<Cluster>> {
        let mut all: Vec<_> = self.clusters.iter().map(|cluster| cluster.clone()).collect();
        all.sort_unstable_by(|a, b| a.id.cmp(&b.id));
        all
    }

    /// Every cluster's status, and this replica's own.
    pub fn statuses(&self) -> StatusList {
        StatusList {
            items: self.all().iter().map(|cluster| cluster.status()).collect(),
            sources: self.shared.coverage.sources(),
            management: self.shared.coverage.management(),
        }
    }

    /// The id of each cluster that is added or removed from now on, or whose status may have changed.
    pub fn changes(&self) -> broadcast::Receiver<ClusterId> {
        self.shared.changes.subscribe()
    }

    pub fn is_synced(&self) -> bool {
        self.synced.load(Ordering::Acquire)
    }

    /// Changes the locks, and gives each cluster those that now cover it.
    pub fn change_locks<T>(&self, change: impl FnOnce(&mut LockSet) -> T) -> T {
        let outcome = change(&mut self.shared.locks.lock());
        let changes = self.shared.locks.lock().take_changes();
        if let Some(is_concerned) = changes {
            for cluster in self.clusters.iter().filter(|cluster| is_concerned(&cluster.id)) {
                if cluster.update_locks() {
                    cluster.announce();
                }
            }
        }
        outcome
    }

    /// Applies the sources' updates. This is the only task that writes to the registry.
    pub async fn apply(
        &self,
        mut updates: mpsc::UnboundedReceiver<Update>,
        on_added: impl Fn(Arc<Cluster>),
    ) {
        let mut last_good_timers = FuturesUnordered::new();
        loop {
            let update = tokio::select! {
                Some(update) = updates.recv() => update,
                Some(cluster) = last_good_timers.next() => {
                    Arc::<Cluster>::as_ref(&cluster).expire_last_good();
                    continue;
                }
                else => return,
            };
            match update {
                Update::Upsert(spec) => match self.get(spec.id.as_str()) {
                    Some(cluster) => {
                        last_good_timers.extend(cluster.update(*spec).map(|until| async move {
                            tokio::time::sleep_until(until).await;
                            cluster
                        }))
                    }
                    None => {
                        let cluster = Arc::new(Cluster::new(*spec, self.shared.clone()));
                        self.clusters.insert(cluster.id.clone(), cluster.clone());
                        self.labels.insert(cluster.id.host_label(), cluster.id.clone());
                        self.progress.notify_waiters();
                        self.shared.announce(&cluster.id);
                        on_added(cluster);
                    }
                },
                Update::Remove(id) => {
                    if let Some((_, cluster)) = self.clusters.remove(&id) {
                        self.labels.remove(&id.host_label());
                        cluster.close();
                    }
                }
                Update::Scopes(scopes) => self.shared.coverage.set(scopes),
                Update::Synced => {
                    self.synced.store(true, Ordering::Release);
                    self.progress.notify_waiters();
                    info!(clusters = self.clusters.len(), "sources synced");
                }
            }
        }
    }
}

impl RegistryContext {
    fn announce(&self, id: &ClusterId) {
        // This fails only when nobody has subscribed.
        let _ = self.changes.send(id.clone());
    }
}
