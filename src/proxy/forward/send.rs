//! Sending a request, and sending it again where that cannot apply it twice.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::Forwarder;
use super::upload::Upload;
use crate::cluster::registry::Generation;
use crate::metrics::ReplayCause;
use crate::model::{Failure, Refusal, Stage, Verb, names};
use crate::net::budget::Account;
use crate::net::upstream::{Lane, Pool, SendError, UpstreamBody, size_on_http2};
use crate::net::wire::Via;
use crate::proxy::in_flight::InFlight;

/// The most replays of a request that was not processed. A GOAWAY on a busy connection can turn a
/// request back repeatedly.
const MAX_UNPROCESSED: u32 = 40;
/// Replays beyond this many pause first, since the server is then shedding load.
const EAGER_UNPROCESSED: u32 = 8;
const SHEDDING_PAUSE: Duration = Duration::from_millis(25);
const MAX_LOST: u32 = 2;
const MAX_CREDENTIALS: usize = 16;
/// The largest header field on a shared connection. It leaves room for a server's base path.
const MAX_SHARED_FIELD: usize = (8 << 10) - 256;
const MAX_SHARED_HEAD: usize = 16 << 10;
const MAX_SHARED_FIELDS: usize = 90;
const MAX_OWN_READ: usize = 64 << 10;

/// A reply, and the pool that it came through.
pub type Answered = (Response<UpstreamBody>, Arc<Pool>);

/// A request without its credential.
#[derive(Clone)]
pub struct Outbound {
    pub method: Method,
    pub target: PathAndQuery,
    pub headers: HeaderMap,
    pub impersonates: bool,
}

impl Outbound {
    /// Whether the request needs its own connection. nginx closes an HTTP/2 connection over a field
    /// that takes more than 8 KiB on the wire, or over four such.
    fn is_outsize(&self) -> bool {
        let fields = self.headers.iter().map(|(name, value)| (name.as_ref(), value.as_bytes()));
        let mut total = 0;
        for (name, value) in fields.chain([(&b""[..], self.target.as_str().as_bytes())]) {
            total += name.len() + value.len();
            if size_on_http2(name).max(size_on_http2(value)) > MAX_SHARED_FIELD {
                return true;
            }
        }
        total > MAX_SHARED_HEAD || self.headers.len() > MAX_SHARED_FIELDS
    }
}

impl Forwarder {
    /// A small read of the proxy's own, with the stored credential, on the account of the request
    /// that needs it. The body is cut at [`MAX_OWN_READ`].
    pub async fn read(
        &self,
        open: &InFlight,
        account: &Arc<Account>,
        target: &str,
        accept: &'static str,
    ) -> Result<Response<Bytes>, Refusal> {
        let too_long = |_| Failure::UrlTooLong.because("the request's path is too long");
        let headers = [(USER_AGENT, names::AGENT), (ACCEPT, accept)];
        let outbound = Outbound {
            method: Method::GET,
            target: target.try_into().map_err(too_long)?,
            headers: headers
                .map(|(name, value)| (name, HeaderValue::from_static(value)))
                .into_iter()
                .collect(),
            impersonates: false,
        };
        let (reply, _) =
            self.send(open, account, &outbound, &mut Upload::default(), &mut false).await?;
        let (head, mut body) = reply.into_parts();
        let body = body.read_up_to(MAX_OWN_READ).await;
        let body = body.map_err(|cut| refusal(&SendError::Lost(cut.to_string()), open))?;
        Ok(Response::from_parts(head, body.into()))
    }

    /// Sends the request, and again after a 401 or where the cluster did not process it.
    ///
    /// `may_be_applied` is true exactly while the cluster may have acted on the request, so it
    /// still holds if this future is dropped.
    pub(super) async fn send(
        &self,
        open: &InFlight,
        account: &Arc<Account>,
        outbound: &Outbound,
        upload: &mut Upload,
        may_be_applied: &mut bool,
    ) -> Result<Answered, Refusal> {
        let api = open.grant.request();
        let cluster = &open.cluster;
        let lane = match api.is_stream() {
            _ if api.upgrade.is_some() || outbound.is_outsize() => Lane::Dedicated,
            true if api.verb == Verb::Watch => Lane::Watch,
            true => Lane::Workload,
            false => Lane::Short,
        };
        let is_safe = matches!(outbound.method, Method::GET | Method::HEAD)
            && api.upgrade.is_none()
            && !api.is_write();
        let mut refused = Vec::new();
        let mut refused_at = None;
        let mut unprocessed = 0;
        let mut lost = 0;
        loop {
            let generation = cluster.generation(&refused, refused_at).await;
            let generation = generation.map_err(|refusal| with_kubelet_advice(refusal, open))?;
            if outbound.impersonates && generation.acts_as_another() {
                return Err(Failure::Forbidden.because(format!(
                    "the kubeconfig of cluster {} sets `as`, so Impersonate-* headers are refused",
                    cluster.id
                )));
            }
            let outcome =
                attempt(&generation, lane, account, outbound, upload, may_be_applied).await;
            // Only a lost exchange leaves the outcome unknown. A reply states it, and a cut-off
            // body cannot have been applied.
            *may_be_applied = matches!(&outcome, Ok(Err(error)) if error.may_have_been_applied());
            let cause = match outcome? {
                Ok(reply) if Via::came_back(&reply) => {
                    return Err(Failure::Loop.because(format!(
                        "cluster {}: {}",
                        cluster.id,
                        Via::REMEDY
                    )));
                }
                Ok(reply) if !is_our_401(&reply, open) => {
                    if reply.status() == StatusCode::UNAUTHORIZED {
                        cluster.report_401(&generation);
                    }
                    return Ok((reply, generation.pool.clone()));
                }
                Ok(_) => {
                    cluster.report_401(&generation);
                    if refused.len() == MAX_CREDENTIALS {
                        return Err(Failure::CredentialRejected.because(format!(
                            "cluster {} answered 401 to more than {MAX_CREDENTIALS} credentials in a row",
                            cluster.id
                        )));
                    }
                    if !upload.rewind() {
                        return Err(Failure::CredentialRejected.because(format!(
                            "cluster {} answered 401, and the request's body could not be kept \
                             for another credential (limits.maxReplayBodySize, limits.replayBudget, limits.memoryBudget); try again",
                            cluster.id
                        )));
                    }
                    refused.push(generation);
                    refused_at = Some(Instant::now());
                    ReplayCause::Unauthorized
                }
                Err(SendError::Unprocessed(_))
                    if unprocessed < MAX_UNPROCESSED && upload.rewind() =>
                {
                    unprocessed += 1;
                    if unprocessed > EAGER_UNPROCESSED {
                        Box::pin(sleep(SHEDDING_PAUSE)).await;
                    }
                    ReplayCause::Unprocessed
                }
                Err(SendError::Lost(_)) if is_safe && lost < MAX_LOST && upload.rewind() => {
                    lost += 1;
                    ReplayCause::ConnectionLost
                }
                Err(error) => return Err(refusal(&error, open)),
            };
            self.metrics.count_replay(cause);
        }
    }
}

/// Sends the request once. The outer error is the caller's fault, and the inner one the cluster's.
async fn attempt(
    generation: &Generation,
    lane: Lane,
    account: &Arc<Account>,
    outbound: &Outbound,
    upload: &mut Upload,
    is_sent: &mut bool,
) -> Result<Result<Response<UpstreamBody>, SendError>, Refusal> {
    let head = generation.sign(&outbound.method, &outbound.target, &outbound.headers);
    let mut head = head
        .ok_or_else(|| Failure::HeadersTooLarge.because("the request is too large to forward"))?;
    head.has_body = upload.has_body();
    let mut exchange = match generation.pool.send(lane, &head, account).await {
        Ok(exchange) => exchange,
        Err(error) => return Ok(Err(error)),
    };
    *is_sent = true;
    let Some(sink) = exchange.sink.take() else {
        return Ok(exchange.await);
    };
    upload.attach(sink);
    // The cluster may answer before it has read the whole body.
    tokio::select! {
        biased;
        reply = &mut exchange => Ok(reply),
        Err(refusal) = upload.send() => Err(refusal),
    }
}

/// Whether a 401 is about the proxy's credential. One from behind a proxy subresource may be the
/// workload's, so it is passed on, though the credential is still verified.
fn is_our_401(reply: &Response<UpstreamBody>, open: &InFlight) -> bool {
    reply.status() == StatusCode::UNAUTHORIZED && !open.grant.request().is_proxied()
}

/// A 401 that the API server does not give for its own paths comes from whatever serves this one.
fn with_kubelet_advice(refusal: Refusal, open: &InFlight) -> Refusal {
    if refusal.failure != Failure::CredentialRejected
        || !open.grant.request().is_for_a_kubelet()
        || open.cluster.active_generation().is_none()
    {
        return refusal;
    }
    Failure::CredentialRejected.because(format!(
        "cluster {} accepts fleetgate's credential, but the pod's kubelet answered 401 to the API \
         server; check the API server's kubelet client certificate, and the kubelet's client CA",
        open.cluster.id
    ))
}

fn refusal(error: &SendError, open: &InFlight) -> Refusal {
    let id = &open.cluster.id;
    match error {
        SendError::Dial(dial) if dial.stage == Stage::Resolve => {
            Failure::InvalidCluster.because(format!("cluster {id} cannot be used: {error}"))
        }
        SendError::OverBudget(over) => (*over).into(),
        SendError::Malformed(_) => Failure::BadUpstream.because(format!("cluster {id}: {error}")),
        _ => Failure::Unreachable.because(format!(
            "cluster {id} is unreachable: {error}; see /health/{id} on fleetgate's admin listener"
        )),
    }
}
