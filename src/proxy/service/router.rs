//! The innermost service. It finds a request's route, authenticates its caller, and hands it to the
//! pipeline or to the fleet API.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response};
use tower::Service;

use super::accept::Reservation;
use super::reply::Reply;
use super::route::{ClusterName, Route};
use super::{Recorded, Refused, host, trace};
use crate::model::{Domain, Refusal, Verb};
use crate::net::budget::Charge;
use crate::net::listener::Peer;
use crate::net::wire::Incoming;
use crate::proxy::access::{ApiRequest, Purpose, WatchStart};
use crate::proxy::fleet::{self, FleetApi};
use crate::proxy::pipeline::{ClusterRequest, Pipeline, Record, Requester};

#[derive(Clone)]
pub struct Router(Arc<Routes>);

struct Routes {
    pipeline: Arc<Pipeline>,
    fleet: Arc<FleetApi>,
    host_domain: Option<Domain>,
}

impl Router {
    pub fn new(pipeline: Arc<Pipeline>, fleet: FleetApi, host_domain: Option<Domain>) -> Self {
        Self(Arc::new(Routes { pipeline, fleet: Arc::new(fleet), host_domain }))
    }
}

impl Service<(Recorded, Reservation)> for Router {
    type Response = Response<Reply>;
    type Error = Box<Refused>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (recorded, reservation): (Recorded, Reservation)) -> Self::Future {
        let routes = self.0.clone();
        let Recorded { request, peer, mut record } = recorded;
        Box::pin(async move {
            let mut is_resumed_watch = false;
            let outcome =
                routes.handle(request, peer, reservation, &mut record, &mut is_resumed_watch).await;
            outcome.map_err(|refusal| {
                Refused::new(&routes.pipeline, refusal, record, is_resumed_watch)
            })
        })
    }
}

impl Routes {
    async fn handle(
        &self,
        request: Request<Incoming>,
        peer: Arc<Peer>,
        reservation: Reservation,
        record: &mut Record,
        is_resumed_watch: &mut bool,
    ) -> Result<Response<Reply>, Refusal> {
        let (name, target) = match Route::of(&request, self.host_domain.as_ref())? {
            Route::Cluster(name, target) => (name, target),
            Route::Fleet(route) => {
                let request = request.map(drop);
                // Rare routes are boxed, so that they do not add to the size of this future.
                return Box::pin(self.handle_fleet(route, request, peer, reservation, record))
                    .await;
            }
        };
        if let ClusterName::Id(id) = &name {
            trace::record_cluster(id);
            record.note(|entry| entry.set_cluster(id));
        }
        let query = target.query().unwrap_or_default();
        let api = ApiRequest::parse(request.method(), target.path(), query, request.headers())?;
        *is_resumed_watch = api.verb == Verb::Watch && api.watch_start != WatchStart::StreamingList;
        record.note(|entry| entry.set_request(&api, &target));

        let (requester, charge) = self
            .authenticate(request.headers(), peer, Purpose::of(&api), reservation, record)
            .await?;
        let by_host = matches!(name, ClusterName::HostLabel(_));
        let cluster = match name {
            ClusterName::Id(id) => id,
            ClusterName::HostLabel(label) => {
                let id = Box::pin(host::resolve(&self.pipeline, &label, &requester.caller)).await?;
                trace::record_cluster(&id);
                record.note(|entry| entry.set_cluster(&id));
                id
            }
        };
        let request = ClusterRequest { cluster, api, request, target, by_host, charge };
        let reply = self.pipeline.run(requester, request, record, None).await?;
        Ok(reply.map(Reply::Relayed))
    }

    async fn handle_fleet(
        &self,
        route: fleet::FleetRoute,
        request: Request<()>,
        peer: Arc<Peer>,
        reservation: Reservation,
        record: &mut Record,
    ) -> Result<Response<Reply>, Refusal> {
        record.note(|entry| match &route {
            fleet::FleetRoute::Clusters => entry.set_fleet_request(Verb::List, "clusters"),
            fleet::FleetRoute::Watch => entry.set_fleet_request(Verb::Watch, "clusters"),
            fleet::FleetRoute::Query(_) => entry.set_fleet_request(Verb::Get, "query"),
            fleet::FleetRoute::Access(id) => {
                entry.set_fleet_request(Verb::Get, "access");
                entry.set_cluster(id);
            }
            fleet::FleetRoute::Cluster(id) => {
                entry.set_fleet_request(Verb::Get, "clusters");
                entry.set_cluster(id);
            }
        });
        let (requester, _charge) =
            self.authenticate(request.headers(), peer, Purpose::Read, reservation, record).await?;
        self.pipeline.count_fleet_request(&requester.caller, record);
        let reply = self.fleet.clone().answer(route, &request, requester).await?;
        record.note(|entry| entry.set_reply(&reply));
        Ok(reply.map(Reply::Fleet))
    }

    async fn authenticate(
        &self,
        headers: &HeaderMap,
        peer: Arc<Peer>,
        purpose: Purpose,
        reservation: Reservation,
        record: &mut Record,
    ) -> Result<(Requester, Charge), Refusal> {
        let caller = self.pipeline.access.authenticate(headers, &peer, purpose).await?;
        record.set_caller(&caller);
        let charge = reservation.adopt(&peer, &caller, &self.pipeline.budget)?;
        Ok((Requester { caller, peer }, charge))
    }
}
