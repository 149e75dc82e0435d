//! HTTP/1.1 towards callers, on hyper.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, Request, StatusCode};
use hyper::body::{Body, Frame};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;

use super::activity::Activity;
use super::meter::{Meter, Metered, RequestPhase};
use super::outbox::{Outbox, OutboxWait, Piece};
use super::{Handler, InterruptibleBody, Listener, Peer, unreadable};
use crate::metrics::Counted;
use crate::net::budget::costs;
use crate::net::wire::{Broken, Incoming, Interrupt, Order, Socket, most_fields};

/// hyper refuses a smaller buffer.
const MIN_BUFFER: usize = 8 << 10;
/// HTTP/1.1 has no GOAWAY, and closing between two requests may lose the second. So for this long
/// a connection stays open, and a reply announces that it is the last.
const LAST_CALL: Duration = Duration::from_secs(2);
/// The limits on reading a request that has been answered already: in all, between two reads, and
/// in bytes. An API server takes no body over 3 MiB.
const LONGEST_LINGER: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const MAX_DISCARDED: u64 = 32 << 20;

pub async fn serve<H: Handler>(
    listener: &Listener<H>,
    stream: TlsStream<Socket>,
    peer: Arc<Peer>,
) -> io::Result<()> {
    let activity = Activity::default();
    let outbox = Outbox::new(peer.account.clone());
    let (stream, meter) = Metered::new(stream);
    // The reply in progress can only be aborted by closing the connection.
    let current: Mutex<Option<Arc<Interrupt>>> = Mutex::new(None);
    let is_last_call = AtomicBool::new(false);
    let has_begun = AtomicBool::new(false);
    let handler = Arc::new((listener.handler_for)(peer.clone()));
    let service = service_fn(|request: Request<hyper::body::Incoming>| {
        let counted = activity.begin();
        let current = &current;
        let is_last_call = &is_last_call;
        let outbox = outbox.clone();
        let meter = meter.clone();
        meter.set_phase(RequestPhase::Open);
        *current.lock() = None;
        has_begun.store(true, Relaxed);
        handler.call(request.map(Incoming::Http1)).map(move |mut reply| {
            if reply.status() == StatusCode::SWITCHING_PROTOCOLS {
                meter.set_phase(RequestPhase::Switched);
            } else if is_last_call.load(Relaxed) {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            *current.lock() = reply.body().interrupt().cloned();
            Ok::<_, Infallible>(reply.map(|body| PacedBody {
                body,
                held: Bytes::new(),
                outbox,
                turn: OutboxWait::default(),
                meter,
                _counted: counted,
            }))
        })
    });
    let max_header_size = listener.limits.max_header_size.get();
    let mut connection = hyper::server::conn::http1::Builder::new()
        // `Activity` enforces the header deadline, since it can tell a new connection from an idle
        // one.
        .header_read_timeout(None)
        .max_buf_size(listener.max_header_bytes().max(MIN_BUFFER))
        .max_headers(most_fields(max_header_size))
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let expired = async {
        activity.expired(&listener.timeouts, &listener.draining).await;
        is_last_call.store(true, Relaxed);
        if !activity.was_idle() {
            sleep(LAST_CALL).await;
        }
    };
    let mut expired = pin!(expired.fuse());
    let mut abandoned = pin!(activity.abandoned(&listener.timeouts));
    let mut closing = false;
    let mut head = 0;
    let mut largest_head = 0;
    // Whether the caller may still be sending a request that has been answered.
    let mut may_be_sending = true;
    let end = poll_fn(|cx| {
        let awaits_request = activity.open() == 0;
        if expired.as_mut().poll(cx).is_ready() {
            Pin::new(&mut connection).graceful_shutdown();
            may_be_sending = !awaits_request;
            closing = true;
        }
        if let Poll::Ready(end) = connection.poll_unpin(cx) {
            return Poll::Ready(io::Result::Ok(Some(end)));
        }
        // Follow the size of the largest head, for which hyper has grown its buffer.
        // One poll can finish a reply and go on to read the head of a pipelined request.
        let read = meter.take_read();
        let is_between_requests = activity.open() == 0;
        let has_begun = has_begun.swap(false, Relaxed);
        head = if awaits_request || is_between_requests || has_begun { head + read } else { 0 };
        largest_head = head.max(largest_head);
        if has_begun {
            head = if is_between_requests { read } else { 0 };
        }
        let read_buffer =
            costs::PER_HTTP1_HEAD_BYTE * largest_head.min(listener.max_header_bytes());
        peer.set_buffered(
            read_buffer.saturating_sub(MIN_BUFFER) + meter.unwritten() + outbox.queued(),
        )?;

        let aborted = current.lock().as_ref().is_some_and(|i| i.poll(Order::Abort, cx).is_ready());
        let is_over = aborted || (closing && abandoned.as_mut().poll(cx).is_ready());
        if is_over { Poll::Ready(Ok(None)) } else { Poll::Pending }
    });
    let (Some(end), Some(parts)) = (end.await?, connection.into_parts()) else {
        return Ok(());
    };
    let (mut stream, unasked) = parts.io.into_inner().into_parts();
    drop(parts.read_buf);
    let farewell = async {
        if !unasked.is_empty() {
            stream.write_all(&unreadable::over_http1(&unasked, max_header_size)).await?;
            stream.shutdown().await?;
        } else if end.is_err() || !may_be_sending {
            return end.map_err(io::Error::other);
        }
        discard_the_rest(stream.into_inner().0).await
    };
    Box::pin(timeout(LONGEST_LINGER, farewell)).await?
}

/// Reads what the caller still sends. Closing would answer that with a reset, and a client that
/// writes its whole request before it reads would never see the reply.
async fn discard_the_rest(socket: Socket) -> io::Result<()> {
    let mut rest = socket.take(MAX_DISCARDED);
    let mut scrap = vec![0; MIN_BUFFER];
    while timeout(LONGEST_PAUSE, rest.read(&mut scrap)).await?? > 0 {}
    Ok(())
}

/// Gives hyper a reply as the outbox has room, and keeps the connection busy until it has it all.
struct PacedBody<B> {
    body: B,
    /// What is left of a chunk that is waiting for room.
    held: Bytes,
    outbox: Arc<Outbox>,
    turn: OutboxWait,
    meter: Arc<Meter>,
    _counted: Counted,
}

impl<B> Drop for PacedBody<B> {
    fn drop(&mut self) {
        self.meter.set_phase(RequestPhase::Answered);
    }
}

impl<B: InterruptibleBody> Body for PacedBody<B> {
    type Data = Piece;
    type Error = Broken;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Piece>, Broken>>> {
        let this = self.get_mut();
        if this.held.is_empty() {
            let Some(frame) = ready!(Pin::new(&mut this.body).poll_frame(cx)?) else {
                return Poll::Ready(None);
            };
            this.held = frame.into_data().unwrap_or_default();
        }
        let permit = ready!(this.outbox.poll_permit(&mut this.turn, this.held.len(), 0, cx));
        Poll::Ready(Some(Ok(Frame::data(permit.take_from(&mut this.held)))))
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.body.is_end_stream()
    }
}
