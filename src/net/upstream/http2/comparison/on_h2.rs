//! The least that serves a benchmark's requests on `h2`'s client, with the same windows and frame
//! size as ours. It has no pings, ageing or replays, so the comparison favours `h2`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::uri::{Authority, Scheme};
use http::{Request, Response, Uri};
use parking_lot::Mutex;

use crate::net::upstream::http2::{Window, frame, window};
use crate::net::upstream::{Head, SendError, dial};
use crate::net::wire::Broken;

/// The limit of the benchmark's origin, which is also kube-apiserver's.
const MAX_STREAMS: usize = 100;

/// Each lease holds a reference, so the count of references is the count of streams.
pub struct Connection(Arc<Shared>);

pub struct Lease(Arc<Shared>);

pub struct Driver {
    connection: h2::client::Connection<dial::Stream>,
    has_ended: Arc<AtomicBool>,
}

pub struct Receiver {
    reply: Reply,
    _held: (Lease, Window),
}

pub struct Sender(SendStream<Bytes>);

struct Shared {
    sender: Mutex<SendRequest<Bytes>>,
    has_ended: Arc<AtomicBool>,
}

enum Reply {
    Awaited(ResponseFuture),
    Flowing(RecvStream),
}

pub async fn handshake(stream: dial::Stream) -> io::Result<(Connection, Lease, Driver)> {
    let handshake = h2::client::Builder::new()
        .enable_push(false)
        .initial_window_size(window::LARGEST)
        .initial_connection_window_size(1 << 30)
        .max_frame_size(frame::MAX_RECEIVED as u32)
        .handshake(stream);
    let (sender, connection) = handshake.await.map_err(io::Error::other)?;
    let has_ended = Arc::<AtomicBool>::default();
    let shared = Arc::new(Shared { sender: Mutex::new(sender), has_ended: has_ended.clone() });
    Ok((Connection(shared.clone()), Lease(shared), Driver { connection, has_ended }))
}

impl Driver {
    pub async fn run(&mut self) {
        let _ = (&mut self.connection).await;
        self.has_ended.store(true, Relaxed);
    }
}

impl Connection {
    pub fn lease(&self) -> Option<Lease> {
        let has_room = !self.is_retired() && Arc::strong_count(&self.0) <= MAX_STREAMS;
        has_room.then(|| Lease(self.0.clone()))
    }

    pub fn max_streams(&self) -> usize {
        MAX_STREAMS
    }

    pub fn is_idle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub fn is_retired(&self) -> bool {
        self.0.has_ended.load(Relaxed)
    }
}

impl Lease {
    pub fn send(
        self,
        head: &Head<'_>,
        window: Window,
    ) -> Result<(Receiver, Option<Sender>), SendError> {
        let mut parts = http::uri::Parts::default();
        parts.scheme = Some(Scheme::HTTPS);
        parts.authority = Some(Authority::from_static("localhost"));
        parts.path_and_query = Some(head.target.as_ref().clone());
        let mut request = Request::new(());
        *request.uri_mut() = Uri::from_parts(parts).map_err(lost)?;
        *request.method_mut() = head.method.clone();
        *request.headers_mut() = head.headers.clone();
        request.headers_mut().extend(head.credential.iter().cloned());

        let sent = self.0.sender.lock().send_request(request, !head.has_body);
        let (reply, body) = sent.map_err(lost)?;
        let receiver = Receiver { reply: Reply::Awaited(reply), _held: (self, window) };
        Ok((receiver, head.has_body.then_some(Sender(body))))
    }
}

impl Receiver {
    pub fn poll_head(&mut self, cx: &mut Context<'_>) -> Poll<Result<Response<()>, SendError>> {
        let Reply::Awaited(reply) = &mut self.reply else {
            return Poll::Pending;
        };
        let reply = ready!(reply.poll_unpin(cx)).map_err(lost)?;
        Poll::Ready(Ok(reply.map(|body| self.reply = Reply::Flowing(body))))
    }

    pub fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Broken>>> {
        let Reply::Flowing(body) = &mut self.reply else {
            return Poll::Ready(Some(Err(Broken)));
        };
        while let Some(chunk) = ready!(body.poll_data(cx)).transpose().map_err(|_| Broken)? {
            let _ = body.flow_control().release_capacity(chunk.len());
            if !chunk.is_empty() {
                return Poll::Ready(Some(Ok(chunk)));
            }
        }
        Poll::Ready(None)
    }

    pub fn is_end(&self) -> bool {
        matches!(&self.reply, Reply::Flowing(body) if body.is_end_stream())
    }
}

impl Sender {
    pub fn poll_send(
        &mut self,
        chunk: &mut Bytes,
        is_last: bool,
        _: &Context<'_>,
    ) -> Poll<Result<(), Broken>> {
        Poll::Ready(self.0.send_data(std::mem::take(chunk), is_last).map_err(|_| Broken))
    }

    pub fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_reset(cx).map(drop)
    }
}

fn lost(error: impl Into<Box<dyn std::error::Error>>) -> SendError {
    SendError::Lost(error.into().to_string())
}
