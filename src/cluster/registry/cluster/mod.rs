//! One cluster: its generations, and the choice among them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::{ArcSwap, ArcSwapOption};
use http::HeaderValue;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Shared;
use super::generation::Generation;
use super::history::History;
use super::status::Findings;
use crate::cluster::credential::{Impersonation, Mint};
use crate::cluster::spec::{Candidate, ClusterSpec, FaultKind};
use crate::config::IdentityMode;
use crate::metrics::ClusterCounters;
use crate::model::{ClusterId, Failure, Refusal};
use crate::net::upstream::Pool;

pub struct Cluster {
    pub id: ClusterId,
    /// The id, ready for `Fleetgate-Cluster`.
    pub header: HeaderValue,
    pub mode: IdentityMode,
    pub counters: ClusterCounters,
    pub findings: Mutex<Findings>,
    /// The latest caller whose impersonation met a 403, for the probe to try.
    pub forbidden_caller: ArcSwapOption<Impersonation>,
    /// A request met a 403, so the next probe checks whether the credential has lost its rights.
    pub met_forbidden: AtomicBool,
    /// Cancelled when the cluster is removed.
    pub closed: CancellationToken,
    pub(super) view: ArcSwap<View>,
    pub(super) rotation: Mutex<Rotation>,
    pub(super) history: Mutex<History>,
    changed: Notify,
    reported_401: Notify,
    pub(super) uid_check_wanted: Notify,
    pub(super) shared: Arc<Shared>,
}

/// Replaced as a whole, so that a request never sees half of a change.
pub(super) struct View {
    pub latest: Arc<ClusterSpec>,
    /// `latest`, or the last good spec while that is unusable.
    pub serving: Arc<ClusterSpec>,
    pub last_good_until: Option<Instant>,
    /// One for each of `serving`'s candidates.
    pub generations: Vec<Arc<Generation>>,
}

#[derive(Default)]
pub(super) struct Rotation {
    in_use: Option<Candidate>,
    pub at: Option<Timestamp>,
}

impl Cluster {
    pub fn new(spec: ClusterSpec, shared: Arc<Shared>) -> Self {
        info!(cluster = %spec.id, "cluster added");
        let spec = Arc::new(spec);
        let cluster = Self {
            id: spec.id.clone(),
            header: HeaderValue::from_str(spec.id.as_str()).unwrap_or(HeaderValue::from_static("")),
            mode: spec.mode,
            counters: ClusterCounters::default(),
            findings: Mutex::default(),
            forbidden_caller: ArcSwapOption::empty(),
            met_forbidden: AtomicBool::new(false),
            closed: CancellationToken::new(),
            view: ArcSwap::from_pointee(View::empty(spec.clone())),
            rotation: Mutex::default(),
            history: Mutex::new(History::new(Timestamp::now())),
            changed: Notify::new(),
            reported_401: Notify::new(),
            uid_check_wanted: Notify::new(),
            shared,
        };
        log_fault(&spec);
        cluster.serve(spec);
        cluster
    }

    /// The best generation that is neither rejected nor in `tried`. If there is none, this waits
    /// for the Secret's owner to write one, until `refreshWait` after the rejection or `refused_at`.
    /// Where a UID is expected, it also waits for a new endpoint's to be checked.
    pub async fn generation(
        &self,
        tried: &[Arc<Generation>],
        refused_at: Option<Instant>,
    ) -> Result<Arc<Generation>, Refusal> {
        let pick = |view: &View| {
            let mut usable = view.generations.iter().filter(|g| g.rejected_at().is_none());
            usable.find(|g| !tried.iter().any(|t| Arc::ptr_eq(t, g))).cloned()
        };
        let admitted = |view: &View| {
            let generation = pick(view)?;
            Some(view.admits(&generation)?.map(|()| generation))
        };
        if let Some(outcome) = admitted(&self.view.load()) {
            return outcome;
        }
        Box::pin(async {
            let settings = &self.shared.upstream;
            let checked_by = Instant::now() + settings.connect_timeout.get();
            loop {
                let changed = self.changed();
                let view = self.view.load_full();
                if let Some(outcome) = admitted(&view) {
                    return outcome;
                }
                if pick(&view).is_some() {
                    self.uid_check_wanted.notify_one();
                    timeout_at(checked_by, changed).await.map_err(|_| view.unconfirmed())?;
                    continue;
                }
                if view.latest.is_minting() && !self.closed.is_cancelled() {
                    timeout_at(checked_by, changed).await.map_err(|_| self.refusal())?;
                    continue;
                }
                let rejections = view.generations.iter().filter_map(|g| g.rejected_at());
                let since =
                    refused_at.or(rejections.max()).filter(|_| !view.generations.is_empty());
                match since.map(|since| since + settings.refresh_wait.get()) {
                    Some(deadline) if timeout_at(deadline, changed).await.is_ok() => {}
                    _ => return Err(self.refusal()),
                }
            }
        })
        .await
    }

    /// The latest, whether or not it is usable.
    pub fn spec(&self) -> Arc<ClusterSpec> {
        self.view.load().latest.clone()
    }

    pub fn generations(&self) -> Vec<Arc<Generation>> {
        self.view.load().generations.clone()
    }

    /// Why a stream that was opened through `pool` must end, if it must.
    pub fn revocation(&self, pool: Option<&Arc<Pool>>) -> Option<Refusal> {
        if let Err(unwatched) = self.shared.coverage.check_served(&self.id) {
            return Some(unwatched);
        }
        let view = self.view.load();
        let is_awaited = view.latest.is_minting() && pool.is_none();
        if view.generations.is_empty() && !is_awaited {
            return Some(self.refusal());
        }
        let used = view.generations.iter().find(|g| pool.is_some_and(|p| Arc::ptr_eq(p, &g.pool)));
        view.admits(used?)?.err().filter(|why| why.failure == Failure::WrongCluster)
    }

    /// Resolves at the next change of generations or of their standing.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Reports a 401. However many requests do, there is one inquiry.
    pub fn report_401(&self, generation: &Generation) {
        if generation.mark_suspect() {
            self.reported_401.notify_one();
        }
    }

    pub async fn next_401(&self) {
        self.reported_401.notified().await;
    }

    /// Records what the API server itself says of a credential.
    pub fn set_accepted(&self, generation: &Generation, accepted: bool) {
        let was_accepted = generation.rejected_at().is_none();
        generation.set_accepted(accepted);
        if accepted != was_accepted {
            self.announce();
        }
    }

    /// Why no generation will do.
    pub fn refusal(&self) -> Refusal {
        let (id, view) = (&self.id, self.view.load());
        if self.closed.is_cancelled() {
            return super::unknown(id);
        }
        if let Some(fault) = view.latest.fault() {
            let failure = match fault.kind {
                FaultKind::Minting | FaultKind::Unread => Failure::NotReady,
                _ => Failure::InvalidCluster,
            };
            return failure.because(format!("cluster {id} cannot be used: {}", fault.message));
        }
        Failure::CredentialRejected.because(match view.active() {
            None => format!("cluster {id} {}", view.rejection()),
            Some(_) => format!(
                "cluster {id} answered 401 to fleetgate's credential for this request only; if an \
                 aggregated API serves it, check that API's authentication"
            ),
        })
    }

    /// Returns when to call [`Self::expire_last_good`], if the last good spec has just taken over.
    pub(super) fn update(&self, spec: ClusterSpec) -> Option<Instant> {
        let (spec, view) = (Arc::new(spec), self.view.load_full());
        if spec.fault() != view.latest.fault() {
            log_fault(&spec);
        }
        let is_unusable =
            |candidate: &Candidate| spec.resolution.unusable.contains(&candidate.secret);
        let keeps_last_good =
            spec.fault().is_some() && view.serving.candidates().iter().all(is_unusable);
        if view.generations.is_empty() || !keeps_last_good {
            self.serve(spec);
            return None;
        }
        let until = (view.last_good_until)
            .unwrap_or(Instant::now() + self.shared.upstream.keep_last_good_for.get());
        self.view.store(Arc::new(View {
            latest: spec,
            serving: view.serving.clone(),
            last_good_until: Some(until),
            generations: view.generations.clone(),
        }));
        self.announce();
        view.last_good_until.is_none().then_some(until)
    }

    pub(super) fn expire_last_good(&self) {
        let view = self.view.load_full();
        if view.last_good_until.is_some_and(|until| until <= Instant::now()) {
            warn!(cluster = %self.id, "the last good Secret is no longer used");
            self.serve(view.latest.clone());
        }
    }

    pub(super) fn close(&self) {
        info!(cluster = %self.id, "cluster removed");
        self.closed.cancel();
        self.install(View::empty(self.view.load().latest.clone()));
    }

    /// Keeps each generation that is unchanged, and each pool whose endpoint is.
    fn serve(&self, spec: Arc<ClusterSpec>) {
        let old = self.generations();
        let mut generations: Vec<Arc<Generation>> = Vec::new();
        for candidate in spec.candidates() {
            let kept = old.iter().find(|generation| generation.is_for(candidate)).cloned();
            generations.push(kept.unwrap_or_else(|| {
                let mut all = old.iter().chain(&generations).map(Arc::as_ref);
                let sibling = all.find(|other| *other.pool.endpoint() == *candidate.endpoint);
                let connections = &self.counters.connections;
                Arc::new(Generation::new(&self.id, candidate, sibling, &self.shared, connections))
            }));
        }
        self.install(View { generations, ..View::empty(spec) });
    }

    fn install(&self, view: View) {
        let view = Arc::new(view);
        for old in &self.view.swap(view.clone()).generations {
            if !view.generations.iter().any(|new| Arc::ptr_eq(&new.pool, &old.pool)) {
                old.pool.retire();
            }
        }
        self.announce();
    }

    /// Wakes all that waits on [`Self::changed`].
    pub fn announce(&self) {
        let view = self.view.load();
        if let Some(active) = view.active().and_then(|index| view.serving.candidates().get(index)) {
            let mut rotation = self.rotation.lock();
            let previous = rotation.in_use.replace(active.clone());
            if previous.is_some_and(|previous| !previous.is_equivalent(active)) {
                rotation.at = Some(Timestamp::now());
                self.counters.rotations.fetch_add(1, Relaxed);
                info!(cluster = %self.id, secret = active.secret, key = active.key, "credential rotated");
            }
        }
        self.observe(&view, &self.findings.lock());
        self.changed.notify_waiters();
    }
}

impl View {
    fn empty(spec: Arc<ClusterSpec>) -> Self {
        Self { latest: spec.clone(), serving: spec, last_good_until: None, generations: Vec::new() }
    }

    /// The number of the generation that new requests get.
    pub fn active(&self) -> Option<usize> {
        self.generations.iter().position(|generation| generation.rejected_at().is_none())
    }

    pub fn rejection(&self) -> String {
        let places = Vec::from_iter(self.serving.candidates().iter().map(Candidate::place));
        let remedy = match self.serving.candidates().first().and_then(|first| first.mint.as_deref())
        {
            None => "write a valid one to",
            Some(Mint::Registered(_)) => "run `fleetgate register` again for",
            Some(_) => "let it know the identity that is minted for",
        };
        format!("rejects every credential (401); {remedy} {}", places.join(" or "))
    }
}

fn log_fault(spec: &ClusterSpec) {
    match spec.fault().filter(|_| !spec.is_minting()) {
        Some(fault) => {
            warn!(cluster = %spec.id, cause = fault.message, "the cluster's Secret cannot be used")
        }
        None => tracing::debug!(cluster = %spec.id, "the cluster's Secret is usable"),
    }
}

#[cfg(test)]
mod tests;
