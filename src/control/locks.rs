//! Watches Locks and DeletionBudgets, and keeps the registry's copy of them current.
//!
//! A watch that fails changes nothing, so every lock holds through an outage.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use kube::api::DynamicObject;
use tokio::sync::{SetOnce, mpsc};
use tokio::time::{Instant, timeout};
use tracing::warn;

use crate::cluster::locks::{BrakeKey, BrakeKind, LockSet};
use crate::cluster::registry::Registry;
use crate::config::{Config, LockSettings};
use crate::net::management::{CallError, Management, Watch, WatchProgress};
use crate::util::backoff::Backoff;

/// The events that are applied together, so that a long list visits each cluster only a few times.
const BATCH: usize = 256;
/// The longest wait without a look at the time of day, which may jump.
const TICK: Duration = Duration::from_secs(1);

pub struct LockWatcher {
    management: Management,
    registry: Arc<Registry>,
    feeds: Vec<LockFeed>,
    discovery_interval: Duration,
    /// How long a tenant's namespace that cannot be listed holds up the other clusters.
    patience: Duration,
    /// Set once clusters may be served.
    pub settled: Arc<SetOnce<()>>,
}

/// One watch: a kind of object, in one namespace or, if that is empty, in all.
#[derive(Clone)]
struct LockFeed {
    kind: BrakeKind,
    namespace: String,
    /// What the list that is under way has had so far.
    listed: Option<HashSet<BrakeKey>>,
    is_up: bool,
}

type FeedEvent = (usize, WatchProgress<DynamicObject>);

impl LockWatcher {
    pub fn new(
        config: &Config,
        settings: &LockSettings,
        management: Management,
        registry: Arc<Registry>,
    ) -> Self {
        let served = config.sources.scopes().into_iter().map(|(_, namespace)| namespace);
        let mut namespaces = BTreeSet::from_iter(served.chain([settings.namespace.clone()]));
        if namespaces.contains("") {
            namespaces.retain(String::is_empty);
        }
        let namespaces = Vec::from_iter(namespaces);
        registry.change_locks(|set| *set = LockSet::new(&settings.namespace, &namespaces));
        let both = |namespace: &String| {
            let namespace = || namespace.clone();
            BrakeKind::BOTH.map(|kind| LockFeed {
                kind,
                namespace: namespace(),
                listed: None,
                is_up: false,
            })
        };
        Self {
            management,
            registry,
            feeds: namespaces.iter().flat_map(both).collect(),
            discovery_interval: config.management.discovery_interval.get(),
            patience: config.management.sync_timeout.get(),
            settled: Arc::default(),
        }
    }

    pub async fn run(self) {
        let (sender, events) = mpsc::channel(BATCH);
        let watches =
            self.feeds.iter().enumerate().map(|(at, feed)| self.follow(at, feed, &sender));
        tokio::join!(join_all(watches), self.apply(events));
    }

    async fn apply(&self, mut events: mpsc::Receiver<FeedEvent>) {
        let mut feeds = self.feeds.clone();
        let (mut batch, mut fleet_listed_at) = (Vec::new(), None);
        loop {
            let now = Timestamp::now();
            let next_end = self.registry.change_locks(|set| {
                batch
                    .drain(..)
                    .for_each(|(at, progress): FeedEvent| feeds[at].apply(progress, set));
                set.is_watched = feeds.iter().all(|feed| feed.is_up);
                let mut has_waited =
                    || fleet_listed_at.get_or_insert_with(Instant::now).elapsed() >= self.patience;
                if set.is_all_listed() || (set.is_fleet_listed() && has_waited()) {
                    let _ = self.settled.set(());
                }
                set.expire(now)
            });
            let pause =
                next_end.map_or(TICK, |end| end.duration_since(now).unsigned_abs().min(TICK));
            let _ = timeout(pause, events.recv_many(&mut batch, BATCH)).await;
        }
    }

    async fn follow(&self, at: usize, feed: &LockFeed, events: &mpsc::Sender<FeedEvent>) {
        let management = &self.management;
        let (api, resource) =
            (feed.kind.api(&management.client, &feed.namespace), feed.kind.resource());
        // The send cannot fail, since the receiver lasts as long as this.
        let report = |progress| async move { drop(events.send((at, progress)).await) };
        let mut backoff = Backoff::new(Duration::from_millis(250), self.discovery_interval);
        loop {
            match management.discover(&resource.group, &resource.plural).await {
                Ok(Some(_)) => {
                    let not_found =
                        Watch { management, api: &api, selector: "", report }.run().await;
                    report(WatchProgress::Failed(not_found)).await;
                    backoff.reset();
                }
                // Only discovery's word lifts the locks, since a server that is starting may answer a
                // list with 404, but answers discovery with 503.
                Ok(None) => {
                    let missing =
                        CallError::unanswered("its CustomResourceDefinition is not installed");
                    report(WatchProgress::Listing).await;
                    report(WatchProgress::Listed).await;
                    report(WatchProgress::Failed(missing)).await;
                }
                Err(error) => report(WatchProgress::Failed(error)).await,
            }
            backoff.wait().await;
        }
    }
}

impl LockFeed {
    fn apply(&mut self, progress: WatchProgress<DynamicObject>, set: &mut LockSet) {
        let kind = self.kind;
        match progress {
            WatchProgress::Listing => self.listed = Some(HashSet::new()),
            WatchProgress::Present(object) => {
                self.listed.iter_mut().for_each(|seen| seen.extend([BrakeKey::of(kind, &object)]));
                set.put(kind, &object);
            }
            WatchProgress::Deleted(object) => set.remove(&BrakeKey::of(kind, &object)),
            WatchProgress::Listed => {
                let seen = self.listed.take().unwrap_or_default();
                set.set_listed(kind, &self.namespace, |key| seen.contains(key));
            }
            WatchProgress::Watching => self.is_up = true,
            WatchProgress::Failed(error) => {
                self.is_up = false;
                let (namespace, error) = (&self.namespace, error.to_string());
                warn!(?kind, namespace, error, "cannot watch; what was last read stays in force");
            }
        }
    }
}
