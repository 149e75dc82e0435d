//! The API under `/fleet/v1`. It reveals only the clusters that the caller may use.

mod access;
mod confirm;
mod limit;
mod membership;
mod output;
mod query;
mod selection;
mod status_watch;

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use http::uri::PathAndQuery;
use http::{Method, Request, Response};
use serde::Serialize;
use tokio::task::coop::consume_budget;

pub use output::Produced;

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::Cluster;
use crate::config::{Config, Limits, Timeouts};
use crate::model::{ClusterId, Failure, ManagementStatus, Refusal, Verb};
use crate::net::budget::Need;
use crate::net::listener::Peer;
use crate::net::management::Management;
use crate::net::wire::{Broken, Incoming};
use crate::proxy::access::{Caller, GrantTarget};
use crate::proxy::audit::AuditEntry;
use crate::proxy::pipeline::Pipeline;
use limit::FleetLimit;
use membership::Membership;
use output::ReplyWriter;
use query::{Query, QuerySpec};
use selection::{Selection, flag};
use status_watch::StatusWatch;

const JSON: &str = "application/json";
const JSON_LINES: &str = "application/x-ndjson";
/// Access reviews that one request has in flight.
const CONCURRENT_REVIEWS: usize = 16;

pub enum FleetRoute {
    Clusters,
    StatusWatch,
    Cluster(ClusterId),
    /// Whether a grant covers a request to this cluster.
    Access(ClusterId),
    /// A query, with the API path and parameters to ask each cluster for.
    Query(PathAndQuery),
    /// A query with `watch=true`.
    ObjectWatch(PathAndQuery),
}

/// An authenticated caller, and the connection that it came over.
pub struct Requester {
    pub caller: Arc<Caller>,
    pub peer: Arc<Peer>,
}

pub struct FleetApi {
    pipeline: &'static Pipeline,
    management: Option<Management>,
    limits: Limits,
    timeouts: Timeouts,
    recheck_interval: Duration,
    /// Each caller gets few lists and queries, since their cost grows with the fleet.
    requests: FleetLimit,
    /// Watches are counted apart, so that a controller's replicas cannot crowd out its lists.
    watches: FleetLimit,
}

/// The clusters of a selection's source and namespace, by what a caller may know of them.
#[derive(Default)]
struct Selected {
    /// Those that the caller may use, and whose labels match.
    usable: Vec<Arc<Cluster>>,
    forbidden: Vec<ClusterId>,
}

/// What one cluster of a selection's source and namespace is to a caller.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Visibility {
    Selected,
    /// Its labels do not match, and the caller would see it if they did.
    Unselected,
    Forbidden,
}

impl FleetRoute {
    pub fn describe_in(&self, entry: &mut AuditEntry) {
        match self {
            Self::Clusters => entry.set_fleet_request(Verb::List, "clusters"),
            Self::StatusWatch => entry.set_fleet_request(Verb::Watch, "clusters"),
            Self::Cluster(_) => entry.set_fleet_request(Verb::Get, "clusters"),
            Self::Access(_) => entry.set_fleet_request(Verb::Get, "access"),
            Self::Query(_) => entry.set_fleet_request(Verb::Get, "query"),
            Self::ObjectWatch(_) => entry.set_fleet_request(Verb::Watch, "query"),
        }
        if let Self::Cluster(id) | Self::Access(id) = self {
            entry.set_cluster(id);
        }
    }
}

impl FleetApi {
    pub fn new(
        config: &Config,
        pipeline: &'static Pipeline,
        management: Option<Management>,
    ) -> Self {
        let limits = &config.limits;
        let (requests, watches) =
            (limits.max_fleet_requests_per_caller, limits.max_fleet_watches_per_caller);
        Self {
            pipeline,
            management,
            limits: limits.clone(),
            timeouts: config.timeouts.clone(),
            recheck_interval: config.authorization.recheck_interval.get(),
            requests: FleetLimit::new("maxFleetRequestsPerCaller", requests),
            watches: FleetLimit::new("maxFleetWatchesPerCaller", watches),
        }
    }

    pub async fn answer(
        &'static self,
        route: FleetRoute,
        request: &Request<Incoming>,
        requester: Requester,
    ) -> Result<Response<Produced>, Refusal> {
        if request.method() != Method::GET {
            return Err(Failure::BadRequest.because("the fleet API takes only GET"));
        }
        if Impersonation::requested(request.headers()).is_some()
            && !matches!(route, FleetRoute::Query(_) | FleetRoute::ObjectWatch(_))
        {
            return Err(Failure::Forbidden.because("statuses cannot be read as another user"));
        }
        let caller = &requester.caller;
        let Pipeline { registry, budget, .. } = self.pipeline;
        let stall = self.timeouts.stall.get();
        let parameters = request.uri().query().unwrap_or_default();
        Ok(match route {
            FleetRoute::Cluster(id) => {
                let found = self.pipeline.find(&id, caller).await?;
                let target = GrantTarget::new(&id, found.as_deref());
                self.pipeline.access.may_use(caller, target).await?;
                let status = match (&self.management, flag(parameters, "confirm")?) {
                    (Some(management), true) => {
                        let _place = self.requests.take(caller, budget)?;
                        confirm::status(registry, management, &id).await?
                    }
                    _ => registry.look_up(&id).await?.status(),
                };
                self.one_object(caller, &status)?
            }
            FleetRoute::Access(id) => {
                let verdict = access::check(self.pipeline, caller, id, parameters).await?;
                self.one_object(caller, &verdict)?
            }
            FleetRoute::Clusters => {
                let place = self.requests.take(caller, budget)?;
                let selection = self.selection(parameters, Selection::OF_LIST)?;
                let clusters = self.select(caller, &selection).await?.usable;
                let management = registry.shared.coverage.management();
                Produced::reply(JSON, stall, |output| {
                    place.hold_during(list(clusters, management, output))
                })
            }
            FleetRoute::StatusWatch => {
                let place = self.watches.take(caller, budget)?;
                let watch = StatusWatch::begin(self, caller.clone(), parameters).await?;
                Produced::reply(JSON, stall, |output| place.hold_during(watch.run(output)))
            }
            FleetRoute::Query(target) => {
                let place = self.requests.take(caller, budget)?;
                let spec = QuerySpec::new(&target, request.headers(), self.timeouts.query.get())?;
                let clusters = self.select(caller, &self.of_query(parameters)?).await?.usable;
                let (query, lines) = Query::new(self, requester, spec);
                Produced::reply(JSON_LINES, stall, |output| {
                    place.hold_during(query.read_all(clusters, lines, output))
                })
            }
            FleetRoute::ObjectWatch(target) => {
                let place = self.watches.take(caller, budget)?;
                let spec =
                    QuerySpec::of_watch(&target, request.headers(), self.timeouts.query.get())?;
                let selection = self.of_query(parameters)?;
                let members =
                    Membership::begin(self, caller.clone(), selection, parameters).await?;
                let (query, lines) = Query::new(self, requester, spec);
                Produced::reply(JSON_LINES, stall, |output| {
                    place.hold_during(query.watch_all(members, lines, output))
                })
            }
        })
    }

    fn one_object(
        &self,
        caller: &Caller,
        object: &impl Serialize,
    ) -> Result<Response<Produced>, Refusal> {
        let line = serde_json::to_string(object).unwrap_or_default() + "\n";
        let account = self.pipeline.budget.caller(caller.user_key());
        let charge = account.charge(3 * line.len(), Need::NewWork)?;
        Ok(Produced::reply(JSON, self.timeouts.stall.get(), async move |output| {
            let _charge = charge;
            output.finish(&line).await
        }))
    }

    fn selection(&self, query: &str, names: [&str; 3]) -> Result<Selection, Refusal> {
        Selection::parse(query, names, self.pipeline.access.settings())
    }

    fn of_query(&self, query: &str) -> Result<Selection, Refusal> {
        self.selection(query, Selection::OF_QUERY)?.with_ids_of(query)
    }

    /// Fails if any access review fails, because a partial list looks as if clusters were deleted.
    async fn select(
        &self,
        caller: &Arc<Caller>,
        selection: &Selection,
    ) -> Result<Selected, Refusal> {
        self.pipeline.registry.synced().await?;
        self.check_whole(caller, selection).await?;
        let mut candidates = self.pipeline.registry.all();
        candidates.retain(|cluster| selection.covers(&cluster.id));
        let review = |cluster: Arc<Cluster>| async move {
            self.standing(caller, selection, &cluster).await.map(|standing| (cluster, standing))
        };
        let mut standings = stream::iter(candidates).map(review).buffered(CONCURRENT_REVIEWS);
        let mut selected = Selected::default();
        while let Some((cluster, standing)) = standings.try_next().await? {
            match standing {
                Visibility::Selected => selected.usable.push(cluster),
                Visibility::Unselected => {}
                Visibility::Forbidden => selected.forbidden.push(cluster.id.clone()),
            }
        }
        Ok(selected)
    }

    /// The error is a review that gave no answer.
    ///
    /// Access is checked before labels, or the time taken would reveal the labels of other callers'
    /// clusters. A caller that may use the whole of a selected set needs no review for each cluster.
    async fn standing(
        &self,
        caller: &Arc<Caller>,
        selection: &Selection,
        cluster: &Cluster,
    ) -> Result<Visibility, Refusal> {
        // Cached answers never wait, so a large fleet would otherwise hold up the thread.
        consume_budget().await;
        let access = &self.pipeline.access;
        if !access.authorizer.may_use_set(caller, &cluster.id, &selection.within_sets).await? {
            let may_use = access.may_use(caller, GrantTarget::of(&cluster.spec())).await;
            if Refusal::denial(may_use)?.is_some() {
                return Ok(Visibility::Forbidden);
            }
        }
        let matches =
            selection.labels.matches(&cluster.spec().meta.labels) && !cluster.is_left_out();
        Ok(if matches { Visibility::Selected } else { Visibility::Unselected })
    }

    /// Fails if the selection covers a source that is down. The refusal names the source only to a
    /// caller that may use every cluster in it.
    async fn check_whole(
        &self,
        caller: &Arc<Caller>,
        selection: &Selection,
    ) -> Result<(), Refusal> {
        let Pipeline { access, registry, .. } = self.pipeline;
        let gap_in = |(source, namespace)| registry.shared.coverage.gap(source, namespace);
        let Some(gap) = selection.scopes().into_iter().find_map(gap_in) else {
            return Ok(());
        };
        let namespace = if gap.namespace.is_empty() { "any-namespace" } else { &gap.namespace };
        let may_know = match ClusterId::new(gap.source, namespace, "any-cluster") {
            Ok(id) => access.may_use(caller, GrantTarget::new(&id, None)).await.is_ok(),
            Err(_) => false,
        };
        let cause = match may_know {
            true => format!("{} is down ({})", gap.name(), gap.message),
            false => "a source is down".into(),
        };
        Err(Failure::NotReady.because(format!(
            "clusters may be missing from the answer, since {cause}; ask for another source or \
             namespace, or try again later"
        )))
    }
}

async fn list(
    clusters: Vec<Arc<Cluster>>,
    management: Option<ManagementStatus>,
    mut output: ReplyWriter,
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
