//! A caller's HTTP/1.1 connection, under hyper. hyper does not say how much it holds, and has no way
//! to hold back its own reply to a request that it cannot read.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

use crate::net::budget::costs;
use crate::net::wire::Socket;

pub struct Metered {
    tls: TlsStream<Socket>,
    meter: Arc<Meter>,
    /// What hyper has written while no request was open, which is its own reply to a request that
    /// it could not read.
    unasked: Vec<u8>,
    is_session: bool,
}

#[derive(Default)]
pub struct Meter {
    read: AtomicUsize,
    is_blocked: AtomicBool,
    phase: Mutex<RequestPhase>,
}

/// How far the latest request has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RequestPhase {
    /// Every reply has been written.
    #[default]
    Over,
    Open,
    /// hyper has the whole reply, and may not have written it yet.
    Answered,
    /// The reply is a 101, so the connection is a session's from now on.
    Switched,
}

impl Meter {
    pub fn set_phase(&self, next: RequestPhase) {
        let mut phase = self.phase.lock();
        if *phase != RequestPhase::Switched {
            *phase = next;
        }
    }

    /// The bytes read since the last call.
    pub fn take_read(&self) -> usize {
        self.read.swap(0, Relaxed)
    }

    pub fn unwritten(&self) -> usize {
        if self.is_blocked.load(Relaxed) { costs::BLOCKED_TLS } else { 0 }
    }
}

impl Metered {
    pub fn new(tls: TlsStream<Socket>) -> (Self, Arc<Meter>) {
        let meter = Arc::<Meter>::default();
        (Self { tls, meter: meter.clone(), unasked: Vec::new(), is_session: false }, meter)
    }

    /// The connection, and hyper's own reply if one was held back.
    pub fn into_parts(self) -> (TlsStream<Socket>, Vec<u8>) {
        (self.tls, self.unasked)
    }

    fn note_blocked<T>(&self, outcome: T) -> T {
        self.meter.is_blocked.store(self.tls.get_ref().1.wants_write(), Relaxed);
        outcome
    }
}

impl AsyncRead for Metered {
    /// Reads one TLS record at a time, since hyper enlarges its buffer whenever a read fills it.
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let input = ready!(Pin::new(&mut self.tls).poll_fill_buf(cx))?;
        let count = input.len().min(buf.remaining());
        buf.put_slice(&input[..count]);
        Pin::new(&mut self.tls).consume(count);
        self.meter.read.fetch_add(count, Relaxed);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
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
        if *self.meter.phase.lock() == RequestPhase::Over {
            self.unasked.extend(bufs.iter().flat_map(|buf| buf.iter()));
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        let outcome = Pin::new(&mut self.tls).poll_write_vectored(cx, bufs);
        self.note_blocked(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // hyper flushes only once it has written all that it holds.
        let phase = *self.meter.phase.lock();
        if phase == RequestPhase::Answered {
            self.meter.set_phase(RequestPhase::Over);
        }
        // Turn off the kernel's stall timeout for an upgraded connection. Its reader may pause, as
        // a pager does, and the kernel would close it with no error message.
        if phase == RequestPhase::Switched && !std::mem::replace(&mut self.is_session, true) {
            self.tls.get_ref().0.give_up_after(None)?;
        }
        let outcome = Pin::new(&mut self.tls).poll_flush(cx);
        self.note_blocked(outcome)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.unasked.is_empty() {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
