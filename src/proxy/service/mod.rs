//! What the listener calls for each request. It begins the request's [`Exchange`], finds its route,
//! authenticates its caller, and hands it to the pipeline or to the fleet API.

mod accept;
mod host;
mod reply;
mod route;

use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Method, Request, Response};
use parking_lot::Mutex;
use tracing::{Instrument, Level, Span, debug_span, field};

pub use route::{ClusterName, Route};

use super::access::{ApiRequest, Caller, LastCaller, Purpose, WatchStart};
use super::exchange::Exchange;
use super::fleet::{FleetApi, FleetRoute, Produced, Requester};
use super::forward::{Relay, ReplySource};
use super::pipeline::Pipeline;
use crate::config::Config;
use crate::model::{ClusterId, Domain, Refusal, Verb};
use crate::net::listener::{Handler, Peer, Unanswered};
use crate::net::management::Management;
use crate::net::wire::Incoming;
use accept::AnonymousRequest;
use reply::Reply;

/// What all connections share. Like the pipeline, it lasts as long as the process.
pub struct Service {
    pipeline: &'static Pipeline,
    fleet: FleetApi,
    host_domain: Option<Domain>,
    max_header_size: usize,
    stall_timeout: Duration,
}

pub struct CallerConnection {
    service: &'static Service,
    peer: Arc<Peer>,
    last_caller: LastCaller,
    last_cluster: Mutex<Option<ClusterId>>,
}

/// The body of a request that was not refused.
enum Served {
    Cluster(ReplySource),
    Fleet(Produced),
}

impl Service {
    pub fn new(
        config: &Config,
        pipeline: &'static Pipeline,
        management: Option<Management>,
    ) -> Self {
        Self {
            pipeline,
            fleet: FleetApi::new(config, pipeline, management),
            host_domain: config.host_domain(),
            max_header_size: config.limits.max_header_size.get(),
            stall_timeout: config.timeouts.stall.get(),
        }
    }

    pub fn connect(&'static self, peer: Arc<Peer>) -> CallerConnection {
        let (last_caller, last_cluster) = Default::default();
        CallerConnection { service: self, peer, last_caller, last_cluster }
    }

    /// Writes the proxy's own reply, and ends the exchange.
    fn refuse(
        &self,
        exchange: &mut Exchange,
        method: &Method,
        refusal: &Refusal,
    ) -> Response<Reply> {
        let status =
            reply::refusal(refusal, exchange.resumes_a_watch, exchange.authorized_cluster());
        exchange.note(|entry| entry.set_response_bytes(status.body().len() as u64));
        self.pipeline.record_refusal(exchange, refusal, status.status());
        status.map(|body| {
            let body = (method != Method::HEAD).then_some(body);
            Reply::Own { body, stall_timeout: self.stall_timeout, stall: None }
        })
    }
}

impl Handler for CallerConnection {
    type Body = Reply;

    fn call(
        self: &Arc<Self>,
        mut request: Request<Incoming>,
    ) -> BoxFuture<'static, Response<Reply>> {
        let (this, service) = (self.clone(), self.service);
        // The span has no path, since a query or a proxied URL may hold a secret.
        let span = debug_span!("request", method = %request.method(), cluster = field::Empty);
        let mut exchange = Box::new(service.pipeline.begin(&self.peer, request.headers()));
        let anonymous = match service.accept(&mut exchange, &request) {
            Ok(anonymous) => anonymous,
            Err(refusal) => {
                return Box::pin(ready(
                    span.in_scope(|| service.refuse(&mut exchange, request.method(), &refusal)),
                ));
            }
        };
        // Allocating first lets the future be built in place, where `Box::pin` would copy it.
        let reply = Box::into_pin(Box::write(Box::new_uninit(), async move {
            let _unanswered = Unanswered::count();
            match this.serve(&mut exchange, &mut request, anonymous).await {
                Ok(reply) => reply.map(|body| match body {
                    Served::Cluster(source) => Reply::Relayed(Relay::new(source, exchange)),
                    Served::Fleet(body) => Reply::Fleet(body),
                }),
                Err(refusal) => service.refuse(&mut exchange, request.method(), &refusal),
            }
        }));
        if span.is_disabled() { reply } else { Box::pin(reply.instrument(span)) }
    }
}

impl CallerConnection {
    async fn serve(
        &self,
        exchange: &mut Exchange,
        request: &mut Request<Incoming>,
        anonymous: Option<AnonymousRequest>,
    ) -> Result<Response<Served>, Refusal> {
        let Service { pipeline, host_domain, .. } = self.service;
        let route = Route::of(request, host_domain.as_ref(), &mut self.last_cluster.lock())?;
        let name = match route {
            Route::Cluster { name, prefix } => {
                exchange.prefix = prefix;
                name
            }
            // Rare routes are boxed, so that they do not add to the size of this future.
            Route::Fleet(route) => {
                return Box::pin(self.serve_fleet(exchange, request, route, anonymous)).await;
            }
        };
        if let ClusterName::Id(id) = &name {
            record_cluster(exchange, id);
        }
        let target = exchange.target(request.uri());
        let api =
            ApiRequest::parse(request.method(), target.path, target.query, request.headers())?;
        exchange.resumes_a_watch =
            api.verb == Verb::Watch && api.watch_start != WatchStart::StreamingList;
        exchange.note(|entry| entry.set_request(&api, target));

        let caller = self.authenticate(exchange, request, Purpose::of(&api), anonymous).await?;
        let id = match name {
            ClusterName::Id(id) => id,
            ClusterName::HostLabel(label) => {
                let id = Box::pin(host::resolve(pipeline, &label, &caller)).await?;
                record_cluster(exchange, &id);
                id
            }
        };
        let open = pipeline.admit(exchange, request, caller, &id, api).await?;
        Ok(pipeline.send(exchange, request, &open).await?.map(Served::Cluster))
    }

    async fn serve_fleet(
        &self,
        exchange: &mut Exchange,
        request: &Request<Incoming>,
        route: FleetRoute,
        anonymous: Option<AnonymousRequest>,
    ) -> Result<Response<Served>, Refusal> {
        exchange.note(|entry| route.describe_in(entry));
        let caller = self.authenticate(exchange, request, Purpose::Read, anonymous).await?;
        self.service.pipeline.count_fleet_request(exchange, &caller);
        let requester = Requester { caller, peer: self.peer.clone() };
        let reply = self.service.fleet.answer(route, request, requester).await?;
        exchange.record_reply(&reply);
        Ok(reply.map(Served::Fleet))
    }

    async fn authenticate(
        &self,
        exchange: &mut Exchange,
        request: &Request<Incoming>,
        purpose: Purpose,
        anonymous: Option<AnonymousRequest>,
    ) -> Result<Arc<Caller>, Refusal> {
        let Pipeline { access, budget, .. } = self.service.pipeline;
        let caller =
            access.authenticate(request.headers(), &self.peer, &self.last_caller, purpose).await?;
        exchange.set_caller(&caller);
        if let Some(anonymous) = anonymous {
            anonymous.adopt(exchange, &caller, budget)?;
        }
        Ok(caller)
    }
}

/// Names the cluster in the request's span and its audit line.
fn record_cluster(exchange: &mut Exchange, id: &ClusterId) {
    if tracing::enabled!(Level::DEBUG) {
        Span::current().record("cluster", field::display(id));
    }
    exchange.note(|entry| entry.set_cluster(id));
}
