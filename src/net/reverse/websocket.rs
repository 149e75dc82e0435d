//! A WebSocket as a stream of bytes, which fails when its other end falls silent.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::io::InspectReader;
use tokio_websockets::{ClientBuilder, Limits, Message, ServerBuilder, WebSocketStream};

use crate::net::wire::Io;

/// Each end pings this often, which also keeps the connection in a NAT's or a balancer's table.
pub const PING_INTERVAL: Duration = Duration::from_secs(4);
/// The link counts as dead after this long a silence, since a live peer would have pinged.
pub(super) const LONGEST_SILENCE: Duration = Duration::from_secs(12);
const MAX_MESSAGE: usize = 32 << 10;
/// h2 reads all that it can. After this much the reader yields, so that streams collect their part.
const READ_PER_TURN: usize = 128 << 10;
/// The most pongs that may wait for a peer that pings and does not read.
const MAX_UNSENT_PONGS: usize = 256;
/// The library's read buffer grows for a message larger than this, and never shrinks.
const USUAL_MESSAGE: usize = 4 << 10;

pub struct WebSocket {
    messages: WebSocketStream<Box<dyn Io>>,
    is_server: bool,
    /// The bytes that the library has read and not yet given out. It is too high once a message has
    /// come in fragments.
    buffered: Arc<AtomicUsize>,
    has_grown: bool,
    unread: Bytes,
    /// The next message. Its buffer is freed between batches.
    unsent: BytesMut,
    read_in_turn: usize,
    unsent_pongs: usize,
    last_heard: Instant,
    ping: Pin<Box<Sleep>>,
}

impl WebSocket {
    pub(super) fn client(io: Box<dyn Io>) -> Self {
        Self::new(io, false)
    }

    pub(super) fn server(io: Box<dyn Io>) -> Self {
        Self::new(io, true)
    }

    fn new(io: Box<dyn Io>, is_server: bool) -> Self {
        let buffered = Arc::<AtomicUsize>::default();
        let count = buffered.clone();
        let io = InspectReader::new(io, move |read| _ = count.fetch_add(read.len(), Relaxed));
        Self {
            messages: messages(Box::new(io), is_server),
            is_server,
            buffered,
            has_grown: false,
            unread: Bytes::new(),
            unsent: BytesMut::new(),
            read_in_turn: 0,
            unsent_pongs: 0,
            last_heard: Instant::now(),
            ping: Box::pin(sleep(PING_INTERVAL)),
        }
    }

    /// Called whenever a read or a write must wait. Sends a ping if one is due, and fails if the
    /// link is dead.
    fn wait<T>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        loop {
            ready!(self.ping.as_mut().poll(cx));
            let dead_at = self.last_heard + LONGEST_SILENCE;
            if Instant::now() >= dead_at {
                return Poll::Ready(Err(io::Error::other("the other end fell silent")));
            }
            self.ping.as_mut().reset(dead_at.min(Instant::now() + PING_INTERVAL));
            self.messages.start_send_unpin(Message::ping("")).map_err(io::Error::other)?;
            if self.messages.poll_flush_unpin(cx).map_err(io::Error::other)?.is_ready() {
                self.free_buffer();
            }
        }
    }

    /// Replaces `messages` between two messages, which frees its buffer, so that an idle tunnel stays small after a list.
    fn free_buffer(&mut self) {
        if self.has_grown && self.buffered.load(Relaxed) == 0 {
            let placeholder = messages(Box::new(tokio::io::empty()), self.is_server);
            let io = std::mem::replace(&mut self.messages, placeholder).into_inner();
            (self.messages, self.has_grown) = (messages(io, self.is_server), false);
        }
    }

    fn receive(&mut self, message: Message, cx: &mut Context<'_>) -> io::Result<()> {
        self.last_heard = Instant::now();
        let length = message.as_payload().len();
        // A frame's header has two bytes more for a long payload, and four for a client's mask.
        let header = 2 + 2 * usize::from(length > 125) + 4 * usize::from(self.is_server);
        self.buffered.fetch_sub(header + length, Relaxed);
        self.has_grown |= length > USUAL_MESSAGE;
        self.read_in_turn += length;
        if message.is_binary() {
            self.unread = message.into_payload().into();
        } else if message.is_ping() {
            let flushed = self.messages.poll_flush_unpin(cx).map_err(io::Error::other)?;
            self.unsent_pongs = if flushed.is_ready() { 0 } else { self.unsent_pongs + 1 };
            if self.unsent_pongs > MAX_UNSENT_PONGS {
                return Err(io::Error::other("the other end does not read"));
            }
        }
        Ok(())
    }
}

fn messages(io: Box<dyn Io>, is_server: bool) -> WebSocketStream<Box<dyn Io>> {
    let limits = Limits::default().max_payload_len(Some(MAX_MESSAGE));
    if is_server {
        return ServerBuilder::new().limits(limits).serve(io);
    }
    ClientBuilder::new().limits(limits).take_over(io)
}

impl AsyncBufRead for WebSocket {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        while this.unread.is_empty() {
            // Let go of the last message, which keeps the read buffer from being used again.
            this.unread = Bytes::new();
            let next = if this.read_in_turn < READ_PER_TURN {
                this.messages.poll_next_unpin(cx)
            } else {
                cx.waker().wake_by_ref();
                Poll::Pending
            };
            match next {
                Poll::Ready(Some(message)) => {
                    this.receive(message.map_err(io::Error::other)?, cx)?
                }
                Poll::Ready(None) => break,
                Poll::Pending => {
                    this.read_in_turn = 0;
                    return this.wait(cx);
                }
            }
        }
        Poll::Ready(Ok(&this.unread))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.unread.advance(count);
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let input = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = input.len().min(buf.remaining());
        buf.put_slice(&input[..count]);
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.unsent.len() == MAX_MESSAGE {
            ready!(self.as_mut().poll_flush(cx))?;
        }
        let before = self.unsent.len();
        for buf in bufs {
            let room = MAX_MESSAGE - self.unsent.len();
            self.unsent.extend_from_slice(&buf[..buf.len().min(room)]);
        }
        Poll::Ready(Ok(self.unsent.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.unsent.is_empty() {
            if this.messages.poll_ready_unpin(cx).map_err(io::Error::other)?.is_pending() {
                return this.wait(cx);
            }
            let message = Message::binary(std::mem::take(&mut this.unsent));
            this.messages.start_send_unpin(message).map_err(io::Error::other)?;
        }
        match this.messages.poll_flush_unpin(cx) {
            Poll::Pending => this.wait(cx),
            flushed => flushed.map_err(io::Error::other),
        }
    }

    /// Sends no closing message, since HTTP/2 has said all that there is to say.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
