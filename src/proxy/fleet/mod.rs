//! The API under `/fleet/v1`, which speaks of the clusters that a caller may use and of no other.

mod output;
mod query;
mod selection;

use std::sync::Arc;

use dashmap::DashMap;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::uri::PathAndQuery;
use http::{Method, Request, Response};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use output::Produced;

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::{Cluster, Registry};
use crate::config::{Limits, Timeouts};
use crate::metrics::Metrics;
use crate::model::{ClusterId, Failure, ManagementStatus, Refusal, SourceStatus};
use crate::net::budget::{Budget, Charge, Need};
use crate::net::listener::Peer;
use crate::net::wire::Broken;
use crate::proxy::access::{Access, Caller};
use crate::proxy::audit;
use crate::proxy::forward::Forwarder;
use crate::util::digest::Digest;
use output::Output;
use query::QuerySpec;
use selection::Selection;

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
/// Access reviews that one request has in flight.
const CONCURRENT_REVIEWS: usize = 16;
/// What a list or a query holds of its answer, apart from a query's pages.
const REQUEST_COST: usize = 256 << 10;

pub enum Route {
    Clusters,
    Cluster(ClusterId),
    /// With the API path and the query.
    Query(PathAndQuery),
}

pub struct Fleet {
    pub access: Arc<Access>,
    pub budget: Arc<Budget>,
    pub registry: Arc<Registry>,
    pub forwarder: Arc<Forwarder>,
    pub metrics: Arc<Metrics>,
    pub audit: Option<Arc<audit::Log>>,
    pub limits: Limits,
    pub timeouts: Timeouts,
    /// Each of these requests costs in proportion to the fleet, so a caller gets only a few at once.
    pub places: DashMap<Digest, Arc<Semaphore>>,
}

/// What a list or a query holds until its answer has been read.
type Place = (OwnedSemaphorePermit, Charge);

pub struct Requester {
    pub caller: Arc<Caller>,
    pub peer: Arc<Peer>,
}

impl Fleet {
    pub async fn answer(
        self: Arc<Self>,
        route: Route,
        request: &Request<()>,
        requester: Requester,
    ) -> Result<Response<Produced>, Refusal> {
        if request.method() != Method::GET {
            return Err(Failure::BadRequest.because("the fleet API takes only GET"));
        }
        if Impersonation::requested(request.headers()).is_some()
            && !matches!(route, Route::Query(_))
        {
            return Err(Failure::Forbidden.because("statuses cannot be read as another user"));
        }
        let (caller, stall) = (&requester.caller, self.timeouts.stall.get());
        let parameters = request.uri().query().unwrap_or_default();
        Ok(match route {
            Route::Cluster(id) => {
                self.access.may_use(caller, &id).await?;
                let status = self.registry.look_up(&id).await?.status();
                let size = serde_json::to_vec(&status).map_or(0, |json| json.len());
                let charge =
                    self.budget.caller(caller.account()).charge(3 * size, Need::NewWork)?;
                Produced::reply(JSON, stall, async move |mut output| {
                    let _charge = charge;
                    output.json(&status).await?;
                    output.finish("\n").await
                })
            }
            Route::Clusters => {
                let place = self.admit(caller)?;
                let clusters =
                    self.select(caller, &Selection::parse(parameters, Selection::OF_LIST)?).await?;
                let management = self.registry.shared.coverage.management();
                Produced::reply(JSON, stall, |output| {
                    holding(place, list(clusters, management, output))
                })
            }
            Route::Query(target) => {
                let (place, spec) =
                    (self.admit(caller)?, QuerySpec::new(&target, request.headers())?);
                let clusters = self
                    .select(caller, &Selection::parse(parameters, Selection::OF_QUERY)?)
                    .await?;
                Produced::reply(JSON_LINES, stall, |output| {
                    holding(place, query::run(self, requester, spec, clusters, output))
                })
            }
        })
    }

    fn admit(&self, caller: &Caller) -> Result<Place, Refusal> {
        let limit = self.limits.max_fleet_requests_per_caller.get() as usize;
        self.places.retain(|_, places| Arc::strong_count(places) > 1);
        let places =
            self.places.entry(*caller.account()).or_insert_with(|| Semaphore::new(limit).into());
        let permit = places.clone().try_acquire_owned().map_err(|_| {
            Failure::TooManyRequests.because(format!(
                "this request is over limits.maxFleetRequestsPerCaller of {limit}; slow down, or \
                 raise the limit"
            ))
        })?;
        Ok((permit, self.budget.caller(caller.account()).charge(REQUEST_COST, Need::NewWork)?))
    }

    /// All of them or an error: a caller may act on a cluster's absence.
    async fn select(
        &self,
        caller: &Arc<Caller>,
        selection: &Selection,
    ) -> Result<Vec<Arc<Cluster>>, Refusal> {
        self.registry.synced().await?;
        let gap =
            self.registry.shared.coverage.gap(selection.source, selection.namespace.as_deref());
        if let Some(gap) = gap {
            return Err(self.incomplete(caller, &gap).await);
        }
        let mut candidates = self.registry.all();
        candidates.retain(|cluster| selection.covers(&cluster.id));
        // Labels come second, or the time taken would tell of those of other callers' clusters.
        let usable = |cluster: Arc<Cluster>| async move {
            tokio::task::coop::consume_budget().await;
            match self.access.may_use(caller, &cluster.id).await {
                Ok(()) => {
                    Ok(selection.labels.matches(&cluster.spec().meta.labels).then_some(cluster))
                }
                Err(refusal) if refusal.failure == Failure::Forbidden => Ok(None),
                Err(refusal) => Err(refusal),
            }
        };
        let verdicts = stream::iter(candidates).map(usable).buffered(CONCURRENT_REVIEWS);
        Ok(verdicts.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// Names the source that is down only to a caller that may use any cluster in it.
    async fn incomplete(&self, caller: &Arc<Caller>, gap: &SourceStatus) -> Refusal {
        let namespace = if gap.namespace.is_empty() { "any-namespace" } else { &gap.namespace };
        let may_know = match ClusterId::new(gap.source, namespace, "any-cluster") {
            Ok(stand_in) => self.access.may_use(caller, &stand_in).await.is_ok(),
            Err(_) => false,
        };
        let cause = match may_know {
            true => format!("{} is down ({})", gap.name(), gap.message),
            false => "a source is down".into(),
        };
        Failure::NotReady.because(format!(
            "clusters may be missing from the answer, since {cause}; ask for another source or \
             namespace, or try again later"
        ))
    }
}

async fn list(
    clusters: Vec<Arc<Cluster>>,
    management: Option<ManagementStatus>,
    mut output: Output,
) -> Result<(), Broken> {
    output.text("{\"items\":[");
    for (index, cluster) in clusters.iter().enumerate() {
        output.text(if index == 0 { "\n" } else { ",\n" });
        output.json(&cluster.status()).await?;
    }
    output.text("]");
    if let Some(management) = management {
        output.text(",\n\"management\":");
        // The cause names the management cluster's address, which is the operator's business.
        output.json(&ManagementStatus { message: String::new(), ..management }).await?;
    }
    output.finish("}\n").await
}

async fn holding<T>(_place: Place, work: impl Future<Output = T>) -> T {
    work.await
}
