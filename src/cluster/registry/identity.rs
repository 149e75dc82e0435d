//! Which cluster an endpoint leads to, judged by the UID of its `kube-system` namespace.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::Cluster;
use super::generation::Generation;
use super::generations::GenerationSet;
use super::lineage::Lineage;
use crate::model::{Failure, Refusal};
use crate::net::wire::Via;

/// The management cluster is near, so a server that takes longer than this to answer is another.
const FIRST_UID_CHECK: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum UidCheck {
    /// No probe has checked the UID yet.
    #[default]
    Pending,
    /// The cluster could not be asked, for this reason.
    Unanswered(String),
    /// The credential may not read the UID.
    Unreadable,
    Uid(String),
    /// The UID is the management cluster's, which is not to be served.
    Management,
}

impl UidCheck {
    /// Whether this should replace `earlier`. A check that tells less never undoes one that told more.
    pub(super) fn supersedes(&self, earlier: &Self) -> bool {
        match (earlier, self) {
            (Self::Uid(_) | Self::Management, Self::Unreadable | Self::Unanswered(_)) => false,
            (Self::Unreadable, Self::Unanswered(_)) => false,
            _ => earlier != self,
        }
    }
}

impl Cluster {
    /// Records what a probe through `generation` found out about the cluster's UID.
    pub async fn record_uid_check(&self, generation: &Generation, mut check: UidCheck) {
        // A late answer from an endpoint that has been replaced says nothing about this id.
        if generation.pool.retired_at().is_some() {
            return;
        }
        let uid = match &check {
            UidCheck::Uid(uid) => Some(uid.as_str()),
            _ => None,
        };
        if uid.is_some() {
            self.note_identity(generation, uid);
        }
        if let Some(own) =
            self.shared.own_cluster.as_ref().filter(|_| self.spec().refuses_management)
            && (uid.is_some() || (check == UidCheck::Unreadable && !generation.has_uid_check()))
            && own.is(uid, generation.pool.endpoint().authority, self.id.source()).await
        {
            if **generation.uid_check.load() != UidCheck::Management {
                let by = if uid.is_some() { "UID" } else { "CA, since its UID cannot be read" };
                warn!(cluster = %self.id, "it is taken for the management cluster by its {by}, and is left out");
            }
            check = UidCheck::Management;
        }
        if check.supersedes(&generation.uid_check.load()) {
            generation.uid_check.store(Arc::new(check));
            self.announce();
        }
    }

    /// Records that the credential may not read the cluster's UID.
    pub async fn record_uid_forbidden(&self, generation: &Generation) {
        if generation.pool.retired_at().is_none() {
            self.note_identity(generation, None);
        }
        self.record_uid_check(generation, UidCheck::Unreadable).await;
    }

    /// When this replica last found that the id leads to another cluster than before.
    pub fn replaced_at(&self) -> Option<Instant> {
        self.lineage.load().replaced_at
    }

    /// The refusal for a `resourceVersion` that may be a former cluster's.
    pub fn foreign_version(&self) -> Refusal {
        Failure::ForeignVersion.because(format!(
            "cluster {} has been rebuilt, replaced or restored, so this resourceVersion may not be \
             its own; list again",
            self.id
        ))
    }

    /// Whether it has turned out to be the management cluster, which is not to be served. That is no
    /// fault, so it is left out of the fleet, its metrics and its Events.
    pub fn is_left_out(&self) -> bool {
        let is_management = |it: Arc<Generation>| **it.uid_check.load() == UidCheck::Management;
        self.active_generation().is_some_and(is_management)
    }

    /// Waits a moment for the first check of a new server's UID, and fails if the cluster is left out.
    pub async fn check_not_left_out(&self) -> Result<(), Refusal> {
        let deadline = Instant::now() + FIRST_UID_CHECK;
        loop {
            let changed = self.changed();
            let verdict = self.active_generation().map(|it| self.generations.view().admits(&it));
            match verdict {
                Some(Some(Err(refusal))) if self.is_left_out() => return Err(refusal),
                Some(None) if Instant::now() < deadline => self.health.request_uid_check(),
                _ => return Ok(()),
            }
            let _ = timeout_at(deadline, changed).await;
        }
    }

    fn note_identity(&self, generation: &Generation, uid: Option<&str>) {
        let now = Instant::now();
        let mut lineage = Lineage::clone(&self.lineage.load());
        let is_replaced = lineage.observe(uid, generation.pool.endpoint().authority, now);
        self.lineage.store(Arc::new(lineage));
        self.health.note_uid(uid, is_replaced, now);
        if is_replaced {
            warn!(cluster = %self.id, uid, "the id now leads to another cluster; its watches must list again");
            self.announce();
        }
    }
}

impl GenerationSet {
    /// Whether requests may go through `generation`, or `None` until a probe has said.
    pub fn admits(&self, generation: &Generation) -> Option<Result<(), Refusal>> {
        if !self.latest.needs_uid_check() {
            return Some(Ok(()));
        }
        let id = &self.latest.id;
        let wrong = |why| Failure::WrongCluster.because(format!("cluster {id}: {why}"));
        match &**generation.uid_check.load() {
            UidCheck::Pending => None,
            UidCheck::Unanswered(cause) => Some(Err(self.unconfirmed(cause))),
            check => Some(self.mismatch_of(check).map(wrong).map_or(Ok(()), Err)),
        }
    }

    pub fn mismatch(&self, generation: &Generation) -> Option<String> {
        self.mismatch_of(&generation.uid_check.load())
    }

    fn mismatch_of(&self, check: &UidCheck) -> Option<String> {
        match (check, &self.latest.meta.expectations.uid) {
            (UidCheck::Management, _) => Some(
                "the server has the management cluster's UID, or has its CA and hides its UID from \
                 the credential; the management cluster is served only with serveManagementCluster: \
                 true"
                    .into(),
            ),
            (UidCheck::Uid(uid), Some(expected)) if !uid.eq_ignore_ascii_case(expected) => {
                Some(format!(
                    "the server is the cluster with UID {uid}, and {expected} is expected, so no request \
                 is sent to it; mend the kubeconfig, or fleetgate.dev/expected-uid if the cluster \
                 was rebuilt"
                ))
            }
            _ => None,
        }
    }

    pub fn unconfirmed(&self, cause: &str) -> Refusal {
        let id = &self.latest.id;
        if cause == Via::REMEDY {
            return Failure::Loop.because(format!("cluster {id}: {cause}"));
        }
        Failure::Unreachable.because(format!(
            "cluster {id} is unreachable: {cause}; see /health/{id} on fleetgate's admin listener"
        ))
    }
}
