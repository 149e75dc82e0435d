//! One connection inside a tunnel, at the exit.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

use super::unread::UnreadChunk;
use crate::net::budget::Account;
use crate::net::wire::Http2Body;

pub struct ExitStream {
    output: SendStream<Bytes>,
    input: Http2Body,
    unread: UnreadChunk,
    _collector: AbortOnDropHandle<()>,
}

impl ExitStream {
    /// `account` pays for what has arrived and has not been read.
    pub(super) fn new(
        output: SendStream<Bytes>,
        input: RecvStream,
        account: &Arc<Account>,
    ) -> Self {
        let (input, collector) = Http2Body::new(input, Some(account.empty_charge()));
        let collector = tokio::spawn(poll_fn(move |cx| {
            collector.collect(cx);
            Poll::Pending
        }));
        Self {
            output,
            input,
            unread: UnreadChunk::default(),
            _collector: AbortOnDropHandle::new(collector),
        }
    }
}

impl AsyncRead for ExitStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { unread, input, .. } = &mut *self;
        unread.poll_read(buf, || input.poll_chunk(cx)).map_err(|_| broken())
    }
}

impl AsyncWrite for ExitStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.output.reserve_capacity(buf.len());
        while self.output.capacity() < buf.len().min(1) {
            ready!(self.output.poll_capacity(cx)).and_then(Result::ok).ok_or_else(broken)?;
        }
        let count = self.output.capacity().min(buf.len());
        self.output
            .send_data(Bytes::copy_from_slice(&buf[..count]), false)
            .map_err(|_| broken())?;
        Poll::Ready(Ok(count))
    }

    /// The tunnel's own task writes whatever has been queued.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.output.send_data(Bytes::new(), true).map_err(|_| broken()))
    }
}

fn broken() -> io::Error {
    io::ErrorKind::ConnectionReset.into()
}
