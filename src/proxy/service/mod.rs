//! The service behind the proxy listener: route, authenticate, authorize, look up, forward.

mod host;
mod reply;
mod route;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, Request, Response};
use tracing::debug;

use crate::cluster::registry::{Cluster, Registry};
use crate::metrics::Metrics;
use crate::model::{Domain, Failure, Refusal, Verb};
use crate::net::budget::{Budget, Charge, Need};
use crate::net::listener::{Handler, Inbound, Peer, UnderReview};
use crate::net::wire::{Incoming, headers_size};
use crate::proxy::access::{Access, ApiRequest, Caller, WatchStart};
use crate::proxy::audit;
use crate::proxy::fleet::{self, Fleet, Requester};
use crate::proxy::forward::{Authorized, Forwarder, Upload};
use reply::Reply;
pub use route::{Name, Route};

/// What a request takes beyond its headers and body, until it has its reply.
const REQUEST_COST: usize = 6 << 10;
/// What a header takes in a map, beyond its text.
const FIELD_COST: usize = 64;

#[derive(Clone)]
pub struct Proxy(pub Arc<Parts>);

pub struct Parts {
    pub access: Arc<Access>,
    pub budget: Arc<Budget>,
    pub fleet: Arc<Fleet>,
    pub registry: Arc<Registry>,
    pub forwarder: Arc<Forwarder>,
    pub metrics: Arc<Metrics>,
    pub audit: Option<Arc<audit::Log>>,
    pub max_header_size: usize,
    pub stall_timeout: Duration,
    pub host_domain: Option<Domain>,
}

/// A request that its connection's account has room for.
struct Accepted {
    request: Request<Incoming>,
    held: Held,
}

struct Held {
    charge: Charge,
    /// What the body will take. On an anonymous connection none is read, so it is not yet charged.
    body_size: usize,
    review: Option<UnderReview>,
}

/// What has been learnt about a request, for whatever becomes of it.
#[derive(Default)]
struct Progress {
    verb: Option<Verb>,
    /// It is a watch, and not a streaming list, which has no place to keep.
    is_resumed_watch: bool,
    /// Set only after authorization, so that no caller can invent a metric label.
    cluster: Option<Arc<Cluster>>,
    audit: Option<Box<audit::Entry>>,
}

impl Handler for Proxy {
    type Body = Reply;
}

impl tower::Service<Inbound> for Proxy {
    type Response = Response<Reply>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, inbound: Inbound) -> Self::Future {
        let (parts, Inbound { request, peer }) = (self.0.clone(), inbound);
        let is_head = request.method() == Method::HEAD;
        // Before the future first runs, since many more requests may be read by then.
        let accepted = parts.accept(request, &peer);
        Box::pin(async move {
            let mut progress = Progress {
                audit: parts.audit.as_ref().map(|log| log.begin(peer.address.ip())),
                ..Progress::default()
            };
            let reply = match parts.handle(accepted, peer, &mut progress).await {
                Ok(reply) => reply,
                Err(refusal) => parts
                    .refuse(&refusal, &mut progress)
                    .map(|body| Reply::own((!is_head).then_some(body), parts.stall_timeout)),
            };
            if let (Some(cluster), Some(verb)) = (progress.cluster, progress.verb) {
                cluster.counters.count_request(verb, reply.status());
            }
            Ok(reply)
        })
    }
}

impl Parts {
    async fn handle(
        &self,
        accepted: Result<Accepted, Refusal>,
        peer: Arc<Peer>,
        progress: &mut Progress,
    ) -> Result<Response<Reply>, Refusal> {
        let Accepted { request, mut held } = accepted?;
        self.registry.shared.via.check(request.headers())?;
        let (name, target) = match Route::of(&request, self.host_domain.as_ref())? {
            Route::Cluster(name, target) => (name, target),
            Route::Fleet(route) => {
                return Box::pin(self.handle_fleet(route, request.map(drop), held, peer, progress))
                    .await;
            }
        };
        if let Name::Id(id) = &name {
            progress.note(|entry| entry.set_cluster(id));
        }
        let query = target.query().unwrap_or_default();
        let api = ApiRequest::parse(request.method(), target.path(), query, request.headers())?;
        progress.verb = Some(api.verb);
        progress.is_resumed_watch =
            api.verb == Verb::Watch && api.watch_start != WatchStart::StreamingList;
        progress.note(|entry| entry.set_request(&api));

        let caller = self.access.authenticate(request.headers(), &peer).await?;
        progress.note(|entry| entry.set_caller(&caller));
        self.adopt_connection(&peer, &caller, &mut held)?;
        let (id, by_host) = match name {
            Name::Id(id) => (id, false),
            Name::HostLabel(label) => {
                let id = Box::pin(self.resolve_host(&label, &caller)).await?;
                progress.note(|entry| entry.set_cluster(&id));
                (id, true)
            }
        };
        let grant = self.access.authorize(caller, id, api).await?;

        let cluster = self.registry.look_up(grant.cluster()).await?;
        progress.cluster = Some(cluster.clone());
        let forwarded_for = peer.forwarded_for.clone();
        let authorized = Authorized {
            grant,
            cluster,
            request,
            target,
            by_host,
            forwarded_for,
            charge: held.charge,
        };
        let reply = self.forwarder.forward(authorized, &mut progress.audit).await?;
        Ok(reply.map(Reply::Relayed))
    }

    async fn handle_fleet(
        &self,
        route: fleet::Route,
        request: Request<()>,
        mut held: Held,
        peer: Arc<Peer>,
        progress: &mut Progress,
    ) -> Result<Response<Reply>, Refusal> {
        progress.note(|entry| match &route {
            fleet::Route::Clusters => entry.set_fleet_request(Verb::List, "clusters"),
            fleet::Route::Query(_) => entry.set_fleet_request(Verb::Get, "query"),
            fleet::Route::Cluster(id) => {
                entry.set_fleet_request(Verb::Get, "clusters");
                entry.set_cluster(id);
            }
        });
        let caller = self.access.authenticate(request.headers(), &peer).await?;
        progress.note(|entry| entry.set_caller(&caller));
        self.adopt_connection(&peer, &caller, &mut held)?;
        let reply = self.fleet.clone().answer(route, &request, Requester { caller, peer }).await?;
        progress.note(|entry| entry.set_reply(&reply, None));
        Ok(reply.map(Reply::Fleet))
    }

    fn accept(&self, request: Request<Incoming>, peer: &Peer) -> Result<Accepted, Refusal> {
        let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        let size = target + headers_size(request.headers());
        if size > self.max_header_size {
            return Err(Failure::HeadersTooLarge.because(format!(
                "the request's path and headers are {size} bytes, over limits.maxHeaderSize of {}",
                self.max_header_size
            )));
        }
        // The text is there twice: as it was read, and as it was decoded.
        let head_size = REQUEST_COST + 2 * size + FIELD_COST * request.headers().len();
        let body_size = Upload::size_of(request.body(), request.headers());
        let review = peer.holdings.begin_review();
        let charged = if review.is_some() { head_size } else { head_size + body_size };
        let charge = peer.holdings.account().charge(charged, Need::NewWork)?;
        Ok(Accepted { request, held: Held { charge, body_size, review } })
    }

    /// Moves an anonymous connection and its request to the account of the caller that has just
    /// authenticated, and lets reading go on.
    fn adopt_connection(
        &self,
        peer: &Peer,
        caller: &Caller,
        held: &mut Held,
    ) -> Result<(), Refusal> {
        if let Some(_review) = held.review.take() {
            peer.holdings.adopt(*caller.account(), &self.budget)?;
            let size = held.charge.bytes() + held.body_size;
            held.charge = peer.holdings.account().charge(size, Need::NewWork)?;
        }
        Ok(())
    }

    fn refuse(&self, refusal: &Refusal, progress: &mut Progress) -> Response<Bytes> {
        debug!(reason = refusal.failure.reason(), cause = refusal.message, "request refused");
        self.metrics.count_error(refusal.failure);
        let reply = reply::refusal(refusal, progress.is_resumed_watch, progress.cluster.as_deref());
        progress.note(|entry| entry.set_reply(&reply, Some(refusal.failure)));
        reply
    }
}

impl Progress {
    fn note(&mut self, fill: impl FnOnce(&mut audit::Entry)) {
        if let Some(entry) = &mut self.audit {
            fill(entry);
        }
    }
}
