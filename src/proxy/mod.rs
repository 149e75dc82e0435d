//! The service behind the proxy listener: route, authenticate, authorize, look up, forward.

mod host;
mod reply;
mod route;

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use http::{Method, Request, Response};
use tracing::debug;

use crate::access::{Access, ApiRequest, WatchStart};
use crate::audit;
use crate::fleet::{self, Asker, Fleet};
use crate::forward::{Authorized, Forwarder};
use crate::listener::{Handler, Inbound, Peer};
use crate::metrics::Metrics;
use crate::model::{Domain, Failure, Refusal, Verb};
use crate::registry::{Cluster, Registry};
use reply::Reply;
pub use route::{Name, Route};

/// What HTTP/2 charges for each header beyond its name and value.
const HEADER_OVERHEAD: usize = 32;

#[derive(Clone)]
pub struct Proxy(pub Arc<Parts>);

pub struct Parts {
    pub access: Arc<Access>,
    pub fleet: Arc<Fleet>,
    pub registry: Arc<Registry>,
    pub forwarder: Arc<Forwarder>,
    pub metrics: Arc<Metrics>,
    pub audit: Option<Arc<audit::Log>>,
    pub max_header_size: usize,
    pub host_domain: Option<Domain>,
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
        let parts = self.0.clone();
        Box::pin(async move {
            let mut progress = Progress {
                audit: parts.audit.as_ref().map(|log| log.begin(inbound.peer.address.ip())),
                ..Progress::default()
            };
            let is_head = inbound.request.method() == Method::HEAD;
            let reply = match parts.handle(inbound, &mut progress).await {
                Ok(reply) => reply,
                Err(refusal) if is_head => {
                    parts.refuse(&refusal, &mut progress).map(|_| Reply::Own(None))
                }
                Err(refusal) => parts.refuse(&refusal, &mut progress),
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
        inbound: Inbound,
        progress: &mut Progress,
    ) -> Result<Response<Reply>, Refusal> {
        let Inbound { request, peer } = inbound;
        self.check_size(&request)?;
        self.registry.shared.via.check(request.headers())?;
        let (name, target) = match Route::of(&request, self.host_domain.as_ref())? {
            Route::Cluster(name, target) => (name, target),
            Route::Fleet(route) => {
                return Box::pin(self.handle_fleet(route, request.map(drop), peer, progress)).await;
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
        let authorized = Authorized { grant, cluster, request, target, by_host, forwarded_for };
        let reply = self.forwarder.forward(authorized, &mut progress.audit).await?;
        Ok(reply.map(Reply::Relayed))
    }

    async fn handle_fleet(
        &self,
        route: fleet::Route,
        request: Request<()>,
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
        let reply = self.fleet.clone().answer(route, &request, Asker { caller, peer }).await?;
        progress.note(|entry| entry.set_reply(&reply, None));
        Ok(reply.map(Reply::Fleet))
    }

    fn check_size<B>(&self, request: &Request<B>) -> Result<(), Refusal> {
        let target = request.uri().path_and_query().map_or(0, |target| target.as_str().len());
        let headers = request.headers().iter();
        let headers =
            headers.map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD);
        match target + headers.sum::<usize>() {
            size if size > self.max_header_size => Err(Failure::HeadersTooLarge.because(format!(
                "the request's path and headers are {size} bytes, over limits.maxHeaderSize of {}",
                self.max_header_size
            ))),
            _ => Ok(()),
        }
    }

    fn refuse(&self, refusal: &Refusal, progress: &mut Progress) -> Response<Reply> {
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
