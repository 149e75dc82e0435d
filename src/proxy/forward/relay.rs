//! A reply's body on its way to the caller.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_LENGTH;
use tokio::time::{Instant, Sleep, sleep_until};

use super::framing::WholeEvents;
use super::upgrade::{self, UpgradedSession};
use super::versions::Tap;
use crate::model::{Failure, names};
use crate::net::upstream::UpstreamBody;
use crate::net::wire::{Broken, Interrupt, Order};
use crate::proxy::exchange::Exchange;
use crate::proxy::in_flight::InFlight;

/// A watch ends no sooner than this. client-go takes one that ends within a second for a failure,
/// and lists again.
const SHORTEST_WATCH: Duration = Duration::from_millis(1100);

/// A reply's body, which keeps its request's [`Exchange`] until it ends.
pub struct Relay {
    source: ReplySource,
    /// `None` after a 101, since the session's task has it.
    exchange: Option<Box<Exchange>>,
}

/// Where the bytes of a reply's body come from.
pub struct ReplySource {
    state: RelayState,
    tap: Option<Box<Tap>>,
}

enum RelayState {
    Bytes(UpstreamBody),
    Watch(UpstreamBody, Box<RelayedWatch>),
    /// The cluster has switched protocols. The empty body holds the charge for its connection.
    Switched(UpstreamBody, Box<UpgradedSession>),
    /// A watch was cut where it can be resumed, and waits to end cleanly, so that its caller need
    /// not list again.
    Ending(Pin<Box<Sleep>>),
    /// A watch must not be resumed, and this event says so.
    LastEvent(Box<Bytes>),
    /// The reply was cut off, and the caller is about to be told.
    Breaking,
    Done,
}

struct RelayedWatch {
    events: WholeEvents,
    began: Instant,
}

type Chunk = Option<Result<Bytes, Broken>>;

impl ReplySource {
    pub(super) fn relayed(
        body: UpstreamBody,
        events: Option<WholeEvents>,
        tap: Option<Box<Tap>>,
    ) -> Self {
        let state = match events {
            Some(events) => {
                RelayState::Watch(body, Box::new(RelayedWatch { events, began: Instant::now() }))
            }
            None => RelayState::Bytes(body),
        };
        Self { state, tap }
    }

    pub(super) fn session(session: Box<UpgradedSession>, body: UpstreamBody) -> Self {
        Self { state: RelayState::Switched(body, session), tap: None }
    }

    /// A reply that the proxy has written in the cluster's place.
    pub fn own(mut reply: Response<Bytes>, open: &InFlight) -> Response<Self> {
        let length = reply.body().len();
        reply.headers_mut().insert(CONTENT_LENGTH, length.into());
        reply.headers_mut().insert(names::CLUSTER_HEADER, open.cluster.header.clone());
        reply.map(|body| Self::relayed(UpstreamBody::whole(body), None, None))
    }
}

impl Relay {
    pub fn new(source: ReplySource, exchange: Box<Exchange>) -> Self {
        let RelayState::Switched(body, session) = source.state else {
            return Self { source, exchange: Some(exchange) };
        };
        tokio::spawn(async move {
            if let Some(open) = exchange.open() {
                upgrade::run(*session, open).await;
            }
            drop(body);
        });
        Self { source: ReplySource { state: RelayState::Done, tap: None }, exchange: None }
    }

    pub fn open(&self) -> Option<&Arc<InFlight>> {
        self.exchange.as_ref()?.open()
    }

    pub fn head_size(&self) -> Option<usize> {
        self.exchange.as_ref()?.reply_head_size
    }

    pub fn is_end(&self) -> bool {
        match &self.source.state {
            RelayState::Bytes(body) => body.is_end(),
            state => matches!(state, RelayState::Done),
        }
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Chunk> {
        let Some(Exchange { admission: Some(admission), audit, .. }) = self.exchange.as_deref_mut()
        else {
            return Poll::Ready(None);
        };
        let chunk = self.source.state.poll(&admission.open, cx);
        admission.open.set_waiting_for_caller(chunk.is_ready());
        if let Poll::Ready(Some(Ok(bytes))) = &chunk {
            admission.open.count_response_bytes(bytes.len());
            audit.iter_mut().for_each(|entry| entry.see_reply_chunk(bytes));
            self.source.tap.iter_mut().for_each(|tap| tap.see(bytes));
        }
        // Drop the tap now, which records the last `resourceVersion` that it saw. The caller may
        // resume from that version as soon as it has the end of the reply.
        if self.source.tap.is_some() && (matches!(chunk, Poll::Ready(None)) || self.is_end()) {
            self.source.tap = None;
        }
        chunk
    }
}

impl RelayState {
    fn poll(&mut self, open: &InFlight, cx: &mut Context<'_>) -> Poll<Chunk> {
        let interrupt = &open.interrupt;
        loop {
            *self = match self {
                Self::Bytes(body) => match ready!(next(body, interrupt, Order::Finish, cx)) {
                    Some(Err(Broken)) => Self::Breaking,
                    chunk => return Poll::Ready(chunk),
                },
                Self::Watch(body, watch) => {
                    watch.events.release_relayed();
                    let is_at_boundary = watch.events.is_at_boundary();
                    let heeded = if is_at_boundary { Order::Finish } else { Order::Abort };
                    match ready!(next(body, interrupt, heeded, cx)) {
                        Some(Ok(chunk)) => match watch.events.push(chunk) {
                            Some(events) => return Poll::Ready(Some(Ok(events))),
                            None => continue,
                        },
                        Some(Err(Broken)) => watch.after_break(open),
                        None => match watch.events.finish() {
                            Ok(last) => {
                                *self = Self::Done;
                                return Poll::Ready(last.map(Ok));
                            }
                            Err(Broken) => watch.after_break(open),
                        },
                    }
                }
                Self::Ending(pause) => {
                    ready!(pause.as_mut().poll(cx));
                    Self::Done
                }
                Self::LastEvent(event) => {
                    let event = std::mem::take(&mut **event);
                    *self = Self::Done;
                    return Poll::Ready(Some(Ok(event)));
                }
                Self::Breaking => return Poll::Ready(Some(Err(Broken))),
                Self::Switched(..) | Self::Done => return Poll::Ready(None),
            };
            // Yield once before the reset, which discards all that is unwritten, the status
            // included.
            if matches!(self, Self::Breaking) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }
}

impl RelayedWatch {
    fn after_break(&self, open: &InFlight) -> RelayState {
        if let Some(why) = open.ended_for().filter(|why| why.failure == Failure::ForeignVersion)
            && self.events.is_at_boundary()
        {
            return RelayState::LastEvent(Box::new(self.events.framing.error_event(why)));
        }
        if !self.events.can_resume() {
            return RelayState::Breaking;
        }
        // client-go times a streaming list from when it has stored the initial events, which may
        // be as late as now.
        let began = if self.events.is_streaming_list { Instant::now() } else { self.began };
        RelayState::Ending(Box::pin(sleep_until(began + SHORTEST_WATCH)))
    }
}

/// The next chunk. If the stream is given `order`, that counts as a break.
fn next(
    body: &mut UpstreamBody,
    interrupt: &Interrupt,
    order: Order,
    cx: &mut Context<'_>,
) -> Poll<Chunk> {
    if !interrupt.is_given(order)
        && let Poll::Ready(chunk) = body.poll_chunk(cx)
    {
        return Poll::Ready(chunk);
    }
    interrupt.poll(order, cx).map(|()| Some(Err(Broken)))
}
