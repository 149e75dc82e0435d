//! The steps that every request to a cluster takes once its caller is known: authorize, look up,
//! admit, forward and record. A proxied request takes them once, and a fleet query once for each page.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::uri::PathAndQuery;
use http::{HeaderMap, Request, Response, StatusCode};
use tokio::time::{Instant, timeout};
use tracing::debug;

use super::access::{Access, ApiRequest, Caller, GrantTarget};
use super::delete_options::DeleteOptions;
use super::forward::{Admitted, Forwarder, InFlight, Relay, Streams};
use super::write_checks::{Write, WriteCheck};
use super::{audit, self_review};
use crate::cluster::credential::Impersonation;
use crate::cluster::registry::{Cluster, Registry};
use crate::config::IdentityMode;
use crate::metrics::Metrics;
use crate::model::{ClusterId, Failure, Refusal, TrafficCounts, Verb};
use crate::net::budget::{Budget, Charge};
use crate::net::listener::Peer;
use crate::net::wire::Incoming;

pub struct Pipeline {
    pub access: Arc<Access>,
    pub registry: Arc<Registry>,
    pub budget: Arc<Budget>,
    pub streams: Streams,
    pub forwarder: Arc<Forwarder>,
    pub metrics: Arc<Metrics>,
    pub audit: Option<Arc<audit::AuditLog>>,
}

/// An authenticated caller, and the connection that it came over.
pub struct Requester {
    pub caller: Arc<Caller>,
    pub peer: Arc<Peer>,
}

/// A request for one cluster, not yet authorized.
pub struct ClusterRequest {
    pub cluster: ClusterId,
    pub api: ApiRequest,
    pub request: Request<Incoming>,
    /// The path and query after the cluster's prefix, byte for byte.
    pub target: PathAndQuery,
    /// Whether the cluster was named by its host, and so has no prefix.
    pub by_host: bool,
    /// The memory of the request's head and body. Admission moves it to the cluster's account.
    pub charge: Charge,
}

/// What is known of a request so far, for its metrics and its audit line.
pub struct Record {
    /// Set only after authorization, so that no caller can invent a metric label.
    counted_as: Option<(Arc<Cluster>, Verb)>,
    /// The caller's name, once it is known.
    user: Option<Arc<str>>,
    asked_for: Option<ClusterId>,
    /// Whether the caller's tally has counted the request.
    is_tallied: bool,
    audit: Option<Box<audit::AuditEntry>>,
}

/// What is left of a cluster's time in a fleet query. Only waiting for the cluster uses it up.
#[derive(Clone)]
pub struct TimeBudget {
    pub left: Duration,
    /// What a refusal calls the limit.
    pub name: &'static str,
}

impl Pipeline {
    pub fn begin(&self, peer: &Peer, headers: &HeaderMap) -> Record {
        let audit = self.audit.as_ref().filter(|log| log.takes_all);
        let audit = audit.map(|log| log.begin(peer.address.ip(), headers));
        Record { counted_as: None, user: None, asked_for: None, is_tallied: false, audit }
    }

    /// Records a reply. A refusal is left to [`Record::refused`], since only the route that made
    /// the request knows which code its caller will get.
    pub async fn run(
        &self,
        requester: Requester,
        request: ClusterRequest,
        record: &mut Record,
        time: Option<&mut TimeBudget>,
    ) -> Result<Response<Relay>, Refusal> {
        let ClusterRequest { cluster, api, mut request, target, by_host, charge } = request;
        record.asked_for = Some(cluster.clone());
        if let Some(log) = self.audit.as_ref().filter(|log| !log.takes_all && api.is_sensitive()) {
            let entry =
                record.audit.insert(log.begin(requester.peer.address.ip(), request.headers()));
            entry.set_caller(&requester.caller);
            entry.set_cluster(&cluster);
            entry.set_request(&api, &target);
        }
        let found = self.registry.get_when_synced(&cluster).await?;
        let wanted = self.target_of(cluster, found.as_deref(), &requester.caller).await?;
        let grant = self.access.authorize(requester.caller, wanted, api).await?;

        let cluster = self.registry.check_served(grant.cluster(), found)?;
        record.counted_as = Some((cluster.clone(), grant.request().verb));

        let mut guard = self.streams.admit(grant, cluster, charge.release(), Instant::now())?;
        record.is_tallied = true;
        record.note(audit::AuditEntry::set_let_in);
        let acts_as = acts_as(guard.open())?.cloned();
        record.note(|entry| entry.set_impersonated(acts_as.as_ref().and_then(Impersonation::user)));

        let mut body_charge = None;
        let own_reply = match guard.open().grant.request().is_write() {
            true => {
                let Self { access, forwarder, .. } = self;
                let (request, body_charge) = (&mut request, &mut body_charge);
                let write = Write {
                    access,
                    forwarder,
                    guard: &guard,
                    request,
                    target: &target,
                    body_charge,
                };
                guard.open().unless_ended(Box::pin(inspect(write, record)).as_mut()).await?
            }
            false => None,
        };
        if let Some(reply) = own_reply {
            record.note(|entry| entry.set_reply(&reply));
            record.count(reply.status());
            guard.log_at_end(record.audit.take());
            return Ok(Relay::own(reply, guard));
        }

        let forwarded_for = requester.peer.forwarded_for.clone();
        let admitted = Admitted { guard, request, target, by_host, forwarded_for, acts_as };
        let audit = &mut record.audit;
        let reply = match time {
            None => self.forwarder.forward(admitted, audit).await?,
            Some(time) => Box::pin(time.wait(self.forwarder.forward(admitted, audit))).await??,
        };

        record.count(reply.status());
        Ok(reply)
    }

    /// The cluster as grants see it.
    pub async fn target(
        &self,
        id: ClusterId,
        caller: &Arc<Caller>,
    ) -> Result<GrantTarget, Refusal> {
        let found = self.registry.get_when_synced(&id).await?;
        self.target_of(id, found.as_deref(), caller).await
    }

    async fn target_of(
        &self,
        id: ClusterId,
        found: Option<&Cluster>,
        caller: &Arc<Caller>,
    ) -> Result<GrantTarget, Refusal> {
        let settings = self.access.settings();
        let target = GrantTarget { id, spec: found.map(Cluster::spec) };
        let coverage = &self.registry.shared.coverage;
        // A cluster that could not be read is in no set, which must not look like a lost grant. One
        // that was read gets the same answer, or the difference would show that it exists.
        if !settings.cluster_sets.is_empty()
            && coverage.gap(Some(target.id.source()), Some(target.id.namespace())).is_some()
            && Refusal::denial(Box::pin(self.access.may_use(caller, &target)).await)?.is_some()
        {
            return Err(Failure::NotReady.because(format!(
                "the source of cluster {} cannot be read, so its sets may not be known; try again \
                 later",
                target.id
            )));
        }
        Ok(target)
    }

    /// Fails unless the caller may use the cluster, whether or not that exists.
    pub async fn may_use(&self, caller: &Arc<Caller>, id: &ClusterId) -> Result<(), Refusal> {
        self.access.may_use(caller, &self.target(id.clone(), caller).await?).await
    }

    /// Counts a refusal by its reason, and against its caller.
    pub fn count_refused_request(&self, refusal: &Refusal, record: &Record) {
        self.count_refusal(refusal);
        let Some(user) = &record.user else {
            return;
        };
        // Leave out a cluster that does not exist, so that invented ids cannot crowd out real ones.
        let cluster =
            record.asked_for.as_ref().filter(|id| self.registry.get(id.as_str()).is_some());
        let requests = (!record.is_tallied).into();
        let counts = TrafficCounts { requests, errors: 1, ..TrafficCounts::default() };
        self.metrics.traffic.add(user, cluster, counts);
    }

    /// Counts a request that is for no one cluster against its caller.
    pub fn count_fleet_request(&self, caller: &Caller, record: &mut Record) {
        let counts = TrafficCounts { requests: 1, ..TrafficCounts::default() };
        self.metrics.traffic.add(caller.short_name(), None, counts);
        record.is_tallied = true;
    }

    /// Logs and counts a refusal by its reason.
    pub fn count_refusal(&self, refusal: &Refusal) {
        debug!(reason = refusal.failure.reason(), cause = refusal.message, "request refused");
        self.metrics.count_error(refusal.failure);
    }
}

impl Record {
    pub fn cluster(&self) -> Option<&Cluster> {
        self.counted_as.as_ref().map(|(cluster, _)| &**cluster)
    }

    pub fn set_caller(&mut self, caller: &Arc<Caller>) {
        self.user = Some(caller.short_name().clone());
        self.note(|entry| entry.set_caller(caller));
    }

    /// Adds to the audit line, if the request gets one.
    pub fn note(&mut self, fill: impl FnOnce(&mut audit::AuditEntry)) {
        if let Some(entry) = &mut self.audit {
            fill(entry);
        }
    }

    /// Records that the proxy itself answered with `code`.
    pub fn refused(mut self, failure: Failure, code: StatusCode) {
        self.note(|entry| entry.set_failure(failure, code));
        self.count(code);
    }

    fn count(&self, code: StatusCode) {
        if let Some((cluster, verb)) = &self.counted_as {
            cluster.counters.count_request(*verb, code);
        }
    }
}

impl TimeBudget {
    pub async fn wait<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        let name = self.name;
        let late = || {
            Failure::Unreachable
                .because(format!("the cluster did not answer in full within {name}"))
        };
        // `timeout` polls the work before the clock, so a cluster that is always ready with another
        // page would never be late without this check.
        if self.left.is_zero() {
            return Err(late());
        }
        let began = Instant::now();
        let outcome = timeout(self.left, work).await;
        self.left = self.left.saturating_sub(began.elapsed());
        outcome.map_err(|_| late())
    }
}

/// Looks into a write before it is forwarded. Returns the reply that stands in for the cluster's, if any.
async fn inspect(
    write: Write<'_>,
    record: &mut Record,
) -> Result<Option<Response<Bytes>>, Refusal> {
    let open = write.guard.open();
    let api = open.grant.request();
    if let Some(review) = api.self_review() {
        return Box::pin(self_review::answer(write.access, review, open, write.request)).await;
    }
    if let Some(entry) = record.audit.as_mut().filter(|_| DeleteOptions::are_taken_by(api)) {
        let query = write.target.query().unwrap_or_default();
        let options = DeleteOptions::read(api, write.request, query).await?;
        entry.set_dry_run(options.is_some_and(|options| options.is_dry_run()));
    }
    let sees_a_user = open.mode == IdentityMode::Impersonate || api.names_another_user();
    match WriteCheck::of(api, write.request).filter(|_| !sees_a_user) {
        Some(check) => Box::pin(check.run(write)).await,
        None => Ok(None),
    }
}

/// As whom the request reaches the cluster, if not as the stored credential.
fn acts_as(open: &InFlight) -> Result<Option<&Impersonation>, Refusal> {
    let InFlight { grant, cluster, mode, .. } = open;
    let requested = grant.request().acts_as.as_ref();
    if *mode == IdentityMode::Credential {
        return Ok(requested);
    }
    let why = match (requested, grant.caller().impersonation()) {
        (None, Some(caller)) => return Ok(Some(caller)),
        (None, None) => "whose user or group name cannot be sent in a header",
        (Some(_), _) => "so Impersonate-* headers are refused",
    };
    Err(Failure::Forbidden.because(format!("cluster {} is used as the caller, {why}", cluster.id)))
}
