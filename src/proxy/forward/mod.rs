//! Sending one admitted request to its cluster, and relaying the reply.

mod cached;
mod compression;
mod framing;
mod headers;
mod relay;
mod reply;
mod send;
mod upgrade;
mod upload;
mod urls;
mod versions;

use std::pin::pin;
use std::sync::Arc;

use http::{Request, Response};

pub use relay::{Relay, ReplySource};
pub use upload::{Upload, read_body, read_small_body};

use crate::cluster::credential::Impersonation;
use crate::config::Config;
use crate::metrics::Metrics;
use crate::model::Refusal;
use crate::net::request::Head;
use crate::net::wire::Incoming;
use crate::proxy::access::WatchStart;
use crate::proxy::documents::DocumentStore;
use crate::proxy::exchange::Exchange;
use crate::proxy::in_flight::InFlight;
use reply::Answered;
use send::{Sending, unknown_outcome};
use upgrade::CallerSide;
use upload::BodyLimits;
use urls::Urls;
use versions::Versions;

pub struct Forwarder {
    body_limits: BodyLimits,
    metrics: Arc<Metrics>,
    max_watch_event: usize,
    max_reply_head: usize,
    documents: Option<DocumentStore>,
    versions: Versions,
}

impl Forwarder {
    pub fn new(config: &Config, metrics: Arc<Metrics>, documents: Option<DocumentStore>) -> Self {
        Self {
            body_limits: BodyLimits::new(&config.limits),
            metrics,
            max_watch_event: config.limits.max_watch_event_size.get(),
            max_reply_head: config.upstream.max_reply_header_size.get(),
            documents,
            versions: Versions::default(),
        }
    }

    /// Sends the request, and returns the cluster's reply as its caller is to get it.
    pub async fn forward(
        &'static self,
        exchange: &mut Exchange,
        request: &mut Request<Incoming>,
        open: &Arc<InFlight>,
    ) -> Result<Response<ReplySource>, Refusal> {
        let caller_side = CallerSide::of(request, open)?;
        let upload = Upload::take_from(request, &self.body_limits, open)?;
        let is_tapped = self.prepare(exchange, request, open)?;
        let inflater_room = compression::negotiate(request.headers_mut(), open, is_tapped);

        let (target, peer) = (exchange.target(request.uri()), exchange.peer.clone());
        let head = Head {
            forwarded_for: peer.forwarded_for.as_slice(),
            impersonation: open.acts_as()?.map_or(&[], Impersonation::headers),
            has_body: upload.has_body(),
            lists_first: open.api().watch_start != WatchStart::AfterVersion,
            ..Head::new(request.method(), target.whole, request.headers())
        };
        let mut sending = Sending::new(self, open, head, upload);
        let outcome = match self.document_lookup(open, target, head) {
            // Boxed, so that other requests do not carry this future's size.
            Some(lookup) => open.unless_ended(Box::pin(lookup.run()).as_mut()).await,
            None => open.unless_ended(pin!(sending.run())).await,
        };
        let (mut reply, generation) = match outcome {
            Err(refusal) if sending.may_be_applied => return Err(unknown_outcome(refusal, open)),
            outcome => outcome?,
        };

        if let Some(room) = inflater_room {
            reply = compression::inflate(reply, room);
        }
        let upload = sending.upload;
        self.relay(
            exchange,
            Answered { reply, generation, open, target, upload, caller_side, is_tapped },
        )
    }

    /// Makes the caller's headers into the cluster's. Returns whether the reply's versions are to be
    /// noted.
    fn prepare(
        &self,
        exchange: &Exchange,
        request: &mut Request<Incoming>,
        open: &InFlight,
    ) -> Result<bool, Refusal> {
        if open.api().is_proxied()
            && let Some(generation) = open.cluster.active_generation()
        {
            let (by_host, server) = (exchange.is_by_host(), &generation.pool.endpoint().server);
            Urls { id: &open.cluster.id, by_host, server, path: "" }.rewrite_request(request);
        }
        headers::for_cluster(request.headers_mut(), &open.grant)?;
        self.versions.check_request(open, request.uri().query().unwrap_or_default())
    }
}
