//! One request and its reply, over whichever protocol the cluster speaks.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use http::Response;
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::http1;
use super::inflate::{Inflater, InflaterRoom};
use crate::net::http2;
use crate::net::request::{Head, SendError};
use crate::net::wire::{Broken, Incoming};

/// A request whose head is on its way. It resolves to the reply.
pub struct SentRequest {
    pub(super) reply: PendingReply,
    /// Where the body goes, if the head announced one.
    pub sink: Option<BodySink>,
}

pub(super) enum PendingReply {
    Http2(Option<http2::Receiver>),
    Http1(BoxFuture<'static, Result<Response<UpstreamBody>, SendError>>),
}

/// Takes a request's body. Dropping it before the last chunk breaks the request, so half a body
/// never passes for a whole one.
pub struct BodySink(pub(super) SinkKind);

pub(super) enum SinkKind {
    Http2(http2::Sender),
    /// Each chunk, and whether it is the last.
    Http1(mpsc::Sender<(Bytes, bool)>),
}

pub struct UpstreamBody(pub(super) BodyKind);

pub(super) enum BodyKind {
    Http2(http2::Receiver),
    /// A body over HTTP/1.1, or one that has been read already.
    Other(Box<(Incoming, http1::Http1Cost)>),
    Inflated(Box<Inflater>),
}

impl SentRequest {
    pub(super) fn over_http2(
        permit: http2::StreamPermit,
        head: &Head<'_>,
        authority: &str,
        window: http2::Window,
    ) -> Result<Self, SendError> {
        let (receiver, sender) = permit.send(head, authority, window)?;
        let sink = sender.map(|sender| BodySink(SinkKind::Http2(sender)));
        Ok(Self { reply: PendingReply::Http2(Some(receiver)), sink })
    }

    /// Reports the wait for the answer as the link's round trip, since HTTP/1.1 has no PING.
    pub(super) fn measuring(mut self, link: Arc<http2::KnownLink>) -> Self {
        let (sink, began) = (self.sink.take(), Instant::now());
        let reply = self.inspect_ok(move |_| link.note_round_trip(began.elapsed()));
        Self { reply: PendingReply::Http1(Box::pin(reply)), sink }
    }
}

impl Future for SentRequest {
    type Output = Result<Response<UpstreamBody>, SendError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.reply {
            PendingReply::Http1(reply) => reply.as_mut().poll(cx),
            PendingReply::Http2(receiver) => {
                let Some(mut body) = receiver.take() else {
                    return Poll::Pending;
                };
                let Poll::Ready(head) = body.poll_head(cx)? else {
                    *receiver = Some(body);
                    return Poll::Pending;
                };
                Poll::Ready(Ok(head.map(|()| UpstreamBody(BodyKind::Http2(body)))))
            }
        }
    }
}

impl UpstreamBody {
    pub fn whole(body: Bytes) -> Self {
        Self(BodyKind::Other(Box::new((Incoming::Whole(body.into()), http1::Http1Cost::FREE))))
    }

    /// This body, which is in gzip, as plain bytes.
    pub fn inflated(self, room: InflaterRoom) -> Self {
        Self(BodyKind::Inflated(Box::new(Inflater::new(self, room))))
    }

    /// The next chunk, which is never empty.
    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        match &mut self.0 {
            BodyKind::Http2(body) => body.poll_chunk(cx),
            BodyKind::Other(body) => body.0.poll_chunk(cx),
            BodyKind::Inflated(body) => body.poll_chunk(cx),
        }
    }

    pub async fn chunk(&mut self) -> Option<Result<Bytes, Broken>> {
        poll_fn(|cx| self.poll_chunk(cx)).await
    }

    /// Reads to the end, or to the first chunk that reaches `limit`.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<Vec<u8>, Broken> {
        let mut bytes = Vec::new();
        while bytes.len() < limit
            && let Some(chunk) = self.chunk().await
        {
            bytes.extend_from_slice(&chunk?);
        }
        Ok(bytes)
    }

    pub fn is_end(&self) -> bool {
        match &self.0 {
            BodyKind::Http2(body) => body.is_end(),
            BodyKind::Other(body) => body.0.is_end(),
            BodyKind::Inflated(body) => body.is_end(),
        }
    }
}

impl BodySink {
    /// Waits for room. If this is cancelled, `chunk` holds what has not been sent.
    pub async fn send(&mut self, chunk: &mut Bytes, last: bool) -> Result<(), Broken> {
        match &mut self.0 {
            SinkKind::Http2(sender) => poll_fn(|cx| sender.poll_send(chunk, last, cx)).await,
            SinkKind::Http1(sender) => {
                let place = sender.reserve().await.map_err(|_| Broken)?;
                place.send((std::mem::take(chunk), last));
                Ok(())
            }
        }
    }

    /// Resolves when the cluster wants no more of the body.
    pub async fn closed(&mut self) {
        match &mut self.0 {
            SinkKind::Http2(sender) => poll_fn(|cx| sender.poll_closed(cx)).await,
            SinkKind::Http1(sender) => sender.closed().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_whole_body_comes_in_chunks() {
        let whole = Bytes::from_iter((0..200_000).map(|index| (index % 251) as u8));
        let mut body = UpstreamBody::whole(whole.clone());
        let mut chunks = Vec::new();
        while let Some(chunk) = body.chunk().await {
            chunks.push(chunk.unwrap());
        }
        assert_eq!((chunks.len(), chunks.concat()), (4, whole.to_vec()));
    }
}
