//! Which parts of the fleet this replica can see, and what follows for those that it cannot.

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use jiff::Timestamp;

use crate::cluster::spec::ScopeState;
use crate::config::Config;
use crate::model::{ClusterId, Failure, ManagementStatus, Refusal, SourceKind, SourceStatus};
use crate::net::management::Heartbeat;

pub struct Coverage {
    scopes: ArcSwap<Vec<ScopeState>>,
    /// The file source, which is always up: a missing file is a fault of its own cluster only.
    files: Option<SourceStatus>,
    management: Option<Arc<Heartbeat>>,
    serve_unwatched_for: Option<Duration>,
}

impl Coverage {
    pub fn new(config: &Config, management: Option<Arc<Heartbeat>>) -> Self {
        let files = (!config.sources.file.is_empty()).then(|| SourceStatus {
            source: SourceKind::File,
            namespace: String::new(),
            up: true,
            since: Timestamp::now(),
            message: String::new(),
        });
        let serve_unwatched_for = config.management.serve_unwatched_for.map(|span| span.get());
        Self { scopes: ArcSwap::default(), files, management, serve_unwatched_for }
    }

    pub(super) fn set(&self, scopes: Vec<ScopeState>) {
        self.scopes.store(Arc::new(scopes));
    }

    pub fn sources(&self) -> Vec<SourceStatus> {
        let scopes = self.scopes.load();
        scopes.iter().map(|scope| scope.status.clone()).chain(self.files.clone()).collect()
    }

    pub fn management(&self) -> Option<ManagementStatus> {
        self.management.as_ref().map(|heartbeat| heartbeat.status())
    }

    /// The state of the cluster's source in its namespace, if that source is not up.
    pub(super) fn down_scope(&self, id: &ClusterId) -> Option<ScopeState> {
        self.scopes.load().iter().find(|scope| !scope.status.up && scope.status.holds(id)).cloned()
    }

    /// The refusal for an id that is not in the registry, and whose source is not down.
    pub(super) fn unknown(&self, id: &ClusterId) -> Refusal {
        let source = id.source();
        let is_on = self.sources().iter().any(|on| on.holds(id));
        let failure = if is_on { Failure::UnknownCluster } else { Failure::SourceOff };
        failure.because(format!(
            "there is no cluster {id}; check the id, and that the {source} source is on and selects it"
        ))
    }

    /// Refuses a known cluster once `management.serveUnwatchedFor` is over.
    pub(super) fn check_served(&self, id: &ClusterId) -> Result<(), Refusal> {
        if self.serve_unwatched_for.is_none() {
            return Ok(());
        }
        match self.down_scope(id).filter(|scope| self.is_given_up(&scope.status)) {
            Some(scope) => Err(Failure::NotReady.because(format!(
                "cluster {id} is not served, since {} has been down for longer than \
                 management.serveUnwatchedFor: {}",
                scope.status.name(),
                scope.status.cause_for_tenants()
            ))),
            None => Ok(()),
        }
    }

    /// A scope in this part of the fleet that may have clusters which the registry lacks.
    ///
    /// While the whole management cluster is down, nobody can add one, so a scope that was up
    /// until then still counts as whole.
    pub fn gap(&self, source: Option<SourceKind>, namespace: Option<&str>) -> Option<SourceStatus> {
        let is_outage_since = |time| {
            self.management.as_ref().is_some_and(|heartbeat| heartbeat.is_outage_since(time))
        };
        let is_gap = |ScopeState { status, has_synced, .. }: &&ScopeState| {
            !status.up
                && status.overlaps(source, namespace)
                && (!has_synced || !is_outage_since(status.since) || self.is_given_up(status))
        };
        self.scopes.load().iter().find(is_gap).map(|scope| scope.status.clone())
    }

    fn is_given_up(&self, down: &SourceStatus) -> bool {
        let down_for = Duration::try_from(Timestamp::now().duration_since(down.since));
        self.serve_unwatched_for.is_some_and(|limit| down_for.unwrap_or_default() >= limit)
    }
}
