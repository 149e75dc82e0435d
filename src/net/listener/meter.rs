//! A caller's HTTP/1.1 connection, measured. hyper does not say how much it holds.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

use crate::net::wire::Socket;

/// What rustls buffers for a socket that takes nothing.
const TLS_SEND_BUFFER: usize = 64 << 10;

pub struct Metered {
    tls: TlsStream<Socket>,
    meter: Arc<Meter>,
}

#[derive(Default)]
pub struct Meter {
    read: AtomicUsize,
    is_blocked: AtomicBool,
}

impl Meter {
    /// The bytes read since the last call.
    pub fn take_read(&self) -> usize {
        self.read.swap(0, Relaxed)
    }

    pub fn unwritten(&self) -> usize {
        if self.is_blocked.load(Relaxed) { TLS_SEND_BUFFER } else { 0 }
    }
}

impl Metered {
    pub fn new(tls: TlsStream<Socket>) -> (Self, Arc<Meter>) {
        let meter = Arc::<Meter>::default();
        (Self { tls, meter: meter.clone() }, meter)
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
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.tls).poll_write(cx, buf);
        self.note_blocked(outcome)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let outcome = Pin::new(&mut self.tls).poll_write_vectored(cx, bufs);
        self.note_blocked(outcome)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let outcome = Pin::new(&mut self.tls).poll_flush(cx);
        self.note_blocked(outcome)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tls).poll_shutdown(cx)
    }
}
