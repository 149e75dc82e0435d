//! One credential, and the pool that it may be sent through.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arc_swap::{ArcSwap, ArcSwapOption};
use http::{HeaderName, HeaderValue};
use tokio::time::Instant;

use super::Cluster;
use super::identity::UidCheck;
use crate::cluster::credential::Credential;
use crate::cluster::spec::Candidate;
use crate::net::request::{Head, HeaderField};
use crate::net::upstream::Pool;

pub struct Generation {
    credential: Credential,
    is_renewable: bool,
    headers: Box<[(HeaderName, HeaderValue)]>,
    pub pool: Arc<Pool>,
    /// The endpoint's last UID check. Generations that share a pool share this too.
    pub(super) uid_check: Arc<ArcSwap<UidCheck>>,
    /// A request met a 401. That alone rejects nothing, since an aggregated API may be at fault.
    is_suspect: AtomicBool,
    /// When the API server itself turned the credential down.
    rejected_at: ArcSwapOption<Instant>,
}

impl Generation {
    /// Whether the cluster has answered a question for its UID, with the UID or with a refusal.
    pub fn has_uid_check(&self) -> bool {
        !matches!(**self.uid_check.load(), UidCheck::Pending | UidCheck::Unanswered(_))
    }

    /// `sibling` is a generation with the same endpoint, if there is one.
    pub(super) fn new(cluster: &Cluster, candidate: &Candidate, sibling: Option<&Self>) -> Self {
        let shared = &cluster.shared;
        let new_pool = || {
            let connections = cluster.counters.connections.clone();
            let account = shared.budget.cluster_itself(&cluster.id);
            Pool::new(candidate.endpoint.clone(), shared.upstream.clone(), connections, account)
        };
        Self {
            credential: candidate.credential.clone(),
            is_renewable: candidate.mint.is_some(),
            headers: candidate.credential.headers().chain([shared.via.header()]).collect(),
            pool: sibling.map_or_else(|| Arc::new(new_pool()), |sibling| sibling.pool.clone()),
            uid_check: sibling.map(|sibling| sibling.uid_check.clone()).unwrap_or_default(),
            is_suspect: AtomicBool::new(false),
            rejected_at: ArcSwapOption::empty(),
        }
    }

    pub(super) fn is_for(&self, candidate: &Candidate) -> bool {
        self.credential == candidate.credential && *self.pool.endpoint() == *candidate.endpoint
    }

    pub fn is_renewable(&self) -> bool {
        self.is_renewable
    }

    /// Whether the kubeconfig has `as`, which leaves no room for other impersonation.
    pub fn acts_as_another(&self) -> bool {
        self.credential.act_as.is_some()
    }

    /// Adds the credential and the server's base path to a request. Returns `None` if that makes the
    /// path too long for HTTP.
    pub fn sign<'a>(&'a self, head: Head<'a>) -> Option<Head<'a>> {
        let base_path = &self.pool.endpoint().server.base_path;
        let fits = base_path.len() + head.target.len() < u16::MAX.into();
        fits.then_some(Head { base_path, credential: &self.headers, ..head })
    }

    pub fn headers(&self) -> &[HeaderField] {
        &self.headers
    }

    pub fn rejected_at(&self) -> Option<Instant> {
        self.rejected_at.load().as_deref().copied()
    }

    pub fn is_suspect(&self) -> bool {
        self.is_suspect.load(Relaxed)
    }

    /// Marks the credential as suspect. Returns false if it was already suspect or rejected.
    pub(super) fn mark_suspect(&self) -> bool {
        self.rejected_at().is_none() && !self.is_suspect.swap(true, Relaxed)
    }

    pub(super) fn set_accepted(&self, accepted: bool) {
        let rejected_at = (!accepted).then(|| self.rejected_at().unwrap_or_else(Instant::now));
        self.rejected_at.store(rejected_at.map(Arc::new));
        self.is_suspect.store(false, Relaxed);
    }
}
