//! One authorized request to one cluster: admit, inject, replay, relay.

mod admission;
mod framing;
mod headers;
mod redirect;
mod relay;
mod send;
mod streams;
mod upgrade;
mod upload;

use std::sync::Arc;

use http::uri::PathAndQuery;
use http::{HeaderValue, Request, Response, StatusCode};
use tokio::time::Instant;

pub use headers::CLUSTER_HEADER;
pub use relay::Relay;
pub use streams::Streams;
pub use upload::Upload;

use crate::cluster::credential::Impersonation;
use crate::cluster::registry::Cluster;
use crate::config::{Config, IdentityMode, Limits};
use crate::metrics::Metrics;
use crate::model::{Failure, Refusal, Verb};
use crate::net::budget::{Budget, Charge, Need};
use crate::net::wire::{Incoming, Order};
use crate::proxy::access::Grant;
use crate::proxy::audit;
use framing::{Events, Framing};
use send::Outbound;
use upload::BodyLimits;

/// A stream's own cost covers a request's names and a reply's headers of this size.
const USUAL_KEPT: usize = 1 << 10;

pub struct Forwarder {
    pub streams: Streams,
    body_limits: Arc<BodyLimits>,
    metrics: Arc<Metrics>,
    limits: Limits,
    max_reply_head: usize,
}

/// A request, with what the proxy has worked out about it.
pub struct Authorized {
    pub grant: Grant,
    pub cluster: Arc<Cluster>,
    pub request: Request<Incoming>,
    /// The path and query after the cluster's prefix, byte for byte.
    pub target: PathAndQuery,
    /// Whether the cluster was named by its host, and so has no prefix.
    pub by_host: bool,
    pub forwarded_for: Option<HeaderValue>,
    /// For the request's head and body. It moves to the cluster's account.
    pub charge: Charge,
}

impl Forwarder {
    pub fn new(config: &Config, budget: Arc<Budget>, metrics: Arc<Metrics>) -> Self {
        Self {
            streams: Streams::new(config, budget),
            body_limits: Arc::new(BodyLimits::new(&config.limits)),
            metrics,
            limits: config.limits.clone(),
            max_reply_head: config.upstream.max_reply_header_size.get(),
        }
    }

    /// On success the reply takes `audit` along, to log it when the stream ends.
    pub async fn forward(
        &self,
        authorized: Authorized,
        audit: &mut Option<Box<audit::Entry>>,
    ) -> Result<Response<Relay>, Refusal> {
        let Authorized { grant, cluster, mut request, target, by_host, forwarded_for, charge } =
            authorized;
        let began = Instant::now();
        let size = charge.bytes();
        drop(charge);
        let acts_as = acts_as(&grant, &cluster)?.cloned();
        if let Some(entry) = audit {
            entry.set_impersonated(acts_as.as_ref().and_then(Impersonation::user));
        }
        let mut guard = self.streams.admit(grant, cluster, size, began)?;
        let open = guard.open();
        let (api, cluster) = (open.grant.request(), &open.cluster);

        // An upgraded connection leaves the listener's care, and with it the listener's descriptor.
        let caller_side = match api.upgrade {
            Some(_) => {
                Some((hyper::upgrade::on(&mut request), guard.account().open_caller_socket()?))
            }
            None => None,
        };
        let (parts, body) = request.into_parts();
        let mut upload = Upload::new(body, &parts.headers, &self.body_limits, guard.account())?;
        let outbound = Outbound {
            headers: headers::for_cluster(parts.headers, api, acts_as.as_ref(), forwarded_for)?,
            method: parts.method,
            target,
            impersonates: acts_as.is_some(),
        };
        let mut may_be_applied = false;
        let outcome = tokio::select! {
            biased;
            outcome = self.send(&guard, &outbound, &mut upload, &mut may_be_applied) => outcome,
            () = open.interrupt.given(Order::Finish) => Err(open.why_ended()),
        };
        let (mut reply, pool) = match outcome {
            Err(refusal) if may_be_applied && api.is_write() => {
                return Err(unknown_outcome(&refusal));
            }
            outcome => outcome?,
        };
        if reply.status() == StatusCode::FORBIDDEN {
            cluster.health.report_403();
            if cluster.mode == IdentityMode::Impersonate {
                cluster.health.set_forbidden_caller(acts_as);
            }
        }
        let switched = reply.status() == StatusCode::SWITCHING_PROTOCOLS;
        let tunnel = match caller_side {
            Some(caller_side) if switched => Some((caller_side, hyper::upgrade::on(&mut reply))),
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
        redirect::rewrite(&mut reply, &cluster.id, by_host, server, outbound.target.path())?;
        self.metrics.observe(api.verb, began.elapsed());

        let framing = (api.verb == Verb::Watch).then(|| Framing::of(&reply)).flatten();
        let max_event = self.limits.max_watch_event_size.get();
        let events = framing.map(|framing| {
            Events::new(framing, max_event, api.watch_start, guard.account().empty_charge())
        });
        if let Some(entry) = audit {
            entry.set_reply(&reply, None);
            if api.is_stream() {
                entry.log_start();
            }
        }
        let (upload, is_write) = (upload.finish_in_background(), api.is_write());
        // Impersonation headers are slices, which keep the caller's whole head alive.
        let request_is_kept = upload.is_some() || api.acts_as.is_some();
        let names = api.resource.len() + api.namespace.len() + api.name.len();
        let kept = if request_is_kept { size } else { 0 }
            + 2 * (names + head_size).saturating_sub(USUAL_KEPT);
        guard.charge.resize(kept, Need::OpenConnection).map_err(|over| match is_write {
            true => unknown_outcome(&over.into()),
            false => over.into(),
        })?;
        guard.answered(pool, upload, audit.take());
        Ok(reply.map(|body| match tunnel {
            Some(((caller_side, descriptor), cluster_side)) => {
                tokio::spawn(async move {
                    upgrade::run(caller_side, cluster_side, guard).await;
                    // The empty body holds the charge for the connection.
                    drop((descriptor, body));
                });
                Relay::empty()
            }
            None => Relay::new(body, events, guard),
        }))
    }
}

/// Whatever ended it, a write that the cluster may have seen must not look like one to repeat.
fn unknown_outcome(cause: &Refusal) -> Refusal {
    Failure::OutcomeUnknown.because(format!(
        "the request was sent, and may or may not have been carried out, so check before you \
         repeat it: {}",
        cause.message
    ))
}

/// As whom the request reaches the cluster, if not as the stored credential.
fn acts_as<'a>(grant: &'a Grant, cluster: &Cluster) -> Result<Option<&'a Impersonation>, Refusal> {
    let refuse = |why| {
        Failure::Forbidden.because(format!("cluster {} is used as the caller, {why}", cluster.id))
    };
    match (cluster.mode, &grant.request().acts_as) {
        (IdentityMode::Credential, requested) => Ok(requested.as_ref()),
        (IdentityMode::Impersonate, Some(_)) => Err(refuse("so Impersonate-* headers are refused")),
        (IdentityMode::Impersonate, None) => (grant.caller().impersonation().map(Some))
            .ok_or_else(|| refuse("whose user or group name cannot be sent in a header")),
    }
}
