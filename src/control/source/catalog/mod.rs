//! Joins the management cluster's objects to the Secrets that they refer to.

mod backlog;
mod scopes;
mod store;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, interval_at, sleep};
use tracing::warn;

use super::feed::{self, Feed, SourceEvent};
use super::manager::Enrolment;
use super::rules::SourceRules;
use super::secret::SecretRef;
use crate::cluster::spec::{ClusterSpec, FaultKind, Update};
use crate::config::Config;
use crate::model::{ClusterId, WarningReason};
use crate::net::management::Management;
use backlog::Backlog;
use scopes::Scopes;
use store::SecretStore;

/// Clusters resolved in one blocking task, so that a large start is not spent on switching threads.
const BATCH: usize = 8;
/// How often readiness is judged again once `management.syncTimeout` is over.
const OVERDUE_RETRY: Duration = Duration::from_secs(1);

struct Catalog<R> {
    feeds: Vec<FeedState>,
    clusters: HashMap<ClusterId, Arc<Enrolment>>,
    scopes: Scopes,
    /// The progress towards readiness, or `None` once the replica is ready.
    start: Option<Start>,
    backlog: Backlog,
    store: SecretStore,
    rules: Arc<SourceRules>,
    report: R,
}

#[derive(Default)]
struct Start {
    is_overdue: bool,
    /// There is a file source, or a cluster whose Secret could be read.
    has_something: bool,
    /// The clusters that were reported without their Secret.
    unread: HashSet<ClusterId>,
}

struct FeedState {
    feed: Arc<Feed>,
    /// The clusters that each object, by namespace and name, stands for.
    objects: HashMap<(String, String), Vec<ClusterId>>,
    /// The objects that a list in progress has not mentioned yet. They are gone if it ends without
    /// them.
    unconfirmed: HashSet<(String, String)>,
}

/// Returns only if one of its tasks has panicked.
pub async fn run(
    management: Management,
    config: &Config,
    rules: Arc<SourceRules>,
    mut refreshes: mpsc::UnboundedReceiver<ClusterId>,
    report: impl Fn(Update) + 'static,
) {
    let (events, mut incoming) = mpsc::channel(256);
    let context = Arc::new(feed::FeedContext {
        management: management.clone(),
        sources: config.sources.clone(),
        discovery_interval: config.management.discovery_interval.get(),
        events,
    });
    let mut watches = JoinSet::new();
    let start = |feed| {
        let feed = Arc::new(feed);
        watches.spawn(Feed::run(Arc::clone(&feed)));
        FeedState { feed, objects: HashMap::new(), unconfirmed: HashSet::new() }
    };
    let feeds: Vec<_> = feed::plan(&context).into_iter().map(start).collect();
    let mut catalog = Catalog {
        scopes: Scopes::new(&config.sources, feeds.iter().map(|state| &*state.feed)),
        feeds,
        clusters: HashMap::new(),
        backlog: Backlog::default(),
        store: SecretStore::default(),
        rules,
        start: Some(Start { has_something: !config.sources.file.is_empty(), ..Start::default() }),
        report,
    };
    catalog.report_scopes();
    let mut overdue =
        interval_at(Instant::now() + config.management.sync_timeout.get(), OVERDUE_RETRY);
    let mut reads = FuturesUnordered::new();
    let mut retries = FuturesUnordered::new();
    let mut resolving = JoinSet::new();
    loop {
        // Parse off the control thread, since a Secret's author decides the cost. One batch at a
        // time keeps each cluster's specs in order.
        if resolving.is_empty()
            && let Some(batch) = catalog.next_batch()
        {
            resolving.spawn_blocking(batch);
        }
        while reads.len() < management.max_concurrent_calls
            && catalog.scopes.have_tried_secrets()
            && let Some(name) = catalog.store.next_read()
        {
            reads.push(store::read(&management, name));
        }
        tokio::select! {
            Some(id) = refreshes.recv() => catalog.refresh(&id),
            Some((feed, event)) = incoming.recv() => catalog.apply(feed, event),
            Some(name) = retries.next() => catalog.store.retry(&name),
            _ = overdue.tick(), if catalog.start.is_some() => catalog.stop_waiting(),
            Some(_) = watches.join_next() => return,
            Some(batch) = resolving.join_next() => match batch {
                Ok(specs) => specs.into_iter().for_each(|spec| catalog.publish(spec)),
                Err(_) => return,
            },
            Some((name, outcome)) = reads.next() => {
                let settled = catalog.store.settle(&name, outcome);
                settled.changed.iter().for_each(|id| catalog.backlog.push(id));
                if let Some(pause) = settled.retry_after {
                    retries.push(async move {
                        sleep(pause).await;
                        name
                    });
                }
            }
        }
        if catalog.scopes.refresh() {
            catalog.report_scopes();
        }
        catalog.report_if_ready(management.heartbeat.is_up());
    }
}

impl<R: Fn(Update)> Catalog<R> {
    fn refresh(&mut self, id: &ClusterId) {
        for name in self.clusters.get(id).iter().flat_map(|cluster| &cluster.secrets) {
            self.store.want_first(name);
        }
    }

    fn apply(&mut self, feed: usize, event: SourceEvent) {
        self.scopes.note(feed, &event);
        let state = &mut self.feeds[feed];
        let of_secrets = state.feed.resource.is_none();
        match event {
            SourceEvent::Listing => {
                state.unconfirmed = state.objects.keys().cloned().collect();
                if of_secrets {
                    self.store.begin_list(state.feed.namespace.as_deref());
                }
            }
            SourceEvent::Failed(_) | SourceEvent::Watching => {}
            SourceEvent::Listed { .. } => {
                if of_secrets {
                    self.store.end_list(state.feed.namespace.as_deref());
                }
                for object in std::mem::take(&mut state.unconfirmed) {
                    self.replace(feed, object, Vec::new());
                }
            }
            SourceEvent::Seen { namespace, name, version, enrolments } => {
                if of_secrets && let Some(secret) = SecretRef::new(&namespace, &name) {
                    self.store.note_version(&secret, version);
                }
                self.replace(feed, (namespace, name), enrolments);
            }
        }
    }

    /// Sets the clusters that one object stands for.
    fn replace(&mut self, feed: usize, object: (String, String), enrolments: Vec<Enrolment>) {
        let state = &mut self.feeds[feed];
        state.unconfirmed.remove(&object);
        let ids: Vec<_> = enrolments.iter().map(|e| e.id.clone()).collect();
        let before = match ids.is_empty() {
            true => state.objects.remove(&object),
            false => state.objects.insert(object, ids.clone()),
        };
        for id in before.into_iter().flatten().filter(|id| !ids.contains(id)) {
            if let Some(gone) = self.clusters.remove(&id) {
                self.store.refer(&id, &gone.secrets, &[]);
                self.mark_reported(&id);
                (self.report)(Update::Remove(id));
            }
        }
        for enrolment in enrolments {
            let id = enrolment.id.clone();
            let enrolment = enrolment.under(&self.rules);
            let old = self.clusters.get(&id).map_or(&[][..], |old| &old.secrets);
            self.store.refer(&id, old, &enrolment.secrets);
            self.backlog.push(&id);
            if self.clusters.insert(id.clone(), Arc::new(enrolment)).is_none() {
                self.scopes.add_unreported(&id);
            }
        }
    }

    /// The work of resolving the next few clusters. One with an unread Secret comes back later.
    fn next_batch(&mut self) -> Option<impl FnOnce() -> Vec<ClusterSpec> + use<R>> {
        let jobs = std::iter::from_fn(|| self.backlog.pop()).filter_map(|id| {
            let cluster = self.clusters.get(&id)?.clone();
            let secret = |name: &SecretRef| Some((name.clone(), self.store.get(name)?));
            let secrets = cluster.secrets.iter().map(secret).collect::<Option<HashMap<_, _>>>()?;
            let outdated = cluster.secrets.iter().find_map(|name| self.store.why_outdated(name));
            let of_secrets = cluster.secrets.iter().filter_map(|name| self.store.origin(name));
            let mut origins = Vec::from_iter(cluster.origin.iter().cloned().chain(of_secrets));
            origins.dedup();
            let rules = self.rules.clone();
            Some(move || {
                let mut spec =
                    cluster.resolve(&rules, |name| secrets[name].as_deref().map_err(Clone::clone));
                spec.notes.extend(outdated.map(|why| WarningReason::SourceDown.because(why)));
                ClusterSpec { origins, ..spec }
            })
        });
        let batch = Vec::from_iter(jobs.take(BATCH));
        (!batch.is_empty()).then_some(move || batch.into_iter().map(|job| job()).collect())
    }

    fn publish(&mut self, spec: ClusterSpec) {
        if !self.clusters.contains_key(&spec.id) {
            return;
        }
        self.mark_reported(&spec.id);
        if let Some(start) = &mut self.start {
            match spec.fault().is_some_and(|fault| fault.kind == FaultKind::Unread) {
                true => drop(start.unread.insert(spec.id.clone())),
                false => start.has_something = true,
            }
        }
        (self.report)(Update::Upsert(Box::new(spec)));
    }

    fn mark_reported(&mut self, id: &ClusterId) {
        self.scopes.remove_unreported(id);
        if let Some(start) = &mut self.start {
            start.unread.remove(id);
        }
    }

    fn report_scopes(&self) {
        (self.report)(Update::Scopes(self.scopes.statuses()));
    }

    /// Called when `management.syncTimeout` is over, to stop waiting for Secrets that cannot be
    /// read.
    fn stop_waiting(&mut self) {
        if let Some(start) = &mut self.start {
            start.is_overdue = true;
        }
        for id in self.store.give_up_on_failing() {
            self.backlog.push(&id);
        }
    }

    /// Reports the sync once everything is read, or once the timeout is over and only parts are at
    /// fault. A replica that can read nothing stays unready, so that it does not replace one that
    /// works.
    fn report_if_ready(&mut self, management_answers: bool) {
        let Some(start) = &self.start else { return };
        if !(self.scopes.have_all_synced() && start.unread.is_empty()) {
            let has_waited = start.is_overdue && self.scopes.are_the_rest_stuck();
            if !(has_waited && management_answers) {
                return;
            }
            if !(start.has_something || self.scopes.has_one_synced_without(&start.unread)) {
                return;
            }
            warn!("some sources or Secrets cannot be read; their clusters get NotReady");
        }
        self.start = None;
        (self.report)(Update::Synced);
    }
}
