//! The API under `/fleet/v1`. It reveals only the clusters that the caller may use.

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
use crate::cluster::registry::Cluster;
use crate::config::{Config, Limits, Timeouts};
use crate::model::{ClusterId, Failure, ManagementStatus, Refusal, SourceStatus};
use crate::net::budget::{Charge, Need};
use crate::net::wire::Broken;
use crate::proxy::access::Caller;
use crate::proxy::pipeline::{Pipeline, Requester};
use crate::util::digest::Digest;
use output::Output;
use query::QuerySpec;
use selection::Selection;

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
/// Access reviews that one request has in flight.
const CONCURRENT_REVIEWS: usize = 16;
/// The memory of a list's or a query's answer, apart from a query's pages.
const REQUEST_COST: usize = 256 << 10;

pub enum Route {
    Clusters,
    Cluster(ClusterId),
    /// A query, with the API path and parameters to ask each cluster for.
    Query(PathAndQuery),
}

pub struct Fleet {
    pipeline: Arc<Pipeline>,
    limits: Limits,
    timeouts: Timeouts,
    /// Each caller's permits for lists and queries. They are few, since the cost grows with the
    /// fleet.
    places: DashMap<Digest, Arc<Semaphore>>,
}

/// What a list or a query holds until its answer has been read.
type Place = (OwnedSemaphorePermit, Charge);

impl Fleet {
    pub fn new(config: &Config, pipeline: Arc<Pipeline>) -> Self {
        Self {
            pipeline,
            limits: config.limits.clone(),
            timeouts: config.timeouts.clone(),
            places: DashMap::new(),
        }
    }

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
        let caller = &requester.caller;
        let stall = self.timeouts.stall.get();
        let parameters = request.uri().query().unwrap_or_default();
        Ok(match route {
            Route::Cluster(id) => {
                self.pipeline.access.may_use(caller, &id).await?;
                let status = self.pipeline.registry.look_up(&id).await?.status();
                let size = serde_json::to_vec(&status).map_or(0, |json| json.len());
                let charge = self
                    .pipeline
                    .budget
                    .caller(caller.account())
                    .charge(3 * size, Need::NewWork)?;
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
                let management = self.pipeline.registry.shared.coverage.management();
                Produced::reply(JSON, stall, |output| {
                    holding(place, list(clusters, management, output))
                })
            }
            Route::Query(target) => {
                let place = self.admit(caller)?;
                let spec = QuerySpec::new(&target, request.headers())?;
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
        Ok((
            permit,
            self.pipeline.budget.caller(caller.account()).charge(REQUEST_COST, Need::NewWork)?,
        ))
    }

    /// The selected clusters that the caller may use. Fails if any access review fails, because a
    /// partial list looks as if clusters were deleted.
    async fn select(
        &self,
        caller: &Arc<Caller>,
        selection: &Selection,
    ) -> Result<Vec<Arc<Cluster>>, Refusal> {
        self.pipeline.registry.synced().await?;
        let gap = self
            .pipeline
            .registry
            .shared
            .coverage
            .gap(selection.source, selection.namespace.as_deref());
        if let Some(gap) = gap {
            return Err(self.incomplete(caller, &gap).await);
        }
        let mut candidates = self.pipeline.registry.all();
        candidates.retain(|cluster| selection.covers(&cluster.id));
        // Check access before labels, or the time taken would reveal the labels of other callers'
        // clusters.
        let usable = |cluster: Arc<Cluster>| async move {
            tokio::task::coop::consume_budget().await;
            match self.pipeline.access.may_use(caller, &cluster.id).await {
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

    /// The refusal for a request that covers a source that is down. It names the source only to a
    /// caller that may use every cluster in it.
    async fn incomplete(&self, caller: &Arc<Caller>, gap: &SourceStatus) -> Refusal {
        let namespace = if gap.namespace.is_empty() { "any-namespace" } else { &gap.namespace };
        let may_know = match ClusterId::new(gap.source, namespace, "any-cluster") {
            Ok(stand_in) => self.pipeline.access.may_use(caller, &stand_in).await.is_ok(),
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
        // Leave out the cause, since it names the management cluster's address.
        output.json(&ManagementStatus { message: String::new(), ..management }).await?;
    }
    output.finish("}\n").await
}

async fn holding<T>(_place: Place, work: impl Future<Output = T>) -> T {
    work.await
}
