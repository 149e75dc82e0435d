//! The task that answers one HTTP/2 request.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::Response;
use tokio::time::{Sleep, sleep};

use super::InterruptibleBody;
use super::outbox::{Outbox, OutboxWait, Piece};
use crate::metrics::Counted;
use crate::net::wire::{BodyCollector, Broken, headers_size};

/// How long a cancelled request may keep waiting for its reply's headers.
///
/// The API server closes a connection on which streams are reset faster than it can start them,
/// and that connection carries other callers' watches. So a cancellation waits until the server
/// has begun to answer, and counts against its caller's quota until then.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

/// The task's future. It is written by hand because an `async fn` would keep room for all of its
/// states at once, in each of many thousands of idle watches.
pub struct StreamTask<B> {
    state: ReplyPhase<B>,
    collector: Option<BodyCollector>,
    outbox: Arc<Outbox>,
    _counted: Counted,
}

enum ReplyPhase<B> {
    Awaiting {
        reply: BoxFuture<'static, Response<B>>,
        respond: SendResponse<Piece>,
        /// Whether `reply` has been polled, and so may have sent the request on.
        has_started: bool,
        /// The end of [`CANCEL_GRACE`], once the caller has cancelled.
        grace: Option<Pin<Box<Sleep>>>,
    },
    Writing(BodyWriter<B>),
}

/// Moves a reply's body into h2, no faster than the caller takes it.
struct BodyWriter<B> {
    body: B,
    stream: SendStream<Piece>,
    /// What is left of a chunk that is waiting for room.
    held: Bytes,
    turn: OutboxWait,
    /// The size of the reply's headers, until a piece has paid for them.
    unpaid_head: u32,
    has_ended: bool,
}

impl<B> StreamTask<B> {
    pub fn new(
        reply: BoxFuture<'static, Response<B>>,
        respond: SendResponse<Piece>,
        collector: Option<BodyCollector>,
        outbox: Arc<Outbox>,
        counted: Counted,
    ) -> Self {
        let state = ReplyPhase::Awaiting { reply, respond, has_started: false, grace: None };
        Self { state, collector, outbox, _counted: counted }
    }
}

impl<B: InterruptibleBody> Future for StreamTask<B> {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if let Some(collector) = &this.collector {
            collector.collect(cx);
        }
        loop {
            match &mut this.state {
                ReplyPhase::Awaiting { reply, grace: Some(grace), .. } => {
                    if reply.poll_unpin(cx).is_ready() {
                        return Poll::Ready(());
                    }
                    return grace.as_mut().poll(cx);
                }
                ReplyPhase::Awaiting { reply, respond, has_started, grace } => {
                    let is_first_poll = !std::mem::replace(has_started, true);
                    if is_first_poll && respond.poll_reset(cx).is_ready() {
                        return Poll::Ready(());
                    }
                    let Poll::Ready(reply) = reply.poll_unpin(cx) else {
                        if is_first_poll || respond.poll_reset(cx).is_pending() {
                            return Poll::Pending;
                        }
                        *grace = Some(Box::pin(sleep(CANCEL_GRACE)));
                        continue;
                    };
                    match BodyWriter::start(reply, respond) {
                        Some(writer) => this.state = ReplyPhase::Writing(writer),
                        None => return Poll::Ready(()),
                    }
                }
                ReplyPhase::Writing(writer) => {
                    if ready!(writer.poll(&this.outbox, cx)).is_err() {
                        // A reply that was cut off must never pass for a whole one.
                        writer.stream.send_reset(Reason::INTERNAL_ERROR);
                    }
                    return Poll::Ready(());
                }
            }
        }
    }
}

impl<B: InterruptibleBody> BodyWriter<B> {
    /// Sends the headers without ending the stream, even if there is no body. Their memory is paid
    /// for with the first piece of the body, so there must be one, if only an empty one.
    fn start(reply: Response<B>, respond: &mut SendResponse<Piece>) -> Option<Self> {
        let (head, body) = reply.into_parts();
        let unpaid_head = body.head_size().unwrap_or_else(|| headers_size(&head.headers)) as u32;
        let stream = respond.send_response(Response::from_parts(head, ()), false).ok()?;
        let has_ended = body.is_end_stream();
        let turn = OutboxWait::default();
        Some(Self { body, stream, held: Bytes::new(), turn, unpaid_head, has_ended })
    }

    fn poll(&mut self, outbox: &Arc<Outbox>, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        loop {
            if self.held.is_empty() && !self.has_ended {
                let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx)? else {
                    return self.stream.poll_reset(cx).map(|_| Err(Broken));
                };
                self.has_ended = frame.is_none() || self.body.is_end_stream();
                self.held = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
            }
            let Poll::Ready(piece) = self.poll_piece(outbox, cx)? else {
                if self.stream.poll_reset(cx).is_ready() {
                    return Poll::Ready(Err(Broken));
                }
                return self.body.poll_given_up(cx).map(|()| Err(Broken));
            };
            let is_last = self.has_ended && self.held.is_empty();
            self.stream.send_data(piece, is_last).map_err(|_| Broken)?;
            if is_last {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Waits until the caller's window and the connection's outbox have room for some of `held`.
    fn poll_piece(
        &mut self,
        outbox: &Arc<Outbox>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Piece, Broken>> {
        let mut room = 0;
        if !self.held.is_empty() {
            self.stream.reserve_capacity(self.held.len());
            room = self.stream.capacity();
            while room == 0 {
                ready!(self.stream.poll_capacity(cx)).and_then(Result::ok).ok_or(Broken)?;
                room = self.stream.capacity();
            }
        }
        let wanted = room.min(self.held.len());
        let head = self.unpaid_head as usize;
        let permit = ready!(outbox.poll_permit(&mut self.turn, wanted, head, cx));
        self.unpaid_head = 0;
        Poll::Ready(Ok(permit.take_from(&mut self.held)))
    }
}
