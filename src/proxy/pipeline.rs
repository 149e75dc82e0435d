//! The two steps that every request to a cluster takes once its caller is known: it is admitted, and
//! then it is sent. A proxied request takes them once, and a fleet query once for each page.

use std::sync::Arc;

use http::{HeaderMap, Request, Response, StatusCode};
use tracing::debug;

use super::access::{Access, ApiRequest, Caller, GrantTarget};
use super::audit::{AuditEntry, AuditLog};
use super::deletion_counter::DeletionCounter;
use super::exchange::Exchange;
use super::forward::{Forwarder, ReplySource};
use super::in_flight::{InFlight, InFlightTables};
use super::locked;
use super::write_checks::Write;
use crate::cluster::credential::Impersonation;
use crate::cluster::registry::{ClusterView, Registry};
use crate::metrics::Metrics;
use crate::model::{ClusterId, Failure, Refusal, TrafficCounts};
use crate::net::budget::Budget;
use crate::net::listener::Peer;
use crate::net::wire::Incoming;

/// What admits and sends requests. It lasts as long as the process, so a request borrows it and
/// writes to no reference count.
pub struct Pipeline {
    pub access: Arc<Access>,
    pub registry: Arc<Registry>,
    pub budget: Arc<Budget>,
    pub in_flight: InFlightTables,
    pub forwarder: Forwarder,
    /// `None` if there is no management cluster.
    pub deletions: Option<DeletionCounter>,
    pub metrics: Arc<Metrics>,
    pub audit: Option<Arc<AuditLog>>,
}

impl Pipeline {
    pub fn begin(&self, peer: &Arc<Peer>, headers: &HeaderMap) -> Exchange {
        let audit = self.audit.as_ref().filter(|log| log.takes_all);
        Exchange::new(peer.clone(), audit.map(|log| log.begin(peer.address.ip(), headers)))
    }

    /// Decides whether the request may go to cluster `id`. Every check that needs only the request's
    /// head belongs here, and those that need its body are in [`Write::inspect`].
    pub async fn admit(
        &'static self,
        exchange: &mut Exchange,
        request: &Request<Incoming>,
        caller: Arc<Caller>,
        id: &ClusterId,
        api: ApiRequest,
    ) -> Result<Arc<InFlight>, Refusal> {
        if let Some(log) = self.audit.as_ref().filter(|log| !log.takes_all && api.is_sensitive()) {
            let mut entry = log.begin(exchange.peer.address.ip(), request.headers());
            entry.set_caller(&caller);
            entry.set_cluster(id);
            entry.set_request(&api, exchange.target(request.uri()));
            exchange.audit = Some(entry);
        }
        let found = self.registry.view_when_synced(id).await?;
        exchange.cluster.clone_from(&found);
        let target = GrantTarget::new(id, found.as_deref());
        self.check_sets_are_known(&caller, target).await?;
        let grant = self.access.authorize(caller, target, api).await?;

        // Only from here on may a refusal show whether the cluster exists. It may also have changed
        // during the reviews.
        let cluster = self.registry.check_served(id, found)?.refreshed();
        exchange.authorized_verb = Some(grant.request().verb);
        if let Some(lock) =
            locked::stopping(&cluster.seen_locks, id, grant.caller(), grant.request())?
        {
            exchange.note(|entry| entry.set_lock(&lock.status.name));
            return Err(lock.refusal(id));
        }

        let open =
            exchange.admission.insert(self.in_flight.enter(grant, id, cluster)?).open.clone();
        exchange.charge.move_to(open.account(), exchange.charge.bytes())?;
        open.tally().count_request();
        exchange.is_tallied = true;
        exchange.note(AuditEntry::set_let_in);
        let acts_as = open.acts_as()?;
        exchange.note(|entry| entry.set_impersonated(acts_as.and_then(Impersonation::user)));
        Ok(open)
    }

    /// Sends an admitted request, and returns the head of its reply.
    pub async fn send(
        &'static self,
        exchange: &mut Exchange,
        request: &mut Request<Incoming>,
        open: &Arc<InFlight>,
    ) -> Result<Response<ReplySource>, Refusal> {
        let Self { access, forwarder, .. } = self;
        if open.api().is_write() {
            let write = Write {
                access,
                forwarder,
                deletions: self.deletions.as_ref(),
                open,
                exchange,
                request,
            };
            let own_reply = open.unless_ended(Box::pin(write.inspect()).as_mut()).await?;
            if let Some(reply) = own_reply {
                exchange.record_reply(&reply);
                return Ok(ReplySource::own(reply, open));
            }
        }
        forwarder.forward(exchange, request, open).await
    }

    /// The cluster, if it exists. Nothing of it may be shown before the caller is authorized.
    pub async fn find(
        &self,
        id: &ClusterId,
        caller: &Arc<Caller>,
    ) -> Result<Option<Arc<ClusterView>>, Refusal> {
        let found = self.registry.view_when_synced(id).await?;
        self.check_sets_are_known(caller, GrantTarget::new(id, found.as_deref())).await?;
        Ok(found)
    }

    async fn check_sets_are_known(
        &self,
        caller: &Arc<Caller>,
        target: GrantTarget<'_>,
    ) -> Result<(), Refusal> {
        let (id, coverage) = (target.id, &self.registry.shared.coverage);
        // While a source is down, a cluster that could not be read is in none of
        // `authorization.clusterSets`, and a 403 would look like a lost grant. A cluster that was
        // read gets the same `NotReady`, or the difference would show that it exists.
        if !self.access.settings().cluster_sets.is_empty()
            && coverage.gap(Some(id.source()), Some(id.namespace())).is_some()
            && Refusal::denial(Box::pin(self.access.may_use(caller, target)).await)?.is_some()
        {
            return Err(Failure::NotReady.because(format!(
                "the source of cluster {id} cannot be read, so its sets may not be known; try again \
                 later"
            )));
        }
        Ok(())
    }

    /// Records that the proxy itself answers with `code`.
    pub fn record_refusal(&self, exchange: &mut Exchange, refusal: &Refusal, code: StatusCode) {
        self.count_refusal(refusal);
        exchange.note(|entry| entry.set_failure(refusal.failure, code));
        exchange.count(code);
        if let Some(caller) = &exchange.caller {
            let requests = (!exchange.is_tallied).into();
            let counts = TrafficCounts { requests, errors: 1, ..TrafficCounts::default() };
            let cluster = exchange.cluster.as_ref().map(|cluster| &cluster.id);
            self.metrics.traffic.add(caller.short_name(), cluster, counts);
        }
    }

    /// Counts a request that is for no one cluster against its caller.
    pub fn count_fleet_request(&self, exchange: &mut Exchange, caller: &Caller) {
        let counts = TrafficCounts { requests: 1, ..TrafficCounts::default() };
        self.metrics.traffic.add(caller.short_name(), None, counts);
        exchange.is_tallied = true;
    }

    /// Logs and counts a refusal by its reason.
    pub fn count_refusal(&self, refusal: &Refusal) {
        debug!(reason = refusal.failure.reason(), cause = refusal.message, "request refused");
        self.metrics.count_error(refusal.failure);
    }

    /// Sweeps and rechecks the calling thread's requests, and drops its outdated cluster views. It
    /// never returns.
    pub async fn supervise(&self) {
        let forget = async {
            loop {
                tokio::time::sleep(self.access.settings().recheck_interval.get()).await;
                self.registry.forget_old_views();
            }
        };
        tokio::join!(self.in_flight.supervise(&*self.access), forget);
    }
}
