//! A request's body: streamed as it comes, with a copy kept while that is affordable.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Request};
use tokio_util::task::AbortOnDropHandle;

use crate::config::Limits;
use crate::model::{Failure, Refusal};
use crate::net::budget::{Charge, Need};
use crate::net::listener::BODY_WINDOW;
use crate::net::upstream::BodySink;
use crate::net::wire::Incoming;
use crate::proxy::in_flight::InFlight;

/// The part of a body's copy that its request's charge covers, so that large writes cannot take
/// replay away from ordinary ones.
const FREE: usize = 64 << 10;

/// The limits on bodies, and what is left of `limits.replayBudget`.
pub struct BodyLimits {
    left: AtomicUsize,
    per_body: usize,
    max_body: Option<usize>,
}

/// A request's body, or `None` if it has none, as most do.
#[derive(Default)]
pub struct Upload(Option<Box<UploadBody>>);

struct UploadBody {
    source: Incoming,
    source_ended: bool,
    received: usize,
    /// All that `source` has yielded, unless that outgrew the budget.
    copy: Option<Kept>,
    /// How much of `copy` this attempt has taken.
    replayed: usize,
    /// Taken from `source` or from `copy`, but not yet accepted by the sink.
    unsent: Bytes,
    sink: Option<BodySink>,
    limits: &'static BodyLimits,
    open: Arc<InFlight>,
}

struct Kept {
    /// The body so far. It is copied, since a slice would keep the whole buffer that it was read
    /// into.
    bytes: BytesMut,
    charge: Charge,
    limits: &'static BodyLimits,
}

impl BodyLimits {
    pub fn new(limits: &Limits) -> Self {
        Self {
            left: AtomicUsize::new(limits.replay_budget.get()),
            per_body: limits.max_replay_body_size.get(),
            max_body: limits.max_body_size.map(|size| size.get()),
        }
    }

    fn check(&self, size: usize) -> Result<(), Refusal> {
        match self.max_body {
            Some(max) if size > max => Err(Failure::BodyTooLarge
                .because(format!("the request's body is over limits.maxBodySize of {max} bytes"))),
            _ => Ok(()),
        }
    }
}

impl Upload {
    /// The most that a request's body takes without a further charge.
    pub fn size_of(source: &Incoming, headers: &HeaderMap) -> usize {
        if matches!(source, Incoming::Empty) || source.is_end() {
            return 0;
        }
        let length = declared_length(headers).unwrap_or(usize::MAX);
        length.min(BODY_WINDOW as usize) + length.min(FREE)
    }

    pub fn take_from(
        request: &mut Request<Incoming>,
        limits: &'static BodyLimits,
        open: &Arc<InFlight>,
    ) -> Result<Self, Refusal> {
        if request.body().is_end() {
            return Ok(Self(None));
        }
        limits.check(declared_length(request.headers()).unwrap_or(0))?;
        let charge = open.account().empty_charge();
        Ok(Self(Some(Box::new(UploadBody {
            source: std::mem::replace(request.body_mut(), Incoming::Empty),
            source_ended: false,
            received: 0,
            copy: Some(Kept { bytes: BytesMut::new(), charge, limits }),
            replayed: 0,
            unsent: Bytes::new(),
            sink: None,
            limits,
            open: open.clone(),
        }))))
    }

    pub fn has_body(&self) -> bool {
        self.0.is_some()
    }

    pub fn attach(&mut self, sink: BodySink) {
        if let Some(body) = &mut self.0 {
            body.sink = Some(sink);
        }
    }

    /// Sends the body. This is safe to cancel. An error is the caller's fault; the cluster's shows
    /// in its reply.
    pub async fn send(&mut self) -> Result<(), Refusal> {
        match &mut self.0 {
            Some(body) => body.pump().await,
            None => Ok(()),
        }
    }

    /// Prepares to send the body again from its start, if that is possible.
    pub fn rewind(&mut self) -> bool {
        let Some(body) = &mut self.0 else {
            return true;
        };
        body.sink = None;
        body.unsent = Bytes::new();
        body.replayed = 0;
        body.copy.is_some()
    }

    /// Drops the copy. If the cluster answered early, the rest of the body is sent until the
    /// returned handle is dropped.
    pub fn finish_in_background(self) -> Option<AbortOnDropHandle<()>> {
        let mut body = self.0.filter(|body| body.sink.is_some())?;
        // The part of the copy that this attempt has yet to send is still needed.
        if body.unreplayed().is_empty() {
            body.copy = None;
        }
        Some(AbortOnDropHandle::new(tokio::spawn(async move { drop(body.pump().await) })))
    }
}

impl UploadBody {
    async fn pump(&mut self) -> Result<(), Refusal> {
        let outcome = self.copy_to_sink().await;
        self.sink = None;
        outcome
    }

    async fn copy_to_sink(&mut self) -> Result<(), Refusal> {
        loop {
            if self.unsent.is_empty() {
                let next = self.unreplayed();
                self.unsent = Bytes::copy_from_slice(&next[..next.len().min(FREE)]);
                self.replayed += self.unsent.len();
            }
            let is_last = self.source_ended && self.unreplayed().is_empty();
            let Some(sink) = &mut self.sink else { break };
            if self.unsent.is_empty() && !self.source_ended {
                let chunk = tokio::select! {
                    biased;
                    chunk = self.source.chunk() => chunk,
                    () = sink.closed() => break,
                };
                self.receive(chunk.transpose().map_err(|_| cut_off())?)?;
                continue;
            }
            let sent = sink.send(&mut self.unsent, is_last).await;
            if is_last || sent.is_err() {
                break;
            }
        }
        Ok(())
    }

    fn unreplayed(&self) -> &[u8] {
        self.copy.as_ref().map_or(&[], |copy| &copy.bytes[self.replayed..])
    }

    fn receive(&mut self, chunk: Option<Bytes>) -> Result<(), Refusal> {
        self.source_ended = chunk.is_none() || self.source.is_end();
        if let Some(chunk) = &chunk {
            self.received += chunk.len();
            self.open.count_request_bytes(chunk.len());
            self.limits.check(self.received)?;
            self.copy = self.copy.take().and_then(|copy| copy.with(chunk));
            self.replayed += chunk.len();
        }
        self.unsent = chunk.unwrap_or_default();
        Ok(())
    }
}

impl Kept {
    fn with(mut self, chunk: &[u8]) -> Option<Self> {
        let length = self.bytes.len() + chunk.len();
        if length > self.limits.per_body {
            return None;
        }
        let price = cost(length) - cost(self.bytes.len());
        if price > 0 {
            self.charge.resize(cost(length), Need::Optional).ok()?;
            self.limits.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(price)).ok()?;
        }
        self.bytes.extend_from_slice(chunk);
        Some(self)
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if let refund @ 1.. = cost(self.bytes.len()) {
            self.limits.left.fetch_add(refund, Relaxed);
        }
    }
}

/// Reads a body that the proxy must understand, and puts it back so that it can be forwarded. It is
/// within what its request has been charged for.
pub async fn read_small_body(
    request: &mut Request<Incoming>,
    what: &str,
) -> Result<Bytes, Refusal> {
    let fits = |size| match size <= FREE {
        true => Ok(()),
        false => Err(Failure::BodyTooLarge.because(format!("{what} may be at most 64 KiB"))),
    };
    read_body(request, fits).await
}

/// The same for a body of any size. `make_room` is given each size that it grows to.
pub async fn read_body(
    request: &mut Request<Incoming>,
    mut make_room: impl FnMut(usize) -> Result<(), Refusal>,
) -> Result<Bytes, Refusal> {
    let mut whole = Vec::new();
    while let Some(chunk) = request.body_mut().chunk().await {
        let chunk = chunk.map_err(|_| cut_off())?;
        make_room(whole.len() + chunk.len())?;
        whole.extend_from_slice(&chunk);
    }
    let whole = Bytes::from(whole);
    *request.body_mut() = Incoming::Whole(whole.clone().into());
    Ok(whole)
}

fn cut_off() -> Refusal {
    Failure::BadRequest.because("the request's body was cut off")
}

pub(super) fn declared_length(headers: &HeaderMap) -> Option<usize> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}

fn cost(length: usize) -> usize {
    length.saturating_sub(FREE)
}
