//! Sending a request, and sending it again where that cannot apply it twice.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::upload::declared_length;
use super::{Forwarder, Upload};
use crate::cluster::registry::Generation;
use crate::metrics::ReplayCause;
use crate::model::{Failure, Refusal, Stage, Verb, names};
use crate::net::http2::size_on_http2;
use crate::net::request::{Head, SendError};
use crate::net::upstream::{Lane, UpstreamBody};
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
/// Above this size, even a new HTTP/1.1 connection is as fast as an open HTTP/2 one.
const LARGE_BODY: usize = 512 << 10;
const MAX_OWN_READ: usize = 64 << 10;

/// The generation that a request was sent with. It is borrowed if it is that of the request's view.
pub type UsedGeneration<'a> = Cow<'a, Arc<Generation>>;
pub type SentReply<'a> = (Response<UpstreamBody>, UsedGeneration<'a>);

/// The attempts to send one request.
pub struct Sending<'a, 'h> {
    forwarder: &'a Forwarder,
    open: &'a InFlight,
    head: Head<'h>,
    pub upload: Upload,
    /// True exactly while the cluster may have acted on the request, so it still holds if
    /// [`Self::run`] is cancelled.
    pub may_be_applied: bool,
    /// The generations that met a 401, and when the last one did.
    refused: Vec<Arc<Generation>>,
    refused_at: Option<Instant>,
    unprocessed: u32,
    lost: u32,
}

impl Forwarder {
    /// A small read of the proxy's own, with the stored credential, on the account of the request
    /// that needs it. The body is cut at [`MAX_OWN_READ`].
    pub async fn read(
        &self,
        open: &InFlight,
        target: &str,
        accept: &'static str,
    ) -> Result<Response<Bytes>, Refusal> {
        let headers = [(USER_AGENT, names::AGENT), (ACCEPT, accept)];
        let headers = HeaderMap::from_iter(
            headers.map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        let head = Head::new(&Method::GET, target, &headers);
        let (reply, _) = Sending::new(self, open, head, Upload::default()).run().await?;
        let (head, mut body) = reply.into_parts();
        let body = body.read_up_to(MAX_OWN_READ).await;
        let body = body.map_err(|cut| refusal(&SendError::Lost(cut.to_string()), open))?;
        Ok(Response::from_parts(head, body.into()))
    }
}

impl<'a, 'h> Sending<'a, 'h> {
    pub fn new(
        forwarder: &'a Forwarder,
        open: &'a InFlight,
        head: Head<'h>,
        upload: Upload,
    ) -> Self {
        Self {
            forwarder,
            open,
            head,
            upload,
            may_be_applied: false,
            refused: Vec::new(),
            refused_at: None,
            unprocessed: 0,
            lost: 0,
        }
    }

    /// Sends the request, and again after a 401 or where the cluster did not process it.
    pub async fn run(&mut self) -> Result<SentReply<'a>, Refusal> {
        let (open, cluster) = (self.open, &self.open.cluster);
        loop {
            let generation = match &cluster.first_choice {
                Some(usual) if self.refused.is_empty() && cluster.is_current() => {
                    Cow::Borrowed(usual)
                }
                _ => {
                    let other = Box::pin(cluster.generation(&self.refused, self.refused_at)).await;
                    Cow::Owned(other.map_err(|refusal| with_kubelet_advice(refusal, open))?)
                }
            };
            let outcome = self.attempt(&generation).await;
            // Only a lost exchange leaves the outcome unknown. A reply states it, and a cut-off
            // body cannot have been applied.
            self.may_be_applied =
                matches!(&outcome, Ok(Err(error)) if error.may_have_been_applied());
            let cause = match outcome? {
                Ok(reply) if Via::came_back(&reply) => {
                    let why = format!("cluster {}: {}", cluster.id, Via::REMEDY);
                    return Err(Failure::Loop.because(why));
                }
                Ok(reply) if reply.status() != StatusCode::UNAUTHORIZED => {
                    return Ok((reply, generation));
                }
                Ok(reply) => {
                    cluster.report_401(&generation);
                    // A 401 from behind a proxy subresource may be the workload's, so it is passed on.
                    if open.api().is_proxied() {
                        return Ok((reply, generation));
                    }
                    self.prepare_another_credential(generation.into_owned())?
                }
                Err(error) => self.prepare_replay(&error).ok_or_else(|| refusal(&error, open))?,
            };
            if matches!(cause, ReplayCause::Unprocessed) && self.unprocessed > EAGER_UNPROCESSED {
                Box::pin(sleep(SHEDDING_PAUSE)).await;
            }
            self.forwarder.metrics.count_replay(cause);
        }
    }

    /// Sends the request once. The outer error is the caller's fault, and the inner one the cluster's.
    async fn attempt(
        &mut self,
        generation: &Generation,
    ) -> Result<Result<Response<UpstreamBody>, SendError>, Refusal> {
        if !self.head.impersonation.is_empty() && generation.acts_as_another() {
            return Err(Failure::Forbidden.because(format!(
                "the kubeconfig of cluster {} sets `as`, so Impersonate-* headers are refused",
                self.open.cluster.id
            )));
        }
        let too_large = || Failure::HeadersTooLarge.because("the request is too large to forward");
        let head = generation.sign(self.head).ok_or_else(too_large)?;
        let mut sent =
            match generation.pool.send(self.lane(generation), &head, self.open.account()).await {
                Ok(sent) => sent,
                Err(error) => return Ok(Err(error)),
            };
        self.may_be_applied = true;
        let Some(sink) = sent.sink.take() else {
            return Ok(sent.await);
        };
        self.upload.attach(sink);
        // The cluster may answer before it has read the whole body.
        tokio::select! {
            biased;
            reply = &mut sent => Ok(reply),
            Err(refusal) = self.upload.send() => Err(refusal),
        }
    }

    fn lane(&self, generation: &Generation) -> Lane {
        match self.open.api() {
            api if api.upgrade.is_some() || is_outsize(&self.head) => Lane::Dedicated,
            api if api.verb == Verb::Watch => Lane::Watch,
            api if api.is_stream() => Lane::Workload,
            _ if self.head.has_body && generation.pool.link().is_far() && self.is_large() => {
                Lane::Upload
            }
            _ => Lane::Short,
        }
    }

    fn is_large(&self) -> bool {
        declared_length(self.head.headers).is_some_and(|length| length > LARGE_BODY)
    }

    fn prepare_another_credential(
        &mut self,
        refused: Arc<Generation>,
    ) -> Result<ReplayCause, Refusal> {
        let id = &self.open.cluster.id;
        if self.refused.len() == MAX_CREDENTIALS {
            return Err(Failure::CredentialRejected.because(format!(
                "cluster {id} answered 401 to more than {MAX_CREDENTIALS} credentials in a row"
            )));
        }
        if !self.upload.rewind() {
            return Err(Failure::CredentialRejected.because(format!(
                "cluster {id} answered 401, and the request's body could not be kept for another \
                 credential (limits.maxReplayBodySize, limits.replayBudget, limits.memoryBudget); \
                 try again"
            )));
        }
        self.refused.push(refused);
        self.refused_at = Some(Instant::now());
        Ok(ReplayCause::Unauthorized)
    }

    /// Returns `None` if the request may not be sent again after this error.
    fn prepare_replay(&mut self, error: &SendError) -> Option<ReplayCause> {
        let api = self.open.api();
        let is_safe = matches!(*self.head.method, Method::GET | Method::HEAD)
            && api.upgrade.is_none()
            && !api.is_write();
        let (count, most, cause) = match error {
            SendError::Unprocessed(_) => {
                (&mut self.unprocessed, MAX_UNPROCESSED, ReplayCause::Unprocessed)
            }
            SendError::Lost(_) if is_safe => {
                (&mut self.lost, MAX_LOST, ReplayCause::ConnectionLost)
            }
            _ => return None,
        };
        *count += 1;
        (*count <= most && self.upload.rewind()).then_some(cause)
    }
}

/// Whether the request needs its own connection. nginx closes an HTTP/2 connection over a field that
/// takes more than 8 KiB on the wire, or over four such.
fn is_outsize(head: &Head<'_>) -> bool {
    let (mut fields, mut total) = (0, head.target.len());
    head.for_each_field(|name, value| {
        fields += 1;
        total += name.as_str().len() + value.len();
    });
    let is_large = |text: &[u8]| size_on_http2(text) > MAX_SHARED_FIELD;
    let mut has_large = is_large(head.target.as_bytes());
    if total > MAX_SHARED_FIELD {
        head.for_each_field(|name, value| {
            has_large |= is_large(name.as_ref()) || is_large(value.as_ref())
        });
    }
    has_large || total > MAX_SHARED_HEAD || fields > MAX_SHARED_FIELDS
}

/// The refusal for a request that the cluster may have seen. A write's must not look like one that is
/// safe to repeat.
pub fn unknown_outcome(cause: Refusal, open: &InFlight) -> Refusal {
    if !open.api().is_write() {
        return cause;
    }
    Failure::OutcomeUnknown.because(format!(
        "the request was sent, and may or may not have been carried out, so check before you \
         repeat it: {}",
        cause.message
    ))
}

/// A 401 that the API server does not give for its own paths comes from whatever serves this one.
fn with_kubelet_advice(refusal: Refusal, open: &InFlight) -> Refusal {
    if refusal.failure != Failure::CredentialRejected
        || !open.api().is_for_a_kubelet()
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
