//! HTTP/2 towards callers, on h2 directly.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use http::HeaderMap;
use http::header::USER_AGENT;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use super::activity::Activity;
use super::batch::Batched;
use super::outbox::{Outbox, Piece};
use super::stream::StreamTask;
use super::unreadable::Http2Refusals;
use super::{Handler, Listener, Peer};
use crate::net::budget::costs;
use crate::net::wire::{Http2Body, Incoming, Socket};

/// The most that a request's body has in the process at a time.
pub const STREAM_WINDOW: u32 = 256 << 10;
/// One controller may talk to a whole fleet over one connection, so an upload that is stuck on one
/// cluster must not use up the window that the others need. Each stream's window is charged for.
const CONNECTION_WINDOW: u32 = 256 << 20;

pub async fn serve<H: Handler>(
    listener: &Listener<H>,
    stream: TlsStream<Socket>,
    peer: Arc<Peer>,
) -> io::Result<()> {
    let refusals = Http2Refusals::new(listener.limits.max_header_size.get());
    let (io, flusher) = Batched::new(stream, peer.account.clone(), refusals);
    let max_streams = listener.limits.max_streams_per_connection.get();
    let handshake = h2::server::Builder::new()
        .initial_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(max_streams)
        .max_pending_accept_reset_streams(max_streams as usize)
        .max_header_list_size(listener.max_header_bytes().try_into().unwrap_or(u32::MAX))
        .handshake::<_, Piece>(io);
    let handshake = timeout(listener.timeouts.headers.get(), flusher.drive(handshake));
    let mut connection = handshake.await??.map_err(io::Error::other)?;

    let activity = Activity::default();
    let outbox = Outbox::new(peer.account.clone());
    let handler = Arc::new((listener.handler_for)(peer.clone()));
    let mut expired = pin!(activity.expired(&listener.timeouts, &listener.draining).fuse());
    let mut abandoned = pin!(activity.abandoned(&listener.timeouts));
    let max_block = listener.max_header_bytes().saturating_mul(costs::PER_HEADER_LIST_BYTE);
    let mut closing = false;
    let mut peak_streams = 0;
    let mut is_first_request = true;
    let mut accept = |connection: &mut h2::server::Connection<_, _>, cx: &mut Context<'_>| {
        while let Some((request, respond)) = ready!(connection.poll_accept(cx)).transpose()? {
            flusher.note_accepted(respond.stream_id());
            if std::mem::take(&mut is_first_request) && !survives_goaway(request.headers()) {
                activity.never_age();
            }
            let mut collector = None;
            let request = request.map(|body| {
                if body.is_end_stream() {
                    return Incoming::Empty;
                }
                let (body, its_collector) = Http2Body::new(body, None);
                collector = Some(its_collector);
                Incoming::Http2(body)
            });
            let reply = handler.call(request);
            let task = StreamTask::new(reply, respond, collector, outbox.clone(), activity.begin());
            tokio::spawn(task);
        }
        Poll::Ready(Ok::<_, h2::Error>(()))
    };
    poll_fn(|cx| {
        if expired.as_mut().poll(cx).is_ready() {
            connection.graceful_shutdown();
            closing = true;
        }
        if closing && abandoned.as_mut().poll(cx).is_ready() {
            return Poll::Ready(Ok(()));
        }
        if let Poll::Ready(end) = accept(&mut connection, cx) {
            return Poll::Ready(end.map_err(io::Error::other));
        }
        let backlog = flusher.end_turn(cx)?;
        // Close after a reply that h2 did not write, since h2's count of the caller's flow-control
        // window is then too high.
        if backlog.has_own_reply && !std::mem::replace(&mut closing, true) {
            connection.graceful_shutdown();
            cx.waker().wake_by_ref();
        }
        let block =
            backlog.unfinished_block.saturating_mul(costs::PER_HEADER_BLOCK_BYTE).min(max_block);
        // h2 also keeps each stream whose reset it has yet to write.
        peak_streams = peak_streams.max(activity.open()).max(backlog.requests_since_write);
        let streams = activity.open() * costs::OPEN_STREAM + peak_streams * costs::PEAK_STREAM;
        peer.set_buffered(backlog.unwritten + outbox.queued() + block + streams)?;
        Poll::Pending
    })
    .await
}

/// Whether the client goes on with its open streams after a GOAWAY, as Go's does. The JDK's and
/// Python's `h2` fail them, and both always send a `User-Agent`.
fn survives_goaway(headers: &HeaderMap) -> bool {
    let agent = headers.get(USER_AGENT).and_then(|agent| agent.to_str().ok());
    agent
        .is_none_or(|agent| agent.contains(") kubernetes/") || agent.starts_with("Go-http-client/"))
}
