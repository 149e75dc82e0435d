//! Sending one request to one cluster: its limits, headers, replays and relayed reply.

mod cached;
mod framing;
mod headers;
mod relay;
mod send;
mod upgrade;
mod upload;
mod urls;
mod versions;

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::Either;
use http::uri::PathAndQuery;
use http::{HeaderValue, Request, Response, StatusCode};
use tokio::time::Instant;

pub use crate::proxy::in_flight::{Guard, InFlight, Streams};
pub use relay::Relay;
pub use upload::{Upload, read_body, read_small_body};

use crate::cluster::credential::Impersonation;
use crate::config::{Config, IdentityMode, Limits};
use crate::metrics::Metrics;
use crate::model::{Failure, Refusal, Verb};
use crate::net::budget::Need;
use crate::net::wire::Incoming;
use crate::proxy::audit;
use crate::proxy::documents::{DocumentRequest, DocumentStore};
use cached::Lookup;
use framing::{Framing, WholeEvents};
use send::Outbound;
use upgrade::Frames;
use upload::BodyLimits;
use urls::Urls;
use versions::Versions;

/// The bytes of a request's names and a reply's headers that a stream's fixed cost already covers.
const USUAL_KEPT: usize = 1 << 10;

pub struct Forwarder {
    body_limits: Arc<BodyLimits>,
    metrics: Arc<Metrics>,
    limits: Limits,
    max_reply_head: usize,
    documents: Option<DocumentStore>,
    versions: Arc<Versions>,
}

/// A request that is authorized and within its limits.
pub struct Admitted {
    pub guard: Guard,
    pub request: Request<Incoming>,
    /// The path and query after the cluster's prefix, byte for byte.
    pub target: PathAndQuery,
    /// Whether the cluster was named by its host, and so has no prefix.
    pub by_host: bool,
    pub forwarded_for: Option<HeaderValue>,
    pub acts_as: Option<Impersonation>,
}

impl Forwarder {
    pub fn new(config: &Config, metrics: Arc<Metrics>, documents: Option<DocumentStore>) -> Self {
        Self {
            documents,
            versions: Arc::default(),
            body_limits: Arc::new(BodyLimits::new(&config.limits)),
            metrics,
            limits: config.limits.clone(),
            max_reply_head: config.upstream.max_reply_header_size.get(),
        }
    }

    /// Sends the request, and returns the cluster's reply. A reply takes `audit` along, to log it
    /// when the stream ends.
    pub async fn forward(
        self: &Arc<Self>,
        admitted: Admitted,
        audit: &mut Option<Box<audit::AuditEntry>>,
    ) -> Result<Response<Relay>, Refusal> {
        let Admitted { mut guard, mut request, target, by_host, forwarded_for, acts_as } = admitted;
        let size = guard.charge.bytes();
        let open = guard.open();
        let api = open.grant.request();
        let cluster = &open.cluster;

        // An upgraded connection outlives the listener's descriptor for it, so it needs one of its
        // own.
        let caller_side = match api.upgrade {
            Some(_) => {
                Some((hyper::upgrade::on(&mut request), guard.account().open_caller_socket()?))
            }
            None => None,
        };
        let (mut parts, body) = request.into_parts();
        if api.is_proxied()
            && let Some(generation) = cluster.active_generation()
        {
            let server = &generation.pool.endpoint().server;
            Urls { id: &cluster.id, by_host, server, path: target.path() }
                .rewrite_request(&mut parts);
        }
        let mut upload = Upload::new(body, &parts.headers, &self.body_limits, &guard)?;
        let mut outbound = Outbound {
            headers: headers::for_cluster(
                parts.headers,
                &open.grant,
                acts_as.as_ref(),
                forwarded_for,
            )?,
            method: parts.method,
            target,
            impersonates: acts_as.is_some(),
        };
        let has_versions = matches!(api.verb, Verb::List | Verb::Watch);
        let is_tapped = has_versions && self.versions.admit(open, &mut outbound)?;
        let mut may_be_applied = false;
        let sent = match self.lookup(&guard, &outbound).filter(|_| !upload.has_body()) {
            // Boxed, so that other requests do not carry this future's size.
            Some(lookup) => Either::Left(Box::pin(lookup.run())),
            None => Either::Right(self.send(
                open,
                guard.account(),
                &outbound,
                &mut upload,
                &mut may_be_applied,
            )),
        };
        let outcome = open.unless_ended(pin!(sent)).await;
        if let Some(entry) = audit {
            entry.set_request_bytes(open.request_bytes());
        }
        let (mut reply, pool) = match outcome {
            Err(refusal) if may_be_applied && api.is_write() => {
                return Err(unknown_outcome(&refusal));
            }
            outcome => outcome?,
        };
        if has_versions {
            self.versions.check_reply(open, &outbound.target, &reply)?;
        }
        if reply.status() == StatusCode::FORBIDDEN {
            cluster.health.report_403();
            if open.mode == IdentityMode::Impersonate {
                cluster.health.set_forbidden_caller(acts_as);
            }
        }
        let switched = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let tunnel = match caller_side {
            Some(caller_side) if switched => Some((
                caller_side,
                Frames::of(api, reply.headers()),
                hyper::upgrade::on(&mut reply),
            )),
            None if switched => {
                let unasked = format!("cluster {} switched protocols unasked", cluster.id);
                return Err(Failure::BadUpstream.because(unasked));
            }
            // A refused upgrade is an ordinary reply, and nothing more is relayed after it.
            _ => None,
        };
        let head_size =
            headers::check_reply_size(reply.headers(), self.max_reply_head, &cluster.id)?;
        headers::for_caller(&mut reply, cluster);
        let server = &pool.endpoint().server;
        Urls { id: &cluster.id, by_host, server, path: outbound.target.path() }
            .rewrite_reply(&mut reply, api.is_proxied())?;
        self.metrics.observe(api.verb, open.began.elapsed());

        let framing = if api.verb == Verb::Watch { Framing::of(&reply) } else { None };
        let max_event = self.limits.max_watch_event_size.get();
        let events = framing.map(|framing| {
            WholeEvents::new(framing, max_event, api.watch_start, guard.account().empty_charge())
        });
        let tap = match has_versions && (switched || reply.status() == StatusCode::OK) {
            true => self.follow_versions(&guard, &outbound.target, framing, is_tapped),
            false => None,
        };
        if let Some(entry) = audit {
            entry.set_reply(&reply);
            entry.expect_name(&reply, guard.account());
            if api.is_stream() {
                entry.log_start();
            }
        }
        let upload = upload.finish_in_background();
        let is_write = api.is_write();
        // Impersonation headers are slices, which keep the caller's whole head alive.
        let request_is_kept = upload.is_some() || api.acts_as.is_some();
        let names = api.resource.len() + api.namespace.len() + api.name.len();
        let kept = if request_is_kept { size } else { 0 }
            + 2 * (names + head_size).saturating_sub(USUAL_KEPT);
        guard.charge.resize(kept, Need::OpenConnection).map_err(|over| match is_write {
            true => unknown_outcome(&over.into()),
            false => over.into(),
        })?;
        if reply.status().as_u16() >= 400 {
            guard.open().tally.count_error();
        }
        guard.answered(pool, upload);
        guard.log_at_end(audit.take());
        Ok(reply.map(|body| match tunnel {
            Some(((caller_side, descriptor), frames, cluster_side)) => {
                tokio::spawn(async move {
                    upgrade::run(caller_side, cluster_side, frames, guard).await;
                    // Keep the empty body until now, since it holds the charge for the connection.
                    drop((descriptor, body));
                });
                Relay::empty()
            }
            None => Relay::new(body, events, guard).tapped(tap),
        }))
    }

    /// `None` unless the request is for a document that the cache takes.
    fn lookup<'a>(&'a self, guard: &'a Guard, outbound: &'a Outbound) -> Option<Lookup<'a>> {
        let store = self.documents.as_ref()?;
        let Outbound { method, target, headers, .. } = outbound;
        let wanted = DocumentRequest::of(&guard.open().cluster.id, method, target, headers)?;
        Some(Lookup { forwarder: self, store, guard, outbound, wanted, began: Instant::now() })
    }
}

/// The refusal for a write that the cluster may have seen. It must not look like one that is safe
/// to repeat.
fn unknown_outcome(cause: &Refusal) -> Refusal {
    Failure::OutcomeUnknown.because(format!(
        "the request was sent, and may or may not have been carried out, so check before you \
         repeat it: {}",
        cause.message
    ))
}
