//! A caller's HTTP/2 connection, read and written in turns. A turn is one poll of its task.
//!
//! h2 flushes after every DATA frame, which costs a TLS record and a system call each. Here its
//! flushes do nothing, and the task flushes at the end of the turn.
//!
//! h2 also reads all that it can before it yields a request. Here a turn reads only so much, so that
//! each request is charged or refused before many more are decoded.

use std::future::poll_fn;
use std::io::{self, IoSlice, Write};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

use super::account::ConnectionAccount;
use super::frames::FrameTracker;
use super::unreadable::Http2Refusals;
use crate::net::budget::Need;
use crate::net::wire::Socket;

/// The most that one TLS record holds.
const RECORD: usize = 16 << 10;
/// A writer waits once this many records are encrypted and unsent.
const RECORDS_PER_WRITE: usize = 15;
const READ_PER_TURN: usize = 32 << 10;

/// The half of the connection that h2 reads and writes.
pub struct Batched(Arc<Mutex<BatchedTls>>);

/// The half that the connection's task keeps. Both halves live in that task, so the lock is never
/// contended.
pub struct Flusher(Arc<Mutex<BatchedTls>>);

struct BatchedTls {
    tls: TlsStream<Socket>,
    /// Plain text that does not fill a TLS record yet. Its buffer is freed between batches.
    partial: Vec<u8>,
    unsent_records: usize,
    account: Arc<ConnectionAccount>,
    frames: FrameTracker,
    refusals: Http2Refusals,
    /// What may still be read in this turn.
    read_left: usize,
    requests_since_write: usize,
}

/// What is left in the process at the end of a turn.
pub struct TurnEnd {
    pub unwritten: usize,
    /// The size on the wire of a header block that has yet to end.
    pub unfinished_block: usize,
    /// Requests that have come since the socket last took all that there was to write.
    pub requests_since_write: usize,
    /// A reply has been written that h2 does not know of.
    pub has_own_reply: bool,
}

impl Batched {
    pub fn new(
        mut tls: TlsStream<Socket>,
        account: Arc<ConnectionAccount>,
        refusals: Http2Refusals,
    ) -> (Self, Flusher) {
        // Turn off rustls's own buffer limit, since `unsent_records` bounds it.
        tls.get_mut().1.set_buffer_limit(None);
        let shared = Arc::new(Mutex::new(BatchedTls {
            tls,
            partial: Vec::new(),
            unsent_records: 0,
            account,
            frames: FrameTracker::default(),
            refusals,
            read_left: READ_PER_TURN,
            requests_since_write: 0,
        }));
        (Self(shared.clone()), Flusher(shared))
    }
}

impl Flusher {
    /// Runs a future that uses the other half, and ends a turn whenever it pauses.
    pub async fn drive<F: Future>(&self, future: F) -> io::Result<F::Output> {
        let mut future = pin!(future);
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Ok(output)),
            Poll::Pending => {
                self.end_turn(cx)?;
                Poll::Pending
            }
        })
        .await
    }

    pub fn note_accepted(&self, stream: h2::StreamId) {
        self.0.lock().refusals.last_accepted = stream.as_u32();
    }

    pub fn end_turn(&self, cx: &mut Context<'_>) -> io::Result<TurnEnd> {
        let mut shared = self.0.lock();
        if std::mem::replace(&mut shared.read_left, READ_PER_TURN) == 0 {
            // Ask for another turn with `yield_now`, which unlike a plain wake lets other sockets
            // go first.
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        if shared.poll_flush(cx)?.is_ready() {
            shared.requests_since_write = 0;
        }
        Ok(TurnEnd {
            unwritten: shared.unsent_records * RECORD,
            unfinished_block: shared.frames.unfinished_block(),
            requests_since_write: shared.requests_since_write,
            has_own_reply: shared.refusals.last_answered > 0,
        })
    }
}

impl BatchedTls {
    fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // No waker is needed here, since the end of the turn or of the review wakes the task.
        if self.read_left == 0 || self.account.is_under_review() {
            return Poll::Pending;
        }
        // An anonymous connection gets to make one request at a time, so nothing is read beyond it.
        let is_anonymous = self.account.owner().is_none();
        let limit = if is_anonymous { self.frames.until_boundary() } else { usize::MAX };
        let input = ready!(Pin::new(&mut self.tls).poll_fill_buf(cx))?;
        let count = input.len().min(buf.remaining()).min(limit);
        buf.put_slice(&input[..count]);
        let requests = self.frames.advance(&input[..count]);
        self.requests_since_write += requests;
        Pin::new(&mut self.tls).consume(count);
        let ends_turn = is_anonymous && requests > 0;
        self.read_left = if ends_turn { 0 } else { self.read_left.saturating_sub(count) };
        Poll::Ready(Ok(()))
    }

    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let is_full = self.unsent_records >= RECORDS_PER_WRITE
            || (self.unsent_records > 0 && !self.account.payer().has_room(0, Need::Optional));
        if is_full {
            // If this is pending and the task's own flush then succeeds, the waker that is left
            // with the socket still fires, so h2 does try again.
            ready!(self.poll_send(cx))?;
        }
        let mut taken = 0;
        for buf in bufs {
            let replaced = self.refusals.replace_in(buf);
            let mut rest = replaced.as_deref().unwrap_or(buf);
            // Encrypt whole records straight from the caller's buffer, without a copy.
            while let Some((filling, after)) = rest.split_at_checked(RECORD - self.partial.len()) {
                self.encrypt(filling)?;
                rest = after;
            }
            self.partial.reserve_exact(RECORD - self.partial.len());
            self.partial.extend_from_slice(rest);
            taken += buf.len();
        }
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.partial.is_empty() {
            self.encrypt(&[])?;
        }
        self.partial = Vec::new();
        if self.unsent_records == 0 { Poll::Ready(Ok(())) } else { self.poll_send(cx) }
    }

    fn encrypt(&mut self, filling: &[u8]) -> io::Result<()> {
        let record = [IoSlice::new(&self.partial), IoSlice::new(filling)];
        let written = self.tls.get_mut().1.writer().write_vectored(&record)?;
        if written < self.partial.len() + filling.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        self.partial.clear();
        self.unsent_records += 1;
        Ok(())
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.tls).poll_flush(cx))?;
        self.unsent_records = 0;
        self.requests_since_write = 0;
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Batched {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.0.lock().poll_read(cx, buf)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().poll_write(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.lock().poll_write(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut shared = self.0.lock();
        ready!(shared.poll_flush(cx))?;
        Pin::new(&mut shared.tls).poll_shutdown(cx)
    }
}
