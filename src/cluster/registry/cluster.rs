//! One cluster. It joins its [`Generations`] to its [`HealthState`], and makes requests wait for them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use arc_swap::ArcSwap;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::RegistryContext;
use super::generation::Generation;
use super::generations::{GenerationChoice, Generations};
use super::health_state::{HealthState, ProbeOutcome};
use super::lineage::Lineage;
use super::status::{self, StatusInputs};
use crate::cluster::locks::ClusterLocks;
use crate::cluster::spec::{ClusterSpec, FaultKind};
use crate::metrics::ClusterCounters;
use crate::model::{ClusterId, Failure, Refusal, Status};
use crate::net::upstream::Pool;

pub struct Cluster {
    pub id: ClusterId,
    pub counters: ClusterCounters,
    pub health: HealthState,
    /// Cancelled when the cluster is removed.
    pub closed: CancellationToken,
    pub(super) generations: Generations,
    pub(super) lineage: ArcSwap<Lineage>,
    pub(super) revision: AtomicU64,
    pub(super) shared: Arc<RegistryContext>,
    locks: ArcSwap<ClusterLocks>,
    changed: Notify,
}

impl Cluster {
    pub fn new(spec: ClusterSpec, shared: Arc<RegistryContext>) -> Self {
        info!(cluster = %spec.id, "cluster added");
        let spec = Arc::new(spec);
        let locks = shared.locks.lock().of_cluster(&spec.id, &spec.meta.labels);
        let cluster = Self {
            locks: ArcSwap::new(locks),
            id: spec.id.clone(),
            revision: AtomicU64::new(1),
            counters: ClusterCounters::default(),
            health: HealthState::default(),
            closed: CancellationToken::new(),
            generations: Generations::new(spec.clone()),
            lineage: ArcSwap::from_pointee(
                shared.removed.remove(&spec.id).map(|(_, it)| it).unwrap_or_default(),
            ),
            shared,
            changed: Notify::new(),
        };
        log_fault(&spec);
        cluster.generations.serve(spec, &cluster);
        cluster.announce();
        cluster
    }

    /// The best generation that is neither rejected nor in `tried`.
    ///
    /// `refused_at` is when this request met its latest 401, if it has met one.
    pub async fn generation(
        &self,
        tried: &[Arc<Generation>],
        refused_at: Option<Instant>,
    ) -> Result<Arc<Generation>, Refusal> {
        if let GenerationChoice::Use(generation) = self.generations.view().select(tried) {
            return Ok(generation);
        }
        // Boxed, so that a request that need not wait does not carry this future's size.
        Box::pin(self.wait_for_generation(tried, refused_at)).await
    }

    /// The latest spec, whether or not it is usable.
    pub fn spec(&self) -> Arc<ClusterSpec> {
        self.generations.view().latest.clone()
    }

    pub fn generations(&self) -> Vec<Arc<Generation>> {
        self.generations.view().generations.clone()
    }

    /// The generation that new requests get, unless the cluster rejects them all.
    pub fn active_generation(&self) -> Option<Arc<Generation>> {
        let view = self.generations.view();
        Some(view.generations[view.active()?].clone())
    }

    pub fn status(&self) -> Status {
        Status { locks: self.locks().statuses(), ..status::of(self.snapshot()) }
    }

    pub fn locks(&self) -> Arc<ClusterLocks> {
        self.locks.load_full()
    }

    /// Finds the locks that cover the cluster with its present labels. Returns whether they have changed.
    pub(super) fn update_locks(&self) -> bool {
        let locks = self.shared.locks.lock().of_cluster(&self.id, &self.spec().meta.labels);
        !self.locks.swap(locks.clone()).is_same(&locks)
    }

    /// Fails once the cluster's source has been down for longer than `management.serveUnwatchedFor`.
    pub fn check_served(&self) -> Result<(), Refusal> {
        self.shared.coverage.check_served(&self.id)
    }

    /// Why a stream that was opened through `pool` must end, if it must.
    pub fn revocation(&self, pool: Option<&Arc<Pool>>) -> Option<Refusal> {
        let view = self.generations.view();
        let awaits_first_token = view.latest.is_minting() && pool.is_none();
        if view.generations.is_empty() && !awaits_first_token {
            return Some(self.refusal());
        }
        let pool = pool?;
        let used =
            view.generations.iter().find(|generation| Arc::ptr_eq(pool, &generation.pool))?;
        match view.admits(used) {
            Some(Err(why)) if why.failure == Failure::WrongCluster => Some(why),
            _ => None,
        }
    }

    /// Resolves at the next change of the generations or of the cluster's health.
    pub fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Reports that a request met a 401. However many do, the credential is verified once.
    pub fn report_401(&self, generation: &Generation) {
        if generation.mark_suspect() {
            self.health.request_401_check();
        }
    }

    /// Records whether the API server itself accepts a generation's credential.
    pub fn set_accepted(&self, generation: &Generation, accepted: bool) {
        let was_accepted = generation.rejected_at().is_none();
        generation.set_accepted(accepted);
        if accepted != was_accepted {
            self.announce();
        }
    }

    /// Records a probe's outcome, and returns the one before it.
    pub fn record_probe(&self, outcome: ProbeOutcome) -> ProbeOutcome {
        let previous = std::mem::replace(&mut self.health.findings().outcome, outcome);
        self.announce();
        previous
    }

    /// The refusal for a request that can get no generation.
    pub fn refusal(&self) -> Refusal {
        let id = &self.id;
        let view = self.generations.view();
        if self.closed.is_cancelled() {
            return self.shared.coverage.unknown(id);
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
        if spec.fault() != self.spec().fault() {
            log_fault(&spec);
        }
        let until = Instant::now() + self.shared.upstream.keep_last_good_for.get();
        let has_taken_over = self.generations.update(Arc::new(spec), until, self);
        self.update_locks();
        self.announce();
        has_taken_over.then_some(until)
    }

    pub(super) fn expire_last_good(&self) {
        if self.generations.expire_last_good(Instant::now(), self) {
            warn!(cluster = %self.id, "the last good Secret is no longer used");
            self.announce();
        }
    }

    pub(super) fn close(&self) {
        info!(cluster = %self.id, "cluster removed");
        self.closed.cancel();
        self.shared.removed.insert(self.id.clone(), Lineage::clone(&self.lineage.load()));
        self.generations.clear();
        self.announce();
    }

    /// Waits for a new endpoint's UID check or for a first token, up to `upstream.connectTimeout`.
    /// After a rejection, waits for the Secret's owner to write a new credential, up to
    /// `upstream.refreshWait`.
    async fn wait_for_generation(
        &self,
        tried: &[Arc<Generation>],
        refused_at: Option<Instant>,
    ) -> Result<Arc<Generation>, Refusal> {
        let settings = &self.shared.upstream;
        let ready_by = Instant::now() + settings.connect_timeout.get();
        let mut has_asked_again = false;
        loop {
            let changed = self.changed();
            let view = Arc::clone(&self.generations.view());
            let deadline = match view.select(tried) {
                GenerationChoice::Use(generation) => return Ok(generation),
                // The server did not answer the check of its UID, but may be back before its next probe.
                GenerationChoice::Refuse(refusal)
                    if refusal.failure == Failure::Unreachable && !has_asked_again =>
                {
                    has_asked_again = true;
                    let reading = self.health.reading_since(Instant::now());
                    timeout_at(ready_by, reading).await.map_err(|_| refusal)?;
                    continue;
                }
                GenerationChoice::Refuse(refusal) => return Err(refusal),
                GenerationChoice::AwaitUidCheck => {
                    self.health.request_uid_check();
                    let late = |_| view.unconfirmed("it has not answered the check of its UID");
                    timeout_at(ready_by, changed).await.map_err(late)?;
                    continue;
                }
                GenerationChoice::Exhausted
                    if view.latest.is_minting() && !self.closed.is_cancelled() =>
                {
                    ready_by
                }
                GenerationChoice::Exhausted => match refused_at.or(view.last_rejection()) {
                    Some(since) if !view.generations.is_empty() => {
                        since + settings.refresh_wait.get()
                    }
                    _ => return Err(self.refusal()),
                },
            };
            timeout_at(deadline, changed).await.map_err(|_| self.refusal())?;
        }
    }

    /// Outdates the views, counts any rotation, updates the history, and wakes all that waits for a change.
    pub(super) fn announce(&self) {
        self.revision.fetch_add(1, Release);
        if let Some(active) = self.generations.detect_rotation(Timestamp::now()) {
            self.counters.rotations.fetch_add(1, Relaxed);
            info!(cluster = %self.id, secret = active.secret, key = active.key, "credential rotated");
        }
        self.snapshot();
        self.changed.notify_waiters();
        self.shared.announce(&self.id);
    }

    /// Also enters the present state in the history. The findings stay locked meanwhile, so that
    /// the history sees states in order.
    fn snapshot(&self) -> StatusInputs<'_> {
        let coverage = &self.shared.coverage;
        let mut findings = self.health.findings();
        let view = Arc::clone(&self.generations.view());
        let verdict = status::verdict(&view, &findings, coverage.check_served(&self.id));
        let now = Timestamp::now();
        findings.history.observe(verdict.0, verdict.1, &verdict.2, now);
        StatusInputs {
            agent: view.latest.route.as_ref().map(|route| route.status()),
            view,
            findings: findings.clone(),
            verdict,
            down_scope: coverage.down_scope(&self.id),
            management_uid: self.shared.own_cluster.as_ref().and_then(|own| own.uid.get()),
            rotated_at: self.generations.rotated_at(),
            now,
            instant: Instant::now(),
        }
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
